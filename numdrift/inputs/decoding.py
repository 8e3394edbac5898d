"""Bytes to text, and text to JSON, however the file was saved."""

from __future__ import annotations

import codecs
import json
import os
import re
from pathlib import Path
from typing import Any

from numdrift.records.errors import InputError
from numdrift.records.files import user_path

MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def existing_file(path: str | os.PathLike[str], holding: str) -> Path:
    file = user_path(path)
    if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        problem = "is a folder" if os.path.isdir(file) else "does not exist"  # noqa: PTH112
        raise InputError(f"The file of {holding}, {file}, {problem}. Check the path; it is read from {Path.cwd()}.")
    if not os.access(file, os.R_OK):
        raise InputError(f"The file of {holding}, {file}, may not be read. Change its permissions.")
    return file


def read_text(path: Path) -> str:
    raw = path.read_bytes()
    try:
        text = raw.decode(_encoding(raw))
    except UnicodeDecodeError:
        raise InputError(f"{path} mixes encodings or is not text. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as UTF-8 text, or give it the right file extension.")
    return text.lstrip("\ufeff").removesuffix("\x1a")


def _encoding(raw: bytes) -> str:
    for mark, encoding in MARKS:
        if raw.startswith(mark):
            return encoding
    even, odd = raw[:4096:2].count(0), raw[1:4096:2].count(0)
    if len(raw) % 2 == 0 and max(even, odd) > max(4 * min(even, odd), len(raw[:4096]) // 32, 1):
        return "utf-16-le" if odd > even else "utf-16-be"
    lenient = raw.decode("utf-8", "replace")
    broken = lenient.count("\ufffd") - raw.count("\ufffd".encode())
    whole = len(re.findall(r"[^\x00-\x7f\ufffd]", lenient))
    # Mostly UTF-8 with a few bad bytes is damage; reading that as Windows-1252 would garble the rest silently.
    return "cp1252" if broken > whole else "utf-8"


def split_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, this leaves form feeds and Unicode separators inside their text."""
    return re.split(r"\r*\n|\r", text)


def read_json_values(path: Path) -> list[Any]:
    """Every JSON value in a file: one for JSON, one a line for JSON Lines."""
    text, decoder, values, position = read_text(path), json.JSONDecoder(), [], 0
    gap = re.compile(r"[\s\ufeff]*")  # joined files leave byte-order marks between lines
    while (position := gap.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
                "Fix that line, or export the file again."
            ) from None
        except (RecursionError, ValueError):
            raise InputError(f"{path} nests too deeply or holds an absurd number. Export it again.") from None
        values.append(value)
    return values
