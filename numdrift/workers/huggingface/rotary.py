"""Rotary embeddings as an engine may get them wrong: other pairs of dimensions, or angles in half precision."""

from __future__ import annotations

import contextlib
import sys
from typing import Any
from unittest import mock

import torch

from numdrift.workers.huggingface.arithmetic import rounded


def rotary_modules(model: Any) -> list[Any]:
    return [module for module in model.modules() if "RotaryEmbedding" in type(module).__name__]


def edit_rotary(hooks: contextlib.ExitStack, model: Any, change: str) -> None:
    kind, _, dtype = change.partition("/")
    for number, module in enumerate(rotary_modules(model)):
        if kind == "frequencies":  # as after `model.to(dtype)`, which casts this buffer too
            for name, value in list(module.named_buffers(recurse=False)):
                hooks.callback(setattr, module, name, value)
                setattr(module, name, rounded(value, dtype))
        elif kind == "angles":
            hooks.enter_context(mock.patch.object(module, "forward", _with_narrow_angles(module, dtype)))
        elif number == 0:
            _pair_otherwise(hooks, sys.modules[type(module).__module__], kind)


def _with_narrow_angles(module: Any, dtype: str) -> Any:
    def forward(states: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        positions, frequencies = (rounded(part.double(), dtype) for part in (position_ids, module.inv_freq))
        angles = rounded(positions[..., None] * frequencies, dtype).repeat(1, 1, 2)
        return (angles.cos() * module.attention_scaling).to(states), (angles.sin() * module.attention_scaling).to(
            states
        )

    return forward


def _pair_otherwise(hooks: contextlib.ExitStack, source: Any, kind: str) -> None:
    """Reordering queries and keys alike changes only which dimensions turn together."""
    apply = source.apply_rotary_pos_emb

    def reordered(queries: torch.Tensor, keys: torch.Tensor, cos: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        order = torch.arange(queries.shape[-1], device=queries.device)
        evens_first = order[: cos.shape[-1]].view(-1, 2).T.flatten()
        order[: cos.shape[-1]] = evens_first if kind == "interleaved" else evens_first.argsort()
        return apply(queries[..., order], keys[..., order], cos, *args, **kwargs)

    hooks.enter_context(mock.patch.object(source, "apply_rotary_pos_emb", reordered))
