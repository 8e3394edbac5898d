"""`nd.record`: written where numdrift is not, and judged where the model has not run."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import FIXTURES, ROOT

import numdrift as nd
from numdrift import experiments

pytestmark = pytest.mark.engine
IDS = list(range(20, 60, 3))
MANUAL = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tracing.md").read_text(), re.DOTALL)
TRAINER = """
import sys
import torch, transformers
sys.modules["numdrift"] = None
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).train()
def louder(module, args, output):
    return output * 1.05
model.model.layers[1].mlp.register_forward_hook(louder)
ids = torch.tensor([[0] * 4 + list(range(20, 60, 3)), list(range(30, 48))])
batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids}
batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
"""


@pytest.fixture(scope="module")
def folder(models):
    return models.bare("llama")


@pytest.fixture(scope="module")
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def judged(folder, path):
    return experiments.trace_layers(nd.Lab(folder), f"file:path={path}").finding


def snippet(part):
    return next(code for code in MANUAL if part in code)


def test_a_trainers_fault_is_placed_from_a_process_without_numdrift(folder, tmp_path):
    shutil.copy(ROOT / "numdrift/workers/tracing/recorder.py", tmp_path)
    (tmp_path / "train.py").write_text(TRAINER + snippet("backward") + "assert model.lm_head.weight.grad.any()")
    subprocess.run([sys.executable, "train.py", folder], cwd=tmp_path, check=True)
    finding = judged(folder, tmp_path / "trace.safetensors")
    assert (finding.verdict, finding.where) == ("defect", "layers.1.output"), finding
    assert "train.py:7" in finding.metrics["source"] and [cause.id for cause in finding.causes] == ["scale"]


def test_the_hook_for_sglang_ends_its_record_inside_a_pass(folder, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "recorder", sys.modules[nd.record.__module__])
    exec(snippet("def start"), hook := {})
    with model.register_forward_hook(hook["start"]({"ids": IDS})):
        model(torch.tensor([[5, 6, 7]]))  # a server warms up
        model(torch.tensor([IDS]))
    assert judged(folder, tmp_path / "trace.safetensors").verdict == "rounding"


def test_generation_through_a_cache_passes(folder, model, tmp_path):
    prompt, settings = torch.tensor([IDS]), {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    with nd.record(tmp_path / "t.safetensors", model.generate(prompt, **settings)):
        model.generate(prompt, **settings)
    finding = judged(folder, tmp_path / "t.safetensors")
    assert finding.verdict == "rounding" and "covers" not in finding.summary, finding


def test_a_record_keeps_to_its_size_and_says_what_it_covers(folder, model, tmp_path):
    ids = torch.arange(100) % 50 + 10
    with nd.record(path := tmp_path / "t.safetensors", ids, megabytes=0.5):
        model(ids[None])
    assert path.stat().st_size < 0.7 * 2**20
    finding = judged(folder, path)
    assert finding.verdict == "rounding" and "of 100 tokens" in finding.summary, finding


def test_the_record_of_another_model_does_not_pass(models, model, tmp_path):
    with nd.record(path := tmp_path / "t.safetensors", IDS):
        model(torch.tensor([IDS]))
    assert judged(models.bare("gpt2"), path).verdict in ("defect", "inconclusive")


def test_other_weights_are_suspected_as_such(folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for weight in model.parameters():
        weight.data += 0.01 * weight.data.std() * torch.randn_like(weight)
    with nd.record(path := tmp_path / "t.safetensors", IDS):
        model(torch.tensor([IDS]))
    assert "another checkpoint" in judged(folder, path).causes[0].detail


def test_padding_and_a_cut_file_are_named(folder, model, tmp_path):
    padded = IDS + [nd.Lab(folder).reference.facts["pad_id"]] * 2
    with nd.record(path := tmp_path / "t.safetensors", padded):
        model(torch.tensor([padded]))
    with pytest.raises(nd.InputError, match="hold padding"):
        judged(folder, path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(nd.InputError, match="damaged or cut short"):
        judged(folder, path)


@pytest.mark.parametrize(
    ("name", "ids", "message"),
    [("t", [IDS, IDS], "one sequence"), ("t", [], "one sequence"), ("no/t", IDS, "folder"), ("t", IDS, "No PyTorch")],
)
def test_what_cannot_be_recorded_is_refused(tmp_path, name, ids, message):
    with pytest.raises(ValueError, match=message), nd.record(tmp_path / name, ids):
        pass
    assert not list(tmp_path.iterdir())


def test_a_record_of_a_newer_format_is_refused(folder, model, tmp_path):
    with nd.record(path := tmp_path / "t.safetensors", IDS):
        model(torch.tensor([IDS]))
    facts = json.loads(safe_open(path, "pt").metadata()["numdrift_record"]) | {"format": 2}
    save_file(load_file(path), newer := tmp_path / "newer.safetensors", {"numdrift_record": json.dumps(facts)})
    with pytest.raises(nd.InputError, match="Upgrade numdrift"):
        judged(folder, newer)


def test_a_record_that_ends_before_its_tokens_does_not_pass(folder, model, tmp_path):
    with nd.record(path := tmp_path / "t.safetensors", IDS):
        model(torch.tensor([IDS[:9] + [7] * 5]))
    finding = judged(folder, path)
    assert finding.verdict == "inconclusive" and "only the first 9 of 14 tokens" in finding.summary, finding


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_head_of_a_long_text_is_judged_on_its_last_token(folder, tmp_path, is_wrong):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.roll(int(is_wrong), 0))
    ids = torch.arange(60) + 10
    with nd.record(path := tmp_path / "t.safetensors", ids, megabytes=16):
        model(ids[None])
    finding = judged(folder, path)
    assert (finding.where, finding.metrics["unseen"]) == ("head" if is_wrong else None, []), finding


def test_a_factor_behind_the_head_is_said(folder, model, tmp_path):
    with nd.record(path := tmp_path / "t.safetensors", IDS):
        (model(torch.tensor([IDS])).logits / 0.5).log_softmax(-1)
    assert "multiplied by 2," in judged(folder, path).summary


def test_long_padding_in_front_is_no_defect(folder, model, tmp_path):
    ids = torch.tensor([[0] * 2000 + IDS])
    with nd.record(path := tmp_path / "t.safetensors", IDS):
        model(ids, attention_mask=ids > 0, logits_to_keep=1)
    assert judged(folder, path).verdict in ("rounding", "inconclusive")


def test_compiled_code_is_compiled_again_afterwards(tmp_path):
    runs, table = [], torch.randn(100, 4)

    def counting(graph, _):
        return lambda *args: runs.append(1) or graph(*args)

    embed = torch.compile(lambda ids: table[ids] * 2, backend=counting, fullgraph=True)
    with nd.record(tmp_path / "t.safetensors", IDS):
        embed(torch.tensor(IDS))
    embed(torch.tensor(IDS))
    assert runs == [1]


def test_a_stored_record_opens():
    """Of format 1: the Llama of benchmarks/ports with a planted GELU, on the random checkpoint in `record/`."""
    finding = judged(str(FIXTURES.parent / "record"), FIXTURES.parent / "record-of-a-port.safetensors")
    assert (finding.where, finding.causes[0].id) == ("layers.0.mlp.activation", "activation")
    assert any("F.gelu(" in line for line in finding.metrics["source_code"])
