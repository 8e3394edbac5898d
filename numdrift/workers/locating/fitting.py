"""Fits a formula to the first value that an engine has wrong, from the engine's own inputs to it."""

from __future__ import annotations

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch

from numdrift.workers.huggingface.sweep import UNFIT
from numdrift.workers.locating import regression
from numdrift.workers.locating.formulas import Tree, names_in, subtrees
from numdrift.workers.locating.matching import token_errors
from numdrift.workers.locating.points import Point
from numdrift.workers.locating.rewrites import (
    Rewrite,
    Substitution,
    changes_of,
    joined,
    misapplied,
    numbers_of,
    rearrangements,
    rewrite_of,
)
from numdrift.workers.locating.scope import OTHER_BLOCKS, OWN, Scope
from numdrift.workers.locating.steps import Step, steps_of, terms_before

LEFT = 0.25  # of the error, at most
ILL_CONDITIONED = 1e-4  # a wrong formula may amplify float32's rounding this far
NEARLY = 0.05  # of the error; a formula that leaves less is asked how much it amplifies
AS_WELL = 1.3
KEPT = 3
NEWTON_STEPS = 16
MULTIPLES = (0.3, 0.7, 1.5, 3, *(10.0**power for power in range(-6, 13)))
LIMITS = tuple(2.0**power for power in range(-4, 8))


Candidates = Iterator[tuple[dict[Point, Tree], Callable[[], Rewrite]]]  # formulas, and how to describe them


class Fitting:
    """`scope` has the engine's values where they were seen, and the reference's `own` where not."""

    def __init__(
        self,
        scope: Scope,
        names: dict[str, Point],
        own: dict[str, torch.Tensor],
        unseen: list[Point],
        point: Point,
        theirs: tuple[torch.Tensor, torch.Tensor],
        floor: float,
    ) -> None:
        self.scope, self.names, self.point, self.floor = scope, names, point, floor
        self.positions, target = theirs
        # A formula must break where the engine's does. Any number of a usual size can stand for that.
        finite = target.isfinite()
        self.broken = None if finite.all() else 3 * float(target[finite].abs().mean())
        self.target = self._mended(target)
        self.open = [*unseen, point]
        reached = [each for each in names.values() if each.block == point.block and each.name in own]
        self.steps = {each: steps_of(scope, names, each, own[each.name]) for each in reached}
        for steps in (own for own in self.steps.values() if self.broken and own and own[0].kind == "attention"):
            steps[:] = [step._replace(form=("raw_mix", *step.form[1:])) for step in steps]
        self.unedited = self.error({})

    def _mended(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self.broken is None else rows.nan_to_num(self.broken, self.broken, self.broken)

    def values(self, formulas: dict[Point, Tree], start: int = 0) -> dict[str, torch.Tensor]:
        """Of the points that change. The formulas hold from the position `start` on."""
        changed: dict[str, torch.Tensor] = {}
        for point, steps in self.steps.items():
            own = steps[0].tree() if steps and point in self.open else None
            if own is not None and not changed.keys().isdisjoint(names_in(own)):
                changed[point.name] = self.scope.evaluate(own, point, changed)
            if point in formulas:
                before = changed.get(point.name, self.scope.values[point.name])
                after = self.scope.evaluate(formulas[point], point, changed)
                changed[point.name] = torch.cat([before[:, :start], after[:, start:]], 1) if start else after
        return changed

    def result(self, formulas: dict[Point, Tree], start: int = 0) -> torch.Tensor | None:
        try:
            found = self.values(formulas, start).get(self.point.name, self.scope.values[self.point.name])
        except (*UNFIT, OverflowError):
            return None
        return self._mended(found[0, self.positions])

    def error(self, formulas: dict[Point, Tree], start: int = 0) -> float:
        found = self.result(formulas, start)
        return math.inf if found is None else float(token_errors(found, self.target).clamp(max=1e3).mean())

    def search(self, starts: list[int], like: str = "") -> list[tuple[Rewrite, int]]:
        """The rewrites that fit about as well as the best, each with its first position.

        One with the words `like` comes first, since another step with the same code has it, and then the plainest.
        """
        enough = min(LEFT * self.unedited, max(2 * self.floor, ILL_CONDITIONED))
        found: list[tuple[float, Rewrite, int]] = []
        rounds = (
            (start, some)
            for start in starts[::-1]
            for some in (
                self._rearranged(start),
                *(self._exchanged(group) for group in self._groups()),
                *(self._fitted(group, start) for group in self._groups()),
                self._regressed(start),
            )
        )
        for start, candidates in rounds:
            for formulas, describe in candidates:
                error = self.error(formulas, start)
                if error <= enough or (error <= NEARLY * self.unedited and self._amplifies(formulas, start, error)):
                    found.append((error, describe(), start))
            if any(error <= 2 * self.floor for error, _, _ in found):
                break
        best = AS_WELL * max(min((error for error, _, _ in found), default=0), self.floor / 2)
        fitting = sorted(
            (own[1:] for own in found if own[0] <= best), key=lambda own: (own[0].words != like, *_plainness(own[0]))
        )
        distinct: list[tuple[Rewrite, int, torch.Tensor]] = []
        for rewrite, start in fitting:
            result = self.result(rewrite.formulas, start)
            assert result is not None
            if len(distinct) < KEPT and all(token_errors(result, own[2]).max() > self.floor / 8 for own in distinct):
                distinct.append((rewrite, start, result))
        return [own[:2] for own in distinct]

    def _amplifies(self, formulas: dict[Point, Tree], start: int, error: float) -> bool:
        """Whether these formulas make that much of float32's rounding, as a huge angle does."""
        coarse, own = copy.copy(self), self.scope
        values = {name: rows.float() for name, rows in own.values.items()}
        coarse.scope = Scope(own.model, own.blocks, own.block, values, own.prefill)
        exact, rounded = (each.result(formulas, start) for each in (self, coarse))
        return exact is not None and rounded is not None and error <= 4 * float(token_errors(rounded, exact).mean())

    def _groups(self) -> Iterator[list[Step]]:
        """Steps with one form together, since they may share their code, and each alone."""
        by_form: dict[Tree, list[Step]] = defaultdict(list)
        for point in self.open:
            own = Step(point, "", OWN, {})
            for step in self.steps.get(point) or ([own] if point is self.point else []):
                by_form[step.form].append(step)
        yield from by_form.values()
        shared = {group[0].kind: group for group in reversed(by_form.values()) if len(group) > 1}
        yield from ([step] for group in shared.values() for step in group)

    def _operands(self, step: Step) -> list[Tree]:
        point, used = step.point, names_in(step.tree())
        widths = {point.width, *(self.names[name].width for name in used if name in self.names)}
        found = [term for width in sorted(widths) for term in terms_before(self.names, point, width)]
        for leaf in ("weight", "bias"):
            if f"{point.name}.{leaf}" in used:
                alike = [own for own in self.names.values() if (own.kind, own.inner) == (point.kind, point.inner)]
                found += [f"{own.name}.{leaf}" for own in alike]
                found += [f"{other}.{point.name}.{leaf}" for other in OTHER_BLOCKS]
        return found

    def _rearranged(self, start: int) -> Candidates:
        steps = [own[0] for own in self.steps.values() if own]
        found = (*rearrangements(self.names, steps, with_cache=start > 0), *misapplied(self.names, steps, self.point))
        found += tuple(self._untransposed())
        return _as_they_are(joined(own for own in found if own.formulas.keys() <= set(self.open)))

    def _untransposed(self) -> Iterator[Rewrite]:
        words = "reshapes {} without a transpose, so that heads and tokens are mixed in a prefill"
        for point in (point for point in self.open if point.inner < point.width):
            yield Rewrite({point: ("heads_first", OWN)}, "wiring", words)

    def _exchanged(self, group: list[Step]) -> Candidates:
        tried = {repr(group[0].form)}
        for change in changes_of(group[0], self._operands(group[0])):
            if (key := repr(change.form)) not in tried:
                tried.add(key)
                yield _formulas(group, change), functools.partial(rewrite_of, group, change)

    def _fitted(self, group: list[Step], start: int) -> Candidates:
        for change, own in numbers_of(group[0]):
            if (number := self._number(group, change, own, start)) is not None:
                fitted = change.with_number(number)
                yield _formulas(group, fitted), functools.partial(rewrite_of, group, fitted)

    def _number(self, group: list[Step], change: Substitution, own: float | None, start: int) -> float | None:
        """By Gauss and Newton, with as few digits as fit."""
        sizes = self.target.norm(dim=1, keepdim=True).clamp(min=1e-30)

        @functools.cache
        def residual(number: float) -> torch.Tensor:
            found = self.result(_formulas(group, change.with_number(number)), start)
            return sizes.new_full((1,), math.inf) if found is None else ((found - self.target) / sizes).flatten()

        def size(number: float) -> float:
            return float(residual(number).norm().nan_to_num(math.inf))

        is_constant = isinstance(change.old, float)
        number = min(
            LIMITS
            if own is None
            else [own, *(own * each * sign for each in MULTIPLES for sign in (1, -1) if is_constant)],
            key=size,
        )
        for _ in range(NEWTON_STEPS if size(number) < math.inf else 0):
            step = 1e-6 * (abs(number) or 1e-2)
            slope = (residual(number + step) - residual(number)) / step
            move = -float(slope @ residual(number) / (slope @ slope)) if slope.shape == residual(number).shape else 0
            better = min((number + move / part for part in (1, 4, 16)) if math.isfinite(move) else [number], key=size)
            if not size(better) < 0.95 * size(number):
                break
            number = better
        if not size(number) < LEFT * self.unedited * len(self.target) ** 0.5:
            return None
        as_good = max(1.05 * size(number), self.floor / 8)
        return next((each for each in (0.0, *regression.roundings(number)) if size(each) <= as_good), number)

    def _regressed(self, start: int) -> Candidates:
        late = self.positions >= start
        trees = (OWN, *terms_before(self.names, self.point, self.point.width))
        terms = {tree: self.scope.evaluate(tree, self.point)[0, self.positions[late]] for tree in trees}
        yield from _as_they_are(regression.rewrites(self.point, terms, self.target[late], self.floor))


def _as_they_are(rewrites: Iterable[Rewrite]) -> Candidates:
    return ((rewrite.formulas, rewrite._replace) for rewrite in rewrites)


def _formulas(group: list[Step], change: Substitution) -> dict[Point, Tree]:
    return {step.point: step.tree(change.form) for step in group}


def _plainness(rewrite: Rewrite) -> tuple:
    """One that has words of its own, then the shortest to describe."""
    is_formula = "where the model has" in rewrite.words
    return is_formula, rewrite.cause == "wiring", max(len(list(subtrees(own))) for own in rewrite.formulas.values())
