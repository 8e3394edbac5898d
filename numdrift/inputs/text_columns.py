"""Which columns of a table are its texts, or the two sides of its pairs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

from numdrift.inputs.cells import (
    INPUT_NAMES,
    OTHER_NAMES,
    QUERY_NAMES,
    TEXT_NAMES,
    as_list,
    holds_media,
    is_blank,
    is_document_name,
    is_media_name,
    is_missing,
    key_of,
    pair_among,
    printed_list,
)
from numdrift.inputs.limits import check_rows
from numdrift.inputs.tables.table import Row, Table, column_of
from numdrift.protocol.inputs import Given
from numdrift.records.errors import InputError
from numdrift.records.sentences import Public, Sentence, UserText, say
from numdrift.records.wording import excerpt, listing

MOST_COLUMNS_NAMED = 5
ONLY_TEXT = "numdrift judges only text."
FOR_PAIRS = "For a reranker's pairs, name two columns `query` and `document`."

Item = TypeVar("Item")


class FileTexts(list[Item]):
    """Texts that know what else their table held."""

    def __init__(self, texts: list[Item], unread: str, custom_ids: list[str]) -> None:
        super().__init__(texts)
        self.unread = unread  # the other columns of prose, unless the user chose this one
        self.custom_ids = custom_ids  # by text, the request of a batch that sent it


def like(original: object, converted: list[Item]) -> list[Item]:
    """The same texts in another form, which still know what `original` knew of its table."""
    return FileTexts(converted, original.unread, original.custom_ids) if isinstance(original, FileTexts) else converted


def texts_in(table: Table, column: str) -> tuple[list[Given], Sentence]:
    """The texts, and what to call their column. `column` is the user's choice."""
    pair = [] if column else _pair_columns(table)
    if not column:
        _refuse_media(table, pair)
    if not pair and key_of(column) not in map(key_of, filter(None, table.header or [])):
        table.refuse_doubt()
    columns = pair or _choose_columns(table, column)
    if not (column or pair):
        _refuse_one_side(table, columns)
    unread = [] if column else _prose_beside(table, columns)
    if unread:
        named = listing([index + 1 for index in unread])
        if table.header and not table.header_is_guessed:
            named = UserText(table.described(unread), stand_in=named)
        judged = say("pairs") if pair else say("texts")
        table.warnings.append(say("The {} are judged without the words in column {}.", judged, named))
    if pair:
        texts = _pairs(table, pair)
    else:
        singles, custom_ids = _single_texts(table, columns)
        texts = list(singles)
        if unread or custom_ids:
            texts = FileTexts(texts, table.described(unread) if unread else "", custom_ids)
    return texts, say(", ").join(_column_name(table, index) for index in columns[:MOST_COLUMNS_NAMED])


def _column_name(table: Table, index: int) -> Sentence:
    """Its number, where a name could be a text that was taken for the header. Only a usual name is public."""
    name = table.header[index] if table.header and not table.header_is_guessed else ""
    if not name:
        return Public(index + 1)
    return Public(excerpt(name)) if key_of(name) in INPUT_NAMES else UserText(excerpt(name))


def queries_in(table: Table) -> list[str]:
    """For a search, which has no use for the answers or documents beside them."""
    worded = table.worded_columns()
    named = ([i for i in table.named(names) if i in worded] for names in (QUERY_NAMES, TEXT_NAMES, OTHER_NAMES))
    columns = next(named) or _pair_columns(table)[:1] or next(filter(None, named), worded)
    if len(columns) != 1:
        raise InputError(f"It is not clear which column of {table.path} holds the queries. Name just one `query`.")
    if columns != table.named(QUERY_NAMES):
        table.refuse_doubt()
    _refuse_media(table, columns)
    return _single_texts(table, columns)[0]


def _rows(table: Table, columns: list[int]) -> Iterator[Row]:
    """A column of printed lists is read as it would be from JSON."""
    sampled = (column_of(table.sample, index) for index in columns)
    are_printed = [table.in_cells and all(printed_list(cell) is not None for cell in cells) for cells in sampled]
    if not any(are_printed):
        return table.rows(columns)
    return (
        (number, [(is_printed and printed_list(cell)) or cell for is_printed, cell in zip(are_printed, cells)])
        for number, cells in table.rows(columns)
    )


def _single_texts(table: Table, columns: list[int]) -> tuple[list[str], list[str]]:
    """The texts, and the `custom_id` of each if they have one."""
    texts: list[str] = []
    custom_ids: list[str] = []
    ids = table.named(["custom_id"])[:1]
    for number, cells in _rows(table, columns + ids):
        filled = [cell for cell in cells[: len(columns)] if not is_missing(cell)] or [None]
        if len(filled) > 1:
            choices = _choices(table, columns)
            raise InputError(f"{table.path} has several columns that could hold the texts. {choices} {FOR_PAIRS}")
        if isinstance(filled[0], list) and all(isinstance(item, str) for item in filled[0]):
            texts += filled[0]  # an embeddings request with several inputs
            check_rows(table.path, len(texts), is_all=False)
        else:
            texts.append(table.text_in(number, filled[0]))
        if ids:
            custom_ids += [str(cells[-1])] * (len(texts) - len(custom_ids))
    return texts, custom_ids


def _pair_columns(table: Table) -> list[int]:
    """The query's and the document's, unless the rows fill either one or the other."""
    if table.header is None:  # JSON has no header for a list of pairs, as `CrossEncoder` takes it
        columns = [0, 1] if not table.in_cells and table.width == 2 and table.worded_columns() == [0, 1] else []
    else:
        numeric = {i for i in range(table.width) if column_of(table.sample, i)} - set(table.worded_columns())
        columns = pair_among({i: key_of(name) for i, name in enumerate(table.header) if i not in numeric})
    lacks_documents = columns and not column_of(table.sample, columns[1])
    return columns if lacks_documents or _share_a_row(table, columns) else []


def _share_a_row(table: Table, columns: list[int]) -> bool:
    return any(
        all(index < len(cells) and not is_missing(cells[index]) and cells[index] != "" for index in columns)
        for _, cells in table.sample
    )


def _refuse_one_side(table: Table, read: list[int]) -> None:
    """Queries beside several columns of documents give no pairs, and none of the columns is the text."""
    names = {index: key_of(table.header[index]) for index in table.worded_columns()} if table.header else {}
    queries = [index for index, name in names.items() if name in QUERY_NAMES]
    documents = [index for index, name in names.items() if is_document_name(name)]
    sides = sorted(queries + documents)
    if set(read) & set(sides) and any(_share_a_row(table, [query, other]) for query in queries for other in documents):
        raise InputError(f"{table.path} has queries beside documents. {_choices(table, sides)} {FOR_PAIRS}")


def _pairs(table: Table, columns: list[int]) -> list[Given]:
    """A row may list several documents, as a request to rerank does, or as many queries as documents."""
    pairs: list[Given] = []
    for number, (first, second) in _rows(table, columns):
        queries = [_side(table, number, query, "query") for query in as_list(first)]
        documents = as_list(second)
        if len(queries) not in (1, len(documents)):
            raise table.refusal(number, "lists queries and documents that do not pair up. Give a row for each query")
        for index, document in enumerate(documents):
            pairs.append((queries[index % len(queries)], _side(table, number, document, "document")))
        check_rows(table.path, len(pairs), is_all=False)
    return pairs


def _side(table: Table, number: int, cell: Any, noun: str) -> str:
    if isinstance(cell, dict) and holds_media("", [{name: value for name, value in cell.items() if name != "text"}]):
        raise table.refusal(number, f"has an image, sound or video in a {noun}. {ONLY_TEXT} Remove it")
    is_wrapped = isinstance(cell, dict) and "text" in cell and not cell.get("title")  # a title may count as text
    return table.text_in(number, cell["text"] if is_wrapped else cell, noun)


def _refuse_media(table: Table, pair: list[int]) -> None:
    if table.width <= 1 and not table.header:
        return
    worded = table.named(TEXT_NAMES + OTHER_NAMES) + pair
    for index in range(table.width):
        name = table.header[index] if table.header else ""
        cells = column_of(table.sample, index)
        if index in worded:  # a text may well be a file's name
            cells = [cell for cell in cells if isinstance(cell, (dict, list)) and _has_records(cell)]
        is_media = any(holds_media(name, cell) for cell in cells)
        if not is_media and is_media_name(name):  # the rows that have one may come late
            is_media = any(holds_media(name, late[0]) for _, late in table.rows([index]))
        if is_media:
            remedy = "Remove that column" if pair else "To judge a column of texts alone, pick it with `--column NAME`"
            raise InputError(
                f"{table.path} holds images, sound or video in column {table.described([index])}. {ONLY_TEXT} {remedy}."
            )


def _has_records(cell: dict[str, Any] | list[Any]) -> bool:
    return isinstance(cell, dict) or any(isinstance(item, dict) for item in cell)


def _prose_beside(table: Table, read: list[int]) -> list[int]:
    """Other columns with several words in a cell. Ids and labels have one."""

    def is_prose(cell: Any) -> bool:
        if isinstance(cell, (list, dict)):
            return any(map(is_prose, cell.values() if isinstance(cell, dict) else cell))
        if not isinstance(cell, str) or is_blank(cell):
            return False
        words = [word for word in cell.split(maxsplit=20) if word[0].isalpha()]
        return len(words) > 1 or (len(cell) > 3 and not cell.isascii())  # some scripts have no spaces

    return [i for i in range(table.width) if i not in read and any(map(is_prose, column_of(table.sample, i)))]


def _choose_columns(table: Table, column: str) -> list[int]:
    """The column of texts. Several may be, where each record fills just one of them."""
    if not column:
        if candidates := table.named(TEXT_NAMES) or table.named(OTHER_NAMES) or table.worded_columns():
            is_input = candidates == table.named(["input"])  # which beside an instruction is only a part of the text
            return table.named(["instruction", "input"]) if is_input else candidates
        if table.width == 1 and not table.header:
            return [0]
        raise InputError(f"{table.path} has no column of texts. Name one `text`, or pick one with `--column NAME`.")
    exact = [index for index, name in enumerate(table.header or []) if name == column]
    by_number = [index for index in range(table.width) if str(index + 1) == column.lstrip("0")]
    if candidates := exact or table.named([key_of(column)]) or by_number:
        return candidates
    choices = _choices(table, table.worded_columns() or list(range(table.width)))
    raise InputError(f"{table.path} has no column `{excerpt(column)}`. {choices}")


def _choices(table: Table, columns: list[int]) -> str:
    return (
        f"Candidates: {table.described(columns)}. Pick one with `--column NAME` (the parameter `column`), or by its"
        " number."
    )
