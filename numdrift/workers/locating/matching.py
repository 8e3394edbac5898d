"""Finds a tensor of the reference among an engine's values, in whatever layout the engine holds it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from numdrift.workers.locating.record import Value

MOST_OFFSETS = 48
FEWEST_TOKENS = 6  # with fewer, some column would be near any other
PROBED_COLUMNS = 4
COLUMNS_AT_ONCE = 1024
SMALL_TOKEN = 0.05  # of the median token's norm


class Match(NamedTuple):
    value: Value
    columns: torch.Tensor  # the engine's, for each of the reference's
    errors: torch.Tensor  # by token

    @property
    def rows(self) -> torch.Tensor:
        return self.value.rows[:, self.columns]

    @property
    def worst(self) -> float:
        return float(self.errors.max())

    @property
    def typical(self) -> float:
        return float(self.errors.clamp(max=10).mean())


def token_errors(given: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Relative, and infinite where either is broken."""
    sizes = wanted.norm(dim=-1)
    errors = (given - wanted).norm(dim=-1) / sizes.clamp(min=SMALL_TOKEN * float(sizes.nanmedian()) + 1e-30)
    return errors.nan_to_num(math.inf, math.inf)


def match_of(value: Value, columns: torch.Tensor, wanted: torch.Tensor) -> Match:
    """`wanted` has a row for each position of the sequence."""
    return Match(value, columns, token_errors(value.rows[:, columns].double(), wanted[value.positions]))


def usual_layouts(value: Value, width: int) -> Iterator[torch.Tensor]:
    """A slice of a fused tensor, on one rank or shared among all."""
    for ranks in dict.fromkeys((1, value.ranks)):
        if width % ranks or (share := width // ranks) > value.width:
            continue
        offsets = range(0, value.width - share + 1, math.gcd(share, value.width))
        for offset in offsets if len(offsets) <= MOST_OFFSETS else (0, value.width - share):
            yield (torch.arange(ranks)[:, None] * value.width + offset + torch.arange(share)).flatten()


def nearest_columns(given: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """For each column of `wanted`."""
    given = given.double().nan_to_num(1e30, 1e30, -1e30).T
    return torch.cat([torch.cdist(part, given).argmin(1) for part in wanted.T.split(COLUMNS_AT_ONCE)])


def holds_columns(given: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> bool:
    """Whether a few of the larger columns of `wanted` are there."""
    order = wanted.norm(dim=0).argsort(descending=True)
    probed = wanted[:, order[torch.linspace(0, len(order) // 2, PROBED_COLUMNS).long()]]
    return bool(token_errors(given[:, nearest_columns(given, probed)].double().T, probed.T).max() <= 3 * tolerance)


def in_usual_layouts(values: Iterable[Value], wanted: torch.Tensor) -> list[Match]:
    """Each value in the layout that comes nearest."""
    found = []
    for value in values:
        if layouts := list(usual_layouts(value, wanted.shape[1])):
            last = value.rows[-1].double()[torch.stack(layouts)] - wanted[value.positions[-1]]
            found.append(match_of(value, layouts[int(last.norm(dim=1).nan_to_num(math.inf).argmin())], wanted))
    return found


def closest(matches: Iterable[Match], tolerance: float) -> Match | None:
    """Of equal ones the first, which made the value."""
    within = [match for match in matches if match.worst <= tolerance]
    return min(within, key=lambda match: (-len(match.errors), match.typical), default=None)


def equal_among(
    values: list[Value], wanted: torch.Tensor, tolerance: float, known: Iterable[tuple[int, torch.Tensor]] = ()
) -> Match | None:
    """`known` has layouts to try, each with the width that it is for."""
    tried = [match_of(value, columns, wanted) for width, columns in known for value in values if value.width == width]
    tried = [match for match in tried if match.worst <= tolerance] or in_usual_layouts(values, wanted)
    return closest(tried, tolerance) or closest(_in_any_layout(values, wanted, tolerance), tolerance)


def _in_any_layout(values: list[Value], wanted: torch.Tensor, tolerance: float) -> Iterator[Match]:
    for value in values:
        own = wanted[value.positions]
        has_room = len(own) >= FEWEST_TOKENS and value.width * value.ranks >= own.shape[1]
        if has_room and holds_columns(value.rows, own, tolerance):
            match = match_of(value, nearest_columns(value.rows, own), wanted)
            yield match
            if match.worst <= tolerance:
                return
