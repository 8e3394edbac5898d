"""Scores as engines give them: in a saved file, or in a server's reply. Both become a row for each input."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from numdrift.inputs.json_stream import JsonFile
from numdrift.inputs.limits import MOST_TEXTS, TEXT_GB, check_bytes, check_count, some_of
from numdrift.inputs.placing import LABEL_NAMES, PLACE_NAMES, marks_of_table, query_sizes, row_order
from numdrift.inputs.score_records import SCORE_NAMES, Rows, ScoreFinder
from numdrift.inputs.source import Source
from numdrift.inputs.tables import JSON_SUFFIXES, TABLE_SUFFIXES, read_table
from numdrift.inputs.tables.cells import as_number, key_of
from numdrift.inputs.tables.table import Table, column_of
from numdrift.inputs.vectors import read_vectors
from numdrift.protocol.inputs import Input
from numdrift.records.errors import ContentError, InputError
from numdrift.records.wording import count, excerpt

NOT_SCORES = (*LABEL_NAMES, *PLACE_NAMES, "id", "row", "rank", "label")
ARRAYS = (".npy", ".npz", ".safetensors")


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
    if source.suffix in TABLE_SUFFIXES and source.suffix not in JSON_SUFFIXES:
        return _from_table(source, finder, texts)
    file = source.text_file()
    check_bytes(path, TEXT_GB)
    if file.most_lines > MOST_TEXTS and source.suffix != ".json":  # much quicker than parsing them
        check_count(path, (line for line in file.lines() if line.strip()), headings=1)
    if source.suffix not in JSON_SUFFIXES:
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
        if path.suffix.lower() in ARRAYS:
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
    if len(scores) != inputs:
        held = scores.size if len(scores) == len(labels) == 1 else len(scores)
        raise InputError(
            f"{path} holds {count(held, 'row')} of scores for {count(inputs, 'input')}. Give the inputs that were"
            " scored with `--texts`, in the same order."
        )
    if scores.shape[1] == 1 < len(labels):
        raise InputError(f"{path} holds one score for each input, and the model has {len(labels)} labels. Save all.")
    return scores, stored_as
