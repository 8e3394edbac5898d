"""Results in, a matplotlib figure out. Each figure must make sense pasted alone into an issue thread.

Each function takes a list of results of any kind, and draws those that it is about. With nothing to draw it gives an
`EmptyChart`, which shows as nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from numdrift.compare.measurement import Measurement
from numdrift.figures.batch_effects import batch_curves
from numdrift.figures.bias import small_bias
from numdrift.figures.bisect import bisection
from numdrift.figures.causes import changes_tried, errors_by_text, hypotheses
from numdrift.figures.endpoint_profile import under_load
from numdrift.figures.gemm_kernels import kernel_divergence, kernel_map
from numdrift.figures.layer_trace import along_depth, by_operation, by_token, stage_gaps
from numdrift.figures.logprobs import (
    error_by_position,
    gap_by_position,
    gap_by_probability,
    logprob_gaps,
    self_agreement,
)
from numdrift.figures.reindex import index_overlap
from numdrift.figures.remedies import error_against_speed
from numdrift.figures.sampler_paths import failing_cases, kept_per_row, memory_used
from numdrift.figures.scores import score_changes
from numdrift.figures.style import Chart
from numdrift.figures.vectors import agreement, cosine_by_position, error_by_dtype

__all__ = [
    "agreement",
    "along_depth",
    "batch_curves",
    "between_engines",
    "bisection",
    "by_operation",
    "by_token",
    "changes_tried",
    "cosine_by_position",
    "error_against_speed",
    "error_by_dtype",
    "error_by_position",
    "errors_by_text",
    "failing_cases",
    "gap_by_position",
    "gap_by_probability",
    "hypotheses",
    "index_overlap",
    "kept_per_row",
    "kernel_divergence",
    "kernel_map",
    "logprob_gaps",
    "memory_used",
    "score_changes",
    "self_agreement",
    "small_bias",
    "stage_gaps",
    "under_load",
]


def between_engines(results: Sequence[Measurement]) -> Chart:
    """How far each engine is from the one that it was compared `against`, whatever the two give."""
    pairs = [result for result in results if result.is_pair]
    return stage_gaps(pairs) or logprob_gaps(pairs) or score_changes(pairs) or cosine_by_position(pairs)
