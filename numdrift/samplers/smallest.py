"""A shrunk failure, as data for a result and as the sentence that a finding starts with."""

from __future__ import annotations

from typing import Any

import numpy as np

from numdrift.measure.filters import EMPTIED, TOO_FEW, TOO_MANY
from numdrift.protocol.sampling import Case
from numdrift.records.wording import count
from numdrift.samplers.grid import filters_in_words
from numdrift.samplers.judging import PROBLEMS_IN_WORDS, Judged

MOST_STORED, MOST_IN_A_SENTENCE = 256, 8  # logits


def as_metrics(judged: Judged) -> dict[str, Any]:
    case, logits = judged.trial.case, None
    if case.logits.size <= MOST_STORED:
        logits = [[float(str(value)) for value in row] for row in case.logits]  # float32's shortest digits
    return {
        "failure": next(iter(judged.failures()), ""),
        "problem": next((row.problem for row in judged.rows if row.state == "wrong"), "writes outside the matrix"),
        "shape": list(case.logits.shape),
        "strides": list(case.geometry[1:]),
        "k": case.k,
        "p": case.p,
        "kept": [row.kept for row in judged.rows],
        "expected": [row.expected for row in judged.rows],
        "logits": logits,
    }


def as_sentence(function: str, shrunk: list[Judged]) -> str:
    """The smallest failure, or one of memory layout if there is any, since that can spoil every row. Else empty."""
    failing = [item for item in shrunk if item.failures()]
    if not failing:
        return ""
    judged = min(failing, key=lambda item: (not item.has_layout_fault, item.trial.case.logits.size))
    case, row = judged.trial.case, next(iter(judged.failures().values()))
    given = _logits_in_words(case)
    if judged.has_layout_fault and case.layout != "contiguous":
        offset, *strides = case.geometry
        given += (
            f" in a tensor with storage offset {offset}" if offset else f" in a tensor with strides {tuple(strides)}"
        )
    return f"For {given}, with {filters_in_words(case, row)}, {function} {_what_it_does(judged, row)}."


def _logits_in_words(case: Case) -> str:
    if case.rows == 1 and case.vocabulary <= MOST_IN_A_SENTENCE:
        return f"the logits [{', '.join(np.format_float_positional(value, trim='-') for value in case.logits[0])}]"
    return f"{count(case.rows, 'row')} of {case.vocabulary:,} logits"


def _what_it_does(judged: Judged, row: int) -> str:
    if judged.has_layout_fault and not judged.hurt_by_layout:
        return "writes to memory outside the tensor"
    verdict = judged.rows[row] if judged.hurt_by_layout else judged.plain[row]
    action = PROBLEMS_IN_WORDS[verdict.problem]
    if verdict.problem in (TOO_MANY, TOO_FEW, EMPTIED):
        action = f"keeps {count(verdict.kept, 'token')} instead of {verdict.expected:,}"
    return f"{action} in row {row}" if judged.trial.case.rows > 1 else action
