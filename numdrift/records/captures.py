"""Captures as files: safetensors with JSON metadata. docs/formats.md describes the format."""

from __future__ import annotations

import json
import os
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from numdrift.protocol.capture import SCHEDULE_COLUMNS, Capture
from numdrift.protocol.channel import Message
from numdrift.records.errors import InputError
from numdrift.records.files import plain, write_atomically

FORMAT = 1
METADATA_KEY = "numdrift"


def save_message(path: Path, message: Message) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in message.arrays.items()}
    metadata = json.dumps({"format": FORMAT, **plain(message.body)})
    write_atomically(path, safetensors.numpy.save(arrays, {METADATA_KEY: metadata}))


def load_message(path: Path) -> Message:
    try:
        with safetensors.safe_open(path, "np") as file:
            body = json.loads((file.metadata() or {})[METADATA_KEY])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        newer = body["format"] > FORMAT
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise _unreadable(path, error) from None
    if newer:
        raise InputError(f"{path} has format {body['format']}, newer than this numdrift reads. Upgrade numdrift.")
    return Message(body, arrays)


def is_capture(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "np") as file:
            return METADATA_KEY in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def save_capture(path: Path, capture: Capture) -> None:
    message = capture.to_message()
    # A tensor rather than metadata, which safetensors limits in size.
    message.arrays["texts"] = np.frombuffer(json.dumps(capture.texts).encode(), np.uint8)
    save_message(path, Message({"kind": "embeddings", **message.body}, message.arrays))


def load_capture(path: str | os.PathLike[str]) -> Capture:
    """Open a file from a report's `captures/` folder."""
    message = load_message(Path(path))
    try:
        capture = Capture.from_message(message, json.loads(message.arrays["texts"].tobytes()))
        _check(capture)
    except (KeyError, TypeError, ValueError) as error:
        raise _unreadable(Path(path), error) from None
    return capture


def _check(capture: Capture) -> None:
    count, schedule = len(capture.texts), capture.schedule
    if capture.vectors.ndim != 2 or len(capture.vectors) != count:
        raise ValueError("vectors and texts differ in number")
    if capture.token_ids is not None and len(capture.token_ids) != count:
        raise ValueError("token ids and texts differ in number")
    if schedule is not None and (
        schedule.shape[1:] != (len(SCHEDULE_COLUMNS),) or schedule.min() < 0 or schedule[:, 1].max() >= count
    ):
        raise ValueError("the schedule names rows that do not exist")


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is not a whole numdrift capture ({error}). Copy it again, or capture anew.")
