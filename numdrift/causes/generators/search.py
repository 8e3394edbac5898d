"""Find the one or two changes to the reference that bring it closest to the engine, on the screened sequences."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from numdrift.causes import config, modules
from numdrift.causes.edits import Edit, Hypothesis
from numdrift.causes.generators import network, reporting, weights
from numdrift.causes.generators.case import Case
from numdrift.causes.numbers import Number, fitted
from numdrift.causes.probe import Probe
from numdrift.records.pacing import paced

AS_WELL = 1.1
HELPS = 0.85  # the share of the error that a change may leave, and still be followed up
# These round values, and a few values near the middle always go the other way in the engine.
ROUNDING_FIELDS = {"kv_cache", "logits_in", "logits_rounded", "weights"}
LEFT_BY_ROUNDING = 0.05  # of the error


@dataclass(frozen=True)
class Trial:
    edit: Edit
    misfit: float  # the mean error that is left
    number: Number | None = None  # if its value was fitted


def _first_changes(case: Case) -> Iterator[Edit]:
    """What is known to differ, and the commonest mistakes of a set-up. They are few, and none has a fitted value."""
    yield from config.known_differences(case.model, case.suspects.config)
    yield from weights.other_checkpoints(case)
    yield from weights.lost_adapter(case)
    yield from reporting.conventions(case)
    yield from reporting.shifts(case)


def _changes(case: Case) -> Iterator[Edit]:
    """Of two that fit equally well, the earlier is named."""
    yield from _first_changes(case)
    yield from config.ignored_fields(case.model)
    yield from config.misread_fields(case.model)
    yield from modules.skipped_or_repeated(case.model)
    yield from modules.unloaded_vectors(case.reference.facts["tensors"])
    for family in (network.attention, network.positions, network.experts, network.rounding):
        yield from family(case)
    yield from weights.stale_prefixes(case)


def _slow_changes(case: Case) -> Iterator[Edit]:
    for family in (network.rounded_weights, weights.stale_parts, weights.adapter_lost_in_layers):
        yield from family(case)
    yield from modules.unloaded_vectors(case.reference.facts["tensors"], each_alone=True)


def _numbers(case: Case, probe: Probe) -> Iterator[Number]:
    yield from weights.adapter_scale(case)
    yield from config.numbers(case.model, probe, case.onset)
    yield from reporting.numbers(case)
    yield from network.scales(case)


def _can_join(item: Edit, rest: Hypothesis) -> bool:
    """A recipe has one field for each kind of change, but takes any number of config fields."""
    taken = {name for other in rest for name, _ in other.changes} - {"config"}
    return item.slot not in {other.slot for other in rest} and taken.isdisjoint(dict(item.changes))


def trials_of(case: Case, probe: Probe, rest: Hypothesis = (), slow: bool = False) -> list[Trial]:
    """Every change on top of `rest`, but for those that the model does not take and those that change nothing."""
    changes = _slow_changes(case) if slow else _changes(case)
    tried: list[tuple[Edit | None, Number | None]] = [(item, None) for item in dict.fromkeys(changes)]
    for number in paced(() if slow else _numbers(case, probe), "numbers fitted"):
        if _can_join(number.edit(number.own), rest):
            tried.append((fitted(probe, number, rest), number))
    return [
        Trial(item, probe.misfit((*rest, item)), number)
        for item, number in paced(tried, "changes tried")
        if item and _can_join(item, rest) and probe.shows(item, rest)
    ]


def best_of(probe: Probe, trials: list[Trial], rest: Hypothesis = ()) -> Trial | None:
    """None if no change helps."""
    closest = min(trials, key=lambda trial: trial.misfit, default=None)
    if closest is None or closest.misfit > HELPS * probe.misfit(rest):
        return None
    return next(
        trial
        for trial in trials
        if trial.misfit <= AS_WELL * closest.misfit or probe.have_one_effect(closest.edit, trial.edit, rest)
    )


def reproduces(case: Case, hypothesis: Hypothesis) -> bool:
    fit = case.fit(hypothesis)
    return fit.matches or is_close_for_rounding(case, hypothesis)


def is_close_for_rounding(case: Case, hypothesis: Hypothesis) -> bool:
    exact = tuple(item for item in hypothesis if ROUNDING_FIELDS.isdisjoint(dict(item.changes)))
    if exact == hypothesis:
        return False
    return case.fit(hypothesis).tokens["error"].mean() <= LEFT_BY_ROUNDING * case.fit(exact).tokens["error"].mean()


def search(case: Case, stage: Probe | None) -> tuple[Hypothesis, list[Trial]]:
    """The best hypothesis, and the single changes that were tried on the logprobs.

    `stage` is the engine's first wrong stage. Changes are tried on it first, which costs a fraction of a whole pass.
    """
    probe = case.probe
    likely = paced(dict.fromkeys(_first_changes(case)), "likely changes tried")
    trials = [Trial(item, probe.misfit((item,))) for item in likely if probe.shows(item)]
    if (first := best_of(probe, trials)) and reproduces(case, (first.edit,)):
        return (first.edit,), trials
    for slow in (False, True) if stage else ():
        assert stage
        helping = [trial for trial in trials_of(case, stage, slow=slow) if trial.misfit <= HELPS * stage.misfit()]
        trials = [Trial(trial.edit, probe.misfit((trial.edit,)), trial.number) for trial in helping]
        if (first := best_of(probe, trials)) and reproduces(case, (first.edit,)):
            return (first.edit,), trials
    trials = []
    for slow in (False, True):
        trials += trials_of(case, probe, slow=slow)
        if (first := best_of(probe, trials)) and reproduces(case, (first.edit,)):
            return (first.edit,), trials
    return (_with_a_second(case, first) or (first.edit,) if first else ()), trials


def _with_a_second(case: Case, first: Trial) -> Hypothesis:
    """Empty unless the two reproduce the engine. A number that was fitted beside the other fault is fitted again."""
    second = best_of(case.probe, trials_of(case, case.probe, (first.edit,)), (first.edit,))
    if second is None:
        return ()
    edits = [first.edit, second.edit]
    for _ in range(3 if first.number and second.number else 1):
        for place, trial in enumerate((first, second)):
            if trial.number:
                edits[place] = fitted(case.probe, trial.number, (edits[1 - place],)) or edits[place]
    return tuple(edits) if reproduces(case, tuple(edits)) else ()
