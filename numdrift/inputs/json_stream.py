"""JSON, an item at a time. `json.load` needs many times a file's size, and ijson refuses the NaN that Python writes."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numdrift.inputs.limits import MOST_TEXTS, check_count, check_rows
from numdrift.inputs.source import TextFile
from numdrift.records.errors import InputError

NEXT_CHARACTER = re.compile(r"[^\s\ufeff\x1a]")  # joined files leave byte-order marks between lines
LONGEST_TOKEN = 32  # a number or word that ends this near to the buffer's end may have been cut
MOST_FIELDS = 1000
PREVIEW_ITEMS = 16

Item = tuple[str | None, Any]  # the key, which a list's items lack, and the value


class Cursor:
    """A position in a JSON file."""

    def __init__(self, file: TextFile) -> None:
        self.path, self._pieces, self._decode = file.path, file.pieces(), json.JSONDecoder().raw_decode
        self._text, self._at, self._lines_before, self._columns_before = "", 0, 0, 0

    @property
    def line(self) -> int:
        return self._lines_before + self._text.count("\n", 0, self._at) + 1

    @property
    def _column(self) -> int:
        start = self._text.rfind("\n", 0, self._at) + 1
        return self._at - start + 1 + (0 if start else self._columns_before)

    def _read_more(self) -> bool:
        """At least doubles what is unread, so that a long value is not parsed over and over."""
        more = "".join(itertools.islice(self._pieces, 1 + (len(self._text) - self._at) // 2**16))
        if more:
            self._lines_before, self._columns_before = self.line - 1, self._column - 1
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _invalid(self, problem: str) -> InputError:
        return InputError(
            f"{self.path} is not valid JSON at line {self.line}, column {self._column}: {problem}. "
            "Fix that line, or export the file again."
        )

    def peek(self) -> str:
        """The next character other than whitespace; empty at the end."""
        while not (found := NEXT_CHARACTER.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _take(self, *expected: str) -> str:
        if (character := self.peek()) not in expected:
            raise self._invalid(f"Expecting {' or '.join(map(repr, expected))}")
        self._at += 1
        return character

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._text) - LONGEST_TOKEN or error.msg.startswith("Unterminated")
                if may_be_cut and self._read_more():
                    continue
                self._at = error.pos
                raise self._invalid(error.msg) from None
            except (RecursionError, ValueError):
                raise InputError(
                    f"{self.path} nests too deeply or holds a number that is too long. Export it again."
                ) from None
            if end < len(self._text) - LONGEST_TOKEN or not self._read_more():
                self._at = end
                return value

    def members(self) -> Iterator[str | None]:
        """Stops before each value of the list or object that starts here. The caller must read that value."""
        closer = "]" if self._take("[", "{") == "[" else "}"
        if self.peek() == closer:
            self._at += 1
            return
        while True:
            key = None
            if closer == "}":
                if self.peek() != '"':
                    raise self._invalid("Expecting a name in double quotes")
                key = self.value()
                self._take(":")
            yield key
            if self._take(",", closer) == closer:
                return

    def items(self) -> Iterator[Item]:
        """Those of the list or object that starts here. Any other value is its own only item."""
        if self.peek() not in ("[", "{"):
            yield None, self.value()
            return
        for key in self.members():
            yield key, self.value()


@dataclass
class Field:
    """One field of an object: what opens its value, and its first items, cut short."""

    opener: str
    keys: list[str | None] = field(default_factory=list)
    preview: list[Any] = field(default_factory=list)
    length: int = 0

    @property
    def is_container(self) -> bool:
        return self.opener in ("[", "{")


class JsonFile:
    """Rows one after another, a list of rows, or one object, whose `fields` may hold them."""

    def __init__(self, file: TextFile) -> None:
        self.file, self.path = file, file.path
        if file.most_lines > MOST_TEXTS:  # much quicker than parsing them
            check_count(self.path, (line for line in file.lines() if line[:1] in ("{", "[", '"')), headings=1)
        cursor, fields = Cursor(file), {}
        opener = cursor.peek()
        if opener == "{":
            for number, name in enumerate(cursor.members(), 1):
                check_rows(self.path, number, is_all=False)
                outline = self._outline(cursor)
                if number <= MOST_FIELDS:
                    fields[str(name)] = outline
        elif opener == "[":
            self._outline(cursor)
        self.is_lines = opener not in ("[", "{") or bool(cursor.peek())
        self.fields: dict[str, Field] = {} if self.is_lines else fields

    def _outline(self, cursor: Cursor) -> Field:
        outline = Field(cursor.peek())
        for key, value in itertools.islice(cursor.items(), MOST_TEXTS + 1):
            outline.length += 1
            if outline.length <= PREVIEW_ITEMS:
                outline.keys.append(key)
                outline.preview.append(_cut_short(value))
        check_rows(self.path, outline.length, is_all=False)
        return outline

    def items(self, name: str | None = None) -> Iterator[Item]:
        """The file's own, or those of one of its `fields`."""
        cursor = Cursor(self.file)
        if self.is_lines:
            while cursor.peek():
                yield None, cursor.value()
        elif name is None:
            yield from cursor.items()
        else:
            for key in cursor.members():
                if key == name:
                    yield from cursor.items()
                    return
                for _ in cursor.items():
                    pass

    def values(self, name: str | None = None) -> Iterator[Any]:
        return (value for _, value in self.items(name))

    def whole(self) -> Any:
        return Cursor(self.file).value()

    def place(self, number: int) -> str:
        """Where the record of this number is, for a message."""
        if not self.is_lines:
            return f"record {number}"
        cursor = Cursor(self.file)
        for _ in range(number - 1):
            cursor.value()
        cursor.peek()
        return f"line {cursor.line}, record {number}"


def _cut_short(value: Any) -> Any:
    if isinstance(value, dict):
        return dict.fromkeys(itertools.islice(value, PREVIEW_ITEMS))
    if isinstance(value, list):
        return [type(item)() if isinstance(item, (list, dict)) else _cut_short(item) for item in value[:2]]
    return value[:100] if isinstance(value, str) else value


def read_json_values(path: Path) -> list[Any]:
    """Every JSON value in a file: one for JSON, one a line for JSON Lines."""
    cursor = Cursor(TextFile(path))
    return [cursor.value() for _ in iter(cursor.peek, "")]
