"""Causes inside the network: positions, masks, activations and weights."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from numdrift.causes.config import ACTIVATION_FIELD, field_for
from numdrift.causes.edits import Edit, edit, with_edit
from numdrift.causes.screen import Screen
from numdrift.protocol.config_changes import flattened, leaf
from numdrift.records.wording import count, listing

USUAL_SHIFTS = (-2, -1, *range(1, 9))
FURTHEST_SHIFT = 256
MOST_TENSORS = 400
WINDOW_FIELD = r"^(sliding_window|local_attention|(attention_)?window(_size)?|attention_chunk_size)$"
CLEARLY_BETTER = 0.1  # in log error
ACTIVATION_NAMES = {"gelu": "exact GELU", "gelu_tanh": "tanh GELU", "quick_gelu": "sigmoid GELU", "silu": "SiLU"}


def _shifted(shift: int) -> Edit:
    return edit("position-ids", f"shifts every position id by {shift:+d}", position_shift=shift)


def positions(screen: Screen) -> Iterator[Edit]:
    yield from screen.best(map(_shifted, USUAL_SHIFTS), keep=2)
    yield edit("position-ids", "gives every token the same position id", position_step=0)


def far_positions(screen: Screen) -> Iterator[Edit]:
    """With learned position embeddings a nearby shift fits no better than a distant one, so each is tried."""
    if any("position_embeddings" in name or "wpe" in name for name in screen.case.facts["tensors"]):
        shortest = min(screen.rows, key=lambda row: screen.lengths[row])
        yield from screen.best(map(_shifted, range(USUAL_SHIFTS[-1] + 1, FURTHEST_SHIFT + 1)), keep=2, rows=[shortest])


def attention(screen: Screen) -> Iterator[Edit]:
    config = screen.case.reference.model.config
    own, other = ("causal", "bidirectional") if screen.case.facts["causal"] else ("bidirectional", "causal")
    asked = config.get("is_causal") == (other == "causal") or (
        other == "bidirectional" and config.get("use_bidirectional_attention")
    )
    action = f"uses {other} instead of {own} attention"
    yield edit(
        "attention-mask",
        action,
        label=f"uses {other} attention",
        declared_in="config.json" if asked else "",
        attention=other,
    )

    windows = [leaf(path) for path, value in flattened(config).items() if value and re.search(WINDOW_FIELD, leaf(path))]
    unbounded = []
    if windows:
        action = f"has no window in any layer, though the model's `{windows[0]}` asks for one"
        unbounded = [edit("attention-mask", action, label="has no window", names=(windows[0],), attention=own)]
    yield from unbounded

    def windowed(reach: int) -> Edit:
        side = "back" if own == "causal" else "to each side"
        extent = f"{reach} tokens" if windows else f"only {reach} tokens"  # the model's own window may be narrower
        action = f"computes as if every layer attended to {extent} {side}"
        size = config.get("sliding_window") if config.get("use_sliding_window", True) else None
        declared = "config.json" if isinstance(size, int) and reach in (size, size - 1, size // 2) else ""
        return edit(
            "attention-mask",
            action,
            label=f"uses a sliding window of {reach} tokens",
            declared_in=declared,
            attention=own,
            window=reach,
        )

    row = max(screen.rows, key=lambda row: screen.lengths[row])
    clean = screen.lengths[screen.fit.ratios <= screen.fit.limits.rounding]
    shorter = clean[clean < screen.lengths[row]]
    low = max(1, int(0.5 * np.quantile(shorter, 0.9))) if len(shorter) else 1
    if (reach := screen.scan(windowed, low, int(screen.lengths[row]) - 2, row)) is not None:
        # A window nearly as long as the text imitates having none.
        score, *without_one = screen.scores(
            [with_edit(screen.hypothesis, e) for e in (windowed(reach), *unbounded)], [row]
        )
        if score < min(without_one, default=np.inf) - CLEARLY_BETTER:
            yield windowed(reach)


def activations(screen: Screen) -> Iterator[Edit]:
    for name in screen.case.facts["activations"]:
        label = f"uses {ACTIVATION_NAMES.get(name, name)} as its activation"
        names = field_for(screen.case.reference.model.config, ACTIVATION_FIELD)
        action = f"{label}, where the model's `{names[0]}` is `{names[1]}`" if len(names) == 2 else label
        yield edit("activation", action, label=label, names=names, activation=name)


def other_weights(screen: Screen) -> Iterator[Edit]:
    case = screen.case
    if case.checkpoint and (
        names := case.reference.call("differing_tensors", checkpoint=case.checkpoint).body["names"]
    ):
        differing = f"{count(len(names), 'tensor')} ({listing(names, 3)})"
        action = f"loads a checkpoint that differs from the reference model in {differing}"
        yield edit("weights", action, label="loads another checkpoint", checkpoint=case.checkpoint)


def half_casts(facts: dict[str, Any]) -> Iterator[Edit]:
    """The reference widens these, and an engine that runs transformers' code does not."""
    if casts := facts["half_casts"]:
        places = listing([f"to {dtype} in `{function}`" for function, dtype in casts.items()])
        yield edit(
            "precision",
            f"casts {places}, as transformers' code for this model does in every dtype",
            label="casts to half precision as transformers does",
            slot="casts",
            names=tuple(casts),
            remedy="Keep that step in float32, or use an engine that does. Report it to the authors of transformers.",
            keeps_half_casts=True,
        )


def rounded_weights(screen: Screen) -> Iterator[Edit]:
    yield from half_casts(screen.case.facts)
    if screen.case.precision == "float32":
        for dtype in ("float16", "bfloat16"):
            yield edit("precision", f"rounds its weights to {dtype}", slot="quantization", weights=dtype)


def unloaded_tensors(screen: Screen) -> Iterator[Edit]:
    shortest = [min(screen.rows, key=lambda row: screen.lengths[row])]
    tensors = screen.case.facts["tensors"]
    yield from screen.best(
        (
            edit("weights", f"does not load the tensor {name}", label="leaves a tensor unloaded", unloaded=name)
            for name in sorted(tensors, key=tensors.get)[:MOST_TENSORS]
        ),
        keep=2,
        rows=shortest,
    )
