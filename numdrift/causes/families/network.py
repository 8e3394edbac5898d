"""Causes inside the network: positions, attention, the cache, activations, experts and modules."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from numdrift.causes.families.config import ACTIVATION_FIELD, field_for
from numdrift.causes.families.weights import HALF_DTYPES, named, short
from numdrift.method.case import Screen
from numdrift.method.edits import Edit, Number, edit
from numdrift.method.fit import Component
from numdrift.outputs.model import ModelOutput
from numdrift.protocol.architecture import flattened, leaf
from numdrift.records.sentences import Public, say
from numdrift.records.wording import code, listing

USUAL_SHIFTS = (-2, -1, *range(1, 9))
FURTHEST_SHIFT = 256
WINDOW_FIELD = r"^(sliding_window|local_attention|(attention_)?window(_size)?|attention_chunk_size)$"
CLEARLY_BETTER = 1.1
NEAR_GRID = (0.5, 2)
ACTIVATION_NAMES = {"gelu": "exact GELU", "gelu_tanh": "tanh GELU", "quick_gelu": "sigmoid GELU", "silu": "SiLU"}
KV_DTYPES = {"float8_e4m3fn": say("FP8 (e4m3)"), "float8_e5m2": say("FP8 (e5m2)")}
ROTARY_PAIRS = {"interleaved": say("neighbouring dimensions"), "halves": say("the two halves of each head")}
MISROUTINGS = {
    "next": say("takes the runner-up in place of the last expert that it should choose"),
    "normalized": say("scales the chosen experts' weights to a sum of 1"),
    "unnormalized": say("does not scale the chosen experts' weights to a sum of 1"),
    "equal": say("gives the chosen experts equal weights"),
    "reversed": say("gives the chosen experts each other's weights"),
}
REPORT_IT = say("Try another release or backend, and report it to the engine's authors.")
DROWNS = 200  # a larger factor on one term of a sum only says that the others are lost
RUN_ONCE = say(
    "Make the engine run this module exactly once. Try another release, and report it to the engine's authors."
)
NO_CHUNKS = say(
    "As a workaround, give each step so many tokens that no prompt is split, and cache no prefix. {}", REPORT_IT
)
WIDE_ROTARY = say("Compute rotary frequencies and angles in float32. In transformers, `model.to(dtype)` rounds them.")


def _shifted(shift: int) -> Edit:
    return edit("position-ids", say("shifts every position id by {:+d}", shift), position_shift=shift)


def positions(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    # Rotary attention sees only distances, so a shift shows only in a model that also scales by position.
    shifts = (1, 2) if Component.ROTARY in screen.output.components else USUAL_SHIFTS
    yield from screen.best(map(_shifted, shifts), keep=2)
    yield edit("position-ids", say("gives every token the same position id"), position_step=0)


def far_positions(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    """With learned position embeddings a nearby shift fits no better than a distant one, so each is tried."""
    if any("position_embeddings" in name or "wpe" in name for name in screen.output.facts["tensors"]):
        shortest = screen.output.shortest_of(screen.rows, screen.hypothesis)
        yield from screen.best(map(_shifted, range(USUAL_SHIFTS[-1] + 1, FURTHEST_SHIFT + 1)), keep=2, rows=[shortest])


def rotary(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    for layout, pairs in ROTARY_PAIRS.items():
        action, label = (
            say("uses another rotary layout than the model, and pairs {}", pairs),
            say("another rotary layout"),
        )
        yield edit("position-ids", action, label=label, slot="rotary", remedy=REPORT_IT, rotary=layout)
    yield from (_rounded_rotary(part, dtype) for part in ("frequencies", "angles") for dtype in HALF_DTYPES)


def _rounded_rotary(part: str, dtype: str) -> Edit:
    action = say("rounds its rotary {} to {}", Public(part), Public(dtype))
    return edit("precision", action, slot="rotary", remedy=WIDE_ROTARY, rotary=f"{part}/{dtype}")


def rounded_frequencies(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    yield _rounded_rotary("frequencies", screen.fit.precision)


def attention(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    """The other kind of attention, no window, or another window."""
    config = screen.output.reference.model.config
    own, other = ("causal", "bidirectional") if screen.output.facts["causal"] else ("bidirectional", "causal")
    is_asked_for = config.get("is_causal") == (other == "causal") or (
        other == "bidirectional" and config.get("use_bidirectional_attention")
    )
    yield edit(
        "attention-mask",
        say("uses {} instead of {} attention", Public(other), Public(own)),
        label=say("uses {} attention", Public(other)),
        declared_in="config.json" if is_asked_for else "",
        attention=other,
    )
    fields = [leaf(path) for path, value in flattened(config).items() if value and re.search(WINDOW_FIELD, leaf(path))]
    unbounded = []
    if fields:
        action = say("has no window in any layer, though the model's {} asks for one", code(fields[0]))
        unbounded.append(edit("attention-mask", action, label=say("has no window"), names=(fields[0],), attention=own))
    yield from unbounded

    def windowed(reach: int) -> Edit:
        extent = say("{} tokens", reach) if fields else say("only {} tokens", reach)  # the model's may be narrower
        side = say("back") if own == "causal" else say("to each side")
        size = config.get("sliding_window") if config.get("use_sliding_window", True) else None
        return edit(
            "attention-mask",
            say("computes as if every layer attended to {} {}", extent, side),
            label=say("uses a sliding window of {} tokens", reach),
            declared_in="config.json" if isinstance(size, int) and reach in (size, size - 1, size // 2) else "",
            attention=own,
            window=reach,
        )

    lengths = screen.output.lengths_under(screen.hypothesis)
    row = max(screen.rows, key=lengths.__getitem__)
    clean = lengths[screen.fit.ratios <= screen.fit.limits.rounding]
    shorter = clean[clean < lengths[row]]
    low = max(1, int(0.5 * np.quantile(shorter, 0.9))) if len(shorter) else 1
    if (reach := screen.scan(windowed, low, int(lengths[row]) - 2, row)) is not None:
        # A window nearly as long as the text imitates having none.
        ratio, *without_one = dict(screen.ratios(screen.on([row]), [windowed(reach), *unbounded])).values()
        if CLEARLY_BETTER * ratio < min(without_one, default=np.inf):
            yield windowed(reach)


def _edges(screen: Screen[ModelOutput]) -> list[int]:
    """Where a window or a chunk may end: at usual sizes, and just before the first wrong token."""
    longest, onset = screen.output.furthest_position(screen.rows), screen.output.onset
    usual = [2**power for power in range(3, longest.bit_length())][-4:]
    return sorted({*usual, *range(max(2, onset - 3), onset + 1)})


def windows_at_the_onset(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    """With a value for every token, the first wrong one shows where a window ends, and no scan is needed."""
    for size in _edges(screen):
        action = say("uses a sliding window of {} tokens in every layer", size)
        label = say("a window of {} tokens", size)
        yield edit("attention-mask", action, label=label, attention="causal", window=size - 1)


def chunks(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    for size in _edges(screen):
        lost = partial(edit, label=say("context lost every {} tokens", size), slot="chunks", remedy=NO_CHUNKS)
        action = say("loses the earlier tokens at every multiple of {}", size)
        yield lost("kv-cache", action, attention="causal", chunk=size)
        if Component.RECURRENCE in screen.output.components:
            yield lost("state", say("loses its recurrent state at every multiple of {} tokens", size), state_chunk=size)


def rounded_cache(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    for dtype, name in KV_DTYPES.items():
        keeps = say("keeps its KV cache in {}", name)
        yield edit("kv-cache", keeps, kv_cache=dtype)
        action, label = (
            say("{}, and cuts toward zero where it should round", keeps),
            say("cuts its KV cache to {}", name),
        )
        yield edit("kv-cache", action, label=label, kv_cache=f"{dtype}/zero")
        if Component.LANGUAGE_HEAD in screen.output.components:
            action, label = say("{}, and reads it only while decoding", keeps), say("decodes from a cache in {}", name)
            yield edit("kv-cache", action, label=label, kv_cache=dtype, prefix_is="prompt")


def activations(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    names = field_for(screen.output.reference.model.config, ACTIVATION_FIELD)
    for name in screen.output.facts["activations"]:
        action = label = say("uses {} as its activation", Public(ACTIVATION_NAMES.get(name, name)))
        if len(names) == 2:
            action += say(", where the model's {} is {}", code(names[0]), code(names[1]))
        yield edit("activation", action, label=label, names=names, activation=name)


def experts(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    for mistake, action in MISROUTINGS.items():
        label = say("the runner-up expert") if mistake == "next" else say("{} expert weights", Public(mistake))
        yield edit("routing", action, label=label, routing=mistake)


def half_casts(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    """The reference widens these, and an engine that runs transformers' code does not."""
    if casts := screen.output.facts["half_casts"]:
        places = listing([say("to {} in {}", Public(dtype), code(function)) for function, dtype in casts.items()])
        yield edit(
            "precision",
            say("casts {}, as transformers' code for this model does in every dtype", places),
            label=say("casts to half precision as transformers does"),
            slot="casts",
            names=tuple(casts),
            remedy=say(
                "Keep that step in float32, or use an engine that does. Report it to the authors of transformers."
            ),
            keeps_half_casts=True,
        )


def skipped_or_repeated(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    for layers in dict.fromkeys(own.partition("*")[0] for own in screen.output.editable["modules"] if "*" in own):
        yield edit("missing-module", say("skips all its layers"), slot="layers", remedy=RUN_ONCE, skipped=f"{layers}*")
    for pattern, kind in screen.output.editable["modules"].items():
        name, brief = named(pattern), short(pattern)
        cause = "routing" if "expert" in brief else "missing-module"
        changed = partial(edit, cause, slot=pattern, names=(brief,), remedy=RUN_ONCE)
        skipping = partial(changed, say("skips {}", name), label=say("skips {}", Public(brief)))
        doubling = partial(changed, say("applies {} twice", name), label=say("{} twice", Public(brief)))
        if kind == "norm":
            yield from (skipping(skipped=pattern), doubling(repeated=pattern))
        elif kind == "block" and "*" in pattern:  # its output is added to something
            yield from (skipping(scaled=(pattern, 0)), doubling(scaled=(pattern, 2)))


def _module_scaled(pattern: str, factor: float) -> Edit:
    brief = short(pattern)
    return edit(
        "routing" if "expert" in brief else "scale",
        say("computes as if the output of {} were multiplied by about {:.4g}", named(pattern), factor),
        label=say("{} times {:.4g}", Public(brief), factor),
        slot=pattern,
        names=(brief,),
        remedy=REPORT_IT,
        provable=abs(factor) < DROWNS,
        scaled=(pattern, factor),
    )


def factor_on(module: str) -> Number:
    return Number(1.0, partial(_module_scaled, module), NEAR_GRID)


def scales(screen: Screen[ModelOutput]) -> Iterator[Number]:
    """Of the embeddings, the attention scores (through the queries), and each part of a layer."""
    if any("rewired" in item.fields and item.cause == "scale" for item in screen.hypothesis):
        return  # a second factor would only make up for the first one's last digits
    model = screen.output.editable
    fields = {leaf(path): value for path, value in flattened(model["resolved"]).items()}
    width = fields.get("hidden_size") or fields.get("n_embd") or 1
    queries = [pattern for pattern in model["modules"] if re.search(r"\.(q(_b)?_(proj|norm)|query|q_lin)$", pattern)]
    for pattern, kind in model["modules"].items():
        if kind == "table":
            yield replace(factor_on(pattern), guesses=[width**0.5, width**-0.5])
        elif (kind == "block" and "*" in pattern) or pattern in queries[-1:]:
            yield factor_on(pattern)
