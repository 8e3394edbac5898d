"""What other generators do by design is no defect. The servers here are emulated with transformers."""

import json
import shutil
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from servers import scripted
from support import BUNDLED, SHORT, failing, slow

import numdrift as nd
from numdrift import experiments
from numdrift.engines.logprob_replay import LogprobReplay, TokenSequence
from numdrift.engines.replies import parse_generated
from numdrift.protocol.inputs import texts_of
from numdrift.records.captures import save_logprob_capture
from numdrift.records.errors import EngineError

pytestmark = pytest.mark.engine
FEW = {"new_tokens": 6, "samples": 96}
QWEN3 = {"top_k": 20, "top_p": 0.95, "temperature": 0.6}
PENALIZING = {"top_k": 40, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.6}

MESSAGE = "json: cannot unmarshal array into Go struct field CompletionRequest.prompt of type string"
OLLAMAS_REFUSAL = 400, {"error": {"message": MESSAGE}}, {}


def shipping(models, folder, **defaults):
    shutil.copytree(models.generator(), folder)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, **defaults}))
    return str(folder)


def compared(model, engine, **generation):
    lab = nd.Lab(model)
    return lab.compare(lab.capture(engine, SHORT[:3], generation=FEW | generation))


@pytest.mark.parametrize(
    ("kind", "defaults"),
    [
        ("hf", PENALIZING | {"no_repeat_ngram_size": 1, "typical_p": 0.5}),
        slow("vllm", QWEN3),
        slow("vllm", PENALIZING | {"presence_penalty": 1.5}),
    ],
)
def test_a_models_own_sampling_defaults_are_expected(models, tmp_path, kind, defaults):
    comparison = compared(shipping(models, tmp_path / "m", **defaults), f"{kind}:dtype=float32", samples=320)
    nd.assert_rounding(comparison)
    assert f"fit the model's own defaults (top_k={defaults['top_k']}" in comparison.answer("unstated settings").summary


def test_other_defaults_than_the_models_are_a_defect(models, tmp_path):
    theirs = shipping(models, tmp_path / "theirs", top_k=2, top_p=0.95)
    comparison = compared(shipping(models, tmp_path / "ours", **QWEN3), f"hf:dtype=float32,model={theirs}")
    assert failing(comparison) == {"unstated settings": {"defaults": "confirmed"}}
    assert "hold top_k=2, which the model does not ask for" in comparison.finding.causes[0].detail


@pytest.mark.slow
def test_the_control_is_caught_on_a_model_with_defaults(models, tmp_path):
    control = experiments.logprob_control(nd.Lab(shipping(models, tmp_path / "m", **QWEN3)), SHORT[:8])
    assert [finding.metrics["caught"] for finding in control.findings] == [True] * 3


def test_penalties_follow_their_definitions(models, tmp_path):
    reference = nd.Lab(shipping(models, tmp_path / "m")).reference
    replay = LogprobReplay(reference, {0: TokenSequence([10, 11, 11, 12, 13], start=1)}, "cpu")

    def last_logits(**penalties):
        return replay.whole_logits(replace(reference.recipe, **penalties))[-1, 10:14]

    plain = last_logits()
    halved = np.where(plain > 0, plain / 2, plain * 2)
    assert last_logits(repetition_penalty=2) == pytest.approx([*halved[:3], plain[3]], abs=1e-5)
    assert last_logits(presence_penalty=1, frequency_penalty=0.5) == pytest.approx(plain - [0, 2, 1.5, 0], abs=1e-5)


class Emulated:
    """Completions as llama.cpp gives them, or with `like_sglang` as SGLang does. The temperature comes first."""

    def __init__(self, folder, like_sglang=False, offers_ids=True, defaults=None):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder).float()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.like_sglang, self.offers_ids, self.defaults, self.end = like_sglang, offers_ids, defaults or {}, None
        self.random = torch.Generator().manual_seed(0)

    @torch.no_grad()
    def logits(self, ids):
        return self.model(torch.tensor([ids]), logits_to_keep=1).logits[0, -1]

    def draw(self, logits, request):
        if request.get("ignore_eos") and self.end is not None:
            logits = logits.index_fill(0, torch.tensor(self.end), -torch.inf)
        if not request["temperature"]:
            return int(logits.argmax())
        values, ids = (logits / request["temperature"]).topk(max(request.get("top_k", -1), 0) or len(logits))
        mass = values.softmax(0)
        kept = mass * (mass.cumsum(0) - mass < request.get("top_p", 1) + 1e-9)
        return int(ids[torch.multinomial(kept, 1, generator=self.random)])

    def __call__(self, request):
        if "messages" in request or request.get("echo"):
            return 404, "", {}
        if isinstance(request["prompt"], str):
            return {"choices": [{}], "usage": {"prompt_tokens": len(self.tokenizer(request["prompt"]).input_ids)}}
        written, values = [], []
        while len(written) < request["max_tokens"] and self.end not in written:
            logits = self.logits(request["prompt"] + written)
            written.append(self.draw(logits, self.defaults | request))
            values.append(float(logits.log_softmax(0)[written[-1]]))
        texts = ["\ufffd" if token == self.end else self.tokenizer.decode([token]) for token in written]
        content = [{"id": token, "token": "x", "logprob": value} for token, value in zip(written, values)]
        choice = {"logprobs": {"tokens": texts, "token_logprobs": values} if self.like_sglang else {"content": content}}
        if self.like_sglang and self.offers_ids and request.get("return_token_ids"):
            choice["token_ids"] = written
        return {"choices": [choice], "usage": {"completion_tokens": len(written)}}

    def judged(self, model):
        """The first greedy token of the second prompt is the end token, whose text is that of many tokens."""
        self.end = int(self.logits(self.tokenizer(SHORT[1]).input_ids).argmax())
        with scripted(self) as (url, _):
            return compared(model, f"openai:url={url},dtype=float32,batch_size=1", samples=48)


def test_a_server_that_would_forbid_the_end_token_passes_without_being_called_identical(models, tmp_path):
    model = shipping(models, tmp_path / "m", **QWEN3)
    comparison = Emulated(model, defaults=QWEN3).judged(model)
    nd.assert_rounding(comparison)
    assert [len(row.tokens) for row in comparison.capture.generations["greedy"].rows] == [6] * 3
    assert comparison.answer("greedy text").verdict == "identical"
    assert comparison.answer("token ids").verdict == "not-run"  # only their number was compared


def test_a_token_with_an_ambiguous_text_is_judged_by_its_id_or_reported(models):
    model = models.generator()
    comparison = Emulated(model, like_sglang=True).judged(model)
    nd.assert_rounding(comparison)
    assert [len(row.tokens) for row in comparison.capture.generations["greedy"].rows] == [6] * 3
    without_ids = Emulated(model, like_sglang=True, offers_ids=False).judged(model)
    assert without_ids.finding.is_unjudged and "greedy tokens were not judged" in without_ids.finding.summary


def test_entries_behind_a_token_that_llama_cpp_leaves_out_are_not_used():
    content = [
        {"id": token, "token": text, "logprob": -1.0} for token, text in [(253, " a"), (228, " 🦊"), (253, " a")]
    ]
    reply = {"choices": [{"logprobs": {"content": content}}], "usage": {"completion_tokens": 5}}
    generated, is_whole = parse_generated(reply)
    assert [entry.token for entry in generated] == [253] and not is_whole
    assert len(parse_generated(reply | {"usage": {"completion_tokens": 3}})[0]) == 3


class OnlyChat(Emulated):
    """As Ollama: it takes no token ids, and tells none."""

    def __call__(self, request):
        if "messages" not in request:
            return OLLAMAS_REFUSAL
        turns = [{**turn, "content": "\n".join(texts_of(turn))} for turn in request["messages"]]
        options = {name: request[name] for name in ("continue_final_message",) if name in request}
        ids = self.tokenizer.apply_chat_template(turns, add_generation_prompt=not options, **options)["input_ids"]
        prompt, content = len(ids), []
        for _ in range(request["max_tokens"]):
            logprob, token = self.logits(ids).log_softmax(0).max(0)
            ids.append(int(token))
            content.append({"token": self.tokenizer.decode([token]), "logprob": float(logprob), "top_logprobs": []})
        usage = {"prompt_tokens": prompt, "completion_tokens": len(content)}
        return {"choices": [{"logprobs": {"content": content}}], "usage": usage}


def test_without_token_ids_a_template_may_tell_the_date(models, tmp_path):
    template = Path(model := shipping(models, tmp_path / "m"), "chat_template.jinja")
    template.write_text("{{ strftime_now('%d') }}" + template.read_text())
    server = OnlyChat(model)
    tomorrow = f"{date.today() + timedelta(1):%d}"
    server.tokenizer.chat_template = server.tokenizer.chat_template.replace("{{ strftime_now('%d') }}", tomorrow)
    with scripted(server) as (url, _):
        comparison = compared(model, f"openai:url={url},dtype=float32,batch_size=1", chat=True)
    assert not failing(comparison) and comparison.answer("logprobs").verdict == "rounding"


@pytest.mark.parametrize("ending", ["assistant\n", "assistant:"])
def test_without_token_ids_the_logprobs_judge_the_template(models, ending):
    server = OnlyChat(models.generator())
    server.tokenizer.chat_template = server.tokenizer.chat_template.replace("assistant\n", ending)
    with scripted(server) as (url, _):
        comparison = compared(models.generator(), f"openai:url={url},dtype=float32,batch_size=1", chat=True)
    assert comparison.answer("token ids").verdict == "not-run"  # their number is right
    if ending == "assistant\n":
        assert not failing(comparison) and comparison.answer("logprobs").verdict == "rounding"
    else:
        assert failing(comparison)["logprobs"] == {"chat-template": "suspected"}


def test_ollama_is_refused_by_name(models):
    with (
        scripted(lambda _: OLLAMAS_REFUSAL) as (url, _),
        pytest.raises(EngineError, match="Ollama's completions take no token ids"),
    ):
        compared(models.generator(), f"openai:url={url}")


@pytest.fixture(scope="module")
def healthy(models):
    """A Lab, texts, and their logprobs from transformers in bfloat16."""
    folder, texts = models.generator(), [" ".join(BUNDLED[start : start + 6])[:500] for start in range(0, 48, 6)]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").bfloat16()
    rows = []
    for ids in map(torch.tensor, transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids):
        with torch.no_grad():
            logprobs = model(ids[None]).logits[0, :-1].float().log_softmax(1)
        rows.append(logprobs.gather(1, ids[1:, None])[:, 0].numpy())
    return nd.Lab(folder), texts, rows


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda row, floor: row, "Logprobs match"),
        (lambda row, floor: np.append(row[:-4], row[-4:] + 8 * floor), "in the last 4 scored tokens of each text"),
        (lambda row, floor: row + 1.5 * floor, "The errors go one way"),
    ],
)
def test_a_fault_in_an_array_is_not_averaged_away(healthy, fault, said):
    lab, texts, rows = healthy
    floor = lab.compare(lab.capture(rows, texts, dtype="bfloat16")).finding.metrics["floor"]
    finding = lab.compare(lab.capture([fault(row, floor) for row in rows], texts, dtype="bfloat16")).finding
    assert finding.metrics["mean_error"] < finding.metrics["smallest_visible_error"]
    assert said in finding.summary and finding.verdict == ("rounding" if said == "Logprobs match" else "defect")


def test_a_positive_logprob_is_a_defect_whatever_is_tolerated(healthy):
    lab, texts, rows = healthy
    planted = [np.append(rows[0][:-1], 0.01), *rows[1:]]
    finding = lab.compare(lab.capture(planted, texts, dtype="int4", tolerance=100)).finding
    assert finding.verdict == "defect" and "above 0" in finding.summary and "No dtype" not in finding.summary


def test_one_short_text_gets_a_sound_floor(healthy):
    lab, texts, rows = healthy
    tokenizer = transformers.AutoTokenizer.from_pretrained(lab.model.source.name)
    for text, row in zip(texts, rows):
        start = tokenizer.decode(tokenizer(text).input_ids[:2])
        nd.assert_rounding(lab.compare(lab.capture([row[:1]], [start], dtype="bfloat16")))


def test_load_capture_opens_logprobs(healthy, tmp_path):
    lab, texts, rows = healthy
    capture = lab.capture(rows, texts, dtype="bfloat16")
    save_logprob_capture(tmp_path / "c.safetensors", capture)
    again = lab.compare(nd.load_capture(tmp_path / "c.safetensors"))
    assert again.finding.metrics["mean_error"] == lab.compare(capture).finding.metrics["mean_error"]
