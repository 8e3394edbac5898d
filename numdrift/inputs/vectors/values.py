"""The vectors inside a JSON value or a table's cell."""

from __future__ import annotations

import base64
import binascii
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from numdrift.inputs.limits import some_of
from numdrift.inputs.placing import failure_of, in_request_order, marks_of_record, marks_of_records, row_order
from numdrift.inputs.text_columns import FileTexts
from numdrift.protocol.inputs import Input
from numdrift.records.errors import ContentError
from numdrift.records.wording import excerpt

OWN_NAMES = ("embeddings", "embedding", "vectors", "vector", "sentence_embedding")
VECTOR_NAMES = (*OWN_NAMES, "values", "data")
WRAPPERS = ("response", "body")  # a line of OpenAI's batch output
# pgvector and Python write [1,2], PostgreSQL's arrays {1,2}, and NumPy [1 2].
TEXT_FORM = re.compile(r"\s*[\[{]\s*(?:[-+.]?\d|-?nan|-?inf|null)", re.IGNORECASE)

Vector = np.ndarray | None  # None stands for a vector that the engine sent as null


def no_field(key: str, names: Collection[str]) -> ValueError:
    if not names:
        return ContentError(f"it has no field `{excerpt(key)}`, nor any other. Leave `key` out")
    return ContentError(f"it has no field `{excerpt(key)}`; the fields are {some_of(names)}. Set `key` to one of them")


def field_named(key: str, names: Collection[str]) -> str | None:
    return key if key in names else next((name for name in names if name.lower() == key.lower()), None)


def vector_field(names: Collection[str]) -> str | None:
    """The field that holds the vectors, or leads to them, if its name says so."""
    own = [name for name in names if name.lower() in OWN_NAMES]
    if len(own) > 1:
        raise ContentError(f"several fields may hold the vectors ({some_of(own)}); name one with `key=NAME`")
    lowered = {name.lower(): name for name in names}
    return next((lowered[name] for name in (*VECTOR_NAMES, *WRAPPERS) if name in lowered), None)


def are_numbered(names: Collection[str]) -> bool:
    return len(names) > 1 and all(name == str(number) for number, name in enumerate(names))


def parsed_vector(text: str) -> np.ndarray:
    if not TEXT_FORM.match(text):
        try:
            return np.frombuffer(base64.b64decode(text, validate=True), "<f4")
        except (binascii.Error, ValueError):
            raise ValueError("a string in it is neither base64 nor a list such as [0.1,0.2]") from None
    text = text.strip()
    if text[-1] not in "]}":
        raise ValueError("a vector in it does not end with its bracket")
    if "..." in text:
        raise ValueError("a vector in it is cut short, as NumPy does when it prints a long one")
    return np.array(text[1:-1].lower().replace("null", "nan").replace(",", " ").split(), np.float64)


def _is_number(item: Any) -> bool:
    """Numbers may come as strings, as "NaN" and "Infinity" do."""
    if not isinstance(item, str):
        return not isinstance(item, (list, dict))
    return not TEXT_FORM.match(item) and (len(item) <= 9 or "." in item)


def is_flat(items: Iterable[Any]) -> bool:
    return all(type(item) is float or _is_number(item) for item in items)


def rows_in(value: Any, key: str = "", passed: Collection[str] = ()) -> list[Vector]:
    """The vectors in a JSON value, in text order. `passed` are the fields of the record around it."""
    if isinstance(value, dict):
        return _in_record(value, key, passed)
    if isinstance(value, list) and not is_flat(value):
        return rows_in_items(value, key, passed)
    if key and (value is not None or passed):
        raise no_field(key, passed)
    if value is None:
        return [None]
    if isinstance(value, str):
        return [parsed_vector(value)]
    if not isinstance(value, list) or not value:
        raise ValueError("it holds no vectors")
    return [np.array(value, np.float64)]


def _in_record(record: dict[str, Any], key: str, passed: Collection[str]) -> list[Vector]:
    if key and (name := field_named(key, record)) is not None:
        return rows_in(record[name])
    values = {name: value for name, value in record.items() if name.isdecimal()}
    if are_numbered(values) and is_flat(values.values()):  # a row of pandas, or JavaScript's Float32Array
        return rows_in(list(values.values()), key, passed)
    if key:
        inner = [name for name in record if name.lower() in (*VECTOR_NAMES, *WRAPPERS)]
        if not inner:
            raise no_field(key, record)
        return rows_in(record[next((n for n in inner if isinstance(record[n], dict)), inner[0])], key, record)
    name = vector_field([name for name, item in record.items() if item is not None]) or vector_field(record)
    if name is None:
        raise ContentError(f"no field holds vectors (found: {some_of(record)}); name it with `key=NAME`")
    return rows_in(record[name])


def rows_in_items(
    items: Iterable[Any],
    key: str = "",
    passed: Collection[str] = (),
    texts: list[Input] | None = None,
    place: Callable[[int], str] | None = None,
) -> list[Vector]:
    """The vectors of a list's items, in the order of the `texts` where the items say whose they are."""
    groups: list[list[Vector]] = []
    answers: dict[str, list[Vector]] = {}
    marked: list[dict[str, Any]] = []
    for number, item in enumerate(items, 1):
        record = item if isinstance(item, dict) else {}
        name = str(record["custom_id"]) if "custom_id" in record else None
        try:
            if name is not None and (failure := failure_of(record)):
                raise ContentError(
                    f"the request {excerpt(name)} failed ({failure}). Send it again, or remove it and its texts"
                )
            if name in answers:
                raise ContentError(f"the `custom_id` {excerpt(str(name))} comes twice. Keep one of the two")
            groups.append(rows_in(item, key, passed))
        except ValueError as error:
            if place is None:
                raise
            kind = ContentError if isinstance(error, ContentError) else ValueError
            raise kind(f"at {place(number)}, {error}") from None
        if name is not None:
            answers[name] = groups[-1]
        if marks := marks_of_record(record):
            marked.append(marks)
    if answers and len(answers) == len(groups):
        return in_request_order(answers, (isinstance(texts, FileTexts) and texts.custom_ids) or None)
    if len(marked) == len(groups) and (order := row_order(marks_of_records(marked), texts)):
        groups = [groups[position] for position in order]
    return [row for group in groups for row in group]


def stack_rows(rows: list[Vector]) -> np.ndarray:
    widths = sorted({len(row) for row in rows if row is not None})
    if len(widths) != 1:
        raise ValueError(f"its vectors differ in width ({some_of(widths)})" if widths else "it holds no vectors")
    dtype = np.result_type(*{row.dtype for row in rows if row is not None}, np.float16)
    matrix = np.empty((len(rows), widths[0]), dtype)
    for number, row in enumerate(rows):
        matrix[number] = np.nan if row is None else row
    return matrix
