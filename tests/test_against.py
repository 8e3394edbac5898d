"""One engine against another, with the reference and without it."""

import json
import shutil

import numpy as np
import pytest
from support import SHORT, causes_of, numdrift_run

import numdrift as nd
from numdrift import experiments, figures
from numdrift.cli import main
from numdrift.compare.logprobs.against import compare_generators
from numdrift.compare.logprobs.passes import CACHED
from numdrift.engines.spec import parse_spec
from numdrift.measure.scale import WeightRounding, unshared_part
from numdrift.notebook import start
from numdrift.notebook.parameters import ParityParameters
from numdrift.protocol.capture import Continuation
from numdrift.protocol.inputs import Input, as_inputs
from numdrift.records.captures import Exchange, Generation, LogprobCapture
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

    capture = LogprobCapture(
        as_inputs(["a"]), {"dtype": "bfloat16"}, {}, {}, spec=parse_spec(f"file:path=x,label={label}")
    )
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
    if reference:  # both round the float32 weights alike
        assert pair.tokens["floor"].mean() < np.hypot(*(side.tokens["floor"].mean() for side in pair.judged))


@pytest.mark.engine
def test_the_reference_says_which_side_is_wrong_and_why(models):
    lab, right, wrong = nd.Lab(models.embedder("bert")), "hf:dtype=float32", "hf:dtype=float32,pooling=cls"
    for one, other in ((right, wrong), (wrong, right)):
        finding = lab.diagnose(lab.compare(lab.capture(one, SHORT), other)).finding
        assert finding.metrics["wrong_sides"] == [wrong] and causes_of(finding) == {"pooling": "confirmed"}
    alike = lab.compare(lab.capture(wrong, SHORT), wrong)
    assert (alike.between.verdict, alike.verdict) == ("identical", "defect") and "both differ" in str(alike)
    with pytest.raises(AssertionError, match=r"\(2\): defect"):
        nd.assert_rounding(alike)
    assert [causes_of(own) for own in lab.diagnose(alike).findings] == [{}, *[{"pooling": "confirmed"}] * 2]
    assert experiments.search_cost(lab, alike).verdict == "defect"
    assert "does not match Hugging Face" in figures.cosine_by_position([alike]).get_label()
    traced = experiments.trace_layers(lab, wrong, SHORT, against=wrong)
    assert [(f.verdict, f.where) for f in traced.findings] == [("identical", None), *[("defect", "pooler")] * 2]
    guess = lab.replay(alike.capture, pooling="cls")
    assert lab.compare(alike.capture, guess).verdict == lab.compare(guess, alike.capture).verdict == "rounding"
    with pytest.raises(nd.InputError, match="different models"):
        lab.compare(lab.capture(right, SHORT), f"hf:model={models.bare('llama')}")


@pytest.mark.engine
def test_a_tolerance_for_the_gap_condemns_no_side(models):
    lab = nd.Lab(models.embedder("bert"))
    strict = lab.compare(lab.capture("hf:dtype=bfloat16,tolerance=1e-6", SHORT), "hf:dtype=bfloat16")
    assert [finding.verdict for finding in strict.findings] == ["identical"]
    lenient = lab.compare(
        lab.capture("hf:dtype=float32,pooling=cls,tolerance=5", SHORT), "hf:dtype=float32,pooling=cls"
    )
    assert lenient.verdict == "identical"


@pytest.mark.engine
def test_generators_that_share_a_fault(models):
    lab = nd.Lab(models.generator())
    truth = lab.compare(
        lab.capture(lambda texts: [np.zeros(len(ids) - 1) for ids in lab.reference.token_ids(texts)], SHORT[:3])
    ).tokens
    rows = [row["truth"].to_numpy() for _, row in truth.groupby("row")]

    def pair(factor):
        one, other = (lab.capture([factor * row for row in rows], SHORT[:3], dtype="float32", label=n) for n in "ab")
        return lab.compare(one, other)

    assert pair(1).verdict == "identical"
    assert [(f.subject, f.verdict) for f in pair(1.1).findings[1:]] == [
        ("a / logprobs", "defect"),
        ("b / logprobs", "defect"),
    ]
    assert figures.logprob_gaps([pair(1.1)]).get_label().endswith("but not with Hugging Face")


def scored(label, values):
    capture = LogprobCapture(
        as_inputs(["a"] * len(values)), {"dtype": "bfloat16"}, {}, {}, spec=parse_spec(f"file:path=x,label={label}")
    )
    prompts = [[row, *range(len(own))] for row, own in enumerate(values)]
    capture.generations["greedy"] = Generation(prompts, {}, [Continuation([], [], [])] * len(values))
    capture.scores["greedy"] = values.tolist()
    return capture


def test_a_fault_in_a_stretch_of_positions_is_not_averaged_away(bare):
    random = np.random.default_rng(0)
    values = -random.uniform(1, 9, (8, 400))
    noisy = values + random.laplace(0, 0.04, values.shape)
    assert compare_generators(bare.reference, scored("a", noisy), scored("b", values)).verdict == "rounding"
    noisy[:, -16:] -= 0.6
    pair = compare_generators(bare.reference, scored("a", noisy), scored("b", values))
    assert pair.verdict == "defect" and "The error lies" in pair.finding.summary


def test_an_impossible_logprob_is_a_defect_although_both_sides_give_it(bare):
    values = np.array([[-1.0, 0.6, -2.0]])
    assert compare_generators(bare.reference, scored("a", values), scored("b", values)).verdict == "defect"


def test_equal_numbers_of_tokens_are_not_identical_ids(bare):
    one, other = written("a", [1, 1]), written("b", [1, 1])
    one.exchanges, other.exchanges = ([Exchange(Input.of("a"), ids)] for ids in ([7, 8], 2))
    assert compare_generators(bare.reference, one, other).answer("token ids").verdict == "not-run"


@pytest.mark.parametrize(("followed", "expected"), [((1, 1), 0.2**0.5), ((1, 0.5), 0.6**0.5), ((1, 0), 1), ((0, 0), 1)])
def test_weights_leave_the_floor_as_far_as_both_sides_round_them(followed, expected):
    exact, weights, own, *noises = np.random.default_rng(0).normal(size=(5, 10_000))
    rounded = exact + 2 * weights
    sides = [
        WeightRounding(exact + part * 2 * weights + noise, exact, rounded, rounded + own)
        for part, noise in zip(followed, noises)
    ]
    assert unshared_part(sides) == pytest.approx(expected, abs=0.02)


@pytest.mark.engine
def test_rounded_weights_that_both_sides_share_are_no_noise(models):
    lab = nd.Lab(models.embedder("bert"))
    one, other = (lab.capture(f"{engine},dtype=bfloat16", SHORT) for engine in (EAGER, SDPA))

    def part(pair):
        return np.median(pair.floor / np.hypot(*(side.floor for side in pair.judged)))

    healthy = lab.compare(one, other)
    assert healthy.verdict == "rounding" and part(healthy) < 0.9
    keeps_float32 = lab.compare(one, lab.capture(lab.reference.truth(SHORT), SHORT, dtype="bfloat16"))
    assert keeps_float32.verdict == "rounding" and part(keeps_float32) == pytest.approx(1)


def test_a_reference_that_cannot_run_is_not_replaced_unasked(tmp_path):
    (tmp_path / "texts.json").write_text(json.dumps(SHORT))
    np.save(tmp_path / "vectors.npy", VECTORS)
    (model := tmp_path / "model").mkdir()
    saved = f"file:path={tmp_path / 'vectors.npy'},dtype=float32"
    given = {
        "model": str(model),
        "texts": str(tmp_path / "texts.json"),
        "engines": [saved],
        "against": f"{saved},label=b",
    }
    with pytest.raises(nd.InputError, match="reference none"):
        start("embedding_parity", given | {"out": str(tmp_path / "refused")})
    assert not start("embedding_parity", given | {"reference": "none", "out": str(tmp_path / "out")})[0].reference.runs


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
        assert not PublicView(result).unmarked
