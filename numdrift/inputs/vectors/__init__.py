"""Vectors saved elsewhere, a row per text. Nothing here unpickles."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from numdrift.inputs.formats import Format, refuse_other_formats
from numdrift.inputs.limits import VECTOR_GB, check_bytes, some_of
from numdrift.inputs.vectors.columns import from_table
from numdrift.inputs.vectors.documents import from_json
from numdrift.inputs.vectors.values import VECTOR_NAMES, no_field, rows_in, stack_rows
from numdrift.protocol.inputs import Input
from numdrift.records.captures import stored_tensors
from numdrift.records.errors import ContentError, InputError
from numdrift.records.wording import excerpt

__all__ = ["read_vectors", "rows_in", "stack_rows"]

DAMAGE = (ValueError, TypeError, ArithmeticError, RecursionError, EOFError, OSError)
DAMAGED_ARCHIVE = (zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)

SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def read_vectors(path: Path, key: str = "", texts: list[Input] | None = None) -> tuple[np.ndarray, str]:
    """The vectors, and the type they were stored in: a dtype, or `text`. The `texts` help to place them."""
    check_bytes(path, VECTOR_GB)
    try:
        array, stored_as = _by_format(path, key, texts)
        return _as_matrix(array), stored_as or array.dtype.name
    except InputError:
        raise
    except MemoryError:
        raise InputError(
            f"{path} claims to hold more vectors than fit in memory. Save fewer, or save it again."
        ) from None
    except ContentError as error:
        raise InputError(f"Cannot read vectors from {path}: {error}.") from None
    except (*DAMAGE, *DAMAGED_ARCHIVE) as error:
        reason = "it is not a plain array of numbers" if "pickle" in str(error) else excerpt(str(error), 700)
        raise InputError(
            f"Cannot read vectors from {path}: {reason.rstrip('.')}. Save one row of floats per text."
        ) from None


def _by_format(path: Path, key: str, texts: list[Input] | None) -> tuple[np.ndarray, str]:
    saved_as = Format.of(path)
    if saved_as is Format.NUMPY:
        return _from_numpy(path, key), ""
    if saved_as is Format.SAFETENSORS:
        return _from_safetensors(path, key)
    if saved_as is Format.JSON:
        return from_json(path, key, texts), "text"
    if saved_as in (Format.PARQUET, Format.DELIMITED) or path.suffix.lower() == ".txt":
        return from_table(path, key, texts)
    refuse_other_formats(path)
    raise InputError(f"Vectors cannot be read from {path}. Save them as .npy, .npz, .safetensors, Parquet or JSON.")


def _as_matrix(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "fiu":
        raise ValueError(f"it holds {array.dtype}, not numbers")
    if array.ndim == 3 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"its shape is {array.shape}, not (texts, width)")
    return np.require(np.atleast_2d(array), np.float64 if array.dtype.itemsize > 4 else np.float32, ["C", "W"])


def _from_numpy(path: Path, key: str) -> np.ndarray:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            if key:
                raise no_field(key, [])
            return loaded
        names = loaded.files
        if not key and len(names) > 1:
            names = [name for name in names if _is_float_matrix(loaded, name)] or names
        return np.asarray(loaded[_array_named(path, names, key)])


def _is_float_matrix(archive: Any, name: str) -> bool:
    try:
        with archive.zip.open(f"{name}.npy") as member:
            is_first = np.lib.format.read_magic(member) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
            shape, _, dtype = read_header(member)
    except (KeyError, ValueError):
        return False
    return len(shape) >= 2 and dtype.kind == "f"


def _from_safetensors(path: Path, key: str) -> tuple[np.ndarray, str]:
    tensors = {name: tensor for name, tensor in stored_tensors(path).items() if tensor.dtype in SAFETENSORS_TYPES}
    tensor = tensors[_array_named(path, sorted(tensors), key)]
    dtype = np.dtype(SAFETENSORS_TYPES[tensor.dtype])
    array = np.fromfile(path, dtype, tensor.size // dtype.itemsize, offset=tensor.start).reshape(tensor.shape)
    if tensor.dtype != "BF16":
        return array, dtype.name
    widened = array.astype(np.uint32)
    widened <<= 16
    return widened.view(np.float32), "bfloat16"


def _array_named(path: Path, names: list[str], key: str) -> str:
    if key and key not in names:
        raise no_field(key, names)
    fitting = [name for name in names if (name == key if key else name.lower() in VECTOR_NAMES or len(names) == 1)]
    if len(fitting) != 1:
        raise InputError(
            f"Cannot tell which array of {path} holds the vectors (found: {some_of(names)}). Add `key=NAME`."
        )
    return fitting[0]
