"""Lists of results as DataFrames. Where a table would be empty, a sentence says why."""

from __future__ import annotations

from numdrift.tables.common import differing_settings, metrics, settings, stacked
from numdrift.tables.embeddings import (
    agreement,
    costs,
    declared_settings,
    self_checks,
    smallest_batches,
    timings,
    token_differences,
    worst_texts,
)
from numdrift.tables.logprobs import changes_tried, forks, importance, trainer_metrics
from numdrift.tables.samplers import layout_chain, sampler_cases, smallest_cases
from numdrift.tables.serving import saved_benchmarks, workload_warning

__all__ = [
    "agreement",
    "changes_tried",
    "costs",
    "declared_settings",
    "differing_settings",
    "forks",
    "importance",
    "layout_chain",
    "metrics",
    "sampler_cases",
    "saved_benchmarks",
    "self_checks",
    "settings",
    "smallest_batches",
    "smallest_cases",
    "stacked",
    "timings",
    "token_differences",
    "trainer_metrics",
    "workload_warning",
    "worst_texts",
]
