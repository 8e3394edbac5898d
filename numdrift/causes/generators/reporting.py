"""Faults between the logits and the reported value: temperature, filters, penalties, and shifts against the tokens."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from numdrift.causes.edits import Edit, edit
from numdrift.causes.generators.case import Case
from numdrift.causes.numbers import Number
from numdrift.engines.scoring import without_neighbour
from numdrift.records.wording import listing

USUAL: dict[str, tuple[float, ...]] = {"top_k": (20, 40, 50, 64), "top_p": (0.8, 0.9, 0.95), "min_p": (0.01, 0.05, 0.1)}
MOST_WITHOUT_NEIGHBOUR = 0.34  # a shift is not judged on these tokens, so they must be few
SAME_TEMPERATURE = (
    "Have both sides divide the logits by the sampling temperature, once. vLLM does so in its logprobs only with"
    " `logprobs_mode=processed_logprobs`. If it was meant this way, state numdrift's `temperature` or `logprob_mode`."
)
UNSTATED_FILTER = (
    "The settings that you stated do not give this, so look for a default of the engine or in the model's"
    " generation_config.json. Turn it off, or have both sides apply it, and state it to numdrift."
)
SAME_FILTERS = "Have both sides apply the same filters before they take logprobs, or neither."
SUM_TO_ONE = "Take the log softmax over the whole vocabulary, and add nothing to it."
NEUTRAL = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
FAINTEST = 1e-4  # a min-p, or a mass that top-p drops, that stands for none in a fit


def conventions(case: Case, with_guesses: bool = True) -> Iterator[Edit]:
    """For sampled tokens. Guesses are usual filters that the user did not state."""
    if case.filters is None:
        return
    about = partial(edit, "logprob-mode", slot="temperature", remedy=SAME_TEMPERATURE)
    powers = (
        "reports logprobs before the temperature",
        "reports logprobs after the temperature",
        "applies the temperature twice",
    )
    for power, action in enumerate(powers):
        yield about(action, temperature_power=power)
    for power in (0, 1):
        yield edit("logprob-mode", "reports logits in place of logprobs", as_logits=True, temperature_power=power)
    for values in itertools.product(*zip(case.filters, NEUTRAL.values())):
        yield _filtered(case, dict(zip(NEUTRAL, values)))
    if (stated := dict(zip(NEUTRAL, case.filters)))["min_p"] and stated["top_p"] < 1:
        order = "first" if case.recipe.min_p_last else "last"
        action = f"reports logprobs after the stated filters, with min-p applied {order}"
        changes: dict[str, Any] = {**stated, "min_p_last": not case.recipe.min_p_last}
        yield edit("logprob-mode", action, label=f"min-p {order}", slot="filters", remedy=SAME_FILTERS, **changes)
    if with_guesses:
        yield from usual_filters(case)


def usual_filters(case: Case) -> Iterator[Edit]:
    """The stated filters, and others at their usual values."""
    if case.filters is None:
        return
    stated = dict(zip(NEUTRAL, case.filters))
    guesses = [{name: value} for name, values in USUAL.items() for value in values]
    guesses += [{"top_k": k, "top_p": p} for k in (20, 50) for p in USUAL["top_p"]]
    for guess in guesses:
        if all(stated[name] == NEUTRAL[name] for name in guess):
            yield _filtered(case, stated | guess, is_guess=True)


def _filtered(case: Case, values: dict[str, Any], is_guess: bool = False) -> Edit:
    applied = listing(
        [f"{name.replace('_', '-')} {value:.3g}" for name, value in values.items() if value != NEUTRAL[name]]
    )
    changes = {name: value for name, value in values.items() if value != getattr(case.recipe, name)}
    label = f"logprobs after {applied}" if applied else "logprobs before the filters"
    if is_guess:
        action, remedy = f"computes as if it reported {label}", UNSTATED_FILTER
    elif any(value == NEUTRAL[name] for name, value in changes.items()):
        action, remedy = f"reports {label}", SAME_FILTERS
    else:
        action, remedy = f"reports {label}", f"Sample without {applied}, or have both sides apply it to their logprobs."
    slot = " ".join(["filters", *changes])
    return edit("logprob-mode", action, label=label, slot=slot, remedy=remedy, is_fitted=is_guess, **changes)


def _filter_numbers(case: Case) -> Iterator[Number]:
    """Top-p is fitted by the mass that it drops."""
    if case.filters is None:
        return
    stated, recipe = dict(zip(NEUTRAL, case.filters)), case.recipe

    def number(name: str, own: float, grid: Sequence[float], value_of: Callable[[float], float]) -> Number:
        def changed(value: float) -> Edit:
            return _filtered(case, stated | {name: value_of(value)}, is_guess=True)

        return Number(own, changed, [value / own for value in grid], whole=name == "top_k")

    vocabulary = case.reference.facts["vocabulary"]
    yield number("top_k", recipe.top_k or vocabulary, (2, 10, 30, 100, 300), round)
    yield number("top_p", 1 - recipe.top_p or FAINTEST, (0.02, 0.15, 0.5), lambda mass: round(1 - min(mass, 0.999), 7))
    yield number("min_p", recipe.min_p or FAINTEST, (0.003, 0.03, 0.3), lambda share: min(share, 1.0))


def shifts(case: Case) -> Iterator[Edit]:
    tokens = case.screened_tokens
    for shift, neighbour in ((-1, "previous"), (1, "next")):
        if without_neighbour(tokens, shift).mean() <= MOST_WITHOUT_NEIGHBOUR:
            action = f"gives each token the logprob of the {neighbour} one, so its values are shifted by one token"
            yield edit("alignment", action, label=f"the {neighbour} token's logprob", value_shift=shift)
            action = f"looks each token up in the logits that predict the {neighbour} one, a shift by one token"
            yield edit("alignment", action, label=f"the {neighbour} token's logits", label_shift=shift)


def _logits_scaled(factor: float) -> Edit:
    action = (
        f"computes as if its logits were multiplied by about {factor:.4g}, or its temperature were {1 / factor:.3g}"
    )
    return edit("logit-scale", action, label=f"logits times {factor:.3g}", logit_scale=factor)


def _other_temperature(stated: float, factor: float) -> Edit:
    label = f"a temperature of {stated / factor:.3g}"
    action = f"computes as if it had {label} in place of {stated:g}, or scaled its logits by about {factor:.4g}"
    remedy = SAME_TEMPERATURE
    if stated == 1:  # the default, so it may only have been left out
        remedy = f"If you sampled at that temperature, state it: `-p temperature {stated / factor:.3g}`. {remedy}"
    return edit("logprob-mode", action, label=label, slot="temperature", remedy=remedy, logit_scale=factor)


def _penalized(kind: str, factor: float) -> Edit:
    """`factor` is the penalty itself for repetition, and its exponential for the two that are subtracted."""
    value = factor if kind == "repetition" else round(math.log(factor), 7)
    action = f"computes as if it reported logprobs after a {kind} penalty of about {value:.3g}"
    label = f"{kind} penalty {value:.3g}"
    changes: dict[str, Any] = {f"{kind}_penalty": value}
    return edit("penalties", action, label=label, slot=kind, **changes)


def offset(value: float) -> Edit:
    action, label = f"computes as if it added about {value:.3g} to every logprob", f"a constant {value:+.3g}"
    return edit(
        "logprob-mode", action, label=label, slot="offset", remedy=SUM_TO_ONE, is_fitted=True, value_offset=value
    )


def numbers(case: Case) -> Iterator[Number]:
    stated = {own.temperature**case.recipe.temperature_power for own in case.scorer.sequences.values()}
    is_temperature = case.filters is not None and len(stated) == 1
    yield Number(1.0, partial(_other_temperature, *stated) if is_temperature else _logits_scaled, (0.5, 0.8, 1.25, 2))
    for kind in ("repetition", "presence", "frequency"):
        yield Number(1.0, partial(_penalized, kind), (1.1, 1.6))
    yield Number(1.0, lambda factor: offset(round(math.log(factor), 7)), (0.5, 1.1))
    yield from _filter_numbers(case)
