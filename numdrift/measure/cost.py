"""What drift costs downstream: changed neighbours and similarity scores."""

from __future__ import annotations

import warnings

import numpy as np

from numdrift.measure.errors import is_broken, unit
from numdrift.measure.similarity import UNLIKE_ANYTHING, nearest

NEIGHBOURS = 10
MOST_QUERIES = 1000
TIE = 1e-12


def neighbour_changes(vectors: np.ndarray, expected: np.ndarray, seed: int) -> dict[str, float]:
    """Search the texts with each text. A neighbour that ties with the expected one, like a duplicate, is no change."""
    count = len(expected)
    if count < 3:
        return {}
    k = min(NEIGHBOURS, (count - 1) // 2)
    queries = np.random.default_rng(seed).permutation(count)[:MOST_QUERIES]
    found, found_cosines = _neighbours(vectors, queries, k)
    _, expected_top = _neighbours(expected, queries, k)
    directions = np.nan_to_num(unit(expected[queries]))
    expected_cosines = np.stack([(directions * np.nan_to_num(unit(expected[rank]))).sum(1) for rank in found.T], 1)
    expected_cosines[is_broken(vectors[queries])[:, None] | (found_cosines == UNLIKE_ANYTHING)] = -np.inf
    nearest_changed = int((expected_cosines[:, 0] < expected_top[:, 0] - TIE).sum())
    kept = int((expected_cosines >= expected_top[:, -1:] - TIE).sum())
    return {
        "neighbour_queries": len(queries),
        "nearest_changed": nearest_changed,
        "neighbours_k": k,
        "neighbours_kept": kept / (k * len(queries)),
    }


def _neighbours(vectors: np.ndarray, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    rows, cosines = nearest(vectors[queries], vectors, k + 1)
    others = np.argsort(rows == queries[:, None], kind="stable")[:, :k]
    return np.take_along_axis(rows, others, 1), np.take_along_axis(cosines, others, 1)


def spearman(first: np.ndarray, second: np.ndarray) -> float:
    """NaN if either side is constant."""
    from scipy import stats  # slow to import, and most runs need no ranks

    with warnings.catch_warnings(action="ignore", category=stats.ConstantInputWarning):
        return float(stats.spearmanr(first, second).statistic)


def similarity_score(first: np.ndarray, second: np.ndarray, scores: list[float]) -> float:
    """Spearman correlation of the pairs' cosines with their scores. A broken vector is similar to nothing."""
    return spearman(np.nan_to_num((unit(first) * unit(second)).sum(1)), np.array(scores))
