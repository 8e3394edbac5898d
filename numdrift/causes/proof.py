"""An edit is confirmed if it is needed, predicts held-out texts, and no other cause fits as well."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from numdrift.causes.case import Case, Fit
from numdrift.causes.catalogue import Cost, cause, families_of
from numdrift.causes.dependence import rows_named
from numdrift.causes.edits import Edit, with_edit, without
from numdrift.causes.screen import Screen
from numdrift.causes.search import ranked_moves
from numdrift.causes.trials import percent
from numdrift.measure.errors import norms, unit
from numdrift.measure.verdict import largest, median
from numdrift.records.results import Cause
from numdrift.records.wording import count, size

SLOPE = 0.15  # how far `Effect.slope` may be from 1
LOOSE_SLOPE = 0.25
TYPICAL = 0.65  # of the rounding limit: the median text must be well below it
AS_WELL = 1.1
CLEAR = 2.0  # of the defect limit: an error too large for a wrong edit to remove by luck
FEWEST_EXPLAINED, FEWEST_IMPROVED = 2, 3
MOST_TEXTS, LEAST_REMOVED = 0.8, 0.15


@dataclass
class Effect:
    """What one edit does on some texts."""

    affected: list[int] = field(default_factory=list)  # texts that fail without it, and that it changes
    explained: list[int] = field(default_factory=list)  # those of them that go from clearly wrong to matching
    spoiled: list[int] = field(default_factory=list)  # texts, held out or not, that match only without it
    before: float = np.nan  # the affected texts' largest relative error without the edit
    after: float = np.nan
    slope: float = np.nan  # the engine's error projected on the edit's effect; 1 if it has exactly this edit
    own_slope: float = np.nan  # the same without what all texts have in common, which can align by chance
    is_own_visible: bool = False  # whether that part of the effect stands above the floor
    removed: float = 0  # the share of their error that it removes
    improved: float = 0  # the share of them that it brings closer

    def is_exact(self, fit: Fit) -> bool:
        typical = median(fit.ratios[self.affected]) if self.affected else np.inf
        # The limits of half precision are wide enough for a change that shares only an offset with the engine's.
        if fit.precision != "float32" and self.is_own_visible and not abs(self.own_slope - 1) < 2 * LOOSE_SLOPE:
            return False
        return abs(self.slope - 1) < SLOPE and typical < TYPICAL * fit.limits.rounding

    @property
    def is_partial(self) -> bool:
        """The engine has this edit's effect text by text, with something else on top."""
        follows = abs(self.slope - 1) < LOOSE_SLOPE and abs(self.own_slope - 1) < LOOSE_SLOPE
        helps = self.removed > LEAST_REMOVED and self.improved >= MOST_TEXTS
        return len(self.affected) >= FEWEST_IMPROVED and follows and helps and not self.spoiled


def effect_of(case: Case, fit: Fit, item: Edit, rows: np.ndarray) -> Effect:
    # A fault may affect only a few texts, so all are checked. Replays are cached, so this costs little.
    plain = case.replay(without(fit.hypothesis, item), case.rows)
    assert plain is not None
    errors = case.misfit(plain, case.rows)
    ratios, limits = errors / fit.floor, fit.limits
    failing = np.flatnonzero(rows & (ratios > limits.rounding))
    has_width = plain.shape[1] >= case.vectors.shape[1]
    if has_width and len(failing):
        failing = failing[
            norms(case.directions(fit.vectors[failing]) - case.directions(plain[failing])) > fit.floor[failing]
        ]
    if not len(failing):
        return Effect()
    failing = np.array(case.distinct(failing))
    is_explained = (ratios[failing] > CLEAR * limits.defect) & (fit.ratios[failing] <= limits.rounding)
    spoiled = np.flatnonzero((ratios <= limits.rounding) & (fit.ratios > limits.defect))
    sizes = (largest(errors[failing]), largest(fit.errors[failing]))
    effect = Effect(failing.tolist(), failing[is_explained].tolist(), spoiled.tolist(), *sizes)
    if not has_width:  # without the edit not even the width is right
        return replace(effect, slope=1, own_slope=1, removed=1, improved=1)
    start = case.directions(plain[failing])
    predicted, seen = case.directions(fit.vectors[failing]) - start, unit(case.vectors[failing]) - start
    left = (fit.errors / errors)[failing]
    return replace(
        effect,
        slope=_slope(predicted, seen),
        own_slope=_slope(predicted - predicted.mean(0), seen - seen.mean(0)),
        is_own_visible=median(norms(predicted - predicted.mean(0)) / fit.floor[failing]) > 1,
        removed=1 - median(left),
        improved=float((left < 1).mean()),
    )


def _slope(predicted: np.ndarray, seen: np.ndarray) -> float:
    return median((predicted * seen).sum(1) / norms(predicted) ** 2)


def causes_of_edit(case: Case, fit: Fit, item: Edit, sound_floor: bool) -> list[Cause]:
    """The edit's cause with its evidence, and its rivals. Nothing if the texts do not support it."""
    claim = f"The engine {item.action}."
    if item.declared_in:
        claim += f" The model's {item.declared_in} asks for this, so it is Hugging Face that deviates here."

    def suspected(reason: str) -> list[Cause]:
        return [cause(item.cause, "suspected", f"{claim} {reason}", item.remedy)]

    effect, is_whole = effect_of(case, fit, item, case.held_out), sound_floor and not len(fit.failing)
    if is_whole and effect.is_exact(fit):
        return _proven(case, fit, item, effect, claim)
    shows_in_ids = item.cause == "text-normalization" and item.provable and effect.removed > LEAST_REMOVED
    if shows_in_ids and (matched := with_the_engines_ids(case, fit, item)):
        proof = f"{_with_it(fit)}, the token ids match the engine's on {count(matched, 'held-out text')}."
        return [cause(item.cause, "confirmed", f"{claim} {proof}")]
    if effect.explained:
        # Real engines have several faults at once, so the texts that this one explains are enough.
        on_those = effect_of(case, fit, item, np.isin(case.rows, effect.explained))
        is_enough = len(effect.explained) >= FEWEST_EXPLAINED
        is_typical = 2 * len(effect.explained) >= len(effect.affected) and not effect.spoiled
        if sound_floor and is_enough and is_typical and on_those.is_exact(fit):
            return _proven(case, fit, item, on_those, claim)
        if (is_enough or is_typical) and abs(on_those.slope - 1) < SLOPE:
            against = f" But the change makes {rows_named(effect.spoiled)} wrong." if effect.spoiled else ""
            verb = "match" if sound_floor else "come close"
            share = f"{len(effect.explained)} of the {count(len(effect.affected), 'held-out text')} that it affects"
            return suspected(f"{_with_it(fit)}, outputs {verb} on {share} ({_errors(on_those)}).{against}")
    if effect.is_partial:
        return suspected(
            f"{_with_it(fit)}, the typical error on {count(len(effect.affected), 'held-out text')} falls by"
            f" {percent(effect.removed)}, but outputs still differ ({_errors(effect)})."
        )
    on_all = effect_of(case, fit, item, case.judged)
    is_needed = on_all.affected and (is_whole or (on_all.explained and not on_all.spoiled))
    if is_needed and len(effect.affected) < FEWEST_IMPROVED:
        rows = on_all.explained or on_all.affected
        return suspected(
            f"This explains {rows_named(rows)}, but too few different texts are affected to check it on held-out ones."
        )
    if is_whole and abs(effect.slope - 1) < LOOSE_SLOPE:
        return suspected(f"{_with_it(fit)}, outputs come close but do not quite match ({_errors(effect)}).")
    return []


def _with_it(fit: Fit) -> str:
    changes = "this and the other changes" if len(fit.hypothesis) > 1 else "this change"
    return f"With {changes} made to the Hugging Face model"


def _errors(effect: Effect) -> str:
    after = f"largest relative error {size(effect.after)}"
    return f"{after}, down from {size(effect.before)}" if np.isfinite(effect.before) else after


def with_the_engines_ids(case: Case, fit: Fit, item: Edit) -> int:
    """How many held-out texts get the engine's token ids only through this edit; 0 if any loses them."""
    if case.capture.token_ids is None:
        return 0
    before, after = (
        np.array([np.array_equal(*pair) for pair in zip(case.token_ids(edits, case.rows), case.capture.token_ids)])
        for edits in (without(fit.hypothesis, item), fit.hypothesis)
    )
    return 0 if (before & ~after).any() else len(case.distinct(np.flatnonzero(after & ~before & case.held_out)))


def _proven(case: Case, fit: Fit, item: Edit, effect: Effect, claim: str) -> list[Cause]:
    proof = f"{_with_it(fit)}, outputs match on {count(len(effect.affected), 'held-out text')} ({_errors(effect)})."
    rivals = rivals_of(case, fit, item, effect.affected)
    if not rivals:
        return [cause(item.cause, "confirmed" if item.provable else "suspected", f"{claim} {proof}", item.remedy)]
    return [
        cause(
            item.cause,
            "suspected",
            f"{claim} {proof} But the cause `{rivals[0].cause}` fits equally well.",
            item.remedy,
        ),
        *(
            cause(
                r.cause, "suspected", f"The engine {r.action}. This fits as well as the cause `{item.cause}`.", r.remedy
            )
            for r in rivals
        ),
    ]


def rivals_of(case: Case, fit: Fit, item: Edit, affected: list[int]) -> list[Edit]:
    """Edits of another cause that fit as well in this one's place."""
    rest = without(fit.hypothesis, item)
    vectors = case.replay(rest, case.rows)
    assert vectors is not None
    lacking = replace(fit, hypothesis=rest, vectors=vectors, errors=case.misfit(vectors, case.rows))
    is_right = fit.ratios <= fit.limits.rounding
    rows = [row for row in case.used if is_right[row] and lacking.ratios[row] > fit.limits.rounding] or affected[:2]
    screen = Screen(case, lacking, rows, fit.floor)
    ours = screen.scores([fit.hypothesis], case.used)[0]
    taken = {other.slot for other in rest}
    rivals: dict[str, Edit] = {}
    for rival, score in ranked_moves(screen, families_of(Cost.LOW))[0].items():
        if rival.cause != item.cause and rival.slot not in taken and score < ours + np.log(2):
            errors = case.misfit(case.replay(with_edit(rest, rival), case.rows), case.rows)
            fits = not (errors / fit.floor > fit.limits.rounding)[is_right].any()
            if fits and median((errors / fit.errors)[affected]) < AS_WELL:
                rivals.setdefault(rival.cause, rival)
    return list(rivals.values())
