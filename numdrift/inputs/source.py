"""A file to read, what the user said about it, and how it was read."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from numdrift.inputs.decoding import TextFile
from numdrift.records.errors import InputError
from numdrift.records.wording import excerpt

NO_HEADER = "none"


@dataclass
class Source:
    path: Path
    encoding: str = ""  # empty to detect it
    header: str = ""  # a line's number, NO_HEADER, or empty to find it
    has_parameters: bool = False  # whether `encoding` and `header` apply to this file, as they do to texts
    holds_numbers: bool = False  # scores or vectors: no text in it is judged
    encoding_used: str = ""  # empty for UTF-8
    notes: list[str] = field(default_factory=list)  # reports show them, so they never quote the file

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @property
    def header_remedy(self) -> str:
        if self.has_parameters:
            return (
                f"Give the header's line number, as in `--header 1`, or `--header {NO_HEADER}` (the parameter `header`)"
            )
        return "Put the columns' usual names in the first line"

    def text_file(self) -> TextFile:
        remedy = "Save it as UTF-8"
        if self.has_parameters:
            remedy += ", or name its encoding, as in `--encoding windows-1252` (the parameter `encoding`)"
        file = TextFile(self.path, self.encoding, remedy, numbers=self.holds_numbers)
        self.encoding_used = "" if file.is_utf8 else file.encoding
        return file


def header_setting(value: object) -> str:
    """A `header` parameter in the form that `Source` takes."""
    word = "" if value is None else str(value).strip().lower()
    word = {"false": NO_HEADER, "no": NO_HEADER, "true": "1", "yes": "1"}.get(word, word)
    if word not in ("", NO_HEADER) and not (word.isdecimal() and len(word) < 9 and int(word) > 0):
        raise InputError(
            f"`header` cannot be `{excerpt(word)}`. Give the header's line number, counted from 1, or `{NO_HEADER}`."
        )
    return word
