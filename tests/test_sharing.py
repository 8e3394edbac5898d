import getpass
import json
import socket
import zipfile
from pathlib import Path

import pytest
from matplotlib.text import Text
from support import FIXTURES

from numdrift import InputError, load_result
from numdrift.cli import main
from numdrift.plots import style
from numdrift.records import privacy
from numdrift.records.results import Cause, Finding
from numdrift.report import pages, sharing
from numdrift.report.archives import unpack
from numdrift.report.replay import replay_parameters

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
    assert (report / "issue.md").read_text().startswith("**Defect**")


def test_figures_hold_no_host_or_home(someone):
    label = "file:path=/home/ada-lovelace/some/long/folder/name/v.npy at http://inference.corp.example/v1"
    figure = style.new_figure(label, label, 1)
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
    issue = pages.issue_text([result], [])
    assert (
        len(issue) <= pages.COMMENT_LIMIT
        and "Shortened" in issue
        and issue.count("<details>") == issue.count("</details>")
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
