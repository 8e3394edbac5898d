"""A change is confirmed if it is needed, predicts held-out sequences, and no other effect fits as well."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from numdrift.causes import config
from numdrift.causes.catalogue import CATALOGUE, cause
from numdrift.causes.edits import Edit, Hypothesis, without
from numdrift.causes.generators.case import Case
from numdrift.causes.generators.search import AS_WELL, Trial, is_close_for_rounding, reproduces, search, trials_of
from numdrift.causes.numbers import fitted
from numdrift.causes.probe import Probe
from numdrift.causes.proof import FEWEST_EXPLAINED, LOOSE_SLOPE, SLOPE, TYPICAL
from numdrift.records.results import Cause, Evidence
from numdrift.records.wording import count, listing, size

# Flattening the logits alone removes 30% of the error between two unrelated models, so a lead must do far better.
LEAST_REMOVED = 0.6
WORTH_CHECKING = 1.5  # a rival's error on the screened sequences, over the best's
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
        wrong = {trial.edit.cause for trial in self.trials if trial.misfit > self.limit * self.floor}
        unsure = {trial.edit.cause for trial in self.trials if trial.misfit <= self.limit * self.floor}
        return {
            "noise_ratio_explained": self.left,
            "model_parts": sorted({name for item in edits for name in item.names if name in said}),
            "ruled_out": sorted(wrong - unsure - {found.id for found in self.causes}),
        }

    @property
    def table(self) -> pd.DataFrame:
        """The changes that were tried, and the error that each leaves, as a multiple of the floor."""
        rows = [
            [trial.edit.cause, trial.edit.action.replace("`", ""), trial.misfit / self.floor] for trial in self.trials
        ]
        return pd.DataFrame(rows, columns=["cause", "action", "ratio"]).sort_values("ratio", ignore_index=True)

    def sentences(self) -> list[str]:
        located = [f"The error is created at {self.stage}."] if self.stage else []
        if self.confirmed:
            return [
                *located,
                f"Confirmed {'cause' if len(self.confirmed) == 1 else 'causes'}: {listing(self.confirmed)}.",
            ]
        return [
            *located,
            f"No cause is confirmed; {count(len(self.trials), 'change')} to the model had an effect and were tried.",
        ]


def diagnose(case: Case, stage: str = "", at_stage: Probe | None = None) -> Diagnosis:
    """`at_stage` replays the engine's first wrong `stage`."""
    found, trials = search(case, at_stage)
    hypothesis = tuple(
        config.with_value_in_its_place(item, case.reference, case.probe, without(found, item)) for item in found
    )
    causes = []
    for item in hypothesis:
        rest = without(hypothesis, item)
        causes += _causes_of(case, item, rest, trials_of(case, case.probe, rest) if rest else trials)
    hypothesis = hypothesis if causes else ()
    fit = case.fit(hypothesis)
    return Diagnosis(
        causes=causes,
        hypothesis=hypothesis,
        trials=trials,
        unedited=case.probe.misfit(),
        floor=float(fit.tokens["floor"].loc[case.screened_tokens.index].mean()),
        left=fit.ratio,
        precision=fit.precision,
        limit=fit.limits.rounding,
        stage=stage,
    )


def _slope(after: pd.DataFrame, before: pd.DataFrame) -> float:
    """The engine's error along the change's effect; 1 if it has exactly this change.

    A change that rounds, such as an FP8 cache, is partly undone by the dtype's own rounding. The reference in that
    dtype shows by how much.
    """
    effect = after["truth"] - before["truth"]
    engine, own = (float(effect @ (after[name] - before["truth"])) for name in ("logprob", "rounded"))
    whole = float(effect @ effect) or np.inf
    return min(engine / whole, engine / max(own, LEAST_OWN_SLOPE * whole), key=lambda slope: abs(slope - 1))


def _causes_of(case: Case, item: Edit, rest: Hypothesis, trials: list[Trial]) -> list[Cause]:
    whole = (*rest, item)
    fit, lacking, matches = case.fit(whole), case.fit(rest), reproduces(case, whole)

    def said(evidence: Evidence, reason: str) -> list[Cause]:
        return [cause(item.cause, evidence, f"{case.who} {item.action}. {reason}", item.remedy)]

    affected = [row for row in case.held_out if lacking.by_row[row] > lacking.limits.rounding]
    if len(affected) < FEWEST_EXPLAINED:
        reason = f"That reproduces it, but too few {case.noun}s are clearly wrong to check it on held-out ones."
        return said("suspected", reason) if matches and not lacking.matches else []
    after, before = fit.on(affected), lacking.on(affected)
    slope = _slope(after, before)
    errors = f"mean error {size(after['error'].mean())}, down from {size(before['error'].mean())}"
    errors += f"; rounding explains {size(after['floor'].mean())}"
    start = f"With {'this and the other change' if rest else 'this change'} made to the Hugging Face model"
    explained = [row for row in affected if lacking.by_row[row] > lacking.limits.defect]
    is_typical = after["error"].mean() <= TYPICAL * fit.limits.rounding * after["floor"].mean()
    is_exact = (fit.matches and is_typical) or is_close_for_rounding(case, whole)
    alike, rivals = _rivals(case, item, rest, trials, affected) if is_exact else ([], [])
    same = f" The same effect would come from: {listing([f'`{o.label}`' for o in alike], 3)}." if alike else ""
    if is_exact and abs(slope - 1) < SLOPE and len(explained) >= FEWEST_EXPLAINED:
        proof = f"{start}, logprobs match on {count(len(affected), f'held-out {case.noun}')} ({errors}).{same}"
        if not rivals:
            return said("confirmed", proof)
        doubts = [cause(r.cause, "suspected", f"{case.who} {r.action}. This fits as well.", r.remedy) for r in rivals]
        return said("suspected", f"{proof} But another change fits as well.") + doubts[:2]
    removed = 1 - after["error"].mean() / before["error"].mean()
    if abs(slope - 1) < LOOSE_SLOPE and (is_exact or removed >= LEAST_REMOVED):
        outcome = "come close, but that is no proof" if matches else "come closer, but still differ"
        return said("suspected", f"{start}, logprobs of held-out {case.noun}s {outcome} ({errors}).{same}")
    return []


def _rivals(
    case: Case, item: Edit, rest: Hypothesis, trials: list[Trial], rows: list[int]
) -> tuple[list[Edit], list[Edit]]:
    """The changes with the same effect, which are one cause, and those with another effect that fit as well."""
    probe, whole = case.probe, (*rest, item)
    limit = max(WORTH_CHECKING * probe.misfit(whole), probe.noise)
    close = [trial for trial in trials if trial.misfit <= limit and not config.are_related(trial.edit, item)]
    if not close:
        return [], []
    held_out = case.probe_of(case.fit().on(rows))
    alike: dict[str, Edit] = {}
    rivals: dict[str, Edit] = {}
    for trial in close:
        nearest = (trial.number and fitted(probe, trial.number, rest, probe.replay(whole))) or trial.edit
        if held_out.have_one_effect(item, nearest, rest):
            alike.setdefault(nearest.slot, nearest)
        elif held_out.misfit((*rest, trial.edit)) <= AS_WELL * held_out.misfit(whole):
            rivals.setdefault(trial.edit.slot, trial.edit)
    return list(alike.values()), [rival for slot, rival in rivals.items() if slot not in alike]
