"""Vectors saved elsewhere, a row per text. Nothing here unpickles."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path

import numpy as np
import safetensors

from numdrift.inputs.limits import VECTOR_GB, check_bytes
from numdrift.inputs.signatures import refuse_other_formats
from numdrift.inputs.tables import DELIMITED_SUFFIXES, JSON_SUFFIXES, PARQUET_SUFFIXES
from numdrift.inputs.vectors.arrays import from_numpy, from_safetensors
from numdrift.inputs.vectors.columns import from_table
from numdrift.inputs.vectors.documents import from_json
from numdrift.inputs.vectors.values import rows_in, stack_rows
from numdrift.protocol.inputs import Input
from numdrift.records.errors import ContentError, InputError
from numdrift.records.wording import excerpt

__all__ = ["read_vectors", "rows_in", "stack_rows"]

DAMAGE = (ValueError, TypeError, ArithmeticError, RecursionError, EOFError, OSError)
DAMAGED_ARCHIVE = (zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)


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
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        return from_numpy(path, key), ""
    if suffix == ".safetensors":
        return from_safetensors(path, key)
    if suffix in JSON_SUFFIXES:
        return from_json(path, key, texts), "text"
    if suffix in (*PARQUET_SUFFIXES, *DELIMITED_SUFFIXES, ".txt"):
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
