"""A notebook never shows an earlier run's values as new. These are the real notebooks, in a live kernel."""

import ast
import json
import threading

import nbformat
import numpy as np
import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager
from servers import reply_of, scripted
from support import ROOT, SHORT, by_subject

import numdrift as nd
from numdrift.report.summary import summarize

pytestmark = pytest.mark.engine


class Notebook:
    """As in JupyterLab: any cell may run at any time, also behind one that failed."""

    def __init__(self, client, path, **parameters):
        cells = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        self.client, self.parameters = client, parameters
        self.defaults, self.set_up, self.capture, *self.below = cells

    def run(self, *cells):
        """The errors and printed text of each cell, and the types of what it displayed."""
        outputs = []
        for cell in cells:
            messages = []
            self.client.execute_interactive(cell, output_hook=messages.append, stop_on_error=False, timeout=300)
            contents = [message["content"] for message in messages]
            errors = [f"{content['ename']}: {content['evalue']}" for content in contents if "ename" in content]
            shown = [
                f"{kind} {content['data']['text/plain']}" for content in contents for kind in content.get("data", {})
            ]
            outputs.append("\n".join([*errors, *shown, *(content.get("text", "") for content in contents)]).strip())
        return outputs

    def cell_with(self, **changed):
        return "\n".join([self.defaults, *(f"{k} = {v!r}" for k, v in (self.parameters | changed).items())])

    def start(self, **changed):
        outputs = self.run(self.cell_with(**changed), self.set_up)
        assert "Error" not in "".join(outputs), outputs

    def measure(self, **changed):
        self.start(**changed)
        (output,) = self.run(self.capture)
        assert "Error:" not in output, output
        return output

    def value(self, expression):
        (output,) = self.run(f"print(repr({expression}))")
        return ast.literal_eval(output)

    def has(self, *names):
        return self.value(f"[name for name in {names} if name in globals()]")

    @property
    def saved(self):
        return nd.load_result(self.value("str(report.out / f'{report.name}.json')"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("jupyter")


@pytest.fixture(scope="module")
def kernel(folder):
    manager = KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    manager.start_kernel(cwd=folder, extra_arguments=["--HistoryManager.enabled=False"])
    client = manager.blocking_client()
    client.start_channels()
    client.wait_for_ready(300)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def given(kernel, folder, models):
    """Parameters with a healthy saved engine. The kernel's own reference makes it, which spares a worker."""
    model, path = models.embedder("bert"), folder / "right.npy"
    code = f"import numdrift, numpy; numpy.save({str(path)!r}, numdrift.Lab({model!r}).reference.truth({SHORT}))"
    assert kernel[1].execute_interactive(code, timeout=300)["content"]["status"] == "ok"
    return {"model": model, "texts": SHORT, "engines": [f"file:path={path},dtype=float32,label=right"]}


@pytest.fixture
def triage(kernel, given, tmp_path):
    return Notebook(kernel[1], ROOT / "notebooks" / "02_triage.ipynb", **given, out=str(tmp_path))


@pytest.fixture
def stalling(kernel):
    """The spec of a server at whose first request the user presses the stop button."""
    released = threading.Event()

    def answer(request):
        kernel[0].interrupt_kernel()
        released.wait(60)
        return reply_of([[1.0, 0.0]] * len(request["input"]))

    with scripted(answer) as (url, _):
        yield f"openai:url={url},label=slow"
        released.set()


def test_after_an_interrupt_no_cell_shows_the_last_runs_figures(triage, stalling, tmp_path):
    triage.measure()
    assert "image/png" in "".join(triage.run(*triage.below)) and len(list(tmp_path.glob("figures/*"))) == 2
    triage.start(engines=[stalling])
    assert "KeyboardInterrupt" in triage.run(triage.capture)[0]
    shown = "\n".join(triage.run(*triage.below))
    assert "image/png" not in shown and "right" not in shown and "`diagnoses` was cleared" in shown
    assert not triage.saved.figures and not list(tmp_path.glob("figures/*"))
    assert summarize([triage.saved], []).headline == "Not judged: slow. Nothing was judged."


def test_an_interrupted_run_names_each_engine_that_it_did_not_judge(triage, given, stalling, tmp_path):
    triage.start(engines=[*given["engines"], stalling, "hf:label=last"])
    assert "KeyboardInterrupt" in triage.run(triage.capture)[0]
    summary = summarize([triage.saved], [])
    assert (summary.status, summary.headline, len(summary.healthy)) == ("incomplete", "Not judged: slow and last.", 1)
    assert "Not judged: slow and last." in (tmp_path / "index.html").read_text()
    assert not triage.has("capture", "comparison", "result")


def test_a_failed_engine_leaves_no_values_of_the_last_and_says_why_at_once(triage, given):
    output = triage.measure(engines=[*given["engines"], "hf:python=/nowhere,label=lost"])
    assert "lost: not-run. Could not run: there is no interpreter at /nowhere" in output
    assert triage.has("capture", "comparison", "result", "results") == ["results"]
    assert triage.value("[each.subject for each in results]") == ["right"]


def test_the_verdict_is_saved_before_the_search_and_a_repeated_cell_outdates_its_values(triage, folder):
    np.save(folder / "wrong.npy", np.load(folder / "right.npy")[::-1])
    triage.measure(engines=[f"file:path={folder / 'wrong.npy'},dtype=float32,label=wrong"])
    triage.run(*triage.below)
    assert [cause.id for finding in triage.saved.findings for cause in finding.causes] == ["order"]
    triage.run("import signal; lab.diagnose = lambda *_, **__: signal.raise_signal(signal.SIGINT)")
    (output,) = triage.run(triage.capture)
    assert "wrong: defect" in output and "KeyboardInterrupt" in output
    found = by_subject(triage.saved.findings)
    assert (found["wrong"].verdict, found["wrong"].causes) == ("defect", []) and not triage.saved.figures
    assert found["wrong / remaining checks"].is_unjudged and not triage.has("diagnoses", "result")


def test_diagnoses_can_be_poked_at_and_no_cell_of_a_table_is_cut_off(triage, folder):
    label = "the vectors that last night's export wrote, before anyone changed the server"
    triage.measure(engines=[{"kind": "file", "path": str(folder / "right.npy"), "dtype": "float32", "label": label}])
    assert triage.value("(len(diagnoses[0].vectors), len(comparison.texts))") == (len(SHORT), len(SHORT))
    assert triage.value("tables.worst_texts(diagnoses, 3)._repr_html_()").count(label) == 3


def test_a_users_own_variables_stop_nothing_and_survive(triage):
    triage.start()
    own = "seed = 42\nmine = lab.capture(engines[0], texts)"
    _, measured, *shown = triage.run(own, triage.capture, *triage.below)
    assert "keeps the `seed` that the set-up cell read" in measured and "Error" not in measured + "".join(shown)
    assert summarize([triage.saved], []).status == "passed"
    triage.run("kept = {'before': diagnoses}; alias = diagnoses[:1]")
    triage.start()
    assert triage.has("mine", "kept", "alias", "results", "capture") == ["mine", "kept"]
    for cell in ("report.add(*kept['before'])", "report.show('old', figures.hypotheses(kept['before']))"):
        assert "comes from an earlier run" in triage.run(cell)[0]


@pytest.mark.parametrize(
    ("line", "runs_set_up", "message"),
    [
        ("engines = ['st']", False, "you changed `engines`"),
        ("engines = ['vlm']", True, "Did you mean `vllm`"),
        ("engine = 'hf'", True, "Did you mean `engines`"),
        ("seed = undefined", True, "old values would be used"),
    ],
)
def test_changed_or_faulty_parameters_end_the_run(triage, line, runs_set_up, message):
    triage.start()
    set_up = triage.set_up if runs_set_up else ""
    outputs = triage.run(f"{triage.cell_with()}\n{line}", set_up, triage.capture)
    assert message in "".join(outputs) and "`inputs` was cleared" in outputs[-1] and not triage.has("report", "lab")


def test_a_set_up_takes_a_new_folder_only_to_keep_verdicts_on_other_parameters(triage, folder):
    triage.start(out="")
    triage.measure(out="", seed=1)
    triage.measure(out="", seed=1)
    assert len(list(folder.glob("reports/*"))) == 1
    triage.start(out="", seed=2)
    seeds = [json.loads(path.read_text())["parameters"]["seed"] for path in folder.glob("reports/*/triage.json")]
    assert sorted(seeds) == [1, 2]
