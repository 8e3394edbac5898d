"""One engine against another, with the reference and without it."""

import json
import shutil

import numpy as np
import pytest
from support import SHORT, causes_of, numdrift_run

import numdrift as nd
from numdrift import experiments, figures
from numdrift.cli import main
from numdrift.notebook.parameters import ParityParameters
from numdrift.outputs.logprobs.errors import CACHED
from numdrift.outputs.pairs.logprobs import compare_generators
from numdrift.protocol.generation import Continuation
from numdrift.records.logprob_captures import Generation, LogprobCapture
from numdrift.records.spec import parse_spec
from numdrift.report.public import PublicView

VECTORS = np.random.default_rng(0).normal(size=(len(SHORT), 64))
EAGER, SDPA = "hf:attn_implementation=eager", "hf:attn_implementation=sdpa"


def moved(size, seed=1):
    return VECTORS + size * np.random.default_rng(seed).normal(size=VECTORS.shape)


@pytest.fixture
def bare(tmp_path):
    """Of a model that nobody but its engines knows."""
    return nd.Lab(tmp_path, reference=False)


@pytest.mark.parametrize(
    ("size", "settings", "expect", "verdict"),
    [
        (0, {"dtype": "float32"}, "identical", "identical"),
        (1e-6, {"dtype": "float32"}, "", "rounding"),
        (1e-6, {"dtype": "float32"}, "identical", "defect"),
        (5e-5, {"dtype": "float32"}, "", "inconclusive"),
        (5e-5, {"dtype": "float32", "tolerance": 1e-5}, "", "defect"),
        (5e-5, {"dtype": "float32", "tolerance": 1e-4}, "", "rounding"),
        (1e-3, {"dtype": "float32"}, "", "defect"),
        (1e-2, {"dtype": "bfloat16"}, "", "rounding"),
        (0.3, {}, "", "defect"),
    ],
)
def test_without_a_reference(bare, size, settings, expect, verdict):
    baseline = bare.capture(VECTORS, SHORT, dtype="float32")
    pair = bare.compare(bare.capture(moved(size), SHORT, **settings), baseline, expect)
    assert pair.verdict == verdict and "No reference ran" in pair.finding.summary


@pytest.mark.parametrize(
    ("movement", "gap", "verdict"),
    [(0, 3e-5, "inconclusive"), (2e-5, 3e-5, "rounding"), (1e-4, 1e-4, "inconclusive"), (0.1, 0.1, "defect")],
)
def test_a_baselines_own_movement_is_the_scale_unless_it_is_a_fault(bare, movement, gap, verdict):
    def encode(texts):
        return (VECTORS if texts == SHORT else moved(movement, 2))[[SHORT.index(text) for text in texts]]

    pair = bare.compare(bare.capture(moved(gap), SHORT, dtype="float32"), bare.capture(encode, SHORT, dtype="float32"))
    assert pair.verdict == verdict and pair.finding.metrics["own_movement"] == pytest.approx(movement, rel=0.5)


def test_bad_requests(bare):
    one, other = bare.capture(VECTORS, SHORT), bare.capture(VECTORS, SHORT[::-1], label="other")
    with pytest.raises(nd.InputError, match="different texts"):
        bare.compare(one, other)
    with pytest.raises(nd.InputError, match="against"):
        bare.compare(one)
    for values in ({"reference": "none"}, {"expect": "identical"}, {"against": ["hf", "st"]}):
        with pytest.raises(nd.InputError, match="against"):
            ParityParameters.checked(values)


def written(label, tokens, again=None, given=None):
    def generation(tokens, shift=0.0):
        top = [[(token, -1.0 + shift), (3 - token, -1.001)] for token in tokens]
        return Generation([[7, 8]], {}, [Continuation(tokens, [-1.0 + shift] * len(tokens), top)])

    capture = LogprobCapture(["a"], {"dtype": "bfloat16"}, {}, {}, spec=parse_spec(f"file:path=x,label={label}"))
    capture.generations["greedy"] = generation(tokens)
    if again is not None:
        capture.generations["again"] = generation(tokens, again)
    if given:
        capture.generations["given"] = Generation([[7, 8, 1, 1, 1]], {}, [Continuation([], [], [])])
        capture.scores["given"] = [given]
    return capture


def test_generators_meet_only_on_the_same_tokens(bare):
    one = written("a", [1, 1, 1])
    forked = compare_generators(bare.reference, one, written("b", [2, 2, 2]))
    assert set(forked.tokens["position"]) == {2} and forked.verdict == "rounding"
    scored = compare_generators(bare.reference, one, written("b", [2, 2, 2], given=[-1, -1, -1, -4]))
    assert set(scored.tokens["position"]) == {2, 3, 4} and scored.answer("logprobs").verdict == "defect"


def test_a_fault_of_the_prefix_cache_shows_against_an_engine_without_one(bare):
    off = written("off", [1, 1])
    assert compare_generators(bare.reference, written("on", [1, 1], again=0.0), off).verdict == "identical"
    pair = compare_generators(bare.reference, written("on", [1, 1], again=-2.0), off)
    assert pair.verdict == "defect" and set(pair.tokens["pass"][pair.tokens["error"] > 0]) == {CACHED}


@pytest.mark.engine
@pytest.mark.parametrize("reference", [True, False])
def test_two_healthy_attention_implementations(models, reference):
    embedder, generator = (nd.Lab(m, reference=reference) for m in (models.embedder("bert"), models.generator()))
    for dtype in ("float32", "bfloat16"):
        one, other = f"{EAGER},dtype={dtype}", f"{SDPA},dtype={dtype}"
        assert embedder.compare(embedder.capture(one, SHORT), other).verdict == "rounding"
        assert experiments.trace_layers(embedder, one, SHORT, against=other).verdict == "rounding"
    pair = generator.compare(generator.capture(one, SHORT[:3], generation={"new_tokens": 4, "samples": 16}), other)
    assert pair.verdict == "rounding" and figures.logprob_gaps([pair])


@pytest.mark.engine
def test_the_reference_says_which_side_is_wrong_and_why(models):
    lab, right, wrong = nd.Lab(models.embedder("bert")), "hf:dtype=float32", "hf:dtype=float32,pooling=cls"
    for one, other in ((right, wrong), (wrong, right)):
        finding = lab.diagnose(lab.compare(lab.capture(one, SHORT), other)).finding
        assert finding.metrics["wrong_sides"] == [wrong] and causes_of(finding) == {"pooling": "confirmed"}
    alike = lab.compare(lab.capture(wrong, SHORT), wrong)
    assert alike.verdict == "identical" and "both differ" in alike.warnings[0]
    with pytest.raises(nd.InputError, match="different models"):
        lab.compare(lab.capture(right, SHORT), f"hf:model={models.bare('llama')}")


@pytest.mark.engine
@pytest.mark.slow
def test_saved_traces_are_aligned_without_a_reference(models, tmp_path):
    from safetensors.torch import load_file, save_file

    model = models.embedder("bert")
    other = shutil.copytree(model, tmp_path / "other")
    tensors = load_file(other / "model.safetensors")
    tensors["encoder.layer.1.output.dense.weight"] *= 1.01
    save_file(tensors, other / "model.safetensors", {"format": "pt"})
    (tmp_path / "texts.json").write_text(json.dumps(SHORT))
    engines = [
        "--engine",
        f"hf:dtype=float32,model={other}",
        "--against",
        "hf:dtype=float32",
        "-p",
        "reference",
        "none",
    ]
    out, again = tmp_path / "out", tmp_path / "again"
    done = numdrift_run(
        "layer_trace", "--model", model, "--texts", tmp_path / "texts.json", *engines, "--out", out, "--check"
    )
    assert done.returncode == 1, done.stdout + done.stderr
    assert not (out / "logs" / "reference.log").exists() and "--against" in (out / "issue.md").read_text()
    assert main(["share", str(out), "--include-texts"]) == 0
    assert numdrift_run(out / "share-with-texts.zip", "--out", again, "--check").returncode == 1
    for result in (nd.load_result(folder / "layer_trace.json") for folder in (out, again)):
        assert [(f.verdict, f.where) for f in result.findings] == [("defect", "layers.1.mlp.down")]
        assert not PublicView(result).sentences.has_left_out
