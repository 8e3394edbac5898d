"""Distances between rows of vectors, in float64."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import numpy as np

VALUES_AT_ONCE = 2**18
FLOAT16_MAX = 65504.0
MANTISSA_BITS = {"float16": 10, "bfloat16": 7}
# By how vectors were stored, the narrowest float that their decimals may have passed through.
DECIMAL_CARRIERS: dict[str, type[np.floating]] = {
    "text": np.float32,
    "float64": np.float32,
    "float32": np.float32,
    "float16": np.float16,
}
ROWS_TO_COUNT_DIGITS = 64
LOG_CHANCE_OF_A_FIT = -20


def _by_blocks(measure: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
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


@_by_blocks
def is_broken(vectors: np.ndarray) -> np.ndarray:
    """Rows that hold NaN or infinity, or nothing but zeros."""
    return ~np.isfinite(vectors).all(axis=-1) | ~vectors.any(axis=-1)


@_by_blocks
def norms(vectors: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.linalg.norm(vectors.astype(np.float64, copy=False), axis=-1)


def unit(vectors: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return vectors / norms(vectors)[..., None]


@_by_blocks
def relative_error(vectors: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """‖vector − expected‖ / ‖expected‖ by row."""
    with np.errstate(all="ignore"):
        return norms(vectors.astype(np.float64, copy=False) - expected) / norms(expected)


@_by_blocks
def cosine_gap(vectors: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """1 − cosine by row, from the difference of unit vectors: a dot product would lose everything below 1e-16."""
    return norms(unit(vectors) - unit(expected)) ** 2 / 2


def storage_error(vectors: np.ndarray, stored_as: str) -> np.ndarray:
    """By row, the relative error that saving alone adds: a narrow float type, few decimal digits, or both."""
    spacings = [functools.partial(_binary_spacing, MANTISSA_BITS[stored_as])] if stored_as in MANTISSA_BITS else []
    if stored_as in DECIMAL_CARRIERS and (decimal := _decimal_spacing(vectors, DECIMAL_CARRIERS[stored_as])):
        spacings.append(decimal)
    if not spacings:
        return np.zeros(len(vectors))

    @_by_blocks
    def added(rows: np.ndarray) -> np.ndarray:
        magnitudes = _magnitudes(rows)
        with np.errstate(all="ignore"):
            lost = np.sqrt(sum(norms(spacing(magnitudes)) ** 2 for spacing in spacings) / 12)
            return np.nan_to_num(lost / norms(magnitudes), posinf=0)

    return added(vectors)


def _magnitudes(vectors: np.ndarray) -> np.ndarray:
    return np.maximum(np.abs(np.nan_to_num(vectors.astype(np.float64), nan=0, posinf=0, neginf=0)), 1e-300)


def _binary_spacing(bits: int, magnitudes: np.ndarray) -> np.ndarray:
    return 2.0 ** (np.floor(np.log2(magnitudes)) - bits)


def _decimal_spacing(vectors: np.ndarray, carrier: type[np.floating]) -> functools.partial[np.ndarray] | None:
    """The coarsest way of writing numbers that `vectors` fit: to so many places, or so many significant digits."""

    def places(digits: int, magnitudes: np.ndarray) -> np.ndarray:
        return np.full(magnitudes.shape, 10.0**-digits)

    def significant(digits: int, magnitudes: np.ndarray) -> np.ndarray:
        return np.maximum(10.0 ** np.floor(np.log10(magnitudes)), 1e-30) * 10.0 ** (1 - digits)

    whole = np.flatnonzero(~is_broken(vectors))
    sample = np.unique(_magnitudes(vectors[whole[:: len(whole) // ROWS_TO_COUNT_DIGITS + 1]]))
    sample = sample[(sample > 1e-300) & (sample < np.finfo(carrier).max / 2)]
    if not len(sample):
        return None
    # A decimal that has passed through a binary float is off by up to that float's own spacing.
    blur = np.spacing(sample.astype(carrier)).astype(np.float64)
    for digits, spacing in itertools.product(range(2, 9), (places, significant)):
        step = spacing(digits, sample)
        miss = np.abs(sample / step - np.round(sample / step))
        # Where the float is the coarser of the two, any value fits, and that shows nothing.
        log_chance = np.log10(np.minimum(3 * blur / step, 1)).sum()
        if miss.max() < 1e-4 or ((miss <= blur / step).all() and log_chance < LOG_CHANCE_OF_A_FIT):
            return functools.partial(spacing, digits)
    return None
