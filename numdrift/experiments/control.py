"""A control plants a known fault, to show that a check can fail."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from numdrift.inputs.texts import as_texts
from numdrift.lab import Lab
from numdrift.outputs.embeddings.comparison import compare
from numdrift.outputs.embeddings.diagnosis import Diagnosis, explain
from numdrift.outputs.embeddings.probing import text_of_length
from numdrift.outputs.logprobs.capturing import GenerationSettings, capture_generator
from numdrift.outputs.logprobs.comparison import LogprobComparison
from numdrift.outputs.measurement import Measurement
from numdrift.outputs.rollouts.saved import Rollouts
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Given
from numdrift.records.errors import ENGINE_FAILURES
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.spec import parse_spec
from numdrift.records.verdicts import Verdicts
from numdrift.records.wording import listing


@dataclass(frozen=True, repr=False)
class Control:
    """`findings` are about the planted faults, and say in `metrics["caught"]` whether each was found."""

    outcome: str
    findings: list[Finding] = field(default_factory=list)
    values: list[Measurement] = field(default_factory=list)  # for figures

    def __repr__(self) -> str:
        return repr(Verdicts(self.findings, [self.outcome]))

    def _repr_markdown_(self) -> str:
        return Verdicts(self.findings, [self.outcome])._repr_markdown_()


NO_CONTROL = Control("The planted control runs only when no engine is named.")


def marked(finding: Finding, caught: bool) -> Finding:
    return replace(finding, metrics={**finding.metrics, "caught": caught})


def failed(subject: str, error: Exception) -> Control:
    return Control("The planted control could NOT run.", [Finding(subject, "not-run", f"Could not run: {error}")])


CONTROL_TEXTS = 16
HUGGING_FACE_KINDS = ("hf", "st")


def wrong_side(diagnoses: Sequence[Diagnosis]) -> str:
    """People blame the new engine. This says so if their Hugging Face code is what differs from the model's files."""
    wrong = [d.subject for d in diagnoses if d.spec.kind in HUGGING_FACE_KINDS and d.verdict == "defect"]
    right = [d.subject for d in diagnoses if d.spec.kind not in HUGGING_FACE_KINDS and d.verdict in HEALTHY]
    if not (wrong and right and diagnoses[0].reference.model.declares_pooling):
        return ""
    return (
        f"{listing(right)} follows the model's declared configuration and the Hugging Face side ({listing(wrong)})"
        " does not: fix that side."
    )


def triage_control(lab: Lab, seed: int = 0) -> Control:
    """Give sentence-transformers a wrong prefix and a short limit, and diagnose it from its vectors alone."""
    pairs = lab.output == "scores" and len(lab.model.labels) == 1
    texts = [text_of_length(lab.bench, 8 + 2 * index, 50 * index, pairs) for index in range(CONTROL_TEXTS)]
    limit = int(np.random.default_rng(seed).integers(16, 24))
    prefix = "passage: " if lab.reference.recipe.prompt != "passage: " else "query: "
    label = f'planted control: prefix "{prefix}" and a limit of {limit} tokens'
    spec = parse_spec({"kind": "st", "dtype": "float32", "prompt": prefix, "max_length": limit, "label": label})
    try:
        bare = Capture(lab.bench.capture(spec, texts).vectors, settings={"dtype": "float32"}, inputs=texts, spec=spec)
        origin = {"planted": "faults planted in sentence-transformers"}
        diagnosis = explain(compare(lab.reference, replace(bare, origin=origin)))
    except ENGINE_FAILURES as error:
        return failed(label, error)
    caught = {c.id for c in diagnosis.finding.causes if c.evidence == "confirmed"} == {"prompt", "truncation"}
    outcome = "were both confirmed, and nothing else" if caught else "were NOT both confirmed"
    return Control(f"The two planted faults {outcome}.", [marked(diagnosis.finding, caught)], [diagnosis])


PLANTED = {"logprob mode": "logprob-mode", "sampling": "filter-order", "unstated settings": "defaults"}  # by question


def logprob_control(lab: Lab, texts: Sequence[Given], generation: dict[str, object] | None = None) -> Control:
    """Plant three faults in transformers' `generate`."""
    spec, settings = parse_spec("hf:dtype=float32,label=planted control"), GenerationSettings.checked(generation or {})
    try:
        capture = capture_generator(lab.bench, spec, as_texts(texts), settings, plant=True)
    except ENGINE_FAILURES as error:
        return failed(spec.subject, error)
    comparison = LogprobComparison(capture, lab.reference, "raw")
    findings = [
        marked(finding, planted in [cause.id for cause in finding.causes])
        for question, planted in PLANTED.items()
        if (finding := comparison.answer(question))
    ]
    caught = sum(finding.metrics["caught"] for finding in findings)
    return Control(f"{caught} of the {len(PLANTED)} planted faults were named.", findings, [comparison])


LABEL = "planted control: the trainer's values shifted by one token"


def rollout_control(lab: Lab, rollouts: Rollouts) -> Control:
    """Shift the trainer's logprobs in a copy of healthy rollouts. That side and that cause must be named."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "planted.jsonl").open("w") as file:
        for own in rollouts:
            record = {
                "prompt_ids": own.ids[: own.start].tolist(),
                "completion_ids": own.ids[own.start :].tolist(),
                "logprobs": own.logprobs["sampler"].tolist(),
                "trainer_logprobs": [*own.logprobs["trainer"][1:], 0.0],
                "temperature": own.temperature,
            }
            print(json.dumps(record), file=file, flush=True)
        try:
            spec = {"kind": "file", "path": file.name, "dtype": rollouts.spec.get("dtype"), "label": LABEL}
            diagnosis = lab.diagnose(lab.compare(lab.capture(spec)))
        except ENGINE_FAILURES as error:
            return failed(LABEL, error)
    caught = diagnosis.wrong_sides == ["trainer"] and diagnosis.by_side["trainer"].confirmed == ["alignment"]
    outcome = f"The planted fault and its side were {'' if caught else 'NOT '}named."
    return Control(outcome, [marked(diagnosis.finding, caught)], [diagnosis])
