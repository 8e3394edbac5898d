"""What both kinds of bisection say about the fault itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numdrift.engines.reference import Reference
from numdrift.experiments.bisect.trials import Fault
from numdrift.measure.shares import CONFIDENCE, share_interval
from numdrift.outputs.measurement import Measurement
from numdrift.outputs.pairs import sides
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count

SURE = 0.05  # the largest chance of a lucky pass that needs no warning


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Bisection(Measurement):
    """`table` has a row for each trial, and `first` is the comparison that shows the fault, if there is one."""

    engine: EngineSpec
    first: Any
    symptom: str
    fault: Fault | None
    starts: int
    set_aside: Any = None  # the comparison with the other engine, if that proved no guide

    @property
    def spec(self) -> EngineSpec:
        return self.engine

    @property
    def capture(self) -> Any:
        return self.first.capture

    @property
    def reference(self) -> Reference:  # type: ignore[override]
        return self.first.reference

    def about_the_sides(self) -> list[str]:
        pair = self.set_aside or self.first
        if not pair.is_pair:
            return []
        if not pair.judged:
            return ["No reference ran, so this is weaker evidence, and which side is right is not known."]
        verdicts = [side.verdict for side in pair.judged]
        which = sides.which_side(pair.between.verdict, (pair.capture, pair.against), verdicts)
        if not self.set_aside:
            return [which]
        other = pair.against.spec.subject
        agreement = [f"It agrees with {other}."] if pair.between.verdict in HEALTHY else []
        return [*agreement, which, f"So the engine was judged against Hugging Face, and not against {other}."]

    @property
    def about_the_other_side(self) -> list[Finding]:
        """The engine that was named as the good one, if it is not."""
        other = self.set_aside and self.set_aside.judged[1]
        return [other.finding] if other and other.verdict not in HEALTHY else []

    def about_the_fault(self) -> list[str]:
        if not (fault := self.fault):
            return []
        sentences = [f"It shows with {count(len(fault.rows), 'text')}."] if fault.rows else []
        if not fault.is_steady:
            noun, (low, high) = "start" if fault.by_start else "request", share_interval(fault.failures, fault.attempts)
            sentences.append(
                f"It comes and goes, and showed in {fault.failures} of {count(fault.attempts, noun)} ({low:.0%} to"
                f" {high:.0%}). So each trial had to pass {count(fault.repeats, noun)}."
            )
        if fault.miss > SURE:
            sentences.append(f"A trial may still have passed by luck, with a chance of up to {fault.miss:.0%}.")
        return sentences

    def fault_metrics(self) -> dict[str, Any]:
        metrics = {**(self.first.findings[0] if self.first.is_pair else self.first.finding).metrics}
        metrics["engine_starts"] = self.starts
        if pair := self.set_aside:
            metrics |= sides.metrics_of((pair.capture, pair.against), [side.verdict for side in pair.judged])
        metrics.pop("next_notebook", None)
        if fault := self.fault:
            metrics |= {"failure_rate": fault.failures / fault.attempts, "attempts": fault.attempts}
            metrics |= {"smallest_batch": fault.rows} if fault.rows else {}
        return metrics


def could_have_hidden(requests: int) -> str:
    if requests == 1:
        return "It was asked once, so a fault that comes and goes could have hidden."
    rate = 1 - (1 - CONFIDENCE) ** (1 / requests)
    return (
        f"It passed {count(requests, 'request')}, so a fault in fewer than {rate:.0%} of them could have hidden."
        " `repeats` raises that number."
    )
