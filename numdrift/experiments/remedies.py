"""Time an engine's settings, judge the accuracy of each, and recommend the cheapest that is accurate enough."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numdrift.compare.vectors.comparison import Analysis, VectorComparison
from numdrift.engines.spec import EngineSpec, parse_spec, told_apart
from numdrift.experiments import switches
from numdrift.inputs.texts import as_texts, check_sides
from numdrift.lab import AnyEngine, Lab
from numdrift.measure.floor import EMULATED
from numdrift.protocol.inputs import Given
from numdrift.records.errors import EngineError, InputError
from numdrift.records.progress import progress
from numdrift.records.results import HEALTHY, Finding, Verdicts
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, size

NEEDS_LIVE_ENGINE = say("Saved vectors have no settings to change. Name a live engine.")


@dataclass(frozen=True, eq=False, repr=False)
class Timed(Analysis):
    """One setting's accuracy and speed."""

    comparison: VectorComparison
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
        return self.comparison.max_error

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
        speed = say("{:,.1f} texts a second ({:,.1f} to {:,.1f}).", self.speed, slowest, fastest)
        summary = paragraph(speed, found.summary)
        return [replace(found, summary=summary, metrics=found.metrics | metrics | self.recommendation)]


def time_engine(
    lab: Lab, engine: AnyEngine | switches.Variant, texts: Sequence[Given], repeats: int = 3, tolerance: float = 0
) -> Timed:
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
    running = lab.bench.engine(spec)
    progress(f"{spec.name}: timing {count(repeats, 'repeat')}")
    speeds = []
    for _ in range(repeats):
        start = time.perf_counter()
        running.embed(inputs)
        speeds.append(len(inputs) / (time.perf_counter() - start))
    in_model = None
    is_set_against_yardstick = not variant.expected or spec.engine.is_yardstick
    if spec.is_local and capture.schedule is not None and is_set_against_yardstick:
        in_model = lab.bench.local_engine(spec).call("forward_share", texts=inputs).body["share"]
    return Timed(lab.compare(capture), speeds, in_model, read_back, not variant.is_yardstick, variant.spec)


def variants_of(
    timings: Sequence[Timed], names: Sequence[str] = (), releases: Sequence[str] = ()
) -> list[switches.Variant]:
    """The timed engines with one switch changed at a time, and sentence-transformers as a yardstick."""
    found = [
        variant for timed in timings for variant in switches.variants(timed.as_written, timed.settings, names, releases)
    ]
    if timings and not any(timed.spec.engine.is_yardstick for timed in timings):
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
    notes: list[Sentence]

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
    as_fast = [timed for timed in accurate if max(timed.speeds) >= min(fastest.speeds)]
    # Errors that agree to one digit count as equal.
    return min(as_fast, key=lambda timed: (float(f"{timed.error:.0e}"), -timed.speed))


def advise(timings: Sequence[Timed]) -> Advice:
    """The recommendation, and the answers to the two usual questions."""
    named = dict(zip(timings, told_apart([timed.spec for timed in timings])))
    answers = [answer for answer in (_price_of_float32(named), _against_yardstick(timings)) if answer]
    found = best_of(timings)
    if not found:
        notes = [say("No setting of your engine was accurate. Run `triage` for the cause.")] if timings else []
        return Advice(list(timings), None, notes + answers)
    pasted = found.spec.engine.to_paste(found.spec, found.settings, found.reference.model.source.name)
    best = replace(found, recommendation={"recommended": True, **pasted})
    recommendation = say(
        "No accurate setting is clearly faster than {}: {:,.1f} texts a second, worst error {}.",
        named[found].name,
        best.speed,
        size(best.error),
    )
    commands = [say("{}: `{}`", Public(way).capitalize(), command) for way, command in pasted.items()]
    return Advice([best if timed is found else timed for timed in timings], best, [recommendation, *commands, *answers])


def _price_of_float32(named: dict[Timed, EngineSpec]) -> Sentence | None:
    by_speed = sorted((timed for timed in named if timed.is_users), key=lambda timed: -timed.speed)
    in_half = [timed for timed in by_speed if timed.settings.get("dtype") != "float32"]
    full = next((timed for timed in by_speed if timed.accurate and timed not in in_half), None)
    half = next((timed for timed in in_half if timed.accurate), None)
    if not (full and in_half):
        return None
    if not half:
        answer = say("Not with these settings: none in half precision was accurate.")
    elif min(half.speeds) > max(full.speeds):
        answer = say(
            "{name} is accurate and {gain:.1f} times as fast, with a worst error of {error} in place of {before}.",
            name=named[half].capitalized_name,
            gain=half.speed / full.speed,
            error=size(half.error),
            before=size(full.error),
        )
    else:
        answer = say(
            "You do not pay for it on this device: float32 runs at {:.1f} times the speed of the best accurate"
            " half-precision setting.",
            full.speed / half.speed,
        )
    return say("How do I avoid paying for float32? {}", answer)


def _against_yardstick(timings: Sequence[Timed]) -> Sentence | None:
    pairs = [
        (own, yardstick)
        for own in timings
        for yardstick in timings
        if own.spec.engine.makes_own_batches
        and yardstick.spec.engine.is_yardstick
        and own.settings["dtype"] == yardstick.settings["dtype"]
    ]
    if not pairs:
        return None
    own, yardstick = pairs[0]  # the engine as the user runs it
    name, other = own.spec.engine.name, yardstick.spec.engine.name
    ratio = say(
        "in {} {} runs at {:.2f} times its speed", Public(own.settings["dtype"]), name, own.speed / yardstick.speed
    )
    if max(own.speeds) < min(yardstick.speeds):
        sentences = [say("Why is {} slower than {}? Here {}.", name, other, ratio)]
    else:
        sentences = [say("{} is not slower than {} here: {}.", name, other, ratio)]
    if own.in_model and yardstick.in_model:
        own_ms, other_ms = 1000 / own.speed, 1000 / yardstick.speed
        sentences.append(
            say(
                "For each text the forward pass takes {own_pass:.2f} ms against {other_pass:.2f}, and the work around"
                " it (tokenizing, scheduling, pooling, outputs) {own_rest:.2f} ms against {other_rest:.2f}.",
                own_pass=own_ms * own.in_model,
                other_pass=other_ms * yardstick.in_model,
                own_rest=own_ms * (1 - own.in_model),
                other_rest=other_ms * (1 - yardstick.in_model),
            )
        )
    if yardstick.capture.schedule is not None:
        tokens, padding = yardstick.capture.schedule[:, 4:].sum(0)
        share = padding / (tokens + padding)
        sentences.append(say("Padding is {:.0%} of what {} computes; {} has none.", share, other, name))
    return paragraph(*sentences)
