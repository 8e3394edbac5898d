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
from numdrift.workers.locating.formulas import REARRANGING, Tree, names_in, replaced, subtrees, written
from numdrift.workers.locating.matching import FEWEST_TOKENS, nearest_columns, token_errors
from numdrift.workers.locating.points import PROBE, Point, watching
from numdrift.workers.locating.record import Value
from numdrift.workers.locating.rewrites import Rewrite, joined, rearrangements
from numdrift.workers.locating.scope import OWN, Scope, named_in, points_of, probe_ids
from numdrift.workers.locating.source_lines import source_lines
from numdrift.workers.locating.stage_replay import StageReplay
from numdrift.workers.locating.steps import steps_of
from numdrift.workers.tracing.recorder import FROM_TOKENS, IS_LOOKUP, IS_PRODUCT, IS_VIEW, Recorder

MOST_POINTS = 6  # that are fitted together, each in its first wrong block
FITTED_TOKENS = 24  # behind the first wrong one
COMPARED_TOKENS = 32
ONLY_MOVES = {"input", "cat", "stack", "index", "index_select", "index_put_", "copy_", "repeat", "repeat_interleave"}
ONLY_MOVES |= {"_to_copy", "to", "type_as", "reshape", "neg", "flip", "roll", "gather"}


class WrongPoint:
    def __init__(self, replay: StageReplay, point: Point, like: str = "") -> None:
        """`like` are the words of a fit that is to be preferred."""
        self.replay, self.point, self.like = replay, point, like
        self.ratios = replay.ratios(point)
        self.wrong_tokens = (self.ratios > min(replay.judging.limit, 0.9 * float(self.ratios.max()))).nonzero()[:, 0]
        if not len(self.wrong_tokens):
            self.wrong_tokens = self.ratios.argmax()[None]
        lanes = [lane for lane in replay.alignment.lanes if point in lane.matches]
        self.lane: Lane = max(lanes, key=lambda own: self._wrong_in(own.matches[point].value))
        self.match = self.lane.matches[point]
        self.right: list[torch.Tensor] = []  # whatever the reference computes on the way, a row for each token
        self.changed: list[torch.Tensor] = []  # and what only the fitted formulas do
        self.edited: list[torch.Tensor] = []  # the first point's value under them
        self.keeps_operands = True  # the best fit takes the same values in the same order
        self.skips_a_step = False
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
            positions, target = replay.alignment.theirs(point)
            if point.kind == "head":
                return
            end = int(self.wrong_tokens[0]) + FITTED_TOKENS
            if replay.recipe.output != "logits":
                end = tokens  # attention may look ahead
            values, before = (
                {name: found[each][:, :end] for name, each in names.items() if each in found} for found in (given, own)
            )
            earlier = replay.alignment.unseen_before(self.lane, point)
            unseen = [each for each in earlier if each not in self.lane.matches and each.block == point.block]
            usable = (positions < end) & target.isfinite().all(1)
            theirs = positions[usable].to(replay.device), target[usable].to(replay.device)
            floor = float(replay.floors(point)[positions].mean())
            with torch._C.DisableTorchFunction():
                scope = Scope(model, replay.network.blocks, point.block, values)
                fitting = Fitting(scope, names, before, unseen, point, theirs, floor)
                if torch.isin(positions[usable], self.wrong_tokens).any():
                    self.fits = fitting.search(self._starts(), self.like)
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
                    if rows.ndim == 4 and rows.shape[1] > 1 and rows.is_floating_point():
                        yield rows[0].flatten(1).double().cpu()

        usual = set()
        for point in fitting.open:
            trees = [part for step in fitting.steps.get(point, ()) for part in subtrees(step.tree())]
            self.right += parts(point, iter(trees))
            usual.update(trees)
        for rewrite, start in self.fits[:1]:
            self.edited = [rows[0].cpu() for rows in fitting.values(rewrite.formulas, start).values()][:1]
            for point, tree in rewrite.formulas.items():
                self.changed += parts(point, (part for part in subtrees(tree) if part not in usual and _computes(part)))
                forms = [step.tree() for step in fitting.steps.get(point, ())] or [OWN]
                self.keeps_operands &= _operands(tree) in map(_operands, forms)
                self.skips_a_step |= len(list(subtrees(tree))) < min(len(list(subtrees(own))) for own in forms)

    def _is_among(self, value: Value, tensors: list[torch.Tensor], in_any_order: bool) -> bool:
        """Whether it is one of them, or made of their columns."""
        number, tolerance = self.wrong_rank or 0, min(self.replay.judging.tolerance, self.match.typical / 10)
        rows = value.rows[:, number * value.width : (number + 1) * value.width].double()
        kept = (value.positions < min((len(own) for own in tensors), default=0)).nonzero()[-COMPARED_TOKENS:, 0]
        is_telling = len(kept) >= (FEWEST_TOKENS - 1 if self.replay.precision.endswith("16") else 2)
        if not (len(kept) and rows.any() and rows.isfinite().all()):
            return False
        rows, theirs = rows[kept], [own[value.positions[kept]] for own in tensors]
        if in_any_order and is_telling:
            pool = torch.cat(theirs, 1)
            theirs = [pool[:, nearest_columns(pool, rows)]]
        return any(own.shape == rows.shape and token_errors(own, rows).max() <= tolerance for own in theirs)

    def lines(self) -> list[dict[str, Any]]:
        number = self.wrong_rank or 0
        rank = self.replay.record.ranks[number]
        values = {value.nodes[number]: value for value in self.lane.values if number < value.ranks}
        nodes = {own: match.value.nodes[min(number, match.value.ranks - 1)] for own, match in self.lane.matches.items()}
        later = list(itertools.dropwhile(lambda own: own is not self.point, nodes))
        wrong, right = nodes[self.point], {node for own, node in nodes.items() if own not in later}
        made = (node for node in rank.between([wrong], right - {wrong}) if node in values)
        wrong = next((node for node in made if _are_the_same(values[node], self.match.value)), wrong)  # no copy
        reach = rank.between([nodes[own] for own in later[:2]], right - {wrong})
        between = [node for node in rank.between([wrong], right - {wrong}) if node in values]
        for node in between[:-1]:
            value = values[node]
            is_right = self.keeps_operands or value.site[0] not in ONLY_MOVES
            is_right = is_right and self._is_among(value, self.right, not value.flags & FROM_TOKENS)
            if is_right and not (value.flags & IS_PRODUCT and self._is_among(value, self.edited, False)):
                right.add(node)
        unsure = [node for node in between if node not in right]
        as_edited = [node for node in unsure if self._is_the_edited(values[node])]
        wrong = next((node for node in unsure if self._is_first_wrong(values[node])), [wrong, *as_edited][-1])
        if wrong in right or rank.nodes[wrong].flags & IS_LOOKUP:  # a right value, in the wrong place
            readers = [node for node in reach if wrong in rank.nodes[node].parents]
            return source_lines(rank, readers[-1:] or [wrong], is_misplaced=True)
        found = rank.between([wrong], right)
        moves = all(rank.nodes[node].flags & IS_VIEW or rank.nodes[node].operation in ONLY_MOVES for node in found)
        computed = (node for node in found if node in values and values[node].site[0] not in ONLY_MOVES)
        suspect = next((node for node in computed if values[node].flags & FROM_TOKENS), wrong)
        likeliest = dict.fromkeys([*rank.between([suspect], right)[::-1], *found])
        return source_lines(rank, list(likeliest), is_misplaced=moves or self.skips_a_step)

    def _is_the_edited(self, value: Value) -> bool:
        return any(own.shape[1] == value.width for own in self.edited) and self._is_among(value, self.edited, True)

    def _is_first_wrong(self, value: Value) -> bool:
        if value.flags & FROM_TOKENS and value.rows.isnan().any():
            return True
        return value.site[0] not in ONLY_MOVES and self._is_among(value, self.changed, True)

    @functools.cached_property
    def _wrong_channels(self) -> torch.Tensor:
        """Those that hold a noticeable part of the error."""
        error = (self.match.rows.double() - self.own[self.match.value.positions]).nan_to_num(1e30, 1e30, 1e30)
        sizes = (error / self.own[self.match.value.positions].norm(dim=1, keepdim=True)).norm(dim=0)
        return (sizes > 0.05 * sizes.max()).nonzero()[:, 0]

    @functools.cached_property
    def wrong_rank(self) -> int | None:
        value = self.match.value
        ranks = (self.match.columns[self._wrong_channels] // value.width).unique()
        return int(ranks[0]) if len(ranks) == 1 and int(self.match.columns.max()) >= value.width else None

    def shape(self) -> dict[str, Any]:
        """Of the error: where it lies, and how the engine's value stands to the reference's."""
        point, channels = self.point, self._wrong_channels
        positions, theirs = self.replay.alignment.theirs(point)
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


def _are_the_same(one: Value, other: Value) -> bool:
    return one is other or (other.site[0] == "input" and torch.equal(one.rows, other.rows))


def _computes(tree: Tree) -> bool:
    return any(isinstance(part, tuple) and part[0] not in REARRANGING for part in subtrees(tree))


def _operands(tree: Tree) -> list[Tree]:
    """Its names, and the functions that only rearrange them, in order."""
    parts = (part[0] if isinstance(part, tuple) else part for part in subtrees(tree))
    return [part for part in parts if part in names_in(tree) or part in REARRANGING]


def rewirings(replay: StageReplay, first: WrongPoint) -> list[dict[str, Any]]:
    """Edits that account for the first wrong point, each with the best fit for every other wrong point."""
    by_name: dict[str, list[Point]] = {}
    for point in filter(replay.is_wrong, replay.errors):
        by_name.setdefault(point.name, []).append(point)
    by_name.pop("logits", None)
    others = [own[0] for name, own in by_name.items() if name != first.point.name][: MOST_POINTS - 1]
    if not first.fits:
        return []
    rest = [
        (fault.point, fault.fits[0][0])
        for fault in (WrongPoint(replay, own, first.fits[0][0].words) for own in others)
        if fault.fits
    ]

    def blocks(point: Point) -> list[int] | None:
        wrong = [own.block for own in by_name.get(point.name, [point])]
        seen = [own for own in replay.errors if own.name == point.name]
        return None if 2 * len(wrong) > len(seen) else wrong

    found = []
    for rewrite, start in first.fits:
        parts = [(first.point, rewrite), *rest]
        formulas = {own.name: (tree, blocks(point)) for point, part in parts for own, tree in part.formulas.items()}
        found.append(
            _as_edit(joined((part for _, part in parts), across_stages=True), formulas)
            | {"start": start, "blocks": blocks(first.point)}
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
