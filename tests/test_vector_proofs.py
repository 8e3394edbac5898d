"""What a proof about vectors or scores claims, on tiny models whose faults are planted here."""

import itertools
from types import SimpleNamespace

import generator_faults
import numpy as np
import planted
import pytest
import score_faults
import tiny_checkpoints
import torch
import transformers
from scipy.special import log_softmax, softmax
from support import BUNDLED, MINILM, SHORT, causes_of
from tiny_models import GROUPED, SMOLLM

import numdrift as nd
from numdrift import figures
from numdrift.causes.catalogue import cause
from numdrift.causes.explanation import Explanation, cleared, what_is_known
from numdrift.compare.logprobs.searching import next_step
from numdrift.engines.kinds import engine_named, with_advice
from numdrift.method import deadline
from numdrift.method.edits import edit
from numdrift.method.fit import fit
from numdrift.outputs.placement import Placement
from numdrift.outputs.scores import Scores
from numdrift.outputs.stage import Look
from numdrift.records.results import Finding
from numdrift.report.summary import ruled_out

engine = pytest.mark.engine
QUERIES = ("why is the sky blue", "how do tides work", "what do bees eat")
PAIRS = [(query, text) for query in QUERIES for text in SHORT[:6]]


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return score_faults.tiny_scorer(tmp_path_factory.mktemp("reranker"), "bert", MINILM, num_labels=1)


def diagnosed(model, values, inputs, **options):
    lab = nd.Lab(model)
    return lab.diagnose(lab.compare(lab.capture(values, inputs, dtype="float32")), **options)


@engine
def test_a_text_with_the_same_token_ids_is_not_held_out(models):
    model, texts = models.embedder("bert"), [SHORT[0], SHORT[0].upper(), f" {SHORT[0]}", SHORT[0].lower(), *SHORT[1:3]]
    vectors = planted.embed(model, texts, "float32", {"pooling": "max"})
    assert causes_of(diagnosed(model, vectors[:4], texts[:4]).finding) == {"pooling": "suspected"}
    (found,) = diagnosed(model, vectors, texts).finding.causes
    assert found.evidence == "confirmed" and "on 2 held-out texts" in found.detail


@engine
def test_a_pair_with_the_same_token_ids_is_not_held_out(reranker):
    spellings = (str.lower, str.upper, str.title, "{} ".format)
    pairs = [(spell(QUERIES[0]), again(SHORT[0])) for spell in spellings for again in spellings]
    values = score_faults.scores(reranker, pairs, "float32", {"prepare": lambda pair: pair[::-1]})
    finding = diagnosed(reranker, values, pairs).finding
    assert finding.verdict == "defect" and "confirmed" not in causes_of(finding).values()


@engine
@pytest.mark.parametrize(
    ("normalized", "shape", "expected", "words"),
    [
        (log_softmax, (1, -1), {"score-activation": "suspected", "weights": "suspected"}, "log softmax over all"),
        (log_softmax, (3, -1), {"score-activation": "confirmed"}, "log softmax over each query's documents"),
        (softmax, (1, -1), {"score-activation": "confirmed"}, "a softmax over all"),
        (lambda logits, _: logits - 8.62, (1, -1), None, ""),
    ],
)
def test_scores_that_are_normalized_over_the_documents(reranker, normalized, shape, expected, words):
    logits = score_faults.scores(reranker, PAIRS, "float32", {"activations": []}).reshape(shape)
    finding = diagnosed(reranker, normalized(logits, 1).ravel(), PAIRS).finding
    if expected:
        assert causes_of(finding) == expected and words in finding.causes[0].detail
    else:
        assert causes_of(finding) == {"score-activation": "confirmed", "weights": "confirmed"}
        assert "computes as if it added -8.62" in finding.causes[1].detail


@engine
def test_a_lost_window_is_called_lost(tmp_path):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM, model_input_names=["input_ids", "attention_mask"])
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
    config = transformers.ModernBertConfig(vocab_size=len(tokenizer), local_attention=8, **sizes, **tokens)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    texts = [text for text in BUNDLED if 60 < len(text) < 300][:8]
    unbounded = transformers.AutoModel.from_pretrained(tmp_path, local_attention=4096).eval()
    with torch.no_grad():
        vectors = [unbounded(**tokenizer(text, return_tensors="pt"))[0][0].mean(0).numpy() for text in texts]
    (found,) = diagnosed(tmp_path, np.array(vectors), texts).finding.causes
    assert (found.id, found.evidence) == ("attention-mask", "confirmed")
    assert "has no window in any layer, though the model's `local_attention` asks for one" in found.detail


@engine
@pytest.mark.parametrize("kind", ["vectors", "scores"])
def test_a_search_stops_at_its_limit_and_confirms_nothing(models, reranker, monkeypatch, kind):
    if kind == "vectors":
        model, inputs = models.embedder("bert"), SHORT
        values = planted.embed(model, inputs, "float32", {"pooling": "max"})
    else:
        model, inputs = reranker, PAIRS
        values = score_faults.scores(model, inputs, "float32", {"prepare": lambda pair: pair[::-1]})

    def stopped(checks):
        """The clock runs out at that many looks."""
        looks = itertools.count()
        monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=lambda: 1e9 * (next(looks) > checks)))
        return diagnosed(model, values, inputs), next(looks)

    whole, looks = stopped(np.inf)
    assert list(causes_of(whole.finding).values()) == ["confirmed"] and whole.finding.metrics["ruled_out"]
    for checks in (0, looks - 2):
        diagnosis = stopped(checks)[0]
        finding = diagnosis.finding
        assert finding.verdict == "defect" and "`search_minutes`" in finding.summary
        assert "confirmed" not in causes_of(finding).values() and not finding.metrics["ruled_out"]
        assert "confirmed cause" not in figures.hypotheses([diagnosis]).get_label().lower()


def test_ruled_out_names_the_parts_that_ran():
    ran = {edit("weights", "", unloaded=name): name != "c" for name in "abc"}
    ran |= {edit("weights", "", checkpoint=("old", "")): False, edit("pooling", "", pooling=("max",)): True}
    ran |= {edit("config", "", config=(str(number),)): not number for number in range(20)}
    finding = Finding("engine", "defect", "", metrics=cleared(ran, ["weights", "config", "adapter"]))
    assert finding.metrics["ruled_out"] == ["weights"]
    assert ruled_out(SimpleNamespace(checks=[SimpleNamespace(finding=finding)])) == [
        "a bias or norm weight left unloaded (the 2 of 3 variants that the model could run)"
    ]


def test_suspects_that_remove_most_of_the_error_come_first():
    suspects = [cause(name, "suspected", "") for name in ("pooling", "prompt")]
    said = what_is_known(suspects, 0.996)
    assert said.startswith("Suspected causes: pooling and prompt.") and "99.6% of the error" in said


def test_advice_leaves_out_a_setting_that_the_engine_has():
    def remedy(settings):
        return with_advice([cause("config", "confirmed", "")], engine_named("vllm"), settings)[0].remedy

    assert "`model_impl=transformers`" in remedy({"transformers_backend": False})
    assert "model_impl" not in remedy({"transformers_backend": True}) + remedy({"model_impl": "transformers"})


@pytest.mark.parametrize(
    ("kind", "stage", "notebook", "words"),
    [("vllm", "", "layer_trace", "run"), ("vllm", "head", None, "for head"), ("python", "", None, "hidden states")],
)
def test_the_next_step_fits_the_engine_and_what_was_done(kind, stage, notebook, words):
    comparison = SimpleNamespace(right_parts=[], precision="float32")
    comparison.spec, comparison.setup = (
        SimpleNamespace(engine=engine_named(kind)),
        SimpleNamespace(software=engine_named(kind)),
    )
    comparison.search = Explanation("float32", 10, look=Look(Placement(stage, [], {}, []) if stage else None))
    found, advice = next_step(comparison)
    assert found == notebook and words in advice and ("layer_trace" in advice) == bool(notebook)


@engine
def test_an_embedder_that_takes_the_wrong_expert(tmp_path):
    folder = tiny_checkpoints.save("Qwen3-MoE", tmp_path)[0]
    model, tokenizer = generator_faults.load(folder, "float32"), transformers.AutoTokenizer.from_pretrained(folder)

    def skip_the_second(_, given, output):
        best = output[0].float().softmax(-1).topk(3)
        weights = best.values[:, ::2]
        return output[0], weights / weights.sum(-1, keepdim=True), best.indices[:, ::2]

    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(skip_the_second)
    with torch.no_grad():
        vectors = torch.stack([model.model(torch.tensor([ids]))[0][0, -1] for ids in tokenizer(SHORT).input_ids])
    lab = nd.Lab(folder, "embeddings")
    capture = lab.capture(vectors, SHORT, dtype="float32")
    assert causes_of(lab.diagnose(lab.compare(capture)).finding) == {"routing": "confirmed"}


@engine
def test_a_reranker_with_experts_is_proven_against_the_floor_of_its_verdict(tmp_path):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, **GROUPED}
    model = score_faults.tiny_scorer(tmp_path, "qwen3_moe", SMOLLM, num_labels=1, **experts)
    lab = nd.Lab(model)
    capture = lab.capture(score_faults.scores(model, PAIRS, "bfloat16", {}), PAIRS, dtype="bfloat16")
    output = Scores(lab.reference, capture, ("bfloat16",))
    assert np.array_equal(lab.compare(capture).floor, fit(output).floor.each)
    without_effect = edit("weights", "", head_scale=1.0)
    assert fit(output, (without_effect,)).floor.each[0] == pytest.approx(fit(output).floor.each[0], rel=0.5)
