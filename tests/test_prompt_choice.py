"""Of many prompts, those that are used cover all lengths."""

import json

import pytest

from numdrift.notebook import start
from numdrift.notebook.choosing import drawn_prompts, spread_over_lengths
from numdrift.protocol.inputs import as_given, as_inputs

BY_LENGTH = ["a " * number for number in range(1, 101)]


def test_the_shortest_and_the_longest_are_among_them_and_no_copy_takes_a_place():
    chosen = as_given(spread_over_lengths(as_inputs([BY_LENGTH[0]] * 500 + BY_LENGTH), 4))
    assert chosen == [BY_LENGTH[row] for row in (0, 33, 66, 99)]


@pytest.mark.parametrize(
    ("lengths", "room", "longest", "said"),
    [
        ([*range(1, 41), 2000, 2001, 9000], 8000, 2000, "1 text has more than 2,000 tokens"),
        ([*range(1, 41), 2000, 2001, 9000], 39, 39, "4 texts are empty, too long"),
        (list(range(1990, 2040)), 8000, 2021, "18 texts have more than 2,021 tokens"),
    ],
)
def test_long_texts_are_drawn_only_if_too_few_are_short(lengths, room, longest, said):
    chosen, warning = drawn_prompts(list(map(str, lengths)), lengths, "tokens", room)
    assert (len(chosen), max(map(int, chosen))) == (32, longest) and said in warning


@pytest.mark.engine
def test_a_notebook_says_how_many_it_uses(models, tmp_path):
    values = {"model": models.generator(), "texts": [*BY_LENGTH, "a " * 50_000], "out": tmp_path}
    _, report, inputs = start("logprob_parity", {**values, "engines": "openai:url=http://127.0.0.1:1"})
    assert (len(inputs.texts), inputs.texts[0], inputs.texts[-1]) == (32, BY_LENGTH[0], BY_LENGTH[-1])
    (warning,) = report.result.warnings
    assert "32 of the 101 texts" in warning and "1 text is empty, too long" in warning
    assert "32 of 101 texts" in report.result.inputs.phrase()


@pytest.mark.engine
def test_prompts_are_counted_in_their_template_and_unread_prose_is_a_warning(models, tmp_path):
    values = {"model": models.generator(), "engines": "openai:url=http://127.0.0.1:1", "out": tmp_path}
    limit = start("logprob_parity", values)[0].reference.facts["position_limit"]
    records = [{"system": "Be brief.", "prompt": text} for text in BY_LENGTH[:40]]
    (path := tmp_path / "t.json").write_text(json.dumps(records))
    _, report, inputs = start("logprob_parity", {**values, "texts": str(path), "chat": True, "new_tokens": limit - 51})
    assert max(inputs.tokens) == 50 and "too long for the model" in report.result.warnings[1]
    assert "without the words in column 1 (system)" in report.result.warnings[0]
