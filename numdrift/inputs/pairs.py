"""Sentence pairs with similarity scores, as in the STS benchmarks."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import Any

from numdrift.inputs.cells import (
    FIRST_NAMES,
    SECOND_NAMES,
    as_number,
    counts_up,
    is_blank,
    is_missing,
    is_placeholder,
    key_of,
)
from numdrift.inputs.pipes import as_file
from numdrift.inputs.source import Source
from numdrift.inputs.tables import read_table
from numdrift.inputs.tables.table import Table, column_of
from numdrift.inputs.texts import checked_texts
from numdrift.records.errors import InputError
from numdrift.records.sentences import Sentence, say

SCORE_NAMES = ("score", "similarity", "similarity_score", "label", "gold", "sim", "relatedness_score")
PAIR_NAMES = [FIRST_NAMES, SCORE_NAMES]
ID_NAME = re.compile(r"|(.*_|pair|[qs])?id\d?|idx|index|row|n|no\.?|nr|#|unnamed:_\d+|_index_level_\d+_")
FEWEST_PAIRS = 3
LONGEST_SCALE = 6  # scores from 0 to 5 may count up, as row numbers do


@dataclass(frozen=True)
class Pairs:
    first: list[str]
    second: list[str]
    scores: list[float]
    notes: list[Sentence] = field(default_factory=list)  # on how the file was read

    @property
    def texts(self) -> list[str]:
        return list(dict.fromkeys(self.first + self.second))


def read_pairs(path: str | os.PathLike[str]) -> Pairs:
    with as_file(path, "scored pairs", PAIR_NAMES) as file:
        source = Source(file)
        table = read_table(source, PAIR_NAMES)
        if table.doubt and any(len(name.split()) > 2 for name in table.header or []):
            raise InputError(
                f"{file} starts with sentences that lack a numeric score. Fill it in; or, if that line is the header,"
                " name the columns sentence1, sentence2 and score."
            )
        table.refuse_doubt()
        pairs = Pairs([], [], [])
        for number, (first, second, cell) in table.rows(_columns(table)):
            score = as_number(cell)
            if score is None or any(is_blank(text) or is_missing(text) for text in (first, second)):
                raise table.refusal(number, "lacks a sentence or a numeric score. Fill it in or remove the line")
            pairs.first.append(table.text_in(number, first))
            pairs.second.append(table.text_in(number, second))
            pairs.scores.append(score)
        if len(pairs.scores) < FEWEST_PAIRS or min(pairs.scores) == max(pairs.scores):
            raise InputError(
                f"{file} needs at least {FEWEST_PAIRS} pairs with differing scores for a rank correlation."
            )
        for texts in (pairs.first, pairs.second):
            checked_texts(list(texts), str(file))
    pairs.notes.extend(say("Scored pairs: {}", note) for note in source.notes + table.notes)
    return pairs


def _columns(table: Table) -> list[int]:
    """The columns of the two sentences and the score. One bad score must not change which column is chosen."""
    filled = {index: cells for index in range(table.width) if (cells := column_of(table.sample, index))}
    others = [index for index in filled if not _is_id(table, index, filled[index])]
    numeric = [i for i in others if 2 * sum(as_number(cell) is not None for cell in filled[i]) >= len(filled[i])]
    scored = next(filter(None, (table.named([name]) for name in SCORE_NAMES)), None)
    worded = table.named(FIRST_NAMES) + table.named(SECOND_NAMES) or [i for i in others if i not in numeric]
    worded = [index for index in worded if index not in (scored or [])]
    rest = [index for index in others if index not in worded]
    scorelike = [i for i in rest if any(as_number(cell) is not None or is_placeholder(cell) for cell in filled[i])]
    scored = scored or scorelike or rest
    if len(worded) != 2 or len(scored) != 1:
        raise InputError(
            f"{table.path} must have two columns of text and one of scores, but has {len(worded)} and {len(scored)}. "
            "Name them sentence1, sentence2 and score."
        )
    return worded + scored


def _is_id(table: Table, index: int, cells: list[Any]) -> bool:
    if table.header and index < len(table.header) and ID_NAME.fullmatch(key_of(table.header[index])):
        return True
    if (index, table.width) == (2, 3):  # the usual place for scores, even if they look like row numbers
        return False
    return counts_up(cells) and (len(cells) > LONGEST_SCALE or (index == 0 and table.width > 3))
