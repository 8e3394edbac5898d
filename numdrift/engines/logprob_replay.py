"""The reference's logprobs for chosen tokens, under any recipe."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from numdrift.engines.reference import Reference
from numdrift.measure.logprobs import FEWEST_FOR_A_FLOOR, floor_of_few, logprob_limits, logprob_ratio
from numdrift.measure.patterns import Patterns, largest_odds_floor
from numdrift.measure.verdict import Limits
from numdrift.protocol.architecture import TIE_WEIGHT, TIES
from numdrift.protocol.recipe import Recipe
from numdrift.records.errors import InputError
from numdrift.records.sentences import Public, say

FILLING = 64  # tokens that measure the floor where the user's are too few
EDGE_WEIGHT = 0.25  # the share of a jump at a filter's edge that counts as a token's floor


@dataclass(frozen=True)
class TokenSequence:
    ids: list[int]
    start: int  # the prompt's length
    temperature: float = 1.0


def limits_for(reference: Reference, precision: str) -> Limits:
    """Quantized activations round as coarsely as half precision, whatever the dtype."""
    return logprob_limits("bfloat16" if reference.quantizes_activations else precision)


def without_neighbour(tokens: pd.DataFrame, shift: int) -> np.ndarray:
    """The tokens for which a shift takes a value from outside the scored ones, such as padding."""
    places = pd.MultiIndex.from_frame(tokens[["row", "position"]])
    return ~pd.MultiIndex.from_arrays([tokens["row"], tokens["position"] + shift]).isin(places)


@dataclass(frozen=True)
class LogprobReplay:
    """Its tables have the columns `row`, `position` and `token`, and the engine's `logprob`."""

    reference: Reference
    sequences: Mapping[int, TokenSequence]  # by row
    device: str
    is_search: bool = True  # the same sequences come again, under many recipes
    keeps_states: bool = True  # of the last layer, for recipes that differ only behind it
    independent_tokens: float = math.inf  # how many decide the engine's mean error, in all that it was given

    def logprobs(self, recipe: Recipe, tokens: pd.DataFrame, precision: str) -> np.ndarray | None:
        """None if the model cannot run that way. Where a shift has no value, the engine's own is given."""
        shift = recipe.value_shift + recipe.label_shift
        is_edge = without_neighbour(tokens, shift) if shift else np.zeros(len(tokens), bool)
        positions, ids = tokens["position"].to_numpy() + np.where(is_edge, 0, shift), tokens["token"].tolist()
        if recipe.value_shift:
            ids = [self.sequences[row].ids[at] for row, at in zip(tokens["row"], positions)]
        rows, numbers = np.unique(tokens["row"], return_inverse=True)
        ask = self.reference.call if self.is_search else self.reference.from_disk
        reply = ask(
            "score",
            recipe=vars(recipe),
            sequences=[vars(self.sequences[row]) for row in rows],
            wanted=[numbers.tolist(), positions.tolist(), ids],
            precision=precision,
            device=self.device,
            keep_states=self.keeps_states,
        )
        return np.where(is_edge, tokens["logprob"], reply.arrays["logprobs"]) if reply.arrays else None

    def values(self, recipe: Recipe, tokens: pd.DataFrame, precision: str) -> np.ndarray:
        """Like `logprobs`, for a recipe that must run."""
        if (found := self.logprobs(recipe, tokens, precision)) is None:
            raise InputError(
                say(
                    "The reference cannot score these tokens in {}. A sequence may have more tokens than the"
                    " model has positions, or ids outside its vocabulary. See logs/reference.log.",
                    Public(precision),
                )
            )
        return found

    def likeliest(self, recipe: Recipe) -> dict[str, np.ndarray]:
        """For each token behind a prompt: its own logprob (`own`), and the `top_ids` with theirs (`top`)."""
        return self.reference.cached("likeliest", **self._behind_prompts(recipe)).arrays

    def whole_logits(self, recipe: Recipe) -> np.ndarray:
        """For each token behind a prompt, the logits of the whole vocabulary."""
        return self.reference.call("whole_logits", **self._behind_prompts(recipe)).arrays["logits"]

    def _behind_prompts(self, recipe: Recipe) -> dict[str, Any]:
        sequences = [vars(sequence) for sequence in self.sequences.values() if len(sequence.ids) > sequence.start]
        return {"recipe": vars(recipe), "sequences": sequences, "device": self.device}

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
        truth, rounded = self.values(recipe, tokens, "float64"), self.values(recipe, tokens, precision)
        floor = plain = np.hypot(rounded - truth, tokens.get("saving", 0))
        if self.reference.facts["has_experts"]:
            floor = np.maximum(plain, TIE_WEIGHT * np.abs(self.values(recipe, tokens, precision + TIES) - truth))
        error = (tokens["logprob"] - truth).abs()
        return tokens.assign(truth=truth, rounded=rounded, plain_floor=plain, floor=floor, error=error)

    def _typical_floor(self, recipe: Recipe, precision: str) -> float:
        """The mean rounding error of an unlikely token, from tokens all over the vocabulary at all positions."""
        places = [(row, at) for row, own in self.sequences.items() for at in range(1, len(own.ids))]
        spread = np.linspace(0, 1, FILLING, endpoint=False)
        tokens = pd.DataFrame([places[int(share * len(places))] for share in spread], columns=["row", "position"])
        tokens = tokens.assign(token=(spread * self.reference.facts["vocabulary"]).astype(int), logprob=0.0)
        unshifted = replace(recipe, value_shift=0, label_shift=0)
        return float(self._measured(unshifted, tokens, precision)["floor"].mean())

    def _jumps(self, recipe: Recipe, table: pd.DataFrame, precision: str) -> np.ndarray:
        """Rounding can move a token across a filter's edge, and every logprob of that position jumps with it."""
        reach = float(table["floor"].mean()) * limits_for(self.reference, precision).rounding
        ends = []
        for change in (-reach, reach):
            top_p = recipe.top_p + change * recipe.top_p * (1 - recipe.top_p)
            moved = replace(recipe, top_p=top_p, min_p=recipe.min_p * float(np.exp(-change)))
            ends.append(self.values(moved, table, "float64"))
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
