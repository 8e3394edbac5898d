"""How far two healthy engines may be apart: less than their floors say, or by a table where no reference runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numdrift.measure.floor import EMULATED
from numdrift.measure.logprobs import mean_and_worst
from numdrift.measure.verdict import Limits

# One engine's distance from float64: a vector's relative error, and a logprob's mean absolute error.
USUAL_IN_VECTORS = {"float32": 1e-6, "float16": 1.25e-3, "bfloat16": 1e-2}
USUAL_IN_LOGPROBS = {"float32": 1e-5, "float16": 3.75e-3, "bfloat16": 3e-2}
IN_LOGITS = 3  # a generator's logits, over an embedder's vector
TAIL = 5  # the worst of many tokens' errors, over their mean
TRUSTED_MOVEMENT = 0.4  # as a share of the limit for a defect
FEWEST_VALUES = 64  # fewer may follow the effect of rounded weights by chance


def wide_limits(precision: str) -> Limits:
    """The real rounding error of a model may lie well above or below the usual one."""
    return Limits(10.0, 100.0) if precision == "float32" else Limits(3.0, 10.0)


def wide_stage_limits(precision: str) -> Limits:
    """Attention kernels round differently in half precision, and the worst of hundreds of stages decides."""
    return wide_limits(precision) if precision == "float32" else Limits(6.0, 20.0)


def usual_between(errors: dict[str, float], one: str, other: str) -> float:
    """TF32 has the mantissa of float16."""
    return math.hypot(*(errors["float16" if precision in EMULATED else precision] for precision in (one, other)))


@dataclass(frozen=True)
class Scale:
    usual: float  # between two engines in these dtypes
    movement: float | None  # of the baseline's outputs when only the batch changes; None if that is not known
    limits: Limits

    @property
    def is_faulty(self) -> bool:
        """Whether the baseline disagrees with itself. Such movement must not excuse a difference."""
        return self.movement is not None and not self.movement <= self.limits.defect * self.usual

    @property
    def floor(self) -> float:
        return self.usual if self.is_faulty else max(self.usual, self.movement or 0)

    def can_pass(self, ratio: float) -> bool:
        """False where only a suspiciously large movement would make this `ratio` rounding."""
        is_trusted = self.floor <= TRUSTED_MOVEMENT * self.limits.defect * self.usual
        return is_trusted or ratio * self.floor <= self.limits.rounding * self.usual

    def ratio_of(self, mean: float, worst: float) -> float:
        """For the errors of many tokens."""
        return mean_and_worst(mean, worst, self.floor, TAIL * self.floor)


class WeightRounding(NamedTuple):
    """The same numbers from an engine and from three runs of the reference."""

    engine: np.ndarray
    exact: np.ndarray
    with_rounded_weights: np.ndarray  # otherwise in float64
    in_dtype: np.ndarray


def unshared_part(sides: Sequence[WeightRounding]) -> float:
    """The factor, at most 1, by which the floor between two engines in one half precision shrinks.

    Both round a wider checkpoint's weights alike, so that part does not set them apart. But an engine may keep tensors
    wide, as under autocast, so only as much of the weights' effect is taken out as every side is seen to have.
    """
    followed, whole, arithmetic = 1.0, 0.0, 0.0
    for side in sides:
        values = np.stack(side).reshape(len(side), -1).astype(np.float64)
        engine, exact, with_rounded_weights, in_dtype = values[:, np.isfinite(values).all(0)]
        effect = with_rounded_weights - exact
        if len(effect) < FEWEST_VALUES or not effect.any():
            return 1.0
        followed = min(followed, max(0.0, float((engine - exact) @ effect / (effect @ effect))))
        whole += float(np.square(in_dtype - exact).sum())
        arithmetic += float(np.square(in_dtype - with_rounded_weights).sum())
    return float(np.sqrt(1 - followed * (1 - arithmetic / whole))) if arithmetic < whole else 1.0
