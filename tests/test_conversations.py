"""Conversations read alike, however they were saved."""

import gzip
import json

import pandas as pd
import pytest

import numdrift as nd
from numdrift.compare.logprobs.chat_probes import CHAT_PROBES, features_of, is_ours, lacking_in, simpler
from numdrift.protocol.inputs import Input

TURNS = [("system", "Be kind."), ("user", "Grüß dich"), ("assistant", "Hallo"), ("user", "Wie geht's?\n")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
NAMES = {"system": "system", "user": "human", "assistant": "gpt"}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
RECORDS = {
    "openai": {"messages": MESSAGES},
    "a request": {"model": "m", "messages": MESSAGES, "temperature": 0.3, "stream": True},
    "a batch file": {"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": MESSAGES}},
    "a log": {"time": 1, "request": json.dumps({"messages": MESSAGES})},
    "sharegpt": {"id": 1, "conversations": [{"from": NAMES[role], "value": text} for role, text in TURNS]},
    "a trainer's column": {"prompt": MESSAGES, "reward_model": {"ground_truth": "4"}},
    "with its answer": {"messages": [*MESSAGES, {"role": "assistant", "content": "Gut."}]},
    "a bare list": MESSAGES,
    "printed, with spaces": {"messages": f" {MESSAGES} "},
    "other spellings": {"messages": [{**turn, "role": f" {turn['role'].title()}"} for turn in MESSAGES]},
}


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".jsonl.gz"])
@pytest.mark.parametrize("form", RECORDS)
def test_every_usual_form_gives_the_same_request(tmp_path, form, suffix):
    records = [RECORDS[form]] * 2
    data = (json.dumps(records) if suffix == ".json" else "\n".join(map(json.dumps, records))).encode()
    (path := tmp_path / f"chats{suffix}").write_bytes(gzip.compress(data) if suffix.endswith("gz") else data)
    assert nd.read_texts(path) == [{"messages": MESSAGES}] * 2


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_column_of_a_table(tmp_path, suffix):
    table, path = pd.DataFrame({"source": ["a", "b"], "prompt": [MESSAGES] * 2}), tmp_path / f"train.{suffix}"
    getattr(table, f"to_{suffix}")(path, index=False)
    assert nd.read_texts(path) == [{"messages": MESSAGES}] * 2


def test_a_message_in_each_row(tmp_path):
    pd.DataFrame(MESSAGES).to_csv(path := tmp_path / "chat.csv", index=False)
    assert nd.read_texts(path) == [{"messages": MESSAGES}]
    pd.DataFrame(MESSAGES).assign(chat=[1, 1, 2, 2]).to_csv(path, index=False)
    with pytest.raises(nd.InputError, match="a message in each row"):
        nd.read_texts(path)
    assert nd.read_texts(path, "content") == [text for _, text in TURNS]


def test_a_logs_other_requests_are_left_out(tmp_path):
    lines = [{"path": "/health", "body": None}, {"path": "/v1/chat/completions", "body": {"messages": MESSAGES}}]
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with pytest.warns(UserWarning, match="1 logged request is left out"):
        assert nd.read_texts(path) == [{"messages": MESSAGES}]


def test_what_decides_the_prompt_is_kept(tmp_path):
    request = {"messages": MESSAGES, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    (path := tmp_path / "chats.jsonl").write_text(json.dumps(request | {"max_tokens": 5}))
    assert nd.read_texts(path) == [request]


@pytest.mark.parametrize(
    ("content", "words"),
    [([{"type": "image_url", "image_url": {"url": "a.png"}}], "image"), ([{"type": "text"}], "no text")],
)
def test_what_is_no_text_is_refused_with_its_line(tmp_path, content, words):
    lines = [{"messages": MESSAGES}, {"messages": [{"role": "user", "content": content}]}]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(nd.InputError, match=f"2.*{words}"):
        nd.read_texts(path)


@pytest.mark.parametrize("name", CHAT_PROBES)
def test_a_probe_has_what_it_probes_and_is_sent_only_if_that_is_lacking(name):
    probe = Input.of(CHAT_PROBES[name].request)
    assert name in features_of(probe) and is_ours(probe)
    assert name in lacking_in([]) and name not in lacking_in([probe])


def test_a_users_conversation_is_private_until_nothing_of_it_is_left():
    conversation = Input.of({"messages": MESSAGES, "tools": TOOLS})
    assert not is_ours(conversation)
    public = "".join(own.written for own in simpler(conversation) if is_ours(own))
    assert public and not any(word in public for word in ('"add"', "kind", "dich", "Hallo", "geht"))
