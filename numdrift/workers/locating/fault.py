"""All that a trace tells about a wrong point: the shape of its error, and the formulas that fit it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.sweep import UNFIT, unless_unfit
from numdrift.workers.locating.alignment import Lane
from numdrift.workers.locating.fitting import Fitting
from numdrift.workers.locating.formulas import REARRANGING, Tree, functions_in, names_in, subtrees
from numdrift.workers.locating.matching import FEWEST_TOKENS
from numdrift.workers.locating.points import Point
from numdrift.workers.locating.record import Value
from numdrift.workers.locating.rewrites import Rewrite
from numdrift.workers.locating.scope import OWN, Scope, named_in
from numdrift.workers.locating.stage_replay import StageReplay
from numdrift.workers.tracing.recorder import Recorder

LEAST_FINITE = 32  # values of the wrong tokens
FITTED_TOKENS = 24  # behind the first wrong one


class FittedSlip(NamedTuple):
    """What the formula that fits has in common with the model's."""

    cause: str
    keeps_operands: bool  # it takes the same values in the same order
    keeps_numbers: bool
    skips_a_step: bool
    new_functions: set[str]  # that the model's has not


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
        self.slip: FittedSlip | None = None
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
            usable = positions < end
            theirs = positions[usable].to(replay.device), target[usable].to(replay.device)
            floor = float(replay.floors(point)[positions].mean())
            with torch._C.DisableTorchFunction():
                scope = Scope(model, replay.network.blocks, point.block, values, replay.prefill)
                fitting = Fitting(scope, names, before, unseen, point, theirs, floor)
                # Many formulas give nothing but NaN and zeros.
                wrong = target[usable & torch.isin(positions, self.wrong_tokens)]
                if len(wrong) and (wrong.isfinite().all() or wrong.nan_to_num(0, 0, 0).count_nonzero() >= LEAST_FINITE):
                    with unless_unfit():  # the place stands without a formula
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
                        if rows.shape[1] == rows.shape[3]:  # scores, of which a prefill has only its own keys
                            yield rows[0, ..., : int(self.match.value.positions.max()) + 1].flatten(1).double().cpu()

        usual = set()
        for point in fitting.open:
            trees = [part for step in fitting.steps.get(point, ()) for part in subtrees(step.tree())]
            self.right += parts(point, iter(trees))
            usual.update(trees)
        for rewrite, start in self.fits[:1]:
            values = fitting.values(rewrite.formulas, start)
            self.edited = [rows[0].cpu() for rows in values.values()][:1]
            for step in (own[0] for point, own in fitting.steps.items() if own and point.name in values):
                spoilt = (part for part in subtrees(step.tree()) if values.keys() & names_in(part) and _computes(part))
                self.changed += parts(step.point, spoilt, values) if step.point not in rewrite.formulas else []
            kept = []
            for point, tree in rewrite.formulas.items():
                self.changed += parts(point, (part for part in subtrees(tree) if part not in usual and _computes(part)))
                forms = [step.tree() for step in fitting.steps.get(point, ()) if OWN not in names_in(tree)] or [OWN]
                keeps_numbers = any(_numbers(tree) <= _numbers(own) for own in forms)
                is_as_long = len(list(subtrees(tree))) >= min(len(list(subtrees(own))) for own in forms)
                kept.append((_operands(tree) in map(_operands, forms), keeps_numbers, is_as_long))
            new = set().union(*map(functions_in, rewrite.formulas.values())).difference(*map(functions_in, usual))
            keeps_operands, keeps_numbers, is_as_long = map(all, zip(*kept))
            self.slip = FittedSlip(rewrite.cause, keeps_operands, keeps_numbers, not is_as_long, new)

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


def _computes(tree: Tree) -> bool:
    return any(isinstance(part, tuple) and part[0] not in REARRANGING for part in subtrees(tree))


def _numbers(tree: Tree) -> set[float]:
    return {part for part in subtrees(tree) if isinstance(part, (int, float))}


def _operands(tree: Tree) -> list[Tree]:
    """Its names, and the functions that only rearrange them, in order."""
    parts = (part[0] if isinstance(part, tuple) else part for part in subtrees(tree))
    return [part for part in parts if part in names_in(tree) or part in REARRANGING]
