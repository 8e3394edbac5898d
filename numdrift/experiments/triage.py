"""Around a diagnosis: which of two sides is wrong, and a control with two planted faults."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from numdrift.experiments.control import Control, failed, marked
from numdrift.lab import Lab
from numdrift.outputs.embeddings.comparison import compare
from numdrift.outputs.embeddings.diagnosis import Diagnosis, explain
from numdrift.outputs.embeddings.probing import text_of_length
from numdrift.protocol.capture import Capture
from numdrift.records.errors import ENGINE_FAILURES
from numdrift.records.results import HEALTHY
from numdrift.records.spec import parse_spec
from numdrift.records.wording import listing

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
