"""Time an engine's settings, and judge the accuracy of each."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numdrift.experiments import switches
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
from numdrift.records.wording import count, progress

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
