"""What both kinds of bisection say about the fault itself."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numdrift.compare.comparison import Comparison
from numdrift.compare.measurement import Measurement
from numdrift.compare.pair import metrics_of, which_side
from numdrift.compare.setup import AnyCapture
from numdrift.engines.reference import Reference
from numdrift.engines.spec import EngineSpec
from numdrift.experiments.bisect.trials import Fault
from numdrift.measure.statistics import CONFIDENCE, share_interval
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.sentences import Sentence, say
from numdrift.records.wording import count

SURE = 0.05  # the largest chance of a lucky pass that needs no warning


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Bisection(Measurement):
    """`table` has a row for each trial, and `first` is the comparison that shows the fault, if there is one."""

    engine: EngineSpec
    first: Comparison
    symptom: Sentence
    fault: Fault | None
    starts: int
    set_aside: Comparison | None = None  # the comparison with the other engine, if that proved no guide

    @property
    def spec(self) -> EngineSpec:
        return self.engine

    @property
    def capture(self) -> AnyCapture:
        return self.first.capture

    @property
    def reference(self) -> Reference:  # type: ignore[override]
        return self.first.reference

    def about_the_sides(self) -> list[Sentence]:
        pair = self.set_aside or self.first
        if pair.against is None:
            return []
        if not pair.judged:
            return [say("No reference ran, so this is weaker evidence, and which side is right is not known.")]
        which = which_side(pair.between.verdict, (pair.capture, pair.against), pair.side_verdicts)
        if not self.set_aside:
            return [which]
        so = say("So the engine was judged against Hugging Face, and not against {}.", pair.other)
        if pair.between.verdict in HEALTHY:
            return [say("It agrees with {}.", pair.other), which, so]
        return [which, so]

    @property
    def about_the_other_side(self) -> list[Finding]:
        """The engine that was named as the good one, if it is not."""
        if self.set_aside and (other := self.set_aside.judged[1]).verdict not in HEALTHY:
            return [other.finding]
        return []

    def about_the_fault(self) -> list[Sentence]:
        if not (fault := self.fault):
            return []
        sentences = []
        if fault.rows:
            sentences.append(say("It shows with {}.", count(len(fault.rows), "text")))
        if not fault.is_steady:
            attempt = "start" if fault.by_start else "request"
            low, high = share_interval(fault.failures, fault.attempts)
            sentences.append(
                say(
                    "It comes and goes, and showed in {failures} of {attempts} ({low:.0%} to {high:.0%}). So each trial"
                    " had to pass {repeats}.",
                    failures=fault.failures,
                    attempts=count(fault.attempts, attempt),
                    low=low,
                    high=high,
                    repeats=count(fault.repeats, attempt),
                )
            )
        if fault.miss > SURE:
            sentences.append(say("A trial may still have passed by luck, with a chance of up to {:.0%}.", fault.miss))
        return sentences

    def fault_metrics(self) -> dict[str, Any]:
        finding = self.first.findings[0] if self.first.is_pair else self.first.finding  # a pair's first is its gap
        metrics = {**finding.metrics, "engine_starts": self.starts}
        metrics.pop("next_notebook", None)
        if (pair := self.set_aside) and pair.against:
            metrics |= metrics_of((pair.capture, pair.against), pair.side_verdicts)
        if fault := self.fault:
            metrics |= {"failure_rate": fault.failures / fault.attempts, "attempts": fault.attempts}
            if fault.rows:
                metrics["smallest_batch"] = fault.rows
        return metrics


def could_have_hidden(requests: int) -> Sentence:
    if requests == 1:
        return say("It was asked once, so a fault that comes and goes could have hidden.")
    return say(
        "It passed {}, so a fault in fewer than {:.0%} of them could have hidden. Raise `repeats` to see rarer ones.",
        count(requests, "request"),
        1 - (1 - CONFIDENCE) ** (1 / requests),
    )
