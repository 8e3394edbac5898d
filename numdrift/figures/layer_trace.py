"""Figures of layer traces."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from numdrift.experiments.trace import Trace
from numdrift.figures import style
from numdrift.figures.style import ROUNDING, footer_of
from numdrift.measure.errors import FLOAT16_MAX
from numdrift.measure.stages import StageErrors
from numdrift.measure.verdict import largest
from numdrift.outputs.setup import rounding_in
from numdrift.records.results import HEALTHY
from numdrift.records.wording import excerpt, size

SMALLEST = 0.1
LABELLED_TOKENS, LABELLED_LAYERS = 48, 16


def headline(trace: Trace) -> str:
    name, where = style.named(trace.subject), trace.finding.where
    if trace.culprit and where == trace.culprit.name:
        error, rounding = map(size, trace.culprit.worst_token)
        return (
            f"{name}: {where} adds a relative error of {error}, where {rounding_in(trace.precision)} explains about"
            f" {rounding}"
        )
    if where:
        return f"{name}: the error is created at the {where}"
    if trace.verdict not in HEALTHY:
        return f"{name}: the outputs differ from Hugging Face's, but no single stage stands out"
    return f"{name}: all {len(trace.stages)} stages match Hugging Face within rounding error"


def _figure(traces: Sequence[Trace], heights: list[float]) -> tuple[Figure, Iterator[tuple[Trace, np.ndarray]]]:
    """A figure with axes of `heights` for each trace that passed its checks."""
    traces = [trace for trace in traces if trace.stages]
    if not traces:
        return style.notice("No engine was traced, so there is nothing to show"), iter(())
    dtypes = ", ".join(dict.fromkeys(trace.settings["dtype"] for trace in traces))
    remark = (
        f"Engine dtype: {dtypes}. The error that a stage adds is measured by giving the reference's stage the engine's"
        " own input."
    )
    first = max(traces, key=lambda trace: (trace.finding.where is not None, trace.verdict not in HEALTHY))
    figure = style.Chart(headline(first), footer_of(traces, remark, ROUNDING), sum(heights) * len(traces))
    grid = figure.subplots(len(heights) * len(traces), 1, squeeze=False, height_ratios=heights * len(traces))
    grid = grid.reshape(len(traces), -1)
    for trace, axes in zip(traces, grid):
        style.panel_title(axes[0], headline(trace) if len(traces) > 1 else "", 80, pad=20)
    return figure, zip(traces, grid)


def _split(name: str) -> tuple[str, str]:
    """(layer, operation); a stage outside the blocks is a layer of its own."""
    parts = name.split(".", 2)
    return (parts[1], parts[2]) if parts[0] == "layers" else (name, "output")


@style.styled
def along_depth(traces: Sequence[Trace]) -> Figure:
    """The error that each stage adds, the error so far, and the largest activation."""
    figure, panels = _figure(traces, [3.2, 1.9])
    looks = style.looks(trace.spec for trace in traces)
    for trace, (top, bottom) in panels:
        depth, colour = np.arange(len(trace.stages)), looks[style.engine_name(trace.spec)]["color"]
        own = np.array([stage.own_ratio for stage in trace.stages])
        accumulated = np.array([largest(stage.accumulated_ratios) for stage in trace.stages])
        _, high = style.log_range([own, accumulated, np.array([20.0])], (SMALLEST, 100))
        top.axhspan(SMALLEST, trace.limits.rounding, color=style.BAND, label="added by rounding")
        top.plot(depth, np.clip(accumulated, SMALLEST, high), color=style.INK, linewidth=1, label="error so far")
        top.plot(
            depth,
            np.clip(own, SMALLEST, high),
            "o",
            markersize=4,
            color=colour,
            clip_on=False,
            label="error that the stage adds",
        )
        for index in (index for index, stage in enumerate(trace.stages) if stage.name == trace.finding.where):
            top.plot(
                index, min(own[index], high), "o", markersize=12, fillstyle="none", color=style.ALARM, clip_on=False
            )
        top.set(yscale="log", ylim=(SMALLEST, high), ylabel="worst token's error ÷\nrounding error")
        top.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0)
        peaks = np.array([largest(stage.peak) for stage in trace.stages])
        bottom.plot(depth, peaks, color=colour, linewidth=1)
        bottom.axhline(FLOAT16_MAX, color=style.ALARM, linewidth=1)
        bottom.annotate(
            "float16 overflows here", (0, FLOAT16_MAX), (0, -11), textcoords="offset points", color=style.ALARM, size=9
        )
        bottom.set(yscale="log", ylabel="largest\nactivation", xlabel="stages in running order, by layer")
        for axes in (top, bottom):
            label_layers(axes, [stage.name for stage in trace.stages])
    return figure


def label_layers(axes: Axes, stages: list[str]) -> None:
    """For stages along a logarithmic plot."""
    layers = [_split(stage)[0] for stage in stages]
    numbered = [layer for layer in dict.fromkeys(layers) if layer.isdecimal()]
    ticks = {layers.index(layer): layer for layer in numbered[:: -(-len(numbered) // LABELLED_LAYERS)]}
    ticks = {at: text for at, text in ticks.items() if at < 0.93 * len(layers)} | {len(layers) - 1: layers[-1]}
    style.log_ticks(axes.yaxis, most=6)
    axes.set_xticks(list(ticks), list(ticks.values()))


def _heat(axes: Axes, trace: Trace, table: np.ndarray, rows: list[str], columns: list[str], rotation: int) -> None:
    limit = trace.limits.rounding
    _, high = style.log_range([table, np.array([10 * limit])], (SMALLEST, 100))
    image = axes.imshow(
        np.clip(table, SMALLEST, high),
        norm=LogNorm(SMALLEST, high),
        cmap="YlGnBu",
        aspect="auto",
        interpolation="nearest",
    )
    bar = axes.figure.colorbar(
        image, ax=axes, label="added error ÷ rounding error\n(above the red line: more than rounding)", pad=0.02
    )
    bar.ax.axhline(limit, color=style.ALARM)
    style.log_ticks(bar.ax.yaxis, most=6)
    step = -(-len(rows) // 20)
    axes.set_yticks([*range(0, len(rows) - 1, step), len(rows) - 1], [*rows[:-1:step], rows[-1]], size=9)
    if columns:
        axes.set_xticks(range(len(columns)), columns, rotation=rotation, ha="right", rotation_mode="anchor", size=9)


@style.styled
def by_operation(traces: Sequence[Trace]) -> Figure:
    """The error that each operation adds in each layer."""
    figure, panels = _figure(traces, [4.8])
    for trace, (axes,) in panels:
        cells = {_split(stage.name): stage.own_ratio for stage in trace.stages}
        layers = list(dict.fromkeys(layer for layer, _ in cells))
        operations = [operation for layer, operation in cells if layer == "0"]
        table = np.array([[cells.get((layer, operation), np.nan) for operation in operations] for layer in layers])
        _heat(axes, trace, table, layers, operations, 25)
        axes.set_ylabel("layer")
    return figure


@style.styled
def by_token(traces: Sequence[Trace], show_tokens: bool = False) -> Figure:
    """The error that each layer adds at each token of the worst text. Figures get shared, so tokens are opt-in."""
    figure, panels = _figure(traces, [4.8])
    for trace, (axes,) in panels:
        row = max(
            trace.rows,
            key=lambda row: np.nan_to_num(largest(np.concatenate([s.own_ratios[s.rows == row] for s in trace.stages]))),
        )
        ids, steps = trace.tokens_of(row), len(trace.decoded[row])
        layers: dict[str, list[StageErrors]] = {}
        for stage in trace.stages:
            layers.setdefault(_split(stage.name)[0], []).append(stage)
        worst = (np.fmax.reduce([stage.own_ratios[stage.rows == row] for stage in group]) for group in layers.values())
        table = np.array([np.broadcast_to(values, len(ids)) for values in worst])
        tokens = []
        if show_tokens and len(ids) <= LABELLED_TOKENS:
            tokens = trace.reference.cached("decode", rows=[ids]).body["tokens"][0]
        _heat(axes, trace, table, list(layers), [excerpt(token, 12) for token in tokens], 60)
        if steps:
            axes.axvline(len(ids) - steps - 0.5, color=style.INK, linewidth=1)
        axes.set(
            xlabel=f"tokens of row {row}, the worst text" + "; decode steps right of the line" * bool(steps),
            ylabel="layer (its worst stage)",
        )
    return figure
