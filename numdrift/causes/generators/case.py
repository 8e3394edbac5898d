"""An engine's logprobs under investigation, and what is known about how they were made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.causes.config import Editable
from numdrift.causes.edits import Hypothesis, edited
from numdrift.causes.probe import Probe
from numdrift.engines.reference import Reference
from numdrift.engines.scoring import Scorer, limits_for, noise_ratio
from numdrift.measure.logprobs import logprob_limits, logprob_ratio
from numdrift.measure.verdict import Limits
from numdrift.protocol.recipe import Recipe

ENOUGH_LOGPROBS = 48  # to choose among hypotheses
BEYOND_ONSET = 96  # positions; the rest of a long sequence would only cost time


@dataclass(frozen=True)
class Fit:
    """The engine against the reference in float64, under one hypothesis. `tokens` has a row for each logprob."""

    tokens: pd.DataFrame
    precision: str
    limits: Limits

    def on(self, rows: Sequence[int]) -> pd.DataFrame:
        return self.tokens[self.tokens["row"].isin(rows)]

    @cached_property
    def by_row(self) -> pd.Series:
        floor = self.tokens["floor"].to_numpy()
        return self.tokens.groupby("row")["error"].apply(lambda errors: logprob_ratio(errors.to_numpy(), floor))

    @property
    def ratio(self) -> float:
        return noise_ratio(self.tokens)

    @property
    def matches(self) -> bool:
        return self.ratio <= self.limits.rounding


@dataclass(frozen=True)
class Suspects:
    """What the engine is known or feared to have in place of the reference's."""

    config: dict[str, Any] = field(default_factory=dict)
    checkpoints: tuple[tuple[str, str], ...] = ()  # name and revision
    adapters: tuple[str, ...] = ()  # folders


@dataclass
class Case:
    scorer: Scorer
    tokens: pd.DataFrame  # `row`, `position`, `token` and the engine's `logprob`
    recipe: Recipe  # what those should be
    precisions: tuple[str, ...]  # the stated one, or all that it may be, the finest first
    suspects: Suspects = field(default_factory=Suspects)
    filters: tuple[int, float, float] | None = None  # the top-k, top-p and min-p of sampled tokens; None for others
    who: str = "The engine"
    noun: str = "prompt"  # what a row is
    _fits: dict[Hypothesis, Fit] = field(default_factory=dict)

    @property
    def reference(self) -> Reference:
        return self.scorer.reference

    @cached_property
    def model(self) -> Editable:
        return self.reference.cached("editable").body

    def fit(self, hypothesis: Hypothesis = ()) -> Fit:
        """With the hypothesis's own rounding error."""
        for precision in () if hypothesis in self._fits else self.precisions:
            tokens = self.scorer.judged(edited(self.recipe, hypothesis), self.tokens, precision)
            fit = self._fits[hypothesis] = Fit(tokens, precision, limits_for(self.reference, precision))
            if tokens["error"].median() <= fit.limits.rounding * tokens["floor"].mean():
                break
        return self._fits[hypothesis]

    @cached_property
    def screened(self) -> list[int]:
        """The rows that choose among hypotheses: clearly wrong, short, and at most a third of the wrong ones."""
        ratios, counts = self.fit().by_row, self.tokens["row"].value_counts()
        wrong = ratios[ratios >= min(self.fit().limits.rounding, ratios.max() / 2)]
        lengths = np.array([max(len(self.scorer.sequences[row].ids), ENOUGH_LOGPROBS) for row in wrong.index])
        ranked = (wrong.clip(upper=np.quantile(wrong, 0.75)) / lengths).sort_values(ascending=False).index.tolist()
        needed = 1 + int((counts[ranked].cumsum() < ENOUGH_LOGPROBS).sum())
        return sorted(ranked[: max(1, min(needed, len(ranked) // 3))])

    @property
    def held_out(self) -> list[int]:
        """A copy of a screened sequence would prove nothing."""
        ids = {row: tuple(self.scorer.sequences[row].ids) for row in self.fit().by_row.index}
        seen = {ids[row] for row in self.screened}
        return sorted({own: row for row, own in ids.items() if own not in seen}.values())

    @cached_property
    def onset(self) -> int:
        """The first position at which a screened sequence is clearly wrong."""
        fit = self.fit()
        tokens = fit.on(self.screened)
        clear = min(fit.limits.rounding * fit.tokens["floor"].max(), tokens["error"].max() / 2)
        return int(tokens["position"][tokens["error"] >= clear].min())

    @cached_property
    def screened_tokens(self) -> pd.DataFrame:
        tokens = self.fit().on(self.screened)
        first = tokens.groupby("row")["position"].transform("min").clip(lower=self.onset)
        return tokens[tokens["position"] <= first + BEYOND_ONSET]

    @cached_property
    def probe(self) -> Probe:
        return self.probe_of(self.screened_tokens)

    def replayed(self, hypothesis: Hypothesis) -> Recipe:
        """Replays stand for the float64 reference, so they leave a checkpoint's activations unquantized."""
        recipe = edited(self.recipe, hypothesis)
        return replace(recipe, linear_inputs="none") if self.reference.quantizes_activations else recipe

    def probe_of(self, tokens: pd.DataFrame) -> Probe:
        """`tokens` are part of the unedited fit's."""

        def run(hypothesis: Hypothesis) -> np.ndarray | None:
            return self.scorer.logprobs(self.replayed(hypothesis), tokens, "float32")

        rounding = float((tokens["truth"] - run(())).abs().mean())
        return Probe(tokens["logprob"].to_numpy(), run, logprob_limits("float32").rounding * rounding)
