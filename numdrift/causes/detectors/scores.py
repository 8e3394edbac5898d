"""What a scorer's values show before any search: their order, a normalization over documents, and the activation."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import logsumexp

from numdrift.causes.catalogue import cause
from numdrift.causes.families.scoring import CHECK_THE_HEAD, FITTED_NUMBERS, head_action
from numdrift.measure.scores import by_query, score_ratio
from numdrift.measure.verdict import median
from numdrift.method.case import Case
from numdrift.method.edits import Edit, Hypothesis, edit
from numdrift.method.fit import Fit
from numdrift.outputs.scores import FURTHEST, Scores
from numdrift.records.results import Cause
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import count, size

FEWEST_MOVED = 4
BATCH_SIZES = (8, 16, 32, 64, 100, 128)
FEWEST_FREE = 4  # distinct inputs, besides those that a normalization itself pins down
ROUNDINGS = 2  # a score carries its own rounding error, and that of the scores that normalize it
CLEARLY_BETTER = 4  # by which another activation must beat the model's own
FEWEST_FOR_A_RANGE = 8
BY_ITSELF = say(
    "Score each document by itself, and leave any normalization over documents to the caller. The order within a"
    " request is not affected, but thresholds and comparisons between requests are."
)
# From the engine's scores and the reference's logits of one group, the logits that those scores stand for.
UNDONE: dict[Sentence, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    say("a log softmax"): lambda scores, logits: scores + logsumexp(logits),
    say("a softmax"): lambda scores, logits: np.log(scores) + logsumexp(logits),
    say("a subtraction of the mean"): lambda scores, logits: scores + logits.mean(),
    say("a subtraction of the largest"): lambda scores, logits: scores + logits.max(),
    say("min-max scaling"): lambda scores, logits: scores * np.ptp(logits) + logits.min(),
    say("z-scoring"): lambda scores, logits: scores * logits.std() + logits.mean(),
}


def _are_rounding(errors: np.ndarray, fit: Fit) -> bool:
    return score_ratio(errors, fit.floor.each, float(fit.floor.usual[0])) <= fit.limits.rounding


def _orders(output: Scores, expected: np.ndarray) -> dict[Sentence, np.ndarray]:
    """For each row of the engine's, the input whose scores it would hold."""
    rows = np.arange(len(expected))
    within = rows.copy()
    for group in by_query(output.texts):
        within[group] = np.array(group)[np.argsort(-expected[group, 0], kind="stable")]
    return {
        say("sorted by score within each query"): within,
        say("sorted by score"): np.argsort(-expected[:, 0], kind="stable"),
        say("in reverse order"): rows[::-1],
        say("sorted by length"): np.argsort(output.characters, kind="stable"),
        say("sorted longest first"): np.argsort(-output.characters, kind="stable"),
        say("sorted by token count"): np.argsort(output.lengths, kind="stable"),
        say("one row late"): np.roll(rows, 1),
        say("one row early"): np.roll(rows, -1),
    }


def wrong_order(output: Scores, fit: Fit) -> list[Cause]:
    """As when a sorted reply is saved without its indices. The order is predicted without the engine's scores."""

    def fits(order: np.ndarray) -> bool:
        return _are_rounding(output.errors(fit.expected[order], output.entries), fit)

    if len(output.distinct(np.flatnonzero(fit.ratios > fit.limits.defect))) < FEWEST_MOVED or not output.judged.all():
        return []
    for name, order in _orders(output, fit.expected).items():
        if fits(order):
            detail = say("The engine returns its scores {}. In that order, every row matches.", name)
            return [cause("order", "confirmed", detail)]
    by_value = np.argsort(fit.expected[:, 0])[np.argsort(np.argsort(output.values[:, 0]))]
    if fits(by_value) and fit.precision == "float32":  # in half precision, any scores of the same spread would match
        detail = say("The engine returns the right scores in other rows. Reordered, all match.")
        return [cause("order", "confirmed", detail)]
    return []


def _groupings(output: Scores) -> Iterator[tuple[Sentence, list[list[int]]]]:
    rows = output.rows
    yield say("all inputs of the request"), [rows]
    if queries := by_query(output.texts):
        grouped = {row for group in queries for row in group}
        yield say("each query's documents"), queries + [[row] for row in rows if row not in grouped]
    for batch in BATCH_SIZES:
        if batch < len(rows):
            yield say("each batch of {} inputs", batch), [rows[first : first + batch] for first in rows[::batch]]


def normalized_across(output: Scores, fit: Fit) -> list[Cause]:
    """Each normalization is predicted without the engine's scores, so no input needs to be held out."""
    if output.values.shape[1] > 1 or not output.judged.all():
        return []
    scores, logits = output.values[:, 0].astype(np.float64), output.coordinates(fit.expected)[:, 0]

    def errors_of(implied: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.abs(implied - logits), nan=np.inf, posinf=np.inf)

    def fits(implied: np.ndarray) -> bool:
        return _are_rounding(errors_of(implied) / ROUNDINGS, fit)

    if fits(output.coordinates(output.values)[:, 0]):  # an error that these wider limits take as it is proves nothing
        return []
    inputs, found = len(output.distinct(output.rows)), dict[Sentence, tuple[float, Sentence]]()
    for over, groups in _groupings(output):
        if inputs - sum(min(len(rows), FITTED_NUMBERS) for rows in groups) < FEWEST_FREE:
            continue
        for name, undo in UNDONE.items():
            implied = np.empty(len(scores))
            for rows in groups:
                implied[rows] = undo(scores[rows], logits[rows])
            if fits(implied):
                found.setdefault(name, (float(errors_of(implied).max()), say("{} over {}", name, over)))
    if not found:
        return []
    ranked = sorted(found.values())
    detail = say(
        "The engine applies {}. With that, the Hugging Face model's scores match on all {} (largest error {} in a"
        " logit).",
        say(", or ").join(words for _, words in ranked),
        count(inputs, "different input"),
        size(ranked[0][0]),
    )
    if (head := _as_a_head(scores, logits, fits)) is None:
        return [cause("score-activation", "confirmed", detail, BY_ITSELF)]
    other = say("The engine {}. To tell the two apart, score one input alone, or with other documents.", head)
    return [
        cause("score-activation", "suspected", detail + say(" But a fault in the head fits as well."), BY_ITSELF),
        cause("weights", "suspected", other, CHECK_THE_HEAD),
    ]


def _as_a_head(scores: np.ndarray, logits: np.ndarray, fits: Callable[[np.ndarray], bool]) -> Sentence | None:
    """The one scale and shift of all logits that gives these scores too, in words."""
    for scale in (1.0, float(scores.std() / logits.std())):
        shift = float((scores - scale * logits).mean())
        if fits((scores - shift) / scale):
            return head_action(scale, (shift,))
    return None


def _in_turn(activations: tuple[str, ...]) -> Sentence:
    if len(activations) == 2 and activations[0] == activations[1]:
        return say("a {} twice", Public(activations[0]))
    return say(" and then ").join(say("a {}", Public(name)) for name in activations) or say("no activation")


def _other_activations(own: tuple[str, ...], labels: int) -> Iterator[Edit]:
    options = [(), ("sigmoid",), ("softmax",), 2 * own, (*own, "sigmoid")]
    if labels > 1:
        options += [("log_softmax",), (*own, "softmax")]
    if not own:
        options.append(("sigmoid", "sigmoid"))
    for option in dict.fromkeys(options):
        if option != own:
            label = say("applies {}", _in_turn(option))
            action = say("{} to its logits, where the model has {}", label, _in_turn(own))
            yield edit("score-activation", action, label=label, score_activations=option)


def activation(case: Case[Scores], declared: Fit) -> Hypothesis:
    """The model's own, unless the values rule it out or another fits far better. Errors are then read behind it."""
    output, rows = case.output, np.array(case.screen(declared).rows)
    values = output.values[output.judged]

    def misfit(option: Hypothesis) -> float:
        activations, replayed = output.recipe_under(option).score_activations, output.replay(option, rows)
        assert replayed is not None
        sums_to_one = np.allclose(values.sum(1), 1, atol=0.02)
        if output.metric(option).is_impossible(values).any() or (activations[-1:] == ("softmax",) and not sums_to_one):
            return np.inf
        is_squeezed = len(values) >= FEWEST_FOR_A_RANGE and 0 <= values.min() <= values.max() <= 1
        if not activations and is_squeezed and (np.abs(replayed - 0.5) > 1).mean() > 0.5:
            return np.inf
        spread = np.abs(output.coordinates(replayed, option)).mean() or 1
        error = median(np.minimum(output.errors(replayed, rows, option), FURTHEST)) / spread
        return error if option else error / CLEARLY_BETTER

    others = _other_activations(output.recipe.score_activations, values.shape[1])
    options: list[Hypothesis] = [(), *((item,) for item in others)]
    return min(options, key=misfit)
