"""From measurements to figures under `vllm bench serve`'s names, and to a finding."""

from __future__ import annotations

import math
from datetime import datetime
from typing import Any

import numpy as np

from numdrift.load.client import CLIENT_OUT_OF_SOCKETS
from numdrift.load.driver import Measurements
from numdrift.load.plan import BACKENDS, QUEUE_TIMINGS, TIMINGS
from numdrift.load.replies import BROKEN
from numdrift.load.values import UNDECIDED
from numdrift.records.results import Finding, Verdict
from numdrift.records.wording import count, listing, size

BUSY = 0.8  # of one core
LAG_SHARE, LEAST_LAG = 0.1, 0.002
BLOCK = 2**20


def _statistics(name: str, seconds: Any, percentiles: set[float]) -> dict[str, float | None]:
    values = np.frombuffer(seconds, np.float32)
    keys = ["mean", "std", "min", "max", "median", *(f"p{p:g}" for p in sorted(percentiles))]
    if not len(values):
        return dict.fromkeys(f"{key}_{name}_ms" for key in keys)
    # In blocks and in place, since a copy of the gaps would double the client's memory.
    mean = values.mean(dtype=np.float64)
    squares = sum(np.square(values[start : start + BLOCK] - mean).sum() for start in range(0, len(values), BLOCK))
    quantiles = np.percentile(values, [0, 100, 50, *sorted(percentiles)], overwrite_input=True)
    found = [mean, math.sqrt(squares / len(values)), *quantiles]
    return {f"{key}_{name}_ms": float(value) * 1000 for key, value in zip(keys, found)}


def summarize(found: Measurements) -> dict[str, Any]:
    plan, values, duration = found.plan, found.values, found.duration or math.inf
    figures: dict[str, Any] = {
        "date": datetime.now().strftime("%Y%m%d-%H%M%S"),
        "backend": next(name for name, endpoint in reversed(BACKENDS.items()) if endpoint == plan.endpoint),
        "label": None,
        "model_id": plan.model,
        "tokenizer_id": plan.tokenizer or plan.model,
        "num_prompts": plan.requests,
        "request_rate": plan.rate if math.isfinite(plan.rate) else "inf",
        "burstiness": plan.burstiness if math.isfinite(plan.burstiness) else "inf",
        "max_concurrency": plan.concurrency,
        "batch_size": plan.batch_size,
        "duration": found.duration,
        "completed": found.completed,
        "failed": found.failures.total(),
        "total_input_tokens": found.input_tokens,
        "total_output_tokens": found.output_tokens,
        "request_throughput": found.completed / duration,
        "request_goodput": found.good / duration if plan.goodput else None,
        "output_throughput": found.output_tokens / duration,
        "total_token_throughput": (found.input_tokens + found.output_tokens) / duration,
    }
    for name in dict.fromkeys((*TIMINGS, *plan.shown_timings)):
        figures |= _statistics(name, found.seconds[QUEUE_TIMINGS.get(name, name)], {75, 90, 99, *plan.percentiles})
    figures |= _statistics("client_wait", found.seconds["wait"], {99}) | _statistics(
        "client_lag", found.seconds["lag"], {99}
    )
    busy, lag = found.client_cpu / duration, (figures["mean_client_lag_ms"] or 0) / 1000
    fastest = (figures["median_ttft_ms"] or figures["median_e2el_ms"] or math.inf) / 1000
    errors = np.frombuffer(values.errors, np.float32)
    return figures | {
        "wrong_values": values.wrong,
        "wrong_by_kind": {kind: n for kind, n in values.outcomes.items() if kind != UNDECIDED},
        "undecided_values": values.outcomes[UNDECIDED],
        "checked_requests": values.checked,
        "near_tie_forks": values.forks,
        "median_value_error": float(np.median(errors)) if len(errors) else None,
        "max_value_error": float(errors.max()) if len(errors) else None,
        "value_limit": values.limit,
        "short_replies": found.short,
        "sparse_replies": found.sparse,
        "hidden_reasoning_tokens": found.hidden_tokens,
        "failures_by_kind": dict(found.failures),
        "client_cpu_share": busy,
        "client_limited": (
            busy > BUSY or lag > max(LAG_SHARE * fastest, LEAST_LAG) or CLIENT_OUT_OF_SOCKETS in found.failures
        ),
        "ended_early": found.ending or None,
    }


def _may_have_lost_chunks(found: Measurements) -> bool:
    return found.sparse > 0 and found.plan.extra.get("include_reasoning") is not False


def finding_of(subject: str, found: Measurements, figures: dict[str, Any]) -> Finding:
    values, sentences = found.values, []
    unit = " nats" if found.plan.generates else " (relative L2)"
    broken = sum(found.failures[kind] for kind in BROKEN)
    verdict: Verdict = "defect" if values.wrong or broken else "inconclusive" if found.completed else "not-run"
    if values.wrong:
        kinds = listing([f"{kind} ({number:,})" for kind, number in figures["wrong_by_kind"].items()])
        sentences.append(
            f"{count(values.wrong, 'reply was', 'replies were')} well formed and wrong: {kinds}."
            f" {count(values.checked, 'request')} held known inputs."
        )
    elif values.outcomes[UNDECIDED]:
        why = (
            "by more than rounding and too little to call wrong"
            if len(values.errors)
            else "and without logprobs a near tie cannot be told from a fault"
        )
        sentences.append(
            f"{values.outcomes[UNDECIDED]:,} of {values.checked:,} checked replies differ from the idle answers, {why}."
        )
    elif values.checked:
        same = not figures["max_value_error"] and not values.forks
        checked = count(values.checked, "reply to known inputs", "replies to known inputs")
        if same:
            sentences.append(f"In {checked} the values are those of the idle server.")
        else:
            forks = f" {count(values.forks, 'text')} forked at a near tie." if values.forks else ""
            sentences.append(
                f"In {checked} the values are within {size(figures['max_value_error'])}{unit} of the idle server's; up"
                f" to {size(values.limit)} counts as rounding.{forks}"
            )
        if not (found.failures or found.ending or found.short or _may_have_lost_chunks(found)):
            verdict = "identical" if same else "rounding"
    elif found.completed:
        sentences.append(f"No value was checked: {values.remark or 'no known input was answered'}.")
    if found.short:
        sentences.append(
            f"{count(found.short, 'reply', 'replies')} stopped before the asked length, despite `ignore_eos`. Either"
            " the server does not know that field, or it cut them."
        )
    if _may_have_lost_chunks(found):
        sentences.append(
            f"{count(found.sparse, 'reply', 'replies')} streamed far less text than `usage` counts. Either the server"
            " hides tokens, such as reasoning, without counting them apart, or chunks were lost."
        )
    if found.failures:
        kinds = "; ".join(
            f"{kind} ({number:,}): {found.examples[kind]}" for kind, number in found.failures.most_common()
        )
        sentences.append(f"{figures['failed']:,} of {figures['failed'] + found.completed:,} requests failed. {kinds}.")
    if found.ending:
        sentences.append(f"The run ended early: {found.ending}.")
    return Finding(subject, verdict, " ".join(sentences), metrics=figures)


def remarks(found: Measurements, figures: dict[str, Any]) -> list[str]:
    notes = list(found.notes)
    if figures["client_limited"]:
        notes.append(
            f"The client, not the server, was the limit: it used {figures['client_cpu_share']:.0%} of a core and its"
            f" clock ran {figures['mean_client_lag_ms'] or 0:.1f} ms late on average. Lower the load, or give it a"
            " machine of its own."
        )
    if found.plan.stream and (found.hidden_tokens or found.sparse):
        notes.append(
            "Some generated tokens were not streamed. They count in the throughput, TTFT is the time to the first"
            " token that was shown, and TPOT is over shown tokens, in replies whose `usage` tells how many those are."
        )
    if found.without_usage:
        notes.append(
            f"{count(found.without_usage, 'reply', 'replies')} had no `usage`, so input tokens are missing and output"
            " tokens are counted as chunks."
        )
    return notes
