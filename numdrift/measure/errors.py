"""Distances between rows of vectors, in float64."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

VALUES_AT_ONCE = 2**18
FLOAT16_MAX = 65504.0


def by_blocks(measure: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Runs a measure of rows on a few at a time: its float64 temporaries would outweigh the vectors themselves."""

    @functools.wraps(measure)
    def blockwise(*matrices: np.ndarray) -> np.ndarray:
        first = matrices[0]
        if first.ndim != 2 or first.size <= VALUES_AT_ONCE or any(other.shape != first.shape for other in matrices):
            return measure(*matrices)
        step = max(1, VALUES_AT_ONCE // first.shape[1])
        blocks = ([matrix[start : start + step] for matrix in matrices] for start in range(0, len(first), step))
        return np.concatenate([measure(*block) for block in blocks])

    return blockwise


@by_blocks
def is_broken(vectors: np.ndarray) -> np.ndarray:
    """Rows that hold NaN or infinity, or nothing but zeros."""
    return ~np.isfinite(vectors).all(axis=-1) | ~vectors.any(axis=-1)


@by_blocks
def norms(vectors: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.linalg.norm(vectors.astype(np.float64, copy=False), axis=-1)


def unit(vectors: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return vectors / norms(vectors)[..., None]


@by_blocks
def relative_error(vectors: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """‖vector − expected‖ / ‖expected‖ by row."""
    with np.errstate(all="ignore"):
        return norms(vectors.astype(np.float64, copy=False) - expected) / norms(expected)


@by_blocks
def cosine_gap(vectors: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """1 − cosine by row, from the difference of unit vectors: a dot product would lose everything below 1e-16."""
    return norms(unit(vectors) - unit(expected)) ** 2 / 2


class Metric:
    """How far a row of outputs is from another. This one is for vectors."""

    noun = "vector"
    unit = "of its length"

    def distance(self, values: np.ndarray, expected: np.ndarray) -> np.ndarray:
        return relative_error(values, expected)

    def is_broken(self, values: np.ndarray) -> np.ndarray:
        return is_broken(values)


RELATIVE = Metric()
