"""A temperature or filter on one side only, or stale weights, can be as small as rounding error and bias every update.

Rounding does not follow their effect from token to token, so they show over many tokens.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from numdrift.causes.diagnosis import explained, unsearched
from numdrift.causes.explanation import Explanation
from numdrift.causes.families import logits, weights
from numdrift.method.calibration import Cost
from numdrift.method.case import Case, Family, Suspects
from numdrift.method.deadline import OutOfTime, check_time, stopped_after
from numdrift.method.edits import Edit
from numdrift.method.fit import fit
from numdrift.method.probe import Probe, follows, slope_along
from numdrift.method.proof import FEWEST_EXPLAINED, prove
from numdrift.outputs.logprobs import Logprobs
from numdrift.records.sentences import Public, Sentence

STATED = [Family(logits.conventions), Family(weights.other_checkpoints)]
GUESSED = [Family(logits.usual_filters), Family(logits.numbers)]


def slopes_toward_others(output: Logprobs, suspects: Suspects) -> list[tuple[Sentence, float, float]]:
    """For each suspected checkpoint, the slope of the errors toward it and its standard error. Raises `OutOfTime`."""
    if not (edits := list(weights.suspected_checkpoints(output, suspects))):
        return []
    floor = fit(output).floor
    probe = Probe(output, output.distinct(output.entries), floor.each)
    return [(Public(item.names[0]), *slope_along(probe, floor, (), (item,))) for item in edits]


@np.errstate(all="ignore")
def small_bias(output: Logprobs, suspects: Suspects, who: Sentence, with_guesses: bool = False) -> Explanation | None:
    """One half of the rows chooses the edit, and the other must bear it out. Out of time, it has only `stopped`.

    Guesses, such as a filter that the user did not state, are always rivals. `with_guesses` lets them be the cause.
    """
    case = Case(output, suspects=suspects)
    try:
        check_time()
        return _small_bias(case, who, with_guesses)
    except OutOfTime:
        return replace(unsearched(case, []), stopped=stopped_after(len(case.ran)))


def _small_bias(case: Case[Logprobs], who: Sentence, with_guesses: bool) -> Explanation | None:
    output, unedited = case.output, fit(case.output)
    entries = output.distinct(output.entries)
    rows = output.rows_of(entries)
    if len(rows[1::2]) < FEWEST_EXPLAINED:
        return None
    screen = case.screen(unedited, np.intersect1d(entries, output.entries_of(rows[::2])))

    def following(edits: list[Edit]) -> list[Edit]:
        found = [item for item in edits if follows(screen.on_all, unedited.floor, (), (item,))]
        return sorted(found, key=screen.trials.__getitem__)

    screen.try_out(STATED, Cost.LOW)
    stated = following(list(screen.trials))
    if not (stated or with_guesses):
        return None
    known = len(screen.trials)
    screen.try_out(GUESSED, Cost.LOW)
    # A constant follows any effect of one sign, however faint, so it is always among the rivals.
    mean = float((output.values - unedited.expected)[screen.on_all.entries].mean())
    screen.record([logits.offset(mean)], Cost.LOW)
    if not (candidates := stated + following(list(screen.trials)[known:])):
        return None
    found, every_trial = fit(output, (candidates[0],)), screen.trials
    screen.trials = {
        item: every_trial[item] for item in candidates
    }  # an edit that the errors do not follow is no rival
    evidence = prove(case, found, candidates[0], by_bias=True)
    screen.trials = every_trial
    if evidence is None or not fit(output, tuple(evidence.rivals.better[:1]) or found.hypothesis).is_solved:
        return None
    return explained(case, found, [evidence], who)
