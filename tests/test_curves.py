import numpy as np
import pytest

from numdrift.measure.curves import Curve
from numdrift.measure.errors import unit
from numdrift.measure.verdict import limits_of

RANDOM = np.random.default_rng(0)
TRUTH = unit(RANDOM.normal(size=(3, 256)))
NOISE = unit(RANDOM.normal(size=(6, 3, 256))) * 1e-3


def curve(sizes, patterns=range(5), factor="slot", constant=0):
    vectors = np.stack([TRUTH + size * NOISE[pattern] + constant * NOISE[5] for size, pattern in zip(sizes, patterns)])
    return Curve(factor, [1, 2, 4, 8, 16], vectors, TRUTH, np.full(3, 1e-3), limits_of("float16"))


@pytest.mark.parametrize(
    ("case", "name", "verdict"),
    [
        (curve([1] * 5, [0] * 5), "bit-identical", "identical"),
        (curve([1] * 5), "flat", "rounding"),
        (curve([9] * 5), "flat", "defect"),
        (curve([1] * 5, [0, 1, 1, 2, 2]), "stepped", "rounding"),
        (curve([1, 1, 1, 30, 30]), "stepped", "defect"),
        (curve([1, 2, 4, 8, 16]), "growing", "defect"),
        (curve([1, 2, 4, 8, 16], constant=300), "growing", "defect"),
        (curve([9] * 5, factor="neighbours"), "neighbour-dependent", "defect"),
        (curve([1] * 5, factor="neighbours"), "flat", "rounding"),
        (curve([1] * 5, factor="repetition"), "unrepeatable", "rounding"),
    ],
)
def test_curves_are_named(case, name, verdict):
    assert (case.name(), case.verdict) == (name, verdict)


def test_movement_that_a_repeat_shows_too_is_not_blamed_on_the_factor():
    assert curve([9] * 5, factor="neighbours").name(curve([9] * 5, factor="repetition")) == "unrepeatable"
