"""A tiny random checkpoint of any model type, from transformers' default config."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tiny_checkpoints
import torch
import transformers
from tiny_checkpoints import COMMON, LATENT

SIZES = {**COMMON, "hidden_size": 256, "num_attention_heads": 4}
# Each value replaces those of the named fields that a config has.
RULES: list[tuple[Any, str]] = [
    (64, "head_dim swa_head_dim query_pre_attn_scalar mamba_d_head mamba_head_dim"),
    (2, "num_key_value_heads swa_num_key_value_heads linear_num_key_heads"),
    (4, "swa_num_attention_heads linear_num_value_heads linear_num_heads index_n_heads"),
    (256, "ffn_dim ffn_hidden_size n_inner intermediate_size_mlp word_embed_proj_dim original_max_position_embeddings"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk"),
    (1, "n_group num_expert_group topk_group"),
    (64, "moe_intermediate_size expert_ffn_hidden_size hidden_size_per_layer_input"),
    (128, "shared_expert_intermediate_size moe_shared_expert_intermediate_size shared_intermediate_size"),
    (0, "num_nextn_predict_layers"),
    (16, "sliding_window sliding_window_size local_attention"),
    (128, "attention_chunk_size"),
    (8, "mamba_n_heads mamba_num_heads n_mamba_heads"),
    (2, "mamba_n_groups mamba_ngroups n_groups"),
    (16, "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size mamba_dt_rank time_step_rank"),
    (COMMON["vocab_size"], "vocab_size_per_layer_input"),
    (0, "cls_token_id"),
    (2, "sep_token_id"),
    (0.08, "init_std"),
    # The defaults of these are neutral, and would hide an engine that ignores them.
    (1.5, "embedding_multiplier logits_scaling routed_scaling_factor moe_routed_scaling_factor route_scale"),
    (0.7, "residual_multiplier lm_head_multiplier key_multiplier ssm_in_multiplier attention_out_multiplier"),
    (0.1, "attention_multiplier"),
    (True, "use_qk_norm qk_layernorm"),
]
WRAPPERS = {family: name for name, (family, _) in tiny_checkpoints.GENERATORS.items() if "vision" in name}
FIRST_OF_A_KIND = ("first_k_dense_replace", "num_dense_layers", "attn_layer_offset")
MIXED = ["sliding_attention", "full_attention"]
GROUPS = {"n_group": 2, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
SHARED_CACHE = {"num_hidden_layers": 4, "layer_types": MIXED * 2, "num_kv_shared_layers": 2}
# Features that the default config leaves off, fields that only vLLM reads, and sizes that depend on each other.
EXCEPTIONS: dict[str, dict[str, Any]] = {
    "afmoe": {"mup_enabled": True, "score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "axk1": {**GROUPS, "first_k_dense_replace": 0},
    "cohere2_moe": {"num_shared_experts": 1},
    "dbrx": {
        "d_model": 256,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 10000.0},
        "ffn_config": {"ffn_hidden_size": 128, "moe_top_k": 2},
    },
    "deepseek_v2": {"first_k_dense_replace": 1},
    "deepseek_v3": GROUPS,
    "deepseek_v32": GROUPS,
    "deepseek_v4": {"head_dim": 512, "num_key_value_heads": 1, "q_lora_rank": 128, "o_groups": 2, "o_lora_rank": 128},
    "falcon": {"ffn_hidden_size": 1024},
    "falcon_h1": {"mamba_d_ssm": 512, "mamba_rms_norm": True, "mamba_norm_before_gate": False},
    "gemma3n_text": {**SHARED_CACHE, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": {**SHARED_CACHE, "global_head_dim": 128, "enable_moe_block": True, "top_k_experts": 2},
    "glm4_moe": {"head_dim": 64},
    "glm4_moe_lite": {"first_k_dense_replace": 1, "topk_method": "noaux_tc"},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "gptj": {"rotary_dim": 32},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope", "mamba_n_groups": 1},
    "gte": {"position_embedding_type": "rope"},
    "hrm_text": {"num_layers_per_stack": 2, "num_hidden_layers": 16},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 64, "route_norm": True, "qk_norm": True},
    "laguna": {"layer_types": MIXED[::-1], "num_attention_heads_per_layer": [4, 6]},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1], "conv_dim": 256, "block_dim": 256},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "llama4_text": {"num_experts_per_tok": 1, "moe_layers": [1, 3], "interleave_moe_layer_step": 2, "floor_scale": 16},
    "longcat_flash": {
        "num_layers": 1,
        "zero_expert_num": 4,
        "zero_expert_type": "identity",
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
    },
    "mamba2": {"num_heads": 8},
    "mellum": {"layer_types": MIXED},
    "mimo_v2_flash": {"head_dim": 192},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention", "mlp"], "num_hidden_layers": 3},
    "nomic_bert": {
        **{"activation_function": "swiglu", "n_embd": 256, "n_inner": 256, "n_layer": 2, "layer_norm_epsilon": 1e-12},
        **{"mlp_fc1_bias": False, "mlp_fc2_bias": False, "qkv_proj_bias": False},
        **{"rotary_emb_scale_base": None, "rotary_emb_interleaved": False},
    },
    "olmo": {"clip_qkv": 2.0},
    "qwen4_exp_text": {
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 128},
        **{"indexer_budget": 2048, "indexer_compress_ratio": 4},
    },
    "stablelm": {"qk_layernorm": False},  # vLLM has none
    "xlm-roberta": {"position_embedding_type": "absolute"},
    "zamba2": {
        "hybrid_layer_ids": [6],
        "num_key_value_heads": 4,
        "use_shared_attention_adapter": True,
        "use_mem_rope": True,
    },
}


def _layers(default: Any) -> dict[str, Any]:
    """The fewest leading layers, from two on, that hold every kind of layer."""
    fields = default.to_dict()
    full = getattr(default, "num_hidden_layers", 0)
    lists = {name: value for name, value in fields.items() if isinstance(value, list) and len(value) == full}
    lists.pop("intermediate_size", None)
    kinds = [values for values in lists.values() if len(set(values)) < 5]
    firsts = [values.index(value) for values in kinds for value in values]
    count = 1 + max(1, *firsts, *(fields.get(name) or 0 for name in FIRST_OF_A_KIND))
    return {"num_hidden_layers": count, **{name: values[:count] for name, values in lists.items()}}


def settings(model_type: str) -> dict[str, Any]:
    default = transformers.AutoConfig.for_model(model_type)
    fields = default.to_dict()
    found = SIZES | {name: value for value, names in RULES for name in names.split() if name in fields}
    for name in ("sliding_window", "intermediate_size"):
        if not fields.get(name):
            found.pop(name, None)
    if "kv_lora_rank" in fields:
        found |= LATENT | {"num_key_value_heads": SIZES["num_attention_heads"]}
        found["q_lora_rank"] = fields["q_lora_rank"] and LATENT["q_lora_rank"]
    found |= _layers(default) | EXCEPTIONS.get(model_type, {})
    return {default.attribute_map.get(name, name): value for name, value in found.items()}


def _model(model_type: str, is_encoder: bool) -> Any:
    if model_type in WRAPPERS:
        return tiny_checkpoints.build(WRAPPERS[model_type], {})
    loader = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
    return loader.from_config(transformers.AutoConfig.for_model(model_type, **settings(model_type)))


def save(model_type: str, folder: Path, is_encoder: bool) -> None:
    """In bfloat16, the way that models are published. Raises unless transformers can run it."""
    torch.manual_seed(0)
    model = _model(model_type, is_encoder).eval()
    for tensor in model.state_dict().values():  # such as the routers' biases, which are buffers
        if tensor.is_floating_point() and tensor.ndim and tensor.min() == tensor.max():
            tensor += 0.05 * torch.randn_like(tensor)
    with torch.no_grad():
        if not model(torch.arange(4, 28)[None], use_cache=False)[0].isfinite().all():
            raise ValueError("its output is not finite")
    tiny_checkpoints.write(tiny_checkpoints.uneven(model), folder, "bfloat16", is_encoder)
