"""Modules as an engine may run them: skipped, twice, scaled, without their state, turned otherwise, or in few bits.

Each edit is made to a twin of the model, which serves one pass.
"""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from numdrift.protocol.recipe import EVERY_LINEAR, Recipe
from numdrift.workers.huggingface.arithmetic import ATTENTION
from numdrift.workers.huggingface.rounding import dynamically_quantized, rounded
from numdrift.workers.huggingface.sweep import patched


def is_linear(module: Any) -> bool:
    return isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"


def is_activation(module: Any) -> bool:
    plain = (torch.nn.GELU, torch.nn.SiLU, torch.nn.ReLU)
    return isinstance(module, plain) or type(module).__module__ == "transformers.activations"


def weighted_modules(model: Any, parameter_names: list[str]) -> dict[str, Any]:
    """Those that compute with some of these parameters, each in front of its parts."""
    owners = {name[: match.start()] for name in parameter_names for match in re.finditer(r"\.", name)}
    return {name: own for name, own in model.named_modules() if name in owners and type(own) is not torch.nn.ModuleList}


def editable_modules(model: Any, parameter_names: list[str]) -> dict[str, str]:
    """By name, with * for a layer's number: `norm`, `table`, `linear` or `block`, which is anything made of those."""
    kinds = {}
    for name, module in weighted_modules(model, parameter_names).items():
        if re.search(r"\.\d+$", name):
            continue
        kind = "linear" if type(module).__name__ in ("Linear", "Conv1D") else "block"
        if "Norm" in type(module).__name__:
            kind = "norm"
        elif isinstance(module, torch.nn.Embedding):
            kind = "table"
        kinds[re.sub(r"\.\d+\.", ".*.", name)] = kind
    return dict(sorted(kinds.items(), key=lambda item: "expert" not in item[0]))  # they say more than their block


def edit_modules(model: Any, recipe: Recipe) -> None:
    def scale(_: Any, __: Any, output: Any) -> Any:
        factor = recipe.scaled[1]
        return (output[0] * factor, *output[1:]) if isinstance(output, tuple) else output * factor

    by_pattern = (
        (recipe.skipped, lambda _, given, __: given[0]),
        (recipe.repeated, lambda module, _, output: module.forward(output)),
        (recipe.scaled[0] if recipe.scaled else "", scale),
    )
    for pattern, hook in by_pattern:
        if not pattern:
            continue
        for name, module in model.named_modules():
            is_named = fnmatch.fnmatchcase(name, pattern) and name.count(".") == pattern.count(".")
            if is_named or (pattern == EVERY_LINEAR and is_linear(module)):
                module.register_forward_hook(hook)


def restart_states(model: Any, size: int) -> None:
    """Each recurrent layer runs every `size` tokens as if they began the text."""

    def by_chunks(forward: Callable, hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.cat([forward(chunk) for chunk in hidden_states.split(size, 1)], 1)

    for module in recurrent_modules(model):
        module.forward = functools.partial(by_chunks, module.forward)


def recurrent_modules(model: Any) -> list[Any]:
    """Mamba and linear attention both start with a short convolution."""
    return [module for module in model.modules() if isinstance(getattr(module, "conv1d", None), torch.nn.Conv1d)]


def round_cache(cache: Any, scheme: str) -> None:
    """Attention reads keys and values back from it, as from vLLM's FP8 cache with a scale of 1."""
    dtype, _, toward_zero = scheme.partition("/")
    narrow, update = getattr(torch, dtype), cache.update

    def as_stored(values: torch.Tensor) -> torch.Tensor:
        nearest = values.clamp(-torch.finfo(narrow).max, torch.finfo(narrow).max).to(narrow)
        if toward_zero:
            is_larger = nearest.to(values.dtype).abs() > values.abs()
            nearest = (nearest.view(torch.uint8) - is_larger.to(torch.uint8)).view(narrow)
        return nearest.to(values.dtype)

    cache.update = lambda *args, **kwargs: tuple(map(as_stored, update(*args, **kwargs)))


def rotary_modules(model: Any) -> list[Any]:
    return [module for module in model.modules() if "RotaryEmbedding" in type(module).__name__]


def edit_rotary(hooks: contextlib.ExitStack, model: Any, change: str) -> None:
    """Other pairs of dimensions, or frequencies or angles in half precision."""
    kind, _, dtype = change.partition("/")
    for number, module in enumerate(rotary_modules(model)):
        if kind == "frequencies":  # as after `model.to(dtype)`, which casts this buffer too
            for name, value in list(module.named_buffers(recurse=False)):
                setattr(module, name, rounded(value, dtype))
        elif kind == "angles":
            module.forward = _with_narrow_angles(module, dtype)
        elif number == 0:
            _pair_otherwise(hooks, sys.modules[type(module).__module__], kind)


def _with_narrow_angles(module: Any, dtype: str) -> Any:
    def forward(states: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        positions, frequencies = (rounded(part.double(), dtype) for part in (position_ids, module.inv_freq))
        angles = rounded(positions[..., None] * frequencies, dtype).repeat(1, 1, 2)
        scale = module.attention_scaling
        return (angles.cos() * scale).to(states), (angles.sin() * scale).to(states)

    return forward


def _pair_otherwise(hooks: contextlib.ExitStack, source: Any, kind: str) -> None:
    """Reordering queries and keys alike changes only which dimensions turn together."""
    apply = source.apply_rotary_pos_emb

    def reordered(queries: torch.Tensor, keys: torch.Tensor, cos: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        order = torch.arange(queries.shape[-1], device=queries.device)
        evens_first = order[: cos.shape[-1]].view(-1, 2).T.flatten()
        order[: cos.shape[-1]] = evens_first if kind == "interleaved" else evens_first.argsort()
        return apply(queries[..., order], keys[..., order], cos, *args, **kwargs)

    hooks.enter_context(patched(source, "apply_rotary_pos_emb", reordered))


class _RoundedAttention(TorchFunctionMode):
    def __init__(self, rounded: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.rounded = rounded

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is ATTENTION:
            args = (*map(self.rounded, args[:3]), *args[3:])
        return func(*args, **(kwargs or {}))


def coarsen(hooks: contextlib.ExitStack, recipe: Recipe, blocks: list[Any], activations: list[Any]) -> None:
    """Activations as an engine may hold them: quantized on the fly, or rounded in a few places."""

    def narrowed(values: torch.Tensor) -> torch.Tensor:
        return rounded(values, recipe.rounded_to)

    def change_input(module: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
        module.register_forward_pre_hook(lambda _, given: (change(given[0]), *given[1:]))

    linears = [m for block in blocks for m in block.modules() if type(m).__name__ in ("Linear", "Conv1D")]
    for module in linears:
        if recipe.linear_inputs not in ("", "none"):
            change_input(module, lambda values: dynamically_quantized(values, recipe.linear_inputs))
        if "linear" in recipe.rounded_in:
            change_input(module, narrowed)
    if "activation" in recipe.rounded_in:
        for module in activations:  # both input and output, as a look-up table does
            change_input(module, narrowed)
            module.register_forward_hook(lambda _, __, output: narrowed(output))
    if "attention" in recipe.rounded_in:
        hooks.enter_context(_RoundedAttention(narrowed))
