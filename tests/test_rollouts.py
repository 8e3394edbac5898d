"""Rollouts that transformers samples here, with faults planted on one side."""

import json
import random

import generator_faults
import pytest
import tiny_checkpoints
import torch
from support import causes_of

import numdrift as nd
from numdrift import figures, tables
from numdrift.figures.style import Picture
from numdrift.notebook import start
from numdrift.report.public import PublicView

pytestmark = pytest.mark.engine
PROMPT, NEW, TEMPERATURE = 20, 30, 0.7


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoints.save("Llama", tmp_path_factory.mktemp("llama"), initializer_range=0.15)[0]


@pytest.fixture(scope="module")
def ids(folder):
    torch.manual_seed(0)
    settings = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "top_p": 0.9, "eos_token_id": None}
    prompts = torch.randint(4, 512, (8, PROMPT))
    return generator_faults.load(folder, "float32").generate(prompts, max_new_tokens=NEW, **settings)


@pytest.fixture(scope="module")
def logits(folder, ids):
    @torch.no_grad()
    def of(model=None, dtype="float32"):
        return (model or generator_faults.load(folder, dtype))(ids).logits[:, PROMPT - 1 : -1].float()

    return of


@pytest.fixture
def judged(folder, ids, logits, tmp_path):
    def of(dtype="float32", adapter="", checkpoints=(), stated=None, model=folder, **sides):
        """Each side is given as logprobs over the vocabulary."""
        sides = {"sampler": tempered(logits(dtype=dtype)), "trainer": tempered(logits(dtype=dtype))} | sides
        picked = [side.gather(2, ids[:, PROMPT:, None])[..., 0].tolist() for side in sides.values()]
        with (tmp_path / "r.jsonl").open("w") as file:
            for row, sampler, trainer in zip(ids.tolist(), *picked):
                record = {"prompt_ids": row[:PROMPT], "completion_ids": row[PROMPT:]}
                print(json.dumps(record | {"logprobs": sampler, "trainer_logprobs": trainer}), file=file)
        lab = nd.Lab(model, adapter=adapter)
        rollouts = lab.capture(
            f"file:path={file.name},dtype={dtype}", generation={"temperature": TEMPERATURE, **(stated or {})}
        )
        return lab.diagnose(lab.compare(rollouts), checkpoints=checkpoints)

    return of


def tempered(logits):
    return (logits / TEMPERATURE).log_softmax(-1)


def after_top_p(logits, p):
    logprobs = tempered(logits)
    ordered = logprobs.sort(descending=True).values.exp()
    return logprobs - (ordered * (ordered.cumsum(-1) - ordered < p)).sum(-1, keepdim=True).log()


def outcome(result):
    return {f.subject.rpartition(" / ")[2]: causes_of(f) for f in result.findings if f.verdict != "rounding"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_healthy_sides(judged, logits, dtype):
    result = judged(dtype, stated={"top_p": 0.9})
    assert outcome(result) == {} and len(result.findings) == 2 and len(result.table) == 16
    assert result.outcome.startswith("Sampler and trainer have the same bits") and len(result.warnings) == 1
    for figure in (figures.gap_by_position([result]), figures.gap_by_probability([result])):
        assert Picture(figure).png and "sampler against the reference: rounding" in figure.axes[0].get_title(
            "left"
        ).replace("\n", " ")


def test_values_saved_in_half_precision_or_with_few_decimals_are_rounding(judged, logits):
    exact = tempered(logits())
    assert outcome(judged(sampler=exact.bfloat16().float(), trainer=exact.double().round(decimals=4))) == {}


def test_the_trainers_metrics(judged, logits):
    measured = judged(trainer=tempered(logits()) - 0.1).trainer_metrics["measured"]
    expected = {"mean_abs_diff": 0.1, "kl": 0.1, "k3_kl": 0.004837, "mult_prob_error": 1.10517, "outside_clip": 0}
    assert measured[list(expected)].to_dict() == pytest.approx(expected, rel=1e-3)


def test_temperature_on_one_side_and_a_shift_on_the_other(judged, logits, tmp_path):
    result = judged(sampler=logits().log_softmax(-1), trainer=tempered(logits()).roll(1, 1))
    assert outcome(result) == {"sampler": {"logprob-mode": "confirmed"}, "trainer": {"alignment": "confirmed"}}
    assert "before the temperature" in result.findings[0].causes[0].detail
    assert Picture(figures.changes_tried([result])).png and len(tables.changes_tried([result]))
    report = nd.Report(tmp_path / "out")
    report.add(result)
    assert not PublicView(report.result).unmarked
    assert "the trainer's logprobs differ" in (tmp_path / "out" / "issue.md").read_text()


@pytest.mark.parametrize(("dtype", "evidence"), [("float32", "confirmed"), ("bfloat16", "suspected")])
def test_a_filter_on_one_side_is_named_even_under_the_floor(judged, logits, dtype, evidence):
    """On this flat model, top-p adds nearly the same to every token. In bfloat16, a constant fits as well."""
    top_p = 0.9
    result = judged(dtype, stated={"top_p": top_p}, sampler=after_top_p(logits(dtype=dtype), top_p))
    assert outcome(result) == {"sampler": {"logprob-mode": evidence}} and result.outcome == "The sampler is off"
    assert f"after top-p {top_p}" in result.finding.causes[0].detail


def test_a_head_in_half_precision(judged, logits):
    assert outcome(judged(trainer=tempered(logits().bfloat16().float()))) == {"trainer": {"precision": "confirmed"}}


def test_a_repetition_penalty(judged, logits, ids):
    plain = logits()
    seen = torch.nn.functional.one_hot(ids, 512).cumsum(1)[:, PROMPT - 1 : -1] > 0
    result = judged(sampler=tempered(torch.where(seen, torch.where(plain > 0, plain / 1.05, plain * 1.05), plain)))
    assert outcome(result) == {"sampler": {"penalties": "confirmed"}} and "1.05" in result.finding.causes[0].detail


@pytest.mark.slow
def test_stale_weights_are_named_only_with_the_older_checkpoint(judged, logits, folder, ids, tmp_path):
    torch.manual_seed(0)
    old, new = generator_faults.load(folder, "float32"), generator_faults.load(folder, "float32")
    for parameter in old.parameters():
        parameter.data += 0.001 * torch.randn_like(parameter)
    old.save_pretrained(tmp_path / "old")
    unnamed = judged(sampler=tempered(logits(old)))
    assert outcome(unnamed) == {"sampler": {}} and "`try_checkpoints`" in unnamed.finding.summary
    assert outcome(judged(sampler=tempered(logits(old)), checkpoints=[tmp_path / "old"])) == {
        "sampler": {"weights": "confirmed"}
    }
    with torch.no_grad():
        cached = new(ids[:, 16:], past_key_values=old(ids[:, :16]).past_key_values).logits[:, PROMPT - 17 : -1]
    assert outcome(judged(sampler=tempered(cached), checkpoints=[tmp_path / "old"])) == {
        "sampler": {"kv-cache": "confirmed"}
    }


@pytest.mark.parametrize(
    ("fault", "words"),
    [("lost", "does not apply"), ("part", "`self_attn.k_proj` and `self_attn.v_proj`"), ("scale", "about 0.5 times")],
)
def test_an_adapter_that_the_sampler_gets_wrong(judged, logits, folder, tmp_path, fault, words):
    import peft

    adapter = tiny_checkpoints.save_adapter(folder, tmp_path / "lora")
    model = peft.PeftModel.from_pretrained(generator_faults.load(folder, "float32"), adapter)
    trainer = tempered(logits(model))
    for name, parameter in model.named_parameters():
        if "lora_B" in name and (fault != "part" or "k_proj" in name or "v_proj" in name):
            parameter.data *= 0.5 if fault == "scale" else 0
    result = judged(adapter=adapter, sampler=tempered(logits(model)), trainer=trainer)
    assert outcome(result) == {"sampler": {"adapter": "confirmed"}} and words in result.finding.causes[0].detail


def test_a_fault_that_no_change_replays_gets_no_cause(judged, logits, folder):
    planted = generator_faults.one_layer_scaled(folder, "float32", random.Random(0))
    assert outcome(judged(trainer=tempered(logits(planted.model)))) == {"trainer": {}}


def test_a_value_that_is_not_finite_is_a_defect(judged, logits):
    broken = tempered(logits())
    broken[3, 5] = torch.nan
    result = judged(sampler=broken)
    assert outcome(result) == {"sampler": {}} and result.finding.summary.startswith("1 of the sampler's 240 logprobs")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"completion_ids": [512]}, "token id 512"),
        ({"prompt_ids": [5] * 256}, "256 positions"),
        ({"mask": [0]}, "no logprob to judge"),
    ],
)
def test_rollouts_that_do_not_fit_the_model_are_refused(folder, tmp_path, record, message):
    (tmp_path / "r.jsonl").write_text(json.dumps({"prompt_ids": [5], "completion_ids": [6], "logprobs": [-1]} | record))
    with pytest.raises(nd.InputError, match=message):
        nd.Lab(folder).capture(f"file:path={tmp_path}/r.jsonl")


def test_each_notebook_takes_only_its_own_kind_of_file(folder, tmp_path):
    (tmp_path / "r.jsonl").write_text(json.dumps({"prompt_ids": [5], "completion_ids": [6], "logprobs": [-1]}))
    (tmp_path / "v.jsonl").write_text(json.dumps({"embedding": [0.5, 0.5]}))
    for notebook, name in {"rollouts": "v.jsonl", "logprob_parity": "r.jsonl"}.items():
        _, report, inputs = start(
            notebook, {"model": folder, "engines": f"file:path={tmp_path / name}", "out": tmp_path}
        )
        assert not inputs.engines and "rollouts" in report.result.findings[0].summary
