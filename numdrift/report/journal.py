"""A folder's lock, which files in it are numdrift's, and what an unfinished run in it has done."""

from __future__ import annotations

import contextlib
import itertools
import json
import sys
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from numdrift.records.errors import InputError
from numdrift.records.files import write_json
from numdrift.records.results import is_result


class Journal:
    """Its file exists only while the work is unfinished, so a finished run is never resumed."""

    def __init__(self, folder: Path, work: str) -> None:
        self.path, self.work = folder / ".numdrift-unfinished.json", work
        self.lock = FileLock(folder / ".numdrift.lock")
        self.done: list[str] = []
        self.how_to_start_afresh = f"To start afresh, delete {self.path}."

    def __enter__(self) -> Self:
        try:
            self.lock.acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"Another run is writing to {self.path.parent}. Wait for it, or choose another `out`."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path.parent}: {error.strerror}. Choose another `out`.") from None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            earlier = json.loads(self.path.read_bytes())
            self.done = list(earlier["done"]) if earlier["work"] == self.work else []
        return self

    def __exit__(self, *_: Any) -> None:
        self.lock.release()

    def note_done(self, name: str) -> None:
        self.done.append(name)
        write_json(self.path, {"work": self.work, "done": self.done})

    def finish(self) -> None:
        self.path.unlink(missing_ok=True)


def claim_files(folder: Path, names: list[str]) -> None:
    """Rename any file of these names that numdrift has not written, so that it is not overwritten."""
    record, ours = folder / ".numdrift-files.json", list[str]()
    with contextlib.suppress(OSError, ValueError, TypeError):
        ours = list(json.loads(record.read_bytes()))
    for path in (folder / name for name in names if name not in ours):
        if path.is_file() and not is_result(path):
            others = (path.with_stem(f"{path.stem}.yours{number or ''}") for number in itertools.count())
            kept = path.rename(next(other for other in others if not other.exists()))
            print(f"{path} was in the report's way, and is now {kept.name}.", file=sys.stderr)
    write_json(record, [*ours, *(name for name in names if name not in ours)])
