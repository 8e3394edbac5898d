"""03_batch_effects: which property of the batch moves a text's vector?"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field

from numdrift.inputs.parameters import EmbeddingParameters, Words
from numdrift.measure.curves import Curve
from numdrift.measure.verdict import largest
from numdrift.protocol.capture import Capture
from numdrift.records.errors import InputError, suggestion
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count, listing, size, times
from numdrift.studies import probing
from numdrift.studies.embedding import EmbeddingStudy
from numdrift.studies.judging import Measured, compare
from numdrift.studies.layouts import FACTORS, Layout, Layouts
from numdrift.studies.study import ENGINE_FAILURES, table_of

FOLLOWED_LENGTH = 12  # short texts show batch effects most
ROOMY_BATCH = 64
FLOOR_TEXTS = 12


class BatchEffectsParameters(EmbeddingParameters):
    factors: Words = []
    follow: int = Field(3, ge=1, le=8)


@dataclass
class Sweep:
    spec: EngineSpec
    curve: Curve
    name: str
    precision: str
    places: list[list[dict[str, int]]]  # by level and text: where the engine really put it; empty if it does not tell


class Answer(NamedTuple):
    """One followed text in one request."""

    spec: EngineSpec
    capture: Capture
    row: int

    @property
    def place(self) -> dict[str, int]:
        columns = {name: self.capture.per_text(name) for name in ("step", "slot", "offset", "padding")}
        return {name: int(values[self.row]) for name, values in columns.items() if values is not None}


class BatchEffects(EmbeddingStudy[BatchEffectsParameters]):
    name = "batch_effects"

    def __init__(self, parameters: BatchEffectsParameters) -> None:
        known = {factor.replace("_", " "): factor for factor in FACTORS}
        wanted = [word.replace("_", " ").replace("-", " ") for word in parameters.factors]
        for word in set(wanted) - known.keys():
            raise InputError(f"There is no factor `{word}`. {suggestion(word, FACTORS)}")
        self.factors = [factor for word, factor in known.items() if word in wanted or not wanted]
        super().__init__(parameters)
        distinct = list(dict.fromkeys(self.texts))
        order = np.argsort(np.abs(self.lab.reference.lengths(distinct) - FOLLOWED_LENGTH), kind="stable")
        self.followed = [distinct[row] for row in order[: parameters.follow]]
        self.sweeps: list[Sweep] = []
        self.captures: dict[str, Capture] = {}

    def why_not(self, spec: EngineSpec) -> str:
        if not spec.is_live:
            return "Saved vectors cannot be sent again in other batches. Name a live engine."
        return super().why_not(spec)

    def inputs(self) -> pd.DataFrame:
        return pd.DataFrame({"tokens": self.lab.reference.lengths(self.followed), "text": self.followed})

    def sweep(self) -> pd.DataFrame:
        """Run every factor on every engine. Returns a row per engine, factor, level and text."""
        self.start_over()
        self.sweeps = []
        builder = Layouts(self.lab, self.followed)
        layouts = {factor: builder.of(factor) for factor in self.factors}
        for spec in self.specs:
            try:
                self._sweep_engine(spec, layouts)
            except ENGINE_FAILURES as error:
                self.record_failure(spec, error)
        self.result.notes = [note for note in self.result.notes if "grow with batch size" not in note]
        self.result.notes += [self.answer(spec) for spec in self.specs if self.sweeps_of(spec).keys() & {"batch size"}]
        self.save()
        return self.per_level()

    def _sweep_engine(self, spec: EngineSpec, layouts: dict[str, list[Layout]]) -> None:
        # One request must be one batch, whatever the engine's default.
        whole = spec if spec.kind == "vllm" else replace(spec, options={**spec.options, "batch_size": ROOMY_BATCH})
        # The floor is a quantile, so it needs more texts than are followed.
        sample = self.followed + [probing.text_of_length(self.lab, FOLLOWED_LENGTH, 30 * n) for n in range(FLOOR_TEXTS)]
        capture = self.captures[spec.subject] = self.lab.capture(whole, sample)
        self.record_engine(spec, capture)
        comparison = compare(self.lab.reference, spec, capture)
        truth, floor = comparison.truth[: len(self.followed)], comparison.floor[: len(self.followed)]
        repeats = None
        # Repetition first, since it qualifies the others; max_num_seqs last, since it restarts the engine.
        for factor in sorted(layouts, key=lambda factor: (factor != "repetition", factor == "max_num_seqs")):
            answers = [self._run(whole, layout, factor == "repetition") for layout in layouts[factor]]
            vectors = [[answer.capture.vectors[answer.row] for answer in level] for level in answers]
            places = [[answer.place for answer in level] for level in answers]
            levels = [layout.level for layout in layouts[factor]]
            curve = Curve(factor, levels, np.array(vectors), truth, floor, comparison.limits)
            repeats = curve if factor == "repetition" else repeats
            sweep = Sweep(spec, curve, curve.name(repeats), comparison.precision, places)
            self.sweeps.append(sweep)
            finding = _finding(sweep, comparison.quantized)
            if finding.verdict != "defect":
                self.record(finding)
                continue
            level, text = np.unravel_index(np.nan_to_num(curve.errors, nan=np.inf).argmax(), curve.errors.shape)
            worst = answers[level][text]
            shown = replace(worst.capture, origin=capture.origin)
            self.record_measured(Measured(worst.spec, shown, compare(self.lab.reference, spec, shown), finding))

    def _run(self, spec: EngineSpec, layout: Layout, keep_caches: bool) -> list[Answer]:
        if layout.most_sequences:
            spec = spec.changed(**{"max_num_seqs" if spec.kind == "vllm" else "batch_size": layout.most_sequences})
        engine = self.lab.engine(spec)
        captures = [(engine.embed(texts, keep_caches), rows) for texts, rows in layout.requests]
        return [Answer(spec, capture, row) for capture, rows in captures for row in rows]

    def sweeps_of(self, spec: EngineSpec) -> dict[str, Sweep]:
        return {sweep.curve.factor: sweep for sweep in self.sweeps if sweep.spec == spec}

    def answer(self, spec: EngineSpec) -> str:
        sweeps = self.sweeps_of(spec)
        own = sweeps["batch size"]
        growing = [factor for factor, sweep in sweeps.items() if sweep.name == "growing"]
        through = [factor for factor in growing if factor in ("slot", "tokens in front", "padding")]
        if own.name == "growing":
            reply = f"Yes, to {times(largest(own.curve.errors[-1]))} the floor at {own.curve.levels[-1]} texts."
        elif through:
            reply = (
                f"Not by itself (the curve is {own.name}), but it grows with {listing(through)}, which larger batches"
                " bring."
            )
        elif own.curve.verdict in HEALTHY:
            reply = f"No: from 1 to {own.curve.levels[-1]} texts the curve is {own.name}, within rounding."
        else:
            reply = (
                f"It does not grow steadily, but it moves by {times(largest(own.curve.moves.ravel()))} the floor"
                f" ({own.name})."
            )
        return f"Does the difference of {spec.subject} grow with batch size? {reply}"

    def per_level(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "subject": sweep.spec.subject,
                "factor": sweep.curve.factor,
                "level": level,
                "text": text,
                **place,
                "error_over_floor": sweep.curve.errors[index, text],
                "moved_over_floor": sweep.curve.moves[index, text],
            }
            for sweep in self.sweeps
            for index, level in enumerate(sweep.curve.levels)
            for text, place in enumerate(sweep.places[index])
        )

    def curves(self) -> pd.DataFrame:
        return table_of(self.result.findings, "curve", "noise_ratio", "bit_patterns")


def _finding(sweep: Sweep, quantized: bool) -> Finding:
    curve, subject = sweep.curve, f"{sweep.spec.subject} / {sweep.curve.factor}"
    if reason := _not_as_laid_out(sweep):
        sweep.name = "not as laid out"
        return Finding(subject, "not-run", reason)
    moved, verdict = largest(curve.moves.ravel()), curve.verdict
    if tolerance := sweep.spec.get("tolerance"):
        within = largest((curve.moves * curve.floor * np.sqrt(2)).ravel()) <= tolerance
        verdict = verdict if verdict == "identical" else "rounding" if within else "defect"
    elif quantized and verdict == "defect":
        verdict = "inconclusive"
    first, last = (times(largest(curve.errors[index])) for index in (0, -1))
    span = f"{curve.factor} from {curve.levels[0]} to {curve.levels[-1]}"
    span = (
        count(len(curve.levels), "variant" if curve.factor == "neighbours" else "run")
        if curve.factor in ("neighbours", "repetition")
        else span
    )
    if verdict == "identical":
        summary = f"Bit-identical over {span}."
    else:
        visible = size(tolerance or largest(curve.floor) * np.sqrt(2) * curve.limits.rounding)
        summary = (
            f"{sweep.name.capitalize()} over {span}: the vectors move by up to {times(moved)} the {sweep.precision}"
            " floor"
        )
        summary += f", and their error goes from {first} to {last}." if np.isfinite(curve.errors).any() else "."
        summary += f" A move below {visible} would not show." if verdict == "rounding" else ""
    if verdict == "defect":
        summary = f"{_impact(curve)} {summary}"
    metrics = {
        "curve": sweep.name,
        "factor": curve.factor,
        "noise_ratio": moved,
        "bit_patterns": len(set(curve.classes)),
        "levels": curve.levels,
        "error_over_floor": np.fmax.reduce(curve.errors, axis=1),
    }
    return Finding(subject, verdict, summary, metrics=metrics)


def _impact(curve: Curve) -> str:
    move = largest((curve.moves * curve.floor * np.sqrt(2)).ravel())
    if not np.isfinite(move):
        return "A text's vector breaks in some requests."
    share = np.format_float_positional(100 * move, precision=2, fractional=False, trim="-")
    return f"The same text's vector moves by up to {share}% of its length between requests."


def _not_as_laid_out(sweep: Sweep) -> str:
    """An engine that sorts its batch, or cuts it into steps, may undo the very change that was asked for."""
    column = {"slot": "slot", "tokens in front": "offset"}.get(sweep.curve.factor)
    if not column or not sweep.places[0][0]:
        return ""
    real = [places[0][column] for places in sweep.places]
    if len(set(real)) > len(real) / 2:
        return ""
    return (
        f"The engine reorders or splits the batch, so {sweep.curve.factor} did not change as laid out (it was"
        f" {listing(real)})."
    )
