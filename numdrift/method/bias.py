"""The test for a bias under the floor. Half of the inputs choose a few directions, and the others must bear one out."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import stdtr, stdtrit

from numdrift.method.deadline import check_time
from numdrift.method.edits import Edit, Number
from numdrift.method.fit import Component
from numdrift.method.probe import LOOSE_SLOPE
from numdrift.method.slopes import Errors, Slope
from numdrift.protocol.recipe import EVERY_LINEAR

FEWEST_INPUTS = 4
LEADERS = 2  # that are replayed, of those that the backward pass ranks and again of the others
MOST_LEADERS = 5
GLIMPSED = 512  # entries that rank the directions which only a replay can
# Each chance is corrected for the number of directions that it was the best of.
CHANCE_OF_BOTH_HALVES = 1e-4
CHANCE_OF_THE_HELD_OUT = 1e-2
STEP = 1.05  # of a number, which gives its direction
STEP_WITH_EXPERTS = 1.005  # a larger one sends many tokens to other experts
EPSILON_STEP = 1e-5
SECANT_STEPS = 4
ROUNDS = 3  # of looking at what the best edit leaves
NEIGHBOURS = 4  # the directions most like the best one, which are its rivals
LIKE = 0.6  # a correlation
MUCH_LIKE = 0.9
SAME_EFFECT = 0.995
OF_HEALTHY_ENGINES = 0.02  # floors: the spread of their real biases along any one direction
MATTERS = 0.2  # floors. Mending a smaller bias would lower the error by less than 2%.
MOST_LEFT = 0.6  # of a bias, in any other direction, by an edit that is said to remove it
APART = 4.0  # standard errors, by which a cause must beat each rival


@dataclass(frozen=True, eq=False)
class Direction:
    """An edit, or a number that may have any value."""

    edit: Edit
    number: Number | None = None
    value: float = np.nan
    alike: tuple[Edit, ...] = ()  # with the same effect
    twins: tuple[Number, ...] = ()  # with the same effect at any value

    @classmethod
    def of(cls, proposed: Edit | Number, step: float = STEP) -> Direction:
        if isinstance(proposed, Edit):
            return cls(proposed)
        value = max(proposed.own * step, proposed.own + EPSILON_STEP)
        return cls(proposed.edit(value), proposed, value)

    def times(self, slope: float) -> Direction:
        """With the number moved that much of its way, to two digits."""
        assert self.number
        own = self.number.own
        value = max(float(f"{own + float(f'{slope * (self.value - own):.2g}'):.8g}"), own / 100)
        return replace(
            self, edit=self.number.edit(value), value=value, alike=tuple(own.edit(value) for own in self.twins)
        )


@dataclass(frozen=True)
class SmallBias:
    """One that held-out inputs bear out."""

    along: Edit
    slope: Slope  # on all inputs
    held_out: Slope
    causes: list[Direction] = field(default_factory=list)  # each removes it, and they cannot be told apart
    excess: float = np.nan  # in floors: the error that the first of them leaves, beyond that of rounding
    other_bias: float = 0.0  # in floors: the largest that it leaves in another direction


@dataclass(frozen=True)
class BiasTest:
    errors: Errors
    directions: int
    held_out: int  # rows
    visible: float  # in floors: a bias of this size would have shown nine times in ten
    bias: SmallBias | None = None
    assumes_coarser: bool = False  # rounding, for which only the size of the errors speaks


@dataclass(frozen=True)
class Scan:
    """For each direction, the product of its effect with each input's error."""

    directions: list[Direction]
    products: np.ndarray

    def leaders(self, among: int) -> list[tuple[Direction, float, float]]:
        """With each one's sign and chance, where `among` directions were tried.

        A tiny bias of rounding can be surer than a large fault. So where many are sure, more are taken, and none that
        is much like another.
        """
        inputs, spread = len(self.products), self.products - self.products.mean(0)
        scores = np.nan_to_num(self.products.mean(0) / self.products.std(0, ddof=1) * np.sqrt(inputs))
        chances = np.minimum(2 * among * stdtr(inputs - 1, -np.abs(scores)), 1)
        taken: list[int] = []
        for at in np.argsort(-np.abs(scores)):
            if len(taken) >= (MOST_LEADERS if chances[at] < CHANCE_OF_BOTH_HALVES else LEADERS):
                break
            if not (np.abs(_cosines(spread[:, at], spread[:, taken])) > MUCH_LIKE).any():
                taken.append(at)
        return [(self.directions[at], scores[at], chances[at]) for at in taken]

    def rivals_of(self, best: Direction) -> list[Direction]:
        """For errors that `best` was taken out of: the leaders in what sets them apart from it, and those most like it.

        Noise moves the products of two directions together as far as their effects are alike.
        """
        if best not in self.directions:
            return [own for own, *_ in self.leaders(len(self.directions))]
        own = self.products[:, self.directions.index(best)]
        likeness = np.abs(_cosines(own, self.products))
        others = np.flatnonzero(likeness < SAME_EFFECT)
        apart = self.products[:, others] - np.outer(own, own @ self.products[:, others] / (own @ own))
        leaders = Scan([self.directions[at] for at in others], apart).leaders(len(others))
        nearest = [self.directions[at] for at in np.argsort(-likeness)[: NEIGHBOURS + 1] if likeness[at] > LIKE]
        return [*(each for each, *_ in leaders), *nearest]


class BiasSearch:
    def __init__(
        self,
        errors: Errors,
        proposed: Iterable[Edit | Number],
        factor_on: Callable[[str], Number],
        guessed: Callable[[Errors], Iterable[Edit]],
    ) -> None:
        """`factor_on` scales a module. `guessed` gives further edits for errors that are known to be biased."""
        self.all, self.factor_on, self.guessed = errors, factor_on, guessed
        self.step = STEP_WITH_EXPERTS if Component.EXPERTS in errors.output.components else STEP
        self.proposed = [Direction.of(item, self.step) for item in proposed]
        self.choosing, self.held_out = errors.halves()
        self.of_modules: dict[str, Direction] = {}
        self.unranked: list[Direction] = []  # by the backward pass

    def run(self) -> BiasTest:
        scan = self._scan(self.choosing)
        tried = len(scan.directions) + len(self.unranked)
        of_modules = scan.leaders(tried)
        leaders = [*of_modules, *self._replayed_leaders(tried)]
        self.held_out.effects([own.edit for own, *_ in leaders])
        slopes = {own: self.held_out.slope(own.edit) for own, *_ in leaders}
        shown = []
        for own, sign, chance in leaders:
            again = len(leaders) * slopes[own].chance(sign)
            if again < CHANCE_OF_THE_HELD_OUT and chance * again < CHANCE_OF_BOTH_HALVES:
                shown.append(own)
        visible = [_visible(slopes[own], len(leaders)) for own, *_ in of_modules if slopes[own].floors]
        test = BiasTest(
            self.all,
            tried,
            len(self.all.output.rows_of(self.held_out.entries)),
            float(np.mean(visible)) * self.held_out.growth_beside_a_fault() if visible else np.nan,
        )
        if not shown:
            return test
        strongest = max(shown, key=lambda own: slopes[own].size - 2 * slopes[own].size_error)
        bias = SmallBias(strongest.edit, self.all.slope(strongest.edit), slopes[strongest])
        if not self._stands_out(bias.slope):
            return replace(test, bias=bias)
        # A kernel that truncates is always a rival, since that would be no fault.
        truncating = [own for name, own in self.of_modules.items() if name == EVERY_LINEAR]
        candidates = [*shown, *truncating, *map(Direction.of, self.guessed(self.choosing))]
        return replace(test, bias=self._explained(bias, candidates))

    def _scan(self, errors: Errors, beside: Sequence[Edit] = ()) -> Scan:
        """One backward pass. A module stands for those with the same effect, and for its like in all layers."""
        check_time()
        changes = [own.edit for own in self.proposed]
        found = errors.output.gradients(errors.fit, errors.entries, errors.left(beside) / errors.usual, changes)
        rows = np.unique(errors.output.row_of[errors.entries], return_index=True)[1]
        by_input = np.zeros((errors.inputs.max() + 1, found.products.shape[1]))
        np.add.at(by_input, errors.inputs[rows], found.products)
        columns = dict(zip(found.modules, by_input.T))
        for name in found.modules:
            groups = [re.sub(r"\.\d+(?=\.|$)", ".*", name), *([EVERY_LINEAR] if name in found.linear else [])]
            columns |= {group: columns.get(group, 0) + columns[name] for group in groups if group != name}
        of_changes = dict(zip(self.proposed, by_input.T[len(found.modules) :]))
        if not beside:
            self.of_modules = self._distinct(columns)
            self.unranked = [own for own, products in of_changes.items() if np.isnan(products).any()]
        ranked = {own: products for own, products in of_changes.items() if np.nan_to_num(products).any()}
        ranked |= {own: columns[name] for name, own in self.of_modules.items()}
        return Scan(list(ranked), np.array(list(ranked.values())).reshape(-1, len(by_input)).T)

    def _distinct(self, columns: dict[str, np.ndarray]) -> dict[str, Direction]:
        names, values = list(columns), np.array(list(columns.values()))
        lengths, alike = np.linalg.norm(values, axis=1), {}
        is_new = lengths > 1e-4 * np.median(lengths)  # a norm may undo a factor
        for at in np.flatnonzero(is_new):
            if is_new[at]:
                same = np.flatnonzero(is_new & (np.linalg.norm(values - values[at], axis=1) < 1e-3 * lengths[at]))
                alike[names[at]], is_new[same] = [names[other] for other in same if other != at], False
        return {
            name: replace(Direction.of(self.factor_on(name), self.step), twins=tuple(map(self.factor_on, others)))
            for name, others in alike.items()
        }

    def _replayed_leaders(self, among: int) -> list[tuple[Direction, float, float]]:
        few = self.choosing.first(GLIMPSED)
        few.effects([own.edit for own in self.unranked])
        slopes = {own: slope for own in self.unranked if (slope := few.slope(own.edit)).floors}
        best = sorted(slopes, key=lambda own: -abs(slopes[own].score))[:LEADERS]
        return [(own, slopes[own].value, min(1, 2 * among * slopes[own].chance(slopes[own].value))) for own in best]

    def _stands_out(self, slope: Slope) -> bool:
        """From noise, and from what healthy engines have."""
        noise = slope.size_error * stdtrit(slope.freedom, stdtr(1e9, APART)) / APART
        return bool(slope.size > APART * np.hypot(noise, OF_HEALTHY_ENGINES))

    def _explained(self, bias: SmallBias, candidates: list[Direction]) -> SmallBias:
        """With the edits whose replay removes it, if there are any."""
        best, scanned = self._best(candidates), set[Direction]()
        while best not in scanned and len(scanned) < ROUNDS:
            scanned.add(best)
            candidates += self._scan(self.held_out, [best.edit]).rivals_of(best)
            candidates = list(dict.fromkeys([*candidates, *self._unranked_like(best)]))
            best = self._best(candidates)
        if self._stands_out(slope := self.all.slope(best.edit)):
            bias = SmallBias(best.edit, slope, self.held_out.slope(best.edit))
        if best not in scanned or (fitted := self._fitted(best)) is None:
            return bias
        others = [own for own in candidates if own is not best]
        left = [self.all.slope(own.edit, [fitted.edit]) for own in others]
        other_bias = max((own.size for own in left if self._stands_out(own)), default=0.0)
        if other_bias > min(MATTERS, MOST_LEFT * bias.slope.size):
            return bias
        close = [own for own in others if not self._beats(fitted, own)]
        rivals = [own for own in map(self._fitted, close) if own and not self._beats(fitted, own)]
        causes = self._merged(sorted([fitted, *rivals], key=lambda own: self._rank(own, fitted)))
        first = causes[0].edit
        return SmallBias(
            first, self.all.slope(first), self.held_out.slope(first), causes, self.all.excess_left_by(first), other_bias
        )

    def _unranked_like(self, best: Direction) -> list[Direction]:
        few = self.choosing.first(GLIMPSED)
        return [own for own in self.unranked if abs(few.likeness(own.edit, best.edit)) > LIKE]

    def _best(self, candidates: list[Direction]) -> Direction:
        """By what it leaves, where a number may take any value. An earlier one wins a tie."""
        self.all.effects([own.edit for own in candidates])
        return min(candidates, key=lambda own: self.all.misfit(own.edit, is_free=own.number is not None))

    def _fitted(self, own: Direction) -> Direction | None:
        """With its number from the half that chooses. None unless the others have that much of it too."""
        for step in range(SECANT_STEPS if own.number else 0):
            slope = self.choosing.slope(own.edit)
            if not slope.floors or (step and abs(slope.value - 1) < max(slope.standard_error / 2, 0.02)):
                break
            own = own.times(slope.value)
        slope = self.held_out.slope(own.edit)
        # A fitted number has the error of the other half too.
        room = 3 * slope.standard_error * (np.sqrt(2) if own.number else 1)
        is_borne_out = slope.chance(1) < CHANCE_OF_THE_HELD_OUT and abs(slope.value - 1) < max(room, LOOSE_SLOPE / 2)
        return own if is_borne_out else None

    def _beats(self, own: Direction, rival: Direction) -> bool:
        return self._stands_out(slope := self.all.slope(own.edit, [rival.edit])) and slope.value > 0

    def _rank(self, own: Direction, best: Direction) -> tuple[bool, int]:
        """Of those with the best one's effect, the first that was proposed is named, and a module only after those."""
        places = [other.number or other.edit for other in self.proposed]
        place = places.index(key) if (key := own.number or own.edit) in places else len(places)
        return self.all.likeness(own.edit, best.edit) < SAME_EFFECT, place

    def _merged(self, causes: list[Direction]) -> list[Direction]:
        """Edits with the same effect are one cause."""
        merged: list[Direction] = []
        for own in causes:
            same = (at for at, other in enumerate(merged) if self.all.likeness(own.edit, other.edit) >= SAME_EFFECT)
            if (at := next(same, None)) is None:
                merged.append(own)
            else:
                merged[at] = replace(merged[at], alike=(*merged[at].alike, own.edit, *own.alike))
        return merged


def _cosines(one: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.nan_to_num(one @ columns / np.linalg.norm(columns, axis=0) / np.linalg.norm(one))


def _visible(held_out: Slope, leaders: int) -> float:
    needed = stdtrit(held_out.freedom, 1 - CHANCE_OF_BOTH_HALVES / leaders)
    return float((needed + stdtrit(held_out.freedom, 0.9)) * held_out.size_error)
