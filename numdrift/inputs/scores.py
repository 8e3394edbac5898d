"""Scores as engines give them: in a saved file, or in a server's reply. Both become a row for each input."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.inputs.decoding import read_text
from numdrift.inputs.limits import TEXT_GB, check_bytes, some_of
from numdrift.inputs.source import Source
from numdrift.inputs.tables import TABLE_SUFFIXES, read_table
from numdrift.inputs.tables.cells import as_number, is_blank, key_of
from numdrift.inputs.tables.table import Table, column_of
from numdrift.inputs.vectors import read_vectors
from numdrift.records.errors import ContentError, InputError
from numdrift.records.wording import count, excerpt

SCORE_NAMES = ("score", "scores", "relevance_score", "probs", "probabilities", "probability", "logit", "logits")
LISTS = ("data", "results", "rankings")
NOT_SCORES = ("", "index", "id", "row", "rank", "label", "unnamed:_0")
ARRAYS = (".npy", ".npz", ".safetensors")


def rerank_fields(query: str, documents: list[str]) -> dict[str, Any]:
    """A request to rerank. vLLM and TEI each read their own field for the documents, and ignore the other."""
    return {"query": query, "documents": documents, "texts": documents}


def scores_in(content: Any, labels: list[str], key: str = "") -> np.ndarray:
    """From parsed JSON. Items with an `index` are placed by it, since a reranker sorts them by score."""
    if isinstance(content, dict):
        names = [name for name in (key, *LISTS, *SCORE_NAMES) if isinstance(content.get(name), (list, dict))]
        if not names:
            raise ContentError(f"no field holds scores (found: {some_of(content)}); name one with `key=NAME`")
        content = content[names[0]]
        content = list(content.values()) if isinstance(content, dict) else content  # a column of pandas'
    if not isinstance(content, list) or not content:
        raise ContentError("it holds no list of scores")
    if all(isinstance(item, dict) and "index" in item for item in content):
        if sorted(item["index"] for item in content) != list(range(len(content))):
            raise ContentError("its `index` values are not each input's number once; save all scores of one request")
        content = sorted(content, key=lambda item: item["index"])
    rows = [_row(item, labels, key) for item in content]
    if len(set(map(len, rows))) > 1:
        raise ContentError("its rows differ in their number of scores")
    return np.array(rows, np.float64)


def _row(item: Any, labels: list[str], key: str) -> list[float]:
    if isinstance(item, list) and item and all(isinstance(entry, dict) and "label" in entry for entry in item):
        item = {entry["label"]: entry.get("score") for entry in item}  # transformers' pipeline and TEI sort these
        return _row(item if len(labels) > 1 else list(item.values()), labels, "")
    if isinstance(item, dict):
        if not key and item.keys() >= set(labels):
            return _row([item[label] for label in labels], labels, "")
        name = next((name for name in (key, *SCORE_NAMES) if name in item), None)
        if name is None:
            raise ContentError(f"a row has no score for each label (found: {some_of(item)}); name one with `key=NAME`")
        return _row(item[name], labels, "")
    if isinstance(item, str) and item.lstrip().startswith("["):  # a list in a cell, from JSON or from NumPy
        item = item.strip(" []").replace(",", " ").split()
    return [_number(value) for value in (item if isinstance(item, list) else [item])]


def _number(value: Any) -> float:
    if is_blank(value) or str(value).lower() in ("nan", "inf", "-inf"):
        return float(value or "nan")
    if isinstance(value, bool) or (number := as_number(value)) is None:
        raise ContentError(f"`{excerpt(str(value))}` is not a number")
    return number


def _columns(table: Table, labels: list[str], key: str) -> list[int]:
    by_label = [index for label in labels for index in table.named([key_of(label)])[:1]]
    if not key and len(by_label) == len(labels):
        return by_label
    if named := table.named([key_of(key)] if key else SCORE_NAMES):
        if len(named) == 1:
            return named
    elif not key:
        others = [index for index in range(table.width) if index not in table.named(NOT_SCORES)]
        numeric = [i for i in others if all(as_number(cell) is not None for cell in column_of(table.sample, i)[:1])]
        if len(numeric) == len(labels) or table.width == 1:
            return numeric or [0]
    found = some_of(table.header or [])
    raise ContentError(f"it is not clear which column holds the scores (found: {found}); name it with `key=NAME`")


def _from_text(path: Path, labels: list[str], key: str) -> np.ndarray:
    check_bytes(path, TEXT_GB)
    if path.suffix.lower() == ".json":
        return scores_in(json.loads(read_text(path)), labels, key)
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return scores_in([json.loads(line) for line in read_text(path).split("\n") if line.strip()], labels, key)
    if path.suffix.lower() not in TABLE_SUFFIXES:
        return scores_in([line.split() for line in read_text(path).splitlines() if line.strip()], labels)
    table = read_table(Source(path), [[key_of(key)] if key else (*SCORE_NAMES, *map(key_of, labels))])
    columns = _columns(table, labels, key)
    return scores_in([cells[0] if len(cells) == 1 else list(cells) for _, cells in table.rows(columns)], labels)


def as_rows(scores: np.ndarray, inputs: int) -> np.ndarray:
    """One score for each input may come as a plain list."""
    is_flat = scores.ndim == 1 or (scores.shape[0] == 1 and inputs > 1)
    return scores.reshape(-1, 1) if is_flat and scores.size == inputs else scores


def read_scores(path: Path, key: str, labels: list[str], inputs: int) -> tuple[np.ndarray, str]:
    """The scores, and the type they were stored in."""
    try:
        is_array = path.suffix.lower() in ARRAYS
        scores, stored_as = read_vectors(path, key) if is_array else (_from_text(path, labels, key), "text")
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
