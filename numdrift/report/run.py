"""One run: check the request, execute the notebooks, write the report, and work out the exit status."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numdrift.engines.lab import RUN_VARIABLE
from numdrift.inputs.model import read_model
from numdrift.inputs.parameters import Parameters
from numdrift.records.errors import InputError, suggestion
from numdrift.records.files import output_folder
from numdrift.records.results import Result, exit_status, load_result
from numdrift.report import pages
from numdrift.report.notebooks import Notebook, Outcome, execute, find_notebooks


@dataclass
class Run:
    out: Path
    outcomes: list[Outcome] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        refusals = dict.fromkeys(outcome.bad_input for outcome in self.outcomes if outcome.bad_input)
        return [*refusals] + [
            f"numdrift crashed in {o.notebook.name} ({o.crash}). The traceback is in {o.notebook.name}.ipynb."
            for o in self.outcomes
            if o.crash
        ]

    def exit_status(self, check: bool) -> int:
        verdicts = {finding.verdict for result in self.results for finding in result.findings}
        if any(outcome.crash for outcome in self.outcomes):
            return 3
        return exit_status(verdicts, check, bool(self.problems) or any(r.failed_engines for r in self.results))


def run_notebooks(names: list[str], parameters: dict[str, Any], gallery: str = "") -> Run:
    notebooks = find_notebooks(names)
    _refuse_early(notebooks, parameters)
    run = Run(output_folder(str(parameters.get("out") or "")))
    os.environ[RUN_VARIABLE] = uuid.uuid4().hex
    try:
        for notebook in notebooks:
            _run_one(run, notebook, parameters)
    finally:
        del os.environ[RUN_VARIABLE]
    if gallery:
        folder = output_folder(gallery)
        for figure in (run.out / figure for result in run.results for figure in result.figures):
            with contextlib.suppress(shutil.SameFileError):
                shutil.copy(figure, folder)
    return run


def _refuse_early(notebooks: list[Notebook], parameters: dict[str, Any]) -> None:
    """What is wrong for every notebook is said once, before any kernel starts."""
    known = {name for notebook in notebooks for name in notebook.parameter_names}
    for name in parameters.keys() - known:
        raise InputError(f"Unknown parameter `{name}`. {suggestion(name, known)}")
    common = Parameters.checked({name: value for name, value in parameters.items() if name in Parameters.model_fields})
    common.specs((), ())
    common.read_texts()
    if "model" in parameters:
        read_model(common.model, common.revision)


def _run_one(run: Run, notebook: Notebook, parameters: dict[str, Any]) -> None:
    path = run.out / f"{notebook.name}.json"
    before = path.stat().st_mtime_ns if path.exists() else None
    own = {name: value for name, value in parameters.items() if name in notebook.parameter_names}
    run.outcomes.append(execute(notebook, {**own, "out": str(run.out)}, run.out))
    if path.exists() and path.stat().st_mtime_ns != before:  # an earlier run's result is not this run's
        run.results.append(load_result(path))
    pages.write_notebook_page(run.out, notebook.name)
    pages.write_report(run.out, run.results, run.problems)
