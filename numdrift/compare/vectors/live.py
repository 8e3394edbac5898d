"""Experiments that only a live engine allows: repeats, texts alone, and the smallest failing batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from numdrift.causes.catalogue import cause
from numdrift.compare.vectors.comparison import VectorComparison
from numdrift.compare.vectors.probes import SMALL_BATCH
from numdrift.engines.bench import Bench
from numdrift.measure.errors import cosine_gap
from numdrift.measure.subsets import smallest_subset
from numdrift.measure.verdict import largest
from numdrift.protocol.capture import Capture
from numdrift.records.results import Cause
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import cosine, size

MOST_SHRINKING_CALLS = 24
USUAL_LENGTH = 16  # tokens
WORSE_THAN_ANY = 1e30  # finite, so that dividing by a length still ranks


@dataclass(frozen=True)
class Repeats:
    """How far the same texts move, as multiples of the floor."""

    alone: Capture  # a few texts, each in a request of its own
    noun: str  # "vector" or "score"
    between_runs: float  # the same request twice
    with_history: float  # a text alone, before and after other requests
    with_batch: float  # alone against batched
    largest_gap: float  # 1 − cosine between two answers to the same request
    largest_move: float  # the same, as an error
    same_bits_again: bool
    same_bits_alone: bool

    @property
    def metrics(self) -> dict[str, float]:
        return {"repeat_ratio": self.between_runs, "history_ratio": self.with_history, "alone_ratio": self.with_batch}

    @property
    def distance(self) -> Sentence:
        """Completes "The answers ..."."""
        if self.noun == "score":
            return say("differ by up to {} in a logit", size(self.largest_move))
        return say("differ by up to {} (cosine {})", size(self.largest_move), cosine(1 - self.largest_gap))

    def state_cause(self, limit: float, batches_are_known: bool) -> Cause | None:
        """If the same request gets answers that are further apart than the noise ratio `limit`."""
        nouns = say("{}s", Public(self.noun))
        if self.with_history > limit:
            detail = say("A text's {} before and after other requests {}.", nouns, self.distance)
            return cause("state", "confirmed", detail)
        if not self.between_runs > limit:
            return None
        detail = say("The {} for the same request, sent twice, {}.", nouns, self.distance)
        if batches_are_known:
            return cause("state", "confirmed", detail)
        detail = say(
            "{} Texts sent alone get the same {} again, so a race or the server's own batching is the likely source.",
            detail,
            nouns,
        )
        return cause("state", "suspected", detail)

    def kernel_cause(self) -> Cause | None:
        """For an engine that is within rounding error."""
        if not self.same_bits_again or self.same_bits_alone:
            return None
        detail = say(
            "The same request gives the same bits, but a text alone and in a batch differ within rounding error, as"
            " they do when the batch's shape selects another kernel."
        )
        return cause("kernel-choice", "suspected", detail)


def repeat(bench: Bench, comparison: VectorComparison) -> Repeats:
    spec, capture, metric = comparison.spec, comparison.capture, comparison.metric
    engine, lengths = bench.engine(spec), comparison.lengths
    worst = np.argsort(-comparison.badness / np.sqrt(lengths), kind="stable")[: SMALL_BATCH // 2].tolist()
    usual = np.argsort(np.abs(lengths - USUAL_LENGTH), kind="stable").tolist()
    rows = list(dict.fromkeys(worst + usual))[:SMALL_BATCH]
    texts, floor = [capture.inputs[row] for row in rows], comparison.floor[rows]

    def singly(keep_caches: bool) -> np.ndarray:
        return np.concatenate([engine.embed([text], keep_caches).vectors for text in texts])

    def apart(one: np.ndarray, other: np.ndarray, floor: np.ndarray) -> float:
        if one.shape != other.shape or (metric.is_broken(one) != metric.is_broken(other)).any():
            return np.inf
        return largest(metric.distance(one, other) / floor / np.sqrt(2))

    first = singly(keep_caches=False)
    again = engine.embed(capture.inputs, keep_caches=True).vectors
    later = singly(keep_caches=True)
    pairs = [(again, capture.vectors), (later, first)]
    gaps = [np.nan_to_num(cosine_gap(a, b), nan=1).max() if a.shape == b.shape else 1 for a, b in pairs]
    return Repeats(
        alone=Capture(first, None, None, capture.settings, capture.environment, texts, capture.origin, spec=spec),
        noun=comparison.noun,
        between_runs=apart(again, capture.vectors, comparison.floor),
        with_history=apart(later, first, floor),
        with_batch=apart(capture.vectors[rows], first, floor),
        largest_gap=float(max(gaps)),
        largest_move=largest(np.array([largest(metric.distance(a, b)) for a, b in pairs if a.shape == b.shape])),
        same_bits_again=np.array_equal(again, capture.vectors, equal_nan=True),
        same_bits_alone=np.array_equal(first, capture.vectors[rows], equal_nan=True),
    )


@dataclass(frozen=True)
class SmallestBatch:
    rows: list[int]
    target: int  # the row that is wrong in it
    minimal: bool = False  # each of the others was needed


def shrink(bench: Bench, comparison: VectorComparison) -> SmallestBatch | None:
    """The fewest texts, in their order, among which one is still clearly wrong."""
    inputs, engine, lengths = comparison.inputs, bench.engine(comparison.spec), comparison.lengths
    limit = comparison.allowed if comparison.tolerance else comparison.floor * comparison.limits.defect
    excess = np.nan_to_num(comparison.errors / limit, posinf=WORSE_THAN_ANY)
    excess[comparison.broken | (not comparison.same_width)] = WORSE_THAN_ANY
    is_wrong, given = excess > 1, len(comparison.given_texts)
    if not is_wrong.any():
        return None
    if is_wrong[:given].mean() > 0.5:  # an odd probe would make a general fault look like a corner case
        is_wrong[given:] = False
    target, calls = int(np.where(is_wrong, excess / lengths, 0).argmax()), 0

    def fails(others: list[int]) -> bool:
        nonlocal calls
        calls += 1
        rows = sorted([target, *others])
        vector = engine.embed([inputs[row] for row in rows]).vectors[[rows.index(target)]]
        truth = comparison.truth[[target]]
        return vector.shape != truth.shape or not comparison.metric.distance(vector, truth)[0] <= limit[target]

    enough = _grown(target, lengths, fails)
    if enough is None:
        return SmallestBatch(list(range(len(inputs))), target)
    needed = smallest_subset(enough, fails, max(0, MOST_SHRINKING_CALLS - calls))
    return SmallestBatch(sorted([target, *needed]), target, minimal=calls < MOST_SHRINKING_CALLS)


def _grown(target: int, lengths: np.ndarray, fails: Callable[[list[int]], bool]) -> list[int] | None:
    """Grow from nothing, since small batches are cheap: the longest texts in front, or the nearest neighbours."""
    others = [row for row in range(len(lengths)) if row != target]
    longest = sorted(others, key=lambda row: (row > target, -lengths[row]))
    nearest = sorted(others, key=lambda row: abs(row - target))
    tried = []
    for number in [0, *(2**power for power in range(len(others).bit_length() + 1))]:
        for attempt in (longest[:number], nearest[:number]):
            if set(attempt) not in tried and fails(attempt):
                return attempt
            tried.append(set(attempt))
    return None
