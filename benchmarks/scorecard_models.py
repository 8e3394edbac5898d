"""The scorecard's models: two published encoders, and a decoder embedder assembled from SmolLM2's first layers."""

from __future__ import annotations

import random
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

from numdrift.records.files import cache_folder

ENCODERS = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODER_LAYERS = 4


def decoder() -> str:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    folder = cache_folder() / "benchmarks" / "smollm2-4-layers"
    if not (folder / "modules.json").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(GENERATOR, model_max_length=512)
        tokenizer.chat_template = None
        model = transformers.AutoModel.from_pretrained(GENERATOR, num_hidden_layers=DECODER_LAYERS)
        for part in (tokenizer, model):
            part.save_pretrained(folder)
        torch.manual_seed(0)
        width = model.config.hidden_size
        parts = [modules.Transformer(str(folder)), modules.Pooling(width, "lasttoken"), modules.Dense(width, 256)]
        SentenceTransformer(modules=[*parts, modules.Normalize()]).save(str(folder), create_model_card=False)
    return str(folder)


def overflowing_decoder(rng: random.Random, parent: Path) -> str:
    """A copy in which one common word's embedding lies beyond float16's range."""
    folder = tempfile.mkdtemp(dir=parent, prefix="overflowing-")
    shutil.copytree(decoder(), folder, dirs_exist_ok=True)
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    word = tokenizer(rng.choice([" the", " and", " of", " a"]))["input_ids"]
    model.embed_tokens.weight.data[word, rng.randrange(model.config.hidden_size)] = rng.uniform(7e4, 3e5)
    model.save_pretrained(folder)
    return folder


def models() -> list[str]:
    return [*ENCODERS, decoder()]
