"""Many reports, each made by a process of its own, and one page over them."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tabulate import tabulate

from numdrift.batch.resuming import Installations
from numdrift.batch.sweep_file import Job, SweepPlan
from numdrift.batch.sweep_ray import on_ray
from numdrift.batch.terminal import inputs_lines
from numdrift.records.errors import InputError
from numdrift.records.files import output_folder, write_json
from numdrift.records.results import exit_status
from numdrift.report import pages
from numdrift.report.folder import Journal, claim_files, shown_in
from numdrift.report.summary import summarize

LOG = "run.log"


def run_job(notebooks: list[str], parameters: dict[str, Any], folder: Path) -> int:
    """The exit status of one `numdrift run`, which ends with this process."""
    file = folder / "parameters.yaml"
    write_json(file, parameters)
    command = [sys.executable, "-m", "numdrift", "run", *notebooks, "-f", str(file), "--out", str(folder)]
    env = {**os.environ, "NUMDRIFT_PARENT": str(os.getpid())}
    with (folder / LOG).open("w") as log:
        return subprocess.run(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log).returncode


def _locally(jobs: list[Job], out: Path) -> Iterator[tuple[Job, int]]:
    for job in jobs:
        print(f"{' | '.join(job.title)}: running; see {out / job.name / LOG}", file=sys.stderr, flush=True)
        yield job, run_job(job.notebooks, job.parameters, out / job.name)


def _row(job: Job, out: Path, status: int | None) -> dict[str, Any]:
    folder, problem = out / job.name, ""
    log = (folder / LOG).read_text(errors="replace") if status and (folder / LOG).exists() else ""
    has_report = status == 0 or "\nReport: " in log  # what a refused job's folder holds is from an earlier sweep
    results = []
    with contextlib.suppress(InputError):  # no notebook got as far as a result
        results = shown_in(folder).results if has_report else []
    if status:
        lines = log.splitlines()
        problem = next((line for line in reversed(lines) if line.startswith("numdrift: ")), "").removeprefix(
            "numdrift: "
        )
        problem = problem or ("An engine could not run." if status == 2 else f"It ended with status {status}.")
    findings = [finding for result in results if not result.is_case for finding in result.findings]
    return {
        "job": job,
        "status": status,
        "problem": problem,
        "findings": findings,
        "results": results,
        "inputs": inputs_lines([result for result in results if not result.is_case]),
        "has_report": has_report,
    }


def _left_out(row: dict[str, Any]) -> str:
    return summarize(row["results"], []).not_judged


def run_sweep(sweep: SweepPlan, ray_address: str | None, check: bool) -> int:
    out = output_folder(sweep.out)
    with Journal(out, "sweep") as journal:
        claim_files(journal.path.parent, ["index.html"])
        installations = Installations(are_here=not ray_address)
        work = {job.name: f"{job.name} {installations.stamp(job.parameters)}" for job in sweep.jobs}
        statuses = {name: 0 for name in work if work[name] in journal.done and (out / name / "index.html").exists()}
        if statuses:
            print(
                f"Resuming: {len(statuses)} of {len(sweep.jobs)} reports are kept from the unfinished sweep."
                f" {journal.how_to_start_afresh}",
                file=sys.stderr,
            )
        rows = {job.name: _row(job, out, statuses.get(job.name)) for job in sweep.jobs}
        pages.write_overview(out, list(rows.values()))
        waiting = [job for job in sweep.jobs if job.name not in statuses]
        finished = on_ray(waiting, out, ray_address, run_job) if ray_address else _locally(waiting, out)
        for job, status in finished:
            rows[job.name] = _row(job, out, status)
            pages.write_overview(out, list(rows.values()))
            if not status:
                journal.note_done(work[job.name])
        if not any(row["status"] for row in rows.values()):
            journal.finish()
    table = [
        [*row["job"].title, ", ".join(sorted({f.verdict for f in row["findings"]})), row["problem"] or _left_out(row)]
        for row in rows.values()
    ]
    print(tabulate(table, ["model", "engines", "texts", "verdicts", "problem"], maxcolwidths=40, disable_numparse=True))
    for line in dict.fromkeys(line for row in rows.values() for line in row["inputs"]):
        print(line)
    print(f"Overview: {out / 'index.html'}")
    if any(row["status"] not in (0, 2) for row in rows.values()):
        return 3
    statuses = {name: exit_status(row["findings"], check, bool(row["status"])) for name, row in rows.items()}
    return 1 if 1 in statuses.values() else max(statuses.values())
