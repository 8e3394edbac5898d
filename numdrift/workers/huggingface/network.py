"""One copy of a model's weights, run in any precision."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from cachetools import LRUCache

from numdrift.protocol.channel import Refusal
from numdrift.protocol.machine import memory_limit
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.workers.huggingface import loading
from numdrift.workers.huggingface.arithmetic import RealFloat64, arithmetic, torch_dtype
from numdrift.workers.huggingface.weights import WeightEdits

Tensors = dict[str, torch.Tensor]
WIDENED_COPIES = 4
UNEDITED = Recipe()


class Network:
    def __init__(self, source: ModelSource) -> None:
        self.model = loading.load_model(source, loading.stored_dtype(source))
        if self.model.randomly_initialized:
            raise Refusal(
                f"the checkpoint of {source.name} lacks {len(self.model.randomly_initialized)} tensors, among them "
                f"{self.model.randomly_initialized[0]}, so it cannot serve as the truth. Use the original checkpoint "
                "as the model, and this one as an engine's `model=`."
            )
        if getattr(self.model.config, "quantization_config", None):
            raise Refusal(
                f"{source.name} is quantized, so it cannot serve as the truth. Use the original checkpoint as the "
                "model, and this one as an engine's `model=`."
            )
        self.parameters = dict(self.model.named_parameters())
        self.stored: Tensors = {name: parameter.data for name, parameter in self.parameters.items()}
        self.buffers: Tensors = dict(self.model.named_buffers())
        self.wide_buffers = self._buffers_in_float64()
        lists = [(name, module) for name, module in self.model.named_modules() if type(module) is torch.nn.ModuleList]
        prefix, blocks = max(lists, key=lambda item: len(list(item[1].parameters())), default=("", []))
        self.blocks = {f"{prefix}.{index}.": block for index, block in enumerate(blocks)}
        self.unloaded = ""
        self.edits = WeightEdits(self.model, self.stored, tuple(self.blocks), source)
        self.copies: LRUCache = LRUCache(WIDENED_COPIES)

    def _buffers_in_float64(self) -> Tensors:
        wide = {name: value.double() if value.is_floating_point() else value for name, value in self.buffers.items()}
        for prefix, module in self.model.named_modules():
            if "Rotary" in type(module).__name__ and hasattr(module, "config"):
                with RealFloat64(), contextlib.suppress(TypeError):
                    rebuilt = type(module)(config=module.config)  # the frequencies were rounded to float32 on loading
                    wide.update({f"{prefix}.{name}": value.double() for name, value in rebuilt.named_buffers()})
        return wide

    def fits(self, device: str) -> bool:
        """Whether whole widened copies fit. If not, each block is widened only while it runs."""
        needed = 8 * WIDENED_COPIES * sum(tensor.numel() for tensor in self.stored.values())
        if limit := os.environ.get("NUMDRIFT_REFERENCE_GB"):
            return needed < float(limit) * 2**30
        total = torch.cuda.mem_get_info(device)[1] if device.startswith("cuda") else memory_limit()
        return needed < total / 3

    def _cast(self, name: str, precision: str, device: str, scheme: str, checkpoint: tuple[str, ...]) -> torch.Tensor:
        kept_wide = getattr(self.model, "_keep_in_fp32_modules", None) or ()
        keep = precision == "float16" and any(part in kept_wide for part in name.split("."))
        return self.edits.tensor(name, scheme, checkpoint).to(device, torch.float32 if keep else torch_dtype(precision))

    def _assign(self, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            self.parameters[name].data = self.edits.initial(name, tensor) if name == self.unloaded else tensor

    @contextlib.contextmanager
    def running(self, precision: str, device: str, recipe: Recipe = UNEDITED) -> Iterator[Any]:
        """The model, computing in `precision` on `device` with the weights that `recipe` asks for."""
        streamed = {} if self.fits(device) else self.blocks
        key = (precision, device, recipe.weights, recipe.checkpoint)
        if key not in self.copies:
            if streamed:
                self.copies.clear()
            resident = [name for name in self.stored if not name.startswith(tuple(streamed))]
            self.copies[key] = {name: self._cast(name, *key) for name in resident}
        self.unloaded = recipe.unloaded
        self._assign(self.copies[key])
        for name, value in (self.wide_buffers if precision == "float64" else self.buffers).items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, value.to(device))
        with contextlib.ExitStack() as stack:
            stack.callback(self._assign, self.stored)
            for prefix, block in streamed.items():
                self._stream(stack, block, [name for name in self.stored if name.startswith(prefix)], key)
            stack.enter_context(torch.no_grad())
            stack.enter_context(arithmetic(precision))
            yield self.model

    def _stream(self, stack: contextlib.ExitStack, block: Any, names: list[str], key: tuple) -> None:
        def widen(*_: Any) -> None:
            with torch._C.DisableTorchFunction():
                self._assign({name: self._cast(name, *key) for name in names})

        def narrow(*_: Any) -> None:
            self._assign({name: self.stored[name] for name in names})

        stack.enter_context(block.register_forward_pre_hook(widen))
        stack.enter_context(block.register_forward_hook(narrow))
