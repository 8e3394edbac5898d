"""Texts to embed. They are never trimmed or normalized."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numdrift.inputs.batches import RequestedTexts
from numdrift.inputs.limits import MOST_CHARACTERS, MOST_TEXTS, TEXT_GB, VECTOR_GB, check_bytes, check_count, check_rows
from numdrift.inputs.pipes import as_file
from numdrift.inputs.source import Source, header_setting
from numdrift.inputs.tables import TABLE_SUFFIXES, read_table
from numdrift.inputs.tables.cells import is_missing, key_of
from numdrift.inputs.tables.table import Names, Table
from numdrift.protocol.scoring import SEPARATOR, are_pairs, as_given, joined
from numdrift.records.captures import EMBEDDINGS, capture_kind, load_captured_texts
from numdrift.records.errors import InputError
from numdrift.records.wording import excerpt

TEXT_NAMES = ("text", "text_input", "prompt", "input")
OTHER_NAMES = ("texts", "inputs", "prompts", "sentence", "sentences", "content", "document", "passage", "query")
DOCUMENT_NAMES = ("document", "documents", "passage")
UNREADABLE = (".xls", ".ods", ".numbers", ".docx", ".pdf", ".gz", ".zip", ".pkl", ".npy", ".npz")


@dataclass(frozen=True)
class Origin:
    """How texts were read. Reports show it, so the notes never quote a text."""

    file: str = ""
    column: str = ""
    encoding: str = ""  # empty for UTF-8
    count: int = 0
    notes: list[str] = field(default_factory=list)


def read_texts(
    path: str | os.PathLike[str], column: str = "", *, encoding: str = "", header: int | str = ""
) -> list[Any]:
    """Read texts from JSON Lines, JSON, CSV, TSV, Parquet, .xlsx, plain lines, or a numdrift capture.

    `column` is a column's name, or its number from 1. It is needed only where several could hold the texts.
    `encoding` and `header` (a line's number from 1, or "none") are found if left out, with a warning for a guess.
    A file whose rows have both a `query` and a `document` gives those pairs, for a reranker.
    """
    texts, origin = read_with_origin(path, column, encoding, header)
    for note in origin.notes:
        warnings.warn(f"{origin.file}: {note}", stacklevel=2)
    return as_given(texts) if are_pairs(texts) else texts


def read_with_origin(
    path: str | os.PathLike[str], column: str = "", encoding: str = "", header: int | str = ""
) -> tuple[list[str], Origin]:
    with as_file(path, "texts", column_names(column)) as file:
        source, used = Source(file, encoding, header_setting(header), has_parameters=True), ""
        if source.suffix in UNREADABLE:
            raise InputError(
                f"Texts cannot be read from a {source.suffix} file. Save {file.name} as .xlsx, CSV or JSON Lines."
            )
        if source.suffix == ".safetensors":
            texts = texts_of_capture(file)
        elif source.suffix in TABLE_SUFFIXES:
            texts, used = _from_table(source, column)
        else:
            texts = _from_lines(source)
        checked_texts(texts, str(file))
    return texts, Origin(os.fspath(path), used, source.encoding_used, len(texts), source.notes)


def column_names(column: str) -> Names:
    return [[key_of(column)]] if column and not column.isdecimal() else [TEXT_NAMES, OTHER_NAMES]


def texts_of_capture(file: Path) -> list[str]:
    check_bytes(file, VECTOR_GB)
    kind = capture_kind(file)
    if kind in ("", EMBEDDINGS):
        return load_captured_texts(file)
    from numdrift.records.logprob_captures import KIND, load_logprob_capture

    if kind != KIND:
        raise InputError(f"{file} is a capture of the kind `{excerpt(kind)}`, which has no texts. Leave `--texts` out.")
    return load_logprob_capture(file).texts


def checked_texts(texts: list[str], source: str) -> list[str]:
    if not texts:
        raise InputError(f"{source} holds no texts. Add some, or check that it is the right file.")
    check_rows(source, len(texts))
    for row, text in enumerate(texts):
        if len(text) > MOST_CHARACTERS:
            raise InputError(f"Text {row} of {source} has more than {MOST_CHARACTERS:,} characters. Split it.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(
                f"Text {row} of {source} holds half of a surrogate pair, which cannot be tokenized. Remove it."
            ) from None
    return texts


def _from_lines(source: Source) -> list[str]:
    check_bytes(source.path, TEXT_GB)
    file = source.text_file()
    skipped = int(source.header) if source.header.isdecimal() else 0
    if file.most_lines > MOST_TEXTS:
        check_count(source.path, (line for line in file.lines() if line.strip()), skipped)
    return [line.rstrip("\r\n") for number, line in enumerate(file.lines()) if number >= skipped and line.strip()]


def _from_table(source: Source, column: str) -> tuple[list[str], str]:
    """The texts, and what to call their column."""
    table = read_table(source, column_names(column))
    if not column and (columns := _pair_columns(table)):
        source.notes += table.notes
        return _pairs(table, columns), ", ".join(key_of((table.header or [])[index]) for index in columns)
    columns, ids = _choose_columns(table, column), table.named(["custom_id"])[:1]
    texts = RequestedTexts() if ids else []
    for number, cells in table.rows(columns + ids):
        filled = [cell for cell in cells[: len(columns)] if not is_missing(cell)] or [None]
        if len(filled) > 1:
            raise InputError(f"{table.path} has several columns that could hold the texts. {_choices(table, columns)}")
        if isinstance(filled[0], list) and all(isinstance(item, str) for item in filled[0]):
            texts += filled[0]  # an embeddings request with several inputs
            check_rows(table.path, len(texts), is_all=False)
        else:
            texts.append(table.text_in(number, filled[0]))
        if isinstance(texts, RequestedTexts):
            texts.custom_ids += [str(cells[-1])] * (len(texts) - len(texts.custom_ids))
    source.notes += table.notes
    header = table.header if table.header and not table.may_quote_a_text else None
    return texts, ", ".join((header and excerpt(header[index])) or str(index + 1) for index in columns[:5])


def _pair_columns(table: Table) -> list[int]:
    """The query's and the document's, if rows fill both and no other column is named as the texts."""
    columns = table.named(["query"])[:1] + table.named(DOCUMENT_NAMES)[:1]
    if len(columns) < 2 or table.named(TEXT_NAMES):
        return []
    filled = [
        all(index < len(cells) and not is_missing(cells[index]) and cells[index] != "" for index in columns)
        for _, cells in table.sample
    ]
    return columns if any(filled) else []


def _pairs(table: Table, columns: list[int]) -> list[str]:
    """A row may list several documents, as a request to rerank does. An empty cell is an empty side."""
    pairs = []
    for number, (query, documents) in table.rows(columns):
        for document in documents if isinstance(documents, list) else [documents]:
            sides = (query, document)
            first, second = (
                "" if table.in_cells and side in (None, "") else table.text_in(number, side) for side in sides
            )
            pairs.append(pair_of(first, second))
        check_rows(table.path, len(pairs), is_all=False)
    return pairs


def pair_of(query: str, document: str) -> str:
    if SEPARATOR in query:
        raise InputError("A query holds the character U+FDD0, which is no text. Remove it.")
    return joined(query, document)


def as_texts(given: Iterable[Any]) -> list[str]:
    """Strings, or a reranker's pairs as tuples, as dicts with `query` and `document`, or as a table of those."""
    rows = given.to_dict("records") if hasattr(given, "columns") else given  # type: ignore[attr-defined]
    texts = []
    for row, item in enumerate(rows):
        sides = (item.get("query"), item.get("document")) if isinstance(item, dict) else item
        if isinstance(sides, (tuple, list)) and [isinstance(side, str) for side in sides] == [True, True]:
            item = pair_of(*sides)
        if not isinstance(item, str):
            raise InputError(f"Text {row} is {type(item).__name__}, not a string or a pair. Remove or convert it.")
        texts.append(item)
    return texts


def _choose_columns(table: Table, column: str) -> list[int]:
    """The column of texts. Several may be, where each record fills just one of them."""
    if not column:
        if candidates := table.named(TEXT_NAMES) or table.named(OTHER_NAMES) or table.worded_columns():
            return candidates
        if table.width == 1:
            return [0]
        raise InputError(f"{table.path} has no column of texts. Name one `text`, or pick one with `--column NAME`.")
    exact = [index for index, name in enumerate(table.header or []) if name == column]
    by_number = [index for index in range(table.width) if str(index + 1) == column.lstrip("0")]
    if candidates := exact or table.named([key_of(column)]) or by_number:
        return candidates
    choices = _choices(table, table.worded_columns() or list(range(table.width)))
    raise InputError(" ".join([f"{table.path} has no column `{excerpt(column)}`. {choices}", *table.notes]))


def _choices(table: Table, columns: list[int]) -> str:
    return (
        f"Candidates: {table.described(columns)}. Pick one with `--column NAME` (the parameter `column`), or by its"
        " number."
    )
