"""Which of a sheet's first rows is its header. Where two readings are plausible, the table carries a doubt."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from numdrift.inputs.cells import as_number, counts_up, is_blank, is_placeholder, key_of
from numdrift.inputs.limits import check_columns
from numdrift.inputs.source import NO_HEADER, Source
from numdrift.inputs.tables.table import Names, Row, Table, column_of, first_rows
from numdrift.records.errors import InputError

TITLE_ROWS = 12  # how far down a header may lie
# Names that hint at a header without saying which column to read.
COMMON_NAME = re.compile(
    r"(u?u?id|no|index|name|type|role|label|class|category|lang|language|source|target|score|rating|date|url|title"
    r"|headline|body|description|abstract|summary|question|answer|response|instruction|context|review|comment|message"
    r"|tweet|post|caption|chunk|paragraph|phrase|utterance|line|doc|document|content|sentence|passage|query|queries"
    r"|anchor|premise|hypothesis|feedback|note|article|data|value|string|text|column|col|field|unnamed:)s?_?\d*"
)
IDENTIFIER = re.compile(r"[A-Za-z]+(_[A-Za-z0-9]+)+|[a-z]+([A-Z][a-z]{2,})+")
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
SENTENCE_MARK = re.compile(r"[?!,;。？！，、؟]|\.$")
NUMBER_SIGNS = ("no.", "nr.")


@dataclass(frozen=True)
class SheetLayout:
    header: Row | None = None
    first_line: int = 1  # of the data
    doubt: str = ""  # what is not clear, where another reading is plausible


def with_header(source: Source, scan: Callable[[], Iterator[Row]], names: Names) -> tuple[Table, SheetLayout]:
    """The table below the header, without empty rows. `scan` gives every row of the sheet."""
    top = _Top(scan, names)
    layout = _stated(source, scan) if source.header else top.layout()
    header = layout.header and ["" if cell is None else str(cell) for cell in layout.header[1]]
    check_columns(source.path, top.width)
    repeated = header if header and sum(map(bool, header)) > 1 else None  # joined files repeat their header

    def body() -> Iterator[Row]:
        for row in scan():
            cells = row[1]
            if row[0] < layout.first_line or all(map(is_blank, cells)):
                continue
            if not (repeated and cells[1:] == repeated[1:] and key_of(cells[0]) == key_of(repeated[0])):
                yield row

    table = Table(source.path, header, body, in_cells=True)
    table.doubt = layout.doubt and f"{layout.doubt}. {source.header_remedy}"
    table.header_is_guessed = not source.header and not any(map(top.is_usual_name, header or []))
    return table, layout


def _stated(source: Source, scan: Callable[[], Iterator[Row]]) -> SheetLayout:
    if source.header == NO_HEADER:
        return SheetLayout()
    line = int(source.header)
    row = next((row for row in scan() if row[0] >= line), None)
    if row is None or all(map(is_blank, row[1])):
        raise InputError(f"`header` is {line}, but that line of {source.path} is empty. Lines are counted from 1.")
    return SheetLayout(row, row[0] + 1)


def _filled(row: Row) -> list[Any]:
    return [cell for cell in row[1] if not is_blank(cell)]


def _is_label(cell: Any) -> bool:
    """Short enough for a column's name, and no sentence."""
    text = str(cell).strip()
    is_sentence = SENTENCE_MARK.search(text) and text.lower() not in NUMBER_SIGNS
    return len(text.encode()) <= 40 and len(text.split()) <= 3 and not is_sentence


class _Top:
    """The first rows of a sheet that are not empty."""

    def __init__(self, scan: Callable[[], Iterator[Row]], names: Names) -> None:
        self.names, self.after_gap = names, set[int]()
        self.rows = first_rows(self._without_gaps(scan()))
        self.width = max((len(cells) for _, cells in self.rows), default=0)
        counts = Counter(len(_filled(row)) for row in self.rows)
        self.has_columns = 2 * counts[1] < len(self.rows) or (2 * counts[1] == len(self.rows) and len(counts) > 1)

    def _without_gaps(self, rows: Iterator[Row]) -> Iterator[Row]:
        gap = False
        for row in rows:
            if is_filled := not all(map(is_blank, row[1])):
                if gap:
                    self.after_gap.add(row[0])
                yield row
            gap = not is_filled

    def layout(self) -> SheetLayout:
        if not self.rows:
            return SheetLayout()
        top = range(min(TITLE_ROWS, len(self.rows)))
        named = [i for i in top if any(map(self.is_known_name, self.rows[i][1])) and not self._is_data(i)]
        index = next((i for i in named if not self._is_title(i)), named[0] if named else None)
        first = next((i for i in top if not self._is_title(i)), 0)
        unknown = self._unknown_header(first)
        if index is None or (self._is_title(index) and unknown and not unknown.doubt):
            return unknown or self._no_header(first, None)
        return self._known_header(index) or unknown or self._no_header(first, index)

    def is_known_name(self, cell: Any) -> bool:
        return isinstance(cell, str) and any(key_of(cell) in group for group in self.names)

    def is_usual_name(self, cell: Any) -> bool:
        return self.is_known_name(cell) or bool(COMMON_NAME.fullmatch(key_of(cell)))

    def _known_header(self, index: int) -> SheetLayout | None:
        """None where the row is no header after all: rows above it, or the same word below it, say so."""
        filled = _filled(self.rows[index])
        is_clear = self._heads_numbers(index) or sum(map(self.is_usual_name, filled)) > 1
        if not is_clear and len(filled) > 1 and self._recurs(index):
            return None
        others = [i for i in range(index) if not self._is_title(i)]
        is_usual = any(key_of(cell) in self.names[0] for cell in filled)
        if not others:
            return self._header(index)
        is_set_apart = self._is_set_apart(index) or all(str(self.rows[i][1][0]).startswith("#") for i in others)
        if not self.has_columns:
            is_asked_for = is_usual and len(self.names[0]) == 1
            looks_named = any(self._looks_named(i) and not self.is_known_name(self.rows[i][1][0]) for i in others)
            is_titled = is_set_apart and not looks_named and (is_usual or len(others) == 1)
            return self._header(index) if is_asked_for or is_titled else None
        if any(map(self._is_data, others)) and not (is_clear and is_set_apart):
            return None
        narrower = all(len(_filled(self.rows[i])) < len(filled) for i in others)
        is_displaced = any(sum(map(self.is_usual_name, self.rows[i][1])) > 1 for i in others) and not narrower
        if (is_clear or (is_set_apart and not any(map(self._looks_named, others)))) and not is_displaced:
            return self._header(index)
        return None

    def _unknown_header(self, first: int) -> SheetLayout | None:
        run = range(first, min(TITLE_ROWS, len(self.rows) - 1))
        above_data = run[: next((n for n, i in enumerate(run) if not self._heads_numbers(i)), len(run))]
        if above_data:  # words above a column of numbers are a header, whatever they say
            index = max(above_data, key=lambda i: (len(_filled(self.rows[i])), self._usual_names(i)))
            is_at_top = index == first or self._is_set_apart(index) or self._usual_names(index) > 1
            return self._header(index, is_sure=is_at_top and all(map(_is_label, _filled(self.rows[index]))))
        if run and self._is_from_pandas(first):
            return self._header(first)
        if run and self._looks_named(first) and not self._is_data(first):
            return self._header(first, is_sure=self._stands_out(first))
        return None

    def _stands_out(self, index: int) -> bool:
        """Whether it names columns in usual words, above rows that are not such words themselves."""
        words = [word for cell in _filled(self.rows[index]) for word in WORD.findall(str(cell))]
        usual = sum(map(self.is_usual_name, words))
        below = self.rows[index + 1 :]
        bare = sum(all(str(cell).isalpha() and _is_label(cell) for cell in _filled(row)) for row in below)
        return self._usual_names(index) > 1 or (usual > 0 and 2 * bare <= len(below))

    def _no_header(self, first: int, lookalike: int | None) -> SheetLayout:
        is_titled = first and (self._is_set_apart(first) or self._is_numeric(0, first - 1))
        start = first if is_titled else 0
        line = self.rows[start][0]
        if lookalike and not self.has_columns:
            return SheetLayout(None, line, f"line {self.rows[lookalike][0]} may be a header below a title, or a text")
        if is_titled and not self._is_numeric(0, first - 1):
            return SheetLayout(None, line, f"what stands above line {line} may be a title, or texts")
        return SheetLayout(None, line, f"line {line} may be a header, or data" if self._may_be_names(start) else "")

    def _may_be_names(self, index: int) -> bool:
        """Names that we do not know, as in another language: a word each, or a few above rows that are longer."""
        cells, below = _filled(self.rows[index]), self.rows[index + 1 :]
        if not below or self._is_data(index) or not all(map(_is_label, cells)):
            return False
        alike = sum(all(map(_is_label, _filled(row))) for row in below)
        return all(len(str(cell).split()) == 1 for cell in cells) or 2 * alike <= len(below)

    def _header(self, index: int, *, is_sure: bool = True) -> SheetLayout:
        line = self.rows[index][0]
        return SheetLayout(self.rows[index], line + 1, "" if is_sure else f"line {line} may be a header, or data")

    def _usual_names(self, index: int) -> int:
        return sum(map(self.is_usual_name, _filled(self.rows[index])))

    def _is_title(self, index: int) -> bool:
        """One cell, on the left, above rows that have several."""
        row = self.rows[index]
        return self.has_columns and len(_filled(row)) == 1 and not is_blank(row[1][0]) and not self._is_data(index)

    def _is_set_apart(self, index: int) -> bool:
        """By an empty line above it, in a file that does not have one above most rows."""
        lines = [line for line, _ in self.rows[index + 1 :]]
        return self.rows[index][0] in self.after_gap and 2 * len(self.after_gap.intersection(lines)) <= len(lines)

    def _is_numeric(self, column: int, below: int) -> bool:
        cells = column_of(self.rows[below + 1 :], column)
        return 2 * sum(as_number(cell) is not None for cell in cells) > len(cells)

    def _above_numbers(self, index: int) -> Iterator[Any]:
        return (cell for column, cell in enumerate(self.rows[index][1]) if self._is_numeric(column, index))

    def _heads_numbers(self, index: int) -> bool:
        words = (cell for cell in self._above_numbers(index) if not is_blank(cell) and as_number(cell) is None)
        return any(not is_placeholder(cell) for cell in words) and not self._continues_count(index)

    def _continues_count(self, index: int) -> bool:
        cells = self.rows[index][1]
        return any(
            as_number(cell) is not None and counts_up(column_of(self.rows[index:], column))
            for column, cell in enumerate(cells)
        )

    def _is_data(self, index: int) -> bool:
        """It has a number where the rows below it do. Columns may be named 0, 1, 2 or by years, though."""
        numbers = [cell for cell in self.rows[index][1] if as_number(cell) is not None]
        if not numbers or self._heads_numbers(index):
            return False
        if self._continues_count(index) or (index == len(self.rows) - 1 and index > 0):
            return True
        return not counts_up(numbers) and any(as_number(cell) is not None for cell in self._above_numbers(index))

    def _is_from_pandas(self, index: int) -> bool:
        """pandas calls unnamed columns 0, 1, 2, and leaves the place above its row numbers empty."""
        cells, filled = self.rows[index][1], _filled(self.rows[index])
        if is_blank(cells[0]) and counts_up(column_of(self.rows[index + 1 :], 0)):
            return True
        is_numbered = [str(cell) for cell in filled] == [str(number) for number in range(len(filled))]
        return is_numbered and not self._continues_count(index)

    def _looks_named(self, index: int) -> bool:
        cells = [str(cell).strip() for cell in _filled(self.rows[index])]
        if any(len(cell) > 40 or len(cell.split()) > 4 or cell[-1] in ".?!" for cell in cells) or self._recurs(index):
            return False
        below = [str(cell).strip() for row in self.rows[index + 1 :] for cell in _filled(row)]
        is_odd_one_out = 2 * sum(bool(IDENTIFIER.fullmatch(cell)) for cell in below) < len(below)
        return self._usual_names(index) > 0 or (is_odd_one_out and any(map(IDENTIFIER.fullmatch, cells)))

    def _recurs(self, index: int) -> bool:
        """Whether one of its cells comes again in its column, as a category's name does."""
        cells = self.rows[index][1]
        others = [row for row in self.rows[index + 1 :] if row[1] != cells]
        return any(cell in column_of(others, column) for column, cell in enumerate(cells))
