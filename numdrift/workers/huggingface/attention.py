"""Attention a block of queries at a time, with its mask made block by block, so that memory is linear in length."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from numdrift.workers.huggingface.arithmetic import ATTENTION, for_each_head
from numdrift.workers.huggingface.deferred import ALL, OnDemand
from numdrift.workers.huggingface.sweep import patched

LONG = 2**20  # pairs of a query and a key in one head; up to here attention runs whole
SCORES_AT_ONCE = {"cpu": 2**22, "cuda": 2**28}
FEWEST_QUERIES = 32


class Mask(OnDemand):
    rows: Callable[[slice], torch.Tensor]

    def values(self) -> torch.Tensor:
        return self.rows(ALL)


def deferred_mask(texts: int, queries: int, keys: int, rows: Callable[[slice], torch.Tensor]) -> torch.Tensor:
    """`rows` gives the mask of some queries."""
    if texts * queries * keys <= LONG:
        return rows(ALL)
    first = rows(slice(1))
    return Mask.shaped((texts, 1, queries, keys), first.dtype, first.device, rows=rows)


@contextlib.contextmanager
def in_blocks(model: Any, is_emulated: bool, queries: int | None = None) -> Iterator[None]:
    """`is_emulated` says that no fused kernel will run, and `queries` sets the size of a block."""
    sources = {sys.modules[type(module).__module__] for module in model.modules()}
    with contextlib.ExitStack() as stack:
        fused = functools.partial(_fused, is_emulated, queries)
        stack.enter_context(patched(functional, "scaled_dot_product_attention", fused))
        for source in sources:
            if own := getattr(source, "eager_attention_forward", None):
                stack.enter_context(patched(source, "eager_attention_forward", functools.partial(_eager, own, queries)))
        if masking := sys.modules.get("transformers.masking_utils"):
            known = masking.ALL_MASK_ATTENTION_FUNCTIONS
            makers = {name: functools.partial(_made_by_rows, known[name], known["sdpa"]) for name in ("sdpa", "eager")}
            stack.enter_context(patched(known, "_local_mapping", makers))
        yield


def _made_by_rows(make: Callable, make_for_sdpa: Callable, **given: Any) -> torch.Tensor | None:
    if "q_length" not in given:  # an older release
        return make(**given)
    trivial = {"mask_function": lambda text, *_: text >= 0, "use_vmap": False}  # it takes no memory
    if make is not make_for_sdpa:
        trivial["allow_is_causal_skip"] = False
    if make_for_sdpa(**given | trivial) is None:
        return None

    def rows(span: slice) -> torch.Tensor:
        start, stop, _ = span.indices(given["q_length"])
        part = {"q_length": stop - start, "q_offset": given.get("q_offset", 0) + start}
        return make(**given | part | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})

    return deferred_mask(given["batch_size"], given["q_length"], given["kv_length"], rows)


def _blocks(query: torch.Tensor, key: torch.Tensor, mask: Any, heads: int, size: int | None) -> Iterator[tuple]:
    """Each block's queries, the keys that any of them sees, and its mask. `heads` scores are held for each pair."""
    size = size or max(FEWEST_QUERIES, SCORES_AT_ONCE[query.device.type] // (len(query) * heads * key.shape[-2]))
    for start in range(0, query.shape[-2], size):
        queries = slice(start, start + size)
        if mask is None:
            yield queries, ALL, None
            continue
        own = mask.rows(queries) if isinstance(mask, Mask) else mask[..., queries if mask.shape[-2] > 1 else ALL, :]
        own = own[..., : key.shape[-2]]
        highest = own.flatten(0, -2).amax(0)
        seen = (highest if own.dtype == torch.bool else highest > torch.finfo(own.dtype).min).nonzero()
        keys = slice(int(seen[0]), int(seen[-1]) + 1) if len(seen) else ALL
        yield queries, keys, own[..., keys].clone(memory_format=torch.contiguous_format)  # kernels need it aligned


def _fused(
    is_emulated: bool,
    size: int | None,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """No fused kernel on a GPU takes float64, and few take grouped heads."""
    if query.is_cuda:
        key, value = for_each_head(key, query), for_each_head(value, query)
    has_kernel = query.dtype != torch.float64 if query.is_cuda else value.shape[-1] == key.shape[-1]
    has_kernel = has_kernel and not (is_emulated or size)
    if has_kernel and attn_mask is None:
        return ATTENTION(query, key, value, is_causal=is_causal, **options)
    if is_causal:
        of_queries, of_keys = (torch.arange(own.shape[-2], device=own.device) for own in (query, key))
        shape = (1, 1, len(of_queries), len(of_keys))
        attn_mask = Mask.shaped(shape, torch.bool, query.device, rows=lambda span: of_queries[span, None] >= of_keys)
    found = query.new_empty(*query.shape[:-1], value.shape[-1])
    for queries, keys, mask in _blocks(query, key, attn_mask, 1 if has_kernel else query.shape[1], size):
        parts = query[..., queries, :], key[..., keys, :], value[..., keys, :]
        found[..., queries, :] = ATTENTION(*parts, attn_mask=mask, **options)
    return found


def _eager(
    attend: Callable,
    size: int | None,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *more: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The model's own function, which may cap its scores or add sinks. Biases on the scores are cut like the mask."""
    pairs, parts = (query.shape[-2], key.shape[-2]), []
    biases = {name: own for name, own in options.items() if isinstance(own, torch.Tensor) and own.shape[2:] == pairs}
    for queries, keys, mask in _blocks(query, key, attention_mask, query.shape[1], size):
        own = options | {name: bias[..., queries, keys] for name, bias in biases.items()}
        parts.append(
            attend(module, query[..., queries, :], key[..., keys, :], value[..., keys, :], mask, *more, **own)[0]
        )
    return torch.cat(parts, 1), None
