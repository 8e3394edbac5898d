"""Errors summed a batch at a time, so that memory does not grow with the file."""

from __future__ import annotations

import heapq
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from numdrift.compare.logprobs.tokens import errors_by_row
from numdrift.engines.logprob_replay import TokenSequence
from numdrift.measure.logprobs import FEWEST_FOR_MEDIAN, PLAUSIBLE_FLOOR, Gap, logprob_ratio, mean_and_worst
from numdrift.measure.patterns import Patterns, is_impossible
from numdrift.measure.verdict import Limits

KEPT = 12  # rollouts, for the search for causes
FEWEST_TO_STAND_ALONE = 16  # tokens; the mean error of fewer says little about a rollout
PROBABILITY_EDGES = (0, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 0.6, 0.9, 0.99)
AXES = ("position", "probability")


class Bins:
    """Mean errors by a token's position in its sequence, and by its probability."""

    def __init__(self) -> None:
        self.sums = dict.fromkeys(AXES, pd.DataFrame())

    def add(self, tokens: pd.DataFrame) -> None:
        tokens = tokens[np.isfinite(tokens["error"])].assign(probability=lambda own: np.exp(own["truth"]), tokens=1)
        keys = np.floor(4 * np.log2(tokens["position"])), np.searchsorted(PROBABILITY_EDGES, tokens["probability"])
        for axis, key in zip(AXES, keys):
            part = tokens[[axis, "error", "floor", "tokens"]].groupby(np.asarray(key)).sum()
            self.sums[axis] = self.sums[axis].add(part, fill_value=0)

    def by(self, axis: str) -> pd.DataFrame:
        sums = self.sums[axis].astype(float)
        return sums.div(sums["tokens"], axis=0).assign(tokens=sums["tokens"]).set_index(axis).sort_index()


class KeptRollout(NamedTuple):
    rank: tuple[float, int]
    row: int
    sequence: TokenSequence
    tokens: pd.DataFrame


@dataclass
class SideSums:
    """One side's errors against the reference."""

    limits: Limits
    bins: Bins = field(default_factory=Bins)
    patterns: Patterns = field(default_factory=Patterns)
    not_finite: int = 0
    impossible: int = 0
    with_sampled_floor: int = 0  # rollouts
    first_broken: int | None = None  # the row of the first of either
    _median_ratios: list[float] = field(default_factory=list)  # with experts, of each batch
    _batch_sizes: list[int] = field(default_factory=list)
    _rows: list[np.ndarray] = field(default_factory=list)
    _kept: dict[int, KeptRollout] = field(default_factory=dict)  # by a hash of the ids, since a copy proves nothing

    def add(self, tokens: pd.DataFrame, sequences: Mapping[int, TokenSequence]) -> None:
        """`tokens` are judged."""
        if "is_sampled" in tokens:
            self.with_sampled_floor += tokens["row"][tokens["is_sampled"]].nunique()
        self.bins.add(tokens)
        self.patterns.add(tokens)
        is_finite, is_above_zero = np.isfinite(tokens["error"]), is_impossible(tokens["logprob"])
        self.not_finite += int((~is_finite).sum())
        self.impossible += int((is_finite & is_above_zero).sum())
        if len(broken := tokens["row"][~is_finite | is_above_zero]):
            self.first_broken = int(broken.min() if self.first_broken is None else min(self.first_broken, broken.min()))
        tokens = tokens[is_finite]
        self._rows.append(errors_by_row(tokens).reset_index().to_numpy(float))
        self._keep_worst(tokens, sequences)
        if (tokens["floor"] > tokens["plain_floor"]).any():
            self._median_ratios.append(float(tokens["error"].median() / tokens["plain_floor"].median()))
            self._batch_sizes.append(len(tokens))

    def _keep_worst(self, tokens: pd.DataFrame, sequences: Mapping[int, TokenSequence]) -> None:
        for row, own in tokens.groupby("row"):
            ids = sequences[row].ids
            ratio = np.nan_to_num(logprob_ratio(own["error"].to_numpy(), tokens["floor"].to_numpy()))
            # Cap the error, so that among failing rollouts the shortest are kept.
            rank, key = (min(ratio, 2 * self.limits.defect), -len(ids)), hash(tuple(ids))
            if key not in self._kept or rank >= self._kept[key].rank:
                self._kept[key] = KeptRollout(rank, row, sequences[row], own)
        self._kept = dict(heapq.nlargest(KEPT, self._kept.items(), key=lambda item: item[1].rank))

    @property
    def worst_rollouts(self) -> tuple[dict[int, TokenSequence], pd.DataFrame]:
        """Their sequences, and their tokens."""
        kept = sorted(self._kept.values(), key=lambda own: own.row)
        return {own.row: own.sequence for own in kept}, pd.concat([own.tokens for own in kept], ignore_index=True)

    @cached_property
    def rows(self) -> pd.DataFrame:
        """A row for each rollout, once all are added."""
        columns = ["row", "logprobs", "error", "max_error", "floor", "max_floor"]
        table = pd.DataFrame(np.concatenate(self._rows), columns=columns).astype({"row": int, "logprobs": int})
        return table.set_index("row").sort_index()

    def mean(self, column: str) -> float:
        rows = self.rows
        return float(np.average(rows[column], weights=rows["logprobs"])) if len(rows) else np.nan

    @property
    def floors(self) -> pd.Series:
        """By rollout. One with unlikely tokens has larger rounding errors than the others."""
        return self.rows["floor"].clip(lower=self.mean("floor"))

    @property
    def ratios(self) -> pd.Series:
        return self.rows["error"] / self.floors

    @cached_property
    def ratio_by_size(self) -> float:
        """As `logprob_ratio`. The worst rollout counts half, like the worst token."""
        rows = self.rows
        if not 0 < self.mean("floor") < PLAUSIBLE_FLOOR:
            return np.nan
        whole = mean_and_worst(self.mean("error"), rows["max_error"].max(), self.mean("floor"), rows["max_floor"].max())
        worst = self.ratios[rows["logprobs"] >= FEWEST_TO_STAND_ALONE].to_numpy().max(initial=0)
        if sum(self._batch_sizes) < FEWEST_FOR_MEDIAN:
            return max(whole, worst / 2)
        return max(whole, worst / 2, float(np.average(self._median_ratios, weights=self._batch_sizes)))


@dataclass
class GapSums:
    """Between sampler and trainer. The reference stands in for a side that the file lacks."""

    measured: Gap = field(default_factory=Gap)
    of_rounding: Gap = field(default_factory=Gap)
    bins: Bins = field(default_factory=Bins)

    def add(self, sides: dict[str, pd.DataFrame]) -> None:
        """Two healthy sides round independently, so their floors add in quadrature. They may hold other weights too."""
        first = next(iter(sides.values()))
        exact = first.assign(logprob=first["truth"], floor=0.0)
        sampler, trainer = sides.get("sampler", exact), sides.get("trainer", exact)
        both = sampler.merge(trainer, on=["row", "position"], suffixes=("", "_trainer"))
        truth = both["truth"].to_numpy()
        floor = np.hypot(np.hypot(both["floor"], both["floor_trainer"]), both["truth_trainer"] - truth).to_numpy()
        self.measured.add(both["logprob_trainer"].to_numpy(), both["logprob"].to_numpy())
        for sign in (-1, 1):
            self.of_rounding.add(truth + sign * floor, truth)
        self.bins.add(both.assign(error=(both["logprob_trainer"] - both["logprob"]).abs(), floor=floor))

    @property
    def figures_of_rounding(self) -> dict[str, float]:
        """Over tokens that the sampler drew, `kl` has the same expectation as `k3_kl`."""
        figures = self.of_rounding.figures
        return figures | {"kl": figures["k3_kl"]}
