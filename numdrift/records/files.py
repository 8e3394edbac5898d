"""Where things lie, and how they are written."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import re
import tempfile
import uuid
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.protocol.inputs import Conversation, Input
from numdrift.records.errors import InputError

PACKAGE = Path(__file__).resolve().parents[1]
RUN_VARIABLE = "NUMDRIFT_RUN"  # shared by the notebooks of one run
REPRO_HEADER = "# Written by numdrift, which it does not need."


def bundled(folder: str) -> Path:
    """`notebooks`, `data` or `requirements`: inside an installed wheel, or beside the package in a checkout."""
    installed = PACKAGE / "bundled" / folder
    return installed if installed.is_dir() else PACKAGE.parent / folder


def user_path(typed: str | os.PathLike[str]) -> Path:
    """With `~` expanded. `Path.expanduser` would raise on a file named `~draft.csv`."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "numdrift"
    return Path(os.environ.get("NUMDRIFT_CACHE") or default)


def output_folder(out: str) -> Path:
    folder = user_path(out) if out else Path("reports") / datetime.now().strftime("%Y%m%d-%H%M%S")
    try:
        try:
            folder.mkdir(parents=True, exist_ok=bool(out))
        except FileExistsError:
            if out:
                raise
            folder = Path(tempfile.mkdtemp(dir=folder.parent, prefix=f"{folder.name}-"))  # two runs in one second
    except OSError as error:
        raise InputError(f"Cannot make the output folder {folder}: {error.strerror}. Choose another `out`.") from None
    return folder.absolute()


def write_atomically(path: Path, content: bytes | str) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Free some space or choose another `out`.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def json_text(content: object) -> str:
    return json.dumps(plain(content), indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: Path, content: object) -> None:
    write_atomically(path, json_text(content))


def inside(folder: Path, name: str) -> Path:
    """A path that a result or a zip names. Those may come from anyone, so it must stay within `folder`."""
    if "\0" in name or not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{name!r} points outside {folder}, so the file that names it is refused. Ask for it again.")
    return folder / name


def plain(value: object, of_input: Callable[[Input], object] = Input.to_json) -> Any:
    """`value` as strict JSON can hold it: NumPy types become Python's, and what is not finite becomes None."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(item, of_input) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item, of_input) for item in value]
    if isinstance(value, Input):
        return of_input(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, (bool, int, str)) else str(value)


def digest(*values: object) -> str:
    """The order of keys counts only inside a conversation."""
    content = plain(values, lambda item: [item.written] if isinstance(item, Conversation) else item.to_json())
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")[:48].lower() or "engine"
