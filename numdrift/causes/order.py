"""Right vectors in the wrong rows."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from numdrift.causes.case import Case, Fit
from numdrift.causes.catalogue import cause
from numdrift.measure.errors import unit
from numdrift.measure.similarity import nearest
from numdrift.protocol.inputs import Input
from numdrift.records.results import Cause

MOST_FAILING = 100_000  # the search's time grows with the square of this
MOST_ASSIGNED = 1000  # rows whose assignment is solved as a whole
CLEAR_GAIN, CLEAR_MATCH = 0.15, 0.4  # in centred cosine, for rows to count as moved
OPEN = -1


def better_order(case: Case, fit: Fit) -> np.ndarray | None:
    """For each text, the row that holds its vector, if that is clearly not its own."""
    rows = fit.failing
    if not 2 <= len(rows) <= MOST_FAILING or not np.isfinite(fit.errors[rows]).all():
        return None
    # Centred, since another fault moves all vectors alike and some models put them all in a narrow cone.
    got, expected = (
        np.nan_to_num(unit(v[rows] - v[case.judged].mean(0)))
        for v in (unit(case.vectors), case.directions(fit.vectors))
    )
    own, probes = (got * expected).sum(1), slice(None, None, -(-len(rows) // MOST_ASSIGNED))
    if (nearest(expected[probes], got, 1)[1][:, 0] - own[probes]).max() < CLEAR_GAIN:
        return None
    if (holders := assignment([case.texts[row] for row in rows], got, expected)) is None:
        return None
    moved = holders != np.arange(len(rows))
    matched = (expected[moved] * got[holders[moved]]).sum(1)
    if not moved.any() or np.median(matched - own[moved]) < CLEAR_GAIN or np.median(matched) < CLEAR_MATCH:
        return None
    order = np.arange(len(case.texts))
    order[rows] = rows[holders]
    return order


def assignment(texts: list[Input], got: np.ndarray, expected: np.ndarray) -> np.ndarray | None:
    """For each text, the row of `got` that suits it. None if too many rows are ambiguous."""
    from scipy.optimize import linear_sum_assignment

    holders = _undisputed(texts, got, expected) if len(texts) > MOST_ASSIGNED else np.full(len(texts), OPEN)
    waiting, free = np.flatnonzero(holders == OPEN), np.setdiff1d(np.arange(len(texts)), holders)
    if len(waiting) > MOST_ASSIGNED:
        return None
    staying = 1e-3 * (waiting[:, None] == free)  # so that equal texts keep their rows
    holders[waiting] = free[linear_sum_assignment(expected[waiting] @ got[free].T + staying, maximize=True)[1]]
    return holders


def _undisputed(texts: list[Input], got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each row goes to its nearest text, provided that the text gets as many rows as it has copies."""
    holders = np.full(len(texts), OPEN)
    wanting: dict[Input, list[int]] = defaultdict(list)
    claims: dict[Input, list[int]] = defaultdict(list)
    for row, claimed in enumerate(nearest(got, expected, 1)[0][:, 0]):
        if texts[claimed] == texts[row]:
            holders[row] = row
        else:
            wanting[texts[row]].append(row)
            claims[texts[claimed]].append(row)
    for text, rows in wanting.items():
        if len(claims[text]) == len(rows):
            holders[rows] = claims[text]
    return holders


def order_cause(case: Case, order: np.ndarray, solved: bool) -> Cause:
    moved = np.flatnonzero(order != np.arange(len(order)))
    detail = f"The engine returns {len(moved)} of {len(order)} vectors in the wrong rows."
    if pattern := _pattern(case, np.argsort(order)):
        detail += f" They come back {pattern}."
    detail += f" For example, the vector of text {moved[0]} is in row {order[moved[0]]}."
    if solved:
        return cause("order", "confirmed", f"{detail} After reordering, every row matches within rounding error.")
    return cause("order", "suspected", f"{detail} After reordering, some rows still differ.")


def _pattern(case: Case, rows: np.ndarray) -> str:
    """How the engine seems to have sorted the texts; `rows` lists them in its order."""
    if len(rows) <= 3:
        return ""
    keys = {
        "token count": case.lengths[rows],
        "character count": np.array([case.texts[row].characters for row in rows]),
    }
    for name, values in keys.items():
        if (np.diff(values) >= 0).all() or (np.diff(values) <= 0).all():
            return f"sorted by {name}"
    return "in reverse order" if (np.diff(rows) == -1).all() else ""
