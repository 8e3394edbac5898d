"""The report's HTML pages. None of them loads anything from the network."""

from __future__ import annotations

import base64
import functools
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import mistune
from markupsafe import Markup, escape

from numdrift.records.files import REPRO_HEADER, RUN_VARIABLE, inside, write_atomically
from numdrift.records.results import Result, load_result
from numdrift.records.sentences import Sentence
from numdrift.records.wording import count, listing
from numdrift.report.folder import write_manifest
from numdrift.report.issue import issue_text
from numdrift.report.summary import (
    FLOOR,
    Group,
    by_reason,
    control_figures,
    own_figures,
    ruled_out,
    short_names_in,
    summarize,
    title_of,
)

HEADING = re.compile(r"^(?=#{1,2} )", re.MULTILINE)
COLOUR = re.compile(r"\x1b\[[\d;]*m")
_html_of = mistune.create_markdown(escape=False, plugins=["table"])  # user text in outputs is escaped already


def write_report(out: Path, results: list[Result], problems: list[Sentence]) -> None:
    """Write index.html with its manifest, issue.md and repro.py. `problems` say why the run did not finish."""
    summary = summarize(results, problems)
    figures = {path: inside(out, path) for result in results for path in result.figures}
    images = {path: base64.b64encode(file.read_bytes()).decode() for path, file in figures.items() if file.is_file()}
    files = {path.name for path in out.glob("*")}  # JupyterLab leaves no executed notebook here
    issue, scripts = issue_text(results, problems), [_script_of(out, group) for group in summary.defects]
    page = _render(
        "index.html", summary=summary, results=results, images=images, files=files, issue=issue, scripts=scripts
    )
    write_atomically(out / "index.html", page)
    write_manifest(out, results, problems)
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
    write_atomically(out / "index.html", _render("overview.html", rows=rows))


def write_notebook_page(out: Path, name: str) -> None:
    """The executed notebook without its code and progress lines, and with the verdict first."""
    executed, stored = out / f"{name}.ipynb", out / f"{name}.json"
    if not (executed.exists() and executed.stat().st_size):
        return
    results = [load_result(stored)] if stored.exists() else []
    results = [result for result in results if result.environment.get("run") == os.environ.get(RUN_VARIABLE)]
    page = _render("notebook.html", summary=summarize(results, []), title=name, parts=_page_parts(executed))
    write_atomically(out / f"{name}.html", page)


@dataclass
class Section:
    heading: str
    parts: list[Markup] = field(default_factory=list)
    has_code: bool = False
    has_output: bool = False
    has_error: bool = False


def _output(output: dict[str, Any]) -> Markup:
    """Empty for a progress line."""
    if output["output_type"] == "error":
        return Markup('<pre class="problem">{}</pre>').format(COLOUR.sub("", "\n".join(output["traceback"])))
    data = {kind: "".join(value) for kind, value in output.get("data", {}).items()}
    plain = data.get("text/plain", "")
    if "image/png" in data:
        return Markup('<img src="data:image/png;base64,{}" alt="{}">').format(data["image/png"].strip(), plain)
    if "text/html" in data:
        return Markup(data["text/html"])
    if "text/markdown" in data:
        return Markup(_html_of(data["text/markdown"]))
    return Markup("<pre>{}</pre>").format(plain) if plain else Markup()


def _sections(cells: list[dict[str, Any]]) -> list[Section]:
    sections = [Section("")]
    for cell in cells:
        if cell["cell_type"] == "code":
            section, shown = sections[-1], list(filter(None, map(_output, cell["outputs"])))
            section.parts += shown
            section.has_code = section.has_code or "parameters" not in str(cell["metadata"].get("tags"))
            section.has_output = section.has_output or bool(shown)
            section.has_error = section.has_error or any(o["output_type"] == "error" for o in cell["outputs"])
        elif "papermill-error-cell-tag" not in cell["metadata"].get("tags", []):
            for text in filter(None, HEADING.split("".join(cell["source"]))):
                if HEADING.match(text):
                    sections.append(Section(text.partition("\n")[0].strip()))
                sections[-1].parts.append(Markup(_html_of(text)))
    return sections


def _page_parts(executed: Path) -> list[Markup]:
    """Pieces of HTML. A section whose cells show nothing is left out, with its explanation."""
    sections = _sections(json.loads(executed.read_bytes())["cells"])
    shown = [section for section in sections if section.has_output or not section.has_code]
    shown.sort(key=lambda section: (not section.has_error, section.heading != "## Verdict"))
    return [part for section in shown for part in section.parts]


def _render(template: str, **values: object) -> str:
    return _templates().get_template(template).render(**values)


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("numdrift.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(link=quote, with_code=_with_code, counted=count, listing=listing)
    templates.globals.update(
        floor=FLOOR,
        by_reason=by_reason,
        control_figures=control_figures,
        own_figures=own_figures,
        ruled_out=ruled_out,
        short_names_in=short_names_in,
        title_of=title_of,
    )
    return templates


def _with_code(text: str) -> Markup:
    """HTML in which paired backticks mark code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))
