"""At which stage do two engines part? Everything here is computed from the traces in two captures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from numdrift.experiments.trace import Trace
from numdrift.measure.logprobs import mean_and_worst
from numdrift.measure.scale import TAIL, USUAL_IN_VECTORS, Scale, usual_between, wide_stage_limits
from numdrift.measure.stages import sketch_gaps, stage_limits
from numdrift.measure.verdict import Limits, judge, largest
from numdrift.outputs.embeddings.comparison import Analysis
from numdrift.outputs.logprobs.errors import shared_length
from numdrift.outputs.measurement import WORST_FIRST
from numdrift.outputs.pairs import sides
from numdrift.outputs.pairs.vectors import VectorPair
from numdrift.outputs.setup import rounding_in, when_recorded
from numdrift.protocol.channel import Message
from numdrift.records.errors import InputError
from numdrift.records.results import HEALTHY, Finding, Verdict
from numdrift.records.wording import count, listing, size


@dataclass(frozen=True, eq=False, repr=False)
class TracePair(Analysis):
    """How far two engines' activations are apart after each stage. `finding.where` is the first that differs."""

    comparison: VectorPair

    @property
    def _recorded(self) -> list[Message]:
        return [capture.inside for capture in (self.capture, self.against) if capture and capture.inside]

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
        one, other = (side.body for side in self._recorded)
        if not (one.get("sketched") and other.get("sketched")):
            raise InputError(f"In {self.subject}, one trace is from an earlier numdrift. Trace that engine again.")
        if not (rows := [row for row in one["rows"] if row in other["rows"]]):
            raise InputError(
                f"In {self.subject}, the traces followed different texts. Trace both with the same `rows`."
            )
        return rows

    def _gaps(self, row: int, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """By stage, the gaps of the tokens that both sides computed from the same text, and whether all bits agree."""
        ids, picked = [], []
        for capture, side in zip((self.capture, self.comparison.against), self._recorded):
            ids.append((capture.token_ids or [])[row].tolist() + side.body["decoded"][side.body["rows"].index(row)])
            stages = [side.body["sketched"].index(name) for name in names]
            picked.append([side.arrays[f"{part}/{row}"][stages] for part in ("sketch", "checksums")])
        first, second = (side.arrays[f"positions/{row}"] for side in self._recorded)
        positions, one, other = np.intersect1d(first, second, return_indices=True)
        is_shared = positions < shared_length(*ids)
        gaps = sketch_gaps(picked[0][0][:, one[is_shared]], picked[1][0][:, other[is_shared]])
        return gaps, picked[0][1] == picked[1][1]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each stage that both sides have: the gap between their activations, and what rounding explains."""
        if self._failed_checks or self.comparison.retokenized:
            return pd.DataFrame(columns=["stage", "gap", "largest_gap", "floor", "ratio", "same_bits"])
        rows, (one, other) = self.rows, (side.body["sketched"] for side in self._recorded)
        names = [name for name in one if name in other]
        by_row, same = zip(*(self._gaps(row, names) for row in rows))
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
        baseline = self._recorded[1]
        movements = dict(zip(baseline.body["sketched"], baseline.arrays.get("movement", [])))
        precisions, _ = sides.precisions_of((self.capture, self.against), self.reference, "bfloat16")
        usual, floors, earlier, is_healthy = usual_between(USUAL_IN_VECTORS, *precisions), [], (0.0, 0.0), True
        for name, gap, worst in table[["stage", "gap", "largest_gap"]].to_numpy():
            floor = max(Scale(usual, movements.get(name), self.limits).floor, earlier[0])
            floors.append((floor, max(TAIL * floor, earlier[1])))
            is_healthy &= mean_and_worst(gap, worst, *floors[-1]) <= self.limits.rounding
            earlier = (max(earlier[0], gap), max(earlier[1], worst)) if is_healthy else earlier
        return floors

    @property
    def _failed_checks(self) -> list[str]:
        return list({name: None for side in self._recorded for name, held in side.body["checks"].items() if not held})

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
        table, whole = self.table, self.comparison
        own = table["stage"].isin([trace.finding.where for trace in self._wrong_alone])
        tests = [~table["same_bits"]] * whole.must_be_identical
        tests += [own | (table["ratio"] > self.limits.defect), table["ratio"] > self.limits.rounding]
        return next((table[test].iloc[0] for test in tests if test.any()), None)

    @cached_property
    def gap_verdict(self) -> Verdict:
        """About the two sides alone, whatever the reference says of each."""
        whole = self.comparison.between
        return judge(
            np.inf if whole.retokenized or whole.verdict == "defect" else self.ratio,
            self.limits,
            error=largest(whole.errors),
            tolerance=whole.tolerance,
            quantized=whole.quantized,
            broken=not whole.same_width or bool(whole.broken.any()),
            same_bits=whole.same_bits and bool(self.table["same_bits"].all()),
            complete=whole.verdict in HEALTHY,
            exact=whole.must_be_identical,
        )

    def _location(self, verdict: Verdict) -> tuple[str | None, str]:
        whole, table, stage = self.comparison.between, self.table, self.parting
        stages = count(len(table), "stage")
        if whole.retokenized:
            return "tokenizer", f"The token ids differ for {count(whole.retokenized, 'text')}, before any layer runs."
        if stage is not None:
            earlier = table["ratio"].iloc[: table["stage"].tolist().index(stage["stage"])]
            before = " Everything before it matches." if earlier.max() <= self.limits.rounding else ""
            return stage["stage"], (
                f"The two sides part at {stage['stage']}, where their activations are {size(stage['gap'])} apart on"
                f" average and {rounding_in(whole.precision)} explains about {size(stage['floor'])}.{before}"
            )
        alike = "have the same bits" if table["same_bits"].all() else "agree within rounding error"
        if verdict in HEALTHY:
            changed = table["stage"][~table["same_bits"]]
            return None, f"All {stages} {alike}." + "".join(
                f" The bits first differ at {name}." for name in changed[:1]
            )
        if changes := list(dict.fromkeys(change for side in self._recorded for change in side.body["changes"])):
            return None, f"All {stages} {alike}, but tracing needed {listing(changes)}, which may hide the difference."
        if whole.verdict != "defect":
            return None, f"All {stages} {alike}."
        last = "head" if self.reference.recipe.output != "embedding" else "pooler"
        return last, f"All {stages} {alike} for the followed texts, so the difference is created in the {last}."

    def _findings(self) -> list[Finding]:
        whole, captures = self.comparison, (self.capture, self.against)
        verdicts = [trace.verdict for trace in self.by_engine] or whole.side_verdicts
        metrics = {"end_to_end_ratio": whole.ratio, **sides.metrics_of(captures, verdicts)}
        if failed := self._failed_checks:
            summary = f"A trace failed its own checks, so it locates nothing. It is not true that {listing(failed)}."
            return [Finding(self.subject, "inconclusive", summary, metrics=metrics), *self._hidden("inconclusive")]
        verdict = self.gap_verdict
        where, located = self._location(verdict)
        sentences = [located] if whole.between.verdict in HEALTHY else [whole.between.in_words, located]
        if verdicts:
            sentences.append(sides.which_side(verdict, captures, verdicts))
        elif whole.scale:
            sentences.append(sides.without_reference(verdict, whole.other, whole.scale))
        out_of_bounds = self.table["stage"][self.table["ratio"] > self.limits.defect].tolist()
        metrics |= {"noise_ratio": self.ratio, "rows": self.rows, "stages": len(self.table)}
        causes = [] if verdict in HEALTHY else sides.causes_of([(t.subject, t.finding) for t in self.by_engine])
        summary = " ".join(sentences) + (when_recorded(self.capture) or when_recorded(whole.against))
        metrics["stages_out_of_bounds"] = out_of_bounds
        return [Finding(self.subject, verdict, summary, where, metrics, causes), *self._hidden(verdict)]

    def _hidden(self, verdict: Verdict) -> list[Finding]:
        """Each side's own finding, if it is worse: that of its trace, or else that of its outputs."""
        found = []
        for number, side in enumerate(self.comparison.judged):
            own = [result.finding for result in (*self.by_engine[number : number + 1], side)]
            worst = min(own, key=lambda finding: WORST_FIRST.index(finding.verdict))
            if sides.hidden_by_agreement(verdict, worst, side.quantized):
                found.append(worst)
        return found
