"""Tiny random checkpoints of the architectures that users serve, with the features that set each apart turned on."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import tokenizers
import torch
import transformers

transformers.utils.logging.disable_progress_bar()

SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
# A width whose root no short float holds, and heads of a size that vLLM supports.
COMMON = {
    "vocab_size": 512,
    "hidden_size": 192,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 256,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 1, "head_dim": 64}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {**GROUPED, **WINDOW, "query_pre_attn_scalar": 64}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
MAMBA = {
    **{"mamba_d_ssm": 128, "mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16},
    **{"mamba_n_groups": 2, "mamba_rms_norm": True, "mamba_norm_before_gate": False},
}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 64, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
GENERATORS = {
    "Llama": ("llama", GROUPED),
    "Qwen2": ("qwen2", {"num_key_value_heads": 1}),
    "Qwen3": ("qwen3", GROUPED),
    "Qwen3-MoE": ("qwen3_moe", {**GROUPED, **EXPERTS, "num_experts": 8, "norm_topk_prob": True}),
    "Mixtral": ("mixtral", {**GROUPED, "num_local_experts": 8}),
    "Gemma 2": ("gemma2", GEMMA),
    "Gemma 3": ("gemma3_text", GEMMA),
    "Phi-3": ("phi3", {"num_key_value_heads": 3, "original_max_position_embeddings": 256}),
    "GPT-2": ("gpt2", {"n_inner": 256}),
    "DeepSeek-V3 (MLA)": (
        "deepseek_v3",
        {
            **EXPERTS,
            **LATENT,
            **{"num_key_value_heads": 3, "first_k_dense_replace": 1, "n_routed_experts": 8, "n_group": 2},
            **{"topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
        },
    ),
    "Qwen3-Next (linear attention)": (
        "qwen3_next",
        {**GROUPED, **EXPERTS, **LINEAR, "num_experts": 8, "shared_expert_intermediate_size": 64},
    ),
    "Granite 4 (Mamba 2)": (
        "granitemoehybrid",
        {
            **{"num_key_value_heads": 1, "num_local_experts": 0, "shared_intermediate_size": 256},
            **{"layer_types": ["mamba", "attention"], "mamba_n_heads": 6, "mamba_d_state": 16, "mamba_chunk_size": 16},
            **{"attention_multiplier": 0.125, "position_embedding_type": "nope"},
        },
    ),
    "Falcon (ALiBi)": (
        "falcon",
        {"alibi": True, "multi_query": False, "parallel_attn": False, "hidden_size": 384, "num_attention_heads": 12},
    ),
    "Falcon-H1 (Mamba 2)": ("falcon_h1", {**GROUPED, **MAMBA, "lm_head_multiplier": 0.4, "key_multiplier": 0.7}),
    "gpt-oss": (
        "gpt_oss",
        {**GROUPED, **WINDOW, "num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64},
    ),
    "Llama4": (
        "llama4_text",
        {**GROUPED, "num_local_experts": 4, "intermediate_size_mlp": 256, "attention_chunk_size": 128},
    ),
    "Gemma 3 with vision": ("gemma3", GEMMA),
    "Mistral 3 with vision": ("mistral3", {**GROUPED, "model_type": "mistral", "sliding_window": None}),
}
ENCODERS = {
    "ModernBERT": ("modernbert", {"local_attention": 16, "cls_token_id": 0, "sep_token_id": 2}),
    "XLM-RoBERTa": ("xlm-roberta", {"position_embedding_type": "absolute", "type_vocab_size": 1}),
}
ALL = {**GENERATORS, **ENCODERS}
# More layers than the text side has, as in the published ones.
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 1,
    "image_size": 28,
}


def tokenizer() -> Any:
    """A token for each byte, which every family's tokenizer class can load."""
    pieces = [*SPECIAL.values(), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"<unused{number}>" for number in range(COMMON["vocab_size"] - len(pieces) - 8)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=250, **SPECIAL)


def build(name: str, changes: dict[str, Any]) -> Any:
    family, settings = ALL[name]
    settings = {**settings, **changes}
    if "vision" in name:
        towers = {"text_config": {**COMMON, **settings}, "vision_config": {**VISION, "patch_size": 14}}
        if family == "mistral3":
            towers["vision_config"] |= {"model_type": "pixtral", "head_dim": 32}
        images = {"image_token_index": 511, **({"mm_tokens_per_image": 4} if family == "gemma3" else {})}
        config = transformers.AutoConfig.for_model(family, **towers, **images)
        return transformers.AutoModelForImageTextToText.from_config(config)
    loader = transformers.AutoModel if name in ENCODERS else transformers.AutoModelForCausalLM
    return loader.from_config(transformers.AutoConfig.for_model(family, **COMMON | settings))


def _declare_pooling(folder: Path, width: int = COMMON["hidden_size"]) -> None:
    """As published embedders do. Without it vLLM and sentence-transformers each pool in their own way."""
    steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(steps.items())
    ]
    pooling = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, content in {"modules.json": modules, "1_Pooling/config.json": pooling}.items():
        (folder / name).write_text(json.dumps(content))


def save(name: str, folder: Path, seed: int = 0, **changes: Any) -> list[str]:
    """The same weights twice: as bfloat16, the way that they are published, and as float32."""
    torch.manual_seed(seed)
    model = uneven(build(name, changes))
    return [write(model, folder / dtype, dtype, name in ENCODERS) for dtype in ("bfloat16", "float32")]


def uneven(model: Any) -> Any:
    """In bfloat16, and with noise on the norms and biases, which start all alike."""
    for parameter in model.parameters():
        noise = 0.05 * torch.randn_like(parameter) if parameter.ndim == 1 else 0
        parameter.data = (parameter.data + noise).bfloat16()
    return model.to(torch.bfloat16)


def write(model: Any, folder: Path, dtype: str, pools: bool) -> str:
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if pools:
        _declare_pooling(folder, model.config.hidden_size)
    return str(folder)


def with_config(folder: Path | str, target: Path, **changes: Any) -> str:
    """A copy of a checkpoint with these fields of config.json changed."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    (target / "config.json").write_text(json.dumps(json.loads((target / "config.json").read_text()) | changes))
    return str(target)


def save_adapter(base: Path | str, folder: Path, seed: int = 0, **settings: Any) -> str:
    """A LoRA adapter on every linear layer, with random weights on both sides."""
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": "all-linear", **settings})
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data = 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return str(folder)


def save_quantized(base: Path | str, folder: Path, scheme: str) -> str:
    """Rounded to nearest, in the files of compressed-tensors (`W4A16`, `W8A8`, `FP8_DYNAMIC`) or of block `fp8`."""
    tensors = safetensors.torch.load_file(Path(base) / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(name).float()
        tensors |= {name + suffix: value.contiguous() for suffix, value in quantized(weight, scheme).items()}
    with_config(base, folder, quantization_config=quantization_config(scheme))
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def quantized(weight: torch.Tensor, scheme: str) -> dict[str, torch.Tensor]:
    if scheme == "fp8":
        blocks = weight.unflatten(0, (-1, 128)).unflatten(2, (-1, 128))
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        return {"": (blocks / scale).to(torch.float8_e4m3fn).view(weight.shape), "_scale_inv": scale[:, 0, :, 0]}
    if scheme == "W4A16":
        groups = weight.unflatten(1, (-1, 128))
        scale = (groups.abs().amax(2, keepdim=True) / 7).bfloat16()
        levels = ((groups / scale).round().clamp(-8, 7) + 8).long().view(len(weight), -1, 8)
        packed = (levels << (4 * torch.arange(8))).sum(2).int()
        return {"_packed": packed, "_scale": scale[..., 0], "_shape": torch.tensor(weight.shape)}
    top, dtype = (127, torch.int8) if scheme == "W8A8" else (448, torch.float8_e4m3fn)
    scale = (weight.abs().amax(1, keepdim=True) / top).bfloat16()
    levels = (weight / scale).clamp(-top, top)
    return {"": (levels.round() if scheme == "W8A8" else levels).to(dtype), "_scale": scale}


def quantization_config(scheme: str) -> dict[str, Any]:
    if scheme == "fp8":
        return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    from compressed_tensors.quantization import preset_name_to_scheme

    form = {"W4A16": "pack-quantized", "W8A8": "int-quantized", "FP8_DYNAMIC": "float-quantized"}[scheme]
    group = preset_name_to_scheme(scheme, ["Linear"]).model_dump(mode="json") | {"format": form}
    method = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "format": form}
    return {**method, "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
