"""One rollout, whichever trainer or server saved it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

SIDES = ("sampler", "trainer")


class Malformed(Exception):
    """Its message goes on from "FILE, line N, "."""


@dataclass(frozen=True)
class Rollout:
    ids: np.ndarray  # up to the last token that counts
    positions: np.ndarray  # of the tokens that count: those that the model sampled, and no mask leaves out
    logprobs: dict[str, np.ndarray]  # by side, for those tokens
    start: int  # the prompt's length
    temperature: float | None
    record: int  # its number in the file, from 1
    may_be_padded: bool = False  # its trainer pads prompts on the left, and the record has no mask for that

    def without_first(self, tokens: int) -> Rollout:
        return Rollout(
            self.ids[tokens:],
            self.positions - tokens,
            self.logprobs,
            self.start - tokens,
            self.temperature,
            self.record,
        )
