"""Causes of a live generator's logprobs, on tiny checkpoints."""

import generator_faults
import pytest
import tiny_checkpoints
import torch
import transformers
from support import MINILM, ROOT, SHORT, causes_of, script_fails, slow

import numdrift as nd
from numdrift import experiments
from numdrift.report.public import PublicView

pytestmark = pytest.mark.engine
PROMPTS = nd.read_texts(ROOT / "data" / "prompts.jsonl")
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
# Loaded by the engine's process alone. Keys lose their last bits in the cache, which prefill does not read.
LOSSY_CACHE = """
import torch, transformers
update = transformers.DynamicCache.update
def lossy(self, keys, *args, **kwargs):
    found = update(self, keys, *args, **kwargs)
    return tuple(x.to(torch.float8_e4m3fn).to(x) for x in found) if keys.shape[2] == 1 else found
transformers.DynamicCache.update = lossy
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    return tiny_checkpoints.save("Llama", tmp_path_factory.mktemp("llama"), **sizes)[0]


def diagnosed(model, engine, **options):
    lab = nd.Lab(model, **options)
    return lab.diagnose(lab.compare(lab.capture(engine, PROMPTS, generation={"new_tokens": 8, "samples": 16})))


def from_values(folder, model, dtype="float32"):
    tokenizer, lab, texts = (
        transformers.AutoTokenizer.from_pretrained(folder),
        nd.Lab(folder),
        [text * 3 for text in PROMPTS],
    )
    values = generator_faults.logprobs(model, tokenizer(texts).input_ids)
    return lab.diagnose(lab.compare(lab.capture(values, texts, dtype=dtype))).finding


def test_real_vllm_with_another_rotary_base(llama, tmp_path):
    result = diagnosed(
        llama, 'vllm:dtype=float32,hf_overrides={"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}'
    )
    finding = result.findings[0]
    assert causes_of(finding) == {"config": "confirmed"} and finding.where == "layers.0.attention.core"
    assert "`rope_theta`: the model says 10000, and it computes with 500" in finding.causes[0].detail
    report = nd.Report(tmp_path)
    report.add(result)
    assert PublicView(report.result).result.findings[0].causes[0].detail == finding.causes[0].detail


@pytest.mark.slow
def test_vllm_0_29_ignores_yarns_attention_factor(llama, tmp_path):
    model = tiny_checkpoints.with_config(llama, tmp_path, rope_parameters=YARN | {"attention_factor": 1.0})
    (cause,) = diagnosed(model, "vllm:version=0.29.0,dtype=float32").findings[0].causes
    assert cause.evidence == "confirmed"
    assert cause.detail.startswith("vLLM ignores `attention_factor`: the model says 1.0, and it computes with 1.14.")
    assert diagnosed(model, "vllm:dtype=float32").verdict == "rounding"


@pytest.mark.slow
def test_vllm_reads_beyond_its_yarn_table(llama, tmp_path):
    """The table has 2 × 64 positions, and the model 256."""
    model = tiny_checkpoints.with_config(llama, tmp_path, rope_parameters=YARN | {"factor": 2.0})
    diagnosis = diagnosed(model, "vllm:dtype=float32")
    finding, tokens = diagnosis.findings[0], diagnosis.tokens
    onsets = tokens[~(tokens["error"] < 1e-3)].groupby("row")["position"].min()
    assert finding.verdict == "defect" and onsets.max() == 129
    # What lies beyond the table varies, and its NaN can reach short sequences too.
    assert ("The first 129 tokens of every sequence are right." in finding.summary) == (onsets.min() == 129)
    assert diagnosed(model, "vllm:dtype=float32,max_model_len=128").verdict == "rounding"


def test_a_late_onset_is_named(tmp_path):
    """Position 16 is the first to see beyond the window, and it predicts position 17."""
    model = tiny_checkpoints.save("Mixtral", tmp_path / "model", sliding_window=16)[0]
    unbounded = tiny_checkpoints.with_config(model, tmp_path / "engine", sliding_window=None)
    finding = from_values(model, generator_faults.load(unbounded, "float32"))
    assert finding.verdict == "defect" and "The first 17 tokens of every sequence are right." in finding.summary


def test_an_ignored_field_is_found_from_values_alone(llama, tmp_path):
    model = tiny_checkpoints.with_config(llama, tmp_path / "a", rope_parameters=YARN | {"attention_factor": 1.0})
    ignoring = tiny_checkpoints.with_config(llama, tmp_path / "b", rope_parameters=YARN)
    (cause,) = from_values(model, generator_faults.load(ignoring, "float32")).causes
    assert (
        cause.evidence == "confirmed" and "ignores `attention_factor`" in cause.detail and "with 1.14" in cause.detail
    )


@pytest.mark.slow
def test_probe_prompts_cross_a_window_that_the_users_do_not_reach(tmp_path):
    model = tiny_checkpoints.save("Mixtral", tmp_path, sliding_window=200)[0]
    engine = tiny_checkpoints.with_config(model, tmp_path / "engine", sliding_window=None)
    (cause,) = diagnosed(model, f"hf:dtype=float32,model={engine}").findings[0].causes
    assert cause.evidence == "confirmed" and "`sliding_window`" in cause.detail
    healthy = from_values(model, generator_faults.load(model, "float32"))
    assert (
        healthy.verdict == "rounding" and "No prompt is longer than the sliding window (200 tokens)" in healthy.summary
    )


@pytest.mark.slow
def test_a_cache_that_only_decoding_reads(llama, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LOSSY_CACHE)
    engine = f"hf:dtype=float32,env.PYTHONPATH={tmp_path}"
    finding = diagnosed(llama, engine).findings[0]
    assert causes_of(finding) == {"kv-cache": "confirmed"} and "Decode is affected" in finding.summary
    lab = nd.Lab(llama)
    trace = experiments.trace_layers(lab, engine, PROMPTS[:4])
    assert (trace.verdict, trace.finding.where, trace.only_in_decode) == ("defect", "layers.0.attention.core", True)
    assert experiments.trace_layers(lab, engine, PROMPTS[:4], new_tokens=0).verdict == "rounding"


def test_a_trace_over_two_ranks(llama, tmp_path):
    engine = "vllm:dtype=float32,tensor_parallel_size=2,env.VLLM_CPU_OMP_THREADS_BIND=nobind"
    model = generator_faults.load(llama, "float32")
    model.model.layers[1].mlp.up_proj.weight.data[-8:] *= 2  # the second rank's share
    model.save_pretrained(tiny_checkpoints.with_config(llama, tmp_path))
    trace = experiments.trace_layers(nd.Lab(llama), f"{engine},model={tmp_path}", PROMPTS[:4])
    assert all(trace.checks.values()) and trace.finding.metrics["stages_out_of_bounds"] == ["layers.1.mlp.up"]
    assert "Only the share of rank 1 " in trace.finding.summary
    assert any("self.gate_up_proj(x)" in line for line in trace.finding.metrics["source_code"])


def test_an_adapter_on_real_engines(llama, tmp_path):
    adapter = tiny_checkpoints.save_adapter(llama, tmp_path, use_rslora=True)
    for engine in ("hf:dtype=float32", "vllm:dtype=bfloat16"):
        assert diagnosed(llama, f"{engine},adapter={adapter}", adapter=adapter).verdict == "rounding"
    report = nd.Report(tmp_path / "out")
    report.add(diagnosed(llama, "hf:dtype=float32", adapter=adapter))
    assert causes_of(report.result.findings[0]) == {"adapter": "confirmed"} and script_fails(report)
    assert (
        experiments.trace_layers(
            nd.Lab(llama, adapter=adapter), f"hf:dtype=float32,adapter={adapter}", PROMPTS[:2]
        ).verdict
        == "rounding"
    )
    with pytest.raises(nd.InputError, match="the reference has none"):
        diagnosed(llama, f"hf:adapter={adapter}")
    with pytest.raises(nd.InputError, match="is an adapter"):
        nd.Lab(adapter)


def test_an_adapter_that_the_reference_cannot_follow_is_refused(llama, tmp_path):
    with pytest.raises(nd.InputError, match="use_dora"):
        nd.Lab(llama, adapter=tiny_checkpoints.save_adapter(llama, tmp_path, use_dora=True))


@pytest.mark.parametrize("scheme", ["fp8", "W4A16", "W8A8"])
def test_a_quantized_checkpoint_is_its_own_reference(llama, tmp_path, scheme):
    """The original weights stand for a kernel that computes something else than the checkpoint says."""
    model = tiny_checkpoints.save_quantized(llama, tmp_path, scheme)
    plain = generator_faults.load(llama, "float32")
    tokenizer, lab = transformers.AutoTokenizer.from_pretrained(llama), nd.Lab(model)

    def judged():
        values = generator_faults.logprobs(plain, tokenizer(PROMPTS).input_ids)
        return lab.compare(lab.capture(values, PROMPTS, dtype="float32"))

    assert lab.reference.quantizes_activations == (scheme != "W4A16") and 1e-3 < judged().tokens["error"].mean() < 0.6
    for layer in plain.model.layers:
        layer.mlp.down_proj.weight.data = layer.mlp.down_proj.weight.roll(1, 1)
    assert judged().verdict == "defect" and "dequantized checkpoint" in judged().finding.summary


@pytest.mark.parametrize("scheme", ["W4A16", slow("W8A8"), slow("FP8_DYNAMIC")])
def test_real_vllm_on_a_quantized_checkpoint(llama, tmp_path, scheme):
    if "avx512" not in torch.backends.cpu.get_cpu_capability().lower() and not torch.cuda.is_available():
        pytest.skip("vLLM's quantized kernels need AVX-512 or a GPU")
    assert (
        diagnosed(tiny_checkpoints.save_quantized(llama, tmp_path, scheme), "vllm:dtype=bfloat16").verdict == "rounding"
    )


def test_experts_that_are_chosen_wrongly_at_a_wide_margin(tmp_path):
    folder = tiny_checkpoints.save("Qwen3-MoE", tmp_path)[0]
    model = generator_faults.load(folder, "bfloat16")
    assert from_values(folder, model, "bfloat16").verdict == "rounding"

    def skip_the_second(_, given, output):
        best = output[0].float().softmax(-1).topk(3)
        weights = best.values[:, ::2]
        return output[0], (weights / weights.sum(-1, keepdim=True)).to(given[0]), best.indices[:, ::2]

    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(skip_the_second)
    finding = from_values(folder, model, "bfloat16")
    assert finding.verdict == "defect" and list(causes_of(finding)) == ["routing"]


def test_a_recurrent_state_that_is_lost_between_chunks(tmp_path):
    folder = tiny_checkpoints.save("Granite 4 (Mamba 2)", tmp_path)[0]
    model = generator_faults.load(folder, "float32")
    mixer = model.model.layers[0].mamba
    whole = mixer.forward
    mixer.forward = lambda hidden_states, **_: torch.cat([whole(part) for part in hidden_states.split(16, 1)], 1)
    assert causes_of(from_values(folder, model)) == {"state": "confirmed"}


@pytest.mark.slow
def test_an_encoders_config_field_is_fitted():
    from sentence_transformers import SentenceTransformer

    vectors = SentenceTransformer(MINILM, config_kwargs={"layer_norm_eps": 1e-5}, device="cpu").encode(SHORT)
    lab = nd.Lab(MINILM)
    (cause,) = lab.diagnose(lab.compare(lab.capture(vectors, SHORT, dtype="float32"))).finding.causes
    assert (cause.id, cause.evidence) == ("config", "confirmed")
    assert "computes as if `layer_norm_eps` were about 1e-5, where the model says 1e-12" in cause.detail


def test_triage_of_a_generator_says_first_what_it_judges(llama):
    lab = nd.Lab(llama, "embeddings")
    summary = lab.diagnose(
        lab.compare(lab.capture(lab.reference.truth(PROMPTS), PROMPTS, dtype="float32"))
    ).finding.summary
    assert summary.startswith("This model is a generator") and "`logprob_parity`" in summary
