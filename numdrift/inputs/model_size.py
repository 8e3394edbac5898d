"""How much memory a model takes, estimated from its configuration before any weights are fetched."""

from __future__ import annotations

from typing import Any

from numdrift.protocol.devices import ModelSize


def model_size(config: dict[str, Any], tokens: int | None = None) -> ModelSize:
    """`tokens` is the longest text that the engine must hold; by default the model's own limit."""
    config = {**config, **(config.get("text_config") or {})}

    def first(*names: str, default: int = 1) -> int:
        return next((config[name] for name in names if type(config.get(name)) is int and config[name] > 0), default)

    width, heads = first("hidden_size", "n_embd", "d_model", "dim"), first("num_attention_heads", "n_head", "n_heads")
    head_size = first("head_dim", default=width // heads)
    key_width = first("num_key_value_heads", default=heads) * head_size
    inner = first("moe_intermediate_size", "intermediate_size", "n_inner", default=4 * width)
    experts = first("num_experts", "num_local_experts", "n_routed_experts")
    layers = first("num_hidden_layers", "n_layer", "n_layers")
    positions = tokens or first("max_position_embeddings", "n_positions")
    return ModelSize(
        layers=layers,
        layer_weights=2 * width * (heads * head_size + key_width) + 3 * width * inner * experts,
        table_weights=2 * first("vocab_size") * width,
        cache_values=2 * layers * key_width * positions,
        positions=positions,
    )
