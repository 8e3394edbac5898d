"""The ways in which healthy engines round differently from transformers. A stage's floor is the largest of them."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from numdrift.workers.huggingface.arithmetic import EagerAttention
from numdrift.workers.huggingface.module_edits import rotary_modules
from numdrift.workers.huggingface.old_releases import IS_TRANSFORMERS_4

BFLOAT16_BITS = -(1 << 16)  # of a float32


def healthy_ways(model: Any, precision: str, cuts: bool) -> list[Callable[[], contextlib.AbstractContextManager]]:
    """Attention kernels differ in what they round to half precision on the way: scores, probabilities, neither."""
    ways: list[Callable] = [contextlib.nullcontext]
    if precision.endswith("16") and model.config._attn_implementation != "eager":
        ways.append(functools.partial(_eager_attention, model))
    if cuts and rotary_modules(model):
        ways.append(functools.partial(_cutting_rotary, model))
    return ways


@contextlib.contextmanager
def _eager_attention(model: Any) -> Iterator[None]:
    if IS_TRANSFORMERS_4:  # it cannot switch a BERT that is already loaded
        with EagerAttention():
            yield
        return
    default = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(default)


def _cut(values: torch.Tensor) -> torch.Tensor:
    return (values.float().view(torch.int32) & BFLOAT16_BITS).view(torch.float32).bfloat16()


@contextlib.contextmanager
def _cutting_rotary(model: Any) -> Iterator[None]:
    """Queries and keys turn in float32 and are cut to bfloat16. Unlike rounding, that shrinks every score."""

    def cutting(rotate: Callable, *args: Any, **kwargs: Any) -> Any:
        turned = rotate(
            *(arg.float() if isinstance(arg, torch.Tensor) and arg.is_floating_point() else arg for arg in args),
            **kwargs,
        )
        return tuple(map(_cut, turned)) if isinstance(turned, tuple) else _cut(turned)

    with contextlib.ExitStack() as stack:
        for source in {sys.modules[type(module).__module__] for module in rotary_modules(model)}:
            if rotate := getattr(source, "apply_rotary_pos_emb", None):
                stack.enter_context(
                    mock.patch.object(source, "apply_rotary_pos_emb", functools.partial(cutting, rotate))
                )
        yield
