"""A run's figures for the terminal."""

from __future__ import annotations

from typing import Any

from tabulate import tabulate

from numdrift.load.plan import Plan

TIMINGS = {
    "ttft": "Time to first token, TTFT (ms)",
    "tpot": "Time per output token, TPOT (ms)",
    "itl": "Inter-token latency, ITL (ms)",
    "e2el": "Request latency (ms)",
    "client_queue_time": "Wait in the client (ms)",
    "e2el_including_client_queue": "Wait and request latency (ms)",
}
TOTALS = {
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


def tables(plan: Plan, figures: dict[str, Any]) -> str:
    further = [f"p{p:g}" for p in sorted(set(plan.percentiles) - {99, 90, 75}, reverse=True)]
    columns = ["mean", "min", "max", "p99", "p90", "p75", *further]
    if plan.generates:
        columns.append("median")
    timings = [
        [title, *(_cell(figures[f"{column}_{name}_ms"]) for column in columns)]
        for name, title in TIMINGS.items()
        if name in plan.shown_timings and figures[f"mean_{name}_ms"] is not None
    ]
    totals = [
        [title, _cell(figures[key])]
        for key, title in TOTALS.items()
        if figures[key] is not None and (plan.generates or "output" not in key)
    ]
    parts = [(timings, ["Statistic", "avg", *columns[1:]]), (totals, ())]
    return "\n\n".join(
        tabulate(rows, headers, disable_numparse=True, colalign=["left", *["right"] * (len(rows[0]) - 1)])
        for rows, headers in parts
        if rows
    )
