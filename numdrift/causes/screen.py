"""Try edits on a few texts, and scan a parameter for its best value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from numdrift.causes.case import Case, Fit
from numdrift.causes.edits import Edit, Hypothesis, with_edit
from numdrift.protocol.recipe import Recipe

SCAN_POINTS = 7
HOPELESS = 4.0  # more than any two unit vectors differ by


@dataclass
class Screen:
    """What a family of causes needs to propose edits: the hypothesis so far, and a few texts that it fails on."""

    case: Case
    fit: Fit
    rows: list[int]
    floor: np.ndarray  # the lowest that may apply; no error counts as smaller

    probed: ClassVar[int | None] = 2  # how many of the rows try the model's own fields; None for all

    @property
    def hypothesis(self) -> Hypothesis:
        return self.fit.hypothesis

    @cached_property
    def recipe(self) -> Recipe:
        return self.case.recipe(self.hypothesis)

    @cached_property
    def lengths(self) -> np.ndarray:
        """Every text's token count under the hypothesis so far."""
        if not self.hypothesis:
            return self.case.lengths
        return np.array([len(ids) for ids in self.case.token_ids(self.hypothesis, self.case.rows)])

    def scores(self, hypotheses: Sequence[Hypothesis], rows: Sequence[int]) -> np.ndarray:
        """The mean log of the error left, over the floor. Infinite for a hypothesis that cannot run."""
        replays = self.case.replay_all(hypotheses, rows)
        floor = np.nan_to_num(self.floor[list(rows)], nan=1e-7)

        def score(vectors: np.ndarray | None) -> float:
            errors = np.minimum(self.case.misfit(vectors, rows), HOPELESS)
            return np.inf if vectors is None else float(np.log(np.maximum(errors / floor, 0.3)).mean())

        return np.array([score(vectors) for vectors in replays])

    def best(self, edits: Iterable[Edit], keep: int = 1, rows: Sequence[int] | None = None) -> list[Edit]:
        """The `keep` best of many edits, tried on one text unless `rows` says otherwise."""
        candidates = list(dict.fromkeys(edits))
        scores = self.scores([with_edit(self.hypothesis, e) for e in candidates], rows or self.rows[:1])
        return [candidates[index] for index in np.argsort(scores, kind="stable")[:keep] if scores[index] < np.inf]

    def scan(self, make: Callable[[int], Edit], low: int, high: int, row: int) -> int | None:
        """The best value from `low` to `high`, closing in from a coarse geometric grid."""
        found: dict[int, float] = {}
        while low <= high:
            grid = np.unique(np.geomspace(low, high, SCAN_POINTS).round().astype(int)).tolist()
            values = list(range(low, high + 1)) if high - low < SCAN_POINTS else grid
            found.update(zip(values, self.scores([with_edit(self.hypothesis, make(v)) for v in values], [row])))
            best = min(found, key=found.__getitem__)
            if found[best] <= 0 and self.case.precision == "float32" == self.fit.precision:
                break  # an exact hit
            low = max((v for v in found if v < best), default=best - 1) + 1
            high = min((v for v in found if v > best), default=best + 1) - 1
            if all(value in found for value in range(low, high + 1)):
                break
        return min(found, key=found.__getitem__) if found and min(found.values()) < np.inf else None
