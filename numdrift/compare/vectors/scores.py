"""Rerankers and classifiers. Their outputs travel as vectors, with a value for each label."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.compare.setup import rounding_in
from numdrift.compare.vectors.comparison import VectorComparison
from numdrift.measure.floor import median_fits
from numdrift.measure.scores import ScoreMetric, score_changes, score_limits, score_ratio
from numdrift.measure.verdict import Limits, largest
from numdrift.protocol.inputs import are_pairs
from numdrift.records.results import HEALTHY, Cause
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, listing, size


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ScoreComparison(VectorComparison):
    """How far a reranker's or classifier's scores are from the expected ones. `table` has a row for each input.

    `errors` are in logits. One input's rounding error is a single draw, so every input has the worst as its `floor`.
    """

    metric: ScoreMetric
    mean_floor: float

    noun = "score"

    @property
    def calibrated_limits(self) -> Limits:
        return score_limits(self.precision)

    @property
    def ratio(self) -> float:
        return score_ratio(self.errors, self.floor, self.mean_floor)

    @property
    def fits_precision(self) -> bool:
        return not self.same_width or median_fits(self.errors, self.mean_floor, self.limits)

    @property
    def impossible(self) -> np.ndarray:
        """The probabilities outside 0 to 1."""
        return np.isinf(self.errors)

    @property
    def is_broken(self) -> bool:
        return super().is_broken or bool(self.impossible.any())

    @cached_property
    def gaps(self) -> np.ndarray:
        """Scores have no cosine."""
        return np.full(self.compared, np.nan)

    @cached_property
    def saturated(self) -> np.ndarray:
        """The inputs whose stored score is too coarse to show an error that would fail."""
        return self.metric.blur(self.vectors) > self.allowed if self.same_width else np.zeros(self.compared, bool)

    @property
    def can_pass(self) -> bool:
        return super().can_pass and not np.isinf(self.metric.blur(self.vectors)).all()

    @cached_property
    def changes(self) -> dict[str, float]:
        """On the user's own inputs."""
        end = len(self.given_texts)
        return score_changes(self.vectors[:end], self.truth[:end], self.given_texts, self.metric.activation)

    @cached_property
    def table_with_probes(self) -> pd.DataFrame:
        table = super().table_with_probes.drop(columns="cosine")
        best = self.truth.argmax(1)[:, None]  # of several labels, the expected one is shown
        table["score"] = np.take_along_axis(self.vectors, best, 1)[:, 0] if self.same_width else np.nan
        table["expected"] = np.take_along_axis(self.truth, best, 1)[:, 0]
        if are_pairs(self.inputs):
            table[["query", "document"]] = table.pop("text").tolist()
        return table

    def _metrics_of_kind(self) -> dict[str, Any]:
        activation = self.metric.activation or "none"
        return {"score_activation": activation, "saturated": int(self.saturated.sum()), **self.changes}

    def _causes_between(self) -> list[Cause]:
        return []

    @property
    def cost(self) -> Sentence:
        found, parts = self.changes, []
        if "labels_changed" in found:
            inputs = count(int(found["labelled"]), "input")
            parts.append(say("the label changes for {:,} of {}", found["labels_changed"], inputs))
        if "queries" in found:
            queries = count(int(found["queries"]), "query", "queries")
            parts.append(say("the best hit changes for {:,} of {}", found["best_hits_changed"], queries))
        if "rank_correlation" in found:
            parts.append(say("the rank correlation is {:.3f}", found["rank_correlation"]))
        if not parts:
            return Sentence()
        if self.capture.probes:
            return say("Without the probe inputs, {}.", listing(parts))
        return say("{}.", listing(parts)).capitalize()

    @property
    def symptom(self) -> Sentence:
        """Completes "The scores ..."."""
        total = count(self.compared, "input")
        if not self.same_width:
            return say("number {} for each input, where {} are expected", self.vectors.shape[1], self.truth.shape[1])
        if broken := int(self.broken.sum()):
            return say("are NaN or infinite for {:,} of {}", broken, total)
        if outside := int(self.impossible.sum()):
            activation = Public(self.metric.activation)
            return say("lie outside 0 to 1 for {:,} of {}, although the model ends in a {}", outside, total, activation)
        differ = say("differ from {} by up to {} in a logit", self.theirs, size(self.max_error))
        failing = int(self.failing.sum())
        return say("{}, for {:,} of {}", differ, failing, total) if failing else differ

    @property
    def impact(self) -> Sentence:
        return paragraph(say("The scores {}.", self.symptom), self.cost)

    @property
    def breakage(self) -> Sentence:
        return self.impact

    @property
    def difference(self) -> Sentence:
        if self.gap_verdict == "inconclusive" and self.ratio <= self.limits.rounding and self.saturated.all():
            return say("Every score is stored as 0 or 1, which says nothing of its logit. Give the engine's logits.")
        if self.gap_verdict in HEALTHY:
            start = say("The scores match {}, to within {} in a logit.", self.theirs, size(self.max_error))
        else:
            start = self.impact
        if self.tolerance or self.without_floor:
            return start
        return say(
            "{start} The mean difference is {mean}, and {rounding} explains about {floor} ({most} at most).",
            start=start,
            mean=size(float(np.nanmean(self.errors))),
            rounding=rounding_in(self.precision),
            floor=size(self.mean_floor),
            most=size(largest(self.floor)),
        )

    @property
    def blind_spot(self) -> Sentence:
        return say("A fault that moves a few logits by less than {} would not show.", size(self.smallest_visible_error))

    @property
    def remarks(self) -> list[Sentence]:
        remarks = []
        if self.gap_verdict == "rounding":
            if saturated := int(self.saturated.sum()):
                total = count(self.compared, "input")
                remarks.append(
                    say("For {:,} of {}, the score is stored too coarsely to show even that.", saturated, total)
                )
            remarks.append(self.cost)
        return remarks + super().remarks
