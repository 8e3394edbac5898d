"""What is the cheapest setting that is accurate enough?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from numdrift.experiments.remedies import Timed
from numdrift.experiments.switches import to_paste
from numdrift.records.verdicts import Verdicts
from numdrift.records.wording import size


@dataclass(frozen=True, repr=False)
class Advice:
    """`best` is the setting to use. Among the `timings` it is marked as recommended."""

    timings: list[Timed]
    best: Timed | None
    notes: list[str]

    def __repr__(self) -> str:
        return "\n".join(self.notes)

    def _repr_markdown_(self) -> str:
        return Verdicts(notes=self.notes)._repr_markdown_()


def best_of(timings: Sequence[Timed]) -> Timed | None:
    """The fastest accurate setting of the user's engines. Among those whose repeats overlap, the most exact."""
    accurate = [timed for timed in timings if timed.is_users and timed.accurate]
    if not accurate:
        return None
    fastest = max(accurate, key=lambda timed: timed.speed)
    level = [timed for timed in accurate if max(timed.speeds) >= min(fastest.speeds)]
    return min(level, key=lambda timed: (float(f"{timed.error:.0e}"), -timed.speed))


def advise(timings: Sequence[Timed]) -> Advice:
    """The recommendation, and the answers to the two usual questions."""
    answers = [answer for answer in (_price_of_float32(timings), _against_sentence_transformers(timings)) if answer]
    found = best_of(timings)
    if not found:
        notes = ["No setting of your engine was accurate. Run `triage` for the cause."] if timings else []
        return Advice(list(timings), None, notes + answers)
    pasted = to_paste(found.spec, found.settings, found.reference.model.source.name)
    best = replace(found, recommendation={"recommended": True, **pasted})
    notes = [
        f"No accurate setting is clearly faster than {best.subject}: {best.speed:,.1f} texts a second, worst error"
        f" {size(best.error)}.",
        *(f"{name.capitalize()}: `{text}`" for name, text in pasted.items()),
    ]
    return Advice([best if timed is found else timed for timed in timings], best, notes + answers)


def _price_of_float32(timings: Sequence[Timed]) -> str:
    by_speed = sorted((timed for timed in timings if timed.is_users), key=lambda timed: -timed.speed)
    in_half = [timed for timed in by_speed if timed.settings.get("dtype") != "float32"]
    wide = next((timed for timed in by_speed if timed.accurate and timed not in in_half), None)
    half = next((timed for timed in in_half if timed.accurate), None)
    if not (wide and in_half):
        return ""
    question = "How do I avoid paying for float32?"
    if not half:
        return f"{question} Not with these settings: none in half precision was accurate."
    if min(half.speeds) > max(wide.speeds):
        return (
            f"{question} {half.subject} is accurate and {half.speed / wide.speed:.1f} times as fast, with a worst error"
            f" of {size(half.error)} in place of {size(wide.error)}."
        )
    return (
        f"{question} You do not pay for it on this device: float32 runs at {wide.speed / half.speed:.1f} times the"
        " speed of the best accurate half-precision setting."
    )


def _against_sentence_transformers(timings: Sequence[Timed]) -> str:
    pairs = [
        (ours, theirs)
        for ours in timings
        for theirs in timings
        if (ours.spec.kind, theirs.spec.kind) == ("vllm", "st") and ours.settings["dtype"] == theirs.settings["dtype"]
    ]
    if not pairs:
        return ""
    ours, theirs = pairs[0]  # the engine as the user runs it
    speeds = f"in {ours.settings['dtype']} vLLM runs at {ours.speed / theirs.speed:.2f} times its speed"
    is_slower = max(ours.speeds) < min(theirs.speeds)
    answer = f"Here {speeds}." if is_slower else f"It is not measurably slower here: {speeds}."
    if ours.in_model and theirs.in_model:
        our_ms, their_ms = 1000 / ours.speed, 1000 / theirs.speed
        our_model, their_model = ours.in_model * our_ms, theirs.in_model * their_ms
        answer += (
            f" For each text the forward pass takes {our_model:.2f} ms against {their_model:.2f}, and the work around"
            " it"
            f" (tokenizing, scheduling, pooling, outputs) {our_ms - our_model:.2f} ms against"
            f" {their_ms - their_model:.2f}."
        )
    if theirs.capture.schedule is not None:
        tokens, padding = theirs.capture.schedule[:, 4:].sum(0)
        answer += (
            f" Padding is {padding / (tokens + padding):.0%} of what sentence-transformers computes; vLLM has none."
        )
    return f"Why is vLLM slower than sentence-transformers? {answer}"
