"""Unpack a zip that may come from anyone."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path
from typing import IO

from numdrift.records.errors import InputError
from numdrift.records.files import inside, write_atomically

MOST_BYTES, MOST_FILES = 2**32, 10_000


def unpack(source: Path | IO[bytes], folder: Path, suffixes: tuple[str, ...] = ("",)) -> None:
    """Only plain files are written, and only inside `folder`."""
    name = source if isinstance(source, Path) else "The zip"
    try:
        with zipfile.ZipFile(source) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            if len(members) > MOST_FILES or sum(member.file_size for member in members) > MOST_BYTES:
                raise InputError(
                    f"{name} holds more than {MOST_FILES:,} files or {MOST_BYTES // 2**30} GB, so it is not a numdrift"
                    " report. Ask for it again."
                )
            targets = [inside(folder, member.filename) for member in members]
            for member, target in zip(members, targets):
                if member.filename.endswith(suffixes):
                    write_atomically(target, archive.read(member))
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError, RuntimeError) as error:
        raise InputError(f"{name} is not a whole zip ({error}). Download it again.") from None
