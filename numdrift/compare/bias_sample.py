"""The bounded sample that is tested for a bias."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from numdrift.engines.logprob_replay import LogprobReplay
from numdrift.engines.reference import Reference
from numdrift.protocol.devices import LONGEST_BACKWARD

WORK = {"cpu": 3e12, "cuda": 1e15}  # tokens times weights; a pass of that takes about half a minute
FEWEST_TOKENS, MOST_TOKENS = 2048, 2**18
ENOUGH_INPUTS = 16
FEWEST_DRAWN = 8  # inputs, however long
FEWEST_SCORED = 128  # tokens of a sequence, however long its prompt


@dataclass(frozen=True)
class Budget:
    tokens: int  # prompts included
    longest: int

    @classmethod
    def of(cls, reference: Reference, asked: int) -> Budget:
        """`asked` is the user's `bias_tokens`."""
        device = "cuda" if reference.card else "cpu"
        affordable = WORK[device] / max(reference.facts["parameters"], 1)
        return cls(asked or int(np.clip(affordable, FEWEST_TOKENS, MOST_TOKENS)), LONGEST_BACKWARD[device])

    def rows(self, lengths: pd.Series) -> np.ndarray:
        """A random draw. Long inputs may take more than the budget, since fewer would show nothing."""
        drawn = lengths.sample(frac=1, random_state=0).sort_values(key=lambda own: own > self.longest, kind="stable")
        spent, place = drawn.cumsum(), np.arange(len(drawn))
        is_needed = ((place < ENOUGH_INPUTS) & (spent <= 2 * self.tokens)) | (place < FEWEST_DRAWN)
        return np.sort(drawn.index[(spent <= self.tokens) | is_needed])

    def ends(self, starts: pd.Series, lengths: pd.Series) -> pd.Series:
        """The drawn sequences, each with how many of its tokens count. The starts of many show more than a few whole.

        `starts` has each one's first scored position.
        """
        share = self.tokens // min(ENOUGH_INPUTS, max(len(lengths), 1))
        ends = (starts + share // 2).clip(lower=share).clip(upper=self.longest)
        cut = lengths.clip(upper=ends.clip(lower=starts + FEWEST_SCORED))
        return cut[self.rows(cut)]


def cut_to(ends: pd.Series, replay: LogprobReplay, tokens: pd.DataFrame) -> tuple[LogprobReplay, pd.DataFrame] | None:
    """The sequences and logprobs that lie in the sample, if any do."""
    tokens = tokens[(tokens["position"] < tokens["row"].map(ends)) & np.isfinite(tokens["logprob"])]
    sequences = {row: replay.sequences[row] for row in tokens["row"].unique().tolist()}
    return (replay.for_search(sequences), tokens) if sequences else None
