"""Experiments that only a live engine allows: probe texts, repeats, texts alone, and the smallest failing batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from numdrift.engines.bench import Bench
from numdrift.inputs.texts import read_texts
from numdrift.measure.errors import cosine_gap
from numdrift.measure.verdict import largest
from numdrift.outputs.embeddings.comparison import Comparison
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input, as_inputs
from numdrift.records.files import bundled
from numdrift.records.spec import EngineSpec

LONGEST_PROBE = 512
LONG_SHARES = (0.3, 0.9, 1.0)  # two near the limit: one to find a cut, and one to confirm it
SMALL_BATCH = 6
MOST_SHRINKING_CALLS = 24


def probe_texts() -> list[Input]:
    return as_inputs(read_texts(bundled("data") / "probes.jsonl"))


def prose() -> list[str]:
    """Plain words to build texts of a chosen length from."""
    texts = read_texts(bundled("data") / "texts.jsonl")
    return [word for text in texts if len(text) > 600 for word in text.split() if word.isascii() and word.isalpha()]


def text_of_length(bench: Bench, tokens: int, start: int = 0, pair: bool = False) -> Input:
    """A text or pair of exactly `tokens` tokens, prompt and special ones included, or the shortest possible."""
    words = prose()
    words = (2 * words)[start % len(words) :][:tokens]
    cuts = [" ".join(words[:count]) for count in range(1, len(words) + 1)]

    def as_input(text: str) -> Input:
        return Input.of_pair(words[-1], text) if pair else Input.of_text(text)

    lengths = bench.reference.uncut_lengths([as_input(cut) for cut in cuts])
    index = max(0, int(np.searchsorted(lengths, tokens, "right")) - 1)
    return as_input(cuts[index] + " a" * max(0, tokens - int(lengths[index])))


def long_probes(bench: Bench, spec: EngineSpec) -> list[Input]:
    own = spec.get("max_model_len")
    limit = min(bench.reference.max_length, LONGEST_PROBE, own if isinstance(own, int) and own > 0 else LONGEST_PROBE)
    return [text_of_length(bench, int(share * limit), 200 * index) for index, share in enumerate(LONG_SHARES)]


@dataclass
class Repeats:
    """How far the same texts move, as multiples of the floor."""

    rows: list[int]
    alone: Capture  # each of those rows in a request of its own
    between_runs: float  # the same request twice
    with_history: float  # a text alone, before and after other requests
    with_batch: float  # alone against batched
    largest_gap: float  # 1 − cosine between two answers to the same request
    largest_move: float  # the same, as a relative error
    same_bits_again: bool
    same_bits_alone: bool


def repeat(bench: Bench, comparison: Comparison) -> Repeats:
    spec, capture, metric = comparison.spec, comparison.capture, comparison.metric
    engine, lengths = bench.engine(spec), bench.reference.lengths(capture.inputs)
    badness = np.where(comparison.broken, np.inf, np.nan_to_num(comparison.ratios))
    worst = np.argsort(-badness / np.sqrt(lengths), kind="stable")[: SMALL_BATCH // 2].tolist()
    rows = list(dict.fromkeys(worst + np.argsort(np.abs(lengths - 16), kind="stable").tolist()))[:SMALL_BATCH]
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
        rows=rows,
        alone=Capture(first, None, None, capture.settings, capture.environment, texts, capture.origin, spec=spec),
        between_runs=apart(again, capture.vectors, comparison.floor),
        with_history=apart(later, first, floor),
        with_batch=apart(capture.vectors[rows], first, floor),
        largest_gap=float(max(gaps)),
        largest_move=largest(np.array([largest(metric.distance(a, b)) for a, b in pairs if a.shape == b.shape])),
        same_bits_again=np.array_equal(again, capture.vectors, equal_nan=True),
        same_bits_alone=np.array_equal(first, capture.vectors[rows], equal_nan=True),
    )


@dataclass
class SmallestBatch:
    rows: list[int] = field(default_factory=list)
    target: int = 0  # the row that is wrong in it
    minimal: bool = False  # no single text can be taken out


def shrink(bench: Bench, comparison: Comparison) -> SmallestBatch | None:
    """The fewest texts, in their order, among which one is still clearly wrong."""
    spec, capture = comparison.spec, comparison.capture
    engine, lengths = bench.engine(spec), bench.reference.lengths(capture.inputs)
    limit = comparison.allowed if comparison.tolerance else comparison.floor * comparison.limits.defect
    badness = np.where(
        comparison.broken | (not comparison.same_width), 1e30, np.nan_to_num(comparison.errors / limit, posinf=1e30)
    )
    if not (badness > 1).any():
        return None
    wrong, own = badness > 1, np.arange(len(lengths)) < len(lengths) - capture.probes
    if wrong[own].mean() > 0.5:  # an odd probe would make a general fault look like a corner case
        wrong &= own
    target, calls = int(np.where(wrong, badness / lengths, 0).argmax()), 0

    def fails(others: list[int]) -> bool:
        nonlocal calls
        calls += 1
        rows = sorted([target, *others])
        vector = engine.embed([capture.inputs[row] for row in rows]).vectors[[rows.index(target)]]
        truth = comparison.truth[[target]]
        return vector.shape != truth.shape or not comparison.metric.distance(vector, truth)[0] <= limit[target]

    others = [row for row in range(len(lengths)) if row != target]
    found = _grown(others, target, lengths, fails)
    if found is None:
        return SmallestBatch(list(range(len(lengths))), target)
    size = max(1, len(found) // 2)
    while found and calls < MOST_SHRINKING_CALLS:
        rests = (found[:start] + found[start + size :] for start in range(0, len(found), size))
        rest = next((rest for rest in rests if calls < MOST_SHRINKING_CALLS and fails(rest)), None)
        if rest is None and size == 1:
            break
        found, size = (found, size // 2) if rest is None else (rest, max(1, min(size, len(rest) // 2)))
    return SmallestBatch(sorted([target, *found]), target, calls < MOST_SHRINKING_CALLS)


def _grown(others: list[int], target: int, lengths: np.ndarray, fails: Callable[[list[int]], bool]) -> list[int] | None:
    """Grow from nothing, since small batches are cheap: the longest texts in front, or the nearest neighbours."""
    longest = sorted(others, key=lambda row: (row > target, -lengths[row]))
    nearest = sorted(others, key=lambda row: abs(row - target))
    sizes = [0, *(2**power for power in range(len(others).bit_length() + 1))]
    attempts = dict.fromkeys(tuple(sorted(order[:size])) for size in sizes for order in (longest, nearest))
    return next((list(attempt) for attempt in attempts if fails(list(attempt))), None)
