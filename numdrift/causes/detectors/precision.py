"""A lower dtype than stated, and quantized activations. An emulation matches their size, but not their exact values."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from numdrift.causes.families.quantization import SIGNED_SCHEMES, quantized_weights
from numdrift.measure.errors import FLOAT16_MAX, norms, unit
from numdrift.measure.floor import recipe_floor
from numdrift.measure.storage import storage_error
from numdrift.measure.verdict import largest, limits_of, median
from numdrift.method.case import Case
from numdrift.method.edits import Edit, edit, with_edit
from numdrift.method.fit import Fit, Noise, fit, fit_in
from numdrift.outputs.embeddings import LARGEST_ROUNDING, Directions
from numdrift.records.results import Evidence
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import count, listing, size

SHARING_TEXTS = 0.85
FEWEST_SHARING = 6
# Mean cosines between the engine's error and a replay's. Unrelated errors align a little: up to 0.15 was seen, and
# 0.34 or more from real quantizers.
SHARED_ROUNDING = 0.2
SHARED_PLACE = 0.1
SHARED_QUANTIZATION = 0.25
WORTH_TRYING = 0.05
LEAST_SIZE = 0.4  # of the replay's error; an engine that rounds as the replay does cannot do much better
MORE_COMMON = 0.1
PLACES = {
    "activation": say("around its activation function"),
    "attention": say("in attention"),
    "linear": say("in linear layers"),
}
# What ONNX Runtime, PyTorch, llama.cpp and vLLM pair with quantized activations.
LINEAR_SCHEMES = (
    *(f"int8/{scale}{o}" for scale in ("channel", "tensor") for o in ("", "/reduced", "/full-range", "/asymmetric")),
    *("int7/channel/asymmetric", "int7/tensor/asymmetric", "int8/32", "fp8/tensor", "fp8/channel"),
    *SIGNED_SCHEMES,
)
TABLE_SCHEMES = ("int8/tensor/full-range", "int8/tensor/asymmetric", "int7/tensor/asymmetric", "int8/32")
INPUT_SCHEMES = ("uint8/text", "uint7/text", "int8/token", "int8/32", "fp8/text", "fp8/token")
MOST_FAILING = 0.8
LARGEST_ERROR = 1.0  # beyond it the vectors have little to do with the model's
EXACT = 0.05  # of a text's error
FEWEST_EXACT = 3
SPREAD = 2.0  # between the engine's error and the replay's


def _shared_direction(output: Directions, found: Fit, rows: Sequence[int], replayed: np.ndarray | None) -> float:
    """The mean cosine between the engine's error and a replay's, or 0 unless nearly every text shares it.

    What all texts have in common is taken out first, since any two systematic errors can align by chance. So is
    each text's own direction, since any large error makes texts more alike.
    """
    if replayed is None or len(output.distinct(rows)) < FEWEST_SHARING:
        return 0.0
    exact = output.directions(found.expected[rows])
    errors = (unit(output.values[rows]) - exact, output.directions(replayed) - exact)
    apart = np.nan_to_num(unit(exact - exact.mean(0)))
    centred = (error - error.mean(0) for error in errors)
    own, other = (unit(error - (error * apart).sum(1, keepdims=True) * apart) for error in centred)
    shared = np.nan_to_num((own * other).sum(1))
    return float(shared.mean()) if (shared > 0).mean() > SHARING_TEXTS else 0.0


def common_share(errors: np.ndarray) -> float:
    """The mean cosine between two texts' errors, which is 0 for independent ones however few they are."""
    errors = np.nan_to_num(unit(errors))
    return float((np.sum(errors.sum(0) ** 2) - np.sum(errors**2)) / max(len(errors) * (len(errors) - 1), 1))


def _rounding(found: Fit, action: Sentence, proof: Sentence, evidence: Evidence | None) -> Fit:
    return replace(found, noise=Noise("precision", action, proof, evidence))


def lower_precision(case: Case[Directions], found: Fit) -> Fit | None:
    """In the output, throughout, or in a few places."""
    output, (stated,) = case.output, case.output.precisions
    if not np.isfinite(found.errors[output.judged]).all():
        return None
    stored_in = _dtype_of_values(output.values[output.judged])
    if stored_in and stored_in != stated:
        floor = np.hypot(fit_in(stated, output, found.hypothesis).floor.each, storage_error(output.values, stored_in))
        rounded = found.with_floor(floor, stored_in)
        if not len(rounded.failing):
            proof = say(
                "Every value is exactly representable in {}, and that rounding explains the whole error"
                " (typically {}).",
                Public(stored_in),
                size(median(found.errors)),
            )
            return _rounding(rounded, say("rounds its output to {}", Public(stored_in)), proof, "confirmed")
    throughout = _throughout(output, found, stored_in)
    return throughout if throughout and throughout.has_sound_floor else _in_places(output, found) or throughout


def _dtype_of_values(values: np.ndarray) -> str | None:
    if not (values.astype(np.float32).view(np.uint32) & 0xFFFF).any():
        return "bfloat16"
    is_float16 = np.abs(values).max() < FLOAT16_MAX and np.array_equal(values.astype(np.float16), values)
    return "float16" if is_float16 else None


def _within(output: Directions, found: Fit, floor: np.ndarray, dtype: str) -> list[int]:
    """Sample rows, without those that have a further fault."""
    return [row for row in output.sample(found.errors) if found.errors[row] <= limits_of(dtype).defect * floor[row]]


def _throughout(output: Directions, found: Fit, stored_in: str | None) -> Fit | None:
    dtype = found.precision
    if dtype in output.precisions or median(found.ratios) > found.limits.rounding:
        return None
    # Weights, and the first operations on them, round alike in every implementation.
    rows = _within(output, found, found.floor.each, dtype)
    replayed = output.replay(found.hypothesis, rows, dtype) if rows else None
    shared = _shared_direction(output, found, rows, replayed)
    action = say("computes in float16 or TF32") if dtype == "float16" else say("computes in {}", Public(dtype))
    proof = say(
        "Its relative error is typically {}, and {} rounding explains about {}.",
        size(median(found.errors)),
        Public(dtype),
        size(median(found.floor.each)),
    )
    if shared > SHARED_ROUNDING:
        proof += say(
            " The Hugging Face model run in {} errs in the same direction (cosine {:.2f}).", Public(dtype), shared
        )
        return _rounding(found, action, proof, "confirmed")
    if stored_in == dtype:
        proof += say(" Every value is exactly representable in {}.", Public(dtype))
        return _rounding(found, action, proof, "confirmed")
    # Rounding float32 weights would give a shared direction, so for such a model its absence rules this out.
    has_its_size = not len(found.failing) and median(found.ratios) > LEAST_SIZE
    if replayed is None or output.facts["stored_dtype"] == "float32" or not has_its_size:
        return _rounding(found, action, proof, None)
    exact = output.directions(found.expected[rows])
    own, expected = (common_share(each - exact) for each in (unit(output.values[rows]), output.directions(replayed)))
    proof += say(" Only the size could be checked, because this model's weights are already stored in low precision.")
    return _rounding(found, action, proof, "suspected" if own < expected + MORE_COMMON else None)


def _in_places(output: Directions, found: Fit) -> Fit | None:
    """A float32 engine may still keep a look-up table or attention's inputs in half precision."""
    if output.precisions != ("float32",):
        return None
    for dtype, largest_error in LARGEST_ROUNDING.items():
        if median(found.errors) < largest_error:
            whole = fit_in(dtype, output, found.hypothesis)
            rows = _within(output, found, whole.floor.each, dtype)
            if rows and median(whole.ratios) <= whole.limits.rounding:
                return _rounded_places(output, found, dtype, rows)
    return None


def _rounded_places(output: Directions, found: Fit, dtype: str, rows: list[int]) -> Fit | None:
    def rounded_in(*places: str) -> Edit:
        action = say("rounds to {} {}", Public(dtype), listing([PLACES[place] for place in places]))
        return edit("precision", action, slot="places", rounded_in=places, rounded_to=dtype)

    def replay(*places: str) -> np.ndarray | None:
        return output.replay(with_edit(found.hypothesis, rounded_in(*places)), rows)

    places = [place for place in PLACES if _shared_direction(output, found, rows, replay(place)) > SHARED_PLACE]
    if not places or (replayed := replay(*places)) is None:
        return None
    sizes = norms(output.directions(replayed) - output.directions(found.expected[rows]))
    rounded = found.with_floor(np.hypot(recipe_floor(rows, sizes, output.lengths, dtype), output.storage_error), dtype)
    shared, action = _shared_direction(output, found, rows, replayed), rounded_in(*places).action
    proof = say(
        "The remaining relative error is typically {}. The same rounding, emulated in the Hugging Face model, gives {}"
        " in a similar direction (cosine {:.2f}).",
        size(median(found.errors)),
        size(median(sizes)),
        shared,
    )
    if shared > SHARED_ROUNDING and LEAST_SIZE < median(rounded.ratios) <= rounded.limits.rounding:
        return _rounding(rounded, action, proof, "confirmed")
    return _rounding(rounded, action, proof, "suspected") if shared > SHARED_PLACE else None


def quantized_activations(case: Case[Directions], found: Fit) -> Fit | None:
    """With the edits so far, or in place of them."""
    output = case.output
    if found.noise and found.has_sound_floor:
        return None
    others = tuple(item for item in found.hypothesis if item.slot != "quantization")
    suspected = None
    for hypothesis in dict.fromkeys([others, ()]):
        noisy = _quantized(case, fit_in(output.precisions[0], output, hypothesis))
        if noisy and noisy.has_sound_floor:
            return noisy
        suspected = suspected or noisy
    # Weights alone that reproduce some texts are better evidence than a direction.
    is_by_weights = others != found.hypothesis and median(fit(output, found.hypothesis).ratios) < 1
    return None if is_by_weights else suspected


def _quantized(case: Case[Directions], found: Fit) -> Fit | None:
    """One activation that rounds differently changes all later layers, so a replay matches only some texts exactly.

    No other fault gives such a match by chance. The other texts' errors must have the replay's direction and size.
    """
    output, held_out, judged = case.output, case.held_out, np.isfinite(found.errors)
    if not judged.any() or len(found.failing) < MOST_FAILING * judged.sum() or median(found.errors) > LARGEST_ERROR:
        return None
    chosen = _best_scheme(output, found, sorted(case.used, key=output.lengths.__getitem__)[:4])
    rows = output.distinct(row for row in output.sample(found.errors) if held_out[row]).tolist()
    if chosen is None or not rows:
        return None
    hypothesis = with_edit(found.hypothesis, chosen)
    shared = _shared_direction(output, found, rows, output.replay(hypothesis, rows))
    if not shared > WORTH_TRYING or (replayed := output.replay(hypothesis, output.rows)) is None:
        return None
    sizes = norms(output.directions(replayed) - output.directions(found.expected))
    if not 1 / SPREAD < median(found.errors) / median(sizes) < SPREAD:
        return None
    allowed = SPREAD * np.fmax(sizes, median(sizes))
    noisy = found.with_floor(np.hypot(found.floor.each, allowed / found.limits.rounding), found.precision)
    left = output.errors(replayed, output.entries)
    is_exact = held_out & (left < EXACT * found.errors)
    if (exact := len(output.distinct(np.flatnonzero(is_exact)))) >= FEWEST_EXACT:
        proof = say(
            "With this emulated in the Hugging Face model, outputs match on {exact} of {held_out} (largest relative"
            " error {after}, down from {before}).",
            exact=exact,
            held_out=count(len(output.distinct(np.flatnonzero(held_out))), "held-out text"),
            after=size(largest(left[is_exact])),
            before=size(largest(found.errors[is_exact])),
        )
        if (held_out & ~is_exact).any():
            proof += say(
                " The others need not match, since one activation that rounds differently changes all later layers."
            )
        return replace(noisy, noise=Noise("quantization", chosen.action, proof, "confirmed"))
    if not shared > SHARED_QUANTIZATION:
        return None
    proof = say(
        "Its relative error is typically {error}. An emulation that {action} gives {emulated} in a similar direction"
        " (cosine {shared:.2f} on held-out texts). Outputs do not match exactly, so the details of the scheme may"
        " differ.",
        error=size(median(found.errors)),
        action=quantized_weights(dict(chosen.changes)["weights"].partition("+")[0]).action,
        emulated=size(median(sizes)),
        shared=shared,
    )
    return replace(noisy, noise=Noise("quantization", say("appears to be quantized"), proof, "suspected"))


def _best_scheme(output: Directions, found: Fit, rows: list[int]) -> Edit | None:
    """The weights' errors add up, so linear layers and embeddings are chosen apart, by direction."""
    exact = output.directions(found.expected[rows])
    seen = unit(unit(output.values[rows]) - exact)

    def errors(edits: Sequence[Edit]) -> list[np.ndarray]:
        replays = (output.replay(with_edit(found.hypothesis, item), rows) for item in edits)
        return [np.zeros_like(exact) if each is None else output.directions(each) - exact for each in replays]

    def alignment(error: np.ndarray) -> float:
        return float(np.nan_to_num((unit(error) * seen).sum(1)).mean())

    linear = dict(zip(LINEAR_SCHEMES, errors([quantized_weights(scheme) for scheme in LINEAR_SCHEMES])))
    best = sorted(linear, key=lambda scheme: -alignment(linear[scheme]))[:2]
    with_tables = dict(zip(TABLE_SCHEMES, errors([quantized_weights(best[0], tables) for tables in TABLE_SCHEMES])))
    tables = max(with_tables, key=lambda name: alignment(with_tables[name] - linear[best[0]]))
    if max(alignment(linear[best[0]]), alignment(with_tables[tables])) < WORTH_TRYING:
        return None
    edits = [quantized_weights(*parts) for parts in itertools.product(best, ("", tables), ("", *INPUT_SCHEMES))]
    return max(zip(edits, errors(edits)), key=lambda item: alignment(item[1]))[0]
