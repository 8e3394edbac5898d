"""Figures of 04_layer_trace."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from numdrift.measure.stages import StageErrors, stage_limits
from numdrift.measure.verdict import largest
from numdrift.plots import style
from numdrift.records.wording import excerpt, times
from numdrift.studies.layer_trace import FLOAT16_MAX, LayerTrace, Trace

SMALLEST = 0.1
LABELLED_TOKENS, LABELLED_LAYERS = 48, 16


def headline(trace: Trace) -> str:
    finding, name = trace.finding, style.shortened(trace.spec.subject, 60)
    ratios = {stage.name: stage.own_ratio for stage in trace.stages}
    if finding.where in ratios:
        return f"{name}: the error is created at {finding.where}, {times(ratios[finding.where])} its floor"
    if finding.where:
        return f"{name}: the error is created at the {finding.where}"
    return f"{name}: no stage creates more than {times(finding.metrics['noise_ratio'])} its own floor"


def _figure(
    study: LayerTrace, traces: list[Trace], heights: list[float]
) -> tuple[Figure, Iterator[tuple[Trace, np.ndarray]]]:
    """A figure with axes of `heights` for each trace that passed its checks."""
    traces = [trace for trace in traces if trace.stages]
    if not traces:
        return style.new_figure(
            "No engine was traced, so there is nothing to show", style.footer_of(study, []), 0.2
        ), iter(())
    dtypes = ", ".join(dict.fromkeys(trace.capture.settings["dtype"] for trace in traces))
    remark = (
        f"Engine dtype: {dtypes}. Own error: a stage's output against the float64 stage, fed with the engine's own"
        " input."
    )
    first = max(traces, key=lambda trace: trace.finding.where is not None)
    footer = style.footer_of(study, [trace.capture for trace in traces], remark)
    figure = style.new_figure(headline(first), footer, sum(heights) * len(traces))
    grid = figure.subplots(len(heights) * len(traces), 1, squeeze=False, height_ratios=heights * len(traces))
    grid = grid.reshape(len(traces), -1)
    for trace, axes in zip(traces, grid):
        axes[0].set_title(headline(trace) if len(traces) > 1 else "", pad=20)
    return figure, zip(traces, grid)


def _split(name: str) -> tuple[str, str]:
    """(layer, operation); a stage outside the blocks is a layer of its own."""
    parts = name.split(".", 2)
    return (parts[1], parts[2]) if parts[0] == "layers" else (name, "output")


@style.styled
def along_depth(study: LayerTrace, traces: list[Trace]) -> Figure:
    figure, panels = _figure(study, traces, [3.2, 1.9])
    looks = style.looks(trace.spec for trace in traces)
    for trace, (top, bottom) in panels:
        depth, colour = np.arange(len(trace.stages)), looks[style.engine_name(trace.spec)]["color"]
        own = np.array([stage.own_ratio for stage in trace.stages])
        accumulated = np.array([largest(stage.accumulated_ratios) for stage in trace.stages])
        _, high = style.log_range([own, accumulated, np.array([20.0])], (SMALLEST, 100))
        top.axhspan(SMALLEST, stage_limits(trace.precision).rounding, color=style.BAND, label="noise band of own error")
        top.plot(depth, np.clip(accumulated, SMALLEST, high), color=style.INK, linewidth=1, label="accumulated error")
        top.plot(depth, np.clip(own, SMALLEST, high), "o", markersize=4, color=colour, clip_on=False, label="own error")
        for index in (index for index, stage in enumerate(trace.stages) if stage.name == trace.finding.where):
            top.plot(
                index, min(own[index], high), "o", markersize=12, fillstyle="none", color=style.ALARM, clip_on=False
            )
        top.set(yscale="log", ylim=(SMALLEST, high), ylabel="worst token's error / floor")
        top.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0)
        peaks = np.array([largest(stage.peak) for stage in trace.stages])
        bottom.plot(depth, peaks, color=colour, linewidth=1)
        bottom.axhline(FLOAT16_MAX, color=style.ALARM, linewidth=1)
        bottom.annotate(
            "float16 ends here", (0, FLOAT16_MAX), (0, -11), textcoords="offset points", color=style.ALARM, size=9
        )
        bottom.set(yscale="log", ylabel="largest\nactivation", xlabel="stages in running order, by layer")
        layers = [_split(stage.name)[0] for stage in trace.stages]
        numbered = [layer for layer in dict.fromkeys(layers) if layer.isdecimal()]
        ticks = {layers.index(layer): layer for layer in numbered[:: -(-len(numbered) // LABELLED_LAYERS)]}
        ticks = {at: text for at, text in ticks.items() if at < 0.93 * len(layers)} | {len(layers) - 1: layers[-1]}
        for axes in (top, bottom):
            style.log_ticks(axes.yaxis, most=6)
            axes.set_xticks(list(ticks), list(ticks.values()))
    return figure


def _heat(axes: Axes, trace: Trace, table: np.ndarray, rows: list[str], columns: list[str], rotation: int) -> None:
    limit = stage_limits(trace.precision).rounding
    _, high = style.log_range([table, np.array([10 * limit])], (SMALLEST, 100))
    image = axes.imshow(
        np.clip(table, SMALLEST, high),
        norm=LogNorm(SMALLEST, high),
        cmap="YlGnBu",
        aspect="auto",
        interpolation="nearest",
    )
    bar = axes.figure.colorbar(image, ax=axes, label="own error / floor (red line: top of the band)", pad=0.02)
    bar.ax.axhline(limit, color=style.ALARM)
    style.log_ticks(bar.ax.yaxis, most=6)
    step = -(-len(rows) // 20)
    axes.set_yticks([*range(0, len(rows) - 1, step), len(rows) - 1], [*rows[:-1:step], rows[-1]], size=9)
    if columns:
        axes.set_xticks(range(len(columns)), columns, rotation=rotation, ha="right", rotation_mode="anchor", size=9)


@style.styled
def by_operation(study: LayerTrace, traces: list[Trace]) -> Figure:
    figure, panels = _figure(study, traces, [4.8])
    for trace, (axes,) in panels:
        cells = {_split(stage.name): stage.own_ratio for stage in trace.stages}
        layers = list(dict.fromkeys(layer for layer, _ in cells))
        operations = [operation for layer, operation in cells if layer == "0"]
        table = np.array([[cells.get((layer, operation), np.nan) for operation in operations] for layer in layers])
        _heat(axes, trace, table, layers, operations, 25)
        axes.set_ylabel("layer")
    return figure


@style.styled
def by_token(study: LayerTrace, traces: list[Trace]) -> Figure:
    figure, panels = _figure(study, traces, [4.8])
    for trace, (axes,) in panels:
        row = max(
            trace.rows,
            key=lambda row: np.nan_to_num(largest(np.concatenate([s.own_ratios[s.rows == row] for s in trace.stages]))),
        )
        ids = (trace.capture.token_ids or [])[row]
        layers: dict[str, list[StageErrors]] = {}
        for stage in trace.stages:
            layers.setdefault(_split(stage.name)[0], []).append(stage)
        worst = (np.fmax.reduce([stage.own_ratios[stage.rows == row] for stage in group]) for group in layers.values())
        table = np.array([np.broadcast_to(values, len(ids)) for values in worst])
        tokens = (
            study.lab.reference.cached("decode", rows=[ids.tolist()]).body["tokens"][0]
            if len(ids) <= LABELLED_TOKENS
            and not (study.parameters.texts or study.parameters.prompt)  # figures get shared
            else []
        )
        _heat(axes, trace, table, list(layers), [excerpt(token, 12) for token in tokens], 60)
        axes.set(xlabel=f"tokens of row {row}, the worst text", ylabel="layer (its worst stage)")
    return figure
