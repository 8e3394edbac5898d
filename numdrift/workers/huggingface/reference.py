"""The reference: a recipe run on each text without padding, so that no text affects another."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from numdrift.protocol.channel import Message, Refusal, pack_rows
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.workers.huggingface import loading
from numdrift.workers.huggingface.arithmetic import require_full_float32
from numdrift.workers.huggingface.network import Network
from numdrift.workers.huggingface.pooling import Finishing, pool
from numdrift.workers.huggingface.tokenizing import Tokenizing
from numdrift.workers.serving import describe_environment

TOKENS_PER_PASS = 2048


class Worker:
    def load(self, source: dict[str, Any]) -> Message:
        model = ModelSource(**source)
        self.network = Network(model)
        tokenizer = loading.load_tokenizer(model)
        self.tokenizing = Tokenizing(tokenizer, loading.default_max_length(self.network.model, tokenizer))
        self.finishing = Finishing(model)
        self.device = loading.choose_device(None)
        for device in {"cpu", self.device}:
            require_full_float32(device)
        return Message({"device": self.device, "reusable": True})

    def describe(self) -> Message:
        return Message(
            {
                "device": self.device,
                "max_length": self.tokenizing.default_max_length,
                "environment": describe_environment(self.device),
            }
        )

    def tokenize(self, recipe: dict[str, Any], texts: list[str]) -> Message:
        parsed = Recipe.from_dict(recipe)
        lengths = np.array([self.tokenizing.full_length(parsed, text) for text in texts])
        return Message({}, {"full_lengths": lengths, **pack_rows([self.tokenizing.ids(parsed, t) for t in texts])})

    def embed(self, recipe: dict[str, Any], texts: list[str], precision: str, device: str) -> Message:
        parsed = Recipe.from_dict(recipe)
        skipped = self.tokenizing.unpooled_prompt(parsed)
        by_length = defaultdict(list)
        for row, text in enumerate(texts):
            ids = self.tokenizing.ids(parsed, text)
            if not ids:
                raise Refusal(f"text {row} has no tokens for this model. Remove it from the file.")
            by_length[len(ids)].append((row, ids))
        vectors: dict[int, np.ndarray] = {}
        with self.network.running(precision, device) as model:
            for length, members in by_length.items():
                size = max(1, TOKENS_PER_PASS // length)
                for start in range(0, len(members), size):
                    rows, batch = zip(*members[start : start + size])
                    input_ids = torch.tensor(batch, device=device)
                    states = model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))[0]
                    pooled = torch.stack([pool(text, parsed.pooling, skipped) for text in states])
                    vectors.update(zip(rows, self.finishing(parsed, pooled).double().cpu().numpy()))
        return Message({}, {"vectors": np.stack([vectors[row] for row in range(len(texts))])})
