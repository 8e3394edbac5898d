"""Which input a saved row belongs to. A reranker sorts its results by score, and so do people."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from numdrift.inputs.limits import MOST_COLUMNS
from numdrift.inputs.names import DOCUMENT_NAMES, OTHER_NAMES, QUERY_NAMES, TEXT_NAMES, TWINS, pair_among
from numdrift.inputs.tables.cells import as_number, key_of
from numdrift.inputs.tables.table import Table
from numdrift.protocol.scoring import are_pairs, joined, parts_of
from numdrift.records.errors import ContentError

PLACE_NAMES = ("index", "corpus_id")  # of servers, and of sentence-transformers' `CrossEncoder.rank`
ROW_LABEL = ""  # pandas' own numbers, which a table keeps when it is sorted or shuffled
LABEL_NAMES = (ROW_LABEL, "unnamed:_0", "_index_level_0_")
INPUT_NAMES = frozenset(itertools.chain(TEXT_NAMES, OTHER_NAMES, QUERY_NAMES, *DOCUMENT_NAMES, *TWINS))
MARK_NAMES = INPUT_NAMES.union(PLACE_NAMES, LABEL_NAMES)

Marks = Mapping[str, Sequence[Any]]  # the columns with one of those names
_key_of_name = functools.lru_cache(MOST_COLUMNS)(key_of)  # every record repeats the same few


def marks_of_record(record: Any) -> dict[str, Any]:
    named = ((_key_of_name(name), value) for name, value in record.items()) if isinstance(record, dict) else ()
    return {name: value for name, value in named if name in MARK_NAMES}


def marks_of_records(marked: Sequence[Mapping[str, Any]]) -> Marks:
    return {name: [marks.get(name) for marks in marked] for name in set().union(*marked)}


def marks_of_table(table: Table) -> Marks:
    columns = table.named(MARK_NAMES)
    rows = (cells for _, cells in table.rows(columns)) if columns else ()
    return {key_of((table.header or [])[index]): cells for index, cells in zip(columns, zip(*rows))}


def query_sizes(texts: Sequence[str]) -> list[int]:
    """How many pairs in a row share their query."""
    return [len(list(run)) for _, run in itertools.groupby(texts, lambda text: parts_of(text)[0])]


def row_order(marks: Marks, texts: list[str] | None = None) -> list[int] | None:
    """The row of each input, or None if the rows are to be taken as they come. `texts` are the inputs."""
    if texts and (order := _by_texts(marks, texts)):
        return None if order == sorted(order) else order
    for name in PLACE_NAMES:
        if any(as_number(cell) is not None for cell in marks.get(name, ())) or (name == "index" and name in marks):
            return _by_places(name, [as_number(cell) for cell in marks[name]], texts)
    for labels in ([as_number(cell) for cell in marks[name]] for name in LABEL_NAMES if name in marks):
        if labels != list(range(len(labels))) and _sorting(labels):
            raise ContentError(
                "its rows are numbered out of order, so they were sorted or shuffled. If the numbers are the inputs'"
                " rows, save them as a column `index`; if the rows are in the inputs' order, leave them out"
            )
    return None


def _by_texts(marks: Marks, texts: list[str]) -> list[int] | None:
    """Rows that hold the inputs themselves need no numbers, whose meaning may be another."""
    worded = [name for name, cells in marks.items() if name in INPUT_NAMES and len(cells) == len(texts)]
    candidates = [marks[name] for name in worded]
    if are_pairs(texts):
        sides = [marks[worded[index]] for index in pair_among(dict(enumerate(worded)))]
        candidates = [[joined(str(query), str(document)) for query, document in zip(*sides)]] if sides else []
    for held in candidates:
        rows: dict[str, list[int]] = defaultdict(list)
        for row in reversed(range(len(held))):
            rows[str(held[row])].append(row)
        order = [rows[text].pop() for text in texts if rows.get(text)]
        if len(order) == len(texts):
            return order
    return None


def _sorting(places: Sequence[float | None]) -> list[int] | None:
    """None unless the places are each number from 0 on, once."""
    rows = {place: row for row, place in enumerate(places)}
    order = [rows[place] for place in range(len(places)) if place in rows]
    return order if len(order) == len(places) else None


def _by_places(name: str, places: list[float | None], texts: list[str] | None) -> list[int] | None:
    if order := _sorting(places):
        return order
    if texts:
        if len(places) != len(texts):
            return None  # the caller refuses the count
        if all(a is not None and b is not None and a < b for a, b in itertools.pairwise(places)):
            return None  # counted from 1, or what a filter left
        if are_pairs(texts) and (order := _within_queries(places, query_sizes(texts))):
            return order
    raise ContentError(
        f"its `{name}` values are not 0 to {len(places) - 1}, once each. Save all results of each"
        f" request, or leave `{name}` out and keep the inputs' order"
    )


def _within_queries(places: list[float | None], sizes: list[int]) -> list[int] | None:
    """The results of one request for each query, one after another."""
    order: list[int] = []
    for size in sizes:
        start = len(order)
        if (own := _sorting(places[start : start + size])) is None:
            return None
        order += [start + row for row in own]
    return order
