"""A language model's own head: whatever its `forward` does with the states that its network gives."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch.nn import functional

from numdrift.protocol.recipe import GENERATORS

LARGEST_COPIED_HEAD = 2**27  # weights: 1 GiB in float64
ROWS_AT_ONCE = 1024

Tensors = dict[str, torch.Tensor]


def _submodels(model: Any) -> dict[str, Any]:
    return {name: part for name, part in model.named_modules() if isinstance(part, transformers.PreTrainedModel)}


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
        name: parameter.data
        for prefix, module in model.named_modules()
        if module is output or not f"{prefix}.".startswith(towers)
        for name, parameter in module.named_parameters(prefix, recurse=False)
    }


class _BodyOutput(tuple):
    """Models read the states by index or by name. They only pass the other fields on."""

    def __getattr__(self, name: str) -> torch.Tensor | None:
        return self[0] if name == "last_hidden_state" else None


class Head:
    def __init__(self, model: Any) -> None:
        self.model, self.tensors = model, head_tensors(model)
        self.bodies = list(_submodels(body_of(model)).values())  # some heads call a decoder inside the body
        self.copies: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # each tensor, and its latest cast

    def edited(self, model: Any, tensors: Tensors) -> Head:
        """The head of a twin of the model, with these tensors."""
        head = copy.copy(self)
        head.model, head.tensors, head.bodies = model, tensors, list(_submodels(body_of(model)).values())
        return head

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        """The logits, computed in the dtype of `states`."""
        output = _BodyOutput([states.reshape(1, -1, states.shape[-1])])
        ids = torch.zeros(output[0].shape[:2], dtype=torch.long, device=self.model.get_input_embeddings().weight.device)
        with self.cast_to(states.dtype, states.device), contextlib.ExitStack() as stack:
            for body in self.bodies:  # in place of the whole call, so that no hook of a trace sees a pass
                stack.enter_context(mock.patch.object(body, "_call_impl", lambda *_, **__: output))
            logits = self.model(input_ids=ids, return_dict=True).logits
        return logits.reshape(*states.shape[:-1], -1)

    @contextlib.contextmanager
    def cast_to(self, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
        """Tied input embeddings stay as they are. On a CPU, a large layer is cast a slice at a time."""
        with contextlib.ExitStack() as stack:
            for name, tensor in self.tensors.items():
                owner, _, leaf = name.rpartition(".")
                module = self.model.get_submodule(owner)
                is_matrix = type(module) is torch.nn.Linear and leaf == "weight"
                if (
                    is_matrix
                    and tensor.numel() > LARGEST_COPIED_HEAD
                    and device.type == "cpu"
                    and tensor.dtype != dtype
                ):
                    stack.enter_context(
                        mock.patch.object(module, "forward", functools.partial(_sliced, module, tensor))
                    )
                    value = torch.tensor(torch.nan, dtype=dtype).expand(tensor.shape)  # some heads read its dtype
                else:
                    value = self._copy(name, dtype, device)
                stack.enter_context(mock.patch.dict(module._parameters, {leaf: value}))
            yield

    def _copy(self, name: str, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        tensor, (of, cast) = self.tensors[name], self.copies.pop(name, (None, None))
        if cast is None or of is not tensor or (cast.dtype, cast.device) != (dtype, device):
            with torch._C.DisableTorchFunction():
                cast = tensor.to(device, dtype)
        self.copies[name] = (tensor, cast)
        return cast


def _sliced(layer: Any, weight: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    slices = weight.split(ROWS_AT_ONCE)
    biases = [None] * len(slices) if layer.bias is None else layer.bias.split(ROWS_AT_ONCE)
    return torch.cat([functional.linear(states, rows.to(states), bias) for rows, bias in zip(slices, biases)], -1)
