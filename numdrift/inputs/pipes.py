"""Input that is read from a copy: a gzipped file, or a pipe as in `--texts <(command)`, whose name gives no format."""

from __future__ import annotations

import contextlib
import gzip
import hashlib
import os
import re
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from numdrift.inputs.formats import GZIP, Format, is_gzipped, suffix_by_content
from numdrift.inputs.json_stream import Cursor
from numdrift.inputs.limits import TEXT_GB, check_size
from numdrift.inputs.source import Source, TextFile, existing_file
from numdrift.inputs.tables.delimited import NO_DELIMITER, likeliest_dialect
from numdrift.inputs.tables.header import with_header
from numdrift.inputs.tables.table import Names
from numdrift.records.errors import InputError
from numdrift.records.files import user_path

OWN_DESCRIPTOR = re.compile(r"/dev/stdin|/(dev|proc/self)/fd/\d+")


def is_pipe(path: str | os.PathLike[str]) -> bool:
    """Standard input counts as a pipe even if it is a file, since a notebook's kernel cannot read it."""
    try:
        mode = user_path(path).stat().st_mode
    except (OSError, ValueError):
        return False
    return stat.S_ISFIFO(mode) or (stat.S_ISREG(mode) and bool(OWN_DESCRIPTOR.fullmatch(os.fspath(path))))


def keep_copy(pipe: str | os.PathLike[str], folder: Path, names: Names, gigabytes: int = TEXT_GB) -> Path:
    """A file named after its content and format. `names` are those that the columns of a table would have."""
    draft, checksum, source = folder / f".{os.getpid()}.part", hashlib.sha256(), user_path(pipe)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with source.open("rb") as given, draft.open("wb") as file:
            is_packed = bool(re.match(GZIP, given.peek(2)))
            stream = gzip.GzipFile(fileobj=given) if is_packed else given
            while block := stream.read(2**20):
                file.write(block)
                checksum.update(block)
                check_size(pipe, file.tell(), gigabytes)
        if not (draft.stat().st_size or is_packed):
            raise InputError(f"Nothing came through the pipe {pipe}. Check that the command that feeds it works.")
        named = Path(re.sub(r"(?i)\.gz(ip)?$", "", source.name))
        is_told = named.suffix and not (is_packed and Format.of(named) is Format.LINES and named.suffix != ".txt")
        suffix = named.suffix if is_told else _suffix(draft, names)
        return draft.replace(folder / f"piped-{checksum.hexdigest()[:8]}{suffix}")
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{pipe} is a damaged gzip file. Copy or pack it again.") from None
    except OSError as error:
        raise InputError(f"Cannot copy {pipe} to {folder}: {error.strerror}. Save it as a file.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def as_file(path: str | os.PathLike[str], holding: str, names: Names, gigabytes: int = TEXT_GB) -> Iterator[Path]:
    if not (is_pipe(path) or is_gzipped(file := existing_file(path, holding))):
        yield file
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = keep_copy(path, Path(folder), names, gigabytes)
        try:
            yield copy
        except InputError as error:
            raise InputError(str(error).replace(str(copy), f"{os.fspath(path)} (read as {copy.suffix})")) from None


def _suffix(path: Path, names: Names) -> str:
    if suffix := suffix_by_content(path):
        return suffix
    with path.open("rb") as stream:
        is_zip = stream.read(4) == b"PK\x03\x04"
    if is_zip:
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return ".npz" if all(name.endswith(".npy") for name in archive.namelist()) else ".xlsx"
        return ".xlsx"
    with contextlib.suppress(InputError):  # the reader of plain lines says what is wrong
        file = TextFile(path, numbers=True)  # the format shows without the letters
        return ".json" if _is_json(file) else _table_suffix(file, names)
    return ".txt"


def _is_json(file: TextFile) -> bool:
    """Damaged JSON counts too, or its lines would pass for texts."""
    start = next(file.pieces(), "").lstrip("\ufeff \t\r\n")
    if re.match(r'\{\s*"|\[\s*["{\[]|\[\s*-?\d[\d.eE+-]*\s*,', start):
        return True
    cursor = Cursor(file)
    with contextlib.suppress(InputError):
        return all(c == '"' and isinstance(cursor.value(), str) for c in iter(cursor.peek, ""))
    return False


def _table_suffix(file: TextFile, names: Names) -> str:
    source = Source(file.path)
    dialect = likeliest_dialect(source, file, names)
    table, _ = with_header(source, dialect.rows, names)
    if dialect.delimiter == NO_DELIMITER:
        return ".csv" if table.header else ".txt"
    if dialect.delimiter == "\t":
        return ".tsv"
    is_prose = all(str(cell).startswith(" ") for _, cells in table.sample for cell in cells[1:])
    return ".txt" if is_prose and not table.header else ".csv"
