"""The GPU's branches, on described cards. Only `test_the_device_checks_pass[cuda]` needs a real one."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from support import ROOT, SHORT, causes_of, triaged

from numdrift import InputError
from numdrift.cli import main
from numdrift.engines import pool, reference
from numdrift.engines.kinds import engine_named
from numdrift.engines.process import WorkerProcess
from numdrift.experiments import doctor
from numdrift.inputs.model import model_size
from numdrift.measure.logprobs import logprob_limits
from numdrift.protocol import devices
from numdrift.protocol.devices import GB, Card

LLAMA_8B = model_size(
    {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
)


def card(index=0, free=80, total=80, name="H100", driver="580.65.06"):
    return Card(str(index), f"GPU-{index}abc", name, driver, int(total * GB), int(free * GB))


@pytest.fixture
def machine(monkeypatch):
    def describe(*cards):
        monkeypatch.setattr(devices, "installed_cards", lambda: list(cards))

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "_cuda_of_driver", int)
    reference._place.cache_clear()
    yield describe
    reference._place.cache_clear()


def share(options=None):
    arguments, _ = devices.vllm_defaults("cuda", LLAMA_8B, options or {}, known=())
    return arguments.get("gpu_memory_utilization")


def test_nvidia_smis_listing_is_read(tmp_path, monkeypatch):
    rows = "0, GPU-0abc, H100, 580.65.06, 81920, 40960\n1, GPU-1abc, GB10, 580.65.06, [N/A], [N/A]"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{rows}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert devices.installed_cards() == [card(free=40), card(1, 0, 0, "GB10")]


@pytest.mark.parametrize(("visible", "indices"), [("1,0", "10"), ("GPU-1a", "1"), ("", ""), ("0,7,1", "0"), ("-1", "")])
def test_visible_cards(machine, visible, indices):
    machine(card(0), card(1))
    assert "".join(found.index for found in devices.cards({"CUDA_VISIBLE_DEVICES": visible})) == indices


def test_a_models_size_is_known_before_its_weights():
    assert LLAMA_8B.weights == pytest.approx(8.03e9, rel=0.01)


@pytest.mark.parametrize("free", [80, 40])
def test_vllm_asks_for_what_a_second_tenant_leaves_and_keeps_room_for_the_reference(machine, free):
    machine(card(free=free))
    assert LLAMA_8B.engine_bytes(None) <= share() * 80 * GB <= free * GB - LLAMA_8B.reference_bytes()


def test_where_only_one_fits_vllm_gets_all_that_is_free(machine):
    machine(card(free=20, total=20))
    assert share() == devices.VLLM_SHARE and share({"gpu_memory_utilization": 0.5}) is None


def test_with_two_cards_the_reference_takes_the_one_that_engines_leave(machine):
    machine(card(0), card(1), card(2, name="T400", free=2, total=2))
    assert reference._place(LLAMA_8B, "") == (card(1), "")
    assert devices.engine_cards(devices.cards(), {}) == [card(0)]
    assert devices.engine_cards(devices.cards(), {"tensor_parallel_size": 2}) == [card(0), card(1)]
    assert [reference._place(LLAMA_8B, wanted)[0] for wanted in ("cuda:0", "cpu")] == [card(0), None]
    with pytest.raises(InputError, match="cannot be `cuda:5` here"):
        reference._place(LLAMA_8B, "cuda:5")


@pytest.mark.parametrize(("found", "reason"), [(card(free=3), "GB free"), (card(driver="550.54"), "580 or later")])
def test_the_reference_falls_back_to_the_cpu_and_says_why(machine, found, reason):
    machine(found)
    place, why = reference._place(LLAMA_8B, "")
    assert place is None and reason in why


@pytest.mark.parametrize(
    ("kind", "variables", "granted"),
    [
        ("vllm", {}, "tf32-attention"),
        ("vllm", {"TRITON_F32_DEFAULT": "ieee"}, None),
        ("vllm", {"VLLM_FLOAT32_MATMUL_PRECISION": "high"}, "tf32"),
        ("hf", {}, None),
    ],
)
def test_tf32_is_granted_only_where_the_engine_uses_it(monkeypatch, kind, variables, granted):
    monkeypatch.setattr(devices.os, "environ", variables)
    assert engine_named(kind).tf32_precision({"device": "cuda", **devices.vllm_arithmetic("cuda")}) == granted
    assert engine_named(kind).tf32_precision({"device": "cpu", **devices.vllm_arithmetic("cpu")}) is None


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize("both_fit", [True, False])
def test_a_triage_on_one_card_starts_each_worker_once(machine, monkeypatch, models, tmp_path, both_fit):
    """Real workers, computing on the CPU. Each that holds a model takes 4 GB of the described card."""
    model, starts, together = models.embedder("bert"), Counter(), set()
    pool.close()

    def holders():
        return sum(worker.has_room for worker in pool._warm)

    class Watched(WorkerProcess):
        def __init__(self, module, *rest):
            starts[module] += 1
            super().__init__(module, *rest)

        def call(self, op, /, **arguments):
            together.add(holders())
            return super().call(op, **arguments)

    monkeypatch.setattr(pool, "WorkerProcess", Watched)
    monkeypatch.setattr(devices, "installed_cards", lambda: [card(free=(80 if both_fit else 4.5) - 4 * holders())])
    try:
        (finding,) = triaged(tmp_path, model, SHORT, "hf:dtype=bfloat16,pooling=cls").result.findings
    finally:
        pool.close()
    assert causes_of(finding) == {"pooling": "confirmed"}
    assert starts == {"huggingface.reference": 1, "huggingface.engine": 1} and max(together) == 1 + both_fit


def test_the_doctor_names_an_old_driver_a_full_card_and_missing_tools(machine, monkeypatch):
    machine(replace(card(driver="550.54"), free=GB))
    checks = {check.subject: check for check in doctor.machine_checks()}
    assert (checks["driver"].state, checks["GPU 0"].state) == ("FAILED", "warning")
    monkeypatch.setattr(doctor.shutil, "which", lambda name, path: name != "ninja")
    tools = doctor.tools_check(doctor.sys.executable)
    assert tools.state == "warning" and "ninja (for FlashInfer's sampler)" in tools.detail


@pytest.mark.engine
@pytest.mark.slow
def test_the_doctor_passes_a_healthy_engine_and_fails_a_faulty_one(capsys):
    status = main(["doctor", "--engine", "vllm", "--engine", "hf:pooling=mean,label=faulty"])
    block = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert status == 1 and block[0] == block[-1] == "```"
    assert "ok vllm, planted prefix defect, prompt confirmed" in block
    starts = ("ok vllm, healthy rounding", "FAILED faulty, healthy defect")
    assert all(any(line.startswith(start) for line in block) for start in starts)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_ratios_recorded_from_healthy_transformers_on_an_h200_are_rounding(dtype):
    recorded = json.loads((ROOT / "tests/fixtures/gpu-checks-h200.json").read_text("utf-8"))
    assert max(ratios[dtype] for ratios in recorded["architectures"].values()) <= logprob_limits(dtype).rounding


@pytest.mark.engine
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_device_checks_pass(tmp_path, device):
    import gpu_checks
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    gpu_checks.main(tmp_path, device)
    assert (tmp_path / "gpu_checks.json").exists()
