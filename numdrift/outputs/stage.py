"""One stage of a traced engine, replayed from the engine's own input to it. That costs a fraction of a whole pass."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from numdrift.engines.bench import Bench
from numdrift.engines.local import LocalGenerator, spec_for_hooks
from numdrift.measure.logprobs import logprob_limits
from numdrift.measure.stages import StageErrors, stage_limits
from numdrift.measure.verdict import Limits
from numdrift.method.deadline import check_time, is_past
from numdrift.method.edits import Hypothesis
from numdrift.method.fit import Entries, Fit, Floor, Output, fit
from numdrift.outputs.logprobs import Logprobs
from numdrift.records.captures import LogprobCapture
from numdrift.records.errors import ENGINE_FAILURES
from numdrift.records.progress import progress


@dataclass(frozen=True)
class Recorded:
    """A trace of one sequence."""

    folder: str
    ids: list[int]


class Stage(Output):
    """Its one entry holds all values of the stage."""

    kind = "stage"
    noun = "prompt"
    calibration = Logprobs.calibration

    def __init__(self, whole: Logprobs, recorded: Recorded, name: str) -> None:
        self.whole, self.recorded, self.name, self.components = whole, recorded, name, whole.components
        self._replays: dict[tuple[Hypothesis, str], np.ndarray | None] = {}
        values = self._ask(None, "float32")
        super().__init__(np.full((1, 1), np.nan) if values is None else values, np.zeros(1, int), 1, whole.precisions)

    @property
    def can_be_replayed(self) -> bool:
        return bool(self.judged.all()) and all(self._value((), each) is not None for each in ("float32", "float64"))

    def _ask(self, recipe: dict | None, precision: str) -> np.ndarray | None:
        """Without a recipe, the engine's own values."""
        request = {"recipe": recipe, "stage": self.name, "precision": precision, "device": self.whole.replay.device}
        value = self.whole.reference.call("stage_value", **request, **vars(self.recorded)).arrays.get("value")
        return value[None] if value is not None and np.isfinite(value).all() else None

    def _value(self, hypothesis: Hypothesis, precision: str) -> np.ndarray | None:
        if (hypothesis, precision) not in self._replays:
            if hypothesis:
                check_time()
            recipe = self.whole.unquantized(self.whole.recipe_under(hypothesis))
            self._replays[hypothesis, precision] = self._ask(vars(recipe), precision)
        return self._replays[hypothesis, precision]

    def limits(self, precision: str) -> Limits:
        return stage_limits(precision)

    def replay_all(self, hypotheses: Sequence[Hypothesis], entries: Entries) -> list[np.ndarray | None]:
        return [self._value(hypothesis, "float32") for hypothesis in hypotheses]

    def expected(self, hypothesis: Hypothesis) -> np.ndarray:
        exact = self._value(hypothesis, "float64")
        assert exact is not None
        return exact

    def floor(self, hypothesis: Hypothesis, precision: str, errors: np.ndarray) -> Floor:
        rounded = self._value(hypothesis, precision)
        return Floor.of(np.abs((np.nan if rounded is None else rounded) - self.expected(hypothesis)).mean(1))

    def noise(self, entries: Entries, under: Hypothesis = ()) -> float:
        return logprob_limits("float32").rounding * float(self.floor((), "float32", np.zeros(1)).each[0])

    def choose(self, fit: Fit, held_out: np.ndarray) -> Entries:
        return self.entries


def _first_above_its_floor(whole: Logprobs, recorded: Recorded) -> Stage | None:
    """The first whose own error is a defect, if any."""
    precision = fit(whole).precision
    request = {"recipe": vars(whole.recipe), "row": 0, "vector": np.empty(0), "precision": precision}
    reply = whole.reference.call("stage_errors", **request, **vars(recorded), device=whole.replay.device)
    for name in reply.body["stages"]:
        errors = StageErrors(name, np.zeros(len(recorded.ids)), *reply.arrays[name], precision)  # type: ignore[call-arg]
        if errors.own_ratio > stage_limits(precision).defect:
            return Stage(whole, recorded, name)
    return None


@contextlib.contextmanager
def traced(bench: Bench, capture: LogprobCapture, output: Logprobs) -> Iterator[Stage | None]:
    """The first wrong stage. None if the engine cannot be traced, or no stage stands out."""
    with tempfile.TemporaryDirectory(dir=bench.folder, prefix=".trace-") as folder:
        stage = None
        if capture.spec.engine.can_trace and capture.settings.get("tensor_parallel_size", 1) == 1 and not is_past():
            try:
                stage = _first_wrong_stage(bench, capture, output, folder)
            except ENGINE_FAILURES as error:
                progress(f"{capture.spec.name}: going on without a trace: {error}")
        yield stage


def _first_wrong_stage(bench: Bench, capture: LogprobCapture, output: Logprobs, folder: str) -> Stage | None:
    spec, _ = spec_for_hooks(capture.spec, capture.settings, in_batches=False)
    own, family = output.sequences[output.screened[0]], str(bench.model.config.get("model_type"))
    ids = LocalGenerator(bench, spec).trace(family, own.ids[: own.start], len(own.ids) - own.start, folder)
    return _first_above_its_floor(output, Recorded(folder, ids)) if ids else None
