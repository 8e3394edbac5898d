"""What a proof about logprobs claims, on a tiny Llama and GPT-2 whose faults are planted here."""

import itertools
import json
import math
from types import SimpleNamespace

import generator_faults
import numpy as np
import pandas as pd
import pytest
import tiny_checkpoints
import torch
import transformers
from support import ROOT, causes_of, slow

import numdrift as nd
from numdrift import figures
from numdrift.causes import diagnosis
from numdrift.causes.families import logits
from numdrift.causes.families.quantization import quantized_after_loading
from numdrift.engines.logprob_replay import LogprobReplay, TokenSequence
from numdrift.method import deadline
from numdrift.method.edits import edited
from numdrift.method.fit import Fit, Floor
from numdrift.method.probe import slope_of
from numdrift.outputs.logprobs import GLIMPSED, Logprobs
from numdrift.protocol.recipe import Recipe

PROMPT, NEW = 8, 48
PROMPTS = nd.read_texts(ROOT / "data" / "prompts.jsonl")
engine = pytest.mark.engine


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoints.save("Llama", tmp_path_factory.mktemp("llama"), initializer_range=0.15)[0]


@pytest.fixture(scope="module")
def ids(llama):
    torch.manual_seed(0)
    settings = {"do_sample": True, "top_k": 0, "top_p": 0.7, "eos_token_id": None, "max_new_tokens": NEW}
    return generator_faults.load(llama, "float32").generate(torch.randint(4, 512, (10, PROMPT)), **settings)


@pytest.fixture
def diagnosed(llama, ids, tmp_path):
    def of(report, dtype="bfloat16", rows=slice(None), model=None, options=None, **stated):
        """`report` turns the sampler's logprobs over the vocabulary into those that it reports."""
        with torch.no_grad():
            scores = (model or generator_faults.load(llama, dtype))(ids[rows]).logits[:, PROMPT - 1 : -1]
        values = report(scores.float().log_softmax(-1)).gather(2, ids[rows, PROMPT:, None])[..., 0]
        with (tmp_path / "r.jsonl").open("w") as file:
            for row, own in zip(ids[rows].tolist(), values.tolist()):
                record = {"prompt_ids": row[:PROMPT], "completion_ids": row[PROMPT:], "logprobs": own}
                print(json.dumps(record), file=file)
        lab = nd.Lab(llama, logprob_mode="tempered")
        comparison = lab.compare(lab.capture(f"file:path={file.name},dtype={dtype}", generation=stated))
        return lab.diagnose(comparison, **(options or {}))

    return of


def min_p(share):
    def report(logprobs):
        is_dropped = logprobs < logprobs.amax(-1, keepdim=True) + math.log(share)
        return logprobs - logprobs.masked_fill(is_dropped, -torch.inf).logsumexp(-1, keepdim=True)

    return report


def from_values(folder, values, texts):
    lab = nd.Lab(folder)
    return lab.diagnose(lab.compare(lab.capture(values, texts, dtype="float32"))).finding


def from_model(folder, model):
    texts = PROMPTS[:6]
    token_ids = transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids
    return from_values(folder, generator_faults.logprobs(model, token_ids), texts)


@engine
@pytest.mark.parametrize(("dtype", "share"), [("bfloat16", 0.01), slow("float32", 0.02)])
def test_min_p_is_not_taken_for_top_p(diagnosed, dtype, share):
    first = diagnosed(min_p(share), dtype).findings[0].causes[0]
    assert first.evidence == ("confirmed" if dtype == "float32" else "suspected")
    assert f"as if it reported logprobs after min-p {share}." in first.detail
    assert "Sample without" not in first.remedy


@engine
def test_a_constant_is_not_taken_for_the_stated_filter(diagnosed):
    finding = diagnosed(lambda logprobs: logprobs + 0.09, top_p=0.9).findings[0]
    assert causes_of(finding) == {"logprob-mode": "suspected"} and "to every logprob" in finding.causes[0].detail


@engine
def test_copies_of_the_rollout_that_chose_a_change_prove_nothing(diagnosed):
    finding = diagnosed(lambda logprobs: logprobs, rows=[0] * 12, temperature=0.7).findings[0]
    assert causes_of(finding) == {"logprob-mode": "suspected"} and "before the temperature" in finding.causes[0].detail
    assert "hardly larger" not in finding.causes[0].detail
    assert "Suspected cause: logprob-mode." in finding.summary and "No cause" not in finding.summary


@engine
def test_a_checkpoint_is_not_confirmed_for_its_neighbour(diagnosed, llama, tmp_path):
    torch.manual_seed(0)
    model = generator_faults.load(llama, "float32")
    for name, step in {"near": 0.01, "held": 0.0003}.items():
        for parameter in model.parameters():
            parameter.data += step * torch.randn_like(parameter)
        model.save_pretrained(tmp_path / name)
    options = {"checkpoints": [tmp_path / "near", tmp_path / "held"]}
    result = diagnosed(
        lambda values: values, model=generator_faults.load(tmp_path / "held", "bfloat16"), options=options
    )
    said = {(cause.evidence, cause.detail.partition(",")[0][-4:]) for cause in result.findings[0].causes}
    assert ("confirmed", "near") not in said and "held" in {name for _, name in said}


def test_a_quantization_keeps_the_rounding_of_the_weights_that_it_leaves():
    item = quantized_after_loading("int8/channel", loaded="bfloat16")
    assert edited(Recipe(), (item,)).weights == "int8/channel/bfloat16+bfloat16"


def without_a_model(rows):
    """An output with a logprob for every token but the first."""
    places = [(row, at, 0, 0.0) for row, own in enumerate(rows) for at in range(1, len(own))]
    sequences = {row: TokenSequence(own, 1) for row, own in enumerate(rows)}
    replay = LogprobReplay(SimpleNamespace(quantizes_activations=False), sequences, "cpu")
    return Logprobs(replay, pd.DataFrame(places, columns=["row", "position", "token", "logprob"]), Recipe(), ())


@pytest.mark.parametrize(("times_the_floor", "expected"), [(1.3, True), (8, False)])
def test_bfloat16_is_not_taken_for_float16_where_a_few_tokens_have_most_of_the_error(times_the_floor, expected):
    output, draw = without_a_model([list(range(501))]), np.random.default_rng(0)
    floor, errors = 0.01 * draw.lognormal(0, 2, (2, 500)) * [[1], [times_the_floor]]
    found = Fit(output, (), np.full((500, 1), -3.0), errors, Floor.of(floor), "float16")
    assert np.median(errors) < 2.5 * floor.mean() and output.has_precision(found) == expected


def test_a_shared_start_counts_once():
    output = without_a_model([[1, 2, 3, 4], [1, 2, 3], [1, 2, 5, 6], [1, 2, 5, 6]])
    distinct = output.tokens.loc[output.distinct(output.entries), ["row", "position"]]
    assert distinct.to_numpy().tolist() == [[0, 1], [0, 2], [0, 3], [2, 2], [2, 3]]


def test_a_constant_follows_an_effect_only_until_it_is_set_beside_it():
    draw = np.random.default_rng(0)
    effect, noise, rounding = 0.09 + draw.normal(0, 0.02, 600), draw.normal(0, 0.03, 600), draw.normal(0, 0.03, 600)
    assert slope_of(0.09 + noise, effect, [rounding])[0] == pytest.approx(1, abs=0.1)
    assert slope_of(0.09 + noise, effect, [rounding, np.ones(600)])[0] == pytest.approx(0, abs=0.2)
    assert slope_of(effect + noise, effect, [rounding, np.ones(600)])[0] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("on_likely_tokens", "expected"), [(0.001, False), (0.02, True)])
def test_an_error_on_likely_tokens_is_a_pattern_though_the_mean_hides_it(on_likely_tokens, expected):
    truth, floor, errors = (np.repeat(values, 50) for values in ([-4, -0.01], [0.04, 0.001], [0.04, on_likely_tokens]))
    output = without_a_model([list(range(101))])
    fit = Fit(output, (), truth[:, None], errors, Floor(floor, floor, floor, floor[:, None]), "bfloat16")
    assert output.leaves_a_pattern(fit, output.entries) is expected


@engine
def test_a_fitted_value_does_not_blame_its_field(llama, tmp_path):
    """As when dynamic NTK scaling raises the base within the trained length."""
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = tiny_checkpoints.with_config(llama, tmp_path / "a", rope_parameters=rope)
    scaled = tiny_checkpoints.with_config(llama, tmp_path / "b", rope_parameters=rope | {"rope_theta": 1.35e5})
    finding = from_model(model, generator_faults.load(scaled, "float32"))
    (cause,) = finding.causes
    assert cause.evidence == "confirmed" and "misreads" not in cause.detail and "formula" in cause.remedy
    assert "computes as if `rope_theta` were about 135000, where the model says 10000" in cause.detail


@engine
@pytest.mark.parametrize(
    ("architecture", "is_masked", "cause", "action"),
    [
        ("GPT-2", True, "position-ids", "counts left padding in its position ids"),
        ("Llama", False, "padding", "attends to left padding"),
    ],
)
def test_left_padding_that_leaks(tmp_path, architecture, is_masked, cause, action):
    folder, texts = tiny_checkpoints.save(architecture, tmp_path)[0], PROMPTS[:6]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows, pad = tokenizer(texts).input_ids, nd.Lab(folder).reference.facts["pad_id"]
    width = max(map(len, rows))
    padded = torch.tensor([[pad] * (width - len(row)) + row for row in rows])
    mask = torch.tensor([[int(not is_masked)] * (width - len(row)) + [1] * len(row) for row in rows])
    with torch.no_grad():
        values = generator_faults.load(folder, "float32")(padded, attention_mask=mask).logits
    picked = values[:, :-1].log_softmax(-1).gather(2, padded[:, 1:, None])[..., 0]
    finding = from_values(folder, [own[width - len(row) :].tolist() for own, row in zip(picked, rows)], texts)
    assert causes_of(finding) == {cause: "confirmed"}
    assert f"{action} (prompts in one batch)" in finding.causes[0].detail


@engine
def test_a_bias_of_the_head_that_is_not_loaded(tmp_path):
    folder = tiny_checkpoints.save("Llama", tmp_path / "llama")[0]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.PhiForCausalLM(transformers.PhiConfig(vocab_size=512, tie_word_embeddings=True, **sizes))
    model.lm_head.bias.data.normal_(std=0.1)
    model.save_pretrained(folder)
    model.lm_head.bias.data.zero_()
    finding = from_model(folder, model.eval())
    assert causes_of(finding) == {"weights": "confirmed"} and "`lm_head.bias`" in finding.causes[0].detail


@engine
def test_only_what_was_tried_is_ruled_out(llama):
    model = generator_faults.load(llama, "float32")
    model.lm_head.weight.data[::8] = 0
    finding = from_model(llama, model)
    parts = {entry["part"] for entry in finding.metrics["tried"]}
    assert not finding.causes and {"a bias or norm weight left unloaded", "a KV cache in FP8"} <= parts
    assert not [part for part in parts if "checkpoint" in part] and "adapter" not in finding.metrics["ruled_out"]


@engine
def test_a_search_stops_at_its_limit_and_confirms_nothing(diagnosed, monkeypatch):
    def stopped(checks):
        """The clock runs out at that many looks."""
        looks = itertools.count()
        monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=lambda: 1e9 * (next(looks) > checks)))
        return diagnosed(lambda logprobs: logprobs, "float32", temperature=0.7), next(looks)

    whole, needed = stopped(math.inf)
    assert causes_of(whole.findings[0]) == {"logprob-mode": "confirmed"}
    for checks, causes in ((0, {}), (needed // 2, {"logprob-mode": "suspected"})):
        result = stopped(checks)[0]
        finding = result.findings[0]
        assert (finding.verdict, causes_of(finding), finding.metrics["ruled_out"]) == ("defect", causes, [])
        assert "`search_minutes`" in finding.summary and ("had tried any change" in finding.summary) == (not checks)
        title = figures.changes_tried([result]).get_label()
        assert ("suspected" in title.lower()) == bool(checks) and "reproduced" not in title


@pytest.mark.parametrize("minutes", [-1, math.nan, "10", None, True])
def test_a_bad_time_limit_is_refused(minutes):
    with pytest.raises(nd.InputError, match="`search_minutes`"), deadline.time_limit(minutes):
        pass


@engine
def test_one_long_rollout_gets_only_the_likeliest_changes(diagnosed, monkeypatch):
    replays, replay = [], LogprobReplay.answers
    monkeypatch.setattr(diagnosis, "LONG", 16)
    monkeypatch.setattr(LogprobReplay, "answers", lambda *given: replays.extend(given[1]) or replay(*given))
    finding = diagnosed(lambda logprobs: logprobs - (torch.arange(NEW) >= 24)[:, None] * 1.0, rows=[0]).findings[0]
    assert finding.verdict == "defect" and "at least three different rollouts" in finding.summary
    assert not any(own.recipe.config or own.recipe.unloaded for own in replays)


@engine
def test_most_edits_lose_on_a_glimpse_and_the_cause_does_not(diagnosed, monkeypatch):
    asked, answers = [], LogprobReplay.answers
    monkeypatch.setattr(LogprobReplay, "answers", lambda *given: asked.extend(given[1]) or answers(*given))
    finding = diagnosed(lambda logprobs: (1.3 * logprobs).log_softmax(-1)).findings[0]
    assert [cause.evidence for cause in finding.causes] == ["confirmed"]
    most = {own.recipe: len(own.tokens) for own in sorted(asked, key=lambda own: len(own.tokens))}
    skipping = [tokens for recipe, tokens in most.items() if recipe.skipped or recipe.scaled[1:] == (0,)]
    assert len(skipping) > 3 and set(skipping) == {GLIMPSED}


def test_a_temperature_that_was_not_stated_is_asked_for_first():
    assert "set `temperature` to 0.7. Have" in logits.other_temperature(1.0, 1 / 0.7).remedy
    assert logits.other_temperature(0.8, 1 / 0.7).remedy == logits.SAME_TEMPERATURE
