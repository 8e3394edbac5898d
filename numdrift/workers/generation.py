"""The requests that a generator answers. The vLLM and Hugging Face workers both inherit them."""

from __future__ import annotations

from typing import Any

from numdrift.protocol.channel import Message


class Generation:
    generator: Any

    def describe_generator(self) -> Message:
        return Message({"settings": self.generator.settings, "environment": self.generator.environment})

    def tokenize(self, texts: list[str], chat: bool) -> Message:
        return Message({"rows": self.generator.tokenize(texts, chat)})

    def generate(self, **request: Any) -> Message:
        return Message({"rows": [vars(row) for row in self.generator.generate(**request)]})

    def score(self, sequences: list[list[int]]) -> Message:
        return Message({"rows": self.generator.score(sequences)})
