"""05_gemm_kernels: is it the choice of GEMM kernel, and how much of the drift is that?"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field

from numdrift.causes.catalogue import cause
from numdrift.inputs.parameters import EmbeddingParameters
from numdrift.measure.verdict import largest
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count, progress, size, times
from numdrift.studies.impact import impact_of
from numdrift.studies.inside import InsideStudy, opened, worst_rows
from numdrift.studies.judging import Measured, compare, finding_of
from numdrift.studies.study import ENGINE_FAILURES

FOLLOWED, INPUT_TEXTS = 2, 8
MOST_CLASSES, BATCH_LIKE_ROWS = 5, 64
FAR_TOO_SMALL = 0.2
# Makes oneDNN name its primitives. It changes no result.
VERBOSE = {"ONEDNN_VERBOSE": "1"}


class GemmKernelsParameters(EmbeddingParameters):
    most_rows: int = Field(512, ge=2, le=65536)


@dataclass
class Survey(Measured):
    rows: list[int]  # the texts that the causal test follows
    classes: pd.DataFrame
    factors: pd.DataFrame
    effect: dict[str, Any]

    @property
    def observed(self) -> float:
        """The engine's worst error on the followed texts, in the user's batch."""
        return largest(self.comparison.errors[self.rows])

    def curve(self, name: str) -> np.ndarray:
        """Divergence after each block and in the final vector, for the worst followed text."""
        return np.fmax.reduce(np.array(self.effect[name], float))


class GemmKernels(InsideStudy[GemmKernelsParameters]):
    name = "gemm_kernels"
    default_kinds = ("vllm", "hf:dtype=float32")  # on some CPUs only transformers changes kernel with the shape
    default_dtypes = ("float32", "bfloat16")

    def __init__(self, parameters: GemmKernelsParameters) -> None:
        super().__init__(parameters)
        self.surveys: list[Survey] = []

    def as_run(self, spec: EngineSpec) -> EngineSpec:
        return replace(spec, options={**spec.options, "env": {**VERBOSE, **spec.get("env", {})}})

    def survey(self) -> pd.DataFrame:
        """Map each engine's kernels and run the causal test. Returns the runs of row counts with the same bits."""
        self.start_over()
        self.surveys = []
        for spec in self.specs:
            try:
                survey = self._survey(spec)
            except ENGINE_FAILURES as error:
                self.record_failure(spec, error)
                continue
            self.surveys.append(survey)
            self.record_engine(spec, survey.capture)
            self.record_measured(survey)
        return self._table("classes")

    def _survey(self, spec: EngineSpec) -> Survey:
        lab, family, verbose = self.lab, self.family, self.as_run(spec)
        capture = lab.earlier_capture(spec, self.texts) or lab.capture(verbose, self.texts)
        comparison = compare(lab.reference, spec, capture)
        rows = worst_rows(comparison, lab.reference.lengths(self.texts), FOLLOWED)
        engine = lab.local_engine(opened(verbose, capture)[0])
        progress(f"{spec.subject}: sweeping row counts")
        found = engine.call(
            "kernel_map", family=family, texts=self.texts[:INPUT_TEXTS], most_rows=self.parameters.most_rows
        ).body
        classes = pd.DataFrame(found["classes"])
        own = classes[classes["path"] == classes["path"][0]]
        firsts = sorted({1, *own["first_rows"].tolist()})
        usual = max(firsts[-1], min(BATCH_LIKE_ROWS, self.parameters.most_rows))
        others = [first for first in firsts if first < firsts[-1]] or [1]
        counts = [others[index] for index in np.unique(np.linspace(0, len(others) - 1, MOST_CLASSES).astype(int))]
        progress(f"{spec.subject}: changing only the kernel")
        texts = [self.texts[row] for row in rows]
        effect = engine.call("kernel_effect", family=family, texts=texts, row_counts=[*counts, usual]).body
        finding = finding_of(spec.subject, capture, comparison)
        survey = Survey(spec, capture, comparison, finding, rows, classes, pd.DataFrame(found["factors"]), effect)
        _add_kernel_share(survey)
        return survey

    def _table(self, name: str) -> pd.DataFrame:
        tables = {survey.spec.subject: getattr(survey, name) for survey in self.surveys}
        return pd.concat(tables, names=["subject", None]).droplevel(1) if tables else pd.DataFrame()

    def factors(self) -> pd.DataFrame:
        return self._table("factors")


def _add_kernel_share(survey: Survey) -> None:
    finding, comparison = survey.finding, survey.comparison
    real, pinned, emulated = (float(survey.curve(name)[-1]) for name in ("real", "pinned", "emulated"))
    observed, (few, many) = survey.observed, survey.effect["rows"]
    own = survey.classes[survey.classes["path"] == survey.classes["path"][0]]
    classes = int(own.groupby("stage")["class"].nunique().max())
    share = min(1.0, real / observed) if observed > 0 else np.nan
    comparable = survey.effect["emulated_dtype"] == comparison.precision
    finding.metrics.update(
        kernel_classes=classes,
        kernel_boundaries=sorted(set(own["first_rows"]) - {1}),
        kernel_divergence=real,
        pinned_divergence=pinned,
        emulated_divergence=emulated,
        observed_error=observed,
        kernel_share=share,
        emulated_share=min(1.0, emulated / observed) if comparable and observed > 0 else None,
    )
    effect = f"moves the final vector by {size(real)}" if real else "leaves the final vector's bits unchanged"
    measured = (
        f"Row counts fall into {count(classes, 'class', 'classes')} of bits, and changing only the kernel ({few}"
        f" against {many} rows) {effect}"
    )
    if not np.isfinite(share):
        finding.summary = f"{finding.summary} No share of that can be given to the kernel. {measured}."
        return
    drift = (
        f"the observed error of {size(observed)} ({times(largest(comparison.ratios[survey.rows]))} the"
        f" {comparison.precision} floor)"
    )
    is_small = finding.verdict == "defect" and max(share, emulated / observed * comparable) < FAR_TOO_SMALL
    verdict = "is far too small to explain the drift: it accounts" if is_small else "can account"
    finding.summary = f"Kernel choice {verdict} for {'at most ' * bool(real)}{share:.0%} of {drift}. {measured}."
    if finding.verdict == "defect":
        finding.summary = f"{impact_of(comparison)} {finding.summary}"
    if comparable:
        finding.summary += (
            f" Emulated split-K, as on a GPU, would account for at most {min(1, emulated / observed):.0%}."
        )
    # No step is smaller than the shortest text, whatever the batching.
    shortest = min(map(len, survey.capture.token_ids or []))
    finding.metrics["kernel_varies"] = varies = bool((own["first_rows"] > shortest).any())
    if classes > 1 and not varies:
        finding.summary += (
            f" But every step of these texts has at least {shortest} rows, which all fall in one class, so batching"
            " does not change the kernel here."
        )
    if real and varies and finding.verdict == "rounding":
        after = "pinning the shape removes that" if pinned == 0 else f"with the shape pinned {size(pinned)} remains"
        detail = f"Changing only the row count of every product moves the vector by {size(real)}, and {after}."
        finding.causes.append(cause("kernel-choice", "confirmed" if pinned == 0 else "suspected", detail))
