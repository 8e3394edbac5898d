"""One copy of a model's weights, run in any precision."""

from __future__ import annotations

import contextlib
import copy
import fnmatch
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from cachetools import LRUCache

from numdrift.protocol.channel import Refusal
from numdrift.protocol.devices import WIDENED_COPIES, keeps_whole_copies, memory_limit
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.workers.huggingface import loading, old_releases
from numdrift.workers.huggingface.adapters import add_adapter, load_updates
from numdrift.workers.huggingface.arithmetic import arithmetic, torch_dtype, widened
from numdrift.workers.huggingface.buffers import Buffers
from numdrift.workers.huggingface.head import Head, Tensors, body_of
from numdrift.workers.huggingface.quantized import exact_model
from numdrift.workers.huggingface.reconfigured import changed_config, config_file, with_config
from numdrift.workers.huggingface.unused import check_tensors, missing_in_body, refuse_missing
from numdrift.workers.huggingface.weights import WeightEdits

UNEDITED = Recipe()
IF_MISSING = (
    "it cannot serve as the reference. Use the original checkpoint as the model, and this one as an engine's `model=`."
)


def _ties(model: Any) -> bool:
    return bool(getattr(model.config, "tie_word_embeddings", False))


class Network:
    """`whole` is the model as transformers loads it, and `model` the same without a language head."""

    def __init__(self, source: ModelSource) -> None:
        self.source, self.whole = source, exact_model(source)
        self.model, self.own_head = body_of(self.whole), Head(self.whole)
        self.quantization: dict[str, bool] = self.whole.quantization
        self.input_quantizers = self.whole.input_quantizers
        old_releases.check_config(self.model.config, loading.saved_by(source))
        old_releases.check_weights(missing_in_body(self.whole), self.whole.unused_tensors)
        self.missing_in_head = check_tensors(self.whole, source, IF_MISSING)
        # Text never reaches the other towers of a vision-language model.
        text_side = "language_model." if hasattr(self.model, "language_model") else ""
        self.parameters = {name: p for name, p in self.model.named_parameters() if name.startswith(text_side)}
        self.stored: Tensors = {name: parameter.data for name, parameter in self.parameters.items()}
        self.buffers, self.loaded_buffers = Buffers(self.model), dict(self.whole.named_buffers())
        lists = [
            (name, module)
            for name, module in self.model.named_modules()
            if type(module) is torch.nn.ModuleList and name.startswith(text_side)
        ]
        prefix, blocks = max(lists, key=lambda item: len(list(item[1].parameters())), default=("", []))
        self.blocks = {f"{prefix}.{index}.": block for index, block in enumerate(blocks)}
        self.unloaded = ""
        self.edits = WeightEdits(self.whole, self.stored, tuple(self.blocks), source)
        self.copies: LRUCache = LRUCache(WIDENED_COPIES)
        self.written_config = config_file(source, self.whole.config)
        self.variants: LRUCache = LRUCache(4)
        self.heads: LRUCache = LRUCache(1)
        self.adapter_updates = functools.lru_cache(2)(functools.partial(load_updates, source))

    def under(self, changes: tuple[str, ...]) -> Network:
        """The same weights with these changes to config.json. Raises ValueError if the weights do not fit them."""
        if changes and changes not in self.variants:
            variant, config = copy.copy(self), changed_config(self.whole, self.written_config, changes)
            variant.whole = loading.for_single_passes(with_config(self.whole, config, self.loaded_buffers), self.source)
            variant.model = body_of(variant.whole)
            variant.buffers, modules = Buffers(variant.model), dict(variant.model.named_modules())
            variant.blocks = {prefix: modules[prefix[:-1]] for prefix in self.blocks if prefix[:-1] in modules}
            self.variants[changes] = variant
        return self.variants[changes] if changes else self

    def logits(self, recipe: Recipe, states: torch.Tensor) -> torch.Tensor:
        """From the language head, in the dtype of `states`."""
        head = self.head(recipe)
        with widened(states.dtype, recipe.keeps_half_casts):
            return head(states)

    def head(self, recipe: Recipe) -> Head:
        """With the config and the weights that `recipe` asks for."""
        if not self.own_head.tensors:
            raise Refusal(f"the class of {self.source.name} has no language head. Name a causal language model.")
        refuse_missing(self.missing_in_head, self.source, IF_MISSING)
        checkpoints = dict.fromkeys(self._replaced_in_head(recipe), recipe.checkpoint)
        key = (recipe.config, recipe.weights, tuple(checkpoints.items()), recipe.unloaded)
        if key not in self.heads:
            with torch._C.DisableTorchFunction():
                tensors = {
                    name: self.edits.tensor(name, recipe.weights, checkpoints.get(name, ()))
                    for name in self.own_head.tensors
                }
            whole = self.under(recipe.config).whole
            if _ties(whole) and not _ties(self.whole):
                tensors |= self._tied_head()
            unloaded = {
                name: self.edits.initial(name, tensors[name]) for name in fnmatch.filter(tensors, recipe.unloaded)
            }
            self.heads[key] = self.own_head.edited(whole, tensors | unloaded)
        return self.heads[key]

    def _replaced_in_head(self, recipe: Recipe) -> list[str]:
        """The head's tensors that come from the recipe's checkpoint. One that is tied goes with the body's."""
        if not recipe.checkpoint or recipe.prefix or recipe.prefix_is:
            return []
        if recipe.checkpoint_part in ("", "head"):
            return list(self.own_head.tensors)
        in_body = {self.parameters[name] for name in fnmatch.filter(self.parameters, recipe.checkpoint_part)}
        return [name for name in self.own_head.tensors if self.whole.get_parameter(name) in in_body]

    def _tied_head(self) -> Tensors:
        table, output = self.whole.get_input_embeddings().weight, self.whole.get_output_embeddings().weight
        stored = next(self.stored[name] for name, parameter in self.parameters.items() if parameter is table)
        return {name: stored for name, parameter in self.whole.named_parameters() if parameter is output}

    def fits(self, device: str) -> bool:
        """Whether whole float64 copies fit in memory. If not, each block is cast only while it runs."""
        weights = sum(tensor.numel() for tensor in self.stored.values())
        if limit := os.environ.get("NUMDRIFT_REFERENCE_GB"):
            return 8 * WIDENED_COPIES * weights < float(limit) * 2**30
        if device.startswith("cuda"):
            return keeps_whole_copies(weights, torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))
        return keeps_whole_copies(weights, memory_limit())

    def release(self) -> None:
        self.copies.clear()
        self.heads.clear()
        self.own_head.copies.clear()
        self.buffers.assign("float32", "cpu", set())

    def _float32_modules(self, precision: str) -> set[str]:
        """The modules that transformers leaves in float32 when it loads the model in this precision."""
        always = getattr(self.model, "_keep_in_fp32_modules_strict", None) or ()
        in_float16 = getattr(self.model, "_keep_in_fp32_modules", None) or ()
        return {"bfloat16": {*always}, "float16": {*always, *in_float16}}.get(precision, set())

    def _cast(
        self, name: str, precision: str, device: str, scheme: str, checkpoint: tuple[str, ...], part: str
    ) -> torch.Tensor:
        checkpoint = checkpoint if fnmatch.fnmatchcase(name, part or "*") else ()
        stays_float32 = self._float32_modules(precision) & set(name.split("."))
        dtype = torch.float32 if stays_float32 else torch_dtype(precision)
        with torch._C.DisableTorchFunction():
            return self.edits.tensor(name, scheme, checkpoint).to(device, dtype)

    def _assign(self, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            self.parameters[name].data = (
                self.edits.initial(name, tensor) if fnmatch.fnmatchcase(name, self.unloaded) else tensor
            )

    @contextlib.contextmanager
    def running(self, precision: str, device: str, recipe: Recipe = UNEDITED) -> Iterator[Any]:
        """The model, computing in `precision` on `device` with the weights that `recipe` asks for."""
        streamed = {} if self.fits(device) else self.blocks
        key = (precision, device, recipe.weights, recipe.checkpoint, recipe.checkpoint_part)
        resident = [name for name in self.stored if not name.startswith(tuple(streamed))]
        if len(self.copies.get(key, ())) != len(resident):  # `fits` changes with the free memory
            if streamed:
                self.copies.clear()
            self.copies[key] = {name: self._cast(name, *key) for name in resident}
        self.unloaded = recipe.unloaded
        self._assign(self.copies[key])
        self.buffers.assign(precision, device, self._float32_modules(precision))
        with contextlib.ExitStack() as stack:
            stack.callback(self._assign, self.stored)
            for prefix, block in streamed.items():
                self._stream(stack, block, [name for name in self.stored if name.startswith(prefix)], key)
            if (folder := recipe.adapter or self.source.adapter) and recipe.adapter_scale:
                add_adapter(stack, self.model, self.adapter_updates(folder), recipe)
            if precision != "float64" and not recipe.linear_inputs:  # so they count as rounding error
                self._quantize_inputs(stack)
            stack.enter_context(torch.no_grad())
            stack.enter_context(arithmetic(precision, device, recipe.keeps_half_casts))
            yield self.model

    def _quantize_inputs(self, stack: contextlib.ExitStack) -> None:
        """As a quantized checkpoint asks for."""
        for name, quantize in self.input_quantizers.items():
            module = self.model.get_submodule(name)
            stack.enter_context(module.register_forward_pre_hook(lambda _, given, own=quantize: own(given[0])))

    def _stream(self, stack: contextlib.ExitStack, block: Any, names: list[str], key: tuple) -> None:
        def cast(*_: Any) -> None:
            self._assign({name: self._cast(name, *key) for name in names})

        def restore(*_: Any) -> None:
            self._assign({name: self.stored[name] for name in names})

        stack.enter_context(block.register_forward_pre_hook(cast))
        stack.enter_context(block.register_forward_hook(restore))
