"""Search vectors by cosine or inner product. It goes by blocks, so that no matrix grows with the texts squared."""

from __future__ import annotations

import numpy as np

from numdrift.measure.errors import is_broken, unit

QUERIES_AT_ONCE, KEYS_AT_ONCE = 256, 1024
UNLIKE_ANYTHING = -2.0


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
