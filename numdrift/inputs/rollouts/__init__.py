"""Saved rollouts: token ids with a sampler's and a trainer's logprobs. They are read one at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from numdrift.inputs.decoding import TextFile, existing_file
from numdrift.inputs.json_stream import JsonFile
from numdrift.inputs.limits import VECTOR_GB, check_bytes
from numdrift.inputs.rollouts import layouts, replies
from numdrift.inputs.rollouts.rollout import Malformed, Rollout
from numdrift.inputs.tables import PARQUET_SUFFIXES
from numdrift.records.errors import InputError

PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".bin")
ARRAYS = (".npy", ".npz", ".safetensors", ".csv", ".tsv", ".xlsx", ".gz", ".zip")
SAVE_AS = "Save JSON Lines with `prompt_ids`, `completion_ids` and `logprobs`; docs/rollouts.md shows how."
PARQUET_ROWS = 16


class RolloutFile:
    def __init__(self, path: str) -> None:
        self.path = existing_file(path, "rollouts")
        suffix = self.path.suffix.lower()
        if suffix in PICKLES:
            raise InputError(f"{self.path} is a pickle, and opening one can run code. {SAVE_AS}")
        if suffix in ARRAYS:
            raise InputError(f"{self.path} is neither JSON nor Parquet. {SAVE_AS}")
        check_bytes(self.path, VECTOR_GB)
        self._records, self.place = _parquet(self.path) if suffix in PARQUET_SUFFIXES else _json(self.path)

    def __iter__(self) -> Iterator[Rollout]:
        """Those with at least one token to judge."""
        for number, record in enumerate(self._records(), 1):
            try:
                if not isinstance(record, dict):
                    raise Malformed(f"is not a record with named fields. {SAVE_AS}")
                records = replies.as_plain_records(record) if replies.is_reply(record) else [record]
                for own in records:
                    yield from (rollout for rollout in layouts.rollouts_in(own, number) if len(rollout.positions))
            except Malformed as problem:
                raise self.refusal(number, str(problem)) from None

    def refusal(self, number: int, problem: str) -> InputError:
        return InputError(f"{self.path}, {self.place(number)}, {problem}")

    def seems_to_hold_rollouts(self) -> bool:
        first = next(self._records(), None)
        return isinstance(first, dict) and (replies.is_generation(first) or layouts.has_token_ids(first))


Records = tuple[Callable[[], Iterator[Any]], Callable[[int], str]]  # and where the record of a number is


def _json(path: Path) -> Records:
    file = JsonFile(TextFile(path))
    if not file.fields:
        return file.values, file.place
    lists = [
        name
        for name, field in file.fields.items()
        if field.opener == "[" and isinstance((field.preview or [0])[0], dict)
    ]
    if len(lists) == 1 and lists != ["choices"] and not layouts.has_token_ids(file.fields):
        return lambda: file.values(lists[0]), file.place
    return lambda: iter([file.whole()]), file.place


def _parquet(path: Path) -> Records:
    from numdrift.inputs.tables.parquet import ParquetTable  # pyarrow is slow to import

    table = ParquetTable(path, VECTOR_GB)
    names = table.schema.names
    columns = [index for index, name in enumerate(names) if name in layouts.FIELDS] or [0]

    def records() -> Iterator[dict[str, Any]]:
        batches = (zip(*(array.to_pylist() for array in arrays)) for arrays in table.batches(columns, PARQUET_ROWS))
        for cells in itertools.chain.from_iterable(batches):
            yield dict.fromkeys(names) | {names[index]: cell for index, cell in zip(columns, cells)}

    return records, "record {}".format
