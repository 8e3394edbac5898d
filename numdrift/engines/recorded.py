"""An engine's values for one sequence, in the files of `workers/tracing/recorder.py`, and each way to get them."""

from __future__ import annotations

import contextlib
import importlib
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from numdrift.engines.kinds.given import is_module, own_model
from numdrift.engines.spec import EngineSpec
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import NO_TEXT, Input, as_given
from numdrift.records.errors import EngineError
from numdrift.records.sentences import said_by, say

RECORD_FORMAT = 1


@dataclass(frozen=True, eq=False)
class Recorded:
    paths: list[str]  # one for each rank
    ids: list[int]
    row: int = 0  # among the sequences in those files
    text: Input = NO_TEXT
    vector: np.ndarray = field(default_factory=lambda: np.empty(0))  # what the engine returned, if that is known


def rows_recorded(traced: Capture, rows: list[int]) -> list[Recorded]:
    """`traced` is a worker's reply to `trace`."""
    assert traced.inside and traced.token_ids
    paths = traced.inside.body["paths"]
    return [
        Recorded(paths, traced.token_ids[row].tolist(), row, traced.inputs[row], traced.vectors[row]) for row in rows
    ]


def record_facts(path: Path) -> dict[str, Any]:
    """What a file of `nd.record` says about itself. Empty for any other file."""
    unreadable = (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError)
    with contextlib.suppress(*unreadable), safetensors.safe_open(path, "np") as file:
        return dict(json.loads(file.metadata()["numdrift_record"]))
    return {}


def runs_here(spec: EngineSpec) -> bool:
    """Whether it is the user's own code, and may use PyTorch."""
    return spec.function is not None and "torch" in sys.modules


def record_here(spec: EngineSpec, batch: list[Input], text: Input, ids: list[int], path: Path) -> Recorded:
    """Calls the user's module once more on the text, or their function on the `batch` that holds it."""
    assert spec.function
    try:
        with importlib.import_module("numdrift.workers.tracing.recorder").record(path, ids):
            if is_module(spec.function):
                own_model().logits_of(spec.function, ids[:-1])
            else:
                spec.function(as_given(batch))
    except Exception as error:  # the function may take only the whole list, or compute without PyTorch
        raise EngineError(say("its inside could not be recorded: {}", said_by(error))) from error
    return Recorded([str(path)], record_facts(path)["token_ids"], text=text)
