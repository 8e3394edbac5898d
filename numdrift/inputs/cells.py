"""What a cell holds, and what people call their columns. Names are spelt as `key_of` gives them.

The reference takes only text, so images, sound and video beside the texts must not pass unnoticed.
"""

from __future__ import annotations

import ast
import json
import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

LONGEST_NAME = 200
PLACEHOLDERS = ("n/a", "#n/a", "na", "nan", "null", "none", "_", "?")  # as `key_of` spells them
STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
PRINTED_STRINGS = re.compile(rf"\[\s*(?:(?:{STRING})[\s,]*)*+\]")
PRINTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:""")

TEXT_NAMES = ("text", "text_input", "prompt", "input")
OTHER_NAMES = ("texts", "inputs", "prompts", "sentence", "sentences", "content", "document", "passage", "query")

STEMS = ("sentence", "text", "sent", "s")
FIRST_NAMES = tuple(stem + end for stem in STEMS for end in ("1", "_1", "_a"))
SECOND_NAMES = tuple(stem + end for stem in STEMS for end in ("2", "_2", "_b"))

QUERY_NAMES = ("query", "queries", "query_text", "search_query", "question", "questions", "anchor")
# The likeliest first: of `question`, `context` and `answer`, a reranker takes the first two.
DOCUMENT_NAMES = (
    ("document", "documents", "document_text", "doc", "docs", "doc_text", "passage", "passages", "passage_text"),
    ("text", "texts", "content", "context", "contexts", "chunk", "chunks", "paragraph", "candidate", "candidates"),
    ("answer", "answers", "positive", "positives", "pos", "negative", "negatives", "neg"),
)
TWINS = (*zip(FIRST_NAMES, SECOND_NAMES), ("text", "text_pair"), ("premise", "hypothesis"))
INPUT_NAMES = frozenset().union(TEXT_NAMES, OTHER_NAMES, QUERY_NAMES, *DOCUMENT_NAMES, *TWINS)

MEDIA_NAME = re.compile(
    r"((\w+_)?(image|img|picture|photo|screenshot|audio|(?<!of_)speech|video|pixel_value|multi_?modal)|mm)s?"
    r"(_?(url|uri|path|file|filename|name|byte|data|base64|b64|input|embed|grid_thw|\d+)s?)?"
)

MEDIA_SUFFIX = r"\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|mov|avi|mkv|webm)"
MEDIA_STRING = re.compile(
    r"data:(image|audio|video)/|iVBORw0KGgo|/9j/4"  # the last two are PNG and JPEG in base64
    rf"|\S{{1,2000}}{MEDIA_SUFFIX}(\?\S*)?\Z",
    re.IGNORECASE,
)
# These may stand for anything, so they count only under a name of media.
FILE_OR_DATA = re.compile(
    rf".{{1,2000}}{MEDIA_SUFFIX}|[\w-]+\.[a-z][a-z\d]{{1,4}}"  # a file's name
    r"|\w+://\S+|data:\S+"
    r"|(?![a-z]+/[a-z]+\Z)(?=.*[a-z])[\w.~:-]*[/\\][\w.~:/\\-]+"  # a path, unlike `yes/no` and `3/4`
    r"|[a-z\d+/_-]{64,}={0,2}"  # base64
    r"|(\[+\s*[-\d'\"{]|\{['\"]|b['\"])(?s:.*)[]}'\"]",  # an array, a record or bytes, printed into a cell
    re.IGNORECASE | re.ASCII,
)
MEDIA_BYTES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"fLaC", b"OggS", b"ID3")


@dataclass(frozen=True)
class Formula:
    """A workbook's cell that starts with `=`, and has no result that can stand for it."""

    typed: str
    result: Any  # None or 0 where the program that wrote it computes nothing, or an error such as #NAME?

    def __str__(self) -> str:
        return self.typed


def key_of(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(name)[:LONGEST_NAME].lstrip("\ufeff").strip().casefold())


def as_list(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and (not cell or cell.isspace()))


def as_number(cell: Any) -> float | None:
    """None for anything but a finite number."""
    cell = cell.result if isinstance(cell, Formula) else cell
    try:
        number = float(cell.replace(",", ".").replace("−", "-") if isinstance(cell, str) else cell)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def is_missing(cell: Any) -> bool:
    """pandas writes NaN for a value that is not there."""
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def is_placeholder(cell: Any) -> bool:
    """What people type for a number that they lack."""
    return key_of(cell) in PLACEHOLDERS


def counts_up(cells: list[Any]) -> bool:
    """Whether the cells are whole numbers, each one above the last, as row numbers are."""
    numbers = [as_number(cell) for cell in cells]
    first = numbers[0] if len(numbers) > 1 else None
    return first is not None and first.is_integer() and numbers == [first + step for step in range(len(numbers))]


def printed_list(cell: Any) -> list[Any] | None:
    """The strings of a list as JSON, Python or NumPy prints it, which is how pandas saves one in a cell."""
    if not isinstance(cell, str) or not cell.startswith("["):
        return None
    if not PRINTED_STRINGS.fullmatch(cell):
        return None
    try:
        return [_unquoted(string) for string in re.findall(STRING, cell)]
    except (SyntaxError, ValueError):
        return None


def _unquoted(string: str) -> str:
    try:
        return str(json.loads(string))
    except ValueError:
        return str(ast.literal_eval(string))


def is_document_name(name: str) -> bool:
    """By its last word, as in `hard_negatives` and `passage_2`, and not in `doc_id`."""
    last = name.rstrip("_0123456789").rpartition("_")[2]
    return name not in QUERY_NAMES and any(last in group for group in DOCUMENT_NAMES)


def pair_among(names: Mapping[int, str]) -> list[int]:
    """The columns of a pair's two sides, where the names leave no doubt. `names` are those of the columns of words."""

    def named(*wanted: str) -> list[int]:
        return [index for index, name in names.items() if name in wanted]

    queries = named(*QUERY_NAMES)
    documents = next(filter(None, (named(*group) for group in DOCUMENT_NAMES)), [])
    if queries and documents:
        candidates = [(queries, documents)]
    else:
        candidates = [(named(first), named(second)) for first, second in TWINS]
    pair = next((first + second for first, second in candidates if len(first) == len(second) == 1), [])
    # A `prompt` beside a question and its answer is the text, which was made of them.
    has_own_text = not set(named(*TEXT_NAMES)) <= set(pair)
    is_plain = pair and names[pair[0]] == "query" and names[pair[1]] in DOCUMENT_NAMES[0] + DOCUMENT_NAMES[1]
    return pair if is_plain or not has_own_text else []


def is_media_name(name: Any) -> bool:
    return bool(MEDIA_NAME.fullmatch(key_of(name)))


def holds_media(name: Any, cell: Any) -> bool:
    """By what the field holds, at any depth. Its name alone is not enough: `speech` and `has_image` hold words."""
    if is_blank(cell) or isinstance(cell, numbers.Number):
        return False
    if isinstance(cell, str):
        return bool(MEDIA_STRING.match(cell) or (is_media_name(name) and FILE_OR_DATA.fullmatch(cell)))
    if isinstance(cell, dict):
        inherits = is_media_name(name)
        return any(holds_media(name if inherits else own, value) for own, value in cell.items())
    if isinstance(cell, (list, tuple)):
        if is_media_name(name):
            return any(map(_is_filled, cell))
        is_vector = bool(cell) and isinstance(cell[0], numbers.Number)
        return not is_vector and any(_is_media_part(item) or holds_media(name, item) for item in cell)
    return is_media_name(name) or (isinstance(cell, bytes) and cell.startswith(MEDIA_BYTES))


def _is_filled(item: Any) -> bool:
    return any(map(_is_filled, item)) if isinstance(item, (list, tuple)) else not is_blank(item)


def _is_media_part(item: Any) -> bool:
    """Of a message's content, where the image itself may be given elsewhere."""
    return isinstance(item, dict) and is_media_name(item.get("type", ""))
