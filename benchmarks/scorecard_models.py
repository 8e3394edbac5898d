"""The scorecards' models: published ones, and small ones that are built the same way each time."""

from __future__ import annotations

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import score_faults
import tiny_checkpoints
import torch
import transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODER_EMBEDDER = "decoder-embedder"
DECODER_LAYERS = 4
MULTI_LABEL = "multi-label"
DECODER_RERANKER = "decoder-reranker"
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "attention_factor": 1.0,
    "beta_fast": 8.0,
}


@dataclass(frozen=True)
class Overflow:
    """One coordinate of a word's embedding, and a value for it that lies beyond float16's range."""

    word: str
    coordinate: int
    value: float


@dataclass(frozen=True)
class ModelPlan:
    """All that it takes to get a model again."""

    name: str
    seed: int = 0  # of a tiny generator's weights
    overflow: Overflow | None = None

    @property
    def is_published(self) -> bool:
        return "/" in self.name


class Models:
    """Builds each model once, under `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._paths: dict[ModelPlan, str] = {}

    def path(self, plan: ModelPlan) -> str:
        """The folder or published name."""
        if plan.is_published:
            return plan.name
        if plan not in self._paths:
            self._paths[plan] = self._build(plan)
        return self._paths[plan]

    def digest(self, plan: ModelPlan) -> str:
        """Of the weights that were built; empty for a published model."""
        if plan.is_published:
            return ""
        digest = hashlib.sha256()
        for file in sorted(Path(self.path(plan)).rglob("*.safetensors")):
            digest.update(file.read_bytes())
        return digest.hexdigest()[:16]

    def _build(self, plan: ModelPlan) -> str:
        if plan.overflow:
            original = self.path(ModelPlan(plan.name))
            return _overflowing(original, plan.overflow, self._new_folder())
        if plan.name == DECODER_EMBEDDER:
            return _decoder_embedder(self._new_folder())
        if plan.name == MULTI_LABEL:
            settings = {"num_labels": 4, "problem_type": "multi_label_classification"}
            return score_faults.tiny_scorer(self._new_folder(), "bert", score_faults.RERANKER, **settings)
        if plan.name == DECODER_RERANKER:
            settings = {"num_labels": 1, "num_key_value_heads": 1, "head_dim": 32}
            return score_faults.tiny_scorer(self._new_folder(), "qwen3", SMOLLM, **settings)
        return _generator(plan, self._new_folder())

    def _new_folder(self) -> Path:
        return self.folder / f"model-{len(self._paths)}"


def _decoder_embedder(folder: Path) -> str:
    """SmolLM2's first layers, with last-token pooling and a random dense module."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM, model_max_length=512)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(SMOLLM, num_hidden_layers=DECODER_LAYERS)
    model.save_pretrained(folder)
    torch.manual_seed(0)
    width = model.config.hidden_size
    parts = [modules.Transformer(str(folder)), modules.Pooling(width, "lasttoken"), modules.Dense(width, 256)]
    SentenceTransformer(modules=[*parts, modules.Normalize()]).save(str(folder), create_model_card=False)
    return str(folder)


def _overflowing(original: str, overflow: Overflow, folder: Path) -> str:
    shutil.copytree(original, folder)
    model = transformers.AutoModel.from_pretrained(original)
    ids = transformers.AutoTokenizer.from_pretrained(original)(overflow.word)["input_ids"]
    model.embed_tokens.weight.data[ids, overflow.coordinate] = overflow.value
    model.save_pretrained(folder)
    return str(folder)


def _generator(plan: ModelPlan, folder: Path) -> str:
    path = tiny_checkpoints.save(plan.name, folder, plan.seed)[0]
    if plan.name == "Llama":
        config = Path(path, "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_parameters": YARN}))
    return path
