"""Tensors that have a shape and a dtype, and get their values only when something computes with them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
ALL = slice(None)
REARRANGING = (aten.cat, aten.stack, aten.transpose, aten.t, aten.permute, aten.slice, aten.select, aten.unsqueeze)
RESHAPING = (aten.view, aten._unsafe_view)
SPLITTING = (aten.split, aten.split_with_sizes, aten.unbind)

Fetch = Callable[[torch.Tensor], torch.Tensor]  # brings a tensor of the checkpoint's files to the device
Read = Callable[[Fetch, Any], torch.Tensor]  # gives some rows: a slice of the first axis, or a table's ids


class OnDemand(torch.Tensor):
    """Any operation gets its `values()`, so model code cannot tell it from a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def shaped(cls, shape: Sequence[int], dtype: torch.dtype, device: Any, **fields: Any) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        vars(tensor).update(fields)
        return tensor

    def values(self) -> torch.Tensor:
        raise NotImplementedError

    def __repr__(self, **_: Any) -> str:
        return f"<{type(self).__name__} {tuple(self.shape)} in {self.dtype}>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func._schema.is_mutable and isinstance(args[0], OnDemand):  # the change would be lost
            raise NotImplementedError(f"the model's code changes a weight or a mask in place, with {func}")
        args, kwargs = tree_map_only(OnDemand, lambda tensor: tensor.values(), (args, kwargs or {}))
        return func(*args, **(kwargs or {}))


class Stored(OnDemand):
    """A tensor in a checkpoint's files, on which transformers' loader only notes its merges and splits.

    `read` may give a narrower dtype than the tensor's own, with the same values.
    """

    read: Read
    quantize_inputs: Callable[[torch.Tensor], torch.Tensor] | None  # what the checkpoint asks of its linear layer

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, read: Read, quantize_inputs: Any = None) -> Stored:
        return cls.shaped(shape, dtype, "cpu", read=read, quantize_inputs=quantize_inputs)

    @classmethod
    def mapped(cls, tensor: torch.Tensor) -> Stored:
        return cls.of(tensor.shape, tensor.dtype, lambda fetch, rows: fetch(tensor[rows]))

    def values(self) -> torch.Tensor:
        return self.read(on_host, ALL).to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        first, kind, kwargs = args[0], func.overloadpacket, kwargs or {}
        if kind in (aten.detach, aten.alias, aten.clone) or (kind is aten._to_copy and _loses_nothing(first, **kwargs)):
            return cls.of(first.shape, kwargs.get("dtype") or first.dtype, first.read, first.quantize_inputs)
        if kind is aten.copy_ and isinstance(first, Stored) and getattr(first, "_is_param", False):  # as peft loads
            first.read = cls.mapped(args[1].to(first.dtype, copy=True)).read
            return first
        if kind in (*REARRANGING, *RESHAPING, *SPLITTING) and not kwargs:
            return _noted(func, args)
        return super().__torch_dispatch__(func, types, args, kwargs)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def read(tensor: torch.Tensor, fetch: Fetch = on_host, rows: slice = ALL) -> torch.Tensor:
    """Of any tensor of a loaded model."""
    if isinstance(tensor, Stored):
        return tensor.read(fetch, rows)
    return fetch(tensor.detach() if rows is ALL else tensor.detach()[rows])


def _loses_nothing(tensor: Stored, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> bool:
    return dtype in (None, tensor.dtype, torch.float32) and torch.device(device or "cpu").type == "cpu"


def _noted(func: Any, args: tuple) -> Any:
    sources = args[0] if isinstance(args[0], list) else [args[0]]
    quantize_inputs = getattr(sources[0], "quantize_inputs", None)

    def result(like: torch.Tensor, part: int | None = None) -> Stored:
        return Stored.of(like.shape, like.dtype, functools.partial(_evaluated, func, args, part), quantize_inputs)

    like = func(*tree_map_only(torch.Tensor, lambda own: torch.empty(own.shape, dtype=own.dtype, device="meta"), args))
    return result(like) if isinstance(like, torch.Tensor) else [result(own, part) for part, own in enumerate(like)]


def _evaluated(func: Any, args: tuple, part: int | None, fetch: Fetch, rows: slice) -> torch.Tensor:
    """One expert of a merged tensor is made from that expert's tensors alone."""
    kind, (first, *options) = func.overloadpacket, args
    if kind is aten.stack and options in ([], [0]):
        return torch.stack([read(own, fetch) for own in first[rows]])
    before, after = (rows, ALL) if _keeps_rows(kind, first, options) else (ALL, rows)
    given = [read(own, fetch, before) for own in first] if isinstance(first, list) else read(first, fetch, before)
    found = (aten.reshape if kind in RESHAPING else func)(given, *options)
    return (found if part is None else found[part])[after]


def _keeps_rows(kind: Any, first: Any, options: list[Any]) -> bool:
    if kind is aten.cat:
        return bool(options and options[0] % first[0].ndim)
    if kind is aten.transpose:
        return all(axis % first.ndim for axis in options)
    return kind is aten.permute and options[0][0] == 0
