"""The ways in which an engine's formula may differ from the model's: in one function, operand, order or number."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from numdrift.workers.locating import formulas
from numdrift.workers.locating.formulas import Tree, differences, names_in, replaced, replaced_once, subtrees, written
from numdrift.workers.locating.points import Point
from numdrift.workers.locating.scope import OWN
from numdrift.workers.locating.steps import ANGLES, ROTATIONS, Step, terms_before

UNKNOWN = "unknown"  # a number that is to be fitted
OPERAND = 2  # names, in a part that may be mistaken for another
SHOWN_DIGITS = 6
LONG_FORMULA = 100  # characters
INTERCHANGEABLE = (
    *(formulas.ARITHMETIC, formulas.COMPARISONS, formulas.ELEMENTWISE, formulas.REDUCTIONS, formulas.SOFTMAXES),
    *(formulas.HALVES, formulas.JOINS, formulas.HEADS),
)
OF_POSITIONS = {"position", "frequency", "pair"}


class Substitution(NamedTuple):
    """Of a step's form."""

    old: Tree
    new: Tree
    form: Tree

    def with_number(self, number: float) -> Substitution:
        return Substitution(self.old, *(replaced(tree, {UNKNOWN: number}) for tree in self[1:]))


class Rewrite(NamedTuple):
    formulas: dict[Point, Tree]
    cause: str
    words: str  # completes "The engine ..."; {} stands for the points' names


def changes_of(step: Step, operands: list[Tree]) -> Iterator[Substitution]:
    """`operands` may stand where the formula has a name."""
    parts = _distinct(step.form)
    for old in parts:
        others = (
            [] if isinstance(old, int) else [part for part in parts if _size(part) <= OPERAND or _size(old) > OPERAND]
        )
        for new in (*_near(old), *(operands if isinstance(old, str) else ()), *others):
            yield from _in_each_place(step.form, old, new)
    for one, other in itertools.combinations((part for part in parts if 0 < _size(part) <= OPERAND), 2):
        yield Substitution(step.form, *[replaced(step.form, {one: other, other: one})] * 2)
    for family in (formulas.HALVES, formulas.HEADS):
        calls = [part for part in parts if isinstance(part, tuple) and part[0] in family]
        for order in itertools.permutations(family) if calls else ():
            names = dict(zip(family, order))
            yield Substitution(step.form, *[replaced(step.form, {own: (names[own[0]], *own[1:]) for own in calls})] * 2)
    for name in (name.removesuffix("weight") for name in operands if isinstance(name, str) and name.endswith("weight")):
        leaves = {own: name + leaf for own in names_in(step.form) for leaf in ("weight", "bias") if own.endswith(leaf)}
        yield Substitution(step.form, *[replaced(step.form, leaves)] * 2)
    if step.kind == "rotary":
        tables = [part for part in parts if isinstance(part, tuple) and part[0] in ("cos", "sin")]
        for dtype in formulas.ROUNDINGS:
            yield Substitution(step.form, *[replaced(step.form, {own: (dtype, own) for own in tables})] * 2)
        yield from (Substitution(step.form, *[formulas.parsed(text.format(ANGLES[0]))] * 2) for text in ROTATIONS)


def _size(tree: Tree) -> int:
    """How many names it holds."""
    return sum(isinstance(part, str) for part in subtrees(tree))


def _distinct(tree: Tree) -> list[Tree]:
    return [part for _, part in dict.fromkeys((type(part), part) for part in subtrees(tree))]


def _in_each_place(form: Tree, old: Tree, new: Tree) -> Iterator[Substitution]:
    if new != old:
        forms = dict.fromkeys([replaced(form, {old: new}), *replaced_once(form, old, new)])
        yield from (Substitution(old, new, own) for own in forms)


def _near(old: Tree) -> Iterator[Tree]:
    if isinstance(old, (int, float)):
        yield from (type(old)(new) for new in (0, old + 1, old - 1, -old, 2 * old, old / 2))
        return
    yield from ((dtype, old) for dtype in formulas.ROUNDINGS)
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


def numbers_of(step: Step) -> Iterator[tuple[Substitution, float | None]]:
    """Changes that hold `UNKNOWN`, each with its value in the model. None stands for a limit that it has not."""
    for old in _distinct(step.form):
        options: list[tuple[Tree, float | None]] = []
        if isinstance(old, float):
            options = [(UNKNOWN, old)]
        elif not isinstance(old, int):
            options = [(("*", old, UNKNOWN), 1.0), (("+", old, UNKNOWN), 0.0)]
            if old in ("weight", "bias"):
                options.append((UNKNOWN, 1.0))
            if old == step.form or old[0] == "*" or old in ("x", "position"):
                limits = ("max(min(x, unknown), -unknown)", "min(x, unknown)", "unknown * tanh(x / unknown)")
                options += [(replaced(formulas.parsed(text), {"x": old}), None) for text in limits]
        for new, start in options:
            yield Substitution(old, new, replaced(step.form, {old: new})), start
            if isinstance(old, float):
                yield from (
                    (Substitution(old, new, form), start) for form in list(replaced_once(step.form, old, new))[1:4]
                )


def rewrite_of(steps: list[Step], change: Substitution) -> Rewrite:
    """The same change in each of these steps."""
    return Rewrite(
        {own.point: own.tree(change.form) for own in steps}, _cause(steps[0], change), _words(steps[0], change.form)
    )


def in_words(tree: Tree) -> str:
    """Of a step whose own formula is not known."""
    gloss = f", where `{OWN}` is the model's value" if OWN in names_in(tree) else ""
    return f"computes {{}} as `{written(tree, SHOWN_DIGITS)}`{gloss}"


def _words(step: Step, form: Tree) -> str:
    parts = list(dict.fromkeys(differences(step.form, form)))
    names = {"best": "chosen", "at": "shares", "hide": "scores"}
    short = {own: names[own[0]] for own in _calls(step.form) if own[0] in names} | {formulas.parsed(ANGLES[0]): "angle"}
    short = {own: name for own, name in short.items() if all(own != old for old, _ in parts)}

    def shown(tree: Tree, names: dict[Tree, str] = short) -> str:
        return f"`{written(replaced(tree, names), SHOWN_DIGITS)}`"

    what = "the rotary embedding of {}" if step.kind == "rotary" else "{}"
    if form == "x" and step.kind in ("rotary", "norm", "activation"):
        return f"skips {what}"
    if step.form == OWN:
        return in_words(form)
    if parts[0][0] == step.form or form in subtrees(step.form):
        return f"computes {what} as {shown(form)}, where the model has {shown(step.form)}"
    changes = ", and ".join(f"{shown(new)} where the model has {shown(old)}" for old, new in parts)
    if name := _name_of_a_number(step, parts[0][0]):
        changes += f" as {name}"
    if form != replaced(step.form, dict(parts)):
        changes += " (in one place)"
    is_short = len(shown(form, {})) <= LONG_FORMULA
    return f"computes {what} as {shown(form, {})}, with {changes}" if is_short else f"computes {what} with {changes}"


def _name_of_a_number(step: Step, old: Tree) -> str:
    if not isinstance(old, float):
        return ""
    if step.kind == "rotary" and any(own[:2] == ("**", old) for own in _calls(step.form)):
        return "its base (`rope_theta`)"
    return {"attention": "the scale of its scores", "norm": "its epsilon" if old < 1 else ""}.get(step.kind, "")


def _cause(step: Step, change: Substitution) -> str:
    old, new, _ = change
    names = set(names_in(old))
    if any(own[0] in formulas.ROUNDINGS for own in _calls(change.form)):
        return "precision"
    if step.kind in ("norm", "linear") and isinstance(change.form, str):
        return "missing-module"
    if step.kind == "rotary" and (names <= OF_POSITIONS or old == step.form):
        return "position-ids" if names <= OF_POSITIONS or change.form[0] != step.form[0] else "wiring"
    is_factor = isinstance(old, float) and any(own[0] == "*" and old in own[1:] for own in _calls(step.form))
    if is_factor or (isinstance(new, tuple) and new[:2] == ("*", old) and isinstance(new[2], float)):
        return "scale"
    if step.kind == "attention" and _of_mask(step.form) != _of_mask(change.form) and "value" in names_in(change.form):
        return "attention-mask"
    changed = set(names_in(step.form)) ^ set(names_in(change.form))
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


def rearrangements(names: dict[str, Point], steps: list[Step], with_cache: bool = False) -> Iterator[Rewrite]:
    """The slips of wiring that need no measurement to be guessed. `steps` has one for each point with a formula."""
    by_name = {step.point.name: step for step in steps}
    for step in steps:
        earlier = by_name.get(step.bound.get("x", ""))
        if earlier and {step.kind, earlier.kind} == {"norm", "rotary"} and not earlier.beside:
            inner = replaced(step.form, step.bound | {"x": earlier.bound["x"]})
            tree = replaced(earlier.form, earlier.bound | {"x": inner})
            order = "before" if step.kind == "norm" else "after"
            yield Rewrite({step.point: tree}, "wiring", f"normalizes {{}} {order} the rotary embedding")
        if step.kind == "attention" and (calls := [own for own in _calls(step.form) if own[0] == "grouped"]):
            tree = step.tree(replaced(step.form, {own: ("tiled", *own[1:]) for own in calls}))
            words = "serves the query heads by the key heads in turn (`repeat`), not in groups (`repeat_interleave`)"
            yield Rewrite({step.point: tree}, "wiring", words)
        if step.kind == "attention" and with_cache:
            yield from _from_another_cache(step)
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


def misapplied(names: dict[str, Point], steps: list[Step], point: Point) -> Iterator[Rewrite]:
    """One of the block's modules in place of those that should give the point, on any earlier value."""
    for step in (step for step in steps if step.kind == "norm" and step.point.width == point.width):
        for term in (own for own in terms_before(names, point, point.width) if isinstance(own, str)):
            words = f"computes {{}} by applying `{step.point.name}` to `{term}`"
            yield Rewrite({point: replaced(step.form, step.bound | {"x": term})}, "wiring", words)


def _from_another_cache(step: Step) -> Iterator[Rewrite]:
    """A decode step has its own key and value at hand, and reads those of earlier tokens."""
    is_own, is_earlier = formulas.parsed("distance == 0"), formulas.parsed("distance != 0")
    for changes in ({"key": "value"}, {"value": "key"}, {"key": "value", "value": "key"}):
        scores = next(own for own in _calls(step.form) if own[0] == "dot")
        both = ("+", ("*", scores, is_own), ("*", replaced(scores, changes), is_earlier))
        _, shares, values = replaced(step.form, {scores: both})
        tree = (
            "+",
            ("mix", ("*", shares, is_own), values),
            ("mix", ("*", shares, is_earlier), replaced(values, changes)),
        )
        read = " and ".join(f"{new}s for their {old}s" for old, new in changes.items())
        yield Rewrite({step.point: step.tree(tree)}, "kv-cache", f"reads from its cache the earlier tokens' {read}")


def joined(rewrites: Iterable[Rewrite], across_stages: bool = False) -> list[Rewrite]:
    """Those with the same words are one slip in shared code, such as that for queries and for keys."""
    found: dict[str, Rewrite] = {}
    for own in rewrites:
        point, *others = own.formulas
        key = own.words if across_stages else repr(own) if others else f"{point.stage} {own.words}"
        found[key] = own._replace(formulas=found.get(key, own).formulas | own.formulas)
    return list(found.values())
