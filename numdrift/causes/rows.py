"""Causes that show in whole rows: vectors in the wrong place, copied, or not finite."""

from __future__ import annotations

import numpy as np

from numdrift.causes.case import Case, Fit
from numdrift.causes.catalogue import cause
from numdrift.causes.edits import Hypothesis
from numdrift.engines.reference import as_request
from numdrift.measure.errors import is_broken, relative_error, unit
from numdrift.records.results import Cause
from numdrift.records.wording import count, listing, times

MOST_MATCHED = 4000
CLEAR_GAIN = 0.15  # in centred cosine, for a row to count as moved
FLOAT16_MAX = 65504.0
MOST_PEAKS = 12


def better_order(case: Case, fit: Fit) -> np.ndarray | None:
    """For each text, the row that holds its vector, if that is clearly not its own."""
    rows = fit.failing[:MOST_MATCHED]
    if len(rows) < 2 or not np.isfinite(fit.errors[rows]).all():
        return None
    from scipy.optimize import linear_sum_assignment

    # Centred, since another fault moves all vectors alike and some models put them all in a narrow cone.
    got, expected = (unit(v[rows] - v[case.judged].mean(0)) for v in (unit(case.vectors), case.directions(fit.vectors)))
    similarity = np.nan_to_num(expected @ got.T)
    own = similarity.diagonal()
    _, columns = linear_sum_assignment(similarity + 1e-3 * np.eye(len(rows)), maximize=True)
    moved = columns != np.arange(len(rows))
    matched = similarity[np.arange(len(rows)), columns]
    if not moved.any() or np.median(matched[moved] - own[moved]) < CLEAR_GAIN or np.median(matched[moved]) < 0.4:
        return None
    order = np.arange(len(case.texts))
    order[rows] = rows[columns]
    return order


def describe_order(case: Case, order: np.ndarray) -> str:
    count_moved, rows = int((order != np.arange(len(order))).sum()), np.argsort(order)
    steps = {"token count": np.diff(case.lengths[rows]), "length": np.diff([len(case.texts[row]) for row in rows])}
    patterns = [f"sorted by {key}" for key, step in steps.items() if (step >= 0).all() or (step <= 0).all()]
    patterns += ["reversed"] * bool((np.diff(rows) == -1).all())
    first = int(np.flatnonzero(order != np.arange(len(order)))[0])
    pattern = f": they come {patterns[0]}" if patterns and len(order) > 3 else ""
    return (
        f"returns {count_moved} of {len(order)} vectors in the wrong rows{pattern} (text {first} is in row"
        f" {order[first]})"
    )


def overflow(case: Case, hypothesis: Hypothesis) -> Cause | None:
    broken = np.flatnonzero(~case.judged).tolist()
    if not broken:
        return None
    half = case.replay(hypothesis, case.rows, "float16")
    predicted = np.flatnonzero(is_broken(half)).tolist() if half is not None else []
    fine = np.flatnonzero(case.judged).tolist()
    rows = broken[:MOST_PEAKS] + fine[:MOST_PEAKS]
    peaks = dict(zip(rows, case.reference.call("peaks", **as_request(case.jobs(hypothesis, rows))).body["peaks"]))
    peak, module = max(peaks[row] for row in broken[:MOST_PEAKS])
    reach = f"In float32 their activations reach {peak:,.0f} (in {module}); float16 ends at {FLOAT16_MAX:,.0f}."
    beyond = [row for row in rows if peaks[row][0] > FLOAT16_MAX]
    # A text whose peak lies at the very edge may overflow in one implementation and not in another.
    disputed = [row for row in set(predicted) ^ set(broken) if abs(peaks.get(row, [0])[0] / FLOAT16_MAX - 1) > 0.02]
    if predicted and not disputed and case.stated != "bfloat16":
        detail = f"The reference in float16 breaks on the same {count(len(broken), 'text')} and no other. {reach}"
        return cause("overflow", "confirmed", detail)
    if case.stated != "bfloat16" and beyond == broken[:MOST_PEAKS]:
        return cause("overflow", "suspected", f"The broken texts are those that leave float16's range. {reach}")
    if case.stated in ("float16", None) or predicted:
        detail = (
            "NaN or zero vectors for certain texts are typical of float16, but the reference in float16 breaks on"
            f" {count(len(predicted), 'text')}, not on these {len(broken)}. {reach}"
        )
        return cause("overflow", "suspected", detail)
    return None


def copied_rows(case: Case, fit: Fit) -> list[int]:
    """Failing rows that hold another text's vector."""
    rows, got = fit.failing[:MOST_MATCHED], unit(case.vectors)
    if not len(rows) or not np.isfinite(fit.errors[rows]).all():
        return []
    expected = np.nan_to_num(case.directions(fit.vectors))
    nearest = np.array([int((expected @ got[row]).argmax()) for row in rows])
    return rows[relative_error(got[rows], expected[nearest]) <= fit.floor[nearest] * fit.limits.rounding].tolist()


def signs_of_state(case: Case, fit: Fit) -> Cause | None:
    """Saved vectors cannot prove a cache or a race, but they can show the marks of one."""
    copies, got = copied_rows(case, fit), unit(case.vectors)
    if not len(fit.failing):
        return None
    if len(copies) > len(fit.failing) / 2:
        detail = (
            f"Rows {listing(copies)} hold the vector of another text, and not as a permutation: a stale cache or buffer"
            " does that."
        )
        return cause("state", "suspected", detail)
    first: dict[str, int] = {}
    pairs = [(first.setdefault(case.texts[row], row), row) for row in np.flatnonzero(case.judged).tolist()]
    gap, one, other = max((float(np.linalg.norm(got[a] - got[b]) / fit.floor[b]), a, b) for a, b in pairs)
    if gap > 2 * fit.limits.defect:
        detail = (
            f"Rows {one} and {other} hold the same text, yet differ by {times(gap)} the floor. Their batches could also"
            " do that."
        )
        return cause("state", "suspected", detail)
    return None
