"""The inputs that a user gives, in a file or a list. They are never trimmed or normalized."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from numdrift.inputs.cells import OTHER_NAMES, QUERY_NAMES, TEXT_NAMES, holds_media, key_of, pair_among
from numdrift.inputs.conversations import CONVERSATION_NAMES, as_request, conversations_in, is_conversation
from numdrift.inputs.formats import Format
from numdrift.inputs.limits import MOST_CHARACTERS, TEXT_GB, VECTOR_GB, check_bytes, check_rows
from numdrift.inputs.pipes import as_file
from numdrift.inputs.source import Source, header_setting
from numdrift.inputs.tables import read_table
from numdrift.inputs.tables.table import Names
from numdrift.inputs.text_columns import ONLY_TEXT, FileTexts, like, queries_in, texts_in
from numdrift.protocol.inputs import Given, Input, as_given
from numdrift.records.captures import EMBEDDINGS, capture_kind, load_captured_texts
from numdrift.records.errors import ContentError, InputError
from numdrift.records.sentences import Sentence
from numdrift.records.wording import excerpt

if TYPE_CHECKING:
    from numdrift.inputs.model import Model

CROSS_ENCODER_FIELDS = ("sentence_transformers", "sbert_ce_default_activation_function")
GIVE_PAIRS = "name the file's columns `query` and `document`, or in Python give (query, document) tuples"


@dataclass(frozen=True)
class Origin:
    """How texts were read."""

    file: str = ""
    column: Sentence = field(default_factory=Sentence)
    encoding: str = ""  # empty for UTF-8
    count: int = 0
    notes: list[Sentence] = field(default_factory=list)
    warnings: list[Sentence] = field(default_factory=list)  # the notes that need attention


def read_texts(
    path: str | os.PathLike[str], column: str = "", *, encoding: str = "", header: int | str = ""
) -> list[Any]:
    """Read texts from JSON Lines, JSON, CSV, TSV, Parquet, .xlsx, plain lines, or a numdrift capture.

    `column` is a column's name, or its number from 1. It is needed only where several could hold the texts.
    `encoding` and `header` (a line's number from 1, or "none") are needed only where the file leaves a doubt.
    A file whose rows have both a `query` and a `document` gives those pairs, for a reranker. One with `messages`, or
    with ShareGPT's `conversations`, gives each conversation as a dict, for a chat model. Any file may be gzipped.
    """
    texts, origin = read_with_origin(path, column, encoding, header)
    for note in origin.warnings + origin.notes:
        warnings.warn(f"{origin.file}: {note}", stacklevel=2)
    return texts


def read_with_origin(
    path: str | os.PathLike[str], column: str = "", encoding: str = "", header: int | str = ""
) -> tuple[list[Given], Origin]:
    with as_file(path, "texts", column_names(column)) as file:
        source = Source(file, encoding, header_setting(header), has_parameters=True)
        used = Sentence()
        unjudged: list[Sentence] = []
        if source.format.is_table:
            table = read_table(source, column_names(column))
            conversations = conversations_in(table, column)
            texts, used = (conversations, used) if conversations else texts_in(table, column)
            source.notes += table.notes
            unjudged = table.warnings
        else:
            texts = _without_columns(source)
        if column not in ("", "1") and not source.format.is_table:
            raise InputError(f"{file} is not read as a table, so it has no column `{excerpt(column)}`. Leave that out.")
        checked_texts(texts, str(file))
    return texts, Origin(os.fspath(path), used, source.encoding_used, len(texts), source.notes, unjudged)


def read_queries(path: str) -> list[Given]:
    """Those of a search. The parameters `column`, `encoding` and `header` are about another file."""
    names = [QUERY_NAMES, TEXT_NAMES, OTHER_NAMES]
    with as_file(path, "queries", names) as file:
        source = Source(file)
        queries = queries_in(read_table(source, names)) if source.format.is_table else _without_columns(source)
        return checked_texts(list(queries), str(file))


def _without_columns(source: Source) -> list[Given]:
    if source.format is Format.SAFETENSORS:
        return as_given(texts_of_capture(source.path))
    if source.format is not Format.LINES:
        raise InputError(
            f"Texts cannot be read from a {source.suffix} file. Save {source.path.name} as .xlsx, CSV or JSON Lines."
        )
    return _from_lines(source)


def column_names(column: str) -> Names:
    return [[key_of(column)]] if column and not column.isdecimal() else [TEXT_NAMES, OTHER_NAMES, CONVERSATION_NAMES]


def texts_of_capture(file: Path) -> list[Input]:
    check_bytes(file, VECTOR_GB)
    kind = capture_kind(file)
    if kind in ("", EMBEDDINGS):
        return load_captured_texts(file)
    from numdrift.records.captures import LOGPROBS, load_logprob_capture

    if kind != LOGPROBS:
        raise InputError(f"{file} is a capture of the kind `{excerpt(kind)}`, which has no texts. Leave `--texts` out.")
    return load_logprob_capture(file).inputs


def checked_texts(texts: list[Given], source: str) -> list[Given]:
    if not texts:
        raise InputError(f"{source} holds no texts. Add some, or check that it is the right file.")
    check_rows(source, len(texts))
    for row, given in enumerate(texts):
        text = json.dumps(given, ensure_ascii=False) if isinstance(given, dict) else given
        text = text if isinstance(text, str) else "".join(text)
        if len(text) > MOST_CHARACTERS:
            raise InputError(f"Text {row} of {source} has more than {MOST_CHARACTERS:,} characters. Split it.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(
                f"Text {row} of {source} holds half of a surrogate pair, which cannot be tokenized. Remove it."
            ) from None
    return texts


def _from_lines(source: Source) -> list[Given]:
    check_bytes(source.path, TEXT_GB)
    file = source.text_file()
    skipped = int(source.header) if source.header.isdecimal() else 0
    file.check_rows(skipped)
    return [line.rstrip("\r\n") for number, line in enumerate(file.lines()) if number >= skipped and line.strip()]


def as_texts(given: Iterable[Any], name: str = "texts") -> list[Input]:
    """A checked copy of the argument `name`: strings, conversations, or a reranker's pairs as tuples or dicts."""
    if isinstance(given, (str, bytes, os.PathLike)):
        raise InputError(f"`{name}` must be a list of strings. To read a file, use `numdrift.read_texts(path)`.")
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        advice = "Give its values as a list" if isinstance(given, Mapping) else "Give one"
        raise InputError(f"`{name}` must be a list of strings, and is {type(given).__name__}. {advice}.")
    rows = given.to_dict("records") if hasattr(given, "columns") else given  # type: ignore[attr-defined]
    texts = [_as_text(item, row, name) for row, item in enumerate(rows)]
    return like(given, [Input.of(text) for text in checked_texts(texts, f"`{name}`")])


def _as_text(item: Any, row: int, argument: str) -> Given:
    if isinstance(item, str):
        return item
    if isinstance(item, Input):
        return item.as_given()
    sides, called = item, f"Text {row} of `{argument}`"
    if is_conversation(item):
        try:
            return as_request(item)[0]
        except ContentError as error:
            raise InputError(f"{called} {error}.") from None
    if isinstance(item, Mapping):
        names = list(item)
        pair = [names[index] for index in pair_among(dict(enumerate(map(key_of, names))))]
        if media := [str(name) for name in names if name not in pair and holds_media(name, item[name])]:
            raise InputError(f"{called} has an image, sound or video in `{excerpt(media[0])}`. {ONLY_TEXT} Remove it.")
        sides = [item[name] for name in pair]
    if isinstance(sides, (tuple, list)) and len(sides) == 2 and all(isinstance(side, str) for side in sides):
        return (sides[0], sides[1])
    raise InputError(
        f"{called} is {type(item).__name__}, not a string or a pair (`query`, `document`), and has no `messages`."
        " Remove or convert it."
    )


def is_reranker(model: Model) -> bool:
    """One that says so. The files of many, such as BGE's, are just those of a classifier with one label."""
    if not (model.is_scorer and model.config and len(model.labels) == 1):
        return False
    is_cross_encoder = model.declares_pooling or any(field in model.config for field in CROSS_ENCODER_FIELDS)
    is_called_so = re.search("rerank|cross.?encoder", PurePath(model.source.name).name, re.IGNORECASE)
    return is_cross_encoder or not model.source.classifies or bool(is_called_so)


def check_sides(model: Model, texts: list[Input], source: str = "texts", generates: bool = False) -> None:
    """Refuse all but pairs for a reranker, and all but texts for others. Where it `generates`, conversations do too."""
    if not generates and any(text.is_conversation for text in texts):
        raise InputError(
            f"Some of the {source} are conversations, which only a chat model's `logprob_parity` and `bisect` take."
            " Give plain texts here."
        )
    if pairs := sum(text.is_pair for text in texts):
        if pairs < len(texts) or not model.is_scorer:
            raise InputError(
                f"Some of the {source} are a query with a document, which only a reranker takes, and then for all. To"
                " use one side, pick its column with `--column NAME`."
            )
    elif is_reranker(model):
        raise InputError(
            f"{model.source.name} is a reranker, which scores a query with a document, and the {source} are not pairs."
            f" To give pairs, {GIVE_PAIRS}."
        )
    elif isinstance(texts, FileTexts) and texts.unread and model.is_scorer and len(model.labels) == 1:
        raise InputError(
            f"{model.source.name} gives one score, as a reranker does, and the {source} came with other words that"
            f" would not be judged, in column {texts.unread}. If it scores pairs, {GIVE_PAIRS}. If it scores single"
            " texts, pick their column with `--column NAME`."
        )
