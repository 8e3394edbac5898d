"""Causes that depend on how texts were batched: padding, and positions that count pads or neighbours."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from numdrift.causes.edits import Edit, edit
from numdrift.causes.screen import Screen

LARGEST_BATCH = 256
LARGEST_SCANNED_WIDTH = 256
FIXED_WIDTHS = (16, 32, 48, 64, 96, 128, 256, 384, 512)
MULTIPLES = (8, 16, 32, 64)
PLANS_PER_WIDTH = 3

Plans = dict[tuple[int, ...], str]  # a number for each text, and the batching that gives it


def _batchings(screen: Screen) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Ways to cut the texts into batches, the likeliest first."""
    case, lengths = screen.case, screen.lengths
    count = len(lengths)
    if (steps := case.capture.per_text("step")) is not None:
        yield "in its recorded batches", [np.flatnonzero(steps == step) for step in np.unique(steps)]
    characters = np.array([len(text) for text in case.texts])
    orders = {
        "": np.arange(count),
        " sorted by characters": np.argsort(-characters),  # the very call that sentence-transformers makes
        " sorted longest first": np.argsort(-lengths, kind="stable"),
        " sorted shortest first": np.argsort(lengths, kind="stable"),
        " sorted by characters, shortest first": np.argsort(characters, kind="stable"),
    }
    yield "in one batch", [orders[""]]
    sizes = sorted(range(2, min(count, LARGEST_BATCH + 1)), key=lambda size: size & (size - 1) > 0)
    for name, order in orders.items():
        for size in sizes:
            yield f"in batches of {size}{name}", np.split(order, range(size, count, size))


def _plans(screen: Screen, value: Callable[[np.ndarray], np.ndarray | int]) -> Plans:
    plans: Plans = {}
    for name, batches in _batchings(screen):
        values = np.zeros(len(screen.lengths), int)
        for batch in batches:
            values[batch] = value(screen.lengths[batch])
        plans.setdefault(tuple(values.tolist()), name)
    return plans


def _widths(screen: Screen) -> Plans:
    lengths, limit = screen.lengths, screen.case.facts["position_limit"]
    plans = _plans(screen, np.max)
    for width in (*FIXED_WIDTHS, screen.case.reference.max_length):
        if width <= min(limit, FIXED_WIDTHS[-1]):
            plans.setdefault(tuple(np.maximum(lengths, width).tolist()), f"at a fixed length of {width}")
    for multiple in MULTIPLES:
        plans.setdefault(tuple((-(-lengths // multiple) * multiple).tolist()), f"at a multiple of {multiple}")
    return plans


def _likely(screen: Screen, plans: Plans, spared: Callable[[np.ndarray], np.ndarray]) -> Plans:
    """A plan spares some texts, and those must fit best. Keeps a few plans for each value at the first text."""
    ratios = np.minimum(screen.fit.ratios, 1e12)
    known = np.isfinite(ratios)
    clean = ratios[known] <= screen.fit.limits.rounding
    logs = np.log(np.maximum(ratios[known], 0.3))

    def doubt(plan: tuple[int, ...]) -> float:
        exempt = spared(np.array(plan))[known]
        if clean.any():  # a spared text that fails is impossible; a hit one that passes is merely unlikely
            return float(4 * (exempt & ~clean).sum() + (~exempt & clean).sum())
        return float((logs[exempt] - logs.mean()).sum() / np.sqrt(max(exempt.sum(), 1)))

    doubts = {plan: doubt(plan) for plan in plans}
    ranked = [plan for plan in sorted(plans, key=doubts.__getitem__) if not spared(np.array(plan))[screen.rows[0]]]
    if clean.any() and ranked:
        ranked = [plan for plan in ranked if doubts[plan] <= doubts[ranked[0]] + 1]
    by_value: dict[int, list[tuple[int, ...]]] = {}
    for plan in ranked:
        by_value.setdefault(plan[screen.rows[0]], []).append(plan)
    return {plan: plans[plan] for group in list(by_value.values())[:6] for plan in group[:PLANS_PER_WIDTH]}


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
            by_row=("pad_to", widths),
            pad_side=side,
            pads_attended=attended,
            pads_pooled=pooled,
        )
        for side, attended, pooled, action in uses
    ]


def padding(screen: Screen) -> Iterator[Edit]:
    plans = _likely(screen, _widths(screen), lambda widths: widths == screen.lengths)
    edits = [item for widths, name in plans.items() for item in _padding_edits(screen, widths, name)]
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
    pads = {tuple((np.array(widths) - screen.lengths).tolist()): name for widths, name in _widths(screen).items()}
    packed = _plans(screen, lambda lengths: np.cumsum(lengths) - lengths)
    for plans, action in ((pads, "counts left pads as positions"), (packed, "lets positions run on across texts")):
        likely = _likely(screen, plans, lambda shifts: shifts == 0)
        yield from screen.best(
            (
                edit("position-ids", f"{action}, {name}", by_row=("position_shift", plan))
                for plan, name in likely.items()
            ),
            keep=PLANS_PER_WIDTH,
        )
