"""An input keeps its parts on the way to a worker and to a file."""

import json
from multiprocessing import Pipe

import numpy as np
import pytest

from numdrift import load_capture, load_result
from numdrift.inputs.texts import as_texts
from numdrift.protocol.capture import Capture
from numdrift.protocol.channel import Message, receive, send
from numdrift.protocol.inputs import Input
from numdrift.records import captures
from numdrift.records.files import digest
from numdrift.records.results import Finding, Result

GIVEN = ["a\ufdd0b", ("a\ufdd0", "b"), ("", "")]


def test_a_text_is_never_taken_for_a_pair(tmp_path):
    inputs = as_texts(GIVEN)
    assert [item.is_pair for item in inputs] == [False, True, True]
    captures.save_capture(tmp_path / "c.safetensors", Capture(np.eye(3), inputs=inputs))
    assert load_capture(tmp_path / "c.safetensors").texts == GIVEN


def test_inputs_reach_a_worker_wherever_they_stand_in_a_request():
    ours, theirs = Pipe()
    body = {"jobs": [[0, item] for item in as_texts(GIVEN)], "names": ["a", "b"]}
    send(ours, Message(body))
    assert receive(theirs).body == body


def test_a_prompt_goes_before_the_query_and_a_pair_has_no_text():
    pair = Input.of_pair("why", "because").with_prefix("query: ")
    assert (pair.as_given(), pair.characters) == (("query: why", "because"), 17)
    with pytest.raises(TypeError, match="no text"):
        _ = pair.text


def test_texts_have_the_digest_of_their_strings():
    assert digest(as_texts(["a", "b"])) == digest(["a", "b"])


def test_the_pairs_of_format_1_are_taken_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(captures, "FORMAT", 1)
    captures.save_capture(tmp_path / "c.safetensors", Capture(np.eye(1), inputs=[Input.of_text("a\ufdd0b")]))
    assert load_capture(tmp_path / "c.safetensors").texts == [("a", "b")]

    finding = Finding("hf", "defect", "", metrics={"smallest_input": {"text": "a\ufdd0b"}})
    stored = Result("triage", {"texts": ["a\ufdd0b"]}, findings=[finding]).as_dict() | {"format": 1}
    (tmp_path / "triage.json").write_text(json.dumps(stored))
    result = load_result(tmp_path / "triage.json")
    assert result.parameters["texts"] == [["a", "b"]]
    assert result.findings[0].metrics["smallest_input"]["text"] == ["a", "b"]
