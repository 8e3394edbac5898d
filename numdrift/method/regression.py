"""Do an engine's errors follow an edit's effect from value to value? Rounding does not."""

from __future__ import annotations

import numpy as np

from numdrift.method.edits import Hypothesis
from numdrift.method.fit import Floor
from numdrift.method.probe import Probe

STANDARD_ERRORS = 5.0  # by which an effect must be told from none
FEWEST_VALUES = 32
LOOSE_SLOPE = 0.25  # how far from 1 a slope may be


def slope_of(errors: np.ndarray, effect: np.ndarray, beside: list[np.ndarray]) -> tuple[float, float]:
    """The errors along the effect, and its standard error, where any multiple of each of `beside` is free."""
    others, both = np.stack(beside, 1), np.stack([errors, effect], 1)
    others = others / np.maximum(np.linalg.norm(others, axis=0), np.finfo(float).tiny)
    errors, own = (both - others @ np.linalg.lstsq(others, both, rcond=None)[0]).T
    if not np.linalg.norm(own) > 1e-6 * np.linalg.norm(effect):
        return np.nan, np.inf
    slope = float(errors @ own / (own @ own))
    # A value that carries most of the effect fits itself, so it is measured against the slope of the others.
    left = (errors - slope * own) / np.maximum(1 - own**2 / (own @ own), 1e-9)
    return slope, float(np.linalg.norm(own * left) / (own @ own))


def slope_along(
    probe: Probe, floor: Floor, start: Hypothesis, hypothesis: Hypothesis, beside: Hypothesis | None = None
) -> tuple[float, float]:
    """The engine's place on the way from `start` (0) to `hypothesis` (1), and its standard error.

    The engine shares part of the reference's own rounding, which is then no noise. So any multiple of that is free,
    and so is any multiple of the effect of `beside`.
    """
    if floor.signed is None:
        return np.nan, np.inf
    plain, changed, other = (probe.replay(each) for each in (start, hypothesis, beside or start))
    if plain is None or changed is None or other is None or not probe.tells_apart(start, hypothesis):
        return np.nan, np.inf
    free = [floor.signed[probe.entries].ravel(), (other - plain).ravel()]
    return slope_of((probe.reported - plain).ravel(), (changed - plain).ravel(), free)


def follows(
    probe: Probe, floor: Floor, start: Hypothesis, hypothesis: Hypothesis, beside: Hypothesis | None = None
) -> bool:
    if probe.reported.size < FEWEST_VALUES:
        return False
    slope, standard_error = slope_along(probe, floor, start, hypothesis, beside)
    return abs(slope - 1) < LOOSE_SLOPE and slope > STANDARD_ERRORS * standard_error
