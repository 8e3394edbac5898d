"""index.html, issue.md and the notebooks as pages. None of them loads anything from the network."""

from __future__ import annotations

import base64
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

import numdrift
from numdrift.records.files import REPRO_HEADER, inside, write_atomically
from numdrift.records.inputs import LEFT_OUT
from numdrift.records.results import Result
from numdrift.records.wording import excerpt, markdown, size
from numdrift.report.public import PublicView, public_problems

COMMENT_LIMIT = 65_536  # characters in a GitHub comment


def _render(template: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=jinja2.select_autoescape(["html"]),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        md=lambda value: markdown(str(value)),
        md_link=quote,
        brief=lambda value: excerpt(str(value), 600),
        setup=_setup_line,
        size=size,
    )
    return templates.get_template(template).render(**values, left_out=LEFT_OUT)


def _setup_line(environment: dict[str, Any]) -> str:
    parts = [f"{name} {version}" for name, version in environment.get("versions", {}).items()]
    parts += [str(environment[key]) for key in ("build", "gpu", "cpu") if environment.get(key)]
    parts += [f"{key}={value!r}" for key, value in environment.get("settings", {}).items() if value not in (None, {})]
    return ", ".join(parts)


def _overall(results: list[Result]) -> dict[str, Any]:
    """The findings that a reader must see first. Case studies count only where they are all there is."""
    own = [result for result in results if not result.is_case] or results
    pairs = [(result, finding) for result in own for finding in result.findings]
    notable = [pair for pair in pairs if pair[1].verdict in ("defect", "inconclusive")]
    notable.sort(key=lambda pair: (pair[1].verdict, not any(c.evidence == "confirmed" for c in pair[1].causes)))
    return {"own": own, "notable": notable, "judged": sum(finding.verdict != "not-run" for _, finding in pairs)}


def issue_text(results: list[Result], problems: list[str]) -> str:
    """Long lists are thinned until it fits a GitHub comment."""
    overall = _overall(results)
    for most in (None, 20, 8, 3, 1):
        issue = _render(
            "issue.md", **overall, results=overall["own"], problems=problems, most=most, version=numdrift.__version__
        )
        issue += "\n\n(Shortened to fit a GitHub comment; the JSON results have the rest.)\n" if most else "\n"
        if len(issue.encode(errors="replace")) <= COMMENT_LIMIT:
            return issue
    return issue.encode(errors="replace")[: COMMENT_LIMIT - 1].decode(errors="ignore").rpartition("\n")[0] + "\n"


def write_report(out: Path, results: list[Result], problems: list[str]) -> None:
    figures = {path: inside(out, path) for result in results for path in result.figures}
    images = {path: base64.b64encode(file.read_bytes()).decode() for path, file in figures.items() if file.is_file()}
    overall = _overall(results)
    write_atomically(
        out / "index.html", _render("index.html", **overall, results=results, problems=problems, images=images)
    )
    views = [PublicView(result) for result in overall["own"]]
    write_atomically(out / "issue.md", issue_text([view.result for view in views], public_problems(problems, views)))
    scripts = [finding.metrics["repro"] for _, finding in overall["notable"] if "repro" in finding.metrics]
    first = out / "repro.py"
    if not first.exists() or first.read_bytes().startswith(REPRO_HEADER.encode()):  # another one is the user's
        first.unlink(missing_ok=True)
        if scripts and (out / scripts[0]).is_file():
            write_atomically(first, inside(out, scripts[0]).read_bytes())


def write_overview(out: Path, rows: list[dict[str, Any]]) -> None:
    write_atomically(out / "index.html", _render("overview.html", rows=rows))


def write_notebook_page(out: Path, name: str) -> None:
    from nbconvert import HTMLExporter

    executed = out / f"{name}.ipynb"
    if executed.exists() and executed.stat().st_size:
        exporter = HTMLExporter(template_name="basic", exclude_input=True, exclude_output_prompt=True)
        exporter.exclude_anchor_links = True
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            body, _ = exporter.from_filename(str(executed))
        write_atomically(out / f"{name}.html", _render("notebook.html", title=name, body=body))
