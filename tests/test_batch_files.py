import json

import pytest

from numdrift import InputError, read_texts
from numdrift.engines.kinds.file import read_saved
from numdrift.engines.spec import parse_spec
from numdrift.inputs.texts import as_texts

TEXTS = {"zeta": ["a", "b"], "alpha": "c", "mid": ["d"]}


def answer(name, *values):
    data = [{"index": index, "embedding": [value, 0.5]} for index, value in enumerate(values)][::-1]
    return {"id": "x", "custom_id": name, "response": {"status_code": 200, "body": {"data": data}}, "error": None}


def lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def first_values(tmp_path, answers, texts):
    spec = parse_spec({"kind": "file", "path": lines(tmp_path / "out.jsonl", answers)})
    return read_saved(spec, as_texts(texts)).vectors[:, 0].tolist()


@pytest.fixture
def requested(tmp_path):
    requests = [
        {"custom_id": name, "method": "POST", "url": "/v1/embeddings", "body": {"model": "m", "input": texts}}
        for name, texts in TEXTS.items()
    ]
    assert read_texts(lines(tmp_path / "one.jsonl", requests[:1])) == ["a", "b"]
    return read_texts(lines(tmp_path / "in.jsonl", requests))


def test_the_input_file_orders_the_output(tmp_path, requested):
    assert requested == ["a", "b", "c", "d"]
    assert first_values(tmp_path, [answer("mid", 3), answer("zeta", 0, 1), answer("alpha", 2)], requested) == [
        0,
        1,
        2,
        3,
    ]


def test_numbered_ids_order_themselves(tmp_path):
    answers = [answer(f"job7-request-{n}", n) for n in (10, 8, 11, 9)]
    assert first_values(tmp_path, answers, list("abcd")) == [8, 9, 10, 11]


@pytest.mark.parametrize(
    ("names", "message"), [(["b", "a"], "do not say which text"), (["r1", "r4", "r2"], "skip from r2 to r4")]
)
def test_other_ids_need_the_input_file(tmp_path, names, message):
    with pytest.raises(InputError, match=f"{message}.*input file"):
        first_values(tmp_path, [answer(name, 1) for name in names], names)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            {"custom_id": "mid", "response": None, "error": {"code": "batch_expired", "message": "Too late."}},
            "line 3.*mid failed .batch_expired: Too late",
        ),
        (
            {"custom_id": "mid", "response": {"status_code": 400, "body": {"error": {"message": "Too long."}}}},
            "status 400, Too long",
        ),
        ({"custom_id": "mid", "response": None, "error": None}, "no response"),
        (answer("alpha", 2), "alpha comes twice"),
        (answer("other", 3), "no line with the `custom_id` mid"),
        (answer("mid", 3, 4), "1 text and 2 vectors"),
    ],
)
def test_a_request_without_its_answer_is_no_defect(tmp_path, requested, line, message):
    with pytest.raises(InputError, match=message):
        first_values(tmp_path, [answer("zeta", 0, 1), answer("alpha", 2), line], requested)
