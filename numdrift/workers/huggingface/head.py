"""A language model's own head: whatever its `forward` does with the states that its network gives."""

from __future__ import annotations

import contextlib
from typing import Any
from unittest import mock

import torch
import transformers

from numdrift.protocol.recipe import GENERATORS
from numdrift.workers.huggingface.loading import Tensors


def _submodels(model: Any, prefix: str = "") -> dict[str, Any]:
    """None lies in a list of blocks, which would take long to search."""
    found = {prefix: model} if isinstance(model, transformers.PreTrainedModel) else {}
    for name, child in model.named_children():
        if type(child) is not torch.nn.ModuleList:
            found |= _submodels(child, f"{prefix}.{name}".lstrip("."))
    return found


def body_of(model: Any) -> Any:
    """A language model without its head, and any other model as it is. `base_model` does not always name it."""
    if not type(model).__name__.endswith(GENERATORS):
        return model
    table = model.get_input_embeddings()
    headless = (part for part in _submodels(model).values() if not type(part).__name__.endswith(GENERATORS))
    return next((part for part in headless if table in part.modules()), model)


def head_tensors(model: Any) -> Tensors:
    """The output embeddings, and the other weights that lie neither in the body nor in another tower."""
    body = body_of(model)
    if body is model:
        return {}
    parts = _submodels(model).items()
    towers = tuple(f"{name}." for name, part in parts if part is body or body not in part.modules())
    output = model.get_output_embeddings()
    return {
        name: parameter
        for prefix, module in model.named_modules()
        if module is output or not f"{prefix}.".startswith(towers)
        for name, parameter in module.named_parameters(prefix, recurse=False)
    }


class _BodyOutput(tuple):
    """Models read the states by index or by name. They only pass the other fields on."""

    def __getattr__(self, name: str) -> torch.Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def through_head(model: Any, states: torch.Tensor) -> torch.Tensor:
    """The logits for these states of the model's body."""
    output = _BodyOutput([states.reshape(1, -1, states.shape[-1])])
    ids = torch.zeros(output[0].shape[:2], dtype=torch.long, device=states.device)
    with contextlib.ExitStack() as stack:
        # In place of the whole call, so that no hook of a trace sees a pass. Some heads call a decoder inside the body.
        for body in _submodels(body_of(model)).values():
            stack.enter_context(mock.patch.object(body, "_call_impl", lambda *_, **__: output))
        logits = model(input_ids=ids, return_dict=True).logits
    return logits.reshape(*states.shape[:-1], -1)
