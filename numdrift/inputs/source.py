"""A file to read: what the user said about it, and its bytes as text, a piece at a time."""

from __future__ import annotations

import codecs
import functools
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import chardet

from numdrift.inputs.formats import Format, refuse_other_formats
from numdrift.inputs.limits import MOST_CHARACTERS, MOST_TEXTS, check_count
from numdrift.records.errors import InputError
from numdrift.records.files import user_path
from numdrift.records.public_names import marked_setting
from numdrift.records.sentences import Private, Public, Sentence, say
from numdrift.records.wording import excerpt

# Below this, chardet takes mostly English text for Western European, whatever encoding its few other words are in.
LEAST_CONFIDENCE = 0.9


NO_HEADER = "none"


def existing_file(path: str | os.PathLike[str], holding: str) -> Path:
    file = user_path(path)
    name = Private(excerpt(str(file), 300), marked_setting("path", str(file)).public())
    subject = say("The file of {}, {},", Public(holding), name)
    if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        if os.path.isdir(file):  # noqa: PTH112
            problem = say("is a folder")
        elif os.path.exists(file):  # noqa: PTH110
            problem = say("is not a regular file")
        else:
            problem = say("does not exist")
        folder = Private(Path.cwd(), "the working folder")
        raise InputError(say("{} {}. Check the path; it is read from {}.", subject, problem, folder))
    if not os.access(file, os.R_OK):
        raise InputError(say("{} is not readable. Change its permissions.", subject))
    return file


def codec_name(encoding: str) -> str:
    try:
        "".encode(encoding)  # which also refuses codecs that are not for text, such as `hex`
        return codecs.lookup(encoding).name
    except (LookupError, ValueError):
        raise InputError(
            f"`encoding` cannot be `{excerpt(encoding)}`. Give a name such as utf-8, windows-1251, latin-2 or gbk."
        ) from None


def _blocks(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(functools.partial(file.read, size), b"")


def _detected(path: Path) -> str:
    """Unless chardet is sure of another encoding, the file must be UTF-8, and `TextFile` refuses it if it is not."""
    with path.open("rb") as file:
        found = chardet.detect(file.read(chardet.DEFAULT_MAX_BYTES), encoding_era=chardet.EncodingEra.MODERN_WEB)
    name = found["encoding"]
    if name and name != "ascii" and found["confidence"] >= LEAST_CONFIDENCE:
        return name
    return "utf-8"


class TextFile:
    """A file that is known to decode. `remedy` is what to do about a wrong encoding.

    In a file of which only `numbers` are read, a letter that does not decode is of no account.
    """

    def __init__(
        self, path: Path, encoding: str = "", remedy: str = "Save it as UTF-8", *, numbers: bool = False
    ) -> None:
        refuse_other_formats(path)
        self.path, self.encoding = path, encoding or _detected(path)
        self._errors = "replace" if numbers else "strict"
        codec = codec_name(self.encoding)
        self.is_utf8 = codec in ("utf-8", "utf-8-sig")
        self.line_feeds = self.returns = self.return_feeds = 0
        decoder, last = codecs.getincrementaldecoder(codec)(self._errors), ""
        for block in itertools.chain(_blocks(path, 2**16), [b""]):
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeError as error:
                before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
                line = self.line_feeds + before.count(b"\n") + 1
                raise InputError(
                    f"{path}, line {line}, is not {self.encoding}: the file has another encoding, mixes encodings or"
                    f" is not text. {remedy}."
                ) from None
            if "\0" in text:
                raise InputError(f"{path} is not a text file. {remedy}, or give it the right file extension.")
            self.line_feeds += text.count("\n")
            self.returns += text.count("\r")
            self.return_feeds += (last + text).count("\r\n")
            last = text[-1:] or last

    @property
    def most_lines(self) -> int:
        return self.line_feeds + self.returns - self.return_feeds + 1

    def check_rows(self, headings: int = 0) -> None:
        """For a file with a row on each line. Counting them is much quicker than parsing them."""
        if self.most_lines > MOST_TEXTS:
            check_count(self.path, (line for line in self.lines() if line.strip()), headings)

    def pieces(self, size: int = 2**16) -> Iterator[str]:
        with self.path.open(encoding=self.encoding, errors=self._errors, newline="") as file:
            yield from iter(functools.partial(file.read, size), "")

    def lines(self) -> Iterator[str]:
        """The lines with their endings. If no line ends in a bare LF, all endings become LF."""
        converted = self.line_feeds == self.return_feeds
        newline: str | None = ""
        if converted:
            newline = "\n" if self.line_feeds else None
        with self.path.open(encoding=self.encoding, errors=self._errors, newline=newline) as file:
            for number, line in enumerate(iter(functools.partial(file.readline, 2 * MOST_CHARACTERS), ""), 1):
                if len(line) == 2 * MOST_CHARACTERS:
                    raise InputError(
                        f"{self.path}, line {number}, has more than {MOST_CHARACTERS:,} characters. Split it."
                    )
                line = line.lstrip("\ufeff") if number == 1 else line
                line = line.removesuffix("\x1a")  # DOS's end of file: any other line ends otherwise
                if converted and "\r" in line:
                    yield from (part + "\n" for part in line.rstrip("\r\n").split("\r"))
                else:
                    yield line


def read_text(path: Path) -> str:
    return "".join(TextFile(path).lines())


@dataclass
class Source:
    path: Path
    encoding: str = ""  # empty to detect it
    header: str = ""  # a line's number, NO_HEADER, or empty to find it
    has_parameters: bool = False  # whether `encoding` and `header` apply to this file, as they do to texts
    holds_numbers: bool = False  # scores or vectors: no text in it is judged
    encoding_used: str = ""  # empty for UTF-8
    notes: list[Sentence] = field(default_factory=list)

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @property
    def format(self) -> Format:
        return Format.of(self.path)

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
