"""A change that predicts held-out logprobs is the cause only if no other does, and it leaves nothing but rounding."""

from __future__ import annotations

from dataclasses import dataclass, field

import pandas as pd

from numdrift.causes.catalogue import cause
from numdrift.causes.config import are_related
from numdrift.causes.edits import Edit, Hypothesis
from numdrift.causes.generators.case import Case
from numdrift.causes.generators.evidence import follows, has_pattern, rounding_of
from numdrift.causes.generators.reporting import NEUTRAL
from numdrift.causes.generators.search import AS_WELL, Trial, is_close_for_rounding
from numdrift.causes.numbers import fitted
from numdrift.causes.probe import Probe
from numdrift.records.results import Cause, Evidence
from numdrift.records.wording import listing

WORTH_CHECKING = 1.5  # a rival's error where the change was chosen, over the change's own
MOST_NAMED = 3
FITS_TOO = "This is one of several changes that fit."


@dataclass
class Contest:
    """`item`, on top of `rest`, against the other `trials` of the probe that chose it."""

    case: Case
    item: Edit
    rest: Hypothesis
    chooser: Probe
    trials: list[Trial]
    held_out: pd.Index  # of the case's tokens
    alike: dict[str, Edit] = field(default_factory=dict)  # by slot; the same effect is the same cause
    as_well: dict[str, Edit] = field(default_factory=dict)
    better: list[Edit] = field(default_factory=list)
    misfits: dict[Edit, float] = field(default_factory=dict)  # on the held-out tokens

    def __post_init__(self) -> None:
        item, rest, whole = self.item, self.rest, (*self.rest, self.item)
        limit = max(WORTH_CHECKING * self.chooser.misfit(whole), self.chooser.noise)
        close = [trial for trial in self.trials if trial.misfit <= limit and not _is_same_claim(item, trial.edit)]
        if not close:
            return
        probe = self.case.probe_of(self.case.fit().tokens.loc[self.held_out])
        for trial in close:
            rival = trial.edit
            nearest = (trial.number and fitted(self.chooser, trial.number, rest, self.chooser.replay(whole))) or rival
            is_nested = _is_nested(item, rival)
            if probe.have_one_effect(item, nearest, rest):
                if not (is_nested or _is_nested(item, nearest) or are_related(item, nearest)):
                    self.alike.setdefault(nearest.slot, nearest)
            elif probe.misfit((*rest, rival)) > AS_WELL * probe.misfit(whole):
                continue
            elif self._beats(probe, rival, item):
                self.better.append(rival)
            # A fitted value bends toward any fault, so it does not win against another cause on points.
            elif not is_nested and (
                (item.is_fitted and rival.cause != item.cause) or not self._beats(probe, item, rival)
            ):
                self.as_well.setdefault(rival.slot, rival)
        self.as_well = {slot: rival for slot, rival in self.as_well.items() if slot not in self.alike}
        self.misfits = {each: probe.misfit((*rest, each)) for each in (item, *self.as_well.values(), *self.better)}
        self.better.sort(key=self.misfits.__getitem__)

    def _beats(self, probe: Probe, one: Edit, other: Edit) -> bool:
        """Whether the errors follow `one` in what sets it apart from `other` at any strength."""
        plain, first, second = (probe.replay((*self.rest, *added)) for added in ((), (one,), (other,)))
        if plain is None or first is None or second is None:
            return False
        rounding = rounding_of(self.case.fit((*self.rest, self.item)), self.held_out)
        return follows(probe.reported - plain, first - plain, [second - plain, rounding])

    @property
    def winner(self) -> Edit:
        return self.better[0] if self.better else self.item

    def causes(self, proof: str) -> list[Cause]:
        """`proof` says how well the change predicts the held-out logprobs."""

        def said(item: Edit, evidence: Evidence, reason: str) -> Cause:
            return cause(item.cause, evidence, f"{self.case.who} {item.action}. {reason}", item.remedy)

        if self.better:
            reason = (
                f"Of several changes that come close, this fits best. It took the held-out {self.case.noun}s to tell"
                " them apart, so none is left to prove it on."
            )
            others = _one_for_each_slot(self.better)[1:MOST_NAMED]
            return [said(self.winner, "suspected", reason), *(said(each, "suspected", FITS_TOO) for each in others)]
        if self.alike:
            proof += f" The same effect would come from: {_labels(list(self.alike.values()))}."
        if rivals := sorted(self.as_well.values(), key=self.misfits.__getitem__):
            reasons = {self.item: f"{proof} But these logprobs cannot tell it from {_labels(rivals)}."}
            closest_first = sorted([self.item, *rivals[: MOST_NAMED - 1]], key=self.misfits.__getitem__)
            return [said(each, "suspected", reasons.get(each, FITS_TOO)) for each in closest_first]
        whole = (*self.rest, self.item)
        if self.case.fit(whole).precision != "float32" and (doubt := _doubt_in_half_precision(self.item)):
            return [said(self.item, "suspected", f"{proof} But in half precision, {doubt}.")]
        if has_pattern(self.case.fit(whole), self.held_out) and not is_close_for_rounding(self.case, whole):
            reason = f"{proof} But what is left has a pattern that rounding has not, so the fault may only resemble it."
            return [said(self.item, "suspected", reason)]
        return [said(self.item, "confirmed", proof)]


def _doubt_in_half_precision(item: Edit) -> str:
    changed = dict(item.changes)
    if "value_offset" in changed:
        return "any fault that moves all tokens about alike looks like a constant"
    if item.is_fitted and not changed.keys().isdisjoint(NEUTRAL):
        return "any filter that drops about the same tokens looks alike"
    return ""


def _is_same_claim(item: Edit, rival: Edit) -> bool:
    """Another value for the same field or number. Another checkpoint, say, is a claim of its own."""
    is_value = item.is_fitted or rival.is_fitted or item.cause == "config"
    return item == rival or (is_value and are_related(item, rival))


def _is_nested(item: Edit, rival: Edit) -> bool:
    """The rival only adds something to the change, or leaves out a part of it that is no guess."""
    own, other = set(item.changes), set(rival.changes)
    return item.by_row == rival.by_row and (own <= other or (other <= own and not item.is_fitted))


def _one_for_each_slot(edits: list[Edit]) -> list[Edit]:
    first: dict[str, Edit] = {}
    for item in edits:
        first.setdefault(item.slot, item)
    return list(first.values())


def _labels(edits: list[Edit]) -> str:
    return listing([f"`{item.label}`" for item in edits], 3)
