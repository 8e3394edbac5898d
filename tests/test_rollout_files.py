"""Every trainer's and server's way of saving the same rollout reads alike."""

import json

import pandas as pd
import pytest

from numdrift import InputError
from numdrift.inputs.rollouts import RolloutFile

PROMPT, NEW, SAMPLER, TRAINER = [7, 8], [9, 10, 11], [-0.5, -1.5, -2.5], [-0.25, -1.25, -2.25]
OURS = {"prompt_ids": PROMPT, "completion_ids": NEW, "logprobs": SAMPLER, "trainer_logprobs": TRAINER}
TRL = {
    **{"prompt_ids": [1, *PROMPT], "prompt_mask": [0, 1, 1], "completion_ids": [*NEW, 1]},
    **{
        "completion_mask": [1, 1, 1, 0],
        "sampling_per_token_logps": [*SAMPLER, 0.0],
        "old_per_token_logps": [*TRAINER, 0.0],
    },
}
VERL = {
    **{"prompts": [1, *PROMPT], "responses": [*NEW, 1], "attention_mask": [0, 1, 1, 1, 1, 1, 0]},
    **{"response_mask": [1, 1, 1, 0], "rollout_log_probs": [*SAMPLER, -1.0], "old_log_probs": [*TRAINER, -9.0]},
}
NEMO = {
    **{"token_ids": [[*PROMPT, *NEW, 0]], "input_lengths": [5], "token_loss_mask": [[0, 0, 1, 1, 1, 0]], "idx": 0},
    **{"generation_logprobs": [[0, 0, *SAMPLER, 0]], "prev_logprobs": [[0, -3.0, *TRAINER, -9.0]]},
}
PRIME = {
    **{"token_ids": PROMPT + NEW, "position_ids": [0, 1, 2, 3, 4], "loss_mask": [False, False, True, True, True]},
    **{"inference_logprobs": [None, 0, *SAMPLER], "trainer_logprobs": [0, -3.0, *TRAINER]},
}
OPENRLHF = {"sequences": PROMPT + NEW, "action_mask": [0, 1, 1, 1]}
OPENRLHF |= {"rollout_log_probs": [0, *SAMPLER], "action_log_probs": [-3.0, *TRAINER]}
SLIME = {"tokens": PROMPT + NEW, "response_length": 3, "loss_mask": [1, 1, 1]}
SLIME |= {"rollout_log_probs": SAMPLER, "log_probs": TRAINER}
COMPLETION = {
    "choices": [
        {"prompt_token_ids": PROMPT, "token_ids": NEW, "logprobs": {"tokens": list("abc"), "token_logprobs": SAMPLER}}
    ]
}
CHAT = {
    "prompt_token_ids": PROMPT,
    "choices": [{"logprobs": {"content": [{"token": f"token_id:{t}", "logprob": v} for t, v in zip(NEW, SAMPLER)]}}],
}
SGLANG = {
    "meta_info": {
        "prompt_tokens": 2,
        "input_token_logprobs": [[None, 7, None], [-3.0, 8, None]],
        "output_token_logprobs": [[value, token, None] for token, value in zip(NEW, SAMPLER)],
    }
}
BATCH_OUTPUT = {"custom_id": "a", "error": None, "response": {"status_code": 200, "body": COMPLETION}}


def read(tmp_path, *records, name="r.jsonl"):
    (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return plain(tmp_path / name)


def plain(path):
    return [
        (own.ids.tolist(), own.start, own.positions.tolist(), {side: v.tolist() for side, v in own.logprobs.items()})
        for own in RolloutFile(str(path))
    ]


BOTH = (PROMPT + NEW, 2, [2, 3, 4], {"sampler": SAMPLER, "trainer": TRAINER})


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("record", [OURS, TRL, VERL, NEMO, PRIME, OPENRLHF, SLIME])
def test_trainers(tmp_path, record, copies):
    assert read(tmp_path, *[record] * copies) == [BOTH] * copies


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("record", [COMPLETION, CHAT, SGLANG, BATCH_OUTPUT])
def test_replies(tmp_path, record, copies):
    assert read(tmp_path, *[record] * copies) == [(*BOTH[:3], {"sampler": SAMPLER})] * copies


@pytest.mark.parametrize("record", [OURS, TRL, VERL])
def test_parquet_lists_and_batches(tmp_path, record):
    pd.DataFrame([record | {"text": "x"}] * 2).to_parquet(tmp_path / "r.parquet")
    assert plain(tmp_path / "r.parquet") == [BOTH] * 2
    for whole in ([record] * 2, {"rollouts": [record] * 2}, {name: [value] * 2 for name, value in record.items()}):
        assert read(tmp_path, whole, name="r.json") == [BOTH] * 2


SKYRL = {"prompt_token_ids": [PROMPT], "response_ids": [[*NEW, 5]], "loss_masks": [[1, 1, 1, 0]]}
SKYRL |= {"rollout_logprobs": [[*SAMPLER, 0.0]], "trainer_logprobs": [[*TRAINER, 0.0]]}
SKYRL_BATCH = {"sequences": [[0, 0, *PROMPT, *NEW]], "attention_mask": [[0, 0, 1, 1, 1, 1, 1]]}
SKYRL_BATCH |= {
    "response_mask": [[0, 1, 1, 1]],
    "loss_mask": [[0, 1, 1, 1]],
    "base_action_log_probs": [[0, -1, -1, -1]],
}
SKYRL_BATCH |= {"rollout_logprobs": [[0, *SAMPLER]], "action_log_probs": [[-3.0, *TRAINER]]}
IDS = {"prompt_ids": PROMPT, "completion_ids": NEW}
BY_ID = [{str(token): {"logprob": value, "rank": 2}, "1": {"logprob": -0.1}} for token, value in zip(NEW, SAMPLER)]


@pytest.mark.parametrize(
    "record",
    [
        SKYRL,
        SKYRL_BATCH,
        IDS | {"vllm_logprobs": SAMPLER, "fsdp_logps": TRAINER},
        IDS | {"logprobs": TRAINER, "rollout_log_probs": SAMPLER},
        OURS | {"choices": ["A", "B"], "meta_info": {"step": 3}, "cumulative_logprob": -4.5, "logprobs_mode": "raw"},
        OURS | {"logprobs": BY_ID},
        OURS | {"sampling_logp_difference": [0.25] * 3, "tool_calls": [{"arguments": {"path": "plot.png"}}]},
        IDS | {"sampler": {"logprobs": SAMPLER}, "trainer_log_probabilities": TRAINER},
        COMPLETION | {"trainer_logprobs": TRAINER},
        {
            "input_ids": PROMPT + NEW,
            "labels": [-100, -100, *NEW],
            "logprobs": [0, *SAMPLER],
            "log_probs": [0, *TRAINER],
        },
    ],
)
def test_other_names_and_neighbours(tmp_path, record):
    assert read(tmp_path, record, record) == [BOTH] * 2
    assert not next(iter(RolloutFile(str(tmp_path / "r.jsonl")))).fields.left_over


@pytest.mark.parametrize("copies", [1, 2])
def test_the_outputs_of_vllm(tmp_path, copies):
    output = {"prompt_token_ids": PROMPT, "prompt_logprobs": None, "outputs": [{"token_ids": NEW, "logprobs": BY_ID}]}
    assert read(tmp_path, *[output] * copies) == [(*BOTH[:3], {"sampler": SAMPLER})] * copies


@pytest.mark.parametrize("orient", ["columns", "records", "split", "index", "table"])
def test_json_of_pandas(tmp_path, orient):
    pd.DataFrame([OURS] * 2).to_json(tmp_path / "r.json", orient=orient)
    assert plain(tmp_path / "r.json") == [BOTH] * 2


@pytest.mark.parametrize(
    "whole",
    [
        {"temperature": 0.7, "top_p": 0.9, "rollouts": [OURS]},
        {"sampling_params": {"temperature": 1.3, "top_p": 0.9}, "rollouts": [OURS | {"temperature": 0.7}]},
        OURS | {"sampling_params": {"temperature": 0.7, "top_p": 0.9}},
        OURS | {"temperatures": [0.7] * 3, "top_p": 0.9},
        {"config": {"temperature": 0.7, "top_p": 0.9}, "rollouts": [OURS | {"weather": {"temperature": 25}}]},
        {name: [value] for name, value in (OURS | {"sampling_params": {"temperature": 0.7, "top_p": 0.9}}).items()},
        {"request": {"temperature": 0.7, "top_p": 0.9}, "response": COMPLETION},
    ],
)
def test_stated_settings_are_found(tmp_path, whole):
    read(tmp_path, whole, name="r.json")
    assert [own.settings for own in RolloutFile(str(tmp_path / "r.json"))] == [{"temperature": 0.7, "top_p": 0.9}]


@pytest.mark.parametrize(
    ("whole", "message"),
    [
        ({"rollouts": [OURS], "old_log_probs": [TRAINER]}, "`old_log_probs` beside its list of records"),
        ({"columns": [["a"]], "data": [[1]]}, "has no token ids"),
    ],
)
def test_a_bad_document_is_refused(tmp_path, whole, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, whole, name="r.json")


def test_rows_count_empty_rollouts_too(tmp_path):
    read(tmp_path, OURS | {"mask": [0, 0, 0]}, OURS)
    assert [own.row for own in RolloutFile(str(tmp_path / "r.jsonl"))] == [1]


def test_one_rollout_too_many_is_refused_before_any_is_read(tmp_path):
    (tmp_path / "r.jsonl").write_text("{}\n" * 1_000_001)
    with pytest.raises(InputError, match="the limit is 1,000,000"):
        RolloutFile(str(tmp_path / "r.jsonl"))


def test_packed_sequences_are_taken_apart(tmp_path):
    assert read(tmp_path, {name: values * 2 for name, values in PRIME.items()}) == [BOTH] * 2


@pytest.mark.parametrize("mask", ["mask", "tool_mask"])
def test_a_tools_tokens_stay_as_context_and_are_not_judged(tmp_path, mask):
    ((ids, _, positions, logprobs),) = read(tmp_path, OURS | {mask: [1, 0, 1], "logprobs": [-0.5, None, -2.5]})
    assert (ids, positions, logprobs["sampler"]) == (PROMPT + NEW, [2, 4], [-0.5, -2.5])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (OURS | {"logprobs": SAMPLER[:2]}, "2 values in `logprobs` for 3 completion tokens"),
        (OURS | {"completion_ids": list("abc")}, "list of numbers in `completion_ids`"),
        (OURS | {"completion_ids": [1.5, 2, 3]}, "token ids in `completion_ids`"),
        (OURS | {"prompt_ids": None}, "no `prompt_ids`"),
        (OURS | {"temperature": "hot"}, "`temperature`"),
        (OURS | {"mask": [-100, 1, 1]}, "negative or missing value in `mask`"),
        ({"prompt": "Hi", "completion": "there"}, "no token ids.*prompt, completion"),
        ({"prompt_ids": PROMPT, "completion_ids": NEW}, "no logprobs"),
        (PRIME | {"loss_mask": None}, "does not tell prompt from completion"),
        ({"choices": [{"text": "a", "logprobs": None}]}, "without logprobs"),
        ({"choices": [{"logprobs": {"tokens": ["a"], "token_logprobs": [-1]}}]}, "return_token_ids"),
        ({"meta_info": SGLANG["meta_info"] | {"prompt_tokens": 9}}, "logprob_start_len=0"),
        ({"error": {"message": "expired"}, "response": None}, "request that failed"),
        ([1, 2], "not a record"),
        (OURS | {"trainer_logprobs": "tensor([-1, -2, -3])"}, "list of numbers in `trainer_logprobs`"),
        ({"choices": COMPLETION["choices"] * 2, "trainer_logprobs": TRAINER}, "beside several choices"),
        (OURS | {"env_mask": [1, 0, 1]}, "`env_mask`, which may tell which tokens count"),
        (OURS | {"images": ["cat.png"]}, "images, audio or video in `images`"),
        (OURS | {"temperatures": [0.7, 0.7, 1]}, "several values in `temperatures`"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(tmp_path, record, message):
    with pytest.raises(InputError, match=f"line 2, record 2, .*{message}"):
        read(tmp_path, OURS, record)


def test_a_pickle_is_never_opened(tmp_path):
    with pytest.raises(InputError, match="pickle"):
        read(tmp_path, OURS, name="rollouts.pt")
