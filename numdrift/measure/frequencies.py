"""Do sampled tokens follow the distribution that they should?"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from scipy.special import bdtr, bdtrc

FALSE_ALARM = 1e-4
RANKS = (1, 2, 5, 10, 20, 40, 50, 64, 100)
QUANTILES = (0.25, 0.5, 0.7, 0.8, 0.9, 0.95)
EVENTS = (
    *(f"outside the top {rank}" for rank in RANKS),
    *(f"outside the most likely {share:.0%} of the probability" for share in QUANTILES),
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

    def complaint(self) -> str:
        if self.outside:
            return f"{self.outside:,} of {self.draws:,} sampled tokens should have been dropped by top-k or top-p"
        worst = int(self._p_values().argmin())
        return (
            f"{self.observed[worst]:,.0f} of {self.counted:,} sampled tokens are {EVENTS[worst]}, where about "
            f"{self.expected[worst]:,.0f} are expected (p-value {max(self.p_value, 1e-300):.0e})"
        )
