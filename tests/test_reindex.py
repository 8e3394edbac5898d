"""Made-up vectors in clusters, so that a search has near ties. test_notebooks.py runs it on real engines."""

import numpy as np
import pytest

import numdrift as nd
from numdrift import experiments, figures
from numdrift.measure.errors import unit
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

    def check(stored, **options):
        engine = lab.engine(encode, dtype="float32")
        return experiments.check_index(lab, engine, DOCUMENTS, stored, QUERIES, **options), embedded

    return check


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
    assert (check.finding.metrics["advice"], check.verdict) == (advice, verdict)
    assert len(embedded) <= most_texts + len(QUERIES)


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


def test_the_control_and_the_report(checked, tmp_path):
    control = experiments.reindex_control(checked(FRESH)[0])
    assert [finding.metrics["caught"] for finding in control.findings] == [True, True]
    report = nd.Report(tmp_path / "report")
    report.add(*control.values)
    report.show("overlap", figures.index_overlap(control.values))
    assert not PublicView(report.result).sentences.has_left_out and not (report.out / "captures").exists()
