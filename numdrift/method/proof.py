"""An edit is confirmed if held-out inputs need it, it predicts them beyond chance, and no other edit does as well."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

import numpy as np

from numdrift.measure.verdict import median
from numdrift.method.calibration import Cost
from numdrift.method.case import Case
from numdrift.method.edits import Edit, without
from numdrift.method.fit import Entries, Fit, fit_in
from numdrift.method.probe import LOOSE_SLOPE
from numdrift.method.rivals import Rivals, rivals_of
from numdrift.method.search import detected, settled

SLOPE = 0.15  # how far from 1 the slope of a proven edit may be
LEAST_OWN_SLOPE = 0.5  # below this the reference itself, in the engine's dtype, hardly shows the edit
TYPICAL = 0.65  # of the rounding limit: the mean error must be well below it
MOST_ROWS = 0.8
FEWEST_EXPLAINED = 2
# Some hundred edits are tried. These bound the chance that a wrong one predicts the engine so well.
CHANCE_OF_A_PROOF = 1e-4
CHANCE_OF_A_PARTIAL_PROOF = 1e-6
CHANCE_OF_A_LEAD = 1e-2
CHANCE_OF_A_PARTIAL_LEAD = 1e-5


class Outcome(Enum):
    """How far the held-out rows bear an edit out. The first two prove it, unless something casts doubt."""

    MATCH = auto()
    SAME_TOKEN_IDS = auto()
    SOME_MATCH = auto()
    CLOSE = auto()
    CLOSER = auto()
    TOO_FEW = auto()


@dataclass(frozen=True)
class Effect:
    """What one edit does on some entries: `fit` has it, and `lacking` does not."""

    fit: Fit
    lacking: Fit
    entries: Entries

    @classmethod
    def of(cls, found: Fit, item: Edit, among: np.ndarray) -> Effect:
        """On the distinct rows that need the edit, `among` these entries."""
        output, rest = found.output, without(found.hypothesis, item)
        expected = output.expected(rest)
        errors = output.errors(expected, output.entries, found.hypothesis)
        lacking = replace(
            found, hypothesis=rest, expected=expected, errors=errors, floor=output.floor_without(found, rest)
        )
        whole = cls(found, lacking, output.distinct(np.flatnonzero(among)))
        moves = np.linalg.norm(whole.predicted, axis=1) > found.floor.each[whole.entries]
        is_wrong = whole.before > output.calibration.wrong_above * found.limits.rounding
        return whole.on(np.intersect1d(output.row_of[whole.entries[moves]], np.array(whole.rows, int)[is_wrong]))

    def on(self, rows: np.ndarray) -> Effect:
        return replace(self, entries=self.entries[np.isin(self.fit.output.row_of[self.entries], rows)])

    @cached_property
    def rows(self) -> list[int]:
        return sorted(self.fit.output.rows_of(self.entries))

    @cached_property
    def before(self) -> np.ndarray:
        """The noise ratio of each of the `rows` without the edit."""
        return self.fit.output.row_ratios(self.lacking, self.entries)[self.rows]

    @cached_property
    def after(self) -> np.ndarray:
        return self.fit.output.row_ratios(self.fit, self.entries)[self.rows]

    @property
    def explained(self) -> Effect:
        """On the rows that go from clearly wrong to matching."""
        limits, calibration = self.fit.limits, self.fit.output.calibration
        is_clear = self.before > calibration.clearly_wrong_above * limits.defect
        return self.on(np.array(self.rows, int)[is_clear & (self.after <= limits.rounding)])

    @property
    def matching(self) -> Effect:
        return self.on(np.array(self.rows, int)[self.after <= self.fit.limits.rounding])

    @property
    def spoiled(self) -> list[int]:
        """The rows, held out or not, that match only without the edit."""
        limits = self.fit.limits
        return np.flatnonzero((self.lacking.ratios <= limits.rounding) & (self.fit.ratios > limits.defect)).tolist()

    @property
    def chance(self) -> float:
        """That a wrong edit, which moves these rows as far, would land as near the engine's."""
        output, floor = self.fit.output, self.fit.floor.each
        blur = self._sums(output.blur(self.fit.hypothesis)[self.entries]) / self._sums(floor[self.entries])
        furthest = output.calibration.furthest / (self._sums(floor[self.entries]) / self._sums(1))
        # A row without a floor, such as one token at the edge of a shift, says nothing.
        nearness = np.fmin((np.maximum(self.after, 1) + blur) / np.minimum(self.before, furthest), 1)
        independent = np.minimum(self._sums(output.values.shape[1]), output.calibration.independent_values)
        return float(np.prod(nearness**independent))

    @cached_property
    def predicted(self) -> np.ndarray:
        return self._from_lacking(self.fit.expected)

    @cached_property
    def slope(self) -> float:
        """The engine's error along the edit's effect; 1 if it has exactly this edit."""
        return self._slope(self.predicted, self._from_lacking(self.fit.output.values))

    @cached_property
    def own_slope(self) -> float:
        """The same without what all entries share, which can align by chance. 1 where nothing else stands out."""
        predicted, seen = self.predicted, self._from_lacking(self.fit.output.values)
        predicted, seen = predicted - predicted.mean(0), seen - seen.mean(0)
        is_visible = median(np.linalg.norm(predicted, axis=1) / self.fit.floor.each[self.entries]) > 1
        return self._slope(predicted, seen) if is_visible else 1.0

    @property
    def left(self) -> np.ndarray:
        """For each row, the share of its error that the edit leaves."""
        furthest = self.fit.output.calibration.furthest
        return self._sums(self.fit.errors[self.entries]) / self._sums(
            np.minimum(self.lacking.errors[self.entries], furthest)
        )

    def is_exact(self, chance: float) -> bool:
        found, calibration, limits = self.fit, self.fit.output.calibration, self.fit.limits
        if len(self.rows) < calibration.fewest_rows or (self.before > limits.defect).sum() < calibration.fewest_defects:
            return False
        # The limits of half precision are wide enough for an edit that shares only an offset with the engine's.
        if found.precision != "float32" and not abs(self.own_slope - 1) < 2 * LOOSE_SLOPE:
            return False
        typical = found.errors[self.entries].mean() / found.floor.usual[self.entries].mean()
        matches = found.output.ratio(found, self.entries) <= limits.rounding and typical < TYPICAL * limits.rounding
        matches = matches or found.output.is_close_for_rounding(found)
        return bool(matches and abs(self.slope - 1) < SLOPE and self.chance < chance)

    @property
    def is_partial(self) -> bool:
        """The engine has this edit's effect row by row, with something else on top."""
        calibration = self.fit.output.calibration
        if len(self.rows) < calibration.fewest_improved or self.spoiled:
            return False
        helps = 1 - median(self.left) > calibration.least_removed and (self.left < 1).mean() >= MOST_ROWS
        return bool(helps and abs(self.slope - 1) < LOOSE_SLOPE and abs(self.own_slope - 1) < LOOSE_SLOPE)

    def _from_lacking(self, values: np.ndarray) -> np.ndarray:
        """Coordinates, counted from those without the edit; from 0 where those do not even have the right shape."""
        output, under = self.fit.output, self.fit.hypothesis
        start, end = (output.coordinates(each[self.entries], under) for each in (self.lacking.expected, values))
        assert end is not None
        return end if start is None else end - start

    def _slope(self, predicted: np.ndarray, seen: np.ndarray) -> float:
        """A median over rows, so that one with a further fault does not decide. A larger effect counts more."""
        floor, squares = self.fit.floor, self._sums((predicted**2).sum(1))
        blur = self._sums(self.fit.output.blur(self.fit.hypothesis)[self.entries])
        is_sharp = blur < self.fit.limits.defect * self._sums(floor.each[self.entries])
        weights = np.sqrt(squares) * is_sharp if is_sharp.any() else np.sqrt(squares)
        slope = _weighted_median(self._sums((predicted * seen).sum(1)) / squares, weights)
        if floor.signed is None:
            return slope
        # An edit that rounds, such as an FP8 cache, is partly undone by the dtype's own rounding.
        shown = 1 + float((predicted * floor.signed[self.entries]).sum() / squares.sum())
        return min(slope, slope / max(shown, LEAST_OWN_SLOPE), key=lambda each: abs(each - 1))

    def _sums(self, by_entry: np.ndarray | int) -> np.ndarray:
        weights = np.broadcast_to(by_entry, len(self.entries))
        return np.bincount(np.searchsorted(self.rows, self.fit.output.row_of[self.entries]), weights)


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    usable = np.isfinite(values) & (weights > 0)
    if not usable.any():
        return np.nan
    order = np.argsort(values[usable])
    values, weights = values[usable][order], weights[usable][order]
    return float(np.interp(weights.sum() / 2, np.cumsum(weights) - weights / 2, values))


@dataclass(frozen=True)
class Evidence:
    """What speaks for an edit, in numbers."""

    edit: Edit
    outcome: Outcome
    effect: Effect  # on the rows that the outcome is about
    affected: int = 0  # how many held-out rows need the edit
    rivals: Rivals = field(default_factory=Rivals)
    leaves_a_pattern: bool = False

    @property
    def has_a_lookalike(self) -> bool:
        return self.edit.looks_like is not None and self.effect.fit.precision != "float32"

    @property
    def is_proof(self) -> bool:
        is_borne_out = self.outcome in (Outcome.MATCH, Outcome.SAME_TOKEN_IDS)
        is_in_doubt = self.rivals.as_well or self.rivals.better or self.leaves_a_pattern or self.has_a_lookalike
        return is_borne_out and self.edit.provable and not is_in_doubt


def prove(case: Case, found: Fit, item: Edit) -> Evidence | None:
    """None if the held-out rows do not support the edit."""
    output, held_out = case.output, Effect.of(found, item, case.held_out)
    entries = output.distinct(np.flatnonzero(case.held_out))
    outcome = _proof(case, held_out, item) or _lead(held_out, item)
    if outcome is None:
        return None
    evidence = Evidence(item, *outcome, affected=len(held_out.rows))
    if evidence.outcome not in (Outcome.MATCH, Outcome.CLOSE):
        return evidence
    rivals = rivals_of(case, found, held_out.lacking, item, evidence.effect.entries)
    return replace(evidence, rivals=rivals, leaves_a_pattern=output.leaves_a_pattern(found, entries))


def _proof(case: Case, held_out: Effect, item: Edit) -> tuple[Outcome, Effect] | None:
    if held_out.fit.is_solved and held_out.is_exact(CHANCE_OF_A_PROOF):
        return Outcome.MATCH, held_out
    if same_ids := _given_the_engines_ids(case, held_out, item):
        return Outcome.SAME_TOKEN_IDS, same_ids
    # Real engines have several faults at once, so the rows that this one explains are enough.
    explained = held_out.explained
    is_enough = len(explained.rows) >= FEWEST_EXPLAINED and _is_typical(explained, held_out)
    if is_enough and held_out.fit.has_sound_floor and not _is_flexible(item):
        return (Outcome.MATCH, explained) if explained.is_exact(CHANCE_OF_A_PARTIAL_PROOF) else None
    return None


def _lead(held_out: Effect, item: Edit) -> tuple[Outcome, Effect] | None:
    found, calibration = held_out.fit, held_out.fit.output.calibration
    everywhere = Effect.of(found, item, found.output.judged)
    if found.is_solved:
        if not (everywhere.chance < CHANCE_OF_A_LEAD or _is_needed_as_a_whole(everywhere)):
            return None
        if len(held_out.rows) < calibration.fewest_improved:
            return Outcome.TOO_FEW, everywhere
        return (Outcome.CLOSE, held_out) if abs(held_out.slope - 1) < LOOSE_SLOPE else None
    if np.isinf(held_out.lacking.errors).any() and not np.isinf(found.errors).any():  # the values alone show it
        return Outcome.CLOSER, held_out if held_out.rows else everywhere
    if _is_flexible(item) and not calibration.suspects_guesses:
        return None
    explained = held_out.explained
    is_enough = len(explained.rows) >= FEWEST_EXPLAINED or _is_typical(explained, held_out)
    if is_enough and explained.chance < CHANCE_OF_A_PARTIAL_LEAD and abs(explained.slope - 1) < SLOPE:
        return Outcome.SOME_MATCH, explained
    if held_out.is_partial:
        return Outcome.CLOSER, held_out
    is_few = len(held_out.rows) < calibration.fewest_improved and not everywhere.spoiled
    if (
        is_few or _is_typical(everywhere.matching, everywhere)
    ) and everywhere.matching.chance < CHANCE_OF_A_PARTIAL_LEAD:
        return Outcome.TOO_FEW, everywhere.matching
    return None


def _is_typical(part: Effect, whole: Effect) -> bool:
    return 2 * len(part.rows) >= len(whole.rows) and not whole.spoiled


def _is_flexible(item: Edit) -> bool:
    """A fitted value or a config field can bend toward the rows of any other fault."""
    return item.is_fitted or item.cause == "config"


def _is_needed_as_a_whole(effect: Effect) -> bool:
    """A small error in every row may fail only together."""
    independent = effect.fit.output.calibration.independent_values
    return effect.lacking.ratio > max(effect.fit.limits.rounding, CHANCE_OF_A_LEAD ** (-1 / independent))


def _given_the_engines_ids(case: Case, effect: Effect, item: Edit) -> Effect | None:
    """On the held-out rows that get the engine's token ids only through this edit, if no row loses them by it."""
    output, calibration = case.output, case.output.calibration
    if item.cause not in calibration.shown_by_ids or not item.provable:
        return None
    # An engine may report other ids than it computes with, so the edit must lower the error too where that can show.
    if calibration.one_row_tells and not 1 - median(effect.left) > calibration.least_removed:
        return None
    before, after = (output.rows_with_the_engines_ids(each.hypothesis) for each in (effect.lacking, effect.fit))
    if before is None or after is None or (before & ~after).any():
        return None
    gained = output.distinct(np.flatnonzero(case.held_out & (after & ~before)[output.row_of]))
    return replace(effect, entries=gained) if len(gained) else None


def proven(case: Case, found: Fit) -> tuple[Fit, list[Evidence]]:
    """The fit without the edits that lowered the error only by chance, and the evidence for each of the others."""
    found = detected(case, found, Cost.HIGHEST)
    if not found.has_sound_floor and not (found.noise and found.noise.evidence):
        # Errors that merely have the size of a lower precision's are still errors.
        found = replace(fit_in(case.output.precisions[0], case.output, found.hypothesis), noise=found.noise)
    evidence = {item: prove(case, found, item) for item in found.hypothesis}
    if unsupported := [item for item in evidence if evidence[item] is None]:
        return proven(case, settled(case, without(found.hypothesis, unsupported[-1])))
    return found, [each for each in evidence.values() if each]
