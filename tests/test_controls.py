"""The controls that no notebook's own test runs."""

import json

import generator_faults
import pytest
import tiny_checkpoints
import torch

import numdrift as nd
from numdrift import experiments

pytestmark = pytest.mark.engine
PROMPT = 20


def test_the_shifted_trainer_is_named(tmp_path):
    folder = tiny_checkpoints.save("Llama", tmp_path / "model", initializer_range=0.15)[0]
    model = generator_faults.load(folder, "float32")
    torch.manual_seed(0)
    settings = {"do_sample": True, "top_k": 0, "eos_token_id": None, "max_new_tokens": 30}
    ids = model.generate(torch.randint(4, 512, (8, PROMPT)), **settings)
    with torch.no_grad():
        logprobs = model(ids).logits[:, PROMPT - 1 : -1].log_softmax(2).gather(2, ids[:, PROMPT:, None])[..., 0]
    with (tmp_path / "healthy.jsonl").open("w") as file:
        for row, own in zip(ids.tolist(), logprobs.tolist()):
            record = {"prompt_ids": row[:PROMPT], "completion_ids": row[PROMPT:], "temperature": 1}
            print(json.dumps(record | {"logprobs": own, "trainer_logprobs": own}), file=file)

    lab = nd.Lab(folder)
    control = experiments.rollout_control(lab, lab.capture(f"file:path={file.name},dtype=float32"))
    assert control.outcome == "The planted fault and its side were named."
    assert [cause.id for cause in control.findings[0].causes] == ["alignment"]
