"""A defect's whole script, and the one in issue.md, must fail on the engine and pass once it is fixed."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from aiohttp import web
from safetensors.numpy import load_file, save_file
from scripted_load import Script, serving
from support import BUNDLED, MINILM, ROOT, SHORT

from numdrift import Lab, Report, load_result
from numdrift.engines.local import served
from numdrift.engines.process import DEFAULT_ENVIRONMENT
from numdrift.engines.spec import parse_spec
from numdrift.experiments.endpoint_profile import load_server
from numdrift.experiments.layer_trace import trace_layers
from numdrift.experiments.sampler_paths import run_sampler
from numdrift.inputs.model import read_model
from numdrift.records.files import cache_folder
from numdrift.records.public_names import file_name
from numdrift.report.issue import issue_text
from numdrift.report.repro import script_for
from numdrift.samplers.grid import build_grid

pytestmark = pytest.mark.engine
slow = pytest.mark.slow
AWKWARD = ['"""\nraise SystemExit(7) #', "'; import os \\", "{{ 7 * 7 }} </script>"]
FEW_TOKENS = {"new_tokens": 4, "samples": 64}


@dataclass
class Scripts:
    whole: str
    inline: str

    def edited(self, old, new):
        assert old in self.whole and old in self.inline
        return Scripts(self.whole.replace(old, new), self.inline.replace(old, new))

    def with_paths(self, *paths):
        """issue.md leaves folders out, so its reader has to put in their own."""
        inline = self.inline
        for path in map(str, paths):
            assert path not in inline
            inline = inline.replace(repr(file_name(path)), repr(path))
        return Scripts(self.whole, inline)


def scripts_of(value, finding=None):
    finding = finding or value.finding
    assert finding.verdict == "defect"
    with tempfile.TemporaryDirectory() as folder:
        Report(folder).add(value)
        result = load_result(Path(folder, "report.json"))
        result.findings = [stored for stored in result.findings if stored.subject == finding.subject]
        (inline,) = re.findall(r"```python\n(.*?)```", issue_text([result], []), re.DOTALL)
        return Scripts(Path(folder, result.findings[0].metrics["repro"]).read_text(), inline)


@pytest.fixture
def fails(tmp_path):
    def run(source, *arguments, python=None):
        """Only vLLM and Triton need a process of their own, which costs a start of torch."""
        assert not re.search(r"(import|from) numdrift", source)
        path = tmp_path / "script.py"
        path.write_text(source)
        if re.search("import (vllm|triton)", source):
            command, env = [python or sys.executable, path, *arguments], os.environ | DEFAULT_ENVIRONMENT
            done = subprocess.run(command, capture_output=True, text=True, timeout=900, env=env)
            assert done.returncode == 0 or "AssertionError: " in done.stderr, done.stderr[-3000:]
            return bool(done.returncode)
        with mock.patch("sys.argv", [path.name, *arguments]):
            try:
                runpy.run_path(str(path), run_name="__main__")
            except AssertionError:
                return True
        return False

    return run


@pytest.fixture
def check(fails):
    def both_ways(scripts, fault, fix):
        fixed = scripts.edited(str(fault), str(fix))
        assert fails(scripts.whole) and fails(scripts.inline)
        assert not fails(fixed.whole) and not fails(fixed.inline)

    return both_ways


def compared(model, engine, texts, logprob_mode="", **options):
    lab = Lab(model, logprob_mode=logprob_mode, truncate=True)
    return lab.compare(lab.capture(engine, texts, **options))


def copy_with(model, folder, name, **changes):
    shutil.copytree(model, folder)
    (folder / name).write_text(json.dumps(json.loads(Path(model, name).read_text()) | changes))
    return folder


def test_real_vllm_with_the_wrong_pooling(fails):
    scripts = scripts_of(compared(MINILM, "vllm:dtype=float32,pooler_config.pooling_type=CLS", AWKWARD))
    assert len(scripts.inline.splitlines()) < 50 and "SystemExit" not in scripts.inline
    assert fails(scripts.inline) and not fails(scripts.edited("'CLS'", "'MEAN'").whole)


@slow
def test_real_vllm_with_a_short_length_limit(check):
    """Only long texts are wrong, so the script in issue.md keeps the batch, with stand-ins."""
    scripts = scripts_of(compared(MINILM, "vllm:dtype=float32,max_model_len=64", BUNDLED[:40]))
    assert "LENGTHS" in scripts.inline
    check(scripts.edited("max_length=64", "max_length=llm.llm_engine.model_config.max_model_len"), "len=64", "len=256")


def test_transformers_with_the_wrong_pooling(check):
    scripts = scripts_of(compared(MINILM, "hf:dtype=float32,pooling=cls", SHORT))
    assert sum(repr(text) in scripts.inline for text in SHORT) == 1  # bundled texts are public, and one is enough
    check(scripts, "states[0]", "states.mean(0)")


def test_sentence_transformers_with_a_prefix(check):
    check(scripts_of(compared(MINILM, "st:dtype=float32,prompt=query: ", SHORT[:3])), "'query: '", "''")


def test_a_defect_of_long_texts_keeps_its_batch_and_no_private_text(check):
    texts = [*SHORT, "The merger with Initech closes in May. " * 9]
    scripts = scripts_of(compared(MINILM, "hf:dtype=float32,max_length=40", texts))
    assert "LENGTHS" in scripts.inline and "Initech" not in scripts.inline
    check(scripts, "max_length=40", "max_length=256")


def test_saved_vectors_get_a_script_and_an_array_gets_none(tmp_path, fails):
    vectors = np.full((3, 384), np.nan)
    np.save(tmp_path / "v.npy", vectors)
    assert fails(scripts_of(compared(MINILM, tmp_path / "v.npy", SHORT[:3])).whole)
    comparison = compared(MINILM, vectors, SHORT[:3])
    assert comparison.verdict == "defect" and script_for(comparison, comparison.finding) is None


@pytest.mark.parametrize("is_diagnosed", [True, False])
def test_the_running_sum_fails_on_0_8_5_and_passes_on_this_release(fails, old_vllm, is_diagnosed):
    lab = Lab("intfloat/e5-small-v2", truncate=True)
    comparison = lab.compare(lab.capture(f"vllm:dtype=bfloat16,python={old_vllm}", BUNDLED[:60]))
    scripts = scripts_of(lab.diagnose(comparison) if is_diagnosed else comparison)
    for source in (scripts.whole, scripts.inline):
        assert fails(source, python=old_vllm) and not fails(source)


@pytest.mark.parametrize(
    ("kind", "family"), [("hf", "bert"), *(pytest.param("vllm", family, marks=slow) for family in ("bert", "llama"))]
)
def test_a_defect_that_only_a_trace_finds(tmp_path, models, check, kind, family):
    """One stage's output is 10% too large, and too small a part of the vector for that to show in bfloat16."""
    source = models.embedder(family) if family == "bert" else models.bare(family)
    model, faulty = (shutil.copytree(source, tmp_path / name) for name in ("model", "faulty"))
    weights = load_file(model / "model.safetensors")
    ends = ("1.attention.output.dense.weight", "1.self_attn.o_proj.weight")
    name = next(name for name in weights if name.endswith(ends))
    for folder, scale in ((model, 0.01), (faulty, 0.011)):
        save_file({**weights, name: weights[name] * scale}, folder / "model.safetensors", {"format": "pt"})
    trace = trace_layers(Lab(model), f"{kind}:dtype=bfloat16,model={faulty}", SHORT[:4])
    assert trace.finding.where == "layers.1.attention.out" and trace.comparison.verdict == "rounding"
    scripts = scripts_of(trace).with_paths(model, faulty)
    assert "STAGE = 'layers.1.attention.out'" in scripts.inline
    check(scripts, faulty, model)


@slow
def test_the_kernel_of_0_20_1_fails_and_the_installed_one_passes(fails):
    run = run_sampler("vllm-kernel:version=0.20.1", build_grid(["reported"], 0))
    scripts = scripts_of(run)
    assert "import apply_top_k_top_p_triton\n" in scripts.inline and len(scripts.inline.splitlines()) < 40
    assert fails(scripts.whole)
    assert not fails(scripts.whole.replace(str(cache_folder() / "kernels" / "0.20.1"), "/nowhere"))


def test_a_users_filter(check):
    path = ROOT / "tests" / "user_filters.py"
    run = run_sampler({"kind": "function", "path": path, "name": "p_first"}, build_grid(["bell"], 0))
    check(scripts_of(run).with_paths(path), "'p_first'", "'right'")


@pytest.mark.parametrize("kind", ["hf", pytest.param("vllm", marks=slow)])
def test_a_generator_with_another_network(tmp_path, models, check, kind):
    model = models.generator()
    faulty = copy_with(model, tmp_path / "faulty", "config.json", rms_norm_eps=0.01)
    comparison = compared(model, f"{kind}:dtype=float32,model={faulty}", SHORT[:6], generation=FEW_TOKENS)
    for question in ("logprobs", "greedy text"):
        check(scripts_of(comparison, comparison.answer(question)).with_paths(model, faulty), faulty, model)


@pytest.mark.parametrize("kind", ["hf", pytest.param("vllm", marks=slow)])
def test_another_chat_template(tmp_path, models, check, kind):
    model = models.generator()
    faulty = shutil.copytree(model, tmp_path / "faulty")
    (faulty / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    comparison = compared(model, f"{kind}:dtype=float32,model={faulty}", SHORT[:2], generation=FEW_TOKENS)
    check(scripts_of(comparison, comparison.answer("token ids")).with_paths(model, faulty), faulty, model)


@slow
def test_real_vllm_with_processed_logprobs(models, check):
    engine = "vllm:dtype=float32,logprobs_mode=processed_logprobs"
    comparison = compared(models.generator(), engine, SHORT[:4], "raw", generation=FEW_TOKENS)
    check(scripts_of(comparison).with_paths(models.generator()), "processed_logprobs", "raw_logprobs")


@slow
def test_a_real_server_that_adds_a_filter(tmp_path, models, fails):
    model = str(copy_with(models.generator(), tmp_path / "model", "generation_config.json", top_k=3, do_sample=True))
    with served(parse_spec("vllm:dtype=float32"), read_model(model), tmp_path) as server:
        engine = f"openai:url={server['url']},dtype=float32,served_model={server['served_model']}"
        comparison = compared(models.generator(), engine, SHORT[:4], generation={"new_tokens": 8})
        scripts = scripts_of(comparison, comparison.answer("unstated settings")).with_paths(models.generator(), model)
        assert fails(scripts.whole) and fails(scripts.inline)
        stated = scripts.edited("{'temperature': ", "{'top_k': -1, 'temperature': ")
        assert not fails(stated.whole) and not fails(stated.inline)


class Unstreamed(Script):
    """Also answers a script, which asks for logprobs without a stream."""

    async def generate(self, request, body, prompt, fault, crowded):
        if "stream" in body:
            return await super().generate(request, body, prompt, fault, crowded)
        top, length = {prompt: -0.01, "other": -6.0}, body["max_tokens"]
        listed = [{"token": token, "logprob": logprob} for token, logprob in top.items()]
        shown = {"tokens": [prompt] * length, "token_logprobs": [-0.01] * length, "top_logprobs": [top] * length}
        if "messages" in body:
            shown = {"content": [{**listed[0], "top_logprobs": listed}] * length}
        return web.json_response({"choices": [{"logprobs": shown}]})


@pytest.mark.parametrize("endpoint", ["embeddings", "completions", "chat"])
def test_a_server_that_swaps_answers_under_load(tmp_path, fails, endpoint):
    with serving(Unstreamed("swap", first=0.01)) as url, serving(Unstreamed(first=0.01)) as fixed:
        settings = {"endpoint": endpoint, "concurrency": [4], "batch_sizes": [2]}
        (run,) = load_server(f"openai:url={url}", str(tmp_path), SHORT, settings, tmp_path)
        scripts = scripts_of(run)
        for source in (scripts.whole, scripts.inline):
            assert fails(source) and not fails(source, f"{fixed}/v1")
