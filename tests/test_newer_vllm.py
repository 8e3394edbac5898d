"""A vLLM release that has no CPU build: its Python code, on the installed CPU build's compiled kernels.

Its Triton kernels run under the interpreter. This shows that numdrift fits that release's interfaces and its model
runner. It says nothing about the release's numbers on a GPU.
"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import ROOT, SHORT, by_subject, causes_of, triaged

from numdrift.engines.vllm_server import served
from numdrift.engines.wheels import unpack_wheel
from numdrift.inputs.model import read_model
from numdrift.records.spec import parse_spec
from numdrift.studies.gemm_kernels import GemmKernels, GemmKernelsParameters
from numdrift.studies.layer_trace import LayerTrace, LayerTraceParameters
from numdrift.studies.logprob_parity import LogprobParameters, LogprobParity
from numdrift.studies.parity import Parity, ParityParameters
from numdrift.studies.sampler_paths import SamplerParameters, SamplerPaths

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


def verdicts(study):
    assert {engine["versions"]["vllm"] for engine in study.result.environment["engines"].values()} == {VERSION}
    return {finding.verdict for finding in study.result.findings}


def test_embeddings_with_a_text_that_is_cut(out, models, engine):
    given = {"model": models.embedder("bert"), "texts": [*SHORT, "word " * 600], "truncate": True}
    study = Parity(ParityParameters.checked({**given, "engines": [engine], "out": out}))
    study.measure()
    assert verdicts(study) == {"rounding"}


def test_the_server(out, models, engine):
    model = models.embedder("bert")
    with served(parse_spec(engine), read_model(model), Path(out) / "logs") as server:
        client = f"openai:url={server['url']},dtype=float32"
        study = Parity(ParityParameters.checked({"model": model, "texts": SHORT, "engines": [client], "out": out}))
        study.measure()
    assert server["environment"]["versions"]["vllm"] == VERSION and study.result.findings[0].verdict == "rounding"


def test_another_pooling_is_named(out, models, engine):
    study = triaged(out, models.embedder("bert"), SHORT, {**engine, "pooler_config": {"pooling_type": "CLS"}})
    assert verdicts(study) == {"defect"} and causes_of(study.result.findings[0])["pooling"] == "confirmed"


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_hooks_follow_the_runner(out, models, engine, family):
    model = models.embedder(family) if family == "bert" else models.generator()
    chunked = {} if family == "bert" else {"max_num_batched_tokens": 32, "max_num_seqs": 4}
    given = {"model": model, "texts": SHORT, "engines": [{**engine, **chunked}], "out": out}
    trace = LayerTrace(LayerTraceParameters.checked(given))
    trace.trace()
    assert verdicts(trace) == {"rounding"} and all(trace.traces[0].checks.values())
    assert trace.traces[0].capture.settings["offsets_from"] == "model runner"


def test_gemm_kernels(out, models, engine):
    given = {"model": models.embedder("bert"), "texts": SHORT, "engines": [engine], "out": out}
    study = GemmKernels(GemmKernelsParameters.checked(given))
    study.survey()
    assert verdicts(study) <= HEALTHY


def test_logprobs(out, models, engine):
    given = {"model": models.generator(), "texts": SHORT[:2], "new_tokens": 4, "samples": 16}
    study = LogprobParity(LogprobParameters.checked({**given, "engines": [engine], "out": out}))
    study.measure()
    assert verdicts(study) <= HEALTHY and len(study.result.findings) == 6


def test_sampler_paths(out, engine):
    study = SamplerPaths(SamplerParameters.checked({"engines": [engine], "logits": "reported", "out": out}))
    study.run()
    findings = by_subject(study.result.findings)
    ran = ("pytorch", "cpu", "triton", "triton small-batch", "gumbel", "sampled tokens")
    assert {findings[f"newer / {name}"].verdict for name in ran} <= HEALTHY and "not-run" in verdicts(study)
