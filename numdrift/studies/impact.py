"""How much a defect matters to someone who uses the outputs, in one sentence."""

from __future__ import annotations

import math

import numpy as np

from numdrift.measure.cost import neighbour_changes
from numdrift.measure.errors import norms, relative_error, unit
from numdrift.measure.verdict import Comparison, largest
from numdrift.records.wording import count

SMALL_GAP = 1e-5  # of a cosine: about what float16 costs
MOST_COMPARED = 1000


def impact_of(comparison: Comparison) -> str:
    vectors, truth = comparison.vectors, comparison.truth
    if not comparison.same_width:
        return f"The vectors have {vectors.shape[1]} dimensions and the model's have {truth.shape[1]}."
    if comparison.broken.any():
        return f"{comparison.broken.sum():,} of {count(len(truth), 'vector')} came back as NaN, infinite or zero."
    if comparison.are_logits:
        return _on_next_tokens(vectors.astype(float), truth)
    turned = relative_error(unit(vectors), unit(truth)) > comparison.allowed
    lengths, gap = norms(vectors) / norms(truth), largest(comparison.gaps)
    has_other_lengths = largest(np.abs(lengths - 1)) > max(math.sqrt(2 * SMALL_GAP), 2 * math.sqrt(2 * gap))
    if has_other_lengths and (gap < SMALL_GAP or not turned.any()):
        span = " to ".join(dict.fromkeys(f"{value:.3g}" for value in (lengths.min(), lengths.max())))
        return (
            f"The vectors are {span} times as long as Hugging Face's, which changes dot products and distances but"
            " not cosines."
        )
    if gap < SMALL_GAP:
        worst = np.argsort(-comparison.gaps)[:MOST_COMPARED]
        got, expected = unit(vectors[worst].astype(float)), unit(truth[worst])
        shift = np.abs(got @ got.T - expected @ expected.T).max()
        pairs = f", and similarities between texts move by at most {_decimal(shift, 1)}" if len(truth) > 1 else ""
        return f"This hardly matters for search: the lowest cosine with Hugging Face is {_cosine(gap)}{pairs}."
    changes = neighbour_changes(vectors, truth, seed=0)
    extent = f"{turned.sum():,} of {count(len(truth), 'vector')} differ" if turned.any() else "The vectors differ"
    sentence = f"{extent} from Hugging Face's, down to a cosine of {_cosine(gap)}"
    if changes:
        sentence += f", and {changes['nearest_changed']} of {changes['neighbour_queries']:,} nearest neighbours change"
    return f"{sentence}."


def _on_next_tokens(logits: np.ndarray, truth: np.ndarray) -> str:
    got, expected = (np.exp(side - np.logaddexp.reduce(side, axis=1, keepdims=True)) for side in (logits, truth))
    changed = int((got.argmax(1) != expected.argmax(1)).sum())
    return (
        f"A next token's probability differs from Hugging Face's by up to {_decimal(np.abs(got - expected).max(), 2)},"
        f" and the likeliest token changes for {changed} of {count(len(truth), 'text')}."
    )


def _decimal(value: float, digits: int) -> str:
    return np.format_float_positional(value, precision=digits, fractional=False, trim="-")


def _cosine(gap: float) -> str:
    if gap < 1e-9:
        return "1 to nine places"
    return f"{1 - gap:.{max(2, -math.floor(math.log10(gap)) + (gap >= SMALL_GAP))}f}"
