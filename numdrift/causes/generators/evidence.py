"""Do an engine's errors follow a change's effect from token to token, and what is left once they do?"""

from __future__ import annotations

import numpy as np
import pandas as pd

from numdrift.causes.generators.case import Fit
from numdrift.causes.proof import LOOSE_SLOPE

STANDARD_ERRORS = 5.0  # by which an effect must be told from none
FEWEST_TOKENS = 32
PROBABILITY_EDGES = (0.01, 0.1, 0.5, 0.9)
MOST_TOKENS = 0.8  # a quantile; rounding moves a few tokens across a filter's edge, or to another expert


def slope_of(errors: np.ndarray, effect: np.ndarray, beside: list[np.ndarray]) -> tuple[float, float]:
    """The errors along the effect, and its standard error, where any multiple of each of `beside` is free."""
    others, both = np.stack(beside, 1), np.stack([errors, effect], 1)
    others = others / np.maximum(np.linalg.norm(others, axis=0), np.finfo(float).tiny)
    errors, own = (both - others @ np.linalg.lstsq(others, both, rcond=None)[0]).T
    if not np.linalg.norm(own) > 1e-6 * np.linalg.norm(effect):
        return np.nan, np.inf
    slope = float(errors @ own / (own @ own))
    # A token that carries most of the effect fits itself, so it is measured against the slope of the others.
    left = (errors - slope * own) / np.maximum(1 - own**2 / (own @ own), 1e-9)
    return slope, float(np.linalg.norm(own * left) / (own @ own))


def follows(errors: np.ndarray, effect: np.ndarray, beside: list[np.ndarray]) -> bool:
    if len(errors) < FEWEST_TOKENS:
        return False
    slope, standard_error = slope_of(errors, effect, beside)
    return abs(slope - 1) < LOOSE_SLOPE and slope > STANDARD_ERRORS * standard_error


def rounding_of(fit: Fit, tokens: pd.Index) -> np.ndarray:
    """The reference's own error in the engine's dtype. The engine shares part of it, which is then no noise."""
    return (fit.tokens["rounded"] - fit.tokens["truth"]).loc[tokens].to_numpy()


def has_pattern(fit: Fit, tokens: pd.Index) -> bool:
    """Whether what a match leaves is unlike rounding, which is small on likely tokens.

    The limits of half precision are wide enough for a change that only resembles the engine's.
    """
    if fit.precision == "float32":
        return False
    table = fit.tokens.loc[tokens]
    by_probability = table.groupby(np.searchsorted(PROBABILITY_EDGES, np.exp(table["truth"])))
    for _, group in by_probability:
        usual = max(group["floor"].quantile(MOST_TOKENS), group["floor"].mean())
        if len(group) >= FEWEST_TOKENS and group["error"].quantile(MOST_TOKENS) > fit.limits.rounding * usual:
            return True
    return False
