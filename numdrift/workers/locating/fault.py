"""All that a trace tells about a wrong point: its lines, the shape of its error, and the formulas that fit it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

import torch

from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.network import Network
from numdrift.workers.huggingface.sweep import UNFIT
from numdrift.workers.locating.alignment import Lane
from numdrift.workers.locating.fitting import Fitting
from numdrift.workers.locating.formulas import Tree, replaced, subtrees, written
from numdrift.workers.locating.matching import FEWEST_TOKENS, nearest_columns, token_errors
from numdrift.workers.locating.points import PROBE, Point, watching
from numdrift.workers.locating.record import Value
from numdrift.workers.locating.rewrites import Rewrite, joined, rearrangements
from numdrift.workers.locating.scope import Scope, named_in, points_of, probe_ids
from numdrift.workers.locating.source_lines import source_lines
from numdrift.workers.locating.stage_replay import StageReplay
from numdrift.workers.locating.steps import steps_of
from numdrift.workers.tracing.recorder import FROM_TOKENS, IS_LOOKUP, Recorder

MOST_POINTS = 6  # that are fitted together, each in its first wrong block
FITTED_TOKENS = 32  # behind the first wrong one
COMPARED_TOKENS = 32
ONLY_MOVES = {"input", "cat", "stack", "index", "index_select", "index_put_", "copy_", "repeat", "repeat_interleave"}
ONLY_MOVES |= {"_to_copy", "to", "type_as", "reshape", "neg", "flip", "roll", "gather"}


class Fault:
    def __init__(self, replay: StageReplay, point: Point) -> None:
        self.replay, self.point = replay, point
        self.ratios = replay.ratios(point)
        self.wrong_tokens = (self.ratios > min(replay.judging.limit, 0.9 * float(self.ratios.max()))).nonzero()[:, 0]
        if not len(self.wrong_tokens):
            self.wrong_tokens = self.ratios.argmax()[None]
        lanes = [lane for lane in replay.alignment.lanes if point in lane.matches]
        self.lane: Lane = max(lanes, key=lambda own: self._wrong_in(own.matches[point].value))
        self.match = self.lane.matches[point]
        self.right: list[torch.Tensor] = []  # whatever the reference computes on the way, a row for each token
        self.changed: list[torch.Tensor] = []  # and what only the fitted formulas do
        self.fits: list[tuple[Rewrite, int]] = []
        self._examine()

    def _wrong_in(self, value: Value) -> tuple:
        wrong = int(torch.isin(value.positions, self.wrong_tokens).sum())
        return wrong > 0, int(value.positions[0]) == 0 and wrong >= FEWEST_TOKENS - 1, wrong

    def _examine(self) -> None:
        replay, point, tokens = self.replay, self.point, len(self.replay.feed.ids)
        own: dict[Point, torch.Tensor] = {}
        given: dict[Point, torch.Tensor] = {}
        recorder = Recorder()
        recorder.begin((1, tokens), {0: range(tokens)})
        names = named_in(replay.points, point.block)

        def observe(each: Point, rows: torch.Tensor) -> None:
            if each in names.values():
                given[each] = rows
                own.setdefault(each, rows)

        with contextlib.ExitStack() as stack:
            with recorder:
                model, self.own = stack.enter_context(replay.up_to(point, Recipe(), "float64", observe))
            self.own = self.own.cpu()
            (step,) = recorder.steps
            if len(step.places) == tokens:
                self.right = [rows for name, rows in step.values.items() if not name.endswith("last")]
            positions, target = replay.alignment.theirs(point) or (None, None)
            if point.kind == "head" or positions is None or not target.isfinite().all():
                return
            end = int(self.wrong_tokens[0]) + FITTED_TOKENS
            if replay.recipe.output != "logits":
                end = tokens  # attention may look ahead
            values, before = (
                {name: found[each][:, :end] for name, each in names.items() if each in found} for found in (given, own)
            )
            unseen = [
                each for each in replay.alignment.unseen_before(self.lane, point) if each not in self.lane.matches
            ]
            theirs = positions[positions < end].to(replay.device), target[positions < end].to(replay.device)
            floor = float(replay.floors(point)[positions].mean())
            with torch._C.DisableTorchFunction():
                scope = Scope(model, replay.network.blocks, point.block, values)
                fitting = Fitting(scope, names, before, unseen, point, theirs, floor)
                self.fits = fitting.search(self._starts())
                self._note_parts(fitting)

    def _starts(self) -> list[int]:
        """A fault of decoding starts with a step."""
        first = int(self.wrong_tokens[0])
        return [0, first] if first > 1 and first in self.replay.record.starts else [0]

    def _note_parts(self, fitting: Fitting) -> None:
        def parts(point: Point, trees: Iterator[Tree], changed: dict | None = None) -> Iterator[torch.Tensor]:
            for tree in dict.fromkeys(own for own in trees if isinstance(own, tuple)):
                with contextlib.suppress(*UNFIT):
                    rows = fitting.scope.part(tree, point, changed)
                    if rows.ndim == 4 and rows.shape[1] > 1:
                        yield rows[0].flatten(1).double().cpu()

        for point in fitting.open:
            self.right += parts(
                point, (part for step in fitting.steps.get(point, ()) for part in subtrees(step.tree()))
            )
        for rewrite, _ in self.fits[:1]:
            for point, tree in rewrite.formulas.items():
                self.changed += parts(point, subtrees(tree))

    def _is_among(self, value: Value, tensors: list[torch.Tensor], rank: int, tolerance: float) -> bool:
        """Whether each of its columns is one of theirs."""
        rows = value.rows[:, rank * value.width : (rank + 1) * value.width].double()
        shortest = min((len(own) for own in tensors), default=0)
        kept = (value.positions < shortest).nonzero()[-COMPARED_TOKENS:, 0]
        if len(kept) < (FEWEST_TOKENS - 1 if self.replay.precision.endswith("16") else 2) or not rows.isfinite().all():
            return False
        pool, rows = torch.cat([own[value.positions[kept]] for own in tensors], 1), rows[kept]
        return bool(rows.any() and token_errors(pool[:, nearest_columns(pool, rows)], rows).max() <= tolerance)

    def lines(self) -> list[dict[str, Any]]:
        lane, number = self.lane, self.wrong_rank or 0
        rank = self.replay.record.ranks[number]
        values = [value for value in lane.values if number < value.ranks]
        wrong = self.match.value.nodes[min(number, self.match.value.ranks - 1)]
        earlier = itertools.takewhile(lambda own: own is not self.point, lane.matches)
        stops = {lane.matches[own].value.nodes[number] for own in earlier if number < lane.matches[own].value.ranks}
        reader = self._reader(rank.nodes, wrong) if self._is_misplaced(rank.nodes, wrong, stops) else None
        between = set(rank.between([wrong], stops - {wrong}))
        tolerance = min(self.replay.judging.tolerance, self.match.typical / 10)
        for value in (own for own in values if own.nodes[number] in between - {wrong}):
            if value.site[0] not in ONLY_MOVES and self._is_among(value, self.right, number, tolerance):
                stops.add(value.nodes[number])
        for value in (own for own in values if own.nodes[number] in between - stops):
            is_first = value.site[0] not in ONLY_MOVES and self._is_among(value, self.changed, number, tolerance)
            if is_first or (value.flags & FROM_TOKENS and value.rows.isnan().any()):
                wrong = value.nodes[number]
                break
        return source_lines(rank, rank.between([wrong], stops - {wrong}) if wrong not in stops else [], reader)

    @staticmethod
    def _is_misplaced(nodes: list[Any], wrong: int, stops: set[int]) -> bool:
        """Whether the wrong value is a right one that is used in another place."""
        while wrong not in stops and nodes[wrong].operation == "input":
            wrong = nodes[wrong].parents[0]
        return wrong in stops or bool(nodes[wrong].flags & IS_LOOKUP)

    def _reader(self, nodes: list[Any], wrong: int) -> int:
        """The operation that took it for this point."""
        later = list(itertools.dropwhile(lambda own: own is not self.point, self.lane.matches))[1:2]
        end = self.lane.matches[later[0]].value.nodes[0] if later else len(nodes)
        readers = [own for own in range(wrong + 1, min(end + 1, len(nodes))) if wrong in nodes[own].parents]
        return wrong if nodes[wrong].operation == "input" or not readers else readers[-1]

    @functools.cached_property
    def _wrong_channels(self) -> torch.Tensor:
        """Those that hold a noticeable part of the error."""
        error = (self.match.rows.double() - self.own[self.match.value.positions]).nan_to_num(1e30, 1e30, 1e30)
        sizes = (error / self.own[self.match.value.positions].norm(dim=1, keepdim=True)).norm(dim=0)
        return (sizes > 0.05 * sizes.max()).nonzero()[:, 0]

    @property
    def wrong_rank(self) -> int | None:
        value = self.match.value
        ranks = (self.match.columns[self._wrong_channels] // value.width).unique()
        return int(ranks[0]) if len(ranks) == 1 and int(self.match.columns.max()) >= value.width else None

    def shape(self) -> dict[str, Any]:
        """Of the error: where it lies, and how the engine's value stands to the reference's."""
        point, channels = self.point, self._wrong_channels
        positions, theirs = self.replay.alignment.theirs(point) or (None, None)
        is_wrong = torch.isin(positions, self.wrong_tokens)
        given, own = theirs[is_wrong], self.own[positions[is_wrong]]
        return {
            "tokens": len(positions),
            "wrong_tokens": self.wrong_tokens.tolist(),
            "width": point.width,
            "channels": [int(channels[0]), int(channels[-1])] if len(channels) else [0, point.width - 1],
            "head_size": point.inner,
            "heads": (channels // point.inner).unique().tolist(),
            "rank": self.wrong_rank,
            "is_broken": not bool(given.isfinite().all()),
            "size": float((given.norm(dim=1) / own.norm(dim=1)).median().nan_to_num(0)),
            "cosine": float(torch.cosine_similarity(given, own).median().nan_to_num(0)),
        }


def rewirings(replay: StageReplay, first: Fault) -> list[dict[str, Any]]:
    """Edits that account for the first wrong point, each with the best fit for every other wrong point."""
    by_name: dict[str, list[Point]] = {}
    for point in filter(replay.is_wrong, replay.errors):
        by_name.setdefault(point.name, []).append(point)
    by_name.pop("logits", None)
    others = [own[0] for name, own in by_name.items() if name != first.point.name][: MOST_POINTS - 1]
    if not first.fits:
        return []
    rest = [(fault.point, fault.fits[0][0]) for fault in (Fault(replay, own) for own in others) if fault.fits]

    def blocks(point: Point) -> list[int] | None:
        wrong = [own.block for own in by_name.get(point.name, [point])]
        seen = [own for own in replay.errors if own.name == point.name]
        return None if 2 * len(wrong) > len(seen) else wrong

    found = []
    for rewrite, start in first.fits:
        parts = [(first.point, rewrite), *rest]
        formulas = {own.name: (tree, blocks(point)) for point, part in parts for own, tree in part.formulas.items()}
        found.append(
            _as_edit(joined([part for _, part in parts]), formulas) | {"start": start, "blocks": blocks(first.point)}
        )
    return found


def _as_edit(parts: list[Rewrite], formulas: dict[str, tuple[Tree, list[int] | None]]) -> dict[str, Any]:
    return {
        "cause": parts[0].cause,
        "parts": [{"words": own.words, "names": [point.name for point in own.formulas]} for own in parts],
        "rewired": [json.dumps([name, written(tree), blocks]) for name, (tree, blocks) in formulas.items()],
    }


def usual_rewirings(network: Network, device: str) -> dict[str, list[dict[str, Any]]]:
    """For an engine that cannot be traced: slips of wiring, and of the positions that a decode step may have."""
    points = points_of(network, device)
    attending = next((own.block for own in points if own.side == "mixed"), 0)
    names, values = named_in(points, attending), {}

    def visit(point: Point, view: torch.Tensor) -> None:
        values.update({name: view.flatten(2).clone() for name, own in names.items() if own is point})

    with network.running("float64", device) as model:
        with watching(model, list(names.values()), PROBE[1], visit):
            model(input_ids=probe_ids(network, device))
        scope = Scope(model, network.blocks, attending, values)
        found = (steps_of(scope, names, own, values[own.name]) for own in names.values() if own.block == attending)
        steps = [own[0] for own in found if own]
    shifted = [
        Rewrite(
            {step.point: step.tree(replaced(step.form, {"position": ("+", "position", shift)}))},
            "position-ids",
            f"rotates {{}} by the position {shift:+d}",
        )
        for shift in (-1, 1)
        for step in steps
        if step.kind == "rotary"
    ]
    return {
        kind: [
            _as_edit([own], {point.name: (tree, None) for point, tree in own.formulas.items()}) for own in joined(some)
        ]
        for kind, some in (("wiring", list(rearrangements(names, steps))), ("decoding", shifted))
    }


def lines_behind(replay: StageReplay) -> list[dict[str, Any]]:
    """What the engine does with its last right value, such as pooling it."""
    lane, rank = replay.alignment.lanes[0], replay.record.ranks[0]
    if not lane.matches:
        return []
    reached = {last := list(lane.matches.values())[-1].value.nodes[0]}
    end = next(step["nodes"][1] for step in rank.steps if step["nodes"][1] > last)
    reached.update(own for own in range(last + 1, end) if reached.intersection(rank.nodes[own].parents))
    return source_lines(rank, sorted(reached - {last}))
