import numpy as np
import pytest

from numdrift.causes.sampled import Rule, Samples, sampling_causes


def drawn(min_p, top_p=1.0, min_p_first=True, draws=600):
    random = np.random.default_rng(0)
    logits, tokens = -np.sort(-2 * random.normal(size=(draws, 200))), []
    for weights in np.exp(logits):
        is_likely = weights >= min_p * weights[0]
        mass = weights * is_likely if min_p_first else weights
        kept = weights * is_likely * (np.cumsum(mass) - mass < top_p * mass.sum())
        tokens.append(random.choice(len(kept), p=kept / kept.sum()))
    return Samples(logits, np.array(tokens), 1e-5)


@pytest.mark.parametrize("min_p_first", [True, False])
def test_min_p_fits_before_and_after_top_p(min_p_first):
    samples = drawn(0.1, 0.9, min_p_first)
    assert samples.tally(Rule(top_p=0.9, min_p=0.1)).fits
    assert not samples.tally(Rule(top_p=0.9)).fits and not samples.tally(Rule(top_p=0.9, min_p=0.3)).fits


def test_an_unstated_min_p_is_not_confirmed_as_another_top_p():
    causes = sampling_causes(drawn(0.1, 0.95, draws=200), Rule(top_p=0.95))
    assert "adds min-p 0.1" in next(cause.detail for cause in causes if cause.id == "defaults")
    assert not [cause for cause in causes if cause.id != "defaults" and cause.evidence == "confirmed"]
