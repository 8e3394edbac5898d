"""One encoding for the text files of a run, and inputs that are cheap to hold."""

import copy
import json
import pickle

import pytest

from numdrift.inputs.guard import GuardedRun, is_outdated, mark
from numdrift.inputs.pairs import read_pairs
from numdrift.inputs.rollouts import RolloutFile
from numdrift.inputs.texts import as_texts, read_queries
from numdrift.records.errors import InputError
from numdrift.records.sentences import say

pytestmark = pytest.mark.no_engine


def first_of_pairs(path, encoding=""):
    return read_pairs(path, encoding=encoding).first[0]


def first_of_queries(path, encoding=""):
    return read_queries(str(path), encoding)[0]


@pytest.mark.parametrize(
    ("content", "read"),
    [
        ("sentence1,sentence2,score\nA café,A bar,3\nA dog,A cat,1\nA car,A car,5\n", first_of_pairs),
        ("query\nA café\nA dog\n", first_of_queries),
    ],
)
def test_the_remedy_for_another_encoding_works(tmp_path, content, read):
    path = tmp_path / "file.csv"
    path.write_bytes(content.encode("windows-1252"))
    with pytest.raises(InputError, match="--encoding windows-1252"):
        read(path)
    assert read(path, "windows-1252") == "A café"
    with pytest.raises(InputError, match="Correct `encoding`"):
        read(path, "ascii")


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
