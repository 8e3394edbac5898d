"""Find the one or two changes to the reference that bring it closest to the engine, on the screened sequences."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from numdrift.causes import config, modules
from numdrift.causes.edits import Edit, Hypothesis
from numdrift.causes.generators import network, reporting, weights
from numdrift.causes.generators.case import Case
from numdrift.causes.network import half_casts
from numdrift.causes.numbers import Number, fitted
from numdrift.causes.probe import Probe
from numdrift.records.pacing import paced

AS_WELL = 1.1
HELPS = 0.85  # the share of the error that a change may leave, and still be followed up
# Flattening the logits alone removes 30% of the error between two unrelated models, so a lead must do far better.
LEAST_REMOVED = 0.6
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
    yield from half_casts(case.reference.facts)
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
    yield from modules.unloaded_vectors(case.reference.facts["tensors"] | case.model["head_tensors"])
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


def trials_among(probe: Probe, changes: Iterable[Edit], rest: Hypothesis = ()) -> list[Trial]:
    """Each change on top of `rest`, but for those that the model does not take and those that change nothing."""
    return [
        Trial(item, probe.misfit((*rest, item)))
        for item in paced(dict.fromkeys(changes), "changes tried")
        if _can_join(item, rest) and probe.shows(item, rest)
    ]


def fitted_trials(probe: Probe, numbers: Iterable[Number], rest: Hypothesis = ()) -> list[Trial]:
    trials = []
    for number in paced(numbers, "numbers fitted"):
        item = fitted(probe, number, rest) if _can_join(number.edit(number.own), rest) else None
        if item and probe.shows(item, rest):
            trials.append(Trial(item, probe.misfit((*rest, item)), number))
    return trials


def trials_of(case: Case, probe: Probe, rest: Hypothesis = (), slow: bool = False) -> list[Trial]:
    if slow:
        return trials_among(probe, _slow_changes(case), rest)
    return trials_among(probe, _changes(case), rest) + fitted_trials(probe, _numbers(case, probe), rest)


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
    trials = trials_among(probe, _first_changes(case))
    first = best_of(probe, trials)
    if not case.is_worth_searching:
        return ((first.edit,) if first else ()), trials
    if first and reproduces(case, (first.edit,)):
        if first.edit.cause == "logprob-mode":  # a filter has much the effect of another, or of a constant
            trials += fitted_trials(probe, reporting.numbers(case))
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
        first = best_of(probe, trials)
        # Within the limits of half precision a fitted value can imitate a slow change, so those are its rivals.
        needs_rivals = not slow and first and first.number and case.fit().precision != "float32"
        if first and not needs_rivals and reproduces(case, (first.edit,)):
            return (first.edit,), trials
    return (_with_a_second(case, first) or (first.edit,) if first else ()), trials


def _with_a_second(case: Case, first: Trial) -> Hypothesis:
    """Empty unless the second removes most of the rest. A number fitted beside the other fault is fitted again."""
    second = best_of(case.probe, trials_of(case, case.probe, (first.edit,)), (first.edit,))
    if second is None:
        return ()
    edits = [first.edit, second.edit]
    for _ in range(3 if first.number and second.number else 1):
        for place, trial in enumerate((first, second)):
            if trial.number:
                edits[place] = fitted(case.probe, trial.number, (edits[1 - place],)) or edits[place]
    both = tuple(edits)
    is_lead = case.probe.misfit(both) <= (1 - LEAST_REMOVED) * min(case.probe.misfit((item,)) for item in both)
    return both if is_lead or reproduces(case, both) else ()
