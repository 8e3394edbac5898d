"""From a notebook's parameters to its Lab, its report and its inputs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from numdrift.engines import pool
from numdrift.engines.saved import require_file
from numdrift.inputs.sides import like
from numdrift.notebook.captured import as_captured, with_captured_texts
from numdrift.notebook.definitions import CASES, DEFINITIONS, Definition
from numdrift.notebook.inputs import NotebookInputs, described
from numdrift.notebook.parameters import Parameters
from numdrift.protocol.inputs import as_inputs
from numdrift.records.errors import InputError, suggestion
from numdrift.records.files import digest, output_folder
from numdrift.records.results import Finding, results_in
from numdrift.records.spec import DTYPES, EngineSpec, parse_spec, with_unique_subjects
from numdrift.report.case_report import CaseReport
from numdrift.report.report import Report

WIDEST_CELL = 500  # characters; pandas would cut a table's sentences off at 50
_last: dict[str, tuple[Path, str]] = {}  # by notebook, the folder that this kernel made, and its parameters


def start(name: str, namespace: Mapping[str, Any]) -> tuple[Any, Report, NotebookInputs]:
    """Check the parameters of the notebook `name`, which are in its `globals()`, before any engine starts.

    This begins a new run, and clears the variables that hold values of an earlier one.
    Returns the `Lab` (None where no model is needed), the `Report`, and the engines and texts to work on.
    """
    if name not in DEFINITIONS:
        raise InputError(f"There is no notebook `{name}`. {suggestion(name, DEFINITIONS)}")
    return start_with(name, DEFINITIONS[name].parameters.from_notebook(namespace, strict=True))


def start_with(name: str, parameters: Any) -> tuple[Any, Report, NotebookInputs]:
    definition = DEFINITIONS[name]
    if getattr(parameters, "url", ""):
        server = {"kind": "openai", "url": parameters.url}
        parameters = parameters.model_copy(update={"engines": [*parameters.engines, server]})
    parameters, notes = as_captured(parameters, definition.capture_kind, not definition.takes_other_models)
    specs, against = _with_baseline(_specs(definition, parameters), getattr(parameters, "against", ""))
    unsuited = {spec.subject: reason for spec in specs if (reason := definition.why_not(spec, against))}
    engines = [spec for spec in specs if spec.subject not in unsuited]
    for spec in specs:
        if spec.subject in unsuited:
            require_file(spec)
            require_file(against)
    parameters = with_captured_texts(parameters, engines, against)
    texts = parameters.read_texts() if isinstance(parameters, Parameters) else []
    folder = folder_for(name, parameters)
    warnings = []
    if texts and parameters.texts:
        origin = parameters.texts_origin()
        notes, warnings = notes + origin["notes"], origin["warnings"]
    pool.close_outdated()
    inputs = definition.prepare(
        NotebookInputs(
            parameters,
            engines,
            like(texts, as_inputs(texts)),
            folder,
            against=against,
            unsuited=unsuited,
            notes=notes,
            warnings=warnings,
        )
    )
    return inputs.lab, _report(definition, inputs), inputs


def _with_baseline(specs: list[EngineSpec], against: Any) -> tuple[list[EngineSpec], EngineSpec | None]:
    if not against:
        return specs, None
    *engines, baseline = with_unique_subjects([*specs, parse_spec(against)])
    return engines, baseline


def _specs(definition: Definition, parameters: Any) -> list[EngineSpec]:
    if not isinstance(parameters, Parameters):
        return with_unique_subjects([parse_spec(engine) for engine in parameters.engines])
    if not definition.default_dtypes:  # then `dtypes` has no effect
        parameters = parameters.model_copy(update={"dtypes": []})
    specs = parameters.specs(definition.default_engines, definition.default_dtypes)
    if getattr(parameters, "against", "") and not parameters.engines:  # the question is then about today's vLLM
        stated = parse_spec(parameters.against).get("dtype")
        specs = parameters.specs(("vllm",), (stated,) if stated in DTYPES else ())
    if getattr(parameters, "adapter", "") and not parameters.engines:  # named engines run as they are written
        return [spec.changed(adapter=parameters.adapter) for spec in specs]
    return specs


def _report(definition: Definition, inputs: NotebookInputs) -> Report:
    report, is_named = Report(inputs.folder, definition.name), inputs.is_asked_for
    _attach(report, inputs.parameters, inputs, inputs.lab)
    report.failures_count = is_named
    report.expect(inputs.engines)
    report.result.unused_engines = list(inputs.unsuited) if is_named else []
    if inputs.lab:
        report.use(inputs.lab.reference)
    report.result.inputs = described(report.result.known_inputs(), inputs, definition.capture_kind)
    report.add(*(Finding(subject, "not-run", reason) for subject, reason in inputs.unsuited.items()))
    report.note(*inputs.notes)
    report.warn(*inputs.warnings)
    return report


def _attach(report: Report, parameters: Any, *values: Any) -> None:
    """Make `report` the notebook's. In a live kernel, it and `values` belong to the run that has just begun."""
    report.guard, report.writes_pages = parameters.guard, bool(parameters.guard)
    report.result.parameters = parameters.model_dump()
    if parameters.guard:
        parameters.guard.adopt(report, *values)
    pd.set_option("display.max_colwidth", WIDEST_CELL)


def start_case(name: str, namespace: Mapping[str, Any]) -> tuple[CaseReport, Any]:
    """The report of the case study `name`, and its checked parameters."""
    parameters = CASES[name].from_notebook(namespace, strict=True)
    return case_report(name, parameters), parameters


def case_report(name: str, parameters: Any) -> CaseReport:
    report = CaseReport(folder_for(name, parameters), name, parameters.record)
    _attach(report, parameters)
    return report


def folder_for(name: str, parameters: Any) -> Path:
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
