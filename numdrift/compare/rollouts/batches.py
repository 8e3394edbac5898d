"""The order in which rollouts are scored: first a spread, which gives an early answer and measures the floor."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from numdrift.compare.bias_sample import Budget, cut_to
from numdrift.compare.rollouts.expectation import TokenBatch
from numdrift.compare.rollouts.saved import Rollouts
from numdrift.engines.keys import DTYPES
from numdrift.engines.logprob_replay import TokenSequence
from numdrift.engines.reference import Reference
from numdrift.inputs.rollouts.rollout import Rollout
from numdrift.measure.storage import saving_error

GOLDEN = (5**0.5 - 1) / 2  # its multiples fill the way from 0 to 1 evenly, however many are taken
JUDGED_FIRST = 0.375  # of the tokens of one request
LONGEST_WAIT = 4  # requests' worth of tokens in the first batch, where most are prompts


def first_batch(rollouts: Rollouts) -> list[Rollout]:
    """Spread over the lengths. Each side is in it, at a temperature other than 1 if it ever has one."""
    outline, at_once = rollouts.contents.outline, rollouts.reference.tokens_at_once
    if outline["tokens"].sum() <= at_once:
        return list(rollouts)
    by_length = outline.sort_values("tokens", kind="stable")
    places = ((0.5 + GOLDEN * np.arange(4 * len(outline))) % 1 * len(outline)).astype(int)
    spread, chosen = by_length.iloc[pd.unique(np.r_[places, : len(outline)])], set()
    for role in rollouts.sides:
        own = spread[spread[role] == 1]
        own = own[own["tempered"] == own["tempered"].max()]
        before = own[["judged", "tokens"]].cumsum().shift(fill_value=0)
        chosen |= {
            *own.index[(before["judged"] < JUDGED_FIRST * at_once) & (before["tokens"] < LONGEST_WAIT * at_once)]
        }
    return [rollout for rollout in rollouts if rollout.row in chosen]


def batches(rollouts: Rollouts, without: Collection[int]) -> Iterator[list[Rollout]]:
    batch, tokens = [], 0
    for rollout in (own for own in rollouts if own.row not in without):
        batch.append(rollout)
        tokens += len(rollout.ids)
        if tokens >= rollouts.reference.tokens_at_once:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch


def sequences_of(batch: list[Rollout]) -> dict[int, TokenSequence]:
    return {own.row: TokenSequence(own.ids.tolist(), own.start, own.temperature) for own in batch}


def by_side(
    rollouts: Rollouts, batch: list[Rollout], keeps_states: bool, reference: Reference | None = None
) -> dict[str, TokenBatch]:
    """For the sides that the batch has. `reference` is another worker's."""
    replay = rollouts.replay(sequences_of(batch), is_search=False, keeps_states=keeps_states)
    replay = replace(replay, reference=reference or rollouts.reference)
    return {
        role: TokenBatch(replay, _tokens(own, role), rollouts.setup_of(role).dtype or DTYPES[-1])
        for role in rollouts.sides
        if (own := [rollout for rollout in batch if role in rollout.logprobs])
    }


def bias_sample(rollouts: Rollouts, budget: Budget) -> dict[str, TokenBatch]:
    outline = rollouts.contents.outline
    ends = budget.ends(outline["first"], outline["tokens"])
    sides = by_side(rollouts, [own for own in rollouts if own.row in ends.index], keeps_states=True)
    return {
        role: TokenBatch(*sample, batch.beside)
        for role, batch in sides.items()
        if (sample := cut_to(ends, batch.replay, batch.tokens))
    }


def telling_part(batch: TokenBatch) -> TokenBatch:
    """At a temperature of 1, raw and tempered logprobs are the same."""
    tempered = batch.tokens["row"].isin([row for row, own in batch.replay.sequences.items() if own.temperature != 1])
    return batch._replace(tokens=batch.tokens[tempered]) if tempered.any() else batch


def _tokens(batch: list[Rollout], role: str) -> pd.DataFrame:
    logprobs = np.concatenate([own.logprobs[role] for own in batch])
    columns = {
        "row": np.concatenate([np.full(len(own.positions), own.row) for own in batch]),
        "position": np.concatenate([own.positions for own in batch]),
        "token": np.concatenate([own.ids[own.positions] for own in batch]),
        "logprob": logprobs,
        "saving": saving_error(logprobs),
    }
    return pd.DataFrame(columns)
