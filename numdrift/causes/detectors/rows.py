"""Faults that show in whole rows: vectors that are misplaced, copied or not finite, or a bug in only some texts."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from numdrift.causes.catalogue import cause
from numdrift.causes.evidence import rows_named
from numdrift.engines.reference import as_request
from numdrift.measure.errors import FLOAT16_MAX, is_broken, relative_error, unit
from numdrift.measure.retrieval import nearest
from numdrift.measure.verdict import median
from numdrift.method.calibration import Cost
from numdrift.method.case import Case
from numdrift.method.edits import Hypothesis
from numdrift.method.fit import Fit, fit
from numdrift.outputs.embeddings import Directions
from numdrift.protocol.inputs import Input
from numdrift.records.results import Cause
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import count

MOST_FAILING = 100_000  # the time to reorder grows with the square of this
MOST_ASSIGNED = 1000  # rows whose assignment is solved as a whole
# In centred cosine, for rows to count as moved.
CLEAR_GAIN = 0.15
CLEAR_MATCH = 0.4
OPEN = -1
MOST_LOOKED_UP = 1000
MOST_PEAKS = 12
FAR = 0.5
FEWEST_COMPARED = 12
MOST_COMPARED = 200
KEPT_STRUCTURE = 0.2  # by which the similarities' correlation must exceed the share of each vector that is kept


def reordered(case: Case[Directions], found: Fit) -> Fit | None:
    """Puts each vector into the row of its text, if that is clearly not its own."""
    output, rows = case.output, found.failing
    if not 2 <= len(rows) <= MOST_FAILING or not np.isfinite(found.errors[rows]).all():
        return None
    # Centred, since another fault moves all vectors alike and some models put them all in a narrow cone.
    sides = (unit(output.values), output.directions(found.expected))
    got, expected = (np.nan_to_num(unit(side[rows] - side[output.judged].mean(0))) for side in sides)
    own, probes = (got * expected).sum(1), slice(None, None, -(-len(rows) // MOST_ASSIGNED))
    if (nearest(expected[probes], got, 1)[1][:, 0] - own[probes]).max() < CLEAR_GAIN:
        return None
    if (holders := assignment([output.texts[row] for row in rows], got, expected)) is None:
        return None
    moved = holders != np.arange(len(rows))
    matched = (expected[moved] * got[holders[moved]]).sum(1)
    if not moved.any() or np.median(matched - own[moved]) < CLEAR_GAIN or np.median(matched) < CLEAR_MATCH:
        return None
    order = np.arange(len(output.texts))
    order[rows] = rows[holders]
    output.reorder(order)
    case.screens.clear()
    return fit(output, found.hypothesis)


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


def order_cause(output: Directions, solved: bool) -> Cause | None:
    order = output.order
    if order is None or not len(moved := np.flatnonzero(order != np.arange(len(order)))):
        return None
    detail = say("The engine returns {} of {} vectors in the wrong rows.", len(moved), len(order))
    if pattern := _sorting(output, np.argsort(order)):
        detail += say(" They come back {}.", pattern)
    detail += say(" For example, the vector of text {} is in row {}.", moved[0], order[moved[0]])
    if solved:
        return cause("order", "confirmed", detail + say(" After reordering, every row matches within rounding error."))
    return cause("order", "suspected", detail + say(" After reordering, some rows still differ."))


def _sorting(output: Directions, rows: np.ndarray) -> Sentence | None:
    """How the engine seems to have sorted the texts; `rows` lists them in its order."""
    if len(rows) <= 3:
        return None
    for name, values in {say("token count"): output.lengths, say("character count"): output.characters}.items():
        steps = np.diff(values[rows])
        if (steps >= 0).all() or (steps <= 0).all():
            return say("sorted by {}", name)
    return say("in reverse order") if (np.diff(rows) == -1).all() else None


def confined(case: Case[Directions], found: Fit) -> Fit:
    """Some faults affect only some texts, such as those batched without padding."""
    output, unedited = case.output, fit(case.output)
    if found.is_solved or len(found.hypothesis) > 1 or not 0 < len(unedited.failing) < len(output.rows):
        return found
    screen = case.screen(unedited)
    plain = [item for item in screen.trials if case.found_in[item] is Cost.LOW and not item.is_fitted]
    best = min(plain, key=screen.trials.__getitem__, default=None)
    if best is None or not screen.on(screen.rows).ratio((best,)) < unedited.limits.rounding:
        return found
    action = say("{}, but only for {} of {} texts", best.action, len(unedited.failing), len(output.rows))
    attempt = fit(output, (replace(best, only=frozenset(unedited.failing.tolist()), action=action),))
    return attempt if attempt.is_solved else found


def overflow(output: Directions, hypothesis: Hypothesis) -> Cause | None:
    broken, fine = np.flatnonzero(~output.judged).tolist(), np.flatnonzero(output.judged).tolist()
    if not broken or output.stated == "bfloat16":
        return None
    half = output.replay(hypothesis, output.rows, "float16")
    predicted = np.flatnonzero(is_broken(half)).tolist() if half is not None else []
    rows = broken[:MOST_PEAKS] + fine[:MOST_PEAKS]
    peaks = dict(zip(rows, output.reference.call("peaks", **as_request(output.jobs(hypothesis, rows))).body["peaks"]))
    peak, module = max(peaks[row] for row in broken[:MOST_PEAKS])
    reach = say(
        " In float32 their activations reach {:,.0f} (in {}), and the largest float16 is {:,.0f}.",
        peak,
        Public(module),
        FLOAT16_MAX,
    )
    also = say("In float16 the Hugging Face model also returns NaN or zeros for")
    # A text whose peak lies at the very edge may overflow in one implementation and not in another.
    disputed = [row for row in set(predicted) ^ set(broken) if abs(peaks.get(row, [0])[0] / FLOAT16_MAX - 1) > 0.02]
    if predicted and not disputed:
        detail = say("{} the same {}, and for no other.", also, count(len(broken), "text"))
        return cause("overflow", "confirmed", detail + reach)
    if [row for row in rows if peaks[row][0] > FLOAT16_MAX] == broken[:MOST_PEAKS]:
        detail = say("The texts with NaN or zero vectors are those whose activations overflow float16.")
        return cause("overflow", "suspected", detail + reach)
    shared = set(predicted) & set(broken)
    if 2 * len(shared) > max(len(predicted), len(broken)):
        detail = say("{} {} of the {}.", also, len(shared), count(len(broken), "affected text"))
        return cause("overflow", "suspected", detail + reach)
    # A norm that squares its input in float16 overflows far earlier than the reference's does.
    squared = [row for row in rows if peaks[row][0] ** 2 > FLOAT16_MAX]
    if output.stated in ("float16", None) and squared == broken[:MOST_PEAKS]:
        detail = say("The texts with NaN or zero vectors are those where a squared activation overflows float16.")
        return cause("overflow", "suspected", detail + reach)
    return None


def copied_rows(output: Directions, found: Fit) -> tuple[list[int], float]:
    """Failing rows that hold another text's vector, and their share of those that were checked."""
    rows = found.failing[:MOST_LOOKED_UP]
    if not len(rows) or not np.isfinite(found.errors[rows]).all():
        return [], 0.0
    got, expected = unit(output.values[rows]), output.directions(found.expected)
    source = nearest(got, expected, 1)[0][:, 0]
    is_copy = relative_error(got, expected[source]) <= found.floor.each[source] * found.limits.rounding
    return rows[is_copy].tolist(), float(is_copy.mean())


def signs_of_state(output: Directions, found: Fit) -> Cause | None:
    """Saved vectors cannot prove a stale cache or a race, but copied rows suggest one."""
    copies, share = copied_rows(output, found)
    if share <= 0.5:
        return None
    detail = say(
        "The engine returns another text's vector in {}, and reordering does not fix it. A stale cache or a reused"
        " buffer can cause this.",
        rows_named(copies),
    )
    return cause("state", "suspected", detail)


def other_checkpoint(output: Directions, found: Fit) -> Cause | None:
    """Another trained model gives other vectors but keeps which texts are similar. A bug changes both."""
    rows = output.distinct(np.flatnonzero(np.isfinite(found.errors)))[:MOST_COMPARED]
    if len(rows) < FEWEST_COMPARED or not (found.ratios[rows] > found.limits.defect).all():
        return None
    sides = (unit(output.values[rows]), output.directions(found.expected[rows]))
    got, expected = (np.nan_to_num(unit(side - side.mean(0))) for side in sides)
    kept, pairs = median((got * expected).sum(1)), np.triu_indices(len(rows), 1)
    structure = float(np.corrcoef((got @ got.T)[pairs], (expected @ expected.T)[pairs])[0, 1])
    if not (median(found.errors) > FAR and structure > max(0.6, kept + KEPT_STRUCTURE)):
        return None
    detail = say(
        "The engine may load another checkpoint. Its vectors are far from Hugging Face's (cosine {:.2f} after"
        " subtracting the mean), but both agree on which texts are similar (correlation {:.2f}).",
        kept,
        structure,
    )
    return cause("weights", "suspected", detail)
