"""A cause is an edit of the reference's recipe, and a hypothesis is a few edits together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numdrift.protocol.recipe import Recipe
from numdrift.records.sentences import Sentence

ADDED_UP = {"text_edits", "config"}  # fields that several edits can add to
ROUNDING_FIELDS = {"kv_cache", "logits_in", "logits_rounded", "weights"}
WIDE_GRID = (0.01, 0.1, 0.4, 0.8, 1.25, 2.5, 10, 100)


@dataclass(frozen=True)
class Edit:
    """Two edits are equal if they have the same cause and change the recipe alike."""

    cause: str
    changes: tuple[tuple[str, Any], ...]
    action: Sentence = field(compare=False)  # completes "The engine ..."
    label: Sentence = field(compare=False)  # a short form for a figure's axis; never holds the user's text
    slot: str = field(compare=False)  # a hypothesis holds one edit for each slot
    by_row: tuple[str, tuple[Any, ...]] | None = None  # a field whose value differs from input to input
    only: frozenset[int] | None = None  # the rows that it applies to; None: all
    names: tuple[str, ...] = field(default=(), compare=False)  # the model's own fields, values and modules in `action`
    remedy: Sentence | None = field(default=None, compare=False)  # where its cause's usual one does not fit
    declared_in: str = field(default="", compare=False)  # the model's own file, if that asks for this
    provable: bool = field(default=True, compare=False)  # False: it can reproduce the error without naming it
    looks_like: Sentence | None = field(default=None, compare=False)  # what half precision cannot tell it from
    is_guess: bool = field(default=False, compare=False)  # one of so many that some will lower any error
    is_fitted: bool = field(default=False, compare=False)  # the engine's outputs chose its value
    number: Number | None = field(default=None, compare=False)  # what it was fitted from

    @property
    def fields(self) -> set[str]:
        names = {name for name, _ in self.changes}
        return names | {self.by_row[0]} if self.by_row else names

    @property
    def rounds(self) -> bool:
        """Then a few values near the middle go the other way in the engine, and no replay matches exactly."""
        return bool(self.fields & ROUNDING_FIELDS) or (self.cause == "precision" and "rewired" in self.fields)

    def clashes_with(self, other: Edit) -> bool:
        return self.slot == other.slot or bool((self.fields & other.fields) - ADDED_UP)

    def is_related_to(self, other: Edit) -> bool:
        """Whether both are about one field or module, or one is about a part of the other's."""
        own, others = f"{self.slot}.", f"{other.slot}."
        return own.startswith(others) or others.startswith(own)


Hypothesis = tuple[Edit, ...]


@dataclass(frozen=True)
class Number:
    """A positive number that an engine may have got wrong. `edit` gives the change that sets it."""

    own: float
    edit: Callable[[float], Edit]
    grid: Sequence[float] = WIDE_GRID  # as multiples of the model's own value
    whole: bool = False
    guesses: Sequence[float] = ()


def edit(
    cause: str,
    action: Sentence,
    *,
    label: Sentence | None = None,
    slot: str = "",
    by_row: tuple[str, Iterable[Any]] | None = None,
    names: tuple[str, ...] = (),
    remedy: Sentence | None = None,
    declared_in: str = "",
    provable: bool = True,
    looks_like: Sentence | None = None,
    is_fitted: bool = False,
    **changes: Any,
) -> Edit:
    """`changes` are fields of `Recipe`."""
    return Edit(
        cause,
        tuple(sorted(changes.items())),
        action,
        label or action,
        slot or cause,
        by_row=(by_row[0], tuple(by_row[1])) if by_row else None,
        names=names,
        remedy=remedy,
        declared_in=declared_in,
        provable=provable,
        looks_like=looks_like,
        is_fitted=is_fitted,
    )


def with_edit(hypothesis: Hypothesis, new: Edit) -> Hypothesis:
    return (*(old for old in hypothesis if not old.clashes_with(new)), new)


def without(hypothesis: Hypothesis, dropped: Edit) -> Hypothesis:
    return tuple(old for old in hypothesis if old != dropped)


def differs_by_row(hypothesis: Hypothesis) -> bool:
    return any(item.by_row or item.only is not None for item in hypothesis)


def edited(recipe: Recipe, hypothesis: Hypothesis, row: int | None = None) -> Recipe:
    """The recipe for one row, or with `row` None the part that all rows share."""
    changes: dict[str, Any] = {}
    for item in hypothesis:
        if item.only is not None and row not in item.only:
            continue
        for name, value in item.changes:
            changes[name] = (*changes.get(name, ()), *value) if name in ADDED_UP else value
        if item.by_row and row is not None:
            name, values = item.by_row
            changes[name] = values[row]
    return replace(recipe, **changes) if changes else recipe
