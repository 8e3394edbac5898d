"""Causes that depend on how inputs were batched: padding, and position ids that count padding or other inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from numdrift.method.case import Screen
from numdrift.method.edits import Edit, edit
from numdrift.method.fit import Component
from numdrift.outputs.model import ModelOutput
from numdrift.records.sentences import Public, Sentence, say

LARGEST_BATCH = 256
LARGEST_SCANNED_WIDTH = 256
FIXED_WIDTHS = (16, 32, 48, 64, 96, 128, 256, 384, 512)
MULTIPLES = (8, 16, 32, 64)
MOST_WIDTHS = 6
PLANS_PER_WIDTH = 3


class Batching(NamedTuple):
    name: Sentence
    order: np.ndarray  # of the rows
    starts: np.ndarray  # of each batch, in that order


class RowValues(NamedTuple):
    """What a way of batching gives each row: a padded width, or a number of tokens in front of it."""

    batching: Sentence
    values: np.ndarray


def _batchings(output: ModelOutput, lengths: np.ndarray) -> Iterator[Batching]:
    """Ways to cut the inputs into batches, the likeliest first."""
    count, characters = len(lengths), output.characters
    if (steps := output.steps) is not None:
        order = np.argsort(steps, kind="stable")
        yield Batching(say("in its recorded batches"), order, np.unique(steps[order], return_index=True)[1])
    yield Batching(say("in one batch"), np.arange(count), np.array([0]))
    orders = {say(""): np.arange(count)}
    if characters is not None:  # the same call that sentence-transformers makes
        orders[say(" sorted by character count")] = np.argsort(-characters)
    orders[say(" sorted longest first")] = np.argsort(-lengths, kind="stable")
    orders[say(" sorted shortest first")] = np.argsort(lengths, kind="stable")
    if characters is not None:
        orders[say(" sorted by character count, shortest first")] = np.argsort(characters, kind="stable")
    powers_of_two_first = sorted(range(2, min(count, LARGEST_BATCH + 1)), key=lambda size: size.bit_count() > 1)
    for name, order in orders.items():
        for size in powers_of_two_first:
            yield Batching(say("in batches of {}{}", size, name), order, np.arange(0, count, size))


def _tokens_in_front(screen: Screen[ModelOutput]) -> Iterator[RowValues]:
    """In a packed batch."""
    for lengths in screen.output.batched_lengths(screen.hypothesis):
        for name, order, starts in _batchings(screen.output, lengths):
            in_front, values = np.cumsum(lengths[order]) - lengths[order], np.empty(len(order), np.int32)
            values[order] = in_front - np.repeat(in_front[starts], np.diff(starts, append=len(order)))
            yield RowValues(name, values)


def _pads(screen: Screen[ModelOutput]) -> Iterator[RowValues]:
    output = screen.output
    limit = min(output.facts["position_limit"], FIXED_WIDTHS[-1])
    for lengths in output.batched_lengths(screen.hypothesis):
        for name, order, starts in _batchings(output, lengths):
            widths = np.empty(len(order), np.int32)
            widths[order] = np.repeat(np.maximum.reduceat(lengths[order], starts), np.diff(starts, append=len(order)))
            yield RowValues(name, widths - lengths)
        for width in (*FIXED_WIDTHS, output.reference.max_length):
            if width <= limit:
                yield _padded_to(width, lengths)
        for multiple in MULTIPLES:
            yield RowValues(say("padded to a multiple of {} tokens", multiple), -lengths % multiple)


def _padded_to(width: int, lengths: np.ndarray) -> RowValues:
    return RowValues(say("padded to {} tokens", width), np.maximum(width - lengths, 0))


def _likely(screen: Screen[ModelOutput], plans: Callable[[Screen], Iterable[RowValues]]) -> list[RowValues]:
    """The plans that best predict which rows are right: those whose value is 0.

    Keeps a few plans for each value at the first row. Plans are generated twice, to avoid holding all in memory.
    """
    ratios = np.minimum(screen.fit.ratios, 1e12)
    known, first = np.isfinite(ratios), screen.rows[0]
    clean = ratios[known] <= screen.fit.limits.rounding
    logs = np.log(np.maximum(ratios[known], 0.3))

    def mismatch(unaffected: np.ndarray) -> float:
        if clean.any() or not known.any():  # an unaffected row cannot fail, while an affected one may pass by luck
            return float(4 * (unaffected & ~clean).sum() + (~unaffected & clean).sum())
        return float((logs[unaffected] - logs.mean()).sum() / np.sqrt(max(unaffected.sum(), 1)))

    distinct: dict[int, tuple[float, int, int]] = {}
    for number, plan in enumerate(plans(screen)):
        if plan.values[first]:
            entry = (mismatch(plan.values[known] == 0), number, int(plan.values[first]))
            distinct.setdefault(hash(plan.values.astype(np.int32).tobytes()), entry)
    ranked = sorted(distinct.values())
    by_value: dict[int, list[int]] = {}
    for own_mismatch, number, value in ranked:
        if not clean.any() or own_mismatch <= ranked[0][0] + 1:
            by_value.setdefault(value, []).append(number)
    numbers = [number for group in list(by_value.values())[:MOST_WIDTHS] for number in group[:PLANS_PER_WIDTH]]
    chosen = {number: plan for number, plan in enumerate(plans(screen)) if number in numbers}
    return [chosen[number] for number in numbers]


def _with_batching(action: Sentence, screen: Screen[ModelOutput], plan: RowValues) -> Sentence:
    return say("{} ({}s {})", action, Public(screen.output.noun), plan.batching)


class PadUse(NamedTuple):
    action: Sentence
    side: str
    is_attended: bool
    is_pooled: bool


def _pad_uses(output: ModelOutput) -> list[PadUse]:
    is_causal = Component.CAUSAL_ATTENTION in output.components
    uses = [
        PadUse(say("pools padding tokens"), "right", False, True),
        PadUse(say("attends to left padding"), "left", True, False),
    ]
    if is_causal:
        uses.append(PadUse(say("attends to left padding and pools it"), "left", True, True))
    uses.append(PadUse(say("attends to padding and pools it"), "right", True, True))
    if not is_causal:
        uses.append(PadUse(say("attends to padding tokens"), "right", True, False))
    return [use for use in uses if Component.POOLER in output.components or not use.is_pooled]


def _padding_edit(screen: Screen[ModelOutput], use: PadUse, pads: RowValues, lengths: np.ndarray) -> Edit:
    return edit(
        "padding",
        _with_batching(use.action, screen, pads),
        label=use.action,
        by_row=("pad_to", (lengths + pads.values).tolist()),
        pad_side=use.side,
        pads_attended=use.is_attended,
        pads_pooled=use.is_pooled,
    )


def padding(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    lengths, uses = screen.output.lengths_under(screen.hypothesis), _pad_uses(screen.output)
    edits = (_padding_edit(screen, use, pads, lengths) for pads in _likely(screen, _pads) for use in uses)
    yield from screen.best(edits, keep=PLANS_PER_WIDTH)


def fixed_padding(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    """Padding to an unusual fixed length."""
    lengths, row = screen.output.lengths_under(screen.hypothesis), screen.rows[0]

    def padded(use: PadUse, width: int) -> Edit:
        return _padding_edit(screen, use, _padded_to(width, lengths), lengths)

    low, high = int(lengths[row]) + 1, min(screen.output.facts["position_limit"], LARGEST_SCANNED_WIDTH)
    for use in _pad_uses(screen.output):
        if (width := screen.scan(partial(padded, use), low, high, row)) is not None:
            yield padded(use, width)


def batched_positions(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    """Each row is shifted by its own padding, or by the rows in front of it."""
    if Component.ROTARY in screen.output.components:  # rotary attention sees only distances
        return
    mistakes = {
        say("counts left padding in its position ids"): _pads,
        say("does not restart position ids for each text"): _tokens_in_front,
    }
    for action, plans in mistakes.items():
        shifted = partial(edit, "position-ids", label=action)
        edits = [
            shifted(_with_batching(action, screen, plan), by_row=("position_shift", plan.values.tolist()))
            for plan in _likely(screen, plans)
        ]
        yield from screen.best(edits, keep=PLANS_PER_WIDTH)
