import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import MINILM, NotebookRun, causes_of, logprob_parity, slow
from transformers import AutoModelForCausalLM

from numdrift import experiments, tables
from numdrift.engines.local import served
from numdrift.engines.spec import parse_spec
from numdrift.inputs.model import read_model
from numdrift.records.captures import save_logprob_capture

pytestmark = pytest.mark.engine
HEALTHY = {"rounding", "identical"}
TEMPERATURE = 1.5
WRONG_MODE = {"logprob mode": {"logprob-mode": "confirmed"}}


def measured(out, model, *engines, **parameters):
    run = logprob_parity(out, model, *engines, new_tokens=8, temperature=TEMPERATURE, **parameters)
    return run, {finding.subject.rpartition(" / ")[2]: finding for finding in run.result.findings}


def faults(findings):
    return {name: causes_of(finding) for name, finding in findings.items() if finding.verdict not in HEALTHY}


@pytest.fixture(scope="module")
def llama(models):
    return models.generator()


def edited(llama, folder, name, **changes):
    shutil.copytree(llama, folder, dirs_exist_ok=True)
    (folder / name).write_text(json.dumps({**json.loads((Path(llama) / name).read_text()), **changes}))
    return str(folder)


@pytest.mark.parametrize(
    "engine", ["hf:dtype=float32", "vllm:dtype=bfloat16", slow("hf:dtype=bfloat16"), slow("vllm:dtype=float32")]
)
def test_healthy_engines(out, llama, engine):
    run, findings = measured(out, llama, engine)
    assert len(findings) == (8 if engine.startswith("vllm") else 6) and not faults(findings)
    assert "a history" in findings["token ids"].summary
    passes = {"prefill", "decode", "prefill, alone", "decode, alone"}
    if engine.startswith("vllm"):
        passes |= {f"decode, {state}" for state in ("again", "partly cached", "beside others", "after an abort")}
    assert findings["logprobs"].metrics["ratio_by_pass"].keys() == passes
    assert 0.9 < findings["logprobs"].metrics["importance"]["engine"]["mean_ratio"] < 1.1
    kept = Path(out, run.result.environment["engines"][engine]["capture"])
    _, again = measured(out, llama, {"kind": "file", "path": kept})
    assert again["logprobs"].metrics["noise_ratio"] == findings["logprobs"].metrics["noise_ratio"]


@pytest.mark.slow
def test_real_vllm_with_processed_logprobs(out, llama):
    engine = "vllm:dtype=float32,logprobs_mode=processed_logprobs"
    assert faults(measured(out, llama, engine, logprob_mode="raw")[1]) == WRONG_MODE
    assert not faults(measured(out, llama, engine, logprob_mode="processed")[1])
    run, findings = measured(out, llama, engine, logprob_mode="")
    assert not faults(findings) and "after temperature, top-k and top-p" in run.result.notes[0]


@pytest.fixture(scope="module")
def recorded(out, llama):
    """A function that saves a healthy capture with other values for its sampled tokens, as an engine to judge."""
    run, _ = measured(out, llama, "hf:dtype=float32", samples=64)
    capture = run.measured[0].capture
    generation = capture.generations["sampled"]
    ids, start = torch.tensor(generation.sequences), len(generation.prompts[0])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(llama).float()(ids).logits[:, start - 1 : -1]

    def save(path, convert, **settings):
        for row, values in zip(generation.rows, convert(logits).gather(2, ids[:, start:, None])[..., 0]):
            row.logprobs = values.tolist()
        changes = {"settings": {**capture.settings, **settings}, "origin": {**capture.origin, "kind": "openai"}}
        save_logprob_capture(path, replace(capture, **changes))
        return {"kind": "file", "path": path}

    return save


def tempered(logits):
    """As SGLang reports them."""
    return (logits / TEMPERATURE).log_softmax(-1)


@pytest.mark.parametrize(
    ("convert", "declared", "stated", "expected", "noted"),
    [
        (tempered, None, "", {}, True),
        (tempered, None, "tempered", {}, False),
        (tempered, None, "raw", WRONG_MODE, False),
        (tempered, "raw_logprobs", "", WRONG_MODE, False),
        (lambda logits: logits.log_softmax(-1), None, "", {}, False),
        (lambda logits: logits.log_softmax(-1), None, "tempered", WRONG_MODE, False),
        (lambda logits: logits, None, "", WRONG_MODE, False),
        (lambda logits: tempered(logits) - 0.2, None, "", {"logprob mode": {}}, False),
    ],
)
def test_a_convention_is_a_defect_only_where_another_was_promised(
    out, llama, recorded, tmp_path, convert, declared, stated, expected, noted
):
    engine = recorded(tmp_path / "capture.safetensors", convert, logprobs_mode=declared)
    run, findings = measured(out, llama, engine, logprob_mode=stated)
    assert faults(findings) == expected
    assert any("after temperature but before top-k and top-p" in note for note in run.result.notes) == noted


def test_transformers_is_not_blamed_for_lacking_tempered_logprobs(out, llama):
    findings = measured(out, llama, "hf:dtype=float32", samples=64, logprob_mode="tempered")[1]
    assert not faults(findings) and findings["logprob mode"].metrics["convention"] == "raw"


@pytest.mark.slow
def test_real_vllm_with_logits_for_logprobs(out, llama):
    findings = measured(out, llama, "vllm:dtype=float32,logprobs_mode=raw_logits")[1]
    assert causes_of(findings["logprobs"]) == {"logprob-mode": "confirmed"}


@pytest.mark.slow
def test_a_real_server_with_defaults_from_generation_config(out, llama, tmp_path):
    model = edited(llama, tmp_path, "generation_config.json", top_k=10, do_sample=True)
    with served(parse_spec("vllm:dtype=float32"), read_model(model), Path(out) / "logs") as server:
        engine = f"openai:url={server['url']},dtype=float32,served_model={server['served_model']}"
        own, findings = (measured(out, reference, engine, samples=160)[1] for reference in (model, llama))
    assert not faults(own) and "the model's own defaults (top_k=10)" in own["unstated settings"].summary
    assert faults(findings) == {"unstated settings": {"defaults": "confirmed"}}
    assert "top_k=10" in findings["unstated settings"].causes[0].detail
    assert "prefill" in findings["logprobs"].metrics["ratio_by_pass"] and "a history" in findings["token ids"].summary


def test_another_network_is_a_real_disagreement(out, llama, tmp_path):
    run, findings = measured(
        out, llama, f"hf:dtype=float32,model={edited(llama, tmp_path, 'config.json', hidden_act='relu')}"
    )
    assert [findings[name].verdict for name in ("logprobs", "greedy text", "sampling")] == [
        "defect",
        "defect",
        "not-run",
    ]
    assert "disagreement" in set(tables.forks(run.measured)["kind"])


def test_another_chat_template(out, llama, tmp_path):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    assert faults(measured(out, llama, f"hf:dtype=float32,model={tmp_path}")[1]) == {
        "token ids": {"chat-template": "confirmed"}
    }


def test_the_control_names_its_three_faults(out, llama):
    run = NotebookRun("logprob_parity", out=out, model=llama, new_tokens=8)
    control = experiments.logprob_control(run.lab, run.inputs.texts, run.parameters.generation)
    assert [finding.metrics["caught"] for finding in control.findings] == [True] * 3


def test_an_embedder_has_no_logprobs(out):
    run, findings = measured(out, MINILM, "hf")
    assert findings["hf"].verdict == "not-run" and not run.result.failed_engines
