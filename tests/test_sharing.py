"""What `numdrift share` puts into a zip, and what a zip from anyone can do."""

import getpass
import json
import os
import socket
import zipfile
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from report_helpers import reported, shared
from servers import scripted
from support import FIXTURES

from numdrift import InputError, load_result
from numdrift.batch.replay import replay_parameters
from numdrift.cli import main
from numdrift.engines.connection import Connection
from numdrift.engines.spec import parse_spec
from numdrift.figures import style
from numdrift.records import privacy
from numdrift.records.captures import load_logprob_capture, save_logprob_capture
from numdrift.records.errors import EngineError
from numdrift.records.results import Cause, Finding, Result
from numdrift.records.sentences import OutsideText, Public, UserText, said_by, say
from numdrift.report import pages, sharing
from numdrift.report.folder import JOURNAL, MANIFEST, unpack
from numdrift.report.issue import COMMENT_LIMIT, issue_text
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


@pytest.fixture(params=["plain", "marked"])
def report(tmp_path, someone, request):
    result = load_result(FIXTURES / "embedding_parity.json")
    subject = "openai:url=https://inference.corp.example:8000/v1"
    result.parameters |= {"texts": [SECRET_TEXT], "engines": [subject], "prompt": "Search our legal memos: "}
    result.parameters |= {"out": "/home/ada-lovelace/my reports/x", "model": "/data/ada-lovelace/models/e5"}
    said = f"inference.corp.example on gpu-box-7 refused sk-0123456789 and {SECRET_TEXT[:30]}…"
    detail = say('It puts "{}" in front.', UserText("Search our legal memos: "))
    if request.param == "marked":
        subject, said = parse_spec(subject).subject, say("The server answered: {}", OutsideText(said))
    causes = [Cause("prompt", "confirmed", detail if request.param == "marked" else str(detail), "")]
    metrics = {"smallest_input": {"text": SECRET_TEXT, "reference_ids": [101, 4242], "engine_ids": None}}
    result.findings = [Finding(subject, "defect", said, metrics=metrics, causes=causes)]
    result.findings += [Finding(f"file:path=/home/ada-lovelace/{name}/v.npy", "rounding", "") for name in "ab"]
    result.inputs = result.known_inputs()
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


def test_a_server_that_echoes_the_texts(tmp_path, monkeypatch, capsys):
    texts, host = ['Kündigung für "Müller"', "the text is too long"], "gpu-7.corp.example.internal:8000 (10.2.3.4)"
    with scripted(lambda request: (400, {"input": request["input"], "at": host}, {})) as (url, _):
        spec = parse_spec(f"openai:url={url}")
        with pytest.raises(EngineError) as failure:
            Connection(spec, "m").post("embeddings", {"input": texts})
    finding = Finding(spec.subject, "not-run", say("Could not run: {}", said_by(failure.value)))
    monkeypatch.chdir(reported(tmp_path, Result("triage", {"texts": "../gone.csv"}, findings=[finding])))
    for flags in ([], ["--include-texts"]):
        files = shared(Path(), *flags)
        assert json.loads(files["triage.json"])["findings"][0]["summary"].startswith(
            "Could not run: the server answered 400: <left out>. If that is about a text"
        )
        everything = "".join(files.values()) + Path("issue.md").read_text()
        assert not any(word in everything for word in ("ndigung", "ller", "too long", "gpu-7", "10.2.3.4"))
        assert "--include-errors adds it" in capsys.readouterr().out
    assert "too long" in shared(Path(), "--include-errors")["issue.md"] and "gpu-7" in Path("index.html").read_text()


def test_with_texts_a_servers_words_stay_out_of_captures_and_notebooks(tmp_path):
    capture = load_logprob_capture(FIXTURES / "logprobs-0.32-bfloat16.safetensors")
    capture.unavailable["chat"] = said = say("the server answered 400: {}", OutsideText("gpu7 is down"))
    save_logprob_capture(tmp_path / "c.safetensors", capture)
    cells = [{"source": "study.verdicts()", "outputs": [{"text": said}]}]
    (tmp_path / "logprob_parity.ipynb").write_text(json.dumps({"cells": cells}))
    findings = [Finding("s", "identical", say("Not checked for chat prompts: {}", said))]
    reported(tmp_path, Result("logprob_parity", {}, {"engines": {"s": {"capture": "c.safetensors"}}}, [], findings))
    files = shared(tmp_path, "--include-texts")
    assert "gpu7" not in str(files) and "verdicts" in files["logprob_parity.ipynb"]
    assert (
        capture.texts[0] in files["c.safetensors"] and "the server answered 400: <left out>" in files["c.safetensors"]
    )


def run_of(notebook, text, run):
    return Result(notebook, {"texts": [text]}, {"run": run}, findings=[Finding("hf", "rounding", "")])


def test_only_the_run_that_the_page_shows_is_shared(tmp_path, capsys):
    reported(tmp_path, run_of("triage", SECRET_TEXT, "a"))
    crash = say("numdrift crashed in triage ({}).", OutsideText("KeyError: Initech"))
    reported(tmp_path, run_of("remedies", "harmless", "b"), problems=[crash])
    files = shared(tmp_path, "--include-texts")
    assert files.keys() == {"issue.md", "remedies.json", "texts.jsonl"} and "Initech" not in str(files)
    assert "crashed in triage" in files["issue.md"]
    assert "another run into this folder: triage" in capsys.readouterr().out
    assert "KeyError: Initech" in shared(tmp_path, "--include-errors")["issue.md"]
    Result("remedies", {"texts": [SECRET_TEXT]}, {"run": "interrupted"}).save(tmp_path)
    assert main(["share", str(tmp_path)]) == 2 and "not from the run" in capsys.readouterr().err
    (tmp_path / "index.html").unlink()
    Result("batch_effects", {"texts": ["harmless"]}).save(tmp_path)
    assert "Initech" not in str(shared(tmp_path, "--include-texts"))


@pytest.mark.parametrize("runs", [("a", "b"), ("", "")])
def test_of_a_folder_without_a_manifest_the_last_run_is_shared(tmp_path, runs):
    os.utime(run_of("triage", SECRET_TEXT, runs[0]).save(tmp_path), (0, 0))
    reported(tmp_path, run_of("remedies", "harmless", runs[1]))
    (tmp_path / MANIFEST).unlink()
    (tmp_path / JOURNAL).write_text("{}")
    files = shared(tmp_path, "--include-texts")
    assert files.keys() == {"issue.md", "remedies.json", "texts.jsonl"} and "Initech" not in str(files)
    assert files["issue.md"].startswith("# The run is incomplete")


@pytest.mark.parametrize("content", ["", "[]", '{"runs": 1}'])
def test_a_damaged_manifest_is_named(tmp_path, capsys, content):
    (reported(tmp_path, run_of("triage", "harmless", "a")) / MANIFEST).write_text(content)
    assert main(["share", str(tmp_path)]) == 2 and f"{MANIFEST} is damaged" in capsys.readouterr().err


def test_shared_errors_still_lose_keys_hosts_and_folders(tmp_path, someone):
    said = OutsideText("gpu-box-7 refused sk-0123456789 in /home/ada-lovelace/x/server.log")
    reported(tmp_path, Result("triage", findings=[Finding("hf", "not-run", say("Could not run: {}", said))]))
    everything = str(shared(tmp_path, "--include-errors"))
    assert "refused <key>" in everything and [word for word in PRIVATE if word in everything] == []


def test_figures_hold_no_host_or_home(tmp_path, someone):
    report = Report(tmp_path)
    specs = ["file:path=/home/ada-lovelace/some/folder/v.npy", "openai:url=http://inference.corp.example/v1"]
    for spec in specs:
        with report.trying(spec):
            raise EngineError("Initech")
    chart = style.Chart(parse_spec(specs[0]).subject, [parse_spec(specs[1]).subject], 1)
    report.show("a", chart)
    written = " ".join(text.get_text() for text in chart.findobj(Text))
    assert "Not run: file:path=…/v.npy and openai" in written and not any(word[:6] in written for word in PRIVATE)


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
    result.findings = [Finding(f"engine {n}", "defect", Public("é" * 400)) for n in range(2000)]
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


@pytest.mark.parametrize(
    ("draw", "is_private"),
    [
        (lambda: style.Chart(say("It differs."), [], 0.2), False),
        (lambda: style.Chart(say("It puts {} in front.", UserText("Initech")), [], 0.2), True),
        (lambda: Figure(label="Initech, as the user has drawn it"), True),
    ],
)
def test_a_figure_that_may_show_a_text_is_private(tmp_path, draw, is_private):
    report = Report(tmp_path)
    report.show("a", draw())
    files = shared(tmp_path)
    assert ("figures/report-a.png" not in files) == is_private and "Initech" not in str(files)
    assert "figures/report-a.png" in shared(tmp_path, "--include-texts")


def test_a_figure_that_no_longer_applies_leaves_the_report(tmp_path):
    report = Report(tmp_path)
    report.show("a", Figure())
    assert report.show("a", style.EmptyChart()) is None and not list(tmp_path.glob("figures/*"))
    assert report.result.figures == report.result.private_figures == []
