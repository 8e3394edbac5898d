"""Runs the test for a bias on an output of any kind."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from numdrift.causes.bias_finding import NO_CHECK, ROUNDING_STEP, BiasCheck, Likeness, sample_of
from numdrift.causes.catalogue import BIAS_FAMILIES, ONE_WAY_FAMILIES
from numdrift.causes.evidence import MOST_NAMED
from numdrift.causes.families import logits, network, weights
from numdrift.method.bias import APART, FEWEST_INPUTS, BiasSearch
from numdrift.method.calibration import Cost
from numdrift.method.case import Case, Suspects
from numdrift.method.deadline import OutOfTime, check_time
from numdrift.method.edits import Edit
from numdrift.method.fit import Component, Entries, fit_in
from numdrift.method.rivals import one_for_each_slot
from numdrift.method.slopes import Errors
from numdrift.outputs.model import ModelOutput
from numdrift.records.progress import progress
from numdrift.records.sentences import Public, Sentence, say

GUESSED_ON = 128  # logprobs


def can_hide_a_bias(precision: str) -> bool:
    """What float32's floor hides is too small for the reference's own replays to measure."""
    return precision in ROUNDING_STEP


def too_few(noun: str) -> BiasCheck:
    why = say(
        "A small bias was not looked for: that takes {} different {}s.",
        FEWEST_INPUTS,
        Public(noun),
    )
    return BiasCheck(skipped=why)


@np.errstate(all="ignore")
def check_bias(
    output: ModelOutput, entries: Entries, precision: str, suspects: Suspects, who: Sentence, is_open: bool = True
) -> BiasCheck:
    """On these entries. Unless the verdict `is_open`, it only says how like each suspected checkpoint they are."""
    try:
        check_time()
        found = fit_in(precision, output)
        is_usable = np.isfinite(found.errors) & (output.usual_errors(found) > output.blur())
        if not len(entries := output.distinct(entries[is_usable[entries]])):
            return too_few(output.noun)
        errors, case = Errors(found, entries), Case(output, BIAS_FAMILIES, suspects=suspects)
        likenesses = [_likeness(errors, item) for item in weights.suspected_checkpoints(output, suspects)]
        if not is_open or errors.inputs.max() + 1 < FEWEST_INPUTS:
            return replace(too_few(output.noun) if is_open else NO_CHECK, likenesses=likenesses)
        if (coarser := output.coarser_rounding(found, entries)) and coarser.is_known:
            errors = errors.beyond(coarser.values)
        if not errors.values.any():
            return BiasCheck(skipped=say("They have the very bits of the reference's own run, and so no other bias."))
        progress(f"reference: testing {sample_of(errors)} for a small bias")
        proposed = [item for family in case.usable_families for item in family.propose(case.screen(found, entries))]
        search = partial(BiasSearch, proposed=proposed, factor_on=network.factor_on, guessed=_guesses)
        test = search(errors).run()
        if coarser and not coarser.is_known and test.bias and errors.leaves_as_much(test.bias.along, coarser.values):
            test = replace(search(errors.beyond(coarser.values)).run(), assumes_coarser=True)
        return BiasCheck(who, test, likenesses=likenesses)
    except OutOfTime:
        why = say("The test for a small bias did not get the time to run. Raise `search_minutes` to let it.")
        return BiasCheck(skipped=why if is_open else Sentence(), ran_out_of_time=suspects != Suspects())


def _likeness(errors: Errors, other: Edit) -> Likeness:
    slope = errors.slope(other)
    return Likeness(
        Public(other.names[0]),
        slope.value,
        slope.standard_error,
        slope.floors * errors.floor if errors.can_replay(other) else np.nan,
    )


def _guesses(errors: Errors) -> Iterable[Edit]:
    """Filters and penalties that nobody stated. Each is slow, so a few tokens choose among them."""
    if Component.LANGUAGE_HEAD not in errors.output.components or abs(errors.slope(logits.offset(0.05)).score) < APART:
        return []
    screen = Case(errors.output).screen(errors.fit, errors.first(GUESSED_ON).entries)
    screen.try_out(ONE_WAY_FAMILIES, Cost.LOW)
    guesses = [item for item in screen.trials if item.slot not in ("offset", "temperature")]
    # A usual value goes before a fitted one that is hardly closer.
    guesses.sort(key=lambda item: screen.trials[item] * (errors.output.calibration.as_well if item.number else 1))
    return one_for_each_slot(guesses)[:MOST_NAMED]
