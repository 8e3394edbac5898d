"""What every notebook does: resolve its engines, collect findings, and write the result."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, get_args

import pandas as pd

import numdrift
from numdrift.engines import pool
from numdrift.engines.reference import Reference
from numdrift.inputs.parameters import EmbeddingParameters, Parameters
from numdrift.inputs.provenance import as_captured, name_the_model
from numdrift.records import logprob_captures
from numdrift.records.captures import EMBEDDINGS, capture_kind
from numdrift.records.errors import EngineError, InputError
from numdrift.records.files import RUN_VARIABLE, digest, output_folder, slug, user_path
from numdrift.records.inputs import COMMIT, Inputs
from numdrift.records.results import Finding, Result
from numdrift.records.spec import DTYPES, EngineSpec
from numdrift.records.wording import listing, markdown, progress
from numdrift.studies.used_inputs import prompts_held, with_texts

P = TypeVar("P", bound=Parameters)
ENGINE_FAILURES = (EngineError, InputError)

pd.set_option("display.html.use_mathjax", False)  # a `$` in a text is no formula


class _SettlesParameters(type):
    """A capture brings its own model, revision and prompt. They are settled before any `__init__` loads the model."""

    def __call__(cls: Any, parameters: Parameters) -> Any:
        parameters, notes = as_captured(parameters, cls.capture_kind)
        study = super().__call__(parameters)
        for note in notes:
            study.note(note)
        return study


class Study(Generic[P], metaclass=_SettlesParameters):
    name: ClassVar[str]
    kinds: ClassVar[tuple[str, ...]]  # the engines that can answer this notebook's question
    capture_kind: ClassVar[str] = ""  # of the captures that it can analyse without the engine
    default_kinds: ClassVar[tuple[str, ...]] = ("vllm",)
    default_dtypes: ClassVar[tuple[str, ...]] = DTYPES

    def __init__(self, parameters: P) -> None:
        self.parameters = parameters
        specs = parameters.specs(self.default_kinds, self.default_dtypes)
        self.specs = [spec for spec in specs if not self.why_not(spec)]
        self._unsuited = [Finding(spec.subject, "not-run", why) for spec in specs if (why := self.why_not(spec))]
        self.out = output_folder(parameters.out)
        environment = {"numdrift": numdrift.__version__, "date": datetime.now(UTC).date().isoformat(), "engines": {}}
        environment["run"] = os.environ.get(RUN_VARIABLE, "")
        self.result = Result(self.name, parameters.model_dump(), environment)
        self.result.notes += parameters.texts_origin()["notes"] if parameters.texts else []
        self.result.unused_engines = [finding.subject for finding in self._unsuited if parameters.engines]
        self._model_inputs, self._model_warning = Inputs(), ""
        self._prompts_held = prompts_held(self.specs) if self.capture_kind == logprob_captures.KIND else 0

    @classmethod
    def parameter_class(cls) -> type[P]:
        return get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]

    def why_not(self, spec: EngineSpec) -> str:
        """Why this notebook's question does not apply to an engine; empty if it does."""
        if spec.kind == "file" and (held := capture_kind(user_path(spec.get("path")))):
            return "" if held == self.capture_kind else f"{self.name} cannot use a capture of the kind `{held}`."
        if spec.kind in self.kinds:
            return ""
        return f"{self.name} cannot use a `{spec.kind}` engine. It takes {listing([f'`{k}`' for k in self.kinds])}."

    def start_over(self) -> None:
        """Forget the findings, so that running a cell again does not repeat them."""
        pool.close_outdated()
        self.result.findings, self.result.failed_engines = list(self._unsuited), []
        self.save()

    def record(self, finding: Finding) -> None:
        """Add a finding and write the result, so that a later failure loses nothing."""
        if self._model_warning not in finding.summary:
            finding.summary += f" {self._model_warning}"
            finding.metrics["warning"] = self._model_warning
        self.result.findings.append(finding)
        progress(f"{finding.subject}: {finding.verdict}")
        self.save()

    def record_reference(self, reference: Reference) -> None:
        model = reference.model
        self.result.environment |= {
            "model": {"name": self.parameters.model, "identity": model.identity, "architecture": model.architecture},
            "reference": reference.facts["environment"],
        }
        self._model_warning = model.warning
        if reference.why_on_cpu:
            self.note(reference.why_on_cpu)
        self._model_inputs = Inputs(
            model.source.name,
            model.source.revision or "",
            model.identity if COMMIT.fullmatch(model.identity) else "",
            reference.recipe.prompt if isinstance(self.parameters, EmbeddingParameters) else None,
        )

    def _used_inputs(self) -> Inputs:
        """A study tells what it uses by `record_reference` or its attribute `models`, and by its attribute `texts`."""
        inputs = self._model_inputs
        if models := getattr(self, "models", None):  # servers are asked for these, and no reference is loaded
            inputs = Inputs(" and ".join(models), self.parameters.revision)
        if not (inputs.model and self.specs):
            return Inputs()
        if self._prompts_held and not any(spec.is_live for spec in self.specs):
            return replace(inputs, source="capture", texts=self._prompts_held)
        probes = max((finding.metrics.get("probe_texts", 0) for finding in self.result.findings), default=0)
        return with_texts(replace(inputs, probes=probes), self.parameters, getattr(self, "texts", None))

    def record_setup(
        self, spec: EngineSpec, environment: dict[str, Any], settings: dict[str, Any], capture: Path | None = None
    ) -> None:
        if capture and not spec.is_live and self.capture_kind == EMBEDDINGS:
            name_the_model(capture, self._model_inputs, self.result.environment["model"]["identity"])
        kept = {"capture": str(capture.relative_to(self.out)), "tolerance": spec.get("tolerance")} if capture else {}
        self.result.environment["engines"][spec.subject] = {**environment, "settings": settings, **kept}

    def record_failure(self, spec: EngineSpec, error: Exception) -> None:
        if self.parameters.engines:
            self.result.failed_engines.append(spec.subject)
        self.record(Finding(spec.subject, "not-run", f"Could not run: {error}"))

    def capture_path(self, spec: EngineSpec) -> Path:
        return (
            self.out / "captures" / f"{self.capture_kind}-{slug(spec.subject)}-{digest(spec.subject)[:6]}.safetensors"
        )

    def note(self, text: str) -> None:
        if text not in self.result.notes:
            self.result.notes.append(text)

    def save(self) -> None:
        self.result.inputs = self._used_inputs()
        self.result.save(self.out)

    def verdicts(self) -> Verdicts:
        return Verdicts(self.result.findings, self.result.notes, self._used_inputs().phrase())


@dataclass
class Verdicts:
    """Findings as sentences in a notebook."""

    findings: list[Finding]
    notes: list[str]
    inputs: str = ""

    @property
    def _heading(self) -> list[str]:
        return [f"Inputs: {self.inputs}."] if self.inputs else []

    def _repr_markdown_(self) -> str:
        lines = []
        for finding in self.findings:
            lines.append(f"- **{finding.verdict}** · {markdown(finding.subject)}: {markdown(finding.summary)}")
            lines += [
                f"    - `{cause.id}` ({cause.evidence}): {markdown(cause.detail)} *Remedy:* {markdown(cause.remedy)}"
                for cause in finding.causes
            ]
        return "\n\n".join([*map(markdown, self._heading), "\n".join(lines), *map(markdown, self.notes)])

    def __repr__(self) -> str:
        lines = [f"{f.verdict}  {f.subject}: {f.summary}" for f in self.findings]
        return "\n".join([*self._heading, *lines, *self.notes])


def table_of(findings: list[Finding], *metrics: str) -> pd.DataFrame:
    rows: list[dict[str, Any]] = [
        {"subject": f.subject, "verdict": f.verdict, **{name: f.metrics.get(name) for name in metrics}}
        for f in findings
    ]
    return pd.DataFrame(rows, columns=["subject", "verdict", *metrics]).set_index("subject")
