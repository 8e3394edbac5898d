"""From measurements to figures under `vllm bench serve`'s names, to a finding, and to tables for the terminal."""

from __future__ import annotations

import math
from array import array
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
from tabulate import tabulate

from numdrift.load.client import CLIENT_OUT_OF_SOCKETS
from numdrift.load.driver import Measurements
from numdrift.load.plan import BACKENDS, QUEUE_TIMINGS, TIMINGS, LoadPlan
from numdrift.load.replies import BROKEN
from numdrift.load.values import SWAPPED, TEXT_MISMATCH, TOO_FAR, UNDECIDED, ZERO_VECTOR, Values
from numdrift.records.results import Finding, Verdict, unjudged
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, listing, size

BUSY = 0.8  # of one core; a client that uses more is the bottleneck
# It is also the bottleneck if its timers are late by this share of the time to a reply, and by this many seconds.
LAG_SHARE = 0.1
LEAST_LAG = 0.002
BLOCK = 2**20
WRONG_IN_WORDS = {
    TOO_FAR: say("differed too much from the idle server's answer to the same input"),
    SWAPPED: say("held the answer to another input"),
    ZERO_VECTOR: say("held a vector of zeros"),
    TEXT_MISMATCH: say("had text that does not match the tokens in its logprobs"),
}


def _statistics(name: str, seconds: array, percentiles: set[float]) -> dict[str, float | None]:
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
        "date": Public(datetime.now().strftime("%Y%m%d-%H%M%S")),
        "backend": next(Public(name) for name, endpoint in reversed(BACKENDS.items()) if endpoint == plan.endpoint),
        "label": None,
        "model_id": plan.model,
        "tokenizer_id": plan.tokenizer or plan.model,
        "num_prompts": plan.requests,
        "request_rate": plan.rate if math.isfinite(plan.rate) else Public("inf"),
        "burstiness": plan.burstiness if math.isfinite(plan.burstiness) else Public("inf"),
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
    figures |= _statistics("client_wait", found.seconds["wait"], {99})
    figures |= _statistics("client_lag", found.seconds["lag"], {99})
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
        "ended_early": found.ending,
    }


def _may_have_lost_chunks(found: Measurements) -> bool:
    return found.sparse > 0 and found.plan.extra.get("include_reasoning") is not False


def finding_of(subject: Sentence, found: Measurements, figures: dict[str, Any]) -> Finding:
    verdict = _verdict(found, figures)
    summary = paragraph(_values_in_words(found, figures), _incomplete_in_words(found))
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


def _replies(number: int) -> Sentence:
    return count(number, "reply", "replies")


def _difference_in_words(found: Measurements, figures: dict[str, Any]) -> Sentence | None:
    if figures["max_value_error"] is None:
        return None
    if found.plan.generates:
        measure = say("in a logprob")
    elif found.plan.ranks:
        measure = say("in a logit")
    else:
        measure = say("(relative L2 error)")
    largest, limit = size(figures["max_value_error"]), size(found.values.limit)
    return say("The largest difference is {} {}, and up to {} counts as rounding.", largest, measure, limit)


def _values_in_words(found: Measurements, figures: dict[str, Any]) -> Sentence | None:
    values = found.values
    checked = count(values.checked, "checked reply", "checked replies")
    difference = _difference_in_words(found, figures)
    if values.wrong:
        kinds = [
            say("{} {}", _replies(number), WRONG_IN_WORDS[kind]) for kind, number in figures["wrong_by_kind"].items()
        ]
        return paragraph(
            say("Under load, the server gave wrong answers without reporting an error: {}.", listing(kinds)),
            say(
                "{:,} of {} could be compared with an answer of the idle server.",
                values.checked,
                _replies(found.completed),
            ),
            difference if values.outcomes[TOO_FAR] else None,
        )
    if undecided := values.outcomes[UNDECIDED]:
        said = say(
            "Under load, {:,} of {} differed from the idle server's answer to the same input.", undecided, checked
        )
        return paragraph(said, difference, _why_undecided(values, is_measured=difference is not None))
    if not values.checked:
        reason = values.remark or say("no request that was sent to the idle server was answered again under load")
        return say("No value was checked: {}.", reason) if found.completed else None
    if difference is None:
        return say(
            "Under load, the server wrote the same text as when idle ({}). It returns no logprobs to compare.", checked
        )
    if _is_identical(found, figures):
        return say("Under load, the server gave exactly the same values as when idle ({}).", checked)
    sentences = [
        say("Under load, the server gave the same values as when idle, up to rounding ({}).", checked),
        difference,
    ]
    if values.forks:
        sentences.append(say("In {} it chose another token where two were nearly tied.", _replies(values.forks)))
    return paragraph(*sentences)


def _why_undecided(values: Values, is_measured: bool) -> Sentence:
    if not is_measured:
        return say("The server returns no logprobs, so numdrift cannot tell a near tie from a fault.")
    if values.limit < values.widest_limit:
        return say(
            "Half precision rounds by more, and the server's dtype is not known. State it with `--dtype`, or with"
            " `dtype` in the engine's spec."
        )
    return say("The excess is too small to call a defect.")


def _incomplete_in_words(found: Measurements) -> Sentence:
    sentences = []
    if found.short:
        sentences.append(
            say(
                "{} stopped before the requested length, despite `ignore_eos`. Either the server does not support that"
                " field, or it cut the replies short.",
                _replies(found.short),
            )
        )
    if _may_have_lost_chunks(found):
        sentences.append(
            say(
                "{} streamed far fewer tokens than `usage` reports. Either the server hides tokens, such as reasoning,"
                " without reporting how many, or chunks were lost.",
                _replies(found.sparse),
            )
        )
    if found.failures["HTTP 401"]:
        sentences.append(
            say(
                "The server wants a key, and only one that you name is sent. Export it, and name its variable with"
                " `--api-key-env`, or with `api_key_env` in the engine's spec."
            )
        )
    if failed := found.failures.total():
        kinds = say("; ").join(
            say("{} ({:,}): {}", Public(kind), number, found.examples[kind])
            for kind, number in found.failures.most_common()
        )
        sentences.append(say("{:,} of {:,} requests failed. {}.", failed, failed + found.completed, kinds))
    if found.ending:
        sentences.append(say("The run ended early: {}.", found.ending))
    return paragraph(*sentences)


def client_warnings(figures: dict[str, Any]) -> list[Sentence]:
    if not figures["client_limited"]:
        return []
    warning = say(
        "The client, not the server, was the bottleneck: it used {:.0%} of a core and its timers fired {:.1f} ms late"
        " on average. Lower the load, or run the client on another machine.",
        figures["client_cpu_share"],
        figures["mean_client_lag_ms"] or 0,
    )
    return [warning]


def remarks(found: Measurements) -> list[Sentence]:
    """Those that hold for the server at any load."""
    notes = list(found.notes)
    if found.plan.stream and (found.hidden_tokens or found.sparse):
        notes.append(
            say(
                "Some generated tokens were not streamed. The throughput includes them. Time to first token (TTFT) and"
                " time per output token (TPOT) count only streamed tokens, and TPOT leaves out replies whose `usage`"
                " does not say how many those are."
            )
        )
    if found.without_usage:
        notes.append(
            say(
                "{} had no `usage`, so input tokens are missing and output tokens are counted as chunks.",
                _replies(found.without_usage),
            )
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


def _cell(value: float) -> str:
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
