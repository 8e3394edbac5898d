"""What index.html, issue.md and the terminal say about a run."""

import html
import re
import shlex
import sys
from dataclasses import replace

import nbformat
import pytest
from markupsafe import escape
from support import FIXTURES, ROOT

from numdrift import load_result
from numdrift.batch.terminal import closing_text
from numdrift.cli import _parse, main
from numdrift.cli.lab import copy_notebooks
from numdrift.engines.spec import parse_spec
from numdrift.notebook.definitions import find_notebooks
from numdrift.records.files import RUN_VARIABLE
from numdrift.records.results import Cause, Finding, Result, Verdicts
from numdrift.records.sentences import say
from numdrift.report.folder import shown_in
from numdrift.report.issue import issue_text
from numdrift.report.pages import write_notebook_page, write_report
from numdrift.report.public import PublicView
from numdrift.report.summary import FLOOR, summarize


def result(notebook, engines, *findings, **fields):
    known = {finding.subject.partition(" / ")[0]: {} for finding in findings if finding.verdict != "not-run"}
    return Result(notebook, {"engines": engines}, {"engines": known}, findings=list(findings), **fields)


def defect(subject, *causes, where=None, **metrics):
    found = [Cause(name, "confirmed", say("The engine differs."), say("Set it.")) for name in causes]
    return Finding(subject, "defect", say("The error is 0.3."), where, metrics, found)


def passed(subject):
    return Finding(subject, "rounding", say("The error is at most 1.2× that of rounding."))


def pages_of(folder, results, problems=()):
    write_report(folder, results, list(problems))
    return (folder / "index.html").read_text(), (folder / "issue.md").read_text(), closing_text(results, list(problems))


def two_bugs():
    """One engine, whose pooling is wrong in every dtype and setting, and whose sampler has a fault of its own."""
    half, full = "vllm:dtype=bfloat16", "vllm:dtype=float32"
    return [
        result("embedding_parity", ["vllm"], defect(half), defect(full)),
        result("triage", ["vllm"], defect(half, "pooling", ruled_out=["prompt", "pooling"]), defect(full, "pooling")),
        result("batch_effects", ["vllm"], passed(f"{half} / slot")),
        result("gemm_kernels", ["vllm"], defect(half, kernel_share=0.0)),
        result("remedies", ["vllm"], defect(f"{half},max_num_seqs=1")),
        result(
            "sampler_paths",
            ["vllm"],
            *(defect(f"vllm / {path}", "filter-mass", where="sampler") for path in ("triton", "triton small-batch")),
            controls=[defect("planted / layout", "layout", caught=True)],
        ),
    ]


@pytest.mark.parametrize(("seen", "is_claimed"), [({}, False), ({"texts_with_other_token_ids": 3}, True)])
def test_the_issue_claims_other_token_ids_only_if_they_were_seen(tmp_path, seen, is_claimed):
    finding = defect("vllm", "prompt", where="tokenizer", noise_ratio=50.0, min_cosine=0.8, **seen)
    issue = pages_of(tmp_path, [result("triage", ["vllm"], finding)])[1]
    assert ("token ids differ" in issue) == is_claimed


def test_the_issues_command_keeps_a_choice_of_two_words(tmp_path):
    found = result("sampler_paths", ["vllm"], defect("vllm / triton", "filter-mass", where="sampler"))
    found.parameters["logits"] = ["bell", "one peak"]
    assert '["bell", "one peak"]' in pages_of(tmp_path, [found])[1]


def test_two_bugs_are_two_defects_everywhere(tmp_path):
    page, issue, terminal = pages_of(tmp_path, two_bugs())
    assert "2 defects found." in page and "2 defects found." in terminal and issue.startswith("# 2 defects")
    assert page.count('class="card') == issue.count("**Actual:**") == terminal.count("\ndefect: ") == 2
    assert page.count("see defect 1") == 5
    assert all(": a missing or extra prefix." in text for text in (page, issue))
    assert "another pooling" not in (page + issue).replace("because of another pooling", "")


@pytest.mark.parametrize(
    ("findings", "number"),
    [
        ([defect("hf:pooling=cls"), defect("hf:prompt=a")], 2),
        ([defect("file:path=/a/x/v.npy"), defect("file:path=/b/y/v.npy")], 2),  # alike in public
        ([defect("hf:dtype=float16", "overflow"), defect("hf:dtype=float32", "pooling")], 2),
        ([defect("hf / logprobs"), defect("hf / greedy text"), defect("hf / sampling", where="sampler")], 2),
        ([defect("hf:dtype=float16", "prompt"), defect("hf:dtype=float32", "prompt", "truncation")], 1),
    ],
)
def test_only_findings_of_one_fault_are_joined(findings, number):
    results = [result("n", [finding.subject.partition(" / ")[0] for finding in findings], *findings)]
    assert len(summarize(results, []).defects) == issue_text(results, []).count("**Actual:**") == number


@pytest.mark.parametrize(
    ("engines", "fields", "problems", "headline"),
    [
        (["st", "hf:device=cuda"], {"failed_engines": ["hf:device=cuda"]}, [], "1 engine could not run."),
        (["st", "hf:device=cuda"], {"unused_engines": ["hf:device=cuda"]}, [], "1 engine could not run."),
        ([], {}, [], "1 engine could not run."),
        (["st", "hf:device=cuda"], {"failed_engines": ["hf:device=cuda"]}, ["It crashed."], "1 engine could not run."),
    ],
)
def test_an_engine_that_could_not_run_comes_first_and_is_never_green(tmp_path, engines, fields, problems, headline):
    findings = [passed("st"), Finding("hf:device=cuda", "not-run", "Could not run: there is no GPU.")]
    page, issue, terminal = pages_of(tmp_path, [result("embedding_parity", engines, *findings, **fields)], problems)
    assert f'class="lead verdict incomplete">{headline}' in page and terminal.lstrip().startswith(headline)
    assert issue.startswith(f"# {headline[:-1]}")
    assert not any("No defect" in text or "1 checks" in text for text in (page, issue, terminal))


def test_a_check_that_this_machine_cannot_run_is_named_and_spoils_nothing(tmp_path):
    findings = [passed("vllm / pytorch"), Finding("vllm / flashinfer", "not-run", "It needs a GPU.")]
    page, _, terminal = pages_of(tmp_path, [result("sampler_paths", ["vllm"], *findings)])
    assert 'passed">No defect in 1 check.' in page and "not-run: vllm / flashinfer. It needs a GPU." in terminal


def test_a_failed_control_is_no_defect_and_no_pass(tmp_path):
    controls = [defect("planted", caught=False)]
    page, issue, terminal = pages_of(tmp_path, [result("triage", [], passed("vllm"), controls=controls)])
    assert 'incomplete">1 control failed.' in page and "Failed control" in issue and "control: planted" in terminal


@pytest.mark.parametrize(("engines", "is_said"), [([], True), (["vllm"], False)])
def test_a_defect_of_the_default_engines_is_called_a_result(tmp_path, engines, is_said):
    page, _, terminal = pages_of(tmp_path, [result("sampler_paths", engines, defect("vllm / triton"))])
    assert ("A defect is a result" in page) == ("A defect is a result" in terminal) == is_said


def test_the_terminal_gives_one_line_to_what_passed():
    findings = [passed(f"vllm / {number}") for number in range(36)]
    results = [result(name, [], *findings, notes=["A remark."]) for name in ("batch_effects", "remedies")]
    assert closing_text(results, []).split("\n\n") == [
        "\nNo defect in 72 checks.",
        "Passed: 72 checks (72 within rounding error).\n",
    ]
    assert "note: A remark." in closing_text(results[:1], [])


def test_the_terminal_gives_the_figures_of_a_few_passes_that_are_the_whole_answer():
    one, other = passed("vllm"), passed("hf")
    assert f"(rounding).\n  {one.summary}\n" in closing_text([result("triage", [], one)], [])
    assert f"\n  hf: {other.summary}\n" in closing_text([result("triage", [], one, other)], [])
    advised = result("reindex", [], replace(one, metrics={"advice": "keep"}), notes=[f"For vllm: {one.summary}"])
    assert closing_text([advised], []).count(one.summary) == 1
    assert one.summary not in closing_text([result("triage", [], one, defect("hf"))], [])


def test_the_page_links_only_files_that_exist_and_shows_code_as_code(tmp_path):
    found = load_result(FIXTURES / "embedding_parity.json")
    found.notes = ["Set `<b>`."]
    (tmp_path / "figures").mkdir()
    for path in found.figures:
        (tmp_path / path).write_bytes(b"png")
    found.save(tmp_path)
    page, _, _ = pages_of(tmp_path, [found], ["Choose another `out`."])
    links = {link for link in re.findall(r'href="([^"]*)"', page) if not link.startswith("#")}
    assert links == {"issue.md", "embedding_parity.json", *found.figures}
    assert "`" not in page.partition("Show issue.md")[0] and "Set <code>&lt;b&gt;</code>." in page
    assert shown_in(tmp_path).problems == ["Choose another `out`."]


def test_floor_is_defined_where_it_first_appears(tmp_path):
    page, issue, _ = pages_of(tmp_path, [load_result(FIXTURES / "embedding_parity.json")])
    page = html.unescape(page)
    assert page.index(FLOOR) < page.index("floor") < page.index(FLOOR) + len(FLOOR)
    assert "floor" not in issue


def test_a_notebook_page_holds_no_progress_lines(tmp_path):
    outputs = [
        nbformat.v4.new_output("stream", text="reference: loading"),
        nbformat.v4.new_output("display_data", {"text/plain": "the verdict"}),
    ]
    cell = nbformat.v4.new_code_cell("secret_code()", outputs=outputs)
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), tmp_path / "triage.ipynb")
    write_notebook_page(tmp_path, "triage")
    page = (tmp_path / "triage.html").read_text()
    assert "the verdict" in page and "loading" not in page and "secret_code" not in page


def notebook_page(folder, *cells):
    """A cell is Markdown, or a code cell's outputs."""
    new = nbformat.v4
    made = [new.new_markdown_cell(c) if isinstance(c, str) else new.new_code_cell("x", outputs=c) for c in cells]
    nbformat.write(new.new_notebook(cells=made), folder / "triage.ipynb")
    write_notebook_page(folder, "triage")
    return (folder / "triage.html").read_text()


def shows(text, kind="text/plain"):
    return [nbformat.v4.new_output("display_data", {kind: text})]


def test_a_notebook_page_starts_with_the_verdict_and_has_no_empty_section(tmp_path, monkeypatch):
    monkeypatch.setenv(RUN_VARIABLE, "this")
    found = result("triage", [], defect("hf"))
    found.environment["run"] = "this"
    found.save(tmp_path)
    cells = ["# Question", "## Figure", shows("<b>a figure"), "How to read it.\n\n## Scores", []]
    cells += ["On scores.\n\n## Table", [], "## Verdict", shows("**defect**", "text/markdown"), "## Where to go next"]
    page = notebook_page(tmp_path, *cells)
    assert re.findall("<h[12]>(.*)</h", page) == ["Verdict", "Question", "Figure", "Where to go next"]
    assert page.index("1 defect found.") < page.index("<strong>defect") < page.index("&lt;b&gt;a figure")
    assert "How to read it." in page and "On scores." not in page
    monkeypatch.setenv(RUN_VARIABLE, "next")
    error = nbformat.v4.new_output("error", ename="E", evalue="", traceback=["\x1b[31mNo such model."])
    page = notebook_page(tmp_path, "# Question", "## Inputs", [error], "## Verdict", [])
    assert "1 defect found." not in page and page.index(">No such model.") < page.index("Question")


def test_a_notebook_page_needs_no_data_files_of_jupyter(tmp_path, monkeypatch):
    monkeypatch.setattr("jupyter_core.paths.ENV_JUPYTER_PATH", [])
    monkeypatch.setitem(sys.modules, "nbconvert", None)
    assert "the verdict" in notebook_page(tmp_path, "# Question", shows("the verdict"))


def test_a_planted_figure_is_shown_only_with_its_explanation(tmp_path):
    figures = ["figures/triage-texts.png", "figures/triage-control.png"]
    (tmp_path / "figures").mkdir()
    for path in figures:
        (tmp_path / path).write_bytes(b"png")
    found = result("triage", [], passed("hf"), figures=figures, controls=[defect("planted", caught=True)])
    page, issue, _ = pages_of(tmp_path, [found, result("remedies", [])])
    outside, folded = page.split("<summary>Controls")
    assert figures[0] in outside and figures[1] not in outside and figures[1] in folded.partition("</details>")[0]
    assert figures[0] in issue and figures[1] not in issue
    assert '<section hidden>\n<h2 id="remedies"' in page


def test_the_page_holds_the_issue_and_the_script_themselves(tmp_path):
    (tmp_path / "s.py").write_text("assert 1 < 0")
    page, issue, _ = pages_of(tmp_path, [result("triage", [], defect("hf", repro="s.py"))])
    assert list(map(html.unescape, re.findall('(?s)<pre class="file">(.*?)</pre>', page))) == ["assert 1 < 0", issue]


@pytest.mark.parametrize(
    ("setup", "name"), [({"server_software": "llama.cpp b6123"}, "llama.cpp b6123"), ({}, "OpenAI-compatible")]
)
def test_a_servers_title_names_the_engine_and_not_its_address(setup, name):
    server = "openai:url=http://127.0.0.1:8000/v1"
    for finding, title in ((defect(server), f"# {name} server: outputs"), (pair("st", server), f"# st and {name}")):
        found = result("triage", [server], finding)
        found.environment["engines"] |= {server: setup, "st": {}}
        assert issue_text([found], []).startswith(title)


def test_jupyterlab_starts_on_a_page_that_links_every_notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    started = []
    monkeypatch.setattr("os.execve", lambda _, command, __: started.extend(command))
    main(["lab", "--no-browser"])
    (start,) = [option.partition("/lab/tree/")[2] for option in started if "default_url" in option]
    folder = tmp_path / "numdrift-notebooks"
    links = re.findall(r"\]\((.*?)\)", nbformat.read(folder / start, as_version=4).cells[0].source)
    assert {folder / name for name in [start, *links]} == set(folder.rglob("*.ipynb"))


def test_the_issue_gives_a_labelled_engines_spec_and_a_command_that_is_accepted():
    found = load_result(FIXTURES / "embedding_parity.json")  # of the first release, which stored no spec
    issue = issue_text([found], [])
    assert issue.startswith("# vLLM 0.8.5.post2+cpu: embeddings differ from Hugging Face for intfloat/e5-small-v2\n")
    assert issue.count("90 of 100 texts") == 1 and "transformers 4.51.3" in issue
    (command,) = re.findall(r"```sh\nnumdrift (.*)\n```", issue)
    arguments = _parse(shlex.split(command))
    assert (arguments.notebooks, arguments.model) == (["embedding_parity"], "intfloat/e5-small-v2")
    assert parse_spec(*arguments.engines).get("dtype") == "bfloat16"


def test_a_stored_spec_is_shown_without_its_secrets():
    found = result("triage", [], defect("mine"))
    found.environment["engines"]["mine"]["spec"] = (
        'openai:url=http://gpu7/v1,prompt="Initech: ",batch_size=4,label=mine'
    )
    issue = issue_text([found], [])
    assert "batch_size=4" in issue and "gpu7" not in issue and "Initech" not in issue


def test_jupyterlab_gets_copies_that_batch_runs_never_see(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebooks = find_notebooks([], with_cases=True)
    folder = copy_notebooks()
    assert len(list(folder.rglob("*.ipynb"))) == len(notebooks) and not folder.is_relative_to(ROOT)
    for name in (notebooks[0].path.name, "Untitled.ipynb"):
        (folder / name).write_text("edited")
    assert (copy_notebooks() / notebooks[0].path.name).read_text() == "edited"
    assert find_notebooks([], with_cases=True) == notebooks and notebooks[0].path.read_text() != "edited"


def pair(one, other):
    return defect(f"{one} against {other}", sides=[{"subject": side, "spec": side} for side in (one, other)])


@pytest.mark.parametrize("other", ["hf:prompt=Initech memos", "file:path=/data/Initech/v.npy"])
def test_two_engines_that_differ_are_not_said_to_differ_from_hugging_face(other):
    found = result("report", [], pair("st", other))
    found.findings[0].summary = say("The error is 0.3 against {}.", parse_spec(other).subject)
    issue = issue_text([found], [])
    assert re.match(r"# st and .* give different outputs", issue) and "The error is 0.3 against" in issue
    assert "Hugging Face" not in issue and "Initech" not in issue + str(PublicView(found).result.as_dict())


def test_a_difference_between_engines_joins_the_defect_of_either():
    found = result("report", [], pair("st", "hf"), defect("hf"), passed("st"))
    (group,) = summarize([found], []).defects
    assert group.first.finding.subject == "hf"


def test_a_defect_of_the_baseline_is_not_checked_against_itself():
    agreeing = replace(passed("st against hf"), metrics={**pair("st", "hf").metrics, "wrong_sides": ["st", "hf"]})
    found = result("triage", ["st"], agreeing, defect("hf"))
    found.parameters["against"] = "hf"
    issue = issue_text([found], [])
    assert "numdrift run triage --engine hf\n" in issue and "These pass" not in issue


def test_a_report_from_python_names_an_array_and_has_no_command():
    found = Result(
        "report", {"model": "a/b"}, {"engines": {"mine": {"spec": "array:label=mine"}}}, [], [defect("mine")]
    )
    issue = issue_text([found], [])
    assert "- Engine: an array of outputs, given in Python" in issue and "numdrift run" not in issue


def test_a_long_spec_is_not_repeated_for_each_of_its_findings(tmp_path):
    spec = parse_spec("vllm:dtype=bfloat16,max_num_seqs=8,enable_prefix_caching=false,enforce_eager=true")
    findings = [passed(say("{} / check {}", spec.subject, number)) for number in range(5)]
    found = Result("n", {}, {"engines": {spec.subject: {"name": spec.name}}}, findings=findings)
    page, issue, _ = pages_of(tmp_path, [found])
    for text in (page.replace(str(escape(issue)), ""), issue, repr(Verdicts(findings))):
        assert text.count(spec.subject) == 1 and " / check 4" in text
