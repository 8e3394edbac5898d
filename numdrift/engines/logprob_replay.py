"""The reference's logprobs for chosen tokens, under any recipe."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from numdrift.engines.reference import Reference
from numdrift.measure.floor import exact_for
from numdrift.measure.logprobs import FEWEST_FOR_A_FLOOR, floor_of_few, logprob_limits, logprob_ratio
from numdrift.measure.patterns import Patterns, largest_odds_floor, sensitivity
from numdrift.measure.verdict import Limits, median
from numdrift.protocol.architecture import TIE_WEIGHT, TIES
from numdrift.protocol.recipe import Recipe
from numdrift.records.errors import InputError
from numdrift.records.files import digest
from numdrift.records.sentences import Public, say

FILLING = 64  # tokens that measure the floor where the user's are too few
EDGE_WEIGHT = 0.25  # the share of a jump at a filter's edge that counts as a token's floor
SAMPLED = 24  # tokens that run in float64 to show whether float32 is exact enough
CLEARLY_COARSER = 2.0  # times the limit for rounding; a dtype whose floor is so far below the errors is not run


@dataclass(frozen=True)
class TokenSequence:
    ids: list[int]
    start: int  # the prompt's length
    temperature: float = 1.0


class Asked(NamedTuple):
    recipe: Recipe
    tokens: pd.DataFrame
    precision: str


def limits_for(reference: Reference, precision: str) -> Limits:
    """Quantized activations round as coarsely as half precision, whatever the dtype."""
    return logprob_limits("bfloat16" if reference.quantizes_activations else precision)


def without_neighbour(tokens: pd.DataFrame, shift: int) -> np.ndarray:
    """The tokens for which a shift takes a value from outside the scored ones, such as padding."""
    places = pd.MultiIndex.from_frame(tokens[["row", "position"]])
    return ~pd.MultiIndex.from_arrays([tokens["row"], tokens["position"] + shift]).isin(places)


def _filling(sequences: Mapping[int, TokenSequence], vocabulary: int) -> pd.DataFrame:
    """Tokens from all over the vocabulary, which are nearly all unlikely, at all positions."""
    places = [(row, at) for row, own in sequences.items() for at in range(1, len(own.ids))]
    spread = np.linspace(0, 1, FILLING, endpoint=False)
    tokens = pd.DataFrame([places[int(share * len(places))] for share in spread], columns=["row", "position"])
    return tokens.assign(token=(spread * vocabulary).astype(int), logprob=0.0)


class Float64Sample:
    """The start of one sequence in float64. It shows how much each precision loses, and so which are worth running."""

    def __init__(self, reference: Reference, ids: Sequence[int], device: str) -> None:
        sequences = {0: TokenSequence(list(ids[: SAMPLED + 1]), 1)}
        self.replay = LogprobReplay(reference, sequences, device, is_search=False, keeps_states=False)

    def errors(self, *precisions: str) -> list[float]:
        """The mean of each, on unlikely tokens. NaN where the model cannot run in it."""
        reference = self.replay.reference
        tokens = _filling(self.replay.sequences, reference.facts["vocabulary"])
        exact, *others = self.replay.answers([Asked(reference.recipe, tokens, own) for own in ("float64", *precisions)])
        return [np.nan if exact is None or own is None else float(np.abs(own - exact).mean()) for own in others]

    def exact_for(self, precision: str) -> str:
        return exact_for(precision, self.errors)

    def rules_out(self, precision: str, tokens: pd.DataFrame, errors: np.ndarray) -> bool:
        """Whether most `errors` of these tokens are far beyond any rounding in that precision."""
        (typical,) = self.errors(precision)
        # The error of rotary angles in float32 grows with the position.
        growth = np.maximum(tokens["position"] / SAMPLED, 1) if precision == "float32" else 1
        floor = np.hypot(typical * growth * sensitivity(tokens["logprob"].to_numpy()), tokens.get("saving", 0))
        limit = CLEARLY_COARSER * limits_for(self.replay.reference, precision).rounding
        return median(errors / np.maximum(np.asarray(floor), np.nanmean(floor))) > limit


@dataclass(frozen=True)
class LogprobReplay:
    """Its tables have the columns `row`, `position` and `token`, and the engine's `logprob`."""

    reference: Reference
    sequences: Mapping[int, TokenSequence]  # by row
    device: str
    is_search: bool = True  # the same sequences come again, under many recipes
    keeps_states: bool = True  # of the last layer, for recipes that differ only behind it
    independent_tokens: float = math.inf  # how many decide the engine's mean error, in all that it was given
    shared_sample: Float64Sample | None = None  # with other sequences of the same engine
    exact: str = "float64"  # of `likeliest` and `whole_logits`
    _known: dict[str, np.ndarray | None] = field(default_factory=dict, init=False)

    @cached_property
    def sample(self) -> Float64Sample:
        rows = (own.ids for own in self.sequences.values())
        return self.shared_sample or Float64Sample(self.reference, max(rows, key=len), self.device)

    def for_search(self, sequences: Mapping[int, TokenSequence]) -> LogprobReplay:
        """Of these sequences of the same engine."""
        return replace(self, sequences=sequences, is_search=True, shared_sample=self.sample)

    def answers(self, asked: Sequence[Asked]) -> list[np.ndarray | None]:
        """The logprobs, from one reading of the weights. None where the model cannot run that way.

        Where a shift has no value, the engine's own is given.
        """
        wanted = [self._wanted(own.recipe, own.tokens) for own in asked]
        keys = [digest(vars(own.recipe), own.precision, places) for own, (places, _) in zip(asked, wanted)]
        if new := {key: (own, places) for key, own, (places, _) in zip(keys, asked, wanted) if key not in self._known}:
            rows = np.unique(np.concatenate([places[0] for _, places in new.values()]))
            requests = [
                {
                    "recipe": vars(own.recipe),
                    "precision": own.precision,
                    "wanted": [rows.searchsorted(own_rows).tolist(), *rest],
                }
                for own, (own_rows, *rest) in new.values()
            ]
            ask = self.reference.call if self.is_search else self.reference.from_disk
            sequences = [vars(self.sequences[row]) for row in rows]
            reply = ask("score", sequences=sequences, asked=requests, device=self.device, keep_states=self.keeps_states)
            self._known.update({key: reply.arrays.get(str(number)) for number, key in enumerate(new)})
        return [
            None if (found := self._known[key]) is None else np.where(is_edge, own.tokens["logprob"], found)
            for key, own, (_, is_edge) in zip(keys, asked, wanted)
        ]

    def _wanted(self, recipe: Recipe, tokens: pd.DataFrame) -> tuple[list[list[int]], np.ndarray]:
        """The rows, positions and tokens to look up, and which tokens lie at the edge of a shift."""
        shift = recipe.value_shift + recipe.label_shift
        is_edge = without_neighbour(tokens, shift) if shift else np.zeros(len(tokens), bool)
        positions, ids = tokens["position"].to_numpy() + np.where(is_edge, 0, shift), tokens["token"].tolist()
        if recipe.value_shift:
            ids = [self.sequences[row].ids[at] for row, at in zip(tokens["row"], positions)]
        return [tokens["row"].tolist(), positions.tolist(), ids], is_edge

    def values(self, recipe: Recipe, tokens: pd.DataFrame, precision: str) -> np.ndarray:
        """For a recipe that must run."""
        (found,) = self.answers([Asked(recipe, tokens, precision)])
        if found is None:
            raise InputError(
                say(
                    "The reference cannot score these tokens in {}. A sequence may have more tokens than the"
                    " model has positions, or ids outside its vocabulary. See logs/reference.log.",
                    Public(precision.partition("/")[0]),
                )
            )
        return found

    def truth(self, recipe: Recipe, tokens: pd.DataFrame, beside: str) -> np.ndarray:
        """As exact as an engine in the precision `beside` needs it."""
        return self.values(recipe, tokens, self.sample.exact_for(beside))

    def likeliest(self, recipe: Recipe) -> dict[str, np.ndarray]:
        """For each token behind a prompt: its own logprob (`own`), and the `top_ids` with theirs (`top`)."""
        return self.reference.cached("likeliest", **self._behind_prompts(recipe)).arrays

    def whole_logits(self, recipe: Recipe) -> np.ndarray:
        """For each token behind a prompt, the logits of the whole vocabulary."""
        return self.reference.call("whole_logits", **self._behind_prompts(recipe)).arrays["logits"]

    def _behind_prompts(self, recipe: Recipe) -> dict[str, Any]:
        sequences = [vars(sequence) for sequence in self.sequences.values() if len(sequence.ids) > sequence.start]
        return {"recipe": vars(recipe), "sequences": sequences, "precision": self.exact, "device": self.device}

    def judged(self, recipe: Recipe, tokens: pd.DataFrame, precision: str) -> pd.DataFrame:
        """With the reference's `truth`, its `rounded` value in that precision, the `floor` and the `error`.

        `plain_floor` leaves out near ties between experts. Both floors include the rounding that one run of the
        reference does not show: that of a column `saving`, of too few tokens, and at a filter's edge.
        """
        table, unseen = self._measured(recipe, tokens, precision), np.zeros(len(tokens))
        if self.independent_tokens < FEWEST_FOR_A_FLOOR:
            typical = self._typical_floor(recipe, precision)
            unseen = floor_of_few(table["truth"].to_numpy(), typical, self.independent_tokens)
        if recipe.top_p < 1 or recipe.min_p:
            unseen = np.hypot(unseen, EDGE_WEIGHT * self._jumps(recipe, table, precision))
        return table.assign(plain_floor=np.hypot(table["plain_floor"], unseen), floor=np.hypot(table["floor"], unseen))

    def _measured(self, recipe: Recipe, tokens: pd.DataFrame, precision: str) -> pd.DataFrame:
        ties = [precision + TIES] if self.reference.facts["has_experts"] else []
        self.answers([Asked(recipe, tokens, own) for own in (self.sample.exact_for(precision), precision, *ties)])
        truth, rounded = self.truth(recipe, tokens, precision), self.values(recipe, tokens, precision)
        floor = plain = np.hypot(rounded - truth, tokens.get("saving", 0))
        if ties:
            floor = np.maximum(plain, TIE_WEIGHT * np.abs(self.values(recipe, tokens, precision + TIES) - truth))
        error = (tokens["logprob"] - truth).abs()
        return tokens.assign(truth=truth, rounded=rounded, plain_floor=plain, floor=floor, error=error)

    def _typical_floor(self, recipe: Recipe, precision: str) -> float:
        """The mean rounding error of an unlikely token."""
        tokens = _filling(self.sequences, self.reference.facts["vocabulary"])
        unshifted = replace(recipe, value_shift=0, label_shift=0)
        return float(self._measured(unshifted, tokens, precision)["floor"].mean())

    def _jumps(self, recipe: Recipe, table: pd.DataFrame, precision: str) -> np.ndarray:
        """Rounding can move a token across a filter's edge, and every logprob of that position jumps with it."""
        reach = float(table["floor"].mean()) * limits_for(self.reference, precision).rounding
        ends = []
        for change in (-reach, reach):
            top_p = recipe.top_p + change * recipe.top_p * (1 - recipe.top_p)
            moved = replace(recipe, top_p=top_p, min_p=recipe.min_p * float(np.exp(-change)))
            ends.append(self.truth(moved, table, precision))
        return np.abs(ends[1] - ends[0])


def noise_ratio(tokens: pd.DataFrame, errors: pd.Series | None = None) -> float:
    """Of a judged table, or of some of its `errors`: by their size, or by their worst pattern if that is more."""
    chosen = tokens["error"] if errors is None else errors
    has_ties = "plain_floor" in tokens and (tokens["floor"] > tokens["plain_floor"]).any()
    plain = tokens["plain_floor"].loc[chosen.index].to_numpy() if has_ties else None
    by_size = logprob_ratio(chosen.to_numpy(), tokens["floor"].to_numpy(), plain)
    return float(np.maximum(by_size, patterns_of(tokens, chosen).worst.ratio))


def patterns_of(tokens: pd.DataFrame, errors: pd.Series) -> Patterns:
    """In some `errors` of a judged table. An engine's list of top tokens favours those that rounding has raised."""
    part = tokens.loc[errors.index]
    return Patterns(largest_odds_floor(tokens)).add(part[part["chosen"]] if "chosen" in part else part)
