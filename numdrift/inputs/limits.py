"""Limits on input, far above real use. Each is checked before the content is read, so a refusal is quick."""

from __future__ import annotations

import contextlib
import zipfile
from pathlib import Path

from numdrift.records.errors import InputError

MOST_TEXTS, MOST_CHARACTERS = 1_000_000, 10_000_000
TEXT_GB, VECTOR_GB = 1, 16
PACKED = (".npz", ".xlsx", ".xlsm")


def check_bytes(path: Path, gigabytes: int, size: int | None = None) -> None:
    """An archive counts as unpacked. `size` is what a file says of itself, where that is another matter."""
    size = max(size or 0, path.stat().st_size)
    if path.suffix.lower() in PACKED:
        # The reader says what is wrong with a damaged one.
        damaged = (zipfile.BadZipFile, NotImplementedError, ValueError, OSError)
        with contextlib.suppress(*damaged), zipfile.ZipFile(path) as archive:
            size = max(size, sum(member.file_size for member in archive.infolist()))
    if size > gigabytes * 2**30:
        raise InputError(f"{path} is larger than {gigabytes} GB. A sample of a few thousand rows shows the same.")


def check_rows(source: object, rows: int) -> None:
    if rows > MOST_TEXTS:
        raise InputError(f"{source} holds {rows:,} rows, and the limit is {MOST_TEXTS:,}. Take a sample.")
