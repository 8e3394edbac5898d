"""The ways in which JSON holds a table: records, columns, and the layouts of pandas."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numdrift.inputs.cells import MEDIA_NAME, QUERY_NAMES, key_of
from numdrift.inputs.json_stream import MOST_FIELDS, Field, JsonFile
from numdrift.inputs.limits import check_columns, check_rows
from numdrift.inputs.source import Source
from numdrift.inputs.tables.table import Names, Row, Table
from numdrift.records.errors import InputError


def read_json_table(source: Source, names: Names) -> Table:
    file = JsonFile(source.text_file())
    fields = file.fields

    def is_known(name: Any) -> bool:
        return isinstance(name, str) and any(key_of(name) in group for group in names)

    if not fields:
        return _from_records(file, file.values, is_known)
    check_label_order(file)
    if is_split_frame(fields):
        header = [str(name) for name in file.values("columns")]
        return Table(file.path, header, lambda: _numbered(file.values("data")), file.place)
    lists = [name for name, field in fields.items() if field.opener == "["]
    nested = [name for name in lists if fields[name].preview and isinstance(fields[name].preview[0], dict)]
    named = [name for name in fields if is_known(name)]
    if is_column_frame(fields, is_known):
        return _JsonColumns(file, list(fields))
    if not named and has_keyed_rows(fields):
        return _from_records(file, file.values, is_known)
    singles = [key_of(name) for name in fields if name not in lists]
    if any(name in QUERY_NAMES or MEDIA_NAME.fullmatch(name) for name in singles):
        return _from_records(file, lambda: iter([file.whole()]), is_known)  # a request, whose lists belong to that
    if any(fields[name].preview[0].keys() & {"role", "from"} for name in nested):
        return _from_records(file, lambda: iter([file.whole()]), is_known)  # one conversation, not a list of texts
    if len(nested) == 1 and set(named) <= set(nested):
        return _from_records(file, lambda: file.values(nested[0]), is_known)
    has_strings = any(field.opener == '"' for field in fields.values())
    if any(name in lists for name in named) or (not named and len(lists) > has_strings):
        return _JsonColumns(file, lists)
    return _from_records(file, lambda: iter([file.whole()]), is_known)


def check_label_order(file: JsonFile) -> None:
    """Rows are taken in the file's order, which a program that sorts keys has destroyed."""
    for labels in [list[str | None](file.fields), *(field.keys for field in file.fields.values())]:
        if labels[:3] == ["0", "1", "10"]:
            raise InputError(
                f"{file.path} has its row numbers sorted as words (0, 1, 10, ...), so the rows are out of order."
                " Save it again without sorting the keys."
            )


def is_split_frame(fields: dict[str, Field]) -> bool:
    """pandas' `orient="split"`."""
    return all(name in fields and fields[name].opener == "[" for name in ("columns", "data"))


def is_column_frame(fields: dict[str, Field], is_known: Callable[[Any], bool]) -> bool:
    """pandas' default: each column maps the same row labels to its values."""
    name, first = next(iter(fields.items()))
    if not all(field.opener == "{" and field.keys == first.keys for field in fields.values()) or not first.keys:
        return False
    if str(first.keys[0]).isdecimal() or any(map(is_known, fields)) or not name.isdecimal():
        return not any(map(is_known, first.keys))
    return False


def has_keyed_rows(fields: dict[str, Field]) -> bool:
    """Rows by their number or id, as in a pandas Series."""
    are_records = all(field.opener == "{" for field in fields.values())
    return all(map(str.isdecimal, fields)) or len(fields) == MOST_FIELDS or (are_records and len(fields) > 1)


def _numbered(values: Iterator[Any]) -> Iterator[Row]:
    return ((number, value if isinstance(value, list) else [value]) for number, value in enumerate(values, 1))


def _as_record(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {"text": value}
    if "custom_id" in value and isinstance(value.get("body"), dict):  # a line of OpenAI's batch input
        return {"custom_id": value["custom_id"], **value["body"]}
    return value


def _from_records(file: JsonFile, values: Callable[[], Iterator[Any]], is_known: Callable[[Any], bool]) -> Table:
    header: list[str] = []
    places: dict[str, int] = {}  # of each spelling of a name
    by_key: dict[str, int] = {}
    has_bare_values = False
    for number, value in enumerate(values(), 1):
        check_rows(file.path, number, is_all=False)
        has_bare_values |= not isinstance(value, dict)
        if isinstance(value, dict) and not (record := _as_record(value)).keys() <= places.keys():
            for name in (name for name in record if name not in places):
                twin = by_key.setdefault(key_of(name), len(header))
                places[name] = twin if twin < len(header) and header[twin] not in record else len(header)
                if places[name] == len(header):
                    header.append(name)
            check_columns(file.path, len(header))
    if not header:
        first = next(values(), None)
        if isinstance(first, list) and len(first) > 1 and any(map(is_known, first)):
            stated = [str(name) for name in first]
            return Table(file.path, stated, lambda: itertools.islice(_numbered(values()), 1, None), file.place)
        return Table(file.path, None, lambda: _numbered(values()), file.place)
    if has_bare_values and "text" not in places:
        places["text"] = by_key.get("text", len(header))
        if places["text"] == len(header):
            header.append("text")

    def scan() -> Iterator[Row]:
        for number, value in enumerate(values(), 1):
            cells: list[Any] = [None] * len(header)
            for name, cell in _as_record(value).items():
                cells[places[name]] = cell
            yield number, cells

    return Table(file.path, header, scan, file.place)


class _JsonColumns(Table):
    def __init__(self, file: JsonFile, names: list[str]) -> None:
        previews = [file.fields[name].preview for name in names]
        super().__init__(file.path, names, lambda: enumerate(itertools.zip_longest(*previews), 1), file.place)
        self._file, self._names = file, names

    def rows(self, columns: Sequence[int]) -> Iterator[Row]:
        return enumerate(itertools.zip_longest(*(self._file.values(self._names[index]) for index in columns)), 1)
