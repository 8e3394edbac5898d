"""Search vectors by cosine, a block at a time, so that no matrix grows with the square of the texts."""

from __future__ import annotations

import numpy as np

from numdrift.measure.errors import is_broken, unit

QUERIES_AT_ONCE, KEYS_AT_ONCE = 256, 1024
UNLIKE_ANYTHING = -2.0


def nearest(queries: np.ndarray, keys: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each query the `count` best keys, best first: their rows, and their cosines. Broken keys come last."""
    starts = range(0, len(queries), QUERIES_AT_ONCE)
    rows, cosines = zip(*(_nearest(queries[start : start + QUERIES_AT_ONCE], keys, count) for start in starts))
    return np.concatenate(rows), np.concatenate(cosines)


def _nearest(queries: np.ndarray, keys: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    directions = np.nan_to_num(unit(queries))
    rows, cosines = np.empty((len(queries), 0), int), np.empty((len(queries), 0))
    for start in range(0, len(keys), KEYS_AT_ONCE):
        block = keys[start : start + KEYS_AT_ONCE]
        found = np.where(is_broken(block), UNLIKE_ANYTHING, directions @ np.nan_to_num(unit(block)).T)
        rows = np.hstack([rows, np.broadcast_to(np.arange(start, start + len(block)), found.shape)])
        cosines = np.hstack([cosines, found])
        best = np.argpartition(-cosines, np.arange(min(count, cosines.shape[1])))[:, :count]
        rows, cosines = np.take_along_axis(rows, best, 1), np.take_along_axis(cosines, best, 1)
    return rows, cosines
