"""One side's errors, summed a batch at a time, so that memory does not grow with the file."""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from numdrift.engines.scoring import TokenSequence, noise_ratio
from numdrift.measure.logprobs import FEWEST_FOR_MEDIAN, PLAUSIBLE_FLOOR, mean_and_worst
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


@dataclass
class Side:
    name: str
    precisions: tuple[str, ...]  # the stated one, or all that it may be
    precision: str
    limits: Limits
    bins: Bins = field(default_factory=Bins)
    broken: int = 0
    typical: list[tuple[float, int]] = field(default_factory=list)  # with experts: each batch's ratio and size
    _rows: list[np.ndarray] = field(default_factory=list)
    _kept: list[tuple[float, int, int, TokenSequence, pd.DataFrame]] = field(default_factory=list)

    def add(self, tokens: pd.DataFrame, sequences: dict[int, TokenSequence]) -> None:
        """`tokens` are judged."""
        self.bins.add(tokens)
        is_finite = np.isfinite(tokens["error"])
        self.broken += int((~is_finite).sum())
        tokens = tokens[is_finite]
        rows = tokens.groupby("row").agg(
            logprobs=("error", "size"),
            error=("error", "mean"),
            max_error=("error", "max"),
            floor=("floor", "mean"),
            max_floor=("floor", "max"),
        )
        self._rows.append(rows.reset_index().to_numpy(float))
        for row, own in tokens.groupby("row"):
            # Beyond clearly wrong, a shorter rollout is the better one to search with.
            badness = min(np.nan_to_num(noise_ratio(tokens, own["error"])), 2 * self.limits.defect)
            entry = (badness, -len(sequences[row].ids), row, sequences[row], own)
            (heapq.heappush if len(self._kept) < KEPT else heapq.heappushpop)(self._kept, entry)
        if len(tokens) and (tokens["floor"] > tokens["plain_floor"]).any():
            self.typical.append((float(tokens["error"].median() / tokens["plain_floor"].median()), len(tokens)))

    @property
    def rows(self) -> pd.DataFrame:
        """A row for each rollout."""
        columns = ["row", "logprobs", "error", "max_error", "floor", "max_floor"]
        table = pd.DataFrame(np.concatenate(self._rows), columns=columns).astype({"row": int, "logprobs": int})
        return table.set_index("row")

    def mean(self, column: str) -> float:
        rows = self.rows
        return float(np.average(rows[column], weights=rows["logprobs"])) if len(rows) else np.nan

    @property
    def ratios(self) -> pd.Series:
        """By rollout. One with unlikely tokens has larger rounding errors than the others."""
        return self.rows["error"] / self.rows["floor"].clip(lower=self.mean("floor"))

    @property
    def ratio(self) -> float:
        """As for any logprobs. The worst rollout counts half, like the worst token."""
        rows = self.rows
        if not 0 < self.mean("floor") < PLAUSIBLE_FLOOR:
            return np.nan
        whole = mean_and_worst(self.mean("error"), rows["max_error"].max(), self.mean("floor"), rows["max_floor"].max())
        worst = self.ratios[rows["logprobs"] >= FEWEST_TO_STAND_ALONE].to_numpy().max(initial=0)
        medians, sizes = zip(*self.typical or [(0.0, 1)])
        return max(whole, worst / 2, float(np.average(medians, weights=sizes)) * (sum(sizes) >= FEWEST_FOR_MEDIAN))

    @property
    def worst_rollouts(self) -> tuple[dict[int, TokenSequence], pd.DataFrame]:
        """Their sequences, and their tokens."""
        kept = sorted(self._kept, key=lambda entry: entry[2])
        return {row: own for _, _, row, own, _ in kept}, pd.concat([entry[4] for entry in kept], ignore_index=True)
