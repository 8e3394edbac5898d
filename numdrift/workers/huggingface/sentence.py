"""Engine `st`: `SentenceTransformer.encode`, with a record of the batches that it formed."""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from numdrift.protocol.capture import Capture, schedule_of
from numdrift.protocol.inputs import Input
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.workers.huggingface.arithmetic import float32_is_exact
from numdrift.workers.huggingface.loading import correct_attention, load_config
from numdrift.workers.huggingface.old_releases import DTYPE_ARGUMENT
from numdrift.workers.huggingface.plain import as_numpy, quantization_of
from numdrift.workers.serving import choose_device, describe_environment, dtype_name

DEFAULT_BATCH_SIZE = 32
PACKED = "cu_seq_lens_q"  # among the features if flash attention gets one packed row


def loading_arguments(source: ModelSource, options: dict[str, Any], device: str) -> dict[str, Any]:
    """Those that `SentenceTransformer` and `CrossEncoder` both take."""
    attention = correct_attention(load_config(source), options.get("attn_implementation"))
    chosen = {DTYPE_ARGUMENT: options.get("dtype"), "attn_implementation": attention}
    return {
        "device": device,
        "revision": source.revision,
        "trust_remote_code": source.trust_remote_code,
        "model_kwargs": {name: value for name, value in chosen.items() if value},
    }


def settings_of(model: Any, recipe: Recipe, options: dict[str, Any], device: str) -> dict[str, Any]:
    network = model[0].auto_model
    return {
        "dtype": dtype_name(network.dtype),
        "device": torch.device(device).type,
        "max_length": model.max_seq_length,
        "prompt": recipe.prompt,
        "quantization": quantization_of(network),
        "batch_size": options.get("batch_size", DEFAULT_BATCH_SIZE),
        "padding_side": model.tokenizer.padding_side,
        "attn_implementation": network.config._attn_implementation,
        "tf32": not float32_is_exact(device),
        "packed": False,
    }


def token_ids_in(features: dict[str, Any]) -> list[np.ndarray]:
    """By text of a batch, without padding."""
    ids = features["input_ids"]
    if PACKED in features:
        rows = ids[0].split(features[PACKED].diff().tolist())
    else:
        rows = [row[real.bool()] for row, real in zip(ids, features["attention_mask"])]
    return [row.cpu().numpy().astype(np.int32) for row in rows]


class SentenceTransformerEngine:
    def __init__(self, source: ModelSource, recipe: Recipe, options: dict[str, Any]) -> None:
        self.device = choose_device(options.get("device"))
        self.model = SentenceTransformer(source.name, **loading_arguments(source, options, self.device))
        tokenizer = self.model.tokenizer
        self.model.max_seq_length = options.get("max_length", self.model.max_seq_length)
        tokenizer.padding_side = options.get("padding_side", tokenizer.padding_side)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        self.model.default_prompt_name = None  # the recipe's prompt already is the default one, unless overridden
        self.force_normalize = options.get("normalize", False)
        self.settings = {
            **settings_of(self.model, recipe, options, self.device),
            "pooling": _pooling_of(self.model),
            "normalize": self.force_normalize or type(self.model[-1]).__name__ == "Normalize",
        }
        self.batches: list[tuple[list[str], list[np.ndarray]]] = []
        self._watch_batches()

    def network(self) -> Any:
        return self.model[0].auto_model

    def _watch_batches(self) -> None:
        name = "preprocess" if hasattr(self.model, "preprocess") else "tokenize"
        original = getattr(self.model, name)

        def observed(texts: list[str], *args: Any, **kwargs: Any) -> Any:
            features = original(texts, *args, **kwargs)
            self.settings["packed"] |= PACKED in features
            self.batches.append((list(texts), token_ids_in(features)))
            return features

        setattr(self.model, name, observed)

    def embed(self, inputs: list[Input]) -> Capture:
        self.batches.clear()
        texts = [item.text for item in inputs]
        tagged = [_Row(text, row) for row, text in enumerate(texts)]
        vectors = self.model.encode(
            tagged,
            prompt=self.settings["prompt"] or None,
            batch_size=self.settings["batch_size"],
            normalize_embeddings=self.force_normalize,
            convert_to_tensor=True,
            show_progress_bar=False,
        )
        if sum(len(batch) for batch, _ in self.batches) > len(texts):
            del self.batches[0]  # older releases first tokenize the prompt alone, to learn its length
        token_ids, batches = self._match_rows(texts)
        return Capture(
            vectors=as_numpy(vectors),
            token_ids=token_ids,
            schedule=schedule_of(batches, padded=not self.settings["packed"]),
            settings=self.settings,
            environment=describe_environment(self.device, "sentence-transformers"),
        )

    def _match_rows(self, texts: list[str]) -> tuple[list[np.ndarray], list[list[tuple[int, int]]]]:
        """`encode` sorts by length. Releases that rebuild the strings lose the tag, and are matched by content."""
        prompt, waiting = self.settings["prompt"], defaultdict[str, deque[int]](deque)
        for row, text in enumerate(texts):
            waiting[prompt + text].append(row)
        token_ids: dict[int, np.ndarray] = {}
        batches = []
        for batch, rows_of_ids in self.batches:
            rows = [text.row if isinstance(text, _Row) else waiting[text].popleft() for text in batch]
            token_ids.update(zip(rows, rows_of_ids))
            batches.append([(row, len(token_ids[row])) for row in rows])
        return [token_ids[row] for row in range(len(texts))], batches


def _pooling_of(model: Any) -> str:
    for module in model:
        if hasattr(module, "pooling_mode"):
            return module.pooling_mode if isinstance(module.pooling_mode, str) else "+".join(module.pooling_mode)
        if hasattr(module, "get_pooling_mode_str"):  # older releases keep a flag for each mode
            return module.get_pooling_mode_str()
    return ""


class _Row(str):
    """A text that remembers its row, which tells duplicates apart."""

    row: int

    def __new__(cls, text: str, row: int) -> _Row:
        tagged = super().__new__(cls, text)
        tagged.row = row
        return tagged
