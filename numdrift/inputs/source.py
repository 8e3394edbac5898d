"""A file to read, what the user said about it, and what had to be guessed."""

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
    encoding_used: str = ""  # empty for UTF-8
    notes: list[str] = field(default_factory=list)  # reports show them, so they never quote the file

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @property
    def header_remedy(self) -> str:
        if self.has_parameters:
            return f"set the parameter `header` to the header's line number, or to `{NO_HEADER}`"
        return "put the columns' usual names in the first line"

    def text_file(self) -> TextFile:
        remedy = "Save it as UTF-8 or set the parameter `encoding`" if self.has_parameters else "Save it as UTF-8"
        file = TextFile(self.path, self.encoding, remedy)
        self.encoding_used = "" if file.is_utf8 else file.encoding
        if file.is_guess:
            self.notes.append(
                f"The file is not UTF-8, and was read as {file.encoding}, which is a guess. If letters look wrong,"
                f" s{remedy[1:]}."
            )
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
