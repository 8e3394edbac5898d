"""A cause is an edit of the reference recipe, and a hypothesis is a few of them together."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from numdrift.protocol.recipe import Recipe


@dataclass(frozen=True)
class Edit:
    cause: str
    changes: tuple[tuple[str, Any], ...]
    by_row: tuple[str, tuple[Any, ...]] | None  # a field whose value differs from text to text
    action: str = field(compare=False)  # completes "The engine ..."
    label: str = field(compare=False)  # a short form for a figure's axis; never holds the user's text
    slot: str = field(compare=False)  # a hypothesis holds one edit for each slot
    declared_in: str = field(default="", compare=False)  # the model's own file, if that asks for this
    provable: bool = field(default=True, compare=False)  # False: it can reproduce the error without naming it
    only: frozenset[int] | None = None  # the rows that it applies to; None: all
    names: tuple[str, ...] = field(default=(), compare=False)  # the model's own fields, values and modules in `action`
    remedy: str = field(default="", compare=False)  # where its cause's usual one does not fit
    is_fitted: bool = field(default=False, compare=False)  # its value is a guess that the engine's outputs chose


Hypothesis = tuple[Edit, ...]


def edit(
    cause: str,
    action: str,
    *,
    label: str = "",
    slot: str = "",
    by_row: tuple[str, Any] | None = None,
    declared_in: str = "",
    provable: bool = True,
    names: tuple[str, ...] = (),
    remedy: str = "",
    is_fitted: bool = False,
    **changes: Any,
) -> Edit:
    rows = (by_row[0], tuple(by_row[1])) if by_row else None
    fields = tuple(sorted(changes.items()))
    about = (action, label or action, slot or cause, declared_in, provable, None, names, remedy, is_fitted)
    return Edit(cause, fields, rows, *about)


def with_edit(hypothesis: Hypothesis, new: Edit) -> Hypothesis:
    return (*(old for old in hypothesis if old.slot != new.slot), new)


def without(hypothesis: Hypothesis, dropped: Edit) -> Hypothesis:
    return tuple(old for old in hypothesis if old != dropped)


def edited(recipe: Recipe, hypothesis: Hypothesis, row: int | None = None) -> Recipe:
    """The recipe for one row, or with `row` None the part that all rows share."""
    changes: dict[str, Any] = {}
    for item in hypothesis:
        if item.only is None or row in item.only:
            for name, value in item.changes:
                changes[name] = (*changes.get(name, ()), *value) if name in ("text_edits", "config") else value
            if item.by_row and row is not None:
                changes[item.by_row[0]] = item.by_row[1][row]
    return replace(recipe, **changes) if changes else recipe
