"""The fewest changes that cure a failing engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from numdrift.experiments.bisect.changes import RELEASE, Change, differences, own_and_usual, removals, with_changes
from numdrift.experiments.bisect.result import Bisection, could_have_hidden
from numdrift.experiments.bisect.trials import EngineTrial, Tester
from numdrift.experiments.switches import MAY_FALL_BACK, SWITCHES, to_paste
from numdrift.measure.subsets import smallest_subset
from numdrift.records.errors import EngineError
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import listing, progress

Trials = dict[frozenset[Change], EngineTrial]  # the empty set is the engine as it was given
OUTCOMES = {"defect": "not cured", "inconclusive": "unclear", "not-run": "could not run"}
MOST_CURES = 3
SAME_FAULT = 1.25  # an error within this factor of the first is taken for the same fault


def outcome_of(trial: EngineTrial) -> str:
    return OUTCOMES.get(trial.verdict, "cured")


@dataclass
class CureSearch:
    tester: Tester
    spec: EngineSpec
    changes: list[Change]
    trials: Trials

    def trial(self, changes: Sequence[Change]) -> EngineTrial:
        if (key := frozenset(changes)) not in self.trials:
            progress(f"{self.spec.subject}: trying {listing(changes, 12)}")
            self.trials[key] = self.tester.run(with_changes(self.spec, changes), [c.setting for c in changes])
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
        """Another change of its group may have brought a new fault, unless the error stayed as it was."""
        first = self.trials[frozenset()].ratio
        ratios = [trial.ratio for changes, trial in self.trials.items() if change in changes]
        return not any(first / SAME_FAULT < ratio < first * SAME_FAULT for ratio in ratios)

    def _reduced(self, curing: list[Change]) -> list[Change]:
        cure = smallest_subset(curing, self.cures)
        for change in list(cure):  # trials that could not run may have misled the bisection
            rest = [other for other in cure if other is not change]
            cure = rest if rest and self.cures(rest) else cure
        return cure

    def find(self, groups: Sequence[list[Change]]) -> list[list[Change]]:
        """Cures that share no change, the safest, smallest and cheapest first."""
        runnable, curing = list[Change](), list[Change]()
        for group in groups:
            curing = curing or self._curing_part(group, runnable)
        curing = curing or self._curing_part(list(runnable), [])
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
    untried: dict[str, str] = field(default_factory=dict)  # for each switch that the user named, why

    @property
    def cure(self) -> list[Change]:
        return self.cures[0] if self.cures else []

    def took_effect(self, change: Change, trial: EngineTrial) -> bool | None:
        """None if the engine does not report it."""
        before, after = (each.reported.get(change.setting) for each in (self.trials[frozenset()], trial))
        if change.argument in RELEASE:
            return True
        if change.argument in MAY_FALL_BACK:
            return None
        return None if before is None and after is None else before != after

    def status(self, change: Change) -> str:
        if found := next((cure for cure in self.cures if change in cure), None):
            return "cures it" if len(found) == 1 else "part of a cure"
        trials = [trial for changes, trial in self.trials.items() if change in changes]
        ran = [trial for trial in trials if trial.verdict != "not-run"]
        if not ran:
            return "could not run" if trials else "not tried"
        effects = [self.took_effect(change, trial) for trial in ran if trial.verdict == "defect"]
        if any(effects):
            return "ruled out"
        if False in [self.took_effect(change, trial) for trial in ran]:
            return "had no effect"
        return "not read back" if effects else "not needed" if self.cures else "unclear"

    def _in_order(self, changes: frozenset[Change]) -> list[Change]:
        return [change for change in self.changes if change in changes]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each trial, with what the engine reported for the changed arguments."""
        return pd.DataFrame(
            {
                "changes": ", ".join(change.label for change in self._in_order(changes)) or "none",
                "outcome": outcome_of(trial) if changes else trial.verdict,
                "noise_ratio": trial.ratio,
                "requests": trial.requests,
                "read_back": trial.reported if changes else {},
                "reason": trial.reason,
            }
            for changes, trial in self.trials.items()
        ).rename_axis("trial")

    @property
    def workaround(self) -> dict[str, str]:
        """The cured engine as a spec, and for vLLM as a call and a command."""
        if not self.cure:
            return {}
        spec, settings = with_changes(self.spec, self.cure), self.trials[frozenset(self.cure)].settings
        return {"spec": spec.written, **to_paste(spec, settings, self.reference.model.source.name)}

    def _with_status(self, *statuses: str) -> list[str]:
        return [f"`{change.label}`" for change in self.changes if self.status(change) in statuses]

    def _about_cures(self) -> list[str]:
        if not self.cures:
            ruled_out = self._with_status("ruled out")
            tried = f"It stays with {listing(ruled_out, 20)}." if ruled_out else "No change could be ruled out."
            next_step = "try other `releases`" if self.spec.kind == "vllm" else "try another engine"
            return ["No change cures it.", tried, f"Next, {next_step}, or look for the cause with {self._notebook}."]
        named = [listing([f"`{change.label}`" for change in cure], 12) for cure in self.cures]
        size = len(self.cure)
        sentences = [
            f"One change cures it, {named[0]}."
            if size == 1
            else f"It takes {size} changes together to cure it, {named[0]}."
        ]
        if others := named[1:]:
            sentences.append(
                f"It is also cured by {', or by '.join(others)}, so the fault needs these settings together."
            )
        sentences += [change.risk for change in self.cure if change.risk]
        if any(change.argument in RELEASE for change in self.cure):
            return [*sentences, "Next, set `releases` to the range between the two."]
        return [*sentences, f"A change that cures is a lead. For a confirmed cause, run {self._notebook}."]

    @property
    def _notebook(self) -> str:
        return "`logprob_parity`" if self.reference.recipe.output == "logits" else "`triage`"

    def _findings(self) -> list[Finding]:
        first = self.trials[frozenset()]
        if self.fault:
            sentences = [self.symptom, *self.about_the_sides(), *self.about_the_fault(), *self._about_cures()]
            if open_ones := self._with_status("had no effect", "not read back", "could not run", "unclear"):
                sentences.append(f"The trials could not rule out {listing(open_ones)}.")
            sentences += [f"The switch `{name}` was not tried: {why}." for name, why in self.untried.items()]
        elif first.verdict in HEALTHY:
            state = "is correct" if self.set_aside else "does not fail"
            sentences = [f"The engine {state}, so there is nothing to bisect.", self.symptom]
            sentences += [*self.about_the_sides(), could_have_hidden(first.requests)]
        else:
            sentences = ["The engine does not clearly fail, so nothing was bisected.", self.symptom]
            sentences += self.about_the_sides()
            sentences.append("Set `tolerance` on the engine to draw the line yourself.")
        labels = [[change.label for change in cure] for cure in self.cures]
        metrics: dict[str, Any] = {"cured_by": labels[0] if labels else [], "also_cured_by": labels[1:]}
        metrics["changes"] = [change.label for change in self.changes]
        metrics["status_by_change"] = [self.status(change) for change in self.changes]
        metrics["trials"] = [
            {
                "changes": [c.label for c in self._in_order(changes)],
                "outcome": outcome_of(trial),
                "noise_ratio": trial.ratio,
            }
            for changes, trial in self.trials.items()
            if changes
        ]
        metrics |= {"workaround": self.workaround} if self.cure else {}
        own = Finding(self.subject, first.verdict, " ".join(sentences), None, self.fault_metrics() | metrics)
        return [own, *self.about_the_other_side]

    @property
    def notes(self) -> list[str]:
        names = {"spec": "The cured engine", "offline": "Offline", "serving": "Serving"}
        notes = [f"{names[name]}: `{text}`" for name, text in self.workaround.items()]
        if self.set_aside and self.findings[0].verdict in HEALTHY:  # a pass is not described at the end of a run
            notes.append(f"{self.subject} is correct, so there is nothing to cure.")
        if not self.fault and self.reference.recipe.output == "logits":
            notes.append("Sampling is not tested here.")
        return notes


def bisect_switches(
    tester: Tester, spec: EngineSpec, good: EngineSpec | None, wanted: Sequence[str]
) -> SwitchBisection:
    tester.prepare()
    between = differences(spec, good) if good else []
    settings = [change.setting for change in (*removals(spec), *between)] + [switch.setting for switch in SWITCHES]
    first = tester.run(spec, list(dict.fromkeys(settings)))
    if first.verdict == "not-run":
        raise EngineError(first.reason)
    seen = tester.fault.whole if tester.fault else tester.last
    known: dict[str, Any] = {"engine": spec, "first": seen, "symptom": tester.check.symptom(seen)}
    known["set_aside"] = tester.check.set_aside
    if not tester.fault:
        return SwitchBisection(**known, fault=None, starts=tester.starts, trials={frozenset(): first})
    if between and not (wanted or tester.check.set_aside):
        own, usual, skipped = between, list[Change](), dict[str, str]()
    else:
        own, usual, skipped = own_and_usual(spec, first.settings, wanted, tester.check.lab.output == "logprobs")
    untried = {
        name: skipped.get(name, "this engine has no such switch") for name in wanted if not _is_among(name, own + usual)
    }

    def searched() -> SwitchBisection:
        search = CureSearch(tester, spec, own + usual, {frozenset(): first})
        found: dict[str, Any] = {"cures": search.find([own, usual]), "trials": search.trials, "changes": search.changes}
        return SwitchBisection(**known, **found, fault=tester.fault, starts=tester.starts, untried=untried)

    result = searched()
    if _may_be_luck(result) and tester.run(spec).verdict in HEALTHY:
        tester.measure_by_start(spec)
        return searched()
    return result


def _is_among(name: str, changes: Sequence[Change]) -> bool:
    return any(switch.name == name and switch.argument == change.argument for switch in SWITCHES for change in changes)


def _may_be_luck(result: SwitchBisection) -> bool:
    """Whether the engine may simply have passed after some starts."""
    failed = sum(trial.verdict == "defect" for trial in result.trials.values())
    cured = result.trials.get(frozenset(result.cure))
    is_idle = cured and any(result.took_effect(change, cured) is False for change in result.cure)
    return bool(result.cures) and (failed == 1 or len(result.cures) > 1 or len(result.cure) > 2 or bool(is_idle))
