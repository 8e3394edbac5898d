"""An engine's linear layers as plain functions, and products emulated on top of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from numdrift.workers.tracing.fingerprints import input_width
from numdrift.workers.tracing.stages import first_of

Linear = Callable[[torch.Tensor], torch.Tensor]
IDENTITY_ROWS = 512


def as_function(module: Any) -> Linear:
    """Through `forward`, so that hooks do not fire."""
    return lambda rows: first_of(module.forward(rows))


@contextlib.contextmanager
def without_bias(module: Any) -> Iterator[torch.Tensor | None]:
    bias = getattr(module, "bias", None)
    if bias is None:
        yield None
        return
    saved, bias.data = bias.data, torch.zeros_like(bias.data)
    try:
        yield saved
    finally:
        bias.data = saved


def weights_of(module: Any, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Read back through the identity, which is exact: engines repack weights and drop the originals."""
    with without_bias(module) as bias:
        columns = [as_function(module)(rows) for rows in torch.eye(input_width(module)).to(like).split(IDENTITY_ROWS)]
    return torch.cat(columns).T.contiguous(), None if bias is None else bias.to(like)


def in_groups(linear: Linear, rows: torch.Tensor, group: int, shape: int) -> torch.Tensor:
    """Multiply `group` rows at a time, each time in a matrix padded to `shape` rows."""
    products = []
    for part in rows.split(group):
        padded = torch.nn.functional.pad(part, (0, 0, 0, shape - len(part)))
        products.append(linear(padded)[: len(part)])
    return torch.cat(products)


def split_k(module: Any, rows: torch.Tensor, splits: int, narrow: torch.dtype) -> torch.Tensor:
    """Emulated: the inner dimension in `splits` parts, each rounded to `narrow` and summed in it."""
    rows = rows.to(narrow).to(rows.dtype)
    part_of = torch.arange(rows.shape[1], device=rows.device) * splits // rows.shape[1]  # by column
    with without_bias(module) as bias:
        parts = [as_function(module)(rows * (part_of == part)).to(narrow) for part in range(splits)]
    total = sum(parts[1:], parts[0])
    return (total if bias is None else total + bias.to(narrow)).to(rows.dtype)


def ulps(values: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> float:
    """Root mean square error, in units of the last place at the outputs' typical size."""
    typical = exact.square().mean(-1, keepdim=True).sqrt().clamp(min=torch.finfo(dtype).tiny)
    spacing = torch.maximum(exact.abs(), typical).log2().floor().exp2() * torch.finfo(dtype).eps
    return float(((values.double() - exact) / spacing).square().mean().sqrt())
