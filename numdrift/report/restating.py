"""Words for a finding whose own are plain text, as in results of format 1. They come from its other fields alone."""

from __future__ import annotations

from numbers import Real

from numdrift.causes.catalogue import CATALOGUE
from numdrift.experiments.batch_effects import FACTORS
from numdrift.records.results import Cause, Finding
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import cosine, size, times

# By metric: what it is called, and how it is written.
MEASURES = {
    "max_error": (say("largest error"), size),
    "mean_error": (say("mean error"), size),
    "min_cosine": (say("lowest cosine"), cosine),
    "max_value_error": (say("largest difference from the idle server"), size),
    "largest_margin": (say("largest margin at a fork"), size),
    "kernel_divergence": (say("difference between kernels"), size),
    "overlap": (say("share of the top hits that stays"), size),
    "p_value": (say("p-value"), size),
}
# A count, its total, and what was counted.
SHARES = (
    ("texts_above_floor", "texts", say("texts differ by more than rounding explains")),
    ("rollouts_above_floor", "rollouts", say("rollouts differ by more than rounding explains")),
    ("wrong_rows", "rows", say("rows are wrong")),
    ("wrong_values", "checked_requests", say("checked replies are wrong")),
    ("failed", "num_prompts", say("requests failed")),
    ("nearest_changed", "neighbour_queries", say("nearest neighbours change")),
    ("best_hits_changed", "queries", say("best hits change")),
)
# What may stand behind an engine's name, besides a question that the metrics repeat.
CHECKS = {
    *FACTORS,
    *("triton", "triton small-batch", "pytorch", "cpu", "cpu kernel", "gumbel", "flashinfer", "warpers"),
    *("sampled tokens", "sampler", "trainer", "gap", "logprobs", "greedy text", "token ids", "remaining checks"),
    *("float32", "probes", "pairs", "other logprobs", "other checkpoints"),
}


def restated_summary(finding: Finding) -> Sentence:
    """Empty if the metrics say nothing. They must be public already."""
    numbers = {key: float(value) for key, value in finding.metrics.items() if isinstance(value, Real)}
    measures = [
        say("{} {}", name, written(numbers[key])) for key, (name, written) in MEASURES.items() if key in numbers
    ]
    if "noise_ratio" in numbers:
        dtype = finding.metrics.get("floor_dtype")
        of_dtype = say("the {}", Public(dtype)) if dtype else None
        measures.insert(0, paragraph(times(numbers["noise_ratio"]), of_dtype, say("rounding error")))
    sentences = [say("Measured: {}.", say(", ").join(measures))] if measures else []
    for key, total, what in SHARES:
        if numbers.get(key) and total in numbers:
            sentences.append(say("{:,.0f} of {:,.0f} {}.", numbers[key], numbers[total], what))
    if "warning" in finding.metrics:
        sentences.append(say("The model's own code was not run, so the reference may be another model."))
    return paragraph(*sentences)


def restated_cause(cause: Cause) -> Cause | None:
    """In the catalogue's words, if it is there."""
    if entry := CATALOGUE.get(cause.id):
        return Cause(cause.id, cause.evidence, say("{}.", Public(entry.suspect).capitalize()), entry.remedy)
    return None


def restated_part(part: str, finding: Finding | None = None) -> Sentence:
    """What was checked. Empty unless it is a known check."""
    metrics = finding.metrics if finding else {}
    if part in CHECKS or part == metrics.get("question"):
        return Public(part)
    if "max_concurrency" in metrics:
        return say("concurrency {}, batch {}", metrics["max_concurrency"], metrics.get("batch_size", 1))
    return Sentence()
