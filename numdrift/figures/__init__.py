"""Results in, a matplotlib figure out. Each figure must make sense pasted alone into an issue thread."""

from numdrift.figures.batch_effects import batch_curves
from numdrift.figures.bisect import bisection
from numdrift.figures.causes import errors_by_text, hypotheses
from numdrift.figures.changes_tried import changes_tried
from numdrift.figures.endpoint_profile import under_load
from numdrift.figures.gemm_kernels import kernel_divergence, kernel_map
from numdrift.figures.layer_trace import along_depth, by_operation, by_token
from numdrift.figures.logprobs import error_by_position, self_agreement
from numdrift.figures.pairs import logprob_gaps, stage_gaps
from numdrift.figures.reindex import index_overlap
from numdrift.figures.remedies import error_against_speed
from numdrift.figures.rollouts import gap_by_position, gap_by_probability
from numdrift.figures.sampler_paths import failing_cases, kept_per_row, memory_used
from numdrift.figures.scores import score_changes
from numdrift.figures.vectors import agreement, cosine_by_position, error_by_dtype

__all__ = [
    "agreement",
    "along_depth",
    "batch_curves",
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
    "stage_gaps",
    "under_load",
]
