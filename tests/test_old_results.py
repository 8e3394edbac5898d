"""A result of format 1 holds only prose. It opens whole, and its public form has just its structured fields."""

import html
import zipfile
from dataclasses import replace

import pytest
from report_helpers import reported, shared
from support import FIXTURES

from numdrift import load_capture, load_result
from numdrift.batch.replay import replay_parameters
from numdrift.causes.catalogue import CATALOGUE
from numdrift.records.results import Cause, Finding, Result
from numdrift.records.sentences import LEFT_OUT, say
from numdrift.report.public import PublicView
from numdrift.report.report import Report


@pytest.fixture
def old():
    return load_result(FIXTURES / "embedding_parity.json")


def test_its_issue_gives_the_numbers_the_cause_and_the_remedy(tmp_path, old):
    old.findings[0].causes = [Cause("pooling", "confirmed", "It pools as Initech does.", "Ask Initech.")]
    old.notes = ["Initech is slow."]
    reported(tmp_path, old)
    issue = html.unescape(shared(tmp_path)["issue.md"])
    assert (
        "**Actual:** Measured: 90× the bfloat16 rounding error, largest error 1.1, lowest cosine 0.44. 90 of 100 texts"
        " differ by more than rounding explains. 39 of 100 nearest neighbours change." in issue
    )
    assert "**Cause (confirmed): `pooling`.** Another pooling." in issue and CATALOGUE["pooling"].remedy in issue
    assert "Initech" not in issue and LEFT_OUT not in issue and "from an earlier release" in issue
    assert "python=…/vllm-0.8.5" in issue
    assert "It pools as Initech does." in (tmp_path / "index.html").read_text()


def test_its_structured_fields_are_shared_whole(old):
    public = PublicView(old).result
    assert [replace(finding, summary="") for finding in public.findings] == [
        replace(finding, summary="") for finding in old.findings
    ]
    assert public.figures == old.figures and public.environment["engines"] == old.environment["engines"]


@pytest.mark.parametrize(
    ("part", "metrics", "shown"),
    [
        ("triton", {}, "triton"),
        ("batch size", {}, "batch size"),
        ("logprob mode", {"question": "logprob mode"}, "logprob mode"),
        ("embeddings, concurrency 8, batch 2", {"max_concurrency": 8, "batch_size": 2}, "concurrency 8, batch 2"),
        ("delete all user accounts", {}, LEFT_OUT),
    ],
)
def test_what_was_checked_is_shown_if_it_is_known(part, metrics, shown):
    result = Result("n", findings=[Finding(f"vllm / {part}", "defect", "", metrics=metrics)])
    assert PublicView(result).result.findings[0].subject == f"vllm / {shown}"


def test_a_doubt_about_the_reference_is_not_lost(old):
    old.findings[0].metrics["warning"] = "Initech ships code of its own."
    assert "The model's own code was not run" in PublicView(old).result.findings[0].summary


@pytest.mark.parametrize("is_first_release", [True, False])
def test_the_first_release_drew_a_recovered_prefix(old, is_first_release):
    old.inputs = None if is_first_release else old.known_inputs()
    old.findings[0].causes = [Cause("prompt", "confirmed", 'The engine adds the prefix "Initech: ".', "")]
    public = PublicView(old).result
    assert public.figures == ([] if is_first_release else old.figures) and "Initech" not in str(public.as_dict())


def test_file_names_made_from_a_spec_and_figures_of_the_first_release(tmp_path):
    subject = "openai:url=http://gpu7/initech/v1"
    result = load_result(FIXTURES / "embedding_parity.json")
    result.findings = [Finding(subject, "defect", "", metrics={"repro": "repro/openai-url-http-gpu7-initech.py"})]
    result.environment["engines"] = {subject: {"capture": "captures/openai-url-http-gpu7-initech.safetensors"}}
    (tmp_path / "figures").mkdir()
    (tmp_path / result.figures[0]).write_text("http://<host>/initech/v1")
    everything = str(shared(reported(tmp_path, result)))
    assert "gpu7" not in everything and "initech" not in everything


def test_an_old_folder_can_be_added_to(tmp_path):
    with zipfile.ZipFile(FIXTURES / "share-with-texts.zip") as archive:
        archive.extractall(tmp_path)
    stored = (tmp_path / "embedding_parity.json").read_bytes()
    Report(tmp_path, "mine").add(Finding(say("st"), "rounding", say("It is within rounding error.")))
    files = shared(tmp_path, "--include-texts")
    assert {"embedding_parity.json", "mine.json"} <= files.keys() and "One text." in files["texts.jsonl"]
    assert "It is within rounding error." in files["issue.md"] and "Measured: " in files["issue.md"]
    assert (tmp_path / "embedding_parity.json").read_bytes() == stored


@pytest.mark.parametrize("name", ["reranker-folder.zip", "reranker-shared.zip"])
def test_a_rerankers_report_opens_and_is_shared_and_replayed(tmp_path, name):
    """Earlier releases wrote both, and joined each query to its document in one string."""
    folder = tmp_path / "report"
    with zipfile.ZipFile(FIXTURES / name) as archive:
        archive.extractall(folder)
    (finding,) = load_result(folder / "reranker.json").findings
    query, document = finding.metrics["smallest_input"]["text"]
    assert query == "Why does ice float on water?" and document.startswith("Ice is less dense")

    public = shared(folder)
    assert "6 of 6" in public["issue.md"] and document not in str(public)
    with_texts = shared(folder, "--include-texts")
    assert document in with_texts["issue.md"] and "repro.py" in with_texts

    for number, source in enumerate([FIXTURES / name, folder, folder / "out.zip"]):
        (values,) = replay_parameters(source, tmp_path / str(number), []).values()
        (engine,) = values["engines"]
        capture = load_capture(engine["path"])
        assert engine["label"] == finding.subject and capture.vectors.shape == (6, 1)
        assert capture.texts[4] == (query, document)
