"""Tables of any kind of result."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from numdrift.outputs.measurement import Measurement
from numdrift.records.results import Finding


def stacked(values: Sequence[Measurement], table: str = "table") -> pd.DataFrame:
    """Each value's table of that name, one below the other, with the engine in the column `subject`."""
    parts = []
    for value in values:
        part = getattr(value, table)
        part = part.reset_index(drop=part.index.name is None)
        part.insert(0, "subject", value.subject)
        parts.append(part)
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=["subject"])


def metrics(values: Sequence[Measurement | Finding], *names: str) -> pd.DataFrame:
    """A row for each finding, with its verdict and the named metrics."""
    findings = [f for value in values for f in ([value] if isinstance(value, Finding) else value.findings)]
    rows = [[finding.subject, finding.verdict, *map(finding.metrics.get, names)] for finding in findings]
    return pd.DataFrame(rows, columns=["subject", "verdict", *names]).set_index("subject")


def settings(values: Sequence[Measurement]) -> pd.DataFrame:
    """A column for each engine, with the settings that it resolved."""
    return pd.DataFrame({value.subject: value.settings for value in values}, dtype=object)


def differing_settings(pairs: Sequence[Measurement]) -> pd.DataFrame:
    """The settings and versions that both sides of a pair report, and in which they differ."""
    rows = []
    for pair in pairs:
        one, other = ({**side.environment.get("versions", {}), **side.settings} for side in (pair, pair.against))
        rows += [
            (pair.subject, name, one[name], other[name]) for name in one if other.get(name, one[name]) != one[name]
        ]
    return pd.DataFrame(rows, columns=["subject", "setting", "engine", "against"], dtype=object)
