"""Findings and notes, as a notebook or a terminal shows them."""

from __future__ import annotations

from dataclasses import dataclass, field

from numdrift.records.results import Finding
from numdrift.records.wording import markdown


@dataclass
class Verdicts:
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    inputs: str = ""

    @property
    def _heading(self) -> list[str]:
        return [f"Inputs: {self.inputs}."] if self.inputs else []

    def _repr_markdown_(self) -> str:
        listed = "\n".join(finding._repr_markdown_() for finding in self.findings)
        return "\n\n".join([*map(markdown, self._heading), listed, *map(markdown, self.notes)])

    def __repr__(self) -> str:
        return "\n".join([*self._heading, *map(str, self.findings), *self.notes])


def remark(text: str) -> Verdicts:
    """Stands in for a table that would be empty."""
    return Verdicts(notes=[text])
