"""The reference's logprobs for chosen tokens, under any recipe."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from numdrift.engines.reference import Reference
from numdrift.measure.logprobs import logprob_limits, logprob_ratio
from numdrift.measure.patterns import Patterns, largest_odds_floor
from numdrift.measure.verdict import Limits
from numdrift.protocol.recipe import Recipe
from numdrift.protocol.routing import TIE_WEIGHT, TIES
from numdrift.records.errors import InputError

FILLING = 64  # tokens that measure the floor where the user's are too few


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
class Scorer:
    """Its tables have the columns `row`, `position` and `token`, and the engine's `logprob`."""

    reference: Reference
    sequences: Mapping[int, TokenSequence]  # by row
    device: str
    is_search: bool = True  # the same sequences come again, under many recipes
    keeps_states: bool = True  # of the last layer, for recipes that differ only behind it

    def logprobs(self, recipe: Recipe, tokens: pd.DataFrame, precision: str) -> np.ndarray | None:
        """None if the model cannot run that way. Where a shift has no value, the engine's own is given."""
        shift = recipe.value_shift + recipe.label_shift
        is_edge = without_neighbour(tokens, shift) if shift else np.zeros(len(tokens), bool)
        positions, ids = tokens["position"].to_numpy() + shift * ~is_edge, tokens["token"].tolist()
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
            raise InputError(f"The reference cannot score these tokens in {precision}. See logs/reference.log.")
        return found

    def typical_floor(self, recipe: Recipe, precision: str) -> float:
        """The mean rounding error of an unlikely token, from tokens all over the vocabulary at all positions."""
        places = [(row, at) for row, own in self.sequences.items() for at in range(1, len(own.ids))]
        spread = np.linspace(0, 1, FILLING, endpoint=False)
        tokens = pd.DataFrame([places[int(share * len(places))] for share in spread], columns=["row", "position"])
        tokens = tokens.assign(token=(spread * self.reference.facts["vocabulary"]).astype(int), logprob=0.0)
        return float(self.judged(recipe, tokens, precision)["floor"].mean())

    def judged(self, recipe: Recipe, tokens: pd.DataFrame, precision: str) -> pd.DataFrame:
        """With the reference's `truth`, its `rounded` value in that precision, the `floor` and the `error`.

        `plain_floor` leaves out near ties between experts. A column `saving`, for rounding that one run of the
        reference does not show, adds to both floors.
        """

        truth, rounded = self.values(recipe, tokens, "float64"), self.values(recipe, tokens, precision)
        floor = plain = np.hypot(rounded - truth, tokens.get("saving", 0))
        if self.reference.facts["has_experts"]:
            floor = np.maximum(plain, TIE_WEIGHT * np.abs(self.values(recipe, tokens, precision + TIES) - truth))
        error = (tokens["logprob"] - truth).abs()
        return tokens.assign(truth=truth, rounded=rounded, plain_floor=plain, floor=floor, error=error)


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
