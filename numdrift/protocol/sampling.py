"""A top-k/top-p request with its memory layout, and the result of running it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from numdrift.protocol.channel import Message

LAYOUTS = ("contiguous", "padded rows", "storage offset", "column stride", "transposed")
GUARD = 16  # spare cells after every matrix, which catch stray writes


class Geometry(NamedTuple):
    """Of a matrix in its storage, in cells."""

    offset: int
    row_stride: int
    column_stride: int


@dataclass(frozen=True, eq=False)
class FilterCase:
    logits: np.ndarray  # (rows, vocabulary) in float32, with the temperature applied
    k: list[int] | None = None  # by row; the vocabulary's size turns it off
    p: list[float] | None = None
    layout: str = "contiguous"
    kind: str = ""  # of logits
    temperature: float = 1.0
    padding: int = 8
    sentinel: float | None = None  # fills the cells outside the matrix; None: far above every logit

    @property
    def rows(self) -> int:
        return self.logits.shape[0]

    @property
    def vocabulary(self) -> int:
        return self.logits.shape[1]

    @property
    def geometry(self) -> Geometry:
        width = self.vocabulary
        return {
            "contiguous": Geometry(0, width, 1),
            "padded rows": Geometry(0, width + self.padding, 1),
            "storage offset": Geometry(self.padding + 1, width, 1),  # odd, so that no row is aligned
            "column stride": Geometry(0, 2 * width, 2),
            "transposed": Geometry(0, 1, self.rows),
        }[self.layout]

    def addresses(self) -> np.ndarray:
        offset, row_stride, column_stride = self.geometry
        return offset + row_stride * np.arange(self.rows)[:, None] + column_stride * np.arange(self.vocabulary)

    def own_cells(self, cells: int) -> np.ndarray:
        """(rows, cells): where in the storage each row lies."""
        own = np.zeros((self.rows, cells), bool)
        np.put_along_axis(own, self.addresses(), True, 1)
        return own

    def storage(self) -> np.ndarray:
        addresses = self.addresses()
        sentinel = self.logits.max() + 30 if self.sentinel is None else self.sentinel
        cells = np.full(addresses.max() + 1 + self.padding + GUARD, sentinel, np.float32)
        cells[addresses] = self.logits
        return cells

    def settings_of(self, row: int) -> tuple[int | None, float | None]:
        """The row's k and p as a path sees them, or None for one that filters nothing."""
        k = self.k[row] if self.k and self.k[row] < self.vocabulary else None
        p = float(np.float32(self.p[row])) if self.p and self.p[row] < 1 else None
        return k, p

    def part(self, rows: list[int], columns: slice | np.ndarray = slice(None)) -> FilterCase:
        logits = self.logits[rows][:, columns]
        k = self.k and [min(self.k[row], logits.shape[1]) for row in rows]
        return replace(self, logits=logits, k=k, p=self.p and [self.p[row] for row in rows])

    def fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "logits"}


@dataclass
class FilterOutcome:
    kept: np.ndarray | None = None  # (rows, vocabulary); None where the path raised or returns only tokens
    draws: np.ndarray | None = None  # (draws, rows) token ids
    error: str = ""
    altered_rows: list[int] = field(default_factory=list)  # hold a value that is neither kept nor masked
    stray_writes: int = 0  # cells outside the matrix that changed
    nan_rows: list[int] = field(default_factory=list)  # their logprobs are NaN
    json_error: str = ""  # from encoding the logprobs as a server does

    def to_message(self) -> Message:
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return Message({name: value for name, value in vars(self).items() if name not in arrays}, arrays)

    @classmethod
    def from_message(cls, message: Message) -> FilterOutcome:
        return cls(**{**message.body, **message.arrays})
