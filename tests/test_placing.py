"""Saved scores and vectors reach the input that they belong to, from the field that was asked for."""

import json

import numpy as np
import pandas as pd
import pytest

from numdrift import InputError, read_texts
from numdrift.engines.kinds.file import read_saved
from numdrift.engines.spec import parse_spec
from numdrift.inputs import limits, scores, source
from numdrift.inputs.texts import as_texts
from numdrift.protocol.inputs import as_inputs

SCORES = [0.5, 8.25, -3.5, 1.75, 7.5]
FRAME = pd.DataFrame({"query": list("qqrrr"), "document": list("abcde"), "score": SCORES})
PAIRS = as_texts(FRAME)
SORTED = FRAME.sort_values("score", ascending=False)
WRITERS = {
    "s.csv": lambda frame, path: frame.to_csv(path),
    "s.parquet": lambda frame, path: frame.to_parquet(path),
    "s.xlsx": lambda frame, path: frame.to_excel(path),
    "s.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "lists.json": lambda frame, path: path.write_text(json.dumps(frame.to_dict("list"))),
    **{
        f"{orient}.json": lambda frame, path, orient=orient: frame.to_json(path, orient=orient)
        for orient in ("columns", "records", "split", "index")
    },
}


def read(path, texts=PAIRS, labels=("LABEL_0",), **options):
    spec = parse_spec({"kind": "file", "path": str(path), **options})
    return read_saved(spec, as_inputs(texts), list(labels)).vectors.squeeze().tolist()


def saved(tmp_path, name, frame):
    WRITERS[name](frame, tmp_path / name)
    return tmp_path / name


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("column", ["index", "corpus_id"])
def test_sorted_scores_are_placed_by_their_numbers(tmp_path, name, column):
    assert read(saved(tmp_path, name, SORTED[["score"]].rename_axis(column).reset_index())) == SCORES


@pytest.mark.parametrize("name", WRITERS)
def test_rows_that_hold_their_inputs_are_placed_by_them(tmp_path, name):
    path = saved(tmp_path, name, SORTED.reset_index())
    assert read(path) == SCORES
    assert read(path, as_texts(SORTED)) == SORTED["score"].tolist()  # the same file gave the texts


@pytest.mark.parametrize("name", ["s.csv", "s.jsonl", "lists.json"])
def test_documents_alone_place_rows_if_they_tell_the_pairs_apart(tmp_path, name):
    frame = SORTED.reset_index(drop=True)
    assert read(saved(tmp_path, name, frame[["document", "score"]])) == SCORES
    assert read(saved(tmp_path, name, frame.assign(query="Find: " + frame["query"]))) == SCORES
    shared = FRAME.assign(document=list("ababc"))
    assert read(saved(tmp_path, name, shared[["document", "score"]]), as_texts(shared)) == SCORES
    path = saved(tmp_path, name, shared.sort_values("score", ignore_index=True)[["document", "score"]])
    with pytest.raises(InputError, match="row 1 stands for input 1 but has the `document` of input 0"):
        read(path, as_texts(shared))


@pytest.mark.parametrize("name", ["s.csv", "s.jsonl", "lists.json"])
def test_rows_whose_texts_contradict_the_inputs_are_refused(tmp_path, name):
    changed = FRAME.assign(document=list("abcdX"))
    assert read(saved(tmp_path, name, changed)) == SCORES
    assert read(saved(tmp_path, name, changed.sort_values("score").reset_index())) == SCORES
    with pytest.raises(InputError, match="row 0 stands for input 0 but has the `query` of input 2"):
        read(saved(tmp_path, name, changed.sort_values("score", ignore_index=True)))


@pytest.mark.parametrize("name", ["s.csv", "s.jsonl", "lists.json"])
def test_ids_place_nothing_and_an_index_may_count_from_1(tmp_path, name):
    for marks in ({"corpus_id": [17, 4, 99, 4, 2]}, {"query-id": [0, 0, 1, 1, 1], "corpus-id": [2, 0, 4, 1, 3]}):
        assert read(saved(tmp_path, name, pd.DataFrame({**marks, "score": SCORES}))) == SCORES
    frame = pd.DataFrame({"index": SORTED.index + 1, "score": SORTED["score"].tolist()})
    assert read(saved(tmp_path, name, frame)) == SCORES


def test_a_corpus_id_that_may_be_a_place_or_an_id_is_refused(tmp_path):
    frame = pd.DataFrame({"query_id": [0, 0, 1, 1, 1], "corpus_id": [1, 0, 2, 0, 1], "score": SCORES})
    with pytest.raises(InputError, match="may be each document's place"):
        read(saved(tmp_path, "s.csv", frame))


def test_a_field_about_the_score_is_no_score(tmp_path):
    assert read(saved(tmp_path, "s.jsonl", FRAME.assign(score_time_ms=4))) == SCORES


@pytest.mark.parametrize("name", WRITERS)
def test_numbers_that_start_again_for_each_query(tmp_path, name):
    frame = pd.DataFrame({"corpus_id": [1, 0, 2, 1, 0], "score": [8.25, 0.5, 7.5, 1.75, -3.5]})
    assert read(saved(tmp_path, name, frame)) == SCORES
    with pytest.raises(InputError, match="`corpus_id` values are not 0 to 4"):
        read(saved(tmp_path, name, frame.sort_values("score")))


@pytest.mark.parametrize("name", ["s.csv", "s.parquet", "s.xlsx", "columns.json", "split.json", "index.json"])
def test_pandas_row_numbers_out_of_order_may_mean_either(tmp_path, name):
    with pytest.raises(InputError, match=r"numbered out of order.*`index`"):
        read(saved(tmp_path, name, SORTED[["score"]]))


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "s.xlsx"])
def test_vectors_are_placed_likewise(tmp_path, name):
    vectors = [[score, 0.5] for score in SCORES]
    frame = pd.DataFrame({"text": list("abcde"), "embedding": vectors}).iloc[[3, 0, 4, 2, 1]]
    for marked in (frame, frame[["embedding"]].reset_index()):
        assert read(saved(tmp_path, name, marked), list("abcde"), ()) == vectors


def results(values, name="relevance_score"):
    return sorted(({"index": index, name: value} for index, value in enumerate(values)), key=lambda row: -row[name])


@pytest.mark.parametrize(
    "shape",
    [
        lambda values: {"id": "r", "results": results(values)},
        lambda values: results(values, "score"),
        lambda values: {"query": "q", "scores": values},
        lambda values: values,
    ],
    ids=["vllm", "tei", "records", "lists"],
)
def test_one_saved_reply_for_each_query(tmp_path, shape):
    replies = [shape(SCORES[:2]), shape(SCORES[2:])]
    (tmp_path / "s.json").write_text(json.dumps(replies))
    (tmp_path / "s.jsonl").write_text("\n".join(map(json.dumps, replies)))
    assert read(tmp_path / "s.json") == read(tmp_path / "s.jsonl") == SCORES


@pytest.mark.parametrize("orient", ["index", "split", "records", "table"])
def test_a_series(tmp_path, orient):
    FRAME["score"].to_json(tmp_path / "s.json", orient=orient)
    assert read(tmp_path / "s.json") == SCORES


def test_a_matrix_must_have_a_row_for_each_query(tmp_path):
    pairs = as_texts([(query, document) for query in "qr" for document in "abc"])
    np.save(tmp_path / "s.npy", matrix := np.arange(6.0).reshape(2, 3))
    assert read(tmp_path / "s.npy", pairs) == [0, 1, 2, 3, 4, 5]
    np.save(tmp_path / "s.npy", matrix.T)
    with pytest.raises(InputError, match="3 rows of scores for 6 inputs"):
        read(tmp_path / "s.npy", pairs)


@pytest.mark.parametrize("name", WRITERS)
def test_the_key_is_used_or_refused(tmp_path, name):
    path = saved(tmp_path, name, FRAME.assign(score=1.5, new_score=SCORES))
    assert read(path, key="new_score") == SCORES and read(path, key="score") == [1.5] * 5
    with pytest.raises(InputError, match=r"no field `new_scores`.*new_score"):
        read(path, key="new_scores")
    with pytest.raises(InputError, match=r"several fields may hold the scores \(score, new_score\)"):
        read(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.jsonl", '{"score": 1, "new": 2}\n{"score": 1}\n', "record 2 lacks `new`"),
        ("s.jsonl", '{"score": 1}\n{"score": 1, "new": 2}\n', "no field `new`"),
        ("s.json", '{"results": [{"index": 0, "score": 1}, {"index": 1, "score": 2}]}', "no field `new`"),
        ("s.json", "[1, 2]", "Leave `key` out"),
        ("s.txt", "1\n2\n", "Leave `key` out"),
        ("s.csv", "1.5\n2.5\n", "Leave `key` out"),
    ],
)
def test_no_other_field_stands_in_for_the_key(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, PAIRS[:2], key="new")


@pytest.mark.parametrize(("name", "form"), [("s.txt", "{}"), ("s.jsonl", "{}"), ("s.json", "[{}]")])
def test_too_many_scores_are_refused_before_the_rest_is_parsed(tmp_path, monkeypatch, name, form):
    for module in (limits, scores, source):
        monkeypatch.setattr(module, "MOST_TEXTS", 100)
    (tmp_path / name).write_text(form.format((",\n" if name == "s.json" else "\n").join(['"x"'] * 300)))
    with pytest.raises(InputError, match="the limit is 100"):
        read(tmp_path / name)


def test_the_letters_beside_scores_need_no_encoding(tmp_path):
    FRAME.assign(document="café").to_csv(tmp_path / "s.csv", encoding="cp1252")
    assert read(tmp_path / "s.csv") == SCORES


def test_row_numbers_are_neither_scores_nor_texts(tmp_path):
    (path := tmp_path / "s.csv").write_text("index\n1\n0\n")
    with pytest.raises(InputError, match="not clear which column"):
        read(path, PAIRS[:2])
    with pytest.raises(InputError, match="no column of texts"):
        read_texts(path)


def test_the_values_of_a_vector_go_by_their_columns_numbers(tmp_path):
    (path := tmp_path / "v.csv").write_text("dim_1,dim_0\n0.5,−1.5\n2.5,3.5\n", "utf-8")
    assert read(path, ["a", "b"], ()) == [[-1.5, 0.5], [3.5, 2.5]]
