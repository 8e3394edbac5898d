"""Replay one stage alone, from the input that an engine gave it."""

from __future__ import annotations

import contextlib
import traceback
from typing import Any
from unittest import mock

import torch

from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.releases import IS_TRANSFORMERS_4
from numdrift.workers.huggingface.replay import UNFIT, Replay
from numdrift.workers.huggingface.wiring import Feed, network_part, wired
from numdrift.workers.tracing.recording import Recording, output_width
from numdrift.workers.tracing.stages import Tap, map_stages, tapped


class _Reached(Exception):
    pass


def _passing(hidden_states: torch.Tensor, *_: Any, **__: Any) -> Any:
    return (hidden_states,) if IS_TRANSFORMERS_4 else hidden_states


def stage_value(
    replay: Replay, recipe: Recipe, recording: Recording, ids: tuple[int, ...], stage: str, precision: str, device: str
) -> torch.Tensor | None:
    """Blocks in front of the stage's are skipped, and the pass ends there. None if the model cannot run the recipe."""
    parts: list[torch.Tensor] = []

    def visit(tap: Tap, part: int, value: torch.Tensor) -> torch.Tensor | None:
        if tap.stage != stage:
            start = sum(output_width(module) for module in tap.modules[:part])
            return recording.read(0, tap.stage)[None, :, start : start + value.shape[-1]].to(value)
        parts.append(value[0])
        if len(parts) == len(tap.modules):
            raise _Reached
        return None

    try:
        model = replay.network.under(recipe.config).model
        taps = [tap for tap in map_stages(model, model.config.model_type).taps if recording.has(0, tap.stage)]
        taps = taps[: [tap.stage for tap in taps].index(stage) + 1]
        skipped = [number for number, tap in enumerate(taps[:-1]) if tap.stage.endswith(".output")]
        with contextlib.ExitStack() as stack:
            for number in skipped:
                stack.enter_context(mock.patch.object(taps[number].modules[0], "forward", _passing))
            forward = stack.enter_context(wired(replay.network, network_part(recipe), precision, device))
            stack.enter_context(tapped(taps[max(skipped, default=0) :], visit))
            forward([Feed.of(recipe, ids, 0)])
    except _Reached:
        return torch.cat(parts, -1).cpu()
    except UNFIT:
        traceback.print_exc()
    return None
