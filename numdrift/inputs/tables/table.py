"""A table whose rows stay in the file until they are asked for. Its first rows show what each column holds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from numdrift.inputs.cells import Formula, as_number, is_blank, is_missing, is_placeholder, key_of
from numdrift.inputs.limits import some_of
from numdrift.records.errors import InputError
from numdrift.records.sentences import Sentence, say
from numdrift.records.wording import excerpt

FEWEST_SAMPLE_ROWS = 16
SAMPLE_ROWS = 200
SAMPLE_BYTES = 2**20
BYTES_A_CELL = 50
FORMULA_NOTE = say(
    "Cells that start with `=` and hold no result were read as typed. If they are formulas, open the workbook in a"
    " spreadsheet program and save it again."
)

Row = tuple[int, Sequence[Any]]  # line or record number, cells
Names = Sequence[Collection[str]]  # sets of column names that mark a header, the likeliest set first


def first_rows(rows: Iterable[Row]) -> list[Row]:
    sample, size = [], 0
    for row in rows:
        sample.append(row)
        size += sum(BYTES_A_CELL * (len(cell) if isinstance(cell, list) else 1) for cell in row[1])
        size += sum(len(cell) for cell in row[1] if isinstance(cell, str))
        if len(sample) == SAMPLE_ROWS or (size > SAMPLE_BYTES and len(sample) >= FEWEST_SAMPLE_ROWS):
            break
    return sample


def column_of(rows: Iterable[Row], index: int) -> list[Any]:
    """The cells that are filled."""
    return [cells[index] for _, cells in rows if index < len(cells) and not is_blank(cells[index])]


class Table:
    def __init__(
        self,
        path: Path,
        header: list[str] | None,
        scan: Callable[[], Iterator[Row]],
        place: Callable[[int], str] = "line {}".format,
        *,
        in_cells: bool = False,
    ) -> None:
        self.path, self.header, self.scan, self.place = path, header, scan, place
        self.in_cells = in_cells  # as in a spreadsheet, where an empty text cannot be told from none
        self.doubt = ""  # why it is not clear where the rows start, and what to do
        self.header_is_guessed = False  # it has no usual name and the user did not state it, so it may be a text
        self.notes: list[Sentence] = []
        self.warnings: list[Sentence] = []  # the notes that need attention

    def refuse_doubt(self) -> None:
        """For texts. A row too many or too few among scores or vectors shows in their count."""
        if self.doubt:
            raise InputError(f"{self.path}: {self.doubt}.")

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        for number, cells in self.scan():
            yield number, [cells[index] if index < len(cells) else None for index in columns]

    @cached_property
    def sample(self) -> list[Row]:
        return first_rows(self.scan())

    @property
    def is_empty(self) -> bool:
        return not self.sample

    @cached_property
    def width(self) -> int:
        return len(self.header) if self.header else max((len(cells) for _, cells in self.sample), default=0)

    def named(self, names: Collection[str]) -> list[int]:
        return [index for index, name in enumerate(self.header or []) if key_of(name) in names]

    def worded_columns(self) -> list[int]:
        """The columns that hold something other than numbers and lists of numbers."""

        def is_worded(cell: Any) -> bool:
            cell = cell[0] if isinstance(cell, list) and cell and not isinstance(cell[0], str) else cell
            return isinstance(cell, Formula) or (as_number(cell) is None and not is_placeholder(cell))

        return [index for index in range(self.width) if any(map(is_worded, column_of(self.sample, index)))]

    def described(self, columns: Iterable[int]) -> str:
        top = self.header or self.sample[0][1]
        return some_of([f"{i + 1} ({excerpt(str(top[i]), 30) if i < len(top) else 'unnamed'})" for i in columns])

    def refusal(self, number: int, problem: str) -> InputError:
        return InputError(f"{self.path}, {self.place(number)}, {problem}.")

    def text_in(self, number: int, cell: Any, noun: str = "text") -> str:
        if isinstance(cell, str) and (cell or not self.in_cells):
            return cell
        if is_missing(cell) or cell == "":  # a total or a row of units, more often than an empty text
            raise self.refusal(number, f"has no {noun}. Fill it in or remove the row; JSON can hold an empty one")
        if isinstance(cell, list) and any(isinstance(item, dict) and "role" in item for item in cell):
            raise self.refusal(number, "holds chat messages where texts are expected. Keep the two in separate files")
        if isinstance(cell, Formula):
            if cell.result:
                raise self.refusal(
                    number, f"holds a formula that gives {cell.result}. If it is a text, put an apostrophe in front"
                )
            if FORMULA_NOTE not in self.notes:
                self.notes.append(FORMULA_NOTE)
        elif not self.in_cells and not (type(cell) in (int, float) and as_number(cell) is not None):
            raise self.refusal(number, f"has a {type(cell).__name__} for a {noun}. Give it a string")
        return str(cell)
