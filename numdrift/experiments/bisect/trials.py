"""Start an engine, and ask it often enough to be sure whether it has the fault."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numdrift.compare.comparison import Comparison
from numdrift.compare.measurement import WORST_FIRST
from numdrift.engines.spec import EngineSpec
from numdrift.experiments.bisect.checks import OutputCheck, Reading
from numdrift.measure.statistics import share_interval
from numdrift.measure.subsets import smallest_subset
from numdrift.records.errors import EngineError
from numdrift.records.progress import progress
from numdrift.records.results import Verdict
from numdrift.records.sentences import Sentence, said_by
from numdrift.records.wording import count

# How long an engine is asked for a fault that has not shown yet.
LOOK_SECONDS = 30
FEWEST_LOOKS = 3
MOST_LOOKS = 30
SHRINKING_TESTS = 16
TRIES_IF_UNSTEADY = 4  # for each of those tests
CLEARLY = 3  # times the limit for a defect, which a shrunk input must keep if the whole has it
# How often a failing engine is asked, or started, to measure how often it fails.
RATE_REQUESTS = 10
MORE_IF_UNSTEADY = 30
RATE_STARTS = 8
# The most passes that are asked of a cured engine.
MOST_REQUESTS = 100
MOST_STARTS = 12
MISS = 0.001  # the accepted chance that a trial passes by luck


@dataclass(frozen=True)
class Fault:
    whole: Comparison  # the comparison in which it first showed
    rows: list[int] | None  # the shrunk input; None if it needs the whole
    failures: int
    attempts: int
    ratio: float  # on that input
    by_start: bool = False  # whether an attempt is a start of the engine, and not a request

    @property
    def is_steady(self) -> bool:
        return self.failures == self.attempts

    @property
    def lowest_rate(self) -> float:
        return share_interval(self.failures, self.attempts)[0]

    @property
    def repeats(self) -> int:
        """How many attempts must pass before an engine counts as cured."""
        needed = math.ceil(math.log(MISS) / math.log(1 - self.lowest_rate))
        return min(needed, MOST_STARTS if self.by_start else MOST_REQUESTS)

    @property
    def miss(self) -> float:
        return (1 - self.lowest_rate) ** self.repeats


@dataclass(frozen=True)
class EngineTrial:
    verdict: Verdict
    ratio: float = math.nan
    requests: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    reported: dict[str, Any] = field(default_factory=dict)  # for the arguments that were to be read back
    reason: Sentence = field(default_factory=Sentence)  # why it could not run


def _failures(readings: list[Reading]) -> list[Reading]:
    return [reading for reading in readings if reading.verdict == "defect"]


class FaultTester:
    """The first engine that fails has its input shrunk and its rate measured. Later ones are asked accordingly."""

    def __init__(self, check: OutputCheck[Any], looks: int, on_fault: Callable[[Comparison], None]) -> None:
        self.check, self.looks, self.on_fault = check, looks, on_fault
        self.fault: Fault | None = None
        self.last: Any = None  # the latest comparison of the whole input
        self.starts = 0

    def run(self, spec: EngineSpec, read_back: Sequence[str] = ()) -> EngineTrial:
        self.starts += 1
        try:
            readings = self._repeat(spec, self.fault) if self.fault else self._look(spec)
            worst = min(readings, key=lambda reading: WORST_FIRST.index(reading.verdict))
            reported = self._reported(spec, worst.settings, read_back)
        except EngineError as error:
            return EngineTrial("not-run", reason=said_by(error))
        finally:
            spec.engine.end_trial()
        return EngineTrial(worst.verdict, worst.ratio, len(readings), worst.settings, reported)

    def _reported(self, spec: EngineSpec, settings: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
        others = [name for name in names if name not in settings]
        asked = self.check.resolved(spec, others) if others and spec.engine.passes_on_any_key else {}
        return {name: settings.get(name, asked.get(name)) for name in names}

    def _ask(self, spec: EngineSpec, rows: list[int] | None, failing: Comparison | None) -> Reading:
        """One request with these `rows`, or with the whole input."""
        if rows is not None:
            return self.check.part(spec, failing, rows)
        self.last, reading = self.check.whole(spec, failing)
        return reading

    def _look(self, spec: EngineSpec) -> list[Reading]:
        """Ask until a fault shows, and then study it."""
        readings = [self._ask(spec, None, None)]
        deadline = time.monotonic() + LOOK_SECONDS
        while readings[-1].verdict != "defect" and len(readings) < (self.looks or MOST_LOOKS):
            if not self.looks and len(readings) >= FEWEST_LOOKS and time.monotonic() > deadline:
                break
            readings.append(self._ask(spec, None, None))
        if readings[-1].verdict != "defect":
            return readings
        self.on_fault(self.last)
        self.fault = self._study(spec, self.last, readings)
        # Later trials are asked with the shrunk input, so its ratio is the one that they compare with.
        return [*readings[:-1], readings[-1]._replace(ratio=self.fault.ratio)]

    def _study(self, spec: EngineSpec, failing: Comparison, looks: list[Reading]) -> Fault:
        """`looks` are the requests so far, of which the last has failed."""
        shrunk = None if self.check.exact else self._shrunk(spec, failing, looks)  # bits change with the batch
        progress(f"{spec.name}: repeating the request, to see how often it fails")
        has_passed = len(looks) > 1
        if shrunk:
            readings = self._readings_for_rate(spec, shrunk, failing, has_passed)
            if failures := _failures(readings):
                return Fault(failing, shrunk, len(failures), len(readings), failures[0].ratio)
        readings = self._readings_for_rate(spec, None, failing, has_passed) + looks
        failures = _failures(readings)
        return Fault(failing, None, len(failures), len(readings), failures[0].ratio)

    def _readings_for_rate(
        self, spec: EngineSpec, rows: list[int] | None, failing: Comparison, has_passed: bool
    ) -> list[Reading]:
        readings = [self._ask(spec, rows, failing) for _ in range(RATE_REQUESTS)]
        if has_passed or len(_failures(readings)) < len(readings):
            readings += [self._ask(spec, rows, failing) for _ in range(MORE_IF_UNSTEADY)]
        return readings

    def _shrunk(self, spec: EngineSpec, failing: Comparison, looks: list[Reading]) -> list[int] | None:
        progress(f"{spec.name}: shrinking the input")
        enough = min(looks[-1].ratio / 2, CLEARLY * failing.limits.defect)
        tries = 1 if len(looks) == 1 else TRIES_IF_UNSTEADY

        def fails(rows: list[int]) -> bool:
            readings = (self._ask(spec, sorted(rows), failing) for _ in range(tries))
            return any(reading.verdict == "defect" and reading.ratio >= enough for reading in readings)

        if not (rows := self.check.likeliest_rows(failing)):
            return None
        found = rows[:1] if fails(rows[:1]) else smallest_subset(rows, fails, SHRINKING_TESTS)
        return sorted(found) if len(found) < len(rows) else None

    def _repeat(self, spec: EngineSpec, fault: Fault) -> list[Reading]:
        """What passes on the shrunk input must then pass on the whole."""
        readings: list[Reading] = []
        rows = fault.rows
        while len(readings) < fault.repeats:
            if readings and fault.by_start:
                self._restart(spec)
            readings.append(self._ask(spec, rows, fault.whole))
            if rows and readings[-1].settings.get("dtype") not in (fault.whole.settings.get("dtype"), "float32"):
                readings, rows = [], None  # another release's own dtype, whose floor the whole input gives
            elif readings[-1].verdict == "defect":
                return readings
        return [*readings, self._ask(spec, None, fault.whole)] if rows else readings

    def _restart(self, spec: EngineSpec) -> None:
        self.starts += 1
        self.check.stop(spec)

    def measure_by_start(self, spec: EngineSpec) -> None:
        """For a fault that is decided when the engine starts, as by a kernel that is chosen by timing."""
        assert self.fault
        progress(f"{spec.name}: it passed after a new start, so it is started {count(RATE_STARTS, 'more time')}")
        failures = 1  # of the two starts so far
        for _ in range(RATE_STARTS):
            self._restart(spec)
            failures += self._ask(spec, self.fault.rows, self.fault.whole).verdict == "defect"
        spec.engine.end_trial()
        self.fault = replace(self.fault, failures=failures, attempts=RATE_STARTS + 2, by_start=True)
