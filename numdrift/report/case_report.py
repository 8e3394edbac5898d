"""The report of a case study: steps that each judge recorded captures."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numdrift.outputs.measurement import Measurement
from numdrift.records.files import bundled
from numdrift.records.inputs import Inputs
from numdrift.records.results import Finding
from numdrift.records.spec import EngineSpec, parse_spec
from numdrift.records.verdicts import Verdicts
from numdrift.report.kept_captures import save_any_capture
from numdrift.report.report import Report


class CaseReport(Report):
    """With `record`, the real releases run, and the folder `recorded` gets what `data` holds."""

    def __init__(self, out: str | os.PathLike[str], name: str, record: bool) -> None:
        super().__init__(out, name)
        self.record, self.data = record, bundled("data") / "cases" / name
        self.folder = self.out / "cases" / name  # for logs and other working files
        self.recorded = self.folder / "recorded"
        self.result.is_case, self.result.inputs = True, Inputs(source="capture")

    def engines(self, releases: dict[str, str], recording: str) -> list[EngineSpec]:
        """The `releases`, given by label: live, or as their captures of that name."""
        if self.record:
            return [parse_spec(f"{spec},label={label}") for label, spec in releases.items()]
        files: list[dict[str, Any]] = [
            {"path": self.data / _file(recording, label), "label": label} for label in releases
        ]
        return [parse_spec({"kind": "file", **file}) for file in files]

    def add_step(self, title: str, values: Sequence[Measurement | Finding], recording: str = "") -> Verdicts:
        """Add the values under the step's title, and display their findings. Live captures become the `recording`."""
        added = []
        for value in values:
            if isinstance(value, Finding):
                added.append(replace(value, subject=f"{value.subject} / {title}"))
                self._add_finding(added[-1])
                continue
            if recording and value.spec.is_live:
                save_any_capture(self.recorded / _file(recording, value.subject), value.capture)
            added += self._add_value(value, keeps_capture=False, suffix=f" / {title}")
        self.save()
        return Verdicts(added)


def _file(recording: str, label: str) -> str:
    return f"{recording}-{label.lower().replace(' ', '-')}.safetensors"
