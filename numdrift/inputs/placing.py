"""Which input a saved row belongs to. A reranker sorts its results by score, and so do people."""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from numdrift.inputs.cells import INPUT_NAMES, QUERY_NAMES, as_number, key_of, pair_among
from numdrift.inputs.limits import MOST_COLUMNS
from numdrift.inputs.tables.table import Table
from numdrift.protocol.inputs import Input, are_pairs
from numdrift.records.errors import ContentError
from numdrift.records.wording import count, excerpt, listing

PLACE_NAMES = ("index", "corpus_id")  # of servers, and of sentence-transformers' `CrossEncoder.rank`
QUERY_ID_NAMES = ("query_id", "qid")  # beside these, `corpus_id` may be a document's id, as in BEIR
ROW_LABEL = ""  # pandas' own numbers, which a table keeps when it is sorted or shuffled
LABEL_NAMES = (ROW_LABEL, "unnamed:_0", "_index_level_0_")
MARK_NAMES = INPUT_NAMES.union(PLACE_NAMES, QUERY_ID_NAMES, LABEL_NAMES)

Marks = Mapping[str, Sequence[Any]]  # the columns with one of those names
_key_of_name = functools.lru_cache(MOST_COLUMNS)(key_of)  # every record repeats the same few


T = TypeVar("T")
GIVE_THE_INPUT = "Give the batch's input file with `--texts`"


class SavedColumn(NamedTuple):
    """The texts, the queries or the documents: as a saved column has them, and as the inputs do."""

    name: str
    held: list[str]
    given: list[str]


def marks_of_record(record: Any) -> dict[str, Any]:
    named = ((_key_of_name(name), value) for name, value in record.items()) if isinstance(record, dict) else ()
    return {name: value for name, value in named if name in MARK_NAMES}


def marks_of_records(marked: Sequence[Mapping[str, Any]]) -> Marks:
    return {name: [marks.get(name) for marks in marked] for name in set().union(*marked)}


def marks_of_table(table: Table) -> Marks:
    columns = table.named(MARK_NAMES)
    rows = (cells for _, cells in table.rows(columns)) if columns else ()
    return {key_of((table.header or [])[index]): cells for index, cells in zip(columns, zip(*rows))}


def query_sizes(texts: Sequence[Input]) -> list[int]:
    """How many pairs in a row share their query."""
    return [len(list(run)) for _, run in itertools.groupby(texts, lambda text: text.parts[0])]


def row_order(marks: Marks, texts: list[Input] | None = None) -> list[int] | None:
    """The row of each input, or None if the rows are to be taken as they come. `texts` are the inputs."""
    sides = _sides(marks, texts) if texts else []
    order = (texts and _by_texts(sides, texts)) or _by_numbers(marks, texts)
    for side in sides:
        _refuse_contradiction(side, order)
    return None if not order or order == sorted(order) else order


def _sides(marks: Marks, texts: list[Input]) -> list[SavedColumn]:
    names = [name for name, cells in marks.items() if name in INPUT_NAMES and len(cells) == len(texts)]
    if not names:
        return []
    if are_pairs(texts):
        queries, documents = [text.query for text in texts], [text.document for text in texts]
        pair = [names[index] for index in pair_among(dict(enumerate(names)))]
        choices = [
            (pair[:1] or [name for name in names if name in QUERY_NAMES], queries),
            (pair[1:] or [name for name in names if name not in QUERY_NAMES], documents),
        ]
    else:
        choices = [(names, [text.text for text in texts])]
    return [side for own, given in choices if (side := _closest(marks, own, given))]


def _closest(marks: Marks, names: list[str], given: list[str]) -> SavedColumn | None:
    """The column with the most of the inputs, if any has one."""
    known = set(given)

    def matches(side: SavedColumn) -> tuple[int, int]:
        return len(known.intersection(side.held)), sum(held == own for held, own in zip(side.held, given))

    sides = (SavedColumn(name, list(map(_text_of, marks[name])), given) for name in sorted(names))
    return max((side for side in sides if not known.isdisjoint(side.held)), key=matches, default=None)


def _text_of(cell: Any) -> str:
    return str(cell.get("text") if isinstance(cell, dict) else cell)  # vLLM's reply wraps a document


def _by_texts(sides: list[SavedColumn], texts: list[Input]) -> list[int] | None:
    """Rows that hold the inputs themselves need no numbers. One side of a pair is enough if it tells them apart."""
    choices = [sides]
    if len(sides) > 1:
        choices += [sides[:1], sides[1:]]
    for used in choices:
        given = list(zip(*(side.given for side in used)))
        if len(set(given)) < len(set(texts)):
            continue
        rows: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for row in reversed(range(len(texts))):
            rows[tuple(side.held[row] for side in used)].append(row)
        order = [rows[key].pop() for key in given if rows.get(key)]
        if len(order) == len(texts):
            return order
    return None


def _refuse_contradiction(side: SavedColumn, order: list[int] | None) -> None:
    """A text that is no input may have been trimmed or given a prompt. One that is another input's is misplaced."""
    known = set(side.given)
    for place, row in enumerate(order or range(len(side.held))):
        if side.held[row] != side.given[place] and side.held[row] in known:
            raise ContentError(
                f"its row {row} stands for input {place} but has the `{side.name}` of input"
                f" {side.given.index(side.held[row])} (all from 0), and the texts do not place every row. Save the rows"
                " in the inputs' order, or with each input's exact text, or its number as `index`"
            )


def _are_places(name: str, marks: Marks) -> bool:
    if name not in marks or name == "index":
        return name in marks
    numbers = [number for number in map(as_number, marks[name]) if number is not None]
    return bool(numbers) and max(numbers) < len(marks[name]) and marks.keys().isdisjoint(QUERY_ID_NAMES)


def _by_numbers(marks: Marks, texts: list[Input] | None) -> list[int] | None:
    for name in PLACE_NAMES:
        if _are_places(name, marks):
            return _by_places(name, [as_number(cell) for cell in marks[name]], texts)
    if "corpus_id" in marks and texts and are_pairs(texts) and len(marks["corpus_id"]) == len(texts):
        order = _within_queries([as_number(cell) for cell in marks["corpus_id"]], query_sizes(texts))
        if order and order != sorted(order):
            raise ContentError(
                "its `corpus_id` may be each document's place among those of its query, or an id. If it is the place,"
                " name it `index`; if the rows are in the inputs' order, leave it out"
            )
    for labels in ([as_number(cell) for cell in marks[name]] for name in LABEL_NAMES if name in marks):
        if labels != list(range(len(labels))) and _sorting(labels):
            raise ContentError(
                "its rows are numbered out of order, so they were sorted or shuffled. If the numbers are the inputs'"
                " rows, save them as a column `index`; if the rows are in the inputs' order, leave them out"
            )
    return None


def _sorting(places: Sequence[float | None]) -> list[int] | None:
    """None unless the places are each number from 0 on, once."""
    rows = {place: row for row, place in enumerate(places)}
    order = [rows[place] for place in range(len(places)) if place in rows]
    return order if len(order) == len(places) else None


def _by_places(name: str, places: list[float | None], texts: list[Input] | None) -> list[int] | None:
    if name == "index" and 0 not in places:  # counted from 1
        places = [None if place is None else place - 1 for place in places]
    if order := _sorting(places):
        return order
    if texts:
        if len(places) != len(texts):
            return None  # the caller refuses the count
        if all(a is not None and b is not None and a < b for a, b in itertools.pairwise(places)):
            return None  # what a filter left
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


def failure_of(line: dict[str, Any]) -> str:
    """What went wrong with a request; empty if nothing did."""
    response = line["response"] if isinstance(line.get("response"), dict) else {}
    body = response["body"] if isinstance(response.get("body"), dict) else response
    error, status = line.get("error") or body.get("error"), response.get("status_code", 200)
    if isinstance(error, dict):
        error = error["error"] if isinstance(error.get("error"), dict) else error  # vLLM wraps it once more
        error = ": ".join(str(error[name]) for name in ("code", "message") if error.get(name)) or error
    parts = [f"status {status}" if str(status) not in ("200", "200.0") else "", str(error or "")]
    if any(parts):
        return excerpt(", ".join(filter(None, parts)), 300)
    return "no response" if "response" in line and line["response"] is None else ""


def in_request_order(answers: Mapping[str, list[T]], custom_ids: list[str] | None) -> list[T]:
    """The output of an OpenAI batch comes in any order, and only `custom_id` ties a line to its texts.

    `custom_ids` are those of the texts. Without them, the answers' own must be numbered evenly.
    """
    if custom_ids is None:
        return [row for name in _by_numbered_ids(list(answers)) for row in answers[name]]
    rows: list[T] = []
    for name, texts in itertools.groupby(custom_ids):
        if name not in answers:
            raise ContentError(
                f"it has no line with the `custom_id` {excerpt(name)}. Look in the batch's error file, then send that"
                " request again or remove it from the texts"
            )
        if len(answers[name]) != (sent := len(list(texts))):
            raise ContentError(
                f"the request {excerpt(name)} has {count(sent, 'text')} and {count(len(answers[name]), 'vector')}."
                f" {GIVE_THE_INPUT}"
            )
        rows += answers[name]
    return rows


def _by_numbered_ids(names: list[str]) -> list[str]:
    if len(names) == 1:
        return names
    parts = [re.split(r"([0-9]{1,18})", name) for name in names]
    varying = [place for place, column in enumerate(zip(*parts)) if len(set(column)) > 1]
    if len({len(part) for part in parts}) == 1 and len(varying) == 1 and varying[0] % 2:
        numbered = sorted((int(part[varying[0]]), name) for part, name in zip(parts, names))
        steps = [after[0] - before[0] for before, after in itertools.pairwise(numbered)]
        if len(set(steps)) == 1 and steps[0]:
            return [name for _, name in numbered]
        before, after = (name for _, name in numbered[steps.index(max(steps)) :][:2])
        raise ContentError(
            f"its `custom_id` values skip from {excerpt(before)} to {excerpt(after)}, so a request may be missing."
            f" {GIVE_THE_INPUT}"
        )
    shown = listing([excerpt(name) for name in names], 2)
    raise ContentError(f"its `custom_id` values ({shown}) do not say which text each belongs to. {GIVE_THE_INPUT}")
