"""How far a row of outputs is from another: a vector by its relative error, and scores by their logits."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from numdrift.measure.errors import is_broken, relative_error

FEWEST_FOR_A_FORMAT = 8  # distinct values; fewer may be round by chance
ROUNDINGS = 2  # of the stored value, since an activation takes several steps


class Metric:
    """For vectors."""

    noun, unit = "vector", "of its length"

    def distance(self, values: np.ndarray, expected: np.ndarray) -> np.ndarray:
        return relative_error(values, expected)

    def is_broken(self, values: np.ndarray) -> np.ndarray:
        return is_broken(values)


RELATIVE = Metric()


@dataclass(frozen=True)
class ScoreMetric(Metric):
    """The largest error among an input's logits. Behind a softmax those are its log probabilities.

    A stored score stands for a range of logits, which is wide or endless near 0 and 1. Only the gap between two ranges
    counts as error.
    """

    activation: str  # the last; empty for none
    relative: float = 2.0**-52  # by how much storing may have changed a score
    absolute: float = 0.0

    noun, unit = "score", "in its logit"

    def logits(self, values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float64)
        with np.errstate(all="ignore"):
            if self.activation == "sigmoid":
                return np.log(values.clip(0, 1)) - np.log1p(-values.clip(0, 1))
            return np.log(values.clip(0)) if self.activation == "softmax" else values

    def bounds(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        step = self.relative * np.abs(values.astype(np.float64)) + self.absolute
        return self.logits(values - step), self.logits(values + step)

    def is_impossible(self, values: np.ndarray) -> np.ndarray:
        """Rows that the activation cannot have given."""
        slack = self.relative + self.absolute
        is_outside = ((values < -slack) | (values > 1 + slack)).any(-1)
        return np.asarray(is_outside & (self.activation in ("sigmoid", "softmax")))

    def distance(self, values: np.ndarray, expected: np.ndarray) -> np.ndarray:
        (low, high), (least, most) = self.bounds(values), ScoreMetric(self.activation).bounds(expected)
        with np.errstate(all="ignore"):
            gaps = np.fmax(np.fmax(low - most, least - high), 0).max(-1)
        gaps = np.where(self.is_impossible(values) != self.is_impossible(expected), np.inf, gaps)
        return np.where(self.is_broken(values) | self.is_broken(expected), np.nan, gaps)

    def blur(self, values: np.ndarray) -> np.ndarray:
        """By input, the error in a logit that storing the score alone would hide."""
        low, high = self.bounds(values)
        with np.errstate(all="ignore"):
            return np.nan_to_num((high - low) / 2, nan=np.inf, posinf=np.inf).max(-1)

    def is_broken(self, values: np.ndarray) -> np.ndarray:
        return ~np.isfinite(values).all(-1)


def score_metric(activations: tuple[str, ...], stored: list[tuple[np.ndarray, str | None]]) -> ScoreMetric:
    """As coarse as the scores were stored. Each array comes with the dtype of its engine, if that is known."""
    relative, absolute = (sum(steps) for steps in zip(*(_resolution(*side) for side in stored)))
    return ScoreMetric(activations[-1] if activations else "", relative, absolute)


def _resolution(values: np.ndarray, dtype: str | None) -> tuple[float, float]:
    seen = np.unique(values[np.isfinite(values)]).astype(np.float64)
    has_enough, fractions = len(seen) >= FEWEST_FOR_A_FORMAT, np.frexp(seen.astype(np.float32))[0].astype(np.float64)
    for name, bits, smallest in (("bfloat16", 8, 2.0**-126), ("float16", 11, 2.0**-24)):
        if (has_enough or name == dtype) and np.array_equal(
            np.ldexp(fractions, bits), np.ldexp(fractions, bits).round()
        ):
            return ROUNDINGS * 2.0**-bits, smallest
    for places in range(2, 9) if has_enough else ():
        if np.allclose(seen.round(places), seen, rtol=min(2.0**-23, 10.0**-places / 200), atol=0):
            return ROUNDINGS * 2.0**-24, 0.5 * 10.0**-places
    mantissas = seen[seen != 0] / 10.0 ** np.floor(np.log10(np.abs(seen[seen != 0])))
    for digits in range(3, 8) if has_enough else ():
        if np.allclose(mantissas.round(digits - 1), mantissas, rtol=min(2.0**-23, 10.0**-digits / 200), atol=0):
            return 5 * 10.0**-digits, 2.0**-126
    return ROUNDINGS * 2.0**-24, 2.0**-126
