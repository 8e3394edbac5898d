"""A generator's logprobs. A row is a sequence, and an entry is one logprob."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from numdrift.engines.logprob_replay import Asked, LogprobReplay, limits_for, noise_ratio
from numdrift.measure.logprobs import logprob_limits
from numdrift.measure.verdict import Limits, largest, median
from numdrift.method.calibration import Calibration, Cost
from numdrift.method.deadline import check_time
from numdrift.method.edits import Edit, Hypothesis, differs_by_row
from numdrift.method.fit import Component, Entries, Fit, Floor, Gradients, fit, fit_in
from numdrift.outputs.model import ModelOutput
from numdrift.protocol.architecture import NEAR_EXACT
from numdrift.protocol.recipe import Recipe
from numdrift.records.sentences import Sentence, say
from numdrift.records.wording import size

ENOUGH_LOGPROBS = 48  # to choose among hypotheses
GLIMPSED = 12  # positions, on which most hypotheses already lose
AROUND_ONSET = 96  # positions; the rest of a long sequence would only cost time
LEFT_BY_ROUNDING = 0.05  # of the error, by an edit that rounds
PROBABILITY_EDGES = (0.01, 0.1, 0.5, 0.9)
FEWEST_FOR_A_PATTERN = 32
ALIKE = 101  # tokens, nearest in probability
LEAST_USUAL = 0.1  # of the mean floor, so that no nearly certain token decides
SHORTEST_PROMPT = 8  # tokens; many unrelated texts share fewer
MOST_TOKENS = 0.8  # a quantile; rounding moves a few tokens across a filter's edge, or to another expert


class Logprobs(ModelOutput):
    kind = "logprobs"
    entry_noun = "token"
    values_noun = say("logprobs")
    ends = (Component.LANGUAGE_HEAD,)
    calibration = Calibration(
        independent_values=16,
        least_ratio=1e-6,
        gain=1.15,
        gain_of_a_guess=1.15,
        as_well=1.1,
        most_moves=2,
        fewest_defects=2,
        rivals_from=Cost.HIGH,
        fewest_improved=2,
        least_removed=0.6,  # flattening the logits alone removes 30% of the error between two unrelated models
    )

    def __init__(
        self,
        replay: LogprobReplay,
        tokens: pd.DataFrame,
        recipe: Recipe,
        precisions: tuple[str, ...],
        filters: tuple[int, float, float] | None = None,
        noun: str = "prompt",
    ) -> None:
        """`tokens` has `row`, `position`, `token` and the engine's `logprob`. Only sampled ones have `filters`."""
        self.replay, self.reference, self.recipe, self.device = replay, replay.reference, recipe, replay.device
        self.tokens, self.filters, self.noun = tokens.reset_index(drop=True), filters, noun
        numbers = sorted(replay.sequences)
        values, row_of = tokens["logprob"].to_numpy(float)[:, None], np.searchsorted(numbers, tokens["row"])
        super().__init__(values, row_of, len(numbers), precisions)
        self.numbers, self.sequences = numbers, [replay.sequences[number] for number in numbers]
        self._replays: dict[tuple[Hypothesis, bytes], np.ndarray | None] = {}
        self._tables: dict[tuple[Hypothesis, str], pd.DataFrame] = {}

    def limits(self, precision: str) -> Limits:
        return limits_for(self.reference, precision)

    def _by_recipe(self, hypothesis: Hypothesis, tokens: pd.DataFrame) -> Iterator[tuple[Recipe, pd.DataFrame]]:
        if hypothesis:
            check_time()
        if not differs_by_row(hypothesis):
            yield self.recipe_under(hypothesis), tokens
            return
        for number, own in tokens.groupby("row"):
            yield self.recipe_under(hypothesis, self.numbers.index(number)), own

    def unquantized(self, recipe: Recipe) -> Recipe:
        """Replays stand for the float64 reference, so they leave a checkpoint's activations as they are."""
        return replace(recipe, linear_inputs="none") if self.reference.quantizes_activations else recipe

    @cached_property
    def replayed_in(self) -> str:
        return NEAR_EXACT if self.replay.sample.exact_for(self.precisions[-1]) == NEAR_EXACT else "float32"

    def replay_all(self, hypotheses: Sequence[Hypothesis], entries: Entries) -> list[np.ndarray | None]:
        tokens, key = self.tokens.iloc[entries], entries.tobytes()
        waiting = [own for own in dict.fromkeys(hypotheses) if (own, key) not in self._replays]
        at_once = max(1, self.reference.tokens_at_once // self._tokens_to_run(entries)) if waiting else 1
        for first in range(0, len(waiting), at_once):
            parts = {own: list(self._by_recipe(own, tokens)) for own in waiting[first : first + at_once]}
            asked = [
                Asked(self.unquantized(recipe), own, self.replayed_in)
                for some in parts.values()
                for recipe, own in some
            ]
            answers = iter(self.replay.answers(asked))
            for hypothesis, some in parts.items():
                values = np.full(len(self.tokens), np.nan)
                for (_, own), found in zip(some, answers):
                    values[own.index] = np.nan if found is None else found
                self._replays[hypothesis, key] = values[entries, None] if np.isfinite(values[entries]).all() else None
        return [self._replays[own, key] for own in hypotheses]

    def broken_rows(self, hypothesis: Hypothesis) -> set[int]:
        """Those for which the edited reference gives NaN or infinity."""
        (values,) = self.replay.answers(
            [Asked(self.unquantized(self.recipe_under(hypothesis)), self.tokens, "float32")]
        )
        return set() if values is None else set(self.row_of[~np.isfinite(values)])

    def _tokens_to_run(self, entries: Entries) -> int:
        return int(self.tokens.iloc[entries].groupby("row")["position"].max().sum())

    def glimpse(self, fit: Fit, entries: Entries) -> Entries | None:
        """The first wrong positions of the row in which they come earliest."""
        errors, floor, options = fit.errors, fit.floor.each, []
        limit = fit.limits.rounding * np.nanmean(floor[entries])
        for _, own in self.tokens.iloc[entries].groupby("row")["position"]:
            wrong = own[errors[own.index] > limit]
            positions = np.unique(own[own >= wrong.min()])[:GLIMPSED]
            chosen = own.index[own.isin(positions)].to_numpy()
            if len(positions) >= GLIMPSED // 2 and errors[chosen].mean() > max(limit, errors[entries].mean() / 2):
                options.append((-len(positions), self._tokens_to_run(chosen), chosen))
        best = min(options, key=lambda option: option[:2])[2] if options else None
        return best if best is not None and 2 * self._tokens_to_run(best) <= self._tokens_to_run(entries) else None

    def _judged(self, hypothesis: Hypothesis, precision: str) -> pd.DataFrame:
        if (hypothesis, precision) not in self._tables:
            parts = [self.replay.judged(*part, precision) for part in self._by_recipe(hypothesis, self.tokens)]
            self._tables[hypothesis, precision] = pd.concat(parts).sort_index()
        return self._tables[hypothesis, precision]

    def expected(self, hypothesis: Hypothesis) -> np.ndarray:
        beside = self.precisions[-1]
        if len(self.precisions) > 1:  # float64 is run only if the errors leave room for a dtype that needs it
            errors = self.errors(self._truth(hypothesis, beside), self.entries)
            beside = next(iter(self.precisions_to_try(errors)))
        return self._judged(hypothesis, beside)[["truth"]].to_numpy()

    def _truth(self, hypothesis: Hypothesis, beside: str) -> np.ndarray:
        truth = np.empty((len(self.tokens), 1))
        for recipe, own in self._by_recipe(hypothesis, self.tokens):
            truth[own.index, 0] = self.replay.truth(recipe, own, beside)
        return truth

    def precisions_to_try(self, errors: np.ndarray) -> Iterable[str]:
        *finer, last = self.precisions
        return [*(own for own in finer if not self.replay.sample.rules_out(own, self.tokens, errors)), last]

    def floor(self, hypothesis: Hypothesis, precision: str, errors: np.ndarray) -> Floor:
        table = self._judged(hypothesis, precision)
        each, plain = table["floor"].to_numpy(), table["plain_floor"].to_numpy()
        signed = (table["rounded"] - table["truth"]).to_numpy()[:, None]
        return Floor(each, each, plain, signed)

    def has_precision(self, fit: Fit) -> bool:
        """Where a few tokens have most of the error, float16's mean floor can cover bfloat16's median error."""
        is_uncertain = self.judged & (fit.expected[:, 0] < np.log(PROBABILITY_EDGES[-1]))
        if fit.precision == "float16" and is_uncertain.sum() >= FEWEST_FOR_A_PATTERN:
            floor = fit.floor.each if fit.floor.without_ties is None else fit.floor.without_ties
            if median(fit.errors[is_uncertain]) > fit.limits.defect * median(floor[is_uncertain]):
                return False
        return super().has_precision(fit)

    def is_close_for_rounding(self, found: Fit) -> bool:
        exact = tuple(item for item in found.hypothesis if not item.rounds)
        return exact != found.hypothesis and found.errors.mean() <= LEFT_BY_ROUNDING * fit(self, exact).errors.mean()

    def floor_without(self, fit: Fit, rest: Hypothesis) -> Floor:
        return fit_in(fit.precision, self, rest).floor

    def table(self, found: Fit) -> pd.DataFrame:
        """The tokens with the reference's `truth` and `rounded` value, their floors and their `error`."""
        floor, truth = found.floor, found.expected[:, 0]
        assert floor.signed is not None
        rounded = truth + floor.signed[:, 0]
        return self.tokens.assign(
            truth=truth, rounded=rounded, plain_floor=floor.without_ties, floor=floor.each, error=found.errors
        )

    def ratio(self, fit: Fit, entries: Entries) -> float:
        table = self.table(fit)
        return noise_ratio(table, table["error"].iloc[entries])

    def row_ratios(self, fit: Fit, entries: Entries) -> np.ndarray:
        table, ratios = self.table(fit), np.full(len(self.rows), np.nan)
        for row, errors in table["error"].iloc[entries].groupby(self.row_of[entries]):
            ratios[row] = noise_ratio(table, errors)
        return ratios

    def errors_in_words(self, fit: Fit, lacking: Fit, entries: Entries) -> Sentence:
        means = (size(each[entries].mean()) for each in (fit.errors, lacking.errors, fit.floor.each))
        return say("mean error {}, down from {}; rounding explains {}", *means)

    def noise(self, entries: Entries, under: Hypothesis = ()) -> float:
        (plain,) = self.replay_all([()], entries)
        assert plain is not None
        # The expected values may be these very replays.
        least = self.replay.sample.errors(NEAR_EXACT)[0] if self.replayed_in == NEAR_EXACT else 0.0
        return logprob_limits("float32").rounding * max(least, float(np.abs(self.expected(())[entries] - plain).mean()))

    def leaves_a_pattern(self, fit: Fit, entries: Entries) -> bool:
        """Rounding is small on likely tokens. Half precision has room for an edit that only resembles the engine's."""
        if fit.precision == "float32" or self.is_close_for_rounding(fit):
            return False
        table = self.table(fit).iloc[entries]
        for _, group in table.groupby(np.searchsorted(PROBABILITY_EDGES, np.exp(table["truth"]))):
            usual = max(group["floor"].quantile(MOST_TOKENS), group["floor"].mean())
            if (
                len(group) >= FEWEST_FOR_A_PATTERN
                and group["error"].quantile(MOST_TOKENS) > fit.limits.rounding * usual
            ):
                return True
        return False

    def usual_errors(self, fit: Fit) -> np.ndarray:
        """That of the tokens which are about as likely. A token's own floor is a single draw."""
        floor = pd.Series(fit.floor.without_ties).iloc[np.argsort(fit.expected[:, 0], kind="stable")]
        usual = floor.rolling(ALIKE, center=True, min_periods=1).mean().sort_index().to_numpy()
        return np.maximum(usual, LEAST_USUAL * floor.mean())

    def roundings(self, fit: Fit, entries: Entries) -> list[np.ndarray | None]:
        tokens = self.tokens.iloc[entries]
        rounded = self._judged(fit.hypothesis, fit.precision).loc[tokens.index, ["rounded"]].to_numpy()
        return [rounded, *self.with_rounded_weights(fit.precision, entries)]

    def gradients(self, fit: Fit, entries: Entries, errors: np.ndarray, changes: Sequence[Edit]) -> Gradients:
        (rows, places), tokens = np.unique(self.row_of[entries], return_inverse=True), self.tokens.iloc[entries]
        return self._gradients(
            "logprob_gradients",
            self.unquantized(self.recipe),
            changes,
            sequences=[vars(self.sequences[row]) for row in rows],
            wanted=[places.tolist(), tokens["position"].tolist(), tokens["token"].tolist()],
            errors=errors[:, 0],
        )

    @cached_property
    def groups(self) -> np.ndarray:
        """Completions of one prompt share its rounding."""
        prompts: dict[tuple[int, ...], int] = {}
        starts = (tuple(own.ids[: max(own.start, SHORTEST_PROMPT)]) for own in self.sequences)
        return np.array([prompts.setdefault(start, len(prompts)) for start in starts])

    @cached_property
    def originals(self) -> np.ndarray:
        """Sequences that start alike share those tokens."""
        prefixes: dict[tuple[int, int], int] = {}
        by_position = []
        for sequence in self.sequences:
            own = [-1]
            for token in sequence.ids:
                own.append(prefixes.setdefault((own[-1], token), len(prefixes)))
            by_position.append(own[1:])
        return np.array([by_position[row][at] for row, at in zip(self.row_of, self.tokens["position"])])

    def lengths_under(self, hypothesis: Hypothesis) -> np.ndarray:
        return np.array([len(sequence.ids) for sequence in self.sequences])

    def batched_lengths(self, hypothesis: Hypothesis) -> list[np.ndarray]:
        """A sampler pads the prompts, and a trainer the whole sequences."""
        return [np.array([sequence.start for sequence in self.sequences]), self.lengths_under(hypothesis)]

    @cached_property
    def screened(self) -> list[int]:
        """The rows that choose among hypotheses: clearly wrong, short, and at most a third of the wrong ones."""
        unedited = fit(self)
        ratios = pd.Series(unedited.ratios).dropna()
        if ratios.empty:  # the reference itself breaks down in that dtype
            return self.rows_of(self.entries)[:1]
        wrong = ratios[ratios >= min(unedited.limits.rounding, ratios.max() / 2)]
        wrong = wrong[list({tuple(self.sequences[row].ids): row for row in wrong.index}.values())]
        cost = np.maximum(self.lengths_under(())[wrong.index], ENOUGH_LOGPROBS)
        ranked = (wrong.clip(upper=np.quantile(wrong, 0.75)) / cost).sort_values(ascending=False).index.tolist()
        needed = 1 + int((np.bincount(self.row_of)[ranked].cumsum() < ENOUGH_LOGPROBS).sum())
        return sorted(ranked[: max(1, min(needed, len(ranked) // 3))])

    @cached_property
    def onset(self) -> int:
        unedited, entries = fit(self), self.entries_of(self.screened)
        errors = unedited.errors[entries]
        clear = np.fmin(unedited.limits.rounding * largest(unedited.floor.each), largest(errors) / 2)
        return int(self.tokens["position"].iloc[entries[errors >= clear]].min())

    @cached_property
    def screened_tokens(self) -> pd.DataFrame:
        tokens = self.tokens.iloc[self.entries_of(self.screened)]
        first = tokens.groupby("row")["position"].transform("min").clip(lower=self.onset)
        return tokens[(tokens["position"] - first).abs() <= AROUND_ONSET]

    def furthest_position(self, rows: list[int]) -> int:
        return int(self.screened_tokens["position"].max())

    def choose(self, fit: Fit, held_out: np.ndarray) -> Entries:
        """The same under every hypothesis, since a replay is costly."""
        return self.screened_tokens.index.to_numpy()
