"""How numdrift and its workers name a model's parts: stages, choices of experts, and fields of config.json.

A nested field is named by its dotted path.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Sequence
from typing import Any

# The usual names of a block's modules, for what has to call one or cannot ask the reference. A trace needs no names.
# Stage: (side, alternatives). An alternative lists modules whose outputs lie side by side in a fused one.
BlockLayout = dict[str, tuple[str, list[list[str]]]]
POST_NORM: BlockLayout = {
    "attention.qkv": ("out", [["attention.self.qkv_proj"], [f"attention.self.{p}" for p in ("query", "key", "value")]]),
    "attention.core": ("in", [["attention.output.dense"]]),
    "attention.out": ("out", [["attention.output.dense"]]),
    "attention.norm": ("out", [["attention.output.LayerNorm"]]),
    "mlp.up": ("out", [["intermediate.dense"]]),
    "mlp.activation": ("in", [["output.dense"]]),
    "mlp.down": ("out", [["output.dense"]]),
    "mlp.norm": ("out", [["output.LayerNorm"]]),
}
PRE_NORM: BlockLayout = {
    "attention.norm": ("out", [["input_layernorm"], ["ln_1"]]),
    "attention.qkv": ("out", [["self_attn.qkv_proj"], [f"self_attn.{p}_proj" for p in "qkv"], ["attn.c_attn"]]),
    "attention.core": ("in", [["self_attn.o_proj"], ["attn.c_proj"]]),
    "attention.out": ("out", [["self_attn.o_proj"], ["attn.c_proj"]]),
    "mlp.norm": ("out", [["post_attention_layernorm"], ["ln_2"]]),
    "mlp.up": ("out", [["mlp.gate_up_proj"], ["mlp.gate_proj", "mlp.up_proj"], ["mlp.c_fc"]]),
    "mlp.activation": ("in", [["mlp.down_proj"], ["mlp.c_proj"]]),
    "mlp.down": ("out", [["mlp.down_proj"], ["mlp.c_proj"]]),
}
TOWARD_ZERO = "/zero"  # behind a trace's precision: the engine cuts to it, and does not round
TOKEN_TABLES = ("word_embeddings", "embed_tokens", "wte", "tok_embeddings", "embed_in")

# In a mixture of experts, rounding can send a token to another expert. The error is large, but no defect.
# A suffix for a precision: run the exact model, but flip every choice of expert that this precision could flip.
TIES = "/ties"
EAGER = "/eager"  # likewise: attention rounds its scores and its weights, which a fused kernel does not
# This share of that run's error counts as normal rounding error, so even the strictest limit allows 1.3 times it.
TIE_WEIGHT = 0.65
# float32 where it stands in for float64, beside an engine in half precision. Its rotary angles come from float64.
NEAR_EXACT = "float32/near-exact"


def flattened(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every field by its path. A nested dict is listed, and so are its fields."""
    fields = {}
    for name, value in config.items():
        fields[f"{prefix}{name}"] = value
        if isinstance(value, dict):
            fields.update(flattened(value, f"{prefix}{name}."))
    return fields


def leaf(path: str) -> str:
    return path.rpartition(".")[2]


def setting(path: str, value: Any) -> str:
    return json.dumps([path, value])


def removing(path: str) -> str:
    return json.dumps([path])


def changed(config: dict[str, Any], changes: Sequence[str]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for path, *value in map(json.loads, changes):
        *parents, name = path.split(".")
        level = config
        for parent in parents:
            if not isinstance(level.get(parent), dict):
                level[parent] = {}
            level = level[parent]
        if value:
            level[name] = value[0]
        else:
            level.pop(name, None)
    return config
