"""The bugs of rerankers and classifiers: in the pair, in the head, and those that they share with embedders."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from numdrift.causes import batching, derived, network, quantization, tokens
from numdrift.causes.edits import Edit, edit
from numdrift.causes.pooler import MODE_NAMES
from numdrift.causes.screen import Screen
from numdrift.protocol.inputs import are_pairs
from numdrift.records.wording import listing

MOST_PERMUTED, MOST_LIMITS, SHORTEST_LIMIT = 5, 96, 5
FITTED_NUMBERS = 2  # a scale and a shift fit any two scores
FLATTEST = 0.05  # a smaller scale explains any constant output
CHECK_THE_HEAD = (
    "Check the head's weight and bias against the checkpoint's, and whatever the engine does to the scores afterwards."
)
TOKEN_TYPES = {
    "zeros": "gives every token the token type 0, as if none were passed",
    "ones": "gives every token the token type 1",
    "flipped": "exchanges the token types of the query and the document",
    "uncut": "keeps the token types of the whole pair when it truncates the text",
}
SEPARATORS = {
    "none": "puts no separator between the query and the document",
    "twice": "puts the separator between the query and the document twice",
    "space": "joins the query and the document with a space, as one text",
    "nothing": "joins the query and the document directly, as one text",
}
STRATEGIES = {"longest_first": "the longer side", "only_second": "only the document", "only_first": "only the query"}


def _in_turn(activations: tuple[str, ...]) -> str:
    if len(activations) == 2 and activations[0] == activations[1]:
        return f"a {activations[0]} twice"
    return " and then ".join(f"a {name}" for name in activations) or "no activation"


def activations(own: tuple[str, ...], labels: int) -> list[Edit]:
    options = [(), ("sigmoid",), ("softmax",), 2 * own, (*own, "sigmoid")]
    if labels > 1:
        options += [("log_softmax",), (*own, "softmax")]
    if not own:
        options.append(("sigmoid", "sigmoid"))
    return [
        edit(
            "score-activation",
            f"applies {_in_turn(option)} to its logits, where the model has {_in_turn(own)}",
            label=f"applies {_in_turn(option)}",
            score_activations=option,
        )
        for option in dict.fromkeys(options)
        if option != own
    ]


def pairs(screen: Screen) -> Iterator[Edit]:
    if not are_pairs(screen.case.texts):
        return
    yield edit("pair-order", "puts the document in front of the query", swapped=True)
    for name, action in TOKEN_TYPES.items() if screen.case.facts["has_token_types"] else ():
        yield edit("token-types", action, token_types=name)
    if screen.recipe.chat:  # the template joins the two
        return
    for name, action in SEPARATORS.items():
        yield edit("special-tokens", action, slot="separator", separator=name)
    yield edit("special-tokens", "adds no special tokens to the pair", lead=(), trail=(), separator="none")
    action = "takes an empty document for none, and so leaves out its separator"
    remedy = "Leave empty documents out, or send a single space in their place."
    yield edit("special-tokens", action, label="drops an empty document", slot="empty", remedy=remedy, drops_empty=True)


def label_order(screen: Screen) -> Iterator[Edit]:
    case, labels = screen.case, screen.case.reference.model.labels
    orders = list(itertools.permutations(range(len(labels))))[1:] if len(labels) <= MOST_PERMUTED else []
    if len(labels) > MOST_PERMUTED:
        from scipy.optimize import linear_sum_assignment

        got, plain = (case.directions(side[screen.rows]) for side in (case.vectors, screen.fit.vectors))
        orders = [tuple(linear_sum_assignment(np.abs(got[:, :, None] - plain[:, None]).sum(0))[1].tolist())]
    edits = [
        edit(
            "label-order",
            f"returns the labels in the order {listing(order, 12)}, counted from 0",
            label="returns the labels in another order",
            label_order=order,
        )
        for order in orders
        if list(order) != sorted(order)
    ]
    yield from screen.best(edits)


def head_action(scale: float, shift: tuple[float, ...]) -> str:
    parts = []
    if scale != 1:
        parts.append("negated its head's logits" if scale == -1 else f"multiplied its head's logits by {scale:.4g}")
    if shift:
        parts.append(f"added {listing([f'{value:.3g}' for value in shift], 4)} to the logits, as another bias would")
    return f"computes as if it {' and '.join(parts)}"


def head(screen: Screen) -> Iterator[Edit]:
    """A scale and a shift of the logits, the plainest first. Those that are fitted can be proven only as a whole."""
    case, rows, recipe = screen.case, screen.rows, screen.recipe
    yield edit("weights", "negates the logits of its head", slot="head", is_fitted=True, head_scale=-1.0)
    if len(recipe.score_activations) > 1 or recipe.label_order or recipe.head_scale != 1 or recipe.head_shift:
        return
    got, plain = (case.directions(side[rows]) for side in (case.vectors, screen.fit.vectors))
    if "softmax" in "".join(recipe.score_activations):
        got, plain = (side - side.mean(1, keepdims=True) for side in (got, plain))
    weights = (screen.floor[rows] + case.metric.blur(case.vectors[rows]))[:, None] ** -2.0  # type: ignore[attr-defined]
    if not weights.any():
        return

    def mean(values: np.ndarray) -> np.ndarray:
        return (weights * values).sum(0) / weights.sum()

    def slope(x: np.ndarray, y: np.ndarray) -> float:
        return float(mean(x * y).sum() / (mean(x * x).sum() or np.inf))

    options = [
        (1.0, True),
        (-1.0, True),
        (slope(plain, got), False),
        (slope(plain - mean(plain), got - mean(got)), True),
    ]
    options = options if len(rows) > FITTED_NUMBERS else options[:2]
    for scale, is_shifted in (option for option in options if abs(option[0]) > FLATTEST):
        shift = tuple(mean(got - scale * plain).tolist()) if is_shifted else ()
        if is_shifted and np.abs(shift).max() < screen.floor[rows].max():  # it would only fit the rounding
            continue
        yield edit(
            "weights",
            head_action(scale, shift),
            label="scales or shifts the logits",
            slot="head",
            remedy=CHECK_THE_HEAD,
            is_fitted=True,
            head_scale=scale,
            head_shift=shift,
        )


def head_input(screen: Screen) -> Iterator[Edit]:
    case = screen.case
    for mode in ("cls", "lasttoken", "mean", "max"):
        changes = {"head_input": mode} if case.reference.model.source.classifies else {"pooling": (mode,)}
        yield edit("pooling", f"gives its head {MODE_NAMES[mode]} of the last layer", **changes)
    if any(".pooler.dense." in name for name in case.facts["tensors"]):
        yield edit("missing-module", "skips the pooler's dense layer in front of the head", head_input="unpooled")


def _truncations(screen: Screen, limits: list[int]) -> Iterator[Edit]:
    case, own = screen.case, screen.case.reference.max_length
    strategies = STRATEGIES if are_pairs(case.texts) and not screen.recipe.chat else {"longest_first": ""}
    for limit, side in itertools.product(limits, ("right", "left")):
        start = f"truncates to {limit} tokens" + f" (Hugging Face's limit is {own})" * (limit != own)
        shared = {"max_length": limit, "truncation_side": side, "label": f"truncates to {limit} tokens"}
        end = "end" if side == "right" else "start"
        for strategy, part in strategies.items():
            how = f" by cutting the {end} of {part or 'the text'}"
            yield edit("truncation", start + how, cut_from=strategy, **shared)  # type: ignore[arg-type]
        how = f" by cutting the {end} of the finished token ids, special tokens included"
        yield edit("truncation", start + how, cut_specials=True, **shared)  # type: ignore[arg-type]


def usual_truncation(screen: Screen) -> Iterator[Edit]:
    case = screen.case
    longest = min(int(case.reference.uncut_lengths(case.texts)[screen.rows].max()) - 1, case.facts["position_limit"])
    told = [max(map(len, case.capture.token_ids))] if case.capture.token_ids else []
    limits = (case.reference.max_length, *told, case.capture.settings.get("max_length"), *tokens.USUAL_LIMITS)
    usable = [limit for limit in dict.fromkeys(limits) if isinstance(limit, int) and SHORTEST_LIMIT <= limit <= longest]
    yield from screen.best(_truncations(screen, usable), keep=3)


def any_truncation(screen: Screen) -> Iterator[Edit]:
    """A score does not near its value as the limit does, so every limit under the shortest wrong input is tried."""
    below = int(screen.lengths[screen.rows].min())
    yield from screen.best(_truncations(screen, list(range(SHORTEST_LIMIT, below))[-MOST_LIMITS:]), keep=3)


# Of edits that fit equally well, the earlier one is taken.
CHEAP = (
    network.other_weights,
    label_order,
    pairs,
    head,
    head_input,
    tokens.special_tokens,
    tokens.text_normalization,
    tokens.prompts,
    usual_truncation,
    network.positions,
    network.attention,
    network.activations,
    quantization.usual_schemes,
    network.rounded_weights,
)
COSTLY = (
    any_truncation,
    batching.padding,
    batching.batched_positions,
    network.unloaded_tensors,
    quantization.rare_schemes,
    derived.from_the_models_files,
    tokens.reported_ids,
)
