"""Weights as an engine may have changed them: rounded, quantized, from another checkpoint, or never loaded."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from numdrift.protocol.channel import Refusal
from numdrift.protocol.recipe import ModelSource
from numdrift.workers.huggingface.checkpoint import exact_model
from numdrift.workers.huggingface.deferred import ALL, Fetch, Read, on_host, read
from numdrift.workers.huggingface.head import body_of, head_tensors
from numdrift.workers.huggingface.rounding import quantized
from numdrift.workers.huggingface.unused import check_tensors, refuse_missing

HALF_NAMES = ("float16", "bfloat16")
IF_MISSING = "transformers would make them up. Save it with `save_pretrained`, from a model that is not wrapped."


class WeightEdit(NamedTuple):
    """Of one tensor."""

    scheme: str = ""  # as a recipe's `weights`
    checkpoint: tuple[str, ...] = ()
    is_unloaded: bool = False


class WeightEdits:
    """Of the tensors of a model's body and of its language head, each by its name there."""

    def __init__(
        self, whole: Any, stored: dict[str, torch.Tensor], blocks: tuple[str, ...], source: ModelSource
    ) -> None:
        self.whole, self.model, self.head = whole, body_of(whole), head_tensors(whole)
        self.stored, self.blocks, self.source = stored | self.head, blocks, source
        self._tensors_of = functools.lru_cache(8)(self._opened)
        self.differing = functools.lru_cache(8)(self._differing)

    def replaced(self, part: str, has_own_head: bool) -> set[str]:
        """The tensors that a recipe's `checkpoint_part` names. A head that is tied goes with the body's table."""
        in_body = fnmatch.filter(self.stored.keys() - self.head.keys(), part or "*")
        chosen = {id(self.stored[name]) for name in in_body}
        in_head = [name for name, own in self.head.items() if part in ("", "head") or id(own) in chosen]
        return {*in_body, *([] if has_own_head or self.source.pools else in_head)}

    def in_effect(self, name: str, edit: WeightEdit) -> WeightEdit:
        """With the part of the scheme that applies to this tensor, so that one that is left alone is known as such."""
        if not edit.scheme:
            return edit
        ndim, (scheme, _, of_tables) = self.stored[name].ndim, edit.scheme.partition("+")
        is_linear = ndim >= 2 and (name.startswith(self.blocks) or name in self.head)
        can_quantize = ndim == 2 and name not in self.head
        if of_tables and (not is_linear or (of_tables in HALF_NAMES and not can_quantize)):
            scheme = f"{of_tables}/all"
        kind, *options = scheme.split("/")
        if kind in HALF_NAMES:
            rounds = (is_linear or "linear" not in options) and self.stored[name].dtype != getattr(torch, kind)
            return edit._replace(scheme=kind if rounds or edit.checkpoint else "")
        return edit._replace(scheme=scheme if can_quantize and (is_linear or "all" in options) else "")

    def reader(self, name: str, edit: WeightEdit) -> Read:
        """For an edit that is `in_effect`."""
        tensor = self._tensors_of(edit.checkpoint)[name] if edit.checkpoint else self.stored[name]
        kind, *options = edit.scheme.split("/")

        def edited(fetch: Fetch, rows: slice) -> torch.Tensor:
            if edit.is_unloaded:
                return torch.full_like(read(tensor, fetch, rows), self._initial(name))
            if kind in ("", *HALF_NAMES):
                return read(tensor, fetch, rows).to(getattr(torch, kind)) if kind else read(tensor, fetch, rows)
            values = read(tensor, fetch)  # a scale may depend on all rows
            values = values.to(getattr(torch, options[-1])) if "float" in options[-1] else values
            is_transposed = type(self._owner(name)).__name__ == "Conv1D"  # GPT-2
            return (quantized(values.T, kind, options).T if is_transposed else quantized(values, kind, options))[rows]

        return edited

    def _owner(self, name: str) -> Any:
        return (self.whole if name in self.head else self.model).get_submodule(name.rpartition(".")[0])

    def _initial(self, name: str) -> float:
        is_norm_scale = self.stored[name].ndim == 1 and name.endswith("weight")
        return float(is_norm_scale and not self._adds_one(name))

    def _adds_one(self, name: str) -> bool:
        """Some norms, such as Gemma's, multiply by 1 + weight, and so start at zero."""
        module = self._owner(name)
        zeros = {key: torch.zeros(value.shape) for key, value in module.named_parameters()}
        with contextlib.suppress(TypeError, RuntimeError, AttributeError), torch._C.DisableTorchFunction():
            return bool(
                torch.func.functional_call(module, zeros, torch.arange(len(self.stored[name])).float()[None]).any()
            )
        return False

    def _differing(self, checkpoint: tuple[str, ...]) -> list[str]:
        """Those of the body."""
        other = self._tensors_of(checkpoint)
        used = (name for name in self.stored if not name.startswith("pooler.") and name not in self.head)
        return [name for name in used if not _are_equal(self.stored[name], other[name])]

    def _opened(self, checkpoint: tuple[str, ...]) -> dict[str, torch.Tensor]:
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
        return {name: self.stored[name] for name in unneeded} | tensors


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """An expert at a time."""
    parts = [slice(index, index + 1) for index in range(len(one))] if one.ndim == 3 else [ALL]
    return all(bool((read(one, on_host, rows) == read(other, on_host, rows)).all()) for rows in parts)
