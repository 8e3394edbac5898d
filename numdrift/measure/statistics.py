"""Statistics: whether sampled tokens follow their distribution, how sure a share is, and rank correlation."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field

import numpy as np
from scipy.special import bdtr, bdtrc

from numdrift.records.sentences import Sentence, say

CONFIDENCE = 0.95
RESAMPLES = 2000
FALSE_ALARM = 1e-4
RANKS = (1, 2, 5, 10, 20, 40, 50, 64, 100)
QUANTILES = (0.25, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 0.9999)
EVENTS = (
    *(say("outside the top {}", rank) for rank in RANKS),
    *(say("outside the most likely {:g}% of the probability", 100 * share) for share in QUANTILES),
)


@dataclass
class Tally:
    """Counts of events whose chances are known. Draws from different distributions add up.

    Only tokens that every valid filter keeps are counted, so neither a tie rule nor an approximate edge can bias it.
    """

    draws: int = 0
    outside: int = 0  # tokens that no valid filter keeps
    counted: int = 0
    observed: np.ndarray = field(default_factory=lambda: np.zeros(len(EVENTS)))
    expected: np.ndarray = field(default_factory=lambda: np.zeros(len(EVENTS)))

    def add(self, weights: np.ndarray, ranks: np.ndarray, sure: int, possible: int) -> None:
        """`weights` are those of the tokens, best first, and `ranks` the drawn ones' places among them, from 0."""
        self.draws += len(ranks)
        self.outside += int((ranks >= possible).sum())
        if sure < 2:
            return
        ranks, mass = ranks[ranks < sure], np.cumsum(weights[:sure]) / weights[:sure].sum()
        cuts = np.minimum([*RANKS, *(np.searchsorted(mass, QUANTILES) + 1)], sure)
        self.counted += len(ranks)
        self.observed += (ranks[:, None] >= cuts).sum(0)
        self.expected += len(ranks) * (1 - mass[cuts - 1]).clip(0)

    def _p_values(self) -> np.ndarray:
        # Unequal chances have lighter tails than a binomial of the same mean (Hoeffding, 1956), so this is safe.
        chance, observed = self.expected / max(self.counted, 1), self.observed.astype(int)
        tails = np.minimum(bdtr(observed, self.counted, chance), bdtrc(observed - 1, self.counted, chance))
        return np.minimum(2 * len(EVENTS) * tails, 1)

    @property
    def p_value(self) -> float:
        """Two-sided, and corrected for the number of events."""
        return float(self._p_values().min())

    @property
    def fits(self) -> bool:
        return not self.outside and self.p_value > FALSE_ALARM

    def complaint(self) -> Sentence:
        if self.outside:
            return say(
                "{:,} of {:,} sampled tokens should have been dropped by top-k or top-p", self.outside, self.draws
            )
        worst = int(self._p_values().argmin())
        return say(
            "{observed:,.0f} of {counted:,} sampled tokens are {event}, where about {expected:,.0f} are expected"
            " (p-value {p_value:.0e})",
            observed=self.observed[worst],
            counted=self.counted,
            event=EVENTS[worst],
            expected=self.expected[worst],
            p_value=max(self.p_value, 1e-300),
        )


def share_interval(hits: int, total: int) -> tuple[float, float]:
    """Wilson's interval."""
    from scipy import stats  # slow to import

    low, high = stats.binomtest(hits, total).proportion_ci(CONFIDENCE, "wilson")
    return float(low), float(high)


def grouped_interval(hits: np.ndarray) -> tuple[float, float]:
    """For rows of hits that are not independent within a row, as a query's are: rows are resampled as well."""
    shares, tail = hits.mean(1), (1 - CONFIDENCE) / 2
    resampled = np.random.default_rng(0).choice(shares, (RESAMPLES, len(shares))).mean(1)
    low, high = share_interval(int(hits.sum()), hits.size)
    return min(low, float(np.quantile(resampled, tail))), max(high, float(np.quantile(resampled, 1 - tail)))


def spearman(first: np.ndarray, second: np.ndarray) -> float:
    """NaN if either side is constant."""
    from scipy import stats  # slow to import, and most runs need no ranks

    with warnings.catch_warnings(action="ignore", category=stats.ConstantInputWarning):
        return float(stats.spearmanr(first, second).statistic)
