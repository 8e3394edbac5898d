"""What the notebooks do beyond `Lab`. Each call takes values and gives values, and writes no report."""

from __future__ import annotations

from numdrift.compare.vectors.diagnosis import explain
from numdrift.experiments.batch_effects import batch_size_answers, short_texts, sweep_batches
from numdrift.experiments.bisect import bisect_control, bisect_engine
from numdrift.experiments.control import NO_CONTROL, logprob_control, rollout_control, triage_control
from numdrift.experiments.cost import between_two, pairs_and_engines, search_cost, wrong_side
from numdrift.experiments.endpoint_profile import load_server
from numdrift.experiments.gemm_kernels import survey_kernels
from numdrift.experiments.layer_trace import trace_control, trace_layers
from numdrift.experiments.reindex import check_index, reindex_control
from numdrift.experiments.remedies import advise, time_engine, variants_of
from numdrift.experiments.sampler_paths import real_logits, run_sampler, sampler_cases, sampler_control
from numdrift.inputs.pairs import read_pairs

__all__ = [
    "NO_CONTROL",
    "advise",
    "batch_size_answers",
    "between_two",
    "bisect_control",
    "bisect_engine",
    "check_index",
    "explain",
    "load_server",
    "logprob_control",
    "pairs_and_engines",
    "read_pairs",
    "real_logits",
    "reindex_control",
    "rollout_control",
    "run_sampler",
    "sampler_cases",
    "sampler_control",
    "search_cost",
    "short_texts",
    "survey_kernels",
    "sweep_batches",
    "time_engine",
    "trace_control",
    "trace_layers",
    "triage_control",
    "variants_of",
    "wrong_side",
]
