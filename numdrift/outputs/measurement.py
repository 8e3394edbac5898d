"""What every result of the library has in common, so that reports, tables and figures can take any of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd

from numdrift.engines.reference import Reference
from numdrift.records.results import Finding, Verdict
from numdrift.records.spec import EngineSpec
from numdrift.records.verdicts import Verdicts

WORST_FIRST: tuple[Verdict, ...] = ("defect", "inconclusive", "rounding", "identical", "not-run")

pd.set_option("display.html.use_mathjax", False)  # a `$` in a text is no formula


class Measurement:
    """What was found out about one engine. A subclass gathers its evidence, and builds its findings from it once."""

    capture: Any
    reference: Reference | None
    against: Any = None  # the capture of the other engine, in a pair
    keeps_capture = True  # in a report

    def _findings(self) -> list[Finding]:
        raise NotImplementedError

    @cached_property
    def findings(self) -> list[Finding]:
        """One for each question that was asked of the engine."""
        findings = [_in_doubt(finding) for finding in self._findings()] if self.is_in_doubt else self._findings()
        return [with_warning(finding, self._model_warning) for finding in findings]

    @property
    def _model_warning(self) -> str:
        return self.reference.model.warning if self.reference and self.reference.runs else ""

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

    @property
    def spec(self) -> EngineSpec:
        return self.capture.spec

    @property
    def subject(self) -> str:
        """The engine's name in findings and figures."""
        return f"{self.spec.subject} against {self.against.spec.subject}" if self.is_pair else self.spec.subject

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
    def notes(self) -> list[str]:
        return []

    @property
    def warnings(self) -> list[str]:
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
    def by_engine(self) -> Sequence[Any]:
        """What was measured against the reference: this result itself, or the sides of a pair."""
        return [self]

    def __repr__(self) -> str:
        causes = "".join(f", {cause.id} {cause.evidence}" for cause in self.finding.causes)
        return f"<{type(self).__name__} of {self.subject}: {self.verdict}{causes}>"

    def __str__(self) -> str:
        return repr(Verdicts(self.findings, self.warnings + self.notes))

    def _repr_markdown_(self) -> str:
        return Verdicts(self.findings, self.warnings + self.notes)._repr_markdown_()


def _rank(finding: Finding) -> float:
    """What was left unjudged comes before any pass."""
    return WORST_FIRST.index("rounding") - 0.5 if finding.is_unjudged else WORST_FIRST.index(finding.verdict)


def _in_doubt(finding: Finding) -> Finding:
    """Against what may be another model, neither a match nor a difference proves anything."""
    if finding.verdict == "not-run":
        return finding
    causes = [replace(cause, evidence="suspected") for cause in finding.causes]
    return replace(finding, verdict="inconclusive", causes=causes)


def with_warning(finding: Finding, warning: str) -> Finding:
    """A warning about the model goes into every finding, since any of them may be quoted alone."""
    if not warning or "warning" in finding.metrics:
        return finding
    return replace(finding, summary=f"{finding.summary} {warning}", metrics={**finding.metrics, "warning": warning})
