"""CSV, TSV, Excel, Parquet and JSON records as one kind of table."""

from __future__ import annotations

import csv
import io
import itertools
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numdrift.inputs.decoding import read_json_values, read_text, split_lines
from numdrift.inputs.limits import TEXT_GB, check_bytes, check_rows
from numdrift.records.errors import InputError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".parquet", ".pq", *JSON_SUFFIXES)
TITLE_ROWS = 12  # how far down a header may lie
NO_DELIMITER = "\0"

Row = tuple[int, list[Any]]  # line number, cells
Names = Sequence[Collection[str]]  # sets of column names that mark a header, the likeliest set first


@dataclass
class Table:
    header: list[str] | None
    rows: list[Row]

    @property
    def width(self) -> int:
        return max(len(cells) for _, cells in self.rows)

    def column(self, index: int) -> list[Any]:
        return [cells[index] if index < len(cells) else None for _, cells in self.rows]

    def named(self, names: Collection[str]) -> list[int]:
        return [index for index, name in enumerate(self.header or []) if key_of(name) in names]

    def filled_columns(self, *, numeric: bool) -> list[int]:
        cells = {index: [cell for cell in self.column(index) if not is_blank(cell)] for index in range(self.width)}
        return [i for i, filled in cells.items() if filled and all(as_number(c) is not None for c in filled) == numeric]


def key_of(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def as_number(cell: Any) -> float | None:
    try:
        return float(cell.replace(",", ".").replace("−", "-") if isinstance(cell, str) else cell)
    except (TypeError, ValueError):
        return None


def read_table(path: Path, names: Names) -> Table:
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES:
        table = _from_json(read_json_values(path), names)
    elif suffix in (".parquet", ".pq"):
        table = _from_parquet(path)
    elif suffix in (".xlsx", ".xlsm"):
        table = _from_workbook(path, names)
    else:
        table = _from_delimited(path, names)
    if not table.rows:
        raise InputError(f"{path} holds no rows. Add some, or check that it is the right file.")
    return table


def _from_json(values: list[Any], names: Names) -> Table:
    if len(values) == 1 and isinstance(values[0], dict):
        lists = {key: value for key, value in values[0].items() if isinstance(value, list)}
        nested = [value for value in lists.values() if value and isinstance(value[0], dict)]
        has_text = any(key_of(key) in group for key in values[0] for group in names)
        if len(nested) == 1 and not has_text:
            values = nested
        elif len(lists) > 1:
            values = [dict(zip(lists, cells)) for cells in itertools.zip_longest(*lists.values())]
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    if not any(isinstance(value, dict) for value in values):
        return Table(None, [(n, v if isinstance(v, list) else [v]) for n, v in enumerate(values, 1)])
    records = [{key_of(k): cell for k, cell in v.items()} if isinstance(v, dict) else {"text": v} for v in values]
    header = list(dict.fromkeys(key for record in records for key in record))
    return Table(header, [(n, [record.get(key) for key in header]) for n, record in enumerate(records, 1)])


def _from_parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        stated = pyarrow.parquet.read_metadata(path)
        check_rows(path, stated.num_rows)
        check_bytes(path, TEXT_GB, sum(stated.row_group(n).total_byte_size for n in range(stated.num_row_groups)))
        table = pyarrow.parquet.read_table(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Export it again.") from None
    rows = enumerate(zip(*(column.to_pylist() for column in table.columns)), 1)
    return Table(table.column_names, [(n, list(cells)) for n, cells in rows if any(c is not None for c in cells)])


def _from_workbook(path: Path, names: Names) -> Table:
    import openpyxl
    from openpyxl.utils.escape import unescape

    tables = {}
    try:
        workbook = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        for sheet in (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # some writers state a wrong size
            rows = [[unescape(c) if isinstance(c, str) else c for c in row] for row in sheet.values]
            tables[sheet.title] = _with_header(list(enumerate(rows, 1)), names)
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError, OSError) as error:
        raise InputError(f"{path} is not a whole .xlsx workbook ({error}). Save it again as .xlsx or CSV.") from None
    filled = {title: table for title, table in tables.items() if table.rows}
    headed = ({title: table for title, table in filled.items() if table.named(group)} for group in names)
    fitting = next(filter(None, headed), filled)
    if len(fitting) > 1:
        raise InputError(f"{path} has several sheets that fit: {', '.join(fitting)}. Save the one you mean by itself.")
    return next(iter(fitting.values()), Table(None, []))


def _from_delimited(path: Path, names: Names) -> Table:
    text = read_text(path)
    if not re.search(r"(?<!\r)\n", text):
        text = "\n".join(split_lines(text))  # every line end was converted, those inside cells too
    usual = "\t" if path.suffix.lower() in (".tsv", ".tab") else ","
    delimiters = [usual, *(other for other in (";", "\t", ",", "|") if other != usual), NO_DELIMITER]
    if hint := re.match(r'"?sep=(.)"?\r?\n', text):
        delimiters, text = [hint[1]], "\n" + text[hint.end() :]
    tables: dict[str, Table] = {}
    problems = []
    for delimiter in delimiters:
        try:
            tables[delimiter] = _with_header(_parse(text, delimiter), names)
        except csv.Error as error:
            problems.append(error)
    if not tables:
        raise InputError(f"{path} is not valid CSV: {problems[0]}. Quote that cell, or save plain lines as .txt.")
    delimiter = max(tables, key=lambda d: _plausibility(tables[d], d, names))
    table = tables[delimiter]
    if table.header and len(table.header) > 1 and all(name.startswith(" ") for name in table.header[1:]):
        table = _with_header(_parse(text, delimiter, spaced=True), names)  # the space belongs to the separator
    if problems and delimiter == NO_DELIMITER and not table.header and usual not in tables:
        raise InputError(f"{path} is not valid CSV: {problems[0]}. Quote that cell, or save plain lines as .txt.")
    for line, cells in table.rows:
        if table.header and not all(map(is_blank, cells[len(table.header) :])):
            raise InputError(
                f"{path}, line {line}, has more cells than the header. Quote text that holds {delimiter!r}."
            )
    return table


def _parse(text: str, delimiter: str, spaced: bool = False) -> list[Row]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    try:
        return [(reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        if delimiter == "\t" and "\t" in text:  # many TSV writers do not quote
            return [(number, line.split("\t")) for number, line in enumerate(split_lines(text), 1)]
        raise csv.Error(f"a quote is unbalanced near line {reader.line_num}") from error


def _plausibility(table: Table, delimiter: str, names: Names) -> tuple[bool, bool, bool, bool]:
    """The right delimiter finds a known header and gives every row the same number of cells."""
    widths = {len(cells) for _, cells in table.rows}
    known = any(table.named(group) for group in names)
    several = len(table.header) > 1 if known and table.header else len(widths) == 1 and widths != {1}
    return known, several, len(widths) == 1, delimiter == NO_DELIMITER


def _with_header(rows: list[Row], names: Names) -> Table:
    """Drop empty rows, and find the header below any title."""
    rows = [(line, cells) for line, cells in rows if not all(map(is_blank, cells))]
    filled = [sum(not is_blank(cell) for cell in cells) for _, cells in rows]
    several_columns = bool(rows) and Counter(filled).most_common(1)[0][0] > 1

    def below(index: int) -> Table:
        return Table(["" if cell is None else str(cell) for cell in rows[index][1]], rows[index + 1 :])

    for group in names:
        matches = [i for i, (_, cells) in enumerate(rows[:TITLE_ROWS]) if any(key_of(c) in group for c in cells)]
        if matches:
            return below(next((i for i in matches if filled[i] > 1 or not several_columns), matches[0]))
    if not several_columns:
        return Table(None, rows)
    first = next(index for index, number in enumerate(filled) if number > 1)
    body = below(first)
    numeric = body.filled_columns(numeric=True) if body.rows else []
    # Words above a column of numbers are a header, whatever they say.
    if body.header and any(i < len(body.header) and as_number(body.header[i]) is None for i in numeric):
        return body
    return Table(None, rows[first:] if numeric else rows)
