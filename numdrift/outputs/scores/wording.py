"""What a comparison of scores has in place of a comparison of vectors."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.measure.scores import score_changes, score_limits, score_ratio
from numdrift.measure.verdict import Limits, largest
from numdrift.outputs.setup import rounding_in
from numdrift.protocol.inputs import are_pairs
from numdrift.records.results import Verdict
from numdrift.records.wording import count, listing, size

OF_VECTORS = ("min_cosine", "median_cosine")


class Scores:
    """Mixed into a `Comparison`. `errors` are in logits."""

    @property
    def limits(self: Any) -> Limits:
        return self.scale.limits if getattr(self, "scale", None) else score_limits(self.precision)

    @property
    def ratio(self: Any) -> float:
        return score_ratio(self.errors, self.floor, self.mean_floor)

    @property
    def verdict(self: Any) -> Verdict:
        """A probability outside 0 to 1 is a defect, whatever the floor and however the engine is quantized."""
        return "defect" if self.impossible.any() else super().verdict  # type: ignore[misc]

    @property
    def impossible(self: Any) -> np.ndarray:
        return np.isinf(self.errors)

    @property
    def gaps(self: Any) -> np.ndarray:
        return np.full(len(self.truth), np.nan)

    @cached_property
    def saturated(self: Any) -> np.ndarray:
        """The inputs whose stored score is too coarse to show an error that would fail."""
        return self.metric.blur(self.vectors) > self.allowed if self.same_width else np.zeros(len(self.truth), bool)

    @property
    def can_pass(self: Any) -> bool:
        is_blind = np.isinf(self.metric.blur(self.vectors)).all()
        return super().can_pass and not is_blind  # type: ignore[misc]

    @cached_property
    def changes(self: Any) -> dict[str, float]:
        """On the user's own inputs."""
        end = len(self.given_texts)
        return score_changes(self.vectors[:end], self.truth[:end], self.given_texts, self.metric.activation)

    @cached_property
    def table_with_probes(self: Any) -> pd.DataFrame:
        table = super().table_with_probes.drop(columns="cosine")  # type: ignore[misc]
        best = self.truth.argmax(1)[:, None]  # of several labels, the expected one is shown
        table["score"] = np.take_along_axis(self.vectors, best, 1)[:, 0] if self.same_width else np.nan
        table["expected"] = np.take_along_axis(self.truth, best, 1)[:, 0]
        if are_pairs(self.inputs):
            table[["query", "document"]] = table.pop("text").tolist()
        return table

    @property
    def metrics(self: Any) -> dict[str, Any]:
        shared = {name: value for name, value in super().metrics.items() if name not in OF_VECTORS}  # type: ignore[misc]
        own = {"score_activation": self.metric.activation or "none", "saturated": int(self.saturated.sum())}
        return shared | own | self.changes

    @property
    def notes(self: Any) -> list[str]:
        return self.sampling_notes

    @property
    def cost(self: Any) -> str:
        found, parts = self.changes, []
        if "labels_changed" in found:
            parts.append(f"the label changes for {found['labels_changed']:,} of {count(found['labelled'], 'input')}")
        if "queries" in found:
            queries = count(found["queries"], "query", "queries")
            parts.append(f"the best hit changes for {found['best_hits_changed']:,} of {queries}")
        if "rank_correlation" in found:
            parts.append(f"the rank correlation is {found['rank_correlation']:.3f}")
        start = "without the probe inputs, " * bool(self.capture.probes)
        return f"{start}{listing(parts)}.".capitalize() if parts else ""

    @property
    def symptom(self: Any) -> str:
        """Completes "The scores ..."."""
        total = count(len(self.truth), "input")
        if not self.same_width:
            return f"number {self.vectors.shape[1]} for each input, where {self.truth.shape[1]} are expected"
        if self.broken.any():
            return f"are NaN or infinite for {self.broken.sum():,} of {total}"
        if outside := int(self.impossible.sum()):
            return (
                f"lie outside 0 to 1 for {outside:,} of {total}, although the model ends in a {self.metric.activation}"
            )
        extent = f", for {self.failing.sum():,} of {total}" * bool(self.failing.any())
        return f"differ from {self.other}'s by up to {size(largest(self.errors))} in a logit{extent}"

    @property
    def impact(self: Any) -> str:
        return f"The scores {self.symptom}. {self.cost}".strip()

    def _rounding(self: Any) -> str:
        explained = f"{rounding_in(self.precision)} explains about {size(self.mean_floor)}"
        mean, most = size(np.nanmean(self.errors)), size(largest(self.floor))
        return f"The mean difference is {mean}, and {explained} ({most} at most)."

    @property
    def in_words(self: Any) -> str:
        verdict, total, worst = self.verdict, count(len(self.truth), "input"), size(largest(self.errors))
        if not self.same_width or not np.isfinite(self.errors).all():
            return self.impact
        if verdict == "identical":
            return f"The scores of all {total} have the same bits as {self.other}'s."
        if self.must_be_identical:
            return f"The same bits were expected. {self.impact}"
        if verdict != "rounding" and self.tolerance:
            return f"{self.impact} That is above your tolerance of {size(self.tolerance)}."
        if verdict == "defect":
            return f"{self.impact} {self._rounding()}"
        if verdict == "inconclusive":
            return self._doubt()
        sentences = [f"The scores match {self.other}'s, to within {worst} in a logit."]
        if not self.tolerance:
            visible = size(largest(self.allowed))
            sentences += [self._rounding(), f"A fault that moves a few logits by less than {visible} would not show."]
        if saturated := int(self.saturated.sum()):
            sentences.append(f"For {saturated:,} of {total}, the score is stored too coarsely to show even that.")
        return " ".join([*sentences, self.cost]).strip()

    def _doubt(self: Any) -> str:
        if np.isnan(self.floor).any():
            return f"{self.impact} The reference gives no usable scores in {self.precision}. Try another dtype."
        if self.ratio <= self.limits.rounding and self.saturated.all():
            return "Every score is stored as 0 or 1, which says nothing of its logit. Give the engine's logits."
        if self.quantized:
            return (
                f"{self.impact} The engine is quantized, so some loss is expected. Set `tolerance` to have it judged."
            )
        return (
            f"{self.impact} {self._rounding()} That is more than healthy engines show, but too little to call a defect."
        )
