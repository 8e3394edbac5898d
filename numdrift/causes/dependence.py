"""What an unexplained error follows: length, position, or a feature of the text."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from numdrift.causes.case import Case, Fit
from numdrift.measure.cost import spearman

FEWEST_TEXTS = 8
STRONG, CHANCE = 0.6, 3.0  # a rank correlation must pass the first, and the second in standard errors
LONGEST_PERIOD = 64
TEXT_FEATURES = {
    "upper-case letters": r"[A-Z]",
    "non-ASCII characters": r"[^\x00-\x7f]",
    "digits": r"\d",
    "line breaks or tabs": r"[\n\r\t]",
    "outer or repeated spaces": r"^\s|\s$|  ",
    "punctuation": r"[^\w\s]",
}


class Dependence(NamedTuple):
    factor: str  # length, position, text, neighbours or history
    phrase: str  # completes "The error ..."


def dependences(case: Case, fit: Fit) -> list[Dependence]:
    rows = np.flatnonzero(np.isfinite(fit.errors) | ~case.judged)
    failing = (np.isin(case.rows, fit.failing) | ~case.judged)[rows]
    if len(rows) < FEWEST_TEXTS:
        return []
    if 2 <= failing.sum() <= len(rows) - 2 and (split := _exact_splits(case, rows, failing)):
        return split
    errors = np.nan_to_num(fit.errors[rows], nan=4)
    numbers = [("length", "length", case.lengths), ("position", "position in the list", np.array(case.rows))]
    if (offsets := case.capture.per_text("offset")) is not None:
        numbers.append(("position", "the tokens in front of it in its step", offsets))
    found = []
    for factor, name, values in numbers:
        correlation = spearman(values[rows], errors)
        if abs(correlation) > max(STRONG, CHANCE / np.sqrt(len(rows))):
            trend = "grows" if correlation > 0 else "fades"
            found.append(Dependence(factor, f"{trend} with {name} (rank correlation {correlation:.2f})"))
    return found


def _exact_splits(case: Case, rows: np.ndarray, failing: np.ndarray) -> list[Dependence]:
    lengths, found = case.lengths[rows], []
    if lengths[failing].min() > lengths[~failing].max():
        found.append(Dependence("length", f"strikes only texts of more than {lengths[~failing].max()} tokens"))
    if lengths[failing].max() < lengths[~failing].min():
        found.append(Dependence("length", f"strikes only texts of fewer than {lengths[~failing].min()} tokens"))
    if rows[failing].min() > rows[~failing].max():
        found.append(Dependence("position", f"starts at row {rows[failing].min()}"))
    for period in range(2, min(LONGEST_PERIOD, len(rows) // 3) + 1):
        struck = set((rows[failing] % period).tolist())
        if not struck & set((rows[~failing] % period).tolist()) and min(failing.sum(), (~failing).sum()) >= 3:
            found.append(Dependence("position", f"repeats with the row's position, every {period} rows"))
            break
    for name, pattern in TEXT_FEATURES.items():
        has = np.array([bool(re.search(pattern, case.texts[row])) for row in rows])
        if has[failing].all() and (~has).sum() >= 2 and failing[has].mean() > STRONG and failing[~has].sum() == 0:
            found.append(Dependence("text", f"strikes only texts with {name}"))
    return found
