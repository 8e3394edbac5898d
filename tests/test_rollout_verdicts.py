"""No pass on what was not judged, no fault averaged away, and no blame for a convention. Faults are planted."""

import json

import generator_faults
import pytest
import tiny_checkpoints
import torch
import transformers
from support import causes_of

import numdrift as nd

pytestmark = pytest.mark.engine
PROMPT = 12


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its weights are float32, as a trainer saves them."""
    path = tmp_path_factory.mktemp("llama")
    saved = tiny_checkpoints.save("Llama", path, initializer_range=0.15, max_position_embeddings=1024)[1]
    model = generator_faults.load(saved, "float32")
    for parameter in model.parameters():
        parameter.data = parameter * (1 + 0.01 * torch.randn_like(parameter))
    model.save_pretrained(saved)
    return saved


def unfiltered(logits):
    return logits


def top_p(p):
    def kept(logits):
        ordered, order = logits.sort(descending=True)
        mass = ordered.softmax(1)
        return logits.masked_fill(
            order.new_zeros(order.shape).bool().scatter(1, order, mass.cumsum(1) - mass >= p), -1e9
        )

    return kept


def min_p(p):
    return lambda logits: logits.masked_fill(logits.softmax(1) < p * logits.softmax(1).amax(1, keepdim=True), -1e9)


@torch.no_grad()
def sampled(model, rollouts, new, draw=unfiltered, temperature=1.0, seed=0, trainer=None):
    """The sampler decodes with a cache, and reports what it draws from. The trainer normalizes over the same tokens."""
    torch.manual_seed(seed)
    ids, cache, steps = torch.randint(4, 512, (rollouts, PROMPT)), None, []
    for _ in range(new):
        output = model(ids if cache is None else ids[:, -1:], past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        steps.append(draw(output.logits[:, -1].float() / temperature).log_softmax(1))
        ids = torch.cat([ids, torch.multinomial(steps[-1].exp(), 1)], 1)
    sampler = torch.stack(steps, 1)
    again = (trainer or model)(ids).logits[:, PROMPT - 1 : -1].float() / temperature
    sides = {"logprobs": sampler, "trainer_logprobs": again.masked_fill(sampler < -1e8, -1e9), "whole": again}
    sides["raw"] = again * temperature
    picked = {name: own.log_softmax(2).gather(2, ids[:, PROMPT:, None])[..., 0].tolist() for name, own in sides.items()}
    return [
        {"prompt_ids": row[:PROMPT], "completion_ids": row[PROMPT:], **{name: own[at] for name, own in picked.items()}}
        for at, row in enumerate(ids.tolist())
    ]


@pytest.fixture(scope="module")
def model(folder):
    return generator_faults.load(folder, "bfloat16")


@pytest.fixture(scope="module")
def trainer(folder):
    own = generator_faults.load(folder, "bfloat16")
    own.set_attn_implementation("sdpa")
    return own


@pytest.fixture(scope="module")
def good(model, trainer):
    return sampled(model, 32, 32, trainer=trainer)


@pytest.fixture
def compared(folder, tmp_path):
    def of(records, spec="dtype=bfloat16", checkpoints=None, mode="", **stated):
        """With `checkpoints`, even none, it is diagnosed too."""
        (tmp_path / "r.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        lab = nd.Lab(folder, logprob_mode=mode)
        result = lab.compare(lab.capture(f"file:path={tmp_path}/r.jsonl,{spec}", generation=stated))
        return result if checkpoints is None else lab.diagnose(result, checkpoints=checkpoints)

    return of


def verdicts(result):
    return {f.subject.rpartition(" / ")[2]: "unjudged" if f.is_unjudged else f.verdict for f in result.findings}


def renamed(records, **names):
    return [
        {"prompt_ids": r["prompt_ids"], "completion_ids": r["completion_ids"]}
        | {new: r[old] for new, old in names.items()}
        for r in records
    ]


def lowered(records, by, where=lambda step: True):
    return [r | {"logprobs": [v - by * where(step) for step, v in enumerate(r["logprobs"])]} for r in records]


HEALTHY = {"sampler": "rounding", "trainer": "rounding"}


def test_healthy_sides_and_their_table(compared, good):
    result = compared(good)
    assert verdicts(result) == HEALTHY and result.outcome == "The gap between sampler and trainer is rounding"
    assert result.table["noise_ratio"].tolist() == pytest.approx(
        (result.table["error"] / result.table["floor"]).tolist()
    )


def test_placeholders_are_not_a_pass(compared, good):
    result = compared([r | {"logprobs": [0.0] * 32} for r in good])
    assert verdicts(result) == {"trainer": "rounding", "sampler": "unjudged"}
    assert compared([r | {"logprobs": [0.0] * 32} for r in good], "key=trainer_logprobs").verdict == "rounding"
    with pytest.raises(AssertionError, match="are 0, as placeholders"):
        nd.assert_rounding(result)


@pytest.mark.parametrize("name", ["sampler_logprobs", "vllm_logprobs", "rollout_logprobs"])
def test_a_field_whose_name_tells_its_side_is_judged(compared, good, name):
    records = renamed(lowered(good, 3), **{name: "logprobs", "trainer_logprobs": "trainer_logprobs"})
    assert verdicts(compared(records)) == {"sampler": "defect", "trainer": "rounding"}


def test_a_further_field_is_named_or_chosen_by_key(compared, good):
    records = [
        r | {"new_logprobs": wrong["logprobs"], "ref_logprobs": [-1] * 32} for r, wrong in zip(good, lowered(good, 3))
    ]
    result = compared(records)
    assert verdicts(result) == HEALTHY | {"other logprobs": "unjudged"} and result.verdict == "not-run"
    assert "not judged: new_logprobs." in result.finding.summary and "ref_logprobs" in str(result)
    assert verdicts(compared(records, "dtype=bfloat16,key=new_logprobs"))["sampler"] == "defect"
    assert verdicts(compared(records, "dtype=bfloat16,key=logprobs")) == HEALTHY
    with pytest.raises(nd.InputError, match=r"no logprobs in `old`.*new_logprobs"):
        compared(records, "key=old")


def test_a_side_that_some_rollouts_lack(compared, good):
    result = compared(good[:1] + [r | {"logprobs": None} for r in good[1:]])
    assert verdicts(result)["rest of the sampler"] == "unjudged" and "31 of 32" in result.finding.summary
    apart = compared([r | {("logprobs", "trainer_logprobs")[n % 2]: None} for n, r in enumerate(good)])
    assert apart.verdict == "not-run" and "not finite" not in str(apart) and "gap" not in apart.outcome


def test_what_a_trainer_saved_needs_both_sides(compared, good):
    of_trl = renamed(good, sampling_per_token_logps="logprobs")
    assert verdicts(compared(of_trl)) == {"sampler": "rounding", "trainer": "unjudged"}
    for records, spec in ((of_trl, "key=sampling_per_token_logps"), (renamed(good, logprobs="logprobs"), "")):
        result = compared(records, f"dtype=bfloat16,{spec}".rstrip(","))
        assert verdicts(result) == {"sampler": "rounding", "trainer": "not-run"} and result.verdict == "rounding"


def test_a_trainer_that_copies_the_sampler(compared, good):
    result = compared(renamed(good, rollout_log_probs="logprobs", old_log_probs="logprobs"))
    assert verdicts(result) == {"sampler": "rounding", "trainer": "unjudged"} and "bypass_mode" in str(result)


def test_a_fault_in_the_first_token_or_late(compared, good, model):
    first = compared(lowered(good, 0.4, lambda step: step == 0)).finding
    assert first.verdict == "defect" and "in the first scored token of each rollout" in first.summary
    late = compared(lowered(sampled(model, 4, 500), 0.35, lambda step: step >= 450)).finding
    assert late.verdict == "defect" and "at positions 462 to 511" in late.summary


def test_one_broken_value_names_its_rollout(compared, good):
    for value, words in ((0.01, "above 0"), (float("nan"), "NaN")):
        records = [r | {"mask": [0] * 32} if n < 3 else r for n, r in enumerate(good)]
        records[10] = good[10] | {"logprobs": [value, *good[10]["logprobs"][1:]]}
        finding = compared(records).finding
        assert (finding.verdict, finding.metrics["worst_row"]) == ("defect", 10) and words in finding.summary


@pytest.mark.parametrize(("dtype", "new"), [("bfloat16", 1), ("bfloat16", 3), ("float32", 1)])
def test_a_few_healthy_tokens_pass_and_wrong_ones_do_not(compared, folder, dtype, new):
    records = renamed(sampled(generator_faults.load(folder, dtype), 15, new, seed=3), logprobs="logprobs")
    assert {compared([record] * 4, f"dtype={dtype}").verdict for record in records} == {"rounding"}
    assert compared(lowered(records[:1], 2), f"dtype={dtype}").verdict == "defect"


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("draw", "stated"),
    [
        (top_p(0.8), {"top_p": 0.8}),
        (lambda logits: top_p(0.8)(min_p(0.1)(logits)), {"top_p": 0.8, "min_p": 0.1}),
        (lambda logits: min_p(0.1)(top_p(0.8)(logits)), {"top_p": 0.8, "min_p": 0.1}),
    ],
)
def test_sides_that_both_renormalize_are_right(compared, folder, dtype, draw, stated):
    records = sampled(generator_faults.load(folder, dtype), 16, 32, draw, 0.7)
    result = compared(records, f"dtype={dtype}", [], temperature=0.7, **stated)
    assert verdicts(result) == HEALTHY and result.finding.metrics["logprob_mode"] == "processed"
    one_sided = renamed(records, logprobs="logprobs", trainer_logprobs="whole")
    result = compared(one_sided, f"dtype={dtype}", temperature=0.7, **stated)
    assert verdicts(result) == {"sampler": "defect", "trainer": "rounding"}


def test_raw_logprobs_are_right_only_if_all_sides_have_them(compared, model):
    records = sampled(model, 8, 32, temperature=0.7)
    assert compared(renamed(records, logprobs="raw"), temperature=0.7).verdict == "rounding"
    assert compared(renamed(records, logprobs="raw"), temperature=0.7, mode="tempered").verdict == "defect"
    mixed = compared(renamed(records, logprobs="logprobs", trainer_logprobs="raw"), temperature=0.7)
    assert verdicts(mixed) == {"sampler": "rounding", "trainer": "defect"}
    shifted = [r | {"logprobs": r["raw"], "trainer_logprobs": [*r["raw"][1:], -1.0]} for r in records]
    assert verdicts(compared(shifted, temperature=0.7)) == {"sampler": "rounding", "trainer": "defect"}
    late = renamed(sampled(model, 100, 32), logprobs="raw")
    late += [r | {"temperature": 0.7} for r in renamed(records, logprobs="raw")]
    assert compared(late).verdict == "rounding"


def test_an_unstated_filter_on_the_sampler_shows_by_its_sign(compared, model):
    result = compared(renamed(sampled(model, 16, 32, top_p(0.95)), logprobs="logprobs", trainer_logprobs="whole"))
    assert verdicts(result) == {"sampler": "defect", "trainer": "rounding"}
    assert result.sides["sampler"].sums.ratio_by_size < 4 and "too high" in result.finding.summary


def test_a_filter_that_is_on_no_list_is_not_confirmed_as_another(compared, model):
    typical = transformers.TypicalLogitsWarper(0.9)
    result = compared(
        renamed(sampled(model, 16, 32, lambda own: typical(None, own)), logprobs="logprobs"), checkpoints=[]
    )
    assert result.verdict == "defect" and "confirmed" not in causes_of(result.finding).values()


def test_the_rounding_of_weights_is_replayed(compared, folder, good, model):
    exact = generator_faults.load(folder, "float32")
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = sampled(exact, 32, 32)
    for records, weights in ((good, "bfloat16"), (under_autocast, "bfloat16/linear"), (sampled(exact, 8, 32), "")):
        result = compared(records)
        assert verdicts(result) == HEALTHY and result.sides["sampler"].expected.weights == weights
    rounded, unrounded = (compared(records).finding.metrics["floor"] for records in (good, sampled(exact, 32, 32)))
    assert rounded < 0.9 * unrounded


def test_named_checkpoints_are_tried_after_a_pass_too(compared, folder, good, tmp_path):
    older = {}
    for name, noise in (("twin", 1e-9), ("near", 1.5e-3)):
        torch.manual_seed(0)
        older[name] = generator_faults.load(folder, "float32")
        for parameter in older[name].parameters():
            parameter.data *= 1 + noise * torch.randn_like(parameter)
        older[name].save_pretrained(tmp_path / name)
    result = compared(good, checkpoints=[tmp_path / "twin", tmp_path / "near"])
    assert verdicts(result) == HEALTHY and "twin cannot be told apart" in result.finding.summary
    assert "may still hold the weights" in result.warnings[0]
    report = nd.Report(tmp_path / "out")
    report.add(result)
    assert "twin cannot be told apart" in (tmp_path / "out" / "issue.md").read_text()
    assert "closer to the model's than to those of" in result.finding.summary
    stale = renamed(sampled(generator_faults.load(tmp_path / "near", "bfloat16"), 12, 64), logprobs="logprobs")
    assert compared(stale).verdict == "rounding"
    assert causes_of(compared(stale, checkpoints=[tmp_path / "near"]).finding) == {"weights": "confirmed"}
    other = tiny_checkpoints.save("GPT-2", tmp_path / "other")[0]
    with pytest.raises(nd.InputError, match="has other tensors"):
        compared(good, checkpoints=[other])


def test_hints_about_the_dtype(compared, good):
    assert "state `dtype=bfloat16`" in compared(good, "dtype=float32").findings[0].summary
    assert "No dtype was stated" not in compared(good, "dtype=int8").findings[0].summary


def test_what_cannot_be_judged_is_refused(folder, good, tmp_path):
    (path := tmp_path / "r.jsonl").write_text(json.dumps(good[0]))
    with pytest.raises(nd.InputError, match="`reference` is `none`"):
        nd.Lab(folder, reference=False).capture(f"file:path={path}")
    lab = nd.Lab(folder)
    with pytest.raises(nd.InputError, match="`texts` would not be judged"):
        lab.capture(f"file:path={path}", ["a text"])
    rollouts = lab.capture(f"file:path={path}")
    path.write_text("")
    with pytest.raises(nd.InputError, match="has changed since"):
        lab.compare(rollouts)
    path.write_text(json.dumps(good[0] | {"top_p": 0.9}) + "\n" + json.dumps(good[1]))
    with pytest.raises(nd.InputError, match="record 2, states other filters"):
        lab.capture(f"file:path={path}")


def test_image_tokens_are_refused(tmp_path):
    folder = tiny_checkpoints.save("Llama", tmp_path / "model", image_token_id=300)[0]
    (tmp_path / "r.jsonl").write_text(json.dumps({"prompt_ids": [5, 300], "completion_ids": [6], "logprobs": [-1]}))
    with pytest.raises(nd.InputError, match="tokens that stand for images"):
        nd.Lab(folder).capture(f"file:path={tmp_path}/r.jsonl")
