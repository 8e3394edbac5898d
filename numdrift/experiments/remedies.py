"""Time an engine's settings, and judge the accuracy of each."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numdrift.experiments import switches
from numdrift.experiments.switches import to_paste
from numdrift.inputs.sides import check_sides
from numdrift.inputs.texts import as_texts
from numdrift.lab import Lab
from numdrift.measure.floor import EMULATED
from numdrift.measure.verdict import largest
from numdrift.outputs.embeddings.comparison import Analysis, Comparison
from numdrift.protocol.inputs import Given
from numdrift.records.errors import EngineError, InputError
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.spec import EngineSpec, parse_spec
from numdrift.records.verdicts import Verdicts
from numdrift.records.wording import count, progress, size

NEEDS_LIVE_ENGINE = "Saved vectors have no settings to change. Name a live engine."


@dataclass(frozen=True, eq=False, repr=False)
class Timed(Analysis):
    """One setting's accuracy and speed."""

    comparison: Comparison
    speeds: list[float]  # texts a second, by repeat
    in_model: float | None  # the share of the time that is spent in the forward pass
    read_back: dict[str, Any]  # what the engine reports for the switch that was changed
    is_users: bool  # the user's engine or a variant of it, and not the yardstick sentence-transformers
    as_written: EngineSpec  # without the notebook's tolerance
    recommendation: dict[str, Any] = field(default_factory=dict)

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)

    @property
    def error(self) -> float:
        return largest(self.comparison.errors)

    @property
    def accurate(self) -> bool:
        return self.verdict in HEALTHY

    def _findings(self) -> list[Finding]:
        found, slowest, fastest = self.comparison.finding, min(self.speeds), max(self.speeds)
        metrics = {
            "texts_per_second": self.speed,
            "slowest": slowest,
            "fastest": fastest,
            "share_in_model": self.in_model,
            "read_back": self.read_back,
        }
        summary = f"{self.speed:,.1f} texts a second ({slowest:,.1f} to {fastest:,.1f}). {found.summary}"
        return [replace(found, summary=summary, metrics=found.metrics | metrics | self.recommendation)]


def time_engine(lab: Lab, engine: Any, texts: Sequence[Given], repeats: int = 3, tolerance: float = 0) -> Timed:
    """`engine` may be one of `variants_of`. With a `tolerance`, any smaller relative error counts as accurate."""
    variant = engine if isinstance(engine, switches.Variant) else switches.Variant(lab.engine(engine), {})
    if variant.skipped:
        raise EngineError(variant.skipped)
    spec = variant.spec
    if not spec.is_live:
        raise InputError(NEEDS_LIVE_ENGINE)
    inputs = as_texts(texts)
    check_sides(lab.model, inputs)
    if tolerance:
        spec = replace(spec, options={**spec.options, "tolerance": tolerance})
    capture = lab.bench.capture(spec, inputs)  # which also warms the engine up
    read_back = switches.read_back(capture, variant.expected)
    running, speeds, in_model = lab.bench.engine(spec), [], None
    progress(f"{spec.subject}: timing {count(repeats, 'repeat')}")
    for _ in range(repeats):
        start = time.perf_counter()
        running.embed(inputs)
        speeds.append(len(inputs) / (time.perf_counter() - start))
    if spec.is_local and capture.schedule is not None and (not variant.expected or spec.kind == "st"):
        in_model = lab.bench.local_engine(spec).call("forward_share", texts=inputs).body["share"]
    return Timed(lab.compare(capture), speeds, in_model, read_back, not variant.is_yardstick, variant.spec)


def variants_of(
    timings: Sequence[Timed], names: Sequence[str] = (), releases: Sequence[str] = ()
) -> list[switches.Variant]:
    """The timed engines with one switch changed at a time, and sentence-transformers as a yardstick."""
    found = [
        variant
        for timed in timings
        for variant in switches.variants(timed.as_written, timed.settings, list(names), list(releases))
    ]
    if timings and not any(timed.spec.kind == "st" for timed in timings):
        precision = timings[0].comparison.precision
        for dtype in ("float32" if precision in EMULATED else precision, "float32"):
            found.append(switches.Variant(parse_spec(f"st:dtype={dtype}"), {"dtype": dtype}, is_yardstick=True))
    by_subject = {variant.subject: variant for variant in found}
    return [variant for subject, variant in by_subject.items() if subject not in {timed.subject for timed in timings}]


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
