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
from numdrift.experiments.bisect.changes import Change, with_changes
from numdrift.experiments.bisect.checks import gap_of
from numdrift.experiments.bisect.result import Bisection
from numdrift.experiments.bisect.trials import EngineTrial, Tester
from numdrift.records.errors import EngineError, InputError
from numdrift.records.files import cache_folder, digest, write_json
from numdrift.records.results import HEALTHY, Finding, Verdict
from numdrift.records.spec import EngineSpec, parse_version
from numdrift.records.wording import count, excerpt, listing, progress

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


def outcome_of(trial: EngineTrial) -> str:
    return "good" if trial.verdict in HEALTHY else "bad" if trial.verdict == "defect" else "skipped"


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
        judged = self.having("good", "bad")
        steps = (
            [a, b] for a, b in itertools.pairwise(judged) if outcome_of(self.trials[a]) != outcome_of(self.trials[b])
        )
        return next(steps, [])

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

    def _about_boundary(self) -> list[str]:
        judged, skipped = self.having("good", "bad"), self.having("skipped")
        if len(judged) == 1:
            return [f"Only vLLM {judged[0]} could be judged, so nothing was bisected."]
        if not self.boundary and self.fault:
            return [f"Both vLLM {judged[0]} and {judged[-1]} fail, so there is no change to find. Widen the range."]
        if not self.boundary:
            return [f"Neither vLLM {judged[0]} nor {judged[-1]} fails, so there is nothing to bisect."]
        older, newer = self.boundary
        if self.is_fix:
            sentences = [f"The fault ends in vLLM {newer}, and {older} still has it."]
        else:
            sentences = [f"The fault starts in vLLM {newer}, and {older} is still right."]
        if inside := [version for version in skipped if Version(older) < Version(version) < Version(newer)]:
            sentences.append(f"The change may also lie in {listing(inside, 20)}.")
        return sentences

    def _findings(self) -> list[Finding]:
        skipped, boundary = self.having("skipped"), self.boundary
        sentences = [*self._about_boundary(), f"In vLLM {self.first.spec.get('version')}: {self.symptom}"]
        sentences += [*self.about_the_sides(), *self.about_the_fault()]
        if skipped:
            sentences.append(f"The search had to skip {listing(skipped, 20)}, as neither good nor bad.")
        metrics: dict[str, Any] = {"boundary": boundary, "releases": self.versions, "skipped_releases": skipped}
        metrics["trials"] = [
            {"releases": [version], "outcome": row["outcome"], "noise_ratio": row["noise_ratio"]}
            for version, row in self.table.iterrows()
        ]
        if boundary:
            metrics["changes_link"] = CHANGES.format(*boundary)
            good = next(version for version in boundary if version in self.having("good"))
            metrics["workaround"] = {"spec": _in_release(self.spec, good).written}
            sentences.append(f"The changes between the two are at {metrics['changes_link']}")
        verdict: Verdict = (
            "defect" if self.fault else gap_of(self.first).verdict if len(self.having("good")) > 1 else "inconclusive"
        )
        own = Finding(self.subject, verdict, " ".join(sentences), None, self.fault_metrics() | metrics)
        return [own, *self.about_the_other_side]

    @property
    def notes(self) -> list[str]:
        notes = [
            f"vLLM {v} could not run: {self.trials[v].reason}" for v in self.having("skipped") if self.trials[v].reason
        ]
        return notes + [f"The trials of {listing(self.resumed, 20)} are from the interrupted run."] * bool(self.resumed)


def _in_release(spec: EngineSpec, version: str) -> EngineSpec:
    return with_changes(spec, [Change("version", version, "version")])


class Walk:
    """Keeps its trials on disk until it ends, since each may cost a download and a start."""

    def __init__(self, tester: Tester, spec: EngineSpec, versions: list[str]) -> None:
        self.tester, self.spec, self.versions = tester, spec, versions
        self.trials, self.earlier, self.resumed = dict[str, EngineTrial](), dict[str, EngineTrial](), list[str]()
        self.seen: Any = None
        self.path = cache_folder() / "bisect" / f"{digest(spec.options, versions, tester.check.identity)}.json"
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            stored = json.loads(self.path.read_bytes())
            self.earlier = {
                v: replace(EngineTrial(**each), ratio=each["ratio"] or math.nan) for v, each in stored.items()
            }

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
        self.seen = self.tester.last if trial.verdict in HEALTHY else self.seen
        judged = {v: asdict(t) for v, t in (self.earlier | self.trials).items() if outcome_of(t) != "skipped"}
        write_json(self.path, judged)

    def bisect(self) -> None:
        ends = [
            next((version for version in order if self.outcome(version) != "skipped"), None)
            for order in (self.versions, self.versions[::-1])
        ]
        if not (ends[0] and ends[1]):
            self.path.unlink(missing_ok=True)
            reason = self.trials[self.versions[-1]].reason or "it is inconclusive"
            raise EngineError(f"no release in the range could be judged. The newest says: {reason}")
        older, newer, fault = ends[0], ends[1], self.tester.fault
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
    downloads = min(len(missing), most - len({versions[0], versions[-1]} - set(missing)))
    progress(
        f"There are {count(len(versions), 'release')} from {versions[0]} to {versions[-1]}. At most {most} are tried,"
        f" and one more for each that is skipped. Up to {downloads} must be downloaded, each with the"
        " torch that it needs: several GB for each version of torch, since environments share their packages. If you"
        " interrupt this, the same command goes on where it stopped."
    )


def bisect_releases(tester: Tester, spec: EngineSpec, older: str, newer: str) -> ReleaseBisection:
    versions = between(older, newer)
    _announce(versions)
    tester.prepare()
    walk = Walk(tester, spec, versions)
    walk.bisect()
    first = tester.fault.whole if tester.fault else walk.seen
    found: dict[str, Any] = {
        "versions": versions,
        "trials": walk.trials,
        "resumed": walk.resumed,
        "fault": tester.fault,
        "set_aside": tester.check.set_aside,
    }
    return ReleaseBisection(
        engine=spec, first=first, symptom=tester.check.symptom(first), starts=tester.starts, **found
    )
