"""Logprob errors against their floor, and their effect on importance ratios in reinforcement learning."""

from __future__ import annotations

import numpy as np

from numdrift.measure.verdict import Limits

CLIP = 0.2  # PPO's usual range for the importance ratio
PLAUSIBLE_FLOOR = 1.0  # mean absolute error of a logprob


def logprob_limits(precision: str) -> Limits:
    # Float32 errors add up over a vocabulary and every layer's sums, whose order differs between libraries.
    return Limits(10.0, 25.0) if precision == "float32" else Limits(2.5, 4.0)


def logprob_ratio(errors: np.ndarray, floor: np.ndarray) -> float:
    """Mean error over mean floor, or the worst over the worst if that is more: a fault may hit one position.

    The worst counts half, since a maximum of heavy-tailed errors varies far more than their mean.
    """
    if not len(errors) or not 0 < floor.mean() < PLAUSIBLE_FLOOR:
        return np.nan
    errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
    return float(max(errors.mean() / floor.mean(), errors.max() / floor.max() / 2))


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
