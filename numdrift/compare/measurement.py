"""What every result of the library has in common, so that reports, tables and figures can take any of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from numdrift.engines.bench import Bench
from numdrift.engines.reference import Reference
from numdrift.engines.spec import EngineSpec, short_names
from numdrift.records.errors import InputError
from numdrift.records.results import Finding, Verdict, Verdicts
from numdrift.records.sentences import Sentence, paragraph, say

WORST_FIRST: tuple[Verdict, ...] = ("defect", "inconclusive", "rounding", "identical", "not-run")
NOT_A_COMPARISON = "`diagnose` takes a comparison of this Lab's. Use `lab.diagnose(lab.compare(capture))`."

pd.set_option("display.html.use_mathjax", False)  # a `$` in a text is no formula


@dataclass(frozen=True)
class Inquiry:
    """What a diagnosis works with: the engines, and what the user suspects."""

    bench: Bench
    prompts: Sequence[str] = ()
    checkpoints: Sequence[str] = ()  # or adapters
    bias_tokens: int = 0  # the most that are tested for a bias; 0: by the model's size


class Measurement:
    """What was found out about one engine. A subclass gathers its evidence, and builds its findings from it once."""

    capture: Any  # each experiment has its own kind
    reference: Reference | None
    against: Any = None  # the capture of the other engine, in a pair
    keeps_capture = True  # in a report

    def _findings(self) -> list[Finding]:
        raise NotImplementedError

    @cached_property
    def findings(self) -> list[Finding]:
        """One for each question that was asked of the engine."""
        findings = self._findings()
        if self.is_in_doubt:
            findings = [_in_doubt(finding) for finding in findings]
        return [with_warning(finding, self._model_warning) for finding in findings]

    @property
    def _model_warning(self) -> Sentence:
        return self.reference.model.warning if self.reference and self.reference.runs else Sentence()

    @property
    def is_in_doubt(self) -> bool:
        """Whether the reference may be another model than the engine's. Two engines differ or not without it."""
        return bool(self._model_warning) and not self.is_pair and not self.has_broken_values

    @property
    def has_broken_values(self) -> bool:
        """Such as NaN, which are wrong for any model."""
        return False

    @property
    def finding(self) -> Finding:
        """The worst of the findings."""
        return min(self.findings, key=_rank)

    @property
    def verdict(self) -> Verdict:
        """`identical`, `rounding`, `inconclusive`, `defect` or `not-run`."""
        return self.finding.verdict

    @property
    def table(self) -> pd.DataFrame:
        raise NotImplementedError

    def diagnosed(self, inquiry: Inquiry) -> Measurement:
        """With the causes of what is wrong."""
        raise InputError(NOT_A_COMPARISON)

    @property
    def spec(self) -> EngineSpec:
        return self.capture.spec

    @property
    def subject(self) -> Sentence:
        """What identifies the engine in findings."""
        if self.is_pair:
            return say("{} against {}", self.spec.subject, self.against.spec.subject)
        return self.spec.subject

    @property
    def name(self) -> Sentence:
        """The engine's short name, for prose and figures."""
        if self.is_pair:
            return say("{} against {}", *short_names([self.spec, self.against.spec]))
        return self.spec.name

    @property
    def origin(self) -> dict[str, Any]:
        return self.capture.origin

    @property
    def environment(self) -> dict[str, Any]:
        """The engine's versions and hardware."""
        return self.capture.environment

    @property
    def settings(self) -> dict[str, Any]:
        """As the engine resolved them."""
        return self.capture.settings

    @property
    def notes(self) -> list[Sentence]:
        return []

    @property
    def warnings(self) -> list[Sentence]:
        """Notes that need attention."""
        return []

    @property
    def could_run(self) -> bool:
        return True

    @property
    def is_pair(self) -> bool:
        """Whether the engine is compared with another engine, and not with the reference."""
        return self.against is not None

    @property
    def by_engine(self) -> Sequence[Measurement]:
        """What was measured against the reference: this result itself, or the sides of a pair."""
        return [self]

    def __repr__(self) -> str:
        causes = "".join(f", {cause.id} {cause.evidence}" for cause in self.finding.causes)
        return f"<{type(self).__name__} of {self.subject}: {self.verdict}{causes}>"

    def __str__(self) -> str:
        return repr(Verdicts(self.findings, self.warnings + self.notes))

    def _repr_markdown_(self) -> str:
        return Verdicts(self.findings, self.warnings + self.notes)._repr_markdown_()


def worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=WORST_FIRST.index)


def is_worse(verdict: Verdict, than: Verdict) -> bool:
    return WORST_FIRST.index(verdict) < WORST_FIRST.index(than)


def _rank(finding: Finding) -> float:
    """What was left unjudged comes before any pass."""
    return WORST_FIRST.index("rounding") - 0.5 if finding.is_unjudged else WORST_FIRST.index(finding.verdict)


def _in_doubt(finding: Finding) -> Finding:
    """Against what may be another model, neither a match nor a difference proves anything."""
    if finding.verdict == "not-run":
        return finding
    causes = [replace(cause, evidence="suspected") for cause in finding.causes]
    return replace(finding, verdict="inconclusive", causes=causes)


def with_warning(finding: Finding, warning: Sentence) -> Finding:
    """A warning about the model goes into every finding, since any of them may be quoted alone."""
    if not warning or "warning" in finding.metrics:
        return finding
    metrics = {**finding.metrics, "warning": warning}
    return replace(finding, summary=paragraph(finding.summary, warning), metrics=metrics)
