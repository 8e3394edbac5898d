"""What differs between vLLM releases is found by probing."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT

from numdrift.engines.local import spec_for_hooks
from numdrift.engines.spec import parse_spec
from numdrift.experiments import switches
from numdrift.protocol.capture import Capture
from numdrift.records.errors import EngineError
from numdrift.workers.vllm import invariance

OLD, NEW = "entrypoints/openai/api_server.py", "entrypoints/launchers/api_server/entry.py"
RUNNABLE = 'if __name__ == "__main__": pass'


@pytest.mark.parametrize(
    ("files", "command"),
    [
        ({OLD: RUNNABLE, NEW: RUNNABLE}, "-m vllm.entrypoints.openai.api_server"),
        ({OLD: "", NEW: RUNNABLE}, "-m vllm.entrypoints.launchers.api_server.entry"),
        ({}, "-m vllm.entrypoints.cli.main serve"),
    ],
)
def test_the_server_is_started_by_what_the_release_has(tmp_path, files, command):
    for name, text in {"__init__.py": "raise SystemExit('vLLM was imported')", **files}.items():
        (tmp_path / "vllm" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "vllm" / name).write_text(text)
    code = "from numdrift.workers.vllm.server import server_command; print(*server_command()[1:])"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(ROOT)}, text=True
    )
    assert printed.strip() == command


@pytest.mark.parametrize("can_leave", [True, False])
def test_the_v1_runner_is_asked_for_only_where_there_is_one(can_leave):
    settings = {"enforce_eager": True, "enable_prefix_caching": False, "device": "cuda"}
    spec, changes = spec_for_hooks(parse_spec("vllm"), {**settings, "can_leave_v2_runner": can_leave})
    assert ("VLLM_USE_V2_MODEL_RUNNER" in spec.get("env", {}), len(changes)) == (can_leave, can_leave)


@pytest.mark.parametrize(
    ("device", "wanted", "limits", "skipped"),
    [("cpu", [], [1], 2), ("cpu", list(switches.NAMES), [1], 0), ("cuda", [], [1, 32], 0)],
)
def test_which_switches_are_tried_unasked(device, wanted, limits, skipped):
    settings = {"device": device, "dtype": "float32", "max_num_seqs": 256, "enforce_eager": True}
    variants = list(switches.variants(parse_spec("vllm"), settings, wanted, []))
    assert [v.expected["max_num_seqs"] for v in variants if "max_num_seqs" in v.expected] == limits
    assert sum("to have it tried" in variant.skipped for variant in variants) == skipped


def described_llm(answers, **parallel):
    def collective_rpc(method):
        if callable(method) and answers is None:
            raise TypeError("a separate engine core takes no function")
        return answers or [True]

    parallel = SimpleNamespace(**{"distributed_executor_backend": "mp", **parallel})
    engine = SimpleNamespace(vllm_config=SimpleNamespace(parallel_config=parallel))
    return SimpleNamespace(llm_engine=engine, collective_rpc=collective_rpc)


def test_batch_invariance_is_read_in_the_workers(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    extension = invariance.extension_arguments({"worker_extension_cls"}, {})
    assert invariance.is_on_in_workers(described_llm([True, True])) is True
    assert invariance.is_on_in_workers(described_llm([True, False])) is False
    assert invariance.is_on_in_workers(described_llm(None, **extension)) is True
    assert invariance.is_on_in_workers(described_llm(None)) is None
    assert invariance.is_on_in_workers(described_llm([True], distributed_executor_backend="ray")) is None
    assert not invariance.extension_arguments({"worker_extension_cls"}, {"worker_extension_cls": "users.Own"})


def test_a_switch_that_cannot_be_read_back_is_not_said_to_have_no_effect():
    with pytest.raises(EngineError, match="could not be asked"):
        switches.read_back(Capture(np.ones((1, 2)), settings={"batch_invariant": None}), {"batch_invariant": True})


@pytest.mark.parametrize("before", [(False, False), (False, True), (True, True)])
def test_trying_a_gpu_switch_leaves_split_k_as_it_was(before):
    import torch

    from numdrift.workers.kernels.switches import _flipped, _full_value

    matmul, flag = torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"
    original = _full_value(matmul, flag)
    setattr(matmul, flag, before)
    try:
        with _flipped(matmul, flag)[1]:
            assert getattr(matmul, flag) != before[0]
        assert (getattr(matmul, flag), getattr(matmul, f"{flag}_split_k")) == before
    finally:
        setattr(matmul, flag, original)
