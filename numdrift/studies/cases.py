"""For copies of the earlier case notebooks."""

from __future__ import annotations

from pathlib import Path
from typing import Any, TypeVar

from numdrift.inputs.pairs import read_pairs
from numdrift.notebook.parameters import CaseParameters, RunningSumParameters
from numdrift.notebook.starting import case_report
from numdrift.records import runs
from numdrift.records.verdicts import Verdicts
from numdrift.studies.study import Study

__all__ = ["CaseParameters", "CaseStudy", "RunningSumParameters"]
S = TypeVar("S", bound=Study)


class CaseStudy:
    """Passes its calls on to a `CaseReport`."""

    def __init__(self, name: str, parameters: CaseParameters) -> None:
        self.name, self.parameters, self.report = name, parameters, case_report(name, parameters)
        self.out, self.data, self.result = self.report.out, self.report.data, self.report.result
        runs.mark(self, runs.runs_of(self.report))

    def study(self, kind: type[S], part: str, engines: dict[str, str], **values: Any) -> S:
        specs = [spec.written for spec in self.report.engines(engines, part)]
        given = {"engines": specs, "seed": self.parameters.seed, "out": self.report.folder / part, **values}
        return kind(kind.parameter_class().checked(given))

    def study_again(self, kind: type[S], earlier: Study, label: str) -> S:
        path = earlier.out / earlier.result.environment["engines"][label]["capture"]
        given = {"engines": [{"kind": "file", "path": path, "label": label}], "out": earlier.out.parent / kind.name}
        return kind(kind.parameter_class().checked(given))

    def sentences_of(self, pairs: str | Path) -> list[str]:
        return read_pairs(pairs).texts

    def adopt(self, study: Study, title: str) -> Verdicts:
        return self.report.add_step(title, study.values or study.result.findings, recording=study.out.name)

    def inside(self, kind: type[Study], step: str, engines: dict[str, str], title: str) -> Verdicts:
        study = self.study(kind, kind.name, engines)
        getattr(study, step)()
        return self.adopt(study, title)
