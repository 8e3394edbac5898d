"""Faults that a mean hides, in made-up errors as heavy-tailed as a real model's."""

import numpy as np
import pandas as pd
import pytest

from numdrift.compare.logprobs.tokens import pattern_in_words
from numdrift.engines.logprob_replay import noise_ratio, patterns_of
from numdrift.measure.logprobs import logprob_limits, logprob_ratio
from numdrift.measure.patterns import Bias, Outlier, Patterns, is_impossible, sensitivity

LIMITS, PROMPT = logprob_limits("bfloat16"), 12


def table(rows, length, fault=lambda tokens: 0, seed=0, noise=0.05):
    draw, size = np.random.default_rng(seed), rows * length
    truth = -draw.exponential(1.5, size) * draw.choice([1, 0.01], size, p=[0.7, 0.3])
    scale = noise * sensitivity(truth) * draw.lognormal(0, 0.3, size)
    tokens = pd.DataFrame({"row": np.arange(size) // length, "position": PROMPT + np.arange(size) % length})
    tokens = tokens.assign(token=draw.zipf(1.3, size) % 5000, truth=truth, rounded=truth + draw.normal(0, scale))
    tokens["logprob"] = truth + draw.normal(0, scale) + fault(tokens)
    return tokens.assign(floor=(tokens["rounded"] - truth).abs(), error=(tokens["logprob"] - truth).abs())


@pytest.mark.parametrize(("rows", "length"), [(1, 64), (8, 8), (64, 64), (2, 4000), (200, 500)])
def test_healthy_errors_show_no_pattern(rows, length):
    assert max(noise_ratio(table(rows, length, seed=seed)) for seed in range(10)) <= LIMITS.rounding


@pytest.mark.parametrize(
    ("rows", "length", "is_wrong", "words"),
    [
        (16, 1200, lambda at: at >= 1024, "at positions 1,024 to 1,211"),
        (64, 64, lambda at: at == PROMPT, "in the first scored token of each rollout"),
        (8, 2000, lambda at: at % 16 == 0, "at position 0 of every block of 16"),
    ],
)
def test_a_fault_at_some_positions(rows, length, is_wrong, words):
    signs = np.random.default_rng(1).choice([-0.25, 0.25], rows * length)
    tokens = table(rows, length, lambda own: signs * is_wrong(own["position"]))
    assert logprob_ratio(tokens["error"].to_numpy(), tokens["floor"].to_numpy()) < LIMITS.defect
    assert noise_ratio(tokens) > LIMITS.defect
    assert words in pattern_in_words(Patterns().add(tokens).telling(LIMITS.defect), "rollout")


def test_a_fault_in_the_last_token_of_rollouts_of_any_length():
    tokens = table(64, 100, lambda own: -0.3 * (own["position"] == 40 + own["row"]))
    stretch = Patterns().add(tokens[tokens["position"] <= 40 + tokens["row"]]).stretch
    assert stretch.ratio > LIMITS.defect
    assert "in the last scored token of each rollout" in pattern_in_words(stretch, "rollout")


def test_an_error_in_all_tokens_is_given_no_place():
    signs = np.random.default_rng(1).choice([-0.1, 0.1], 64 * 64)
    stretch = Patterns().add(table(64, 64, lambda own: signs)).stretch
    assert stretch.ratio > LIMITS.rounding and pattern_in_words(stretch, "text") == ""


def test_batches_add_up_to_the_whole():
    tokens, summed = table(16, 300, lambda own: -0.2 * (own["position"] > 250)), Patterns()
    for _, batch in tokens.groupby(tokens["row"] // 4):
        summed.add(batch)
    assert summed.stretch.ratio == pytest.approx(Patterns().add(tokens).stretch.ratio, rel=0.01)
    assert (summed.stretch.first, summed.stretch.last) == (251, 311)


def test_copies_of_one_unlucky_token_make_no_stretch():
    tokens = table(1, 200)
    at = tokens["truth"].idxmin()
    tokens.loc[at, ["logprob", "error"]] = tokens["truth"][at] - 0.25, 0.25
    copies = pd.concat([tokens.assign(row=row) for row in range(32)], ignore_index=True)
    assert noise_ratio(copies) <= LIMITS.rounding


def test_a_bias_as_large_as_the_floor():
    tokens = table(8, 64, lambda own: -0.03 * sensitivity(own["truth"]) / 0.4)
    worst = patterns_of(tokens, tokens["error"]).worst
    assert isinstance(worst, Bias) and worst.ratio > LIMITS.defect and worst.same_sign > 400
    assert logprob_ratio(tokens["error"].to_numpy(), tokens["floor"].to_numpy()) < LIMITS.rounding


def test_the_bias_of_a_float32_sum_is_rounding():
    assert noise_ratio(table(64, 64, lambda own: 1e-5, noise=5e-6)) <= logprob_limits("float32").rounding


def test_one_nearly_certain_token_that_is_not():
    tokens = table(8, 64)
    at = tokens["truth"].idxmax()
    tokens.loc[at, ["logprob", "error"]] = -0.3, 0.3
    worst = Patterns().add(tokens).worst
    assert isinstance(worst, Outlier) and worst.ratio > LIMITS.defect and worst.row == tokens["row"][at]


def test_a_probability_above_one():
    assert is_impossible(np.array([-1, 0, 1e-7, 0.01, np.nan])).tolist() == [False, False, False, True, False]
