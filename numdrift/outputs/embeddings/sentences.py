"""A comparison of vectors in plain words: what differs, by how much, and how much that matters."""

from __future__ import annotations

import math

import numpy as np

from numdrift.measure.cost import neighbour_changes
from numdrift.measure.errors import norms, relative_error, unit
from numdrift.measure.floor import EMULATED
from numdrift.measure.vectors import VectorErrors
from numdrift.measure.verdict import largest
from numdrift.outputs.setup import rounding_in
from numdrift.records.results import Cause
from numdrift.records.wording import cosine, count, listing, size

HIDDEN_STATES_ONLY = (
    "This model is a generator, and only its pooled hidden states are judged here. For its text and logprobs, run"
    " `logprob_parity`."
)
COST_IN_SEARCH = (
    "What is said about search holds for an index that this engine builds anew. It does not cover new queries against"
    " vectors that you have stored; `reindex` tests that."
)
HUGGING_FACE = "Hugging Face"
SMALL_GAP = 1e-5  # of a cosine: about what float16 costs
MOST_COMPARED = 1000


def summary_of(errors: VectorErrors, other: str = HUGGING_FACE) -> str:
    total, verdict = len(errors.truth), errors.verdict
    if not errors.same_width:
        return impact_of(errors, other)
    if errors.broken.any():
        return f"{_broken(errors)} (rows {listing(np.flatnonzero(errors.broken).tolist())})."
    if verdict == "identical":
        return f"All {count(total, 'vector')} have the same bits as {other}'s."
    worst, lowest = size(largest(errors.errors)), cosine(1 - largest(errors.gaps))
    if errors.must_be_identical:
        changed = f"{int((errors.errors > 0).sum()):,} of {count(total, 'vector')}"
        return f"The same bits were expected, and {changed} differ from {other}'s. {error_and_rounding(errors)}"
    if errors.tolerance:
        limit = f"your tolerance of {size(errors.tolerance)}: the relative error reaches {worst} (cosine {lowest})."
        if failing := int(errors.failing.sum()):
            return f"{impact_of(errors, other)} {failing} of {count(total, 'text')} exceed {limit}"
        return f"None of {count(total, 'text')} exceeds {limit}"
    if verdict == "inconclusive" and (unjudged := int(np.isnan(errors.ratios).sum())):
        return (
            f"{unjudged} of {count(total, 'text')} could not be judged, since the reference itself gives no usable"
            f" vector for them in {errors.precision}. The relative error reaches {worst} (cosine {lowest}). Try another"
            " dtype."
        )
    measured = error_and_rounding(errors)
    if verdict == "rounding":
        visible = size(largest(errors.allowed))
        return f"The vectors match {other}'s. {measured} A fault smaller than {visible} would not show."
    if errors.quantized:
        return f"{measured} The engine is quantized, so some loss is expected. Set `tolerance` to have it judged."
    if verdict == "inconclusive":
        return f"{measured} That is more than healthy engines show, but too little to call a defect."
    return f"{impact_of(errors, other)} {measured}"


def worst_row(errors: VectorErrors) -> int:
    """The row with the largest error, among those that fail if any do."""
    among = errors.failing if errors.failing.any() else np.ones(len(errors.truth), bool)
    return int(np.where(among, np.nan_to_num(errors.errors, nan=-1), -2).argmax())


def error_and_rounding(errors: VectorErrors) -> str:
    row = worst_row(errors)
    return (
        f"The relative error reaches {size(errors.errors[row])}, and {rounding_in(errors.precision)} explains about"
        f" {size(errors.floor[row])}."
    )


def precision_causes(errors: VectorErrors) -> list[Cause]:
    if errors.precision not in EMULATED or errors.verdict != "rounding":
        return []
    detail = f"The error is too large for float32 and fits {EMULATED[errors.precision]}, which this engine may use."
    switch = "turn TF32 off" if errors.precision == "tf32" else "set TRITON_F32_DEFAULT=ieee"
    return [Cause("precision", "suspected", detail, f"None is needed unless you rely on full float32; then {switch}.")]


def only_lengths(errors: VectorErrors) -> str:
    """Such as "3" or "2.1 to 4.5", if the vectors are that many times as long and point the right way."""
    if not errors.same_width or errors.broken.any():
        return ""
    lengths, gap = norms(errors.vectors) / norms(errors.truth), largest(errors.gaps)
    differ = largest(np.abs(lengths - 1)) > max(math.sqrt(2 * SMALL_GAP), 2 * math.sqrt(2 * gap))
    if differ and (gap < SMALL_GAP or not turned(errors).any()):
        return " to ".join(dict.fromkeys(f"{value:.3g}" for value in (lengths.min(), lengths.max())))
    return ""


def turned(errors: VectorErrors) -> np.ndarray:
    """The rows whose direction is off by more than rounding."""
    return relative_error(unit(errors.vectors), unit(errors.truth)) > errors.allowed


def _broken(errors: VectorErrors) -> str:
    return f"{errors.broken.sum():,} of {count(len(errors.truth), 'vector')} came back as NaN, infinite or zero"


def impact_of(errors: VectorErrors, other: str = HUGGING_FACE) -> str:
    """What a defect means to someone who uses the outputs."""
    vectors, truth = errors.vectors, errors.truth
    if not errors.same_width:
        return f"The vectors have {vectors.shape[1]} dimensions, and {other}'s have {truth.shape[1]}."
    if errors.broken.any():
        return f"{_broken(errors)}."
    if errors.are_logits:
        return _on_next_tokens(vectors.astype(float), truth, other)
    if factor := only_lengths(errors):
        return (
            f"The vectors are {factor} times as long as {other}'s. The directions match, so dot products and distances"
            " change, but cosines do not."
        )
    gap = largest(errors.gaps)
    if gap < SMALL_GAP:
        worst = np.argsort(-errors.gaps)[:MOST_COMPARED]
        got, expected = unit(vectors[worst].astype(float)), unit(truth[worst])
        shift = _decimal(np.abs(got @ got.T - expected @ expected.T).max(), 1)
        pairs = f", and similarities between texts move by at most {shift}" if len(truth) > 1 else ""
        return f"The vectors differ slightly from {other}'s. That hardly matters for search: {_lowest(gap)}{pairs}."
    differing = int(turned(errors).sum())
    extent = f"{differing:,} of {count(len(truth), 'vector')} differ" if differing else "The vectors differ"
    sentence = f"{extent} from {other}'s, down to a cosine of {cosine(1 - gap)}"
    if changes := neighbour_changes(vectors, truth, seed=0):
        sentence += f", and {changes['nearest_changed']} of {changes['neighbour_queries']:,} nearest neighbours change"
    return f"{sentence}."


def names_neighbours(errors: VectorErrors) -> bool:
    """Whether the summary says already how many nearest neighbours change."""
    is_turned = errors.same_width and not errors.broken.any() and largest(errors.gaps) >= SMALL_GAP
    return errors.verdict == "defect" and is_turned and not only_lengths(errors)


def _lowest(gap: float) -> str:
    return "the cosines are 1 to nine places" if gap < 1e-9 else f"the lowest cosine is {cosine(1 - gap)}"


def _on_next_tokens(logits: np.ndarray, truth: np.ndarray, other: str) -> str:
    got, expected = (np.exp(side - np.logaddexp.reduce(side, axis=1, keepdims=True)) for side in (logits, truth))
    changed = int((got.argmax(1) != expected.argmax(1)).sum())
    return (
        f"A next token's probability differs from {other}'s by up to {_decimal(np.abs(got - expected).max(), 2)},"
        f" and the likeliest token changes for {changed} of {count(len(truth), 'text')}."
    )


def _decimal(value: float, digits: int) -> str:
    return np.format_float_positional(value, precision=digits, fractional=False, trim="-")
