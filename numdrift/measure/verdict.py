"""From errors and floors to a verdict. docs/method.md gives the calibration of the limits."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType

import numpy as np

from numdrift.measure.errors import cosine_gap, is_broken, relative_error
from numdrift.records.results import Verdict


@dataclass(frozen=True)
class Limits:
    rounding: float  # a noise ratio up to this is rounding
    defect: float  # above this it is a defect; between the two, inconclusive

    def verdict(self, ratio: float) -> Verdict:
        return "rounding" if ratio <= self.rounding else "defect" if ratio > self.defect else "inconclusive"


def limits_of(precision: str) -> Limits:
    # Half-precision error comes from storing values, which all engines do alike. Float32 error comes from the
    # order of sums and from approximate exp and erf, in which healthy libraries differ more.
    return Limits(4.0, 10.0) if precision == "float32" else Limits(2.0, 3.0)


@dataclass(frozen=True)
class Comparison:
    """One engine's vectors beside the truth, with the floor of `precision`."""

    vectors: np.ndarray
    truth: np.ndarray
    floor: np.ndarray
    precision: str
    tolerance: float | None = None  # the user's own bound on the relative error; it replaces the floor
    quantized: bool = False  # by the user's choice
    exact: np.ndarray | EllipsisType = ...  # the rows whose truth is in float64
    are_logits: bool = False  # a language model's, behind each text

    @property
    def same_width(self) -> bool:
        return self.vectors.shape == self.truth.shape

    @property
    def limits(self) -> Limits:
        return limits_of(self.precision)

    @cached_property
    def broken(self) -> np.ndarray:
        return is_broken(self.vectors) & ~is_broken(self.truth)

    @cached_property
    def errors(self) -> np.ndarray:
        """NaN where a row is broken or the widths differ."""
        if not self.same_width:
            return np.full(len(self.truth), np.nan)
        return np.where(self.broken, np.nan, relative_error(self.vectors, self.truth))

    @cached_property
    def gaps(self) -> np.ndarray:
        return cosine_gap(self.vectors, self.truth) if self.same_width else self.errors

    @property
    def ratios(self) -> np.ndarray:
        return self.errors / self.floor

    @property
    def allowed(self) -> np.ndarray:
        """By text, the largest error that still counts as rounding."""
        return np.full(len(self.truth), self.tolerance) if self.tolerance else self.floor * self.limits.rounding

    @property
    def failing(self) -> np.ndarray:
        return self.broken | (self.errors > self.allowed) | (not self.same_width)

    @property
    def verdict(self) -> Verdict:
        if not self.same_width or self.broken.any():
            return "defect"
        if np.array_equal(self.vectors, self.truth):
            return "identical"
        if self.tolerance:
            return "defect" if self.failing.any() else "rounding"
        verdict = self.limits.verdict(largest(self.ratios)) if np.isfinite(self.ratios).any() else "inconclusive"
        if verdict == "rounding":
            return verdict if np.isfinite(self.ratios).all() else "inconclusive"
        return "inconclusive" if self.quantized else verdict


def largest(values: np.ndarray) -> float:
    """The largest value that is not NaN; NaN if there is none."""
    return float(np.fmax.reduce(values, initial=np.nan))


def median(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return float(np.median(finite)) if len(finite) else np.nan
