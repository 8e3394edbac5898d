"""What every notebook does: resolve its engines, collect findings, and write the result."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, get_args

import pandas as pd

import numdrift
from numdrift.engines import pool
from numdrift.engines.reference import Reference
from numdrift.inputs.parameters import Parameters
from numdrift.records.captures import capture_kind
from numdrift.records.errors import EngineError, InputError
from numdrift.records.files import digest, output_folder, slug, user_path
from numdrift.records.results import Finding, Result
from numdrift.records.spec import DTYPES, EngineSpec, parse_spec
from numdrift.records.wording import listing, markdown, progress

P = TypeVar("P", bound=Parameters)
ENGINE_FAILURES = (EngineError, InputError)

pd.set_option("display.html.use_mathjax", False)  # a `$` in a text is no formula


class Study(Generic[P]):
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
        self.result = Result(self.name, parameters.model_dump(), environment)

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
        self.result.findings.append(finding)
        progress(f"{finding.subject}: {finding.verdict}")
        self.save()

    def record_reference(self, reference: Reference) -> None:
        model = reference.model
        self.result.environment |= {
            "model": {"name": self.parameters.model, "identity": model.identity, "architecture": model.architecture},
            "reference": reference.facts["environment"],
        }

    def record_setup(
        self, spec: EngineSpec, environment: dict[str, Any], settings: dict[str, Any], capture: Path | None = None
    ) -> None:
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
        self.result.save(self.out)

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


def own_prompts(parameters: dict[str, Any]) -> list[str]:
    """The prompts that the user wrote. The usual ones, such as "query: ", are nobody's secret."""
    prompts = [parameters.get("prompt", ""), *parameters.get("try_prompts", [])]
    for engine in parameters.get("engines", []):
        with contextlib.suppress(InputError):
            prompts.append(parse_spec(engine).get("prompt", ""))
    return [prompt.strip() for prompt in prompts if not re.fullmatch(r"(\w+:)?\s*", prompt)]


def table_of(findings: list[Finding], *metrics: str) -> pd.DataFrame:
    rows: list[dict[str, Any]] = [
        {"subject": f.subject, "verdict": f.verdict, **{name: f.metrics.get(name) for name in metrics}}
        for f in findings
    ]
    return pd.DataFrame(rows, columns=["subject", "verdict", *metrics]).set_index("subject")
