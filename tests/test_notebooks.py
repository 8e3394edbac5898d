import json
import signal
import subprocess
import sys

import nbformat
import psutil
import pytest
from support import MINILM, ROOT, SHORT, numdrift_run

from numdrift import load_capture, load_result
from numdrift.report.notebooks import Notebook

NOTEBOOKS = [
    Notebook(path) for path in sorted((ROOT / "notebooks").glob("**/[!.]*.ipynb")) if "checkpoints" not in str(path)
]
each_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)


@each_notebook
def test_committed_without_outputs_or_functions(notebook):
    cells = [cell for cell in nbformat.read(notebook.path, 4).cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count or "def " in cell.source for cell in cells)


@each_notebook
def test_help_notebook_lists_every_parameter_with_its_real_default(notebook):
    cells = [cell.source for cell in nbformat.read(notebook.path, 4).cells if cell.cell_type == "code"]
    defaults, imported = {}, {}
    exec(cells[0], {}, defaults)
    exec("\n".join(line for line in cells[1].splitlines() if line.startswith("from numdrift.studies")), imported)
    parameters = next(value for name, value in imported.items() if name.endswith("Parameters"))
    assert defaults == parameters().model_dump()
    command = [sys.executable, "-m", "papermill", "--help-notebook", notebook.path]
    listed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(f"\n  {name}: " in listed for name in defaults)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    path = tmp_path_factory.mktemp("texts") / "texts.json"
    path.write_text(json.dumps(SHORT))
    return path


@pytest.fixture(scope="module")
def report(tmp_path_factory, texts):
    """Every notebook in one run on real vLLM. A missing vLLM fails these tests."""
    out = tmp_path_factory.mktemp("run") / "a {b} é"
    options = ["--model", MINILM, "--texts", texts, "--engine", "vllm:dtype=float32", "--figures", out / "gallery"]
    done = numdrift_run(*options, "--out", out, "--check")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "rounding" in done.stdout and str(out / "index.html") in done.stdout
    return out


@pytest.mark.engine
@each_notebook
def test_runs_on_real_vllm(notebook, report):
    result = load_result(report / f"{notebook.name}.json")
    assert result.findings and {finding.verdict for finding in result.findings} <= {"rounding", "identical"}
    assert all(finding.causes == [] or finding.causes[0].id == "kernel-choice" for finding in result.findings)
    assert "vllm" in str(result.environment["engines"]["vllm:dtype=float32"]["versions"])
    assert result.figures and all((report / "gallery" / path.split("/")[1]).exists() for path in result.figures)
    assert "<img" in (report / f"{notebook.name}.html").read_text()
    assert f"{notebook.name}.html" in (report / "index.html").read_text()


@pytest.mark.engine
def test_plain_papermill_from_another_folder(tmp_path, texts, report):
    capture = next(path for path in (report / "captures").iterdir() if load_capture(path).texts == SHORT)
    values = {"model": MINILM, "texts": texts, "engines": f"file:path='{capture}'", "out": "here"}
    command = [sys.executable, "-m", "papermill", NOTEBOOKS[0].path, "out.ipynb"]
    subprocess.run(command + [x for item in values.items() for x in ("-p", *item)], cwd=tmp_path, check=True)
    (finding,) = load_result(tmp_path / "here" / "embedding_parity.json").findings
    assert finding.verdict == "rounding" and "recorded" in finding.summary


@pytest.mark.engine
def test_every_notebook_survives_an_engine_that_cannot_start(tmp_path, texts):
    done = numdrift_run("--model", MINILM, "--texts", texts, "--engine", "vllm:python=/nowhere", "--out", tmp_path)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    for notebook in NOTEBOOKS:
        (finding,) = load_result(tmp_path / f"{notebook.name}.json").findings
        assert finding.verdict == "not-run" and "no interpreter at /nowhere" in finding.summary


@pytest.mark.engine
def test_ctrl_c_ends_the_run_and_every_process_of_it(tmp_path, texts):
    options = ["--model", MINILM, "--texts", texts, "--engine", "hf", "--out", tmp_path]
    with subprocess.Popen(
        [sys.executable, "-m", "numdrift", "run", *options], stderr=subprocess.PIPE, text=True
    ) as run:
        next(line for line in run.stderr if "hf: embedding" in line)
        children = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(signal.SIGINT)
        assert run.wait(120) == 130
    _, alive = psutil.wait_procs(children, timeout=30)
    assert children and not [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]
    assert not (tmp_path / "triage.ipynb").exists()
