"""An edit is confirmed if it predicts held-out scores so well that chance cannot have done it, and no other does."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from numdrift.causes.catalogue import cause
from numdrift.causes.dependence import rows_named
from numdrift.causes.edits import Edit, with_edit, without
from numdrift.causes.proof import SLOPE, TYPICAL, with_the_engines_ids
from numdrift.causes.scores.case import FURTHEST, ScoreCase, ScoreFit
from numdrift.measure.verdict import largest, median
from numdrift.records.results import Cause
from numdrift.records.wording import count, size

BY_CHANCE, BY_CHANCE_IN_PART, WORTH_A_LEAD = 1e-4, 1e-6, 1e-5  # some hundred edits are tried
FEWEST_EXPLAINED, FEWEST_IMPROVED, LEAST_REMOVED = 2, 6, 0.8
AS_WELL, SAME_EFFECT = 1.25, 1e-4
IN_TOKEN_IDS = ("special-tokens", "text-normalization", "prompt", "truncation", "pair-order")


class Effect:
    """What one edit of a hypothesis does to each input."""

    def __init__(self, case: ScoreCase, fit: ScoreFit, item: Edit) -> None:
        self.case, self.fit = case, fit
        plain = case.replay(without(fit.hypothesis, item), case.rows)
        assert plain is not None
        self.before, self.after = case.misfit(plain, case.rows), fit.errors
        self.predicted = case.directions(fit.vectors) - case.directions(plain)
        self.seen = case.directions(case.vectors) - case.directions(plain)
        self.blur = case.metric.blur(case.vectors)
        self.matches = fit.ratios <= fit.limits.rounding
        self.is_clear = self.before > fit.limits.defect * fit.floor
        self.changes = np.abs(self.predicted).max(1) > fit.floor
        self.spoils = bool(((self.before <= fit.limits.rounding * fit.floor) & (fit.ratios > fit.limits.defect)).any())

    def distinct(self, among: np.ndarray) -> list[int]:
        return self.case.distinct(np.flatnonzero(among))

    def chance(self, rows: list[int]) -> float:
        """That a wrong edit, which moves these scores as far, would land as near the engine's."""
        near = np.maximum(self.fit.floor, self.after)[rows] + self.blur[rows]
        return float(np.minimum(near / np.minimum(self.before[rows], FURTHEST), 1).prod())

    def is_exact(self, rows: list[int], chance: float) -> bool:
        sharp = [row for row in rows if self.blur[row] < self.fit.floor[row] * self.fit.limits.defect] or rows
        predicted, seen = self.predicted[sharp], self.seen[sharp]
        return (
            len(rows) >= FEWEST_EXPLAINED
            and self.chance(rows) < chance
            and abs((predicted * seen).sum() / (predicted**2).sum() - 1) < SLOPE
            and median(self.after[rows]) <= TYPICAL * self.fit.limits.rounding * self.fit.mean_floor
        )

    def in_words(self, rows: list[int]) -> str:
        before, after = largest(self.before[rows]), f"largest error {size(largest(self.after[rows]))} in a logit"
        return f"{after}, down from {size(before)}" if np.isfinite(before) else after


def causes_of_edit(case: ScoreCase, fit: ScoreFit, item: Edit, others: Iterable[Edit]) -> list[Cause]:
    """The edit's cause with its evidence, and its rivals among the `others`. Empty if the scores do not support it."""
    effect, claim = Effect(case, fit, item), f"The engine {item.action}."
    changes = "this and the other changes" if len(fit.hypothesis) > 1 else "this change"
    with_it = f"With {changes} made to the Hugging Face model"
    changed = effect.distinct(effect.changes & case.held_out)
    explained = effect.distinct(effect.is_clear & effect.matches & case.held_out)
    is_fitted = item.is_fitted or item.cause == "config"
    proven: list[int] = []
    if fit.is_solved and effect.is_exact(changed, BY_CHANCE):
        proven = changed
    elif not (effect.spoils or is_fitted) and 2 * len(explained) >= len(changed):  # an engine may have several faults
        proven = explained if effect.is_exact(explained, BY_CHANCE_IN_PART) else []
    if proven:
        proof = (
            f"{claim} {with_it}, scores match on {count(len(proven), 'held-out input')} ({effect.in_words(proven)})."
        )
        if rivals := _rivals(case, fit, item, proven, others):
            rest = [
                cause(r.cause, "suspected", f"The engine {r.action}. This fits as well as `{item.cause}`.", r.remedy)
                for r in rivals
            ]
            return [
                cause(item.cause, "suspected", f"{proof} But `{rivals[0].cause}` fits equally well.", item.remedy),
                *rest,
            ]
        return [cause(item.cause, "confirmed" if item.provable else "suspected", proof, item.remedy)]
    if item.cause in IN_TOKEN_IDS and item.provable and (matched := with_the_engines_ids(case, fit, item)):
        proof = f"{with_it}, the token ids match the engine's on {count(matched, 'held-out input')}."
        return [cause(item.cause, "confirmed", f"{claim} {proof}", item.remedy)]
    on_all = effect.distinct(effect.changes & effect.matches)
    is_typical = 2 * len(on_all) >= len(effect.distinct(effect.changes)) and not effect.spoils
    if (
        is_typical
        and (fit.is_solved or not is_fitted)
        and effect.chance(on_all) < (0.01 if fit.is_solved else WORTH_A_LEAD)
    ):
        reason = f"This explains {rows_named(on_all)}, which is too little to rule out chance."
        return [cause(item.cause, "suspected", f"{claim} {reason}", item.remedy)]
    left = median((effect.after / np.minimum(effect.before, FURTHEST))[changed])
    is_apart = item.cause == "score-activation" and np.isinf(effect.before).any()  # the values alone show it
    if is_apart or (not is_fitted and len(changed) >= FEWEST_IMPROVED and left < 1 - LEAST_REMOVED):
        reason = f"{with_it}, scores come closer, but still differ ({effect.in_words(changed or case.rows)})."
        return [cause(item.cause, "suspected", f"{claim} {reason}", item.remedy)]
    return []


def _rivals(case: ScoreCase, fit: ScoreFit, item: Edit, rows: list[int], others: Iterable[Edit]) -> list[Edit]:
    """Edits of another cause that fit as well in its place. One with the same effect is the same cause."""
    rest, rivals = without(fit.hypothesis, item), dict[str, Edit]()
    for other in (other for other in others if other.cause != item.cause and other.provable):
        if (replayed := case.replay(with_edit(rest, other), rows)) is not None:
            is_same = np.abs(case.directions(replayed) - case.directions(fit.vectors[rows])).max() < SAME_EFFECT
            if not is_same and case.misfit(replayed, rows).mean() < AS_WELL * fit.errors[rows].mean():
                rivals.setdefault(other.cause, other)
    return list(rivals.values())
