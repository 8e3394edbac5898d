"""Rounding is noise and a fault is a bias: how far an engine's error lies along an edit's effect, and how surely."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr

from numdrift.method.deadline import check_time
from numdrift.method.edits import Edit
from numdrift.method.fit import Entries, Fit

OUTLIER = 4.0  # times the median residual, beyond which an entry counts less
LEVERAGE = 0.98  # a quantile of an effect; entries beyond twice that count less, such as those with another expert
REWEIGHTINGS = 3
FEWEST_GROUPS = 16  # of related inputs, for each to count as one
NO_EFFECT = 1e-3  # of the floor
# The spread of a few inputs is itself uncertain. It is joined by that of their single entries, taken twice over
# since the entries of one input are related, and counted as so many further inputs.
RELATEDNESS = 2.0
BORROWED_INPUTS = 8


@dataclass(frozen=True)
class Slope:
    """1 where the engine has exactly the edit, and 0 where it has nothing of it."""

    value: float = np.nan
    standard_error: float = np.inf
    freedom: float = 1.0  # degrees of it
    floors: float = 0.0  # the mean size of the effect, as far as nothing else that was allowed for accounts for it

    @property
    def size(self) -> float:
        """Of the bias, in floors."""
        return abs(self.value) * self.floors

    @property
    def size_error(self) -> float:
        return self.standard_error * self.floors

    @property
    def score(self) -> float:
        return float(np.nan_to_num(self.value / self.standard_error))

    def chance(self, sign: float) -> float:
        """That noise gives a slope so far in that direction."""
        return float(stdtr(self.freedom, -np.sign(sign) * self.score))


class Errors:
    """An engine's signed errors on some entries, each in units of its usual rounding error.

    The engine shares rounding with the reference, such as that of weights and tables. So any multiple of each
    rounding that can be replayed is taken out. The `floor` is the mean size of the largest of those.
    """

    def __init__(self, found: Fit, entries: Entries) -> None:
        self.fit, self.output, self.entries = found, found.output, entries
        self.usual = self.output.usual_errors(found)[entries, None]
        self.values = self._from_expected(self.output.values[entries], entries) / self.usual
        roundings = (self._from_expected(own, entries) for own in self.output.roundings(found, entries))
        self.roundings = [own / self.usual for own in roundings if np.isfinite(own).all()]
        self.floor = max((self._mean_size(own) for own in self.roundings), default=np.nan)
        self._coarser = np.zeros_like(self.values)  # what `beyond` has subtracted
        rows = self.output.row_of[entries]
        self._groups = _numbered(self.output.groups[rows])
        self._units = self._groups if self._groups.max() + 1 >= FEWEST_GROUPS else rows
        # Shared with its parts, by entry of the whole: each edit's effect, and where that has been replayed.
        self._whole, self._places = entries, np.arange(len(entries))
        self._replays: dict[Edit, tuple[np.ndarray, np.ndarray]] = {}

    @property
    def inputs(self) -> np.ndarray:
        """By entry, the number of its independent input."""
        return _numbered(self._units[self._places])

    def halves(self) -> tuple[Errors, Errors]:
        """Related inputs stay together, if that leaves each half a fair share."""
        inputs, is_first = self.inputs, self._groups[self._places] % 2 == 0
        if min(len(set(inputs[is_first])), len(set(inputs[~is_first]))) < max(2, (inputs.max() + 1) / 4):
            is_first = inputs % 2 == 0
        return self.part(is_first), self.part(~is_first)

    def part(self, is_in: np.ndarray) -> Errors:
        part = copy.copy(self)
        part.entries, part._places = self.entries[is_in], self._places[is_in]
        part.usual, part.values, part._coarser = self.usual[is_in], self.values[is_in], self._coarser[is_in]
        part.roundings = [own[is_in] for own in self.roundings]
        return part

    def beyond(self, rounded: np.ndarray) -> Errors:
        """For an engine with the coarser rounding that gives the reference these values. It is subtracted whole.

        A fault redraws the noise behind it. So a fitted multiple would be small, and leave that rounding's own bias.
        """
        other = copy.copy(self)
        other._coarser = self._errors_of(rounded)
        other.values, other.floor = self.values - other._coarser, max(self.floor, self._mean_size(other._coarser))
        return other

    def with_any_share(self) -> Errors:
        """For an engine that has only some of that rounding."""
        other = copy.copy(self)
        other.roundings = [*self.roundings, self._coarser] if self._coarser.any() else self.roundings
        return other

    def leaves_as_much(self, item: Edit, rounded: np.ndarray) -> bool:
        """Whether the error beside the edit's effect is nearer to that of these values than to the floor."""
        (effect,) = self.effects([item])
        assert effect is not None
        left = self.in_floors(self.values - self.slope(item).value * effect)
        return left**2 > self.in_floors(self._errors_of(rounded))

    def _errors_of(self, rounded: np.ndarray) -> np.ndarray:
        return np.nan_to_num(self._from_expected(rounded, self.entries)) / self.usual

    def first(self, entries: int) -> Errors:
        """The first inputs, until they have that many entries."""
        inputs = self.inputs
        return self.part(inputs <= max(1, np.bincount(inputs).cumsum().searchsorted(entries)))

    def _from_expected(self, values: np.ndarray | None, entries: Entries) -> np.ndarray:
        """NaN for values that cannot be set beside the engine's."""
        expected = self.output.coordinates(self.fit.expected[entries])
        assert expected is not None
        coordinates = None if values is None else self.output.coordinates(values)
        return np.full(expected.shape, np.nan) if coordinates is None else coordinates - expected

    def in_floors(self, values: np.ndarray) -> float:
        return self._mean_size(values) / self.floor

    def _mean_size(self, values: np.ndarray) -> float:
        return float(np.linalg.norm(values * self.usual, axis=1).mean())

    def effects(self, edits: Sequence[Edit]) -> list[np.ndarray | None]:
        """None for an edit that has none, or cannot run."""
        waiting = defaultdict(list)
        for item in dict.fromkeys(edits):
            if item not in self._replays:
                size = len(self._whole)
                self._replays[item] = np.zeros((size, self.values.shape[1])), np.zeros(size, bool)
            if missing := tuple(self._places[~self._replays[item][1][self._places]]):
                waiting[missing].append(item)
        for missing, some in waiting.items():
            check_time()
            places, entries = list(missing), self._whole[list(missing)]
            for item, values in zip(some, self.output.replay_all([(item,) for item in some], entries)):
                effect, is_known = self._replays[item]
                effect[places], is_known[places] = self._from_expected(values, entries), True
        found = (self._replays[item][0][self._places] / self.usual for item in edits)
        return [own if self.in_floors(own) > NO_EFFECT else None for own in found]

    def can_replay(self, item: Edit) -> bool:
        self.effects([item])
        return bool(np.isfinite(self._replays[item][0]).all())

    def likeness(self, one: Edit, other: Edit) -> float:
        """The correlation of their effects."""
        first, second = self.effects([one, other])
        if first is None or second is None:
            return 0.0
        return float((first * second).sum() / np.linalg.norm(first) / np.linalg.norm(second))

    def left(self, beside: Sequence[Edit] = ()) -> np.ndarray:
        """With any multiple of those edits' effects taken out, and outliers drawn in."""
        residuals, weights = _robust_fit(self.values, self._allowed(beside))
        return residuals * weights

    def growth_beside_a_fault(self) -> float:
        """Of the noise. An engine may share the reference's bits, but a fault redraws all rounding behind it."""
        whole, weights = _robust_fit(self.values + self._coarser, [])
        redrawn = np.hypot(np.linalg.norm(whole * weights), np.linalg.norm(self._coarser))
        return float(max(redrawn / np.linalg.norm(self.left()), 1))

    def against(self, item: Edit) -> tuple[np.ndarray, np.ndarray]:
        """The edit's effect and the errors, in the output's own units, each without the shared rounding."""
        (effect,) = self.effects([item])
        assert effect is not None
        weights = _robust_fit(self.values, [effect, *self.roundings])[1]
        effect, errors = (_without(own, self.roundings, weights) * self.usual for own in (effect, self.values))
        return effect, errors

    def misfit(self, item: Edit, is_free: bool) -> float:
        """The mean error that the edit leaves; if it `is_free`, that the best multiple of its effect leaves."""
        (effect,) = self.effects([item])
        if effect is None:
            return np.inf
        values, others = (self.values, [effect]) if is_free else (self.values - effect, [])
        return float(np.linalg.norm(_robust_fit(values, [*others, *self.roundings])[0], axis=1).mean())

    def excess_left_by(self, item: Edit) -> float:
        """With exactly that edit made: what is left beyond the reference's own rounding, in floors."""
        (effect,) = self.effects([item])
        whole = self.values + self._coarser
        left = self.in_floors(whole if effect is None else whole - effect)
        return float(np.sqrt(max(left**2 - 1, 0)))

    def slope(self, item: Edit, beside: Sequence[Edit] = ()) -> Slope:
        """Along what sets the edit's effect apart from any mix of those `beside` it."""
        (effect,), others = self.effects([item]), self._allowed(beside)
        if effect is None:
            return Slope()
        sizes = np.linalg.norm(effect, axis=1, keepdims=True)
        most = 2 * np.quantile(sizes[sizes > 0], LEVERAGE)
        trust = (most / np.maximum(sizes, most)) ** 2
        residuals, weights = _robust_fit(self.values, [effect, *others], trust)
        own = _without(effect, others, weights * trust)
        if not np.linalg.norm(own) > NO_EFFECT * np.linalg.norm(effect):
            return Slope()
        squares = (weights * trust * own**2).sum(1)
        value = float((weights * trust * own * self.values).sum() / squares.sum())
        # An outlier's pull no longer grows with it, so it does not steady the slope.
        steady = (squares * (1 - (weights[:, 0] < 1) / own.shape[1])).sum()
        variance, freedom = _variance((weights * trust * own * residuals).sum(1), squares / squares.sum(), self.inputs)
        return Slope(value, float(np.sqrt(variance) / steady), freedom, self.in_floors(own))

    def _allowed(self, beside: Sequence[Edit]) -> list[np.ndarray]:
        return [*self.roundings, *(effect for effect in self.effects(beside) if effect is not None)]


def _numbered(keys: np.ndarray) -> np.ndarray:
    return np.unique(keys, return_inverse=True)[1]


def _without(values: np.ndarray, others: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """What weighted least squares leaves."""
    if not others:
        return values
    columns = np.stack([own.ravel() / (np.linalg.norm(own) or 1) for own in others], 1)
    root = np.broadcast_to(np.sqrt(weights), values.shape).ravel()
    shares = np.linalg.lstsq(columns * root[:, None], values.ravel() * root, rcond=1e-6)[0]
    return values - (columns @ shares).reshape(values.shape)


def _robust_fit(
    values: np.ndarray, others: list[np.ndarray], trust: np.ndarray | float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """The residuals of Huber's regression, and each entry's weight in it."""
    weights = np.ones((len(values), 1))
    for _ in range(REWEIGHTINGS):
        sizes = np.linalg.norm(_without(values, others, weights * trust), axis=1, keepdims=True)
        # An engine with the reference's own kernels may have its very bits in most entries.
        most = max(OUTLIER * np.median(sizes), sizes.mean(), np.finfo(float).tiny)
        weights = most / np.maximum(sizes, most)
    return _without(values, others, weights * trust), weights


def _variance(terms: np.ndarray, shares: np.ndarray, inputs: np.ndarray) -> tuple[float, float]:
    """Of the sum of the entries' terms, with inputs as the independent units; and its degrees of freedom.

    A unit that carries a large share of an effect fits itself, and so hides that share of its own error.
    """

    def among(sums: np.ndarray, own: np.ndarray) -> tuple[float, float]:
        return float((sums**2 / np.maximum(1 - own, 1e-9)).sum()), float(1 / (own**2).sum())

    of_inputs, units = among(np.bincount(inputs, terms), np.bincount(inputs, shares))
    of_entries, entries = among(terms, shares)
    own, borrowed = max(units - 1, 1e-9), min(BORROWED_INPUTS, max(entries - units, 0))
    joined = (own * of_inputs + borrowed * RELATEDNESS * of_entries) / (own + borrowed)
    return max(joined, of_entries), own + borrowed
