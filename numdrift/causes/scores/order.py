"""Right scores in the wrong rows, as when a reranker's sorted reply is saved without its indices."""

from __future__ import annotations

import numpy as np

from numdrift.causes.catalogue import cause
from numdrift.causes.scores.case import ScoreCase, ScoreFit
from numdrift.measure.scores import by_query, score_ratio
from numdrift.records.results import Cause

FEWEST_MOVED = 4


def _orders(case: ScoreCase, expected: np.ndarray) -> dict[str, np.ndarray]:
    """For each row of the engine's, the input whose scores it would hold."""
    rows, characters = np.arange(len(expected)), np.array([text.characters for text in case.texts])
    within = rows.copy()
    for group in by_query(case.texts):
        within[group] = np.array(group)[np.argsort(-expected[group, 0], kind="stable")]
    return {
        "sorted by score within each query": within,
        "sorted by score": np.argsort(-expected[:, 0], kind="stable"),
        "in reverse order": rows[::-1],
        "sorted by length": np.argsort(characters, kind="stable"),
        "sorted longest first": np.argsort(-characters, kind="stable"),
        "sorted by token count": np.argsort(case.lengths, kind="stable"),
        "one row late": np.roll(rows, 1),
        "one row early": np.roll(rows, -1),
    }


def wrong_order(case: ScoreCase, fit: ScoreFit) -> Cause | None:
    """Confirmed only by an order that is predicted without the engine's scores."""

    def fits(order: np.ndarray) -> bool:
        return score_ratio(case.misfit(fit.vectors[order], case.rows), fit.floor, fit.mean_floor) <= fit.limits.rounding

    if len(case.distinct(np.flatnonzero(fit.ratios > fit.limits.defect))) < FEWEST_MOVED or not case.judged.all():
        return None
    if name := next((name for name, order in _orders(case, fit.vectors).items() if fits(order)), None):
        return cause("order", "confirmed", f"The engine returns its scores {name}. In that order, every row matches.")
    by_value = np.argsort(fit.vectors[:, 0])[np.argsort(np.argsort(case.vectors[:, 0]))]
    if fits(by_value) and fit.precision == "float32":  # in half precision, any scores of the same spread would match
        return cause("order", "confirmed", "The engine returns the right scores in other rows. Reordered, all match.")
    return None
