"""Is an edit proven? It must be needed, predict texts that did not choose it, and have no rival."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from numdrift.causes.case import Case, Fit
from numdrift.causes.edits import Edit, with_edit, without
from numdrift.causes.screen import Screen
from numdrift.causes.search import FAMILIES, ranked_moves
from numdrift.measure.errors import norms, unit
from numdrift.measure.verdict import largest, median

SLOPE = 0.15  # how far from 1 the engine's share of the edit's effect may be
LOOSE_SLOPE = 0.4
TYPICAL = 0.65  # of the rounding limit: the median text must sit well inside the band
AS_WELL = 1.1


@dataclass
class Effect:
    """What one edit does on texts that did not choose it."""

    witnesses: list[int]  # those that fail without it
    before: float  # their worst noise ratio without the edit
    after: float
    slope: float  # the engine's departure along the edit's effect; 1 if the engine has exactly this edit
    removed: float  # the share of their error that it removes

    def is_exact(self, fit: Fit) -> bool:
        typical = median(fit.ratios[self.witnesses]) if self.witnesses else np.inf
        return abs(self.slope - 1) < SLOPE and typical < TYPICAL * fit.limits.rounding

    @property
    def is_partial(self) -> bool:
        return bool(self.witnesses) and abs(self.slope - 1) < LOOSE_SLOPE and self.removed > 0.05


def effect_of(case: Case, fit: Fit, item: Edit, rows: np.ndarray) -> Effect:
    rest = without(fit.hypothesis, item)
    # Faults that strike few texts need all of them looked at; replays are remembered, so this is mostly free.
    plain = case.replay(rest, case.rows)
    assert plain is not None
    errors = case.misfit(plain, case.rows)
    failing = np.flatnonzero(rows & (errors / fit.floor > fit.limits.rounding))
    if not len(failing):
        return Effect([], np.nan, np.nan, np.nan, 0)
    before, after = largest((errors / fit.floor)[failing]), largest(fit.ratios[failing])
    if plain.shape[1] < case.vectors.shape[1]:  # without the edit not even the width is right
        return Effect(failing.tolist(), before, after, 1.0, 1.0)
    start = case.directions(plain[failing])
    predicted, seen = case.directions(fit.vectors[failing]) - start, unit(case.vectors[failing]) - start
    touched = norms(predicted) > fit.floor[failing]
    if not touched.any():
        return Effect([], np.nan, np.nan, np.nan, 0)
    slope = median((predicted * seen).sum(1)[touched] / norms(predicted[touched]) ** 2)
    removed = 1 - median((fit.errors / errors)[failing[touched]])
    return Effect(failing[touched].tolist(), before, after, slope, removed)


def rivals_of(case: Case, fit: Fit, item: Edit, witnesses: list[int]) -> list[Edit]:
    """Edits of another cause that fit as well in this one's place."""
    rest = without(fit.hypothesis, item)
    vectors = case.replay(rest, case.rows)
    assert vectors is not None
    lacking = replace(fit, hypothesis=rest, vectors=vectors, errors=case.misfit(vectors, case.rows))
    rows = [row for row in case.used if lacking.ratios[row] > fit.limits.rounding] or witnesses[:2]
    screen = Screen(case, lacking, rows, fit.floor)
    ours = screen.scores([fit.hypothesis], case.used)[0]
    taken = {other.slot for other in rest}
    rivals: dict[str, Edit] = {}
    for rival, score in ranked_moves(screen, FAMILIES)[0].items():
        if rival.cause != item.cause and rival.slot not in taken and score < ours + np.log(2):
            errors = case.misfit(case.replay(with_edit(rest, rival), case.rows), case.rows)
            fits = not (errors / fit.floor > fit.limits.rounding).any()
            if fits and median((errors / fit.errors)[witnesses]) < AS_WELL:
                rivals.setdefault(rival.cause, rival)
    return list(rivals.values())
