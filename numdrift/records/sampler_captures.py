"""What an engine's sampler paths did, and its file. docs/formats.md describes the format."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.protocol.channel import Message
from numdrift.protocol.sampling import FilterCase, FilterOutcome
from numdrift.records.captures import opened, save_message
from numdrift.records.files import digest

KIND = "sampler"


@dataclass
class FilterTrial:
    """One case on one path.

    Its `role` is `grid` for a test case, `smallest` for a shrunk failure, `memory` for the probe of which cells each
    row uses, or `pytorch` for a failing case that was run again on the PyTorch path.
    """

    role: str
    case: FilterCase
    outcome: FilterOutcome
    copied: FilterOutcome | None = None  # on a contiguous copy of the view, where the strided result was in doubt
    used: np.ndarray | None = None  # role `memory`: (rows, cells) that each row really used


@dataclass
class PathRecord:
    name: str
    how: str = ""  # "interpreted on a CPU", "planted"; or why it could not run
    trials: list[FilterTrial] = field(default_factory=list)
    error: str = ""  # the exception that kept it from running; unlike `how`, it may quote anything

    def of(self, role: str) -> list[FilterTrial]:
        return [trial for trial in self.trials if trial.role == role]


@dataclass
class SamplerCapture:
    paths: list[PathRecord]
    production: dict[str, list[tuple[int, str]]]  # by place: from how many rows, which path
    environment: dict[str, Any]
    origin: dict[str, Any]


def save_sampler_capture(path: Path, capture: SamplerCapture) -> None:
    arrays: dict[str, np.ndarray] = {}

    def stored(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            packed = np.packbits(value) if value.dtype == bool else value
            name = digest(packed.tobytes().hex(), packed.shape, str(packed.dtype))  # paths share their logits
            arrays[name] = packed
            return {"tensor": name, **({"bits": value.shape} if value.dtype == bool else {})}
        if isinstance(value, (PathRecord, FilterTrial, FilterCase, FilterOutcome)):
            return {name: stored(item) for name, item in vars(value).items()}
        return [stored(item) for item in value] if isinstance(value, list) else value

    save_message(path, Message({"kind": KIND, **vars(capture), "paths": stored(capture.paths)}, arrays))


def load_sampler_capture(path: Path) -> SamplerCapture:
    with opened(path, KIND) as message:

        def restored(fields: dict[str, Any]) -> dict[str, Any]:
            return {name: tensor(item) if isinstance(item, dict) else item for name, item in fields.items()}

        def tensor(link: dict[str, Any]) -> np.ndarray:
            array = message.arrays[link["tensor"]]
            if "bits" not in link:
                return array
            return np.unpackbits(array)[: np.prod(link["bits"])].astype(bool).reshape(link["bits"])

        def trial(fields: dict[str, Any]) -> FilterTrial:
            case = FilterCase(**restored(fields["case"]))
            outcome, copied = (fields[key] and FilterOutcome(**restored(fields[key])) for key in ("outcome", "copied"))
            if outcome.kept is not None and outcome.kept.shape != case.addresses().shape:
                raise ValueError("a kept set does not fit its logits")
            return FilterTrial(fields["role"], case, outcome, copied, fields["used"] and tensor(fields["used"]))

        def record(fields: dict[str, Any]) -> PathRecord:
            trials = [trial(each) for each in fields["trials"]]
            if not trials and "error" not in fields:  # earlier releases put the exception into `how`
                return PathRecord(fields["name"], error=fields["how"])
            return PathRecord(fields["name"], fields["how"], trials, fields.get("error", ""))

        body = message.body
        paths = [record(fields) for fields in body["paths"]]
        return SamplerCapture(paths, body["production"], body["environment"], body["origin"])
