"""At which stage do two engines part? Everything here is computed from the traces in two captures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from numdrift.compare.logprobs.passes import shared_length
from numdrift.compare.measurement import WORST_FIRST
from numdrift.compare.pair import (
    causes_of,
    hidden_by_agreement,
    metrics_of,
    precisions_of,
    which_side,
    without_reference,
)
from numdrift.compare.setup import rounding_in, when_recorded
from numdrift.compare.vectors.comparison import Analysis, VectorComparison
from numdrift.engines.spec import short_names
from numdrift.experiments.trace import StoredTrace, Trace, untrusted, verdict_by_stages
from numdrift.measure.logprobs import mean_and_worst
from numdrift.measure.scale import TAIL, USUAL_IN_VECTORS, Scale, usual_between, wide_stage_limits
from numdrift.measure.stages import sketch_gaps, stage_limits
from numdrift.measure.verdict import Limits, largest
from numdrift.records.errors import InputError
from numdrift.records.results import HEALTHY, Finding, Verdict
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, listing, size


@dataclass(frozen=True, eq=False, repr=False)
class TracePair(Analysis):
    """How far two engines' activations are apart after each stage. `finding.where` is the first that differs."""

    comparison: VectorComparison

    @property
    def _sides(self) -> tuple[StoredTrace, StoredTrace]:
        """The engine's, and the baseline's."""
        assert self.against
        return StoredTrace(self.capture), StoredTrace(self.against)

    @cached_property
    def by_engine(self) -> Sequence[Trace]:
        traces = [Trace(side) for side in self.comparison.judged]
        return traces if all(trace.stages for trace in traces) else []

    @property
    def limits(self) -> Limits:
        precision = self.comparison.precision
        return stage_limits(precision) if self.by_engine else wide_stage_limits(precision)

    @cached_property
    def rows(self) -> list[int]:
        """The texts that both traces followed."""
        one, other = self._sides
        if not (one.sketched and other.sketched):
            raise InputError(
                say("In {}, one trace is from an earlier numdrift. Trace that engine again.", self.subject)
            )
        if not (rows := [row for row in one.rows if row in other.rows]):
            raise InputError(
                say("In {}, the traces followed different texts. Trace both with the same `rows`.", self.subject)
            )
        return rows

    def _gaps(self, row: int, stages: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """By stage, the gaps of the tokens that both sides computed from the same text, and whether all bits agree."""
        one, other = self._sides

        def stored(side: StoredTrace, name: str) -> np.ndarray:
            return side.arrays[f"{name}/{row}"][[side.sketched.index(stage) for stage in stages]]

        name = f"positions/{row}"
        positions, in_one, in_other = np.intersect1d(one.arrays[name], other.arrays[name], return_indices=True)
        is_shared = positions < shared_length(one.tokens_of(row), other.tokens_of(row))  # greedy texts may fork
        gaps = sketch_gaps(stored(one, "sketch")[:, in_one[is_shared]], stored(other, "sketch")[:, in_other[is_shared]])
        return gaps, stored(one, "checksums") == stored(other, "checksums")

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each stage that both sides have: the gap between their activations, and what rounding explains."""
        if self._failed_checks or self.comparison.retokenized:
            return pd.DataFrame(columns=["stage", "gap", "largest_gap", "floor", "ratio", "same_bits"])
        one, other = self._sides
        names = [name for name in one.sketched if name in other.sketched]
        names = [name for name in names if all(name in trace.table["stage"].tolist() for trace in self.by_engine)]
        by_row, same = zip(*(self._gaps(row, names) for row in self.rows))
        gaps = np.concatenate(by_row, 1)
        table = pd.DataFrame({"stage": names, "gap": gaps.mean(1), "largest_gap": gaps.max(1)})
        floors = self._measured_floors(names) if self.by_engine else self._estimated_floors(table)
        ratios = [mean_and_worst(stage.mean(), stage.max(), *floor) for stage, floor in zip(gaps, floors)]
        return table.assign(floor=[floor for floor, _ in floors], ratio=ratios, same_bits=np.all(same, 0))

    def _measured_floors(self, names: list[str]) -> list[tuple[float, float]]:
        """For the mean token and for the worst."""
        one, other = ({stage.name: stage.accumulated_floors for stage in trace.stages} for trace in self.by_engine)
        return [(np.hypot(one[n].mean(), other[n].mean()), np.hypot(one[n].max(), other[n].max())) for n in names]

    def _estimated_floors(self, table: pd.DataFrame) -> list[tuple[float, float]]:
        """Rounding error grows with depth, so a stage may also be as far apart as the healthy ones before it."""
        _, baseline = self._sides
        movements = dict(zip(baseline.sketched, baseline.arrays.get("movement", [])))
        precisions, _ = precisions_of([side.capture for side in self._sides], self.reference, "bfloat16")
        usual = usual_between(USUAL_IN_VECTORS, *precisions)
        floors = []
        healthy_mean = healthy_worst = 0.0  # the largest gaps before the first stage that stands out
        is_healthy = True
        for name, mean, worst in table[["stage", "gap", "largest_gap"]].to_numpy():
            mean_floor = max(Scale(usual, movements.get(name), self.limits).floor, healthy_mean)
            worst_floor = max(TAIL * mean_floor, healthy_worst)
            floors.append((mean_floor, worst_floor))
            is_healthy &= mean_and_worst(mean, worst, mean_floor, worst_floor) <= self.limits.rounding
            if is_healthy:
                healthy_mean, healthy_worst = max(healthy_mean, mean), max(healthy_worst, worst)
        return floors

    @property
    def _failed_checks(self) -> list[Sentence]:
        return list(dict.fromkeys(name for side in self._sides for name in side.failed_checks))

    @property
    def _wrong_alone(self) -> list[Trace]:
        """The sides with a wrong stage that the other lacks. A stage's own error shows less than a gap can."""
        wrong = [trace for trace in self.by_engine if trace.culprit and trace.verdict == "defect"]
        return [] if len(wrong) == 2 and wrong[0].finding.where == wrong[1].finding.where else wrong

    @property
    def ratio(self) -> float:
        return largest(np.array([*self.table["ratio"], *(trace.worst.own_ratio for trace in self._wrong_alone)], float))

    @cached_property
    def parting(self) -> pd.Series | None:
        """The table's row for the stage that creates the difference."""
        table = self.table
        is_wrong_alone = table["stage"].isin([trace.finding.where for trace in self._wrong_alone])
        surest_first = [is_wrong_alone | (table["ratio"] > self.limits.defect), table["ratio"] > self.limits.rounding]
        if self.comparison.must_be_identical:
            surest_first.insert(0, ~table["same_bits"])
        return next((table[differs].iloc[0] for differs in surest_first if differs.any()), None)

    @cached_property
    def gap_verdict(self) -> Verdict:
        """About the two sides alone, whatever the reference says of each."""
        outputs = self.comparison.between
        ratio = np.inf if outputs.retokenized or outputs.verdict == "defect" else self.ratio
        same_bits = outputs.same_bits and bool(self.table["same_bits"].all())
        return verdict_by_stages(ratio, self.limits, outputs, same_bits)

    def _location(self, verdict: Verdict) -> tuple[str | None, Sentence]:
        outputs, table = self.comparison.between, self.table
        if outputs.retokenized:
            texts = count(outputs.retokenized, "text")
            return "tokenizer", say("The token ids differ for {}, before any layer runs.", texts)
        if self.parting is not None:
            return self.parting["stage"], self._parting_in_words(self.parting)
        with_other_bits = table["stage"][~table["same_bits"]].tolist()
        how = say("agree within rounding error") if with_other_bits else say("have the same bits")
        alike = say("All {} {}", count(len(table), "stage"), how)
        if verdict in HEALTHY and with_other_bits:
            return None, say("{}. The bits first differ at {}.", alike, Public(with_other_bits[0]))
        changes = list(dict.fromkeys(change for side in self._sides for change in side.changes))
        if verdict not in HEALTHY and changes:
            return None, say("{}, but tracing needed {}, which may hide the difference.", alike, listing(changes))
        if verdict in HEALTHY or outputs.verdict != "defect":
            return None, say("{}.", alike)
        last = "pooler" if self.reference.recipe.output == "embedding" else "head"
        return last, say("{} for the followed texts, so the difference is created in the {}.", alike, Public(last))

    def _parting_in_words(self, stage: pd.Series) -> Sentence:
        parting = say(
            "The two sides part at {stage}, where their activations are {gap} apart on average and {rounding} explains"
            " about {floor}.",
            stage=Public(stage["stage"]),
            gap=size(stage["gap"]),
            rounding=rounding_in(self.comparison.precision),
            floor=size(stage["floor"]),
        )
        earlier = self.table["ratio"].iloc[: self.table["stage"].tolist().index(stage["stage"])]
        if earlier.max() <= self.limits.rounding:
            return paragraph(parting, say("Everything before it matches."))
        return parting

    def _findings(self) -> list[Finding]:
        whole, captures = self.comparison, [side.capture for side in self._sides]
        verdicts = [trace.verdict for trace in self.by_engine] or whole.side_verdicts
        metrics = {"end_to_end_ratio": whole.ratio, **metrics_of(captures, verdicts)}
        if failed := self._failed_checks:
            summary = untrusted(say("A trace"), failed)
            return [Finding(self.subject, "inconclusive", summary, metrics=metrics), *self._hidden("inconclusive")]
        verdict = self.gap_verdict
        where, located = self._location(verdict)
        sentences = [located] if whole.between.verdict in HEALTHY else [whole.between.in_words, located]
        if verdicts:
            sentences.append(which_side(verdict, captures, verdicts))
        elif whole.scale:
            sentences.append(without_reference(verdict, whole.other, whole.scale))
        metrics |= {
            "noise_ratio": self.ratio,
            "rows": self.rows,
            "stages": len(self.table),
            "stages_out_of_bounds": self.table["stage"][self.table["ratio"] > self.limits.defect].tolist(),
        }
        causes = []
        if verdict not in HEALTHY:
            names = short_names([trace.spec for trace in self.by_engine])
            causes = causes_of([(name, trace.finding) for name, trace in zip(names, self.by_engine)])
        summary = paragraph(*sentences, when_recorded(*captures))
        return [Finding(self.subject, verdict, summary, where, metrics, causes), *self._hidden(verdict)]

    def _hidden(self, verdict: Verdict) -> list[Finding]:
        """Each side's own finding, if it is worse: that of its trace, or else that of its outputs."""
        found = []
        for number, side in enumerate(self.comparison.judged):
            own = [self.by_engine[number].finding, side.finding] if self.by_engine else [side.finding]
            worst = min(own, key=lambda finding: WORST_FIRST.index(finding.verdict))
            if hidden_by_agreement(verdict, worst, side.quantized):
                found.append(worst)
        return found
