import getpass
import html
import json
import socket
import zipfile
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from servers import scripted
from support import BUNDLED, FIXTURES

from numdrift import InputError, load_result
from numdrift.batch.replay import replay_parameters
from numdrift.cli import main
from numdrift.engines.connection import Connection
from numdrift.figures import style
from numdrift.records import privacy
from numdrift.records.captures import load_logprob_capture, save_logprob_capture
from numdrift.records.errors import EngineError
from numdrift.records.public_names import public_subject
from numdrift.records.results import Cause, Finding, Inputs, Result, unjudged
from numdrift.records.spec import parse_spec
from numdrift.report import pages, sharing
from numdrift.report.folder import MANIFEST, unpack
from numdrift.report.issue import COMMENT_LIMIT, issue_text
from numdrift.report.public import PublicView
from numdrift.report.report import Report

SECRET_TEXT = "The merger with Initech closes on the ninth of May."
PRIVATE = ["ada-lovelace", "gpu-box-7", "inference.corp.example", "sk-0123456789", "Initech", "/home/", "legal memos"]


@pytest.fixture
def someone(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada-lovelace")
    monkeypatch.setenv("MY_API_KEY", "sk-0123456789")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada-lovelace")
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-box-7.lan")
    privacy._own_names.cache_clear()
    yield
    privacy._own_names.cache_clear()


@pytest.fixture
def report(tmp_path, someone):
    result = load_result(FIXTURES / "embedding_parity.json")
    subject = "openai:url=https://inference.corp.example:8000/v1"
    result.parameters |= {"texts": [SECRET_TEXT], "engines": [subject], "prompt": "Search our legal memos: "}
    result.parameters |= {"out": "/home/ada-lovelace/my reports/x", "model": "/data/ada-lovelace/models/e5"}
    said = f"inference.corp.example on gpu-box-7 refused sk-0123456789 and {SECRET_TEXT[:30]}…"
    causes = [Cause("prompt", "confirmed", 'It puts "Search our legal memos: " in front.', "")]
    metrics = {"smallest_input": {"text": SECRET_TEXT, "reference_ids": [101, 4242], "engine_ids": None}}
    result.findings = [Finding(subject, "defect", said, metrics=metrics, causes=causes)]
    result.findings += [Finding(f"file:path=/home/ada-lovelace/{name}/v.npy", "rounding", "") for name in "ab"]
    result.figures, result.private_figures = ["figures/a.png", "figures/b.png"], ["figures/b.png"]
    (tmp_path / "figures").mkdir()
    for path in result.figures:
        (tmp_path / path).write_bytes(b"png")
    (tmp_path / "notes.json").write_text('{"mine": 1}')
    result.save(tmp_path)
    pages.write_report(tmp_path, [result], [])
    return tmp_path


def test_a_shared_zip_and_issue_md_hold_nothing_private(report, capsys):
    assert main(["share", str(report)]) == 0
    with zipfile.ZipFile(report / "share.zip") as archive:
        assert set(archive.namelist()) == {"issue.md", "embedding_parity.json", "figures/a.png"}
        shared = b"".join(map(archive.read, archive.namelist())).decode() + (report / "issue.md").read_text()
        findings = json.loads(archive.read("embedding_parity.json"))["findings"]
    assert [word for word in [*PRIVATE, "4242"] if word in shared] == []
    assert len({finding["subject"] for finding in findings}) == 3
    assert "figures/b.png" in capsys.readouterr().out
    assert (report / "issue.md").read_text().startswith("# OpenAI-compatible server: ")


def shared(folder, *flags):
    """The zip's text files by name."""
    assert main(["share", str(folder), "--out", str(folder / "out.zip"), *flags]) == 0
    with zipfile.ZipFile(folder / "out.zip") as archive:
        return {name: archive.read(name).decode(errors="replace") for name in archive.namelist()}


def reported(folder, *results, problems=()):
    for result in results:
        result.save(folder)
    pages.write_report(folder, list(results), list(problems))
    return folder


def test_a_server_that_echoes_the_texts(tmp_path, monkeypatch, capsys):
    texts, host = ['Kündigung für "Müller"', "the text is too long"], "gpu-7.corp.example.internal:8000 (10.2.3.4)"
    with scripted(lambda request: (400, {"input": request["input"], "at": host}, {})) as (url, _):
        spec = parse_spec(f"openai:url={url}")
        with pytest.raises(EngineError) as failure:
            Connection(spec, "m").post("embeddings", {"input": texts})
    finding = Finding(spec.subject, "not-run", f"Could not run: {failure.value}")
    monkeypatch.chdir(reported(tmp_path, Result("triage", {"texts": "../gone.csv"}, findings=[finding])))
    for flags in ([], ["--include-texts"]):
        files = shared(Path(), *flags)
        assert json.loads(files["triage.json"])["findings"][0]["summary"] == (
            "Could not run: the server answered 400: <left out>"
        )
        everything = "".join(files.values()) + Path("issue.md").read_text()
        assert not any(word in everything for word in ("ndigung", "ller", "too long", "gpu-7", "10.2.3.4"))
        assert "--include-errors adds it" in capsys.readouterr().out
    assert "too long" in shared(Path(), "--include-errors")["issue.md"] and "gpu-7" in Path("index.html").read_text()


# Made of words that numdrift uses too, so that only its place in the sentence gives it away.
SAID = "the first text is wrong. Check the model"


@pytest.mark.parametrize(
    ("sentence", "kept"),
    [
        (f"Not measured: ValueError: {SAID}", "Not measured: ValueError:"),
        (f"Could not run: the worker ended with status 1: {SAID}", "Could not run: the worker ended with status 1:"),
        (f"Could not run: cannot talk to the server ({SAID}).", "Could not run: cannot talk to the server:"),
        (f"hf refused probe texts, so that was not tested: {SAID}", "hf refused probe texts, so that was not tested:"),
        (f"hf could not run in float32, so no: {SAID}", "hf could not run in float32, so no:"),
        (f"hf has no Spearman score: {SAID}", "hf has no Spearman score:"),
        (f"Right. Prompt logprobs were not checked: {SAID}", "Right. Prompt logprobs were not checked:"),
        (f"Right. Not checked for chat prompts: {SAID}", "Right. Not checked for chat prompts:"),
        (f"It raised in 2 cases, which are not judged: {SAID}", "It raised in 2 cases, which are not judged:"),
        (f"2 of 16 requests failed. HTTP 400 (2): {SAID}.", "2 of 16 requests failed. HTTP 400 (2):"),
        (f"The run ended early: {SAID}.", "The run ended early:"),
        (f'The header is "the "first" text: {SAID}"', "The header is"),
        ("It differs. Initech is wrong. It differs.", "It differs."),
        ("It differs. 合同 is wrong.", "It differs."),
        ("It differs. The server is gpu-7.", "It differs."),
        ("It differs. The server is 10.2.3.4.", "It differs."),
        ("It differs. The text is 4111111111111111.", "It differs."),
    ],
)
def test_outside_text_is_left_out_wherever_it_is_recorded(sentence, kept):
    finding = Finding(
        "hf", "inconclusive", sentence, None, {"new": [sentence]}, [Cause("state", "suspected", sentence, "")]
    )
    public = PublicView(Result("n", findings=[finding], controls=[finding], notes=[sentence])).result
    (finding,) = public.findings
    shown = {
        finding.summary,
        *finding.metrics["new"],
        finding.causes[0].detail,
        public.controls[0].summary,
        *public.notes,
    }
    assert shown == {f"{kept} <left out>"}


@pytest.mark.parametrize("release", ["first", "this"])
@pytest.mark.parametrize("prefix", ["Initech memos: ", "find the first text: ", 'query: "first text" '])
def test_a_recovered_prefix_is_as_private_as_a_typed_one(tmp_path, prefix, release):
    result = load_result(FIXTURES / "embedding_parity.json")
    result.inputs = result.known_inputs() if release == "this" else None
    causes = [Cause("prompt", "confirmed", f'The engine adds the prefix "{prefix}" to the text.', "")]
    metrics = {"smallest_input": {"text": BUNDLED[0], "reference_ids": [101], "engine_ids": [101, 4242]}}
    result.findings = [Finding("s", "defect", "It differs.", metrics=metrics, causes=causes)]
    (tmp_path / "figures").mkdir()
    (tmp_path / result.figures[0]).write_text(prefix if release == "first" else "adds a prefix")
    files = shared(reported(tmp_path, result))
    everything = html.unescape("".join(files.values()) + (tmp_path / "issue.md").read_text())
    assert "The engine adds the prefix <left out> to the text." in everything
    assert [part for part in ("Initech", "first text", "4242") if part in everything] == []
    assert (result.figures[0] in files) == (release == "this")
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


@pytest.mark.parametrize(
    ("error", "public"),
    [
        (
            "record 1, has the token id 91777, and the model has ids from 0 to 511.",
            "record 1, has the token id <left out>, and the model has ids from 0 to 511.",
        ),
        ("line 3 has the logprob -12.5.", "line 3 has the logprob <left out>."),
        ("row 12 holds 4,242 in `score`.", "row 12 holds <left out> in `score`."),
        ("row 12 holds [17, 4242].", "row 12 holds [<left out>]."),
        ('row 12 holds "password", which is no number.', "row 12 holds <left out>, which is no number."),
        ("record 2, has 8,000 tokens, and the model has 512 positions in float32.", None),
        ("31 of 32 rollouts have no logprobs.", None),
    ],
)
def test_a_value_that_an_error_quotes_from_a_file_is_private(tmp_path, error, public):
    findings = [Finding("hf", "not-run", f"Could not run: {error}"), unjudged("st", error)]
    files = shared(reported(tmp_path, Result("rollouts", findings=findings), problems=[error]))
    stored = json.loads(files["rollouts.json"])["findings"]
    assert [finding["summary"].removeprefix("Could not run: ") for finding in stored] == [public or error] * 2
    for issue in (files["issue.md"], (tmp_path / "issue.md").read_text()):
        assert html.unescape(issue).count(public or error) == 3


def test_new_metrics_and_sentences_are_private_by_default():
    secret = {"worst_token": 4242, "prompt_ids": [4242], "worst_tokens": [4242], "by_field": {"initech_score": 1.0}}
    plain = {"tokens": 3008, "by_field": {"logprobs": 2.0}, "p99_ttft_ms": 0.5}
    sentence = "It shows at the token ids 4242 and 17."
    findings = [Finding("a", "defect", sentence, metrics=secret), Finding("b", "defect", "", metrics=plain)]
    hidden, shown = PublicView(Result("n", findings=findings)).result.findings
    assert "4242" not in str(vars(hidden)) and "initech" not in str(vars(hidden)) and shown.metrics == plain


def test_what_was_not_judged_still_needs_attention_in_public(tmp_path):
    findings = [Finding("hf", "rounding", ""), unjudged("hf / trainer", "The file holds no logprobs of the trainer.")]
    result = Result("rollouts", findings=findings, notes=["Look again."], warnings=["Look again."])
    files = shared(reported(tmp_path, result))
    (tmp_path / "again.json").write_text(files["rollouts.json"])
    assert load_result(tmp_path / "again.json").findings[1].is_unjudged
    assert files["issue.md"].startswith("# Not judged: hf / trainer")
    assert "**Not judged:** hf / trainer. The file" in files["issue.md"] and "**Warning:** Look" in files["issue.md"]
    assert 'inconclusive">Not judged</span>' in (tmp_path / "index.html").read_text()


def test_numdrifts_own_sentences_are_shared_whole():
    result = load_result(FIXTURES / "embedding_parity.json")
    details = {"prompt": 'The engine puts "search_query: " in front.', "special-tokens": "The engine omits [SEP]."}
    details["quantization"] = "The engine quantizes activations to uint8."
    result.findings[0].summary += " A server cannot send NaN as JSON. (From a capture.) Cost: 3 rows change."
    result.findings[0].causes = [Cause(name, "confirmed", detail, "") for name, detail in details.items()]
    result.findings[0].metrics["smallest_input"] = {"text": BUNDLED[0], "reference_ids": [1], "engine_ids": None}
    public = PublicView(result).result
    assert (public.findings, public.figures) == (result.findings, result.figures)
    assert public.environment["engines"] == result.environment["engines"]


@pytest.mark.parametrize(
    ("subject", "public"),
    [
        ("vllm:dtype=bf16,env.VLLM_BATCH_INVARIANT=1 (2) / slot", None),
        ('vllm:pooler_config={"pooling_type": "CLS"},prompt="query: "', None),
        ("vLLM 0.10.1.1 (dtype=float32) / logprobs", None),
        ("openai:url=https://gpu7:8443/acme/v1?tenant=x", "openai:url=https://<host>:8443/…/v1"),
        (
            "vllm:env.MASTER_ADDR=gpu7,env.VLLM_HOST_IP=gpu7",
            "vllm:env.MASTER_ADDR=<left out>,env.VLLM_HOST_IP=<left out>",
        ),
        ("vllm:download_dir=acme", "vllm:download_dir=<left out>"),
        ("file:path=clients/acme/v.npy / token ids", "file:path=…/v.npy / token ids"),
        ("st:prompt=Acme / Initech memos: / slot", "st:prompt=<left out> / slot"),
    ],
)
def test_subjects_keep_their_settings_and_lose_their_secrets(subject, public):
    assert public_subject(subject) == (public or subject)


def test_file_names_made_from_a_spec_and_figures_of_the_first_release(tmp_path):
    subject = "openai:url=http://gpu7/initech/v1"
    result = load_result(FIXTURES / "embedding_parity.json")
    result.findings = [Finding(subject, "defect", "", metrics={"repro": "repro/openai-url-http-gpu7-initech.py"})]
    result.environment["engines"] = {subject: {"capture": "captures/openai-url-http-gpu7-initech.safetensors"}}
    (tmp_path / "figures").mkdir()
    (tmp_path / result.figures[0]).write_text("http://<host>/initech/v1")
    everything = str(shared(reported(tmp_path, result)))
    assert "gpu7" not in everything and "initech" not in everything


@pytest.mark.parametrize(
    ("name", "subject", "label", "is_private"),
    [
        ("a", "mine", "mine", False),
        ("a", 'st:prompt="Initech memos: " / slot', "st:prompt=…ch me", True),
        ("a", "mine", 'puts "Initech…', True),
        ("tokens", "mine", "init ##ech", True),
    ],
)
def test_a_figure_that_shows_a_prompt_is_private(tmp_path, name, subject, label, is_private):
    report = Report(tmp_path, "layer_trace")
    report.result.parameters = {"engines": ['st:prompt="Initech memos: "']}
    report.add(Finding(subject, "defect", ""))
    report.show(name, style.Chart(label, "", 0.2))
    assert report.result.private_figures == report.result.figures * is_private and report.result.figures


def test_with_texts_a_servers_words_stay_out_of_captures_and_notebooks(tmp_path):
    capture = load_logprob_capture(FIXTURES / "logprobs-0.32-bfloat16.safetensors")
    capture.unavailable["chat"] = said = "the server answered 400: gpu7 is down"
    save_logprob_capture(tmp_path / "c.safetensors", capture)
    cells = [{"source": "study.verdicts()", "outputs": [{"text": said}]}]
    (tmp_path / "logprob_parity.ipynb").write_text(json.dumps({"cells": cells}))
    findings = [Finding("s", "identical", f"Not checked for chat prompts: {said}")]
    reported(tmp_path, Result("logprob_parity", {}, {"engines": {"s": {"capture": "c.safetensors"}}}, [], findings))
    files = shared(tmp_path, "--include-texts")
    assert "gpu7" not in str(files) and "verdicts" in files["logprob_parity.ipynb"]
    assert capture.texts[0] in files["c.safetensors"]


@pytest.mark.parametrize("release", ["first", "this"])
def test_only_the_run_that_the_page_shows_is_shared(tmp_path, capsys, release):
    def run(notebook, text, name):
        environment = {"run": name} if release == "this" else {}
        return Result(notebook, {"texts": [text]}, environment, findings=[Finding("hf", "rounding", "")])

    reported(tmp_path, run("triage", SECRET_TEXT, "a"))
    reported(tmp_path, run("remedies", "harmless", "b"), problems=["numdrift crashed in triage (KeyError: Initech)."])
    if release == "first":
        (tmp_path / MANIFEST).unlink()
    files = shared(tmp_path, "--include-texts")
    assert files.keys() == {"issue.md", "remedies.json", "texts.jsonl"} and "Initech" not in str(files)
    assert "another run into this folder: triage" in capsys.readouterr().out
    if release == "first":
        return
    assert "crashed in triage" in files["issue.md"]
    Result("remedies", {"texts": [SECRET_TEXT]}, {"run": "interrupted"}).save(tmp_path)
    assert main(["share", str(tmp_path)]) == 2 and "not from the run" in capsys.readouterr().err
    (tmp_path / "index.html").unlink()
    Result("batch_effects", {"texts": ["harmless"]}).save(tmp_path)
    assert "Initech" not in str(shared(tmp_path, "--include-texts"))


def test_issue_md_names_the_inputs_without_folders_or_prompt(tmp_path):
    inputs = Inputs("/data/acme/e5", "", "", "Initech: ", "file", "/data/acme/q.csv", "content", "", 3, 3)
    reported(tmp_path, Result("triage", {"prompt": "Initech: "}, inputs=inputs))
    assert 'Inputs: model …/e5; prompt <left out>; 3 texts from …/q.csv, column "content".' in html.unescape(
        (tmp_path / "issue.md").read_text()
    )


@pytest.mark.parametrize(
    ("cell", "column"), [("Initech", "<left out>"), ("one more text", "<left out>"), ("question",) * 2]
)
def test_a_header_that_may_be_a_text_is_not_shown(cell, column):
    notes = ["Line 1 was taken as the header."]  # in stored results
    assert PublicView(Result("n", notes=notes, inputs=Inputs(column=cell))).result.inputs.column == column


def test_figures_hold_no_host_or_home(someone):
    label = "file:path=/home/ada-lovelace/some/long/folder/name/v.npy at http://inference.corp.example/v1"
    figure = style.Chart(label, label, 1)
    figure.subplots().set(title=label, xlabel=style.shortened(label))
    written = " ".join(text.get_text() for text in style.Picture(figure).figure.findobj(Text))
    assert "v.npy" in written and not any(word[:6] in written for word in PRIVATE)


def test_ordinary_words_survive(someone):
    text = "intfloat/e5-small-v2 on vllm / triton, http://127.0.0.1:8000/v1 and /v1/embeddings, int8/channel/all"
    assert privacy.scrubbed(text) == text


def test_what_does_not_fit_is_left_out_and_named(report, monkeypatch):
    (report / "figures/a.png").write_bytes(Path(FIXTURES / "vllm-0.8.5-float16.safetensors").read_bytes())
    monkeypatch.setattr(sharing, "ROOM", 20_000)
    said = sharing.share(report, None, include_texts=True)
    assert "to stay under 25 MB: figures/a.png" in said and (report / "share-with-texts.zip").stat().st_size < 21_000
    assert SECRET_TEXT in zipfile.ZipFile(report / "share-with-texts.zip").read("texts.jsonl").decode()


def test_a_huge_report_still_fits_a_comment():
    result = load_result(FIXTURES / "embedding_parity.json")
    result.findings = [Finding(f"engine {n}", "defect", "é" * 400) for n in range(2000)]
    issue = issue_text([result], [])
    assert (
        len(issue) <= COMMENT_LIMIT and "Shortened" in issue and issue.count("<details>") == issue.count("</details>")
    )


@pytest.mark.parametrize("name", ["../evil.json", "/tmp/evil.json", "a/../../evil.json"])
def test_a_zip_cannot_write_outside_its_folder(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        archive.writestr("fine.json", "{}")
        archive.writestr(name, "{}")
    with pytest.raises(InputError, match="points outside"):
        unpack(tmp_path / "in.zip", tmp_path / "a" / "out")
    assert [path.name for path in tmp_path.rglob("*")] == ["in.zip"]


def test_a_result_cannot_pull_other_files_into_a_zip(report):
    result = load_result(report / "embedding_parity.json")
    result.figures = ["../../secret.png"]
    result.save(report)
    assert main(["share", str(report)]) == 2 and not (report / "share.zip").exists()


def test_a_zips_parameters_cannot_run_code(tmp_path):
    result = load_result(FIXTURES / "embedding_parity.json")
    result.parameters |= {"trust_remote_code": True, "engines": ["vllm:python=/bin/evil"], "pairs": "/etc/passwd"}
    result.environment["engines"] = {"x,python=evil": {"capture": "c.safetensors"}}
    (tmp_path / "c.safetensors").touch()
    result.save(tmp_path)
    (values,) = replay_parameters(tmp_path, tmp_path / "out", []).values()
    assert not {"trust_remote_code", "pairs"} & values.keys() and [e["kind"] for e in values["engines"]] == ["file"]


def test_a_cut_zip_and_one_without_captures(report, capsys):
    main(["share", str(report)])
    whole = (report / "share.zip").read_bytes()
    (report / "cut.zip").write_bytes(whole[: len(whole) // 2])
    for name, message in (("cut.zip", "not a whole zip"), ("share.zip", "--include-texts")):
        assert main(["run", str(report / name), "--out", str(report / "again")]) == 2
        assert message in capsys.readouterr().err


def test_a_figure_of_two_engines_is_private_if_either_has_a_prompt(tmp_path):
    sides = [{"subject": side, "spec": side} for side in ("st", "hf:prompt=Initech memos")]
    report = Report(tmp_path)
    report.add(Finding("st against hf:prompt=Initech memos", "defect", "", metrics={"sides": sides}))
    report.show("cosine", Figure(label="st differs from hf:prompt=Initech memos"))
    assert "Initech" not in str(shared(tmp_path)) and report.result.private_figures
