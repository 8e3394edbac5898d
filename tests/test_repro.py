"""A repro script must fail on the faulty engine and pass on the fixed one, without numdrift."""

import ast
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scripted_load import Script, serving
from support import MINILM, ROOT, SHORT, script_of, triaged

from numdrift.records.files import cache_folder
from numdrift.report.issue import issue_text
from numdrift.studies.endpoint_profile import EndpointParameters, EndpointProfile
from numdrift.studies.layer_trace import LayerTrace, LayerTraceParameters
from numdrift.studies.logprob_parity import LogprobParameters, LogprobParity
from numdrift.studies.parity import Parity, ParityParameters
from numdrift.studies.sampler_paths import SamplerParameters, SamplerPaths

pytestmark = pytest.mark.engine
HOSTILE = ['"""\nraise SystemExit(7) #', "'; import os \\", "{{ 7 * 7 }} </script>"]


def source_of(study):
    return script_of(study).read_text()


def inline_of(study):
    (source,) = re.findall(r"```python\n(.*?)```", issue_text([study.result], []), re.DOTALL)[:1]
    return source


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
    study = parity(out, HOSTILE, "vllm:dtype=float32,pooler_config.pooling_type=CLS")
    inline = inline_of(study)
    assert len(inline.splitlines()) < 50 and "SystemExit" not in inline
    assert fails(inline, tmp_path) and not fails(edited(source_of(study), "'CLS'", "'MEAN'"), tmp_path)


def test_transformers_with_the_wrong_pooling(out, tmp_path):
    inline = inline_of(parity(out, SHORT, "hf:dtype=float32,pooling=cls"))
    assert any(repr(text) in inline for text in SHORT)  # bundled texts are public
    assert fails(inline, tmp_path) and not fails(edited(inline, "states[0]", "states.mean(0)"), tmp_path)


@pytest.mark.parametrize(
    ("kind", "family"),
    [("hf", "bert"), *(pytest.param("vllm", family, marks=pytest.mark.slow) for family in ("bert", "llama"))],
)
def test_a_defect_that_only_a_trace_finds(out, tmp_path, models, kind, family):
    """One layer's output is 5% too large, and too small a part of the vector for that to show in bfloat16."""
    model = models.embedder(family) if family == "bert" else models.bare(family)
    faulty = shutil.copytree(model, tmp_path / "faulty")
    weights = load_file(faulty / "model.safetensors")
    name = next(
        name for name in weights if name.endswith(("1.attention.output.dense.weight", "1.self_attn.o_proj.weight"))
    )
    save_file({**weights, name: weights[name] * 1.05}, faulty / "model.safetensors", {"format": "pt"})
    values = {"model": model, "texts": SHORT[:4], "engines": f"{kind}:dtype=bfloat16,model={faulty}", "out": out}
    study = LayerTrace(LayerTraceParameters.checked(values))
    study.trace()
    (finding,) = study.result.findings
    assert finding.where == "layers.1.attention.out" and (finding.metrics["end_to_end_ratio"] < 3 or family == "llama")
    source = source_of(study)
    assert fails(source, tmp_path) and not fails(edited(source, str(faulty), model), tmp_path)
    assert "layers.1.attention.out" in inline_of(study) and str(tmp_path) not in inline_of(study)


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
    assert not fails(edited(source, str(cache_folder() / "kernels" / "0.20.1"), "/nowhere"), tmp_path)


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
