"""The bugs of rerankers and classifiers: in the pair, and in the head."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from numdrift.causes.families.pooler import MODE_NAMES
from numdrift.causes.families.tokens import USUAL_LIMITS
from numdrift.method.case import Screen
from numdrift.method.edits import Edit, edit
from numdrift.outputs.scores import Scores
from numdrift.protocol.inputs import are_pairs
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import listing

MOST_PERMUTED = 5
MOST_LIMITS = 96
SHORTEST_LIMIT = 5
FITTED_NUMBERS = 2  # a scale and a shift fit any two scores
FLATTEST = 0.05  # a smaller scale explains any constant output
CHECK_THE_HEAD = say(
    "Check the head's weight and bias against the checkpoint's, and whatever the engine does to the scores afterwards."
)
TOKEN_TYPES = {
    "zeros": say("gives every token the token type 0, as if none were passed"),
    "ones": say("gives every token the token type 1"),
    "flipped": say("exchanges the token types of the query and the document"),
    "uncut": say("keeps the token types of the whole pair when it truncates the text"),
}
SEPARATORS = {
    "none": say("puts no separator between the query and the document"),
    "twice": say("puts the separator between the query and the document twice"),
    "space": say("joins the query and the document with a space, as one text"),
    "nothing": say("joins the query and the document directly, as one text"),
}
STRATEGIES = {
    "longest_first": say("the longer side"),
    "only_second": say("only the document"),
    "only_first": say("only the query"),
}


def pairs(screen: Screen[Scores]) -> Iterator[Edit]:
    output = screen.output
    if not are_pairs(output.texts):
        return
    yield edit("pair-order", say("puts the document in front of the query"), swapped=True)
    if output.facts["has_token_types"]:
        yield from (edit("token-types", action, token_types=name) for name, action in TOKEN_TYPES.items())
    if output.recipe_under(screen.hypothesis).chat:  # the template joins the two
        return
    for name, action in SEPARATORS.items():
        yield edit("special-tokens", action, slot="separator", separator=name)
    yield edit("special-tokens", say("adds no special tokens to the pair"), lead=(), trail=(), separator="none")
    yield edit(
        "special-tokens",
        say("takes an empty document for none, and so leaves out its separator"),
        label=say("drops an empty document"),
        slot="empty",
        remedy=say("Leave empty documents out, or send a single space in their place."),
        drops_empty=True,
    )


def _logits(screen: Screen[Scores]) -> tuple[np.ndarray, np.ndarray]:
    """The engine's and the reference's, on the screen's rows."""
    got, plain = (side[screen.rows] for side in (screen.output.values, screen.fit.expected))
    return screen.output.coordinates(got, screen.hypothesis), screen.output.coordinates(plain, screen.hypothesis)


def label_order(screen: Screen[Scores]) -> Iterator[Edit]:
    labels = len(screen.output.reference.model.labels)
    if labels <= MOST_PERMUTED:
        orders = list(itertools.permutations(range(labels)))
    else:
        from scipy.optimize import linear_sum_assignment

        got, plain = _logits(screen)
        orders = [tuple(linear_sum_assignment(np.abs(got[:, :, None] - plain[:, None]).sum(0))[1].tolist())]

    def reordered(order: tuple[int, ...]) -> Edit:
        action = say("returns the labels in the order {}, counted from 0", listing(order, 12))
        return edit("label-order", action, label=say("returns the labels in another order"), label_order=order)

    yield from screen.best(reordered(order) for order in orders if list(order) != sorted(order))


def head_action(scale: float, shift: tuple[float, ...]) -> Sentence:
    steps = []
    if scale == -1:
        steps.append(say("negated its head's logits"))
    elif scale != 1:
        steps.append(say("multiplied its head's logits by {:.4g}", scale))
    if shift:
        values = listing([say("{:.3g}", value) for value in shift], 4)
        steps.append(say("added {} to the logits, as another bias would", values))
    return say("computes as if it {}", say(" and ").join(steps))


def head(screen: Screen[Scores]) -> Iterator[Edit]:
    """A scale and a shift of the logits, the plainest first."""
    output, rows, recipe = screen.output, screen.rows, screen.output.recipe_under(screen.hypothesis)
    changed = partial(edit, "weights", slot="head", is_fitted=True)
    yield changed(say("negates the logits of its head"), head_scale=-1.0)
    if len(recipe.score_activations) > 1 or recipe.label_order or recipe.head_scale != 1 or recipe.head_shift:
        return
    got, plain = _logits(screen)
    if "softmax" in "".join(recipe.score_activations):
        got, plain = (side - side.mean(1, keepdims=True) for side in (got, plain))
    floor = screen.fit.floor.each[rows]
    weights = (floor + output.blur(screen.hypothesis)[rows])[:, None] ** -2.0
    if not weights.any():
        return

    def mean(values: np.ndarray) -> np.ndarray:
        return (weights * values).sum(0) / weights.sum()

    def slope(x: np.ndarray, y: np.ndarray) -> float:
        return float(mean(x * y).sum() / (mean(x * x).sum() or np.inf))

    options = [(1.0, True), (-1.0, True)]
    if len(rows) > FITTED_NUMBERS:
        options += [(slope(plain, got), False), (slope(plain - mean(plain), got - mean(got)), True)]
    for scale, is_shifted in options:
        shift = tuple(mean(got - scale * plain).tolist()) if is_shifted else ()
        fits_only_rounding = is_shifted and np.abs(shift).max() < floor.max()
        if abs(scale) > FLATTEST and not fits_only_rounding:
            action, label = head_action(scale, shift), say("scales or shifts the logits")
            yield changed(action, label=label, remedy=CHECK_THE_HEAD, head_scale=scale, head_shift=shift)


def head_input(screen: Screen[Scores]) -> Iterator[Edit]:
    output = screen.output
    for mode in ("cls", "lasttoken", "mean", "max"):
        action = say("gives its head {} of the last layer", MODE_NAMES[mode])
        if output.reference.model.source.classifies:
            yield edit("pooling", action, head_input=mode)
        else:
            yield edit("pooling", action, pooling=(mode,))
    if any(".pooler.dense." in name for name in output.facts["tensors"]):
        yield edit("missing-module", say("skips the pooler's dense layer in front of the head"), head_input="unpooled")


def _truncations(screen: Screen[Scores], limits: list[int]) -> Iterator[Edit]:
    output, own = screen.output, screen.output.reference.max_length
    has_sides = are_pairs(output.texts) and not output.recipe_under(screen.hypothesis).chat
    strategies = STRATEGIES if has_sides else {"longest_first": say("the text")}
    for limit, (side, end) in itertools.product(limits, {"right": "end", "left": "start"}.items()):
        label = say("truncates to {} tokens", limit)
        start = label if limit == own else say("{} (Hugging Face's limit is {})", label, own)
        start += say(" by cutting the {} of ", Public(end))
        truncated = partial(edit, "truncation", label=label, max_length=limit, truncation_side=side)
        for strategy, part in strategies.items():
            yield truncated(start + part, cut_from=strategy)
        yield truncated(start + say("the finished token ids, special tokens included"), cut_specials=True)


def usual_truncation(screen: Screen[Scores]) -> Iterator[Edit]:
    output, capture = screen.output, screen.output.capture
    longest = int(output.reference.uncut_lengths(output.texts)[screen.rows].max())
    highest = min(longest - 1, output.facts["position_limit"])
    told = [max(map(len, capture.token_ids))] if capture.token_ids else []
    limits = dict.fromkeys([output.reference.max_length, *told, capture.settings.get("max_length"), *USUAL_LIMITS])
    usable = [limit for limit in limits if isinstance(limit, int) and SHORTEST_LIMIT <= limit <= highest]
    yield from screen.best(_truncations(screen, usable), keep=3)


def any_truncation(screen: Screen[Scores]) -> Iterator[Edit]:
    """A score does not near its value as the limit does, so every limit under the shortest wrong input is tried."""
    shortest = int(screen.output.lengths_under(screen.hypothesis)[screen.rows].min())
    yield from screen.best(_truncations(screen, list(range(SHORTEST_LIMIT, shortest))[-MOST_LIMITS:]), keep=3)
