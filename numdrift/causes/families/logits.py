"""Faults between the last layer and the reported logprob: the head, temperature, filters, penalties and shifts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from numdrift.causes.families.weights import HALF_DTYPES
from numdrift.engines.logprob_replay import without_neighbour
from numdrift.method.case import Screen
from numdrift.method.edits import Edit, Number, edit
from numdrift.outputs.logprobs import Logprobs
from numdrift.records.sentences import Public, say
from numdrift.records.wording import listing

NEUTRAL = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
USUAL: dict[str, tuple[float, ...]] = {"top_k": (20, 40, 50, 64), "top_p": (0.8, 0.9, 0.95), "min_p": (0.01, 0.05, 0.1)}
FAINTEST = 1e-4  # a min-p, or a mass that top-p drops, that stands for none in a fit
MOST_WITHOUT_NEIGHBOUR = 0.34  # a shift is not judged on these tokens, so they must be few
TEMPERATURE_POWERS = (
    say("reports logprobs before the temperature"),
    say("reports logprobs after the temperature"),
    say("applies the temperature twice"),
)
SAME_TEMPERATURE = say(
    "Have both sides divide the logits by the sampling temperature, once. vLLM does so in its logprobs only with"
    " `logprobs_mode=processed_logprobs`. If it was meant this way, state numdrift's `temperature` or `logprob_mode`."
)
UNSTATED_FILTER = say(
    "The settings that you stated do not give this, so look for a default of the engine or in the model's"
    " generation_config.json. Turn it off, or have both sides apply it, and state it to numdrift."
)
SAME_FILTERS = say("Have both sides apply the same filters before they take logprobs, or neither.")
SUM_TO_ONE = say("Take the log softmax over the whole vocabulary, and add nothing to it.")
WIDE_HEAD = say("Compute the output head and the softmax in float32.")


def half_precision_head(screen: Screen[Logprobs]) -> Iterator[Edit]:
    if screen.output.precisions[0] == "float32":
        changed = partial(edit, "precision", slot="head", remedy=WIDE_HEAD)
        for dtype in HALF_DTYPES:
            yield changed(say("computes its output head in {}", Public(dtype)), logits_in=dtype)
            yield changed(say("rounds its logits to {}", Public(dtype)), logits_rounded=dtype)


def conventions(screen: Screen[Logprobs]) -> Iterator[Edit]:
    """The stated temperature and filters of sampled tokens, each applied or not."""
    output = screen.output
    if output.filters is None:
        return
    changed = partial(edit, "logprob-mode")
    for power, action in enumerate(TEMPERATURE_POWERS):
        yield changed(action, slot="temperature", remedy=SAME_TEMPERATURE, temperature_power=power)
    for power in (0, 1):
        yield changed(say("reports logits in place of logprobs"), as_logits=True, temperature_power=power)
    for values in dict.fromkeys(itertools.product(*zip(output.filters, NEUTRAL.values()))):
        yield _filtered(output, dict(zip(NEUTRAL, values)))
    stated: dict[str, Any] = dict(zip(NEUTRAL, output.filters))
    if stated["min_p"] and stated["top_p"] < 1:
        is_last = not output.recipe.min_p_last
        order = say("last") if is_last else say("first")
        action = say("reports logprobs after the stated filters, with min-p applied {}", order)
        label = say("min-p {}", order)
        yield changed(action, label=label, slot="filters", remedy=SAME_FILTERS, min_p_last=is_last, **stated)


def usual_filters(screen: Screen[Logprobs]) -> Iterator[Edit]:
    """The stated filters, and others at their usual values."""
    if screen.output.filters is None:
        return
    stated = dict(zip(NEUTRAL, screen.output.filters))
    guesses = [{name: value} for name, values in USUAL.items() for value in values]
    guesses += [{"top_k": k, "top_p": p} for k in (20, 50) for p in USUAL["top_p"]]
    for guess in guesses:
        if all(stated[name] == NEUTRAL[name] for name in guess):
            yield _guessed_filter(screen.output, stated | guess)


def _filtered(output: Logprobs, values: dict[str, Any]) -> Edit:
    active = {name: value for name, value in values.items() if value != NEUTRAL[name]}
    applied = listing([say("{} {:.3g}", Public(name.replace("_", "-")), value) for name, value in active.items()])
    changes = {name: value for name, value in values.items() if value != getattr(output.recipe, name)}
    label = say("logprobs after {}", applied) if applied else say("logprobs before the filters")
    remedy = SAME_FILTERS
    if changes.keys() <= active.keys():
        remedy = say("Sample without {}, or have both sides apply it to their logprobs.", applied)
    slot = " ".join(["filters", *changes])
    return edit("logprob-mode", say("reports {}", label), label=label, slot=slot, remedy=remedy, **changes)


def _guessed_filter(output: Logprobs, values: dict[str, Any]) -> Edit:
    item = _filtered(output, values)
    return replace(
        item,
        action=say("computes as if it reported {}", item.label),
        remedy=UNSTATED_FILTER,
        looks_like=say("any filter that drops about the same tokens looks alike"),
        is_fitted=True,
    )


def _filter_numbers(output: Logprobs) -> Iterator[Number]:
    """Top-p is fitted by the mass that it drops."""
    if output.filters is None:
        return
    stated, recipe = dict(zip(NEUTRAL, output.filters)), output.recipe

    def number(name: str, own: float, grid: Sequence[float], value_of: Callable[[float], float]) -> Number:
        def changed(value: float) -> Edit:
            return _guessed_filter(output, stated | {name: value_of(value)})

        return Number(own, changed, [value / own for value in grid], whole=name == "top_k")

    yield number("top_k", recipe.top_k or output.facts["vocabulary"], (2, 10, 30, 100, 300), round)
    yield number("top_p", 1 - recipe.top_p or FAINTEST, (0.02, 0.15, 0.5), lambda mass: round(1 - min(mass, 0.999), 7))
    yield number("min_p", recipe.min_p or FAINTEST, (0.003, 0.03, 0.3), lambda share: min(share, 1.0))


def shifts(screen: Screen[Logprobs]) -> Iterator[Edit]:
    for shift, which in ((-1, say("previous")), (1, say("next"))):
        if without_neighbour(screen.output.screened_tokens, shift).mean() <= MOST_WITHOUT_NEIGHBOUR:
            action = say("gives each token the logprob of the {} one, so its values are shifted by one token", which)
            yield edit("alignment", action, label=say("the {} token's logprob", which), value_shift=shift)
            action = say("looks each token up in the logits that predict the {} one, a shift by one token", which)
            yield edit("alignment", action, label=say("the {} token's logits", which), label_shift=shift)


def _logits_scaled(factor: float) -> Edit:
    action = say(
        "computes as if its logits were multiplied by about {:.4g}, or its temperature were {:.3g}", factor, 1 / factor
    )
    return edit("logit-scale", action, label=say("logits times {:.4g}", factor), logit_scale=factor)


def other_temperature(stated: float, factor: float) -> Edit:
    label = say("a temperature of {:.3g}", stated / factor)
    action = say(
        "computes as if it had {} in place of {:g}, or scaled its logits by about {:.4g}", label, stated, factor
    )
    remedy = SAME_TEMPERATURE
    if stated == 1:  # the default, so it may only have been left out
        remedy = say("If you sampled at that temperature, set `temperature` to {:.3g}. {}", 1 / factor, remedy)
    return edit("logprob-mode", action, label=label, slot="temperature", remedy=remedy, logit_scale=factor)


def _penalized(kind: str, factor: float) -> Edit:
    """`factor` is the penalty itself for repetition, and its exponential for the two that are subtracted."""
    value = factor if kind == "repetition" else round(math.log(factor), 7)
    action = say("computes as if it reported logprobs after a {} penalty of about {:.3g}", Public(kind), value)
    changes: dict[str, Any] = {f"{kind}_penalty": value}
    return edit("penalties", action, label=say("{} penalty {:.3g}", Public(kind), value), slot=kind, **changes)


def offset(value: float) -> Edit:
    return edit(
        "logprob-mode",
        say("computes as if it added about {:.3g} to every logprob", value),
        label=say("a constant {:+.3g}", value),
        slot="offset",
        remedy=SUM_TO_ONE,
        looks_like=say("any fault that moves all tokens about alike looks like a constant"),
        is_fitted=True,
        value_offset=value,
    )


def scale_and_offset(screen: Screen[Logprobs]) -> tuple[Number, Number]:
    output = screen.output
    stated = {own.temperature**output.recipe.temperature_power for own in output.sequences}
    is_temperature = output.filters is not None and len(stated) == 1
    return (
        Number(1.0, partial(other_temperature, *stated) if is_temperature else _logits_scaled, (0.5, 0.8, 1.25, 2)),
        Number(1.0, lambda factor: offset(round(math.log(factor), 7)), (0.5, 1.1)),
    )


def numbers(screen: Screen[Logprobs]) -> Iterator[Number]:
    scale, constant = scale_and_offset(screen)
    yield scale
    for kind in ("repetition", "presence", "frequency"):
        yield Number(1.0, partial(_penalized, kind), (1.1, 1.6))
    yield constant
    yield from _filter_numbers(screen.output)
