"""Logprobs that are NaN tell no two causes apart, so a formula is proven on the stage that it is about."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from numdrift.causes.families.wiring import MEND_IT, action_of, as_a_lead, rewiring_as_edit
from numdrift.method.proof import FEWEST_EXPLAINED
from numdrift.outputs.logprobs import Logprobs
from numdrift.outputs.placement import Placement
from numdrift.outputs.stage import Look
from numdrift.records.results import Cause
from numdrift.records.sentences import Sentence, say
from numdrift.records.wording import count

Looking = Callable[[int], contextlib.AbstractContextManager[Look]]  # into one row


def cause_of_broken(
    output: Logprobs, row: int, placement: Placement | None, look: Looking, who: Sentence
) -> list[Cause]:
    """`placement` is from a trace of `row`."""
    if not (placement and placement.rewirings):
        return []
    best = placement.rewirings[0]
    broken = {tuple(output.sequences[own].ids): own for own in np.unique(output.row_of[~output.judged]).tolist()}
    held_out = [own for ids, own in broken.items() if list(ids) != output.sequences[row].ids][:FEWEST_EXPLAINED]

    def fits_again(other: int) -> bool:
        with look(other) as found:
            fits = found.placement.rewirings if found.placement else []
            return bool(fits) and fits[0]["rewired"][0] == best["rewired"][0]

    breaks_alike = output.broken_rows((rewiring_as_edit(best, best["start"]),)) == set(output.row_of[~output.judged])
    if len(held_out) < FEWEST_EXPLAINED or not breaks_alike or not all(map(fits_again, held_out)):
        return as_a_lead(placement.rewirings, who, say("it could not be proven on other texts"))
    detail = say(
        "{} {}. With this change made to the Hugging Face model, the same prompts give NaN. On {} it also gives"
        " that stage's values, the finite and the broken ones.",
        who,
        action_of(best),
        count(len(held_out), "held-out prompt"),
    )
    return [Cause(best["cause"], "confirmed", detail, MEND_IT)]
