"""Each stage's error per token, from an engine's recording: accumulated so far, and added by the stage itself.

The reference runs a batch of two. The first row runs unchanged. In the second, every stage's value is replaced by the
engine's, so each stage computes from exactly the engine's input. The same run in the engine's dtype gives the normal
rounding error (the floor) of both.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from numdrift.protocol.architecture import TIE_WEIGHT, TOWARD_ZERO
from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.arithmetic import EagerAttention
from numdrift.workers.huggingface.module_edits import rotary_modules
from numdrift.workers.huggingface.old_releases import IS_TRANSFORMERS_4
from numdrift.workers.huggingface.replay import Replay
from numdrift.workers.huggingface.routing import Choices, with_ties_flipped
from numdrift.workers.huggingface.sweep import unless_unfit
from numdrift.workers.huggingface.wiring import Feed, network_part, wired
from numdrift.workers.tracing.recording import Recording, fingerprint, output_width, table_fingerprints
from numdrift.workers.tracing.stages import Tap, map_stages, tapped

BFLOAT16_BITS = -(1 << 16)  # of a float32
Observe = Callable[[str, int, torch.Tensor, torch.Tensor], None]  # stage, part, the reference's two rows, the engine's


@contextlib.contextmanager
def _eager_attention(model: Any) -> Iterator[None]:
    if IS_TRANSFORMERS_4:  # it cannot switch a BERT that is already loaded
        with EagerAttention():
            yield
        return
    default = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(default)


def _cut(values: torch.Tensor) -> torch.Tensor:
    return (values.float().view(torch.int32) & BFLOAT16_BITS).view(torch.float32).bfloat16()


@contextlib.contextmanager
def _cutting_rotary(model: Any) -> Iterator[None]:
    """Queries and keys turn in float32 and are cut to bfloat16. Unlike rounding, that shrinks every score."""

    def cutting(rotate: Callable, *args: Any, **kwargs: Any) -> Any:
        turned = rotate(
            *(arg.float() if isinstance(arg, torch.Tensor) and arg.is_floating_point() else arg for arg in args),
            **kwargs,
        )
        return tuple(map(_cut, turned)) if isinstance(turned, tuple) else _cut(turned)

    with contextlib.ExitStack() as stack:
        for source in {sys.modules[type(module).__module__] for module in rotary_modules(model)}:
            if rotate := getattr(source, "apply_rotary_pos_emb", None):
                stack.enter_context(
                    mock.patch.object(source, "apply_rotary_pos_emb", functools.partial(cutting, rotate))
                )
        yield


def _taps(model: Any, recording: Recording, row: int) -> list[Tap]:
    return [tap for tap in map_stages(model, model.config.model_type).taps if recording.has(row, tap.stage)]


def stage_errors(
    replay: Replay,
    recipe: Recipe,
    recording: Recording,
    row: int,
    feed: Feed,
    vector: torch.Tensor,
    precision: str,
    device: str,
) -> dict[str, torch.Tensor]:
    """By stage, (5, tokens): accumulated error, its floor, own error, its floor, and the largest magnitude."""
    model, cuts, precision = replay.network.model, precision.endswith(TOWARD_ZERO), precision.removesuffix(TOWARD_ZERO)
    # Healthy attention kernels differ in what they round to half precision on the way: scores, probabilities, neither.
    backends: dict[str, Callable] = {"default": contextlib.nullcontext}
    if precision.endswith("16") and model.config._attn_implementation != "eager":
        backends["eager"] = functools.partial(_eager_attention, model)
    if cuts and rotary_modules(model):
        backends["cutting"] = functools.partial(_cutting_rotary, model)

    def run(arithmetic: str, observe: Observe) -> None:
        def visit(tap: Tap, part: int, value: torch.Tensor) -> torch.Tensor:
            start = sum(output_width(module) for module in tap.modules[:part])
            theirs = recording.read(row, tap.stage)[:, start : start + value.shape[-1]].to(value.device)
            observe(tap.stage, part, value, theirs)
            return torch.stack([value[0], theirs.to(value.dtype)])

        with (
            wired(replay.network, Recipe(), arithmetic, device) as forward,
            tapped(_taps(forward.model, recording, row), visit),
        ):
            states = forward([feed, feed]).cpu()
        vectors = replay.finishing(recipe, torch.stack([replay.pooled(recipe, feed, text) for text in states]))
        if vectors.shape[-1] == len(vector) and recipe.output != "scores":  # one number has no usable floor
            observe("head" if recipe.output == "logits" else "pooler", 0, vectors[:, None], vector[None])

    squares: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64))
    peaks: dict[str, torch.Tensor] = {}
    with tempfile.TemporaryDirectory() as folder:  # on disk, so that memory does not grow with depth

        def keep(backend: str, stage: str, part: int, ours: torch.Tensor, _: torch.Tensor) -> None:
            save_file({"rows": ours.cpu().contiguous()}, Path(folder) / f"{backend}.{stage}.{part}")

        def measure(stage: str, part: int, exact: torch.Tensor, theirs: torch.Tensor) -> None:
            rounded = [load_file(Path(folder) / f"{name}.{stage}.{part}")["rows"].to(exact) - exact for name in runs]
            rounded[len(backends) :] = [TIE_WEIGHT * error for error in rounded[len(backends) :]]
            terms = torch.stack([theirs.to(exact) - exact, exact, *rounded])  # (terms, the two rows, tokens, width)
            squares[stage] = squares[stage] + terms.square().sum(-1).cpu()
            peak = theirs.double().abs().amax(-1).cpu()
            peaks[stage] = torch.maximum(peaks.get(stage, peak), peak)

        for backend, attention in backends.items():
            with attention(), Choices() as choices:
                run(precision, functools.partial(keep, backend))
        runs = list(backends)
        if choices.seen:
            runs.append("ties")
            with_ties_flipped(lambda each: run(each, functools.partial(keep, "ties")), precision)
        run("float64", measure)
    found = {}
    for stage, (error, size, floor, *others) in squares.items():
        for other in others:
            floor[1] = torch.where(other[1].isfinite() & (other[1] > floor[1]), other[1], floor[1])
        error, floor = ((term / size.clamp(min=1e-300)).sqrt() for term in (error, floor))
        # A stage that turns finite input into NaN or infinity is the one at fault.
        error[1] = torch.where(size[1].isfinite() & ~error[1].isfinite(), torch.inf, error[1])
        found[stage] = torch.stack([error[0], floor[0], error[1], floor[1], peaks[stage]])
    return found


def reference_fingerprints(replay: Replay, precision: str, device: str) -> dict[str, torch.Tensor]:
    """Taken during a pass, which shows each layer's dtype."""
    found = {}

    def visit(tap: Tap, part: int, value: torch.Tensor) -> None:
        if part == 0 and (taken := fingerprint(tap, value)) is not None:
            found[tap.stage] = taken

    with wired(replay.network, Recipe(), precision, device) as forward:
        stages = map_stages(forward.model, forward.model.config.model_type)
        with tapped(stages.taps, visit):
            forward([Feed.of(Recipe(), (5, 6), 0)])
        return {**found, **table_fingerprints(stages)}


class _Reached(Exception):
    pass


def _passing(hidden_states: torch.Tensor, *_: Any, **__: Any) -> Any:
    return (hidden_states,) if IS_TRANSFORMERS_4 else hidden_states


def stage_value(
    replay: Replay, recipe: Recipe, recording: Recording, ids: tuple[int, ...], stage: str, precision: str, device: str
) -> torch.Tensor | None:
    """One stage alone, from the input that the engine gave it. None if the model cannot run the recipe.

    Blocks in front of the stage's are skipped, and the pass ends there.
    """
    parts: list[torch.Tensor] = []

    def visit(tap: Tap, part: int, value: torch.Tensor) -> torch.Tensor | None:
        if tap.stage != stage:
            start = sum(output_width(module) for module in tap.modules[:part])
            return recording.read(0, tap.stage)[None, :, start : start + value.shape[-1]].to(value)
        parts.append(value[0])
        if len(parts) == len(tap.modules):
            raise _Reached
        return None

    with unless_unfit(), wired(replay.network, network_part(recipe), precision, device) as forward:
        taps = _taps(forward.model, recording, 0)
        taps = taps[: [tap.stage for tap in taps].index(stage) + 1]
        skipped = [number for number, tap in enumerate(taps[:-1]) if tap.stage.endswith(".output")]
        for number in skipped:
            taps[number].modules[0].forward = _passing
        try:
            with tapped(taps[max(skipped, default=0) :], visit):
                forward([Feed.of(recipe, ids, 0)])
        except _Reached:
            return torch.cat(parts, -1).cpu()
    return None
