"""What each side's logprobs should be. What the user left open is settled on a side's first batch."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from numdrift.compare.rollouts.saved import NO_FILTERS, Rollouts
from numdrift.engines.keys import DTYPES
from numdrift.engines.logprob_replay import LogprobReplay
from numdrift.method.fit import fit
from numdrift.outputs.logprobs import Logprobs
from numdrift.protocol.recipe import Recipe

MIN_P_LAST = "processed, min-p last"
CLEARLY = 3.0  # standard errors
COUNTED_IN_FULL = 0.98  # a quantile of the errors; larger ones are cut down to it, so that a few cannot decide


class TokenBatch(NamedTuple):
    replay: LogprobReplay
    tokens: pd.DataFrame  # of one side
    beside: str = "float32"  # the coarsest precision that the side may have

    def truth(self, recipe: Recipe) -> np.ndarray:
        return self.replay.truth(recipe, self.tokens, self.beside)


@dataclass(frozen=True)
class Expectation:
    rollouts: Rollouts
    convention: str  # "tempered", "processed", MIN_P_LAST or "raw"
    precision: str
    weights: str = ""  # how the checkpoint's weights are rounded before any arithmetic, as in a recipe
    fits_in: str = ""  # the finest dtype whose rounding explains most errors; it may be coarser than the stated one

    @property
    def logprob_mode(self) -> str:
        return _mode_of(self.convention)

    @property
    def recipe(self) -> Recipe:
        recipe = replace(self.rollouts.reference.recipe, weights=self.weights)
        if self.logprob_mode == "processed":
            top_k, top_p, min_p = self.rollouts.sampling.filters
            return replace(recipe, top_k=top_k, top_p=top_p, min_p=min_p, min_p_last=self.convention == MIN_P_LAST)
        return replace(recipe, temperature_power=0) if self.convention == "raw" else recipe

    def _output(self, batch: TokenBatch) -> Logprobs:
        return Logprobs(batch.replay, batch.tokens, self.recipe, (self.precision,))

    def judged(self, batch: TokenBatch) -> pd.DataFrame:
        """The batch's tokens with their `truth`, `floor` and `error`."""
        output = self._output(batch)
        return output.table(fit(output))

    def fits(self, batch: TokenBatch) -> bool:
        """Whether rounding explains most errors."""
        output = self._output(batch)
        return output.has_precision(fit(output))


def expectations(rollouts: Rollouts, first: dict[str, TokenBatch], logprob_mode: str) -> dict[str, Expectation]:
    """By side. Without a `logprob_mode`, any convention will do that all sides share."""
    conventions = _distinct_conventions(rollouts)
    if logprob_mode:
        conventions = [name for name in conventions if _mode_of(name) == logprob_mode] or [logprob_mode]
    own = {side: _own_expectation(rollouts, side, batch, conventions) for side, batch in first.items()}
    followed = {found.convention for found in own.values() if found.fits_in}
    # A trainer seldom means to leave out the temperature, so it takes all sides to make raw values right.
    is_raw = "raw" in conventions and all(_seems_raw(found, first[side]) for side, found in own.items())
    usual = [name for name in conventions if name in followed and name != "raw"]
    shared = "raw" if is_raw else (usual or conventions)[0]
    return {side: replace(found, convention=shared) for side, found in own.items()}


def _seems_raw(found: Expectation, batch: TokenBatch) -> bool:
    """A side with another fault, such as a shift, fits no convention. The spread of its values may still tell."""
    if found.fits_in:
        return found.convention == "raw"
    reported = batch.tokens["logprob"].to_numpy()
    is_finite = np.isfinite(reported)

    def distance(convention: str) -> float:
        expected = batch.truth(replace(found, convention=convention).recipe)
        return float(np.abs(np.sort(expected[is_finite]) - np.sort(reported[is_finite])).sum())

    return 2 * distance("raw") < distance("tempered")


def _mode_of(convention: str) -> str:
    return "processed" if convention == MIN_P_LAST else convention


def _distinct_conventions(rollouts: Rollouts) -> list[str]:
    conventions = ["tempered"]
    if rollouts.sampling.filters != NO_FILTERS:
        conventions.append("processed")
    if rollouts.sampling.min_p and rollouts.sampling.top_p < 1:
        conventions.append(MIN_P_LAST)
    if rollouts.contents.has_temperature:
        conventions.append("raw")
    return conventions


def _own_expectation(rollouts: Rollouts, side: str, batch: TokenBatch, conventions: list[str]) -> Expectation:
    """The nearest convention and weights, in the stated dtype or else in the most precise one that fits.

    Dtypes coarser than a stated one are tried too, to tell a user who has stated the wrong one.
    """
    stated = rollouts.setup_of(side).dtype
    finest = stated or DTYPES[0]
    found = _nearest([Expectation(rollouts, name, finest) for name in conventions], batch)
    errors = np.abs(batch.tokens["logprob"].to_numpy() - batch.truth(found.recipe))
    tried = functools.cache(lambda precision: _in_precision(found, precision, batch))
    for precision in DTYPES[DTYPES.index(finest) :]:
        if not batch.replay.sample.rules_out(precision, batch.tokens, errors) and tried(precision).fits(batch):
            return replace(tried(stated or precision), fits_in=precision)
    return tried(stated) if stated else replace(found, precision=DTYPES[-1])


def _in_precision(expected: Expectation, precision: str, batch: TokenBatch) -> Expectation:
    """Rounding a float32 checkpoint to half precision is the same in every engine, so it is replayed and is no noise.

    Under autocast only the linear layers' weights are rounded, and a side may also compute with the exact ones.
    """
    if not expected.rollouts.reference.narrows_weights(precision):
        return replace(expected, precision=precision)
    schemes = [precision, f"{precision}/linear", ""]
    return _nearest([replace(expected, precision=precision, weights=scheme) for scheme in schemes], batch, CLEARLY)


def _nearest(candidates: list[Expectation], batch: TokenBatch, margin: float = 0) -> Expectation:
    """By least squares. The first stays unless another is better by `margin` standard errors."""
    if len(candidates) == 1:
        return candidates[0]
    errors = np.abs([batch.tokens["logprob"] - batch.truth(own.recipe) for own in candidates])
    cap = np.nan_to_num(np.quantile(np.nan_to_num(errors.max(0), posinf=0), COUNTED_IN_FULL))
    squares = np.nan_to_num(np.minimum(errors, cap)) ** 2
    best = int(squares.sum(1).argmin())
    gains = squares[0] - squares[best]
    return candidates[best if gains.sum() > margin * np.linalg.norm(gains - gains.mean()) else 0]
