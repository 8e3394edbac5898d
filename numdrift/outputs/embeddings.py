"""Embeddings. A verdict judges whole vectors; a search judges directions, so that width and norm hide no fault."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from numdrift.engines.keys import DTYPES
from numdrift.engines.reference import Reference
from numdrift.measure.errors import is_broken, relative_error, unit
from numdrift.measure.floor import BEST_TEXTS, QUANTILE, best_texts_fit, recipe_floor
from numdrift.measure.storage import storage_error
from numdrift.measure.verdict import Limits, largest, limits_of, median
from numdrift.method.calibration import Calibration, Cost
from numdrift.method.edits import Edit, Hypothesis
from numdrift.method.fit import CoarserRounding, Component, Entries, Fit, Floor, Gradients
from numdrift.method.probe import STANDARD_ERRORS, slope_of
from numdrift.outputs.pooled import Pooled, replay_factor
from numdrift.protocol.architecture import EAGER
from numdrift.protocol.capture import Capture
from numdrift.records.sentences import Sentence, say

SCREENED = 4
FLOOR_SAMPLE = 20
FLOOR_SAMPLE_TOKENS = 900
WORST_IN_SAMPLE = 3
LARGEST_ROUNDING = {"float16": 0.03, "bfloat16": 0.2}  # no floor lies above these, so for more it is not computed
LEAST_ROUNDING = 0.15  # of a dtype's floor; an engine that computes in that dtype cannot do better
LONGEST_EAGER = 1024  # tokens, since its memory is quadratic
SHARES_EAGER = 0.1  # a slope; the errors of fused kernels follow those of eager attention with up to 0.06
MOSTLY_EAGER = 0.5  # the slope for errors larger than its own, whose fault may lie along its bias
LIKE_EAGER = 1.3  # times its median error
QUANTIZER_TIES = 0.03  # of the quantization error; implementations round a few borderline weights differently


class EagerRounding(NamedTuple):
    """Attention that rounds its scores and weights, as far as an engine may have it."""

    factors: np.ndarray  # by text, on the floor
    is_shared: bool  # the engine's errors follow those that it gives the reference
    covers_all: bool  # they have its size, and it leaves no text a defect


class Embeddings(Pooled):
    kind = "embeddings"
    noun = entry_noun = "text"
    ends = (Component.TOKENIZER, Component.POOLER)
    calibration = Calibration(
        independent_values=16,
        least_ratio=0.3,
        furthest=4.0,  # more than any two unit vectors differ by
        one_row_tells=True,
        gain=1.04,
        gain_of_a_guess=2.5,
        as_well=1.001,
        quick_starts=2,
        repeated=Cost.LOW,
        most_moves=8,
        fewest_rows=1,
        shown_by_ids=("text-normalization",),
        fewest_improved=3,
        least_removed=0.15,
    )

    def __init__(self, reference: Reference, capture: Capture, precisions: tuple[str, ...]) -> None:
        super().__init__(reference, capture, precisions)
        self.judged = ~is_broken(self.values)
        self._eager: dict[str, EagerRounding | None] = {}

    def limits(self, precision: str) -> Limits:
        return limits_of(precision)

    def largest_error(self, amount: Sentence) -> Sentence:
        return say("largest relative error {}", amount)

    def errors(self, expected: np.ndarray, entries: Entries, under: Hypothesis = ()) -> np.ndarray:
        """NaN for a broken vector, and for all if the widths differ."""
        if expected.shape[1] != self.values.shape[1]:
            return np.full(len(entries), np.nan)
        values = self.values if len(entries) == len(self.values) else self.values[entries]
        return np.where(self.judged[entries], relative_error(values, expected), np.nan)

    @cached_property
    def storage_error(self) -> np.ndarray:
        """The error that comes from how the vectors were saved, such as float16 or a few decimals."""
        return storage_error(self.values, self.capture.settings.get("stored_as", ""))

    def floor(self, hypothesis: Hypothesis, precision: str, errors: np.ndarray) -> Floor:
        if hypothesis:
            floor = self._floor_of_edited(hypothesis, precision, self.sample(errors))
        else:
            floor = self.reference.floor(self.texts, precision, self.device)
        if (eager := self.eager_attention(precision)) and eager.is_shared:
            floor = floor * eager.factors
        return Floor.of(np.hypot(floor, self.storage_error))

    def eager_attention(self, precision: str) -> EagerRounding | None:
        """On some models it has twice a fused kernel's error. None unless it may explain errors that are too large."""
        if precision not in self._eager:
            self._eager[precision] = self._eager_attention(precision) if precision.endswith("16") else None
        return self._eager[precision]

    def _eager_attention(self, precision: str) -> EagerRounding | None:
        truth, limits, sample = self.expected(()), self.limits(precision), self.reference.sample(self.texts)
        errors, floor = self.errors(truth, self.entries), self.reference.floor(self.texts, precision, self.device)
        rows = sample[self.judged[sample] & (self.lengths[sample] <= LONGEST_EAGER)]
        if not (len(rows) and largest(errors / floor) > limits.rounding and 1 < median(errors / floor) < limits.defect):
            return None
        texts = [self.texts[row] for row in rows]
        fused, eager = (self.reference.vectors(texts, own, self.device) for own in (precision, precision + EAGER))
        engine, fused, eager = (
            np.nan_to_num(self.directions(own) - self.directions(truth[rows]))
            for own in (self.values[rows], fused, eager)
        )
        factors = np.full(len(floor), np.nan)
        factors[rows] = np.linalg.norm(eager, axis=1) / floor[rows]
        has_its_size = median(errors[rows] / floor[rows]) < LIKE_EAGER * median(factors)
        if not (has_its_size or median(factors) > LIKE_EAGER):
            return None
        factors = np.fmax(factors, max(np.nanquantile(factors, QUANTILE), 1))
        slope, standard_error = slope_of(engine.ravel(), eager.ravel(), [fused.ravel()])
        is_shared = slope > (SHARES_EAGER if has_its_size else MOSTLY_EAGER) + STANDARD_ERRORS * standard_error
        return EagerRounding(factors, is_shared, has_its_size and largest(errors / floor / factors) <= limits.defect)

    def usual_errors(self, fit: Fit) -> np.ndarray:
        """Not known for texts that are too long to get the eager attention which the engine has."""
        eager = self.eager_attention(fit.precision)
        return np.where(bool(eager and eager.is_shared) & (self.lengths > LONGEST_EAGER), np.nan, fit.floor.usual)

    def coarser_rounding(self, fit: Fit, entries: Entries) -> CoarserRounding | None:
        if not (eager := self.eager_attention(fit.precision)) or self.lengths[entries].max() > LONGEST_EAGER:
            return None
        texts = [self.texts[row] for row in entries]
        return CoarserRounding(self.reference.vectors(texts, fit.precision + EAGER, self.device), eager.is_shared)

    def _floor_of_edited(self, hypothesis: Hypothesis, precision: str, rows: list[int]) -> np.ndarray:
        def distance(values: np.ndarray | None) -> np.ndarray:
            if values is None or exact is None:
                return np.full(len(rows), np.nan)
            return relative_error(self.directions(values), self.directions(exact))

        rounded, exact = self.rounded_and_exact(hypothesis, rows, precision)
        floor = recipe_floor(rows, np.nan_to_num(distance(rounded), nan=-1), self.lengths, precision)
        floor = np.maximum(floor, self.reference.tie_floor(self.texts, precision, self.device))
        unquantized = tuple(item for item in hypothesis if item.cause != "quantization")
        if unquantized != hypothesis:
            floor = np.hypot(floor, QUANTIZER_TIES * np.nanmax(distance(self.replay(unquantized, rows)), initial=0))
        return floor * replay_factor(precision)

    def sample(self, errors: np.ndarray) -> list[int]:
        """Rows spread over the lengths within a budget of tokens, and those that fit worst."""
        order = self.distinct(row for row in np.argsort(self.lengths, kind="stable") if self.judged[row])
        spread = order[np.unique(np.linspace(0, len(order) - 1, FLOOR_SAMPLE).astype(int))]
        affordable = spread[: max(4, int((np.cumsum(self.lengths[spread]) <= FLOOR_SAMPLE_TOKENS).sum()))]
        worst = np.argsort(-np.nan_to_num(errors, nan=-1))[:WORST_IN_SAMPLE]
        return sorted({*affordable.tolist(), *(row for row in worst.tolist() if self.judged[row])})

    def directions(self, vectors: np.ndarray) -> np.ndarray:
        """Unit vectors over the engine's coordinates."""
        return unit(vectors[:, : self.values.shape[1]])

    def has_precision(self, fit: Fit) -> bool:
        return fit.expected.shape != self.values.shape or best_texts_fit(fit.ratios, fit.limits)

    def choose(self, fit: Fit, held_out: np.ndarray) -> Entries:
        """Short texts where possible. At least half of the failing ones that are still held out stay so."""
        ratios = fit.ratios if len(fit.failing) else fit.errors / self.screening_floor(fit)
        ratios = np.minimum(np.where(np.isnan(ratios) & np.isinf(fit.errors), np.inf, ratios), 1e12)
        failing = np.flatnonzero(ratios > fit.limits.rounding)
        if not len(failing):
            failing = np.flatnonzero(self.judged)
        ratios = np.nan_to_num(ratios, nan=1)
        budget = max(len(self.distinct(failing[held_out[failing]])) // 2, int(held_out[failing].all()))
        cost = np.maximum(self.lengths, 16) + 4 * np.maximum(12 - self.lengths, 0)  # very short texts show little
        mild = failing[ratios[failing] <= np.quantile(ratios[failing], 0.6)]
        by_cost = failing[np.argsort(cost[failing], kind="stable")]
        preferred = [
            mild[cost[mild].argmin()],  # where there are two faults, this one most likely has just one
            failing[(ratios[failing] / np.sqrt(cost[failing])).argmax()],
            by_cost[len(by_cost) * 2 // 3],
            *by_cost,
        ]
        chosen: list[int] = []
        for row in preferred:
            is_copy = self.originals[row] in self.originals[chosen]
            if not is_copy and (budget > 0 or not held_out[row]):
                budget -= int(held_out[row])
                chosen.append(row)
            if len(chosen) == SCREENED:
                break
        return np.array(chosen)


class Directions(Embeddings):
    """Without a `stated` precision float32 is assumed, and a detector has to show any lower one."""

    def __init__(self, reference: Reference, capture: Capture, stated: str | None) -> None:
        super().__init__(reference, capture, (stated or "float32",))
        self.stated, self.values = stated, self.values.astype(np.float64)
        self.order: np.ndarray | None = None  # for each text, the row that held its vector, once they are reordered

    def reorder(self, order: np.ndarray) -> None:
        self.values, self.judged = self.values[order], self.judged[order]
        self.order = order if self.order is None else self.order[order]
        self.fits.clear()
        self._eager.clear()

    def coordinates(self, values: np.ndarray, under: Hypothesis = ()) -> np.ndarray | None:
        return self.directions(values) if values.shape[1] >= self.values.shape[1] else None

    def errors(self, expected: np.ndarray, entries: Entries, under: Hypothesis = ()) -> np.ndarray:
        errors = np.full(len(entries), np.inf)
        if (directions := self.coordinates(expected)) is not None:
            errors = np.nan_to_num(relative_error(unit(self.values[entries]), directions), nan=np.inf)
        return np.where(self.judged[entries], errors, np.nan)

    def gradients(self, fit: Fit, entries: Entries, errors: np.ndarray, changes: Sequence[Edit]) -> Gradients:
        expected = fit.expected[entries]
        across = errors - unit(expected) * (errors * unit(expected)).sum(1, keepdims=True)
        return self._vector_gradients(self.recipe, entries, across / np.linalg.norm(expected, axis=1)[:, None], changes)

    def precisions_to_try(self, errors: np.ndarray) -> Iterator[str]:
        """The stated one stands unless the errors have the size of a coarser one's."""
        (stated,) = self.precisions
        coarser = DTYPES[DTYPES.index(stated) + 1 :] if stated in DTYPES else DTYPES[2:]
        yield stated
        yield from (dtype for dtype in coarser if _of_best_texts(errors) < LARGEST_ROUNDING[dtype])
        yield stated

    def has_precision(self, fit: Fit) -> bool:
        least = 0 if fit.precision in self.precisions else LEAST_ROUNDING
        return least <= _of_best_texts(fit.ratios) <= fit.limits.rounding

    def screening_floor(self, fit: Fit) -> np.ndarray:
        """The lowest that may apply."""
        if fit.precision in self.precisions:
            return fit.floor.each
        return np.fmin(fit.floor.each, self.floor((), self.precisions[0], fit.errors).each)


def _of_best_texts(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return float(np.quantile(finite, BEST_TEXTS)) if len(finite) else np.inf
