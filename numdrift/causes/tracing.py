"""Trace one sequence through a live engine, so that edits need only be tried on its first wrong stage."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator

from numdrift.engines.bench import Bench
from numdrift.engines.local import LocalGenerator, spec_for_hooks
from numdrift.method.deadline import is_past
from numdrift.outputs.logprobs import Logprobs
from numdrift.outputs.stage import Recorded, Stage, first_wrong_stage
from numdrift.records.captures import LogprobCapture
from numdrift.records.errors import ENGINE_FAILURES
from numdrift.records.progress import progress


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
    return first_wrong_stage(output, Recorded(folder, ids)) if ids else None
