"""Figures of 08_endpoint_profile."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from numdrift.plots import style
from numdrift.records.wording import count
from numdrift.studies.endpoint_profile import EndpointProfile, Sweep

DASHES = ("-", "--", ":", "-.")


def _title(sweeps: list[Sweep]) -> str:
    points = [point for sweep in sweeps for point in sweep.points]
    wrong, failed = (sum(point[key] for point in points) for key in ("wrong_values", "failed"))
    if wrong or failed:
        return f"Under load {count(wrong, 'reply was', 'replies were')} wrong and {count(failed, 'request')} failed"
    if any(point["verdict"] == "inconclusive" for point in points):
        return "The values under load could not all be judged"
    checked, most = sum(point["checked_requests"] for point in points), max(p["max_concurrency"] for p in points)
    return f"No wrong value in {checked:,} checked replies, at up to {count(most, 'request')} at once"


@style.styled
def under_load(study: EndpointProfile) -> Figure:
    sweeps = [sweep for sweep in study.sweeps if sweep.points]
    if not sweeps:
        return style.new_figure("No server was loaded, so there is nothing to show", style.model_of(study), 0.2)
    lengths = "your texts" if study.texts else f"synthetic text of {study.parameters.input_tokens} tokens"
    footer = " · ".join(
        [*dict.fromkeys(map(style.describe, sweeps)), lengths, "errors are against the same server when idle"]
    )
    figure = style.new_figure(_title(sweeps), footer, 6.4)
    columns = list(dict.fromkeys((sweep.endpoint, sweep.model) for sweep in sweeps))
    grid, looks = figure.subplots(3, len(columns), sharex=True, squeeze=False), style.looks(study.specs)
    for (endpoint, model), (latency, throughput, error) in zip(columns, grid.T):
        generates = endpoint != "embeddings"
        own = [sweep for sweep in sweeps if (sweep.endpoint, sweep.model) == (endpoint, model)]
        errors = [np.array([[p["max_value_error"], p["value_limit"]] for p in sweep.points], float) for sweep in own]
        low, high = style.log_range(errors, (1e-8, 1))
        low = min(low, high / 1e3)
        error.axhspan(low, max(point["value_limit"] for sweep in own for point in sweep.points), color=style.BAND)
        lines = [
            (sweep, size, table) for sweep in own for size, table in pd.DataFrame(sweep.points).groupby("batch_size")
        ]
        for index, (sweep, size, table) in enumerate(lines):
            look = {**looks[style.engine_name(sweep.spec)], "linestyle": DASHES[index % len(DASHES)], "markersize": 5}
            x, label = (
                table["max_concurrency"],
                style.shortened(sweep.spec.subject, 30) + f", batch {size}" * (not generates),
            )
            median, tail, worst = (
                table[key].astype(float) for key in ("median_e2el_ms", "p99_e2el_ms", "max_value_error")
            )
            latency.plot(x, median, label=label, **look)
            latency.fill_between(x, median, tail, color=look["color"], alpha=0.15, linewidth=0)
            throughput.plot(x, table["output_throughput"] if generates else table["request_throughput"] * size, **look)
            error.plot(x, worst.clip(low), clip_on=False, **look)
            wrong = table["wrong_values"] > 0
            error.scatter(
                x[wrong], worst[wrong].fillna(high), 90, marker="x", color=style.ALARM, zorder=5, clip_on=False
            )
        latency.set(
            title=f"{endpoint}: {style.shortened(model.rpartition('/')[2], 28)}",
            ylabel="latency (ms)\nmedian, shaded to p99",
        )
        latency.legend(fontsize=8.5)
        throughput.set_ylabel("output tokens a second" if generates else "texts a second")
        for axes in (latency, throughput):
            axes.set_ylim(bottom=0)
        error.set(yscale="log", ylim=(low, high), ylabel=f"worst error ({'nats' if generates else 'relative L2'})")
        error.set_title("grey: rounding · lower edge: same bits · ×: wrong", size=9, color=style.FAINT)
        style.log_ticks(error.yaxis, most=6)
        _concurrency_axis(error, sweeps)
    return figure


def _concurrency_axis(axes: Axes, sweeps: list[Sweep]) -> None:
    levels = sorted({point["max_concurrency"] for sweep in sweeps for point in sweep.points})
    axes.set(xscale="log", xlabel="requests at once")
    axes.set_xticks(levels, map(str, levels))
    axes.xaxis.set_minor_locator(NullLocator())
