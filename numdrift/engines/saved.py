"""Engine `file`: vectors and captures that were made elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from numdrift.inputs.decoding import existing_file
from numdrift.inputs.limits import VECTOR_GB, check_bytes
from numdrift.inputs.scores import read_scores
from numdrift.inputs.texts import texts_of_capture
from numdrift.inputs.vectors import read_vectors
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input
from numdrift.records.captures import capture_kind, load_capture
from numdrift.records.errors import InputError
from numdrift.records.logprob_captures import LogprobCapture
from numdrift.records.sampler_captures import SamplerCapture
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count, excerpt

AnyCapture = TypeVar("AnyCapture", Capture, LogprobCapture, SamplerCapture)


def read_recorded(spec: EngineSpec, load: Callable[[Path], AnyCapture]) -> AnyCapture:
    """Findings and figures say when a capture does not come from this run."""
    path = existing_file(spec.get("path"), "the capture")
    check_bytes(path, VECTOR_GB)
    capture = load(path)
    capture.origin["recorded"] = str(capture.origin.get("date", "an unknown day"))[:10]
    return capture


def read_saved(spec: EngineSpec, texts: list[Input], labels: list[str] | None = None) -> Capture:
    """With the model's `labels`, the file holds scores."""
    path, key = existing_file(spec.get("path"), "vectors"), spec.get("key", "")
    if capture_kind(path):
        if key not in ("", "vectors"):
            raise InputError(f"{path} is a capture, and has no field `{excerpt(key)}`. Leave `key` out.")
        capture = read_recorded(spec, load_capture)
    elif labels:
        scores, stored_as = read_scores(path, key, labels, len(texts), texts)
        capture = Capture(scores, settings={"stored_as": stored_as}, inputs=texts)
    else:
        vectors, stored_as = read_vectors(path, key, texts)
        capture = Capture(vectors, settings={"stored_as": stored_as}, inputs=texts)
    if len(capture.vectors) != len(texts):
        hint = " It looks transposed." if capture.vectors.shape[1] == len(texts) else ""
        raise InputError(
            f"{path} holds {count(len(capture.vectors), 'vector')} for {count(len(texts), 'text')}.{hint} "
            "Give the texts that were embedded with `--texts`: one per row, in the same order."
        )
    if capture.inputs != texts:
        row = next(row for row, (saved, given) in enumerate(zip(capture.inputs, texts)) if saved != given)
        raise InputError(f"{path} was captured on other texts, from row {row} on. Give the same texts with `--texts`.")
    if spec.get("dtype"):
        capture.settings["dtype"] = spec.get("dtype")
    return capture


def texts_of(spec: EngineSpec) -> list[Input]:
    """Those of the capture that a `file` engine names."""
    if spec.kind != "file" or not capture_kind(path := existing_file(spec.get("path"), "vectors")):
        raise InputError(f"{spec.subject} needs texts. Give them as the second argument of `capture`.")
    return texts_of_capture(path)


def require_file(spec: EngineSpec | None) -> None:
    """A file suits an experiment or not by what it holds, so a missing one would be blamed for its content."""
    if spec and spec.kind == "file":
        existing_file(spec.get("path"), "saved outputs")
