"""Weights that are rounded to a lower dtype, or quantized by rounding to nearest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from numdrift.causes.families.weights import HALF_DTYPES
from numdrift.method.case import Screen
from numdrift.method.edits import Edit, edit
from numdrift.outputs.model import ModelOutput
from numdrift.records.sentences import Public, Sentence, say

USUAL_SCHEMES = ("int8/channel", "int8/tensor", "fp8/tensor")
COMMON_SCHEMES = ("fp8/channel", "int8/32", "int4/32", "int4/128")
SIGNED_SCHEMES = ("int4/32/signed", "int5/32/signed")  # GGUF's Q4_0 and Q5_0
RARE_SCHEMES = (
    *(f"int8/{scale}/{option}" for scale in ("channel", "tensor") for option in ("all", "full-range", "asymmetric")),
    *("int8/32/all", "int8/64", "int8/128", "fp8/tensor/unscaled", "fp8/tensor/all"),
    *(f"int{bits}/{scale}" for bits in (7, 6, 5, 4) for scale in ("channel", "tensor")),
    *("int4/64", *SIGNED_SCHEMES),
)
OPTIONS = {"all": ", embeddings included", "asymmetric": " and a zero point", "reduced": " and half the range"}


def _in_words(scheme: str) -> Sentence:
    dtype, scale, *options = scheme.split("/")
    group = f"group of {scale}" if scale.isdigit() else scale
    scales = say("no scale") if "unscaled" in options else say("one scale per {}", Public(group))
    return say("{} with {}{}", Public(dtype), scales, Public(OPTIONS.get("".join(options), "")))


def quantized_weights(scheme: str, tables: str = "", inputs: str = "") -> Edit:
    action = say("quantizes its weights to {}", _in_words(scheme))
    if tables:
        action += say(", and also its embeddings")
    if inputs:
        action += say(". It quantizes activations to {}", _in_words(inputs))
    label, weights = say("has {} weights", Public(scheme.partition("/")[0])), f"{scheme}+{tables}" if tables else scheme
    return edit("quantization", action, label=label, weights=weights, linear_inputs=inputs)


def quantized_after_loading(scheme: str, loaded: str) -> Edit:
    """`loaded` is how the engine rounds its weights as it loads them. Those that it does not quantize stay so."""
    item = quantized_weights(scheme)
    if not loaded:
        return item
    return replace(item, changes=quantized_weights(f"{scheme}/{loaded.partition('/')[0]}", tables=loaded).changes)


def rounded_weights(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    if screen.output.precisions[0] == "float32":
        for dtype in HALF_DTYPES:
            yield edit("precision", say("rounds its weights to {}", Public(dtype)), slot="quantization", weights=dtype)


def usual_schemes(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    loaded, found = screen.output.recipe.weights, screen.output.recipe_under(screen.hypothesis).weights
    yield from (quantized_after_loading(scheme, loaded) for scheme in USUAL_SCHEMES)
    if found != loaded and found.count("/") == 1:  # the same scheme, applied to weights that were cast first
        yield from (quantized_weights(f"{found}/{dtype}") for dtype in HALF_DTYPES)


def other_schemes(schemes: tuple[str, ...], screen: Screen[ModelOutput]) -> Iterator[Edit]:
    shortest = screen.output.shortest_of(screen.rows, screen.hypothesis)
    edits = (quantized_after_loading(scheme, screen.output.recipe.weights) for scheme in schemes)
    yield from screen.best(edits, keep=2, rows=[shortest])
