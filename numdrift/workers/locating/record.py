"""Reads what `tracing/recorder.py` wrote, in one file for each rank."""

from __future__ import annotations

import bisect
import functools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from numdrift.workers.tracing.recorder import FROM_TOKENS

HELD_VALUES = 256


class Node(NamedTuple):
    operation: str
    stack: int
    parents: list[int]
    flags: int


class Rank:
    """One process's operations."""

    def __init__(self, path: str) -> None:
        self.file = safe_open(path, "pt")
        graph = json.loads(self.file.get_tensor("graph").numpy().tobytes())
        self.nodes = [Node(*node) for node in graph["nodes"]]
        self.functions, self.steps = graph["functions"], graph["steps"]
        self._firsts = [step["nodes"][0] for step in self.steps]
        self.stacks = [tuple(zip(stack[::2], stack[1::2])) for stack in graph["stacks"]]
        self._sites = [tuple((self.functions[own]["file"], line) for own, line in stack) for stack in self.stacks]
        self._readings: dict[int, dict[str, str]] = defaultdict(dict)
        stored = {name: name for name in self.file.keys() if name != "graph"}  # noqa: SIM118
        for copies in (stored, *(step["copies"] for step in self.steps)):
            for name, source in copies.items():
                node, _, reading = name.partition(".")
                self._readings[int(node)][reading] = source

    def values_in(self, step: dict[str, Any]) -> dict[tuple, tuple[int, str]]:
        """The node and the tensor's name, by a key that the same operation has in another step or rank."""
        seen: Counter = Counter()
        found = {}
        for number in range(*step["nodes"]):
            seen[site := (self.nodes[number].operation, self._sites[self.nodes[number].stack])] += 1
            for reading, name in self._readings.get(number, {}).items():
                found[(*site, reading, seen[site])] = number, name
        return found

    def between(self, starts: Iterable[int], stops: set[int]) -> list[int]:
        """What `starts` were computed from in their own step, back to `stops`, which are left out. In order."""
        waiting, found = list(starts), set()
        last = min(waiting)
        while waiting:
            if not ((number := waiting.pop()) in found or number in stops or self.is_cached(number, last)):
                found.add(number)
                waiting += self.nodes[number].parents
        return sorted(found)

    def function_of(self, number: int) -> int | None:
        return next((function for function, _ in self.stacks[self.nodes[number].stack]), None)

    def is_cached(self, number: int, reader: int) -> bool:
        """Whether it was computed from the tokens of an earlier step than the `reader`'s."""
        is_earlier = bisect.bisect(self._firsts, number) < bisect.bisect(self._firsts, reader)
        return is_earlier and bool(self.nodes[number].flags & FROM_TOKENS)


@dataclass(frozen=True, eq=False)
class Value:
    """What one operation gave for the tokens of a lane, the ranks side by side."""

    site: tuple  # the same in every layer
    nodes: tuple[int, ...]  # by rank, in the lane's first step
    flags: int
    positions: torch.Tensor
    width: int  # of one rank
    parts: tuple  # by rank and step: the file, the tensor's name, and this sequence's rows

    @property
    def ranks(self) -> int:
        return len(self.nodes)

    @property
    def stored_as(self) -> str:
        """The same for a value and its copies."""
        return self.parts[0][0][1]

    @property
    def rows(self) -> torch.Tensor:
        return _rows(self)


@functools.lru_cache(HELD_VALUES)
def _rows(value: Value) -> torch.Tensor:
    return torch.cat([torch.cat([file.get_tensor(name)[rows] for file, name, rows in own]) for own in value.parts], 1)


class Record:
    """One sequence of a recording. A lane is the steps that ran the same code on as many tokens, such as decoding."""

    def __init__(self, paths: list[str], sequence: int) -> None:
        self.ranks = [Rank(path) for path in paths]
        groups: dict[tuple, list[tuple[list[dict], dict[str, list]]]] = defaultdict(list)
        self.starts: list[int] = []  # the first position of each step
        for steps in zip(*(rank.steps for rank in self.ranks)):
            places = {
                kind: [(row, at) for row, (own, at) in enumerate(steps[0][kind]) if own == sequence]
                for kind in ("places", "ends")
            }
            if places["places"]:
                values = [rank.values_in(step) for rank, step in zip(self.ranks, steps)]
                code = frozenset(key[1] for key in values[0])
                groups[code, tuple(steps[0]["shape"])].append((values, places))
                self.starts.append(places["places"][0][1])
        self.lanes = sorted(filter(None, map(self._lane, groups.values())), key=lambda lane: -len(lane[0].positions))

    def _lane(self, steps: list[tuple[list[dict], dict[str, list]]]) -> list[Value]:
        lane = []
        for key, (node, name) in steps[0][0][0].items():
            width = _width(self.ranks[0], name)
            places = [own["ends" if key[2] == "last" else "places"] for _, own in steps]
            parts, nodes = [], []
            for number, rank in enumerate(self.ranks):
                found = [values[number][key] for values, _ in steps if key in values[number]]
                if len(found) < len(steps) or any(_width(rank, own) != width for _, own in found):
                    break
                parts.append([(rank.file, own, [row for row, _ in rows]) for (_, own), rows in zip(found, places)])
                nodes.append(found[0][0])
            if parts:
                positions = torch.tensor([at for own in places for _, at in own])
                lane.append(Value(key[:3], tuple(nodes), self.ranks[0].nodes[node].flags, positions, width, (*parts,)))
        return lane


def _width(rank: Rank, name: str) -> int:
    return rank.file.get_slice(name).get_shape()[1]
