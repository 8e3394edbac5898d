"""Limits on input, far above real use. Each is checked before the content is kept, so a refusal is quick."""

from __future__ import annotations

import contextlib
import itertools
import zipfile
from collections.abc import Collection, Iterable
from pathlib import Path

from numdrift.records.errors import InputError
from numdrift.records.wording import excerpt

MOST_TEXTS = 1_000_000
MOST_CHARACTERS = 10_000_000  # in one text
MOST_COLUMNS = 20_000
MOST_NAMES_SHOWN = 12
TEXT_GB = 1
VECTOR_GB = 16
PACKED = (".npz", ".xlsx", ".xlsm")


def check_bytes(path: Path, gigabytes: int) -> None:
    """An archive is measured by its unpacked size."""
    size = path.stat().st_size
    if path.suffix.lower() in PACKED:
        # The reader says what is wrong with a damaged one.
        damaged = (zipfile.BadZipFile, NotImplementedError, ValueError, OSError)
        with contextlib.suppress(*damaged), zipfile.ZipFile(path) as archive:
            size = max(size, sum(member.file_size for member in archive.infolist()))
    check_size(path, size, gigabytes)


def check_size(source: object, size: int, gigabytes: int) -> None:
    if size > gigabytes * 2**30:
        raise InputError(
            f"{source} is larger than {gigabytes} GB, unpacked. Take a sample; a few thousand rows are enough."
        )


def check_rows(source: object, rows: int, *, is_all: bool = True) -> None:
    if rows > MOST_TEXTS:
        held = f"{rows:,}" if is_all else "too many"
        raise InputError(f"{source} holds {held} rows, and the limit is {MOST_TEXTS:,}. Take a sample.")


def check_count(source: object, rows: Iterable[object], headings: int = 0) -> None:
    """Counts no further than the limit, and keeps no row."""
    check_rows(source, sum(1 for _ in itertools.islice(rows, headings, headings + MOST_TEXTS + 1)), is_all=False)


def check_columns(source: object, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(f"{source} has more than {MOST_COLUMNS:,} columns. Save one row for each text.")


def some_of(names: Collection[object]) -> str:
    """Names out of a file, for a message that stays short whatever the file holds."""
    shown = ", ".join(excerpt(str(name), 40) for name in itertools.islice(names, MOST_NAMES_SHOWN)) or "none"
    if len(names) > MOST_NAMES_SHOWN:
        return f"{shown} and {len(names) - MOST_NAMES_SHOWN:,} more"
    return shown
