"""What drift costs in search: changed neighbours, hits and similarity scores.

Vectors are searched by blocks, so that no matrix grows with the square of their number.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from numdrift.measure.errors import is_broken, unit
from numdrift.measure.statistics import grouped_interval, spearman

QUERIES_AT_ONCE = 256
KEYS_AT_ONCE = 1024
UNLIKE_ANYTHING = -2.0
NEIGHBOURS = 10
MOST_QUERIES = 1000
# A duplicate of the expected neighbour or document is no change.
TIE_IN_COSINE = 1e-12
RELATIVE_TIE = 1e-9


def nearest(queries: np.ndarray, keys: np.ndarray, count: int, by_cosine: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """For each query the `count` best keys, best first: their rows, and their scores. Broken keys come last."""
    blocks = (queries[start : start + QUERIES_AT_ONCE] for start in range(0, len(queries), QUERIES_AT_ONCE))
    rows, scores = zip(*(_nearest(block, keys, count, by_cosine) for block in blocks))
    return np.concatenate(rows), np.concatenate(scores)


def _nearest(queries: np.ndarray, keys: np.ndarray, count: int, by_cosine: bool) -> tuple[np.ndarray, np.ndarray]:
    def prepared(vectors: np.ndarray) -> np.ndarray:
        return np.nan_to_num(unit(vectors) if by_cosine else vectors.astype(np.float64), posinf=0, neginf=0)

    directions, last = prepared(queries), UNLIKE_ANYTHING if by_cosine else -np.inf
    rows, scores = np.empty((len(queries), 0), int), np.empty((len(queries), 0))
    for start in range(0, len(keys), KEYS_AT_ONCE):
        block = keys[start : start + KEYS_AT_ONCE]
        found = np.where(is_broken(block), last, directions @ prepared(block).T)
        rows = np.hstack([rows, np.broadcast_to(np.arange(start, start + len(block)), found.shape)])
        scores = np.hstack([scores, found])
        best = np.argpartition(-scores, np.arange(min(count, scores.shape[1])))[:, :count]
        rows, scores = np.take_along_axis(rows, best, 1), np.take_along_axis(scores, best, 1)
    return rows, scores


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
    nearest_changed = int((expected_cosines[:, 0] < expected_top[:, 0] - TIE_IN_COSINE).sum())
    kept = int((expected_cosines >= expected_top[:, -1:] - TIE_IN_COSINE).sum())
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


def similarity_score(first: np.ndarray, second: np.ndarray, scores: list[float]) -> float:
    """Spearman correlation of the pairs' cosines with their scores. A broken vector is similar to nothing."""
    return spearman(np.nan_to_num((unit(first) * unit(second)).sum(1)), np.array(scores))


@dataclass(frozen=True, eq=False)
class Overlap:
    """How much of a fresh index's results another index of the same documents returns."""

    found: np.ndarray  # (queries, k) rows, best first
    expected: np.ndarray
    kept: np.ndarray  # (queries, k): whether that hit is among the fresh index's top k
    best_changed: np.ndarray  # by query

    @property
    def share(self) -> float:
        return float(self.kept.mean())

    @cached_property
    def interval(self) -> tuple[float, float]:
        return grouped_interval(self.kept)


def overlap(queries: np.ndarray, index: np.ndarray, fresh: np.ndarray, k: int) -> Overlap:
    """By inner product."""
    found, _ = nearest(queries, index, k, by_cosine=False)
    expected, best = nearest(queries, fresh, k, by_cosine=False)
    scores = np.stack([(queries.astype(np.float64) * fresh[rank]).sum(1) for rank in found.T], 1)
    least = best - RELATIVE_TIE * np.abs(best).max(1, keepdims=True)
    return Overlap(found, expected, scores >= least[:, -1:], scores[:, 0] < least[:, 0])
