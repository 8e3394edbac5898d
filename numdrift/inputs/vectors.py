"""Vectors saved elsewhere, a row per text. Nothing here unpickles."""

from __future__ import annotations

import base64
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from numdrift.inputs.decoding import read_json_values
from numdrift.inputs.limits import VECTOR_GB, check_bytes
from numdrift.inputs.tables import JSON_SUFFIXES
from numdrift.records.errors import InputError

VECTOR_NAMES = ("embeddings", "embedding", "vectors", "vector", "sentence_embedding", "values", "data")
SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def read_vectors(path: Path, key: str = "") -> tuple[np.ndarray, str]:
    """The vectors, and the type they were stored in."""
    suffix = path.suffix.lower()
    check_bytes(path, VECTOR_GB)
    try:
        if suffix in (".npy", ".npz"):
            array = _from_numpy(path, key)
        elif suffix == ".safetensors":
            return _from_safetensors(path, key)
        elif suffix in JSON_SUFFIXES:
            array = stack_rows(rows_in(_unwrapped(path), key))
        else:
            raise InputError(f"Vectors cannot be read from {path}. Save them as .npy, .npz, .safetensors or JSON.")
        return _as_matrix(array), array.dtype.name
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{path} states more vectors than fit in memory. Save fewer, or save it again.") from None
    except (
        ValueError,
        TypeError,
        EOFError,
        OSError,
        zipfile.BadZipFile,
        zlib.error,
        safetensors.SafetensorError,
    ) as error:
        reason = "it is not a plain array of numbers" if "pickle" in str(error) else str(error).rstrip(".")
        raise InputError(f"Cannot read vectors from {path}: {reason}. Save one row of floats per text.") from None


def _unwrapped(path: Path) -> Any:
    values = read_json_values(path)
    return values[0] if len(values) == 1 else values


def _from_numpy(path: Path, key: str) -> np.ndarray:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        names = loaded.files
        if not key and len(names) > 1:
            names = [name for name in names if _is_float_matrix(loaded, name)] or names
        return loaded[_choose(path, names, key)]


def _is_float_matrix(archive: Any, name: str) -> bool:
    try:
        array = archive[name]
    except ValueError:  # texts saved beside the vectors are often an object array
        return False
    return bool(array.ndim >= 2 and array.dtype.kind == "f")


def _from_safetensors(path: Path, key: str) -> tuple[np.ndarray, str]:
    tensors = {name: t for name, t in safetensors.deserialize(path.read_bytes()) if t["dtype"] in SAFETENSORS_TYPES}
    tensor = tensors[_choose(path, sorted(tensors), key)]
    array = np.frombuffer(tensor["data"], SAFETENSORS_TYPES[tensor["dtype"]]).reshape(tensor["shape"])
    if tensor["dtype"] == "BF16":
        return _as_matrix((array.astype(np.uint32) << 16).view(np.float32)), "bfloat16"
    return _as_matrix(array), array.dtype.name


def _choose(path: Path, names: list[str], key: str) -> str:
    fitting = [name for name in names if (name == key if key else name.lower() in VECTOR_NAMES or len(names) == 1)]
    if len(fitting) != 1:
        found = ", ".join(names) or "none"
        raise InputError(f"Cannot tell which array of {path} holds the vectors (found: {found}). Add `key=NAME`.")
    return fitting[0]


def _as_matrix(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "fiu":
        raise ValueError(f"it holds {array.dtype}, not numbers")
    if array.ndim == 3 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"its shape is {array.shape}, not (texts, width)")
    return np.atleast_2d(array).astype(np.float64 if array.dtype.itemsize > 4 else np.float32)


def rows_in(value: Any, key: str = "") -> list[np.ndarray | None]:
    """The vectors in a JSON value, in text order. None stands for a vector that the engine sent as null."""
    if value is None:
        return [None]
    if isinstance(value, str):
        return [np.frombuffer(base64.b64decode(value, validate=True), "<f4")]
    if isinstance(value, dict):
        names = {name.lower(): name for name in value}
        wrappers = ("response", "body")  # a line of OpenAI's batch output
        name = next((n for n in (key.lower(), *VECTOR_NAMES, *wrappers) if n and n in names), None)
        if name is None:
            raise ValueError(f"no field holds vectors (found: {', '.join(value) or 'none'}); name it with `key=NAME`")
        return rows_in(value[names[name]], key)
    if not isinstance(value, list) or not value:
        raise ValueError("it holds no vectors")
    if not any(isinstance(item, (list, dict)) or (isinstance(item, str) and len(item) > 9) for item in value):
        return [np.array(value, np.float64)]
    if all(isinstance(item, dict) and "index" in item for item in value):
        indices = [item["index"] for item in value]
        if not all(type(index) is int for index in indices) or sorted(indices) != list(range(len(value))):
            raise ValueError(f"its `index` fields are not 0 to {len(value) - 1}, once each")
        value = sorted(value, key=lambda item: item["index"])
    return [row for item in value for row in rows_in(item, key)]


def stack_rows(rows: list[np.ndarray | None]) -> np.ndarray:
    widths = sorted({len(row) for row in rows if row is not None})
    if len(widths) != 1:
        raise ValueError(f"its vectors differ in width ({widths})" if widths else "it holds no vectors")
    return np.stack([np.full(widths[0], np.nan) if row is None else row for row in rows])
