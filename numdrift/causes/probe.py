"""A few of an engine's values, and the reference's for the same under any hypothesis."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from numdrift.causes.deadline import check_time
from numdrift.causes.edits import Edit, Hypothesis

SAME_EFFECT = 1e-3  # of a change's effect


@dataclass(frozen=True)
class Probe:
    """The values may be logprobs, one stage's output, or vectors. `run` gives None if the model cannot run that way."""

    reported: np.ndarray
    run: Callable[[Hypothesis], np.ndarray | None]
    noise: float  # how far two replays may differ through float32 rounding alone
    _replays: dict[Hypothesis, np.ndarray | None] = field(default_factory=dict)

    def replay(self, hypothesis: Hypothesis = ()) -> np.ndarray | None:
        if hypothesis not in self._replays:
            if hypothesis:
                check_time()
            values = self.run(hypothesis)
            self._replays[hypothesis] = values if values is not None and np.isfinite(values).all() else None
        return self._replays[hypothesis]

    def misfit(self, hypothesis: Hypothesis = ()) -> float:
        values = self.replay(hypothesis)
        return np.inf if values is None else float(np.abs(values - self.reported).mean())

    @property
    def tried(self) -> dict[Edit, float]:
        """The error that each single change leaves, infinite if it could not run. Those without effect are left out."""
        singles = [hypothesis[0] for hypothesis in self._replays if len(hypothesis) == 1]
        return {item: self.misfit((item,)) for item in singles if self.replay((item,)) is None or self.shows(item)}

    def distance(self, one: Hypothesis, other: Hypothesis) -> float:
        """NaN if either cannot run."""
        first, second = self.replay(one), self.replay(other)
        return np.nan if first is None or second is None else float(np.abs(first - second).mean())

    def shows(self, item: Edit, rest: Hypothesis = ()) -> bool:
        return self.distance(rest, (*rest, item)) > self.noise

    def have_one_effect(self, one: Edit, other: Edit, rest: Hypothesis = ()) -> bool:
        allowed = max(self.noise, SAME_EFFECT * self.distance(rest, (*rest, one)))
        return self.distance((*rest, one), (*rest, other)) <= allowed
