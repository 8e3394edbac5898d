"""A tiny random Llama embedder, written without torch or a network."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import tokenizers
from safetensors.numpy import save_file

WIDTH, HEADS, LAYERS, POSITIONS = 128, 2, 2, 128
SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
MATRICES = (*(f"self_attn.{part}_proj" for part in "qkvo"), *(f"mlp.{part}_proj" for part in ("gate", "up", "down")))
MODULES = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}


def write_tiny_model(folder: Path, words: list[str]) -> None:
    """In float16, which every GPU computes in."""
    vocabulary = {word: number for number, word in enumerate([*SPECIAL.values(), *words])}
    random = np.random.default_rng(0)
    tensors = {"embed_tokens": random.normal(0, 1, (len(vocabulary), WIDTH)), "norm": np.ones(WIDTH)}
    for layer in (f"layers.{number}" for number in range(LAYERS)):
        tensors |= {f"{layer}.{name}": random.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)) for name in MATRICES}
        tensors |= {f"{layer}.{name}_layernorm": np.ones(WIDTH) for name in ("input", "post_attention")}
    (folder / "1_Pooling").mkdir(parents=True)
    weights = {f"{name}.weight": values.astype(np.float16) for name, values in tensors.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, SPECIAL["unk_token"]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": {
            **{"architectures": ["LlamaModel"], "model_type": "llama", "dtype": "float16", "torch_dtype": "float16"},
            **{"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": HEADS},
            **{"num_hidden_layers": LAYERS, "max_position_embeddings": POSITIONS, "vocab_size": len(vocabulary)},
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "</s>", **SPECIAL},
        "modules.json": [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for number, (path, kind) in enumerate(MODULES.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": WIDTH, "pooling_mode_lasttoken": True},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
