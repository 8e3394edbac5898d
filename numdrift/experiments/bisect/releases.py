"""The two neighbouring releases of vLLM between which a verdict changes."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import pandas as pd
from packaging.version import Version

from numdrift.engines import releases
from numdrift.engines.keys import parse_version
from numdrift.engines.spec import EngineSpec
from numdrift.experiments.bisect.changes import Change, with_changes
from numdrift.experiments.bisect.result import Bisection
from numdrift.experiments.bisect.trials import EngineTrial, FaultTester
from numdrift.records.errors import EngineError, InputError
from numdrift.records.files import cache_folder, digest, write_json
from numdrift.records.progress import progress
from numdrift.records.results import HEALTHY, Finding, Verdict
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, excerpt, listing

CHANGES = "https://github.com/vllm-project/vllm/compare/v{}...v{}"


def parse_range(text: str) -> tuple[str, str]:
    ends = text.split("..")
    if len(ends) != 2 or not all(end.strip(" .") for end in ends):
        raise InputError(f"`releases` cannot be `{excerpt(text)}`. Write a range, such as 0.28.0..0.32.0.")
    older, newer = (parse_version(end.strip(" .")) for end in ends)
    if Version(older) > Version(newer):
        raise InputError(f"The range of `releases` is reversed. Write the older one first, as in {newer}..{older}.")
    if Version(older) == Version(newer):
        raise InputError(f"`releases` names {older} twice. Give an older and a newer one.")
    return older, newer


def between(older: str, newer: str) -> list[str]:
    """Without post-releases, other than the ends: they mend packaging, and CPU builds number them differently."""
    known = releases.published()
    for end in (older, newer):
        if end not in known:
            nearest = [version for version in known if Version(version) < Version(end)][-1:] or known[:1]
            raise InputError(f"vLLM has no release {end}. Name one that exists, such as {nearest[0]}.")
    inside = known[known.index(older) + 1 : known.index(newer)]
    return [older, *(version for version in inside if not Version(version).is_postrelease), newer]


def require_releases(specs: list[EngineSpec]) -> None:
    if others := [spec.name for spec in specs if not spec.engine.has_releases]:
        raise InputError(say("`releases` are those of vLLM, and {} is another engine. Name a `vllm` one.", others[0]))


def outcome_of(trial: EngineTrial) -> str:
    if trial.verdict in HEALTHY:
        return "good"
    return "bad" if trial.verdict == "defect" else "skipped"


def _listed(versions: list[str]) -> Sentence:
    return listing([Public(version) for version in versions], 20)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ReleaseBisection(Bisection):
    """`boundary` holds the two releases, older first, between which the verdict changes."""

    versions: list[str]
    trials: dict[str, EngineTrial]
    resumed: list[str]  # their trials are from an interrupted run

    def having(self, *outcomes: str) -> list[str]:
        return [v for v in self.versions if v in self.trials and outcome_of(self.trials[v]) in outcomes]

    @property
    def boundary(self) -> list[str]:
        for older, newer in itertools.pairwise(self.having("good", "bad")):
            if outcome_of(self.trials[older]) != outcome_of(self.trials[newer]):
                return [older, newer]
        return []

    @property
    def is_fix(self) -> bool:
        return bool(self.boundary) and self.boundary[0] in self.having("bad")

    @property
    def table(self) -> pd.DataFrame:
        """A row for each release that was tried."""
        rows = {
            version: {
                "outcome": outcome_of(trial),
                "noise_ratio": trial.ratio,
                "dtype": trial.settings.get("dtype"),
                "requests": trial.requests,
                "reason": trial.reason or ("inconclusive" if trial.verdict == "inconclusive" else ""),
            }
            for version, trial in sorted(self.trials.items(), key=lambda item: Version(item[0]))
        }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("release")

    def _about_boundary(self) -> Sentence:
        judged = [Public(version) for version in self.having("good", "bad")]
        if len(judged) == 1:
            return say("Only vLLM {} could be judged, so nothing was bisected.", judged[0])
        if not self.boundary and self.fault:
            return say(
                "Both vLLM {} and {} fail, so there is no change to find. Widen the range.", judged[0], judged[-1]
            )
        if not self.boundary:
            return say("Neither vLLM {} nor {} fails, so there is nothing to bisect.", judged[0], judged[-1])
        older, newer = map(Public, self.boundary)
        if self.is_fix:
            said = say("The fault ends in vLLM {}, and {} still has it.", newer, older)
        else:
            said = say("The fault starts in vLLM {}, and {} is still right.", newer, older)
        if inside := [each for each in self.having("skipped") if Version(older) < Version(each) < Version(newer)]:
            return paragraph(said, say("The change may also lie in {}.", _listed(inside)))
        return said

    def _verdict(self) -> Verdict:
        if self.fault:
            return "defect"
        return self.first.between.verdict if len(self.having("good")) > 1 else "inconclusive"

    def _findings(self) -> list[Finding]:
        skipped, boundary = self.having("skipped"), self.boundary
        seen = say("In vLLM {}: {}", Public(self.first.spec.get("version")), self.symptom)
        sentences = [self._about_boundary(), seen, *self.about_the_sides(), *self.about_the_fault()]
        if skipped:
            sentences.append(say("The search had to skip {}, as neither good nor bad.", _listed(skipped)))
        metrics: dict[str, Any] = {"boundary": boundary, "releases": self.versions, "skipped_releases": skipped}
        metrics["trials"] = [
            {"releases": [version], "outcome": row["outcome"], "noise_ratio": row["noise_ratio"]}
            for version, row in self.table.iterrows()
        ]
        if boundary:
            metrics["changes_link"] = Public(CHANGES.format(*boundary))
            good = next(version for version in boundary if version in self.having("good"))
            metrics["workaround"] = {"spec": _in_release(self.spec, good).written}
            sentences.append(say("The changes between the two are at {}", metrics["changes_link"]))
        own = Finding(self.subject, self._verdict(), paragraph(*sentences), None, self.fault_metrics() | metrics)
        return [own, *self.about_the_other_side]

    @property
    def notes(self) -> list[Sentence]:
        notes = [
            say("vLLM {} could not run: {}", Public(version), reason)
            for version in self.having("skipped")
            if (reason := self.trials[version].reason)
        ]
        if self.resumed:
            notes.append(say("The trials of {} are from the interrupted run.", _listed(self.resumed)))
        return notes


def _in_release(spec: EngineSpec, version: str) -> EngineSpec:
    return with_changes(spec, [Change("version", version)])


class ReleaseWalk:
    """Keeps its trials on disk until it ends, since each may cost a download and a start."""

    def __init__(self, tester: FaultTester, spec: EngineSpec, versions: list[str]) -> None:
        self.tester, self.spec, self.versions = tester, spec, versions
        self.trials: dict[str, EngineTrial] = {}
        self.resumed: list[str] = []
        self.last_good: Any = None  # the comparison of a release that passed
        self.path = cache_folder() / "bisect" / f"{digest(spec.options, versions, tester.check.identity)}.json"
        self.earlier: dict[str, EngineTrial] = {}
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):  # no earlier run, or a damaged file
            stored = {version: EngineTrial(**fields) for version, fields in json.loads(self.path.read_bytes()).items()}
            # JSON has null for NaN.
            self.earlier = {version: replace(trial, ratio=trial.ratio or math.nan) for version, trial in stored.items()}

    def outcome(self, version: str) -> str:
        if version not in self.trials:
            # The fault itself is not stored, so the first bad release runs again.
            if (earlier := self.earlier.get(version)) and self.tester.fault:
                self.trials[version] = earlier
                self.resumed.append(version)
            else:
                self._run(version)
            progress(f"vLLM {version}: {outcome_of(self.trials[version])}")
        return outcome_of(self.trials[version])

    def _run(self, version: str) -> None:
        trial = self.trials[version] = self.tester.run(_in_release(self.spec, version))
        if trial.verdict in HEALTHY:
            self.last_good = self.tester.last
        known = self.earlier | self.trials
        write_json(
            self.path, {release: asdict(each) for release, each in known.items() if outcome_of(each) != "skipped"}
        )

    def _first_judged(self, versions: list[str]) -> str | None:
        return next((version for version in versions if self.outcome(version) != "skipped"), None)

    def bisect(self) -> None:
        older, newer = self._first_judged(self.versions), self._first_judged(self.versions[::-1])
        if not (older and newer):
            self.path.unlink(missing_ok=True)
            reason = self.trials[self.versions[-1]].reason or say("it is inconclusive")
            raise EngineError(say("no release in the range could be judged. The newest says: {}", reason))
        fault = self.tester.fault
        if fault and not fault.is_steady and self.outcome(older) == "good":  # it passed before the rate was known
            self._run(older)
        while self.outcome(older) != self.outcome(newer):
            inside = self.versions[self.versions.index(older) + 1 : self.versions.index(newer)]
            if not (untried := [version for version in inside if version not in self.trials]):
                break
            middle = untried[(len(untried) - 1) // 2]
            if self.outcome(middle) == self.outcome(older):
                older = middle
            elif self.outcome(middle) == self.outcome(newer):
                newer = middle
        self.path.unlink(missing_ok=True)


def _announce(versions: list[str]) -> None:
    most = 2 + math.ceil(math.log2(len(versions) - 1))
    missing = [version for version in versions if releases.needs_download(version)]
    installed_ends = {versions[0], versions[-1]} - set(missing)
    downloads = min(len(missing), most - len(installed_ends))
    progress(
        f"There are {count(len(versions), 'release')} from {versions[0]} to {versions[-1]}. At most {most} are tried,"
        f" and one more for each that is skipped. Up to {downloads} must be downloaded, each with the"
        " torch that it needs: several GB for each version of torch, since environments share their packages. If you"
        " interrupt this, the same command goes on where it stopped."
    )


def bisect_releases(tester: FaultTester, spec: EngineSpec, older: str, newer: str) -> ReleaseBisection:
    versions = between(older, newer)
    _announce(versions)
    tester.check.capture_baseline()
    walk = ReleaseWalk(tester, spec, versions)
    walk.bisect()
    first = tester.fault.whole if tester.fault else walk.last_good
    return ReleaseBisection(
        engine=spec,
        first=first,
        symptom=tester.check.symptom(first),
        fault=tester.fault,
        starts=tester.starts,
        set_aside=tester.check.set_aside,
        versions=versions,
        trials=walk.trials,
        resumed=walk.resumed,
    )
