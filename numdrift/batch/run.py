"""One run: check the request, execute the notebooks, write the report, and work out the exit status."""

from __future__ import annotations

import contextlib
import os
import sys
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numdrift.batch import replay
from numdrift.batch.kernel import Kernel, NotebookOutcome, code_for
from numdrift.batch.resuming import fingerprint, live_engines
from numdrift.engines.spec import marked_label
from numdrift.inputs.model import model_or_name, read_model
from numdrift.inputs.provenance import REPLAY_VARIABLE
from numdrift.notebook.captured import as_captured
from numdrift.notebook.definitions import Notebook, check_names, find_notebooks
from numdrift.notebook.parameters import ModelParameters, Parameters
from numdrift.protocol.devices import cards
from numdrift.records.errors import InputError
from numdrift.records.files import RUN_VARIABLE, digest, output_folder, write_atomically
from numdrift.records.results import Result, exit_status, load_result
from numdrift.records.sentences import OutsideText, Public, Sentence, say
from numdrift.records.wording import listing
from numdrift.report import pages
from numdrift.report.folder import Journal, claim_files
from numdrift.report.summary import never_used

TOUR_NOTE = "This was a short tour, on fewer texts, dtypes and cases. A notebook that you name runs in full."
Plan = dict[Notebook, dict[str, Any]]


@dataclass
class BatchRun:
    out: Path
    outcomes: list[NotebookOutcome] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    named: bool = False  # the user chose the notebooks
    is_tour: bool = False
    waiting: list[str] = field(default_factory=list)  # the notebooks that have not run to their end
    is_interrupted: bool = False

    @property
    def problems(self) -> list[Sentence]:
        refusals = dict.fromkeys(OutsideText(outcome.bad_input) for outcome in self.outcomes if outcome.bad_input)
        crashes = [
            say(
                "numdrift crashed in {name} ({crash}). The traceback is in {name}.ipynb.",
                name=Public(outcome.notebook.name),
                crash=OutsideText(outcome.crash),
            )
            for outcome in self.outcomes
            if outcome.crash
        ]
        return [*refusals, *self._unused_engines(), *self._unfinished(), *crashes]

    def _unfinished(self) -> list[Sentence]:
        """Every page says so until the end, since a run may be killed at any time."""
        if not self.waiting:
            return []
        state = say("was interrupted") if self.is_interrupted else say("was stopped, or is still going on")
        names = listing([Public(name) for name in self.waiting], len(self.waiting))
        return [say("The run {}. It has not finished {}.", state, names)]

    def _unused_engines(self) -> list[Sentence]:
        """In a run of all notebooks each engine suits only some, so there one notebook that uses it is enough."""
        own = [result for result in self.results if not result.is_case]
        if self.named:
            return [
                say("{} cannot use {}. Leave out the one or the other.", Public(result.notebook), marked_label(subject))
                for result in own
                for subject in result.unused_engines
            ]
        if self.waiting:
            return []
        return [
            say("No notebook can use {}. Their findings say why.", marked_label(subject)) for subject in never_used(own)
        ]

    def exit_status(self, check: bool) -> int:
        if any(outcome.crash for outcome in self.outcomes):
            return 3
        own = [result for result in self.results if not result.is_case]  # a case study is about someone else's bug
        findings = [finding for result in own for finding in result.findings]
        could_not_run = bool(self.problems) or any(result.failed_engines for result in own)
        return exit_status(findings, check and len(own) >= min(len(self.results), 1), could_not_run)


def run_notebooks(names: list[str], parameters: dict[str, Any], gallery: str = "") -> BatchRun:
    """`names` may include one shared zip or earlier report, whose captures then stand in for the engines."""
    known = [notebook.name for notebook in find_notebooks([], with_cases=True)]  # a folder may be named after one
    received = [name for name in names if name not in known and replay.is_report(name)]
    has_defaults = not parameters.keys() - {"out", "seed"}
    notebooks = find_notebooks([name for name in names if name not in received], with_cases=has_defaults)
    if parameters.get("against") and not names:  # the others would answer another question
        notebooks = [notebook for notebook in notebooks if "against" in notebook.parameter_names]
    if not names and _serves_scores(parameters):
        notebooks = [notebook for notebook in notebooks if notebook.judges_scores]
    plan = _plan(notebooks, parameters)
    _refuse_early(plan, parameters)
    run = BatchRun(output_folder(str(parameters.get("out") or "")), named=len(names) > len(received))
    if has_defaults and not names and not cards():
        plan = {notebook: {**notebook.on_tour, **parameters} for notebook in plan}
        run.is_tour = True
    if received:
        if len(received) > 1 or Path(received[0]).resolve() == run.out.resolve():
            raise InputError("Name one report to analyse again, and another folder as `out`.")
        wanted = [notebook.name for notebook in notebooks] if len(names) > 1 else []
        found = replay.replay_parameters(Path(received[0]), run.out, wanted)
        given = {"revision": "", **parameters} if "model" in parameters else parameters
        plan = {notebook: {**found[notebook.name], **given} for notebook in find_notebooks(list(found))}
    if any(notebook.path.parent.resolve() == run.out.resolve() for notebook in plan):
        raise InputError(f"{run.out} holds the notebooks themselves. Choose another `out`.")
    identity = digest([(notebook.name, fingerprint(values)) for notebook, values in plan.items()])
    first_code = code_for(next(iter(plan)), parameters, run.out)
    os.environ[RUN_VARIABLE] = uuid.uuid4().hex
    os.environ[REPLAY_VARIABLE] = "1" if received and "engines" not in parameters else ""
    try:
        with Journal(run.out, identity) as journal, Kernel(first_code) as kernel:
            written = [f"{notebook.name}.{suffix}" for notebook in plan for suffix in ("ipynb", "html", "json")]
            claim_files(run.out, ["index.html", "issue.md", *written])
            _run_all(run, plan, journal, kernel)
    finally:
        del os.environ[RUN_VARIABLE], os.environ[REPLAY_VARIABLE]
    if gallery and not run.is_interrupted:
        folder = output_folder(gallery)
        for figure in (run.out / figure for result in run.results for figure in result.figures):
            write_atomically(folder / figure.name, figure.read_bytes())
    return run


def _serves_scores(parameters: dict[str, Any]) -> bool:
    with contextlib.suppress(InputError):  # said when the parameters are checked
        return (
            "model" in parameters
            and read_model(str(parameters["model"]), str(parameters.get("revision", ""))).is_scorer
        )
    return False


def _plan(notebooks: list[Notebook], parameters: dict[str, Any]) -> Plan:
    """Where notebooks take a parameter in different forms, it goes to those whose form it has."""
    plan = {notebook: dict(parameters) for notebook in notebooks}
    for name, value in parameters.items():
        takers = [notebook for notebook in notebooks if name in notebook.parameter_names]
        unfit = [notebook for notebook in takers if not notebook.parameters.is_meant_for_it(name, value)]
        if unfit != takers:
            for notebook in unfit:
                del plan[notebook][name]
    return plan


def _refuse_early(plan: Plan, parameters: dict[str, Any]) -> None:
    """What is wrong for every notebook is said once, before any kernel starts."""
    check_names(list(plan), parameters)
    common = Parameters.checked({name: value for name, value in parameters.items() if name in Parameters.model_fields})
    specs = common.specs((), ())
    common.read_texts()
    checked = {notebook: notebook.parameters.checked(notebook.own(values)) for notebook, values in plan.items()}
    if "model" not in parameters or not any(notebook.loads_model for notebook in plan):
        return
    read = model_or_name if parameters.get("against") else read_model
    read(common.model, common.revision)
    if all(spec.is_live for spec in specs):
        return
    # Only here can a model that was typed be told from a notebook's default of the same name.
    for notebook, own in checked.items():
        if isinstance(own, ModelParameters):
            as_captured(own, notebook.capture_kind, notebook.takes_other_models)


def _kept_result(path: Path) -> Result | None:
    """An interrupted run's result, unless its model has changed: on the Hub, or in a folder that a capture names."""
    with contextlib.suppress(InputError):
        result = load_result(path)
        given, model = result.parameters, result.environment.get("model")
        if not model or model["identity"] == read_model(given["model"], given["revision"]).identity:
            return result
    return None


def _run_all(run: BatchRun, plan: Plan, journal: Journal, kernel: Kernel) -> None:
    run.waiting = [notebook.name for notebook in plan]
    try:
        for notebook, values in plan.items():
            pages.write_report(run.out, run.results, run.problems)
            _run_one(run, notebook, values, journal, kernel)
            run.waiting.remove(notebook.name)
        journal.finish()
    except KeyboardInterrupt:
        run.is_interrupted = True
    pages.write_report(run.out, run.results, run.problems)


def _run_one(run: BatchRun, notebook: Notebook, parameters: dict[str, Any], journal: Journal, kernel: Kernel) -> None:
    path = run.out / f"{notebook.name}.json"
    if notebook.name in journal.done and (kept := _kept_result(path)):
        run.results.append(kept)
        kept.notes.append(
            say(
                "{} was not run again: its result is from the interrupted run. {}",
                Public(notebook.name),
                journal.how_to_start_afresh,
            )
        )
        print(kept.notes[-1], file=sys.stderr)
        return
    for suffix in (".ipynb", ".html"):  # an earlier run's, which the report would link
        path.with_suffix(suffix).unlink(missing_ok=True)
    before = path.stat().st_mtime_ns if path.exists() else None
    try:
        outcome = kernel.execute(notebook, {**notebook.own(parameters), "out": str(run.out)}, run.out)
    finally:
        has_result = path.exists() and path.stat().st_mtime_ns != before  # an earlier run's result is not this run's
        if has_result:
            run.results.append(load_result(path))
    run.outcomes.append(outcome)
    is_whole = has_result and not (outcome.crash or outcome.bad_input or run.results[-1].failed_engines)
    if is_whole and not live_engines(notebook.own(parameters)):  # a live engine may have changed by the next run
        journal.note_done(notebook.name)
    try:
        pages.write_notebook_page(run.out, notebook.name)
    except Exception as error:  # the verdicts must still reach the user
        print(
            f"numdrift: {notebook.name}.html could not be written ({type(error).__name__}: {error}).", file=sys.stderr
        )
