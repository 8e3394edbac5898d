"""A value carries the runs that it came from, so that a live kernel can tell when it has become outdated."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

ATTRIBUTE = "_numdrift_runs"


@dataclass(eq=False)
class Run:
    """A notebook's run from its set-up cell on, or within that, one measuring of one engine."""

    is_over: bool = False


def _own_values(value: Any) -> list[Any]:
    """numdrift's objects in `value`, which may be a list of them. A dict is left alone: there users keep things."""
    if isinstance(value, (list, tuple)):
        items = [item for part in value for item in (part if isinstance(part, (list, tuple)) else [part])]
    else:
        items = [value]
    return [item for item in items if is_own(item)]


def is_own(value: Any) -> bool:
    return str(type(value).__module__).startswith("numdrift.") and hasattr(value, "__dict__")


def runs_of(value: Any) -> set[Run]:
    return {run for own in _own_values(value) for run in vars(own).get(ATTRIBUTE, ())}


def mark(value: Any, runs: set[Run]) -> None:
    for own in _own_values(value) if runs else []:
        vars(own)[ATTRIBUTE] = runs_of(own) | runs  # most are frozen


def is_outdated(value: Any) -> bool:
    return any(run.is_over for run in runs_of(value))
