"""What a generator answered, and its file. docs/formats.md describes the format."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from numdrift.protocol.capture import as_html
from numdrift.protocol.channel import Message
from numdrift.protocol.generation import Continuation
from numdrift.protocol.inputs import Given, Input, as_given, as_inputs
from numdrift.records.captures import opened, save_message
from numdrift.records.files import plain
from numdrift.records.wording import count

KIND = "logprobs"


@dataclass
class Generation:
    """One batch. `settings` are those that the request stated."""

    prompts: list[list[int]]
    settings: dict[str, float]
    rows: list[Continuation]

    @property
    def sequences(self) -> list[list[int]]:
        return [prompt + row.tokens for prompt, row in zip(self.prompts, self.rows)]


@dataclass(repr=False)
class LogprobCapture:
    """What a generator wrote after `texts`, with its logprobs. Of the `generations`, only `greedy` is required."""

    inputs: list[Input]
    settings: dict[str, Any]
    environment: dict[str, Any]
    origin: dict[str, Any]
    token_ids: dict[str, list[list[int] | int]] = field(default_factory=dict)  # of the first texts: `plain`, `chat`
    # docs/formats.md lists them
    generations: dict[str, Generation] = field(default_factory=dict)
    scores: dict[str, Sequence[Sequence[float | None]]] = field(default_factory=dict)  # prefill, by generation
    unavailable: dict[str, str] = field(default_factory=dict)  # what the engine refused, and why
    config: dict[str, Any] = field(default_factory=dict)  # the model's, as a local engine resolved it
    spec: Any = field(default=None, compare=False)  # the engine, if a Lab made or read this capture; not saved
    asked: Any = field(default=None, compare=False)  # the settings of a live capture; not saved

    def __repr__(self) -> str:
        subject = self.spec.subject if self.spec else self.origin.get("subject", "saved logprobs")
        return f"<Capture of {subject}: {count(len(self.inputs), 'prompt')}; {', '.join(self.generations)}>"

    @property
    def texts(self) -> list[Given]:
        """The inputs as the user gave them."""
        return as_given(self.inputs)

    @property
    def main_sequences(self) -> list[list[int]]:
        """Prompt and greedy text by row. Probe prompts follow the user's."""
        return [
            ids for name in ("greedy", "long") if name in self.generations for ids in self.generations[name].sequences
        ]

    def first_row(self, name: str) -> int:
        """The row of that generation's first prompt."""
        is_probe = name == "long" or (name == "again" and "long" in self.generations)
        return len(self.inputs) if is_probe else 0

    def _repr_html_(self) -> str:
        return as_html(self)


def save_logprob_capture(path: Path, capture: LogprobCapture) -> None:
    content = {"texts": capture.inputs, **asdict(replace(capture, inputs=[], spec=None, asked=None))}
    del content["inputs"], content["spec"], content["asked"]
    header = {name: content.pop(name) for name in ("settings", "environment", "origin")}
    encoded = np.frombuffer(json.dumps(plain(content)).encode(), np.uint8)
    save_message(path, Message({"kind": KIND, **header}, {"content": encoded}))


def load_logprob_capture(path: Path) -> LogprobCapture:
    with opened(path, KIND) as message:
        content = json.loads(message.arrays["content"].tobytes())
        content["inputs"] = as_inputs(TypeAdapter(list[str]).validate_python(content.pop("texts")))
        capture = TypeAdapter(LogprobCapture).validate_python({**message.body, **content, "spec": None, "asked": None})
        if "greedy" not in capture.generations:
            raise ValueError("it has no greedy pass")
        rows = [row for generation in capture.generations.values() for row in generation.rows]
        if any(not len(row.tokens) == len(row.logprobs) == len(row.top) for row in rows):
            raise ValueError("tokens and logprobs differ in number")
    return capture
