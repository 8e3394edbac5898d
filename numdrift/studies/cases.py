"""What the case studies share: recorded captures, and a report made of ordinary studies."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numdrift
from numdrift.inputs.pairs import read_pairs
from numdrift.inputs.parameters import NotebookParameters, Text
from numdrift.records.errors import InputError
from numdrift.records.files import bundled, output_folder, write_atomically
from numdrift.records.inputs import Inputs
from numdrift.records.results import Result, load_result
from numdrift.studies.study import Study, Verdicts

S = TypeVar("S", bound=Study)


class CaseParameters(NotebookParameters):
    record: bool = False


class RunningSumParameters(CaseParameters):
    pairs: Text = ""

    def check(self) -> None:
        if self.pairs and not self.record:
            raise InputError("Your own `pairs` must be embedded by the real release. Set `record` to true as well.")


class CaseStudy:
    """With `record`, the real releases run and `recorded/` gets what `data/cases/` holds."""

    def __init__(self, name: str, parameters: CaseParameters) -> None:
        self.name, self.parameters, self.out = name, parameters, output_folder(parameters.out)
        self.data = bundled("data") / "cases" / name
        self.recorded = self.out / "cases" / name / "recorded"
        self.result = Result(
            name, parameters.model_dump(), {"numdrift": numdrift.__version__, "engines": {}}, is_case=True
        )

    def study(self, kind: type[S], part: str, engines: dict[str, str], **values: Any) -> S:
        """An ordinary study of `engines`, given by label: live, or from their captures of this `part`."""
        specs: list[Any] = [f"{spec},label={label}" for label, spec in engines.items()]
        if not self.parameters.record:
            specs = [{"kind": "file", "path": self.data / self._file(part, label), "label": label} for label in engines]
        given = {"engines": specs, "seed": self.parameters.seed, "out": self.out / "cases" / self.name / part, **values}
        return kind(kind.parameter_class().checked(given))

    def study_again(self, kind: type[S], earlier: Study, label: str) -> S:
        """Another study of a capture that `earlier` has judged."""
        path = earlier.out / earlier.result.environment["engines"][label]["capture"]
        given = {"engines": [{"kind": "file", "path": path, "label": label}], "out": earlier.out.parent / kind.name}
        return kind(kind.parameter_class().checked(given))

    def sentences_of(self, pairs: str | Path) -> list[str]:
        return read_pairs(pairs).texts

    def _file(self, part: str, label: str) -> str:
        return f"{part}-{label.lower().replace(' ', '-')}.safetensors"

    def _keep(self, source: Path, name: str) -> None:
        write_atomically(self.recorded / name, source.read_bytes())

    def adopt(self, study: Study, title: str) -> Verdicts:
        """Take a finished study's findings into the case's result."""
        for label, engine in study.result.environment["engines"].items():
            if any(spec.is_live for spec in study.specs):
                self._keep(study.out / engine["capture"], self._file(study.out.name, label))
        return self._take(study.result, title)

    def inside(self, kind: type[Study], step: str, engines: dict[str, str], title: str) -> Verdicts:
        """A study that looks inside the engine cannot run on a capture, so its result is what was recorded."""
        if not self.parameters.record:
            result = load_result(self.data / f"{kind.name}.json")
            for finding in result.findings:
                finding.summary += f" (Result recorded on {result.environment['date']}.)"
            return self._take(result, title)
        study = self.study(kind, kind.name, engines)
        getattr(study, step)()
        study.result.parameters["out"] = ""
        study.save()
        self._keep(study.out / f"{kind.name}.json", f"{kind.name}.json")
        return self._take(study.result, title)

    def _take(self, result: Result, title: str) -> Verdicts:
        private = ("repro", "smallest_input")  # they belong to the part's own folder
        taken = [
            replace(
                f, subject=f"{f.subject} / {title}", metrics={k: v for k, v in f.metrics.items() if k not in private}
            )
            for f in result.findings
        ]
        subjects = {finding.subject for finding in taken}
        self.result.findings = [finding for finding in self.result.findings if finding.subject not in subjects] + taken
        for label, engine in result.environment["engines"].items():
            self.result.environment["engines"].setdefault(label, {k: v for k, v in engine.items() if k != "capture"})
        if (inputs := result.known_inputs()).model:  # the parts share a model, and differ in their texts
            self.result.inputs = Inputs(inputs.model, inputs.revision, inputs.commit, inputs.prompt, "capture")
        self.save()
        return Verdicts(taken, [], inputs.phrase())

    def save(self) -> None:
        self.result.save(self.out)
