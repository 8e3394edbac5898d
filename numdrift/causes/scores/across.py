"""Scores that are normalized over a request's documents, so that each depends on the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import logsumexp

from numdrift.causes.catalogue import cause
from numdrift.causes.scores.case import ScoreCase, ScoreFit
from numdrift.causes.scores.families import CHECK_THE_HEAD, FITTED_NUMBERS, head_action
from numdrift.measure.scores import by_query, score_ratio
from numdrift.records.results import Cause
from numdrift.records.wording import count, size

BATCH_SIZES = (8, 16, 32, 64, 100, 128)
FEWEST_FREE = 4  # distinct inputs, besides those that a normalization itself pins down
ROUNDINGS = 2  # a score carries its own rounding error, and that of the scores that normalize it
BY_ITSELF = (
    "Score each document by itself, and leave any normalization over documents to the caller. The order within a"
    " request is not affected, but thresholds and comparisons between requests are."
)
# From the engine's scores and the reference's logits of one group, the logits that those scores stand for.
UNDONE: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "a log softmax": lambda scores, logits: scores + logsumexp(logits),
    "a softmax": lambda scores, logits: np.log(scores) + logsumexp(logits),
    "a subtraction of the mean": lambda scores, logits: scores + logits.mean(),
    "a subtraction of the largest": lambda scores, logits: scores + logits.max(),
    "min-max scaling": lambda scores, logits: scores * np.ptp(logits) + logits.min(),
    "z-scoring": lambda scores, logits: scores * logits.std() + logits.mean(),
}


def _groupings(case: ScoreCase) -> Iterator[tuple[str, list[list[int]]]]:
    yield "all inputs of the request", [case.rows]
    if queries := by_query(case.texts):
        grouped = {row for rows in queries for row in rows}
        yield "each query's documents", queries + [[row] for row in case.rows if row not in grouped]
    for batch in (batch for batch in BATCH_SIZES if batch < len(case.rows)):
        yield f"each batch of {batch} inputs", [case.rows[first : first + batch] for first in case.rows[::batch]]


def normalized_across(case: ScoreCase, fit: ScoreFit) -> list[Cause]:
    """Each normalization is predicted without the engine's scores, so no input needs to be held out."""
    if case.vectors.shape[1] > 1 or not case.judged.all():
        return []
    scores, logits = case.vectors[:, 0], case.directions(fit.vectors)[:, 0]

    def errors_of(implied: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.abs(implied - logits), nan=np.inf, posinf=np.inf)

    def fits(implied: np.ndarray) -> bool:
        return score_ratio(errors_of(implied) / ROUNDINGS, fit.floor, fit.mean_floor) <= fit.limits.rounding

    inputs, found = len(case.distinct(case.rows)), dict[str, tuple[float, str]]()
    # An error that these wider limits would take as it is proves nothing.
    for over, groups in () if fits(case.directions(case.vectors)[:, 0]) else _groupings(case):
        if inputs - sum(min(len(rows), FITTED_NUMBERS) for rows in groups) < FEWEST_FREE:
            continue
        for name, undo in UNDONE.items():
            implied = np.empty(len(scores))
            for rows in groups:
                implied[rows] = undo(scores[rows], logits[rows])
            if fits(implied):
                found.setdefault(name, (float(errors_of(implied).max()), f"{name} over {over}"))
    if not found:
        return []
    ranked = sorted(found.values())
    detail = (
        f"The engine applies {', or '.join(words for _, words in ranked)}. With that, the Hugging Face model's scores"
        f" match on all {count(inputs, 'different input')} (largest error {size(ranked[0][0])} in a logit)."
    )
    if (head := _as_a_head(scores, logits, fits)) is None:
        return [cause("score-activation", "confirmed", detail, BY_ITSELF)]
    return [
        cause("score-activation", "suspected", f"{detail} But a fault in the head fits as well.", BY_ITSELF),
        cause(
            "weights",
            "suspected",
            f"The engine {head}. To tell the two apart, score one input alone, or with other documents.",
            CHECK_THE_HEAD,
        ),
    ]


def _as_a_head(scores: np.ndarray, logits: np.ndarray, fits: Callable[[np.ndarray], bool]) -> str | None:
    """The one scale and shift of all logits that gives these scores too, in words."""
    for scale in (1.0, float(scores.std() / logits.std())):
        shift = float((scores - scale * logits).mean())
        if fits((scores - shift) / scale):
            return head_action(scale, (shift,))
    return None
