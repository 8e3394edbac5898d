"""A few of an engine's values, and the reference's for the same under any hypothesis: how far, and which way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from numdrift.method.edits import Hypothesis
from numdrift.method.fit import Entries, Floor, Output

SAME_EFFECT = 1e-3  # of an edit's effect
UNKNOWN_FLOOR = 1e-7
STANDARD_ERRORS = 5.0  # by which an effect must be told from none
TO_LOSE = 1.5  # standard errors by which an edit must fall short on a glimpse
FEWEST_VALUES = 32
LOOSE_SLOPE = 0.25  # how far from 1 a slope may be


@dataclass(frozen=True, eq=False)
class Probe:
    output: Output
    entries: Entries
    floor: np.ndarray  # for all entries of the output
    under: Hypothesis = ()  # how the values are read

    @cached_property
    def reported(self) -> np.ndarray:
        """The engine's coordinates."""
        coordinates = self.output.coordinates(self.output.values[self.entries], self.under)
        assert coordinates is not None
        return coordinates

    def replay(self, hypothesis: Hypothesis) -> np.ndarray | None:
        """The reference's coordinates. None if it has none that can be set beside the engine's."""
        (values,) = self.output.replay_all([hypothesis], self.entries)
        coordinates = None if values is None else self.output.coordinates(values, self.under)
        return coordinates if coordinates is not None and np.isfinite(coordinates).all() else None

    def row_ratios(self, hypotheses: Sequence[Hypothesis]) -> list[np.ndarray]:
        """Each row's mean error over its mean floor. Infinite for a hypothesis that cannot run."""
        floor = self._by_row(np.nan_to_num(self.floor[self.entries], nan=UNKNOWN_FLOOR))
        replays = self.output.replay_all(hypotheses, self.entries)
        return [self._by_row(self._errors(values)) / floor for values in replays]

    def ratios(self, hypotheses: Sequence[Hypothesis]) -> list[float]:
        """The error that each leaves, over the floor. By the geometric mean, each row has the same say."""
        least = self.output.calibration.least_ratio
        return [float(np.exp(np.log(np.maximum(by_row, least)).mean())) for by_row in self.row_ratios(hypotheses)]

    def ratio(self, hypothesis: Hypothesis) -> float:
        return self.ratios([hypothesis])[0]

    def mean_error(self, hypothesis: Hypothesis) -> float:
        return float(self._errors(*self.output.replay_all([hypothesis], self.entries)).mean())

    def can_win(self, hypotheses: Sequence[Hypothesis], start: Hypothesis) -> list[bool]:
        """Whether each may yet lower the error of `start` enough to be taken, for all that these few entries show."""
        before, *others = map(self._errors, self.output.replay_all([start, *hypotheses], self.entries))
        gaps = [after - before / self.output.calibration.gain for after in others]
        return [
            not (np.isfinite(gap).all() and self.tells_apart(start, own) and is_above_zero(gap))
            for own, gap in zip(hypotheses, gaps)
        ]

    def distance(self, one: Hypothesis, other: Hypothesis) -> float:
        """In the row where the two differ most. NaN if either has no coordinates."""
        first, second = self.replay(one), self.replay(other)
        if first is None or second is None:
            return np.nan
        return float(self._by_row(np.abs(first - second).mean(1)).max())

    @cached_property
    def noise(self) -> float:
        return self.output.noise(self.entries, self.under)

    def tells_apart(self, one: Hypothesis, other: Hypothesis) -> bool:
        distance = self.distance(one, other)
        return self.ratio(one) != self.ratio(other) if np.isnan(distance) else distance > self.noise

    def have_one_effect(self, one: Hypothesis, other: Hypothesis, start: Hypothesis) -> bool:
        return self.distance(one, other) <= max(self.noise, SAME_EFFECT * self.distance(start, one))

    def _errors(self, values: np.ndarray | None) -> np.ndarray:
        if values is None:
            return np.full(len(self.entries), np.inf)
        errors = self.output.errors(values, self.entries, self.under)
        return np.fmin(errors, self.output.calibration.furthest)

    def _by_row(self, values: np.ndarray) -> np.ndarray:
        _, row = np.unique(self.output.row_of[self.entries], return_inverse=True)
        return np.bincount(row, values) / np.bincount(row)


def is_above_zero(values: np.ndarray) -> bool:
    return bool(values.mean() > TO_LOSE * values.std(ddof=1) / np.sqrt(len(values)))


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


def follows(probe: Probe, floor: Floor, start: Hypothesis, hypothesis: Hypothesis, beside: Hypothesis) -> bool:
    """Whether the engine has clearly gone the whole way from `start` to `hypothesis`.

    The engine shares part of the reference's own rounding, which is then no noise. So any multiple of that is free,
    and so is any multiple of the effect of `beside`.
    """
    if probe.reported.size < FEWEST_VALUES or floor.signed is None:
        return False
    plain, changed, other = (probe.replay(each) for each in (start, hypothesis, beside))
    if plain is None or changed is None or other is None or not probe.tells_apart(start, hypothesis):
        return False
    free = [floor.signed[probe.entries].ravel(), (other - plain).ravel()]
    slope, standard_error = slope_of((probe.reported - plain).ravel(), (changed - plain).ravel(), free)
    return abs(slope - 1) < LOOSE_SLOPE and slope > STANDARD_ERRORS * standard_error
