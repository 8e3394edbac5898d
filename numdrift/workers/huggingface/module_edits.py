"""Modules as an engine may run them: skipped, twice, scaled or without their state, and with a KV cache of few bits."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from numdrift.protocol.recipe import Recipe


def editable_modules(model: Any, parameter_names: list[str]) -> dict[str, str]:
    """By name, with * for a layer's number: `norm`, `table`, `linear` or `block`, which is anything made of those."""
    owners = {name[: match.start()] for name in parameter_names for match in re.finditer(r"\.", name)}
    kinds = {}
    for name, module in model.named_modules():
        if name not in owners or re.search(r"\.\d+$", name) or type(module) is torch.nn.ModuleList:
            continue
        kind = "linear" if type(module).__name__ in ("Linear", "Conv1D") else "block"
        if "Norm" in type(module).__name__:
            kind = "norm"
        elif isinstance(module, torch.nn.Embedding):
            kind = "table"
        kinds[re.sub(r"\.\d+\.", ".*.", name)] = kind
    return dict(sorted(kinds.items(), key=lambda item: "expert" not in item[0]))  # they say more than their block


def edit_modules(hooks: contextlib.ExitStack, model: Any, recipe: Recipe) -> None:
    def scale(_: Any, __: Any, output: Any) -> Any:
        factor = recipe.scaled[1]
        return (output[0] * factor, *output[1:]) if isinstance(output, tuple) else output * factor

    by_pattern = (
        (recipe.skipped, lambda _, given, __: given[0]),
        (recipe.repeated, lambda module, _, output: module.forward(output)),
        (recipe.scaled[0] if recipe.scaled else "", scale),
    )
    for pattern, hook in by_pattern:
        for name, module in model.named_modules() if pattern else ():
            if fnmatch.fnmatchcase(name, pattern) and name.count(".") == pattern.count("."):
                hooks.enter_context(module.register_forward_hook(hook))


def restart_states(hooks: contextlib.ExitStack, model: Any, size: int) -> None:
    """Each recurrent layer runs every `size` tokens as if they began the text."""

    def by_chunks(forward: Callable, hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.cat([forward(chunk) for chunk in hidden_states.split(size, 1)], 1)

    for module in recurrent_modules(model):
        hooks.enter_context(mock.patch.object(module, "forward", functools.partial(by_chunks, module.forward)))


def recurrent_modules(model: Any) -> list[Any]:
    """Mamba and linear attention both start with a short convolution."""
    return [module for module in model.modules() if isinstance(getattr(module, "conv1d", None), torch.nn.Conv1d)]


def round_cache(cache: Any, scheme: str) -> None:
    """Attention reads keys and values back from it, as from vLLM's FP8 cache with a scale of 1."""
    dtype, _, toward_zero = scheme.partition("/")
    narrow, update = getattr(torch, dtype), cache.update

    def rounded(values: torch.Tensor) -> torch.Tensor:
        nearest = values.clamp(-torch.finfo(narrow).max, torch.finfo(narrow).max).to(narrow)
        if toward_zero:
            is_larger = nearest.to(values.dtype).abs() > values.abs()
            nearest = (nearest.view(torch.uint8) - is_larger.to(torch.uint8)).view(narrow)
        return nearest.to(values.dtype)

    cache.update = lambda *args, **kwargs: tuple(map(rounded, update(*args, **kwargs)))
