"""Faults inside a generator's network: attention, positions, the cache, experts, scales and rounding."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from numdrift.causes.batching import POSITION_MISTAKES, batch_plans, batchings, fixed_widths
from numdrift.causes.edits import Edit, edit
from numdrift.causes.generators.case import Case
from numdrift.causes.modules import named, short
from numdrift.causes.numbers import Number
from numdrift.causes.quantization import USUAL_SCHEMES, quantized_weights
from numdrift.protocol.config_changes import flattened, leaf

NEAR_GRID = (0.5, 2)
MOST_PLANS = 12
KV_DTYPES = {"float8_e4m3fn": "FP8 (e4m3)", "float8_e5m2": "FP8 (e5m2)"}
HALF_DTYPES = ("float16", "bfloat16")
MORE_SCHEMES = ("fp8/channel", "int8/32", "int4/32", "int4/128")
ROTARY_PAIRS = {"interleaved": "neighbouring dimensions", "halves": "the two halves of each head"}
MISROUTINGS = {
    "next": "takes the runner-up in place of the last expert that it should choose",
    "normalized": "scales the chosen experts' weights to a sum of 1",
    "unnormalized": "does not scale the chosen experts' weights to a sum of 1",
    "equal": "gives the chosen experts equal weights",
    "reversed": "gives the chosen experts each other's weights",
}
REPORT_IT = "Try another release or backend, and report it to the engine's authors."
NO_CHUNKS = f"As a workaround, give each step so many tokens that no prompt is split, and cache no prefix. {REPORT_IT}"
WIDE_ROTARY = "Compute rotary frequencies and angles in float32. In transformers, `model.to(dtype)` rounds them."
WIDE_HEAD = "Compute the output head and the softmax in float32."


def _edges(case: Case) -> list[int]:
    """Where a window or a chunk may end: at usual sizes, and just before the first wrong token."""
    longest = int(case.screened_tokens["position"].max())
    usual = [2**power for power in range(3, longest.bit_length())][-4:]
    return sorted({*usual, *range(max(2, case.onset - 3), case.onset + 1)})


def attention(case: Case) -> Iterator[Edit]:
    for size in _edges(case):
        action = f"uses a sliding window of {size} tokens in every layer"
        yield edit("attention-mask", action, label=f"a window of {size} tokens", attention="causal", window=size - 1)
    for size in _edges(case):
        lost = partial(edit, label=f"context lost every {size} tokens", slot="chunks", remedy=NO_CHUNKS)
        yield lost("kv-cache", f"loses the earlier tokens at every multiple of {size}", attention="causal", chunk=size)
        if case.model["has_recurrence"]:
            yield lost("state", f"loses its recurrent state at every multiple of {size} tokens", state_chunk=size)


def _batched_positions(case: Case) -> Iterator[Edit]:
    """Each row is shifted by its own padding, or by the rows in front of it. A row that is right has no shift."""
    sequences, fit = [case.scorer.sequences[row] for row in case.rows], case.fit()
    is_wrong = (fit.by_row > fit.limits.rounding).reindex(case.rows, fill_value=False).to_numpy()
    prompts, wholes = np.array([own.start for own in sequences]), np.array([len(own.ids) for own in sequences])
    for action, is_packed in POSITION_MISTAKES.items():
        misses: dict[Edit, int] = {}
        for lengths in (prompts, wholes):
            plans = batch_plans(lengths, batchings(lengths), is_packed)
            for name, values in plans if is_packed else itertools.chain(plans, fixed_widths(lengths)):
                shifts = values if is_packed else values - lengths
                said, by_row = f"{action} ({case.noun}s {name})", ("position_shift", shifts.tolist())
                if shifts[is_wrong].all():
                    item = edit("position-ids", said, label=action, by_row=by_row)
                    misses.setdefault(item, int(np.count_nonzero(shifts[~is_wrong])))
        yield from sorted(misses, key=misses.__getitem__)[:MOST_PLANS]


def positions(case: Case) -> Iterator[Edit]:
    if not case.model["has_rotary"]:  # rotary attention sees only distances
        yield from _batched_positions(case)
    for shift in (1, 2):
        yield edit("position-ids", f"shifts every position id by {shift:+d}", position_shift=shift)
    if not case.model["has_rotary"]:
        return
    for layout, pairs in ROTARY_PAIRS.items():
        action = f"uses another rotary layout than the model, and pairs {pairs}"
        yield edit(
            "position-ids", action, label="another rotary layout", slot="rotary", remedy=REPORT_IT, rotary=layout
        )
    for part in ("frequencies", "angles"):
        for dtype in HALF_DTYPES:
            action = f"rounds its rotary {part} to {dtype}"
            yield edit("precision", action, slot="rotary", remedy=WIDE_ROTARY, rotary=f"{part}/{dtype}")


def experts(case: Case) -> Iterator[Edit]:
    for mistake, action in MISROUTINGS.items() if case.reference.facts["has_experts"] else ():
        yield edit(
            "routing",
            action,
            label="the runner-up expert" if mistake == "next" else f"{mistake} expert weights",
            routing=mistake,
        )


def rounding(case: Case) -> Iterator[Edit]:
    for dtype, name in KV_DTYPES.items():
        action = f"keeps its KV cache in {name}"
        yield edit("kv-cache", action, kv_cache=dtype)
        cut, label = f"{action}, and cuts toward zero where it should round", f"cuts its KV cache to {name}"
        yield edit("kv-cache", cut, label=label, kv_cache=f"{dtype}/zero")
        action, label = f"{action}, and reads it only while decoding", f"decodes from a cache in {name}"
        yield edit("kv-cache", action, label=label, kv_cache=dtype, prefix_is="prompt")
    for dtype in HALF_DTYPES if case.precisions[0] == "float32" else ():
        head = partial(edit, "precision", slot="head", remedy=WIDE_HEAD)
        yield head(f"computes its output head in {dtype}", logits_in=dtype)
        yield head(f"rounds its logits to {dtype}", logits_rounded=dtype)


def rounded_weights(case: Case) -> Iterator[Edit]:
    for dtype in HALF_DTYPES if case.precisions[0] == "float32" else ():
        yield edit("precision", f"rounds its weights to {dtype}", slot="quantization", weights=dtype)
    for scheme in (*USUAL_SCHEMES, *MORE_SCHEMES):
        item = quantized_weights(scheme)
        if loaded := case.recipe.weights:  # the engine rounds its weights as it loads them, and then quantizes some
            combined = quantized_weights(f"{scheme}/{loaded.partition('/')[0]}", tables=loaded)
            item = replace(item, changes=combined.changes)
        yield item


def _module_scaled(pattern: str, factor: float) -> Edit:
    brief = short(pattern)
    action = f"computes as if the output of {named(pattern)} were multiplied by about {factor:.4g}"
    cause, label = "routing" if "expert" in brief else "weights", f"{brief} times {factor:.3g}"
    return edit(cause, action, label=label, slot=pattern, names=(brief,), remedy=REPORT_IT, scaled=(pattern, factor))


def scales(case: Case) -> Iterator[Number]:
    """Of the embeddings, the attention scores (through the queries), and each part of a layer."""
    fields = {leaf(path): value for path, value in flattened(case.model["resolved"]).items()}
    width = fields.get("hidden_size") or fields.get("n_embd") or 1
    kinds = case.model["modules"]
    queries = [pattern for pattern in kinds if re.search(r"\.q(_b)?_(proj|norm)$", pattern)]
    for pattern, kind in kinds.items():
        if kind == "table":
            yield Number(1.0, partial(_module_scaled, pattern), NEAR_GRID, guesses=[width**0.5, width**-0.5])
        elif (kind == "block" and "*" in pattern) or pattern in queries[-1:]:
            yield Number(1.0, partial(_module_scaled, pattern), NEAR_GRID)
