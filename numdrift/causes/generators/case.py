"""An engine's logprobs under investigation, and what is known about how they were made."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.causes.config import Editable
from numdrift.causes.deadline import check_time
from numdrift.causes.edits import Hypothesis, edited
from numdrift.causes.probe import Probe
from numdrift.causes.proof import FEWEST_EXPLAINED
from numdrift.engines.reference import Reference
from numdrift.engines.scoring import Scorer, limits_for, noise_ratio
from numdrift.measure.logprobs import logprob_limits
from numdrift.measure.verdict import Limits
from numdrift.protocol.recipe import Recipe

ENOUGH_LOGPROBS = 48  # to choose among hypotheses
AROUND_ONSET = 96  # positions; the rest of a long sequence would only cost time
LONG = 512  # tokens, beyond which a search of everything takes minutes on any model


@dataclass(frozen=True)
class Fit:
    """The engine against the reference in float64, under one hypothesis. `tokens` has a row for each logprob."""

    tokens: pd.DataFrame
    precision: str
    limits: Limits

    def on(self, rows: Iterable[int]) -> pd.DataFrame:
        return self.tokens[self.tokens["row"].isin(rows)]

    def ratios(self, tokens: pd.Index) -> pd.Series:
        """The noise ratio of each row, on these of its tokens."""
        by_row = self.tokens.loc[tokens].groupby("row")["error"]
        return pd.Series({row: noise_ratio(self.tokens, errors) for row, errors in by_row}, dtype=float)

    @cached_property
    def by_row(self) -> pd.Series:
        return self.ratios(self.tokens.index)

    @cached_property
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
    is_searched: bool = field(default=False, init=False)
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
            if hypothesis:
                check_time()
            parts = [self.scorer.judged(*part, precision) for part in self._by_recipe(hypothesis, self.tokens)]
            tokens = pd.concat(parts).loc[self.tokens.index]
            fit = self._fits[hypothesis] = Fit(tokens, precision, limits_for(self.reference, precision))
            if tokens["error"].median() <= fit.limits.rounding * tokens["floor"].mean():
                break
        return self._fits[hypothesis]

    @cached_property
    def rows(self) -> list[int]:
        """In the order of the values of an edit that differs from row to row."""
        return sorted(self.scorer.sequences)

    def _by_recipe(self, hypothesis: Hypothesis, tokens: pd.DataFrame) -> Iterator[tuple[Recipe, pd.DataFrame]]:
        if not any(item.by_row for item in hypothesis):
            yield edited(self.recipe, hypothesis), tokens
            return
        for row, own in tokens.groupby("row"):
            yield edited(self.recipe, hypothesis, self.rows.index(row)), own

    def distinct(self, rows: Iterable[int]) -> pd.Index:
        """The tokens of `rows`, but for copies: those that an earlier row has too, behind the same tokens."""
        prefixes: dict[tuple[int, int], int] = {}
        first_new = {}
        for row in rows:
            known, prefix, ids = len(prefixes), -1, self.scorer.sequences[row].ids
            for token in ids:
                prefix = prefixes.setdefault((prefix, token), len(prefixes))
            first_new[row] = len(ids) - (len(prefixes) - known)
        return self.tokens.index[self.tokens["position"] >= self.tokens["row"].map(first_new)]

    @cached_property
    def screened(self) -> list[int]:
        """The rows that choose among hypotheses: clearly wrong, short, and at most a third of the wrong ones."""
        ratios, counts = self.fit().by_row, self.tokens["row"].value_counts()
        wrong = ratios[ratios >= min(self.fit().limits.rounding, ratios.max() / 2)]
        wrong = wrong[list({tuple(self.scorer.sequences[row].ids): row for row in wrong.index}.values())]
        lengths = np.array([max(len(self.scorer.sequences[row].ids), ENOUGH_LOGPROBS) for row in wrong.index])
        ranked = (wrong.clip(upper=np.quantile(wrong, 0.75)) / lengths).sort_values(ascending=False).index.tolist()
        needed = 1 + int((counts[ranked].cumsum() < ENOUGH_LOGPROBS).sum())
        return sorted(ranked[: max(1, min(needed, len(ranked) // 3))])

    @cached_property
    def held_out(self) -> pd.Index:
        """The tokens that played no part in choosing, each once."""
        others = [row for row in self.fit().by_row.index if row not in self.screened]
        return self.distinct([*self.screened, *others]).intersection(self.fit().on(others).index)

    @cached_property
    def is_worth_searching(self) -> bool:
        """Without wrong sequences to hold out, a search gives at most a lead, which is not worth a long one."""
        wrong = self.fit().ratios(self.held_out) > self.fit().limits.rounding
        return bool(wrong.sum() >= FEWEST_EXPLAINED or self.screened_tokens["position"].max() <= LONG)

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
        return tokens[(tokens["position"] - first).abs() <= AROUND_ONSET]

    @cached_property
    def probe(self) -> Probe:
        return self.probe_of(self.screened_tokens)

    def replayed(self, recipe: Recipe) -> Recipe:
        """Replays stand for the float64 reference, so they leave a checkpoint's activations unquantized."""
        return replace(recipe, linear_inputs="none") if self.reference.quantizes_activations else recipe

    def probe_of(self, tokens: pd.DataFrame) -> Probe:
        """`tokens` are part of the unedited fit's."""

        def run(hypothesis: Hypothesis) -> np.ndarray | None:
            values = np.empty(len(tokens))
            for recipe, own in self._by_recipe(hypothesis, tokens):
                if (found := self.scorer.logprobs(self.replayed(recipe), own, "float32")) is None:
                    return None
                values[tokens.index.get_indexer(own.index)] = found
            return values

        rounding = float((tokens["truth"] - run(())).abs().mean())
        return Probe(tokens["logprob"].to_numpy(), run, logprob_limits("float32").rounding * rounding)
