"""Quantized weights, and dynamically quantized activations."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from numdrift.causes.case import Case, Fit
from numdrift.causes.edits import Edit, edit, with_edit
from numdrift.causes.noise import Noise, shared_direction
from numdrift.causes.screen import Screen
from numdrift.measure.errors import norms, unit
from numdrift.measure.verdict import largest, median
from numdrift.records.wording import count, size

USUAL_SCHEMES = ("int8/channel", "int8/tensor", "fp8/tensor")
SIGNED_SCHEMES = ("int4/32/signed", "int5/32/signed")  # GGUF's Q4_0 and Q5_0
RARE_SCHEMES = (
    *(f"int8/{scale}/{option}" for scale in ("channel", "tensor") for option in ("all", "full-range", "asymmetric")),
    *("int8/32", "int8/32/all", "int8/64", "int8/128", "fp8/channel", "fp8/tensor/unscaled", "fp8/tensor/all"),
    *(f"int{bits}/{scale}" for bits in (7, 6, 5, 4) for scale in ("channel", "tensor")),
    *("int4/32", "int4/64", "int4/128", *SIGNED_SCHEMES),
)
# What ONNX Runtime, PyTorch, llama.cpp and vLLM pair with quantized activations.
LINEAR_SCHEMES = (
    *(f"int8/{scale}{o}" for scale in ("channel", "tensor") for o in ("", "/reduced", "/full-range", "/asymmetric")),
    *("int7/channel/asymmetric", "int7/tensor/asymmetric", "int8/32", "fp8/tensor", "fp8/channel"),
    *SIGNED_SCHEMES,
)
TABLE_SCHEMES = ("int8/tensor/full-range", "int8/tensor/asymmetric", "int7/tensor/asymmetric", "int8/32")
INPUT_SCHEMES = ("uint8/text", "uint7/text", "int8/token", "int8/32", "fp8/text", "fp8/token")
OPTIONS = {"all": ", embeddings included", "asymmetric": " and a zero point", "reduced": " and half the range"}
MOST_TEXTS = 0.8
SHARED = 0.25  # unrelated errors align a little: up to 0.15 was seen, and 0.34 or more from real quantizers
WORTH_TRYING = 0.05
LARGEST_ERROR = 1.0  # beyond it the vectors have little to do with the model's
EXACT, FEWEST_EXACT = 0.05, 3  # of a text's error, and how many texts
SPREAD = 2.0  # between the engine's error and the replay's


def _scales(scheme: str) -> str:
    _, scale, *options = scheme.split("/")
    group = f"group of {scale}" if scale.isdigit() else scale
    scales = "no scale" if "unscaled" in options else f"one scale per {group}"
    return scales + OPTIONS.get("".join(options), "")


def quantized_weights(scheme: str, tables: str = "", inputs: str = "") -> Edit:
    action = f"quantizes its weights to {scheme.partition('/')[0]} with {_scales(scheme)}"
    action += ", and also its embeddings" if tables else ""
    action += f". It quantizes activations to {inputs.partition('/')[0]} with {_scales(inputs)}" if inputs else ""
    label, weights = f"has {scheme.partition('/')[0]} weights", f"{scheme}+{tables}" if tables else scheme
    return edit("quantization", action, label=label, weights=weights, linear_inputs=inputs)


def usual_schemes(screen: Screen) -> Iterator[Edit]:
    yield from map(quantized_weights, USUAL_SCHEMES)
    if screen.recipe.weights.count("/") == 1:  # the same scheme, applied to weights that were cast first
        yield from (quantized_weights(f"{screen.recipe.weights}/{dtype}") for dtype in ("float16", "bfloat16"))


def rare_schemes(screen: Screen) -> Iterator[Edit]:
    shortest = min(screen.rows, key=lambda row: screen.lengths[row])
    yield from screen.best(map(quantized_weights, RARE_SCHEMES), keep=2, rows=[shortest])


def dynamic_quantization(case: Case, fit: Fit) -> Noise | None:
    """One activation that rounds differently changes all later layers, so a replay matches only some texts exactly.

    No other fault gives such a match by chance. The other texts' errors must have the replay's direction and size.
    """
    judged = np.isfinite(fit.errors)
    if not judged.any() or len(fit.failing) < MOST_TEXTS * judged.sum() or median(fit.errors) > LARGEST_ERROR:
        return None
    chosen = _best_scheme(case, fit, sorted(case.used, key=lambda row: case.lengths[row])[:4])
    rows = case.distinct(row for row in case.sample(fit.errors) if case.held_out[row])
    if chosen is None or not rows:
        return None
    hypothesis = with_edit(fit.hypothesis, chosen)
    shared = shared_direction(case, fit, rows, case.replay(hypothesis, rows))
    if not shared > WORTH_TRYING or (replayed := case.replay(hypothesis, case.rows)) is None:
        return None
    sizes = norms(case.directions(replayed) - case.directions(fit.vectors))
    if not 1 / SPREAD < median(fit.errors) / median(sizes) < SPREAD:
        return None
    allowed = SPREAD * np.fmax(sizes, median(sizes))
    noisy = replace(fit, floor=np.hypot(fit.floor, allowed / fit.limits.rounding))
    is_exact = case.held_out & (case.misfit(replayed, case.rows) < EXACT * fit.errors)
    exact = len(case.distinct(np.flatnonzero(is_exact)))
    if exact >= FEWEST_EXACT:
        held_out = len(case.distinct(np.flatnonzero(case.held_out)))
        after, before = largest(case.misfit(replayed, case.rows)[is_exact]), largest(fit.errors[is_exact])
        proof = (
            f"With this emulated in the Hugging Face model, outputs match on {exact} of"
            f" {count(held_out, 'held-out text')} (largest relative error {size(after)}, down from"
            f" {size(before)})."
        )
        if (case.held_out & ~is_exact).any():
            proof += (
                " The others need not match, since one activation that rounds differently changes all later layers."
            )
        return Noise("quantization", chosen.action, proof, "confirmed", noisy)
    if not shared > SHARED:
        return None
    weights = quantized_weights(dict(chosen.changes)["weights"].partition("+")[0])
    proof = (
        f"Its relative error is typically {size(median(fit.errors))}. An emulation that {weights.action} gives"
        f" {size(median(sizes))} in a similar direction (cosine {shared:.2f} on held-out texts). Outputs do not match"
        " exactly, so the details of the scheme may differ."
    )
    return Noise("quantization", "appears to be quantized", proof, "suspected", noisy)


def _best_scheme(case: Case, fit: Fit, rows: list[int]) -> Edit | None:
    """The weights' errors add up, so linear layers and embeddings are chosen apart, by direction."""
    exact = case.directions(fit.vectors[rows])
    seen = unit(unit(case.vectors[rows]) - exact)

    def errors(edits: Sequence[Edit]) -> list[np.ndarray]:
        replays = case.replay_all([with_edit(fit.hypothesis, item) for item in edits], rows)
        return [np.zeros_like(exact) if vectors is None else case.directions(vectors) - exact for vectors in replays]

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
