"""Vectors in NumPy and safetensors files. Of several arrays, only the one that is meant is read."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from numdrift.inputs.limits import some_of
from numdrift.inputs.vectors.values import VECTOR_NAMES, no_field
from numdrift.records.errors import InputError
from numdrift.records.tensors import stored_tensors

SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def from_numpy(path: Path, key: str) -> np.ndarray:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            if key:
                raise no_field(key, [])
            return loaded
        names = loaded.files
        if not key and len(names) > 1:
            names = [name for name in names if _is_float_matrix(loaded, name)] or names
        return np.asarray(loaded[_choose(path, names, key)])


def _is_float_matrix(archive: Any, name: str) -> bool:
    try:
        with archive.zip.open(f"{name}.npy") as member:
            is_first = np.lib.format.read_magic(member) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
            shape, _, dtype = read_header(member)
    except (KeyError, ValueError):
        return False
    return len(shape) >= 2 and dtype.kind == "f"


def from_safetensors(path: Path, key: str) -> tuple[np.ndarray, str]:
    tensors = {name: tensor for name, tensor in stored_tensors(path).items() if tensor.dtype in SAFETENSORS_TYPES}
    tensor = tensors[_choose(path, sorted(tensors), key)]
    dtype = np.dtype(SAFETENSORS_TYPES[tensor.dtype])
    array = np.fromfile(path, dtype, tensor.size // dtype.itemsize, offset=tensor.start).reshape(tensor.shape)
    if tensor.dtype != "BF16":
        return array, dtype.name
    widened = array.astype(np.uint32)
    widened <<= 16
    return widened.view(np.float32), "bfloat16"


def _choose(path: Path, names: list[str], key: str) -> str:
    if key and key not in names:
        raise no_field(key, names)
    fitting = [name for name in names if (name == key if key else name.lower() in VECTOR_NAMES or len(names) == 1)]
    if len(fitting) != 1:
        raise InputError(
            f"Cannot tell which array of {path} holds the vectors (found: {some_of(names)}). Add `key=NAME`."
        )
    return fitting[0]
