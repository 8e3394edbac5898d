"""From an engine's scores to its causes: first its activation, then one edit at a time."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

import numpy as np

from numdrift.causes.catalogue import Family
from numdrift.causes.diagnosis import LONGEST_LABEL, Diagnosis, Trial, merged
from numdrift.causes.edits import Edit, Hypothesis, with_edit, without
from numdrift.causes.scores import families
from numdrift.causes.scores.across import normalized_across
from numdrift.causes.scores.case import FURTHEST, ScoreCase, ScoreFit, ScoreScreen
from numdrift.causes.scores.order import wrong_order
from numdrift.causes.scores.proof import causes_of_edit
from numdrift.measure.verdict import median
from numdrift.records.results import Cause

SCREENED, CONTROLS, MOST_MOVES = 6, 2, 4
GAIN, AS_WELL = np.log(1.5), np.log(1.5)  # in mean log error
CLEARLY_BETTER, FEWEST_FOR_A_RANGE = 4, 8


def _choose_rows(case: ScoreCase, fit: ScoreFit) -> list[int]:
    """The shortest of the wrong inputs. At least half of them are left to confirm with."""
    errors = np.nan_to_num(fit.errors, nan=-1)
    wrong = np.flatnonzero(fit.ratios > fit.limits.defect)
    if len(wrong) < 2 * SCREENED and not (len(wrong) and median(errors) <= fit.limits.rounding * fit.mean_floor):
        wrong = np.argsort(-errors, kind="stable")[: min(3 * SCREENED, int(case.judged.sum()))]
    distinct = case.distinct(wrong)
    chosen = sorted(distinct, key=lambda row: (row not in case.used, max(case.lengths[row], 12)))
    chosen = chosen[: min(SCREENED, max(1, len(distinct) // 2))]
    case.used += [row for row in chosen if row not in case.used]
    return chosen


def _activation(case: ScoreCase, rows: list[int]) -> Hypothesis:
    """The model's own, unless the values rule it out or another fits far better. Errors are then read behind it."""
    own, values = case.reference.recipe.score_activations, case.vectors[case.judged]
    options: list[Hypothesis] = [(), *((item,) for item in families.activations(own, values.shape[1]))]

    def misfit(option: Hypothesis) -> float:
        activations, replayed = case.recipe(option).score_activations, case.replay(option, rows)
        case.read_as(activations)
        assert replayed is not None
        sums_to_one = np.allclose(values.sum(1), 1, atol=0.02)
        if case.metric.is_impossible(values).any() or (activations[-1:] == ("softmax",) and not sums_to_one):
            return np.inf
        is_squeezed = len(values) >= FEWEST_FOR_A_RANGE and 0 <= values.min() <= values.max() <= 1
        if not activations and is_squeezed and (np.abs(replayed - 0.5) > 1).mean() > 0.5:
            return np.inf
        spread = np.abs(case.directions(replayed)).mean() or 1
        return median(np.minimum(case.misfit(replayed, rows), FURTHEST)) / spread / (1 if option else CLEARLY_BETTER)

    best = min(options, key=misfit)
    case.read_as(case.recipe(best).score_activations)
    return best


def _moves(screen: ScoreScreen, tier: Sequence[Family]) -> dict[Edit, float]:
    edits = [
        item for item in dict.fromkeys(e for family in tier for e in family(screen)) if item not in screen.hypothesis
    ]
    scores = screen.scores([with_edit(screen.hypothesis, item) for item in edits])
    return {item: float(score) for item, score in zip(edits, scores) if np.isfinite(score)}


def _leading(moves: dict[Edit, float]) -> list[Edit]:
    """The edits that fit about as well as the best one, in their order."""
    limit = min(moves.values(), default=np.inf) + AS_WELL
    return [item for item, score in moves.items() if score <= limit]


def _harmless(screen: ScoreScreen, fit: ScoreFit, moves: dict[Edit, float]) -> dict[Edit, float]:
    """Without those of the best edits that spoil inputs which are right. On a few odd inputs, several edits agree."""
    case, right = screen.case, np.flatnonzero(fit.ratios <= fit.limits.rounding)
    if fit.is_solved or 2 * len(right) <= len(case.rows):
        return moves
    controls = right[np.argsort(case.lengths[right], kind="stable")][: len(right) // 2 + 1][-CONTROLS:].tolist()
    leading = _leading(moves)
    scores = screen.scores_on([with_edit(screen.hypothesis, item) for item in leading], controls)
    spoiling = {item for item, score in zip(leading, scores) if score > np.log(fit.limits.defect)}
    return moves if len(spoiling) == len(leading) else {item: moves[item] for item in moves if item not in spoiling}


def _best(moves: dict[Edit, float]) -> Edit | None:
    return next(iter(_leading(moves)), None)


class Search:
    def __init__(self, case: ScoreCase) -> None:
        self.case, self.near = case, dict[Edit, list[Edit]]()  # by edit that was taken, those that came close
        self.first_round: dict[Edit, float] = {}
        self.unedited = np.nan

    def _move(self, fit: ScoreFit) -> Edit | None:
        screen = ScoreScreen(self.case, fit, _choose_rows(self.case, fit), fit.floor)
        standing, moves = float(screen.scores([fit.hypothesis])[0]), _moves(screen, families.CHEAP)
        # Among so many edits some lower any error, so one that leaves it wrong must also beat the costly ones.
        if not fit.is_solved and min(moves.values(), default=np.inf) > np.log(fit.limits.rounding):
            moves |= _moves(screen, families.COSTLY)
        moves = _harmless(screen, fit, {item: score for item, score in moves.items() if abs(score - standing) > 1e-9})
        if not self.first_round:
            self.first_round, self.unedited = moves, float(np.exp(standing))
        best = _best({item: score for item, score in moves.items() if score < standing - GAIN})
        if best is None or fit.is_solved:
            return None
        self.near[best] = [item for item, score in moves.items() if score < moves[best] + np.log(2)]
        return best

    def descend(self, fit: ScoreFit) -> ScoreFit:
        for _ in range(MOST_MOVES):
            if (best := self._move(fit)) is None:
                break
            if (fit := self.case.assess(with_edit(fit.hypothesis, best))).is_solved:
                self.case.matching = fit.hypothesis
                break
        return fit

    def supported(self, fit: ScoreFit) -> tuple[ScoreFit, list[Cause]]:
        """Without the edits that are not needed, or that lowered the error only by chance."""
        case = self.case
        for item in fit.hypothesis if fit.is_solved and len(fit.hypothesis) > 1 else ():
            if item.cause != "score-activation" and (simpler := case.assess(without(fit.hypothesis, item))).is_solved:
                return self.supported(simpler)
        found = {item: causes_of_edit(case, fit, item, self.near.get(item, [])) for item in fit.hypothesis}
        if all(found.values()):
            return fit, [entry for entries in found.values() for entry in entries]
        dropped = next(item for item in reversed(found) if not found[item])
        kept = without(fit.hypothesis, dropped)
        case.read_as(case.recipe(kept).score_activations)
        return self.supported(case.assess(kept))


@np.errstate(all="ignore")  # saturated scores and exact matches divide by zero
def diagnose(case: ScoreCase) -> Diagnosis:
    if not case.judged.any() or case.vectors.shape[1] != case.reference.truth(case.texts).shape[1]:
        return Diagnosis(precision=case.precision)
    declared = fit = case.assess(())
    if order := wrong_order(case, declared):
        return Diagnosis([order], True, fit.precision, limit=fit.limits.rounding)
    if not declared.is_solved:
        if across := normalized_across(case, declared):
            return Diagnosis(across, True, fit.precision, limit=fit.limits.rounding)
        fit = case.assess(_activation(case, _choose_rows(case, declared)))
    search = Search(case)
    fit, found = search.supported(search.descend(fit))
    trials, unedited = dict[str, Trial](), search.unedited
    for item in (
        item for item in fit.hypothesis if item.cause == "score-activation"
    ):  # the others were tried behind it
        trials[item.cause] = _trial(item, search.unedited)
        unedited = median(np.minimum(declared.errors, FURTHEST) / declared.floor)
    for item, score in sorted(search.first_round.items(), key=lambda entry: (entry[0] not in fit.hypothesis, entry[1])):
        trials.setdefault(item.cause, _trial(item, float(np.exp(score))))
    return Diagnosis(
        causes=merged(list(found)),
        solved=fit.is_solved and bool(case.judged.all()),
        precision=fit.precision,
        residual=fit,
        left=fit.ratio,
        unedited=unedited,
        trials=list(trials.values()),
        limit=fit.limits.rounding,
    )


def _trial(item: Edit, ratio: float) -> Trial:
    return Trial(item.cause, item.action, ratio, textwrap.shorten(item.label, LONGEST_LABEL, placeholder="…"))
