"""Results as they may be shown in public."""

from __future__ import annotations

import contextlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from numdrift.inputs.texts import read_texts
from numdrift.records import privacy
from numdrift.records.errors import InputError
from numdrift.records.files import inside
from numdrift.records.results import Result
from numdrift.studies.study import own_prompts


def users_texts(folder: Path, result: Result) -> list[str]:
    """The texts that the user gave, from the captures or else their file. The bundled ones are nobody's secret."""
    given = result.parameters.get("texts")
    if not isinstance(given, str) or not given:
        return list(given or [])
    captures = [engine["capture"] for engine in result.environment.get("engines", {}).values() if engine.get("capture")]
    for path in [*(inside(folder, capture) for capture in captures), Path(given)]:
        with contextlib.suppress(InputError):
            return read_texts(path, "" if path != Path(given) else result.parameters.get("column", ""))
    return []


def made_public(folder: Path, result: Result, keep_texts: bool = False) -> Result:
    content = asdict(result)
    parts: set[str] = set()
    if not keep_texts:
        if isinstance(content["parameters"].get("texts"), list):
            content["parameters"]["texts"] = privacy.LEFT_OUT
        for finding in content["findings"] if result.parameters.get("texts") or own_prompts(result.parameters) else []:
            finding["metrics"].pop("smallest_input", None)  # token ids give a text away too
        content["figures"] = [path for path in result.figures if path not in result.private_figures]
        content["captions"] = {path: result.captions.get(path, "") for path in content["figures"]}
        private = [*users_texts(folder, result), *own_prompts(result.parameters)]
        parts = privacy.quoted_parts(privacy.strings_in(content), private) if private else parts
        parts |= set(own_prompts(result.parameters))
    hosts = {match[2] for text in privacy.strings_in(result.parameters) for match in privacy.URL.finditer(text)}
    renamed: dict[str, str] = {}

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {clean(key): clean(item) for key, item in value.items()}
        if isinstance(value, list):
            return [clean(item) for item in value]
        if isinstance(value, str) and value not in renamed:
            new = privacy.scrubbed(privacy.without(value, parts), hosts)
            twins = (
                sum(other == new or other.startswith(f"{new} #") for other in renamed.values()) if new != value else 0
            )
            renamed[value] = f"{new} #{twins + 1}" if twins and new != privacy.LEFT_OUT else new
        return renamed[value] if isinstance(value, str) else value

    def fields(entry: dict[str, Any], fixed: tuple[str, ...]) -> dict[str, Any]:
        return {key: value if key in fixed else clean(value) for key, value in entry.items()}

    for group in ("findings", "controls"):
        content[group] = [fields(finding, ("verdict", "where")) for finding in content[group]]
    cleaned = fields(content, ("notebook", "figures", "private_figures", "findings", "controls"))
    return TypeAdapter(Result).validate_python(cleaned)
