"""What wrong vectors mean to someone who searches with them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from numdrift.measure.errors import norms, relative_error, unit
from numdrift.measure.retrieval import neighbour_changes
from numdrift.measure.verdict import largest
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import cosine, count

if TYPE_CHECKING:
    from numdrift.compare.vectors.comparison import VectorComparison

HIDDEN_STATES_ONLY = say(
    "This model is a generator, and only its pooled hidden states are judged here. For its text and logprobs, run"
    " `logprob_parity`."
)
COST_IN_SEARCH = say(
    "What is said about search holds for an index that this engine builds anew. It does not cover new queries against"
    " vectors that you have stored; `reindex` tests that."
)
SMALL_GAP = 1e-5  # of a cosine: about what float16 costs
MOST_COMPARED = 1000


def worst_row(comparison: VectorComparison) -> int:
    """The row with the largest error, among those that fail if any do."""
    errors = np.nan_to_num(comparison.errors, nan=-1)
    if comparison.failing.any():
        errors[~comparison.failing] = -2
    return int(errors.argmax())


def turned(comparison: VectorComparison) -> np.ndarray:
    """The rows whose direction is off by more than rounding."""
    return relative_error(unit(comparison.vectors), unit(comparison.truth)) > comparison.allowed


def only_lengths(comparison: VectorComparison) -> Sentence:
    """Such as "3" or "2.1 to 4.5", if the vectors are that many times as long and point the right way."""
    if comparison.is_broken:
        return Sentence()
    lengths, gap = norms(comparison.vectors) / norms(comparison.truth), largest(comparison.gaps)
    differ = largest(np.abs(lengths - 1)) > max(math.sqrt(2 * SMALL_GAP), 2 * math.sqrt(2 * gap))
    if not differ or (gap >= SMALL_GAP and turned(comparison).any()):
        return Sentence()
    shortest, longest = say("{:.3g}", lengths.min()), say("{:.3g}", lengths.max())
    return shortest if shortest == longest else say("{} to {}", shortest, longest)


def names_neighbours(comparison: VectorComparison) -> bool:
    """Whether the summary says already how many nearest neighbours change."""
    is_turned = not comparison.is_broken and largest(comparison.gaps) >= SMALL_GAP
    return comparison.gap_verdict == "defect" and is_turned and not only_lengths(comparison)


def impact_of(comparison: VectorComparison) -> Sentence:
    """For vectors that are not broken."""
    theirs, gap = comparison.theirs, largest(comparison.gaps)
    if comparison.are_logits:
        return _on_next_tokens(comparison)
    if factor := only_lengths(comparison):
        return say(
            "The vectors are {} times as long as {}. The directions match, so dot products and distances change, but"
            " cosines do not.",
            factor,
            theirs,
        )
    if gap < SMALL_GAP:
        return _of_a_small_gap(comparison, gap)
    differing = int(turned(comparison).sum())
    which = say("{:,} of {}", differing, count(comparison.compared, "vector")) if differing else say("The vectors")
    start = say("{} differ from {}, down to a cosine of {}", which, theirs, cosine(1 - gap))
    if changes := neighbour_changes(comparison.vectors, comparison.truth, seed=0):
        changed, queries = changes["nearest_changed"], changes["neighbour_queries"]
        return say("{}, and {} of {:,} nearest neighbours change.", start, changed, queries)
    return say("{}.", start)


def _of_a_small_gap(comparison: VectorComparison, gap: float) -> Sentence:
    cost = say("the cosines are 1 to nine places") if gap < 1e-9 else say("the lowest cosine is {}", cosine(1 - gap))
    if comparison.compared > 1:
        worst = np.argsort(-comparison.gaps)[:MOST_COMPARED]
        got, expected = unit(comparison.vectors[worst].astype(float)), unit(comparison.truth[worst])
        shift = _decimal(np.abs(got @ got.T - expected @ expected.T).max(), 1)
        cost = say("{}, and similarities between texts move by at most {}", cost, shift)
    return say("The vectors differ slightly from {}. That hardly matters for search: {}.", comparison.theirs, cost)


def _on_next_tokens(comparison: VectorComparison) -> Sentence:
    got, expected = (
        np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        for logits in (comparison.vectors.astype(float), comparison.truth)
    )
    return say(
        "The next tokens' probabilities differ from {theirs} by up to {most}, and the likeliest token changes for"
        " {changed} of {texts}.",
        theirs=comparison.theirs,
        most=_decimal(np.abs(got - expected).max(), 2),
        changed=int((got.argmax(1) != expected.argmax(1)).sum()),
        texts=count(comparison.compared, "text"),
    )


def _decimal(value: float, digits: int) -> Sentence:
    return Public(np.format_float_positional(value, precision=digits, fractional=False, trim="-"))
