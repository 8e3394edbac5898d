"""A control plants a known fault, to show that a check can fail."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from numdrift.outputs.measurement import Measurement
from numdrift.records.results import Finding
from numdrift.records.verdicts import Verdicts


@dataclass(frozen=True, repr=False)
class Control:
    """`findings` are about the planted faults, and say in `metrics["caught"]` whether each was found."""

    outcome: str
    findings: list[Finding] = field(default_factory=list)
    values: list[Measurement] = field(default_factory=list)  # for figures

    def __repr__(self) -> str:
        return repr(Verdicts(self.findings, [self.outcome]))

    def _repr_markdown_(self) -> str:
        return Verdicts(self.findings, [self.outcome])._repr_markdown_()


NO_CONTROL = Control("The planted control runs only when no engine is named.")


def marked(finding: Finding, caught: bool) -> Finding:
    return replace(finding, metrics={**finding.metrics, "caught": caught})


def failed(subject: str, error: Exception) -> Control:
    return Control("The planted control could NOT run.", [Finding(subject, "not-run", f"Could not run: {error}")])
