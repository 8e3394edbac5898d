"""Captures as files: safetensors with JSON metadata. docs/formats.md describes the format."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import zlib
from collections.abc import Iterator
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
EMBEDDINGS = "embeddings"


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    return functools.reduce(lambda total, name: zlib.crc32(arrays[name].tobytes(), total), sorted(arrays), 0)


def save_message(path: Path, message: Message) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in message.arrays.items()}
    metadata = json.dumps({"format": FORMAT, **plain(message.body), "crc32": _checksum(arrays)})
    write_atomically(path, safetensors.numpy.save(arrays, {METADATA_KEY: metadata}))


def load_message(path: Path) -> Message:
    try:
        with safetensors.safe_open(path, "np") as file:
            body = json.loads((file.metadata() or {})[METADATA_KEY])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        newer = body["format"] > FORMAT
        if not newer and body.pop("crc32", None) not in (None, _checksum(arrays)):
            raise ValueError("its checksum does not match")
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise _unreadable(path, error) from None
    if newer:
        raise InputError(f"{path} has format {body['format']}, newer than this numdrift reads. Upgrade numdrift.")
    return Message(body, arrays)


def capture_kind(path: Path) -> str:
    """What a numdrift capture holds; empty for any other file."""
    try:
        with safetensors.safe_open(path, "np") as file:
            return str(json.loads((file.metadata() or {})[METADATA_KEY])["kind"])
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        return ""


@contextlib.contextmanager
def opened(path: Path, kind: str) -> Iterator[Message]:
    """A capture's content. Whatever does not fit while it is being read is the file's fault."""
    message = load_message(path)
    try:
        if message.body["kind"] != kind:
            raise ValueError(f"it holds {message.body['kind']}, not {kind}")
        yield message
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise _unreadable(path, error) from None


def save_capture(path: Path, capture: Capture) -> None:
    message = capture.to_message()
    # A tensor rather than metadata, which safetensors limits in size.
    message.arrays["texts"] = np.frombuffer(json.dumps(capture.texts).encode(), np.uint8)
    save_message(path, Message({"kind": EMBEDDINGS, **message.body}, message.arrays))


def load_capture(path: str | os.PathLike[str]) -> Capture:
    """Open a file of embeddings from a report's `captures/` folder."""
    with opened(Path(path), EMBEDDINGS) as message:
        capture = Capture.from_message(message, json.loads(message.arrays["texts"].tobytes()))
        _check(capture)
    return capture


def _check(capture: Capture) -> None:
    count, schedule = len(capture.texts), capture.schedule
    if not all(isinstance(part, dict) for part in (capture.settings, capture.environment, capture.origin)):
        raise ValueError("its metadata is damaged")
    if not all(isinstance(text, str) for text in capture.texts):
        raise ValueError("its texts are not text")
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
