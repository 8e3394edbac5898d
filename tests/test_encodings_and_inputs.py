"""Remedies that fit the file, and values that are cheap to hold."""

import copy
import json
import pickle

import pytest

from numdrift.inputs.guard import GuardedRun, is_outdated, mark
from numdrift.inputs.rollouts import RolloutFile
from numdrift.inputs.texts import as_texts
from numdrift.records.errors import InputError
from numdrift.records.sentences import say

pytestmark = pytest.mark.no_engine


def test_rollouts_are_offered_no_option_that_they_lack(tmp_path):
    path = tmp_path / "rollouts.jsonl"
    record = {"prompt_ids": [1], "completion_ids": [2], "logprobs": [-1.0], "text": "A café"}
    path.write_bytes(json.dumps(record, ensure_ascii=False).encode("windows-1252"))
    with pytest.raises(InputError, match=r"Save it as UTF-8\.$"):
        RolloutFile(path)


@pytest.mark.parametrize("given", ["a text", ("a query", "a document")])
def test_an_input_is_one_slot_and_can_be_copied(given):
    (item,) = as_texts([given])
    assert not hasattr(item, "__dict__")
    assert copy.deepcopy(item) == pickle.loads(pickle.dumps(item)) == item
    assert item.as_given() == given


def test_a_sentence_outlives_the_run_that_used_it():
    name = say("vLLM")
    mark(name, {GuardedRun(is_over=True)})
    assert not is_outdated(name)
