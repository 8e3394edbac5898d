"""Weights as an engine may have changed them: rounded, quantized, from another checkpoint, or never loaded."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import torch

from numdrift.protocol.channel import Refusal
from numdrift.protocol.recipe import ModelSource
from numdrift.workers.huggingface.head import body_of, head_tensors
from numdrift.workers.huggingface.quantized import exact_model
from numdrift.workers.huggingface.unused import check_tensors, refuse_missing

FP8_MAX = 448.0
HALF_NAMES = ("float16", "bfloat16")
IF_MISSING = "transformers would make them up. Save it with `save_pretrained`, from a model that is not wrapped."


class WeightEdits:
    """Of the tensors of a model's body and of its language head, each by its name there."""

    def __init__(
        self, whole: Any, stored: dict[str, torch.Tensor], blocks: tuple[str, ...], source: ModelSource
    ) -> None:
        self.whole, self.model, self.head = whole, body_of(whole), head_tensors(whole)
        self.stored, self.blocks, self.source = stored | self.head, blocks, source
        self.other: tuple[tuple[str, ...], dict[str, torch.Tensor]] = ((), {})

    def tensor(self, name: str, scheme: str, checkpoint: tuple[str, ...]) -> torch.Tensor:
        tensor = self._tensors_of(checkpoint)[name] if checkpoint else self.stored[name]
        if not scheme:
            return tensor
        is_linear = tensor.ndim >= 2 and (name.startswith(self.blocks) or name in self.head)
        scheme, _, of_tables = scheme.partition("+")
        can_quantize = tensor.ndim == 2 and name not in self.head
        is_other = not is_linear or (of_tables in HALF_NAMES and not can_quantize)
        kind, *options = (f"{of_tables}/all" if of_tables and is_other else scheme).split("/")
        if kind in HALF_NAMES:
            return tensor.to(getattr(torch, kind)) if is_linear or "linear" not in options else tensor
        if not (can_quantize and (is_linear or "all" in options)):
            return tensor
        transposed = type(self.model.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"  # GPT-2
        matrix = tensor.to(getattr(torch, options[-1]) if "float" in options[-1] else torch.float32).float()
        return quantized(matrix.T, kind, options).T.contiguous() if transposed else quantized(matrix, kind, options)

    def initial(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        is_norm_scale = tensor.ndim == 1 and name.endswith("weight")
        return torch.ones_like(tensor) if is_norm_scale and not self._adds_one(name) else torch.zeros_like(tensor)

    def _adds_one(self, name: str) -> bool:
        """Some norms, such as Gemma's, multiply by 1 + weight, and so start at zero."""
        module = (self.whole if name in self.head else self.model).get_submodule(name.rpartition(".")[0])
        zeros = {key: torch.zeros(value.shape) for key, value in module.named_parameters()}
        with contextlib.suppress(TypeError, RuntimeError, AttributeError), torch._C.DisableTorchFunction():
            return bool(
                torch.func.functional_call(module, zeros, torch.arange(len(self.stored[name])).float()[None]).any()
            )
        return False

    def differing(self, checkpoint: tuple[str, ...]) -> list[str]:
        """Those of the body."""
        other = self._tensors_of(checkpoint)
        used = (name for name in self.stored if not name.startswith("pooler.") and name not in self.head)
        return [name for name in used if not torch.equal(self.stored[name].float(), other[name].float())]

    def _tensors_of(self, checkpoint: tuple[str, ...]) -> dict[str, torch.Tensor]:
        if self.other[0] != checkpoint:
            ours = self.source
            source = ModelSource(checkpoint[0], checkpoint[1] or None, ours.trust_remote_code)
            source = replace(source, classifies=ours.classifies, pools=ours.pools)
            model = exact_model(source)
            unneeded = set(self.head) if ours.pools else set(self.head) & set(self.whole.missing_tensors)
            missing_in_head = check_tensors(model, source, IF_MISSING)
            if self.head.keys() - unneeded:
                refuse_missing(missing_in_head, source, IF_MISSING)
            tensors = dict(body_of(model).named_parameters()) | head_tensors(model)
            for name, own in self.stored.items():
                if name not in unneeded and (name not in tensors or tensors[name].shape != own.shape):
                    raise Refusal(
                        f"it has other tensors than {ours.name}, among them {name}. Name checkpoints of the same model."
                    )
            self.other = (checkpoint, {name: tensor.data for name, tensor in tensors.items()})
        return self.other[1]


def quantized(matrix: torch.Tensor, kind: str, options: list[str]) -> torch.Tensor:
    """Round to nearest, with one scale per tensor, per output channel, or per group of inputs."""
    size = {"tensor": matrix.numel(), "channel": matrix.shape[1]}.get(options[0]) or int(options[0])
    groups = matrix.reshape(-1, size if matrix.numel() % size == 0 else matrix.shape[1])
    peak = groups.abs().amax(1, keepdim=True).clamp(min=1e-30)
    if kind == "fp8":
        scale = 1.0 if "unscaled" in options else peak / FP8_MAX
        return ((groups / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float() * scale).view_as(matrix)
    top = 2 ** (int(kind.removeprefix("int")) - 1) - 1
    if "asymmetric" in options:
        low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
        scale = ((high - low) / (2 * top + 1)).clamp(min=1e-30)
        zero = (-low / scale).round()
        return ((((groups / scale).round() + zero).clamp(0, 2 * top + 1) - zero) * scale).view_as(matrix)
    if "signed" in options:  # the largest value, with its sign, becomes the lowest level
        scale = -groups.gather(1, groups.abs().argmax(1, keepdim=True)) / (top + 1)
        return ((groups / scale).nan_to_num().round().clamp(-top - 1, top) * scale).view_as(matrix)
    if "reduced" in options:  # ONNX Runtime's `reduce_range`
        top = (top + 1) // 2
    scale = peak / (top + 0.5 if "full-range" in options else top)  # torch's observers use the full range
    return ((groups / scale).round().clamp(-top - 1, top) * scale).view_as(matrix)
