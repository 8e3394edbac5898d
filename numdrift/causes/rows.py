"""Causes that show in whole vectors: they are not finite, are copies of others, or come from another model."""

from __future__ import annotations

import numpy as np

from numdrift.causes.case import Case, Fit
from numdrift.causes.catalogue import cause
from numdrift.causes.dependence import rows_named
from numdrift.causes.edits import Hypothesis
from numdrift.engines.reference import as_request
from numdrift.measure.errors import FLOAT16_MAX, is_broken, relative_error, unit
from numdrift.measure.similarity import nearest
from numdrift.measure.verdict import median
from numdrift.records.results import Cause
from numdrift.records.wording import count

MOST_LOOKED_UP = 1000
MOST_PEAKS = 12
FAR, FEWEST_COMPARED, MOST_COMPARED = 0.5, 12, 200
KEPT_STRUCTURE = 0.2  # by which the similarities' correlation must exceed the share of each vector that is kept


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
    reach = (
        f"In float32 their activations reach {peak:,.0f} (in {module}), and the largest float16 is {FLOAT16_MAX:,.0f}."
    )
    beyond = [row for row in rows if peaks[row][0] > FLOAT16_MAX]
    # A text whose peak lies at the very edge may overflow in one implementation and not in another.
    disputed = [row for row in set(predicted) ^ set(broken) if abs(peaks.get(row, [0])[0] / FLOAT16_MAX - 1) > 0.02]
    if predicted and not disputed and case.stated != "bfloat16":
        detail = (
            f"In float16 the Hugging Face model also returns NaN or zeros for the same {count(len(broken), 'text')},"
            f" and for no other. {reach}"
        )
        return cause("overflow", "confirmed", detail)
    if case.stated != "bfloat16" and beyond == broken[:MOST_PEAKS]:
        detail = f"The texts with NaN or zero vectors are those whose activations overflow float16. {reach}"
        return cause("overflow", "suspected", detail)
    shared = set(predicted) & set(broken)
    if case.stated != "bfloat16" and 2 * len(shared) > max(len(predicted), len(broken)):
        detail = (
            f"In float16 the Hugging Face model also returns NaN or zeros for {len(shared)} of the"
            f" {count(len(broken), 'affected text')}. {reach}"
        )
        return cause("overflow", "suspected", detail)
    # A norm that squares its input in float16 overflows far earlier than the reference's does.
    squared = [row for row in rows if peaks[row][0] ** 2 > FLOAT16_MAX]
    if case.stated in ("float16", None) and squared == broken[:MOST_PEAKS]:
        detail = f"The texts with NaN or zero vectors are those where a squared activation overflows float16. {reach}"
        return cause("overflow", "suspected", detail)
    return None


def copied_rows(case: Case, fit: Fit) -> tuple[list[int], float]:
    """Failing rows that hold another text's vector, and their share of those that were checked."""
    rows = fit.failing[:MOST_LOOKED_UP]
    if not len(rows) or not np.isfinite(fit.errors[rows]).all():
        return [], 0.0
    got, expected = unit(case.vectors[rows]), case.directions(fit.vectors)
    source = nearest(got, expected, 1)[0][:, 0]
    is_copy = relative_error(got, expected[source]) <= fit.floor[source] * fit.limits.rounding
    return rows[is_copy].tolist(), float(is_copy.mean())


def signs_of_state(case: Case, fit: Fit) -> Cause | None:
    """Saved vectors cannot prove a stale cache or a race, but copied rows suggest one."""
    copies, share = copied_rows(case, fit)
    if share <= 0.5:
        return None
    detail = (
        f"The engine returns another text's vector in {rows_named(copies)}, and reordering does not fix it. A stale"
        " cache or a reused buffer can cause this."
    )
    return cause("state", "suspected", detail)


def other_checkpoint(case: Case, fit: Fit) -> Cause | None:
    """Another trained model gives other vectors but keeps which texts are similar. A bug changes both."""
    rows = case.distinct(np.flatnonzero(np.isfinite(fit.errors)))[:MOST_COMPARED]
    if len(rows) < FEWEST_COMPARED or not (fit.ratios[rows] > fit.limits.defect).all():
        return None
    sides = (unit(case.vectors[rows]), case.directions(fit.vectors[rows]))
    got, expected = (np.nan_to_num(unit(side - side.mean(0))) for side in sides)
    kept, pairs = median((got * expected).sum(1)), np.triu_indices(len(rows), 1)
    structure = float(np.corrcoef((got @ got.T)[pairs], (expected @ expected.T)[pairs])[0, 1])
    if not (median(fit.errors) > FAR and structure > max(0.6, kept + KEPT_STRUCTURE)):
        return None
    detail = (
        f"The engine may load another checkpoint. Its vectors are far from Hugging Face's (cosine {kept:.2f} after"
        f" subtracting the mean), but both agree on which texts are similar (correlation {structure:.2f})."
    )
    return cause("weights", "suspected", detail)
