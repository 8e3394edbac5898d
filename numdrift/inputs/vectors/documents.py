"""Vectors in a JSON or JSON Lines file, read a row at a time."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.inputs.cells import key_of
from numdrift.inputs.json_stream import JsonFile
from numdrift.inputs.limits import some_of
from numdrift.inputs.placing import MARK_NAMES, ROW_LABEL, row_order
from numdrift.inputs.source import TextFile
from numdrift.inputs.tables.json_records import check_label_order, is_column_frame, is_split_frame
from numdrift.inputs.vectors.values import (
    VECTOR_NAMES,
    WRAPPERS,
    are_numbered,
    field_named,
    is_flat,
    no_field,
    rows_in,
    rows_in_items,
    stack_rows,
    vector_field,
)
from numdrift.protocol.inputs import Input
from numdrift.records.errors import ContentError


def from_json(path: Path, key: str, texts: list[Input] | None) -> np.ndarray:
    file = JsonFile(TextFile(path, numbers=True))
    fields = file.fields

    def is_known(name: Any) -> bool:
        return str(name).lower() in (*VECTOR_NAMES, *WRAPPERS, key.lower())

    if not fields:
        first = next((value for value in file.values() if value is not None), None)
        if not file.is_lines and is_flat([first]):
            return stack_rows(rows_in(file.whole(), key))
        return stack_rows(rows_in_items(file.values(), key, texts=texts, place=file.place))
    if "custom_id" in fields:
        return stack_rows(rows_in_items([file.whole()], key, texts=texts, place=file.place))
    check_label_order(file)
    if is_split_frame(fields):
        header = [str(name) for name in file.values("columns")]
        labels = file.values("index") if "index" in fields else itertools.count()
        records = ({ROW_LABEL: label, **dict(zip(header, row))} for label, row in zip(labels, file.values("data")))
        return stack_rows(rows_in_items(records, key, texts=texts, place=file.place))
    if is_column_frame(fields, is_known):
        return _placed(_from_frame(file, key), file, next(iter(fields)), texts)
    if all(map(str.isdecimal, fields)) and any(f.is_container or not is_flat(f.preview) for f in fields.values()):
        rows = (_labelled(label, row) for label, row in file.items())  # a pandas Series, or a table by its rows
        return stack_rows(rows_in_items(rows, key, texts=texts, place=file.place))
    return _from_object(file, key, texts)


def _labelled(label: str | None, row: Any) -> dict[str, Any]:
    return {ROW_LABEL: label, **(row if isinstance(row, dict) else {"vector": row})}


def _placed(vectors: np.ndarray, file: JsonFile, column: str, texts: list[Input] | None) -> np.ndarray:
    """By the fields beside that `column`, and by its row labels."""
    names = [name for name, field in file.fields.items() if field.is_container and field.length == len(vectors)]
    marks = {key_of(name): list(file.values(name)) for name in names if key_of(name) in MARK_NAMES}
    if file.fields[column].opener == "{":
        marks[ROW_LABEL] = [label for label, _ in file.items(column)]
    order = row_order(marks, texts)
    return vectors[order] if order else vectors


def _from_object(file: JsonFile, key: str, texts: list[Input] | None) -> np.ndarray:
    chosen = field_named(key, file.fields) if key else None
    name = chosen or vector_field([name for name, field in file.fields.items() if field.is_container])
    if name is None or file.fields[name].opener != "[" or is_flat(file.fields[name].preview):
        return stack_rows(rows_in(file.whole(), key))
    rows = rows_in_items(file.values(name), "" if chosen else key, file.fields, texts, file.place)
    are_records = isinstance(file.fields[name].preview[0], dict)
    return stack_rows(rows) if are_records else _placed(stack_rows(rows), file, name, texts)


def _from_frame(file: JsonFile, key: str) -> np.ndarray:
    """pandas' default layout: one column of vectors, or a column for each of their values."""
    fields = file.fields
    numbered = [name for name, field in fields.items() if name.isdecimal() and is_flat(field.preview)]
    name = field_named(key, fields) if key else vector_field(fields)
    if name is None and key:
        raise no_field(key, fields)
    if name is None and are_numbered(numbered):
        columns = (list(column.values()) for label, column in file.items() if str(label).isdecimal())
        return stack_rows([np.array(column, np.float64) for column in columns]).T
    if name is None and len(fields) > 1:
        raise ContentError(f"no field holds vectors (found: {some_of(fields)}); name it with `key=NAME`")
    return stack_rows(rows_in_items(file.values(name or next(iter(fields))), place=file.place))
