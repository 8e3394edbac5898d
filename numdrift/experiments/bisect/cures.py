"""The fewest changes that cure a failing engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from numdrift.engines.spec import EngineSpec
from numdrift.experiments.bisect.changes import (
    RELEASE,
    CandidateChanges,
    Change,
    differences,
    own_and_usual,
    removals,
    with_changes,
)
from numdrift.experiments.bisect.result import Bisection, could_have_hidden
from numdrift.experiments.bisect.trials import EngineTrial, FaultTester
from numdrift.measure.subsets import smallest_subset
from numdrift.records.errors import EngineError
from numdrift.records.progress import progress
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.sentences import Sentence, paragraph, say
from numdrift.records.wording import code, listing

Trials = dict[frozenset[Change], EngineTrial]
NO_CHANGE: frozenset[Change] = frozenset()  # the engine as it was given
WORKAROUND_TITLES = {"spec": say("The cured engine"), "offline": say("Offline"), "serving": say("Serving")}
OUTCOMES = {"defect": "not cured", "inconclusive": "unclear", "not-run": "could not run"}
MOST_CURES = 3
SAME_FAULT = 1.25  # an error within this factor of the first is taken for the same fault


def outcome_of(trial: EngineTrial) -> str:
    return OUTCOMES.get(trial.verdict, "cured")


def _labels(changes: Sequence[Change]) -> list[Sentence]:
    return [change.label for change in changes]


def _named(changes: Sequence[Change], most: int = 5) -> Sentence:
    return listing([code(label) for label in _labels(changes)], most)


@dataclass
class CureSearch:
    tester: FaultTester
    spec: EngineSpec
    trials: Trials

    def trial(self, changes: Sequence[Change]) -> EngineTrial:
        if (key := frozenset(changes)) not in self.trials:
            progress(f"{self.spec.name}: trying {listing(_labels(changes), 12)}")
            self.trials[key] = self.tester.run(with_changes(self.spec, changes), [change.setting for change in changes])
            progress(f"  {outcome_of(self.trials[key])}")
        return self.trials[key]

    def cures(self, changes: Sequence[Change]) -> bool:
        return self.trial(changes).verdict in HEALTHY

    def _curing_part(self, group: list[Change], runnable: list[Change]) -> list[Change]:
        """All at once; an engine that cannot run so gets half of them. Adds to `runnable` what ran and did not cure."""
        if not group or self.cures(group):
            return group
        if self.trial(group).verdict != "not-run":
            runnable += group
        elif half := len(group) // 2:
            return self._curing_part(group[:half], runnable) or self._curing_part(group[half:], runnable)
        return []

    def _may_hide_a_cure(self, change: Change) -> bool:
        """Whether the error changed in every trial with it: another change may then have brought a new fault."""
        first = self.trials[NO_CHANGE].ratio
        ratios = [trial.ratio for changes, trial in self.trials.items() if change in changes]
        return not any(first / SAME_FAULT < ratio < first * SAME_FAULT for ratio in ratios)

    def _reduced(self, curing: list[Change]) -> list[Change]:
        cure = smallest_subset(curing, self.cures)
        for change in list(cure):  # trials that could not run may have misled the bisection
            rest = [other for other in cure if other is not change]
            if rest and self.cures(rest):
                cure = rest
        return cure

    def _curing_changes(self, groups: Sequence[list[Change]], runnable: list[Change]) -> list[Change]:
        """The first group that cures, or else all that can run, together."""
        for group in groups:
            if curing := self._curing_part(group, runnable):
                return curing
        return self._curing_part(list(runnable), [])

    def find(self, groups: Sequence[list[Change]]) -> list[list[Change]]:
        """Cures that share no change, the safest, smallest and cheapest first."""
        runnable: list[Change] = []
        curing = self._curing_changes(groups, runnable)
        found: list[list[Change]] = []
        while curing and len(found) < MOST_CURES:
            found.append(self._reduced(curing))
            rest = [change for change in curing if change not in found[-1]]
            curing = rest if rest and self.cures(rest) else []
        if not found:
            found = [[change] for change in runnable if self._may_hide_a_cure(change) and self.cures([change])]
        return sorted(found, key=lambda cure: (any(change.risk for change in cure), len(cure)))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SwitchBisection(Bisection):
    """`cure` is the smallest set of changes that makes the engine right. It is a lead, and no confirmed cause."""

    trials: Trials
    changes: list[Change] = field(default_factory=list)
    cures: list[list[Change]] = field(default_factory=list)
    untried: dict[str, Sentence] = field(default_factory=dict)  # for each switch that the user named, why

    @property
    def cure(self) -> list[Change]:
        return self.cures[0] if self.cures else []

    def took_effect(self, change: Change, trial: EngineTrial) -> bool | None:
        """None if the engine does not report it."""
        before, after = (each.reported.get(change.setting) for each in (self.trials[NO_CHANGE], trial))
        if change.argument in RELEASE:
            return True
        if change.switch and change.switch.may_fall_back:
            return None
        return None if before is None and after is None else before != after

    def status(self, change: Change) -> str:
        if found := next((cure for cure in self.cures if change in cure), None):
            return "cures it" if len(found) == 1 else "part of a cure"
        trials = [trial for changes, trial in self.trials.items() if change in changes]
        ran = [trial for trial in trials if trial.verdict != "not-run"]
        if not ran:
            return "could not run" if trials else "not tried"
        still_failed = [trial for trial in ran if trial.verdict == "defect"]
        if any(self.took_effect(change, trial) for trial in still_failed):
            return "ruled out"
        if any(self.took_effect(change, trial) is False for trial in ran):
            return "had no effect"
        if still_failed:
            return "not read back"
        return "not needed" if self.cures else "unclear"

    def _in_order(self, changes: frozenset[Change]) -> list[Change]:
        return [change for change in self.changes if change in changes]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each trial, with what the engine reported for the changed arguments."""
        return pd.DataFrame(
            {
                "changes": ", ".join(_labels(self._in_order(changes))) or "none",
                "outcome": outcome_of(trial) if changes else trial.verdict,
                "noise_ratio": trial.ratio,
                "requests": trial.requests,
                "read_back": trial.reported if changes else {},
                "reason": trial.reason,
            }
            for changes, trial in self.trials.items()
        ).rename_axis("trial")

    @property
    def workaround(self) -> dict[str, Sentence]:
        """The cured engine as a spec, and as a call and a command if the engine has those."""
        if not self.cure:
            return {}
        spec, settings = with_changes(self.spec, self.cure), self.trials[frozenset(self.cure)].settings
        return {"spec": spec.written, **spec.engine.to_paste(spec, settings, self.reference.model.source.name)}

    def _with_status(self, *statuses: str) -> list[Change]:
        return [change for change in self.changes if self.status(change) in statuses]

    def _about_no_cure(self) -> Iterator[Sentence]:
        yield say("No change cures it.")
        if ruled_out := self._with_status("ruled out"):
            yield say("It stays with {}.", _named(ruled_out, 20))
        else:
            yield say("No change could be ruled out.")
        others = say("other `releases`") if self.spec.engine.has_releases else say("another engine")
        yield say("Next, try {}, or look for the cause with {}.", others, self._notebook)

    def _about_cures(self) -> Iterator[Sentence]:
        best, *others = (_named(cure, 12) for cure in self.cures)
        if len(self.cure) == 1:
            yield say("One change cures it, {}.", best)
        else:
            yield say("It takes {} changes together to cure it, {}.", len(self.cure), best)
        if others:
            yield say(
                "It is also cured by {}, so the fault needs these settings together.", say(", or by ").join(others)
            )
        yield from (change.risk for change in self.cure if change.risk)
        if any(change.argument in RELEASE for change in self.cure):
            yield say("Next, set `releases` to the range between the two.")
        else:
            yield say("A change that cures is a lead. For a confirmed cause, run {}.", self._notebook)

    @property
    def _notebook(self) -> Sentence:
        return code("logprob_parity" if self.reference.recipe.output == "logits" else "triage")

    def _summary(self, as_given: EngineTrial) -> Sentence:
        seen = paragraph(self.symptom, *self.about_the_sides())
        if self.fault:
            sentences = [seen, *self.about_the_fault()]
            sentences += self._about_cures() if self.cures else self._about_no_cure()
            if still_open := self._with_status("had no effect", "not read back", "could not run", "unclear"):
                sentences.append(say("The trials could not rule out {}.", _named(still_open)))
            sentences += [
                say("The switch {} was not tried: {}.", code(name), why) for name, why in self.untried.items()
            ]
            return paragraph(*sentences)
        if as_given.verdict in HEALTHY:
            state = say("is correct") if self.set_aside else say("does not fail")
            opening = say("The engine {}, so there is nothing to bisect.", state)
            return paragraph(opening, seen, could_have_hidden(as_given.requests))
        opening = say("The engine does not clearly fail, so nothing was bisected.")
        return paragraph(opening, seen, say("Set `tolerance` on the engine to draw the line yourself."))

    def _metrics(self) -> dict[str, Any]:
        metrics: dict[str, Any] = {
            "cured_by": _labels(self.cure),
            "also_cured_by": [_labels(cure) for cure in self.cures[1:]],
            "changes": _labels(self.changes),
            "status_by_change": [self.status(change) for change in self.changes],
            "trials": [
                {"changes": _labels(self._in_order(changes)), "outcome": outcome_of(trial), "noise_ratio": trial.ratio}
                for changes, trial in self.trials.items()
                if changes
            ],
        }
        if self.cure:
            metrics["workaround"] = self.workaround
        return self.fault_metrics() | metrics

    def _findings(self) -> list[Finding]:
        as_given = self.trials[NO_CHANGE]
        own = Finding(self.subject, as_given.verdict, self._summary(as_given), None, self._metrics())
        return [own, *self.about_the_other_side]

    @property
    def notes(self) -> list[Sentence]:
        notes = [say("{}: `{}`", WORKAROUND_TITLES[way], text) for way, text in self.workaround.items()]
        if self.set_aside and self.findings[0].verdict in HEALTHY:  # a pass is not described at the end of a run
            notes.append(say("{} is correct, so there is nothing to cure.", self.spec.capitalized_name))
        if not self.fault and self.reference.recipe.output == "logits":
            notes.append(say("Sampling is not tested here."))
        return notes


def bisect_switches(
    tester: FaultTester, spec: EngineSpec, good: EngineSpec | None, wanted: Sequence[str]
) -> SwitchBisection:
    check = tester.check
    check.capture_baseline()
    towards_good = differences(spec, good) if good else []
    settings = [change.setting for change in removals(spec) + towards_good]
    settings += [switch.setting for switch in spec.engine.switches]
    as_given = tester.run(spec, read_back=list(dict.fromkeys(settings)))
    if as_given.verdict == "not-run":
        raise EngineError(as_given.reason)
    seen = tester.fault.whole if tester.fault else tester.last
    unsearched = SwitchBisection(
        engine=spec,
        first=seen,
        symptom=check.symptom(seen),
        fault=None,
        starts=tester.starts,
        set_aside=check.set_aside,
        trials={NO_CHANGE: as_given},
    )
    if not tester.fault:
        return unsearched

    if towards_good and not (wanted or check.set_aside):
        own, usual, skipped = CandidateChanges(towards_good, [], {})
    else:
        own, usual, skipped = own_and_usual(spec, as_given.settings, wanted, generates=check.lab.output == "logprobs")
    tried = {change.switch.name for change in own + usual if change.switch}
    untried = {name: skipped.get(name, say("this engine has no such switch")) for name in wanted if name not in tried}

    def searched() -> SwitchBisection:
        search = CureSearch(tester, spec, {NO_CHANGE: as_given})
        cures = search.find([own, usual])
        return replace(
            unsearched,
            fault=tester.fault,
            starts=tester.starts,
            trials=search.trials,
            changes=own + usual,
            cures=cures,
            untried=untried,
        )

    result = searched()
    if _may_be_luck(result) and tester.run(spec).verdict in HEALTHY:
        tester.measure_by_start(spec)
        return searched()
    return result


def _may_be_luck(result: SwitchBisection) -> bool:
    """Whether the cure looks as it would if the engine simply passed after some of its starts."""
    if not result.cures:
        return False
    failed_only_once = sum(trial.verdict == "defect" for trial in result.trials.values()) == 1
    cured = result.trials[frozenset(result.cure)]
    has_idle_change = any(result.took_effect(change, cured) is False for change in result.cure)
    return failed_only_once or len(result.cures) > 1 or len(result.cure) > 2 or has_idle_change
