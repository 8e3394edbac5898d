"""Name the curve that a text's vector follows while one factor of its batch changes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from numdrift.measure.errors import RELATIVE, Metric
from numdrift.measure.statistics import spearman
from numdrift.measure.verdict import Limits, judge, largest
from numdrift.records.results import Verdict

GROWTH = 2.0  # the factor by which an error must rise
TREND = 0.75  # a rank correlation
ONE_JUMP = 0.85  # share of the whole rise


@dataclass(frozen=True)
class Curve:
    factor: str
    levels: list[int]
    vectors: np.ndarray  # (levels, texts, width)
    truth: np.ndarray  # (texts, width)
    floor: np.ndarray  # (texts,)
    limits: Limits
    tolerance: float | None = None
    quantized: bool = False
    metric: Metric = RELATIVE

    @cached_property
    def errors(self) -> np.ndarray:
        """(levels, texts): distance from the reference, over the floor. NaN if the widths differ."""
        if self.vectors.shape[-1] != self.truth.shape[-1]:
            return np.full(self.vectors.shape[:2], np.nan)
        return self.metric.distance(self.vectors, self.truth) / self.floor

    @cached_property
    def moves(self) -> np.ndarray:
        """(levels, texts): distance from the first level, over that of two independent roundings."""
        moves = self.metric.distance(self.vectors, self.vectors[0]) / (self.floor * np.sqrt(2))
        return np.where(self.metric.is_broken(self.vectors) != self.metric.is_broken(self.vectors[0]), np.inf, moves)

    @cached_property
    def classes(self) -> list[int]:
        """For each level, the first level that gave the same bits."""
        bits = [level.tobytes() for level in self.vectors]
        return [bits.index(own) for own in bits]

    @property
    def largest_move(self) -> float:
        """As a share of a vector's length, or in a score's logit."""
        return largest((self.moves * self.floor * np.sqrt(2)).ravel())

    @property
    def verdict(self) -> Verdict:
        return judge(
            largest(self.moves.ravel()),
            self.limits,
            error=self.largest_move,
            tolerance=self.tolerance,
            quantized=self.quantized,
            same_bits=not any(self.classes),
        )

    def name(self, repeats: Curve | None = None) -> str:
        """`repeats` is the same engine's repetition curve: movement no larger than that says nothing of the factor."""
        if not any(self.classes):
            return "bit-identical"
        moved = largest(self.moves.ravel())
        if self.factor == "repetition":
            return "unrepeatable"
        between_runs = largest(repeats.moves.ravel()) if repeats else 0
        if between_runs > self.limits.defect and moved < GROWTH * between_runs:
            return "unrepeatable"
        if self.factor == "neighbours":
            return "neighbour-dependent" if moved > self.limits.rounding else "flat"
        # A constant fault can dwarf what the factor adds, so the distance from the first level is read as well.
        size = np.fmax(np.sqrt((self.errors**2).mean(1)), 0.5)
        rise = size if size.max() > GROWTH * size[0] or len(self.levels) < 4 else self._rise_by_movement(size)
        if rise[-1] > max(self.limits.rounding, GROWTH * rise[0]) and spearman(np.array(self.levels), rise) > TREND:
            return (
                "stepped"
                if len(rise) > 3 and np.diff(rise).max() > ONE_JUMP * np.ptp(rise) and self._has_plateau(rise)
                else "growing"
            )
        in_runs = all(own in (level, self.classes[level - 1]) for level, own in enumerate(self.classes))
        jumps = np.nanmax(size, initial=0) > max(self.limits.defect, 2 * GROWTH * np.nanmin(size, initial=np.inf))
        return "stepped" if (in_runs and len(set(self.classes)) < len(self.classes)) or jumps else "flat"

    def _rise_by_movement(self, size: np.ndarray) -> np.ndarray:
        moves = np.sqrt((self.moves**2).mean(1))
        moves[0] = moves[1]  # its own distance is zero by construction
        return moves if np.isfinite(moves).all() else size

    @staticmethod
    def _has_plateau(rise: np.ndarray) -> bool:
        """Levels often double, so a steady growth also ends in its largest step; a real step is level on both sides."""
        jump = int(np.diff(rise).argmax()) + 1
        return all(side.max() < 1.5 * side.min() for side in (rise[:jump], rise[jump:]))
