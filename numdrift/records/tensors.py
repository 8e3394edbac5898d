"""Where each tensor lies in a safetensors file, so that one can be read without the others, and in any dtype."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import safetensors

BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: list[int]
    start: int
    size: int  # in bytes

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.size)

    def blocks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.size, BLOCK_BYTES):
                yield file.read(min(BLOCK_BYTES, self.size - done))


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    with safetensors.safe_open(path, "np"), path.open("rb") as file:  # the library checks the layout
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        base = file.tell()
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(path, entry["dtype"], entry["shape"], base + start, end - start)
        for name, entry in header.items()
        for start, end in [entry["data_offsets"]]
    }
