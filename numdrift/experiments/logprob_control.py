"""The control of logprob_parity."""

from __future__ import annotations

from collections.abc import Sequence

from numdrift.experiments.control import Control, failed, marked
from numdrift.inputs.texts import as_texts
from numdrift.lab import Lab
from numdrift.outputs.logprobs.capturing import GenerationSettings, capture_generator
from numdrift.outputs.logprobs.comparison import LogprobComparison
from numdrift.protocol.inputs import Given
from numdrift.records.errors import ENGINE_FAILURES
from numdrift.records.spec import parse_spec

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
