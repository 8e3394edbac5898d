"""Causes that depend on how texts were batched: padding, and positions that count pads or neighbours."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from numdrift.causes.edits import Edit, edit
from numdrift.causes.screen import Screen

LARGEST_BATCH = 256
LARGEST_SCANNED_WIDTH = 256
FIXED_WIDTHS = (16, 32, 48, 64, 96, 128, 256, 384, 512)
MULTIPLES = (8, 16, 32, 64)
PLANS_PER_WIDTH = 3


class Plan(NamedTuple):
    batching: str
    values: np.ndarray  # a number for each text


def _batchings(screen: Screen) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Ways to cut the texts into batches, the likeliest first: the rows in order, and where each batch starts."""
    case, lengths = screen.case, screen.lengths
    count = len(lengths)
    if (steps := case.capture.per_text("step")) is not None:
        order = np.argsort(steps, kind="stable")
        yield "in its recorded batches", order, np.unique(steps[order], return_index=True)[1]
    characters = np.array([len(text) for text in case.texts])
    orders = {
        "": np.arange(count),
        " sorted by characters": np.argsort(-characters),  # the very call that sentence-transformers makes
        " sorted longest first": np.argsort(-lengths, kind="stable"),
        " sorted shortest first": np.argsort(lengths, kind="stable"),
        " sorted by characters, shortest first": np.argsort(characters, kind="stable"),
    }
    yield "in one batch", orders[""], np.array([0])
    sizes = sorted(range(2, min(count, LARGEST_BATCH + 1)), key=lambda size: size & (size - 1) > 0)
    for name, order in orders.items():
        for size in sizes:
            yield f"in batches of {size}{name}", order, np.arange(0, count, size)


def _laid_out(screen: Screen, packed: bool) -> Iterator[Plan]:
    """For each batching, every text's padded width, or with `packed` the tokens in front of it."""
    for name, order, starts in _batchings(screen):
        lengths, sizes = screen.lengths[order], np.diff(starts, append=len(order))
        in_front, values = np.cumsum(lengths) - lengths, np.empty(len(order), np.int32)
        if packed:
            values[order] = in_front - np.repeat(in_front[starts], sizes)
        else:
            values[order] = np.repeat(np.maximum.reduceat(lengths, starts), sizes)
        yield Plan(name, values)


def _widths(screen: Screen) -> Iterator[Plan]:
    lengths, limit = screen.lengths, screen.case.facts["position_limit"]
    yield from _laid_out(screen, packed=False)
    for width in (*FIXED_WIDTHS, screen.case.reference.max_length):
        if width <= min(limit, FIXED_WIDTHS[-1]):
            yield Plan(f"at a fixed length of {width}", np.maximum(lengths, width))
    for multiple in MULTIPLES:
        yield Plan(f"at a multiple of {multiple}", -(-lengths // multiple) * multiple)


def _likely(screen: Screen, plans: Callable[[], Iterator[Plan]], harmless: np.ndarray | int) -> list[Plan]:
    """A plan spares the texts whose value is `harmless`, and those must fit best.

    Keeps a few plans for each value at the first text. They are made twice, since all together would be large.
    """
    ratios = np.minimum(screen.fit.ratios, 1e12)
    known, first = np.isfinite(ratios), screen.rows[0]
    clean = ratios[known] <= screen.fit.limits.rounding
    logs = np.log(np.maximum(ratios[known], 0.3))

    def doubt(exempt: np.ndarray) -> float:
        if clean.any():  # a spared text that fails is impossible; a hit one that passes is merely unlikely
            return float(4 * (exempt & ~clean).sum() + (~exempt & clean).sum())
        return float((logs[exempt] - logs.mean()).sum() / np.sqrt(max(exempt.sum(), 1)))

    distinct: dict[int, tuple[float, int, int]] = {}
    for number, plan in enumerate(plans()):
        if not (spared := plan.values == harmless)[first]:
            entry = (doubt(spared[known]), number, int(plan.values[first]))
            distinct.setdefault(hash(plan.values.astype(np.int32).tobytes()), entry)
    ranked = sorted(distinct.values())
    by_value: dict[int, list[int]] = {}
    for own_doubt, number, value in ranked:
        if not clean.any() or own_doubt <= ranked[0][0] + 1:
            by_value.setdefault(value, []).append(number)
    numbers = [number for group in list(by_value.values())[:6] for number in group[:PLANS_PER_WIDTH]]
    chosen = {number: plan for number, plan in enumerate(plans()) if number in numbers}
    return [chosen[number] for number in numbers]


def _padding_edits(screen: Screen, widths: tuple[int, ...], name: str) -> list[Edit]:
    causal = screen.case.facts["causal"]
    uses = [("right", False, True, "pools its pads"), ("left", True, False, "attends to its left pads")]
    uses += [("left", True, True, "attends to its left pads and pools them")] if causal else []
    uses += [("right", True, True, "attends to its pads and pools them")]
    uses += [] if causal else [("right", True, False, "attends to its pads")]
    return [
        edit(
            "padding",
            f"{action}, with the texts {name}",
            label=action,
            by_row=("pad_to", widths),
            pad_side=side,
            pads_attended=attended,
            pads_pooled=pooled,
        )
        for side, attended, pooled, action in uses
    ]


def padding(screen: Screen) -> Iterator[Edit]:
    plans = _likely(screen, lambda: _widths(screen), screen.lengths)
    edits = [item for name, widths in plans for item in _padding_edits(screen, tuple(widths.tolist()), name)]
    yield from screen.best(edits, keep=PLANS_PER_WIDTH)


def fixed_padding(screen: Screen) -> Iterator[Edit]:
    """Padding to a length that is on no list."""

    def padded(use: int, width: int) -> Edit:
        widths = tuple(np.maximum(screen.lengths, width).tolist())
        return _padding_edits(screen, widths, f"at a fixed length of {width}")[use]

    row = screen.rows[0]
    low, high = int(screen.lengths[row]) + 1, min(screen.case.facts["position_limit"], LARGEST_SCANNED_WIDTH)
    for use in range(len(_padding_edits(screen, (), ""))):
        if (width := screen.scan(functools.partial(padded, use), low, high, row)) is not None:
            yield padded(use, width)


def batched_positions(screen: Screen) -> Iterator[Edit]:
    shifts: dict[str, Callable[[], Iterator[Plan]]] = {
        "counts left pads as positions": lambda: (Plan(n, widths - screen.lengths) for n, widths in _widths(screen)),
        "lets positions run on across texts": lambda: _laid_out(screen, packed=True),
    }
    for action, plans in shifts.items():
        edits = [
            edit("position-ids", f"{action}, {name}", label=action, by_row=("position_shift", values.tolist()))
            for name, values in _likely(screen, plans, 0)
        ]
        yield from screen.best(edits, keep=PLANS_PER_WIDTH)
