"""Which of an engine's operations made a wrong point wrong. Between two points, its values may still be right."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from typing import Any

import torch

from numdrift.workers.locating.fault import WrongPoint
from numdrift.workers.locating.matching import FEWEST_TOKENS, nearest_columns, token_errors
from numdrift.workers.locating.record import Value
from numdrift.workers.locating.source_lines import Breadth, source_lines
from numdrift.workers.locating.stage_replay import StageReplay
from numdrift.workers.tracing.recorder import FROM_TOKENS, IS_LOOKUP, IS_PRODUCT, IS_VIEW, IS_WEIGHT

COMPARED_TOKENS = 32
LAST_RIGHT = 2  # values whose lines are listed too, where the fit leaves room for doubt
RANDOM = re.compile("bernoulli|native_dropout|^rand|^normal|uniform")
OPERATORS = {"-": "sub", "/": "div", "//": "floor_divide", "%": "remainder", "**": "pow"}  # in PyTorch
ROTARY_PRODUCTS = 4
MASKED = -1e4  # engines hide a score by any number below this
ONLY_MOVES = {"input", "cat", "stack", "index", "index_select", "index_put_", "copy_", "repeat", "repeat_interleave"}
ONLY_MOVES |= {"_to_copy", "to", "type_as", "reshape", "neg", "flip", "roll", "gather"}


class Operations:
    def __init__(self, fault: WrongPoint) -> None:
        self.fault, self.number = fault, fault.wrong_rank or 0
        self.rank = fault.replay.record.ranks[self.number]
        self.values: dict[int, list[Value]] = defaultdict(list)  # by node, under each reading
        for value in (own for own in fault.lane.values if self.number < own.ranks):
            self.values[value.nodes[self.number]].append(value)
        matches = fault.lane.matches
        nodes = {point: own.value.nodes[min(self.number, own.value.ranks - 1)] for point, own in matches.items()}
        later = list(itertools.dropwhile(lambda own: own is not fault.point, nodes))
        self.right = {node for point, node in nodes.items() if point not in later}
        # Layers may share the memory of their caches, so an earlier layer would seem to have written this one's.
        self.points = set(self.right)
        self.streams = {node for point, node in nodes.items() if point.is_stream} & self.right
        streams = [node for point, node in nodes.items() if point.is_stream and point.block < fault.point.block]
        self.right.update(node for node in range(max(streams, default=0)) if self._has(node, FROM_TOKENS))
        self.matched = nodes[fault.point]
        self.reach = self.rank.between([nodes[own] for own in later[:2]], self.right - {self.matched})

    def lines(self) -> list[dict[str, Any]]:
        whole_step = self.rank.between([self.matched], self.right - {self.matched})[::-1]
        wrong, slip = self._first_wrong(), self.fault.slip
        if wrong in self.right or self._has(wrong, IS_LOOKUP):  # a right value, in the wrong place
            readers = [node for node in self.reach if wrong in self.rank.nodes[node].parents]
            return source_lines(self.rank, readers[-1:] or [wrong], Breadth.HANDED_ON)
        found = self._likeliest_first(wrong, whole_step)
        if not any(map(self._computes, found)) or (slip and slip.skips_a_step and not slip.keeps_operands):
            return source_lines(self.rank, found, Breadth.HANDED_ON)
        if not slip:
            return source_lines(self.rank, found + self._last_right(found), Breadth.CALLS, self.streams)
        if not slip.keeps_operands:
            return source_lines(self.rank, found, Breadth.CALLS, self.streams)
        named = {OPERATORS.get(name, name) for name in slip.new_functions}
        if own := [node for node in found if self.rank.nodes[node].operation in named]:
            return source_lines(self.rank, own, Breadth.OPERATIONS)  # also where no value of theirs can be checked
        kept = [node for node in found if not (self._has(node, IS_VIEW) and self._has(node, FROM_TOKENS))]
        kept += self._last_right(found)
        if slip.cause == "position-ids":  # a table or a half may stand in another's place
            products = [node for node in whole_step if node < wrong and self.rank.nodes[node].operation == "mul"]
            read = (parent for node in products[:ROTARY_PRODUCTS] for parent in self.rank.nodes[node].parents)
            kept += [node for node in read if self._has(node, IS_VIEW) or not self._has(node, FROM_TOKENS)]
        is_plain = slip.keeps_numbers and not slip.skips_a_step and slip.cause in ("activation", "wiring", "scale")
        return source_lines(self.rank, kept, Breadth.OPERATIONS if is_plain else Breadth.SETTINGS)

    def _likeliest_first(self, wrong: int, whole_step: list[int]) -> list[int]:
        """The operations between the right values and the wrong one."""
        found, slip = self.rank.between([wrong], self.right), self.fault.slip
        computed = (node for node in found if self._computes(node) and self.values[node])
        suspect = next((node for node in computed if self._has(node, FROM_TOKENS)), wrong)
        first: list[int] = []
        if slip and slip.cause == "attention-mask":  # scores that nothing hides are right so far
            first = [wrong, *(node for node in whole_step if not self._has(node, FROM_TOKENS | IS_WEIGHT))]
        if self.fault.wrong_tokens[0] >= self.fault.replay.prefill and not (slip and slip.cause == "position-ids"):
            parents = {node: self.rank.nodes[node].parents for node in found}
            first += [node for node in found if any(self.rank.is_cached(own, node) for own in parents[node])]
        sources = self._nearest_first(suspect, found)
        if not slip:  # views and copies would crowd out the step that made a wrong table
            sources.sort(key=lambda node: node != suspect and not self._computes(node))
        return list(dict.fromkeys([*first, *sources, *found]))

    def _last_right(self, found: list[int]) -> list[int]:
        """A right value may stand in another's place, or be the one that a further step should have changed."""
        functions = {self.rank.function_of(node) for node in found}
        read = dict.fromkeys(parent for node in found for parent in self.rank.nodes[node].parents)
        right = (node for node in read if node not in found and node not in self.points)
        near = (node for node in right if self.rank.function_of(node) in functions or not self._has(node, FROM_TOKENS))
        return [node for node in near if not self._has(node, IS_WEIGHT | IS_PRODUCT)][:LAST_RIGHT]

    @property
    def are_random(self) -> bool:
        own = self.rank.between([self.matched], self.right - {self.matched})
        return any(RANDOM.search(self.rank.nodes[node].operation) for node in own)

    def _nearest_first(self, node: int, among: list[int]) -> list[int]:
        """It, and what it was computed from."""
        found, left = [node], set(among) - {node}
        for own in found:
            found += (parents := [parent for parent in self.rank.nodes[own].parents if parent in left])
            left.difference_update(parents)
        return found

    def _has(self, node: int, flags: int) -> bool:
        return bool(self.rank.nodes[node].flags & flags)

    def _computes(self, node: int) -> bool:
        return not self._has(node, IS_VIEW) and self.rank.nodes[node].operation not in ONLY_MOVES

    def _first_wrong(self) -> int:
        """The values in front of it that prove right are added to `right`."""
        fault, last = self.fault, self._maker()
        between = [node for node in self.rank.between([last], self.right - {last}) if self.values[node]]
        self.right.update(node for node in between[:-1] if self._is_right(node))
        unsure = [node for node in between if node not in self.right]
        widths = {own.shape[1] for own in fault.edited}
        as_edited = [node for node in unsure if self.values[node][0].width in widths and self._is(node, fault.edited)]
        return next(filter(self._is_wrong, unsure), [last, *as_edited][-1])

    def _maker(self) -> int:
        """Of the wrong value, and not of a copy. An operation that changed nothing may have been meant to."""
        rows = self.fault.match.value.rows
        same = [node for node in self.reach if any(torch.equal(own.rows, rows) for own in self.values[node])]
        return max(filter(self._computes, same), default=min(same, default=self.matched))

    def _is_right(self, node: int) -> bool:
        fault = self.fault
        if not (self._computes(node) or (fault.slip and fault.slip.keeps_operands)):  # the axes may be wrong
            return False
        is_right = self._is(node, fault.right, in_any_order=not self._has(node, FROM_TOKENS))
        may_be_the_slip = self._has(node, IS_PRODUCT) or (fault.slip and fault.slip.skips_a_step)
        return is_right and not (may_be_the_slip and self._is(node, fault.edited, in_any_order=False))

    def _is_wrong(self, node: int) -> bool:
        if self._has(node, FROM_TOKENS) and any(value.rows.isnan().any() for value in self.values[node]):
            return True
        is_a_mask = not self._has(node, FROM_TOKENS) and any(own.rows.min() < MASKED for own in self.values[node])
        return self._computes(node) and not is_a_mask and self._is(node, self.fault.changed)

    def _is(self, node: int, tensors: list[torch.Tensor], in_any_order: bool = True) -> bool:
        """Whether it is one of them, or made of their columns."""
        return bool(tensors) and any(self._is_among(value, tensors, in_any_order) for value in self.values[node])

    def _is_among(self, value: Value, tensors: list[torch.Tensor], in_any_order: bool) -> bool:
        replay = self.fault.replay
        tolerance = min(replay.judging.tolerance, self.fault.match.typical / 10)
        rows = value.rows[:, self.number * value.width : (self.number + 1) * value.width].double()
        kept = (value.positions < min(map(len, tensors))).nonzero()[-COMPARED_TOKENS:, 0]
        rows, theirs = rows[kept], [own[value.positions[kept]] for own in tensors]
        rows, *theirs = (own.masked_fill(own < MASKED, -1) for own in (rows, *theirs))
        if not (rows.any() and rows.isfinite().all()):
            return False
        if in_any_order and len(kept) >= (FEWEST_TOKENS - 1 if replay.precision.endswith("16") else 2):
            pool = torch.cat(theirs, 1)
            theirs = [pool[:, nearest_columns(pool, rows)]]
        return any(own.shape == rows.shape and token_errors(own, rows).max() <= tolerance for own in theirs)


def lines_behind(replay: StageReplay) -> list[dict[str, Any]]:
    """What the engine does with its last right value, such as pooling it."""
    lane, rank = replay.alignment.lanes[0], replay.record.ranks[0]
    if not lane.matches:
        return []
    reached = {last := list(lane.matches.values())[-1].value.nodes[0]}
    end = next(step["nodes"][1] for step in rank.steps if step["nodes"][1] > last)
    reached.update(own for own in range(last + 1, end) if reached.intersection(rank.nodes[own].parents))
    return source_lines(rank, sorted(reached - {last}), Breadth.CALLS)
