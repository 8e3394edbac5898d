import ast
import json
import os
import re
import subprocess
import sys

import nbformat
import numpy as np
import papermill
import planted
import pytest
from IPython.core.formatters import DisplayFormatter
from support import MINILM, SHORT, by_subject, causes_of, numdrift_run

from numdrift import figures, load_result, tables
from numdrift.cli import main
from numdrift.notebook.definitions import find_notebooks
from numdrift.report.public import PublicView

NOTEBOOKS = find_notebooks([], with_cases=True)
GENERATING = ("sampler_paths", "logprob_parity")
HEALTHY = ({"rounding"}, {"identical"}, {"rounding", "identical"})
each_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)


@each_notebook
def test_committed_without_outputs_or_functions(notebook):
    cells = [cell for cell in nbformat.read(notebook.path, 4).cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count or "def " in cell.source for cell in cells)


def sections_of(notebook):
    """By heading, the source of each code cell under it."""
    sections = {}
    for cell in nbformat.read(notebook.path, 4).cells:
        if cell.cell_type == "markdown":
            sections |= {line.lstrip("# "): [] for line in cell.source.splitlines() if line.startswith(("# ", "## "))}
        else:
            sections[next(reversed(sections))].append(cell.source)
    return sections


def decides_what_to_show(source):
    """A conditional expression, a choice by `and` or `or`, or a figure or table under an `if`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.IfExp) or (
            isinstance(node, (ast.Expr, ast.Assign)) and isinstance(node.value, ast.BoolOp)
        ):
            return True
        if isinstance(node, ast.If) and any(
            getattr(part, "id", "") in ("figures", "tables") for part in ast.walk(node)
        ):
            return True
    return False


@pytest.mark.parametrize(
    "source",
    [
        "report.show('a', figures.hypotheses(found)) if found else None",
        "found and report.show('a', figures.hypotheses(found))",
        "has_figures = traces or not compared",
        "if found:\n    display(tables.forks(found))",
    ],
)
def test_the_rule_for_cells_knows_its_offences(source):
    assert decides_what_to_show(source)


@each_notebook
def test_no_cell_decides_what_to_show(notebook):
    assert not [source for cells in sections_of(notebook).values() for source in cells if decides_what_to_show(source)]


@pytest.mark.parametrize("notebook", find_notebooks([]), ids=lambda notebook: notebook.name)
def test_the_verdict_comes_first_and_each_figure_has_its_own_section(notebook):
    """A page leaves out a section that shows nothing, so a figure's explanation goes with the figure."""
    sections = sections_of(notebook)
    verdict = list(sections).index("Verdict")
    before, after = ["\n".join(cells) for cells in sections.values()][:verdict], list(sections.items())[verdict + 1 :]
    assert sections["Verdict"] == ["report"] and "report.show(" not in "".join(before)
    for heading, cells in after:
        assert not any(call in "".join(cells) for call in ("report.add(", "report.note(", "report.warn(")), heading
        assert len(cells) == 1 or "report.show(" not in "".join(cells) or heading.startswith("Control"), heading


@pytest.mark.parametrize("name", figures.__all__)
def test_a_figure_of_nothing_is_empty_but_can_be_saved(name, tmp_path):
    figure = getattr(figures, name)([])
    figure.savefig(tmp_path / "figure.png")
    assert not figure and not figure.axes


@pytest.mark.parametrize("notebook", find_notebooks([]), ids=lambda notebook: notebook.name)
def test_a_table_of_nothing_displays_nothing(notebook):
    cells = [source for sources in sections_of(notebook).values() for source in sources]
    for name in [match[1] for source in cells if (match := re.match(r"tables\.(\w+)", source))]:
        table = getattr(tables, name)([])
        assert table.empty and DisplayFormatter().format(table) == ({}, {}), name


@each_notebook
def test_help_notebook_lists_every_parameter_with_its_real_default(notebook):
    defaults = {}
    exec(next(cell.source for cell in nbformat.read(notebook.path, 4).cells if cell.cell_type == "code"), {}, defaults)
    assert defaults == notebook.parameters().model_dump()
    assert papermill.inspect_notebook(notebook.path).keys() == defaults.keys()  # what --help-notebook prints


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    path = tmp_path_factory.mktemp("texts") / "texts.json"
    path.write_text(json.dumps(SHORT))
    return path


@pytest.fixture(scope="module")
def report(tmp_path_factory, texts, models):
    """Every notebook on real vLLM. A missing vLLM fails these tests."""
    out = tmp_path_factory.mktemp("run") / "a {b} é"
    common = ["--engine", "vllm:dtype=float32", "--figures", out / "gallery", "--out", out, "--check"]
    small = ["-p", "switches", "max_num_seqs", "-p", "concurrency", "1,2", "-p", "requests", "4", "-p", "repeats", "2"]
    small += ["-p", "most_rows", "32"]
    runs = [
        [*GENERATING, "--model", models.generator(), "-p", "logits", "reported", "-p", "new_tokens", "4"],
        [
            *(n.name for n in NOTEBOOKS if n.name not in (*GENERATING, "rollouts", "reindex")),
            "--model",
            MINILM,
            "--texts",
            texts,
            *small,
        ],
    ]
    assert numdrift_run("rollouts", *common[2:]).returncode == 0  # it judges recorded ones
    np.save(stored := texts.with_name("index.npy"), planted.embed(MINILM, SHORT, "float32", {}))
    index = ["--model", MINILM, "--texts", texts, "--against", f"file:path={stored},dtype=float32"]
    assert numdrift_run("reindex", *index, "-p", "queries", texts, *common).returncode == 0
    for number, options in enumerate(runs):
        done = numdrift_run(*options, *common)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "rounding" in done.stdout and str(out / "index.html") in done.stdout
        assert main(["share", str(out), "--include-texts", "--out", str(out / f"shared{number}.zip")]) == 0
    return out


@pytest.mark.engine
@each_notebook
def test_runs_on_real_vllm(notebook, report):
    result = load_result(report / f"{notebook.name}.json")
    has_figures = notebook.name != "bisect"  # a healthy engine leaves it nothing to try
    assert bool(result.figures) == ("<img" in (report / f"{notebook.name}.html").read_text()) == has_figures
    assert all((report / "gallery" / path.split("/")[1]).exists() for path in result.figures)
    assert not PublicView(result).unmarked  # numdrift's own sentences are shared whole
    assert len({finding.subject for finding in result.findings}) == len(result.findings)
    if notebook.name == "rollouts":
        assert [f.verdict for f in result.findings] == ["rounding"] * 2 and result.controls[0].metrics["caught"]
    elif not notebook.is_case:
        assert {f.verdict for f in result.findings if "flashinfer" not in f.subject} in HEALTHY
        assert all(cause.id in ("kernel-choice", "ties") for finding in result.findings for cause in finding.causes)
        assert result.inputs.model or notebook.name == "sampler_paths"
        assert "vllm" in str(result.environment["engines"]["vllm:dtype=float32"]["versions"])


@pytest.mark.engine
@pytest.mark.parametrize(
    ("name", "faulty", "cause", "fixed"),
    [
        ("running_sum", "vLLM 0.8.5 / cause", "running-sum", "vLLM 0.32 / symptom"),
        ("strided_logits", "vLLM 0.20.1 / triton / kept sets", "layout", "vLLM 0.22.0 / triton / kept sets"),
    ],
)
def test_the_cases_find_their_bugs(report, name, faulty, cause, fixed):
    findings = by_subject(load_result(report / f"{name}.json").findings)
    assert causes_of(findings[faulty])[cause] == "confirmed" and "recorded" in findings[faulty].summary
    assert cause not in causes_of(findings[fixed]) and (cause == "layout" or findings[fixed].verdict == "rounding")


@pytest.mark.engine
def test_the_case_of_the_port_finds_its_line(report):
    symptom, cause, fix = load_result(report / "port.json").findings
    assert (symptom.verdict, cause.where, fix.verdict) == ("defect", "layers.0.attention.core", "rounding")
    assert causes_of(cause) == {"wiring": "confirmed"}
    assert any(".repeat(" in line for line in cause.metrics["source_code"])


@pytest.mark.engine
@pytest.mark.slow
def test_a_shared_zip_is_analysed_again_without_the_engine(report, tmp_path):
    env = {**os.environ, "NUMDRIFT_VLLM_PYTHON": "/nowhere"}
    for number in range(2):
        done = numdrift_run(report / f"shared{number}.zip", "--out", "again", "--check", cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stdout + done.stderr
    for name in ("embedding_parity", "triage", "layer_trace", "gemm_kernels", *GENERATING):
        before, after = (load_result(folder / f"{name}.json").findings for folder in (report, tmp_path / "again"))
        assert [(f.subject, f.verdict) for f in before] == [(f.subject, f.verdict) for f in after]


@pytest.mark.engine
def test_plain_papermill_from_another_folder(tmp_path, texts, report):
    capture = (
        report / load_result(report / "embedding_parity.json").environment["engines"]["vllm:dtype=float32"]["capture"]
    )
    values = {"model": MINILM, "texts": texts, "engines": f"file:path='{capture}'", "out": "here"}
    command = [sys.executable, "-m", "papermill", NOTEBOOKS[0].path, "out.ipynb"]
    subprocess.run(command + [x for item in values.items() for x in ("-p", *item)], cwd=tmp_path, check=True)
    (finding,) = load_result(tmp_path / "here" / "embedding_parity.json").findings
    assert finding.verdict == "rounding" and "recorded" in finding.summary


@pytest.mark.engine
@pytest.mark.slow
def test_every_notebook_survives_an_engine_that_cannot_start(tmp_path, texts, models):
    options = ["--model", models.generator(), "--texts", texts, "--engine", "vllm:python=/nowhere"]
    done = numdrift_run(*options, "--out", tmp_path)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    for notebook in (notebook for notebook in NOTEBOOKS if not notebook.is_case):
        (finding,) = load_result(tmp_path / f"{notebook.name}.json").findings
        assert finding.verdict == "not-run"
        reasons = {"rollouts": "cannot use", "reindex": "Name the stored vectors"}
        assert reasons.get(notebook.name, "no interpreter at /nowhere") in finding.summary
