"""Logprob errors against their floor, and their effect on importance ratios in reinforcement learning."""

from __future__ import annotations

import numpy as np

from numdrift.measure.patterns import sensitivity
from numdrift.measure.verdict import Limits

CLIP = 0.2  # PPO's usual range for the importance ratio
PLAUSIBLE_FLOOR = 1.0  # mean absolute error of a logprob
FEWEST_FOR_MEDIAN, FEWEST_FOR_A_FORMAT = 64, 8
FEWEST_FOR_A_FLOOR = 24  # independent tokens


def logprob_limits(precision: str) -> Limits:
    # Float32 errors add up over a vocabulary and every layer's sums, whose order differs between libraries.
    return Limits(10.0, 25.0) if precision == "float32" else Limits(2.5, 4.0)


def logprob_ratio(errors: np.ndarray, floor: np.ndarray, without_ties: np.ndarray | None = None) -> float:
    """Mean error over mean floor, or the worst over the worst if that is more: a fault may hit one position.

    The worst counts half, since a maximum of heavy-tailed errors varies far more than their mean. Near ties between
    experts raise the floor, but touch few tokens, so there the median error is also set against the floor
    `without_ties`.
    """
    if not len(errors) or not 0 < floor.mean() < PLAUSIBLE_FLOOR:
        return np.nan
    errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
    ratio = mean_and_worst(errors.mean(), errors.max(), floor.mean(), floor.max())
    if without_ties is None or len(errors) < FEWEST_FOR_MEDIAN or not np.median(without_ties):
        return ratio
    return max(ratio, float(np.median(errors) / np.median(without_ties)))


def mean_and_worst(mean: float, worst: float, mean_floor: float, worst_floor: float) -> float:
    return float(max(mean / mean_floor, worst / worst_floor / 2))


def floor_of_few(truth: np.ndarray, typical: float, independent_tokens: float) -> np.ndarray:
    """A few tokens' own rounding errors may all be small by chance, and an engine's large.

    So they get what is `typical` of an unlikely token, scaled to their probability, with room for that chance.
    """
    return typical * sensitivity(truth) * (1 + 1 / np.sqrt(independent_tokens))


def importance_figures(trainer: np.ndarray, sampler: np.ndarray) -> dict[str, float]:
    """From both sides' logprobs of tokens that `sampler` drew."""
    with np.errstate(all="ignore"):
        gap = trainer - sampler
        ratios = np.exp(gap)
        return {
            "mean_ratio": float(ratios.mean()),
            "min_ratio": float(ratios.min()),
            "max_ratio": float(ratios.max()),
            "k3_kl": float((np.expm1(gap) - gap).mean()),
            "outside_clip": float(1 - (np.abs(ratios - 1) <= CLIP).mean()),
        }


def saving_error(values: np.ndarray) -> np.ndarray:
    """What each logprob lost if they were all stored in half precision, or with few decimals."""
    usable = np.isfinite(values) & (values != 0)
    seen, lost = values[usable], np.zeros(len(values))
    if len(np.unique(seen)) < FEWEST_FOR_A_FORMAT:
        return lost
    fractions, exponents = np.frexp(seen)
    for bits in (8, 11):  # bfloat16 and float16
        if np.array_equal(np.ldexp(fractions, bits), np.ldexp(fractions, bits).round()):
            lost[usable] = np.ldexp(0.25, exponents - bits)
            return lost
    for places in range(2, 7):
        if np.allclose(seen.round(places), seen, rtol=min(2.0**-23, 10.0**-places / 200), atol=0):
            return lost + 0.25 * 10.0**-places
    return lost
