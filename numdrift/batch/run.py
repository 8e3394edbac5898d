"""One run: check the request, execute the notebooks, write the report, and work out the exit status."""

from __future__ import annotations

import contextlib
import os
import sys
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numdrift.batch import replay, tour
from numdrift.batch.kernel import Kernel, Outcome, code_for
from numdrift.batch.notebooks import Notebook, check_names, find_notebooks
from numdrift.batch.resuming import fingerprint, live_engines
from numdrift.inputs.model import model_or_name, read_model
from numdrift.inputs.provenance import REPLAY_VARIABLE
from numdrift.notebook.captured import as_captured
from numdrift.notebook.parameters import EmbeddingParameters, Parameters
from numdrift.protocol.devices import cards
from numdrift.records import logprob_captures
from numdrift.records.captures import EMBEDDINGS
from numdrift.records.errors import InputError
from numdrift.records.files import RUN_VARIABLE, digest, output_folder, write_atomically
from numdrift.records.results import Result, exit_status, load_result
from numdrift.records.wording import listing
from numdrift.report import pages
from numdrift.report.journal import Journal, claim_files
from numdrift.report.summary import never_used

FOR_SCORES = ("triage", "batch_effects", "layer_trace", "endpoint_profile", "bisect")
Plan = dict[Notebook, dict[str, Any]]


@dataclass
class Run:
    out: Path
    outcomes: list[Outcome] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    named: bool = False  # the user chose the notebooks
    is_tour: bool = False
    waiting: list[str] = field(default_factory=list)  # the notebooks that have not run to their end
    is_interrupted: bool = False

    @property
    def problems(self) -> list[str]:
        refusals = dict.fromkeys(outcome.bad_input for outcome in self.outcomes if outcome.bad_input)
        return [*refusals, *self._unused_engines(), *self._unfinished()] + [
            f"numdrift crashed in {o.notebook.name} ({o.crash}). The traceback is in {o.notebook.name}.ipynb."
            for o in self.outcomes
            if o.crash
        ]

    def _unfinished(self) -> list[str]:
        """Every page says so until the end, since a run may be killed at any time."""
        if not self.waiting:
            return []
        state = "was interrupted" if self.is_interrupted else "was stopped, or is still going on"
        return [f"The run {state}. It has not finished {listing(self.waiting, len(self.waiting))}."]

    def _unused_engines(self) -> list[str]:
        """In a run of all notebooks each engine suits only some, so there one notebook that uses it is enough."""
        own = [result for result in self.results if not result.is_case]
        if self.named:
            unused = [(result.notebook, subject) for result in own for subject in result.unused_engines]
            return [f"{notebook} cannot use {subject}. Leave out the one or the other." for notebook, subject in unused]
        subjects = [] if self.waiting else never_used(own)
        return [f"No notebook can use {subject}. Their findings say why." for subject in subjects]

    def exit_status(self, check: bool) -> int:
        if any(outcome.crash for outcome in self.outcomes):
            return 3
        own = [result for result in self.results if not result.is_case]  # a case study is about someone else's bug
        findings = [finding for result in own for finding in result.findings]
        could_not_run = bool(self.problems) or any(result.failed_engines for result in own)
        return exit_status(findings, check and len(own) >= min(len(self.results), 1), could_not_run)


def run_notebooks(names: list[str], parameters: dict[str, Any], gallery: str = "") -> Run:
    """`names` may include one shared zip or earlier report, whose captures then stand in for the engines."""
    known = [notebook.name for notebook in find_notebooks([], with_cases=True)]  # a folder may be named after one
    received = [name for name in names if name not in known and replay.is_report(name)]
    has_defaults = not parameters.keys() - {"out", "seed"}
    notebooks = find_notebooks([name for name in names if name not in received], with_cases=has_defaults)
    if parameters.get("against") and not names:  # the others would answer another question
        notebooks = [notebook for notebook in notebooks if "against" in notebook.parameter_names]
    if not names and _serves_scores(parameters):
        notebooks = [notebook for notebook in notebooks if notebook.name in FOR_SCORES]
    plan = _plan(notebooks, parameters)
    _refuse_early(plan, parameters)
    run = Run(output_folder(str(parameters.get("out") or "")), named=len(names) > len(received))
    if has_defaults and not names and not cards():
        plan = {notebook: tour.PARAMETERS.get(notebook.name, {}) | parameters for notebook in plan}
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
    first_code = code_for(next(iter(plan)).name, parameters, run.out)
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
    """`releases` is a range for `bisect` and a list for `remedies`. If both run, it goes to the one that it fits."""
    plan, names = dict.fromkeys(notebooks, parameters), {notebook.name for notebook in notebooks}
    unfit = "remedies" if ".." in str(parameters.get("releases")) else "bisect"
    for notebook in notebooks:
        if notebook.name == unfit and {"bisect", "remedies"} <= names:
            plan[notebook] = {name: value for name, value in parameters.items() if name != "releases"}
    return plan


def _refuse_early(plan: Plan, parameters: dict[str, Any]) -> None:
    """What is wrong for every notebook is said once, before any kernel starts."""
    notebooks = list(plan)
    check_names(notebooks, parameters)
    common = Parameters.checked({name: value for name, value in parameters.items() if name in Parameters.model_fields})
    specs = common.specs((), ())
    common.read_texts()
    for notebook in notebooks:
        if (own := notebook.own(plan[notebook])).keys() - Parameters.model_fields.keys():
            notebook.parameter_class().checked(own)
    # A server's name for its model need not be on the Hub.
    if "model" in parameters and any(notebook.name != "endpoint_profile" for notebook in notebooks):
        (model_or_name if parameters.get("against") else read_model)(common.model, common.revision)
        # Only here can a model that was typed be told from a notebook's default of the same name.
        for notebook in notebooks if any(not spec.is_live for spec in specs) else []:
            if issubclass(notebook.parameter_class(), EmbeddingParameters):
                as_captured(
                    notebook.parameter_class().checked(notebook.own(plan[notebook])),
                    EMBEDDINGS,
                    notebook.name != "reindex",
                )
            elif notebook.name == "logprob_parity":
                as_captured(common, logprob_captures.KIND)


def _kept_result(path: Path) -> Result | None:
    """An interrupted run's result, unless its model has changed: on the Hub, or in a folder that a capture names."""
    with contextlib.suppress(InputError):
        result = load_result(path)
        given, model = result.parameters, result.environment.get("model")
        if not model or model["identity"] == read_model(given["model"], given["revision"]).identity:
            return result
    return None


def _run_all(run: Run, plan: Plan, journal: Journal, kernel: Kernel) -> None:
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


def _run_one(run: Run, notebook: Notebook, parameters: dict[str, Any], journal: Journal, kernel: Kernel) -> None:
    path = run.out / f"{notebook.name}.json"
    if notebook.name in journal.done and (kept := _kept_result(path)):
        run.results.append(kept)
        kept.notes.append(
            f"{notebook.name} was not run again: its result is from the interrupted run. {journal.how_to_start_afresh}"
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
