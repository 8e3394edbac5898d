"""What goes wrong when the start of a prompt comes from a prefix cache."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from numdrift.method.case import Screen
from numdrift.method.edits import Edit, edit
from numdrift.outputs.logprobs import Logprobs
from numdrift.records.sentences import say

NO_PREFIX_CACHE = say("As a workaround, turn the prefix cache off. Report it to the engine's authors.")


def after_a_hit(screen: Screen[Logprobs]) -> Iterator[Edit]:
    sequences = screen.output.sequences
    unseen = partial(edit, "kv-cache", slot="unseen", remedy=NO_PREFIX_CACHE, attention="causal")
    for cached in screen.case.suspects.cached:
        yield unseen(
            say("does not see the cached tokens while it reads the rest of a prompt"),
            label=say("the cached tokens are not seen in prefill"),
            by_row=("unseen", [(hit, own.start) for hit, own in zip(cached, sequences)]),
        )
        yield unseen(
            say("does not see the cached tokens, neither in the rest of a prompt nor while it writes"),
            label=say("the cached tokens are never seen"),
            by_row=("unseen", [(hit, len(own.ids)) for hit, own in zip(cached, sequences)]),
        )
        yield edit(
            "position-ids",
            say("counts positions from 0 again behind the cached tokens"),
            remedy=NO_PREFIX_CACHE,
            by_row=("restart", cached),
        )
