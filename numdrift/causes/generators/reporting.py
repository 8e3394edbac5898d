"""Faults between the logits and the reported value: temperature, filters, penalties, and shifts against the tokens."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from numdrift.causes.edits import Edit, edit
from numdrift.causes.generators.case import Case
from numdrift.causes.numbers import Number
from numdrift.engines.scoring import without_neighbour

USUAL_TOP_K, USUAL_TOP_P, USUAL_MIN_P = (20, 40, 50, 64), (0.8, 0.9, 0.95), (0.01, 0.05, 0.1)
MOST_WITHOUT_NEIGHBOUR = 0.34  # a shift is not judged on these tokens, so they must be few
SAME_TEMPERATURE = (
    "Have both sides divide the logits by the sampling temperature, once. vLLM does so in its logprobs only with"
    " `logprobs_mode=processed_logprobs`. If it was meant this way, state numdrift's `temperature` or `logprob_mode`."
)
NO_FILTERS = (
    "Sample without top-k and top-p, or have the trainer apply the same filter. If both do, set numdrift's"
    " `logprob_mode` to `processed`."
)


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
    top_k, top_p, min_p = case.filters
    options = list(itertools.product((top_k, 0), (top_p, 1.0), (min_p, 0.0)))
    if with_guesses:
        options += _usual_filters(top_k, top_p, min_p)
    for k, p, least in dict.fromkeys(options):
        yield _filtered(k, p, least)


def _usual_filters(top_k: int, top_p: float, min_p: float) -> Iterator[tuple[int, float, float]]:
    """The stated filters, with one that is not stated at a usual value."""
    if not top_k:
        yield from ((k, top_p, min_p) for k in USUAL_TOP_K)
    if top_p == 1:
        yield from ((top_k, p, min_p) for p in USUAL_TOP_P)
    if not min_p:
        yield from ((top_k, top_p, least) for least in USUAL_MIN_P)
    if not top_k and top_p == 1:
        yield from ((USUAL_TOP_K[0], p, min_p) for p in USUAL_TOP_P)


def _filtered(top_k: int, top_p: float, min_p: float) -> Edit:
    named = {f"top-k {top_k}": top_k > 0, f"top-p {top_p:g}": top_p < 1, f"min-p {min_p:g}": min_p > 0}
    applied = " and ".join(name for name, is_on in named.items() if is_on)
    action = f"reports logprobs after {applied}" if applied else "reports logprobs before the filters"
    return edit("logprob-mode", action, slot="filters", remedy=NO_FILTERS, top_k=top_k, top_p=top_p, min_p=min_p)


def shifts(case: Case) -> Iterator[Edit]:
    tokens = case.screened_tokens
    for shift, neighbour in ((-1, "previous"), (1, "next")):
        if without_neighbour(tokens, shift).mean() <= MOST_WITHOUT_NEIGHBOUR:
            action = f"gives each token the logprob of the {neighbour} one, so its values are shifted by one token"
            yield edit("alignment", action, label=f"the {neighbour} token's logprob", value_shift=shift)
            action = f"looks each token up in the logits that predict the {neighbour} one, a shift by one token"
            yield edit("alignment", action, label=f"the {neighbour} token's logits", label_shift=shift)


def _logits_scaled(factor: float) -> Edit:
    action = f"multiplies its logits by about {factor:.4g}, as a temperature of {1 / factor:.3g} would"
    return edit("logit-scale", action, label=f"logits times {factor:.3g}", logit_scale=factor)


def _other_temperature(stated: float, factor: float) -> Edit:
    label = f"a temperature of {stated / factor:.3g}"
    action = f"reports logprobs at {label} in place of {stated:g}, or scales its logits by about {factor:.4g}"
    return edit("logprob-mode", action, label=label, slot="temperature", remedy=SAME_TEMPERATURE, logit_scale=factor)


def _penalized(kind: str, factor: float) -> Edit:
    """`factor` is the penalty itself for repetition, and its exponential for the two that are subtracted."""
    value = factor if kind == "repetition" else round(math.log(factor), 7)
    action, label = f"reports logprobs after a {kind} penalty of about {value:.3g}", f"{kind} penalty {value:.3g}"
    changes: dict[str, Any] = {f"{kind}_penalty": value}
    return edit("penalties", action, label=label, slot=kind, **changes)


def numbers(case: Case) -> Iterator[Number]:
    stated = {own.temperature**case.recipe.temperature_power for own in case.scorer.sequences.values()}
    is_temperature = case.filters is not None and len(stated) == 1
    yield Number(1.0, partial(_other_temperature, *stated) if is_temperature else _logits_scaled, (0.5, 0.8, 1.25, 2))
    for kind in ("repetition", "presence", "frequency"):
        yield Number(1.0, partial(_penalized, kind), (1.1, 1.6))
