"""Messages between numdrift and a worker: JSON plus arrays, never pickle."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import safetensors.numpy

from numdrift.protocol.inputs import Input

PROGRESS = "progress"  # the key of a message that a worker sends before its reply
INPUT = "__input__"  # the only key of an object that stands for an `Input`


@dataclass
class Message:
    body: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)


class Refusal(Exception):
    """Raised in a worker, with a message that the user is shown as it is."""


class PublicRefusal(Refusal):
    """It holds only numdrift's own words and the names of a model's parts: no folder, no text, no quoted error."""


def send(connection: Connection, message: Message) -> None:
    connection.send_bytes(json.dumps(message.body, default=_encoded).encode())
    connection.send_bytes(safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in message.arrays.items()}))


def receive(connection: Connection) -> Message:
    body = json.loads(connection.recv_bytes(), object_hook=_decoded)
    return Message(body, safetensors.numpy.load(connection.recv_bytes()))


def _encoded(value: object) -> object:
    return {INPUT: value.to_json()} if isinstance(value, Input) else str(value)


def _decoded(fields: dict[str, Any]) -> object:
    return Input.from_json(fields[INPUT]) if INPUT in fields else fields


def pack_rows(rows: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
    """Rows of token ids, of any lengths, as two flat arrays."""
    return {
        "token_ids": np.fromiter((token for row in rows for token in row), np.int32),
        "token_counts": np.array([len(row) for row in rows], np.int32),
    }


def unpack_rows(arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
    return np.split(arrays["token_ids"], np.cumsum(arrays["token_counts"])[:-1])
