"""Tables about generators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pandas as pd

from numdrift.outputs.logprobs.comparison import LogprobComparison
from numdrift.outputs.logprobs.findings import CONTEXT_TOKENS
from numdrift.records.verdicts import Verdicts, remark
from numdrift.records.wording import excerpt


def forks(comparisons: Sequence[LogprobComparison]) -> pd.DataFrame | Verdicts:
    """Where each greedy text first differs from the reference's, with both sides' likeliest tokens."""
    rows = []
    for comparison in comparisons:
        for fork, *_ in filter(None, comparison.forks()):
            kind = "near tie" if fork.margin <= comparison.tie_margin else "disagreement"
            lists = [_spelt(comparison, top) for top in (fork.engine_top, fork.truth_top)]
            generation = comparison.capture.generations["greedy"]
            before = generation.sequences[fork.row][: len(generation.prompts[fork.row]) + fork.step]
            after = excerpt(comparison.decoded(before[-CONTEXT_TOKENS:])[0], 120)
            rows.append([comparison.subject, fork.row, fork.step, fork.margin, kind, after, *lists])
    if not rows:
        return remark("No greedy text differs from the reference's.")
    return pd.DataFrame(
        rows, columns=["subject", "row", "step", "margin", "kind", "after", "engine's top", "reference's top"]
    )


def _spelt(comparison: LogprobComparison, top: list[tuple[int, float]]) -> str:
    texts = comparison.reference.cached("token_texts").body["texts"]
    return ", ".join(
        f"{excerpt(texts[token]) if token < len(texts) else token!r} (id {token}) {value:.3f}" for token, value in top
    )


def importance(comparisons: Sequence[LogprobComparison]) -> pd.DataFrame:
    """The importance ratios that a trainer would see, beside those of transformers decoding the same tokens."""
    names = {"engine": "{}", "transformers": "transformers' own decoding of the tokens of {}"}
    rows = {names[side].format(c.subject): figures for c in comparisons for side, figures in c.importance.items()}
    return pd.DataFrame(rows).T


def changes_tried(values: Sequence[Any]) -> pd.DataFrame | Verdicts:
    """Each change to the model that was tried, and the error that it leaves as a multiple of the floor."""
    tables = {subject: search.table for value in values for subject, search in value.searches.items()}
    return pd.concat(tables, names=["subject", "rank"]) if tables else remark("No cause had to be looked for.")


def trainer_metrics(values: Sequence[Any]) -> pd.DataFrame | Verdicts:
    """The figures that trainers log about the gap, beside what rounding alone would give for this model."""
    tables = {value.subject: value.trainer_metrics for value in values}
    return pd.concat(tables, names=["subject"]) if tables else remark("No rollouts were judged.")
