"""A run that was stopped says so, keeps its verdicts, and is resumed only where nothing can have changed."""

import sys

import pytest
from test_judged_inputs import ScriptedKernel

import numdrift as nd
from numdrift.batch.resuming import Installations
from numdrift.cli import main
from numdrift.records.errors import EngineError
from numdrift.records.results import Finding, Result
from numdrift.report import pages
from numdrift.report.summary import summarize


def passing(name, _):
    return Result(name, findings=[Finding("hf", "rounding", "It matches.")])


def test_an_interrupted_run_is_not_green_and_its_live_engines_run_again(tmp_path, monkeypatch, capsys):
    while_running = []

    def script(name, parameters):
        while_running.append((tmp_path / "index.html").read_text())
        if kernel.ran[3:] == ["embedding_parity", "triage"]:
            report = nd.Report(tmp_path, name)
            report.writes_pages = False
            report.expect(["hf", "st"])
            with report.trying("hf"):
                report.add(Finding("hf", "defect", "It differs."))
                raise KeyboardInterrupt
        return passing(name, parameters)

    kernel, names = ScriptedKernel(monkeypatch, script), ["embedding_parity", "triage", "layer_trace"]
    command = ["run", *names, "--engine", "hf", "--engine", "st", "--out", str(tmp_path), "--check"]
    assert main(command) == 0 and "No defect in 3 checks" in capsys.readouterr().out
    assert main(command) == 130
    printed, page = capsys.readouterr(), (tmp_path / "index.html").read_text()
    for text in (printed.out + printed.err, page):
        assert "1 defect found. Not judged: hf / remaining checks and st. The run is incomplete." in text
        assert "It has not finished triage and layer_trace." in text
    assert all("The run is incomplete" in page for page in while_running)  # what a killed run leaves
    assert main(command) == 0 and kernel.ran[5:] == names


def test_the_summary_is_printed_though_a_notebooks_page_cannot_be_written(tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise ValueError("no template")

    ScriptedKernel(monkeypatch, passing)
    monkeypatch.setattr(pages, "write_notebook_page", fail)
    assert main(["run", "triage", "--engine", "hf", "--out", str(tmp_path), "--check"]) == 0
    printed = capsys.readouterr()
    assert "No defect in 1 check" in printed.out and "triage.html could not be written" in printed.err


@pytest.mark.parametrize(("verdict", "status"), [("defect", "defect"), ("rounding", "incomplete")])
def test_a_failure_in_the_search_keeps_the_verdict_and_gives_no_pass(tmp_path, verdict, status):
    report = nd.Report(tmp_path)
    report.failures_count = False  # as for a notebook's default engines
    with report.trying("hf"):
        report.add(Finding("hf", verdict, ""))
        raise EngineError("the worker was killed")
    found = [(finding.subject, finding.verdict) for finding in report.result.findings]
    assert found == [("hf", verdict), ("hf / remaining checks", "not-run")]
    assert summarize([report.result], []).status == status


def test_a_sweep_notices_a_patched_engine_and_never_trusts_a_server(tmp_path, monkeypatch):
    for package in ("vllm", "transformers", "sentence_transformers", "torch"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def stamp(engine, are_here=True):
        return Installations(are_here).stamp({"engines": [engine]})

    local = f"vllm:python={sys.executable}"
    before = stamp(local)
    assert stamp(local) == before and stamp("file:path=v.npy", False) == stamp("file:path=v.npy", False)
    assert stamp("openai:url=http://127.0.0.1:1") != stamp("openai:url=http://127.0.0.1:1")
    assert stamp(local, are_here=False) != stamp(local, are_here=False)
    (tmp_path / "vllm" / "__init__.py").write_text("patched = True")
    assert stamp(local) != before
