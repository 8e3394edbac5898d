"""The control of the rollouts notebook."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

from numdrift.experiments.control import Control, failed, marked
from numdrift.lab import Lab
from numdrift.outputs.rollouts.saved import Rollouts
from numdrift.records.errors import ENGINE_FAILURES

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
