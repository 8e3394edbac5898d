"""From the facts about a defect to the text of a script. Outside text enters a script only as Python literals."""

from __future__ import annotations

import functools
import json
import keyword
import pprint
import re
from pathlib import Path
from typing import Any

import jinja2
import jinja2.nodes

from numdrift.engines.engine import Engine, Facts
from numdrift.engines.kinds import engine_named
from numdrift.engines.process import DEFAULT_ENVIRONMENT

SCRIPTS = Path(__file__).parent / "scripts"


def script_text(facts: Facts, whole: bool) -> str:
    """`whole` is the script that is saved to a file. The other form is the short one in issue.md."""
    template = _templates().get_template(f"{facts['template']}.py.jinja")
    return template.render({**facts, "whole": whole, "quiet": DEFAULT_ENVIRONMENT})


def has_part(engine: Engine, template: str) -> bool:
    """Whether the engine says how that script is to run it."""
    return any(macro.name == template for macro in _templates().parse(engine.script).find_all(jinja2.nodes.Macro))


def _part_of(kind: str) -> str:
    return (SCRIPTS / "engine.jinja").read_text("utf-8") + engine_named(kind).script


@functools.cache
def _templates() -> jinja2.Environment:
    engines = jinja2.PrefixLoader({"engine": jinja2.FunctionLoader(_part_of)})
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader([engines, jinja2.FileSystemLoader(SCRIPTS)]),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters.update(py=_literal, keywords=_keywords, logits=_logits, text=_text, texts=_texts, inputs=_inputs)
    templates.filters.update(parsed=json.loads)
    return templates


def _literal(value: Any) -> str:
    if isinstance(value, jinja2.Undefined):
        return str(value)  # raises, and names what is missing
    return pprint.pformat(value, width=110, compact=True, sort_dicts=False) if isinstance(value, list) else repr(value)


def _text(text: str | int, number: int = 0) -> str:
    if isinstance(text, str):
        return repr(text)
    sentence = repr(f"Text {number} stands in for the real one. ")
    return sentence if text == 1 else f"{sentence} * {int(text)}"


def _texts(texts: list[str | int]) -> str:
    items = [_text(text, number) for number, text in enumerate(texts)]
    return f"[{items[0]}]" if len(items) == 1 else "[\n" + "".join(f"    {item},\n" for item in items) + "]"


def _inputs(texts: list[Any], are_pairs: bool) -> str:
    """A pair is a list of its two texts."""
    if not are_pairs:
        return _texts(texts)
    return "[\n" + "".join(f"    ({_text(query)}, {_text(document, 1)}),\n" for query, document in texts) + "]"


def _keywords(arguments: dict[str, Any]) -> str:
    if all(name.isidentifier() and not keyword.iskeyword(name) for name in arguments):
        return ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return f"**{arguments!r}"


def _logits(values: list[Any]) -> str:
    """JSON stores -inf as null."""
    return re.sub(r"\bNone\b", "-inf", _literal(values))
