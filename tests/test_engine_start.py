"""What numdrift sets so that vLLM can start, on described machines, and what it says when vLLM cannot."""

from dataclasses import replace

import pytest
from test_devices import LLAMA_8B, card, machine  # noqa: F401

from numdrift.engines.local import served
from numdrift.engines.process import reason_in
from numdrift.engines.spec import parse_spec
from numdrift.inputs.model import model_size, read_model
from numdrift.protocol import devices
from numdrift.protocol.devices import GB
from numdrift.records.errors import EngineError

MIXTURE_30B = model_size(
    {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_hidden_layers": 48, "head_dim": 128}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 151936, "max_position_embeddings": 262144}
)
SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"


@pytest.fixture
def describe(machine, monkeypatch):  # noqa: F811
    monkeypatch.delenv("VLLM_CPU_KVCACHE_SPACE", raising=False)
    return machine


def context(size, device="cuda", longest=None, **options):
    return devices.vllm_defaults(device, size, options, ["kv_cache_memory_bytes"], longest)[0].get("max_model_len")


def test_the_context_is_lowered_only_where_it_cannot_fit(describe):
    describe(card())
    assert context(MIXTURE_30B) == 131072 and context(MIXTURE_30B, gpu_memory_utilization=0.8) == 32768
    assert context(MIXTURE_30B, longest=8192) == 8192
    assert context(LLAMA_8B) is None and context(MIXTURE_30B, max_model_len=262144) is None
    describe(card(0), card(1))
    assert context(MIXTURE_30B, tensor_parallel_size=2) is None
    describe(card(free=0, total=0))
    assert context(MIXTURE_30B) is None


def test_on_a_cpu_the_cache_shrinks_with_the_context(describe, monkeypatch):
    monkeypatch.setattr(devices, "memory_limit", lambda: 32 * GB)
    long = replace(LLAMA_8B, cache_values=16 * LLAMA_8B.cache_values, positions=131072)
    arguments, _ = devices.vllm_defaults("cpu", long, {}, ["kv_cache_memory_bytes"])
    assert (arguments["max_model_len"], arguments["kv_cache_memory_bytes"]) == (8192, 4 * GB)
    assert context(LLAMA_8B, "cpu") is None and context(long, "cpu", kv_cache_memory_bytes=GB) is None


def test_whether_float32_fits(describe):
    assert devices.fits([card()], LLAMA_8B, {"dtype": "float32"})
    assert not devices.fits([card()], MIXTURE_30B, {"dtype": "float32"})
    assert devices.fits([card(0), card(1)], MIXTURE_30B, {"dtype": "float32", "tensor_parallel_size": 2})


def test_without_nvcc_flashinfers_sampler_is_turned_off_and_that_is_recorded(describe, monkeypatch, tmp_path):
    def recorded(device="cuda"):
        return devices.as_recorded(*devices.vllm_defaults(device, LLAMA_8B, {}, ())).get(f"env.{SAMPLER}")

    describe(card())
    for name in (SAMPLER, "FLASHINFER_NVCC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert recorded() == "0" and recorded("cpu") is None
    monkeypatch.setenv(SAMPLER, "1")
    assert recorded() is None
    monkeypatch.delenv(SAMPLER)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch(0o755)
    assert recorded() is None


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        (
            "(EngineCore pid=7) ERROR [core.py:1] ValueError: No room for the KV cache.\n(APIServer pid=5) Traceback\n"
            "(APIServer pid=5) RuntimeError: Engine core initialization failed. See root cause above.\nleaked\n",
            "ValueError: No room for the KV cache.",
        ),
        (
            "(APIServer pid=5) pydantic.ValidationError: 1 error\n(APIServer pid=5)   Value error, too long\n",
            "ValidationError: 1 error Value error, too long",
        ),
        ("usage: serve\nserve: error: unrecognized arguments: --x\n", "error: unrecognized arguments: --x"),
        ("loading\nIllegal instruction\n", "Illegal instruction"),
    ],
)
def test_the_reason_in_a_log(output, reason):
    assert reason_in(output) == reason


@pytest.mark.engine
@pytest.mark.slow
def test_a_real_server_that_dies_at_the_start_gives_its_reason(models, tmp_path):
    spec, model = parse_spec("vllm:max_model_len=100000"), read_model(models.generator())
    with pytest.raises(EngineError, match="greater than the derived max_model_len"), served(spec, model, tmp_path):
        pass
