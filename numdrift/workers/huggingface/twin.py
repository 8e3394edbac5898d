"""A copy of a model's modules for one pass. It has its own hooks and tensors, and takes microseconds a module."""

from __future__ import annotations

from typing import Any

import torch

HOOKS = (
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
)

Slots = dict[Any, dict[str, torch.Tensor]]  # by module, the parameters and buffers that replace its own


def twin_of(module: Any, slots: Slots, made: dict[Any, Any]) -> Any:
    """`made` has each module's twin afterwards. One that is in it beforehand is not copied."""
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
