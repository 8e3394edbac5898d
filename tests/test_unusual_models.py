"""Verdicts on models whose code or config holds something unusual."""

import generator_faults
import pytest
import tiny_checkpoints
import transformers
from support import ROOT, SHORT, causes_of, slow

import numdrift as nd

pytestmark = pytest.mark.engine
PROMPTS = nd.read_texts(ROOT / "data" / "prompts.jsonl")
FALCON_H1, FALCON = "Falcon-H1 (Mamba 2)", "Falcon (ALiBi)"
VLLM = "vllm:dtype=float32,enable_prefix_caching=false"


def diagnosed(folder, engine):
    """`engine` is a spec, or the folder of a model that plain transformers runs."""
    lab = nd.Lab(folder)
    if engine == VLLM:
        capture = lab.capture(engine, PROMPTS, generation={"new_tokens": 8, "samples": 32})
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(engine)
        values = generator_faults.logprobs(model, transformers.AutoTokenizer.from_pretrained(folder)(PROMPTS).input_ids)
        capture = lab.capture(values, PROMPTS, dtype="float32")
    return lab.diagnose(lab.compare(capture))


@pytest.mark.parametrize(("name", "engine"), [(FALCON_H1, None), slow(FALCON_H1, VLLM), slow(FALCON, VLLM)])
def test_a_healthy_engine_passes(tmp_path, name, engine):
    folder = tiny_checkpoints.save(name, tmp_path)[1]
    result = diagnosed(folder, engine or folder)
    assert result.verdict == "rounding", str(result)


@pytest.mark.parametrize("engine", [None, slow(VLLM)])
def test_a_gate_before_the_norm_is_confirmed_although_the_config_holds_an_infinity(tmp_path, engine):
    gate_first = tiny_checkpoints.save(FALCON_H1, tmp_path)[1]
    folder = tiny_checkpoints.with_config(gate_first, tmp_path / "norm_first", mamba_norm_before_gate=True)
    finding = diagnosed(folder, engine or gate_first).finding
    assert causes_of(finding) == {"config": "confirmed"} and "mamba_norm_before_gate" in finding.causes[0].detail


def test_transformers_own_cast_to_bfloat16_is_named(tmp_path):
    folder = tiny_checkpoints.save(FALCON, tmp_path)[1]
    finding = diagnosed(folder, folder).finding
    assert causes_of(finding) == {"precision": "confirmed"} and "build_alibi_tensor" in finding.causes[0].detail


def test_against_a_stock_class_in_place_of_the_models_own_nothing_is_proved(tmp_path):
    stock = tiny_checkpoints.save("Llama", tmp_path)[1]
    folder = tiny_checkpoints.with_config(stock, tmp_path / "own", auto_map={"AutoModelForCausalLM": "own.Model"})
    other = tiny_checkpoints.with_config(stock, tmp_path / "other", hidden_act="relu")
    same, different = (diagnosed(folder, engine).finding for engine in (stock, other))
    assert (same.verdict, different.verdict) == ("inconclusive", "inconclusive")
    assert "trust_remote_code" in same.summary and "confirmed" not in causes_of(different).values()


def test_an_embedder_with_code_of_its_own_does_not_pass_against_the_stock_class(tmp_path):
    stock = tiny_checkpoints.save("XLM-RoBERTa", tmp_path)[1]
    lab = nd.Lab(tiny_checkpoints.with_config(stock, tmp_path / "own", auto_map={"AutoModel": "own.Model"}))
    for factor in (1, 2):
        result = lab.compare(lab.capture(factor * lab.reference.vectors(SHORT, "float32"), SHORT, dtype="float32"))
        assert (result.verdict, result.finding.verdict) == ("inconclusive", "inconclusive")
    assert lab.diagnose(result).verdict == "inconclusive"


@pytest.mark.parametrize("output", ["logprobs", "embeddings"])
def test_a_text_with_the_placeholder_of_an_image_is_refused(tmp_path, output):
    folder, tokenizer = tiny_checkpoints.save("Gemma 3 with vision", tmp_path)[1], tiny_checkpoints.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    tokenizer.save_pretrained(folder)
    folder = tiny_checkpoints.with_config(folder, tmp_path / "model", image_token_index=len(tokenizer) - 1)
    with pytest.raises(nd.InputError, match=r"placeholder for an image.*rows, from 0: 1\)"):
        nd.Lab(folder, output).capture("hf", ["A text.", "What is in <image>?"])
