"""Rerankers and classifiers, on real engines and with planted faults."""

import json
import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import score_faults
from support import ROOT, SHORT, causes_of, numdrift_run, slow
from tiny_models import SMOLLM

import numdrift as nd
from numdrift.engines.keys import DTYPES
from numdrift.engines.local import served
from numdrift.engines.process import DEFAULT_ENVIRONMENT
from numdrift.engines.spec import parse_spec
from numdrift.report.public import PublicView

pytestmark = pytest.mark.engine
PAIRS = [pair for pair in nd.read_texts(ROOT / "data" / "pairs.jsonl") if len(pair[1]) < 90][:20]
TEMPLATE = "{% for m in messages %}<{{ m.role }}>: {{ m.content }}\n{% endfor %}Relevant?"


@pytest.fixture(scope="module")
def reranker():
    return nd.Lab(score_faults.RERANKER)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return nd.Lab(score_faults.tiny_scorer(folder, "bert", score_faults.RERANKER, num_labels=3))


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        *((kind, score_faults.RERANKER) for kind in ("hf", "st", "vllm")),
        *(slow(kind, score_faults.CLASSIFIER) for kind in ("hf", "st")),  # vLLM cannot load DistilBERT
    ],
)
def test_healthy_engines_in_three_dtypes(kind, model):
    lab, inputs = nd.Lab(model), PAIRS if model == score_faults.RERANKER else SHORT
    for dtype in DTYPES:
        nd.assert_rounding(lab.compare(lab.capture(kind, inputs, dtype=dtype)))


def test_real_vllm_classifies(classifier):
    nd.assert_rounding(classifier.compare(classifier.capture("vllm:dtype=float32", SHORT)))


def diagnosed(lab, inputs, fault, dtype="float32"):
    scores = score_faults.scores(lab.model.source.name, inputs, dtype, fault)
    return lab.diagnose(lab.compare(lab.capture(scores, inputs, dtype=dtype)))


def test_a_negated_head(reranker, tmp_path):
    def negate(model):
        for parameter in model.classifier.parameters():
            parameter.data *= -1

    np.save(tmp_path / "s.npy", score_faults.scores(score_faults.RERANKER, PAIRS, "bfloat16", {"tamper": negate}))
    diagnosis = reranker.diagnose(
        reranker.compare(reranker.capture(f"file:path={tmp_path}/s.npy,dtype=bfloat16", PAIRS))
    )
    finding = diagnosis.finding
    assert (finding.verdict, causes_of(finding)) == ("defect", {"weights": "confirmed"})
    assert finding.causes[0].detail.startswith("The engine negates the logits of its head.")
    assert finding.metrics["best_hits_changed"] == finding.metrics["queries"] and "rank correlation is -" in str(
        diagnosis
    )
    nd.Report(tmp_path).add(diagnosis)
    with pytest.raises(AssertionError, match="has the scores"):
        runpy.run_path(str(next(tmp_path.glob("repro/*.py"))), run_name="__main__")


@pytest.mark.parametrize(
    ("cause", "fault"),
    [
        ("score-activation", {"activations": ["sigmoid"]}),
        ("token-types", {"change_inputs": lambda given: given | {"token_type_ids": None}}),
        ("pair-order", {"prepare": lambda pair: pair[::-1]}),
    ],
)
def test_faults_of_a_reranker(reranker, cause, fault):
    assert causes_of(diagnosed(reranker, PAIRS, fault).finding) == {cause: "confirmed"}


@pytest.mark.parametrize(
    ("causes", "fault"),
    [
        ({"label-order": "confirmed"}, {"afterwards": lambda scores: np.roll(scores, 1, 1)}),
        ({"score-activation": "confirmed"}, {"activations": ["softmax", "softmax"]}),
        slow({}, {"afterwards": lambda scores: scores * np.random.default_rng(0).uniform(0.5, 1, scores.shape)}),
    ],
)
def test_faults_of_a_classifier(classifier, causes, fault):
    finding = diagnosed(classifier, SHORT, fault).finding
    assert (finding.verdict, causes_of(finding)) == ("defect", causes) and "The label changes for" in finding.summary


def test_a_decoder_with_its_template_follows_cross_encoder(models, tmp_path):
    import transformers
    from sentence_transformers import CrossEncoder

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.chat_template = TEMPLATE
    for part in (tokenizer, transformers.AutoModelForCausalLM.from_pretrained(models.generator())):
        part.save_pretrained(tmp_path / "plain")
    CrossEncoder(str(tmp_path / "plain")).save(str(tmp_path / "m"), create_model_card=False)
    lab, model = nd.Lab(tmp_path / "m"), CrossEncoder(str(tmp_path / "m"))
    nd.assert_rounding(lab.compare(lab.capture(model.predict(PAIRS), PAIRS, dtype="float32")))
    nd.assert_rounding(lab.compare(lab.capture("vllm:dtype=float32", PAIRS)))
    model.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    bare = lab.capture(model.predict(PAIRS), PAIRS, dtype="float32")
    assert causes_of(lab.diagnose(lab.compare(bare)).finding) == {"prompt": "confirmed"}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "endings"), [("reranker", ["/v1", "/score", "/v1/rerank"]), ("classifier", ["/v1"])])
def test_a_real_vllm_server(request, tmp_path, name, endings):
    lab, inputs = request.getfixturevalue(name), PAIRS if name == "reranker" else SHORT
    with served(parse_spec("vllm:dtype=float32"), lab.model, tmp_path) as server:
        root = server["url"].removesuffix("/v1")
        for ending in ["", *endings]:
            nd.assert_rounding(lab.compare(lab.capture(f"openai:url={root}{ending}", inputs, dtype="float32")))


@pytest.mark.slow
def test_the_notebooks_take_a_reranker(tmp_path):
    (path := tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"query": q, "document": d}) for q, d in PAIRS[:12]))
    names = ["triage", "batch_effects", "layer_trace", "bisect"]
    options = ["--model", score_faults.RERANKER, "--texts", path, "--engine", "hf:dtype=float32,max_length=24"]
    done = numdrift_run(*names, *options, "-p", "factors", "padding", "-p", "repeats", "2", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stdout + done.stderr
    results = {name: nd.load_result(tmp_path / "out" / f"{name}.json") for name in names}
    assert causes_of(results["triage"].findings[0]) == {"truncation": "confirmed"}
    assert {finding.verdict for finding in results["batch_effects"].findings} <= {"rounding", "identical"}
    assert "max_length" in results["bisect"].findings[0].metrics["cured_by"][0]
    assert all(result.figures and not PublicView(result).unmarked for result in results.values())


@pytest.mark.slow
def test_vllm_drops_the_separator_of_an_empty_document(reranker):
    # Dropping every separator fits the empty documents too, and must not lead the search astray.
    empty = [(query, "") for query in dict.fromkeys(query for query, _ in PAIRS)]
    spaces = [(query, " ") for query, _ in empty]
    capture = reranker.capture("vllm:dtype=float32", PAIRS + empty + spaces)
    assert reranker.compare(capture).failing.tolist() == [document == "" for _, document in PAIRS + empty + spaces]
    saved = reranker.capture(capture.vectors, capture.texts, dtype="float32")
    (cause,) = reranker.diagnose(reranker.compare(saved)).finding.causes
    assert (cause.id, cause.evidence) == ("special-tokens", "confirmed") and "empty document" in cause.detail


@pytest.mark.slow
def test_the_upstream_script_shows_that_without_numdrift():
    script = (ROOT / "upstream/README.md").read_text("utf-8").split("```python")[1].split("```")[0]
    env = {**os.environ, **DEFAULT_ENVIRONMENT, "VLLM_CPU_KVCACHE_SPACE": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=600)
    assert re.search(r"AssertionError: \S+, expected ", done.stderr), done.stderr
