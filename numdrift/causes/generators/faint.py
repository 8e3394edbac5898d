"""A temperature or filter on one side only, or stale weights, can be as small as rounding error and bias every update.

Rounding does not follow their effect from token to token, so they show over many tokens.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from numdrift.causes.deadline import OutOfTime, is_past, stopped_after
from numdrift.causes.edits import Edit
from numdrift.causes.generators import reporting
from numdrift.causes.generators.case import Case
from numdrift.causes.generators.evidence import follows, rounding_of, slope_of
from numdrift.causes.generators.proof import Diagnosis, diagnosis_of
from numdrift.causes.generators.rivals import Contest
from numdrift.causes.generators.search import Trial, fitted_trials, trials_among
from numdrift.causes.generators.weights import other_checkpoints
from numdrift.causes.probe import Probe
from numdrift.causes.proof import FEWEST_EXPLAINED
from numdrift.records.wording import count, size


def slope_along(case: Case, item: Edit) -> tuple[float, float]:
    """The error along the edit's effect, 1 if the engine has it, and its standard error. Raises `OutOfTime`."""
    fit = case.fit()
    tokens = case.distinct(fit.by_row.index)
    probe = case.probe_of(fit.tokens.loc[tokens])
    plain, changed = probe.replay(), probe.replay((item,))
    if plain is None or changed is None or not probe.shows(item):
        return np.nan, np.inf
    return slope_of(probe.reported - plain, changed - plain, [rounding_of(fit, tokens)])


def faint_convention(case: Case, with_guesses: bool = False) -> Diagnosis | None:
    """One half of the rollouts chooses the change, and the other must bear it out.

    Guesses, such as a filter that the user did not state, are always rivals. `with_guesses` lets them be the cause.
    """
    if is_past():
        return None if case.is_searched else Diagnosis(stopped=stopped_after(0))
    fit = case.fit()
    tokens = fit.tokens.loc[case.distinct(fit.by_row.index)]
    rows = tokens["row"].unique()
    if len(rows[1::2]) < FEWEST_EXPLAINED:
        return None
    chooses = tokens["row"].isin(rows[::2])
    chooser = case.probe_of(tokens[chooses])
    try:
        return _diagnosis(case, chooser, tokens.index[chooses], tokens.index[~chooses], with_guesses)
    except OutOfTime:
        return None if case.is_searched else Diagnosis(stopped=stopped_after(len(chooser.tried)))


def _diagnosis(case: Case, chooser: Probe, choosing: pd.Index, rest: pd.Index, with_guesses: bool) -> Diagnosis | None:
    def that_follow(trials: list[Trial]) -> list[Trial]:
        following = [trial for trial in trials if _follows(case, chooser, choosing, trial.edit)]
        return sorted(following, key=lambda trial: trial.misfit)

    known = trials_among(chooser, [*reporting.conventions(case, with_guesses=False), *other_checkpoints(case)])
    if not (with_guesses or that_follow(known)):
        return None
    fit = case.fit()
    # A constant follows any effect of one sign, however faint, so it is always among the rivals.
    constant = reporting.offset(float((fit.tokens["logprob"] - fit.tokens["truth"]).loc[choosing].mean()))
    guesses = trials_among(chooser, [*reporting.usual_filters(case), constant])
    guesses += fitted_trials(chooser, reporting.numbers(case))
    if not (candidates := that_follow(known) + that_follow(guesses)):
        return None
    item = candidates[0].edit
    held_out = case.probe_of(fit.tokens.loc[rest])
    if not _follows(case, held_out, rest, item):
        return None
    contest = Contest(case, item, (), chooser, candidates, rest)
    if not case.fit((contest.winner,)).matches:
        return None
    tokens = fit.tokens.loc[rest]
    proof = (
        f"It accounts for the errors on {count(tokens['row'].nunique(), f'held-out {case.noun}')} (mean error"
        f" {size(held_out.misfit((item,)))}, down from {size(held_out.misfit())})."
    )
    if tokens["error"].mean() <= fit.limits.rounding * tokens["floor"].mean():
        proof = f"That is hardly larger than rounding error. {proof}"
    return diagnosis_of(case, contest.causes(proof), (contest.winner,), known + guesses, chooser, choosing)


def _follows(case: Case, probe: Probe, tokens: pd.Index, item: Edit) -> bool:
    plain, changed = probe.replay(), probe.replay((item,))
    if plain is None or changed is None:
        return False
    return follows(probe.reported - plain, changed - plain, [rounding_of(case.fit(), tokens)])
