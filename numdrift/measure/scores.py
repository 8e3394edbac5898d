"""Scores: their errors in logits, their limits, and what the errors cost in best hits, ranks and labels."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from numdrift.measure.errors import Metric
from numdrift.measure.statistics import spearman
from numdrift.measure.storage import format_of
from numdrift.measure.verdict import Limits, largest
from numdrift.protocol.inputs import Input

FEWEST_FOR_A_MEAN = 16
TIE = 1e-12
ROUNDINGS = 2  # of a stored score, since an activation takes several steps
SMALLEST_IN_FLOAT16 = 2.0**-24
SMALLEST_IN_FLOAT32 = 2.0**-126  # and in bfloat16


@dataclass(frozen=True)
class ScoreMetric(Metric):
    """The largest error among an input's logits. Behind a softmax those are its log probabilities.

    A stored score stands for a range of logits, which is wide or endless near 0 and 1. Only the gap between two ranges
    counts as error.
    """

    activation: str  # the last; empty for none
    relative: float = 2.0**-52  # by how much storing may have changed a score
    absolute: float = 0.0

    noun = "score"
    unit = "in its logit"

    def logits(self, values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float64)
        with np.errstate(all="ignore"):
            if self.activation == "sigmoid":
                return np.log(values.clip(0, 1)) - np.log1p(-values.clip(0, 1))
            return np.log(values.clip(0)) if self.activation == "softmax" else values

    def bounds(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        step = self.relative * np.abs(values.astype(np.float64)) + self.absolute
        return self.logits(values - step), self.logits(values + step)

    def is_impossible(self, values: np.ndarray) -> np.ndarray:
        """Rows that the activation cannot have given."""
        slack = self.relative + self.absolute
        is_outside = ((values < -slack) | (values > 1 + slack)).any(-1)
        return np.asarray(is_outside & (self.activation in ("sigmoid", "softmax")))

    def distance(self, values: np.ndarray, expected: np.ndarray) -> np.ndarray:
        (low, high), (least, most) = self.bounds(values), ScoreMetric(self.activation).bounds(expected)
        with np.errstate(all="ignore"):
            gaps = np.fmax(np.fmax(low - most, least - high), 0).max(-1)
        gaps = np.where(self.is_impossible(values) != self.is_impossible(expected), np.inf, gaps)
        return np.where(self.is_broken(values) | self.is_broken(expected), np.nan, gaps)

    def blur(self, values: np.ndarray) -> np.ndarray:
        """By input, the error in a logit that storing the score alone would hide."""
        low, high = self.bounds(values)
        with np.errstate(all="ignore"):
            return np.nan_to_num((high - low) / 2, nan=np.inf, posinf=np.inf).max(-1)

    def is_broken(self, values: np.ndarray) -> np.ndarray:
        return ~np.isfinite(values).all(-1)


def score_metric(activations: tuple[str, ...], stored: list[tuple[np.ndarray, str | None]]) -> ScoreMetric:
    """As coarse as the scores were stored. Each array comes with the dtype of its engine, if that is known."""
    relative, absolute = (sum(steps) for steps in zip(*(_resolution(*side) for side in stored)))
    return ScoreMetric(activations[-1] if activations else "", relative, absolute)


def _resolution(values: np.ndarray, dtype: str | None) -> tuple[float, float]:
    """The relative and the absolute change that storing may have made."""
    stored = format_of(values, dtype)
    if stored.digits:
        return 5 * 10.0**-stored.digits, SMALLEST_IN_FLOAT32
    relative = ROUNDINGS * 2.0**-stored.bits
    if stored.places:
        return relative, 0.5 * 10.0**-stored.places
    return relative, SMALLEST_IN_FLOAT16 if stored.half == "float16" else SMALLEST_IN_FLOAT32


def score_limits(precision: str) -> Limits:
    # Wider than for vectors: one number has nothing to average over. See docs/benchmarks.md#calibration.
    return Limits(8.0, 20.0) if precision == "float32" else Limits(3.0, 5.0)


def score_ratio(errors: np.ndarray, floor: np.ndarray, mean_floor: float) -> float:
    """The worst error over the worst rounding error, or the mean over the mean if that is more."""
    judged = errors[~np.isnan(errors)]
    of_means = judged.mean() / mean_floor if len(judged) >= FEWEST_FOR_A_MEAN else np.nan
    return largest(np.append(errors / floor, of_means))


def by_query(texts: list[Input]) -> list[list[int]]:
    """The rows of each query that has several documents."""
    rows: dict[str, list[int]] = defaultdict(list)
    for row, text in enumerate(texts):
        if text.is_pair:
            rows[text.query].append(row)
    return [group for group in rows.values() if len(group) > 1]


def changed_labels(scores: np.ndarray, expected: np.ndarray, activation: str) -> np.ndarray:
    """Behind a sigmoid, each label is decided by itself."""
    if activation == "sigmoid":
        return ((scores > 0.5) != (expected > 0.5)).any(1)
    return scores.argmax(1) != expected.argmax(1)


def score_changes(scores: np.ndarray, expected: np.ndarray, texts: list[Input], activation: str) -> dict[str, float]:
    if scores.shape != expected.shape or not np.isfinite(scores).all():
        return {}
    if scores.shape[1] > 1:
        return {"labelled": len(scores), "labels_changed": int(changed_labels(scores, expected, activation).sum())}
    got, wanted, queries = scores[:, 0], expected[:, 0], by_query(texts)
    correlations = np.array([spearman(got[rows], wanted[rows]) for rows in queries or [list(range(len(got)))]])
    found = {"rank_correlation": float(np.nanmean(correlations))} if np.isfinite(correlations).any() else {}
    changed = sum(bool(wanted[rows][got[rows].argmax()] < wanted[rows].max() - TIE) for rows in queries)
    return found | ({"queries": len(queries), "best_hits_changed": changed} if queries else {})
