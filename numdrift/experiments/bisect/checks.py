"""One request to an engine, judged: for all of the input, or for a part of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from numdrift.engines import pool
from numdrift.engines.local import LocalEngine, LocalGenerator
from numdrift.engines.reference import code_and_platform
from numdrift.inputs.parameters import check_choices
from numdrift.inputs.sides import check_sides
from numdrift.lab import Lab
from numdrift.outputs.embeddings.sentences import HUGGING_FACE
from numdrift.outputs.logprobs.capturing import GREEDY, Asking, GenerationSettings, capture_generator
from numdrift.outputs.logprobs.comparison import LogprobComparison
from numdrift.outputs.logprobs.findings import differences
from numdrift.outputs.measurement import WORST_FIRST
from numdrift.outputs.pairs.logprobs import compare_generators
from numdrift.outputs.pairs.sides import as_other_side
from numdrift.outputs.pairs.vectors import compare_engines, with_movement
from numdrift.outputs.setup import coarser
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import NO_TEXT, Input
from numdrift.records.errors import InputError
from numdrift.records.files import digest
from numdrift.records.logprob_captures import Generation, LogprobCapture
from numdrift.records.results import HEALTHY, Verdict
from numdrift.records.sentences import Sentence, paragraph, say
from numdrift.records.spec import DTYPES, EngineSpec


class Reading(NamedTuple):
    verdict: Verdict
    ratio: float  # the noise ratio; infinite for outputs that are broken
    settings: dict[str, Any]


def gap_of(result: Any) -> Any:
    """Of a pair, only how its sides differ."""
    return result.between if result.is_pair else result


def reading_of(result: Any, settings: dict[str, Any]) -> Reading:
    result = gap_of(result)
    is_broken = result.verdict == "defect" and not np.isfinite(result.ratio)
    return Reading(result.verdict, np.inf if is_broken else float(result.ratio), settings)


def _worst(results: list[Any]) -> Any:
    return min(results, key=lambda result: WORST_FIRST.index(gap_of(result).verdict))


def _judged_like(capture: Any, failing: Any) -> Any:
    """A more precise dtype cures a fault once the error is under the failing engine's floor."""
    dtype, own = failing and (failing.settings.get("dtype") or failing.precision), capture.settings.get("dtype")
    if dtype not in DTYPES or (own in DTYPES and coarser(own, dtype) == own):
        return capture
    return replace(capture, settings={**capture.settings, "dtype": dtype})


def _misleads(pair: Any) -> bool:
    """Whether coming closer to the other side may lead away from the reference, or leave the engine wrong."""
    if not pair.judged:
        return False
    own, theirs = (side.verdict for side in pair.judged)
    if pair.between.verdict != "defect":
        return "defect" in (own, theirs)
    return theirs == "defect" or (theirs not in HEALTHY and own in HEALTHY)


class OutputCheck:
    """`failing` is what `whole` gave when the fault was first seen, and None until then."""

    def __init__(self, lab: Lab, texts: list[Input], good: EngineSpec | None, exact: bool) -> None:
        self.lab, self.bench, self.texts, self.good, self.exact = lab, lab.bench, texts, good, exact
        self.set_aside: Any = None  # the pair which showed that `good` is no guide; the reference then takes its place

    @cached_property
    def baseline(self) -> Any:
        with as_other_side():
            return self.good and self.lab.own(self._capture_baseline(self.good))

    def _guided(self, pair: Any, failing: Any) -> Any:
        """What decides a trial: the gap to the good engine, unless the reference has more to say."""
        if failing is None and _misleads(pair):
            self.set_aside, self.baseline, self.good, self.exact = pair, None, None, False
            return pair.judged[0]
        is_still_wrong = pair.judged and pair.judged[0].verdict == "defect" and pair.between.verdict != "defect"
        return pair.judged[0] if is_still_wrong else pair

    @property
    def identity(self) -> str:
        """Changes with whatever a verdict depends on, besides the engine."""
        reference, good = self.lab.reference, self.good and self.good.options
        given = (self.texts, good, self.exact, self.bench.truncate, repr(getattr(self, "asked", None)))
        return digest(code_and_platform(), reference.model.identity, vars(reference.recipe), reference.runs, *given)

    @property
    def other(self) -> Sentence:
        return self.good.name if self.good else HUGGING_FACE

    def resolved(self, spec: EngineSpec, names: list[str]) -> dict[str, Any]:
        """What the running engine has made of these arguments."""
        return self._running(spec).call("resolved", names=names).body

    def _running(self, spec: EngineSpec) -> LocalEngine:
        """Only for an engine that numdrift starts."""
        return cast(LocalEngine, self.bench.engine(spec))

    def stop(self, spec: EngineSpec) -> None:
        if spec.is_local:
            pool.close(self._running(spec).launch)

    def _capture_baseline(self, spec: EngineSpec) -> Capture | LogprobCapture:
        raise NotImplementedError

    def whole(self, spec: EngineSpec, failing: Any) -> tuple[Any, Reading]:
        raise NotImplementedError

    def part(self, spec: EngineSpec, failing: Any, rows: list[int]) -> Reading:
        raise NotImplementedError

    def likeliest_rows(self, failing: Any) -> list[int]:
        """All rows, those first that are most likely needed to show the fault."""
        raise NotImplementedError

    def symptom(self, result: Any) -> Sentence:
        raise NotImplementedError


class VectorCheck(OutputCheck):
    def _capture_baseline(self, spec: EngineSpec) -> Capture:
        capture = self.lab.capture(spec, self.texts)
        return capture if self.lab.reference.runs else with_movement(self.bench, capture)

    def _answers(self, spec: EngineSpec, texts: list[Input]) -> list[Capture]:
        """A prefix cache is used only when the same request comes again."""
        engine = self.bench.engine(spec)
        first = engine.embed(texts)
        return (
            [first, engine.embed(texts, keep_caches=True)] if first.settings.get("enable_prefix_caching") else [first]
        )

    def whole(self, spec: EngineSpec, failing: Any) -> tuple[Any, Reading]:
        results = []
        _ = self.baseline  # its engine runs first
        self.bench.prepare(spec, self.texts)
        for answer in (answers := self._answers(spec, self.texts)):
            capture = _judged_like(replace(answer, origin=self.bench.origin(spec), spec=spec), failing)
            if self.baseline is None:
                results.append(self.lab.compare(capture))
            else:
                pair = compare_engines(self.lab.reference, capture, self.baseline, self.exact)
                results.append(self._guided(pair, failing))
        return _worst(results), reading_of(_worst(results), answers[0].settings)

    def part(self, spec: EngineSpec, failing: Any, rows: list[int]) -> Reading:
        """With the floors of the whole input, since those of a few texts are noisy."""
        answers = self._answers(spec, [self.texts[row] for row in rows])
        expected = {"truth": failing.truth[rows], "floor": failing.floor[rows]}
        results = [replace(gap_of(failing), vectors=answer.vectors, **expected) for answer in answers]
        return reading_of(_worst(results), answers[0].settings)

    def likeliest_rows(self, failing: Any) -> list[int]:
        worst = int(np.where(failing.broken, np.inf, np.nan_to_num(failing.ratios)).argmax())
        others = [row for row in range(len(self.texts)) if row != worst]
        return [worst, *sorted(others, key=lambda row: (row > worst, -self.texts[row].characters))]

    def symptom(self, result: Any) -> Sentence:
        return gap_of(result).in_words


class GeneratorCheck(OutputCheck):
    """Logprobs, token ids and greedy text. Sampling is left out."""

    asked: GenerationSettings

    def _capture_baseline(self, spec: EngineSpec) -> LogprobCapture:
        baseline = self._capture(spec, None) if spec.is_live else self.lab.capture(spec)
        if not isinstance(baseline, LogprobCapture) or baseline.inputs != self._prompts:
            raise InputError(
                say(
                    "{} is no capture of these prompts. Leave `--texts` out, or capture it anew.", spec.capitalized_name
                )
            )
        return baseline

    def _running(self, spec: EngineSpec) -> LocalEngine:
        return LocalGenerator(self.bench, spec).engine

    @property
    def _prompts(self) -> list[Input]:
        return [text.with_prefix(self.bench.prompt or "") for text in self.texts]

    def _capture(self, spec: EngineSpec, like: LogprobCapture | None) -> LogprobCapture:
        return capture_generator(self.bench, spec, self._prompts, self.asked, like=like, samples=False)

    def _judged(self, capture: LogprobCapture, baseline: LogprobCapture | None, failing: Any) -> tuple[Any, Reading]:
        reference, judged = self.lab.reference, _judged_like(capture, failing)
        result: Any = LogprobComparison(judged, reference)
        if baseline:
            result = self._guided(compare_generators(reference, judged, baseline, exact=self.exact), failing)
        return result, reading_of(result, capture.settings)

    def whole(self, spec: EngineSpec, failing: Any) -> tuple[Any, Reading]:
        baseline = self.baseline
        return self._judged(self._capture(spec, baseline or (failing and failing.capture)), baseline, failing)

    def part(self, spec: EngineSpec, failing: Any, rows: list[int]) -> Reading:
        asking, tokens = Asking(self.bench, spec), self.asked.new_tokens
        prompts = _only(failing.capture, rows).generations["greedy"].prompts
        asking.capture.inputs = [NO_TEXT] * len(rows)
        asking.generate("greedy", [prompts], tokens, GREEDY)
        asking.repeat("greedy", tokens)
        asking.score("greedy")
        return self._judged(asking.capture, self.baseline and _only(self.baseline, rows), failing)[1]

    def likeliest_rows(self, failing: Any) -> list[int]:
        errors = failing.tokens["error"].fillna(np.inf).groupby(failing.tokens["row"]).mean()
        return errors.sort_values(ascending=False, kind="stable").index.tolist()

    def symptom(self, result: Any) -> Sentence:
        result = gap_of(result)
        error, finding = result.tokens["error"], result.findings[0]
        if finding.verdict != result.verdict and result.verdict == "defect":
            return result.finding.summary
        if not np.isfinite(error).all():
            return say("Some logprobs are NaN or infinite.")
        floor = result.tokens["floor"].mean()
        said = differences(finding.verdict, self.other, error.mean(), error.max(), floor, result.precision)
        if self.exact and finding.verdict == "defect":
            return paragraph(said, say("The same bits were expected."))
        return said


def _only(capture: LogprobCapture, rows: list[int]) -> LogprobCapture:
    """Those rows as one batch, whether they are the user's prompts or probes."""
    names = [name for name in ("greedy", "long") if name in capture.generations]
    prompts = [ids for name in names for ids in capture.generations[name].prompts]
    written = [row for name in names for row in capture.generations[name].rows]
    scores = [values for name in names for values in capture.scores.get(name, [])]
    batch = Generation([prompts[row] for row in rows], GREEDY, [written[row] for row in rows])
    kept = {"greedy": [scores[row] for row in rows]} if len(scores) == len(prompts) else {}
    return replace(capture, inputs=[NO_TEXT] * len(rows), token_ids={}, generations={"greedy": batch}, scores=kept)  # type: ignore[arg-type]


def check_for(
    lab: Lab, texts: list[Input], good: EngineSpec | None, expect: str, generation: Mapping[str, Any]
) -> OutputCheck:
    check_choices("expect", [expect] if expect else [], ["identical"])
    if not good and (expect or not lab.reference.runs):
        raise InputError("With `expect`, or without a reference, name the good engine to compare `against`.")
    check_sides(lab.model, texts)
    if lab.output != "logprobs":
        return VectorCheck(lab, texts, good, bool(expect))
    check = GeneratorCheck(lab, texts, good, bool(expect))
    check.asked = GenerationSettings.checked(generation)
    return check
