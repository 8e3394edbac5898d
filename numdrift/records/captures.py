"""Captures as files: safetensors with JSON metadata. docs/formats.md describes the format."""

from __future__ import annotations

import contextlib
import functools
import json
import operator
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import TypeAdapter

from numdrift.protocol.capture import SCHEDULE_COLUMNS, Capture, Continuation, as_html
from numdrift.protocol.channel import Message
from numdrift.protocol.inputs import Given, Input, as_given, in_chat
from numdrift.records.errors import InputError
from numdrift.records.files import plain, user_path, write_atomically
from numdrift.records.public_names import marked_path
from numdrift.records.sentences import OutsideText, Private, Sentence, say, with_marks, with_sentences
from numdrift.records.wording import code, count, excerpt

FORMAT = 2
FORMAT_1_SEPARATOR = "\ufdd0"  # between a query and its document, which that format held as one string
METADATA_KEY = "numdrift"
BLOCK_BYTES = 2**20
EMBEDDINGS = "embeddings"
LOGPROBS = "logprobs"
NOTEBOOKS = {EMBEDDINGS: "embedding_parity", LOGPROBS: "logprob_parity", "sampler": "sampler_paths"}  # by kind
# A generator's prompts are numbered through these generations. Others send the prompts of one of them again.
MAIN = ("greedy", "long", "edges")
WITH_OWN_ROWS = (*MAIN, "partly cached", "drafted", "chat")
SAME_PROMPTS = {"alone": "greedy", "given": "greedy", "beside": "edges", "aborted": "edges"}


def _checksum(blocks: Iterable[Any]) -> int:
    total = 0
    for block in blocks:
        total = zlib.crc32(block, total)
    return total


def _checksum_of(arrays: dict[str, np.ndarray]) -> int:
    return _checksum(arrays[name].reshape(-1).view(np.uint8) for name in sorted(arrays))


def save_message(path: Path, message: Message) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in message.arrays.items()}
    metadata = json.dumps({"format": FORMAT, **plain(message.body), "crc32": _checksum_of(arrays)})
    write_atomically(path, safetensors.numpy.save(arrays, {METADATA_KEY: metadata}))


def load_message(path: Path) -> Message:
    with _blaming(path), safetensors.safe_open(path, "np") as file:
        body = _body(path)
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if body.pop("crc32", None) not in (None, _checksum_of(arrays)):
            raise ValueError("its checksum does not match")
    return Message(body, arrays)


def _body(path: Path, kind: str = "") -> dict[str, Any]:
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata() or {}
    if METADATA_KEY not in metadata:
        raise InputError(
            say(
                "{} holds plain tensors, and is no numdrift capture. If they are vectors, name it as a `file` engine"
                " and give their texts with `--texts`.",
                marked_path(path),
            )
        )
    body = json.loads(metadata[METADATA_KEY])
    if body["format"] > FORMAT:
        raise InputError(
            say(
                "{} has format {}, newer than this numdrift reads. Upgrade numdrift.", marked_path(path), body["format"]
            )
        )
    if kind and (held := body["kind"]) != kind:
        if held not in NOTEBOOKS:
            raise ValueError(f"it holds {held}, not {kind}")
        raise InputError(
            say(
                "{path} is a capture of the kind {held}, not {kind}. Open it with {command}.",
                path=marked_path(path),
                held=code(held),
                kind=code(kind),
                command=code(f"numdrift run {NOTEBOOKS[held]} --engine file:path=..."),
            )
        )
    return dict(body)


def _in_header(path: Path, *keys: str) -> str:
    try:
        with safetensors.safe_open(path, "np") as file:
            header = json.loads((file.metadata() or {})[METADATA_KEY])
        return str(functools.reduce(operator.getitem, keys, header))
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        return ""


def capture_kind(path: Path) -> str:
    """What a numdrift capture holds; empty for any other file."""
    return _in_header(path, "kind")


def inside_kind(path: Path) -> str:
    """`layer_trace` or `gemm_kernels`, if the capture holds what that notebook saw inside the engine."""
    return _in_header(path, "inside", "kind")


def output_of(path: Path) -> str:
    """What the capture's vectors are: `embedding`, `scores`, or a generator's next-token `logits`."""
    return _in_header(path, "origin", "output")


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Whatever does not fit while a capture is being read is the file's fault."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        name = Private(excerpt(str(path), 300), marked_path(path).public())
        raise InputError(say("The capture {} does not exist. Check the path.", name)) from None
    except (OSError, safetensors.SafetensorError, AttributeError, LookupError, TypeError, ValueError) as error:
        reason = OutsideText(excerpt(str(error), 200))
        raise InputError(
            say("{} is not a whole numdrift capture ({}). Copy it again, or capture anew.", marked_path(path), reason)
        ) from None


@contextlib.contextmanager
def opened(path: Path, kind: str) -> Iterator[Message]:
    with _blaming(path):
        _body(path, kind)
        yield load_message(path)


def save_capture(path: Path, capture: Capture) -> None:
    message = capture.to_message()
    # A tensor rather than metadata, which safetensors limits in size.
    message.arrays["texts"] = np.frombuffer(json.dumps([item.to_json() for item in capture.inputs]).encode(), np.uint8)
    save_message(path, Message({"kind": EMBEDDINGS, **message.body}, message.arrays))


def load_capture(path: str | os.PathLike[str]) -> Capture | LogprobCapture:
    """Open a file from a report's `captures/` folder. `Lab.compare` takes what it returns."""
    if capture_kind(user_path(path)) == LOGPROBS:
        return load_logprob_capture(user_path(path))
    return load_vector_capture(path)


def load_vector_capture(path: str | os.PathLike[str]) -> Capture:
    """Of embeddings or scores."""
    with opened(user_path(path), EMBEDDINGS) as message:
        capture = Capture.from_message(message, _inputs_in(message.arrays["texts"].tobytes(), message.body["format"]))
        _check(capture)
    return capture


def load_captured_texts(path: Path) -> list[Input]:
    """The texts of a file of embeddings. Its vectors are checked, but never held in memory."""
    with _blaming(path):
        body, tensors = _body(path, EMBEDDINGS), stored_tensors(path)
        blocks = (block for name in sorted(tensors) for block in tensors[name].blocks())
        if body.get("crc32") is not None and body["crc32"] != _checksum(blocks):
            raise ValueError("its checksum does not match")
        return _inputs_in(tensors["texts"].read(), body["format"])


def _inputs_in(encoded: bytes, version: int) -> list[Input]:
    stored = json.loads(encoded)
    if not isinstance(stored, list):
        raise ValueError("its texts are not text")
    return [Input.from_json(from_format_1(item) if version == 1 else item) for item in stored]


def from_format_1(stored: object) -> object:
    """An input of that format, as `Input.to_json` writes it."""
    is_pair = isinstance(stored, str) and FORMAT_1_SEPARATOR in stored
    return str(stored).split(FORMAT_1_SEPARATOR, 1) if is_pair else stored


def _check(capture: Capture) -> None:
    count, schedule = len(capture.inputs), capture.schedule
    if not all(isinstance(part, dict) for part in (capture.settings, capture.environment, capture.origin)):
        raise ValueError("its metadata is damaged")
    if capture.vectors.ndim != 2 or len(capture.vectors) != count:
        raise ValueError("vectors and texts differ in number")
    if capture.token_ids is not None and len(capture.token_ids) != count:
        raise ValueError("token ids and texts differ in number")
    if schedule is not None and (
        schedule.shape[1:] != (len(SCHEDULE_COLUMNS),) or schedule.min() < 0 or schedule[:, 1].max() >= count
    ):
        raise ValueError("the schedule names rows that do not exist")


@dataclass
class Generation:
    """One batch. `settings` are those that the request stated."""

    prompts: list[list[int]]
    settings: dict[str, float]
    rows: list[Continuation]

    @property
    def sequences(self) -> list[list[int]]:
        return [prompt + row.tokens for prompt, row in zip(self.prompts, self.rows)]

    def seen(self, name: str) -> list[int]:
        """What the engine has told under that name. Empty if it tells nothing."""
        return [row.seen[name] for row in self.rows if name in row.seen]


@dataclass
class Exchange:
    """A text or a conversation that went through the engine's own tokenizer and template."""

    prompt: Input
    ids: list[int] | int | None = None  # that the model got; a server may tell only their number, or nothing
    row: int | None = None  # among the user's inputs
    probe: str = ""  # what numdrift added it for
    refusal: Sentence = field(default_factory=Sentence)
    chat_row: int | None = None  # in the generation `chat`


@dataclass(repr=False)
class LogprobCapture:
    """What a generator wrote after `texts`, with its logprobs. Of the `generations`, only `greedy` is required."""

    inputs: list[Input]
    settings: dict[str, Any]
    environment: dict[str, Any]
    origin: dict[str, Any]
    exchanges: list[Exchange] = field(default_factory=list)
    # docs/formats.md lists them
    generations: dict[str, Generation] = field(default_factory=dict)
    scores: dict[str, Sequence[Sequence[float | None]]] = field(default_factory=dict)  # prefill, by generation
    stops: list[tuple[int, bool | None]] = field(default_factory=list)  # each end token, and whether it ends a text
    unavailable: dict[str, Sentence] = field(default_factory=dict)  # what the engine refused, and why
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
    def token_ids(self) -> dict[str, list[list[int] | int | None]]:
        """What the engine made of the `plain` and of the `chat` prompts, the user's first."""
        kinds = {"plain": False, "chat": True}
        found = {
            name: [own.ids for own in self.exchanges if own.prompt.is_conversation == kinds[name]] for name in kinds
        }
        return {name: rows for name, rows in found.items() if rows}

    @property
    def main_sequences(self) -> list[list[int]]:
        """Prompt and greedy text by row. Probe prompts follow the user's."""
        return [ids for name in MAIN if name in self.generations for ids in self.generations[name].sequences]

    def first_row(self, name: str) -> int:
        """The row of that generation's first prompt."""
        if name == "again":  # an older capture has repeated other prompts
            name = next(own for own in MAIN[::-1] if own in self.generations)
        earlier = WITH_OWN_ROWS[: WITH_OWN_ROWS.index(SAME_PROMPTS.get(name, name))]
        return sum(len(self.generations[own].rows) for own in earlier if own in self.generations)

    def _repr_html_(self) -> str:
        return as_html(self)


def save_logprob_capture(path: Path, capture: LogprobCapture) -> None:
    content = {"texts": capture.inputs, **asdict(replace(capture, inputs=[], exchanges=[], spec=None, asked=None))}
    del content["inputs"], content["spec"], content["asked"]
    header = {name: content.pop(name) for name in ("settings", "environment", "origin")}
    content |= with_marks({"unavailable": capture.unavailable, "exchanges": list(map(vars, capture.exchanges))})
    encoded = np.frombuffer(json.dumps(plain(content)).encode(), np.uint8)
    save_message(path, Message({"kind": LOGPROBS, **header}, {"content": encoded}))


def load_logprob_capture(path: Path) -> LogprobCapture:
    with opened(path, LOGPROBS) as message:
        content = with_sentences(json.loads(message.arrays["content"].tobytes()))
        content["inputs"] = inputs = [Input.from_json(text) for text in content.pop("texts")]
        exchanges = content.get("exchanges") or _exchanges_of_format_1(inputs, content.get("token_ids", {}))
        content["exchanges"] = [{**own, "prompt": Input.of(own["prompt"])} for own in exchanges]
        capture = TypeAdapter(LogprobCapture).validate_python({**message.body, **content, "spec": None, "asked": None})
        if "greedy" not in capture.generations:
            raise ValueError("it has no greedy pass")
        rows = [row for generation in capture.generations.values() for row in generation.rows]
        if any(not len(row.tokens) == len(row.logprobs) == len(row.top) for row in rows):
            raise ValueError("tokens and logprobs differ in number")
    return capture


def _exchanges_of_format_1(inputs: list[Input], token_ids: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """It has the ids of the first texts, as `plain` prompts and in a `chat`."""
    return [
        {"prompt": prompt, "ids": ids, "row": row}
        for kind, rows in token_ids.items()
        for row, (prompt, ids) in enumerate(zip(in_chat(inputs, kind == "chat"), rows))
    ]


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a safetensors file, so that it can be read without the others, and in any dtype."""

    path: Path
    dtype: str
    shape: list[int]
    start: int
    size: int  # in bytes

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.size)

    def blocks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.size, BLOCK_BYTES):
                yield file.read(min(BLOCK_BYTES, self.size - done))


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    with safetensors.safe_open(path, "np"), path.open("rb") as file:  # the library checks the layout
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        base = file.tell()
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        tensors[name] = StoredTensor(path, entry["dtype"], entry["shape"], base + start, end - start)
    return tensors
