"""A weight as a pass sees it: in the pass's dtype and on its device, but widened only while it is used."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from numdrift.workers.huggingface.deferred import ALL, OnDemand, Read, aten, on_host
from numdrift.workers.huggingface.room import Room

# How many weights are widened at once. On a CPU, few tokens go fastest with a slice that stays in the cache.
SLICE_FOR_FEW_TOKENS = 2**20
LARGEST_SLICE = {"cpu": 2**23, "cuda": 2**27}
FEW_TOKENS = 64

Kernel = Callable[..., torch.Tensor]  # as `functional.linear`


class WeightSource(NamedTuple):
    """Where a tensor's values come from, whatever the precision."""

    key: tuple  # its name, and the edits that change it
    block: int  # -1 outside the blocks
    read: Read


class Matrix(OnDemand):
    source: WeightSource
    expert: int | None  # its index, if it was taken from a tensor that holds all experts
    is_transposed: bool
    kernel: Kernel
    room: Room
    is_kept: bool  # the whole model fits in this dtype

    @property
    def key(self) -> tuple:
        return self.source.key, self.expert, self.is_transposed, self.dtype, self.kernel

    def narrow(self) -> torch.Tensor:
        """The values on the device, in whatever dtype holds them."""
        fetch = functools.partial(self.room.fetch, is_head=self.source.block < 0)
        with torch._C.DisableTorchFunction():
            values = self.source.read(fetch, ALL if self.expert is None else slice(self.expert, self.expert + 1))
            values = values if self.expert is None else values[0]
            return values.T if self.is_transposed else values

    def changed(self, shape: Sequence[int], **fields: Any) -> Matrix:
        return Matrix.shaped(shape, self.dtype, self.device, **vars(self) | fields)

    @property
    def transposed(self) -> Matrix:
        return self.changed(self.shape[::-1], is_transposed=not self.is_transposed)

    def values(self) -> torch.Tensor:
        def widened() -> torch.Tensor:
            with torch._C.DisableTorchFunction():
                return self.narrow().to(self.dtype).contiguous()

        return self.room.kept(self.key[:-1], widened) if self.is_kept else widened()

    def times(
        self, inputs: torch.Tensor, bias: torch.Tensor | None, narrow: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        """A linear layer's output for (tokens, width) inputs."""
        slices = self._widened(inputs, narrow)
        parts = [
            self.kernel(inputs, wide, bias if bias is None or rows is ALL else bias[rows]) for rows, wide in slices
        ]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def backward_from(self, gradients: torch.Tensor) -> torch.Tensor:
        """Those of a linear layer's inputs, from those of its outputs."""
        parts = (self.kernel(gradients[:, rows], wide.T, None) for rows, wide in self._widened(gradients, self.narrow))
        return functools.reduce(torch.add, parts)

    def _widened(
        self, inputs: torch.Tensor, narrow: Callable[[], torch.Tensor]
    ) -> Iterator[tuple[slice, torch.Tensor]]:
        """Some rows at a time. Each slice is valid until the next."""
        weights = self.values() if self.is_kept else narrow()
        if weights.dtype == self.dtype:
            yield ALL, weights
            return
        size = (
            SLICE_FOR_FEW_TOKENS if inputs.is_cpu and len(inputs) <= FEW_TOKENS else LARGEST_SLICE[inputs.device.type]
        )
        step = max(1, size // weights.shape[1])
        for start in range(0, len(weights), step):
            rows = slice(start, start + step)
            yield rows, self.room.scratch(weights[rows], self.dtype).copy_(weights[rows])

    def __getitem__(self, index: Any) -> Any:
        is_number = type(index) is int or (isinstance(index, torch.Tensor) and index.shape == ())
        if not is_number or self.expert is not None or self.is_transposed:
            return self.values()[index]
        part = self.changed(self.shape[1:], expert=range(len(self))[int(index)])
        return part if part.ndim == 2 else part.values()  # such as one expert's bias

    def __rmatmul__(self, inputs: torch.Tensor) -> torch.Tensor:
        return functional.linear(inputs, self.transposed) if self.ndim == 2 else inputs @ self.values()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func.overloadpacket is aten.embedding and not args[0].is_kept:  # only the rows that are looked up
            table, ids = args[:2]
            with torch._C.DisableTorchFunction():
                rows = table.source.read(on_host, ids.flatten().cpu())
                return rows.reshape(*ids.shape, -1).to(table.device, table.dtype)
        return super().__torch_dispatch__(func, types, args, kwargs)
