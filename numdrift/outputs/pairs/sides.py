"""What every comparison of two engines says about its sides."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from numdrift.engines.local import checkpoint_of
from numdrift.engines.reference import Reference
from numdrift.inputs.model import Model
from numdrift.inputs.provenance import SHAPE
from numdrift.measure.scale import Scale
from numdrift.outputs.measurement import WORST_FIRST
from numdrift.outputs.setup import setup_of
from numdrift.records.errors import EngineError, InputError
from numdrift.records.results import HEALTHY, Cause, Finding, Verdict
from numdrift.records.spec import REMOVED, EngineSpec, edited
from numdrift.records.wording import listing, size

NEXT_STEP = "Next, run `bisect` with the same two engines to find which of their differences matters."


@contextlib.contextmanager
def as_other_side() -> Iterator[None]:
    """A failure is reported under the first engine's name, so it must say whose it is."""
    try:
        yield
    except EngineError as error:
        raise EngineError(f"the engine to compare against failed. {str(error)[:1].upper()}{str(error)[1:]}") from None


def refuse_other_models(model: Model, one: EngineSpec, other: EngineSpec) -> None:
    """A side may have a checkpoint of its own, such as a converted one, but not of another shape."""
    first, second = (checkpoint_of(spec, model) for spec in (one, other))
    if differing := [key for key in SHAPE if first.config.get(key) != second.config.get(key)]:
        raise InputError(
            f"{one.subject} and {other.subject} run different models (they differ in {listing(differing)}), so their"
            " numbers cannot be compared. Give both the same model."
        )


def refuse_other_texts(one: Any, other: Any) -> None:
    if one.inputs != other.inputs:
        names = f"{one.spec.subject} and {other.spec.subject}"
        raise InputError(f"{names} were captured on different texts. Capture both on the same, in the same order.")


def tolerance_of(captures: Sequence[Any]) -> float | None:
    return next(filter(None, (capture.spec.get("tolerance") for capture in captures)), None)


def judged_alone(captures: Sequence[Any], judge: Callable[[Any], Any]) -> list[Any]:
    """Each side against the reference. A tolerance is for the gap, so here it can excuse a side, but not condemn it."""
    tolerance = tolerance_of(captures)

    def within(capture: Any, bound: Any) -> Any:
        options = edited(capture.spec.options, "tolerance", bound)
        return judge(replace(capture, spec=replace(capture.spec, options=options)))

    def judged(capture: Any) -> Any:
        if not tolerance:
            return judge(capture)
        tolerated = within(capture, tolerance)
        return tolerated if tolerated.verdict in HEALTHY else within(capture, REMOVED)

    return [judged(capture) for capture in captures]


def share_rounded_weights(reference: Reference, judged: Sequence[Any]) -> bool:
    """Whether both sides may have rounded the checkpoint alike. With experts, near ties and not weights set a floor."""
    one, other = (side.precision for side in judged)
    is_narrower = one in ("float16", "bfloat16") and one not in reference.facts["weights_fit"]
    return one == other and is_narrower and not reference.facts["has_experts"]


def precisions_of(captures: Sequence[Any], reference: Reference, unstated: str) -> tuple[list[str], bool]:
    """Without a reference: whose usual error each side gets, and whether the sides are quantized differently."""
    setups = [setup_of(capture, reference) for capture in captures]
    schemes = {c.settings.get("quantization") or setup.quantized for c, setup in zip(captures, setups)}
    return ["bfloat16" if s.quantized else s.tf32 or s.dtype or unstated for s in setups], len(schemes) > 1


def metrics_of(captures: Sequence[Any], verdicts: Sequence[Verdict]) -> dict[str, Any]:
    """`verdicts` are the sides' against the reference, and empty without one."""
    sides = [{"subject": capture.spec.subject, "spec": capture.spec.written} for capture in captures]
    for side, verdict in zip(sides, verdicts):
        side["verdict"] = verdict
    return {"sides": sides, "wrong_sides": [side["subject"] for side in sides if side.get("verdict") == "defect"]}


def which_side(verdict: Verdict, captures: Sequence[Any], verdicts: Sequence[Verdict]) -> str:
    """What the reference adds to the `verdict` on the pair."""
    names = [capture.spec.subject for capture in captures]
    right = [name for name, own in zip(names, verdicts) if own in HEALTHY]
    wrong = [name for name, own in zip(names, verdicts) if own == "defect"]
    if len(right) == 2:
        limit = "rounding error or your tolerance" if tolerance_of(captures) else "rounding error"
        return f"Both sides match Hugging Face within {limit}."
    if len(wrong) == 2 and verdict in HEALTHY:
        return "But both differ from Hugging Face."
    if len(wrong) == 2:
        return "Both sides are wrong, since each differs from Hugging Face."
    if wrong and right and verdict not in HEALTHY:
        return f"The wrong side is {wrong[0]}, since only {right[0]} matches Hugging Face."
    return f"Against Hugging Face, {names[0]} is judged `{verdicts[0]}` and {names[1]} `{verdicts[1]}`."


def hidden_by_agreement(verdict: Verdict | None, own: Finding, quantized: bool) -> bool:
    """Whether a side's `own` finding is worse than the `verdict` on the pair, and so must be reported beside it.

    A quantized side is `inconclusive` by the user's choice.
    """
    if own.is_unjudged:
        return True
    if own.verdict != "defect" and (own.verdict != "inconclusive" or quantized):
        return False
    return verdict is None or WORST_FIRST.index(own.verdict) < WORST_FIRST.index(verdict)


def without_reference(verdict: Verdict, baseline: str, scale: Scale) -> str:
    if verdict == "identical":
        return "No reference ran, so both sides may share a fault."
    if scale.movement is None:
        source = f"It is the usual one for the dtypes, since {baseline} could not be asked again."
    elif scale.is_faulty:
        source = (
            f"{baseline} disagrees with itself by {size(scale.movement)} when only the batch changes, so the usual one"
            " for the dtypes was taken."
        )
    else:
        source = (
            f"It is the larger of the usual one for the dtypes ({size(scale.usual)}) and of how far {baseline} moves"
            f" when only the batch changes ({size(scale.movement)})."
        )
    sentences = [f"No reference ran, so this is weaker evidence, and the rounding error is an estimate. {source}"]
    if verdict == "inconclusive":
        sentences.append("Set `tolerance` on the engine to decide it.")
    if verdict == "defect":
        sentences.append("Which side is wrong is not known.")
    return " ".join(sentences)


def causes_of(diagnosed: Sequence[tuple[str, Finding]]) -> list[Cause]:
    """Each cause with the name of the side that has it. What both sides have does not tell them apart."""
    found = [(name, cause) for name, finding in diagnosed if finding.verdict not in HEALTHY for cause in finding.causes]
    details = [cause.detail for _, cause in found]
    return [replace(c, detail=f"In {name}: {c.detail}") for name, c in found if details.count(c.detail) == 1]
