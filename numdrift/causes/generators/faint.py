"""A stated temperature or filter on one side only can be as small as rounding error, and still bias every update.

Rounding does not follow its effect from token to token, so it shows over many tokens.
"""

from __future__ import annotations

import numpy as np

from numdrift.causes.catalogue import cause
from numdrift.causes.generators.case import Case
from numdrift.causes.generators.proof import Diagnosis
from numdrift.causes.generators.reporting import conventions
from numdrift.causes.generators.search import Trial
from numdrift.causes.proof import LOOSE_SLOPE
from numdrift.records.wording import count, size

STANDARD_ERRORS = 5.0  # by which each half of the rollouts must tell the effect from none
FEWEST_TOKENS = 32  # in each half


def _follows(error: np.ndarray, effect: np.ndarray) -> bool:
    if len(error) < FEWEST_TOKENS or not effect.any():
        return False
    slope = float(error @ effect / (effect @ effect))
    standard_error = float(np.linalg.norm(effect * (error - slope * effect)) / (effect @ effect))
    return abs(slope - 1) < LOOSE_SLOPE and slope > STANDARD_ERRORS * standard_error


def faint_convention(case: Case) -> Diagnosis | None:
    """One half of the rollouts chooses the convention, and the other must bear it out."""
    fit = case.fit()
    chooses = fit.tokens["row"].isin(fit.by_row.index[::2])
    if chooses.all():
        return None
    chosen, held_out = (case.probe_of(fit.tokens[part]) for part in (chooses, ~chooses))
    trials = [
        Trial(item, chosen.misfit((item,))) for item in conventions(case, with_guesses=False) if chosen.shows(item)
    ]
    if not trials:
        return None
    item = min(trials, key=lambda trial: trial.misfit).edit
    for probe in (chosen, held_out):
        plain, changed = probe.replay(), probe.replay((item,))
        if plain is None or changed is None or not _follows(probe.reported - plain, changed - plain):
            return None
    if not (after := case.fit((item,))).matches:
        return None
    detail = (
        f"{case.who} {item.action}. That is hardly larger than rounding error, but the errors follow its effect token"
        f" by token on {count(len(fit.by_row) // 2, f'held-out {case.noun}')} (mean error"
        f" {size(held_out.misfit((item,)))}, down from {size(held_out.misfit())})."
    )
    found, floor = [cause(item.cause, "confirmed", detail, item.remedy)], float(fit.tokens["floor"][chooses].mean())
    return Diagnosis(found, (item,), trials, chosen.misfit(), floor, after.ratio, fit.precision, fit.limits.rounding)
