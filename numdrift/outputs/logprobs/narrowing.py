"""Trace one text through a live engine, so that changes need only be tried on its first wrong stage."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator

import numpy as np

from numdrift.causes.deadline import is_past
from numdrift.causes.edits import Hypothesis, edited
from numdrift.causes.generators.case import Case
from numdrift.causes.probe import Probe
from numdrift.engines.bench import Bench
from numdrift.engines.generators import LocalGenerator
from numdrift.engines.hooks import spec_for_hooks
from numdrift.engines.local import LocalEngine
from numdrift.measure.logprobs import logprob_limits
from numdrift.measure.stages import StageErrors, stage_limits
from numdrift.records.errors import ENGINE_FAILURES
from numdrift.records.logprob_captures import LogprobCapture
from numdrift.records.wording import progress


@contextlib.contextmanager
def first_wrong_stage(bench: Bench, capture: LogprobCapture, case: Case) -> Iterator[tuple[str, Probe | None]]:
    """Its name, and its replay. Neither if the engine cannot be traced, or no stage stands out."""
    with tempfile.TemporaryDirectory(dir=bench.folder, prefix=".trace-") as folder:
        found: tuple[str, Probe | None] = ("", None)
        if capture.spec.is_local and capture.settings.get("tensor_parallel_size", 1) == 1 and not is_past():
            try:
                found = _traced(bench, capture, case, folder)
            except ENGINE_FAILURES as error:
                progress(f"{capture.spec.subject}: going on without a trace: {error}")
        yield found


def _traced(bench: Bench, capture: LogprobCapture, case: Case, folder: str) -> tuple[str, Probe | None]:
    spec, _ = spec_for_hooks(capture.spec, capture.settings, in_batches=False)
    engine = LocalGenerator(LocalEngine(spec, bench.model, None, False, bench.logs), 0, False, False)
    own, family = case.scorer.sequences[case.screened[0]], str(bench.model.config.get("model_type"))
    ids = engine.trace(family, own.ids[: own.start], len(own.ids) - own.start, folder)
    if not ids:
        return "", None
    precision, place = case.fit().precision, {"folder": folder, "ids": ids, "device": case.scorer.device}
    request = {"recipe": vars(case.recipe), "row": 0, "vector": np.empty(0), "precision": precision}
    reply = case.reference.call("stage_errors", **request, **place)
    stages = (StageErrors(name, np.zeros(len(ids)), *reply.arrays[name], precision) for name in reply.body["stages"])  # type: ignore[call-arg]
    stage = next((each.name for each in stages if each.own_ratio > stage_limits(precision).defect), "")
    if not stage:
        return "", None

    def value(recipe: dict | None, arithmetic: str = "float32") -> np.ndarray | None:
        request = {"recipe": recipe, "stage": stage, "precision": arithmetic}
        return case.reference.call("stage_value", **request, **place).arrays.get("value")

    def run(hypothesis: Hypothesis) -> np.ndarray | None:
        return value(vars(case.replayed(edited(case.recipe, hypothesis))))

    reported, plain, exact = value(None), run(()), value(vars(case.recipe), "float64")
    if reported is None or plain is None or exact is None or not np.isfinite(reported).all():
        return stage, None
    return stage, Probe(reported, run, logprob_limits("float32").rounding * float(np.abs(plain - exact).mean()))
