"""The reference's requests about an engine's record. `trace` names the record, its tokens, and how it is judged."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from numdrift.protocol.channel import Message
from numdrift.protocol.inputs import NO_TEXT, Input
from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.replay import Replay
from numdrift.workers.huggingface.sweep import unless_unfit
from numdrift.workers.huggingface.wiring import Feed, wired
from numdrift.workers.locating.fault import WrongPoint
from numdrift.workers.locating.operations import Operations, lines_behind
from numdrift.workers.locating.record import Record
from numdrift.workers.locating.rewirings import rewirings, usual_rewirings
from numdrift.workers.locating.scope import points_of
from numdrift.workers.locating.stage_replay import OWN, Judging, StageReplay
from numdrift.workers.tracing.fingerprints import fingerprint, table_fingerprints
from numdrift.workers.tracing.recorder import MOST_VALUES
from numdrift.workers.tracing.stages import Tap, map_stages, tapped

KEPT_TRACES = 4


class Locating:
    replay: Replay
    traces: dict[str, StageReplay]

    def _aligned(self, trace: dict[str, Any], text: Input) -> StageReplay:
        if (key := repr(trace)) not in self.traces:
            recipe, ids = Recipe.from_dict(trace["recipe"]), tuple(trace["ids"])
            feed = Feed.of(Recipe(), ids, 0, self.replay.tokenizing.types(replace(recipe, token_ids=ids), text))
            vocabulary = self.replay.network.model.get_input_embeddings().num_embeddings
            with_head = trace["with_head"] and len(ids) * vocabulary <= MOST_VALUES
            record, judging = Record(trace["paths"], trace["row"]), Judging(**trace["judging"])
            found = StageReplay(self.replay, recipe, record, feed, judging, trace["device"], with_head)
            self.traces = dict([*self.traces.items(), (key, found)][-KEPT_TRACES:])
        return self.traces[key]

    def stage_errors(self, trace: dict[str, Any], vector: np.ndarray, text: Input = NO_TEXT) -> Message:
        """By stage, (5, tokens): accumulated error, its floor, own error, its floor, and the largest magnitude."""
        replay = self._aligned(trace, text)
        found = {stage: replay.errors[point] for stage, point in replay.by_stage().items()}
        last = "head" if replay.recipe.output == "logits" else "pooler"
        outputs = [torch.tensor(vector)] if len(vector) else [] if last in found else replay.last_logits()
        if options := [errors for own in outputs if (errors := replay.output_errors(own)) is not None]:
            found[last] = min(options, key=lambda errors: float(errors[OWN].nan_to_num(torch.inf)))
        ends = [last] if last == "head" or last in found else []
        stages = list(dict.fromkeys([*(point.stage for point in replay.points), *ends]))
        streams = [point for point in replay.points if point.is_stream]
        body = {"stages": stages, "reaches_the_end": all(point in replay.errors for point in streams[-1:])}
        body["logit_factor"] = next((lane.logit_factor for lane in replay.alignment.lanes), 1.0)
        return Message(body, {stage: errors.numpy() for stage, errors in found.items()})

    def stage_fault(self, trace: dict[str, Any], stage: str, text: Input = NO_TEXT) -> Message:
        """The source lines of a wrong stage, the shape of its error, and the edits that fit it."""
        replay = self._aligned(trace, text)
        if (point := replay.by_stage().get(stage)) is None:
            return Message({"lines": lines_behind(replay), "shape": {}, "rewirings": []})
        fault = WrongPoint(replay, point)
        operations = Operations(fault)
        shape = fault.shape() | {"is_random": operations.are_random}
        fits = [] if shape["is_random"] else rewirings(replay, fault)
        return Message({"lines": operations.lines(), "shape": shape, "rewirings": fits})

    def stage_value(
        self, trace: dict[str, Any], stage: str, recipe: dict | None, precision: str, text: Input = NO_TEXT
    ) -> Message:
        """The stage's output under the recipe, or without one the engine's. Empty if the model cannot run that way."""
        replay = self._aligned(trace, text)
        point = replay.by_stage()[stage]
        positions, value = replay.alignment.theirs(point)
        if recipe is not None:
            value = None
            with unless_unfit(), replay.up_to(point, Recipe.from_dict(recipe), precision) as (_, own):
                value = own.cpu()[positions] if own.shape[1] == point.width else None
        return Message() if value is None else Message({}, {"value": value.double().flatten().numpy()})

    def usual_rewirings(self, device: str) -> Message:
        found: dict[str, list] = {"wiring": [], "decoding": []}
        with unless_unfit():
            found = usual_rewirings(self.replay.network, device)
        return Message(found)

    def linear_stages(self, device: str) -> Message:
        """Each linear layer's stage, by its name."""
        points = points_of(self.replay.network, device)
        return Message({"stages": {point.module: point.stage for point in points if point.kind == "linear"}})

    def fingerprints(self, precision: str, device: str) -> Message:
        """Taken during a pass, which shows each layer's dtype."""
        found = {}

        def visit(tap: Tap, part: int, value: torch.Tensor) -> None:
            if part == 0 and (taken := fingerprint(tap, value)) is not None:
                found[tap.stage] = taken

        with wired(self.replay.network, Recipe(), precision, device) as forward:
            stages = map_stages(forward.model)
            with tapped(stages.taps, visit):
                forward([Feed.of(Recipe(), (5, 6), 0)])
            found |= table_fingerprints(stages)
        return Message({}, {name: value.numpy() for name, value in found.items()})
