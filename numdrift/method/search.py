"""Find the hypothesis that reproduces the engine: add, replace or drop one edit at a time."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from numdrift.method.calibration import Cost
from numdrift.method.case import FINALISTS, Case, Screen
from numdrift.method.edits import Edit, Hypothesis, with_edit, without
from numdrift.method.fit import Fit, fit
from numdrift.method.numbers import fitted
from numdrift.method.probe import Probe

WORTH_A_MOVE = 1.02
PRICE_OF_AN_EDIT = 0.04  # in mean log error
CONTROLS = 2
REFITS = 3


def search(case: Case, start: Hypothesis = ()) -> Fit:
    """The best fit that was found. It may leave an error, and its edits are not yet proven."""
    best = root = settled(case, start)
    screen = _screen(case, root)
    screen.try_out(case.families_of(Cost.LOW), Cost.LOW)  # even for a healthy engine, to say what is ruled out
    for item in _quick_starts(screen):
        if not best.is_solved:
            best = _better(root, best, _descent(case, _moved(case, with_edit(start, item)), [Cost.LOW]))
    if (noisy := detected(case, best, Cost.HIGHEST)).is_solved:
        return noisy
    return _better(root, best, _descent(case, best, list(Cost)))


def detected(case: Case, found: Fit, cost: Cost) -> Fit:
    """With the fault that accounts for what is left, if a detector of that cost finds one."""
    for detector in case.detectors:
        if detector.cost is cost and not found.is_solved:
            found = detector.detect(case, found) or found
    return found


def _moved(case: Case, hypothesis: Hypothesis) -> Fit:
    return detected(case, fit(case.output, hypothesis), Cost.LOW)


def settled(case: Case, hypothesis: Hypothesis) -> Fit:
    """The fit of a hypothesis from which no further move is planned."""
    return detected(case, _moved(case, hypothesis), Cost.HIGH)


def _screen(case: Case, found: Fit) -> Screen:
    """Against the floor that no detector has raised."""
    return case.screen(fit(case.output, found.hypothesis))


def _quick_starts(screen: Screen) -> list[Edit]:
    """The best edit may only imitate two others, so the best of another cause gets its turn too."""
    starts: dict[str, Edit] = {}
    for item in _helpful(screen):
        starts.setdefault(item.cause, item)
    return list(starts.values())[: screen.output.calibration.quick_starts]


def _descent(case: Case, current: Fit, rounds: list[Cost]) -> Fit:
    for _ in range(case.output.calibration.most_moves):
        if current.is_solved or (move := _next_move(_screen(case, current), rounds)) is None:
            break
        current = _moved(case, move)
    return _pruned(case, detected(case, current, Cost.HIGH))


def _next_move(screen: Screen, rounds: list[Cost]) -> Hypothesis | None:
    """From the cheapest round that settles it. A round that is tried only once is taken out of `rounds`."""
    case, calibration, move = screen.case, screen.output.calibration, None
    for cost in list(rounds):
        if cost is Cost.HIGH and (move := _move_from_the_stage(screen)):
            return move
        if cost > calibration.repeated:
            rounds.remove(cost)
        screen.try_out(case.families_of(cost), cost)
        if (move := _best_move(screen)) is None:
            continue
        if calibration.quick_starts:
            return move
        if _solves(screen, move):
            causes = {item.cause for item in move}
            screen.try_out([family for family in case.usable_families if family.imitates in causes], cost)
            move = _best_move(screen) or move
            # Within the limits of half precision, a fitted number can imitate an edit of the next round.
            is_doubtful = cost > Cost.LOW and move[-1].number and screen.fit.precision != "float32"
            if not is_doubtful and _solves(screen, move):
                return move
    return move


def _move_from_the_stage(screen: Screen) -> Hypothesis | None:
    stage = screen.case.stage
    if stage is None or screen.hypothesis:
        return None
    for cost in (Cost.HIGH, Cost.HIGHEST):
        screen.try_at_stage(stage, cost)
        if (move := _best_move(screen)) and _solves(screen, move):
            return move
    return None


def _solves(screen: Screen, move: Hypothesis) -> bool:
    is_close = screen.on_all.ratio(move) <= screen.fit.limits.defect or any(item.rounds for item in move)
    return is_close and fit(screen.output, move).is_solved


def _helpful(screen: Screen) -> list[Edit]:
    """The trials that lower the error by more than chance would, the best first."""
    calibration = screen.output.calibration

    def helps(item: Edit) -> bool:
        gain = calibration.gain_of_a_guess if item.is_guess else calibration.gain
        return screen.trials[item] < screen.standing / gain

    return _ranked(screen, [item for item in screen.trials if helps(item)])


def _ranked(screen: Screen, edits: list[Edit]) -> list[Edit]:
    """The best first. Those that fit as well as the best keep their order, and come before any that spoils a row."""
    if not edits:
        return []
    trials, hypothesis = screen.trials, screen.hypothesis
    best = min(edits, key=trials.__getitem__)

    def is_as_good(item: Edit) -> bool:
        if trials[item] <= screen.output.calibration.as_well * trials[best]:
            return True
        if {best, item} & screen.lost:
            return False
        return screen.on_all.have_one_effect(with_edit(hypothesis, best), with_edit(hypothesis, item), hypothesis)

    leading = [item for item in edits if is_as_good(item)]
    if len(leading) > 1:
        leading.sort(key=lambda item: _spoils(screen, item))
    return [*leading, *sorted((item for item in edits if item not in leading), key=trials.__getitem__)]


def _spoils(screen: Screen, item: Edit) -> bool:
    """Where only a few odd rows are wrong, several edits agree on those, and rows that are right tell them apart."""
    found, output = screen.fit, screen.output
    right = np.flatnonzero(found.ratios <= found.limits.rounding)
    if found.is_solved or 2 * len(right) <= len(output.rows):
        return False
    controls = Probe(output, output.entries_of(right[:CONTROLS]), found.floor.each, found.hypothesis)
    return controls.ratio(with_edit(found.hypothesis, item)) > found.limits.defect


def _best_move(screen: Screen) -> Hypothesis | None:
    hypothesis, gain = screen.hypothesis, screen.output.calibration.gain
    options = [_refitted(screen, with_edit(hypothesis, item)) for item in _helpful(screen)[:1]]
    # An edit may only have imitated a new one, or one that did as well on the fewer rows of its own screen.
    for old in hypothesis:
        rest = without(hypothesis, old)
        replacements = _ranked(screen, list(screen.trials))[:FINALISTS]
        if rest in screen.case.screens:
            replacements += _helpful(screen.case.screens[rest])[:FINALISTS]
        options += [rest, *(with_edit(rest, new) for new in replacements if new != old)]
    ratios = screen.on_all.ratios(options)
    priced = {option: ratio * gain ** (len(option) - len(hypothesis)) for option, ratio in zip(options, ratios)}
    best = min(priced, key=priced.__getitem__, default=None)
    return best if best is not None and priced[best] < screen.standing / WORTH_A_MOVE else None


def _refitted(screen: Screen, hypothesis: Hypothesis) -> Hypothesis:
    """A number that was fitted beside another fault has bent toward it."""
    edits = list(hypothesis)
    numbers = {place: item.number for place, item in enumerate(edits) if item.number}
    if len(edits) < 2:
        return hypothesis
    for _ in range(REFITS if len(numbers) > 1 else 1):
        for place, number in numbers.items():
            if again := fitted(screen.probe, number, without(tuple(edits), edits[place])):
                screen.case.found_in.setdefault(again, screen.case.found_in[edits[place]])
                edits[place] = replace(again, is_guess=True)
    return tuple(edits)


def _pruned(case: Case, found: Fit) -> Fit:
    """Without the edits that a solved fit does not need."""
    if not found.is_solved:
        return found
    probe = Probe(case.output, np.array(sorted(case.used)), found.floor.each, found.hypothesis)
    for item in found.hypothesis:
        rest = without(found.hypothesis, item)
        if probe.row_ratios([rest])[0].max() <= found.limits.rounding:
            simpler = settled(case, rest)
            if simpler.is_solved:
                return _pruned(case, simpler)
    return found


def _better(root: Fit, one: Fit, other: Fit) -> Fit:
    floor = root.output.screening_floor(fit(root.output, root.hypothesis))

    def badness(found: Fit) -> tuple[bool, float]:
        errors = np.clip(found.errors, floor, root.output.calibration.furthest)
        return not found.is_solved, float(np.nanmean(np.log(errors))) + PRICE_OF_AN_EDIT * len(found.hypothesis)

    return min(one, other, key=badness)
