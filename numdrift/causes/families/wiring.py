"""Formulas in place of the model's own steps: those that a trace has fitted, and the usual slips of wiring."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numdrift.method.case import Screen
from numdrift.method.edits import Edit, edit
from numdrift.outputs.logprobs import Logprobs
from numdrift.outputs.model import ModelOutput
from numdrift.outputs.placement import Placement
from numdrift.records.results import Cause
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import code, listing

MEND_IT = say("Correct that step in the engine's code. If the code is not yours, report it to its authors.")


def action_of(rewiring: dict[str, Any]) -> Sentence:
    """The words are numdrift's own, and hold only the model's names and fitted numbers."""
    parts = [
        Public(part["words"].replace("{}", listing([code(name) for name in part["names"]])))
        for part in rewiring["parts"]
    ]
    action = say("; and it ").join(parts)
    if blocks := rewiring.get("blocks"):
        action += say(", in {} {}", Public("layers" if len(blocks) > 1 else "layer"), listing(blocks, 8))
    if start := rewiring.get("start"):
        action += say(", from position {} on, where a step of decoding starts", start)
    return action


def as_a_lead(rewirings: list[dict[str, Any]], who: Sentence, why: Sentence) -> list[Cause]:
    """The best fit, where it cannot be proven."""
    details = (
        (own["cause"], say("{} {}. That reproduces this stage, but {}.", who, action_of(own), why))
        for own in rewirings[:1]
    )
    return [Cause(name, "suspected", detail, MEND_IT) for name, detail in details]


def with_the_fit(causes: list[Cause], placement: Placement | None, who: Sentence) -> list[Cause]:
    """A formula that gives the stage's very values says more than any edit that only brings the outputs closer."""
    if not placement or any(own.evidence == "confirmed" for own in causes):
        return causes
    leads = as_a_lead(placement.rewirings, who, say("it could not be proven on the outputs"))
    return [*(lead for lead in leads if lead.id not in {own.id for own in causes}), *causes]


def rewiring_as_edit(rewiring: dict[str, Any], start: int = 0, **more: Any) -> Edit:
    names = rewiring["parts"][0]["names"]
    changes: dict[str, Any] = {"rewired": tuple(rewiring["rewired"])} | ({"rewired_from": start} if start else {})
    if prefill := rewiring.get("prefill"):
        changes["rewired_prefill"] = prefill
    return edit(
        rewiring["cause"],
        action_of(rewiring | {"start": start}),
        label=say("another formula for {}", listing([Public(name) for name in names], 2)),
        slot=json.dumps(rewiring["rewired"]),
        remedy=MEND_IT,
        **more,
        **changes,
    )


def _from_each_decode(screen: Screen[ModelOutput], item: Edit) -> Iterator[Edit]:
    """Where prompts have other lengths, so has the first decode step."""
    if isinstance(screen.output, Logprobs):
        starts = tuple(sequence.start for sequence in screen.output.sequences)
        action = say("{}, in its decode steps", item.action)
        yield replace(item, by_row=("rewired_from", starts), action=action, slot=f"{item.slot} decoding")


def _in_each_prefill(screen: Screen[ModelOutput], item: Edit) -> Iterator[Edit]:
    """A prefill may be as long as the traced one, as each prompt, or as each text with or without its last token."""
    lengths = screen.output.batched_lengths(())
    for number, own in enumerate([*lengths, lengths[-1] - 1]):
        yield replace(item, by_row=("rewired_prefill", tuple(own.tolist())), slot=f"{item.slot} prefill {number}")


def measured(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    for rewiring in screen.case.suspects.rewirings:
        yield (item := rewiring_as_edit(rewiring, rewiring["start"], is_fitted=True))
        if rewiring["prefill"]:
            yield from _in_each_prefill(screen, item)
        if rewiring["start"]:
            yield from _from_each_decode(screen, rewiring_as_edit(rewiring, is_fitted=True))


def measured_in_own_code(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    """A port has its numbers in its code, so no field of a config has to be tried first."""
    return measured(screen) if screen.case.suspects.is_own_code else iter(())


def usual_slips(screen: Screen[ModelOutput]) -> Iterator[Edit]:
    output = screen.output
    found = output.reference.cached("usual_rewirings", device=output.reference.device_for(None)).body
    yield from map(rewiring_as_edit, found["wiring"])
    for rewiring in found["decoding"] if output.onset > 1 else ():
        yield rewiring_as_edit(rewiring, output.onset - 1)  # a token's logprob comes from the position before it
        yield from _from_each_decode(screen, rewiring_as_edit(rewiring))
