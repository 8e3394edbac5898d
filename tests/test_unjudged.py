"""What the user gave and was not judged keeps a run from passing."""

import pytest

from numdrift.batch.run import BatchRun
from numdrift.batch.terminal import closing_text
from numdrift.records.results import Finding, Result, unjudged
from numdrift.records.sentences import say
from numdrift.report.pages import write_report
from numdrift.report.summary import summarize

PASS = Finding("mine / sampler", "rounding", "The logprobs match.")
MISSING = unjudged(say("mine / trainer"), say("The file holds no logprobs of the trainer."))


def test_one_side_that_was_not_judged_keeps_the_other_from_passing_the_run(tmp_path):
    results = [Result("rollouts", findings=[PASS, MISSING])]
    summary, run = summarize(results, []), BatchRun(tmp_path, results=results)
    assert (summary.status, summary.headline) == ("incomplete", "Not judged: mine / trainer.")
    assert (run.exit_status(check=False), run.exit_status(check=True)) == (0, 2)
    write_report(tmp_path, results, [])
    for text in (closing_text(results, []), *((tmp_path / name).read_text() for name in ("index.html", "issue.md"))):
        assert "Not judged: mine / trainer" in text and MISSING.summary in text and "No defect" not in text


@pytest.mark.parametrize(
    ("other", "status", "checked"),
    [
        ([Finding("mine / trainer", "not-run", "It does not apply.")], "passed", 0),
        ([MISSING, Finding("mine / gap", "defect", "")], "defect", 1),
    ],
)
def test_a_check_that_does_not_apply_passes_and_a_defect_comes_first(tmp_path, other, status, checked):
    results = [Result("rollouts", findings=[PASS, *other])]
    assert (summarize(results, []).status, BatchRun(tmp_path, results=results).exit_status(check=True)) == (
        status,
        checked,
    )


@pytest.mark.parametrize(("used", "status", "code"), [("hf", "incomplete", 2), ("st:dtype=float32", "passed", 0)])
def test_a_named_engine_must_be_of_use_to_some_notebook(tmp_path, used, status, code):
    unsuited = Result("layer_trace", findings=[Finding("st", "not-run", "It is closed.")], unused_engines=["st"])
    results = [Result("triage", {"engines": [used]}, findings=[Finding(used, "rounding", "")]), unsuited]
    assert summarize(results, []).status == status
    assert BatchRun(tmp_path, results=results).exit_status(check=True) == code
