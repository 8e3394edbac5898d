"""Scores as engines give them: in a saved file, or in a server's reply. Both become a row for each input."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.inputs.cells import as_list, as_number, is_blank, is_placeholder, key_of
from numdrift.inputs.formats import Format
from numdrift.inputs.json_stream import JsonFile
from numdrift.inputs.limits import MOST_TEXTS, TEXT_GB, check_bytes, some_of
from numdrift.inputs.placing import (
    LABEL_NAMES,
    PLACE_NAMES,
    ROW_LABEL,
    marks_of_record,
    marks_of_records,
    marks_of_table,
    query_sizes,
    row_order,
)
from numdrift.inputs.source import Source
from numdrift.inputs.tables import read_table
from numdrift.inputs.tables.table import Table, column_of
from numdrift.inputs.vectors import read_vectors
from numdrift.inputs.vectors.values import TEXT_FORM, are_numbered, no_field
from numdrift.protocol.inputs import Input
from numdrift.records.errors import ContentError, InputError
from numdrift.records.public_names import marked_setting
from numdrift.records.sentences import say
from numdrift.records.wording import count, excerpt

SCORE_WORDS = ("score", "scores", "probs", "probabilities", "probability", "logit", "logits")
SCORE_NAMES = ("relevance_score", *SCORE_WORDS)
LISTS = ("data", "results", "rankings")
NOT_FINITE = ("nan", "inf", "-inf", "infinity", "-infinity")

Rows = list[list[float]]

NOT_SCORES = (*LABEL_NAMES, *PLACE_NAMES, "id", "row", "rank", "label")


@dataclass(frozen=True)
class ScoreFinder:
    """Finds the scores inside parsed JSON: a server's reply, several of them, or one of pandas' layouts."""

    labels: list[str]
    key: str = ""
    is_reply: bool = False  # of a live server, whose usual field is meant whatever else it sends

    def fields(self, record: Mapping[Any, Any]) -> list[Any]:
        """Those of a record that hold its scores. Empty if no name says so."""
        names = {key_of(name): name for name in record}
        if self.key:
            if self.key not in record and key_of(self.key) not in names:
                raise no_field(self.key, list(record))
            return [self.key if self.key in record else names[key_of(self.key)]]
        is_generic = self.labels == ["score"]
        if not is_generic and all(label in record or key_of(label) in names for label in self.labels):
            return [label if label in record else names[key_of(label)] for label in self.labels]
        if self.is_reply:
            return [names[name] for name in SCORE_NAMES if name in names][:1]
        scorelike = (name for name in record if key_of(name).rpartition("_")[2] in SCORE_WORDS)
        found = [name for name in scorelike if key_of(name) in SCORE_NAMES or _is_numeric(record[name])]
        if len(found) > 1:
            raise ContentError(f"several fields may hold the scores ({some_of(found)}); name one with `key=NAME`")
        numbered = [name for name in record if str(name).isdecimal()]
        return found or (numbered if numbered == ["0"] or are_numbered(numbered) else [])

    def rows_in(self, content: Any, texts: list[Input] | None = None) -> Rows:
        """A row for each input, in the order of the inputs, which are `texts`."""
        if isinstance(content, dict):
            return self._in_object(content, texts)
        if not isinstance(content, list) or not content:
            raise ContentError("it holds no list of scores")
        return self.rows_in_items(content, texts)

    def rows_in_items(self, items: Iterable[Any], texts: list[Input] | None = None) -> Rows:
        """Each is one input's, or a whole request's."""
        groups: list[Rows] = []
        marked: list[dict[str, Any]] = []
        fields: list[Any] = []  # the first record's choice holds for all
        size = 0
        for item in items:
            if self._is_request(item):
                groups.append(self.rows_in(item))
            elif isinstance(item, dict):
                fields = fields or self.fields(item)
                groups.append([self._of_record(item, fields, len(groups) + 1)])
                marked.append(marks_of_record(item))
            elif self.key:
                raise no_field(self.key, [])
            else:
                groups.append([self.row(item)])
            if (size := size + len(groups[-1])) > MOST_TEXTS:
                raise ContentError(f"it holds too many rows, and the limit is {MOST_TEXTS:,}. Take a sample")
        order = row_order(marks_of_records(marked), texts) if len(marked) == len(groups) else None
        return [row for index in order or range(len(groups)) for row in groups[index]]

    def row(self, item: Any) -> list[float]:
        if _is_labelled(item):  # transformers' pipeline and TEI sort these
            item = {entry["label"]: entry.get("score") for entry in item}
            return self.row(item if len(self.labels) > 1 else list(item.values()))
        if isinstance(item, dict):
            return self._of_record(item, replace(self, key="").fields(item))
        if isinstance(item, str) and item.lstrip().startswith("["):  # a list in a cell, from JSON or from NumPy
            item = item.strip(" []").replace(",", " ").split()
        return [_number(value) for value in as_list(item)]

    def _of_record(self, record: dict[str, Any], fields: list[Any], number: int = 0) -> list[float]:
        if not fields:
            raise ContentError(
                f"a row has no score for each label (found: {some_of(record)}); name one with `key=NAME`"
            )
        if missing := [name for name in fields if name not in record]:
            raise ContentError(f"record {number} lacks `{excerpt(missing[0])}`, which the first has. Give it to all")
        return self.row(record[fields[0]] if len(fields) == 1 else [record[name] for name in fields])

    def _is_request(self, item: Any) -> bool:
        if isinstance(item, dict):
            return any(isinstance(item.get(name), list) for name in (*LISTS, *PLACE_NAMES))
        return isinstance(item, list) and bool(item) and isinstance(item[0], dict) and not _is_labelled(item)

    def _in_object(self, content: dict[str, Any], texts: list[Input] | None) -> Rows:
        if content and all(map(str.isdecimal, content)):  # a Series, or a table by its rows
            return self.rows_in([_labelled(label, row) for label, row in content.items()], texts)
        if "data" in content and content.keys() & {"columns", "index"}:  # orient="split"
            names, rows = content.get("columns"), content["data"]
            rows = [dict(zip(map(str, names), row)) for row in rows] if names else rows
            return self.rows_in(list(map(_labelled, content.get("index", range(len(rows))), rows)), texts)
        columns = {name: value for name, value in content.items() if isinstance(value, (list, dict))}
        is_keyed = bool(self.key) and key_of(self.key) in map(key_of, columns)
        if not is_keyed and (wrapper := next((name for name in LISTS if name in columns), None)):
            return self.rows_in(columns[wrapper], texts)
        if not (fields := self.fields(content if self.key or not columns else columns)):
            raise ContentError(f"no field holds scores (found: {some_of(content)}); name one with `key=NAME`")
        if fields[0] not in columns:  # the record of a single input
            return self.rows_in([content], texts)
        return self._in_columns(columns, fields, texts)

    def _in_columns(self, columns: dict[str, Any], fields: list[Any], texts: list[Input] | None) -> Rows:
        """Lists, or pandas' default, in which each column maps the row labels to its values."""
        first, finder = columns[fields[0]], replace(self, key="")
        if isinstance(first, dict) and not all(map(str.isdecimal, first)) and finder.fields(first):
            return finder.rows_in([first], texts)
        cells = {name: list(c.values()) if isinstance(c, dict) else c for name, c in columns.items()}
        if len(fields) == 1 and isinstance(first, list) and any(isinstance(item, dict) for item in first):
            return finder.rows_in(cells[fields[0]], texts)
        rows = [self.row(row[0] if len(row) == 1 else list(row)) for row in zip(*map(cells.get, fields), strict=True)]
        marks = marks_of_record({name: values for name, values in cells.items() if len(values) == len(rows)})
        order = row_order({ROW_LABEL: list(first), **marks} if isinstance(first, dict) else marks, texts)
        return [rows[index] for index in order] if order else rows


def _labelled(label: Any, row: Any) -> dict[str, Any]:
    return {ROW_LABEL: label, **(row if isinstance(row, dict) else {"score": row})}


def _is_labelled(item: Any) -> bool:
    """A score for each label of one input. A reply's items may have a label too, beside their `index`."""
    return (
        isinstance(item, list)
        and bool(item)
        and all(isinstance(entry, dict) and "label" in entry and "index" not in entry for entry in item)
    )


def _is_numeric(value: Any) -> bool:
    if isinstance(value, str):
        return is_blank(value) or is_placeholder(value) or as_number(value) is not None or bool(TEXT_FORM.match(value))
    return not isinstance(value, bool)


def _number(value: Any) -> float:
    if type(value) is float:
        return value
    if is_blank(value):
        return float("nan")
    if str(value).strip().lower() in NOT_FINITE:
        return float(value)
    if isinstance(value, bool) or (number := as_number(value)) is None:
        raise ContentError(f"`{excerpt(str(value))}` is not a number")
    return number


def rerank_fields(query: str, documents: list[str]) -> dict[str, Any]:
    """A request to rerank. vLLM and TEI each read their own field for the documents, and ignore the other."""
    return {"query": query, "documents": documents, "texts": documents}


def scores_in(reply: Any, labels: list[str]) -> np.ndarray:
    """From a server's parsed JSON. Items with an `index` are placed by it, since a reranker sorts them by score."""
    return _as_matrix(ScoreFinder(labels, is_reply=True).rows_in(reply))


def _as_matrix(rows: Rows) -> np.ndarray:
    if len(set(map(len, rows))) != 1:
        raise ContentError("its rows differ in their number of scores" if rows else "it holds no list of scores")
    return np.array(rows, np.float64)


def _columns(table: Table, finder: ScoreFinder) -> list[int]:
    header = table.header or []
    firsts = [next(iter(column_of(table.sample, index)), None) for index in range(table.width)]
    if fields := finder.fields(dict(zip(header, firsts))):
        columns = [index for name in fields for index, own in enumerate(header) if own == name]
    else:
        others = [index for index in range(table.width) if index not in table.named(NOT_SCORES)]
        is_alone = table.width == 1 and not table.named([*PLACE_NAMES, "id"])
        columns = [0] if is_alone else [index for index in others if as_number(firsts[index]) is not None]
    if len(columns) != (len(fields) or len(finder.labels)) and (table.width > 1 or not columns):
        raise ContentError(
            f"it is not clear which column holds the scores (found: {some_of(header)}); name it with `key=NAME`"
        )
    return columns


def _from_table(source: Source, finder: ScoreFinder, texts: list[Input] | None) -> Rows:
    table = read_table(source, [[key_of(finder.key)] if finder.key else (*SCORE_NAMES, *map(key_of, finder.labels))])
    columns = _columns(table, finder)
    rows = [finder.row(cells[0] if len(cells) == 1 else list(cells)) for _, cells in table.rows(columns)]
    order = row_order(marks_of_table(table), texts)
    return [rows[index] for index in order] if order else rows


def _from_text(path: Path, finder: ScoreFinder, inputs: int, texts: list[Input] | None) -> Rows:
    source = Source(path, holds_numbers=True)
    if source.format.is_table and source.format is not Format.JSON:
        return _from_table(source, finder, texts)
    file = source.text_file()
    check_bytes(path, TEXT_GB)
    if source.suffix != ".json":
        file.check_rows(headings=1)
    if source.format is not Format.JSON:
        return finder.rows_in_items(line.split() for line in file.lines() if line.strip() and line[0] != "#")
    content = JsonFile(file)
    if source.suffix != ".json" and not content.is_lines and inputs == 1:
        return finder.rows_in([content.whole()], texts)
    if content.fields:
        return finder.rows_in(content.whole(), texts)
    return finder.rows_in_items(content.values(), texts)


def _a_row_each(rows: Rows, inputs: int, texts: list[Input] | None) -> Rows:
    """A reranker's scores may come as a list for each query."""
    sizes = list(map(len, rows))
    if sum(sizes) == inputs and (len(rows) == 1 or not texts or sizes == query_sizes(texts)):
        return [[score] for row in rows for score in row]
    return rows


def as_rows(scores: np.ndarray, inputs: int) -> np.ndarray:
    """One score for each input may come as a plain list."""
    is_flat = scores.ndim == 1 or (scores.shape[0] == 1 and inputs > 1)
    return scores.reshape(-1, 1) if is_flat and scores.size == inputs else scores


def read_scores(
    path: Path, key: str, labels: list[str], inputs: int, texts: list[Input] | None = None
) -> tuple[np.ndarray, str]:
    """The scores, and the type they were stored in. The `texts` of the inputs help to place them."""
    try:
        if Format.of(path).is_array:
            scores, stored_as = read_vectors(path, key)
            if len(labels) == 1 and texts and [scores.shape[1]] * len(scores) == query_sizes(texts):
                scores = scores.reshape(-1, 1)
        else:
            rows, stored_as = _from_text(path, ScoreFinder(labels, key), inputs, texts), "text"
            scores = _as_matrix(_a_row_each(rows, inputs, texts) if len(labels) == 1 else rows)
    except InputError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"Cannot read scores from {path}: {excerpt(str(error), 400)}.") from None
    if len(labels) == 1 or scores.shape != (1, len(labels)):
        scores = as_rows(scores, inputs)
    file = marked_setting("path", str(path))
    if len(scores) != inputs:
        held = scores.size if len(scores) == len(labels) == 1 else len(scores)
        raise InputError(
            say(
                "{} holds {} of scores for {}. Give the inputs that were scored with `--texts`, in the same order.",
                file,
                count(held, "row"),
                count(inputs, "input"),
            )
        )
    if scores.shape[1] == 1 < len(labels):
        raise InputError(
            say("{} holds one score for each input, and the model has {} labels. Save all.", file, len(labels))
        )
    return scores, stored_as
