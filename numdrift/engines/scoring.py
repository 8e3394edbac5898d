"""The reference's logprobs for chosen tokens, under any recipe."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from numdrift.engines.reference import Reference
from numdrift.measure.logprobs import logprob_limits, logprob_ratio
from numdrift.measure.verdict import Limits
from numdrift.protocol.recipe import Recipe
from numdrift.protocol.routing import TIE_WEIGHT, TIES
from numdrift.records.errors import InputError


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
            keep_states=self.is_search,
        )
        return np.where(is_edge, tokens["logprob"], reply.arrays["logprobs"]) if reply.arrays else None

    def judged(self, recipe: Recipe, tokens: pd.DataFrame, precision: str) -> pd.DataFrame:
        """With the reference's `truth`, its `rounded` value in that precision, the `floor` and the `error`.

        `plain_floor` leaves out near ties between experts. A column `saving` adds to both floors.
        """

        def values(arithmetic: str) -> np.ndarray:
            if (found := self.logprobs(recipe, tokens, arithmetic)) is None:
                raise InputError(f"The reference cannot score these tokens in {arithmetic}. See logs/reference.log.")
            return found

        truth, rounded = values("float64"), values(precision)
        floor = plain = np.hypot(rounded - truth, tokens.get("saving", 0))
        if self.reference.facts["has_experts"]:
            floor = np.maximum(plain, TIE_WEIGHT * np.abs(values(precision + TIES) - truth))
        error = (tokens["logprob"] - truth).abs()
        return tokens.assign(truth=truth, rounded=rounded, plain_floor=plain, floor=floor, error=error)


def noise_ratio(tokens: pd.DataFrame, errors: pd.Series | None = None) -> float:
    """Of a judged table, or of some of its `errors`."""
    chosen = tokens["error"] if errors is None else errors
    has_ties = (tokens["floor"] > tokens["plain_floor"]).any()
    plain = tokens["plain_floor"].loc[chosen.index].to_numpy() if has_ties else None
    return logprob_ratio(chosen.to_numpy(), tokens["floor"].to_numpy(), plain)
