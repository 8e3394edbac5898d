"""04_layer_trace: which stage creates the error?"""

from __future__ import annotations

import tempfile
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field

from numdrift.causes.catalogue import cause
from numdrift.inputs.parameters import EmbeddingParameters, Words
from numdrift.measure.errors import FLOAT16_MAX, relative_error
from numdrift.measure.stages import StageErrors, differing_weights, first_out_of_bounds, stage_limits
from numdrift.measure.verdict import Comparison, largest
from numdrift.protocol.capture import Capture
from numdrift.protocol.devices import repeats_its_bits
from numdrift.records.errors import InputError
from numdrift.records.results import Finding
from numdrift.records.spec import EngineSpec, parse_spec
from numdrift.records.wording import count, listing, progress, size, times
from numdrift.studies.impact import impact_of
from numdrift.studies.inside import InsideStudy, opened, worst_rows
from numdrift.studies.judging import Measured, compare, stated_dtype, tf32_of
from numdrift.studies.study import ENGINE_FAILURES, Verdicts

CONTROL_FACTOR, CONTROL_TEXTS = 1.01, 4


class LayerTraceParameters(EmbeddingParameters):
    follow: int = Field(3, ge=1, le=32)
    rows: Words = []


@dataclass
class Trace(Measured):
    rows: list[int]
    precision: str
    checks: dict[str, bool]  # all must hold for the trace to mean anything
    stages: list[StageErrors] = field(default_factory=list)
    other_weights: dict[str, float] = field(default_factory=dict)


class LayerTrace(InsideStudy[LayerTraceParameters]):
    name = "layer_trace"
    default_dtypes = ("bfloat16",)

    def __init__(self, parameters: LayerTraceParameters) -> None:
        super().__init__(parameters)
        if not all(row.isdecimal() and int(row) < len(self.texts) for row in parameters.rows):
            raise InputError(f"`rows` takes row numbers from 0 to {len(self.texts) - 1}, such as 3,17.")
        self.traces: list[Trace] = []
        self.control: Trace | None = None

    def trace(self) -> pd.DataFrame:
        """Trace each engine. Returns a row for each engine and stage, with its worst token."""
        self.start_over()
        self.traces = []
        for spec in self.specs:
            try:
                trace = self._trace(spec, self.texts, [int(row) for row in dict.fromkeys(self.parameters.rows)])
            except ENGINE_FAILURES as error:
                self.record_failure(spec, error)
                continue
            self.traces.append(trace)
            self.record_engine(spec, trace.capture)
            self.record_measured(trace)
        return self.per_stage()

    def _trace(
        self, spec: EngineSpec, texts: list[str], rows: list[int], plant: tuple[str, float] | None = None
    ) -> Trace:
        lab = self.lab
        users = lab.capture(spec, texts)
        comparison = compare(lab.reference, spec, users)
        rows = rows or worst_rows(comparison, lab.reference.lengths(texts), self.parameters.follow)
        open_spec, changes = opened(spec, users)
        engine = lab.local_engine(open_spec)
        untraced = engine.embed(texts) if changes else users
        progress(f"{spec.subject}: tracing rows {listing(rows)} inside the batch of {len(texts)}")
        precision = tf32_of(users) or stated_dtype(users) or "float32"
        place = {"precision": precision, "device": lab.reference.device_for(users.settings["device"])}
        with tempfile.TemporaryDirectory(dir=lab.out, prefix=".trace-") as folder:
            reply = engine.call("trace", family=self.family, texts=texts, keep=rows, folder=folder, plant=plant)
            theirs = engine.call("fingerprints", family=self.family).arrays
            capture, report = Capture.from_message(reply, texts), reply.body["trace"]
            capture.origin = users.origin
            ours = lab.reference.cached("fingerprints", **place)
            checks = _checks(capture, rows, report, ours.body["stages"])
            trace = Trace(spec, capture, comparison, Finding(spec.subject, "not-run", ""), rows, precision, checks)
            if not plant:
                trace.checks["the hooks leave the output unchanged"] = _is_unchanged(capture, untraced, comparison)
            if all(trace.checks.values()):
                trace.stages = self._replay(trace, folder, place)
        trace.other_weights = differing_weights(ours.arrays, theirs, precision)
        trace.finding = self._finding(trace)
        if trace.finding.verdict == "defect" and not plant:  # a planted fault is in the traced pass only
            trace.finding.summary = f"{impact_of(comparison)} {trace.finding.summary}"
        trace.finding.metrics["weights_compared"] = len(ours.arrays.keys() & theirs.keys())
        if not report["detailed"]:
            trace.finding.summary += f" The family `{self.family}` is not mapped, so only block boundaries were traced."
        if changes:
            _note_changes(trace.finding, changes, users, untraced, comparison)
        return trace

    def _replay(self, trace: Trace, folder: str, place: dict[str, str]) -> list[StageErrors]:
        reference, ids = self.lab.reference, trace.capture.token_ids or []
        replies = [
            reference.call(
                "stage_errors",
                vector=trace.capture.vectors[row],
                **{"recipe": asdict(reference.recipe), "folder": folder, "row": row, "ids": ids[row].tolist(), **place},
            )
            for row in trace.rows
        ]
        stages = []
        for name in replies[0].body["stages"]:
            parts = [reply.arrays[name] for reply in replies]
            rows = np.repeat(trace.rows, [part.shape[1] for part in parts])
            accumulated, accumulated_floor, own, own_floor, peak = np.concatenate(parts, 1)
            stages.append(
                StageErrors(name, rows, accumulated, accumulated_floor, own, own_floor, peak, trace.precision)
            )
        return stages

    def _finding(self, trace: Trace) -> Finding:
        subject, comparison = trace.spec.subject, trace.comparison
        if failed := [name for name, held in trace.checks.items() if not held]:
            return Finding(
                subject,
                "inconclusive",
                f"The trace failed its own checks, so it locates nothing: not true that {listing(failed)}.",
            )
        limits, culprit = stage_limits(trace.precision), first_out_of_bounds(trace.stages)
        worst = max(trace.stages, key=lambda stage: np.nan_to_num(stage.own_ratio))
        loudest = max(trace.stages[:-1], key=lambda stage: np.nan_to_num(largest(stage.peak)))
        finding = Finding(subject, "rounding", "")
        finding.metrics = {
            "noise_ratio": worst.own_ratio,
            "end_to_end_ratio": largest(comparison.ratios),
            "rows": trace.rows,
            "stages": len(trace.stages),
            "stages_out_of_bounds": [stage.name for stage in trace.stages if stage.own_ratio > limits.defect],
            "differing_weights": sorted(trace.other_weights),
            "largest_activation": largest(loudest.peak),
            "largest_activation_at": loudest.name,
        }
        expected = self.lab.reference.token_ids(trace.capture.texts)
        retokenized = [
            row for row, ids in enumerate(trace.capture.token_ids or []) if not np.array_equal(ids, expected[row])
        ]
        if retokenized:
            finding.verdict, finding.where = "defect", "tokenizer"
            finding.summary = (
                f"The engine's token ids differ from the reference's for {count(len(retokenized), 'text')}, before any"
                " layer runs; `triage` names the cause."
            )
        elif culprit:
            _blame(finding, trace, culprit)
        elif not comparison.same_width:
            finding.verdict, finding.where = "defect", "pooler"
            finding.summary = "Every layer is within its floor, but the output has another width than the model's."
        elif comparison.verdict in ("defect", "inconclusive"):
            finding.verdict = "inconclusive"
            finding.summary = (
                f"No stage stands out (at most {times(worst.own_ratio)} its floor), yet end to end the error is"
                f" {times(largest(comparison.ratios))} the floor. Trace in float32, where small faults show."
            )
        else:
            finding.summary = (
                f"The own error of all {len(trace.stages)} stages is within {times(worst.own_ratio)} their"
                f" {trace.precision} floor (the largest at {worst.name}); one below {times(limits.rounding)} would not"
                " show."
            )
        if (
            finding.verdict == "defect"
            and (comparison.quantized or comparison.tolerance)
            and comparison.verdict != "defect"
        ):
            finding.verdict = comparison.verdict  # what the user chose or accepts is located, not blamed
        if trace.other_weights:
            finding.summary += f" Weight fingerprints differ at {listing(sorted(trace.other_weights), 3)}."
        finding.summary += (
            f" The largest activation is {largest(loudest.peak):,.0f}, {largest(loudest.peak) / FLOAT16_MAX:.2%} of"
            " float16's range."
        )
        return finding

    def run_control(self) -> Verdicts:
        """With no engine named, scale one stage of transformers a little, and see whether the trace finds it."""
        self.result.controls, self.control = [], None
        if self.parameters.engines:
            return Verdicts([], ["The planted control runs only when no engine is named."])
        reference = self.lab.reference
        stages = reference.cached("fingerprints", precision="float32", device=reference.device_for(None)).body["stages"]
        stage = str(np.random.default_rng(self.parameters.seed).choice(stages[len(stages) // 4 : -len(stages) // 4]))
        spec = parse_spec(
            {"kind": "hf", "dtype": "float32", "label": f"planted control: {stage} times {CONTROL_FACTOR}"}
        )
        try:
            self.control = self._trace(
                spec, sorted(self.texts[:20], key=len)[:CONTROL_TEXTS], [], (stage, CONTROL_FACTOR)
            )
            finding = self.control.finding
            finding.metrics["caught"] = finding.where == stage and finding.verdict == "defect"
        except ENGINE_FAILURES as error:
            finding = Finding(spec.subject, "not-run", f"Could not run: {error}")
        self.result.controls = [finding]
        self.save()
        return Verdicts([finding], [f"The planted fault was {'' if finding.metrics.get('caught') else 'NOT '}located."])

    def per_stage(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "subject": trace.spec.subject,
                "stage": stage.name,
                "own_error": largest(stage.own),
                "own_ratio": stage.own_ratio,
                "accumulated_error": largest(stage.accumulated),
                "accumulated_ratio": largest(stage.accumulated_ratios),
                "largest_activation": largest(stage.peak),
                "weights_differ": any(name.partition("/")[0] == stage.name for name in trace.other_weights),
            }
            for trace in self.traces
            for stage in trace.stages
        )

    def self_checks(self) -> pd.DataFrame:
        return pd.DataFrame({trace.spec.subject: trace.checks for trace in self.traces})


def _checks(capture: Capture, rows: list[int], report: dict[str, Any], expected: list[str]) -> dict[str, bool]:
    ids = [(capture.token_ids or [])[row].tolist() for row in rows]
    if not report["detailed"]:
        expected = [stage for stage in expected if stage.endswith(("embeddings", ".output"))]
    checks = {
        "every stage was captured, for every token": all(
            report["tokens_by_stage"].get(s) == sum(map(len, ids)) for s in expected
        )
    }
    if any(report["token_ids"]):
        checks["the captured rows hold the texts' token ids"] = report["token_ids"] == ids
    if any(report["positions"]):
        checks["the captured rows hold consecutive positions"] = all(
            positions and (np.diff(positions) == 1).all() for positions in report["positions"]
        )
    return checks


def _is_unchanged(traced: Capture, untraced: Capture, comparison: Comparison) -> bool:
    """The same bits; on a GPU, where some kernels do not repeat, no more than a rounding apart."""
    if repeats_its_bits(traced.settings["device"]):
        return np.array_equal(traced.vectors, untraced.vectors, equal_nan=True)
    return not (relative_error(traced.vectors, untraced.vectors) > np.sqrt(2) * comparison.allowed).any()


def _blame(finding: Finding, trace: Trace, culprit: StageErrors) -> None:
    finding.verdict, finding.where = stage_limits(trace.precision).verdict(culprit.own_ratio), culprit.name
    earlier = trace.stages[: trace.stages.index(culprit)]
    before = (
        f"The {count(len(earlier), 'stage')} before it stay within {times(max(s.own_ratio for s in earlier))}."
        if earlier
        else ""
    )
    further = len(set(finding.metrics["stages_out_of_bounds"]) - {culprit.name})
    after = f" {count(further, 'later stage')} {'is' if further == 1 else 'are'} out of bounds too." if further else ""
    finding.summary = (
        f"The error is created at {culprit.name}: its own error is {size(largest(culprit.own))}, "
        f"{times(culprit.own_ratio)} its {trace.precision} floor. {before}{after}"
    ).rstrip()
    gaps = [gap for name, gap in trace.other_weights.items() if name.partition("/")[0] == culprit.name]
    if gaps and not trace.comparison.quantized:  # quantized weights differ by design
        detail = f"That stage's weight fingerprint differs from the reference's by {size(max(gaps))}."
        finding.causes.append(cause("weights", "suspected", detail))


def _note_changes(
    finding: Finding, changes: list[str], users: Capture, traced: Capture, comparison: Comparison
) -> None:
    apart = largest(relative_error(traced.vectors, users.vectors) / (np.sqrt(2) * comparison.floor))
    finding.metrics["traced_against_users_ratio"] = apart
    finding.summary += (
        f" Tracing needed {listing(changes)}; end to end that engine is {times(apart)} the floor from yours."
    )
    if apart > comparison.limits.defect and finding.where is None:
        finding.summary += " The error lies in what had to be turned off."
