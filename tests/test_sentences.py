import copy
import json

import numpy as np

from numdrift.records.sentences import OutsideText, Private, Public, UserText, paragraph, said_by, say
from numdrift.records.wording import count, listing, size


def test_each_private_part_is_shown_only_to_its_audience():
    sentence = say(
        "{} read {} from {} and said {}.",
        Public("vLLM"),
        UserText("a diary"),
        Private("/a/b", "…/b"),
        OutsideText("no"),
    )
    assert sentence == "vLLM read a diary from /a/b and said no."
    assert sentence.public() == "vLLM read <left out> from …/b and said <left out>."
    assert sentence.public(also=["texts"]) == "vLLM read a diary from …/b and said <left out>."
    assert sentence.public(also=["errors"]) == "vLLM read <left out> from …/b and said no."


def test_text_that_nobody_marked_is_private_even_in_the_words_of_numdrift():
    assert say("It adds {}.", "delete all user accounts").public() == "It adds <left out>."
    assert (say("It adds ") + "this").public() == "It adds <left out>"
    assert listing([3, "secret", Public("cls")]).public() == "3, <left out> and cls"


def test_numbers_are_public_and_braces_in_a_value_stay_text():
    sentence = say(
        "{n:,} of {texts}, {size}: {text}",
        n=np.int64(1200),
        texts=count(2, "text"),
        size=size(3e-4),
        text=UserText("{n}"),
    )
    assert sentence == "1,200 of 2 texts, 3.0e-4: {n}"
    assert sentence.public() == "1,200 of 2 texts, 3.0e-4: <left out>"


def test_the_marks_survive_joining_copying_and_raising():
    sentence = paragraph(say("it has {}.", UserText("x")).capitalize(), None, say(""), say("Done."))
    assert json.dumps(sentence) == '"It has x. Done."'
    assert copy.deepcopy(sentence).public() == said_by(ValueError(sentence)).public() == "It has <left out>. Done."
    assert said_by(ValueError("It has x.")).public() == "<left out>"
