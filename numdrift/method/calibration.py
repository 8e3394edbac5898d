"""The numbers that search and proof take from a kind of output. The control flow is the same for all kinds."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum


class Cost(IntEnum):
    """The rounds of a search. Costlier edits are tried only when the cheaper ones have not explained the error."""

    LOW = 1
    HIGH = 2
    HIGHEST = 3


@dataclass(frozen=True, kw_only=True)
class Calibration:
    # Measuring
    independent_values: int  # how many values of one row count when chance is bounded
    least_ratio: float  # no error counts as smaller than this share of the floor
    furthest: float = math.inf  # nor as larger than this

    # Searching
    one_row_tells: bool = False  # whether a row or two are enough to rank edits
    gain: float  # the factor by which an edit must lower the error
    gain_of_a_guess: float
    as_well: float  # edits within this factor of the best fit equally well, and the earliest is taken
    quick_starts: int = 0  # with some, any edit that helps is followed up before a costlier round
    repeated: Cost = Cost.HIGH  # costlier rounds are tried only once
    most_moves: int

    # Proving
    wrong_above: float = 1.0  # of the rounding limit: a row with a smaller error does not need an edit
    clearly_wrong_above: float = 2.0  # of the defect limit: an error too large for a wrong edit to remove by luck
    fewest_rows: int = 2  # held out, and in need of the edit
    fewest_defects: int = 0  # of those, above the defect limit
    shown_by_ids: tuple[str, ...] = ()  # causes that the engine's reported token ids can prove
    rival_margin: float = 1.1  # another edit fits as well if it leaves at most this factor more
    rivals_from: Cost = Cost.LOW  # rivals of a second edit come from its own round, and from those up to this

    # Naming a suspect that leaves an error
    fewest_improved: int
    least_removed: float
    suspects_guesses: bool = True
