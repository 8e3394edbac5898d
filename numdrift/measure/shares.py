"""How sure a share is that was counted in a sample."""

from __future__ import annotations

import numpy as np

CONFIDENCE, RESAMPLES = 0.95, 2000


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
