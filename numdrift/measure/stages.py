"""A stage's errors against its floors. See docs/benchmarks.md#calibration for the limits."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from numdrift.measure.floor import QUANTILE
from numdrift.measure.verdict import Limits, largest
from numdrift.protocol.architecture import TOWARD_ZERO

EPSILON = {"float32": 2.0**-23, "tf32": 2.0**-10, "float16": 2.0**-10, "bfloat16": 2.0**-7}
SAME_WEIGHTS = {"float32": 1e-5, "tf32": 2e-3, "float16": 1.5e-3, "bfloat16": 1.2e-2}
# With TF32 in attention alone, only that stage's measured floor is wider than in float32.
EPSILON["tf32-attention"] = EPSILON["float32"]
SAME_WEIGHTS["tf32-attention"] = SAME_WEIGHTS["float32"]
# Up to this error, an engine's value is taken for the reference's. In half precision that is the limit for a defect
# over the lowest floor, so that a neighbouring value which is taken by mistake cannot make one.
SAME_VALUE = {name: max(1e-4, 1.25 * epsilon) for name, epsilon in EPSILON.items()}


def stage_limits(precision: str) -> Limits:
    # Wider than for whole vectors: the worst of thousands of tokens and stages decides, and nothing averages out.
    return Limits(16.0, 40.0) if precision in ("float32", "tf32-attention") else Limits(3.0, 5.0)


def stage_judging(precision: str, cuts_toward_zero: bool = False) -> dict[str, str | float]:
    """For the reference's worker, which has to judge single values in the same way."""
    return {
        "precision": precision + TOWARD_ZERO * cuts_toward_zero,
        "tolerance": SAME_VALUE[precision],
        "least_floor": EPSILON[precision] / 4,
        "quantile": QUANTILE,
        "limit": stage_limits(precision).rounding,
    }


@dataclass(frozen=True)
class StageErrors:
    """Relative errors by token, the kept texts end to end."""

    name: str
    rows: np.ndarray  # the text of each token
    accumulated: np.ndarray
    accumulated_floor: np.ndarray
    own: np.ndarray
    own_floor: np.ndarray
    peak: np.ndarray
    precision: str

    def _raised(self, floor: np.ndarray) -> np.ndarray:
        """Each token's floor: at least a high quantile of the stage's, and one rounding of the output."""
        finite = floor[np.isfinite(floor)]
        typical = float(np.quantile(finite, QUANTILE)) if len(finite) else 0
        return np.maximum(np.where(np.isfinite(floor), floor, 0), max(typical, EPSILON[self.precision] / 4))

    @cached_property
    def own_floors(self) -> np.ndarray:
        return self._raised(self.own_floor)

    @cached_property
    def own_ratios(self) -> np.ndarray:
        return self.own / self.own_floors

    @cached_property
    def accumulated_floors(self) -> np.ndarray:
        return self._raised(self.accumulated_floor)

    @cached_property
    def accumulated_ratios(self) -> np.ndarray:
        return self.accumulated / self.accumulated_floors

    @property
    def own_ratio(self) -> float:
        return largest(self.own_ratios)

    @property
    def worst_row(self) -> int:
        return int(self.rows[np.nan_to_num(self.own_ratios, nan=-1).argmax()])

    @property
    def worst_token(self) -> tuple[float, float]:
        """Its own error, and its floor."""
        token = np.nan_to_num(self.own_ratios, nan=-1).argmax()
        return float(self.own[token]), float(self.own_floors[token])


def first_out_of_bounds(stages: list[StageErrors]) -> StageErrors | None:
    """The first stage whose own error is a defect; failing that, the first that is more than rounding."""
    limits = stage_limits(stages[0].precision)
    return next((s for limit in (limits.defect, limits.rounding) for s in stages if s.own_ratio > limit), None)


def differing_weights(ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray], precision: str) -> dict[str, float]:
    """The relative difference of each fingerprint that differs. Engines pad tables, so only shared rows count."""
    found = {}
    for name in ours.keys() & theirs.keys():
        one, other = (
            side[name][: min(len(ours[name]), len(theirs[name]))].astype(np.float64) for side in (ours, theirs)
        )
        difference = float(np.linalg.norm(one - other) / max(float(np.linalg.norm(one)), 1e-30))
        if not difference <= SAME_WEIGHTS[precision]:
            found[name] = difference
    return found


def sketch_gaps(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The relative distance of activations, from their sketches: a norm, then projections. NaN counts as infinite."""
    with np.errstate(all="ignore"):
        distance = np.linalg.norm(one[..., 1:].astype(np.float64) - other[..., 1:], axis=-1)
        gaps = np.where(distance == 0, 0, distance / other[..., 0])
    return np.nan_to_num(gaps, nan=np.inf, posinf=np.inf)
