"""What the names in a formula stand for in one block of one pass, and a pass in which formulas replace some steps."""

from __future__ import annotations

import contextlib
import json
import re
import weakref
from collections import defaultdict
from typing import Any

import torch
from cachetools import LRUCache

from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.module_edits import rotary_modules
from numdrift.workers.huggingface.network import Network
from numdrift.workers.locating.formulas import (
    ACROSS_TOKENS,
    FUNCTIONS,
    LinearWeights,
    Tree,
    names_in,
    parsed,
    step_by_step,
)
from numdrift.workers.locating.points import BLOCK_INPUT, PROBE, Point, PointFinder, watching

OWN = "own"  # what the model itself computes at the point
OTHER_BLOCKS = {"previous_layer": -1, "next_layer": 1}
KEPT_BYTES = 2**28  # of the parts of formulas, most of which the next formula shares

_surveyed: weakref.WeakKeyDictionary[Network, list[Point]] = weakref.WeakKeyDictionary()


def probe_ids(network: Network, device: str) -> torch.Tensor:
    vocabulary = network.model.get_input_embeddings().num_embeddings
    return (torch.arange(PROBE[0] * PROBE[1], device=device).view(PROBE) * 7 + 11) % vocabulary


def points_of(network: Network, device: str) -> list[Point]:
    if network not in _surveyed:
        with network.running("float32", device, Recipe(linear_inputs="none")) as model:
            finder = PointFinder(model, network.blocks)
            with finder.watching():
                model(input_ids=probe_ids(network, device))
            _surveyed[network] = finder.points()
    return _surveyed[network]


def named_in(points: list[Point], block: int) -> dict[str, Point]:
    """The points that a formula of this block can name, in running order."""
    streams = [point for point in points if point.block < block and point.is_stream]
    return dict(zip([BLOCK_INPUT], streams[-1:])) | {point.name: point for point in points if point.block == block}


class Scope:
    def __init__(
        self, model: Any, blocks: tuple[str, ...], block: int, values: dict[str, torch.Tensor], prefill: int = 1
    ) -> None:
        """`values` are (texts, tokens, width), by name. The engine runs the first `prefill` tokens at once."""
        self.prefill = prefill
        self.model, self.blocks, self.block, self.values = model, blocks, block, values
        self._parts: LRUCache = LRUCache(KEPT_BYTES, lambda part: 2**12 + getattr(part, "nbytes", 0))

    @property
    def prefix(self) -> str:
        return self.blocks[self.block] if 0 <= self.block < len(self.blocks) else ""

    @property
    def layer_type(self) -> str:
        types = getattr(self.model.config.get_text_config(), "layer_types", None) or []
        return types[self.block] if 0 <= self.block < len(types) else ""

    @property
    def frequencies(self) -> torch.Tensor:
        """Of this block's rotary embedding, if it has one."""
        names = (f"{self.layer_type}_inv_freq", "inv_freq")
        found = (getattr(own, name) for own in rotary_modules(self.model) for name in names if hasattr(own, name))
        return next(found, torch.empty(0))

    def evaluate(self, tree: Tree, point: Point, changed: dict[str, torch.Tensor] | None = None) -> torch.Tensor:
        """The point's value by this formula. `changed` values hide the scope's own."""
        found = self.part(tree, point, changed).flatten(2)
        if found.shape[2] != point.width or not found.is_floating_point():
            raise ValueError("the formula gives another shape")
        return found.expand(-1, self.values[point.name].shape[1], -1)

    def part(self, tree: Tree, point: Point, changed: dict[str, torch.Tensor] | None = None) -> Any:
        values = self.values | (changed or {})
        like = values[OWN] = values[point.name]
        if changed and point.name in changed:
            changed = changed | {OWN: like}

        def in_heads(rows: torch.Tensor) -> torch.Tensor:
            return rows.unflatten(-1, (-1, rows.shape[-1] if rows.shape[-1] % point.inner else point.inner))

        def computed(own: Tree) -> Any:
            if isinstance(own, str):
                found = values[own] if own in values else self._constant(own, like)
                return in_heads(found) if own in values or getattr(found, "ndim", 0) == 1 else found
            if own[0] == "part":
                return in_heads(values[own[1]][..., own[2] : own[3]])
            if own[0] in ACROSS_TOKENS:
                return step_by_step(FUNCTIONS[own[0]], run(own[1]), self.prefill)
            return FUNCTIONS[own[0]](*map(run, own[1:]))

        def run(own: Tree) -> Any:
            if not isinstance(own, (str, tuple)):
                return own
            if changed and not changed.keys().isdisjoint(names_in(own)):
                return computed(own)
            if (found := self._parts.get(key := (point, own))) is None:
                found = computed(own)
                with contextlib.suppress(ValueError):  # too large to keep
                    self._parts[key] = found
            return found

        return run(tree)

    def _constant(self, name: str, like: torch.Tensor) -> Any:
        positions = torch.arange(like.shape[1]).to(like)
        if name == "position":
            return positions[None, :, None, None]
        if name == "distance":
            return (positions[:, None] - positions)[None, :, None]
        if name in ("frequency", "pair"):
            frequencies = self.frequencies.to(like)
            return frequencies if name == "frequency" else torch.arange(len(frequencies)).to(like)
        other, _, rest = name.partition(".")
        prefix, name = (self.prefix, name)
        if other in OTHER_BLOCKS:
            prefix, name = self.blocks[(self.block + OTHER_BLOCKS[other]) % len(self.blocks)], rest
        path, _, leaf = (prefix + re.sub(r"(^|\.)_(\d)", r"\1\2", name)).rpartition(".")
        tensor = getattr(module := self.model.get_submodule(path), leaf)
        if tensor.ndim == 1:
            return tensor.to(like)
        return LinearWeights(tensor.transposed if type(module).__name__ == "Conv1D" else tensor)


def rewired(
    model: Any, blocks: tuple[str, ...], points: list[Point], recipe: Recipe, tokens: int
) -> contextlib.AbstractContextManager:
    """For one pass. Each of `recipe.rewired` is JSON: a point's name, its formula, and its blocks or null for all."""
    formulas: dict[Point, Tree] = {}
    for name, text, numbers in map(json.loads, recipe.rewired):
        own = (point for point in points if point.name == name and (numbers is None or point.block in numbers))
        formulas |= dict.fromkeys(own, parsed(text))
    needed: dict[Point, set[tuple[int, str]]] = defaultdict(set)  # by which blocks, and under which name
    for point, tree in formulas.items():
        names = named_in(points, point.block)
        for name in names.keys() & {point.name, *names_in(tree)}:
            needed[names[name]].add((point.block, name))
    last = {point.block: point for point in points if point in formulas}
    values: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)

    def visit(point: Point, view: torch.Tensor) -> None:
        rows = view.flatten(2).to(torch.promote_types(view.dtype, torch.float32), copy=True)
        if point in formulas:
            scope = Scope(model, blocks, point.block, values[point.block] | {point.name: rows}, recipe.rewired_prefill)
            late = slice(recipe.rewired_from, None)
            rows[:, late] = scope.evaluate(formulas[point], point)[:, late].clone()
            view.copy_(rows.view(view.shape))
        for block, name in needed[point]:
            values[block][name] = rows
        if last.get(point.block) is point:
            del values[point.block]

    return watching(model, list(needed), tokens, visit)
