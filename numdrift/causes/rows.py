"""Causes that show in whole rows: vectors that are copied, or not finite."""

from __future__ import annotations

import numpy as np

from numdrift.causes.case import Case, Fit
from numdrift.causes.catalogue import cause
from numdrift.causes.edits import Hypothesis
from numdrift.engines.reference import as_request
from numdrift.measure.errors import FLOAT16_MAX, is_broken, relative_error, unit
from numdrift.measure.similarity import nearest
from numdrift.records.results import Cause
from numdrift.records.wording import count, listing

MOST_LOOKED_UP = 1000
MOST_PEAKS = 12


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
    shared = set(predicted) & set(broken)
    if case.stated != "bfloat16" and 2 * len(shared) > max(len(predicted), len(broken)):
        detail = f"The reference in float16 breaks on {len(shared)} of the {count(len(broken), 'broken text')}. {reach}"
        return cause("overflow", "suspected", detail)
    # A norm that squares its input in float16 overflows far earlier than the reference's does.
    squared = [row for row in rows if peaks[row][0] ** 2 > FLOAT16_MAX]
    if case.stated in ("float16", None) and squared == broken[:MOST_PEAKS]:
        detail = f"The broken texts are those with an activation whose square leaves float16's range. {reach}"
        return cause("overflow", "suspected", detail)
    return None


def copied_rows(case: Case, fit: Fit) -> tuple[list[int], float]:
    """Failing rows that hold another text's vector, and their share of those that were looked at."""
    rows = fit.failing[:MOST_LOOKED_UP]
    if not len(rows) or not np.isfinite(fit.errors[rows]).all():
        return [], 0.0
    got, expected = unit(case.vectors[rows]), case.directions(fit.vectors)
    source = nearest(got, expected, 1)[0][:, 0]
    is_copy = relative_error(got, expected[source]) <= fit.floor[source] * fit.limits.rounding
    return rows[is_copy].tolist(), float(is_copy.mean())


def signs_of_state(case: Case, fit: Fit) -> Cause | None:
    """Saved vectors cannot prove a cache or a race, but they can show the marks of one."""
    copies, share = copied_rows(case, fit)
    if share <= 0.5:
        return None
    detail = (
        f"Rows {listing(copies)} hold the vector of another text, and not as a permutation: a stale cache or buffer"
        " does that."
    )
    return cause("state", "suspected", detail)
