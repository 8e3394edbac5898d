"""Fits that need no formula of the step: the engine's value as a sum of others, scaled by slice, or rearranged."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator

import torch

from numdrift.workers.locating.formulas import ELEMENTWISE, Tree
from numdrift.workers.locating.matching import FEWEST_TOKENS, holds_columns, nearest_columns
from numdrift.workers.locating.points import Point
from numdrift.workers.locating.rewrites import Rewrite, in_words
from numdrift.workers.locating.scope import OWN

MOST_TERMS = 3
MOST_SLICES = 128
SHOWN_SLICES = 16
FURTHEST_TOKEN = 2


def roundings(number: float) -> Iterator[float]:
    """The roundest first."""
    return (float(f"{number:.{digits}g}") for digits in range(1, 10))


def _round(number: float, within: float) -> float:
    return next((own for own in (0.0, *roundings(number)) if abs(own - number) <= within), number)


def rewrites(point: Point, terms: dict[Tree, torch.Tensor], target: torch.Tensor, floor: float) -> Iterator[Rewrite]:
    """`terms` are the model's `OWN` value and earlier ones of its width. Each has a row for each token."""
    own, sizes = terms[OWN], target.norm(dim=1, keepdim=True).clamp(min=1e-30)
    functions = {(name, OWN): function(own) for name, function in ELEMENTWISE.items()}
    usable = {tree: rows / sizes for tree, rows in (terms | functions).items() if rows.isfinite().all()}
    with contextlib.suppress(torch.linalg.LinAlgError):
        yield from _sums(point, usable | {1: torch.ones_like(own) / sizes}, target / sizes, floor)
    yield from _by_slice(point, own / sizes, target / sizes, floor)
    if len(own) >= FEWEST_TOKENS and holds_columns(own, target, 10 * floor):
        yield from _rearranged(point, nearest_columns(own, target).cpu())
    for shift in range(-FURTHEST_TOKEN, FURTHEST_TOKEN + 1):
        yield Rewrite({point: ("from_token", OWN, shift)}, "wiring", f"takes {{}} from the token at {shift:+d}")


def _sums(point: Point, terms: dict[Tree, torch.Tensor], target: torch.Tensor, floor: float) -> Iterator[Rewrite]:
    trees, columns = list(terms), torch.stack([rows.flatten() for rows in terms.values()], 1)
    gram, products = columns.T @ columns, columns.T @ target.flatten()
    for count in range(1, min(MOST_TERMS, len(trees)) + 1):
        subsets = torch.tensor(list(itertools.combinations(range(len(trees)), count)))
        factors = (torch.linalg.pinv(gram[subsets[:, :, None], subsets[:, None]]) @ products[subsets, None])[..., 0]
        best = int((factors * products[subsets]).sum(1).argmax())
        found = {}
        for number, factor in zip(subsets[best].tolist(), factors[best].tolist()):
            found[trees[number]] = _round(factor, floor / 4 * float(target.norm() / columns[:, number].norm()))
        parts = (
            factor if term == 1 else term if factor == 1 else ("*", factor, term) for term, factor in found.items()
        )
        tree: Tree = functools.reduce(lambda total, part: ("+", total, part), parts)
        if list(found) == [OWN]:
            yield Rewrite({point: tree}, "scale", f"multiplies {{}} by {found[OWN]}")
        elif list(found) != [1]:
            cause = "scale" if len(found) > 1 and all(isinstance(term, str) for term in found) else "wiring"
            yield Rewrite({point: tree}, cause, in_words(tree))


def _by_slice(point: Point, own: torch.Tensor, target: torch.Tensor, floor: float) -> Iterator[Rewrite]:
    for slices in (
        count for count in range(2, MOST_SLICES + 1) if point.width % count == 0 and 4 * count <= point.width
    ):
        products, squares = ((own * other).unflatten(1, (slices, -1)).sum((0, 2)) for other in (target, own))
        factors = [_round(factor, floor / 2) for factor in (products / squares).nan_to_num(1, 1, 1).tolist()]
        size = point.width // slices
        runs = [(factor, list(run)) for factor, run in itertools.groupby(range(slices), factors.__getitem__)]
        changed = [f"{run[0] * size} to {(run[-1] + 1) * size - 1} by {factor}" for factor, run in runs if factor != 1]
        if 0 < len(changed) <= SHOWN_SLICES:
            words = f"multiplies, in {{}}, the channels {', and '.join(changed)}"
            yield Rewrite({point: ("by_slice", OWN, *factors)}, "scale", words)


def _rearranged(point: Point, order: torch.Tensor) -> Iterator[Rewrite]:
    """`order` has the model's channel for each of the engine's."""
    sizes = [size for size in range(1, point.width + 1) if point.width % size == 0]
    for size, rows in itertools.product(sizes, repeat=2):
        if size % rows == 0 and torch.equal(order, torch.arange(point.width).view(-1, rows, size // rows).mT.flatten()):
            words = f"has the channels of {{}} transposed, as matrices of {rows} by {size // rows}"
            yield Rewrite({point: ("regrouped", OWN, size, rows)}, _cause(point), words)
            return
    size = max(size for size in sizes if (order.view(-1, size).diff() == 1).all() and not (order[::size] % size).any())
    slices = (order[::size] // size).tolist()
    shown = f"in the order {', '.join(map(str, slices))}" if len(slices) <= SHOWN_SLICES else "in another order"
    words = f"has the {len(slices)} slices of {size} channels of {{}} {shown}"
    yield Rewrite({point: ("reordered", OWN, *slices)}, _cause(point), words)


def _cause(point: Point) -> str:
    return "weights" if point.kind in ("linear", "table") else "wiring"
