"""An engine's vectors beside the expected ones, text by text."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType

import numpy as np

from numdrift.measure.errors import cosine_gap
from numdrift.measure.metrics import RELATIVE, Metric
from numdrift.measure.verdict import Limits, judge, largest, limits_of
from numdrift.records.results import Verdict


@dataclass(frozen=True, eq=False, repr=False)
class VectorErrors:
    """Errors are relative L2 distances from `truth`, the expected vectors.

    The `floor` is the error that rounding in `precision` gives each text.
    """

    vectors: np.ndarray
    truth: np.ndarray
    floor: np.ndarray
    precision: str
    tolerance: float | None = None  # the user's own bound on the relative error; it replaces the floor
    quantized: bool = False  # by the user's choice
    exact: np.ndarray | EllipsisType = ...  # the rows whose reference is in float64
    are_logits: bool = False  # a language model's, for the token after each text
    must_be_identical: bool = False
    metric: Metric = RELATIVE
    mean_floor: float = np.nan  # of scores, whose `floor` is that of the worst input

    @property
    def same_width(self) -> bool:
        return self.vectors.shape == self.truth.shape

    @property
    def limits(self) -> Limits:
        return limits_of(self.precision)

    @cached_property
    def broken(self) -> np.ndarray:
        return self.metric.is_broken(self.vectors) & ~self.metric.is_broken(self.truth)

    @cached_property
    def errors(self) -> np.ndarray:
        """NaN where a row is broken or the widths differ."""
        if not self.same_width:
            return np.full(len(self.truth), np.nan)
        return np.where(self.broken, np.nan, self.metric.distance(self.vectors, self.truth))

    @cached_property
    def gaps(self) -> np.ndarray:
        return cosine_gap(self.vectors, self.truth) if self.same_width else self.errors

    @property
    def ratios(self) -> np.ndarray:
        return self.errors / self.floor

    @property
    def allowed(self) -> np.ndarray:
        """By text, the largest error that still counts as rounding."""
        return np.full(len(self.truth), self.tolerance, float) if self.tolerance else self.floor * self.limits.rounding

    @property
    def failing(self) -> np.ndarray:
        return self.broken | (self.errors > self.allowed) | (not self.same_width)

    @property
    def ratio(self) -> float:
        """The noise ratio: error over floor, for the worst text."""
        return largest(self.ratios)

    @property
    def same_bits(self) -> bool:
        return np.array_equal(self.vectors, self.truth)

    @property
    def can_pass(self) -> bool:
        return bool(np.isfinite(self.ratios).all())

    @property
    def verdict(self) -> Verdict:
        return judge(
            self.ratio,
            self.limits,
            error=largest(self.errors),
            tolerance=self.tolerance,
            quantized=self.quantized,
            broken=not self.same_width or bool(self.broken.any()),
            same_bits=self.same_bits,
            complete=self.can_pass,
            exact=self.must_be_identical,
        )
