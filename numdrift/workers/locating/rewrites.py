"""The ways in which an engine's formula may differ from the model's: in one function, operand, order or number."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from numdrift.workers.locating import formulas
from numdrift.workers.locating.formulas import Tree, names_in, replaced, replaced_once, subtrees, written
from numdrift.workers.locating.points import Point
from numdrift.workers.locating.steps import ANGLES, ROTATIONS, Step, terms_before

UNKNOWN = "unknown"  # a number that is to be fitted
LONG_FORMULA = 100  # characters
INTERCHANGEABLE = (
    *(formulas.ARITHMETIC, formulas.COMPARISONS, formulas.ELEMENTWISE, formulas.REDUCTIONS, formulas.SOFTMAXES),
    *(formulas.HALVES, formulas.JOINS, formulas.HEADS),
)
OF_POSITIONS = {"position", "frequency", "pair"}
ABOUT = {"rotary": "the rotary embedding", "attention": "attention"}


class Change(NamedTuple):
    """Of a step's form."""

    old: Tree
    new: Tree
    form: Tree

    def with_number(self, number: float) -> Change:
        return Change(self.old, *(replaced(tree, {UNKNOWN: number}) for tree in self[1:]))


class Rewrite(NamedTuple):
    formulas: dict[Point, Tree]
    cause: str
    words: str  # completes "The engine ..."; {} stands for the points' names


def changes_of(step: Step, operands: list[Tree]) -> Iterator[Change]:
    """`operands` may stand where the formula has a name."""
    parts = _distinct(step.form)
    for old in parts:
        others = [part for part in parts if isinstance(part, (str, tuple))] if isinstance(old, (str, tuple)) else []
        for new in (*_near(old), *(operands if isinstance(old, str) else ()), *others):
            yield from _in_each_place(step.form, old, new)
    for one, other in itertools.combinations(names_in(step.form), 2):
        yield Change(step.form, *[replaced(step.form, {one: other, other: one})] * 2)
    for family in (formulas.HALVES, formulas.HEADS):
        calls = [part for part in parts if isinstance(part, tuple) and part[0] in family]
        for order in itertools.permutations(family) if calls else ():
            names = dict(zip(family, order))
            yield Change(step.form, *[replaced(step.form, {own: (names[own[0]], *own[1:]) for own in calls})] * 2)
    if step.kind == "rotary":
        yield from (Change(step.form, *[formulas.parsed(text.format(ANGLES[0]))] * 2) for text in ROTATIONS)


def _distinct(tree: Tree) -> list[Tree]:
    return [part for _, part in dict.fromkeys((type(part), part) for part in subtrees(tree))]


def _in_each_place(form: Tree, old: Tree, new: Tree) -> Iterator[Change]:
    if new != old:
        forms = dict.fromkeys([replaced(form, {old: new}), *replaced_once(form, old, new)])
        yield from (Change(old, new, own) for own in forms)


def _near(old: Tree) -> Iterator[Tree]:
    if isinstance(old, (int, float)):
        yield from (type(old)(new) for new in (0, old + 1, old - 1, -old, 2 * old, old / 2))
        return
    if isinstance(old, str):
        yield from (("negative", old), ("transposed", old))
        yield from ((symbol, old, 1) for symbol in "+-" if old in ("position", "distance"))
        return
    name, *arguments = old
    yield from arguments
    yield from ((other, *arguments) for family in INTERCHANGEABLE if name in family for other in family)
    yield from (("negative", old), (name, *arguments[::-1]))
    if len(arguments) == 1 and isinstance(inner := arguments[0], tuple) and len(inner) == 2:
        yield inner[0], (name, inner[1])


def numbers_of(step: Step) -> Iterator[tuple[Change, float | None]]:
    """Changes that hold `UNKNOWN`, each with its value in the model. None stands for a limit that it has not."""
    for old in _distinct(step.form):
        options: list[tuple[Tree, float | None]] = []
        if isinstance(old, float):
            options = [(UNKNOWN, old)]
        elif not isinstance(old, int):
            options = [(("*", old, UNKNOWN), 1.0), (("+", old, UNKNOWN), 0.0)]
            if old == step.form or old[0] == "*" or old == "x":
                limits = ("max(min(x, unknown), -unknown)", "min(x, unknown)", "unknown * tanh(x / unknown)")
                options += [(replaced(formulas.parsed(text), {"x": old}), None) for text in limits]
        for new, start in options:
            yield from ((change, start) for change in _in_each_place(step.form, old, new))


def rewrite_of(steps: list[Step], change: Change) -> Rewrite:
    """The same change in each of these steps."""
    step, (old, new, form) = steps[0], change
    shown = f"computes {{}} as `{written(form)}`"
    if old == step.form:
        words = f"{shown}, where the model has `{written(old)}`"
    elif len(written(form)) <= LONG_FORMULA:
        words = f"{shown}, with `{written(new)}` where the model has `{written(old)}`"
    else:
        where = "" if form == replaced(step.form, {old: new}) else "in one place "
        about = f"{ABOUT[step.kind]} of " if step.kind == "rotary" else ""
        words = f"computes {about}{{}} with `{written(new)}` {where}where the model has `{written(old)}`"
    return Rewrite({own.point: own.tree(form) for own in steps}, _cause(step, change), words)


def _cause(step: Step, change: Change) -> str:
    old, new, _ = change
    names = set(names_in(old))
    if step.kind == "rotary" and (names <= OF_POSITIONS or old == step.form):
        return "position-ids" if names <= OF_POSITIONS or change.form[0] != step.form[0] else "wiring"
    is_factor = isinstance(old, float) and any(own[0] == "*" and old in own[1:] for own in _calls(step.form))
    if is_factor or (isinstance(new, tuple) and new[:2] == ("*", old) and isinstance(new[2], float)):
        return "scale"
    if step.kind == "attention" and _of_mask(step.form) != _of_mask(change.form):
        return "attention-mask"
    changed = names ^ set(names_in(new)) if old != step.form or step.kind == "linear" else set()
    is_transposed = isinstance(new, tuple) and new[0] == "transposed"
    if is_transposed or (changed and all(name.endswith(("weight", "bias")) for name in changed)):
        return "weights"
    if step.kind == "experts" and names <= {"router"}:
        return "routing"
    is_function = step.kind == "experts" and isinstance(old, tuple) and old[0] in formulas.ELEMENTWISE
    return "activation" if is_function or (step.kind == "activation" and set(names_in(new)) <= {"x"}) else "wiring"


def _calls(tree: Tree) -> list[tuple]:
    return [part for part in subtrees(tree) if isinstance(part, tuple)]


def _of_mask(tree: Tree) -> list[Tree]:
    return [part[2] for part in _calls(tree) if part[0] == "hide"]


def rearrangements(names: dict[str, Point], steps: list[Step]) -> Iterator[Rewrite]:
    """The slips of wiring that need no measurement to be guessed. `steps` has one for each point with a formula."""
    by_name = {step.point.name: step for step in steps}
    for step in steps:
        earlier = by_name.get(step.bound.get("x", ""))
        if earlier and {step.kind, earlier.kind} == {"norm", "rotary"}:
            inner = replaced(step.form, step.bound | {"x": earlier.bound["x"]})
            tree = replaced(earlier.form, earlier.bound | {"x": inner})
            order = "before" if step.kind == "norm" else "after"
            yield Rewrite({step.point: tree}, "wiring", f"normalizes {{}} {order} the rotary embedding")
        if step.kind == "attention" and (calls := [own for own in _calls(step.form) if own[0] == "grouped"]):
            tree = step.tree(replaced(step.form, {own: ("tiled", *own[1:]) for own in calls}))
            words = "serves the query heads by the key heads in turn (`repeat`), not in groups (`repeat_interleave`)"
            yield Rewrite({step.point: tree}, "wiring", words)
        if step.point.is_stream or step.kind == "norm":
            terms = [own for own in terms_before(names, step.point, step.point.width) if isinstance(own, str)]
            streams = [name for name in terms if names[name].is_stream]
            sources = streams if step.kind == "norm" else [*streams, *(n for n in terms if names[n].kind == "norm")]
            for old, new in itertools.product(set(streams).intersection(names_in(step.tree())), sources):
                if new not in names_in(step.tree()):
                    words = f"computes {{}} from `{new}`, where the model takes `{old}`"
                    yield Rewrite({step.point: replaced(step.tree(), {old: new})}, "wiring", words)
    for one, other in itertools.combinations((step for step in steps if step.kind == "linear"), 2):
        if one.point.source is other.point.source and one.point.width == other.point.width:
            yield Rewrite({one.point: other.form, other.point: one.form}, "weights", "exchanges {}")


def joined(rewrites: list[Rewrite]) -> list[Rewrite]:
    """Those with the same words are one slip in shared code, such as that for queries and for keys."""
    found: dict[str, Rewrite] = {}
    for own in rewrites:
        key = own.words if len(own.formulas) == 1 else repr(own)
        found[key] = own._replace(formulas=found.get(key, own).formulas | own.formulas)
    return list(found.values())
