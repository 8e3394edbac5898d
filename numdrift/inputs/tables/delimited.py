"""CSV and TSV: which character separates the cells, and whether quotes are special."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from numdrift.inputs.cells import as_number, is_blank
from numdrift.inputs.limits import MOST_CHARACTERS, MOST_TEXTS, check_count
from numdrift.inputs.source import Source, TextFile
from numdrift.inputs.tables.header import with_header
from numdrift.inputs.tables.table import Names, Row, Table, column_of
from numdrift.records.errors import InputError
from numdrift.records.sentences import say

NO_DELIMITER = "\0"
QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')


class UnbalancedQuoteError(InputError):
    pass


@dataclass(frozen=True)
class Dialect:
    file: TextFile
    delimiter: str
    is_quoted: bool = True
    is_spaced: bool = False  # a space after the delimiter belongs to it
    skipped: int = 0  # lines at the top

    def rows(self) -> Iterator[Row]:
        csv.field_size_limit(max(MOST_CHARACTERS, csv.field_size_limit()))
        reader = csv.reader(
            itertools.islice(self.file.lines(), self.skipped, None),
            delimiter=self.delimiter,
            strict=True,
            skipinitialspace=self.is_spaced,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
        )
        line = first = self.skipped + 1
        try:
            for cells in reader:
                yield line, cells
                line = first + reader.line_num
        except csv.Error as error:
            problem = "a quote is unbalanced"
            if "field limit" in str(error):  # csv has one type for all its errors
                problem = f"a cell has more than {MOST_CHARACTERS:,} characters, or {problem}"
            raise UnbalancedQuoteError(
                f"{self.file.path} is not valid CSV: {problem} near line {line}. Quote that"
                " cell, or save plain lines as .txt."
            ) from None


class Plausibility(NamedTuple):
    """What speaks for a dialect, the weightiest first."""

    is_known: bool  # it finds a clear header
    has_columns: bool
    has_numbers: bool
    is_even: bool  # all rows have as many cells
    is_likelier: bool
    is_one_column: bool
    is_quoted: bool


def read_delimited(source: Source, names: Names) -> Table:
    file = source.text_file()
    dialect = likeliest_dialect(source, file, names)
    table, layout = with_header(source, dialect.rows, names)
    if file.most_lines > MOST_TEXTS:
        check_count(source.path, (1 for line, cells in dialect.rows() if line >= layout.first_line and any(cells)))
    is_one_tab_column = dialect.delimiter == NO_DELIMITER and source.suffix in (".tsv", ".tab")
    if dialect.is_quoted and (dialect.delimiter == "\t" or is_one_tab_column):
        dialect = replace(dialect, is_quoted=_quotes_count(dialect, source, layout.header[0] if layout.header else 1))
    if table.header and len(table.header) > 1 and all(name.startswith(" ") for name in table.header[1:]):
        dialect = replace(dialect, is_spaced=True)
    table, layout = with_header(source, dialect.rows, names)
    width = len(table.header) if table.header else _usual_width(table.sample)
    unchecked = table.scan

    def checked() -> Iterator[Row]:
        for line, cells in unchecked():
            if len(cells) > width and not all(map(is_blank, cells[width:])):
                others = "the header" if table.header else "the other lines"
                raise table.refusal(line, f"has more cells than {others}. Quote text that holds {dialect.delimiter!r}")
            yield line, cells

    table.scan = checked
    return table


def likeliest_dialect(source: Source, file: TextFile, names: Names) -> Dialect:
    if hint := re.fullmatch(r'"?sep=([^"\r\n])"?\r?\n', next(file.lines(), "")):
        return Dialect(file, hint[1], skipped=1)
    usual = "\t" if source.suffix in (".tsv", ".tab") else ","
    ranks: dict[Dialect, Plausibility] = {}
    problems: dict[str, InputError] = {}
    for delimiter in dict.fromkeys([usual, ";", "\t", ",", "|", NO_DELIMITER]):
        dialects = [Dialect(file, delimiter)]
        if delimiter == "\t" or (delimiter == NO_DELIMITER and usual == "\t"):  # many TSV writers never quote
            dialects.append(Dialect(file, delimiter, is_quoted=False))
        for dialect in dialects:
            try:
                rank = _plausibility(source, dialect, names, usual)
            except UnbalancedQuoteError as error:
                problems[delimiter] = error
                continue
            if dialect.is_quoted or usual == "\t" or rank.has_columns:
                ranks[dialect] = rank
    best = max(ranks, key=ranks.__getitem__, default=None)
    if best is None or (usual in problems and usual != "\t" and not (ranks[best].is_known or ranks[best].has_columns)):
        raise problems[usual]
    return best


def _usual_width(rows: list[Row]) -> int:
    return Counter(len(cells) for _, cells in rows).most_common(1)[0][0] if rows else 0


def _are_numbers(cells: list[object]) -> bool:
    return bool(cells) and all(as_number(cell) is not None for cell in cells)


def _plausibility(source: Source, dialect: Dialect, names: Names, usual: str) -> Plausibility:
    """The right delimiter finds a known header, and gives every row the same number of cells."""
    table, layout = with_header(source, dialect.rows, names)
    rows = table.sample
    widths, width = {len(cells) for _, cells in rows}, _usual_width(rows)
    is_clear = len(table.header or []) > 1 and not layout.doubt and not source.header
    is_known = is_clear or any(table.named(group) for group in names)
    # Without a header, the digits after the comma of "It costs 1,000" must not pass for a column.
    counted = width if table.header or len(widths) == 1 else 1
    columns = (column_of(rows, index) for index in range(counted))
    has_numbers = 1 < width <= table.width and any(map(_are_numbers, columns))
    if is_known and table.header:
        has_columns = len(table.header) > 1
    else:
        has_columns = width > 1 and (len(widths) == 1 or has_numbers)
    # A comma is also the decimal mark, and common in prose.
    is_likelier = has_columns and (dialect.delimiter == usual != "," or (has_numbers and dialect.delimiter != ","))
    is_even = len(widths) == 1
    return Plausibility(
        is_known,
        has_columns,
        has_numbers,
        is_even,
        is_likelier,
        dialect.delimiter == NO_DELIMITER,
        dialect.is_quoted,
    )


def _quotes_count(dialect: Dialect, source: Source, header_line: int) -> bool:
    """Whether the program that wrote a TSV file quoted its cells. If it did not, a lone quote would swallow rows."""
    if not any('"' in piece for piece in dialect.file.pieces()):
        return True
    lines = itertools.islice(dialect.file.lines(), dialect.skipped, None)
    width, needed, stray, merged, needless = 0, False, False, 0, 0
    try:
        for number, cells in dialect.rows():
            breaks = sum(len(re.findall(r"\r\n|\r|\n", cell)) for cell in cells)
            typed = [line.rstrip("\r\n").split("\t") for line in itertools.islice(lines, 1 + breaks)]
            are_whole_rows = all(len(parts) >= max(width, min(len(cells), 2)) for parts in typed if parts != [""])
            width = max(width, min(len(cells), 2) if breaks else len(cells))
            if breaks and are_whole_rows and (len(cells) <= len(typed[0]) or len(typed[0]) == width > 2):
                merged = merged or number
                needed |= len(cells) == 1 and '"' in cells[0]
            elif breaks or any("\t" in cell for cell in cells):
                needed = True
            elif typed:
                quoting = [part for part in typed[0] if '"' in part]
                stray |= not all(map(QUOTED_CELL.fullmatch, quoting))
                if not needless and any(not re.search('[",]', part[1:-1]) for part in quoting):
                    needless = number
                needed |= len(cells) == 1 and any('""' in part[1:-1] for part in quoting if part[0] == '"')
    except UnbalancedQuoteError:
        return False
    if needed:
        return True
    if merged and width <= 1 and not stray:
        raise InputError(
            f"{source.path}, line {merged}, opens a quote that closes on a later line. If that is one text, rename the"
            " file to .csv; if each line is a text, to .txt."
        )
    if merged:
        source.notes.append(
            say("Quotes were read as part of the texts, or the one on line {} would join rows.", merged)
        )
    elif needless > header_line and not stray and not source.holds_numbers:
        raise InputError(
            f"{source.path}, line {needless}, has quotes around a whole cell, which may or may not belong to the text."
            " Save the file as CSV with commas, or as JSON Lines."
        )
    return not (merged or stray)
