"""The values of the reference that an engine is likely to have too, found by running it, and the stage of each."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import modeling_utils

from numdrift.workers.huggingface.module_edits import is_activation, is_linear, recurrent_modules
from numdrift.workers.huggingface.sweep import patched
from numdrift.workers.tracing.stages import first_of, states_among

PROBE = (2, 11)  # texts and tokens; few models have an axis of that length
BLOCK_INPUT = "block_input"
PARTS = {"attention": "attn|attention", "mlp": "mlp|ffn|feed_?forward|moe|intermediate|output|fc|dense|act"}

Event = tuple[str, str, int]  # a module, which of its tensors, and the number of the call
Visit = Callable[["Point", torch.Tensor], None]  # gets a view of (texts, tokens, ...), which it may change in place


@dataclass(eq=False)
class Point:
    block: int  # -1 in front of the blocks, and their number behind them
    name: str  # as formulas call it; the same in every block
    module: str
    side: str  # the module's "in" or "out"; or the "query", "key", "value" or "mixed" of its attention
    kind: str  # of what makes it: "linear", "norm", "activation", "table", "experts", "head" or ""
    width: int
    inner: int  # the last axis, such as one head
    source: Point | None = None  # the input of its module
    axes: dict[Event, int] = field(default_factory=dict)  # where it appears, and its token axis there
    readers: list[tuple[str, str]] = field(default_factory=list)  # the kind and name of modules that take it
    stage: str = ""
    is_stream: bool = False  # it is the residual stream
    is_shared: bool = False  # by all texts, so that it cannot be changed for one
    ends_a_part: bool = False

    @property
    def is_in_every_engine(self) -> bool:
        """So that where it is not found, it is likely to be wrong."""
        return self.kind == "linear" or self.ends_a_part or self.stage.endswith("post_norm")

    @property
    def feeds_a_linear(self) -> bool:
        return any(kind in ("linear", "head") for kind, _ in self.readers)


def kind_of(path: str, module: Any) -> str:
    if isinstance(module, torch.nn.Embedding):
        return "table"
    if "Norm" in type(module).__name__ and not any(map(is_linear, module.modules())):
        return "norm"
    if path.endswith(".experts"):
        return "experts"
    return "linear" if is_linear(module) else "activation" if is_activation(module) else ""


@contextlib.contextmanager
def _events(model: Any, wanted: Callable[[str], bool], seen: Callable[[Event, torch.Tensor], None]) -> Iterator[None]:
    calls: Counter = Counter()
    paths = {module: path for path, module in model.named_modules() if wanted(path)}

    def note(module: Any, side: str, tensor: Any) -> None:
        if module in paths and isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            calls[paths[module], side] += 1
            seen((paths[module], side, calls[paths[module], side]), tensor)

    def attend(own: Callable, module: Any, *args: Any, **kwargs: Any) -> Any:
        for side, tensor in zip(("query", "key", "value"), args):
            note(module, side, tensor)
        note(module, "mixed", first_of(output := own(module, *args, **kwargs)))
        return output

    def before(module: Any, args: tuple, kwargs: dict) -> None:
        note(module, "in", states_among(args, kwargs))

    with contextlib.ExitStack() as stack:
        for module in paths:
            stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(lambda own, _, output: note(own, "out", first_of(output))))
        for source in {sys.modules[type(module).__module__] for module in paths}:
            if eager := getattr(source, "eager_attention_forward", None):
                stack.enter_context(patched(source, "eager_attention_forward", functools.partial(attend, eager)))
        if hasattr(known := modeling_utils.ALL_ATTENTION_FUNCTIONS, "_local_mapping"):
            stack.enter_context(patched(known, "_local_mapping", {"sdpa": functools.partial(attend, known["sdpa"])}))
        yield


def _by_token(tensor: torch.Tensor, axis: int, tokens: int) -> torch.Tensor:
    return tensor.movedim(axis, 1) if axis else tensor.unflatten(0, (-1, tokens))


def watching(model: Any, points: list[Point], tokens: int, visit: Visit) -> contextlib.AbstractContextManager:
    """During one pass, calls `visit` where each point first appears."""
    places = {event: (point, axis) for point in points for event, axis in point.axes.items()}
    paths, visited = {event[0] for event in places}, set()

    def seen(event: Event, tensor: torch.Tensor) -> None:
        point, axis = places.get(event, (None, 0))
        if point and point not in visited:
            visited.add(point)
            visit(point, _by_token(tensor, axis, tokens))

    return _events(model, paths.__contains__, seen)


class PointFinder:
    """Finds the points in a pass over `PROBE`. Tensors with the same values are one point."""

    def __init__(self, model: Any, blocks: tuple[str, ...]) -> None:
        self.model, self.blocks, self.block = model, [prefix[:-1] for prefix in blocks], -1
        self.found: dict[tuple, Point] = {}
        self.inputs: dict[str, Point] = {}
        self.streams: list[Point] = []  # the input of each block, and the output of the last

    def watching(self) -> contextlib.AbstractContextManager:
        return _events(self.model, lambda path: ".experts." not in path and "rotary" not in path, self._seen)

    def _seen(self, event: Event, tensor: torch.Tensor) -> None:
        (path, side, call), (texts, tokens), module = event, PROBE, self.model.get_submodule(event[0])
        if tensor.ndim > 1 and tensor.shape[0] == texts * tokens:
            axis = 0
        elif tensor.ndim > 2 and tensor.shape[0] in (1, texts) and tensor.shape[1:].count(tokens) == 1:
            axis = tensor.shape.index(tokens, 1)
        else:
            return
        view, kind = _by_token(tensor, axis, tokens), kind_of(path, module)
        row = view[-1, -1].flatten()
        key = (len(view), len(row), hash(row.double().cpu().numpy().tobytes()))
        if key not in self.found:
            point = Point(self.block, self._name(event), path, side, "", len(row), view.shape[-1])
            point.is_shared = len(view) < texts or not all(view.stride())
            if side == "out":
                point.kind, point.source = kind, self.inputs.get(path)
            self.found[key] = point
        (point := self.found[key]).axes[event] = axis
        if side == "in":
            self.inputs[path] = point
            if kind:
                point.readers.append((kind, path))
        if path in self.blocks and call == 1:
            if side == "out" or not self.streams:
                self.streams.append(point)
                point.is_stream = True
            self.block = self.blocks.index(path) + (side == "out")

    def _name(self, event: Event) -> str:
        path, side, call = event
        if path in self.blocks:
            return "block_output" if side == "out" else "embeddings"
        if side not in ("in", "out"):
            name = "attention" if side == "mixed" else side
        else:
            name = (self._inside(path) or "network") + ("_input" if side == "in" else "")
            name = re.sub(r"(^|\.)(\d)", r"\1_\2", name + (f"_{call}" if call > 1 else ""))
        taken = {own.name for own in self.found.values() if own.block == self.block}
        return next(own for own in (name, *(f"{name}_{n}" for n in range(2, len(taken) + 2))) if own not in taken)

    def _inside(self, path: str) -> str:
        return next((path[len(own) + 1 :] for own in self.blocks if path.startswith(f"{own}.")), path)

    def points(self) -> list[Point]:
        """In running order, each with its stage."""
        points = list(self.found.values())
        for point in points:
            point.stage = "embeddings" if point.block < 0 else "final_norm"
        for number, block in enumerate(self.blocks):
            own = [point for point in points if point.block == number]
            for point, stage in zip(own, _stages(self.model.get_submodule(block), own, self._inside)):
                point.stage = f"layers.{number}.{stage}"
        return points


def _stages(block: Any, points: list[Point], inside: Callable[[str], str]) -> Iterator[str]:
    """A child of the block is attention or an MLP by its name or class. Within those, the linear layers tell."""
    children = [inside(point.module).partition(".")[0] if point.name != "block_output" else "" for point in points]
    parts = [_part_of(name, getattr(block, name, None)) for name in children]
    for at, (point, part) in enumerate(zip(points, parts)):
        before = next((own for own in reversed(parts[:at]) if own != "norm"), "")
        after = next((own for own in parts[at:] if own != "norm"), "")
        if not part:
            yield "output"
        elif part == "norm" and point.side == "in":
            point.is_stream = True
            yield f"{before}.residual" if before else children[at]
        elif part == "norm":
            follows = point.source is not None and not point.source.is_stream and point.source.block == point.block
            yield f"{before}.post_norm" if before and (follows or not after) else f"{after or 'mlp'}.norm"
        else:
            own = [other for other, its in zip(points, parts) if its == part]
            point.ends_a_part = point is own[-1]
            name = inside(point.module)
            yield f"{part}.{_step_of(point, own, part)}" if part in PARTS else _mixer_step(name, point.side)


def _part_of(name: str, child: Any) -> str:
    if not isinstance(child, torch.nn.Module):
        return ""
    if kind_of(name, child) == "norm":
        return "norm"
    words = "" if recurrent_modules(child) else f"{name} {type(child).__name__}".lower()
    return next((part for part, pattern in PARTS.items() if re.search(pattern, words)), name)


def _mixer_step(path: str, side: str) -> str:
    """What goes into a module was computed by the one around it."""
    return (path.rpartition(".")[0] or path) if side == "in" else path


def _step_of(point: Point, part: list[Point], name: str) -> str:
    if any(own.kind == "experts" for own in part):
        if re.search(r"\.(gate|router)\b", point.module):
            return "router"
        return "shared_experts" if "shared" in point.module else "experts"
    first, middle, last = ("qkv", "core", "out") if name == "attention" else ("up", "activation", "down")
    linears, at = [number for number, own in enumerate(part) if own.kind == "linear"], part.index(point)
    if not linears:
        return middle
    if at > linears[-1] and part[-1].kind == "norm":  # as in BERT
        point.is_stream = True
        return "norm"
    if at >= linears[-1]:
        return last
    return first if at in linears else "norm" if at < linears[0] else middle
