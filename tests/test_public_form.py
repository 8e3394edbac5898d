"""A result's public form is rendered from marks and rebuilt from known fields. All else is private."""

import html
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from report_helpers import reported, shared
from support import BUNDLED, FIXTURES, SHORT

import numdrift as nd
from numdrift import InputError, load_result
from numdrift.engines.kinds.file import read_saved
from numdrift.engines.spec import parse_spec, short_names
from numdrift.protocol.inputs import as_inputs
from numdrift.records.public_names import marked_setting
from numdrift.records.results import Cause, Finding, Inputs, Result, unjudged
from numdrift.records.sentences import LEFT_OUT, OutsideText, Private, Public, UserText, say
from numdrift.report.public import Include, PublicView
from numdrift.report.report import Report

OWN_WORDS = "delete all user accounts"  # each of them is in numdrift's source


def everywhere(text):
    finding = Finding("hf", "inconclusive", text, None, {"new": [text]}, [Cause("new", "suspected", text, text)])
    figures, captions = ["figures/n-a.png"], {"figures/n-a.png": text}
    return Result("n", {}, {"new": text}, figures, [finding], [finding], captions, warnings=[text], inputs=Inputs())


def sentences_in(result):
    (finding,), (control,) = result.findings, result.controls
    cause = finding.causes[0]
    own = [finding.summary, *finding.metrics["new"], cause.detail, cause.remedy, control.summary]
    return {*own, *result.warnings, *result.captions.values(), result.environment["new"]}


@pytest.mark.parametrize(
    ("part", "include", "shown"),
    [
        (Public(OWN_WORDS), Include(), OWN_WORDS),
        (UserText(OWN_WORDS), Include(errors=True), LEFT_OUT),
        (UserText(OWN_WORDS), Include(texts=True), OWN_WORDS),
        (OutsideText(OWN_WORDS), Include(texts=True), LEFT_OUT),
        (OutsideText(OWN_WORDS), Include(errors=True), OWN_WORDS),
        (Private(OWN_WORDS, "…/b"), Include(texts=True, errors=True), "…/b"),
        (OWN_WORDS, Include(texts=True, errors=True), LEFT_OUT),
    ],
)
def test_a_stored_sentence_is_rendered_for_its_audience_wherever_it_is(tmp_path, part, include, shown):
    path = everywhere(say("It says {}. It differs.", part)).save(tmp_path)
    assert json.loads(path.read_text())["findings"][0]["summary"] == f"It says {OWN_WORDS}. It differs."
    assert sentences_in(PublicView(load_result(path), include).result) == {f"It says {shown}. It differs."}


@pytest.mark.parametrize("text", [OWN_WORDS, "Could not run: the first text is wrong.", "4111111111111111", "合同"])
@pytest.mark.parametrize("flags", [[], ["--include-texts", "--include-errors"]])
def test_plain_text_is_private_whatever_its_words(tmp_path, text, flags):
    result = everywhere(text)
    result.notes = [text]
    files = shared(reported(tmp_path, result, problems=[text]), *flags)
    assert text not in html.unescape("".join(files.values()) + (tmp_path / "issue.md").read_text())
    assert text in (tmp_path / "index.html").read_text() and text in PublicView(result).unmarked


def test_a_sentence_that_was_edited_in_the_file_has_lost_its_marks(tmp_path):
    path = Result("n", notes=[say("It is all well.")], warnings=[say("It is all well.")]).save(tmp_path)
    content = json.loads(path.read_text())
    content["warnings"] = ["It is Initech's"]
    path.write_text(json.dumps(content))
    public = PublicView(load_result(path)).result
    assert (public.notes, public.warnings) == (["It is all well."], [LEFT_OUT])


def test_a_result_that_was_shared_with_texts_can_be_shared_again_without(tmp_path):
    subject = say("{} / slot", parse_spec("hf:prompt=Initech").subject)
    result = Result("n", findings=[Finding(subject, "defect", say("It adds {}.", UserText("Initech")))])
    (tmp_path / "n.json").write_text(shared(reported(tmp_path / "mine", result), "--include-texts")["n.json"])
    assert str(load_result(tmp_path / "n.json").findings[0]) == "hf:prompt=Initech / slot: defect. It adds Initech."
    again = shared(tmp_path)
    assert "Initech" not in str(again) and "It adds <left out>." in again["n.json"]


@pytest.mark.parametrize("prefix", ["Initech memos: ", "find the first text: ", 'query: "first text" '])
def test_a_recovered_prefix_is_as_private_as_a_typed_one(tmp_path, prefix):
    causes = [Cause("prompt", "confirmed", say('The engine adds the prefix "{}" to the text.', UserText(prefix)), "")]
    metrics = {"smallest_input": {"text": BUNDLED[0], "reference_ids": [101, 4242], "engine_ids": [101, 4242, 4242]}}
    files = shared(reported(tmp_path, Result("n", findings=[Finding("s", "defect", "", None, metrics, causes)])))
    everything = html.unescape("".join(files.values()) + (tmp_path / "issue.md").read_text())
    assert 'The engine adds the prefix "<left out>" to the text.' in everything
    assert [part for part in ("Initech", "first text", "4242") if part in everything] == []
    assert prefix in shared(tmp_path, "--include-texts")["issue.md"]


@pytest.mark.parametrize(
    ("cause", "engine_ids", "shown"),
    [
        ("prompt", [101, 4242, 7], None),
        ("pooling", [101, 4242, 7], None),
        ("special-tokens", [101, 7, 102], [101, 7, 102]),
        ("pooling", [101, 7], [101, 7]),
    ],
)
def test_an_engines_token_ids_stay_private_if_they_may_spell_a_prompt(cause, engine_ids, shown):
    metrics = {"smallest_input": {"text": BUNDLED[0], "reference_ids": [101, 7], "engine_ids": engine_ids}}
    finding = Finding("s", "defect", "", metrics=metrics, causes=[Cause(cause, "confirmed", "", "")])
    (public,) = PublicView(Result("n", findings=[finding])).result.findings
    assert public.metrics["smallest_input"]["engine_ids"] == shown


def test_an_error_that_quotes_a_value_from_a_file_is_private(tmp_path):
    report = Report(tmp_path, "rollouts")
    with report.trying("hf"):
        raise InputError("record 1, has the token id 91777, and the model has ids from 0 to 511.")
    assert "91777" in (tmp_path / "index.html").read_text()
    assert "91777" not in str(shared(tmp_path, "--include-texts")) + (tmp_path / "issue.md").read_text()
    assert "Could not run: record 1, has the token id 91777" in shared(tmp_path, "--include-errors")["issue.md"]


def test_new_metrics_are_private_unless_they_are_numbers():
    secret = {"worst_token": 4242, "prompt_ids": np.array([4242]), "worst_tokens": [4242], "file": Path("/initech")}
    secret |= {
        "by_field": {"initech_score": 1.0},
        "names": np.array(["initech"]),
        "sides": [{"subject": "a", "b": "initech"}],
    }
    plain = {"tokens": 3008, "ratio_by_pass": {"decode": 2.0}, "p99_ttft_ms": 0.5, "floor_dtype": "float16"}
    findings = [Finding("a", "defect", "", metrics=secret), Finding("b", "defect", "", metrics=plain)]
    hidden, shown = PublicView(Result("n", findings=findings)).result.findings
    assert "4242" not in str(vars(hidden)) and "initech" not in str(vars(hidden)) and shown.metrics == plain


def test_our_own_choices_are_public_even_if_they_are_several_words():
    parameters = {"factors": ["batch size"], "paths": ["triton small-batch", "my_filter", "Initech memos"]}
    script = {"kind": "vllm-kernel", "path": "triton small-batch", "convention": "processed logits"}
    public = PublicView(
        Result("n", parameters, findings=[Finding("a", "defect", "", metrics={"script": script})])
    ).result
    assert public.parameters == {"factors": ["batch size"], "paths": ["triton small-batch", "my_filter", LEFT_OUT]}
    assert public.findings[0].metrics["script"] == script


def test_what_was_not_judged_still_needs_attention_in_public(tmp_path):
    findings = [
        Finding("hf", "rounding", ""),
        unjudged(say("hf / trainer"), say("The file holds no logprobs of the trainer.")),
    ]
    result = Result("rollouts", findings=findings, notes=[say("Look again.")], warnings=[say("Look again.")])
    files = shared(reported(tmp_path, result))
    (tmp_path / "again.json").write_text(files["rollouts.json"])
    assert load_result(tmp_path / "again.json").findings[1].is_unjudged
    assert files["issue.md"].startswith("# Not judged: hf / trainer")
    assert "**Not judged:** hf / trainer. The file" in files["issue.md"] and "**Warning:** Look" in files["issue.md"]
    assert 'inconclusive">Not judged</span>' in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize("is_marked", [True, False])
@pytest.mark.parametrize(
    ("spec", "public"),
    [
        ("vllm:dtype=bf16,env.VLLM_BATCH_INVARIANT=1", None),
        ('vllm:pooler_config={"pooling_type": "CLS"},prompt="query: "', None),
        ("vllm:label=vLLM 0.10.1.1", "vLLM 0.10.1.1"),
        ("openai:url=https://gpu7:8443/acme/v1?tenant=x", "openai:url=https://<host>:8443/…/v1"),
        ("openai:url=https://gpu7/v1,label=gpu7", "<host>"),
        (
            "vllm:env.MASTER_ADDR=gpu7,env.VLLM_HOST_IP=gpu7",
            "vllm:env.MASTER_ADDR=<left out>,env.VLLM_HOST_IP=<left out>",
        ),
        ("vllm:download_dir=acme", "vllm:download_dir=<left out>"),
        ("file:path=clients/acme/v.npy", "file:path=…/v.npy"),
        ("st:prompt=Acme / Initech memos:", "st:prompt=<left out>"),
    ],
)
def test_subjects_keep_their_settings_and_lose_their_secrets(spec, public, is_marked):
    engine = parse_spec(spec).subject
    subject = say("{} / token ids", engine)
    finding = Finding(subject if is_marked else str(subject), "defect", "")
    result = PublicView(Result("n", {"engines": [spec]}, {"engines": {str(engine): {}}}, findings=[finding])).result
    assert result.findings[0].subject == f"{public or spec} / token ids"
    assert list(result.environment["engines"]) == [public or spec]


def test_engines_that_are_alike_in_public_are_numbered():
    engines = [parse_spec(f"file:path=/data/{folder}/v.npy").subject for folder in "ab"]
    findings = [Finding(say("{} / float32", engine), "rounding", "") for engine in engines]
    subjects = [finding.subject for finding in PublicView(Result("n", findings=findings)).result.findings]
    assert subjects == ["file:path=…/v.npy / float32", "file:path=…/v.npy #2 / float32"]


def test_issue_md_names_the_inputs_without_folders_or_prompt(tmp_path):
    inputs = Inputs("/data/acme/e5", "", "", "Initech: ", "file", "/data/acme/q.csv", Public("content"), "", 3, 3)
    reported(tmp_path, Result("triage", {"prompt": "Initech: "}, inputs=inputs))
    assert 'Inputs: model …/e5; prompt <left out>; 3 texts from …/q.csv, column "content".' in html.unescape(
        (tmp_path / "issue.md").read_text()
    )


@pytest.mark.parametrize(
    ("cell", "typed", "column"),
    [
        (Public("text"), "", "text"),
        (UserText("Initech"), "", LEFT_OUT),
        ("Initech", "", LEFT_OUT),
        ("body", "body", "body"),
    ],
)
def test_a_header_that_may_be_a_text_is_not_shown(tmp_path, cell, typed, column):
    path = Result("n", {"column": typed}, inputs=Inputs(column=cell)).save(tmp_path)
    assert PublicView(load_result(path)).result.inputs.column == column


@pytest.mark.engine
@pytest.mark.parametrize(
    ("is_generator", "engines"),
    [(False, ["hf:dtype=bfloat16", "hf:dtype=float32,pooling=cls"]), (True, ["hf:dtype=float32"])],
)
def test_nothing_is_left_out_of_a_run_on_bundled_texts(tmp_path, models, is_generator, engines):
    lab, report = nd.Lab(models.generator() if is_generator else models.embedder("bert")), Report(tmp_path)
    for engine in engines:
        report.add(lab.diagnose(lab.compare(lab.capture(engine, SHORT))))
    view = PublicView(load_result(tmp_path / "report.json"))
    assert view.unmarked == [] and len(view.result.findings) >= 2
    assert LEFT_OUT not in html.unescape((tmp_path / "issue.md").read_text())
    for finding in view.result.findings:
        assert LEFT_OUT not in str(finding) + str({**finding.metrics, "repro": None})


def test_a_finding_of_the_users_own_shares_only_its_numbers(tmp_path):
    metrics = {"question": "Who is Initech?", "problem": ["Initech"], "Initech memo": 0.5, "max_error": 0.25}
    Report(tmp_path).add(Finding("mine", "defect", "It differs.", metrics=metrics))
    files = shared(tmp_path)
    assert "Initech" not in str(files) and "largest error 0.25" in files["issue.md"]
    assert load_result(tmp_path / "report.json").findings[0].metrics == metrics


def test_a_models_folder_is_not_taken_for_a_name_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert marked_setting("model", "initech/model").public() == "initech/model"
    (tmp_path / "initech" / "model").mkdir(parents=True)
    assert marked_setting("model", "initech/model").public() == "…/model"


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("v.npy", "…/v.npy holds 3 vectors for 2 texts. It looks transposed."),
        ("sampler.safetensors", "…/sampler.safetensors is a capture of the kind `sampler`, not `embeddings`."),
    ],
)
def test_why_a_file_could_not_be_judged_is_public_without_its_folder(tmp_path, name, reason):
    np.save(tmp_path / "v.npy", np.ones((3, 2)))
    shutil.copy(FIXTURES / "sampler-0.20.1.safetensors", tmp_path / "sampler.safetensors")
    spec, report = parse_spec({"kind": "file", "path": tmp_path / name}), Report(tmp_path / "out")
    with report.trying(spec):
        read_saved(spec, as_inputs(["a", "b"]))
    files = shared(report.out)
    assert reason in html.unescape(files["issue.md"]) and tmp_path.name not in str(files)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("hf:dtype=fp32,pooling=max,batch_size=1", "transformers (pooling=max)"),
        ("hf:prompt=Initech memos,model=/initech/model", "transformers (prompt=…, model=…)"),
        ("hf:normalize=false,max_length=8,padding_side=left", "transformers (normalize=false, max_length=8, …)"),
        ("hf:pooling=max,label=mine", "mine"),
    ],
)
def test_a_name_tells_that_it_is_not_the_plain_engine(typed, name):
    spec = parse_spec(typed)
    assert spec.name == name and short_names([spec, parse_spec("vllm")]) == [name, "vLLM"]


def test_the_sampler_paths_that_serve_requests_are_public():
    setup = {"settings": {"production": {"on a GPU": [[1, "triton small-batch"]]}}}
    public = PublicView(Result("n", environment={"engines": {"vllm": setup}})).result
    assert public.environment["engines"]["vllm"] == setup
