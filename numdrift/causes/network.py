"""Causes inside the network: positions, masks, activations and weights."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from numdrift.causes.case import Case, Fit
from numdrift.causes.catalogue import cause
from numdrift.causes.edits import Edit, edit, with_edit
from numdrift.causes.noise import shared_direction
from numdrift.causes.screen import Screen
from numdrift.measure.errors import unit
from numdrift.measure.verdict import median
from numdrift.records.results import Cause
from numdrift.records.wording import count, listing

USUAL_SHIFTS = (-2, -1, *range(1, 9))
FURTHEST_SHIFT = 256
MOST_TENSORS = 400
MOST_TEXTS, SHARED_QUANTIZATION, COMMON_SHARE = 0.8, 0.1, 0.02
UNRELATED = 1.2  # an error of direction that is as large as between random vectors
ACTIVATION_NAMES = {"gelu": "exact GELU", "gelu_tanh": "tanh GELU", "quick_gelu": "sigmoid GELU", "silu": "SiLU"}
USUAL_SCHEMES = ("int8/channel", "int8/tensor", "fp8/tensor")
RARE_SCHEMES = (
    *(f"int8/{scale}/{option}" for scale in ("channel", "tensor") for option in ("all", "full-range", "asymmetric")),
    *("int8/32", "int8/32/all", "int8/64", "int8/128", "fp8/channel", "fp8/tensor/unscaled", "fp8/tensor/all"),
    *(f"int{bits}/{scale}" for bits in (7, 6, 5, 4) for scale in ("channel", "tensor")),
    *("int4/32", "int4/64", "int4/128"),
)


def _shifted(shift: int) -> Edit:
    return edit("position-ids", f"shifts every position by {shift:+d}", position_shift=shift)


def positions(screen: Screen) -> Iterator[Edit]:
    yield from screen.best(map(_shifted, USUAL_SHIFTS), keep=2)
    yield edit("position-ids", "gives every token the first position", position_step=0)


def far_positions(screen: Screen) -> Iterator[Edit]:
    """Learned positions are not smooth in the shift, so each is tried."""
    if any("position_embeddings" in name or "wpe" in name for name in screen.case.facts["tensors"]):
        shortest = min(screen.rows, key=lambda row: screen.lengths[row])
        yield from screen.best(map(_shifted, range(USUAL_SHIFTS[-1] + 1, FURTHEST_SHIFT + 1)), keep=2, rows=[shortest])


def attention(screen: Screen) -> Iterator[Edit]:
    config = screen.case.reference.model.config
    own, other = ("causal", "bidirectional") if screen.case.facts["causal"] else ("bidirectional", "causal")
    asked = config.get("is_causal") == (other == "causal") or (
        other == "bidirectional" and config.get("use_bidirectional_attention")
    )
    yield edit("attention-mask", f"uses {other} attention", declared_in="config.json" * bool(asked), attention=other)

    def windowed(reach: int) -> Edit:
        action = f"lets a token see only {reach} tokens {'back' if own == 'causal' else 'to each side'}"
        size = config.get("sliding_window") if config.get("use_sliding_window", True) else None
        declared = "config.json" if isinstance(size, int) and reach in (size, size - 1, size // 2) else ""
        return edit("attention-mask", action, declared_in=declared, attention=own, window=reach)

    row = max(screen.rows, key=lambda row: screen.lengths[row])
    clean = screen.lengths[screen.fit.ratios <= screen.fit.limits.rounding]
    shorter = clean[clean < screen.lengths[row]]
    low = max(1, int(0.5 * np.quantile(shorter, 0.9))) if len(shorter) else 1
    if (reach := screen.scan(windowed, low, int(screen.lengths[row]) - 2, row)) is not None:
        yield windowed(reach)
    if config.get("sliding_window"):
        yield edit("attention-mask", "ignores the sliding window", attention=own)


def activations(screen: Screen) -> Iterator[Edit]:
    for name in screen.case.facts["activations"]:
        yield edit("activation", f"uses {ACTIVATION_NAMES.get(name, name)} as its activation", activation=name)


def _quantized(scheme: str) -> Edit:
    kind, scale, *options = scheme.split("/")
    scales = "no scale" if "unscaled" in options else f"one scale per {'group of ' * scale.isdigit()}{scale}"
    extras = {"all": ", embeddings included", "asymmetric": ", with a zero point"}
    return edit("quantization", f"has {kind} weights with {scales}{extras.get(''.join(options), '')}", weights=scheme)


def weights(screen: Screen) -> Iterator[Edit]:
    case = screen.case
    yield from map(_quantized, USUAL_SCHEMES)
    if screen.recipe.weights.count("/") == 1:  # the same scheme, applied to weights that were cast first
        yield from (_quantized(f"{screen.recipe.weights}/{dtype}") for dtype in ("float16", "bfloat16"))
    if case.checkpoint and (
        names := case.reference.call("differing_tensors", checkpoint=case.checkpoint).body["names"]
    ):
        action = (
            f"runs a checkpoint that differs from the reference in {count(len(names), 'tensor')} ({listing(names, 3)})"
        )
        yield edit("weights", action, checkpoint=case.checkpoint)
    if case.precision == "float32":
        for dtype in ("float16", "bfloat16"):
            yield edit("precision", f"has its weights rounded to {dtype}", slot="quantization", weights=dtype)


def rare_weights(screen: Screen) -> Iterator[Edit]:
    shortest = [min(screen.rows, key=lambda row: screen.lengths[row])]
    yield from screen.best(map(_quantized, RARE_SCHEMES), keep=2, rows=shortest)
    tensors = screen.case.facts["tensors"]
    yield from screen.best(
        (
            edit("weights", f"has not loaded {name}", unloaded=name)
            for name in sorted(tensors, key=tensors.get)[:MOST_TENSORS]
        ),
        keep=2,
        rows=shortest,
    )


def changed_network(case: Case, fit: Fit) -> Cause | None:
    """Leads for an error that every text has and no edit reproduces."""
    judged = np.isfinite(fit.errors)
    if not judged.any() or len(fit.failing) < MOST_TEXTS * judged.sum():
        return None
    rows, schemes = case.sample(fit.errors), [_quantized(s) for s in (*USUAL_SCHEMES, *RARE_SCHEMES[:6])]
    replays = case.replay_all([with_edit(fit.hypothesis, scheme) for scheme in schemes], rows)
    shared = [shared_direction(case, fit, rows, replay) for replay in replays]
    if max(shared) > SHARED_QUANTIZATION:
        detail = (
            f"The error shares a direction (cosine {max(shared):.2f}) with that of an engine that "
            f"{schemes[int(np.argmax(shared))].action}. The rest could be quantized activations, which do not replay."
        )
        return cause("quantization", "suspected", detail)
    errors = unit(unit(case.vectors[judged]) - case.directions(fit.vectors[judged]))
    # The mean cosine between two texts' errors, which is 0 for independent ones however few they are.
    common = float((np.sum(errors.sum(0) ** 2) - len(errors)) / max(len(errors) * (len(errors) - 1), 1))
    if fit.hypothesis or not common > COMMON_SHARE + 0.25 / len(errors) or median(fit.errors) > UNRELATED:
        return None
    detail = (
        f"Nearly every text is off, partly in one direction ({common:.0%} of the error), as after a change of weights. "
        "Any other fixed change inside the network would look the same; a trace tells them apart."
    )
    return cause("weights", "suspected", detail)
