"""The requests that a generator answers. The vLLM and Hugging Face workers both inherit them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from numdrift.protocol.channel import Message
from numdrift.protocol.generation import NEUTRAL
from numdrift.protocol.inputs import Input
from numdrift.workers.tracing.recording import recording


class Generation:
    generator: Any

    def describe_generator(self) -> Message:
        return Message(
            {
                "settings": self.generator.settings,
                "environment": self.generator.environment,
                "config": self.generator.config,
            }
        )

    def tokenize(self, texts: list[Input], chat: bool) -> Message:
        return Message({"rows": self.generator.tokenize(texts, chat)})

    def generate(self, **request: Any) -> Message:
        return Message({"rows": [vars(row) for row in self.generator.generate(**request)]})

    def score(self, sequences: list[list[int]]) -> Message:
        return Message({"rows": self.generator.score(sequences)})

    def trace_generation(self, family: str, prompt: list[int], tokens: int, folder: str) -> Message:
        """Records every stage of one greedy text, as row 0. `ids` is empty unless each stage saw every token."""
        network, is_packed = self.generator.network(), bool(self.generator.settings.get("packed"))
        with recording(network, lambda: {0: slice(None)}, is_packed, family, [0], Path(folder)) as report:
            settings = {**NEUTRAL, "temperature": 0}
            (row,) = self.generator.generate([prompt], tokens, settings, seed=0, processed=False, plant=False)
        ids = prompt + row.tokens[:-1]
        return Message({"ids": ids if set(report["tokens_by_stage"].values()) == {len(ids)} else []})
