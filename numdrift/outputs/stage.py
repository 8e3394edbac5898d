"""One stage of a traced engine, replayed from the engine's own input to it. That costs a fraction of a whole pass."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from numdrift.engines.bench import Bench
from numdrift.engines.local import LocalGenerator, spec_for_hooks
from numdrift.engines.recorded import Recorded, record_facts, record_here, rows_recorded, runs_here
from numdrift.measure.logprobs import logprob_limits
from numdrift.measure.stages import EPSILON, first_out_of_bounds, stage_limits
from numdrift.measure.verdict import Limits
from numdrift.method.deadline import check_time, is_past
from numdrift.method.edits import Hypothesis
from numdrift.method.fit import Entries, Fit, Floor, Output
from numdrift.outputs.logprobs import Logprobs
from numdrift.outputs.placement import Inspection, Placement, stages_in
from numdrift.protocol.capture import Capture
from numdrift.records.captures import LogprobCapture
from numdrift.records.errors import ENGINE_FAILURES, EngineError
from numdrift.records.progress import progress
from numdrift.records.sentences import Sentence, said_by, say


@dataclass(frozen=True)
class Look:
    """What a trace during a diagnosis has shown. With a `placement`, `ask` is about the record that shows it."""

    placement: Placement | None = None
    remark: Sentence | None = None  # why it has shown no place
    ask: Callable | None = None


class Stage(Output):
    """Its one entry holds all values of the stage."""

    kind = "stage"
    noun = "prompt"
    calibration = Logprobs.calibration

    def __init__(self, whole: Logprobs, ask: Callable, name: str) -> None:
        self.whole, self.ask, self.name, self.components = whole, ask, name, whole.components
        self._replays: dict[tuple[Hypothesis, str], np.ndarray | None] = {}
        values = self._ask(None, "float32")
        super().__init__(np.full((1, 1), np.nan) if values is None else values, np.zeros(1, int), 1, whole.precisions)

    @property
    def can_be_replayed(self) -> bool:
        return bool(self.judged.all()) and all(self._value((), each) is not None for each in ("float32", "float64"))

    def _ask(self, recipe: dict | None, precision: str) -> np.ndarray | None:
        """Without a recipe, the engine's own values."""
        value = self.ask("stage_value", recipe=recipe, stage=self.name, precision=precision).arrays.get("value")
        return value[None] if value is not None and np.isfinite(value).all() else None

    def _value(self, hypothesis: Hypothesis, precision: str) -> np.ndarray | None:
        if (hypothesis, precision) not in self._replays:
            if hypothesis:
                check_time()
            recipe = self.whole.unquantized(self.whole.recipe_under(hypothesis, self.whole.screened[0]))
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


def activations_folder(bench: Bench) -> tempfile.TemporaryDirectory[str]:
    """Activations are large, so the workers hand them to each other in files."""
    return tempfile.TemporaryDirectory(dir=bench.folder, prefix=".trace-")


@contextlib.contextmanager
def looked_into(
    bench: Bench, capture: Capture | LogprobCapture, precision: str, record: Callable[[str], Recorded]
) -> Iterator[Look]:
    """`record` fills a folder. Nothing is seen of an engine that cannot be traced."""
    spec, look = capture.spec, Look()
    is_whole = all(spec.get(key, 1) == 1 for key in spec.engine.parallel_keys if key != "tensor_parallel_size")
    with activations_folder(bench) as folder:
        if (runs_here(spec) or (spec.engine.can_trace and is_whole)) and not is_past():
            progress(f"{spec.name}: tracing one text")
            try:
                look = _look(bench, capture, precision, record(folder))
            except ENGINE_FAILURES as error:
                progress(f"{spec.name}: going on without a trace: {error}")
                look = Look(remark=None if spec.function else say("It could not be traced: {}", said_by(error)))
        yield look


def _look(bench: Bench, capture: Capture | LogprobCapture, precision: str, recorded: Recorded) -> Look:
    settings = capture.settings
    if capture.spec.function:
        facts = record_facts(Path(recorded.paths[0]))
        settings, precision = facts, precision_of(facts, settings.get("dtype"))
    device = bench.reference.device_for(settings.get("device"))
    inspection = Inspection(bench.reference, precision, device, bool(settings.get("cuts_toward_zero")))
    trace = inspection.measured([recorded], [0])
    if not trace.body["is_lined_up"]:
        return Look(remark=say("Its values could not be lined up with the reference's, so no stage is named."))
    culprit = first_out_of_bounds(stages_in(trace))
    if culprit and culprit.own_ratio > stage_limits(precision).defect:
        return Look(Placement.of(trace), ask=lambda op, **more: inspection.ask(op, recorded, **more))
    if changes := not capture.spec.function and spec_for_hooks(capture.spec, settings, in_batches=False)[1]:
        return Look(remark=say("No stage stands out in a trace of one text, which needed {}.", changes[0]))
    return Look(remark=say("No stage stands out in a trace of one text."))


def precision_of(facts: dict, stated: str | None) -> str:
    """Of a record. Its products tell the dtype, unless the user has."""
    dtype = next((own for own in (stated, facts["dtype"]) if own in EPSILON), "float32")
    return "tf32" if dtype == "float32" and facts["tf32"] else dtype


def record_sequence(bench: Bench, capture: LogprobCapture, output: Logprobs, row: int, folder: str) -> Recorded:
    own = output.sequences[row]
    if capture.spec.function:
        return record_here(capture.spec, capture.inputs, capture.inputs[row], own.ids, Path(folder, "0"))
    spec, _ = spec_for_hooks(capture.spec, capture.settings, in_batches=False)
    paths, ids = LocalGenerator(bench, spec).trace(own.ids[: own.start], len(own.ids) - own.start, folder)
    if not ids:
        raise EngineError(say("the model did not get the text from its start."))
    return Recorded(paths, ids)


def record_text(bench: Bench, capture: Capture, rows: list[int], row: int, folder: str) -> Recorded:
    """The text of `row`, in the batch of these `rows`."""
    texts = [capture.inputs[own] for own in rows]
    if capture.spec.function:
        ids = bench.reference.token_ids([capture.inputs[row]])[0].tolist()
        return record_here(capture.spec, texts, capture.inputs[row], ids, Path(folder, "0"))
    engine = bench.local_engine(spec_for_hooks(capture.spec, capture.settings)[0])
    reply = engine.call("trace", texts=texts, keep=[rows.index(row)], folder=folder)
    return rows_recorded(Capture.from_message(reply, texts), [rows.index(row)])[0]
