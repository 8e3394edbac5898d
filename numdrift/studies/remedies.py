"""09_remedies: what is the cheapest setting that is accurate enough?"""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from pydantic import Field

from numdrift.inputs.parameters import EmbeddingParameters, Words, check_choices
from numdrift.measure.floor import EMULATED
from numdrift.measure.verdict import largest
from numdrift.protocol.devices import times_few_texts
from numdrift.records.errors import EngineError
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.spec import EngineSpec, parse_spec, parse_version
from numdrift.records.wording import count, progress, size
from numdrift.studies import switches
from numdrift.studies.embedding import EmbeddingStudy
from numdrift.studies.judging import Measured, compare, finding_of
from numdrift.studies.study import ENGINE_FAILURES, Verdicts, table_of

BUNDLED_TEXTS, SHORT = 16, 120  # where few texts are timed: so many, under so many characters


class RemediesParameters(EmbeddingParameters):
    switches: Words = []
    releases: Words = []
    tolerance: float = Field(0.0, ge=0, allow_inf_nan=False)
    repeats: int = Field(3, ge=2, le=100)
    most_texts: int = Field(256, ge=1)

    def check(self) -> None:
        super().check()
        check_choices("switches", self.switches, switches.NAMES)
        for version in self.releases:
            parse_version(version)


@dataclass
class Timed(Measured):
    speeds: list[float]  # texts a second, by repeat
    in_model: float | None  # the share of the time that is spent in the forward pass

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)

    @property
    def error(self) -> float:
        return largest(self.comparison.errors)

    @property
    def accurate(self) -> bool:
        return self.finding.verdict in HEALTHY


class Remedies(EmbeddingStudy[RemediesParameters]):
    name = "remedies"
    default_dtypes = ("bfloat16",)

    def __init__(self, parameters: RemediesParameters) -> None:
        super().__init__(parameters)
        if not parameters.texts and times_few_texts(self.lab.reference.facts["device"]):
            self.texts = [text for text in self.texts if len(text) < SHORT][:BUNDLED_TEXTS]
            self.note(
                f"The settings were tried on {len(self.texts)} short texts. A fault that needs long batches may not"
                " show; give your own with `texts`."
            )
        elif len(self.texts) > parameters.most_texts:
            self.texts = self.texts[: parameters.most_texts]
            self.note(f"Only the first {parameters.most_texts:,} texts are timed; `most_texts` raises that.")
        self.timed: list[Timed] = []

    def why_not(self, spec: EngineSpec) -> str:
        return (
            super().why_not(spec) if spec.is_live else "Saved vectors have no settings to change. Name a live engine."
        )

    def measure(self) -> pd.DataFrame:
        """Time and judge each engine, its variants, and sentence-transformers. Returns a row for each."""
        self.start_over()
        self.timed = []
        for spec in self.specs:
            try:
                base = self._time(spec)
            except ENGINE_FAILURES as error:
                self.record_failure(spec, error)
                continue
            for variant in switches.variants(
                spec, base.capture.settings, self.parameters.switches, self.parameters.releases
            ):
                self._try(variant)
        if self.timed and not any(spec.kind == "st" for spec in self.specs):
            precision = self.timed[0].comparison.precision
            for dtype in dict.fromkeys(["float32" if precision in EMULATED else precision, "float32"]):
                self._try(switches.Variant(parse_spec(f"st:dtype={dtype}"), {"dtype": dtype}))
        self.advice()
        return table_of(
            self.result.findings, "texts_per_second", "slowest", "fastest", "max_error", "noise_ratio", "share_in_model"
        )

    def _try(self, variant: switches.Variant) -> None:
        if any(finding.subject == variant.spec.subject for finding in self.result.findings):
            return
        try:
            if variant.skipped:
                raise EngineError(variant.skipped)
            self._time(variant.spec, variant.expected)
        except ENGINE_FAILURES as error:
            self.record(Finding(variant.spec.subject, "not-run", f"Not measured: {error}"))

    def _time(self, spec: EngineSpec, expected: dict[str, Any] | None = None) -> Timed:
        if self.parameters.tolerance:
            spec = replace(spec, options={**spec.options, "tolerance": self.parameters.tolerance})
        capture = self.lab.capture(spec, self.texts)  # which also warms the engine up
        read_back = switches.read_back(capture, expected or {})
        engine, speeds = self.lab.engine(spec), []
        progress(f"{spec.subject}: timing {count(self.parameters.repeats, 'repeat')}")
        for _ in range(self.parameters.repeats):
            start = time.perf_counter()
            engine.embed(self.texts)
            speeds.append(len(self.texts) / (time.perf_counter() - start))
        in_model = None
        if spec.is_local and capture.schedule is not None and (expected is None or spec.kind == "st"):
            in_model = self.lab.local_engine(spec).call("forward_share", texts=self.texts).body["share"]
        comparison = compare(self.lab.reference, spec, capture)
        timed = Timed(spec, capture, comparison, finding_of(spec.subject, capture, comparison), speeds, in_model)
        timed.finding.metrics.update(
            texts_per_second=timed.speed,
            slowest=min(speeds),
            fastest=max(speeds),
            share_in_model=in_model,
            read_back=read_back,
        )
        timed.finding.summary = (
            f"{timed.speed:,.1f} texts a second ({min(speeds):,.1f} to {max(speeds):,.1f}). {timed.finding.summary}"
        )
        self.timed.append(timed)
        self.record_engine(spec, capture)
        self.record_measured(timed)
        return timed

    def _own(self) -> list[Timed]:
        kinds = {spec.kind for spec in self.specs}
        return [timed for timed in self.timed if timed.spec.kind in kinds]

    def best(self) -> Timed | None:
        """The fastest accurate setting of the user's engines. Among those whose repeats overlap, the most exact."""
        accurate = [timed for timed in self._own() if timed.accurate]
        fastest = max(accurate, key=lambda timed: timed.speed, default=None)
        level = [timed for timed in accurate if fastest and max(timed.speeds) >= min(fastest.speeds)]
        return min(level, key=lambda timed: (float(f"{timed.error:.0e}"), -timed.speed), default=None)

    def advice(self) -> Verdicts:
        """The recommendation, and the answers to the two usual questions."""
        best, notes = self.best(), []
        if best:
            notes.append(
                f"The fastest accurate setting is {best.spec.subject}: {best.speed:,.1f} texts a second, worst error"
                f" {size(best.error)}."
            )
            pasted = switches.to_paste(best.spec, best.capture.settings, self.parameters.model)
            best.finding.metrics.update(recommended=True, **pasted)
            notes += [f"{name.capitalize()}: `{text}`" for name, text in pasted.items()]
        elif self.timed:
            notes.append("No setting of your engine was accurate. Run `triage` for the cause.")
        notes += filter(None, [self._price_of_float32(), self._against_sentence_transformers()])
        for note in notes:
            self.note(note)
        self.save()
        return Verdicts([], notes)

    def _fastest(self, among: list[Timed], wide: bool) -> Timed | None:
        fitting = [t for t in among if t.accurate and (t.capture.settings.get("dtype") == "float32") == wide]
        return max(fitting, key=lambda timed: timed.speed, default=None)

    def _price_of_float32(self) -> str:
        wide, half = self._fastest(self._own(), True), self._fastest(self._own(), False)
        if not wide:
            return ""
        question = "How do I avoid paying for float32?"
        if not half:
            tried = any(timed.capture.settings.get("dtype") != "float32" for timed in self._own())
            return f"{question} Not with these settings: none in half precision was accurate." if tried else ""
        if min(half.speeds) > max(wide.speeds):
            return (
                f"{question} {half.spec.subject} is accurate and {half.speed / wide.speed:.1f} times as fast, with a"
                f" worst error of {size(half.error)} in place of {size(wide.error)}."
            )
        return (
            f"{question} You do not pay for it on this device: float32 runs at {wide.speed / half.speed:.1f} times the"
            " speed of the best accurate half-precision setting."
        )

    def _against_sentence_transformers(self) -> str:
        pairs = [
            (ours, theirs)
            for ours in self.timed
            for theirs in self.timed
            if (ours.spec.kind, theirs.spec.kind) == ("vllm", "st")
            and ours.capture.settings["dtype"] == theirs.capture.settings["dtype"]
        ]
        if not pairs:
            return ""
        ours, theirs = pairs[0]  # the engine as the user runs it
        speeds = f"in {ours.capture.settings['dtype']} vLLM runs at {ours.speed / theirs.speed:.2f} times its speed"
        answer = (
            f"Here {speeds}."
            if max(ours.speeds) < min(theirs.speeds)
            else f"It is not measurably slower here: {speeds}."
        )
        if ours.in_model and theirs.in_model:
            inside, outside = (
                [1000 * abs(base - t.in_model) / t.speed for t in (ours, theirs) if t.in_model] for base in (0, 1)
            )
            answer += (
                f" For each text the forward pass takes {inside[0]:.2f} ms against {inside[1]:.2f}, and the work around"
                f" it (tokenizing, scheduling, pooling, outputs) {outside[0]:.2f} ms against {outside[1]:.2f}."
            )
        if theirs.capture.schedule is not None:
            tokens, padding = theirs.capture.schedule[:, 4:].sum(0)
            answer += (
                f" Padding is {padding / (tokens + padding):.0%} of what sentence-transformers computes; vLLM has none."
            )
        return f"Why is vLLM slower than sentence-transformers? {answer}"
