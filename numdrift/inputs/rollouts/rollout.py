"""One rollout, whichever trainer or server saved it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from numdrift.inputs.rollouts.sides import Fields

SIDES = ("sampler", "trainer")
SETTINGS = {"temperature": 100, "top_k": 2**31, "top_p": 1, "min_p": 1}  # with the highest value of each


class Malformed(Exception):
    """Its message goes on from "FILE, line N, "."""


@dataclass(frozen=True)
class Rollout:
    ids: np.ndarray  # up to the last token that counts
    positions: np.ndarray  # of the tokens that count: those that the model sampled, and no mask leaves out
    logprobs: dict[str, np.ndarray]  # by side, for those tokens
    start: int  # the prompt's length
    settings: dict[str, float]  # those that it states
    record: int  # its number in the file, from 1
    fields: Fields
    row: int = 0  # its number among all of the file's rollouts, from 0
    may_be_padded: bool = False  # its trainer pads prompts on the left, and the record has no mask for that

    @property
    def temperature(self) -> float:
        """Engines report greedy tokens' logprobs as they are."""
        return self.settings.get("temperature") or 1.0

    def without_first(self, tokens: int) -> Rollout:
        return replace(self, ids=self.ids[tokens:], positions=self.positions - tokens, start=self.start - tokens)
