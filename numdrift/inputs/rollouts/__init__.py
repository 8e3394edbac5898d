"""Saved rollouts: token ids with a sampler's and a trainer's logprobs. They are read one at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from numdrift.inputs.formats import Format
from numdrift.inputs.json_stream import JsonFile
from numdrift.inputs.limits import VECTOR_GB, check_bytes, check_rows, some_of
from numdrift.inputs.rollouts import layouts, replies
from numdrift.inputs.rollouts.rollout import SETTINGS, Malformed, Rollout
from numdrift.inputs.source import TextFile, existing_file
from numdrift.records.errors import InputError
from numdrift.records.public_names import marked_setting
from numdrift.records.sentences import Public, Sentence, said_by, say

ARRAYS = (*Format.NUMPY.value, *Format.SAFETENSORS.value, *Format.DELIMITED.value, *Format.WORKBOOK.value)
SAVE_AS = "Save JSON Lines with `prompt_ids`, `completion_ids` and `logprobs`; docs/rollouts.md shows how."
PARQUET_ROWS = 16


class RolloutFile:
    def __init__(self, path: str, key: str = "") -> None:
        """`key` names a field of logprobs to judge."""
        self.path, self.key = existing_file(path, "rollouts"), key
        saved_as = Format.of(self.path)
        if saved_as is Format.PICKLE:
            raise InputError(f"{self.path} is a pickle, and opening one can run code. {SAVE_AS}")
        if self.path.suffix.lower() in ARRAYS:
            raise InputError(f"{self.path} is neither JSON nor Parquet. {SAVE_AS}")
        check_bytes(self.path, VECTOR_GB)
        self._version = _version(self.path)
        self._records, self.place = _parquet(self.path, key) if saved_as is Format.PARQUET else _json(self.path)

    def __iter__(self) -> Iterator[Rollout]:
        """Those with at least one token to judge."""
        self._refuse_if_changed()
        for row, rollout in enumerate(self._rollouts()):
            check_rows(self.path, row + 1, is_all=False)
            if len(rollout.positions):
                yield replace(rollout, row=row)
        self._refuse_if_changed()

    def _refuse_if_changed(self) -> None:
        if _version(self.path) != self._version:
            raise InputError(f"{self.path} has changed since it was opened. Capture it again once it is complete.")

    def _rollouts(self) -> Iterator[Rollout]:
        for number, record in enumerate(self._records(), 1):
            try:
                if not isinstance(record, dict):
                    raise Malformed(f"is not a record with named fields. {SAVE_AS}")
                records = replies.as_plain_records(record) if replies.is_reply(record) else [record]
                for own in records:
                    yield from layouts.rollouts_in(own, number, self.key)
            except Malformed as problem:
                raise self.refusal(number, said_by(problem)) from None

    def refusal(self, number: int, problem: Sentence) -> InputError:
        file = marked_setting("path", str(self.path))
        return InputError(say("{}, {}, {}", file, Public(self.place(number)), problem))

    def seems_to_hold_rollouts(self) -> bool:
        first = next(self._records(), None)
        return isinstance(first, dict) and (replies.is_generation(first) or layouts.has_token_ids(first))


def _version(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None


Records = tuple[Callable[[], Iterator[Any]], Callable[[int], str]]  # and where the record of a number is


def _json(path: Path) -> Records:
    file = JsonFile(TextFile(path))
    if file.is_lines:
        file.file.check_rows()
    if not file.fields:
        return file.values, file.place
    lists = [
        name
        for name, field in file.fields.items()
        if field.opener == "[" and isinstance((field.preview or [0])[0], dict)
    ]
    is_one_record = layouts.has_token_ids(file.fields) or lists == ["choices"] or "prompt_token_ids" in file.fields
    if is_one_record or len(lists) != 1:
        return lambda: _rows_of(file.whole()), file.place
    if beside := [name for name, field in file.fields.items() if layouts.is_about_tokens(name) and field.is_container]:
        raise InputError(f"{path} has `{some_of(beside[:1])}` beside its list of records. Put it inside each record.")
    around = {
        name: _value_of(file, name) for name in file.fields if name in SETTINGS or layouts.HOLDS_SETTINGS.search(name)
    }

    def records() -> Iterator[Any]:
        for record in file.values(lists[0]):
            yield record | layouts.settings_in(record, around) if isinstance(record, dict) else record

    return records, file.place


def _value_of(file: JsonFile, name: str) -> Any:
    field = file.fields[name]
    if field.opener == "{":
        return dict(file.items(name))
    return None if field.is_container else field.preview[0]


def _rows_of(whole: dict[str, Any]) -> Iterator[Any]:
    """One record, or a table as pandas writes it: by column, by row, or split."""
    if not all(isinstance(value, dict) for value in whole.values()):
        is_split = _is_list_of(whole.get("columns"), str) and _is_list_of(whole.get("data"), list)
        return (dict(zip(whole["columns"], row)) for row in whole["data"]) if is_split else iter([whole])
    if layouts.has_token_ids(whole):
        rows = dict.fromkeys(row for column in whole.values() for row in column)
        return ({name: column.get(row) for name, column in whole.items()} for row in rows)
    return iter(whole.values() if all(map(layouts.has_token_ids, whole.values())) else [whole])


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _parquet(path: Path, key: str) -> Records:
    from numdrift.inputs.tables.parquet import ParquetTable  # pyarrow is slow to import

    table = ParquetTable(path, VECTOR_GB)
    names = table.schema.names
    # A struct may hold settings, or more logprobs.
    is_read = [
        layouts.may_matter(own.name) or own.name == key or str(own.type).startswith("struct") for own in table.schema
    ]
    columns = [index for index in range(len(names)) if is_read[index]] or [0]

    def records() -> Iterator[dict[str, Any]]:
        batches = (zip(*(array.to_pylist() for array in arrays)) for arrays in table.batches(columns, PARQUET_ROWS))
        for cells in itertools.chain.from_iterable(batches):
            yield dict.fromkeys(names) | {names[index]: cell for index, cell in zip(columns, cells)}

    return records, "record {}".format
