"""Faults under the floor of bfloat16, which only their bias shows. benchmarks/biased_engines.py plants them."""

import json
import random
import re

import numpy as np
import pytest
import tiny_checkpoints
import torch
import transformers
from biased_engines import Engine, Fault, amount_for, distance
from support import BUNDLED, MINILM, causes_of, plotted, slow

import numdrift as nd
from numdrift import figures
from numdrift.method.slopes import _variance
from numdrift.protocol.recipe import Recipe

engine = pytest.mark.engine
E5 = "intfloat/e5-small-v2"
DRAW = random.Random(0)
ROWS = [[DRAW.randrange(4, 500) for _ in range(DRAW.randrange(30, 60))] for _ in range(64)]
O_PROJ = Fault("one module", ("layers.1.self_attn.o_proj",), "", 0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoints.save("Llama", tmp_path_factory.mktemp("llama"))[0]


def outputs(folder, is_generator, rows, fault=None, floors=0.5, kernel="eager"):
    own = Engine(folder, is_generator, kernel)
    if fault is None:
        return own(rows)
    exact, few = Engine(folder, is_generator, "sdpa", "float32"), rows[:16]
    plain = exact(few)
    floor = distance(Engine(folder, is_generator, "sdpa")(few), plain, is_generator)
    with own.with_fault(fault, amount_for(exact, fault, few, floors * floor, plain)) as faulty:
        return faulty(rows)


@pytest.fixture
def compared(llama, tmp_path):
    def of(fault=None, rows=ROWS, folder=llama, spec="", **options):
        values = outputs(folder, True, rows, fault, **options)
        records = ({"prompt_ids": r[:1], "completion_ids": r[1:], "logprobs": v.tolist()} for r, v in zip(rows, values))
        (tmp_path / "r.jsonl").write_text("\n".join(map(json.dumps, records)))
        lab = nd.Lab(folder)
        return lab, lab.compare(lab.capture(f"file:path={tmp_path / 'r.jsonl'},dtype=bfloat16{spec}"))

    return of


@engine
@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        (O_PROJ, "scale", "`layers.1.self_attn`"),
        (Fault("config", ("rope_theta",), "", 0), "config", "`rope_theta`"),
        (Fault("temperature", (), "", 0), "logprob-mode", "a temperature of 1.01"),
    ],
)
def test_a_fault_that_passes_by_its_size_is_confirmed_by_its_bias(compared, fault, cause, words):
    lab, comparison = compared(fault, floors=0.7 if fault.kind == "temperature" else 0.5)
    finding = lab.diagnose(comparison).findings[0]
    assert comparison.sides["sampler"].mean_error < 1.5 * comparison.sides["sampler"].typical_floor
    assert finding.verdict == "defect" and causes_of(finding) == {cause: "confirmed"}
    assert words in finding.causes[0].detail and 0.35 < finding.metrics["bias_floors"] < 0.85


@engine
def test_the_figure_and_the_public_report_show_the_bias(compared, tmp_path):
    lab, comparison = compared(O_PROJ)
    result, report = lab.diagnose(comparison), nd.Report(tmp_path / "out")
    report.add(result)
    figure = figures.small_bias([result])
    effect = plotted(figure.axes[0], "Exactly this change")
    measured = figure.axes[0].containers[0][0].get_ydata().astype(float)
    assert (
        np.polyfit(effect, measured, 1)[0] == pytest.approx(1, abs=0.2) and "layers.1.self_attn" in figure.get_label()
    )
    factors = re.findall(r"(?:about|times) (1\.\d+)", result.findings[0].causes[0].detail)
    assert len(factors) == 3 and len(set(factors)) == 1 and "by a bias" in result.notes[0]
    assert not figures.small_bias([comparison]) and not figure.is_private
    assert "follow its effect" in (tmp_path / "out" / "issue.md").read_text()


@engine
def test_a_pass_says_what_it_could_have_seen_and_more_tokens_see_more(compared):
    lab, comparison = compared()
    few, many = (lab.diagnose(comparison, bias_tokens=tokens).findings[0] for tokens in (700, 0))
    assert few.verdict == many.verdict == "rounding" and not many.causes
    assert few.metrics["bias_sample"] < 700 < 2500 < many.metrics["bias_sample"]
    assert 1.5 * many.metrics["smallest_visible_bias"] < few.metrics["smallest_visible_bias"]
    assert many.metrics["smallest_visible_bias"] < 0.3 * many.metrics["floor"] and "would take about" in few.summary


@engine
def test_an_engine_with_the_references_own_kernels_is_not_said_to_show_more(compared):
    own, other = (
        lab.diagnose(comparison).findings[0].metrics["smallest_visible_bias"]
        for lab, comparison in (compared(kernel=kernel) for kernel in ("sdpa", "eager"))
    )
    assert 0.6 < own / other < 2


@engine
@pytest.mark.parametrize("kernel", ["truncating", slow("cast after loading"), slow("autocast")])
def test_rounding_that_is_itself_a_bias_passes(compared, kernel):
    lab, comparison = compared(kernel=kernel)
    finding = lab.diagnose(comparison).findings[0]
    assert finding.verdict == "rounding" and "confirmed" not in causes_of(finding).values()
    if kernel == "truncating":
        assert finding.metrics["bias_floors"] > 0.3 and "every linear layer" in finding.causes[0].detail


@engine
@pytest.mark.parametrize("seed", range(3))
def test_a_fault_that_is_among_no_directions_gets_no_confirmed_cause(compared, seed):
    lab, comparison = compared(Fault("a constant added", ("layers.1.self_attn.v_proj",), "", seed), floors=1.2)
    assert "confirmed" not in causes_of(lab.diagnose(comparison).findings[0]).values()


@engine
def test_what_keeps_the_test_from_running_is_said(compared):
    lab, comparison = compared(O_PROJ, rows=ROWS[:3] * 2)
    assert "was not looked for: that takes 4 different rollouts" in lab.diagnose(comparison).finding.summary
    assert "did not get the time" in lab.diagnose(comparison, search_minutes=0).finding.summary
    with pytest.raises(nd.InputError, match="`bias_tokens` cannot be -1"):
        lab.diagnose(comparison, bias_tokens=-1)


@engine
def test_behind_prompts_too_long_for_a_backward_pass_a_temperature_still_shows(tmp_path):
    folder = tiny_checkpoints.save("Llama", tmp_path, max_position_embeddings=4096)[0]
    rows = np.random.default_rng(0).integers(4, 500, (8, 2200)).tolist()
    values = outputs(folder, True, rows)
    with Engine(folder, True, "eager").with_fault(Fault("temperature", (), "", 0), 0.006) as faulty:
        sides = zip(rows, faulty(rows), values)
    with (tmp_path / "r.jsonl").open("w") as file:
        for row, *both in sides:
            logprobs = dict(zip(("logprobs", "trainer_logprobs"), (own[2059:].tolist() for own in both)))
            print(json.dumps({"prompt_ids": row[:2060], "completion_ids": row[2060:], **logprobs}), file=file)
    lab = nd.Lab(folder)
    sampler, trainer = lab.diagnose(lab.compare(lab.capture(f"file:path={file.name},dtype=bfloat16"))).findings
    assert sampler.verdict == "defect" and "a temperature of 1.01" in sampler.causes[0].detail
    assert trainer.verdict == "rounding" and "too long for a backward pass" in trainer.summary


@engine
def test_a_tolerance_accepts_a_bias(compared):
    lab, comparison = compared(O_PROJ, spec=",tolerance=1")
    assert lab.diagnose(comparison).verdict == "rounding"


@engine
def test_a_generator_that_is_given_as_values(llama):
    texts = [text[:60] for text in BUNDLED[:48]]
    rows, lab = transformers.AutoTokenizer.from_pretrained(llama)(texts).input_ids, nd.Lab(llama)
    comparison = lab.compare(lab.capture(outputs(llama, True, rows, O_PROJ, 0.6), texts, dtype="bfloat16"))
    result = lab.diagnose(comparison)
    assert comparison.verdict == "rounding" and result.verdict == "defect"
    assert "`layers.1.self_attn`" in result.finding.causes[0].detail and result.finding.metrics["shown_by"] == "bias"


@engine
def test_embeddings():
    texts, lab = [text for text in BUNDLED if len(text) < 160][:40], nd.Lab(MINILM)
    rows = transformers.AutoTokenizer.from_pretrained(MINILM)(texts).input_ids
    fault = Fault("one module", ("encoder.layer.2.output.dense",), "", 0)
    vectors = np.stack(outputs(MINILM, False, rows, fault, kernel="math")).astype(np.float32)
    comparison = lab.compare(lab.capture(vectors, texts, dtype="bfloat16"))
    finding = lab.diagnose(comparison).finding
    assert comparison.verdict == "rounding" and finding.verdict == "defect"
    assert causes_of(finding) == {"scale": "confirmed"} and "encoder.layer.2.output.dense" in finding.causes[0].detail


@engine
def test_scores(llama, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(llama, num_labels=8, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    texts, lab = list(dict.fromkeys(text[:50] for text in BUNDLED)), nd.Lab(tmp_path)
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output * 1.03)
    with torch.no_grad():
        scores = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits.float().softmax(1) for text in texts])
    comparison = lab.compare(lab.capture(scores, texts, dtype="bfloat16"))
    finding = lab.diagnose(comparison).finding
    assert comparison.verdict == "rounding" and finding.verdict == "defect"
    assert "`layers.1.mlp`" in finding.causes[0].detail.replace("model.layers", "layers")


@engine
def test_eager_attention_is_rounding_where_it_has_twice_the_error():
    model, texts = E5, [text[:60] for text in BUNDLED]
    rows, lab = transformers.AutoTokenizer.from_pretrained(model)(texts).input_ids, nd.Lab(model)
    eager = np.stack(Engine(model, False, "eager")(rows)).astype(np.float32)
    comparison = lab.compare(lab.capture(eager, texts, dtype="bfloat16"))
    assert comparison.verdict == "rounding" and "eager attention" in comparison.finding.summary
    noise = np.random.default_rng(0).normal(size=eager.shape) * comparison.errors[:, None] / eager.shape[1] ** 0.5
    as_large = lab.compare(lab.capture((comparison.truth + noise).astype(np.float32), texts, dtype="bfloat16"))
    assert as_large.verdict == "inconclusive" and "Eager attention, which" in as_large.finding.summary
    assert "dimensions" in causes_of(
        lab.diagnose(lab.compare(lab.capture(eager[:24, :256], texts[:24], dtype="bfloat16"))).finding
    )
    larger = lab.compare(lab.capture((comparison.truth + 2 * noise).astype(np.float32), texts, dtype="bfloat16"))
    assert larger.verdict == "defect"


def under_eager(modules, amount):
    texts = list(dict.fromkeys(text[start : start + 50] for text in BUNDLED for start in (0, 20, 40) if text[60:]))
    rows, lab = transformers.AutoTokenizer.from_pretrained(E5)(texts).input_ids, nd.Lab(E5)
    with Engine(E5, False, "eager").with_fault(Fault("one module", modules, "", 0), amount) as faulty:
        vectors = np.stack(faulty(rows)).astype(np.float32)
    return lab.diagnose(lab.compare(lab.capture(vectors, texts, dtype="bfloat16"))).finding


@engine
def test_eager_attention_leaves_no_bias_where_its_noise_is_another_draw():
    finding = under_eager(("encoder.layer.0.output.dense",), 5e-4)
    assert finding.verdict == "rounding" and "eager attention" in finding.summary
    assert "bias" not in finding.metrics and "smallest_visible_bias" in finding.metrics


@engine
def test_a_fault_as_large_as_the_error_of_eager_attention_is_told_from_it():
    finding = under_eager(("encoder.layer.10.output.dense",), 0.1)
    assert finding.verdict == "defect" and "`encoder.layer.10.output.dense`" in finding.causes[0].detail
    assert causes_of(finding) == {"scale": "confirmed"} and 0.6 < finding.metrics["bias_floors"] < 1.1


@engine
def test_a_cause_is_only_suspected_where_just_their_size_speaks_for_eager_attention():
    finding = under_eager(tuple(f"encoder.layer.{layer}.attention.self.key" for layer in range(12)), 0.03)
    assert finding.verdict == "defect" and causes_of(finding) == {"scale": "suspected"}
    assert "attention.self.key" in finding.causes[0].detail and "eager attention" in finding.causes[0].detail


@engine
@pytest.mark.parametrize(
    "name",
    ["Qwen3-MoE", "GPT-2", *(slow(own) for own in tiny_checkpoints.GENERATORS if own not in ("Qwen3-MoE", "GPT-2"))],
)
def test_the_backward_pass_gives_what_replays_give(name, tmp_path):
    reference = nd.Lab(tiny_checkpoints.save(name, tmp_path)[0]).reference
    sequences = [{"ids": row[: 12 + number], "start": 1, "temperature": 0.8} for number, row in enumerate(ROWS[:4])]
    wanted = np.array(
        [(row, at, own["ids"][at]) for row, own in enumerate(sequences) for at in range(1, len(own["ids"]))]
    )
    errors, asked = np.random.default_rng(0).normal(size=len(wanted)), {"sequences": sequences, "device": "cpu"}
    reply = reference.call(
        "logprob_gradients",
        recipe={},
        wanted=wanted.T.tolist(),
        errors=errors,
        changes=[],
        precision="float32",
        **asked,
    )
    modules = reply.body["modules"]
    for module in (modules[0], reply.body["linear"][0], modules[-2]):
        recipes = [vars(Recipe(scaled=(module, factor))) for factor in (1 - 1e-5, 1 + 1e-5)]
        questions = [{"recipe": own, "precision": "float64", "wanted": wanted.T.tolist()} for own in recipes]
        found = reference.call("score", asked=questions, keep_states=False, **asked).arrays
        by_replay = np.bincount(wanted[:, 0], errors * (found["1"] - found["0"]) / 2e-5)
        assert reply.arrays["products"][:, modules.index(module)] == pytest.approx(by_replay, rel=0.02, abs=0.02)


def test_errors_that_an_input_shares_count_once():
    draw, inputs = np.random.default_rng(0), np.repeat(np.arange(40), 50)
    shares = np.full(2000, 1 / 2000)
    independent, _ = _variance(draw.normal(size=2000), shares, inputs)
    shared, freedom = _variance(draw.normal(size=40)[inputs], shares, inputs)
    assert independent == pytest.approx(2000, rel=0.5) and shared > 25 * 2000 and freedom < 50
