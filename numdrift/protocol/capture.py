"""What one engine did with one list of inputs: its vectors, or the tokens that it generated."""

from __future__ import annotations

from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.protocol.channel import Message, pack_rows, unpack_rows
from numdrift.protocol.inputs import Given, Input, as_given

# A row of a schedule is one text's share of one step. A text cut into chunks has several rows.
SCHEDULE_COLUMNS = ("step", "row", "slot", "offset", "tokens", "padding")
INSIDE = "inside/"  # in front of the names of the tensors of a trace

TOP = 5  # alternatives asked for at each position; OpenAI allows no more
SERVER_FLOOR = -9999.0  # what vLLM's server sends in place of -inf
# Every setting that changes what is sampled, at the value that turns it off.
NEUTRAL: dict[str, float] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
GREEDY = {**NEUTRAL, "temperature": 0}
UNKNOWN_TO_TRANSFORMERS = ("presence_penalty", "frequency_penalty")


@dataclass(repr=False)
class Capture:
    """An engine's `vectors` for `texts`, with the token ids, batches and settings that it reported."""

    vectors: np.ndarray  # (texts, width), in request order
    token_ids: list[np.ndarray] | None = None  # None where the engine does not tell
    schedule: np.ndarray | None = None  # (parts, SCHEDULE_COLUMNS); None where the steps cannot be seen
    settings: dict[str, Any] = field(default_factory=dict)  # as the engine resolved them
    environment: dict[str, Any] = field(default_factory=dict)  # versions and hardware
    inputs: list[Input] = field(default_factory=list)
    origin: dict[str, Any] = field(default_factory=dict)  # engine spec, model, date and run
    inside: Message | None = None  # a layer trace or a kernel survey, as `body["kind"]` says
    # The rest is not saved.
    spec: Any = field(default=None, compare=False)  # the engine, if a Lab made or read this capture
    probes: int = field(default=0, compare=False)  # how many of the last texts numdrift added
    refused: dict[str, Exception] = field(default_factory=dict, compare=False)  # by kind of probe text
    path: Path | None = field(default=None, compare=False)  # where it lies in a report already

    def __repr__(self) -> str:
        subject = self.spec.subject if self.spec else self.origin.get("subject", "saved vectors")
        return f"<Capture of {subject}: vectors of shape {np.shape(self.vectors)}>"

    def _repr_html_(self) -> str:
        return as_html(self)

    @property
    def texts(self) -> list[Given]:
        """The inputs as the user gave them."""
        return as_given(self.inputs)

    def per_text(self, column: str) -> np.ndarray | None:
        """One schedule column by text, taken from the step that finished the text."""
        if self.schedule is None:
            return None
        values = np.full(len(self.vectors), -1)
        values[self.schedule[:, 1]] = self.schedule[:, SCHEDULE_COLUMNS.index(column)]
        return values

    def step_starts(self) -> list[int] | None:
        """The first row of each step, if the steps are runs of consecutive rows."""
        steps = self.per_text("step")
        if steps is None or (np.diff(steps) < 0).any():
            return None
        return [0, *(np.flatnonzero(np.diff(steps)) + 1).tolist()]

    def to_message(self) -> Message:
        arrays = {"vectors": self.vectors}
        if self.token_ids is not None:
            arrays.update(pack_rows([row.tolist() for row in self.token_ids]))
        if self.schedule is not None:
            arrays["schedule"] = self.schedule.astype(np.int32)
        body = {"settings": self.settings, "environment": self.environment, "origin": self.origin}
        if self.inside:
            body["inside"] = self.inside.body
            arrays.update({INSIDE + name: array for name, array in self.inside.arrays.items()})
        return Message(body, arrays)

    @classmethod
    def from_message(cls, message: Message, inputs: list[Input]) -> Capture:
        inner = {name.removeprefix(INSIDE): array for name, array in message.arrays.items() if name.startswith(INSIDE)}
        return cls(
            vectors=message.arrays["vectors"],
            token_ids=unpack_rows(message.arrays) if "token_ids" in message.arrays else None,
            schedule=message.arrays.get("schedule"),
            settings=message.body["settings"],
            environment=message.body["environment"],
            inputs=inputs,
            origin=message.body["origin"],
            inside=Message(message.body["inside"], inner) if "inside" in message.body else None,
        )


def as_html(capture: Any) -> str:
    """A capture of any kind in Jupyter: what it is, then its engine's versions and settings."""
    facts = {**capture.environment.get("versions", {}), **capture.settings}
    rows = [f"<tr><th>{escape(name)}</th><td>{escape(str(value))}</td></tr>" for name, value in facts.items()]
    return f"<p>{escape(repr(capture)[1:-1])}</p><table>{''.join(rows)}</table>"


def schedule_of(steps: list[list[tuple[int, int]]], padded: bool) -> np.ndarray:
    """The schedule of steps given as (row, tokens) in the order the engine laid them out."""
    parts = []
    for step, members in enumerate(steps):
        width, offset = max(tokens for _, tokens in members), 0
        for slot, (row, tokens) in enumerate(members):
            parts.append((step, row, slot, offset, tokens, width - tokens if padded else 0))
            offset += tokens
    return np.array(parts, np.int32).reshape(-1, len(SCHEDULE_COLUMNS))


@dataclass
class Continuation:
    tokens: list[int]
    logprobs: list[float | None]  # None in a stored capture where a value was not finite
    top: list[list[tuple[int, float]]]  # at each position, most likely first; only finite values
    # What the engine tells of the run: the tokens `cached`, `drafted` and `accepted`, the `chunks` of the prompt, the
    # most requests that ran `together`, and a token that it `ended_at`. A batch's first row may hold the batch's.
    seen: dict[str, int] = field(default_factory=dict)


@dataclass
class Answer:
    """What an engine made of a text or a conversation."""

    ids: list[int] | int | None = None  # that the model got; a server may tell only their number, or nothing
    written: Continuation | None = None  # by a chat endpoint
    refusal: str = ""


def active(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that change what is sampled."""
    return {name: settings[name] for name, off in NEUTRAL.items() if settings.get(name) not in (None, off, -1)}
