"""What every embedding notebook does first and last: check the inputs, and write the result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import pandas as pd

import numdrift
from numdrift.engines.lab import Lab, progress
from numdrift.engines.saved import read_saved
from numdrift.inputs.parameters import Parameters
from numdrift.measure.verdict import Comparison
from numdrift.protocol.capture import Capture
from numdrift.records.errors import EngineError, InputError
from numdrift.records.files import output_folder
from numdrift.records.results import Finding, Result
from numdrift.records.spec import DTYPES, EngineSpec
from numdrift.records.wording import markdown

P = TypeVar("P", bound=Parameters)
GENERATOR_TEXTS = 8  # of the bundled ones
ENGINE_FAILURES = (EngineError, InputError)


@dataclass
class Measured:
    """One engine's capture, judged."""

    spec: EngineSpec
    capture: Capture
    comparison: Comparison
    finding: Finding


class Study(Generic[P]):
    name: ClassVar[str]
    default_kinds: ClassVar[tuple[str, ...]] = ("vllm",)
    default_dtypes: ClassVar[tuple[str, ...]] = DTYPES
    through_head: ClassVar[bool] = False  # a language model is run as one, not as an embedder

    def __init__(self, parameters: P) -> None:
        self.parameters = parameters
        self.texts = parameters.read_texts()
        self.specs = parameters.specs(self.default_kinds, self.default_dtypes)
        if not any(spec.is_live for spec in self.specs):
            self._refuse_if_no_file_fits()
        self.lab = Lab(parameters, output_folder(parameters.out), self.through_head)
        self.result = Result(self.name, parameters.model_dump())
        self.result.notes += self.lab.check(self.specs, self.texts)
        model = self.lab.model
        if self.through_head and model.is_generator:
            self.texts = (
                self.texts if parameters.texts else [text for text in self.texts if len(text) < 80][:GENERATOR_TEXTS]
            )
            self.result.notes.append(
                f"{parameters.model} is a language model, so a text's vector is its next-token logits."
            )
        elif not model.declares_pooling:
            self.result.notes.append(
                f"{parameters.model} declares no pooling. The reference does what sentence-transformers does with "
                f"such a checkpoint: {model.recipe.pooling[0]} pooling, not normalized."
            )
        self.result.environment = {
            "numdrift": numdrift.__version__,
            "model": {"name": parameters.model, "identity": model.identity, "architecture": model.architecture},
            "reference": self.lab.reference.facts["environment"],
            "engines": {},
        }

    def _refuse_if_no_file_fits(self) -> None:
        """With nothing to judge, say so before the model is loaded."""
        problems = []
        for spec in self.specs:
            try:
                read_saved(spec, self.texts)
            except InputError as error:
                problems.append(error)
        if len(problems) == len(self.specs):
            raise problems[0]

    def start_over(self) -> None:
        """Forget the findings, so that running a cell again does not repeat them."""
        self.result.findings, self.result.failed_engines = [], []

    def record(self, finding: Finding) -> None:
        """Add a finding and write the result, so that a later failure loses nothing."""
        self.result.findings.append(finding)
        progress(f"{finding.subject}: {finding.verdict}")
        self.save()

    def record_engine(self, spec: EngineSpec, capture: Capture) -> None:
        self.result.environment["engines"][spec.subject] = {**capture.environment, "settings": capture.settings}

    def record_failure(self, spec: EngineSpec, error: Exception) -> None:
        if self.parameters.engines:
            self.result.failed_engines.append(spec.subject)
        self.record(Finding(spec.subject, "not-run", f"Could not run: {error}"))

    def save(self) -> None:
        self.result.save(self.lab.out)

    def inputs(self) -> pd.DataFrame:
        return pd.DataFrame({"tokens": self.lab.reference.lengths(self.texts), "text": self.texts})

    def verdicts(self) -> Verdicts:
        return Verdicts(self.result.findings, self.result.notes)


@dataclass
class Verdicts:
    """Findings as sentences in a notebook."""

    findings: list[Finding]
    notes: list[str]

    def _repr_markdown_(self) -> str:
        lines = []
        for finding in self.findings:
            lines.append(f"- **{finding.verdict}** · {markdown(finding.subject)}: {markdown(finding.summary)}")
            lines += [
                f"    - `{cause.id}` ({cause.evidence}): {markdown(cause.detail)} *Remedy:* {markdown(cause.remedy)}"
                for cause in finding.causes
            ]
        return "\n\n".join(["\n".join(lines), *map(markdown, self.notes)])

    def __repr__(self) -> str:
        return "\n".join([*(f"{f.verdict}  {f.subject}: {f.summary}" for f in self.findings), *self.notes])


def table_of(findings: list[Finding], *metrics: str) -> pd.DataFrame:
    rows: list[dict[str, Any]] = [
        {"subject": f.subject, "verdict": f.verdict, **{name: f.metrics.get(name) for name in metrics}}
        for f in findings
    ]
    return pd.DataFrame(rows, columns=["subject", "verdict", *metrics]).set_index("subject")
