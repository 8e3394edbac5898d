"""Whether the files and folders that parameters name are still the same, so that earlier work may be kept."""

from __future__ import annotations

import contextlib
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numdrift.inputs.parameters import listed
from numdrift.records.files import digest, user_path
from numdrift.records.spec import parse_spec

FOLDER_KEYS = (
    "model",
    "tokenizer",
    "texts",
    "pairs",
    "path",
    "results",
    "adapter",
    "try_checkpoints",
)  # a prompt of "/" names no folder


def fingerprint(parameters: dict[str, Any]) -> str:
    """Changes with any value, and whenever a named file, or one in a named folder, is written or replaced."""
    stamps = []
    for key, name in _strings("", parameters):
        with contextlib.suppress(OSError, ValueError):  # most values are not files
            stamps += _stamps(user_path(name), key in FOLDER_KEYS) if name and key != "out" else []
    return digest(parameters, stamps)


def _strings(key: str, value: Any) -> Iterator[tuple[str, str]]:
    with contextlib.suppress(ValueError):  # refused where it is used
        if key in ("engines", "against"):
            key, value = "", [parse_spec(spec).options for spec in listed(value)]
        elif key == "results":
            value = listed(value)
    if isinstance(value, dict):
        yield from (pair for item in value.items() for pair in _strings(*item))
    elif isinstance(value, (list, tuple)):
        for item in value if key != "texts" else []:  # there a list holds the texts themselves
            yield from [(key, item)] if isinstance(item, str) else _strings(key, item)
    elif isinstance(value, (str, Path)):
        yield key, str(value)


def _stamps(path: Path, may_be_folder: bool) -> list[Any]:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        files = sorted([*path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")]) if may_be_folder else []
        return [(str(file), _stamps(file, False)) for file in files if file.is_file()]
    if not stat.S_ISREG(status.st_mode):
        return [uuid.uuid4().hex]  # a pipe may hold anything
    # Copying and unpacking can keep the size and the time of modification, but not the time of change.
    return [(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)]
