"""What saving loses: outputs that were stored in half precision, or written with few digits."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np

from numdrift.measure.errors import by_blocks, is_broken, norms

MANTISSA_BITS = {"float16": 10, "bfloat16": 7}
# By how vectors were stored, the narrowest float that their decimals may have passed through.
DECIMAL_CARRIERS: dict[str, type[np.floating]] = {
    "text": np.float32,
    "float64": np.float32,
    "float32": np.float32,
    "float16": np.float16,
}
ROWS_TO_COUNT_DIGITS = 64
LOG_CHANCE_OF_A_FIT = -20
FEWEST_FOR_A_FORMAT = 8  # distinct values; fewer may be round by chance


class NumberFormat(NamedTuple):
    """At most one field is set. None is for numbers as fine as float32."""

    half: str = ""  # "float16" or "bfloat16"
    places: int = 0  # behind the decimal point
    digits: int = 0  # significant ones

    @property
    def bits(self) -> int:
        """The significant ones of the binary float."""
        return MANTISSA_BITS.get(self.half, 23) + 1

    def steps(self, magnitudes: np.ndarray) -> np.ndarray:
        """The distance between two numbers of each size; 0 where the format loses nothing."""
        if self.half:
            return _binary_spacing(MANTISSA_BITS[self.half], magnitudes)
        if self.places:
            return _spacing_of_places(self.places, magnitudes)
        return _spacing_of_digits(self.digits, magnitudes) if self.digits else np.zeros(len(magnitudes))


def format_of(values: np.ndarray, dtype: str | None = None) -> NumberFormat:
    """The coarsest that single numbers fit, such as scores or logprobs. Too few of them can only bear out a `dtype`."""
    seen = np.unique(values[np.isfinite(values)]).astype(np.float64)
    has_enough = len(seen) >= FEWEST_FOR_A_FORMAT
    fractions = np.frexp(seen.astype(np.float32))[0].astype(np.float64)
    for half in (NumberFormat("bfloat16"), NumberFormat("float16")):
        scaled = np.ldexp(fractions, half.bits)
        if (has_enough or half.half == dtype) and np.array_equal(scaled, scaled.round()):
            return half
    if not has_enough:
        return NumberFormat()

    def are_round(numbers: np.ndarray, places: int, digits: int) -> bool:
        """But for the float32 that a decimal may have passed through."""
        return np.allclose(numbers.round(places), numbers, rtol=min(2.0**-23, 10.0**-digits / 200), atol=0)

    magnitudes = np.abs(seen[seen != 0])
    mantissas = magnitudes / 10.0 ** np.floor(np.log10(magnitudes))
    fitting = [NumberFormat(places=places) for places in range(2, 9) if are_round(seen, places, places)]
    fitting += [NumberFormat(digits=digits) for digits in range(3, 8) if are_round(mantissas, digits - 1, digits)]
    unrounded = magnitudes * (1 - 1e-6)  # a score of 1 may have been rounded up, so it shows no wider step
    return max(fitting, key=lambda decimal: decimal.steps(unrounded).mean(), default=NumberFormat())


def saving_error(logprobs: np.ndarray) -> np.ndarray:
    """The mean loss of each: a quarter of the step between two numbers of their format."""
    usable = np.isfinite(logprobs) & (logprobs != 0)
    lost = np.zeros(len(logprobs))
    stored = format_of(logprobs[usable])
    if stored.places:  # a 0 has been rounded too
        usable[:] = True
    lost[usable] = stored.steps(np.abs(logprobs[usable])) / 4
    return lost


def storage_error(vectors: np.ndarray, stored_as: str) -> np.ndarray:
    """By row, the relative error that saving alone adds: a narrow float type, few decimal digits, or both."""
    spacings = [functools.partial(_binary_spacing, MANTISSA_BITS[stored_as])] if stored_as in MANTISSA_BITS else []
    if stored_as in DECIMAL_CARRIERS and (decimal := _decimal_spacing(vectors, DECIMAL_CARRIERS[stored_as])):
        spacings.append(decimal)
    if not spacings:
        return np.zeros(len(vectors))

    @by_blocks
    def added(rows: np.ndarray) -> np.ndarray:
        magnitudes = _magnitudes(rows)
        with np.errstate(all="ignore"):
            lost = np.sqrt(sum(norms(spacing(magnitudes)) ** 2 for spacing in spacings) / 12)
            return np.nan_to_num(lost / norms(magnitudes), posinf=0)

    return added(vectors)


def _magnitudes(vectors: np.ndarray) -> np.ndarray:
    return np.maximum(np.abs(np.nan_to_num(vectors.astype(np.float64), nan=0, posinf=0, neginf=0)), 1e-300)


def _binary_spacing(bits: int, magnitudes: np.ndarray) -> np.ndarray:
    return 2.0 ** (np.floor(np.log2(magnitudes)) - bits)


def _spacing_of_places(places: int, magnitudes: np.ndarray) -> np.ndarray:
    return np.full(magnitudes.shape, 10.0**-places)


def _spacing_of_digits(digits: int, magnitudes: np.ndarray) -> np.ndarray:
    return np.maximum(10.0 ** np.floor(np.log10(magnitudes)), 1e-30) * 10.0 ** (1 - digits)


def _decimal_spacing(vectors: np.ndarray, carrier: type[np.floating]) -> functools.partial[np.ndarray] | None:
    """The coarsest way of writing numbers that `vectors` fit: to so many places, or so many significant digits.

    Unlike `format_of`, it has thousands of values, and so can see decimals that were afterwards rounded to float16.
    """
    whole = np.flatnonzero(~is_broken(vectors))
    sample = np.unique(_magnitudes(vectors[whole[:: len(whole) // ROWS_TO_COUNT_DIGITS + 1]]))
    sample = sample[(sample > 1e-300) & (sample < np.finfo(carrier).max / 2)]
    if not len(sample):
        return None
    # A decimal that has passed through a binary float is off by up to that float's own spacing.
    blur = np.spacing(sample.astype(carrier)).astype(np.float64)
    for digits, spacing in itertools.product(range(2, 9), (_spacing_of_places, _spacing_of_digits)):
        step = spacing(digits, sample)
        miss = np.abs(sample / step - np.round(sample / step))
        # Where the float is the coarser of the two, any value fits, and that shows nothing.
        log_chance = np.log10(np.minimum(3 * blur / step, 1)).sum()
        if miss.max() < 1e-4 or ((miss <= blur / step).all() and log_chance < LOG_CHANCE_OF_A_FIT):
            return functools.partial(spacing, digits)
    return None
