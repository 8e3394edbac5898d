import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numdrift.causes.sampled import Rule, Samples, sampling_causes
from numdrift.measure.filters import ExactFilter
from numdrift.protocol.sampling import LAYOUTS, FilterCase
from numdrift.samplers.grid import covering_pairs, described

LOGITS = np.log([0.4, 0.2, 0.2, 0.1, 0.06, 0.04])


@pytest.mark.parametrize(
    ("k", "p", "kept", "state"),
    [
        (2, None, "110000", "exact"),
        (2, None, "101000", "ties"),
        (2, None, "111000", "ties"),
        (2, None, "100000", "wrong"),
        (2, None, "111100", "wrong"),
        (None, 0.5, "111000", "ties"),
        (None, 0.85, "111100", "exact"),
        (None, 0.85, "111000", "wrong"),
        (None, 0.85, "111111", "wrong"),
        (None, 0.801, "111000", "edge"),
        (None, 0.807, "111000", "unsure"),
        (None, 0.85, "011110", "wrong"),
        (None, 0.85, "111010", "wrong"),
        (None, 0.85, "000000", "wrong"),
        (4, 0.85, "111000", "exact"),
        (4, 0.85, "111100", "wrong"),
    ],
)
def test_kept_sets(k, p, kept, state):
    assert ExactFilter(LOGITS, k, p).judge(np.array([bit == "1" for bit in kept])).state == state


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=12), st.integers(1, 12), st.integers(1, 99), st.randoms())
def test_any_tie_rule_in_rational_arithmetic_is_valid(weights, k, percent, random):
    order = sorted(random.sample(range(len(weights)), len(weights)), key=lambda token: -weights[token])[:k]
    total, kept, mass = sum(weights[token] for token in order), np.zeros(len(weights), bool), 0
    for token in order:
        kept[token], mass = Fraction(mass, total) < Fraction(percent, 100), mass + weights[token]
    exact = ExactFilter(np.log(weights), k, percent / 100)
    assert exact.judge(kept).state in ("exact", "ties", "edge")
    sure, possible = exact.bounds()
    assert kept[exact.order[:sure]].all() and not kept[exact.order[possible:]].any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_holds_the_same_values(layout):
    case = FilterCase(np.arange(15, dtype=np.float32).reshape(3, 5), layout=layout)
    offset, *strides = case.geometry
    view = np.lib.stride_tricks.as_strided(case.storage()[offset:], (3, 5), [4 * stride for stride in strides])
    assert np.array_equal(view, case.logits) and (case.storage() > 14).sum() == len(case.storage()) - 15


def test_a_case_is_described_in_plain_words():
    logits = np.zeros((8, 1024), np.float32)
    case = FilterCase(logits, p=[0.9] * 8, layout="padded rows", kind="bell", temperature=0.1)
    assert described(case) == (
        "top-p 0.9, temperature 0.1, 8 rows of 1,024 tokens, random logits sliced from a wider tensor"
    )
    assert (
        described(FilterCase(logits[:2], k=[5, 20])) == "per-row top-k, temperature 1, 2 rows of 1,024 tokens, logits"
    )
    assert len({described(FilterCase(logits, layout=layout)) for layout in LAYOUTS}) == len(LAYOUTS)


def test_the_grid_covers_every_pair_with_few_cases():
    factors = [range(6), range(4), range(4), range(5), range(3)]
    chosen = covering_pairs(factors, np.random.default_rng(0))
    for one, other in itertools.combinations(range(len(factors)), 2):
        assert len({(case[one], case[other]) for case in chosen}) == len(factors[one]) * len(factors[other])
    assert len(chosen) < 40


def drawn(rule, seed, noise=0.0):
    random = np.random.default_rng(seed)
    logits, tokens = random.normal(0, 2.5, (320, 600)).astype(np.float32), []
    for row in logits + random.uniform(-noise, noise, logits.shape):
        seen = row if rule.temperature_last else row / rule.temperature
        kept = ExactFilter(seen, rule.top_k, rule.top_p if rule.top_p < 1 else None, rule.p_first).mask()
        tokens.append(np.argmax(np.where(kept, row / rule.temperature + random.gumbel(size=len(row)), -np.inf)))
    return Samples(logits, np.array(tokens), max(noise, 1e-5))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rule", [Rule(), Rule(1.5, 20, 0.8), Rule(0.3, 0, 0.9)])
def test_a_healthy_sampler_fits_despite_rounding(rule, seed):
    assert drawn(rule, seed, noise=0.1).tally(rule).fits


@pytest.mark.parametrize(
    ("real", "expected"),
    [
        (Rule(1.5, 20, 0.8, p_first=True), "filter-order"),
        (Rule(1.5, 20, 0.8, temperature_last=True), "filter-order"),
        (Rule(1.5, 20, 0.4), "filter-mass"),
    ],
)
def test_a_mistaken_sampler_is_caught_and_never_misnamed(real, expected):
    samples, stated = drawn(real, 0), Rule(1.5, 20, 0.8)
    causes = {cause.id: cause.evidence for cause in sampling_causes(samples, stated)}
    assert not samples.tally(stated).fits and causes.pop(expected) and "confirmed" not in causes.values()
