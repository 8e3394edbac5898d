"""A lower dtype than stated: in the output, throughout, or in a few places."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from numdrift.causes.case import LARGEST_ROUNDING, Case, Fit
from numdrift.causes.edits import edit, with_edit
from numdrift.causes.noise import Noise, common_share, shared_direction
from numdrift.measure.errors import FLOAT16_MAX, norms, storage_error, unit
from numdrift.measure.floor import recipe_floor
from numdrift.measure.verdict import limits_of, median
from numdrift.records.wording import listing, size

SHARED_ROUNDING, SHARED_PLACE = 0.2, 0.1
LEAST_SIZE = 0.4  # of the replay's error; an engine that rounds as the replay does cannot do much better
MORE_COMMON = 0.1
PLACES = {"activation": "around its activation function", "attention": "in attention", "linear": "in linear layers"}


def lower_precision(case: Case, fit: Fit) -> Noise | None:
    output_dtype = _dtype_of_values(case.vectors[case.judged])
    if output_dtype and output_dtype != case.precision:
        floor = np.hypot(
            case.floor(fit.hypothesis, case.precision, fit.errors), storage_error(case.vectors, output_dtype)
        )
        rounded = replace(fit, floor=floor, precision=output_dtype)
        if not len(rounded.failing):
            proof = (
                f"Every value is exactly representable in {output_dtype}, and that rounding explains the whole error"
                f" (typically {size(median(fit.errors))})."
            )
            return Noise("precision", f"rounds its output to {output_dtype}", proof, "confirmed", rounded)
    throughout = _throughout(case, fit, output_dtype)
    return throughout if throughout and throughout.proven else _in_places(case, fit) or throughout


def _dtype_of_values(values: np.ndarray) -> str | None:
    is_exact = {
        "bfloat16": not (values.astype(np.float32).view(np.uint32) & 0xFFFF).any(),
        "float16": np.abs(values).max() < FLOAT16_MAX and np.array_equal(values.astype(np.float16), values),
    }
    return next((name for name, exact in is_exact.items() if exact), None)


def _within(case: Case, fit: Fit, floor: np.ndarray, dtype: str) -> list[int]:
    """Sample rows, without those that have a further fault."""
    return [row for row in case.sample(fit.errors) if fit.errors[row] <= limits_of(dtype).defect * floor[row]]


def _throughout(case: Case, fit: Fit, output_dtype: str | None) -> Noise | None:
    if fit.precision == case.precision or median(fit.ratios) > fit.limits.rounding:
        return None
    # Weights, and the first operations on them, round alike in every implementation.
    rows = _within(case, fit, fit.floor, fit.precision)
    replayed = case.replay(fit.hypothesis, rows, fit.precision) if rows else None
    shared = shared_direction(case, fit, rows, replayed)
    action = f"computes in {'float16 or TF32' if fit.precision == 'float16' else fit.precision}"
    proof = (
        f"Its relative error is typically {size(median(fit.errors))}, and {fit.precision} rounding explains about"
        f" {size(median(fit.floor))}."
    )
    if shared > SHARED_ROUNDING:
        proof += f" The Hugging Face model run in {fit.precision} errs in the same direction (cosine {shared:.2f})."
        return Noise("precision", action, proof, "confirmed", fit)
    if output_dtype == fit.precision:
        proof += f" Every value is exactly representable in {output_dtype}."
        return Noise("precision", action, proof, "confirmed", fit)
    # Rounding float32 weights would give a shared direction, so for such a model its absence rules this out.
    has_its_size = not len(fit.failing) and median(fit.ratios) > LEAST_SIZE
    if replayed is None or case.facts["stored_dtype"] == "float32" or not has_its_size:
        return Noise("precision", action, proof, None, fit)
    exact = case.directions(fit.vectors[rows])
    own, expected = (common_share(v - exact) for v in (unit(case.vectors[rows]), case.directions(replayed)))
    proof += " Only the size could be checked, because this model's weights are already stored in low precision."
    return Noise("precision", action, proof, "suspected" if own < expected + MORE_COMMON else None, fit)


def _in_places(case: Case, fit: Fit) -> Noise | None:
    """A float32 engine may still keep a look-up table or attention's inputs in half precision."""
    for dtype, largest in LARGEST_ROUNDING.items() if case.precision == "float32" else ():
        if median(fit.errors) < largest:
            whole = case.floor(fit.hypothesis, dtype, fit.errors)
            if median(fit.errors / whole) <= limits_of(dtype).rounding and (rows := _within(case, fit, whole, dtype)):
                return _rounded_places(case, fit, dtype, rows)
    return None


def _rounded_places(case: Case, fit: Fit, dtype: str, rows: list[int]) -> Noise | None:
    def replay(*places: str) -> np.ndarray | None:
        rounding = edit("precision", "", slot="places", rounded_in=places, rounded_to=dtype)
        return case.replay(with_edit(fit.hypothesis, rounding), rows)

    places = [place for place in PLACES if shared_direction(case, fit, rows, replay(place)) > SHARED_PLACE]
    if not places or (replayed := replay(*places)) is None:
        return None
    sizes = norms(case.directions(replayed) - case.directions(fit.vectors[rows]))
    floor = np.hypot(recipe_floor(rows, sizes, case.lengths, dtype), case.storage_error)
    rounded = replace(fit, floor=floor, precision=dtype)
    shared, ratio = shared_direction(case, fit, rows, replayed), median(rounded.ratios)
    proof = (
        f"The remaining relative error is typically {size(median(fit.errors))}. The same rounding, emulated in the"
        f" Hugging Face model, gives {size(median(sizes))} in a similar direction (cosine {shared:.2f})."
    )
    action = f"rounds to {dtype} {listing([PLACES[place] for place in places])}"
    if shared > SHARED_ROUNDING and LEAST_SIZE < ratio <= rounded.limits.rounding:
        return Noise("precision", action, proof, "confirmed", rounded)
    return Noise("precision", action, proof, "suspected", rounded) if shared > SHARED_PLACE else None
