"""A verdict is about what the user asked about, and says what that was. No model is started here."""

import html
import json
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support import FIXTURES, MINILM

from numdrift import InputError, load_capture
from numdrift.batch import run
from numdrift.batch.kernel import NotebookOutcome
from numdrift.batch.resuming import fingerprint
from numdrift.batch.sweep_file import read_sweep
from numdrift.batch.terminal import closing_text
from numdrift.cli import main
from numdrift.engines.bench import Bench
from numdrift.engines.spec import parse_spec
from numdrift.inputs import provenance
from numdrift.inputs.model import read_model
from numdrift.inputs.parameters import EMBEDDER
from numdrift.notebook import captured as from_captures
from numdrift.notebook import start
from numdrift.notebook.definitions import DEFINITIONS
from numdrift.notebook.inputs import NotebookInputs, described
from numdrift.notebook.parameters import EmbeddingParameters
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import as_inputs
from numdrift.records.captures import EMBEDDINGS, save_capture
from numdrift.records.errors import EngineError
from numdrift.records.results import Finding, Inputs, Result
from numdrift.report import pages
from numdrift.report.public import PublicView

OLD, NEW = "a" * 40, "b" * 40


def settled(values):
    return from_captures.as_captured(EmbeddingParameters.checked(values), EMBEDDINGS)


@pytest.fixture
def started(monkeypatch):
    """Starts embedding_parity with a reference that has no process behind it."""

    def begin(values, model=None, why_on_cpu="", most_texts=None):
        def prepare(inputs):
            if not model:
                return inputs
            recipe = replace(model.recipe, prompt=inputs.parameters.prompt)
            reference = SimpleNamespace(
                model=model, recipe=recipe, facts={"environment": {}}, why_on_cpu=why_on_cpu, runs=True
            )
            return replace(inputs, lab=SimpleNamespace(reference=reference), used=inputs.used[:most_texts])

        monkeypatch.setitem(DEFINITIONS, "embedding_parity", replace(DEFINITIONS["embedding_parity"], prepare=prepare))
        return start("embedding_parity", values)[1]

    return begin


def folder_of(path, **config):
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps({"architectures": ["BertModel"], "model_type": "bert", **config}))
    return str(path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Every name is a model whose branch is at the commit NEW."""
    model = read_model(folder_of(tmp_path / "any"))

    def read(name, revision="", trust_remote_code=False):
        source = replace(model.source, name=name, revision=revision or None)
        return replace(model, source=source, identity=OLD if revision == OLD else NEW)

    for module in (provenance, from_captures, run):
        monkeypatch.setattr(module, "read_model", read)
    return read


@pytest.fixture
def captured(tmp_path):
    def capture(name="c", model=MINILM, identity=NEW, prompt=""):
        path, origin = tmp_path / f"{name}.safetensors", {"model": model, "identity": identity, "subject": "vllm"}
        save_capture(
            path, Capture(np.ones((2, 4)), settings={"prompt": prompt}, inputs=as_inputs(["a", "b"]), origin=origin)
        )
        return {"texts": str(path), "engines": [f"file:path={path}"], "out": str(tmp_path / "out")}

    return capture


def test_a_capture_brings_its_model_revision_and_prompt(hub, captured):
    given = captured(identity=OLD, prompt="query: ")
    for values in (given, EmbeddingParameters().model_dump() | given):  # a notebook sets every parameter
        taken, notes = settled(values)
        assert (taken.model, taken.revision, taken.prompt) == (MINILM, OLD, "query: ")
        assert notes == ["The capture's own model, revision and prompt are used."]


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"model": "BAAI/bge-small-en"}, f"captured from {MINILM}, and `model` is BAAI"),
        ({"revision": "main"}, "made at commit aaaaaaaaaaaa"),
        ({"prompt": "passage: "}, 'captured with the prompt "query: "'),
        ({"trust_remote_code": True}, "whose code runs"),
    ],
)
def test_a_conflict_with_the_capture_is_refused(hub, captured, stated, message):
    with pytest.raises(InputError, match=message):
        settled(captured(identity=OLD, prompt="query: ") | stated)


def test_the_default_model_conflicts_too_when_it_is_typed(hub, captured, capsys):
    given = captured(identity=OLD)
    assert main(["run", "triage", "--model", EMBEDDER, "--engine", *given["engines"], "--out", given["out"]]) == 2
    assert f"captured from {MINILM}" in capsys.readouterr().err


def test_captures_that_disagree_and_a_folder_that_is_gone(hub, captured):
    both = captured() | {"engines": captured()["engines"] + captured("d", EMBEDDER)["engines"]}
    for values, message in ((both, "differ in their model"), (captured("e", "/gone/e5"), "Name yours with `--model`")):
        with pytest.raises(InputError, match=message):
            settled(values)


def test_a_capture_of_saved_vectors_keeps_the_model_that_they_were_judged_against(hub, tmp_path):
    path = tmp_path / "c.safetensors"
    save_capture(path, Capture(np.ones((1, 4)), inputs=as_inputs(["a"])))
    given = {"engines": f"file:path={path}", "out": tmp_path}
    assert "does not record its model" in settled(given)[1][0]
    save_capture(
        path, Bench(hub(MINILM), "query: ", False, tmp_path).capture(parse_spec(given["engines"]), as_inputs(["a"]))
    )
    later = settled(given)[0]
    assert (later.model, later.prompt) == (MINILM, "query: ") and load_capture(path).texts == ["a"]


def test_a_report_that_is_analysed_again_keeps_its_own_prompt(hub, captured, monkeypatch):
    """There the engine's prompt is the defect, and taking it over would turn that into a pass."""
    monkeypatch.setenv(provenance.REPLAY_VARIABLE, "1")
    assert settled(captured(prompt="query: "))[0].prompt == ""


def test_every_summary_says_what_was_judged(hub, started, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "q.csv").write_text("id,content\n1,one text\n2,another text\n")
    given = {"model": MINILM, "revision": "v2", "prompt": "query: ", "texts": "q.csv", "engines": "hf", "out": "."}
    report = started(given, hub(MINILM, "v2"))
    report.add(Finding("hf", "rounding", ""))
    pages.write_report(tmp_path, [report.result], [])
    summaries = [str(report), report._repr_markdown_(), closing_text([report.result], [])]
    said = f'model {MINILM} (revision v2, bbbbbbbbbbbb); prompt "query: "; 2 texts from q.csv, column "content".'
    for summary in summaries + [(tmp_path / name).read_text() for name in ("index.html", "issue.md")]:
        assert said in " ".join(html.unescape(summary).split())
    assert "1 of 2 texts from q.csv" in str(started(given, hub(MINILM, "v2"), most_texts=1))


def test_the_models_warning_is_in_every_finding_and_the_references_place_in_a_note(started, tmp_path):
    model = read_model(folder_of(tmp_path / "m", auto_map={"AutoModel": "own.Model"}))
    report = started({"engines": "hf", "out": tmp_path}, model, "The reference ran on the CPU.")
    report.add(Finding("st", "defect", "It differs."))
    with report.trying("hf"):
        raise EngineError("the server answered 400: no")
    assert report.result.findings[0].summary == f"It differs. {model.warning}" and "auto_map" in model.warning
    assert [finding.summary.count(model.warning) for finding in PublicView(report.result).result.findings] == [1, 1]
    assert report.result.notes == ["The reference ran on the CPU."]


class ScriptedKernel:
    """Stands in for the notebooks: `script(name, parameters)` gives each one's result."""

    def __init__(self, monkeypatch, script):
        self.script, self.ran = script, []
        monkeypatch.setattr(run, "Kernel", lambda _: self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def execute(self, notebook, parameters, out):
        self.ran.append(notebook.name)
        self.script(notebook.name, parameters).save(out)
        return NotebookOutcome(notebook)


def replace_unnoticeably(path):
    """As `cp -p` or an unpacked archive would: the same size and time of modification."""
    before, draft = path.stat(), path.with_name("draft")
    draft.write_bytes(path.read_bytes().replace(b"1", b"2"))
    os.utime(draft, ns=(before.st_atime_ns, before.st_mtime_ns))
    draft.replace(path)


@pytest.mark.parametrize("changed", ["v.npy", "texts.txt", "model/model.safetensors", "model/1_Pooling/c.json", None])
def test_an_interrupted_run_and_a_sweep_are_resumed_only_on_the_same_inputs(tmp_path, monkeypatch, changed):
    def script(name, parameters):
        if kernel.ran == ["embedding_parity", "triage"]:
            raise KeyboardInterrupt
        return Result(name)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    folder_of(tmp_path / "model")
    (tmp_path / "model/1_Pooling").mkdir()
    for name in ("v.npy", "texts.txt", "model/model.safetensors", "model/1_Pooling/c.json"):
        (tmp_path / name).write_text("text 1")
    (tmp_path / "s.yaml").write_text("{models: model, texts: texts.txt, engines: 'file:path=v.npy'}")
    kernel, job = ScriptedKernel(monkeypatch, script), read_sweep("s.yaml", None).jobs[0].name
    command = ["run", "embedding_parity", "triage", "--model", "model", "--texts", "texts.txt", "--out", "."]
    command += ["--engine", "file:path=~/v.npy,dtype=float32"]
    assert main(command) == 130
    if changed:
        replace_unnoticeably(tmp_path / changed)
    assert main(command) == 0
    assert kernel.ran[2:] == ["embedding_parity"] * bool(changed) + ["triage"]
    assert (read_sweep("s.yaml", None).jobs[0].name != job) == bool(changed)


def test_files_in_lists_count_and_a_pipe_is_never_the_same(tmp_path):
    (tmp_path / "r.json").write_text("1")
    os.mkfifo(tmp_path / "pipe")
    values = [{"results": f'["{tmp_path}/r.json"]'}, {"engines": [{"kind": "function", "path": f"{tmp_path}/r.json"}]}]
    before = list(map(fingerprint, values))
    replace_unnoticeably(tmp_path / "r.json")
    assert not set(before) & set(map(fingerprint, values))
    assert fingerprint({"texts": f"{tmp_path}/pipe"}) != fingerprint({"texts": f"{tmp_path}/pipe"})


def test_a_result_is_not_kept_once_the_models_branch_has_moved(hub, tmp_path):
    for identity, is_kept in ((NEW, True), (OLD, False)):
        path = Result("triage", {"model": MINILM, "revision": ""}, {"model": {"identity": identity}}).save(tmp_path)
        assert bool(run._kept_result(path)) == is_kept


@pytest.mark.parametrize(
    ("notebooks", "suited", "status"),
    [
        (["logprob_parity"], [], 2),
        (["triage", "logprob_parity"], ["triage"], 2),
        ([], ["triage"], 0),
        ([], [], 2),
    ],
)
def test_a_named_engine_that_cannot_be_used_is_no_success(
    started, tmp_path, monkeypatch, capsys, notebooks, suited, status
):
    path = FIXTURES / "sampler-0.20.1.safetensors"

    def script(name, parameters):
        report = started({"engines": parameters["engines"], "out": tmp_path / "scratch"})
        return Result(name) if name in suited else replace(report.result, notebook=name)

    ScriptedKernel(monkeypatch, script)
    assert main(["run", *notebooks, "--engine", f"file:path={path}", "--out", str(tmp_path)]) == status
    assert (f"use file:path={path}" in capsys.readouterr().err) == bool(status)


@pytest.mark.parametrize("name", ["layer_trace", "gemm_kernels", "sampler_paths", "logprob_parity", "rollouts"])
def test_a_missing_file_is_called_missing_and_not_unsuited(tmp_path, name):
    values = {"engines": [f"file:path={tmp_path / 'gone.safetensors'}"], "out": str(tmp_path)}
    with pytest.raises(InputError, match=r"gone\.safetensors, does not exist"):
        start(name, values)


def test_bundled_prompts_are_not_counted_as_a_part_of_the_bundled_texts(tmp_path):
    parameters = DEFINITIONS["bisect"].parameters.checked({})
    for texts, phrase in [(parameters.read_texts()[:2], "2 of 100 bundled texts"), (["A.", "B."], "2 bundled texts")]:
        inputs = NotebookInputs(parameters, [parse_spec("vllm")], as_inputs(texts), tmp_path)
        assert described(Inputs("m"), inputs, EMBEDDINGS).phrase() == f"model m; {phrase}"
