"""Faults in logprobs that a mean hides: in a stretch of positions, in one direction, or in one likely token.

Tokens are summed a batch at a time. A table of them has the columns `row`, `position`, `token`, `logprob`, `truth`,
`floor` and `error`, and perhaps `rounded`, the reference's value in the engine's dtype.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

NEGLIGIBLE = 1e-4  # a float32 sum over a vocabulary can lose this much, always in the same direction
SUREST = 0.01  # in log-odds, a token is taken to leave at least this much probability to the others
CACHE_BLOCK = 16  # every usual size of a block or chunk is a multiple of this
FEWEST_IN_A_STRETCH = 6  # distinct tokens
LARGEST_COUNTED = 12.0  # floors
CHANCE = 4.0  # standard errors, for the many stretches that are tried
FEWEST_FOR_A_BIAS = 32  # token ids
# What one noise ratio of bias is: a share of the floor, and a number of standard errors, added in quadrature.
BIAS_IN_FLOORS = 0.125
BIAS_IN_STANDARD_ERRORS = 1.5
REMEMBERED = 250_000  # tokens, to tell copies


@dataclass(frozen=True)
class Pattern:
    """`ratio` is on the scale of a noise ratio."""

    ratio: float


@dataclass(frozen=True)
class Stretch(Pattern):
    axis: str  # "position", "from start" or "from end" of a row's scored tokens, or "in block"
    first: int
    last: int
    tokens: int
    error: float
    floor: float


@dataclass(frozen=True)
class Bias(Pattern):
    mean: float  # of the engine's logprob minus the reference's
    tokens: int
    same_sign: int


@dataclass(frozen=True)
class Outlier(Pattern):
    row: int
    position: int
    logprob: float
    truth: float


def is_impossible(logprobs: np.ndarray) -> np.ndarray:
    """No rounding gives a probability above 1."""
    return logprobs > NEGLIGIBLE


def sensitivity(logprobs: np.ndarray) -> np.ndarray:
    """About how far a logprob moves with its logit."""
    return SUREST - np.expm1(np.minimum(logprobs, 0))


def _log_odds(logprobs: np.ndarray) -> np.ndarray:
    return logprobs - np.log(sensitivity(logprobs))


def odds_errors(tokens: pd.DataFrame) -> np.ndarray:
    return np.abs(_log_odds(tokens["logprob"].to_numpy()) - _log_odds(tokens["truth"].to_numpy()))


def largest_odds_floor(tokens: pd.DataFrame) -> float:
    """Rounding hardly moves a likely token's logprob, but moves every token's log-odds about alike."""
    truth, floor = tokens["truth"].to_numpy(), np.maximum(tokens["floor"].to_numpy(), NEGLIGIBLE)
    return float(np.fmax.reduce(_log_odds(truth + floor / 2) - _log_odds(truth - floor / 2), initial=0))


def _added(sums: np.ndarray, keys: np.ndarray, columns: list[np.ndarray]) -> np.ndarray:
    """`sums` has a row for each column, and a place for each key."""
    length = max(sums.shape[1], int(keys.max()) + 1)
    more = np.array([np.bincount(keys, column, length) for column in columns])
    more[:, : sums.shape[1]] += sums
    return more


@dataclass
class Patterns:
    odds_floor: float = 0.0
    _by_axis: dict[str, np.ndarray] = field(default_factory=dict)
    _by_token: np.ndarray = field(default_factory=lambda: np.zeros((3, 0)))
    _sums: pd.Series = field(default_factory=lambda: pd.Series(dtype=float))
    _outlier: Outlier | None = None  # its `ratio` is still its error in log-odds
    _seen: set[int] = field(default_factory=set)

    def add(self, tokens: pd.DataFrame) -> Patterns:
        tokens = tokens[np.isfinite(tokens["error"]) & np.isfinite(tokens["floor"])]
        if tokens.empty:
            return self
        position, logprob, truth, floor, error = (
            tokens[name].to_numpy() for name in ("position", "logprob", "truth", "floor", "error")
        )
        one, is_new = np.ones(len(tokens)), self._are_new(position, tokens["token"].to_numpy(), truth)
        # A few large errors make no stretch and no bias. They are judged one by one.
        cap = np.maximum(LARGEST_COUNTED * np.maximum(floor, floor.mean()), 10 * NEGLIGIBLE)
        of_row = tokens.groupby("row")["position"]
        axes = {
            "position": position,
            "from start": position - of_row.transform("min").to_numpy(),
            "from end": of_row.transform("max").to_numpy() - position,
            "in block": position % CACHE_BLOCK,
        }
        for axis, keys in axes.items():
            sums = self._by_axis.get(axis, np.zeros((5, 0)))
            self._by_axis[axis] = _added(sums, keys, [one, is_new, np.minimum(error, cap), floor, error])

        signed = np.clip(logprob - truth, -cap, cap)
        own = np.clip(tokens["rounded"].to_numpy() - truth, -cap, cap) if "rounded" in tokens else 0 * one
        self._by_token = _added(self._by_token, tokens["token"].to_numpy(int).clip(0), [one, signed, own])
        terms = {"tokens": one, "distinct": is_new, "floor": floor, "squares": floor**2, "signed": logprob - truth}
        terms |= {"above": logprob > truth, "below": logprob < truth}
        self._sums = self._sums.add(pd.Series({name: term.sum() for name, term in terms.items()}), fill_value=0)

        self.odds_floor = max(self.odds_floor, largest_odds_floor(tokens))
        odds = odds_errors(tokens)
        at = int(odds.argmax())
        if self._outlier is None or odds[at] > self._outlier.ratio:
            self._outlier = Outlier(odds[at], int(tokens["row"].iloc[at]), int(position[at]), logprob[at], truth[at])
        return self

    def _are_new(self, positions: np.ndarray, ids: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """Rollouts of one prompt often start alike, and a copy of a token has the same rounding error.

        Copies agree in their `truth` only as far as float32 does.
        """
        if len(self._seen) > REMEMBERED:
            self._seen.clear()
        is_new = np.zeros(len(truth))
        for at, key in enumerate(map(hash, zip(positions.tolist(), ids.tolist(), truth.round(3).tolist()))):
            is_new[at] = key not in self._seen
            self._seen.add(key)
        return is_new

    @property
    def worst(self) -> Pattern:
        if self._outlier is None or not self._sums["floor"]:
            return Pattern(0.0)
        return max(self.stretch, self.bias, self.outlier, key=lambda pattern: pattern.ratio)

    @property
    def stretch(self) -> Pattern:
        """Where all rows are alike, several axes show the same tokens. Then the simplest words are chosen.

        An error in most tokens has no place, and gives only its ratio.
        """
        found = [own for own in map(self._worst_stretch, self._by_axis) if isinstance(own, Stretch)]
        worst = max((own.ratio for own in found), default=0.0)
        alike = [replace(own, ratio=worst) for own in found if own.ratio > 0.98 * worst]
        if not alike:
            return Pattern(0.0)
        simplest = min(alike, key=lambda own: own.last > 0)
        return Pattern(worst) if 2 * simplest.tokens > self._sums["tokens"] else simplest

    def telling(self, limit: float) -> Pattern | None:
        """Of those above `limit`, the one that says most. A wrong stretch is often a bias too, and has outliers."""
        found = (own for own in (self.stretch, self.bias, self.outlier) if type(own) is not Pattern)
        return next((own for own in found if own.ratio > limit), None)

    @property
    def outlier(self) -> Pattern:
        """It counts half, since a maximum varies far more than a mean."""
        if (own := self._outlier) is None:
            return Pattern(0.0)
        return Outlier(own.ratio / self.odds_floor / 2, own.row, own.position, own.logprob, own.truth)

    @property
    def bias(self) -> Pattern:
        """Errors of one token id go together, so the ids are the independent units."""
        counts, signed, own = self._by_token[:, self._by_token[0] > 0]
        if len(counts) < FEWEST_FOR_A_BIAS:
            return Pattern(0.0)
        total = self._sums["tokens"]
        mean, floor, variance = signed.sum() / total, self._sums["floor"] / total, self._sums["squares"] / total
        standard_error = max(np.linalg.norm(signed - counts * mean) / total, np.sqrt(variance / self._sums["distinct"]))
        # A sampler draws a token more often if rounding has raised it, which is a bias of about the variance.
        allowed = [BIAS_IN_FLOORS * floor, BIAS_IN_STANDARD_ERRORS * standard_error, variance, NEGLIGIBLE]
        unexplained = min(abs(mean), abs(mean - own.sum() / total))
        same_sign = int(self._sums["above" if mean > 0 else "below"])
        return Bias(unexplained / float(np.linalg.norm(allowed)), self._sums["signed"] / total, int(total), same_sign)

    def _worst_stretch(self, axis: str) -> Pattern:
        """Of all stretches whose width is a power of two. Each has its own floor, and room for chance."""
        sums, total = self._by_axis[axis], self._sums["tokens"]
        mean_floor = self._sums["floor"] / total
        spread = np.sqrt(max(self._sums["squares"] / total - mean_floor**2, 0))
        running = np.pad(sums.cumsum(1), ((0, 0), (1, 0)))
        worst, level = 0.0, 0.0
        for width in 2 ** np.arange(sums.shape[1].bit_length()):
            inside = running[:, width:] - running[:, :-width]
            tokens, distinct, capped, floor, _ = inside[:, inside[1] >= FEWEST_IN_A_STRETCH]
            ratios = capped / tokens / (np.maximum(floor / tokens, mean_floor) + CHANCE * spread / np.sqrt(distinct))
            if ratios.max(initial=0) > worst:
                worst, level = float(ratios.max()), float((capped / tokens)[ratios.argmax()])
        if not worst:
            return Pattern(0.0)
        # For the reader, the whole stretch in which errors are at least half that large.
        excess = running[2] - running[0] * level / 2
        end = int((excess - np.minimum.accumulate(excess)).argmax())
        first = end - int(excess[end::-1].argmin())
        tokens, _, _, floor, error = running[:, end] - running[:, first]
        return Stretch(worst, axis, first, end - 1, round(tokens), error / tokens, floor / tokens)
