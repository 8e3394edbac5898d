"""Values rounded to a narrower dtype, or quantized by rounding to nearest."""

from __future__ import annotations

import torch

FP8_MAX = 448.0
VALUES_AT_ONCE = 2**19  # on a CPU, so that the steps of a quantization stay in its cache


def rounded(values: torch.Tensor, dtype: str) -> torch.Tensor:
    """Rounding on purpose, which `widened` leaves alone."""
    with torch._C.DisableTorchFunction():
        return values.to(getattr(torch, dtype)).to(values.dtype)


def quantized(matrix: torch.Tensor, kind: str, options: list[str]) -> torch.Tensor:
    """In float32, with one scale per tensor, per output channel, or per group of inputs."""
    is_whole = options[0] == "tensor"
    size = matrix.shape[1] if is_whole or options[0] == "channel" else int(options[0])
    groups = matrix.reshape(-1, size if matrix.numel() % size == 0 else matrix.shape[1])
    extremes = torch.stack(matrix.aminmax()).float()[None] if is_whole else None
    found = torch.empty_like(groups, dtype=torch.float32)
    step = max(1, VALUES_AT_ONCE // groups.shape[1]) if matrix.is_cpu else len(groups)
    for part, values in zip(found.split(step), groups.split(step)):
        _quantize(part.copy_(values), part if extremes is None else extremes, kind, options)
    return found.view(matrix.shape)


def _divided(values: torch.Tensor, number: float) -> torch.Tensor:
    """Given a plain number, CUDA multiplies by its reciprocal, and a scale would depend on the device."""
    return values / values.new_tensor(number)


def _quantize(groups: torch.Tensor, spanned: torch.Tensor, kind: str, options: list[str]) -> None:
    """In place. Each row's scale covers that row of `spanned`."""
    low, high = spanned.amin(1, keepdim=True).clamp(max=0), spanned.amax(1, keepdim=True).clamp(min=0)
    peak = torch.maximum(-low, high).clamp(min=1e-30)
    if kind == "fp8":
        factor = 1.0 if "unscaled" in options else _divided(peak, FP8_MAX)
        _to_fp8(groups.div_(factor)).mul_(factor)
        return
    top = 2 ** (int(kind.removeprefix("int")) - 1) - 1
    if "asymmetric" in options:
        scale = _divided(high - low, 2 * top + 1).clamp(min=1e-30)
        zero = (-low / scale).round()
        groups.div_(scale).round_().add_(zero).clamp_(0, 2 * top + 1).sub_(zero).mul_(scale)
        return
    if "reduced" in options:  # ONNX Runtime's `reduce_range`
        top = (top + 1) // 2
    if "signed" in options:  # the largest value, with its sign, becomes the lowest level
        scale = _divided(-spanned.gather(1, spanned.abs().argmax(1, keepdim=True)), top + 1)
    else:
        scale = _divided(peak, top + 0.5 if "full-range" in options else top)  # torch's observers use the full range
    groups.div_(scale).nan_to_num_().round_().clamp_(-top - 1, top).mul_(scale)


def _to_fp8(values: torch.Tensor) -> torch.Tensor:
    """float32 values to the nearest of e4m3, in place. On a CPU, torch's own cast takes several times as long."""
    exponents = values.clamp_(-FP8_MAX, FP8_MAX).view(torch.int32) & 0x7F800000
    # Adding 1.5 * 2**20 times a value's power of two leaves it three bits behind the first.
    shift = exponents.view(torch.float32).clamp_(min=2**-6).mul_(1.5 * 2**20)
    return values.add_(shift).sub_(shift)


def dynamically_quantized(values: torch.Tensor, scheme: str) -> torch.Tensor:
    """One scale per text matches an engine that uses one per tensor and gets one text per call."""
    kind, scope = scheme.split("/")
    groups = values.flatten(1) if scope == "text" else values.flatten(0, -2)
    options = [scope if scope.isdigit() else "channel", *(["asymmetric"] if kind.startswith("u") else [])]
    with torch._C.DisableTorchFunction():
        return quantized(groups, kind.removeprefix("u"), options).to(values.dtype).view_as(values)


def statically_quantized(values: torch.Tensor, scale: float) -> torch.Tensor:
    """To FP8, with a scale that was calibrated beforehand."""
    with torch._C.DisableTorchFunction():
        return _to_fp8(values.float() / scale).mul_(scale).to(values.dtype)
