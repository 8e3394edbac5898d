import subprocess
import sys

import pytest
from support import FIXTURES

from numdrift import load_result
from numdrift.batch.kernel import NotebookOutcome
from numdrift.batch.run import BatchRun
from numdrift.cli import main
from numdrift.notebook.definitions import find_notebooks
from numdrift.records.results import Finding, Result
from numdrift.records.sentences import Public
from numdrift.report.pages import write_report


@pytest.mark.parametrize(
    ("verdicts", "failed", "trouble", "plain", "checked"),
    [
        (["rounding", "identical", "not-run"], [], {}, 0, 0),
        (["defect", "inconclusive"], [], {}, 0, 1),
        (["defect", "not-run"], ["vllm"], {}, 2, 1),
        (["inconclusive"], [], {}, 0, 2),
        (["not-run"], [], {}, 0, 2),
        (["rounding"], [], {"bad_input": "x"}, 2, 2),
        (["defect"], [], {"crash": "x"}, 3, 3),
    ],
)
def test_exit_status(tmp_path, verdicts, failed, trouble, plain, checked):
    findings, controls = [Finding("s", verdict, "") for verdict in verdicts], [Finding("planted", "defect", "")]
    result = Result("n", findings=findings, controls=controls, failed_engines=failed)
    run = BatchRun(tmp_path, [NotebookOutcome(find_notebooks([])[0], **trouble)], [result])
    assert (run.exit_status(False), run.exit_status(True)) == (plain, checked)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["embeding_parity"], "Did you mean `embedding_parity`"),
        (["-p", "modle", "m"], "Did you mean `model`"),
        (["-p", "seed", "many"], "`seed` cannot be 'many'"),
        (["--engine", "hf:dtype"], "is key=value"),
        (["--texts", "gone.csv"], "does not exist"),
        (["--model", "./gone"], "does not exist"),
        (["-f", "gone.yaml"], "does not exist"),
    ],
)
def test_bad_requests_are_refused_before_anything_starts(tmp_path, capsys, arguments, message):
    assert main(["run", *arguments, "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_user_text_stays_text(tmp_path):
    result = load_result(FIXTURES / "embedding_parity.json")
    result.figures, result.findings[0].subject = [], Public("<script>|@team ![x](http://y)\n# z")
    write_report(tmp_path, [result], [])
    assert "<script>" not in (tmp_path / "index.html").read_text()
    row = next(line for line in (tmp_path / "issue.md").read_text().splitlines() if line.startswith("# "))
    assert "script" in row and not any(live in row for live in ("|", "<script", "@team", "![", "://"))


def test_a_notebooks_kernel_never_imports_torch():
    code = "import sys, numdrift.figures, numdrift.notebook, numdrift.batch.run; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_folder_named_after_a_notebook_is_not_taken_for_a_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    load_result(FIXTURES / "embedding_parity.json").save(tmp_path / "triage")
    assert main(["run", "triage", "-p", "pairs", "x"]) == 2
    assert "Unknown parameter `pairs`" in capsys.readouterr().err
