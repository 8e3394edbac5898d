"""Sampler paths of a made-up vLLM that is shaped like the releases with only the V2 runner."""

import subprocess
import sys

import pytest
from support import ROOT, by_subject, sampled, script_of

FILTERS = (ROOT / "tests" / "user_filters.py").read_text()
OPS, KERNEL, GUMBEL = (
    "v1/sample/ops/topk_topp_sampler.py",
    "v1/sample/ops/topk_topp_triton.py",
    "v1/worker/gpu/sample/gumbel.py",
)
DRAW = """
import torch

def gumbel_sample(logits, requests, temperature, seed, pos, apply_temperature, is_drafting):
    return (logits - torch.empty(logits.shape).exponential_().log()).argmax(1)
"""
RELEASE = {
    "__init__.py": "",
    "envs.py": "VLLM_USE_FLASHINFER_SAMPLER: bool = True",
    "platforms.py": "class current_platform:\n    import_kernels = lambda: None",
    OPS: f"""{FILTERS}
HAS_TRITON, apply_top_k_top_p_pytorch = False, right

def apply_top_k_top_p(logits, k, p, has_topp_only_rows=True):
    if HAS_TRITON:
        return apply_top_k_top_p_triton(logits, k, p, has_topp_only_rows=has_topp_only_rows)
    return apply_top_k_top_p_pytorch(logits, k, p)
""",
    KERNEL: f"""{FILTERS}
def apply_top_k_top_p_triton(logits, k, p, has_topp_only_rows=True):
    return right(logits, k, p if has_topp_only_rows else None)
""",
    GUMBEL: DRAW,
}


def write_release(site, changes):
    for name, text in {**RELEASE, **changes}.items():
        (site / "vllm" / name).parent.mkdir(parents=True, exist_ok=True)
        (site / "vllm" / name).write_text(text)


def measured(site, changes):
    write_release(site, changes)
    engine = {"kind": "vllm", "label": "new", "python": sys.executable, "env": {"PYTHONPATH": str(site)}}
    run = sampled(site / "out", ["reported"], engine)
    return run, {name.removeprefix("new / "): found for name, found in by_subject(run.result.findings).items()}


def verdicts(findings):
    return {name: finding.verdict for name, finding in findings.items()}


@pytest.mark.engine
def test_a_release_without_the_v1_sampler(tmp_path):
    run, findings = measured(tmp_path, {})
    assert verdicts(findings) == {
        "pytorch": "identical",
        "triton": "identical",
        "gumbel": "rounding",
        "sampled tokens": "rounding",
        "flashinfer": "not-run",
    }
    assert all(words in findings["sampled tokens"].summary for words in ("chained by numdrift", "only large faults"))
    on_a_gpu, here = run.result.notes
    assert (
        "uses FlashInfer by default. Otherwise it uses the path `triton`." in on_a_gpu
        and "uses the path `pytorch`." in here
    )


@pytest.mark.engine
def test_each_path_fails_alone(tmp_path):
    broken = {KERNEL: "from vllm.future import helper", GUMBEL: DRAW.replace("(logits - ", "(logits.flip(1) - ")}
    run, findings = measured(tmp_path, {**broken, "envs.py": ""})
    assert verdicts(findings) == {
        "pytorch": "identical",
        "triton": "not-run",
        "gumbel": "defect",
        "sampled tokens": "not-run",
        "flashinfer": "not-run",
    }
    assert "helper from vllm.future" in findings["triton"].summary
    assert any("unless it samples with FlashInfer" in note for note in run.result.notes)

    def script():
        command = [sys.executable, script_of(run.report), tmp_path / "vllm"]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    assert "AssertionError: it draws a token that the settings rule out" in script().stderr
    write_release(tmp_path, {})
    assert script().returncode == 0
