"""The floor: how much error a dtype causes in a healthy implementation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from numdrift.measure.verdict import Limits, median
from numdrift.protocol.architecture import NEAR_EXACT

T = TypeVar("T")

QUANTILE = 0.9
LIKE_TEXTS = 16
EXACT_ENOUGH = 0.02  # of the floor, for the error of float32 in place of float64
BEST_TEXTS = 0.25  # the share of an engine's texts that shows which dtype it computes in
EMULATED = {"tf32": "emulated TF32", "tf32-attention": "emulated TF32 in attention"}  # both hold float32 values
# Above these the reference itself has broken down in that dtype, so its error is no useful bound.
PLAUSIBLE = {"float32": 1e-3, "tf32-attention": 0.1, "tf32": 0.1, "float16": 0.1, "bfloat16": 0.25}


def finest_fitting(precisions: Iterable[str], judged_in: Callable[[str], T], fits: Callable[[T], bool]) -> T:
    """The one choice of dtype: the first that fits, or else the last. The floors of later ones are never computed."""
    *finer, last = precisions
    for precision in finer:
        if fits(judged := judged_in(precision)):
            return judged
    return judged_in(last)


def exact_for(precision: str, sample_errors: Callable[..., list[float]]) -> str:
    """The precision in which to compute the expected values of an engine in this one.

    `sample_errors` gives the error against float64 of each precision that it is given, on a sample.
    """
    if not precision.endswith("16"):
        return "float64"
    of_stand_in, floor = sample_errors(NEAR_EXACT, precision)
    return NEAR_EXACT if of_stand_in <= EXACT_ENOUGH * floor else "float64"


def best_texts_fit(ratios: np.ndarray, limits: Limits) -> bool:
    """An engine is at least as precise as its best vectors show, so those choose the dtype; the worst still decide."""
    finite = ratios[np.isfinite(ratios)]
    return bool(len(finite) and np.quantile(finite, BEST_TEXTS) <= limits.defect)


def median_fits(errors: np.ndarray, mean_floor: float, limits: Limits) -> bool:
    """Single numbers are often near by chance, so for scores and logprobs the typical error chooses the dtype."""
    return median(errors) <= limits.rounding * mean_floor


def recipe_floor(
    rows: Sequence[int] | np.ndarray,
    errors: np.ndarray,
    lengths: np.ndarray,
    precision: str,
    ties: np.ndarray | None = None,
    unmeasured_factor: float = 1.0,
) -> np.ndarray:
    """Every text's floor, from the `errors` that a recipe has in `precision` on the sample `rows`.

    `ties` is what near ties between experts may cost each text. `unmeasured_factor` scales the other rows' floors.
    """
    measured = np.full(len(lengths), -1.0)
    measured[rows] = errors
    ties = np.zeros(len(lengths)) if ties is None else ties
    # An error that another expert explains is no sign that the reference has broken down.
    is_flipped = measured < 10 * ties
    plausible = np.where(is_flipped, np.minimum(measured, PLAUSIBLE[precision]), measured)
    floor = floor_by_length(plausible, lengths, precision)
    floor[measured < 0] *= unmeasured_factor
    return np.maximum(floor, np.where(is_flipped, np.maximum(measured, ties), ties))


def floor_by_length(errors: np.ndarray, lengths: np.ndarray, precision: str) -> np.ndarray:
    """A high quantile of the reference's `errors` among texts of similar length, and at least the text's own.

    An error of -1 marks a text that was not measured. NaN marks a text whose floor cannot be used.
    """
    usable = np.flatnonzero((errors >= 0) & (errors <= PLAUSIBLE[precision]))
    floor = np.full(len(errors), np.nan)
    if not len(usable):
        return floor
    for length in np.unique(lengths):
        distance = np.abs(np.log(lengths[usable] / length))
        reach = np.sort(distance)[:LIKE_TEXTS][-1]
        floor[lengths == length] = np.quantile(errors[usable[distance <= reach]], QUANTILE)
    floor = np.maximum(floor, errors)
    return np.where((floor > 0) & (floor <= PLAUSIBLE[precision]), floor, np.nan)
