"""What each side's logprobs should be. What the user left open is settled on a side's first batch."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from numdrift.engines.scoring import Scorer, limits_for
from numdrift.measure.verdict import Limits
from numdrift.outputs.rollouts.saved import Rollouts
from numdrift.protocol.recipe import Recipe
from numdrift.records.spec import DTYPES, QUANTIZED

Batch = tuple[Scorer, pd.DataFrame]
EDGE_WEIGHT = 0.25  # the share of a jump at a filter's edge that counts as a token's floor
MIN_P_LAST = "processed, min-p last"
CLEARLY = 3.0  # standard errors


@dataclass(frozen=True)
class Expectation:
    rollouts: Rollouts
    convention: str  # "tempered", "processed", MIN_P_LAST or "raw"
    precisions: tuple[str, ...]  # the stated one, or all that it may be
    precision: str
    weights: str = ""  # how the checkpoint's weights are rounded before any arithmetic, as in a recipe
    fits_in: str = ""  # the finest dtype whose rounding explains most errors; it may be coarser than the stated one

    @property
    def logprob_mode(self) -> str:
        return _mode_of(self.convention)

    @property
    def recipe(self) -> Recipe:
        return replace(_recipe_of(self.rollouts, self.convention), weights=self.weights)

    @property
    def limits(self) -> Limits:
        return limits_for(self.rollouts.reference, self.precision)

    def judged(self, scorer: Scorer, tokens: pd.DataFrame) -> pd.DataFrame:
        return scorer.judged(self.recipe, tokens, self.precision)

    def fits(self, batch: Batch) -> bool:
        """Whether rounding explains most errors."""
        table = self.judged(*batch)
        return bool(table["error"].median() <= self.limits.rounding * table["floor"].mean())


def expectations(rollouts: Rollouts, first: dict[str, Batch], logprob_mode: str) -> dict[str, Expectation]:
    """By side. Without a `logprob_mode`, any convention will do that all sides share."""
    conventions = _distinct_conventions(rollouts)
    if logprob_mode:
        conventions = [name for name in conventions if _mode_of(name) == logprob_mode] or [logprob_mode]
    own = {name: _own_expectation(rollouts, name, batch, conventions) for name, batch in first.items()}
    followed = {found.convention for found in own.values() if found.fits_in}
    # A trainer seldom means to leave out the temperature, so it takes all sides to make raw values right.
    is_raw = "raw" in conventions and all(_seems_raw(found, first[name]) for name, found in own.items())
    usual = [name for name in conventions if name in followed and name != "raw"]
    shared = "raw" if is_raw else (usual or conventions)[0]
    return {name: replace(found, convention=shared) for name, found in own.items()}


def _seems_raw(found: Expectation, batch: Batch) -> bool:
    """A side with another fault, such as a shift, fits no convention. The spread of its values may still tell."""
    if found.fits_in:
        return found.convention == "raw"
    scorer, tokens = batch
    is_finite = np.isfinite(tokens["logprob"].to_numpy())

    def distance(convention: str) -> float:
        expected = scorer.values(replace(found, convention=convention).recipe, tokens, "float64")
        return float(np.abs(np.sort(expected[is_finite]) - np.sort(tokens["logprob"][is_finite])).sum())

    return 2 * distance("raw") < distance("tempered")


def _mode_of(convention: str) -> str:
    return "processed" if convention == MIN_P_LAST else convention


def stated_dtype(rollouts: Rollouts, side: str) -> str | None:
    """The trainer is taken to have the sampler's, unless that is quantized."""
    dtype = rollouts.spec.get("dtype")
    if side == "trainer":
        return rollouts.spec.get("trainer_dtype", None if dtype in QUANTIZED else dtype)
    return dtype


def _recipe_of(rollouts: Rollouts, convention: str) -> Recipe:
    recipe, (top_k, top_p, min_p) = rollouts.reference.recipe, rollouts.sampling.filters
    if _mode_of(convention) == "processed":
        return replace(recipe, top_k=top_k, top_p=top_p, min_p=min_p, min_p_last=convention == MIN_P_LAST)
    return replace(recipe, temperature_power=0) if convention == "raw" else recipe


def _distinct_conventions(rollouts: Rollouts) -> list[str]:
    conventions = ["tempered"]
    if rollouts.sampling.filters != (0, 1, 0):
        conventions.append("processed")
    if rollouts.sampling.min_p and rollouts.sampling.top_p < 1:
        conventions.append(MIN_P_LAST)
    if rollouts.contents.has_temperature:
        conventions.append("raw")
    return conventions


def _own_expectation(rollouts: Rollouts, side: str, batch: Batch, conventions: list[str]) -> Expectation:
    """The nearest convention and weights, in the most precise dtype that fits."""
    stated = stated_dtype(rollouts, side) or ""
    stated = "float32" if stated == "float64" else stated
    precisions = (stated,) if stated in DTYPES else DTYPES
    found = _nearest([Expectation(rollouts, name, precisions, precisions[0]) for name in conventions], batch)
    tried = {}
    for precision in DTYPES[DTYPES.index(precisions[0]) :]:
        tried[precision] = _in_precision(found, precision, batch)
        if tried[precision].fits(batch):
            return replace(tried[precision if precision in precisions else stated], fits_in=precision)
    return tried[stated] if stated in DTYPES else replace(found, precision=DTYPES[-1])


def _in_precision(expected: Expectation, precision: str, batch: Batch) -> Expectation:
    """Rounding a float32 checkpoint to half precision is the same in every engine, so it is replayed and is no noise.

    Under autocast only the linear layers' weights are rounded, and a side may also compute with the exact ones.
    """
    is_exact = precision == "float32" or precision in expected.rollouts.reference.facts["weights_fit"]
    schemes = [""] if is_exact else [precision, f"{precision}/linear", ""]
    return _nearest([replace(expected, precision=precision, weights=scheme) for scheme in schemes], batch, CLEARLY)


def _nearest(candidates: list[Expectation], batch: Batch, margin: float = 0) -> Expectation:
    """By least squares, with the largest errors cut down so that a few cannot decide.

    The first stays unless another is better by `margin` standard errors.
    """
    if len(candidates) == 1:
        return candidates[0]
    scorer, tokens = batch
    errors = np.abs([tokens["logprob"] - scorer.values(own.recipe, tokens, "float64") for own in candidates])
    cap = np.nan_to_num(np.quantile(np.nan_to_num(errors.max(0), posinf=0), 0.98))
    squares = np.nan_to_num(np.minimum(errors, cap)) ** 2
    best = int(squares.sum(1).argmin())
    gains = squares[0] - squares[best]
    return candidates[best if gains.sum() > margin * np.linalg.norm(gains - gains.mean()) else 0]
