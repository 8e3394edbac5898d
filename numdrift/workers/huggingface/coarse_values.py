"""Activations at a lower precision, as an engine may hold them: quantized on the fly, or rounded in a few places."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface import arithmetic
from numdrift.workers.huggingface.weights import FP8_MAX, quantized


def dynamically_quantized(values: torch.Tensor, scheme: str) -> torch.Tensor:
    """One scale per text matches an engine that uses one per tensor and gets one text per call."""
    kind, scope = scheme.split("/")
    groups = values.flatten(1) if scope == "text" else values.flatten(0, -2)
    options = [scope if scope.isdigit() else "channel"]
    if kind.startswith("u"):
        options.append("asymmetric")
    return quantized(groups.float(), kind.removeprefix("u"), options).to(values.dtype).view_as(values)


def statically_quantized(values: torch.Tensor, scale: float) -> torch.Tensor:
    """To FP8, with a scale that was calibrated beforehand."""
    levels = arithmetic.rounded((values.float() / scale).clamp(-FP8_MAX, FP8_MAX), "float8_e4m3fn")
    return (levels * scale).to(values.dtype)


class _RoundedAttention(TorchFunctionMode):
    def __init__(self, rounded: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.rounded = rounded

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            args = (*map(self.rounded, args[:3]), *args[3:])
        return func(*args, **(kwargs or {}))


def coarsen(hooks: contextlib.ExitStack, recipe: Recipe, blocks: list[Any], activations: list[Any]) -> None:
    def rounded(values: torch.Tensor) -> torch.Tensor:
        return arithmetic.rounded(values, recipe.rounded_to)

    def change_input(module: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
        hooks.enter_context(module.register_forward_pre_hook(lambda _, given: (change(given[0]), *given[1:])))

    linears = [m for block in blocks for m in block.modules() if type(m).__name__ in ("Linear", "Conv1D")]
    for module in linears:
        if recipe.linear_inputs not in ("", "none"):
            change_input(module, lambda values: dynamically_quantized(values, recipe.linear_inputs))
        if "linear" in recipe.rounded_in:
            change_input(module, rounded)
    if "activation" in recipe.rounded_in:
        for module in activations:  # both input and output, as a look-up table does
            change_input(module, rounded)
            hooks.enter_context(module.register_forward_hook(lambda _, __, output: rounded(output)))
    if "attention" in recipe.rounded_in:
        hooks.enter_context(_RoundedAttention(rounded))
