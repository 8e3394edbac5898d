"""The precisions that the reference runs in: float64 throughout, the ordinary dtypes, and emulated TF32."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from numdrift.protocol.architecture import NEAR_EXACT
from numdrift.protocol.channel import PublicRefusal
from numdrift.protocol.devices import processor

LINEAR, ATTENTION = functional.linear, functional.scaled_dot_product_attention  # a pass replaces these names
HALF_INSTRUCTIONS = {"float16": {"avx512_fp16", "asimdhp"}, "bfloat16": {"avx512_bf16", "amx_bf16", "bf16"}}
CASTS = {torch.Tensor.float: torch.float32, torch.Tensor.half: torch.float16, torch.Tensor.bfloat16: torch.bfloat16}
HALF_DTYPES = (torch.float16, torch.bfloat16)
SMALLEST_FOR_ONEDNN = 2**17  # weights; it takes longer to start
TF32_DROPPED_BITS = 13
TF32_MASK = -(1 << TF32_DROPPED_BITS)


def torch_dtype(precision: str) -> torch.dtype:
    return torch.float32 if precision.startswith(("tf32", NEAR_EXACT)) else getattr(torch, precision)


@contextlib.contextmanager
def default_float64() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def widened(dtype: torch.dtype, keeps_half_casts: bool = False) -> Iterator[None]:
    """Within it, no step of a model's code is coarser than `dtype`."""
    casts = [torch.float32] if keeps_half_casts else CASTS.values()
    coarser = [cast for cast in casts if torch.finfo(cast).eps > torch.finfo(dtype).eps]
    with contextlib.ExitStack() as stack:
        if dtype == torch.float64:
            stack.enter_context(default_float64())  # for tensors that model code makes without naming a dtype
        if coarser:
            stack.enter_context(_Widened(coarser, dtype))
        yield


def computing_in_float64(forward: Callable, keeps_half_casts: bool) -> Callable:
    """For one module of a model that runs in float32."""

    def narrowed(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(
            {torch.float64: torch.float32, torch.complex128: torch.complex64}.get(tensor.dtype, tensor.dtype)
        )

    def wide(*args: Any, **kwargs: Any) -> Any:
        with widened(torch.float64, keeps_half_casts):
            output = forward(*args, **kwargs)
        return tree_map_only(torch.Tensor, narrowed, output)

    return wide


@contextlib.contextmanager
def arithmetic(precision: str, keeps_half_casts: bool = False) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(widened(torch_dtype(precision), keeps_half_casts))
        if precision.startswith("tf32"):
            stack.enter_context(EmulatedTF32(in_linear_layers=precision == "tf32"))
        yield


@functools.cache
def _slow_on_this_cpu() -> set[str]:
    flags = set(processor()["cpu_flags"])
    return {dtype for dtype, instructions in HALF_INSTRUCTIONS.items() if not flags & instructions}


def linear_kernel(precision: str, device: str) -> Callable:
    """For the linear layers of the model's own weights, which no mode of `arithmetic` sees."""
    if precision == "tf32":
        return _linear_in_tf32
    if device == "cpu" and precision == NEAR_EXACT and _has_onednn():
        return _linear_by_onednn
    return _linear_in_float32 if device == "cpu" and precision in _slow_on_this_cpu() else LINEAR


def _linear_in_tf32(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return LINEAR(round_to_tf32(inputs), round_to_tf32(weight), bias)


@functools.cache
def _has_onednn() -> bool:
    return "avx512f" in processor()["cpu_flags"] and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _linear_by_onednn(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Twice as fast as torch's default on AMD's processors. Its error is twice as large too, so no floor uses it."""
    if weight.numel() < SMALLEST_FOR_ONEDNN:
        return LINEAR(inputs, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _linear_in_float32(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """A half-precision product sums in float32 and rounds once. Without instructions for it, this way is far faster."""
    return LINEAR(inputs.float(), weight.float(), None if bias is None else bias.float()).to(inputs.dtype)


class _Widened(TorchFunctionMode):
    """Whatever a model's dtype, its code casts norms, rotary tables and softmax to float32, and at times to half."""

    def __init__(self, coarser: list[torch.dtype], dtype: torch.dtype) -> None:
        super().__init__()
        self.coarser, self.dtype = coarser, dtype

    def _widen(self, value: Any) -> Any:
        return self.dtype if type(value) is torch.dtype and value in self.coarser else value

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in (torch.Tensor.view, torch.frombuffer):  # these name the dtype of stored bytes, and cast nothing
            return func(*args, **(kwargs or {}))
        if func in CASTS:
            func, args = torch.Tensor.to, (*args, CASTS[func])
        return func(*map(self._widen, args), **{name: self._widen(value) for name, value in (kwargs or {}).items()})


class HalfCasts(TorchFunctionMode):
    """Records the functions that cast to half precision, each with its dtype."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[str, str] = {}

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        for value in (CASTS.get(func), *args, *(kwargs or {}).values()):
            if type(value) is torch.dtype and value in HALF_DTYPES:
                callers = (frame.function for frame in inspect.stack(0) if frame.function != "__torch_function__")
                self.seen[next(callers)] = str(value).removeprefix("torch.")
        return func(*args, **(kwargs or {}))


class EmulatedTF32(TorchFunctionMode):
    """Matrix products on 10-bit mantissas: rounded in linear layers (cuBLAS), truncated in attention (Triton)."""

    def __init__(self, in_linear_layers: bool) -> None:
        super().__init__()
        self.in_linear_layers = in_linear_layers

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is LINEAR and self.in_linear_layers:
            func = _linear_in_tf32
        elif func is torch.matmul:  # eager attention
            args = tuple(map(_truncate_to_tf32, args))
        elif func is ATTENTION:
            func = _attention_in_tf32
        return func(*args, **(kwargs or {}))


class EagerAttention(TorchFunctionMode):
    """Replaces fused attention with separate operations, which round the scores and the probabilities."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is ATTENTION:
            func = _eager_attention
        return func(*args, **(kwargs or {}))


def _eager_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *mask: Any, **options: Any
) -> torch.Tensor:
    return _scores(query, key, *mask, **options).softmax(-1) @ for_each_head(value, query)


def _attention_in_tf32(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *mask: Any, **options: Any
) -> torch.Tensor:
    """As in a fused kernel, the attention weights are truncated for the second product, but not for their sum."""
    scores = _scores(_truncate_to_tf32(query), _truncate_to_tf32(key), *mask, **options)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return _truncate_to_tf32(weights) @ _truncate_to_tf32(for_each_head(value, query)) / weights.sum(-1, keepdim=True)


def _scores(
    query: torch.Tensor,
    key: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    **_: Any,
) -> torch.Tensor:
    scores = query @ for_each_head(key, query).mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return scores


def for_each_head(shared: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    return (
        shared if shared.shape[1] == query.shape[1] else shared.repeat_interleave(query.shape[1] // shared.shape[1], 1)
    )


def round_to_tf32(values: torch.Tensor) -> torch.Tensor:
    return ((values.view(torch.int32) + (1 << (TF32_DROPPED_BITS - 1))) & TF32_MASK).view(torch.float32)


def _truncate_to_tf32(values: torch.Tensor) -> torch.Tensor:
    return (values.view(torch.int32) & TF32_MASK).view(torch.float32)


def float32_is_exact(device: str) -> bool:
    """Multiply by the identity: a float32 product returns every bit, a TF32 or bfloat16 one does not."""
    values = 1 + torch.rand(256, 256, generator=torch.Generator().manual_seed(0)).to(device)
    return torch.equal(functional.linear(values, torch.eye(256, device=device)), values)


def require_full_float32(device: str) -> None:
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    if not float32_is_exact(device):
        raise PublicRefusal(
            f"float32 products on {device} lose bits although TF32 was turned off, so normal rounding error cannot be "
            "measured. Unset whatever forces a lower precision, such as NVIDIA_TF32_OVERRIDE."
        )
