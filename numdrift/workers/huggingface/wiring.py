"""Run the network with a recipe's edits to masks, positions and layers: token ids in, token states out."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn import functional

from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface import attention
from numdrift.workers.huggingface.loading import first_position, position_limit
from numdrift.workers.huggingface.module_edits import (
    coarsen,
    edit_modules,
    edit_rotary,
    is_activation,
    restart_states,
    round_cache,
)
from numdrift.workers.huggingface.network import Network
from numdrift.workers.huggingface.old_releases import IS_TRANSFORMERS_4, takes_attention_mask
from numdrift.workers.huggingface.pooling import change_head_input
from numdrift.workers.huggingface.routing import misroute
from numdrift.workers.locating.scope import points_of, rewired

ACTIVATIONS: dict[str, Callable] = {
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda values: values * torch.sigmoid(1.702 * values),
    "relu": functional.relu,
    "silu": functional.silu,
}
NETWORK_FIELDS = (
    *("attention", "window", "activation", "weights", "checkpoint", "unloaded", "layer", "before_norm"),
    *("linear_inputs", "rounded_in", "rounded_to", "config", "skipped", "repeated", "scaled", "kv_cache"),
    *("checkpoint_part", "rotary", "chunk", "unseen", "restart", "state_chunk", "routing", "prefix"),
    *("adapter", "adapter_scale", "adapter_skips", "head_input", "keeps_half_casts"),
    *("rewired", "rewired_from", "rewired_prefill"),
)


Watcher = Callable[[int], contextlib.AbstractContextManager]  # is entered around a pass of so many tokens


class Feed(NamedTuple):
    """One text as the network gets it."""

    ids: tuple[int, ...]  # pads included
    real: tuple[int, int]  # the slice that is not padding
    pads_attended: bool
    position_shift: int
    position_step: int
    types: tuple[int, ...]  # empty where all are 0

    @classmethod
    def of(cls, recipe: Recipe, ids: tuple[int, ...], pad_id: int, types: tuple[int, ...] = ()) -> Feed:
        pads = (pad_id,) * (recipe.pad_to - len(ids))
        start = len(pads) if recipe.pad_side == "left" else 0
        padded = pads + ids if start else ids + pads
        types = types and (0,) * start + types + (0,) * (len(pads) - start)
        attended = recipe.pads_attended and bool(pads)
        return cls(padded, (start, start + len(ids)), attended, recipe.position_shift, recipe.position_step, types)

    @property
    def moves_positions(self) -> bool:
        return (self.position_shift, self.position_step) != (0, 1)

    def fits(self, model: Any) -> bool:
        """Whether the ids and positions lie inside the embedding tables. One outside would crash a GPU."""
        if not self.ids or max(self.ids) >= model.get_input_embeddings().num_embeddings:
            return False
        last = self.position_shift + (len(self.ids) - 1) * self.position_step
        return first_position(model) + self.position_shift >= 0 and last < position_limit(model)


def network_part(recipe: Recipe) -> Recipe:
    """The fields that a whole batch must share."""
    return Recipe(**{name: getattr(recipe, name) for name in NETWORK_FIELDS})


class Forward(NamedTuple):
    """From feeds of one length to their states, (texts, tokens, width), or a classifier's logits."""

    network: Network
    model: Any  # the twin that runs
    recipe: Recipe
    precision: str
    device: str
    watchers: tuple[Watcher, ...] = ()

    def within(self, watcher: Watcher) -> Forward:
        return self._replace(watchers=(*self.watchers, watcher))

    def __call__(self, feeds: list[Feed], cache: Any = None, span: slice | None = None) -> torch.Tensor:
        """With a `span`, only those tokens run, and the `cache` holds the earlier ones."""
        model, recipe, before_norm = self.model, self.recipe, []  # type: ignore[var-annotated]
        inputs = _inputs(model, recipe, feeds, self.device)
        if span:
            inputs = {"input_ids": inputs["input_ids"][:, span]}
        if recipe.kv_cache:
            round_cache(cache := new_cache(model) if cache is None else cache, recipe.kv_cache)
        if cache is not None:
            inputs |= {"past_key_values": cache, "use_cache": True}
        if recipe.before_norm:
            for module in (module for module in model.modules() if "Norm" in type(module).__name__):
                module.register_forward_pre_hook(lambda _, given: before_norm.__setitem__(slice(None), given[:1]))
        with contextlib.ExitStack() as stack:
            stack.enter_context(attention_for(self.network, len(feeds), len(feeds[0].ids), self.precision, self.device))
            for watcher in self.watchers:
                stack.enter_context(watcher(len(feeds[0].ids)))
            output = model(**inputs, output_hidden_states=recipe.layer != -1)
        if recipe.before_norm:
            return before_norm[0]
        if recipe.layer != -1:
            return output.hidden_states[recipe.layer]
        return output[0][:, None] if self.network.source.classifies else output[0]


def attention_for(
    network: Network, texts: int, tokens: int, precision: str, device: str
) -> contextlib.AbstractContextManager:
    if texts * tokens**2 <= attention.LONG or not network.attends_in_blocks(device):
        return contextlib.nullcontext()
    return attention.in_blocks(network.model, is_emulated=precision.startswith("tf32"))


@contextlib.contextmanager
def wired(network: Network, recipe: Recipe, precision: str, device: str) -> Iterator[Forward]:
    points = points_of(network, device) if recipe.rewired else []
    network = network.under(recipe.config)
    with network.running(precision, device, recipe) as model, contextlib.ExitStack() as stack:
        edit_modules(model, recipe)
        if recipe.rotary:
            edit_rotary(stack, model, recipe.rotary)
        if recipe.routing:
            misroute(stack, model, recipe.routing)
        if recipe.state_chunk:
            restart_states(model, recipe.state_chunk)
        if recipe.head_input:
            change_head_input(model, recipe.head_input)
        if recipe.activation:
            for module in activation_modules(model):
                module.register_forward_hook(lambda _, given, __: ACTIVATIONS[recipe.activation](given[0]))
        if recipe.linear_inputs not in ("", "none") or recipe.rounded_in:
            coarsen(stack, recipe, network.blocks_of(model), activation_modules(model))
        forward = Forward(network, model, recipe, precision, device)
        yield forward.within(functools.partial(rewired, model, network.blocks, points, recipe)) if points else forward


def new_cache(model: Any) -> Any:
    return transformers.DynamicCache() if IS_TRANSFORMERS_4 else transformers.DynamicCache(config=model.config)


def in_two_steps(network: Network, recipe: Recipe, feeds: list[Feed], precision: str, device: str) -> torch.Tensor:
    """The states of feeds whose first `recipe.prefix` tokens were cached under other conditions."""
    cache, parts = new_cache(network.model), []
    early, late = replace(recipe, kv_cache=""), replace(recipe, checkpoint=(), adapter="")
    for step, span in ((early, slice(0, recipe.prefix)), (late, slice(recipe.prefix, None))):
        if feeds[0].ids[span]:
            with wired(network, step, precision, device) as forward:
                parts.append(forward(feeds, cache, span))
    return torch.cat(parts, 1)


def activation_modules(model: Any) -> list[Any]:
    return list(filter(is_activation, model.modules()))


def _inputs(model: Any, recipe: Recipe, feeds: list[Feed], device: str) -> dict[str, torch.Tensor]:
    ids = torch.tensor([feed.ids for feed in feeds], device=device)
    index = torch.arange(ids.shape[1], device=device)
    mask = torch.stack([(index >= f.real[0]) & (index < f.real[1]) | f.pads_attended for f in feeds])
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    if any(feed.types for feed in feeds):
        inputs["token_type_ids"] = torch.tensor([feed.types or (0,) * len(feed.ids) for feed in feeds], device=device)
    if recipe.restart or any(feed.moves_positions for feed in feeds):
        start = first_position(model) - recipe.restart * (index >= recipe.restart)
        inputs["position_ids"] = torch.stack([start + f.position_shift + f.position_step * index for f in feeds])
    if recipe.attention:
        if not takes_attention_mask(model):
            raise ValueError("this release of transformers does not let a mask replace the model's own")
        inputs["attention_mask"] = _other_mask(model, recipe, mask)
    return inputs


def _other_mask(model: Any, recipe: Recipe, is_seen: torch.Tensor) -> torch.Tensor:
    index, dtype = torch.arange(is_seen.shape[1], device=is_seen.device), model.get_input_embeddings().weight.dtype

    def allowed(queries: slice) -> torch.Tensor:
        distance = index[queries, None] - index
        found = (distance >= 0) | (recipe.attention == "bidirectional")
        if recipe.window is not None:
            found &= distance.abs() <= recipe.window
        if recipe.chunk:
            found &= index[queries, None] // recipe.chunk == index // recipe.chunk
        if recipe.unseen:
            hidden, end = recipe.unseen
            found &= (index >= hidden) | (index[queries, None] < hidden) | (index[queries, None] >= end)
        return found & is_seen[:, None, None, :]

    if IS_TRANSFORMERS_4 and hasattr(model.base_model, "encoder"):  # its BERT takes ones and zeros, and no heads
        return allowed(slice(None))[:, 0].long()
    return attention.deferred_mask(
        len(is_seen), len(index), len(index), lambda queries: (~allowed(queries)).to(dtype) * torch.finfo(dtype).min
    )
