"""OpenAI's batch files. The output comes in any order, and only `custom_id` ties a line to its texts."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from numdrift.records.errors import ContentError
from numdrift.records.wording import count, excerpt, listing

T = TypeVar("T")
GIVE_THE_INPUT = "Give the batch's input file with `--texts`"


def failure_of(line: dict[str, Any]) -> str:
    """What went wrong with a request; empty if nothing did."""
    response = line["response"] if isinstance(line.get("response"), dict) else {}
    body = response["body"] if isinstance(response.get("body"), dict) else response
    error, status = line.get("error") or body.get("error"), response.get("status_code", 200)
    if isinstance(error, dict):
        error = error["error"] if isinstance(error.get("error"), dict) else error  # vLLM wraps it once more
        error = ": ".join(str(error[name]) for name in ("code", "message") if error.get(name)) or error
    parts = [f"status {status}" if str(status) not in ("200", "200.0") else "", str(error or "")]
    if any(parts):
        return excerpt(", ".join(filter(None, parts)), 300)
    return "no response" if "response" in line and line["response"] is None else ""


def in_request_order(answers: Mapping[str, list[T]], custom_ids: list[str] | None) -> list[T]:
    """`custom_ids` are those of the texts. Without them, the answers' own must be numbered evenly."""
    if custom_ids is None:
        return [row for name in _by_number(list(answers)) for row in answers[name]]
    rows: list[T] = []
    for name, texts in itertools.groupby(custom_ids):
        if name not in answers:
            raise ContentError(
                f"it has no line with the `custom_id` {excerpt(name)}. Look in the batch's error file, then send that"
                " request again or remove it from the texts"
            )
        if len(answers[name]) != (sent := len(list(texts))):
            raise ContentError(
                f"the request {excerpt(name)} has {count(sent, 'text')} and {count(len(answers[name]), 'vector')}."
                f" {GIVE_THE_INPUT}"
            )
        rows += answers[name]
    return rows


def _by_number(names: list[str]) -> list[str]:
    if len(names) == 1:
        return names
    parts = [re.split(r"([0-9]{1,18})", name) for name in names]
    varying = [place for place, column in enumerate(zip(*parts)) if len(set(column)) > 1]
    if len({len(part) for part in parts}) == 1 and len(varying) == 1 and varying[0] % 2:
        numbered = sorted((int(part[varying[0]]), name) for part, name in zip(parts, names))
        steps = [after[0] - before[0] for before, after in itertools.pairwise(numbered)]
        if len(set(steps)) == 1 and steps[0]:
            return [name for _, name in numbered]
        before, after = (name for _, name in numbered[steps.index(max(steps)) :][:2])
        raise ContentError(
            f"its `custom_id` values skip from {excerpt(before)} to {excerpt(after)}, so a request may be missing."
            f" {GIVE_THE_INPUT}"
        )
    shown = listing([excerpt(name) for name in names], 2)
    raise ContentError(f"its `custom_id` values ({shown}) do not say which text each belongs to. {GIVE_THE_INPUT}")
