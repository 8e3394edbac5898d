"""Causes inside the network: positions, masks, activations and weights."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from numdrift.causes.case import Case, Fit
from numdrift.causes.catalogue import cause
from numdrift.causes.edits import Edit, edit
from numdrift.causes.screen import Screen
from numdrift.measure.errors import unit
from numdrift.measure.verdict import median
from numdrift.records.results import Cause
from numdrift.records.wording import count, listing

USUAL_SHIFTS = (-2, -1, *range(1, 9))
FURTHEST_SHIFT = 256
MOST_TENSORS = 400
FAR, FEWEST_COMPARED, MOST_COMPARED = 0.5, 12, 200
KEPT_STRUCTURE = 0.2  # by which the similarities' correlation must exceed the share of each vector that is kept
ACTIVATION_NAMES = {"gelu": "exact GELU", "gelu_tanh": "tanh GELU", "quick_gelu": "sigmoid GELU", "silu": "SiLU"}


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


def weights(screen: Screen) -> Iterator[Edit]:
    case = screen.case
    if case.checkpoint and (
        names := case.reference.call("differing_tensors", checkpoint=case.checkpoint).body["names"]
    ):
        action = (
            f"runs a checkpoint that differs from the reference in {count(len(names), 'tensor')} ({listing(names, 3)})"
        )
        yield edit("weights", action, label="loads another checkpoint", checkpoint=case.checkpoint)
    if case.precision == "float32":
        for dtype in ("float16", "bfloat16"):
            yield edit("precision", f"has its weights rounded to {dtype}", slot="quantization", weights=dtype)


def unloaded_tensors(screen: Screen) -> Iterator[Edit]:
    shortest = [min(screen.rows, key=lambda row: screen.lengths[row])]
    tensors = screen.case.facts["tensors"]
    yield from screen.best(
        (
            edit("weights", f"has not loaded {name}", label="leaves a tensor unloaded", unloaded=name)
            for name in sorted(tensors, key=tensors.get)[:MOST_TENSORS]
        ),
        keep=2,
        rows=shortest,
    )


def other_checkpoint(case: Case, fit: Fit) -> Cause | None:
    """Damage blurs which texts are similar as much as it moves the vectors. Another trained model moves them only."""
    rows = np.flatnonzero(np.isfinite(fit.errors))[:MOST_COMPARED]
    rows = rows[np.unique([case.texts[row] for row in rows], return_index=True)[1]]
    if len(rows) < FEWEST_COMPARED or not (fit.ratios[rows] > fit.limits.defect).all():
        return None
    sides = (unit(case.vectors[rows]), case.directions(fit.vectors[rows]))
    got, expected = (np.nan_to_num(unit(side - side.mean(0))) for side in sides)
    kept, pairs = median((got * expected).sum(1)), np.triu_indices(len(rows), 1)
    structure = float(np.corrcoef((got @ got.T)[pairs], (expected @ expected.T)[pairs])[0, 1])
    if not (median(fit.errors) > FAR and structure > max(0.6, kept + KEPT_STRUCTURE)):
        return None
    detail = (
        f"The vectors lie in another space (cosine {kept:.2f} with the reference's, both centred), yet the same texts"
        f" are similar in it (correlation {structure:.2f}), as with another trained checkpoint."
    )
    return cause("weights", "suspected", detail)
