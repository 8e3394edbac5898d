"""From a notebook's parameters to its Lab, its report and its inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from numdrift.engines import pool
from numdrift.engines.kinds.file import require_file
from numdrift.engines.spec import EngineSpec, with_unique_subjects
from numdrift.inputs.text_columns import like
from numdrift.lab import Lab
from numdrift.notebook.captured import as_captured, with_captured_texts
from numdrift.notebook.definitions import Notebook, find_notebooks
from numdrift.notebook.inputs import NotebookInputs, described
from numdrift.notebook.parameters import (
    AdapterParameters,
    CaseParameters,
    ModelParameters,
    NotebookParameters,
    Parameters,
    RecordedCaseParameters,
)
from numdrift.protocol.inputs import Input, as_inputs
from numdrift.records.errors import InputError
from numdrift.records.files import digest, output_folder
from numdrift.records.results import Finding, results_in
from numdrift.records.sentences import say
from numdrift.report.report import CaseReport, Report

WIDEST_CELL = 500  # characters; pandas would cut a table's sentences off at 50
_last: dict[str, tuple[Path, str]] = {}  # by notebook, the folder that this kernel made, and its parameters


def start(name: str, namespace: Mapping[str, Any]) -> tuple[Lab | None, Report, NotebookInputs[Any]]:
    """Check the parameters of the notebook `name`, which are in its `globals()`, before any engine starts.

    This begins a new run, and clears the variables that hold values of an earlier one.
    Returns the `Lab` (None where no model is needed), the `Report`, and the engines and texts to work on.
    """
    (notebook,) = find_notebooks([name])
    parameters = notebook.parameters.from_notebook(namespace)
    if not isinstance(parameters, ModelParameters):
        raise InputError(f"`{name}` is a case study. Begin it with `start_case`.")
    inputs = _gathered(notebook, parameters)
    pool.close_outdated()
    inputs = notebook.prepare(inputs)
    return inputs.lab, _report(notebook, inputs), inputs


def start_case(name: str, namespace: Mapping[str, Any]) -> tuple[CaseReport, CaseParameters]:
    """The report of the case study `name`, and its checked parameters."""
    (notebook,) = find_notebooks([name])
    parameters = notebook.parameters.from_notebook(namespace)
    if not isinstance(parameters, CaseParameters):
        raise InputError(f"`{name}` is no case study. Begin it with `start`.")
    records = isinstance(parameters, RecordedCaseParameters) and parameters.record
    report = CaseReport(_folder_for(notebook.name, parameters), notebook.name, records)
    _attach(report, parameters)
    return report, parameters


def _gathered(notebook: Notebook, parameters: ModelParameters) -> NotebookInputs[ModelParameters]:
    """The engines and the texts that the parameters name, before the notebook has chosen among them."""
    parameters, notes = as_captured(parameters.spelt_out(), notebook.capture_kind, notebook.takes_other_models)
    specs, against = _specs(notebook, parameters)
    engines, unsuited = [], {}
    for spec in specs:
        if reason := notebook.why_not(spec, against):
            require_file(spec)  # a missing file is to be called missing, and not unsuited
            require_file(against)
            unsuited[spec.subject] = reason
        else:
            engines.append(spec)
    parameters = with_captured_texts(parameters, engines, against)
    texts, warnings = [], []
    if isinstance(parameters, Parameters):
        texts = parameters.read_texts()
        if parameters.texts:
            origin = parameters.texts_origin()
            notes, warnings = notes + origin["notes"], origin["warnings"]
    inputs = NotebookInputs(
        parameters,
        engines,
        like(texts, as_inputs(texts)),
        _folder_for(notebook.name, parameters),
        against=against,
        unsuited=unsuited,
        notes=notes,
        warnings=warnings,
    )
    if notebook.takes_conversations or not any(own.is_conversation for own in inputs.used):
        return inputs
    reason = say("The texts are conversations, which only a chat model's `logprob_parity` and `bisect` take.")
    return replace(inputs.without_engines(reason), used=[Input.of_text(own.in_one_string()) for own in inputs.used[:1]])


def _specs(notebook: Notebook, parameters: ModelParameters) -> tuple[list[EngineSpec], EngineSpec | None]:
    """The engines, and the one that they are compared with. Named engines run as they are written."""
    specs = parameters.specs(notebook.default_engines, notebook.default_dtypes)
    if isinstance(parameters, AdapterParameters) and parameters.adapter and not parameters.engines:
        specs = [spec.changed(adapter=parameters.adapter) for spec in specs]
    if not parameters.baseline:
        return specs, None
    *engines, baseline = with_unique_subjects([*specs, parameters.baseline])
    return engines, baseline


def _report(notebook: Notebook, inputs: NotebookInputs[ModelParameters]) -> Report:
    report = Report(inputs.folder, notebook.name)
    _attach(report, inputs.parameters, inputs, inputs.lab)
    report.failures_count = inputs.parameters.is_asked_for
    report.expect(inputs.engines)
    if inputs.parameters.is_asked_for:
        report.result.unused_engines = list(inputs.unsuited)
    if inputs.lab:
        report.use(inputs.lab.reference)
    report.result.inputs = described(report.result.known_inputs(), inputs, notebook.capture_kind)
    report.add(*(Finding(subject, "not-run", reason) for subject, reason in inputs.unsuited.items()))
    report.note(*inputs.notes)
    report.warn(*inputs.warnings)
    return report


def _attach(report: Report, parameters: NotebookParameters, *values: object) -> None:
    """Make `report` the notebook's. In a live kernel, it and `values` belong to the run that has just begun."""
    report.guard, report.writes_pages = parameters.guard, bool(parameters.guard)
    report.result.parameters = parameters.model_dump()
    if parameters.guard:
        parameters.guard.adopt(report, *values)
    pd.set_option("display.max_colwidth", WIDEST_CELL)


def _folder_for(name: str, parameters: NotebookParameters) -> Path:
    """Without `out`, a set-up that runs again keeps its folder, unless that holds verdicts on other parameters."""
    if parameters.out or not parameters.guard:
        return output_folder(parameters.out)
    (folder, earlier), given = _last.get(name, (None, "")), digest(parameters.model_dump())
    if not (folder and folder.is_dir()) or (given != earlier and _holds_verdicts(folder)):
        folder = output_folder("")
    _last[name] = folder, given
    return folder


def _holds_verdicts(folder: Path) -> bool:
    return any(finding.verdict != "not-run" for result in results_in(folder) for finding in result.findings)
