"""From measurements to figures under `vllm bench serve`'s names, and to a finding."""

from __future__ import annotations

import math
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
from tabulate import tabulate

from numdrift.load.client import CLIENT_OUT_OF_SOCKETS
from numdrift.load.driver import Measurements
from numdrift.load.plan import BACKENDS, QUEUE_TIMINGS, TIMINGS, LoadPlan
from numdrift.load.replies import BROKEN
from numdrift.load.values import SWAPPED, TEXT_MISMATCH, TOO_FAR, UNDECIDED, ZERO_VECTOR
from numdrift.records.results import Finding, Verdict, unjudged
from numdrift.records.wording import count, listing, size

BUSY = 0.8  # of one core
LAG_SHARE, LEAST_LAG = 0.1, 0.002
BLOCK = 2**20
WRONG_IN_WORDS = {
    TOO_FAR: "differed too much from the idle server's answer to the same input",
    SWAPPED: "held the answer to another input",
    ZERO_VECTOR: "held a vector of zeros",
    TEXT_MISMATCH: "had text that does not match the tokens in its logprobs",
}


def _statistics(name: str, seconds: Any, percentiles: set[float]) -> dict[str, float | None]:
    values = np.frombuffer(seconds, np.float32)
    keys = ["mean", "std", "min", "max", "median", *(f"p{p:g}" for p in sorted(percentiles))]
    if not len(values):
        return dict.fromkeys(f"{key}_{name}_ms" for key in keys)
    # In blocks and in place, since a copy of the timings would double the client's memory.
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
    sentences = [_values_in_words(found, figures), *_incomplete_in_words(found)]
    verdict, summary = _verdict(found, figures), " ".join(filter(None, sentences))
    if verdict == "not-run":
        finding = unjudged(subject, summary)
        return replace(finding, metrics=figures | finding.metrics)
    return Finding(subject, verdict, summary, metrics=figures)


def _is_identical(found: Measurements, figures: dict[str, Any]) -> bool:
    return not figures["max_value_error"] and not found.values.forks


def _verdict(found: Measurements, figures: dict[str, Any]) -> Verdict:
    values = found.values
    if values.wrong or any(found.failures[kind] for kind in BROKEN):
        return "defect"
    if not found.completed:
        return "not-run"
    is_incomplete = found.failures or found.ending or found.short or _may_have_lost_chunks(found)
    if is_incomplete or values.outcomes[UNDECIDED] or not values.checked:
        return "inconclusive"
    return "identical" if _is_identical(found, figures) else "rounding"


def _values_in_words(found: Measurements, figures: dict[str, Any]) -> str:
    values, checked = found.values, count(found.values.checked, "checked reply", "checked replies")
    difference = ""
    if figures["max_value_error"] is not None:
        measure = (
            "in a logprob" if found.plan.generates else "in a logit" if found.plan.ranks else "(relative L2 error)"
        )
        difference = (
            f"The largest difference is {size(figures['max_value_error'])} {measure}, and up to {size(values.limit)}"
            " counts as rounding."
        )
    if values.wrong:
        kinds = [
            f"{count(number, 'reply', 'replies')} {WRONG_IN_WORDS[kind]}"
            for kind, number in figures["wrong_by_kind"].items()
        ]
        said = (
            f"Under load, the server gave wrong answers without reporting an error: {listing(kinds)}."
            f" {values.checked:,} of {count(found.completed, 'reply', 'replies')} could be compared with an answer of"
            " the idle server."
        )
        return f"{said} {difference}" if values.outcomes[TOO_FAR] else said
    if undecided := values.outcomes[UNDECIDED]:
        said = f"Under load, {undecided:,} of {checked} differed from the idle server's answer to the same input."
        if difference and values.limit < values.widest_limit:
            return (
                f"{said} {difference} Half precision rounds by more, and the server's dtype is not known. State it with"
                " `--dtype`, or with `dtype` in the engine's spec."
            )
        if difference:
            return f"{said} {difference} The excess is too small to call a defect."
        return f"{said} The server returns no logprobs, so numdrift cannot tell a near tie from a fault."
    if not values.checked:
        reason = values.remark or "no request that was sent to the idle server was answered again under load"
        return f"No value was checked: {reason}." if found.completed else ""
    if figures["max_value_error"] is None:
        return (
            f"Under load, the server wrote the same text as when idle ({checked}). It returns no logprobs to compare."
        )
    if _is_identical(found, figures):
        return f"Under load, the server gave exactly the same values as when idle ({checked})."
    said = f"Under load, the server gave the same values as when idle, up to rounding ({checked}). {difference}"
    if values.forks:
        said += f" In {count(values.forks, 'reply', 'replies')} it chose another token where two were nearly tied."
    return said


def _incomplete_in_words(found: Measurements) -> list[str]:
    """Those that quote the server come last, so that a shared report keeps the others."""
    sentences = []
    if found.short:
        sentences.append(
            f"{count(found.short, 'reply', 'replies')} stopped before the requested length, despite `ignore_eos`."
            " Either the server does not support that field, or it cut the replies short."
        )
    if _may_have_lost_chunks(found):
        sentences.append(
            f"{count(found.sparse, 'reply', 'replies')} streamed far fewer tokens than `usage` reports. Either the"
            " server hides tokens, such as reasoning, without reporting how many, or chunks were lost."
        )
    if found.failures["HTTP 401"]:
        sentences.append(
            "The server wants a key, and only one that you name is sent. Export it, and name its variable with"
            " `--api-key-env`, or with `api_key_env` in the engine's spec."
        )
    if failed := found.failures.total():
        kinds = "; ".join(
            f"{kind} ({number:,}): {found.examples[kind]}" for kind, number in found.failures.most_common()
        )
        sentences.append(f"{failed:,} of {failed + found.completed:,} requests failed. {kinds}.")
    if found.ending:
        sentences.append(f"The run ended early: {found.ending}.")
    return sentences


def client_warnings(figures: dict[str, Any]) -> list[str]:
    if not figures["client_limited"]:
        return []
    warning = (
        f"The client, not the server, was the bottleneck: it used {figures['client_cpu_share']:.0%} of a core and its"
        f" timers fired {figures['mean_client_lag_ms'] or 0:.1f} ms late on average. Lower the load, or run the"
        " client on another machine."
    )
    return [warning]


def remarks(found: Measurements) -> list[str]:
    """Those that hold for the server at any load."""
    notes = list(found.notes)
    if found.plan.stream and (found.hidden_tokens or found.sparse):
        notes.append(
            "Some generated tokens were not streamed. The throughput includes them. Time to first token (TTFT) and time"
            " per output token (TPOT) count only streamed tokens, and TPOT leaves out replies whose `usage` does not"
            " say how many those are."
        )
    if found.without_usage:
        notes.append(
            f"{count(found.without_usage, 'reply', 'replies')} had no `usage`, so input tokens are missing and output"
            " tokens are counted as chunks."
        )
    return notes


TIMING_TITLES = {
    "ttft": "Time to first token, TTFT (ms)",
    "tpot": "Time per output token, TPOT (ms)",
    "itl": "Inter-token latency, ITL (ms)",
    "e2el": "Request latency (ms)",
    "client_queue_time": "Wait in the client (ms)",
    "e2el_including_client_queue": "Wait and request latency (ms)",
}
TOTAL_TITLES = {
    "request_throughput": "Request throughput (per sec)",
    "request_goodput": "Request goodput (per sec)",
    "output_throughput": "Output token throughput (tok/s)",
    "total_token_throughput": "Total token throughput (tok/s)",
    "completed": "Successful requests",
    "failed": "Failed requests",
    "wrong_values": "Wrong values",
    "duration": "Duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "mean_client_wait_ms": "Mean wait in the client, not in the latency (ms)",
}


def _cell(value: Any) -> str:
    return f"{value:,.2f}" if isinstance(value, float) else f"{value:,}"


def tables(plan: LoadPlan, figures: dict[str, Any]) -> str:
    further = [f"p{p:g}" for p in sorted(set(plan.percentiles) - {99, 90, 75}, reverse=True)]
    columns = ["mean", "min", "max", "p99", "p90", "p75", *further]
    if plan.generates:
        columns.append("median")
    timings = [
        [title, *(_cell(figures[f"{column}_{name}_ms"]) for column in columns)]
        for name, title in TIMING_TITLES.items()
        if name in plan.shown_timings and figures[f"mean_{name}_ms"] is not None
    ]
    totals = [
        [title, _cell(figures[key])]
        for key, title in TOTAL_TITLES.items()
        if figures[key] is not None and (plan.generates or "output" not in key)
    ]
    parts = [(timings, ["Statistic", "avg", *columns[1:]]), (totals, ())]
    return "\n\n".join(
        tabulate(rows, headers, disable_numparse=True, colalign=["left", *["right"] * (len(rows[0]) - 1)])
        for rows, headers in parts
        if rows
    )
