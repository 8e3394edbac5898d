"""Score every rollout with the reference, a batch at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from numdrift.engines.scoring import Scorer, TokenSequence
from numdrift.inputs.rollouts.rollout import Rollout
from numdrift.measure.gap import Gap
from numdrift.measure.storage import saving_error
from numdrift.outputs.rollouts.expectation import expectations
from numdrift.outputs.rollouts.saved import Rollouts
from numdrift.outputs.rollouts.side import Bins, Side
from numdrift.records.pacing import Pace
from numdrift.records.wording import count, progress

TOKENS_A_BATCH = 4096


@dataclass
class Judged:
    sides: dict[str, Side] = field(default_factory=dict)
    gap: Gap = field(default_factory=Gap)  # a side that the file lacks is stood in for by the reference
    gap_of_rounding: Gap = field(default_factory=Gap)
    gap_bins: Bins = field(default_factory=Bins)


def judge_rollouts(rollouts: Rollouts, logprob_mode: str) -> Judged:
    progress(f"reference: scoring {count(rollouts.tokens, 'token')} of {count(rollouts.count, 'rollout')}")
    first = {}
    for name in rollouts.sides:
        batch = _telling_batch(rollouts, name)
        first[name] = _scorer(rollouts, batch, keeps_states=True), _tokens(batch, name)
    judged = Judged({name: Side(name, own) for name, own in expectations(rollouts, first, logprob_mode).items()})
    has_filters = any(side.expected.logprob_mode == "processed" for side in judged.sides.values())
    pace, done = Pace(), 0
    for batch in _batches(rollouts):
        scorer, tables = _scorer(rollouts, batch, keeps_states=has_filters or not done), {}
        for name, side in judged.sides.items():
            if any(name in own.logprobs for own in batch):
                tables[name] = side.expected.judged(scorer, _tokens(batch, name))
                side.add(tables[name], scorer.sequences)
        _add_gap(judged, tables)
        done += len(batch)
        pace.advance(done, rollouts.count, "rollouts")
    return judged


def _telling_batch(rollouts: Rollouts, side: str) -> list[Rollout]:
    """At a temperature of 1, raw and tempered logprobs are the same."""
    tempered = (own for own in rollouts if side in own.logprobs and own.temperature != 1)
    batch = next(_batches(tempered), None) if rollouts.contents.has_temperature else None
    return batch or next(_batches(own for own in rollouts if side in own.logprobs))


def _batches(rollouts: Iterable[Rollout]) -> Iterator[list[Rollout]]:
    batch, size = [], 0
    for rollout in rollouts:
        batch.append(rollout)
        size += len(rollout.ids)
        if size >= TOKENS_A_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _scorer(rollouts: Rollouts, batch: list[Rollout], keeps_states: bool) -> Scorer:
    sequences = {own.row: TokenSequence(own.ids.tolist(), own.start, own.temperature) for own in batch}
    reference = rollouts.reference
    return Scorer(
        reference,
        sequences,
        reference.device_for(None),
        is_search=False,
        keeps_states=keeps_states,
        independent_tokens=rollouts.contents.independent_tokens,
    )


def _tokens(batch: list[Rollout], side: str) -> pd.DataFrame:
    columns = zip(
        *(
            (np.full(len(own.positions), own.row), own.positions, own.ids[own.positions], own.logprobs[side])
            for own in batch
            if side in own.logprobs
        )
    )
    tokens = pd.DataFrame(dict(zip(("row", "position", "token", "logprob"), map(np.concatenate, columns))))
    return tokens.assign(saving=saving_error(tokens["logprob"].to_numpy()))


def _add_gap(judged: Judged, tables: dict[str, pd.DataFrame]) -> None:
    """Two healthy sides round independently, so their floors add in quadrature. They may also hold other weights."""
    if len(tables) < len(judged.sides):
        return
    first = next(iter(tables.values()))
    exact = first.assign(logprob=first["truth"], floor=0.0)
    both = tables.get("sampler", exact).merge(tables.get("trainer", exact), on=["row", "position"], suffixes=("", "_2"))
    truth = both["truth"].to_numpy()
    floor = np.hypot(np.hypot(both["floor"], both["floor_2"]), both["truth_2"] - truth)
    judged.gap.add(both["logprob_2"].to_numpy(), both["logprob"].to_numpy())
    for sign in (-1, 1):
        judged.gap_of_rounding.add(truth + sign * floor.to_numpy(), truth)
    judged.gap_bins.add(both.assign(error=(both["logprob_2"] - both["logprob"]).abs(), floor=floor))
