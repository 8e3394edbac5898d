"""What drift costs downstream: changed neighbours and similarity scores."""

from __future__ import annotations

import numpy as np

from numdrift.measure.errors import is_broken, unit

NEIGHBOURS = 10
MOST_QUERIES = 1000
BLOCK = 128
TIE = 1e-12


def neighbour_changes(vectors: np.ndarray, truth: np.ndarray, seed: int) -> dict[str, float]:
    """Search the texts with each text. A neighbour that ties with the true one, like a duplicate, is no change."""
    count = len(truth)
    if count < 3:
        return {}
    k = min(NEIGHBOURS, (count - 1) // 2)
    queries = np.random.default_rng(seed).permutation(count)[:MOST_QUERIES]
    broken = is_broken(vectors)
    found, exact = np.nan_to_num(unit(vectors)), np.nan_to_num(unit(truth))
    nearest_changed = kept = 0
    for rows in np.array_split(queries, -(-len(queries) // BLOCK)):
        got, true = found[rows] @ found.T, exact[rows] @ exact.T
        got[:, broken] = -2
        got[np.arange(len(rows)), rows] = true[np.arange(len(rows)), rows] = -3
        true_top = np.partition(true, -k)[:, -k:]
        worth = np.take_along_axis(true, np.argpartition(got, [-k, -1])[:, -k:], 1)
        worth[broken[rows]] = -3
        nearest_changed += int((worth[:, -1] < true_top.max(1) - TIE).sum())
        kept += int((worth >= true_top.min(1, keepdims=True) - TIE).sum())
    return {
        "neighbour_queries": len(queries),
        "nearest_changed": nearest_changed,
        "neighbours_k": k,
        "neighbours_kept": kept / (k * len(queries)),
    }


def spearman(first: np.ndarray, second: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.corrcoef(_ranks(first), _ranks(second))[0, 1])


def _ranks(values: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]


def similarity_score(first: np.ndarray, second: np.ndarray, scores: list[float]) -> float:
    """Spearman correlation of the pairs' cosines with their scores. A broken vector is similar to nothing."""
    return spearman(np.nan_to_num((unit(first) * unit(second)).sum(1)), np.array(scores))
