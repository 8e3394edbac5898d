"""How much of a fresh index's results another index of the same documents returns."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from numdrift.measure.shares import grouped_interval
from numdrift.measure.similarity import nearest

TIE = 1e-9  # relative; a duplicate of the expected document is no change


@dataclass(frozen=True, eq=False)
class Overlap:
    found: np.ndarray  # (queries, k) rows, best first
    expected: np.ndarray
    kept: np.ndarray  # (queries, k): whether that hit is among the fresh index's top k
    best_changed: np.ndarray  # by query

    @property
    def share(self) -> float:
        return float(self.kept.mean())

    @cached_property
    def interval(self) -> tuple[float, float]:
        return grouped_interval(self.kept)


def overlap(queries: np.ndarray, index: np.ndarray, fresh: np.ndarray, k: int) -> Overlap:
    """By inner product."""
    found, _ = nearest(queries, index, k, by_cosine=False)
    expected, best = nearest(queries, fresh, k, by_cosine=False)
    scores = np.stack([(queries.astype(np.float64) * fresh[rank]).sum(1) for rank in found.T], 1)
    least = best - TIE * np.abs(best).max(1, keepdims=True)
    return Overlap(found, expected, scores >= least[:, -1:], scores[:, 0] < least[:, 0])
