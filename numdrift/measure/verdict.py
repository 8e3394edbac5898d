"""The one rule that turns an error into a verdict. See docs/benchmarks.md#calibration for the limits."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from numdrift.records.results import Verdict


@dataclass(frozen=True)
class Limits:
    rounding: float  # a ratio up to this is rounding
    defect: float  # above this it is a defect; between the two, inconclusive


def limits_of(precision: str) -> Limits:
    # Half-precision error comes from storing values, which all engines do alike. Float32 error comes from the
    # order of sums and from approximate exp and erf, in which healthy libraries differ more.
    return Limits(4.0, 10.0) if precision == "float32" else Limits(2.0, 3.0)


def judge(
    ratio: float,
    limits: Limits,
    *,
    error: float = math.nan,
    tolerance: float | None = None,
    quantized: bool = False,
    broken: bool = False,
    same_bits: bool = False,
    complete: bool = True,
    exact: bool = False,
) -> Verdict:
    """`ratio` is the worst error over its floor, and NaN where no floor is known.

    A user's `tolerance` bounds the `error` itself, in place of the floor. `broken` outputs hold NaN or have the wrong
    shape. `complete` is false if some outputs could not be judged, which then cannot pass. With `exact`, only the same
    bits pass.
    """
    if broken:
        return "defect"
    if same_bits:
        return "identical"
    if exact:
        return "defect"
    if tolerance and not math.isnan(error):
        return "rounding" if error <= tolerance else "defect"
    if ratio <= limits.rounding and complete:
        return "rounding"
    if ratio > limits.defect and not quantized:  # a quantized model's loss is the user's choice
        return "defect"
    return "inconclusive"


def largest(values: np.ndarray) -> float:
    """The largest value that is not NaN; NaN if there is none."""
    return float(np.fmax.reduce(values, initial=np.nan))


def median(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return float(np.median(finite)) if len(finite) else np.nan
