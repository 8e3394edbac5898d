"""Causes that depend on how texts were batched: padding, and position ids that count padding or other texts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from numdrift.causes.edits import Edit, edit
from numdrift.causes.screen import Screen

LARGEST_BATCH = 256
LARGEST_SCANNED_WIDTH = 256
FIXED_WIDTHS = (16, 32, 48, 64, 96, 128, 256, 384, 512)
MULTIPLES = (8, 16, 32, 64)
PLANS_PER_WIDTH = 3
# Whether each needs packed inputs, and not padded ones.
POSITION_MISTAKES = {
    "counts left padding in its position ids": False,
    "does not restart position ids for each text": True,
}

Batching = tuple[str, np.ndarray, np.ndarray]  # its name, the rows in order, and where each batch starts


class Plan(NamedTuple):
    batching: str
    values: np.ndarray  # a number for each text


def batchings(lengths: np.ndarray, characters: np.ndarray | None = None) -> Iterator[Batching]:
    """Ways to cut the inputs into batches, the likeliest first."""
    count = len(lengths)
    orders = {"": np.arange(count)}
    if characters is not None:  # the same call that sentence-transformers makes
        orders[" sorted by character count"] = np.argsort(-characters)
    orders[" sorted longest first"] = np.argsort(-lengths, kind="stable")
    orders[" sorted shortest first"] = np.argsort(lengths, kind="stable")
    if characters is not None:
        orders[" sorted by character count, shortest first"] = np.argsort(characters, kind="stable")
    yield "in one batch", orders[""], np.array([0])
    sizes = sorted(range(2, min(count, LARGEST_BATCH + 1)), key=lambda size: size & (size - 1) > 0)
    for name, order in orders.items():
        for size in sizes:
            yield f"in batches of {size}{name}", order, np.arange(0, count, size)


def batch_plans(all_lengths: np.ndarray, ways: Iterable[Batching], packed: bool) -> Iterator[Plan]:
    """For each batching, every input's padded width, or with `packed` the number of tokens before it."""
    for name, order, starts in ways:
        lengths, sizes = all_lengths[order], np.diff(starts, append=len(order))
        in_front, values = np.cumsum(lengths) - lengths, np.empty(len(order), np.int32)
        if packed:
            values[order] = in_front - np.repeat(in_front[starts], sizes)
        else:
            values[order] = np.repeat(np.maximum.reduceat(lengths, starts), sizes)
        yield Plan(name, values)


def fixed_widths(lengths: np.ndarray, widths: Iterable[int] = FIXED_WIDTHS) -> Iterator[Plan]:
    for width in widths:
        yield Plan(f"padded to {width} tokens", np.maximum(lengths, width))
    for multiple in MULTIPLES:
        yield Plan(f"padded to a multiple of {multiple} tokens", -(-lengths // multiple) * multiple)


def _batch_plans(screen: Screen, packed: bool) -> Iterator[Plan]:
    case, lengths = screen.case, screen.lengths
    if (batches := case.capture.per_text("step")) is not None:
        order = np.argsort(batches, kind="stable")
        recorded = ("in its recorded batches", order, np.unique(batches[order], return_index=True)[1])
        yield from batch_plans(lengths, [recorded], packed)
    yield from batch_plans(lengths, batchings(lengths, np.array([text.characters for text in case.texts])), packed)


def _widths(screen: Screen) -> Iterator[Plan]:
    limit = min(screen.case.facts["position_limit"], FIXED_WIDTHS[-1])
    yield from _batch_plans(screen, packed=False)
    yield from fixed_widths(
        screen.lengths, (w for w in (*FIXED_WIDTHS, screen.case.reference.max_length) if w <= limit)
    )


def _likely(screen: Screen, plans: Callable[[], Iterator[Plan]], harmless: np.ndarray | int) -> list[Plan]:
    """The plans that best predict which texts are right. A text whose value is `harmless` is unaffected.

    Keeps a few plans for each value at the first text. Plans are generated twice, to avoid holding all in memory.
    """
    ratios = np.minimum(screen.fit.ratios, 1e12)
    known, first = np.isfinite(ratios), screen.rows[0]
    clean = ratios[known] <= screen.fit.limits.rounding
    logs = np.log(np.maximum(ratios[known], 0.3))

    def mismatch(unaffected: np.ndarray) -> float:
        if clean.any():  # an unaffected text cannot fail, while an affected one may pass by luck
            return float(4 * (unaffected & ~clean).sum() + (~unaffected & clean).sum())
        return float((logs[unaffected] - logs.mean()).sum() / np.sqrt(max(unaffected.sum(), 1)))

    distinct: dict[int, tuple[float, int, int]] = {}
    for number, plan in enumerate(plans()):
        if not (unaffected := plan.values == harmless)[first]:
            entry = (mismatch(unaffected[known]), number, int(plan.values[first]))
            distinct.setdefault(hash(plan.values.astype(np.int32).tobytes()), entry)
    ranked = sorted(distinct.values())
    by_value: dict[int, list[int]] = {}
    for own_mismatch, number, value in ranked:
        if not clean.any() or own_mismatch <= ranked[0][0] + 1:
            by_value.setdefault(value, []).append(number)
    numbers = [number for group in list(by_value.values())[:6] for number in group[:PLANS_PER_WIDTH]]
    chosen = {number: plan for number, plan in enumerate(plans()) if number in numbers}
    return [chosen[number] for number in numbers]


def _padding_edits(screen: Screen, widths: tuple[int, ...], name: str) -> list[Edit]:
    causal = screen.case.facts["causal"]
    uses = [("right", False, True, "pools padding tokens"), ("left", True, False, "attends to left padding")]
    if causal:
        uses.append(("left", True, True, "attends to left padding and pools it"))
    uses.append(("right", True, True, "attends to padding and pools it"))
    if not causal:
        uses.append(("right", True, False, "attends to padding tokens"))
    if screen.case.reference.model.is_scorer:  # a head reads one token, so nothing is pooled
        uses = [use for use in uses if not use[2]]
    return [
        edit(
            "padding",
            f"{action} (texts {name})",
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
    """Padding to an unusual fixed length."""

    def padded(use: int, width: int) -> Edit:
        widths = tuple(np.maximum(screen.lengths, width).tolist())
        return _padding_edits(screen, widths, f"padded to {width} tokens")[use]

    row = screen.rows[0]
    low, high = int(screen.lengths[row]) + 1, min(screen.case.facts["position_limit"], LARGEST_SCANNED_WIDTH)
    for use in range(len(_padding_edits(screen, (), ""))):
        if (width := screen.scan(functools.partial(padded, use), low, high, row)) is not None:
            yield padded(use, width)


def batched_positions(screen: Screen) -> Iterator[Edit]:
    def shifts(is_packed: bool) -> Iterator[Plan]:
        if is_packed:
            return _batch_plans(screen, packed=True)
        return (Plan(name, widths - screen.lengths) for name, widths in _widths(screen))

    for action, is_packed in POSITION_MISTAKES.items():
        edits = [
            edit("position-ids", f"{action} (texts {name})", label=action, by_row=("position_shift", values.tolist()))
            for name, values in _likely(screen, functools.partial(shifts, is_packed), 0)
        ]
        yield from screen.best(edits, keep=PLANS_PER_WIDTH)
