"""Vectors in a table: Parquet, or the CSV and plain lines that come out of a database."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.inputs.cells import is_blank, key_of
from numdrift.inputs.formats import Format
from numdrift.inputs.limits import VECTOR_GB, some_of
from numdrift.inputs.placing import marks_of_table, row_order
from numdrift.inputs.source import Source, TextFile
from numdrift.inputs.tables import read_table
from numdrift.inputs.tables.header import TITLE_ROWS
from numdrift.inputs.tables.table import Row, Table, column_of
from numdrift.inputs.vectors.values import (
    OWN_NAMES,
    TEXT_FORM,
    VECTOR_NAMES,
    Vector,
    field_named,
    no_field,
    parsed_vector,
    stack_rows,
)
from numdrift.protocol.inputs import Input
from numdrift.records.errors import ContentError

PSQL_DECORATION = re.compile(r"\s*([-+]+|\(\d+ rows?\))\s*")
NULL = "\\N"  # in PostgreSQL's COPY


def from_table(path: Path, key: str, texts: list[Input] | None) -> tuple[np.ndarray, str]:
    source = Source(path, holds_numbers=True)
    table = None if source.format is Format.PARQUET else _one_a_line(source.text_file())
    table = table or read_table(source, [[key_of(key)] if key else VECTOR_NAMES], VECTOR_GB)
    columns = _columns(table, key)
    order = row_order(marks_of_table(table), texts)
    vectors, stored_as = (_from_cells(table, columns), "text") if table.in_cells else _from_parquet(table, columns)
    return vectors[order] if order else vectors, stored_as


def _one_a_line(file: TextFile) -> Table | None:
    """Lines that are one unquoted vector each, whose commas would pass for a CSV file's."""

    def scan() -> Iterator[Row]:
        lines = enumerate(file.lines(), 1)
        return ((n, [line.strip()]) for n, line in lines if line.strip() and not PSQL_DECORATION.fullmatch(line))

    top = [cells[0] for _, cells in itertools.islice(scan(), TITLE_ROWS)]
    first = next((index for index, line in enumerate(top) if "[" in line or "{" in line), None)
    if first is None or not TEXT_FORM.match(top[first]) or not re.fullmatch(r"[^\]}]*[\]}]", top[first]):
        return None
    header = [top[first - 1]] if first else None
    return Table(file.path, header, lambda: itertools.islice(scan(), first, None), in_cells=True)


def _columns(table: Table, key: str) -> list[int]:
    """The one column of vectors, or the numbered columns of their values."""
    names = [name.strip() for name in table.header or []]
    if key:
        if (name := field_named(key, names)) is None:
            raise no_field(key, names)
        return [names.index(name)]
    found = table.named(OWN_NAMES) or [
        index for index in range(table.width) if any(map(_is_vector, column_of(table.sample, index)))
    ]
    if len(found) == 1:
        return found
    if not found and (numbered := _numbered(names)):
        return numbered
    problem = "several columns may hold the vectors" if found else "no column holds vectors such as [0.1,0.2]"
    if not names:
        raise ValueError(f"{problem}, and it has no header")
    raise ContentError(f"{problem} (found: {some_of([names[i] for i in found] or names)}); name one with `key=NAME`")


def _is_vector(cell: Any) -> bool:
    if isinstance(cell, list):
        return bool(cell) and isinstance(cell[0], float)  # whole numbers are token ids
    return isinstance(cell, str) and bool(TEXT_FORM.match(cell)) and "." in cell


def _numbered(names: list[str]) -> list[int]:
    """The columns called 0, 1, 2 or dim_1, dim_2, dim_3."""
    found = {index: match for index, name in enumerate(names) if (match := re.fullmatch(r"(\D*)(\d{1,6})", name))}
    columns = sorted(found, key=lambda index: int(found[index][2]))
    numbers = [int(found[index][2]) for index in columns]
    is_run = len(numbers) > 1 and numbers[0] < 2 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    return columns if is_run and len({match[1] for match in found.values()}) == 1 else []


def _from_cells(table: Table, columns: list[int]) -> np.ndarray:
    rows: list[Vector] = []
    for number, cells in table.rows(columns):
        try:
            if len(columns) > 1:
                values = [(cell or "nan").replace(",", ".").replace("−", "-") for cell in cells]
                rows.append(np.array(values, np.float64))
            elif is_blank(cells[0]) or cells[0] == NULL:
                raise ValueError("a row has no vector")
            else:
                rows.append(parsed_vector(cells[0]))
        except ValueError as error:
            raise ValueError(f"at {table.place(number)}, {error}") from None
    return stack_rows(rows)


def _from_parquet(table: Any, columns: list[int]) -> tuple[np.ndarray, str]:
    import pyarrow.types

    kind = table.schema.types[columns[0]]
    if pyarrow.types.is_string(kind) or pyarrow.types.is_large_string(kind):
        return _from_cells(table, columns), "text"
    if len(columns) == 1 and "list" not in str(kind).partition("<")[0]:
        raise ContentError(
            f"its column {table.described(columns)} holds {kind}, not lists of numbers; set another `key`"
        )
    table.check_size(columns)
    rows: list[Vector] = []
    for arrays in table.batches(columns):
        if len(columns) > 1:
            rows += list(np.column_stack([array.to_numpy(zero_copy_only=False) for array in arrays]))
        else:
            rows += [None if row is None else _numbers(row) for row in arrays[0].to_numpy(zero_copy_only=False)]
    return stack_rows(rows), ""


def _numbers(row: np.ndarray) -> np.ndarray:
    row = row[0] if row.dtype == object and len(row) == 1 and isinstance(row[0], np.ndarray) else row
    if row.dtype.kind not in "fiu":
        raise ValueError("its lists hold something other than numbers")
    return row
