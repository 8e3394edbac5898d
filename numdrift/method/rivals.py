"""An edit that predicts the held-out rows is the cause only if no edit with another effect does too."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from numdrift.method.calibration import Cost
from numdrift.method.case import Case, Screen
from numdrift.method.edits import Edit, Hypothesis, with_edit
from numdrift.method.fit import Entries, Fit
from numdrift.method.numbers import fitted
from numdrift.method.probe import Probe, follows

WORTH_CHECKING = 2.0  # a rival's error where the edit was chosen, over the edit's own


@dataclass(frozen=True)
class Rivals:
    """Each list has the closest first."""

    alike: list[Edit] = field(default_factory=list)  # they have the same effect, and so are the same cause
    variants: list[Edit] = field(default_factory=list)  # the same cause with another value, which fits as well
    as_well: list[Edit] = field(default_factory=list)  # other causes that fit as well
    better: list[Edit] = field(default_factory=list)
    errors: dict[Edit, float] = field(default_factory=dict)  # on the held-out entries, the edit's own too


def rivals_of(case: Case, found: Fit, lacking: Fit, item: Edit, held_out: Entries) -> Rivals:
    """The edits that can take `item`'s place in the fit. `lacking` is the fit without it."""
    if item not in case.found_in:  # it was not chosen among others
        return Rivals()
    screen, rest, whole = _screen_for(case, found, lacking, item), lacking.hypothesis, found.hypothesis
    probe = Probe(case.output, held_out, found.floor.each, whole)
    alike: list[Edit] = []
    as_well: list[Edit] = []
    better: list[Edit] = []

    def beats(one: Edit, other: Edit) -> bool:
        """Whether the errors follow `one` in what sets it apart from `other` at any strength."""
        return follows(probe, found.floor, rest, with_edit(rest, one), beside=with_edit(rest, other))

    for rival in _close_trials(screen, found, item):
        nearest = rival
        if rival.number:
            nearest = fitted(screen.probe, rival.number, rest, screen.probe.replay(whole)) or rival
        if probe.have_one_effect(whole, with_edit(rest, nearest), rest):
            if not (_is_nested(item, rival) or _is_nested(item, nearest) or item.is_related_to(nearest)):
                alike.append(nearest)
        elif probe.mean_error(with_edit(rest, rival)) > case.output.calibration.rival_margin * probe.mean_error(whole):
            continue
        elif beats(rival, item):
            better.append(rival)
        # A fitted value bends toward any fault, so it does not win against another cause on points.
        elif _is_nested(item, rival) or (beats(item, rival) and not (item.is_fitted and rival.cause != item.cause)):
            continue
        elif not _spoils(found, with_edit(rest, rival)):
            as_well.append(rival)
    contenders = [*as_well, *better]
    errors = {each: probe.mean_error(with_edit(rest, each)) for each in (item, *contenders)} if contenders else {}
    as_well = [rival for rival in sorted(as_well, key=errors.__getitem__) if rival.slot not in {e.slot for e in alike}]
    return Rivals(
        alike=one_for_each_slot(alike),
        variants=[rival for rival in as_well if _is_variant(item, rival)],
        as_well=one_for_each_slot([rival for rival in as_well if not _is_variant(item, rival)]),
        better=one_for_each_slot(sorted(better, key=errors.__getitem__)),
        errors=errors,
    )


def _screen_for(case: Case, found: Fit, lacking: Fit, item: Edit) -> Screen:
    """With the trials on top of the other edits. It takes no further rows, since those are needed for the proof."""
    if not lacking.hypothesis and () in case.screens and item in case.screens[()].trials:
        return case.screens[()]
    used, limit = np.array(case.used), found.limits.rounding
    needs_it = ((found.ratios <= limit) & (lacking.ratios > limit))[case.output.row_of[used]]
    screen = case.screen(lacking, used[needs_it] if needs_it.any() else used)
    for cost in Cost:
        if cost <= max(case.found_in[item], case.output.calibration.rivals_from):
            screen.try_out(case.families_of(cost), cost)
    return screen


def _close_trials(screen: Screen, found: Fit, item: Edit) -> list[Edit]:
    """But for other values of a number or a config field, and for variants that act alike where it was chosen."""
    rest, probe = screen.hypothesis, screen.on_all
    limit = WORTH_CHECKING * probe.ratio(found.hypothesis)

    def is_rival(other: Edit) -> bool:
        if other == item or other in screen.lost or not other.provable or any(map(other.clashes_with, rest)):
            return False
        if (item.is_fitted or other.is_fitted or item.cause == "config") and item.is_related_to(other):
            return False
        if probe.have_one_effect(found.hypothesis, with_edit(rest, other), rest):
            return not _is_variant(item, other)
        return screen.trials[other] <= limit

    return [other for other in screen.trials if is_rival(other)]


def _spoils(found: Fit, hypothesis: Hypothesis) -> bool:
    """Whether it makes a row clearly wrong that the fit has right."""
    right = found.output.entries_of(np.flatnonzero(found.ratios <= found.limits.rounding))
    if not len(right):
        return False
    probe = Probe(found.output, right, found.floor.each, found.hypothesis)
    return bool(probe.row_ratios([hypothesis])[0].max() > found.limits.defect)


def _is_variant(item: Edit, rival: Edit) -> bool:
    """Another length or scheme, say. Another checkpoint or module is a claim of its own."""
    return (item.cause, item.slot, item.names) == (rival.cause, rival.slot, rival.names)


def _is_nested(item: Edit, rival: Edit) -> bool:
    """The rival only adds something to the edit, or leaves out a part of it that was not fitted."""
    own, other = set(item.changes), set(rival.changes)
    return item.by_row == rival.by_row and (own <= other or (other <= own and not item.is_fitted))


def one_for_each_slot(edits: list[Edit]) -> list[Edit]:
    first: dict[str, Edit] = {}
    for item in edits:
        first.setdefault(item.slot, item)
    return list(first.values())
