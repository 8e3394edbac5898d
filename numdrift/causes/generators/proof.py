"""A change is confirmed if it is needed, predicts held-out sequences, and no other effect fits as well."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from numdrift.causes import config
from numdrift.causes.catalogue import CATALOGUE, cause
from numdrift.causes.deadline import OutOfTime, is_past, stopped_after
from numdrift.causes.edits import Edit, Hypothesis, without
from numdrift.causes.generators.case import Case
from numdrift.causes.generators.rivals import Contest
from numdrift.causes.generators.search import (
    HELPS,
    LEAST_REMOVED,
    Trial,
    best_of,
    is_close_for_rounding,
    reproduces,
    search,
    trials_of,
)
from numdrift.causes.probe import Probe
from numdrift.causes.proof import FEWEST_EXPLAINED, LOOSE_SLOPE, SLOPE, TYPICAL
from numdrift.causes.trials import NO_CONFIG, UNFINISHED, cleared, what_is_known
from numdrift.records.results import Cause
from numdrift.records.wording import count, size

LEAST_OWN_SLOPE = 0.5  # below this the reference itself, in the engine's dtype, hardly shows the change


@dataclass(frozen=True)
class Diagnosis:
    causes: list[Cause] = field(default_factory=list)
    hypothesis: Hypothesis = ()  # the changes that the causes are about
    trials: list[Trial] = field(default_factory=list)
    unedited: float = np.nan  # the mean error on the screened sequences, like the trials'
    floor: float = np.nan  # the mean rounding error there
    left: float = np.nan  # the noise ratio of all sequences under the hypothesis
    precision: str = "float32"  # of that floor
    limit: float = np.nan  # the largest noise ratio that is a match
    stage: str = ""  # the first wrong one, if the engine was traced
    removed: float = np.nan  # the share of the error that the hypothesis removes
    tried: dict[Edit, float] = field(default_factory=dict)  # the error that each leaves; infinite if it could not run
    stopped: str = ""  # why the search did not try everything

    @property
    def confirmed(self) -> list[str]:
        return list(dict.fromkeys(found.id for found in self.causes if found.evidence == "confirmed"))

    @property
    def where(self) -> str | None:
        return self.stage or next(filter(None, (CATALOGUE[name].where for name in self.confirmed)), None)

    @property
    def metrics(self) -> dict[str, object]:
        edits = [*self.hypothesis, *(trial.edit for trial in self.trials)]
        said = " ".join(found.detail for found in self.causes)
        # While error is left, a change that helps may be one of several faults.
        unclear = max(self.limit * self.floor, 0 if self.left <= self.limit else HELPS * self.unedited)
        unsure = {item.cause for item, misfit in self.tried.items() if misfit <= unclear}
        wrong = {item.cause for item in self.tried} - unsure - {found.id for found in self.causes}
        return {
            "noise_ratio_explained": self.left,
            "model_parts": sorted({name for item in edits for name in item.names if name in said}),
            **cleared({item: misfit < np.inf for item, misfit in self.tried.items()}, wrong),
            "search_stopped": bool(self.stopped),
        }

    @property
    def table(self) -> pd.DataFrame:
        """The changes that were tried, and the error that each leaves, as a multiple of the floor."""
        rows = [
            [trial.edit.cause, trial.edit.action.replace("`", ""), trial.misfit / self.floor] for trial in self.trials
        ]
        return pd.DataFrame(rows, columns=["cause", "action", "ratio"]).sort_values("ratio", ignore_index=True)

    def sentences(self) -> list[str]:
        sentences = [f"The error is created at {self.stage}."] if self.stage else []
        if self.causes:
            sentences.append(what_is_known(self.causes, self.removed))
        elif not self.stopped:
            tried = count(len(self.trials), "change")
            sentences.append(f"No cause is confirmed; {tried} to the model had an effect and were tried.")
        return [*sentences, self.stopped] if self.stopped else sentences


def diagnose(case: Case, stage: str = "", at_stage: Probe | None = None) -> Diagnosis:
    """`at_stage` replays the engine's first wrong `stage`."""
    case.is_searched = True
    if is_past():
        return Diagnosis(stage=stage, stopped=stopped_after(0))
    try:
        return replace(_diagnosis(case, at_stage), stage=stage)
    except OutOfTime:
        return replace(_unfinished(case, at_stage), stage=stage)


def _diagnosis(case: Case, at_stage: Probe | None) -> Diagnosis:
    found, trials = search(case, at_stage)
    proposed = tuple(
        config.with_value_in_its_place(item, case.reference, case.probe, without(found, item)) for item in found
    )
    causes, hypothesis = [], []
    for item in proposed:
        rest = without(proposed, item)
        winner, own = _causes_of(case, item, rest, trials_of(case, case.probe, rest) if rest else trials)
        causes += own
        hypothesis.append(winner)
    diagnosis = diagnosis_of(
        case, causes, tuple(hypothesis) if causes else (), trials, case.probe, case.screened_tokens.index
    )
    if diagnosis.left <= diagnosis.limit:
        return diagnosis
    if case.is_worth_searching:
        return diagnosis if case.reference.facts["rebuilds"] else replace(diagnosis, stopped=NO_CONFIG)
    stopped = (
        f"Only the likeliest causes were tried, since these {case.noun}s are long, and too few to prove one. To have"
        f" all tried, give at least three different {case.noun}s that show the fault."
    )
    return replace(diagnosis, stopped=stopped)


def diagnosis_of(
    case: Case, causes: list[Cause], hypothesis: Hypothesis, trials: list[Trial], chooser: Probe, choosing: pd.Index
) -> Diagnosis:
    """`chooser` holds the `choosing` tokens, on which the `trials` were made."""
    fit = case.fit(hypothesis)
    return Diagnosis(
        causes=causes,
        hypothesis=hypothesis,
        trials=trials,
        unedited=chooser.misfit(),
        floor=float(fit.tokens["floor"].loc[choosing].mean()),
        left=fit.ratio,
        precision=fit.precision,
        limit=fit.limits.rounding,
        removed=1 - fit.tokens["error"].mean() / case.fit().tokens["error"].mean(),
        tried=chooser.tried,
    )


def _unfinished(case: Case, at_stage: Probe | None) -> Diagnosis:
    """From the replays that were made. It rules nothing out, since any family may be half done."""
    probe = case.probe
    trials = [Trial(item, misfit) for item, misfit in probe.tried.items() if misfit < np.inf]
    so_far = diagnosis_of(case, [], (), trials, probe, case.screened_tokens.index)
    so_far = replace(so_far, tried={}, stopped=stopped_after(len({*probe.tried, *(at_stage or probe).tried})))
    best = best_of(probe, trials)
    if best is None or not best.misfit <= so_far.limit * so_far.floor < so_far.unedited:
        return so_far
    item = best.edit
    lead = cause(item.cause, "suspected", f"{case.who} {item.action}. {UNFINISHED}", item.remedy)
    return replace(so_far, causes=[lead], hypothesis=(item,), left=best.misfit / so_far.floor)


def _slope(after: pd.DataFrame, before: pd.DataFrame) -> float:
    """The engine's error along the change's effect; 1 if it has exactly this change.

    A change that rounds, such as an FP8 cache, is partly undone by the dtype's own rounding. The reference in that
    dtype shows by how much.
    """
    effect = after["truth"] - before["truth"]
    engine, own = (float(effect @ (after[name] - before["truth"])) for name in ("logprob", "rounded"))
    whole = float(effect @ effect) or np.inf
    return min(engine / whole, engine / max(own, LEAST_OWN_SLOPE * whole), key=lambda slope: abs(slope - 1))


def _causes_of(case: Case, item: Edit, rest: Hypothesis, trials: list[Trial]) -> tuple[Edit, list[Cause]]:
    """With the change that they are about, which is a rival if that does clearly better."""
    whole = (*rest, item)
    fit, lacking, matches = case.fit(whole), case.fit(rest), reproduces(case, whole)

    def suspected(reason: str) -> tuple[Edit, list[Cause]]:
        return item, [cause(item.cause, "suspected", f"{case.who} {item.action}. {reason}", item.remedy)]

    ratios = lacking.ratios(case.held_out)
    affected = ratios.index[ratios > lacking.limits.rounding]
    if len(affected) < FEWEST_EXPLAINED:
        reason = (
            f"That reproduces it, but too few different {case.noun}s are clearly wrong to check it on held-out ones."
        )
        return suspected(reason) if matches and not lacking.matches else (item, [])
    tokens = case.held_out.intersection(fit.on(affected).index)
    after, before = fit.tokens.loc[tokens], lacking.tokens.loc[tokens]
    slope = _slope(after, before)
    errors = f"mean error {size(after['error'].mean())}, down from {size(before['error'].mean())}"
    errors += f"; rounding explains {size(after['floor'].mean())}"
    start = f"With {'this and the other change' if rest else 'this change'} made to the Hugging Face model"
    is_typical = after["error"].mean() <= TYPICAL * fit.limits.rounding * after["floor"].mean()
    is_exact = (fit.matches and is_typical) or is_close_for_rounding(case, whole)
    removed = 1 - after["error"].mean() / before["error"].mean()
    if not (abs(slope - 1) < LOOSE_SLOPE and (is_exact or removed >= LEAST_REMOVED)):
        return item, []
    if not is_exact:
        outcome = "come close, but that is no proof" if matches else "come closer, but still differ"
        return suspected(f"{start}, logprobs of held-out {case.noun}s {outcome} ({errors}).")
    contest = Contest(case, item, rest, case.probe, trials, tokens)
    if abs(slope - 1) < SLOPE and (ratios > lacking.limits.defect).sum() >= FEWEST_EXPLAINED:
        proof = f"{start}, logprobs match on {count(len(affected), f'held-out {case.noun}')} ({errors})."
        return contest.winner, contest.causes(proof)
    reason = f"{start}, logprobs of held-out {case.noun}s come close, but that is no proof ({errors})."
    return contest.winner, [replace(found, evidence="suspected") for found in contest.causes(reason)]
