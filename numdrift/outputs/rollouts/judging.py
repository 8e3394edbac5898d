"""Score every rollout with the reference, a batch at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from numdrift.engines.scoring import Scorer, TokenSequence, limits_for
from numdrift.inputs.rollouts.rollout import Rollout
from numdrift.measure.gap import Gap
from numdrift.measure.logprobs import saving_error
from numdrift.outputs.rollouts.saved import Rollouts
from numdrift.outputs.rollouts.side import Bins, Side
from numdrift.protocol.recipe import Recipe
from numdrift.records.pacing import Pace
from numdrift.records.spec import DTYPES
from numdrift.records.wording import count, progress

TOKENS_A_BATCH = 4096


@dataclass
class Judged:
    recipe: Recipe  # what the logprobs should be
    sides: dict[str, Side] = field(default_factory=dict)
    gap: Gap = field(default_factory=Gap)  # a side that the file lacks is stood in for by the reference
    gap_of_rounding: Gap = field(default_factory=Gap)
    gap_bins: Bins = field(default_factory=Bins)


def expected_recipe(rollouts: Rollouts, logprob_mode: str) -> Recipe:
    """Trainers take logprobs after the temperature and before the filters."""
    recipe, sampling = rollouts.reference.recipe, rollouts.sampling
    if logprob_mode == "processed":
        return replace(recipe, top_k=max(sampling.top_k, 0), top_p=sampling.top_p)
    return replace(recipe, temperature_power=0) if logprob_mode == "raw" else recipe


def judge_rollouts(rollouts: Rollouts, logprob_mode: str) -> Judged:
    judged, reference = Judged(expected_recipe(rollouts, logprob_mode)), rollouts.reference
    progress(f"reference: scoring {count(rollouts.tokens, 'token')} of {count(rollouts.count, 'rollout')}")
    pace = Pace()
    for batch in _batches(rollouts):
        sequences = {
            row: TokenSequence(own.ids.tolist(), own.start, own.temperature or 1) for row, own in batch.items()
        }
        scorer = Scorer(reference, sequences, reference.device_for(None), is_search=False)
        tables = {}
        for name in rollouts.sides:
            if (tokens := _tokens(batch, name)) is not None:
                tables[name] = _judged(judged, rollouts, name, scorer, tokens)
                judged.sides[name].add(tables[name], sequences)
        _add_gap(judged, tables, len(rollouts.sides))
        pace.advance(max(batch) + 1, rollouts.count, "rollouts")
    judged.sides = {name: judged.sides[name] for name in rollouts.sides}
    return judged


def _batches(rollouts: Rollouts) -> Iterator[dict[int, Rollout]]:
    batch, size = {}, 0
    for row, rollout in enumerate(rollouts):
        batch[row], size = rollout, size + len(rollout.ids)
        if size >= TOKENS_A_BATCH:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _tokens(batch: dict[int, Rollout], side: str) -> pd.DataFrame | None:
    held = {row: own for row, own in batch.items() if side in own.logprobs}
    if not held:
        return None
    columns = zip(
        *(
            (np.full(len(own.positions), row), own.positions, own.ids[own.positions], own.logprobs[side])
            for row, own in held.items()
        )
    )
    tokens = pd.DataFrame(dict(zip(("row", "position", "token", "logprob"), map(np.concatenate, columns))))
    return tokens.assign(saving=saving_error(tokens["logprob"].to_numpy()))


def _judged(judged: Judged, rollouts: Rollouts, name: str, scorer: Scorer, tokens: pd.DataFrame) -> pd.DataFrame:
    """A side's first batch settles its dtype, if none is stated: the most precise one that explains most errors."""
    if side := judged.sides.get(name):
        return scorer.judged(judged.recipe, tokens, side.precision)
    stated = rollouts.spec.get("trainer_dtype" if name == "trainer" else "dtype", rollouts.spec.get("dtype"))
    stated = "float32" if stated == "float64" else stated
    precisions = (stated,) if stated in DTYPES else DTYPES
    for precision in precisions:
        table, limits = scorer.judged(judged.recipe, tokens, precision), limits_for(scorer.reference, precision)
        if table["error"].median() <= limits.rounding * table["floor"].mean():
            break
    judged.sides[name] = Side(name, precisions, precision, limits)
    return table


def _add_gap(judged: Judged, tables: dict[str, pd.DataFrame], sides: int) -> None:
    """Two healthy sides round independently, so their floors add in quadrature."""
    if len(tables) < sides:
        return
    first = next(iter(tables.values()))
    exact = first.assign(logprob=first["truth"], floor=0.0)
    both = tables.get("sampler", exact).merge(tables.get("trainer", exact), on=["row", "position"], suffixes=("", "_2"))
    floor, truth = np.hypot(both["floor"], both["floor_2"]), both["truth"].to_numpy()
    judged.gap.add(both["logprob_2"].to_numpy(), both["logprob"].to_numpy())
    for sign in (-1, 1):
        judged.gap_of_rounding.add(truth + sign * floor.to_numpy(), truth)
    judged.gap_bins.add(both.assign(error=(both["logprob_2"] - both["logprob"]).abs(), floor=floor))
