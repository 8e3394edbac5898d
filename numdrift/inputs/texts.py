"""Texts to embed. They are never trimmed or normalized."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numdrift.inputs.decoding import existing_file, read_text, split_lines
from numdrift.inputs.limits import MOST_CHARACTERS, TEXT_GB, VECTOR_GB, check_bytes, check_rows
from numdrift.inputs.tables import TABLE_SUFFIXES, Table, key_of, read_table
from numdrift.records.captures import EMBEDDINGS, capture_kind, load_capture
from numdrift.records.errors import InputError
from numdrift.records.wording import excerpt

TEXT_NAMES = ("text", "text_input", "prompt", "input")
OTHER_NAMES = ("texts", "inputs", "prompts", "sentence", "sentences", "content", "document", "passage", "query")
UNREADABLE = (".xls", ".ods", ".numbers", ".docx", ".pdf", ".gz", ".zip", ".pkl", ".npy")


@dataclass(frozen=True)
class Origin:
    """How texts were read. Reports show it, so the notes never quote a text."""

    file: str = ""
    column: str = ""
    encoding: str = ""  # empty for UTF-8
    count: int = 0
    notes: list[str] = field(default_factory=list)


def read_texts(path: str | os.PathLike[str], column: str = "") -> list[str]:
    """Read texts from JSON Lines, JSON, CSV, TSV, Parquet, .xlsx, plain lines, or a numdrift capture.

    `column` is a column's name, or its number from 1. It is needed only where several could hold the texts.
    """
    return read_with_origin(path, column)[0]


def read_with_origin(path: str | os.PathLike[str], column: str = "") -> tuple[list[str], Origin]:
    file, used = existing_file(path, "texts"), ""
    suffix = file.suffix.lower()
    if suffix in UNREADABLE:
        raise InputError(f"Texts cannot be read from a {suffix} file. Save {file.name} as .xlsx, CSV or JSON Lines.")
    check_bytes(file, VECTOR_GB if suffix == ".safetensors" else TEXT_GB)
    if suffix == ".safetensors":
        texts = texts_of_capture(file)
    elif suffix in TABLE_SUFFIXES:
        table = read_table(file, [[key_of(column)]] if column and not column.isdigit() else [TEXT_NAMES, OTHER_NAMES])
        columns = _choose_columns(file, table, column)
        texts = _texts_of(file, table, columns)
        used = ", ".join(table.header[i] if table.header else str(i + 1) for i in columns)
    else:
        texts = [line for line in split_lines(read_text(file)) if line.strip()]
    return checked_texts(texts, str(file)), Origin(os.fspath(path), used, count=len(texts))


def texts_of_capture(file: Path) -> list[str]:
    if capture_kind(file) in ("", EMBEDDINGS):
        return load_capture(file).texts
    from numdrift.records.logprob_captures import load_logprob_capture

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


def _choose_columns(file: Path, table: Table, column: str) -> list[int]:
    """The column of texts. Several only where each record fills just one of them."""
    worded = table.filled_columns(numeric=False)
    if column:
        by_number = [int(column) - 1] if column.isdigit() and 1 <= int(column) <= table.width else []
        candidates = table.named([key_of(column)]) or by_number
        if not candidates:
            raise InputError(f"{file} has no column `{column}`. {_choices(table, worded)}")
    else:
        candidates = table.named(TEXT_NAMES) or table.named(OTHER_NAMES) or worded or [0][: table.width == 1]
    if not candidates:
        raise InputError(f"{file} has no column of texts. Name one `text`, or pick one with `--column NAME`.")
    if any(sum(cell is not None for cell in cells) > 1 for cells in zip(*map(table.column, candidates))):
        raise InputError(f"{file} has several columns that could hold the texts. {_choices(table, candidates)}")
    return candidates


def _choices(table: Table, columns: list[int]) -> str:
    top = table.header or table.rows[0][1]
    described = ", ".join(f"{i + 1} ({excerpt(str(top[i]), 30) if i < len(top) else 'unnamed'})" for i in columns)
    return f"Candidates: {described}. Pick one with `--column NAME` (the parameter `column`), or by its number."


def _texts_of(file: Path, table: Table, columns: list[int]) -> list[str]:
    in_cells = file.suffix.lower() in (".csv", ".tsv", ".tab", ".xlsx", ".xlsm")
    unit, texts = "line" if in_cells else "record", []
    for (line, _), cells in zip(table.rows, zip(*map(table.column, columns))):
        cell: Any = next((cell for cell in cells if cell is not None), None)
        if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
            texts += cell  # an embeddings request with several inputs
        elif cell is None or (in_cells and cell == ""):  # a total or a row of units, more often than an empty text
            raise InputError(
                f"{file}, {unit} {line}, has no text. Fill it in or remove it; JSON can hold an empty one."
            )
        elif in_cells or type(cell) in (str, int, float):
            texts.append(str(cell))
        else:
            raise InputError(f"{file}, {unit} {line}, has a {type(cell).__name__} for a text. Give it a string.")
    return texts
