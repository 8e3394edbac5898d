"""index.html, issue.md and the notebooks as pages. None of them loads anything from the network."""

from __future__ import annotations

import base64
import warnings
from pathlib import Path
from typing import Any

import jinja2

from numdrift.records.files import write_atomically
from numdrift.records.results import Result
from numdrift.records.wording import markdown

COMMENT_LIMIT = 65_536  # characters in a GitHub comment


def _render(template: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=jinja2.select_autoescape(["html"]),
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters.update(md=lambda value: markdown(str(value)), setup=_setup_line)
    return templates.get_template(template).render(**values)


def _setup_line(environment: dict[str, Any]) -> str:
    parts = [f"{name} {version}" for name, version in environment.get("versions", {}).items()]
    parts += [str(environment[key]) for key in ("build", "gpu", "cpu") if environment.get(key)]
    parts += [f"{key}={value!r}" for key, value in environment.get("settings", {}).items() if value not in (None, {})]
    return ", ".join(parts)


def write_report(out: Path, results: list[Result], problems: list[str]) -> None:
    images = {path: base64.b64encode((out / path).read_bytes()).decode() for r in results for path in r.figures}
    write_atomically(out / "index.html", _render("index.html", results=results, problems=problems, images=images))
    issue = _render("issue.md", results=results, problems=problems)
    if len(issue) > COMMENT_LIMIT:
        ending = "\n\n(Cut to fit a GitHub comment; index.html has the rest.)\n"
        issue = issue[: COMMENT_LIMIT - len(ending)].rpartition("\n")[0] + ending
    write_atomically(out / "issue.md", issue)


def write_notebook_page(out: Path, name: str) -> None:
    from nbconvert import HTMLExporter

    executed = out / f"{name}.ipynb"
    if executed.exists():
        exporter = HTMLExporter(template_name="basic", exclude_input=True, exclude_output_prompt=True)
        exporter.exclude_anchor_links = True
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            body, _ = exporter.from_filename(str(executed))
        write_atomically(out / f"{name}.html", _render("notebook.html", title=name, body=body))
