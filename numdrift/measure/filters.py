"""The exact top-k/top-p filter, and whether a kept set is one that it allows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from numdrift.measure.verdict import Limits, judge

# The probability by which top-p misses its cut-off (the edge), as a share of the 1 − p that it should remove.
EDGE = Limits(rounding=0.02, defect=0.05)
FLOAT32_SUM = 1e-5  # of probabilities: an edge can be no sharper than this
NEAR_TIE = 4e-7  # relative; float32 probabilities cannot tell closer logits apart
STATES = ("exact", "ties", "edge", "unsure", "wrong")
# What can be wrong with a row. Results store these values.
TOO_MANY = "keeps too many"
TOO_FEW = "keeps too few"
EMPTIED = "empties the row"
BEST_LOST = "drops the best token"
OUT_OF_ORDER = "keeps worse tokens than it drops"


@dataclass(frozen=True)
class RowVerdict:
    state: str
    problem: str  # for `unsure` and `wrong`
    kept: int
    expected: int
    edge_error: float = 0.0
    total_variation: float = 0.0


class ExactFilter:
    """One row in float64: top-k, then top-p over what is left. `p_first` swaps the two."""

    def __init__(self, logits: np.ndarray, k: int | None, p: float | None, p_first: bool = False) -> None:
        self.logits, self.p, self.p_first = logits.astype(np.float64), p, p_first
        self.order = np.argsort(-self.logits, kind="stable")[: np.isfinite(self.logits).sum()]
        self.values = self.logits[self.order]
        self.weights = np.exp(self.values - self.values[0])
        self.sums = np.append(0, np.cumsum(self.weights))
        self.k = min(k or len(self.order), len(self.order))
        self.k_with_ties = self._through(self.k)

    def _near(self, count: int) -> float:
        return NEAR_TIE * max(1, abs(self.values[count - 1]))

    def _through(self, count: int) -> int:
        """How many tokens are at least as good as the `count`-th."""
        return int((self.values >= self.values[count - 1] - self._near(count)).sum())

    def _before(self, count: int) -> int:
        return int((self.values > self.values[count - 1] + self._near(count)).sum())

    def _total(self, k: int) -> float:
        return self.sums[-1 if self.p_first else k]

    def _count(self, k: int, p: float) -> int:
        return int(np.clip(np.searchsorted(self.sums, p * self._total(k)), 1, k))

    @cached_property
    def count(self) -> int:
        """Kept, when ties go to the lower token id."""
        return self.k if self.p is None else self._count(self.k, self.p)

    def fewest(self, tolerance: float = EDGE.defect) -> int:
        """The smallest valid count."""
        return self._count(self.k, 1 - FLOAT32_SUM if self.p is None else self.p - self._slack(tolerance))

    def _slack(self, tolerance: float) -> float:
        return tolerance * (1 - (self.p or 1)) + FLOAT32_SUM

    def bounds(self, tolerance: float = EDGE.defect) -> tuple[int, int]:
        """How many of the best tokens every valid filter keeps, and the most that one may keep."""
        fewest, most = self.fewest(tolerance), self.k_with_ties
        if self.p is not None:
            most = self._through(self._count(most, self.p + self._slack(tolerance)))
        return fewest if self._through(fewest) == fewest else self._before(fewest), most

    def mask(self) -> np.ndarray:
        kept = np.zeros(len(self.logits), bool)
        kept[self.order[: self.count]] = True
        return kept

    def _edge_error(self, count: int) -> float:
        """The least that the edge misses by, over all ways to break a tie at k."""
        assert self.p is not None
        totals = self.sums[-1:] if self.p_first else self.sums[max(self.k, count) : self.k_with_ties + 1]
        short = 0 if count >= self.k else self.p - self.sums[count] / totals
        excess = self.sums[self._before(count)] / totals - self.p
        return float(max(np.maximum(short, excess).min() - FLOAT32_SUM, 0) / (1 - self.p))

    def judge(self, kept: np.ndarray, edge: Limits = EDGE, rounds_mass: bool = False) -> RowVerdict:
        """`rounds_mass`: top-p ran with p = 1, and may have dropped tokens of no probability in float32."""
        ranked = kept[self.order]
        count = int(ranked.sum())

        def verdict(state: str, problem: str = "", error: float = 0) -> RowVerdict:
            mine = self.weights * ranked
            exact = self.weights * (np.arange(len(ranked)) < self.count) / self.sums[self.count]
            distance = np.abs(mine / mine.sum() - exact).sum() / 2 if mine.any() else 1
            return RowVerdict(state, problem, count, self.count, error, float(distance))

        if count == self.count and ranked[:count].all():
            return verdict("exact")
        if not count:
            return verdict("wrong", EMPTIED)
        if not ranked[: self._through(1)].any():
            return verdict("wrong", BEST_LOST)
        if not ranked[: self._before(count)].all() or ranked[self._through(count) :].any():
            return verdict("wrong", OUT_OF_ORDER)
        problem = TOO_MANY if count > self.count else TOO_FEW
        if count > self.k_with_ties:
            return verdict("wrong", problem)
        if self.p is None:
            if count >= self.k:
                return verdict("ties")
            lost = 1 - self.sums[count] / self.sums[self.k]
            return verdict("edge") if rounds_mass and lost <= FLOAT32_SUM else verdict("wrong", problem)
        error = self._edge_error(count)
        tied = self.k_with_ties > self.k or self._before(count) < self.count <= self._through(count)
        of_edge = judge(error, edge)
        if of_edge == "rounding":
            return verdict("ties" if tied and not error else "edge", "", error)
        return verdict("wrong" if of_edge == "defect" else "unsure", problem, error)
