"""Each stage's error per token, from an engine's record: accumulated so far, and added by the stage itself.

The reference runs a batch of two. The first row runs unchanged. In the second, every value that the engine has too is
replaced by the engine's, so each step computes from exactly the engine's input. The same run in the engine's dtype
gives the normal rounding error (the floor) of both.
"""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from numdrift.protocol.architecture import TIE_WEIGHT, TOWARD_ZERO
from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.old_releases import IS_TRANSFORMERS_4
from numdrift.workers.huggingface.replay import Replay
from numdrift.workers.huggingface.routing import Choices, with_ties_flipped
from numdrift.workers.huggingface.wiring import Feed, Forward, network_part, wired
from numdrift.workers.locating.alignment import PADDED_VOCABULARY, Alignment, Reader
from numdrift.workers.locating.floors import healthy_ways
from numdrift.workers.locating.matching import Match
from numdrift.workers.locating.points import Point, Visit, watching
from numdrift.workers.locating.record import Record
from numdrift.workers.locating.scope import points_of
from numdrift.workers.tracing.stages import first_of

ACCUMULATED, ACCUMULATED_FLOOR, OWN, OWN_FLOOR, PEAK = range(5)
MENDED = 0.25  # of the own error; a fault leaves at least as much in the accumulated one
Observe = Callable[[Point, torch.Tensor, Any], None]  # a point, its two rows, and the model that runs


@dataclass(frozen=True)
class Judging:
    """As the parent judges stages."""

    precision: str
    tolerance: float  # up to which a value is the reference's
    least_floor: float
    quantile: float  # of a point's floors, below which no token's lies
    limit: float  # of an error over its floor, for rounding


class _Reached(Exception):
    pass


def _passing(hidden_states: torch.Tensor, *_: Any, **__: Any) -> Any:
    return (hidden_states,) if IS_TRANSFORMERS_4 else hidden_states


class StageReplay:
    """`errors` has (5, tokens) for each point that was seen, with NaN for tokens that were not."""

    def __init__(
        self, replay: Replay, recipe: Recipe, record: Record, feed: Feed, judging: Judging, device: str, with_head: bool
    ) -> None:
        self.replay, self.recipe, self.record, self.feed, self.device = replay, recipe, record, feed, device
        self.network, self.judging, self.precision = (
            replay.network,
            judging,
            judging.precision.removesuffix(TOWARD_ZERO),
        )
        self.in_body = self.points = points_of(self.network, device)
        if recipe.output == "logits" and with_head:
            last, width = self.points[-1], self.network.whole.get_output_embeddings().weight.shape[0]
            last.readers = [("head", "")]
            head = Point(len(self.network.blocks), "logits", "", "out", "head", width, width, last, stage="head")
            self.points = [*self.points, head]
        self.alignment = Alignment(record, self.points, judging.tolerance)
        self.outputs: dict[str, list[torch.Tensor]] = {"float64": [], "floor": []}  # the model's own, of each run
        self.errors = self._measured()
        drop_moved = functools.partial(self.alignment.drop_moved, is_mended=self._is_mended)
        for revise in (drop_moved, self.alignment.drop_guesses, self.alignment.doubt, drop_moved):
            if revise(self.is_wrong):
                self.errors = self._measured()

    @property
    def prefill(self) -> int:
        """How many tokens the engine ran in its first step."""
        return [*self.record.starts, len(self.feed.ids)][1]

    def ratios(self, point: Point) -> torch.Tensor:
        """By token, the own error over the floor. 0 where it is not known."""
        return (self.errors[point][OWN] / self.floors(point)).nan_to_num(0, torch.inf)

    def floors(self, point: Point) -> torch.Tensor:
        floor = self.errors[point][OWN_FLOOR].nan_to_num(torch.nan, torch.nan)
        usual = float(floor.nanquantile(self.judging.quantile).nan_to_num(0))
        return floor.nan_to_num(0).clamp(min=max(usual, self.judging.least_floor))

    def is_wrong(self, point: Point, match: Match | None = None) -> bool:
        ratios = self.ratios(point) if point in self.errors else torch.zeros(len(self.feed.ids))
        return bool((ratios if match is None else ratios[match.value.positions]).max() > self.judging.limit)

    def _is_mended(self, point: Point) -> bool:
        """It is wrong for the engine's input, and yet it is the value of the reference's own pass."""
        wrong = self.errors[point][:, self.ratios(point) > self.judging.limit]
        return bool((wrong[ACCUMULATED] < MENDED * wrong[OWN]).all())

    def by_stage(self) -> dict[str, Point]:
        """The point that stands for each stage: its first wrong one, or else the one closest to the limit."""
        stages: dict[str, list[Point]] = {point.stage: [] for point in self.points}
        for point in self.errors:
            stages[point.stage].append(point)
        return {name: max(own, key=self._badness) for name, own in stages.items() if own}

    def _badness(self, point: Point) -> float:
        return min(float(self.ratios(point).max()), 100 * self.judging.limit)

    def _force(self, point: Point, view: torch.Tensor) -> None:
        if self.alignment.has(point):
            positions, rows = self.alignment.theirs(point)
            view[-1, positions.to(view.device)] = rows.to(view).view(-1, *view.shape[2:])

    def _run(self, precision: str, observe: Observe, kind: str = "floor") -> None:
        def visit(point: Point, view: torch.Tensor) -> None:
            with torch._C.DisableTorchFunction():
                observe(point, view.flatten(2), forward.model)
                self._force(point, view)

        with wired(self.network, Recipe(), precision, self.device) as forward:
            watched = [point for point in self.in_body if not point.is_shared]
            states = self._watched(forward, watched, visit)([self.feed, self.feed])
        if self.points[-1].kind == "head":
            observe(self.points[-1], self.network.logits(Recipe(), states, precision), None)
        pooled = torch.stack([self.replay.pooled(self.recipe, self.feed, text) for text in states.cpu()])
        self.outputs[kind].append(self.replay.finishing(self.recipe, pooled))

    def _watched(self, forward: Forward, points: list[Point], visit: Visit) -> Forward:
        return forward.within(lambda tokens: watching(forward.model, points, tokens, visit))

    def _readers(self, point: Point, model: Any) -> list[Reader]:
        def read(kind: str, path: str, rows: torch.Tensor) -> torch.Tensor:
            if kind == "head":
                return self.network.logits(Recipe(), rows.to(self.device)).cpu()
            inputs = rows.to(self.device).view(len(rows), -1, point.inner if kind == "norm" else point.width)
            return first_of(model.get_submodule(path).forward(inputs)).flatten(1).cpu()

        kinds = ("linear", "head", "norm") if point.is_stream else ("linear", "head")
        return [functools.partial(read, kind, path) for kind, path in point.readers if kind in kinds]

    def _measured(self) -> dict[Point, torch.Tensor]:
        errors: dict[Point, torch.Tensor] = {}
        self.outputs = {kind: [] for kind in self.outputs}
        with tempfile.TemporaryDirectory() as folder:  # on disk, so that memory does not grow with depth
            files = {point: Path(folder, str(number)) for number, point in enumerate(self.points)}

            def align(point: Point, rows: torch.Tensor, model: Any) -> None:
                self.alignment.find(point, (rows := rows.cpu())[1], self._readers(point, model))
                if not self.alignment.has(point):
                    return
                positions, given = self.alignment.theirs(point)
                exact = rows[:, positions]
                save_file({"rows": exact.contiguous(), "positions": positions}, files[point])
                error = _relative(given, exact)
                # A step that turns finite input into NaN or infinity is the one at fault.
                error[1] = torch.where(exact[1].isfinite().all(1) & ~error[1].isfinite(), torch.inf, error[1])
                errors[point] = torch.full((5, rows.shape[1]), torch.nan, dtype=torch.float64)
                errors[point][:, positions] = torch.stack(
                    [error[0], 0 * error[0], error[1], 0 * error[0], given.abs().amax(1)]
                )

            def raise_floor(weight: float, is_first: bool, point: Point, rows: torch.Tensor, _: Any) -> None:
                if point in errors:
                    exact = load_file(files[point])
                    at, found = exact["positions"], errors[point]
                    floor = weight * _relative(rows.cpu()[:, exact["positions"]].double(), exact["rows"])
                    if is_first:
                        found[ACCUMULATED_FLOOR, at], found[OWN_FLOOR, at] = floor
                    else:
                        found[OWN_FLOOR, at] = torch.fmax(found[OWN_FLOOR, at], floor[1].nan_to_num(0, 0))

            self._run("float64", align, "float64")
            cuts = self.judging.precision.endswith(TOWARD_ZERO)
            for number, way in enumerate(healthy_ways(self.network.model, self.precision, cuts)):
                with way(), Choices() as choices:
                    self._run(self.precision, functools.partial(raise_floor, 1, number == 0))
            if choices.seen:
                runs = iter([lambda *_: None] * 2 + [functools.partial(raise_floor, TIE_WEIGHT, False)])
                with_ties_flipped(lambda each: self._run(each, next(runs)), self.precision)
        return errors

    def last_logits(self) -> list[torch.Tensor]:
        """The values that may be the last token's. Of a long text, a record keeps no others."""
        width, last = self.outputs["float64"][0].shape[-1], len(self.feed.ids) - 1
        behind = (value for lane in self.alignment.lanes for value in lane.values[lane.reached + 1 :])
        logits = (own for own in behind if 0 <= own.width - width < PADDED_VOCABULARY and own.positions[-1] == last)
        return [own.rows[-1, :width] for own in logits] if self.recipe.output == "logits" else []

    def output_errors(self, vector: torch.Tensor) -> torch.Tensor | None:
        """As `errors`, for what the engine returned."""
        (exact,), (rounded, *_) = self.outputs["float64"], self.outputs["floor"]
        if exact.shape[-1] != len(vector) or self.recipe.output == "scores":  # one number has no usable floor
            return None
        error, floor = _relative(vector.double(), exact), _relative(rounded.double(), exact)
        if exact[1].isfinite().all() and not error[1].isfinite():
            error[1] = torch.inf
        return torch.stack([error[0], floor[0], error[1], floor[1], vector.double().abs().max()])[:, None]

    @contextlib.contextmanager
    def up_to(
        self, last: Point, recipe: Recipe, precision: str, observe: Callable[[Point, torch.Tensor], None] | None = None
    ) -> Iterator[tuple[Any, torch.Tensor]]:
        """The model, and its value at a point from the engine's input to it. Earlier blocks are skipped.

        `observe` gets each point's value before it is replaced, and after.
        """
        found: list[torch.Tensor] = []

        def visit(point: Point, view: torch.Tensor) -> None:
            if observe:
                observe(point, view.flatten(2).clone())
            if point is last:
                found.append(view.flatten(2)[0].clone())
                raise _Reached
            if not point.is_shared:
                self._force(point, view)
            if observe:
                observe(point, view.flatten(2).clone())

        earlier = self.points[: self.points.index(last)]
        whole = [own for own in earlier if own.is_stream and own.block < last.block and self._is_whole(own)]
        start = whole[-1] if whole else None
        with wired(self.network, network_part(recipe), precision, self.device) as forward:
            for block in self.network.blocks_of(forward.model)[: start.block + 1 if start else 0]:
                block.forward = _passing
            points = self.points[self.points.index(start) if start else 0 : len(earlier) + 1]
            with contextlib.suppress(_Reached):
                states = self._watched(forward, points, visit)([Feed.of(recipe, self.feed.ids, 0, self.feed.types)])
                visit(last, self.network.logits(recipe, states, precision))
            yield forward.model, found[0]

    def _is_whole(self, point: Point) -> bool:
        return point in self.errors and not self.errors[point][PEAK].isnan().any()


def _relative(given: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    return (given - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-150)
