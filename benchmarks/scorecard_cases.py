"""What the scorecards share: a case, and how it is judged, scored and recorded."""

from __future__ import annotations

import contextlib
import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import safetensors.numpy
from scorecard_models import ModelPlan, Models, Overflow

import numdrift as nd
from numdrift.engines import pool

ONE_FAULT = "one fault"
TWO_FAULTS = "two faults"
OUTSIDE = "outside the catalogue"
HEALTHY = "healthy"
# Requests to a worker that do not run the network.
FREE_REQUESTS = (*pool.TOKENIZER_REQUESTS, "describe", "editable")


@dataclass(frozen=True)
class NamedCause:
    id: str
    evidence: str
    detail: str


@dataclass(frozen=True)
class PlantedFault:
    """What counts as naming one fault."""

    ids: Sequence[str] = ()  # any of these is right; none for a fault outside the catalogue
    part: str = ""  # changes with one effect are one cause, so any id is right whose detail names this part
    is_visible: bool = True  # false if the planting code has measured that it lies under the floor

    def is_named_by(self, cause: NamedCause) -> bool:
        if self.part:
            return self.part in cause.detail
        return cause.id in self.ids


@dataclass(frozen=True)
class ScorecardCase:
    """An engine's saved outputs, and what was planted in that engine."""

    kind: str  # "embeddings", "logprobs" or "scores"
    group: str
    description: str
    model: ModelPlan
    dtype: str
    faults: list[PlantedFault]
    inputs: list[Any]  # texts, pairs of texts, or the token ids of rollouts
    outputs: np.ndarray  # a row for each input; for a rollout, the logprobs of its last tokens

    def __str__(self) -> str:
        return f"{self.model.name.rpartition('/')[2]}, {self.dtype}, {self.description}"


@dataclass(frozen=True)
class CaseOutcome:
    """What numdrift said of a case."""

    verdict: str
    noise_ratio: float | None
    causes: list[NamedCause]
    replays: int  # inputs that the reference ran for the diagnosis

    def __str__(self) -> str:
        causes = " | ".join(f"{cause.id} {cause.evidence}: {cause.detail}" for cause in self.causes)
        return f"{self.verdict}, in {self.replays} replays. {causes}"


@dataclass
class CaseSelection:
    """Picks cases by their model and position alone: the first of each group, and from there one in `every`."""

    every: int = 1
    models: Sequence[str] = ()  # parts of their names; all models if empty
    _seen: Counter[str] = field(default_factory=Counter)

    def has_model(self, name: str) -> bool:
        return not self.models or any(part in name for part in self.models)

    def takes_next(self, group: str) -> bool:
        position = self._seen[group]
        self._seen[group] += 1
        return position % self.every == 0


def judge(case: ScorecardCase, models: Models) -> CaseOutcome:
    """Diagnose the outputs as a user would, who knows the model, the inputs and the dtype."""
    with contextlib.redirect_stdout(io.StringIO()):
        lab = nd.Lab(models.path(case.model), case.kind)
        if case.kind == "logprobs":
            path = _save_rollouts(case, models.folder / "rollouts.jsonl")
            capture = lab.capture({"kind": "file", "path": path, "dtype": case.dtype})
        else:
            capture = lab.capture(case.outputs, case.inputs, dtype=case.dtype)
        comparison = lab.compare(capture)
        with _counting_replays() as replays:
            finding = lab.diagnose(comparison).finding
    causes = [NamedCause(cause.id, cause.evidence, str(cause.detail)) for cause in finding.causes]
    return CaseOutcome(finding.verdict, finding.metrics.get("noise_ratio"), causes, sum(replays))


def _save_rollouts(case: ScorecardCase, path: Path) -> Path:
    with path.open("w") as file:
        for ids, logprobs in zip(case.inputs, case.outputs.tolist()):
            start = len(ids) - len(logprobs)
            rollout = {"prompt_ids": ids[:start], "completion_ids": ids[start:], "logprobs": logprobs}
            print(json.dumps(rollout), file=file)
    return path


@contextlib.contextmanager
def _counting_replays() -> Iterator[list[int]]:
    """Gives a list that grows by the number of inputs in each request to a worker."""
    replays, call = [], pool.call

    def counted(launch: pool.Launch, identity: str, load: dict[str, Any], op: str, /, **arguments: Any) -> Any:
        if op not in FREE_REQUESTS:
            sequences = sum(len(set(own["wanted"][0])) for own in arguments.get("asked", ()))
            replays.append(max(len(arguments.get("jobs", ())), sequences or len(arguments.get("sequences", ())), 1))
        return call(launch, identity, load, op, **arguments)

    with mock.patch.object(pool, "call", counted):
        yield replays


def score(case: ScorecardCase, outcome: CaseOutcome) -> dict[str, int]:
    """The case's part in each column of the scorecard."""
    visible = [fault for fault in case.faults if fault.is_visible]
    confirmed = [cause for cause in outcome.causes if cause.evidence == "confirmed"]
    wrong = [cause for cause in outcome.causes if not any(fault.is_named_by(cause) for fault in case.faults)]

    def cover_all_faults(causes: list[NamedCause]) -> bool:
        return bool(visible) and all(any(map(fault.is_named_by, causes)) for fault in visible)

    return {
        "cases": 1,
        "with a fault under the floor": len(visible) < len(case.faults),
        "defect": outcome.verdict == "defect",
        "inconclusive": outcome.verdict == "inconclusive",
        "named": cover_all_faults(outcome.causes),
        "confirmed": cover_all_faults(confirmed),
        "wrong confirmed": any(cause.evidence == "confirmed" for cause in wrong),
        "wrong suspected": any(cause.evidence == "suspected" for cause in wrong),
        "replays": outcome.replays,
    }


@dataclass(frozen=True)
class RecordedCase:
    case: ScorecardCase
    outcome: CaseOutcome  # when it was recorded
    weights: str  # the digest of the model that gave the outputs

    def judge_again(self, models: Models) -> CaseOutcome:
        if models.digest(self.case.model) != self.weights:
            raise RuntimeError(
                f"The model {self.case.model.name} has other weights here than in the recording, so the outputs do not"
                " fit it. Use the versions of requirements/constraints.txt on x86-64, or record the cases again."
            )
        return judge(self.case, models)


def save_recording(path: Path, recorded: list[RecordedCase]) -> None:
    """A line for each case goes into `path`, and the outputs into a safetensors file beside it."""
    records = [asdict(entry) for entry in recorded]
    outputs = {str(line): np.ascontiguousarray(record["case"].pop("outputs")) for line, record in enumerate(records)}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    safetensors.numpy.save_file(outputs, path.with_suffix(".safetensors"))


def load_recording(path: Path) -> list[RecordedCase]:
    outputs = safetensors.numpy.load_file(path.with_suffix(".safetensors"))
    records = [json.loads(line) for line in path.read_text().splitlines()]
    return [
        RecordedCase(_case(record["case"], outputs[str(line)]), _outcome(record["outcome"]), record["weights"])
        for line, record in enumerate(records)
    ]


def _case(record: dict[str, Any], outputs: np.ndarray) -> ScorecardCase:
    model = record["model"]
    overflow = Overflow(**model["overflow"]) if model["overflow"] else None
    parts = {
        "model": ModelPlan(model["name"], model["seed"], overflow),
        "faults": [PlantedFault(**fault) for fault in record["faults"]],
        "inputs": [tuple(item) if isinstance(item, list) else item for item in record["inputs"]],
    }
    return ScorecardCase(**record | parts, outputs=outputs)


def _outcome(record: dict[str, Any]) -> CaseOutcome:
    return CaseOutcome(**record | {"causes": [NamedCause(**cause) for cause in record["causes"]]})
