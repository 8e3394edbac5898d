"""Two engines in one half precision round a wider checkpoint's weights alike, so that part does not set them apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FEWEST_VALUES = 64  # fewer may follow the weights' effect by chance


class Outputs(NamedTuple):
    """The same numbers from an engine and from three runs of the reference."""

    engine: np.ndarray
    exact: np.ndarray
    with_rounded_weights: np.ndarray  # otherwise in float64
    in_dtype: np.ndarray


def unshared_part(sides: Sequence[Outputs]) -> float:
    """The factor, at most 1, by which the floor between the sides shrinks.

    An engine may keep some or all tensors wide, as under autocast. So only as much of the weights' effect is taken
    out as every side is seen to have.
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
