"""What triage adds to a live engine's own inputs, where the engine does not take it. The servers are emulated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from servers import scripted
from support import MINILM, SHORT, causes_of
from tiny_models import SIZES, SMOLLM

import numdrift as nd
from numdrift.engines.bench import Bench
from numdrift.protocol import devices
from numdrift.records.errors import EngineError

pytestmark = pytest.mark.engine
PAIRS = list(zip(SHORT[:2] * 2, SHORT[2:6]))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    """A Lab whose model declares no activation, and a function for its logits."""
    torch.manual_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("reranker"), transformers.AutoTokenizer.from_pretrained(MINILM)
    config = transformers.BertConfig(num_labels=1, initializer_range=0.1, **SIZES)
    config.sbert_ce_default_activation_function = "torch.nn.modules.linear.Identity"
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    @torch.no_grad()
    def logits(query, documents):
        return model(**tokenizer([query] * len(documents), documents, padding=True, return_tensors="pt")).logits[:, 0]

    return nd.Lab(folder), logits


def ranked(scores):
    return sorted(({"index": index, "score": float(score)} for index, score in enumerate(scores)), key=str)


def by_part(result):
    return {finding.subject.partition(" / ")[2]: finding for finding in result.findings}


@pytest.mark.parametrize(("status", "passes"), [(400, True), (500, False)])
def test_a_reranker_may_decline_empty_probes_but_not_fail_on_them(reranker, status, passes):
    lab, logits = reranker

    def as_sglang(request):
        if seen[-1]["path"] != "/v1/rerank":
            return 404, "", {}
        if not all(text.strip() for text in [request["query"], *request["documents"]]):
            return status, "Each document must be a non-empty string", {}
        return ranked(logits(request["query"], request["documents"]))

    with scripted(as_sglang) as (url, seen):
        comparison = lab.compare(lab.capture(f"openai:url={url},dtype=float32,retries=0", PAIRS, probes=True))
        diagnosis = lab.diagnose(comparison)
        first = lab.capture("hf:dtype=float32", PAIRS, probes=True)
        assert lab.compare(first, against=f"openai:url={url},dtype=float32,retries=0").between.verdict == "rounding"
    for result in (comparison, diagnosis):
        found = by_part(result)
        assert {part: finding.verdict for part, finding in found.items()} == {"": "rounding", "empty probes": "not-run"}
        assert found["empty probes"].is_unjudged != passes and (result.finding.verdict == "rounding") == passes
        assert "non-empty string" in found["empty probes"].summary and "long one" not in found["empty probes"].summary
        assert len(result.texts) == len(result.vectors) == len(result.errors) > len(result.table) == len(PAIRS)


def test_no_engine_has_to_take_probes_beyond_the_models_limit(reranker):
    lab, logits = nd.Lab(reranker[0].model.source.name, truncate=True), reranker[1]

    def as_llama_cpp(request):
        try:
            return ranked(logits(request["query"], request["documents"]))
        except RuntimeError:
            return 500, "input is too large to process", {}

    with scripted(as_llama_cpp) as (url, _):
        comparison = lab.compare(lab.capture(f"openai:url={url},dtype=float32,retries=0", PAIRS, probes=True))
    assert list(by_part(comparison)) == ["", "over-long probes"] and comparison.finding.verdict == "rounding"
    assert comparison.lengths.max() > 256  # the long probes that fit were judged


def test_a_refusal_of_the_users_own_inputs_is_the_error(reranker):
    advised = pytest.raises(EngineError, match=r"422: `inputs` cannot be empty\. If that is about a text")
    with scripted(lambda _: (422, "`inputs` cannot be empty", {})) as (url, _), advised:
        reranker[0].capture(f"openai:url={url}", PAIRS, probes=True)


def test_teis_sigmoid_is_turned_off_for_a_model_without_an_activation(reranker):
    lab, logits = reranker

    def as_tei(request):
        scores = logits(request["query"], request["texts"])
        return ranked(scores if request.get("raw_scores") else scores.sigmoid())

    with scripted(as_tei) as (url, _):
        assert lab.compare(lab.capture(f"openai:url={url},dtype=float32", PAIRS)).verdict == "rounding"


def test_a_probability_above_1_is_a_defect_in_a_quantized_engine_too(reranker, tmp_path):
    shutil.copytree(reranker[0].model.source.name, tmp_path / "m")
    config = json.loads((tmp_path / "m" / "config.json").read_text())
    del config["sbert_ce_default_activation_function"]
    (tmp_path / "m" / "config.json").write_text(json.dumps(config))
    lab = nd.Lab(tmp_path / "m")
    finding = lab.compare(lab.capture(np.array([0.5, 0.4, 1.2, 0.3]), PAIRS, dtype="int8")).finding
    assert finding.verdict == "defect" and "outside 0 to 1 for 1 of 4" in finding.summary


def test_a_quantized_dtype_counts_as_stated(models):
    lab = nd.Lab(models.embedder("bert"))
    summary = lab.compare(
        lab.capture(lab.reference.truth(SHORT).astype(np.float32), SHORT, dtype="int8")
    ).finding.summary
    assert "int8 has no rounding error that" in summary and "No dtype" not in summary


def test_a_float32_run_that_fails_keeps_the_engine_from_passing(models, monkeypatch):
    lab, capture = nd.Lab(models.embedder("bert")), Bench.capture

    def only_half(bench, spec, *arguments, **options):
        if spec.get("dtype") == "float32":
            raise EngineError("planted failure")
        return capture(bench, spec, *arguments, **options)

    monkeypatch.setattr(Bench, "capture", only_half)
    comparison = lab.compare(lab.capture("hf:dtype=bfloat16", SHORT[:3], probes=True))
    failed = lab.diagnose(comparison).finding
    assert failed.is_unjudged and failed.subject.endswith("/ float32") and "planted failure" in failed.summary
    monkeypatch.setattr(devices, "fits", lambda *_: False)
    too_large = lab.diagnose(comparison)
    assert too_large.verdict == "rounding" and "does not fit" in by_part(too_large)["float32"].summary


def test_a_fault_under_the_floor_of_experts_is_found_in_float32(tmp_path):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    sizes = {**SIZES, "vocab_size": len(tokenizer), "num_key_value_heads": 1, "max_position_embeddings": 512}
    config = transformers.MixtralConfig(num_local_experts=4, initializer_range=0.1, **sizes)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "m")
    tokenizer.save_pretrained(tmp_path / "m")
    path = Path(shutil.copytree(tmp_path / "m", tmp_path / "planted"), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rms_norm_eps": 3e-5}))
    lab, generation = nd.Lab(tmp_path / "m"), {"new_tokens": 4, "samples": 16}
    comparison = lab.compare(lab.capture(f"hf:dtype=bfloat16,model={path.parent}", SHORT[:6], generation=generation))
    diagnosis = lab.diagnose(comparison)
    assert (comparison.verdict, diagnosis.verdict) == ("rounding", "defect")
    assert diagnosis.finding.subject.endswith("/ float32") and "confirmed" in causes_of(diagnosis.finding).values()
    assert diagnosis.evidence_for(diagnosis.finding).precision == "float32"
