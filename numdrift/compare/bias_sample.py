"""The bounded sample that is tested for a bias."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from numdrift.engines.reference import Reference

WORK = {"cpu": 3e12, "cuda": 1e15}  # tokens times weights; a pass of that takes about half a minute
FEWEST_TOKENS, MOST_TOKENS = 2048, 2**18
ENOUGH_INPUTS = 16
LONGEST = {"cpu": 2048, "cuda": 8192}  # tokens of one input, since a backward pass holds a layer's values for all


@dataclass(frozen=True)
class Budget:
    tokens: int
    longest: int

    @classmethod
    def of(cls, reference: Reference, asked: int) -> Budget:
        """`asked` is the user's `bias_tokens`."""
        device = "cuda" if reference.card else "cpu"
        affordable = WORK[device] / max(reference.facts["parameters"], 1)
        return cls(asked or int(np.clip(affordable, FEWEST_TOKENS, MOST_TOKENS)), LONGEST[device])

    def rows(self, lengths: pd.Series) -> np.ndarray:
        """A random draw. A few long inputs may take twice the budget, since fewer would show nothing."""
        drawn = lengths[lengths <= self.longest].sample(frac=1, random_state=0)
        spent = drawn.cumsum()
        is_needed = (np.arange(len(drawn)) < ENOUGH_INPUTS) & (spent <= 2 * self.tokens)
        return np.sort(drawn.index[(spent <= self.tokens) | is_needed])

    def ends(self, starts: pd.Series, lengths: pd.Series) -> pd.Series:
        """The drawn sequences, each with how many of its tokens count. The starts of many show more than a few whole.

        `starts` has each one's first scored position.
        """
        share = self.tokens // min(ENOUGH_INPUTS, max(len(lengths), 1))
        cut = lengths.clip(upper=(starts + share // 2).clip(lower=share).clip(upper=self.longest))
        return cut[self.rows(cut[cut > starts])]


def up_to(ends: pd.Series, tokens: pd.DataFrame) -> pd.DataFrame:
    """Those of a table of logprobs that lie in the sample."""
    return tokens[(tokens["position"] < tokens["row"].map(ends)) & np.isfinite(tokens["logprob"])]
