"""Made-up vectors in clusters, so that a search has near ties. test_notebooks.py runs it on real engines."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import numdrift as nd
from numdrift import experiments, figures
from numdrift.experiments.stored_index import IndexCheck
from numdrift.measure.errors import unit
from numdrift.records.results import Finding, unjudged
from numdrift.report.public import PublicView

RANDOM = np.random.default_rng(0)
DOCUMENTS, QUERIES = [f"d{row}" for row in range(3000)], [f"q{row}" for row in range(100)]
ALL = unit(RANDOM.normal(size=(20, 32))[RANDOM.integers(20, size=3100)] + 0.5 * RANDOM.normal(size=(3100, 32)))
FRESH, TABLE = ALL[:3000].astype(np.float32), dict(zip(DOCUMENTS + QUERIES, ALL.astype(np.float32)))
NOISE, ROTATION = unit(RANDOM.normal(size=FRESH.shape)), np.linalg.qr(RANDOM.normal(size=(32, 32)))[0]
IS_LOST = (np.arange(3000) % 8 == 0)[:, None]


@pytest.fixture
def checked(tmp_path):
    lab, embedded = nd.Lab(tmp_path, reference=False), []

    def encode(texts):
        embedded.extend(texts)
        return np.array([TABLE[text] for text in texts])

    def check(stored, queries=QUERIES, dtype=None, **options):
        engine = lab.engine(encode, dtype="float32")
        stored = lab.capture(stored, DOCUMENTS, dtype=dtype) if dtype else stored
        return experiments.check_index(lab, engine, DOCUMENTS, stored, queries, **options), embedded

    return check


def test_a_function_gets_the_prompt_in_front_of_each_query(tmp_path):
    lab, asked = nd.Lab(tmp_path, reference=False), []

    def encode(texts):
        asked.extend(texts)
        return np.array([TABLE[text.removeprefix("query: ")] for text in texts])

    check = experiments.check_index(lab, encode, DOCUMENTS[:50], FRESH[:50], QUERIES[:2], query_prompt="query: ")
    assert asked == ["query: q0", "query: q1", *DOCUMENTS[:50]] and check.advice == "keep"


@pytest.mark.parametrize("most_texts", [4000, 1000])
@pytest.mark.parametrize(
    ("stored", "advice", "verdict"),
    [
        (FRESH, "keep", "identical"),
        (FRESH.astype(np.float16), "keep", "rounding"),
        (FRESH + 0.005 * NOISE, "keep", "rounding"),
        (3 * FRESH, "normalize", "defect"),
        (FRESH * RANDOM.uniform(0.8, 1.2, (3000, 1)), "normalize", "defect"),
        (FRESH @ ROTATION, "re-index", "defect"),
        (3 * FRESH @ ROTATION, "re-index", "defect"),
        (unit(FRESH + 0.3 * NOISE), "re-index", "defect"),
        (np.where(IS_LOST, NOISE, FRESH), "re-index", "defect"),
        (np.where(IS_LOST, np.nan, FRESH), "re-index", "defect"),
        (np.zeros_like(FRESH), "re-index", "defect"),
        (FRESH[:, :16], "re-index", "defect"),
    ],
)
def test_the_advice(checked, stored, advice, verdict, most_texts):
    check, embedded = checked(stored, most_texts=most_texts)
    if verdict == "identical" and most_texts < len(DOCUMENTS):
        verdict = "rounding"
    assert (check.finding.metrics["advice"], check.verdict) == (advice, verdict)
    assert len(embedded) <= most_texts + len(QUERIES)


@pytest.mark.parametrize("most_texts", [4000, 100])
@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_one_broken_vector_is_a_defect_wherever_it_lies(checked, value, most_texts):
    stored = FRESH.copy()
    stored[2999] = value
    check, _ = checked(stored, most_texts=most_texts)
    assert (check.verdict, check.finding.metrics["broken_vectors"]) == ("defect", 1)
    assert "2999). Embed those documents again." in check.finding.summary
    assert figures.index_overlap([check]).get_label().startswith("Defect")


@pytest.mark.parametrize(("stored", "verdict"), [(FRESH, "identical"), (np.where(IS_LOST, np.nan, FRESH), "defect")])
def test_a_model_whose_own_code_was_not_run_leaves_the_verdict(checked, stored, verdict):
    check, _ = checked(stored)
    model = replace(check.reference.model, config={"auto_map": {"AutoModel": "own.Model"}})
    reference = SimpleNamespace(model=model, runs=True, recipe=check.reference.recipe)
    assert model.warning and replace(check, reference=reference).verdict == verdict


def test_a_sample_says_what_it_may_have_missed(checked):
    stored = FRESH.copy()
    stored[[500, 900]] = FRESH[[900, 500]]
    check, embedded = checked(stored, most_texts=200)
    assert not {"d500", "d900"} & set(embedded) and (check.advice, check.verdict) == ("keep", "rounding")
    summary = check.finding.summary
    assert f"The {len(embedded) - len(QUERIES)} sampled vectors that were compared have the same bits" in summary
    assert "Up to 2.96% of the rows could be wrong" in summary and "`most_texts`" in summary  # 0.9704 ** 100 < 0.05
    assert checked(stored, most_texts=3000)[0].advice == "re-index"


def test_of_pairs_the_queries_are_searched_for(checked):
    assert checked(FRESH, [(query, "its answer") for query in QUERIES])[0].queries.texts == QUERIES


def test_a_wrong_length_is_found_outside_the_random_sample(checked):
    stored = FRESH.copy()
    stored[2999] /= 2
    assert checked(stored, most_texts=100)[0].advice == "normalize"


def test_a_sampled_overlap_alone_never_says_keep(checked):
    stored = FRESH + 0.001 * NOISE
    assert checked(stored, dtype="float32")[0].advice == "keep"
    sampled, _ = checked(stored, dtype="float32", most_texts=2000)
    assert (sampled.advice, sampled.verdict) == ("undecided", "inconclusive")


def test_few_documents_for_many_queries_call_for_more_documents(checked):
    check, _ = checked(FRESH + 0.01 * NOISE, DOCUMENTS[:300], dtype="float32", most_texts=400)
    assert "set `most_texts` to 3000" in check.finding.summary and "more queries" not in check.finding.summary
    assert check.table.loc["old", "queries"] == 300


@pytest.mark.parametrize("queries", ["queries.txt", Path("queries.txt"), {"q0": "a query"}])
def test_queries_are_a_list_of_texts(checked, queries):
    with pytest.raises(nd.InputError, match="queries"):
        checked(FRESH, queries)


def test_the_overlap_is_that_of_a_plain_search(checked):
    stored = FRESH + 0.04 * NOISE
    old, new = (np.argsort(-ALL[3000:] @ index.T)[:, :10] for index in (stored, FRESH))
    expected = np.mean([len(set(one) & set(other)) / 10 for one, other in zip(old, new)])
    check, _ = checked(stored)
    metrics = check.finding.metrics
    assert metrics["overlap"] == pytest.approx(expected) and metrics["best_hits_changed"] == sum(old[:, 0] != new[:, 0])
    assert metrics["overlap_interval"][0] < expected < metrics["overlap_interval"][1]
    query, fresh_hit, old_hit = check.examples.iloc[0, 1:]
    assert [fresh_hit, old_hit] == [DOCUMENTS[hits[QUERIES.index(query), 0]] for hits in (new, old)]
    assert checked(stored, most_texts=2000)[0].finding.metrics["overlap"] == pytest.approx(expected, abs=0.03)


def test_probes_are_counted_beside_an_unjudged_finding(checked, tmp_path, monkeypatch):
    findings = [Finding("e", "rounding", "Fine.", None, {"probe_texts": 7}), unjudged("e, float32", "It crashed.")]
    monkeypatch.setattr(IndexCheck, "_findings", lambda self: findings)
    report = nd.Report(tmp_path / "report")
    report.add(checked(FRESH)[0])
    assert report.result.inputs.probes == 7


def test_the_control_and_the_report(checked, tmp_path):
    control = experiments.reindex_control(checked(FRESH)[0])
    assert [finding.metrics["caught"] for finding in control.findings] == [True, True]
    report = nd.Report(tmp_path / "report")
    report.add(*control.values)
    report.show("overlap", figures.index_overlap(control.values))
    assert not PublicView(report.result).unmarked and not (report.out / "captures").exists()
