"""Tables about vectors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from numdrift.experiments.trace import Trace
from numdrift.measure.errors import cosine_gap, is_broken
from numdrift.measure.verdict import largest
from numdrift.outputs.embeddings.comparison import Comparison
from numdrift.outputs.embeddings.diagnosis import Diagnosis
from numdrift.outputs.logprobs.errors import shared_length
from numdrift.outputs.measurement import Measurement
from numdrift.records.results import Finding
from numdrift.records.verdicts import Verdicts, remark
from numdrift.records.wording import excerpt, listing
from numdrift.tables.common import metrics, stacked

REFERENCE = "reference"
SHOWN_MISMATCHES, SHOWN_TOKENS = 5, 10


def worst_texts(comparisons: Sequence[Comparison], number: int = 10) -> pd.DataFrame:
    table = stacked(comparisons, "table_with_probes")
    if table.empty:
        return table
    worst = table.sort_values(["broken", "noise_ratio"], ascending=False, kind="stable").head(number)
    return worst.assign(text=worst["text"].map(excerpt)).reset_index(drop=True)


def agreement(comparisons: Sequence[Comparison]) -> pd.DataFrame:
    """1 − cosine of the worst text, for each pair of engines. NaN where they cannot be compared."""
    vectors = {first.other if first.is_pair else REFERENCE: first.truth for first in comparisons[:1]}
    vectors |= {comparison.spec.subject: comparison.vectors for comparison in comparisons}
    other_texts = {c.spec.subject for c in comparisons if c.capture.inputs != comparisons[0].capture.inputs}
    table = pd.DataFrame(np.nan, index=list(vectors), columns=list(vectors))
    for (one, first), (other, second) in itertools.combinations_with_replacement(vectors.items(), 2):
        is_comparable = first.shape == second.shape and not {one, other} & other_texts
        if is_comparable and not (is_broken(first) | is_broken(second)).any():
            table.loc[one, other] = table.loc[other, one] = largest(cosine_gap(first, second))
    return table


def declared_settings(diagnoses: Sequence[Diagnosis]) -> pd.DataFrame:
    """The settings that the model declares, beside those that each engine resolved."""
    columns: dict[str, Any] = {}
    for diagnosis in diagnoses:
        recipe, capture = diagnosis.reference.recipe, diagnosis.capture
        columns["declared by the model"] = {
            "pooling": "+".join(recipe.pooling),
            "normalize": recipe.normalize,
            "prompt": recipe.prompt,
            "max_length": diagnosis.reference.max_length,
        }
        tokens = sum(map(len, capture.token_ids)) if capture.token_ids else capture.settings.get("prompt_tokens")
        surplus = None if tokens is None else tokens - int(diagnosis.comparison.lengths.sum())
        columns[diagnosis.subject] = {**capture.settings, "tokens more than the reference": surplus}
    return pd.DataFrame(columns, dtype=object).dropna(how="all").fillna("")


def token_differences(diagnoses: Sequence[Diagnosis]) -> pd.DataFrame | Verdicts:
    """Both sides' tokens from where they first differ."""
    rows = []
    for diagnosis in diagnoses:
        for row, *sides in diagnosis.other_token_ids[:SHOWN_MISMATCHES]:
            start = shared_length(*(side.tolist() for side in sides))
            shown = [side[start : start + SHOWN_TOKENS].tolist() for side in sides]
            names = diagnosis.reference.call("decode", rows=shown).body["tokens"]
            rows.append([diagnosis.subject, row, start, *shown, *map(" ".join, names)])
    if rows:
        columns = ["subject", "row", "from token", "reference ids", "engine ids", "reference tokens", "engine tokens"]
        return pd.DataFrame(rows, columns=columns)
    told = [diagnosis.subject for diagnosis in diagnoses if diagnosis.capture.token_ids is not None]
    return remark(
        f"Every token id of {listing(told)} equals the reference's." if told else "No engine reports its token ids."
    )


def smallest_batches(diagnoses: Sequence[Diagnosis]) -> pd.DataFrame | Verdicts:
    rows = [
        [
            diagnosis.subject,
            row,
            row == batch.target,
            batch.minimal,
            excerpt(diagnosis.capture.inputs[row].in_one_string()),
        ]
        for diagnosis in diagnoses
        if (batch := diagnosis.smallest)
        for row in batch.rows
    ]
    if not rows:
        return remark("No live engine failed, so there is no failing batch to show.")
    return pd.DataFrame(rows, columns=["subject", "row", "is the wrong one", "batch is minimal", "text"])


def self_checks(traces: Sequence[Trace]) -> pd.DataFrame:
    return pd.DataFrame({trace.subject: trace.checks for trace in traces})


def costs(values: Sequence[Measurement | Finding]) -> pd.DataFrame:
    """What each engine's error costs in search. The Spearman columns are there only if pairs were scored."""
    table = metrics(values, "noise_ratio", "nearest_changed", "neighbours_kept", "spearman", "spearman_change")
    return table if table["spearman"].notna().any() else table.drop(columns=["spearman", "spearman_change"])


def timings(values: Sequence[Measurement | Finding]) -> pd.DataFrame:
    return metrics(values, "texts_per_second", "slowest", "fastest", "max_error", "noise_ratio", "share_in_model")
