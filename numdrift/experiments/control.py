"""A control plants a known fault, to show that a check can fail.

Those of `Lab`'s own checks are here. Those of the other experiments are beside what they test.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from numdrift.compare.logprobs.capturing import GenerationSettings, capture_generator
from numdrift.compare.logprobs.comparison import compare_logprobs
from numdrift.compare.measurement import Measurement
from numdrift.compare.rollouts.saved import Rollouts
from numdrift.compare.vectors.diagnosis import explain
from numdrift.compare.vectors.judging import compare_vectors
from numdrift.compare.vectors.probes import text_of_length
from numdrift.engines.spec import parse_spec
from numdrift.inputs.texts import as_texts
from numdrift.lab import Lab
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Given
from numdrift.records.errors import ENGINE_FAILURES
from numdrift.records.results import Finding, Verdicts
from numdrift.records.sentences import Sentence, said_by, say

TRIAGE_TEXTS = 16
# The cause that must be named under each question of `logprob_parity`.
PLANTED_IN_GENERATOR = {"logprob mode": "logprob-mode", "sampling": "filter-order", "unstated settings": "defaults"}
SHIFTED_ROLLOUTS = say("planted control: the trainer's values shifted by one token")


@dataclass(frozen=True, repr=False)
class Control:
    """`findings` are about the planted faults, and say in `metrics["caught"]` whether each was found."""

    outcome: Sentence
    findings: list[Finding] = field(default_factory=list)
    values: list[Measurement] = field(default_factory=list)  # for figures

    def __repr__(self) -> str:
        return repr(Verdicts(self.findings, [self.outcome]))

    def _repr_markdown_(self) -> str:
        return Verdicts(self.findings, [self.outcome])._repr_markdown_()


NO_CONTROL = Control(say("The planted control runs only when no engine is named."))


def marked(finding: Finding, caught: bool) -> Finding:
    return replace(finding, metrics={**finding.metrics, "caught": caught})


def number_caught(findings: Sequence[Finding]) -> int:
    return sum(finding.metrics["caught"] for finding in findings)


def confirmed_in(finding: Finding) -> set[str]:
    return {cause.id for cause in finding.causes if cause.evidence == "confirmed"}


def control_of(result: Measurement, caught: bool, *, if_caught: Sentence, if_missed: Sentence) -> Control:
    """For a control that has one result."""
    return Control(if_caught if caught else if_missed, [marked(result.finding, caught)], [result])


def failed(subject: Sentence, error: Exception) -> Control:
    finding = Finding(subject, "not-run", say("Could not run: {}", said_by(error)))
    return Control(say("The planted control could NOT run."), [finding])


def triage_control(lab: Lab, seed: int = 0) -> Control:
    """Give sentence-transformers a wrong prefix and a short limit, and diagnose it from its vectors alone."""
    pairs = lab.output == "scores" and len(lab.model.labels) == 1
    texts = [text_of_length(lab.bench, 8 + 2 * index, 50 * index, pairs) for index in range(TRIAGE_TEXTS)]
    limit = int(np.random.default_rng(seed).integers(16, 24))
    prefix = "passage: " if lab.reference.recipe.prompt != "passage: " else "query: "
    label = f'planted control: prefix "{prefix}" and a limit of {limit} tokens'
    spec = parse_spec({"kind": "st", "dtype": "float32", "prompt": prefix, "max_length": limit, "label": label})
    try:
        bare = Capture(lab.bench.capture(spec, texts).vectors, settings={"dtype": "float32"}, inputs=texts, spec=spec)
        origin = {"planted": say("faults planted in sentence-transformers")}
        diagnosis = explain(compare_vectors(lab.reference, replace(bare, origin=origin)))
    except ENGINE_FAILURES as error:
        return failed(spec.subject, error)
    return control_of(
        diagnosis,
        confirmed_in(diagnosis.finding) == {"prompt", "truncation"},
        if_caught=say("The two planted faults were both confirmed, and nothing else."),
        if_missed=say("The two planted faults were NOT both confirmed."),
    )


def logprob_control(lab: Lab, texts: Sequence[Given], generation: dict[str, object] | None = None) -> Control:
    """Plant three faults in transformers' `generate`."""
    spec = parse_spec("hf:dtype=float32,label=planted control")
    settings = GenerationSettings.checked(generation or {})
    try:
        capture = capture_generator(lab.bench, spec, as_texts(texts), settings, plant=True)
    except ENGINE_FAILURES as error:
        return failed(spec.subject, error)
    comparison = compare_logprobs(capture, lab.reference, "raw")
    findings = [
        marked(finding, planted in [cause.id for cause in finding.causes])
        for question, planted in PLANTED_IN_GENERATOR.items()
        if (finding := comparison.answer(question))
    ]
    outcome = say("{} of the {} planted faults were named.", number_caught(findings), len(PLANTED_IN_GENERATOR))
    return Control(outcome, findings, [comparison])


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
            spec = {"kind": "file", "path": file.name, "dtype": rollouts.spec.get("dtype"), "label": SHIFTED_ROLLOUTS}
            planted = lab.capture(spec)
            assert isinstance(planted, Rollouts)
            diagnosis = lab.diagnose(lab.compare(planted))
        except ENGINE_FAILURES as error:
            return failed(SHIFTED_ROLLOUTS, error)
    search = diagnosis.sides["trainer"].search
    return control_of(
        diagnosis,
        diagnosis.wrong_sides == ["trainer"] and search is not None and search.confirmed == ["alignment"],
        if_caught=say("The planted fault and its side were named."),
        if_missed=say("The planted fault and its side were NOT named."),
    )
