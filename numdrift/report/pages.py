"""The report's pages. None of them loads anything from the network."""

from __future__ import annotations

import base64
import importlib
import warnings
from pathlib import Path
from typing import Any

from numdrift.records.files import REPRO_HEADER, inside, write_atomically
from numdrift.records.own_words import vocabulary
from numdrift.records.results import Result
from numdrift.report.issue import issue_text
from numdrift.report.rendering import render
from numdrift.report.ruled_out import ruled_out
from numdrift.report.summary import FLOOR, Summary, by_reason, summarize


def prepare() -> None:
    """The slow part of writing pages, which a run does while its first notebook works."""
    importlib.import_module("nbconvert")
    vocabulary()


def write_report(out: Path, results: list[Result], problems: list[str]) -> None:
    """Write index.html, issue.md and repro.py. `problems` say why the run did not finish."""
    summary = summarize(results, problems)
    figures = {path: inside(out, path) for result in results for path in result.figures}
    images = {path: base64.b64encode(file.read_bytes()).decode() for path, file in figures.items() if file.is_file()}
    files = {path.name for path in out.glob("*")}  # JupyterLab leaves no executed notebook here
    values = {"results": results, "images": images, "files": files, "floor": FLOOR, "by_reason": by_reason}
    write_atomically(out / "index.html", render("index.html", summary=summary, ruled_out=ruled_out, **values))
    write_atomically(out / "issue.md", issue_text(results, problems))
    _copy_first_script(out, summary)


def _copy_first_script(out: Path, summary: Summary) -> None:
    target = out / "repro.py"
    if target.exists() and not target.read_bytes().startswith(REPRO_HEADER.encode()):
        return  # it is the user's own
    target.unlink(missing_ok=True)
    findings = [check.finding for group in summary.defects for check in group.checks]
    script = next((finding.metrics["repro"] for finding in findings if finding.metrics.get("repro")), "")
    if script and (out / script).is_file():
        write_atomically(target, inside(out, script).read_bytes())


def write_overview(out: Path, rows: list[dict[str, Any]]) -> None:
    rows = [{**row, "summary": summarize(row["results"], [row["problem"]] if row["problem"] else [])} for row in rows]
    write_atomically(out / "index.html", render("overview.html", rows=rows, floor=FLOOR))


def write_notebook_page(out: Path, name: str) -> None:
    """The executed notebook without its code and its progress lines."""
    import nbformat
    from nbconvert import HTMLExporter

    executed = out / f"{name}.ipynb"
    if not (executed.exists() and executed.stat().st_size):
        return
    exporter = HTMLExporter(template_name="basic", exclude_input=True, exclude_output_prompt=True)
    exporter.exclude_anchor_links = True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        notebook = nbformat.read(executed, as_version=4)
        for cell in notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = [output for output in cell.outputs if output.output_type != "stream"]
        body, _ = exporter.from_notebook_node(notebook)
    write_atomically(out / f"{name}.html", render("notebook.html", title=name, body=body, floor=FLOOR))
