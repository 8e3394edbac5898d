"""The templates of the report's pages."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup, escape

from numdrift.protocol.inputs import Input
from numdrift.records.wording import count, excerpt, listing, markdown, size, times


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=jinja2.select_autoescape(["html"]),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        md=lambda value: markdown(str(value)),
        brief=_brief,
        link=quote,
        with_code=_with_code,
        code=_code,
        fenced=_fenced,
        counted=count,
        listing=listing,
        size=size,
        times=times,
        zipped=zip,
    )
    return templates


def _brief(value: object) -> str:
    is_pair = isinstance(value, list) and len(value) == 2 and all(isinstance(side, str) for side in value)
    return excerpt(Input.from_json(value).in_one_string() if is_pair else str(value), 600)


def _with_code(text: str) -> Markup:
    """HTML in which paired backticks mark code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _code(value: object) -> str:
    """A Markdown code span that nothing in `value` can close."""
    text = excerpt(str(value), 2000)
    ticks = "`" * max([0, *map(len, re.findall("`+", text))]) + "`"
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _fenced(code: str, language: str) -> str:
    """A Markdown code block that nothing in `code` can close."""
    fence = "`" * max([2, *map(len, re.findall("`+", code))]) + "`"
    return f"{fence}{language}\n{code.strip()}\n{fence}"
