"""An executed notebook as a page: without its code and progress lines, and with the verdict first."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mistune
from markupsafe import Markup

from numdrift.experiments.control import NO_CONTROL
from numdrift.report.figure_roles import PLACEHOLDER

HEADING = re.compile(r"^(?=#{1,2} )", re.MULTILINE)
COLOUR = re.compile(r"\x1b\[[\d;]*m")
SAY_NOTHING = ("Empty DataFrame", NO_CONTROL.outcome)
_html_of = mistune.create_markdown(escape=False, plugins=["table"])  # user text in outputs is escaped already


@dataclass
class Section:
    heading: str
    parts: list[Markup] = field(default_factory=list)
    has_code: bool = False
    has_output: bool = False
    has_error: bool = False


def _output(output: dict[str, Any]) -> Markup:
    """Empty for a progress line, or for a value that stands for nothing."""
    if output["output_type"] == "error":
        return Markup('<pre class="problem">{}</pre>').format(COLOUR.sub("", "\n".join(output["traceback"])))
    data = {kind: "".join(value) for kind, value in output.get("data", {}).items()}
    plain = data.get("text/plain", "")
    if plain.startswith(SAY_NOTHING) or plain.endswith(PLACEHOLDER):
        return Markup()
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


def page_parts(executed: Path) -> list[Markup]:
    """Pieces of HTML. A section whose cells show nothing is left out, with its explanation."""
    sections = _sections(json.loads(executed.read_bytes())["cells"])
    shown = [section for section in sections if section.has_output or not section.has_code]
    shown.sort(key=lambda section: (not section.has_error, section.heading != "## Verdict"))
    return [part for section in shown for part in section.parts]
