"""A repro script must fail on the faulty engine and pass on the fixed one, without numdrift."""

import ast
import subprocess
import sys

import numpy as np
import pytest
from scripted_load import Script, serving
from support import MINILM, ROOT, SHORT, script_of, triaged

from numdrift.engines.wheels import sampler_source
from numdrift.studies.endpoint_profile import EndpointParameters, EndpointProfile
from numdrift.studies.logprob_parity import LogprobParameters, LogprobParity
from numdrift.studies.parity import Parity, ParityParameters
from numdrift.studies.sampler_paths import SamplerParameters, SamplerPaths

pytestmark = pytest.mark.engine
HOSTILE = ['"""\nraise SystemExit(7) #', "'; import os \\", "{{ 7 * 7 }} </script>"]


def source_of(study):
    return script_of(study).read_text()


def fails(source, folder, *arguments, python=sys.executable):
    modules = [
        alias.name for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import) for alias in node.names
    ]
    assert "numdrift" not in modules and "from numdrift" not in source
    (folder / "repro.py").write_text(source)
    done = subprocess.run([python, folder / "repro.py", *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 or "AssertionError: " in done.stderr, done.stderr[-3000:]
    return bool(done.returncode)


def edited(source, old, new):
    assert old in source
    return source.replace(old, new)


def parity(out, texts, engine):
    study = Parity(ParityParameters.checked({"model": MINILM, "texts": texts, "engines": [engine], "out": out}))
    study.measure()
    return study


def test_real_vllm_with_the_wrong_pooling(out, tmp_path):
    source = source_of(parity(out, HOSTILE, "vllm:dtype=float32,pooler_config.pooling_type=CLS"))
    assert fails(source, tmp_path) and not fails(edited(source, "'CLS'", "'MEAN'"), tmp_path)


def test_sentence_transformers_with_a_prefix(out, tmp_path):
    source = source_of(parity(out, SHORT[:3], "st:dtype=float32,prompt=query: "))
    assert fails(source, tmp_path) and not fails(edited(source, "'query: '", "''"), tmp_path)


def test_saved_vectors(out, tmp_path):
    np.save(tmp_path / "v.npy", np.full((3, 384), np.nan))
    assert fails(source_of(parity(out, SHORT[:3], f"file:path={tmp_path / 'v.npy'}")), tmp_path)


def test_the_running_sum_fails_on_0_8_5_and_passes_on_this_release(out, tmp_path, old_vllm):
    source = source_of(triaged(out, "intfloat/e5-small-v2", "", f"vllm:dtype=bfloat16,python={old_vllm}"))
    assert fails(source, tmp_path, python=old_vllm) and not fails(source, tmp_path)


def test_the_kernel_of_0_20_1_fails_and_the_installed_one_passes(out, tmp_path):
    study = SamplerPaths(
        SamplerParameters.checked({"engines": "vllm-kernel:version=0.20.1", "logits": "reported", "out": out})
    )
    study.run()
    source = source_of(study)
    assert fails(source, tmp_path)
    assert not fails(edited(source, str(sampler_source("0.20.1")), "/nowhere"), tmp_path)


def test_a_users_filter(out, tmp_path):
    engine = {"kind": "function", "path": ROOT / "tests" / "user_filters.py", "name": "p_first"}
    study = SamplerPaths(SamplerParameters.checked({"engines": [engine], "logits": "bell", "out": out}))
    study.run()
    source = source_of(study)
    assert fails(source, tmp_path) and not fails(edited(source, "'p_first'", "'right'"), tmp_path)


@pytest.mark.slow
def test_real_vllm_with_processed_logprobs(out, tmp_path, models):
    values = {"engines": "vllm:dtype=float32,logprobs_mode=processed_logprobs", "new_tokens": 2, "samples": 32}
    values |= {"logprob_mode": "raw"}
    study = LogprobParity(LogprobParameters.checked({"model": models.generator(), "out": out, **values}))
    study.measure()
    source = source_of(study)
    assert fails(source, tmp_path) and not fails(edited(source, "processed_logprobs", "raw_logprobs"), tmp_path)


def test_a_server_that_swaps_rows_under_load(out, tmp_path):
    with serving(Script("swap", first=0.01)) as url, serving(Script(first=0.01)) as fixed:
        values = {"model": tmp_path, "url": url, "endpoint": "embeddings", "concurrency": [4], "batch_sizes": [2]}
        study = EndpointProfile(EndpointParameters.checked({**values, "out": out}))
        study.sweep()
        assert fails(source_of(study), tmp_path) and not fails(source_of(study), tmp_path, f"{fixed}/v1")
