"""The report's pages. None of them loads anything from the network."""

from __future__ import annotations

import base64
import os
from pathlib import Path
from typing import Any

from numdrift.records.files import REPRO_HEADER, RUN_VARIABLE, inside, write_atomically
from numdrift.records.own_words import vocabulary
from numdrift.records.results import Result, load_result
from numdrift.report.figure_roles import control_figures, own_figures
from numdrift.report.issue import issue_text
from numdrift.report.notebook_page import page_parts
from numdrift.report.rendering import render
from numdrift.report.ruled_out import ruled_out
from numdrift.report.summary import FLOOR, Group, by_reason, summarize


def prepare() -> None:
    """The slow part of writing pages, which a run does while its first notebook works."""
    vocabulary()


def write_report(out: Path, results: list[Result], problems: list[str]) -> None:
    """Write index.html, issue.md and repro.py. `problems` say why the run did not finish."""
    summary = summarize(results, problems)
    figures = {path: inside(out, path) for result in results for path in result.figures}
    images = {path: base64.b64encode(file.read_bytes()).decode() for path, file in figures.items() if file.is_file()}
    files = {path.name for path in out.glob("*")}  # JupyterLab leaves no executed notebook here
    values = {"results": results, "images": images, "files": files, "floor": FLOOR, "by_reason": by_reason}
    issue, scripts = issue_text(results, problems), [_script_of(out, group) for group in summary.defects]
    values |= {"issue": issue, "scripts": scripts, "own_figures": own_figures, "control_figures": control_figures}
    write_atomically(out / "index.html", render("index.html", summary=summary, ruled_out=ruled_out, **values))
    write_atomically(out / "issue.md", issue)
    _copy_script(out, next(filter(None, scripts), ""))


def _script_of(out: Path, group: Group) -> str:
    """The text of a defect's first script; empty if it has none."""
    paths = [inside(out, name) for check in group.checks if (name := check.finding.metrics.get("repro"))]
    return next((path.read_text("utf-8") for path in paths if path.is_file()), "")


def _copy_script(out: Path, script: str) -> None:
    target = out / "repro.py"
    if target.exists() and not target.read_bytes().startswith(REPRO_HEADER.encode()):
        return  # it is the user's own
    target.unlink(missing_ok=True)
    if script:
        write_atomically(target, script)


def write_overview(out: Path, rows: list[dict[str, Any]]) -> None:
    rows = [{**row, "summary": summarize(row["results"], [row["problem"]] if row["problem"] else [])} for row in rows]
    write_atomically(out / "index.html", render("overview.html", rows=rows, floor=FLOOR))


def write_notebook_page(out: Path, name: str) -> None:
    executed, stored = out / f"{name}.ipynb", out / f"{name}.json"
    if not (executed.exists() and executed.stat().st_size):
        return
    results = [load_result(stored)] if stored.exists() else []
    results = [result for result in results if result.environment.get("run") == os.environ.get(RUN_VARIABLE)]
    values = {"title": name, "parts": page_parts(executed), "floor": FLOOR}
    page = render("notebook.html", summary=summarize(results, []), **values)
    write_atomically(out / f"{name}.html", page)
