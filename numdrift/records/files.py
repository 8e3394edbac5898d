"""Where things lie, and how they are written."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
import uuid
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.records.errors import InputError

PACKAGE = Path(__file__).resolve().parents[1]


def bundled(folder: str) -> Path:
    """`notebooks` or `data`: inside an installed wheel, or beside the package in a checkout."""
    installed = PACKAGE / "bundled" / folder
    return installed if installed.is_dir() else PACKAGE.parent / folder


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "numdrift"
    return Path(os.environ.get("NUMDRIFT_CACHE") or default)


def output_folder(out: str) -> Path:
    folder = Path(out).expanduser() if out else Path("reports") / datetime.now().strftime("%Y%m%d-%H%M%S")
    try:
        folder.mkdir(parents=True, exist_ok=True)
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
        if draft.exists():
            draft.unlink()
        raise InputError(f"Cannot write {path}: {error.strerror}. Free some space or choose another `out`.") from None


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(plain(content), indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def plain(value: Any) -> Any:
    """`value` as strict JSON can hold it: NumPy types become Python's, and what is not finite becomes None."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, (bool, int, str)) else str(value)


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(plain(values), sort_keys=True).encode()).hexdigest()[:24]


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")[:48].lower() or "engine"
