"""Triage from saved vectors. The faults come from benchmarks/planted.py, which shares no code with the replay."""

import random
import shutil

import numpy as np
import pytest
from support import BUNDLED, FIXTURES, MINILM, causes_of, plotted, script_fails, slow, triaged

from numdrift import figures, load_capture
from numdrift.engines.reference import Reference

pytestmark = pytest.mark.engine
TEXTS = [text for text in BUNDLED if len(text) < 330][:24]
E5 = "intfloat/e5-small-v2"


@pytest.fixture
def saved(out, tmp_path):
    def triage(vectors, dtype="float32", model=MINILM, texts=TEXTS):
        np.save(tmp_path / "v.npy", vectors)
        engine = {"kind": "file", "path": tmp_path / "v.npy", **({"dtype": dtype} if dtype else {})}
        return triaged(out, model, texts, engine)

    return triage


def embed(fault, dtype="float32", model=MINILM, texts=TEXTS):
    import planted

    return planted.embed(model, texts, dtype, fault)


@pytest.mark.parametrize(
    ("fault", "expected", "said"),
    [
        ({"change_ids": lambda row: row[:-1]}, {"special-tokens"}, "The engine omits `[SEP]` at the end."),
        ({"tokenizer": {"do_lower_case": False}}, {"text-normalization"}, "keeps case"),
        ({"max_length": 19, "truncation_side": "left"}, {"truncation"}, "to their last 19 tokens"),
        slow({"position_shift": 37}, {"position-ids"}, "by +37"),
        ({"may_see": lambda q, k: (q - k).abs() <= 11}, {"attention-mask"}, "only 11 tokens"),
        ({"pool_pads": True, "batch_size": 5}, {"padding"}, "batches of 5"),
        ({"config": {"hidden_act": "gelu_new"}}, {"activation"}, "tanh GELU"),
        slow(
            {"change_weights": lambda n, t: 0 * t if n == "encoder.layer.3.output.dense.bias" else t},
            {"weights"},
            "layer.3",
        ),
        ({"dtype": "bfloat16"}, {"precision"}, "computes in bfloat16"),
        ({"cut_after": 100}, {"dimensions"}, "first 100 of 384 dimensions, and does not normalize them again"),
        ({"prefix": "query: ", "pooling": "cls"}, {"prompt", "pooling"}, '"query: "'),
        ({"toggle_normalize": True, "afterwards": lambda v: v[::-1]}, {"normalization", "order"}, "in reverse order"),
    ],
    ids=lambda value: "+".join(sorted(value)) if isinstance(value, set) else "",
)
def test_causes_and_their_parameters_are_found(saved, fault, expected, said):
    run = saved(embed(fault))
    (finding,) = run.result.findings
    assert (finding.verdict, causes_of(finding)) == ("defect", dict.fromkeys(expected, "confirmed")), run.report
    assert said in " ".join(cause.detail for cause in finding.causes)


def remarks_in(figure):
    return [text.get_text() for text in figure.axes[0].texts if text.get_text()]


def test_the_figure_shows_what_was_ruled_out(saved):
    run = saved(embed({"pooling": "max"}))
    figure = figures.hypotheses(run.measured)
    remarks = remarks_in(figure)
    assert "cause: pooling" in figure.get_label() and remarks[1] == "confirmed" and remarks.count("not it") >= 5
    assert run.result.findings[0].where == "pooler"
    labels = {trial.edit.cause: trial.edit.label.public() for trial in run.measured[0].search.closest_by_cause}
    assert labels["pooling"] == "uses max pooling" and '"' not in labels["prompt"]
    by_position = figures.errors_by_text(run.measured).axes[0]
    comparison = run.measured[0].comparison
    assert np.array_equal(plotted(by_position, "against the reference"), comparison.ratios)
    assert plotted(by_position, "against the reference with the bug").max() < comparison.limits.defect


def test_a_matching_bug_that_is_no_cause_is_small_only_if_the_reference_matches_too(saved):
    healthy = remarks_in(figures.hypotheses(saved(embed({}, "bfloat16"), "bfloat16").measured))
    assert healthy[0] == "matches" and "too small on the few texts" in healthy and "comes close too" not in healthy
    (diagnosis,) = saved(embed({"pooling": "max"})).measured
    trials = diagnosis.search.trials
    trials[:] = [trial._replace(ratio=1) if trial.edit.cause == "prompt" else trial for trial in trials]
    faulty = remarks_in(figures.hypotheses([diagnosis]))
    assert faulty[0] == "does not match" and faulty.count("comes close too") == 1


def test_quantized_weights(saved):
    import faults

    run = saved(embed(faults.quantization(random.Random(0), MINILM, "float32")))
    assert causes_of(run.result.findings[0]) == {"quantization": "confirmed"}


@pytest.mark.slow
def test_pytorchs_dynamic_quantization_is_named(saved):
    import torch

    def quantize(model):
        torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)

    assert set(causes_of(saved(embed({"tamper": quantize})).result.findings[0])) == {"quantization"}


def test_a_change_that_no_edit_replays_gets_no_lead(saved):
    import faults

    (finding,) = saved(embed(faults.OUTSIDE["MLP scale"](random.Random(0), MINILM, "float32"))).result.findings
    assert (finding.verdict, finding.causes) == ("defect", [])
    assert "`triage` on the live engine" in finding.summary and "layer_trace" not in finding.summary


@pytest.mark.slow
def test_a_cause_is_confirmed_on_the_texts_that_it_explains_and_the_others_are_listed(saved):
    vectors = embed({"pooling": "cls"})
    struck = [row for row, text in enumerate(TEXTS) if any(map(str.isdecimal, text))]
    vectors[struck, :20] = 0
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    (finding,) = saved(vectors).result.findings
    assert causes_of(finding) == {"pooling": "confirmed"} and finding.metrics["unexplained_rows"] == struck
    assert "Only texts with digits are wrong." in finding.summary
    assert "vLLM" not in finding.causes[0].remedy


def test_a_skipped_dense_module_on_a_decoder(saved, models):
    model = models.embedder("llama", pooling="lasttoken", dense=24)
    run = saved(embed({"skip_dense": True}, model=model), model=model)
    assert causes_of(run.result.findings[0]) == {"missing-module": "confirmed"}


@pytest.mark.parametrize(("dtype", "stated"), [("float32", "float32"), ("bfloat16", "bfloat16"), ("bfloat16", None)])
def test_healthy_vectors_have_no_fault(saved, dtype, stated):
    (finding,) = saved(embed({"batch_size": 4}, dtype), stated).result.findings
    assert (finding.verdict, set(causes_of(finding))) == ("rounding", set() if stated else {"precision"})


def test_an_unstated_dtype_does_not_hide_a_small_fault(saved):
    run = saved(embed({"config": {"hidden_act": "gelu_new"}}), None)
    (finding,) = run.result.findings
    assert (finding.verdict, causes_of(finding)) == ("defect", {"activation": "confirmed"})
    assert "The error is small" in finding.summary and script_fails(run.report)


def test_beyond_the_sample_no_slow_precision_runs_and_a_shuffle_is_still_found(saved, monkeypatch):
    monkeypatch.setattr("numdrift.engines.reference.SAMPLE", 10)
    monkeypatch.setattr("numdrift.causes.detectors.rows.MOST_ASSIGNED", 6)
    costly, call = set(), Reference.call

    def watched(reference, op, **arguments):
        if arguments.get("precision") in ("float64", "bfloat16"):
            costly.update(text for _, text in arguments["jobs"])
        return call(reference, op, **arguments)

    monkeypatch.setattr(Reference, "call", watched)
    texts = [text + " And so on." for text in TEXTS] + ["n/a"] * 8
    shuffled = np.random.default_rng(0).permutation(embed({}, "bfloat16", texts=texts))
    assert causes_of(saved(shuffled, "bfloat16", texts=texts).result.findings[0]) == {"order": "confirmed"}
    assert 0 < len(costly) <= 10


def test_one_failing_text_cannot_both_choose_and_confirm(saved):
    texts = [*(text for text in TEXTS if len(text) < 60), max(TEXTS, key=len)]
    (finding,) = saved(embed({"max_length": 40}, texts=texts), texts=texts).result.findings
    assert causes_of(finding) == {"truncation": "suspected"}


@pytest.mark.slow
def test_noise_of_a_lower_dtypes_size_is_not_called_precision(saved):
    healthy = embed({})
    (finding,) = saved(healthy + np.random.default_rng(0).normal(size=healthy.shape) * 5e-5).result.findings
    assert (finding.verdict, finding.causes) == ("defect", [])


def test_overflow_is_confirmed_only_on_the_texts_that_overflow(saved, models, tmp_path):
    import transformers

    model = tmp_path / "loud"
    shutil.copytree(models.embedder("llama", pooling="lasttoken"), model)
    network, tokenizer = (
        transformers.AutoModel.from_pretrained(model),
        transformers.AutoTokenizer.from_pretrained(model),
    )
    network.embed_tokens.weight.data[tokenizer(" the")["input_ids"], 3] = 1e5
    network.save_pretrained(model)
    vectors = embed({}, "float16", str(model))
    broken = np.isnan(vectors).any(1)
    assert 0 < broken.sum() < len(TEXTS)
    assert causes_of(saved(vectors, "float16", str(model)).result.findings[0]) == {"overflow": "confirmed"}
    vectors[np.flatnonzero(~broken)[0]] = np.nan
    assert causes_of(saved(vectors, "float16", str(model)).result.findings[0]) == {"overflow": "suspected"}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.slow
def test_the_real_running_sum_from_saved_vectors_alone(saved, dtype):
    capture = load_capture(FIXTURES / f"vllm-0.8.5-{dtype}.safetensors")
    (finding,) = saved(capture.vectors[:48], dtype, E5, capture.texts[:48]).result.findings
    assert (causes_of(finding), finding.where) == ({"running-sum": "confirmed"}, "pooler")
    starts = [start for start in capture.step_starts() if start < 48]
    assert all(str(start) in finding.causes[0].detail for start in starts[1:])


@pytest.mark.slow
def test_another_fault_of_the_running_sums_size_is_rejected(saved):
    """Text by text the same error size as the real bug, but spread evenly over the coordinates."""
    healthy = embed({}, "bfloat16")
    sizes = np.linalg.norm(embed({"running_sum": (10**6, False)}, "bfloat16") - healthy, axis=1, keepdims=True)
    noise = np.random.default_rng(0).normal(size=healthy.shape) * sizes / np.sqrt(healthy.shape[1])
    (finding,) = saved(healthy + noise, "bfloat16").result.findings
    assert finding.verdict == "defect" and "running-sum" not in causes_of(finding)
