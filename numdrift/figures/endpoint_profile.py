"""The figure of load runs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from numdrift.experiments.endpoint_profile import LoadRun
from numdrift.figures import style
from numdrift.figures.style import Chart, Engines, describe
from numdrift.records.public_names import public_model
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import count

DASHES = ("-", "--", ":", "-.")


def _title(runs: Sequence[LoadRun]) -> Sentence:
    wrong = sum(run.figures["wrong_values"] for run in runs)
    failed = sum(run.figures["failed"] for run in runs)
    if wrong or failed:
        return say(
            "Under load {} wrong and {} failed", count(wrong, "reply was", "replies were"), count(failed, "request")
        )
    if any(run.verdict == "inconclusive" for run in runs):
        return say("The values under load could not all be judged")
    checked = sum(run.figures["checked_requests"] for run in runs)
    most = max(run.figures["max_concurrency"] for run in runs)
    return say("All {:,} checked replies match the idle server's, at up to {} at once", checked, count(most, "request"))


@style.styled
def under_load(runs: Sequence[LoadRun]) -> Chart | None:
    """Latency, throughput and the worst error, by concurrency."""
    if not runs:
        return None
    plan = runs[0].plan
    workload = say("the user's texts") if plan.texts else say("synthetic text of {} tokens", plan.input_tokens)
    footer = style.in_one_line([*map(describe, runs), workload, say("errors are against the same server when idle")])
    figure = Chart(_title(runs), [footer], 6.4)
    columns = list(dict.fromkeys((run.plan.endpoint, run.model) for run in runs))
    grid, engines = figure.subplots(3, len(columns), sharex=True, squeeze=False), Engines(runs)
    for (endpoint, model), column in zip(columns, grid.T):
        _column(column, [run for run in runs if (run.plan.endpoint, run.model) == (endpoint, model)], engines)
        column[0].set_title(f"{endpoint}: {style.shortened(Public(public_model(model).rpartition('/')[2]), 30)}")
        _concurrency_axis(column[-1], sorted({run.figures["max_concurrency"] for run in runs}))
    return figure


def _column(column: np.ndarray, runs: list[LoadRun], engines: Engines) -> None:
    latency, throughput, error = column
    generates = runs[0].plan.generates
    errors = np.array([[run.figures["max_value_error"], run.figures["value_limit"]] for run in runs], float)
    low, high = style.log_range([errors], (1e-8, 1))
    low = min(low, high / 1e3)
    error.axhspan(low, errors[:, 1].max(), color=style.BAND)
    lines: dict[tuple[str, int], list[LoadRun]] = {}
    for run in runs:
        lines.setdefault((run.subject, run.plan.batch_size), []).append(run)
    for index, ((_, size), own) in enumerate(lines.items()):
        table = pd.DataFrame([run.figures for run in own])
        look = {**engines.look(own[0].spec), "linestyle": DASHES[index % len(DASHES)], "markersize": 5}
        label = style.shortened(engines.name(own[0].spec), 34)
        if not generates:
            label += f", batch {size}"
        at_once, wrong = table["max_concurrency"], table["wrong_values"] > 0
        median, tail, worst = (table[key].astype(float) for key in ("median_e2el_ms", "p99_e2el_ms", "max_value_error"))
        latency.plot(at_once, median, label=label, **look)
        latency.fill_between(at_once, median, tail, color=look["color"], alpha=0.15, linewidth=0)
        throughput.plot(
            at_once, table["output_throughput"] if generates else table["request_throughput"] * size, **look
        )
        error.plot(at_once, worst.clip(low), clip_on=False, **look)
        error.scatter(
            at_once[wrong], worst[wrong].fillna(high), 90, marker="x", color=style.ALARM, zorder=5, clip_on=False
        )
    latency.set(ylabel="latency (ms)\nmedian, shaded to p99", ylim=(0, None))
    latency.legend(fontsize=8.5)
    throughput.set(ylabel="output tokens a second" if generates else "texts a second", ylim=(0, None))
    error.set(yscale="log", ylim=(low, high), ylabel="worst logprob error" if generates else "worst relative error")
    error.set_title("grey: allowed · lower edge: same bits · ×: wrong", size=9, color=style.FAINT)
    style.log_ticks(error.yaxis, most=6)


def _concurrency_axis(axes: Axes, levels: list[int]) -> None:
    axes.set(xscale="log", xlabel="requests at once")
    axes.set_xticks(levels, map(str, levels))
    axes.xaxis.set_minor_locator(NullLocator())
