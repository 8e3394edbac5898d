"""Excel workbooks: the one visible sheet that fits."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.cell import ERROR_CODES
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.formula import ArrayFormula

from numdrift.inputs.cells import Formula
from numdrift.inputs.limits import check_rows, some_of
from numdrift.inputs.source import Source
from numdrift.inputs.tables.header import TITLE_ROWS, with_header
from numdrift.inputs.tables.table import Names, Row, Table
from numdrift.records.errors import InputError
from numdrift.records.wording import excerpt

FILLED_ROW_END = b"</c></row>"
MERGED_RANGE = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, SyntaxError, TypeError, ValueError, OSError)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(
            f"{path} is damaged or not an .xlsx workbook ({excerpt(str(error), 200)}). Save it again as .xlsx or CSV."
        ) from None


def read_workbook(source: Source, names: Names) -> Table:
    path, tables, problems = source.path, {}, []
    with _blaming(path):
        _check_length(path)
        for sheet in _opened(path, results=False).worksheets:
            if sheet.sheet_state == "visible":
                try:
                    table, layout = with_header(source, functools.partial(_rows, path, sheet), names)
                    table.scan = functools.partial(_filled_down, table.scan, _merged(sheet, layout.first_line))
                    tables[sheet.title] = table
                except InputError as error:  # another sheet may still fit
                    problems.append(error)
    filled = {title: table for title, table in tables.items() if not table.is_empty}
    headed = ({title: table for title, table in filled.items() if table.named(group)} for group in names)
    fitting = next(filter(None, headed), {} if problems and not source.header else filled)
    if len(fitting) > 1:
        raise InputError(f"{path} has several sheets that fit: {some_of(fitting)}. Save the one you mean by itself.")
    if problems and not fitting:
        raise problems[0]
    return next(iter(fitting.values()), Table(path, None, lambda: iter([])))


def _check_length(path: Path) -> None:
    """Counts filled rows in the raw XML: parsing a million takes a minute, and the stated size includes empty ones."""
    with zipfile.ZipFile(path) as archive:
        for name in (name for name in archive.namelist() if "worksheets/" in name):
            with archive.open(name) as member:
                rows = sum(block.count(FILLED_ROW_END) for block in iter(functools.partial(member.read, 2**20), b""))
            check_rows(path, rows - TITLE_ROWS, is_all=False)


def _opened(path: Path, *, results: bool) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles, which are not read
        return openpyxl.load_workbook(path, read_only=True, data_only=results)


def _values(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some writers state a wrong size
    return sheet.values


def _rows(path: Path, sheet: Any) -> Iterator[Row]:
    results, passed = None, 0  # openpyxl gives formulas or their results, so those take a second reading
    with _blaming(path):
        for number, cells in enumerate(_values(sheet), 1):
            typed = [cell.text if isinstance(cell, ArrayFormula) else cell for cell in cells]
            if any(isinstance(cell, str) and cell.startswith("=") for cell in typed):
                results = results or _values(_opened(path, results=True)[sheet.title])
                computed, passed = next(itertools.islice(results, number - passed - 1, None)), number
                typed = list(map(_meant, typed, computed))
            yield number, [unescape(cell) if isinstance(cell, str) else cell for cell in typed]


def _merged(sheet: Any, first_line: int) -> dict[tuple[int, int], int]:
    """The last line of each merged cell, by its first line and column. In read-only mode openpyxl does not tell."""
    ends, tail = {}, b""
    with sheet._get_source() as xml:
        for block in iter(functools.partial(xml.read, 2**16), b""):
            for cells in MERGED_RANGE.findall(tail + block):
                column, top, _, bottom = range_boundaries(cells.decode())
                if first_line <= top < bottom:
                    ends[top, column - 1] = bottom
            tail = block[-64:]
    return ends


def _filled_down(scan: Callable[[], Iterator[Row]], ends: dict[tuple[int, int], int]) -> Iterator[Row]:
    """A merged cell stands for all its rows, and is stored only in the first."""
    reaching: dict[int, tuple[int, Any]] = {}  # by column, the last line and the value
    for line, stored in scan():
        cells = list(stored)
        reaching = {column: merged for column, merged in reaching.items() if line <= merged[0]}
        reaching |= {column: (ends[line, column], cell) for column, cell in enumerate(cells) if (line, column) in ends}
        for column, (_, value) in reaching.items():
            cells += [None] * (column + 1 - len(cells))
            cells[column] = value
        yield line, cells


def _meant(typed: Any, result: Any) -> Any:
    """pandas saves any text that starts with `=` as a formula, with no result or with 0."""
    if isinstance(typed, str) and typed != result and (result in (None, 0) or result in ERROR_CODES):
        return Formula(unescape(typed), result)
    return result
