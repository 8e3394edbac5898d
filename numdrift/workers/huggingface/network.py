"""A model whose weights stay in their files, run in any precision."""

from __future__ import annotations

import contextlib
import copy
import fnmatch
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from cachetools import LRUCache

from numdrift.protocol.architecture import NEAR_EXACT
from numdrift.protocol.channel import Refusal
from numdrift.protocol.devices import VALUES_A_TOKEN
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.workers.huggingface import loading, old_releases
from numdrift.workers.huggingface.adapters import add_adapter, load_updates
from numdrift.workers.huggingface.arithmetic import arithmetic, computing_in_float64, linear_kernel, torch_dtype
from numdrift.workers.huggingface.attention import in_blocks
from numdrift.workers.huggingface.buffers import Buffers
from numdrift.workers.huggingface.checkpoint import exact_model
from numdrift.workers.huggingface.deferred import ALL, on_host
from numdrift.workers.huggingface.head import body_of, head_tensors, through_head
from numdrift.workers.huggingface.matrices import Matrix, WeightSource
from numdrift.workers.huggingface.module_edits import rotary_modules
from numdrift.workers.huggingface.reconfigured import changed_config, config_file, with_config
from numdrift.workers.huggingface.room import Room
from numdrift.workers.huggingface.sweep import sharing_products, sweep, unless_unfit
from numdrift.workers.huggingface.twin import Slots, twin_of
from numdrift.workers.huggingface.unused import check_tensors, missing_in_body, refuse_missing
from numdrift.workers.huggingface.weights import WeightEdit, WeightEdits
from numdrift.workers.serving import dtype_name

UNEDITED = Recipe()
IF_MISSING = (
    "it cannot serve as the reference. Use the original checkpoint as the model, and this one as an engine's `model=`."
)
KEPT_VARIANTS = 128  # with other configs; they hold no weights


def _ties(model: Any) -> bool:
    return bool(getattr(model.config, "tie_word_embeddings", False))


class Network:
    """`whole` is the model as transformers loads it, and `model` the same without a language head. Neither runs."""

    def __init__(self, source: ModelSource) -> None:
        self.source, self.whole = source, exact_model(source)
        self.model, self.in_head = body_of(self.whole), head_tensors(self.whole)
        self.quantization: dict[str, bool] = self.whole.quantization
        old_releases.check_config(self.model.config, loading.saved_by(source))
        old_releases.check_weights(missing_in_body(self.whole), self.whole.unused_tensors)
        self.missing_in_head = check_tensors(self.whole, source, IF_MISSING)
        # Text never reaches the other towers of a vision-language model.
        text_side = "language_model." if hasattr(self.model, "language_model") else ""
        self.stored = {name: own for name, own in self.model.named_parameters() if name.startswith(text_side)}
        lists = [
            (name, module)
            for name, module in self.model.named_modules()
            if type(module) is torch.nn.ModuleList and name.startswith(text_side)
        ]
        prefix, blocks = max(lists, key=lambda item: len(list(item[1].parameters())), default=("", []))
        self.blocks = tuple(f"{prefix}.{index}." for index in range(len(blocks)))
        self.edits = WeightEdits(self.whole, self.stored, self.blocks, source)
        self.weights = sum(tensor.numel() for tensor in self.edits.stored.values())
        self.written_config = config_file(source, self.whole.config)
        self.variants: LRUCache = LRUCache(KEPT_VARIANTS)
        self.adapter_updates = functools.lru_cache(2)(functools.partial(load_updates, source))
        self.rooms: dict[str, Room] = {}
        self._tensor = functools.lru_cache(8 * len(self.edits.stored))(self._made)
        self._attends_in_blocks: dict[str, bool] = {}
        self._head_is_tied_anew = False
        self._find_places()

    def _find_places(self) -> None:
        """Where each tensor lies among the modules, which a variant has anew."""
        names = {id(tensor): name for name, tensor in self.stored.items()}
        self.places = [
            (module, leaf, name)
            for prefix, module in self.whole.named_modules()
            for leaf, tensor in module._parameters.items()
            if (name := f"{prefix}.{leaf}" if f"{prefix}.{leaf}" in self.in_head else names.get(id(tensor)))
        ]
        self.buffers, self.rotary = Buffers(self.model), rotary_modules(self.model)
        self._slots = functools.lru_cache(8)(self._filled)

    def under(self, changes: tuple[str, ...]) -> Network:
        """The same weights with these changes to config.json. Raises ValueError if the weights do not fit them."""
        if not changes:
            return self
        if changes not in self.variants:
            try:
                self.variants[changes] = self._variant(changes)
            except ValueError:
                self.variants[changes] = None
                raise
        if (variant := self.variants[changes]) is None:
            raise ValueError(f"the weights do not fit {changes}")
        return variant

    def _variant(self, changes: tuple[str, ...]) -> Network:
        variant, config = copy.copy(self), changed_config(self.whole, self.written_config, changes)
        variant.whole = loading.for_single_passes(with_config(self.whole, config), self.source)
        variant.model = body_of(variant.whole)
        variant._head_is_tied_anew = _ties(variant.whole) and not _ties(self.whole)
        variant._find_places()
        return variant

    def room(self, device: str) -> Room:
        if device not in self.rooms:
            self.rooms[device] = Room(device)
        return self.rooms[device]

    def release(self, is_short: bool = False) -> None:
        self.variants.clear()
        self._slots.cache_clear()
        self._tensor.cache_clear()
        for room in self.rooms.values():
            room.release(is_short)

    @functools.cached_property
    def values_a_token(self) -> int:
        """About how many a pass holds at once for each token: a few of the widest inside a block."""
        inside = [tensor for name, tensor in self.stored.items() if name.startswith(self.blocks) and tensor.ndim > 1]
        return VALUES_A_TOKEN * max((max(tensor.shape[-2:]) for tensor in inside), default=1)

    def attends_in_blocks(self, device: str) -> bool:
        """Whether that gives the same. It does not where attention works out positions from its queries' number."""

        def output(attention: contextlib.AbstractContextManager) -> torch.Tensor | None:
            with self.running("float32", device, Recipe(linear_inputs="none")) as model, unless_unfit(), attention:
                return model(input_ids=torch.arange(5, 13, device=device)[None])[0]
            return None

        if device not in self._attends_in_blocks:
            ways = (contextlib.nullcontext(), in_blocks(self.model, is_emulated=False, queries=3))
            whole, parts = sweep([functools.partial(output, way) for way in ways])
            is_same = whole is not None and parts is not None and (parts - whole).norm() <= 1e-4 * whole.norm()
            self._attends_in_blocks[device] = bool(is_same)
        return self._attends_in_blocks[device]

    def blocks_of(self, model: Any) -> list[Any]:
        """Of `model` or its twin."""
        return list(model.get_submodule(self.blocks[0][:-3])) if self.blocks else []

    def logits(self, recipe: Recipe, states: torch.Tensor, precision: str = "") -> torch.Tensor:
        """From the language head, by default in the dtype of `states`."""
        precision = precision or dtype_name(states.dtype)
        running = self.under(recipe.config).whole_running(precision, states.device.type, recipe, blocks=False)
        with running as whole, torch.set_grad_enabled(states.requires_grad):
            return through_head(whole, states)

    @contextlib.contextmanager
    def whole_running(self, precision: str, device: str, recipe: Recipe, blocks: bool = True) -> Iterator[Any]:
        """As `running`, with the language head."""
        if not self.in_head:
            raise Refusal(f"the class of {self.source.name} has no language head. Name a causal language model.")
        refuse_missing(self.missing_in_head, self.source, IF_MISSING)
        with self._running(self.whole, precision, device, recipe, blocks) as whole:
            yield whole

    def running(self, precision: str, device: str, recipe: Recipe = UNEDITED) -> contextlib.AbstractContextManager:
        """A twin of the model, which computes in `precision` on `device` with the weights that `recipe` asks for."""
        return self._running(self.model, precision, device, recipe, blocks=True)

    @contextlib.contextmanager
    def _running(self, root: Any, precision: str, device: str, recipe: Recipe, blocks: bool) -> Iterator[Any]:
        has_own_head = bool(recipe.prefix or recipe.prefix_is)  # a stale cache leaves the head as it is
        edits = (recipe.weights, recipe.checkpoint, recipe.checkpoint_part, recipe.unloaded, has_own_head)
        # The quantized inputs that a checkpoint asks for count as rounding error.
        rounds_inputs = (
            bool(self.quantization) and precision not in ("float64", NEAR_EXACT) and not recipe.linear_inputs
        )
        made = {} if blocks else {block: block for block in self.blocks_of(self.model)}
        twin = twin_of(root, self._slots(precision, device, rounds_inputs, *edits), made)
        if blocks:
            self._complete(made, precision, recipe)
        with torch.no_grad(), sharing_products(), arithmetic(precision, recipe.keeps_half_casts):
            yield twin

    def _complete(self, twins: dict[Any, Any], precision: str, recipe: Recipe) -> None:
        """With what the checkpoint and the precision ask for besides the weights."""
        if (folder := recipe.adapter or self.source.adapter) and recipe.adapter_scale:
            add_adapter(twins[self.model], self.adapter_updates(folder), recipe)
        if precision == NEAR_EXACT:  # float32 angles lose a bit for each doubling of the length
            for module in self.rotary:
                twins[module].forward = computing_in_float64(twins[module].forward, recipe.keeps_half_casts)

    def _float32_modules(self, precision: str) -> set[str]:
        """The modules that transformers leaves in float32 when it loads the model in this precision."""
        always = getattr(self.model, "_keep_in_fp32_modules_strict", None) or ()
        in_float16 = getattr(self.model, "_keep_in_fp32_modules", None) or ()
        return {"bfloat16": {*always}, "float16": {*always, *in_float16}}.get(precision, set())

    def _filled(
        self,
        precision: str,
        device: str,
        rounds_inputs: bool,
        scheme: str,
        checkpoint: tuple,
        part: str,
        unloaded: str,
        has_own_head: bool,
    ) -> Slots:
        in_float32 = self._float32_modules(precision)
        slots: Slots = defaultdict(dict, self.buffers.slots(precision, device, in_float32))
        if precision == NEAR_EXACT:
            slots |= {own: exact for own, exact in self.buffers.slots("float64", device).items() if own in self.rotary}
        replaced = self.edits.replaced(part, has_own_head) if checkpoint else ()
        output, table = self.whole.get_output_embeddings(), self.whole.get_input_embeddings()
        for module, leaf, name in self.places:
            is_unloaded = bool(unloaded) and fnmatch.fnmatchcase(name, unloaded)
            edit = WeightEdit(scheme, checkpoint if name in replaced else (), is_unloaded)
            own = "float32" if name not in self.in_head and in_float32 & set(name.split(".")) else precision
            if self._head_is_tied_anew and (module, leaf) == (output, "weight"):
                name, edit = next(other for owner, _, other in self.places if owner is table), WeightEdit()
            slots[module][leaf] = self._tensor(name, self.edits.in_effect(name, edit), own, device, rounds_inputs)
        return slots

    def _made(self, name: str, edit: WeightEdit, precision: str, device: str, rounds_inputs: bool) -> torch.Tensor:
        stored, room, dtype = self.edits.stored[name], self.room(device), torch_dtype(precision)
        read = self.edits.reader(name, edit)
        if stored.ndim < 2:
            with torch._C.DisableTorchFunction():
                return read(on_host, ALL).to(device, dtype)
        block = next((number for number, prefix in enumerate(self.blocks) if name.startswith(prefix)), -1)
        fields = {
            "source": WeightSource((name, edit), block, read),
            "expert": None,
            "is_transposed": False,
            "room": room,
        }
        is_kept = self.weights * dtype.itemsize <= room.copies.maxsize
        kernel = linear_kernel(precision, device)
        if rounds_inputs and (quantize := getattr(stored, "quantize_inputs", None)):
            kernel = functools.partial(_with_quantized_inputs, kernel, quantize)
        return Matrix.shaped(stored.shape, dtype, room.place, **fields, kernel=kernel, is_kept=is_kept)


def _with_quantized_inputs(kernel: Any, quantize: Any, inputs: torch.Tensor, *weights: Any) -> torch.Tensor:
    return kernel(quantize(inputs), *weights)
