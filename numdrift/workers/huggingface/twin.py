"""A model's modules without its weights: built anew, or copied for one pass, which takes microseconds a module."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

HOOKS = (
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
)
LARGEST_BUFFER = 2**24  # values that a constructor leaves empty; more are a weight
INITIALIZERS = ("normal_", "uniform_", "kaiming_uniform_", "trunc_normal_", "zero_", "fill_")

Slots = dict[Any, dict[str, torch.Tensor]]  # by module, the parameters and buffers that replace its own


class _Weightless(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty and (shell := func(*args, **kwargs | {"device": "meta"})).numel() > LARGEST_BUFFER:
            return shell
        if getattr(func, "__name__", "") in INITIALIZERS and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor  # torch would take longer over this than over the rest
        return func(*args, **kwargs)


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    """Within it, constructors compute their buffers, and their parameters take no memory."""

    def without_storage(module: Any, name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter | None:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(without_storage), _Weightless():
        yield


def twin_of(module: Any, slots: Slots, made: dict[Any, Any]) -> Any:
    """With its own hooks and tensors. `made` has each module's twin afterwards; one that it has before stays."""
    if module is None or module in made:
        return made.get(module)
    twin = made[module] = object.__new__(type(module))
    state, own = vars(twin), slots.get(module, {})
    state.update(vars(module))
    for name in HOOKS:
        state[name] = state[name].copy()
    for kind in ("_parameters", "_buffers"):
        state[kind] = {name: own.get(name, tensor) for name, tensor in state[kind].items()}
    if "original_inv_freq" in state:  # no buffer in transformers 4, and LongRoPE restores it in every pass
        state["original_inv_freq"] = state["_buffers"].get("inv_freq", state["original_inv_freq"])
    state["_modules"] = {name: twin_of(child, slots, made) for name, child in state["_modules"].items()}
    return twin
