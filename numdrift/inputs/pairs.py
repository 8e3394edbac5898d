"""Sentence pairs with similarity scores, as in the STS benchmarks."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass

from numdrift.inputs.decoding import existing_file
from numdrift.inputs.limits import TEXT_GB, check_bytes
from numdrift.inputs.tables import as_number, is_blank, read_table
from numdrift.inputs.texts import checked_texts
from numdrift.records.errors import InputError

STEMS = ("sentence", "text", "sent", "s")
FIRST_NAMES = tuple(stem + end for stem in STEMS for end in ("1", "_1", "_a"))
SECOND_NAMES = tuple(stem + end for stem in STEMS for end in ("2", "_2", "_b"))
SCORE_NAMES = ("score", "similarity", "similarity_score", "label", "gold")
FEWEST_PAIRS = 3


@dataclass(frozen=True)
class Pairs:
    first: list[str]
    second: list[str]
    scores: list[float]

    @property
    def texts(self) -> list[str]:
        return list(dict.fromkeys(self.first + self.second))


def read_pairs(path: str | os.PathLike[str]) -> Pairs:
    file = existing_file(path, "scored pairs")
    check_bytes(file, TEXT_GB)
    table = read_table(file, [FIRST_NAMES, SCORE_NAMES])
    scored = next(filter(None, (table.named([name]) for name in SCORE_NAMES)), table.filled_columns(numeric=True))
    worded = table.named(FIRST_NAMES) + table.named(SECOND_NAMES) or table.filled_columns(numeric=False)
    worded = [index for index in worded if index not in scored]
    if len(worded) != 2 or len(scored) != 1:
        raise InputError(
            f"{file} must have two columns of text and one of scores, but has {len(worded)} and {len(scored)}. "
            "Name them sentence1, sentence2 and score."
        )
    pairs = Pairs([], [], [])
    for (line, _), first, second, cell in zip(table.rows, *map(table.column, worded + scored)):
        score = as_number(cell)
        if is_blank(first) or is_blank(second) or score is None or not math.isfinite(score):
            raise InputError(
                f"{file}, line {line}, lacks a sentence or a numeric score. Fill it in or remove the line."
            )
        pairs.first.append(str(first))
        pairs.second.append(str(second))
        pairs.scores.append(score)
    if len(pairs.scores) < FEWEST_PAIRS or len(set(pairs.scores)) < 2:
        raise InputError(f"{file} needs at least {FEWEST_PAIRS} pairs with differing scores for a rank correlation.")
    checked_texts(pairs.texts, str(file))
    return pairs
