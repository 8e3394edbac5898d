"""Two engines against each other, for any kind of output: the floor between them, and which side is wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from numdrift.compare.measurement import Measurement, is_worse
from numdrift.compare.setup import AnyCapture, coarser, setup_of
from numdrift.engines.local import checkpoint_of
from numdrift.engines.options import REMOVED, edited
from numdrift.engines.reference import Reference
from numdrift.engines.spec import EngineSpec, short_names
from numdrift.inputs.model import Model
from numdrift.inputs.provenance import SHAPE
from numdrift.measure.scale import Scale, WeightRounding, unshared_part
from numdrift.protocol.capture import Capture
from numdrift.records.captures import LogprobCapture
from numdrift.records.errors import EngineError, InputError
from numdrift.records.results import HEALTHY, Cause, Finding, Verdict
from numdrift.records.sentences import Public, Sentence, paragraph, said_by, say
from numdrift.records.wording import listing, size

if TYPE_CHECKING:
    from numdrift.compare.comparison import Comparison

Judged = TypeVar("Judged", bound="Comparison")
Captured = TypeVar("Captured", Capture, LogprobCapture)
NEXT_STEP = say("Next, run `bisect` with the same two engines to find which of their differences matters.")


@dataclass(frozen=True)
class Pair(Generic[Captured]):
    """What a comparison has besides, when its expected values come from another engine."""

    against: Captured
    must_be_identical: bool = False
    judged: Sequence[Comparison] = ()  # each side against the reference
    scale: Scale | None = None  # takes the place of the floors where there is no reference
    diagnoses: Mapping[int, Measurement] | None = None  # by number in `judged`; `Lab.diagnose` adds them

    @property
    def by_engine(self) -> Sequence[Measurement]:
        return self.judged if self.diagnoses is None else list(self.diagnoses.values())

    @property
    def _sides(self) -> list[Measurement]:
        """Each by its diagnosis, if it has one."""
        diagnoses = self.diagnoses or {}
        return [diagnoses.get(number, side) for number, side in enumerate(self.judged)]

    def findings(self, comparison: Comparison, answers: list[Finding]) -> list[Finding]:
        """The `answers` about the gap, with what the reference says about each side."""
        main, *further = answers
        findings = [self._with_sides(comparison, main, is_main=True)]
        for answer in further:
            findings.append(self._with_sides(comparison, answer, is_main=False) if _question(answer) else answer)
        verdicts = {_question(answer): answer.verdict for answer in reversed(answers)}
        return findings + self.hidden_findings(verdicts)

    def hidden_findings(self, verdicts: dict[str, Verdict]) -> list[Finding]:
        """What the gap does not show, such as a fault that both sides have. `verdicts` are the gap's, by question."""
        return [
            own
            for judged, side in zip(self.judged, self._sides)
            for own in side.findings
            if hidden_by_agreement(verdicts.get(_question(own)), own, judged.quantized)
        ]

    def _with_sides(self, comparison: Comparison, answer: Finding, is_main: bool) -> Finding:
        captures = (comparison.capture, self.against)
        names = short_names([capture.spec for capture in captures])
        own = {}  # by number, each side's answer to the same question
        for number, side in enumerate(self._sides):
            if matching := [finding for finding in side.findings if _question(finding) == _question(answer)]:
                own[number] = matching[0]
        verdicts = [finding.verdict for finding in own.values()] if len(own) == 2 else []
        differs = answer.verdict not in (*HEALTHY, "not-run")
        causes, where = answer.causes, answer.where
        if differs:
            causes = causes_of([(names[number], finding) for number, finding in own.items()]) or causes
            where = next((finding.where for finding in own.values() if finding.where), where)

        sentences = [answer.summary]
        if verdicts and (is_main or differs):
            sentences.append(which_side(answer.verdict, captures, verdicts))
        metrics = answer.metrics | metrics_of(captures, verdicts)
        metrics["model_parts"] = [part for finding in own.values() for part in finding.metrics.get("model_parts", [])]
        if is_main and self.scale:
            sentences.append(without_reference(answer.verdict, names[1], self.scale))
            metrics["own_movement"] = self.scale.movement
        if is_main and not any(found.evidence == "confirmed" for found in causes):
            sentences.append(self._next_step(comparison, differs, verdicts))
        return Finding(answer.subject, answer.verdict, paragraph(*sentences), where, metrics, causes)

    def _next_step(self, comparison: Comparison, differs: bool, verdicts: Sequence[Verdict]) -> Sentence:
        if differs and not comparison.spec.is_live:
            return Sentence()
        if "defect" in verdicts and self.diagnoses is None and comparison.how_to_diagnose:
            return comparison.how_to_diagnose
        return NEXT_STEP if differs else Sentence()


def _question(finding: Finding) -> str:
    """Empty for vectors and scores, of which only one is asked."""
    return finding.metrics.get("question", "")


# Before the two are compared


@contextlib.contextmanager
def as_other_side() -> Iterator[None]:
    """A failure is reported under the first engine's name, so it must say whose it is."""
    try:
        yield
    except EngineError as error:
        raise EngineError(say("the engine to compare against failed. {}", said_by(error).capitalize())) from None


def second_run(spec: EngineSpec, first: EngineSpec) -> EngineSpec:
    """An engine against itself must run twice."""
    return spec.numbered(2) if spec.subject == first.subject else spec


def refuse_other_models(model: Model, one: EngineSpec, other: EngineSpec) -> None:
    """A side may have a checkpoint of its own, such as a converted one, but not of another shape."""
    first, second = (checkpoint_of(spec, model) for spec in (one, other))
    if differing := [Public(key) for key in SHAPE if first.config.get(key) != second.config.get(key)]:
        raise InputError(
            say(
                "{} and {} run different models (they differ in {}), so their numbers cannot be compared. Give both"
                " the same model.",
                one.subject,
                other.subject,
                listing(differing),
            )
        )


def refuse_other_texts(one: AnyCapture, other: AnyCapture) -> None:
    if one.inputs != other.inputs:
        names = say("{} and {}", one.spec.subject, other.spec.subject)
        raise InputError(
            say("{} were captured on different texts. Capture both on the same, in the same order.", names)
        )


# The floor between them


def tolerance_of(captures: Sequence[AnyCapture]) -> float | None:
    return next(filter(None, (capture.spec.get("tolerance") for capture in captures)), None)


def judged_alone(captures: Sequence[Captured], compare: Callable[[Captured], Judged]) -> list[Judged]:
    """Each side against the reference. A tolerance is for the gap, so here it can excuse a side, but not condemn it."""
    tolerance = tolerance_of(captures)
    if not tolerance:
        return [compare(capture) for capture in captures]

    def within(capture: Captured, bound: object) -> Judged:
        spec = replace(capture.spec, options=edited(capture.spec.options, "tolerance", bound))
        return compare(replace(capture, spec=spec))

    sides = []
    for capture in captures:
        tolerated = within(capture, tolerance)
        sides.append(tolerated if tolerated.verdict in HEALTHY else within(capture, REMOVED))
    return sides


@dataclass(frozen=True)
class Between:
    """How two sides that the reference has judged add up."""

    precision: str
    quantized: bool
    unshared: float  # the part of their floors that sets them apart

    @classmethod
    def of(cls, sides: Sequence[Judged], weight_rounding: Callable[[Judged], WeightRounding | None]) -> Between:
        """With experts, near ties and not the weights set a floor."""
        one, other = sides
        reference, unshared = one.reference, 1.0
        rounds_alike = one.precision == other.precision and reference.narrows_weights(one.precision)
        if rounds_alike and not reference.facts["has_experts"]:
            effects = [effect for side in sides if (effect := weight_rounding(side))]
            unshared = unshared_part(effects) if len(effects) == len(sides) else 1.0
        return cls(coarser(one.precision, other.precision), one.quantized or other.quantized, unshared)

    def floor(self, one: np.ndarray | float, other: np.ndarray | float) -> np.ndarray:
        """Two engines round independently, so their floors add in quadrature."""
        return self.unshared * np.hypot(one, other)


def precisions_of(captures: Sequence[AnyCapture], reference: Reference, unstated: str) -> tuple[list[str], bool]:
    """Without a reference: whose usual error each side gets, and whether the sides are quantized differently."""
    precisions, schemes = [], set()
    for capture in captures:
        setup = setup_of(capture, reference)
        precisions.append("bfloat16" if setup.quantized else setup.tf32 or setup.dtype or unstated)
        schemes.add(capture.settings.get("quantization") or setup.quantized)
    return precisions, len(schemes) > 1


# What is said about the sides


def metrics_of(captures: Sequence[AnyCapture], verdicts: Sequence[Verdict]) -> dict[str, Any]:
    """`verdicts` are the sides' against the reference, and empty without one."""
    sides = [{"subject": capture.spec.subject, "spec": capture.spec.written} for capture in captures]
    for side, verdict in zip(sides, verdicts):
        side["verdict"] = verdict
    return {"sides": sides, "wrong_sides": [side["subject"] for side in sides if side.get("verdict") == "defect"]}


def which_side(verdict: Verdict, captures: Sequence[AnyCapture], verdicts: Sequence[Verdict]) -> Sentence:
    """What the reference adds to the `verdict` on the pair."""
    names = short_names([capture.spec for capture in captures])
    right = [name for name, own in zip(names, verdicts) if own in HEALTHY]
    wrong = [name for name, own in zip(names, verdicts) if own == "defect"]
    if len(right) == 2 and tolerance_of(captures):
        return say("Both sides match Hugging Face within rounding error or your tolerance.")
    if len(right) == 2:
        return say("Both sides match Hugging Face within rounding error.")
    if len(wrong) == 2 and verdict in HEALTHY:
        return say("But both differ from Hugging Face.")
    if len(wrong) == 2:
        return say("Both sides are wrong, since each differs from Hugging Face.")
    if wrong and right and verdict not in HEALTHY:
        return say("The wrong side is {}, since only {} matches Hugging Face.", wrong[0], right[0])
    return say(
        "Against Hugging Face, {one} is judged `{first}` and {other} `{second}`.",
        one=names[0],
        first=Public(verdicts[0]),
        other=names[1],
        second=Public(verdicts[1]),
    )


def hidden_by_agreement(verdict: Verdict | None, own: Finding, quantized: bool) -> bool:
    """Whether a side's `own` finding is worse than the `verdict` on the pair, and so must be reported beside it."""
    if own.is_unjudged:
        return True
    if own.verdict not in ("defect", "inconclusive"):
        return False
    if own.verdict == "inconclusive" and quantized:  # by the user's choice
        return False
    return verdict is None or is_worse(own.verdict, verdict)


def without_reference(verdict: Verdict, baseline: Sentence, scale: Scale) -> Sentence:
    if verdict == "identical":
        return say("No reference ran, so both sides may share a fault.")
    sentences = [say("No reference ran, so this is weaker evidence, and the rounding error is an estimate.")]
    if scale.movement is None:
        sentences.append(say("It is the usual one for the dtypes, since {} could not be asked again.", baseline))
    elif scale.is_faulty:
        sentences.append(
            say(
                "The usual one for the dtypes was taken, since {} disagrees with itself by {} when only the batch"
                " changes.",
                baseline,
                size(scale.movement),
            )
        )
    else:
        sentences.append(
            say(
                "It is the larger of the usual one for the dtypes ({}) and of how far {} moves when only the batch"
                " changes ({}).",
                size(scale.usual),
                baseline,
                size(scale.movement),
            )
        )
    if verdict == "inconclusive":
        sentences.append(say("Set `tolerance` on the engine to decide it."))
    if verdict == "defect":
        sentences.append(say("Which side is wrong is not known."))
    return paragraph(*sentences)


def causes_of(diagnosed: Sequence[tuple[Sentence, Finding]]) -> list[Cause]:
    """Each cause with the name of the side that has it. What both sides have does not tell them apart."""
    found = [(name, cause) for name, finding in diagnosed if finding.verdict not in HEALTHY for cause in finding.causes]
    details = [cause.detail for _, cause in found]
    return [
        replace(cause, detail=say("In {}: {}", name, cause.detail))
        for name, cause in found
        if details.count(cause.detail) == 1
    ]
