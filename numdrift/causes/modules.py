"""Hypotheses from the model's modules and tensors: each skipped, applied twice, or left as it was initialized."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial

from numdrift.causes.config import Editable
from numdrift.causes.edits import Edit, edit

MOST_TENSORS = 400
RUN_ONCE = "Make the engine run this module exactly once. Try another release, and report it to the engine's authors."


def short(pattern: str) -> str:
    return pattern.rpartition("*.")[2]


def named(pattern: str) -> str:
    """`layers.*.mlp` as a reader would say it."""
    return f"`{short(pattern)}` in every layer" if "*" in pattern else f"`{pattern}`"


def in_every_layer(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


def skipped_or_repeated(model: Editable) -> Iterator[Edit]:
    for pattern, kind in model["modules"].items():
        name, brief = named(pattern), short(pattern)
        about = partial(edit, "routing" if "expert" in brief else "missing-module", slot=pattern, names=(brief,))
        skipping = partial(about, f"skips {name}", label=f"skips {brief}", remedy=RUN_ONCE)
        doubling = partial(about, f"applies {name} twice", label=f"{brief} twice", remedy=RUN_ONCE)
        if kind == "norm":
            yield from (skipping(skipped=pattern), doubling(repeated=pattern))
        elif kind == "block" and "*" in pattern:  # its output is added to something
            yield from (skipping(scaled=(pattern, 0)), doubling(scaled=(pattern, 2)))


def _unloaded(pattern: str) -> Edit:
    action, brief = f"does not load the tensor {named(pattern)}", short(pattern)
    return edit("weights", action, label=f"{brief} not loaded", slot=pattern, names=(brief,), unloaded=pattern)


def unloaded_vectors(tensors: dict[str, int], each_alone: bool = False) -> Iterator[Edit]:
    """Biases, norm weights and the like: a model still gives plausible output without them."""
    vectors = [name for name, dimensions in tensors.items() if dimensions == 1]
    yield from map(_unloaded, vectors[:MOST_TENSORS] if each_alone else dict.fromkeys(map(in_every_layer, vectors)))
