"""In a live kernel, results of earlier parameters must never pass for new ones. IPython runs in this process."""

import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from numdrift.notebook.parameters import TriageParameters

SET_UP = """
from numdrift.notebook.parameters import TriageParameters
inputs = TriageParameters.from_notebook(globals(), strict=True)
report = inputs.specs((), ())
"""
MEASURE, VERDICT = "results = [spec.subject for spec in report]", "shown = (report, results)"


def parameters(**changed):
    return "\n".join(f"{name} = {value!r}" for name, value in (TriageParameters().model_dump() | changed).items())


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs cells as Run All does, but past any error. Returns each one's error."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    shell = InteractiveShell(config=Config({"HistoryManager": {"enabled": False}}))

    def run(*cells):
        results = [shell.run_cell(cell, store_history=True) for cell in cells]
        return [str(result.error_before_exec or result.error_in_exec or "") for result in results]

    run.names = shell.user_ns
    assert not any(run(parameters(engines=["hf"]), SET_UP, MEASURE, VERDICT))
    return run


def test_after_a_bad_parameter_no_later_cell_shows_the_old_result(run):
    _, set_up, measure, verdict = run(parameters(engines=["vlm"]), SET_UP, MEASURE, VERDICT)
    assert "Did you mean `vllm`" in set_up and "set-up cell failed" in measure and "set-up cell failed" in verdict
    assert not any(run(parameters(engines=["st"]), SET_UP, MEASURE, VERDICT)) and run.names["results"] == ["st"]


def test_a_changed_parameter_stops_the_later_cells(run):
    assert "You changed `engines`" in run(parameters(engines=["st"]), MEASURE)[1]
    assert not any(run(parameters(engines=["hf"]), MEASURE, VERDICT))


def test_old_results_stay_out_of_a_new_report_and_can_still_be_looked_at(run):
    assert "from before the set-up cell" in run(parameters(engines=["st"]), SET_UP, VERDICT)[2]
    assert run("len(results)") == [""]


@pytest.mark.parametrize(
    ("line", "message"), [("engine = 'hf'", "Did you mean `engines`"), ("seed = undefined", "old values would be used")]
)
def test_a_faulty_parameters_cell_is_refused(run, line, message):
    assert message in run(f"{parameters()}\n{line}", SET_UP)[1]
