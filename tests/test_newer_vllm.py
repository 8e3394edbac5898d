"""A vLLM release that has no CPU build: its Python code, on the installed CPU build's compiled kernels.

Its Triton kernels run under the interpreter. This shows that numdrift fits that release's interfaces and its model
runner. It says nothing about the release's numbers on a GPU.
"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import ROOT, SHORT, by_subject, causes_of, logprob_parity, parity, sampled, surveyed, traced, triaged

from numdrift.engines.local import served
from numdrift.engines.spec import parse_spec
from numdrift.engines.wheels import unpack_wheel
from numdrift.inputs.model import read_model

VERSION = os.environ.get("NUMDRIFT_TEST_NEW_VLLM")
HEALTHY = {"identical", "rounding"}
# The interpreter's `tl.range` yields plain numbers, on which the top-k/top-p kernel fails.
RANGE_OF_TENSORS = f"""
import runpy
import triton.language as _language
tl = runpy.run_path({str(ROOT / "numdrift/workers/sampling/triton_kernel.py")!r})["_InterpretedLanguage"]()
"""
pytestmark = [pytest.mark.engine, pytest.mark.skipif(not VERSION, reason="set NUMDRIFT_TEST_NEW_VLLM to a release")]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    unpack_wheel(VERSION, site)
    for library in site.rglob("*.so"):
        library.unlink()
    for library in Path(find_spec("vllm").origin).parent.glob("*.so"):
        (site / "vllm" / library.name).symlink_to(library)
    with (site / "vllm/v1/sample/ops/topk_topp_triton.py").open("a") as kernel:
        kernel.write(RANGE_OF_TENSORS)
    # With no visible GPU, vLLM takes Triton without a driver for granted.
    env = {"PYTHONPATH": str(site), "VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    return {"kind": "vllm", "label": "newer", "python": sys.executable, "dtype": "float32", "env": env}


def verdicts(run):
    assert {engine["versions"]["vllm"] for engine in run.result.environment["engines"].values()} == {VERSION}
    return {finding.verdict for finding in run.result.findings}


def test_embeddings_with_a_text_that_is_cut(out, models, engine):
    run = parity(out, models.embedder("bert"), [*SHORT, "word " * 600], engine, truncate=True)
    assert verdicts(run) == {"rounding"}


def test_the_server(out, models, engine):
    model = models.embedder("bert")
    with served(parse_spec(engine), read_model(model), Path(out) / "logs") as server:
        client = f"openai:url={server['url']},dtype=float32"
        run = parity(out, model, SHORT, client)
    assert server["environment"]["versions"]["vllm"] == VERSION and run.result.findings[0].verdict == "rounding"


def test_another_pooling_is_named(out, models, engine):
    run = triaged(out, models.embedder("bert"), SHORT, {**engine, "pooler_config": {"pooling_type": "CLS"}})
    assert verdicts(run) == {"defect"} and causes_of(run.result.findings[0])["pooling"] == "confirmed"


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_hooks_follow_the_runner(out, models, engine, family):
    model = models.embedder(family) if family == "bert" else models.generator()
    chunked = {} if family == "bert" else {"max_num_batched_tokens": 32, "max_num_seqs": 4}
    run = traced(out, model, SHORT, {**engine, **chunked})
    assert verdicts(run) == {"rounding"} and all(run.measured[0].checks.values())
    assert run.measured[0].capture.settings["offsets_from"] == "model runner"


def test_gemm_kernels(out, models, engine):
    run = surveyed(out, models.embedder("bert"), SHORT, engine, most_rows=512)
    assert verdicts(run) <= HEALTHY


def test_logprobs(out, models, engine):
    run = logprob_parity(out, models.generator(), engine, texts=SHORT[:2], new_tokens=4, samples=16)
    assert verdicts(run) <= HEALTHY and len(run.result.findings) == 6


def test_sampler_paths(out, engine):
    run = sampled(out, ["reported"], engine)
    findings = by_subject(run.result.findings)
    ran = ("pytorch", "cpu", "triton", "triton small-batch", "gumbel", "sampled tokens")
    assert {findings[f"newer / {name}"].verdict for name in ran} <= HEALTHY and "not-run" in verdicts(run)
