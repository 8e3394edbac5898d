"""Rounding faults. An emulation matches their size but not their exact values, so each has its own test."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from numdrift.causes.case import Case, Fit
from numdrift.measure.errors import unit
from numdrift.records.results import Evidence

SHARED_TEXTS, FEWEST_SHARING = 0.85, 6


@dataclass
class Noise:
    cause: str
    action: str  # completes "The engine ..."
    proof: str
    evidence: Evidence | None  # None: only the size fits, which is no reason to name it
    fit: Fit  # with the floor raised by what this fault adds

    @property
    def proven(self) -> bool:
        return self.evidence == "confirmed"


def shared_direction(case: Case, fit: Fit, rows: list[int], replayed: np.ndarray | None) -> float:
    """The mean cosine between the engine's error and a replay's, or 0 unless nearly every text shares it.

    What all texts have in common is taken out first, since any two systematic errors can align by chance. So is
    each text's own direction, since any large error makes texts more alike.
    """
    if replayed is None or len(case.distinct(rows)) < FEWEST_SHARING:
        return 0.0
    exact = case.directions(fit.vectors[rows])
    errors = (unit(case.vectors[rows]) - exact, case.directions(replayed) - exact)
    apart = np.nan_to_num(unit(exact - exact.mean(0)))
    centred = (error - error.mean(0) for error in errors)
    own, other = (unit(error - (error * apart).sum(1, keepdims=True) * apart) for error in centred)
    shared = np.nan_to_num((own * other).sum(1))
    return float(shared.mean()) if (shared > 0).mean() > SHARED_TEXTS else 0.0


def common_share(errors: np.ndarray) -> float:
    """The mean cosine between two texts' errors, which is 0 for independent ones however few they are."""
    errors = np.nan_to_num(unit(errors))
    return float((np.sum(errors.sum(0) ** 2) - np.sum(errors**2)) / max(len(errors) * (len(errors) - 1), 1))
