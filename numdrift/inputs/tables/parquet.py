"""Parquet: only the columns that are asked for, a batch at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from numdrift.inputs.limits import check_columns, check_rows, check_size
from numdrift.inputs.tables.table import Row, Table
from numdrift.records.errors import InputError
from numdrift.records.wording import excerpt

MOST_ROWS_A_BATCH = 1024
FEWEST_BATCHES = 200


def _lean_reader(path: Path) -> Any:
    """Arrow's own allocator reserves tens of megabytes more than it uses. A reader keeps the one it was made with."""
    usual = pyarrow.default_memory_pool()
    pyarrow.set_memory_pool(pyarrow.system_memory_pool())
    try:
        return pyarrow.parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False)
    finally:
        pyarrow.set_memory_pool(usual)


class ParquetTable(Table):
    def __init__(self, path: Path, gigabytes: int) -> None:
        self.path, self._gigabytes = path, gigabytes
        with self._opened() as file:
            self.schema, self.length = file.schema_arrow, file.metadata.num_rows
        check_rows(path, self.length)
        check_columns(path, len(self.schema))
        super().__init__(path, self.schema.names, self._preview, "record {}".format)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with _lean_reader(self.path) as file:
                yield file
        except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
            raise InputError(
                f"{self.path} is damaged or not a Parquet file ({excerpt(str(error), 200)}). Export it again."
            ) from None

    @property
    def is_empty(self) -> bool:
        return not self.length

    def batches(self, columns: Sequence[int], size: int = 0) -> Iterator[list[Any]]:
        """An Arrow array for each column."""
        names = [self.schema.names[index] for index in columns]
        # A file with few rows may have huge ones.
        size = size or min(MOST_ROWS_A_BATCH, self.length // FEWEST_BATCHES + 1)
        with self._opened() as file:
            for batch in file.iter_batches(size, columns=names, use_threads=False):
                arrays = (batch.column(batch.schema.get_all_field_indices(name)[0]) for name in names)
                yield [a.dictionary_decode() if pyarrow.types.is_dictionary(a.type) else a for a in arrays]

    def check_size(self, columns: Sequence[int]) -> None:
        """The size that a file states counts a repeated value once, so the columns are unpacked and dropped."""
        size = 0
        for arrays in self.batches(columns):
            check_size(self.path, size := size + sum(array.nbytes for array in arrays), self._gigabytes)

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        self.check_size(columns)
        for number, cells in self._cells(columns):
            if any(cell is not None for cell in cells) or self._is_filled[number - 1]:
                yield number, cells

    def _cells(self, columns: Sequence[int], size: int = 0) -> Iterator[Row]:
        batches = self.batches(columns, size)
        try:
            yield from enumerate((row for arrays in batches for row in zip(*(a.to_pylist() for a in arrays))), 1)
        except UnicodeError:
            raise InputError(f"{self.path} holds a string that is not UTF-8. Export it again.") from None

    def _preview(self) -> Iterator[Row]:
        for number, cells in self._cells(range(len(self.schema)), size=1):
            yield number, [cell[:1000] if isinstance(cell, (str, bytes, list)) else cell for cell in cells]

    @cached_property
    def _is_filled(self) -> np.ndarray:
        """By row, whether any column holds something."""
        batches = self.batches(range(len(self.schema)))
        return np.concatenate([np.any([np.asarray(a.is_valid()) for a in arrays], axis=0) for arrays in batches])
