"""Distances between rows of vectors, in float64."""

from __future__ import annotations

import numpy as np


def is_broken(vectors: np.ndarray) -> np.ndarray:
    """Rows that hold NaN or infinity, or nothing but zeros."""
    return ~np.isfinite(vectors).all(axis=-1) | ~vectors.any(axis=-1)


def norms(vectors: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.linalg.norm(vectors.astype(np.float64, copy=False), axis=-1)


def unit(vectors: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return vectors / norms(vectors)[..., None]


def relative_error(vectors: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """‖vector − truth‖ / ‖truth‖ by row."""
    with np.errstate(all="ignore"):
        return norms(vectors.astype(np.float64, copy=False) - truth) / norms(truth)


def cosine_gap(vectors: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """1 − cosine by row, from the difference of unit vectors: a dot product would lose everything below 1e-16."""
    return norms(unit(vectors) - unit(truth)) ** 2 / 2


def storage_error(vectors: np.ndarray, stored_as: str) -> np.ndarray:
    """By row, the relative error that saving alone adds: a narrow float type, or few decimal digits."""
    values = np.nan_to_num(vectors.astype(np.float64), nan=0, posinf=0, neginf=0)
    magnitude = np.maximum(np.abs(values), 1e-300)
    if stored_as in ("float16", "bfloat16"):
        spacing = 2.0 ** (np.floor(np.log2(magnitude)) - {"float16": 10, "bfloat16": 7}[stored_as])
    elif stored_as == "text":
        spacing = _decimal_spacing(values, magnitude)
    else:
        return np.zeros(len(values))
    with np.errstate(all="ignore"):
        return np.nan_to_num(norms(spacing) / np.sqrt(12) / norms(values), posinf=0)


def _decimal_spacing(values: np.ndarray, magnitude: np.ndarray) -> np.ndarray:
    leading = np.maximum(10.0 ** np.floor(np.log10(magnitude)), 1e-30)
    for digits in range(2, 9):
        for spacing in (np.full(values.shape, 10.0**-digits), leading * 10.0 ** (1 - digits)):
            steps = values[:64] / spacing[:64]
            if np.abs(steps - np.round(steps)).max() < 1e-4:
                return spacing
    return np.zeros(values.shape)
