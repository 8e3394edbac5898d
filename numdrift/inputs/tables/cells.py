"""What one cell means."""

from __future__ import annotations

import ast
import json
import math
import re
from dataclasses import dataclass
from typing import Any

LONGEST_NAME = 200
PLACEHOLDERS = ("n/a", "#n/a", "na", "nan", "null", "none", "_", "?")  # as `key_of` spells them
STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
PRINTED_STRINGS = re.compile(rf"\[\s*(?:(?:{STRING})[\s,]*)*+\]")
PRINTED_MESSAGES = re.compile(r"""\[\s*\{\s*['"](role|content)['"]\s*:""")


@dataclass(frozen=True)
class Formula:
    """A workbook's cell that starts with `=`, and has no result that can stand for it."""

    typed: str
    result: Any  # None or 0 where the program that wrote it computes nothing, or an error such as #NAME?

    def __str__(self) -> str:
        return self.typed


def key_of(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(name)[:LONGEST_NAME].lstrip("\ufeff").strip().casefold())


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and (not cell or cell.isspace()))


def as_number(cell: Any) -> float | None:
    """None for anything but a finite number."""
    cell = cell.result if isinstance(cell, Formula) else cell
    try:
        number = float(cell.replace(",", ".").replace("−", "-") if isinstance(cell, str) else cell)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def is_missing(cell: Any) -> bool:
    """pandas writes NaN for a value that is not there."""
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def is_placeholder(cell: Any) -> bool:
    """What people type for a number that they lack."""
    return key_of(cell) in PLACEHOLDERS


def counts_up(cells: list[Any]) -> bool:
    """Whether the cells are whole numbers, each one above the last, as row numbers are."""
    numbers = [as_number(cell) for cell in cells]
    first = numbers[0] if len(numbers) > 1 else None
    return first is not None and first.is_integer() and numbers == [first + step for step in range(len(numbers))]


def printed_list(cell: Any) -> list[Any] | None:
    """The strings of a list as JSON, Python or NumPy prints it, which is how pandas saves one in a cell."""
    if not isinstance(cell, str) or not cell.startswith("["):
        return None
    if PRINTED_MESSAGES.match(cell):
        return [{"role": ""}]  # enough to refuse it
    if not PRINTED_STRINGS.fullmatch(cell):
        return None
    try:
        return [_unquoted(string) for string in re.findall(STRING, cell)]
    except (SyntaxError, ValueError):
        return None


def _unquoted(string: str) -> str:
    try:
        return str(json.loads(string))
    except ValueError:
        return str(ast.literal_eval(string))
