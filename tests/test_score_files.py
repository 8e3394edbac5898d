"""Pairs, saved scores and scoring servers, without a model."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from servers import scripted

from numdrift import InputError, read_texts
from numdrift.cli import main
from numdrift.engines.server import ScoringServer
from numdrift.engines.spec import parse_spec
from numdrift.inputs.scores import read_scores
from numdrift.measure.scores import score_changes, score_metric
from numdrift.protocol.inputs import Input, as_inputs
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.records.errors import EngineError

LABELS = ["bad", "good"]
PAIRS = [Input.of_pair("q", "a"), Input.of_pair("q", "bbb"), Input.of_pair("r", "cc")]


def test_pairs_are_read_by_their_columns(tmp_path):
    (path := tmp_path / "p.csv").write_text("id,Document,Query\n1,an egg,boil\n2,a train,travel\n")
    assert read_texts(path) == [("boil", "an egg"), ("travel", "a train")]
    assert read_texts(path, "document") == ["an egg", "a train"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("s.csv", "id,score\n0,0.25\n1,-2\n"),
        ("s.csv", "0.25\n-2\n"),
        ("s.csv", "query;document;relevance_score\r\na;b;0,25\r\nc;d;-2\r\n"),
        ("s.txt", "0.25\n-2\n"),
        ("s.json", "[0.25, -2]"),
        ("s.json", '{"results": [{"index": 1, "relevance_score": -2}, {"index": 0, "relevance_score": 0.25}]}'),
        ("s.jsonl", '{"score": 0.25}\n{"score": -2}\n'),
    ],
)
def test_a_rerankers_scores(tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    assert read_scores(path, "", ["LABEL_0"], 2)[0].tolist() == [[0.25], [-2]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("s.csv", "good,bad\n0.75,0.25\n"),
        ("s.json", '[[{"label": "good", "score": 0.75}, {"label": "bad", "score": 0.25}]]'),
        ("s.json", '{"data": [{"index": 0, "label": "good", "probs": [0.25, 0.75]}]}'),
    ],
)
def test_a_classifiers_scores_are_placed_by_label(tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    assert read_scores(path, "", LABELS, 1)[0].tolist() == [[0.25, 0.75]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[[0.5, 0.5]]", "1 row of scores for 2 inputs"),
        ('[{"label": "good", "score": 0.9}, {"label": "bad", "score": 0.8}]', "2 labels. Save all"),
        ('[["a", 1], [0, 1]]', "`a` is not a number"),
        ('[{"index": 0, "score": 1}, {"index": 0, "score": 1}]', "once each"),
    ],
)
def test_unusable_scores_are_refused(tmp_path, content, message):
    (path := tmp_path / "s.json").write_text(content)
    with pytest.raises(InputError, match=message):
        read_scores(path, "", LABELS, 2)


def test_a_sigmoid_does_not_hide_an_error_and_a_stored_one_is_no_error():
    exact = 1 / (1 + np.exp(-np.array([[9.0], [30.0]])))
    wrong = (1 / (1 + np.exp(-np.array([[10.0], [40.0]])))).astype(np.float32)
    metric = score_metric(("sigmoid",), [(wrong, "float32")])
    assert metric.distance(wrong, exact) == pytest.approx([1, 0], abs=0.01) and np.isinf(metric.blur(wrong)[1])


def test_the_cost_is_counted_within_each_query():
    texts = [Input.of_pair(query, document) for query in "qr" for document in "abc"]
    expected, got = np.array([[3, 2, 1, 1, 2, 3], [2, 3, 1, 11, 12, 13]], float)[..., None]
    assert score_changes(got, expected, texts, "") == {"rank_correlation": 0.75, "queries": 2, "best_hits_changed": 1}


def asked(url, texts, labels=("LABEL_0",)):
    recipe = Recipe(score_activations=("sigmoid",))
    model = SimpleNamespace(source=ModelSource("org/model"), labels=list(labels), recipe=recipe)
    return (
        ScoringServer(parse_spec({"kind": "openai", "url": url}), model, None, False)
        .embed(as_inputs(texts))
        .vectors.tolist()
    )


def as_tei(request):
    """Sorted by score, as TEI answers."""
    if "texts" in request:
        rows = [{"index": index, "score": len(text) / 8} for index, text in enumerate(request["texts"])]
        return sorted(rows, key=lambda row: -row["score"])
    if "inputs" in request:
        return [[{"label": "good", "score": 0.75}, {"label": "bad", "score": 0.25}] for _ in request["inputs"]]
    return 404, "", {}


def test_a_server_in_teis_shapes():
    with scripted(as_tei) as (url, seen):
        assert asked(url, PAIRS) == [[0.125], [0.375], [0.25]]
        assert asked(url, ["a", "b"], LABELS) == [[0.25, 0.75]] * 2
    assert [request["path"] for request in seen] == ["/rerank", "/rerank", "/classify", "/predict"]


def test_a_server_that_drops_documents_is_an_error():
    with scripted(lambda request: as_tei(request)[-1:]) as (url, _), pytest.raises(EngineError, match="1 row for 2"):
        asked(url, PAIRS)


@pytest.mark.parametrize(("shift", "verdict"), [(0, "identical"), (3, "defect")])
def test_scores_are_checked_under_load(tmp_path, shift, verdict):
    def answer(request):
        texts = request["documents"]
        scores = [len(text) - 5.0 + shift * (len(texts) > 1) for text in texts]
        return {"results": [{"index": index, "relevance_score": score} for index, score in enumerate(scores)][::-1]}

    (tmp_path / "queries.jsonl").write_text('{"text": "why"}\n')
    (tmp_path / "passages.jsonl").write_text("".join(json.dumps({"text": "ab" * n}) + "\n" for n in range(1, 9)))
    options = ["--endpoint-type", "rankings", "--batch-size", "3", "--input-file", tmp_path, "--request-count", "8"]
    saving = ["--save-result", "--result-filename", tmp_path / "r.json"]
    with scripted(answer) as (url, seen):
        main(["profile", "-m", "m", "--url", url, *map(str, options + saving)])
    assert json.loads((tmp_path / "r.json").read_text())["verdict"] == verdict
    assert {(request["path"], request["query"]) for request in seen} == {("/rerank", "why")}
