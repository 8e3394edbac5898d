"""The limits for scores, and what their errors cost: changed best hits, ranks and labels."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from numdrift.measure.cost import spearman
from numdrift.measure.verdict import Limits, largest
from numdrift.protocol.inputs import Input

FEWEST_FOR_A_MEAN = 16
TIE = 1e-12


def score_limits(precision: str) -> Limits:
    # Wider than for vectors: one number has nothing to average over. docs/scores.md gives the calibration.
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
