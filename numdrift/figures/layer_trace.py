"""Figures of layer traces: of one engine against the reference, and of two engines against each other."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from numdrift.compare.measurement import Measurement
from numdrift.compare.setup import rounding_in
from numdrift.experiments.trace import Stages
from numdrift.experiments.trace_pair import TracePair
from numdrift.figures import style
from numdrift.figures.style import ROUNDING, SMALLEST_RATIO, Chart, Engines, Look, footer_of
from numdrift.measure.errors import FLOAT16_MAX
from numdrift.measure.stages import StageErrors
from numdrift.measure.verdict import largest
from numdrift.outputs.scores import bundled_inputs
from numdrift.protocol.inputs import NO_TEXT
from numdrift.records.public_names import is_plain_prompt
from numdrift.records.results import HEALTHY
from numdrift.records.sentences import Public, Sentence, UserText, say
from numdrift.records.wording import excerpt, size
from numdrift.tables import each_engine

LABELLED_TOKENS = 48
LABELLED_LAYERS = 16
RING: Look = {"marker": "o", "markersize": 12, "fillstyle": "none", "color": style.ALARM, "clip_on": False}


def _headline(trace: Stages, engines: Engines) -> Sentence:
    name, where = engines.capitalized_name(trace.spec), trace.finding.where
    if trace.culprit and where == trace.culprit.name:
        error, floor = trace.culprit.worst_token
        return say(
            "{name}: {stage} adds a relative error of {error}, where {rounding} explains about {floor}",
            name=name,
            stage=Public(where),
            error=size(error),
            rounding=rounding_in(trace.precision),
            floor=size(floor),
        )
    if where:
        return say("{}: the error is created at the {}", name, Public(where))
    if trace.verdict not in HEALTHY:
        return say("{}: the outputs differ from Hugging Face's, but no single stage stands out", name)
    return say("{}: all {} stages match Hugging Face within rounding error", name, len(trace.stages))


def _sound_traces(results: Sequence[Measurement]) -> list[Stages]:
    """Each engine's trace against the reference, if it passed its own checks."""
    return [trace for trace in each_engine(results, Stages) if trace.stages]


def _figure(traces: Sequence[Stages], heights: list[float]) -> tuple[Chart, list[list[Axes]]]:
    """A figure with axes of `heights` for each trace."""
    engines = Engines(traces)
    remark = say("The error that a stage adds is measured by giving the reference's stage the engine's own input.")
    first = max(traces, key=lambda trace: (trace.finding.where is not None, trace.verdict not in HEALTHY))
    footer = footer_of(traces, style.engine_dtypes(traces), remark, ROUNDING)
    figure = Chart(_headline(first, engines), footer, sum(heights) * len(traces))
    grid = iter(figure.stacked_axes(heights * len(traces)))
    panels = [[next(grid) for _ in heights] for _ in traces]
    if len(traces) > 1:
        for trace, (top, *_) in zip(traces, panels):
            style.panel_title(top, _headline(trace, engines), 80, pad=20)
    return figure, panels


def _split(name: str) -> tuple[str, str]:
    """(layer, operation); a stage outside the blocks is a layer of its own."""
    parts = name.split(".", 2)
    return (parts[1], parts[2]) if parts[0] == "layers" else (name, "output")


@style.styled
def along_depth(results: Sequence[Measurement]) -> Chart | None:
    """The error that each stage adds, the error so far, and the largest activation."""
    traces = _sound_traces(results)
    if not traces:
        return None
    figure, panels = _figure(traces, [3.2, 1.9])
    engines = Engines(traces)
    for trace, (top, bottom) in zip(traces, panels):
        depth, colour = np.arange(len(trace.stages)), engines.colour(trace.spec)
        own = np.array([stage.own_ratio for stage in trace.stages])
        accumulated = np.array([largest(stage.accumulated_ratios) for stage in trace.stages])
        high = style.top_ratio([own, accumulated], 20)
        top.axhspan(SMALLEST_RATIO, trace.limits.rounding, color=style.BAND, label="added by rounding")
        top.plot(depth, np.clip(accumulated, SMALLEST_RATIO, high), color=style.INK, linewidth=1, label="error so far")
        top.plot(
            depth,
            np.clip(own, SMALLEST_RATIO, high),
            "o",
            markersize=4,
            color=colour,
            clip_on=False,
            label="error that the stage adds",
        )
        for index, stage in enumerate(trace.stages):
            if stage.name == trace.finding.where:
                top.plot(index, min(own[index], high), **RING)
        top.set(yscale="log", ylim=(SMALLEST_RATIO, high), ylabel="worst token's error ÷\nrounding error")
        top.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0)
        peaks = np.array([largest(stage.peak) for stage in trace.stages])
        bottom.plot(depth, peaks, color=colour, linewidth=1)
        bottom.axhline(FLOAT16_MAX, color=style.ALARM, linewidth=1)
        bottom.annotate(
            "float16 overflows here", (0, FLOAT16_MAX), (0, -11), textcoords="offset points", color=style.ALARM, size=9
        )
        bottom.set(yscale="log", ylabel="largest\nactivation", xlabel="stages in running order, by layer")
        for axes in (top, bottom):
            _label_layers(axes, [stage.name for stage in trace.stages])
    return figure


def _label_layers(axes: Axes, stages: list[str]) -> None:
    """For stages along a logarithmic plot."""
    layers = [_split(stage)[0] for stage in stages]
    numbered = [layer for layer in dict.fromkeys(layers) if layer.isdecimal()]
    ticks = {layers.index(layer): layer for layer in numbered[:: math.ceil(len(numbered) / LABELLED_LAYERS) or 1]}
    ticks = {at: text for at, text in ticks.items() if at < 0.93 * len(layers)} | {len(layers) - 1: layers[-1]}
    style.log_ticks(axes.yaxis, most=6)
    axes.set_xticks(list(ticks), list(ticks.values()))


def _heat(axes: Axes, trace: Stages, table: np.ndarray, rows: list[str], columns: list[str], rotation: int) -> None:
    limit = trace.limits.rounding
    high = style.top_ratio([table], 10 * limit)
    image = axes.imshow(
        np.clip(table, SMALLEST_RATIO, high),
        norm=LogNorm(SMALLEST_RATIO, high),
        cmap="YlGnBu",
        aspect="auto",
        interpolation="nearest",
    )
    bar = axes.figure.colorbar(
        image, ax=axes, label="added error ÷ rounding error\n(above the red line: more than rounding)", pad=0.02
    )
    bar.ax.axhline(limit, color=style.ALARM)
    style.log_ticks(bar.ax.yaxis, most=6)
    step = math.ceil(len(rows) / 20)
    axes.set_yticks([*range(0, len(rows) - 1, step), len(rows) - 1], [*rows[:-1:step], rows[-1]], size=9)
    if columns:
        axes.set_xticks(range(len(columns)), columns, rotation=rotation, ha="right", rotation_mode="anchor", size=9)


@style.styled
def by_operation(results: Sequence[Measurement]) -> Chart | None:
    """The error that each operation adds in each layer."""
    traces = _sound_traces(results)
    if not traces:
        return None
    figure, panels = _figure(traces, [4.8])
    for trace, (axes,) in zip(traces, panels):
        cells = {_split(stage.name): stage.own_ratio for stage in trace.stages}
        layers = list(dict.fromkeys(layer for layer, _ in cells))
        operations = list(dict.fromkeys(operation for layer, operation in cells if layer.isdecimal()))
        operations = [*(own for own in operations if own != "output"), "output"]
        table = np.array([[cells.get((layer, operation), np.nan) for operation in operations] for layer in layers])
        _heat(axes, trace, table, layers, operations, 25)
        axes.set_ylabel("layer")
    return figure


@style.styled
def by_token(results: Sequence[Measurement], show_tokens: bool = False) -> Chart | None:
    """The error that each layer adds at each token of the worst text.

    `show_tokens` spells the tokens. If they are the user's, that makes the figure private.
    """
    traces = _sound_traces(results)
    if not traces:
        return None
    figure, panels = _figure(traces, [4.8])
    for trace, (axes,) in zip(traces, panels):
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
        if show_tokens and trace.capture.inputs[row] != NO_TEXT and len(ids) <= LABELLED_TOKENS:
            tokens = [excerpt(token, 12) for token in trace.reference.cached("decode", rows=[ids]).body["tokens"][0]]
            if not _is_bundled(trace, row):
                tokens = [figure.spell(UserText(token)) for token in tokens]
        _heat(axes, trace, table, list(layers), tokens, 60)
        label = f"tokens of row {row}, the worst text"
        if steps:
            axes.axvline(len(ids) - steps - 0.5, color=style.INK, linewidth=1)
            label += "; decode steps right of the line"
        axes.set(xlabel=label, ylabel="layer (its worst stage)")
    return figure


def _is_bundled(trace: Stages, row: int) -> bool:
    """Whether the row's tokens spell nothing of the user's: neither their text nor their prompt."""
    prompts = (trace.reference.recipe.prompt, trace.settings.get("prompt") or "")
    given = trace.capture.inputs[row]
    return all(map(is_plain_prompt, prompts)) and given in bundled_inputs(pairs=given.is_pair)


def _about_pair(pair: TracePair, engines: Engines) -> Sentence:
    gap, other = pair.findings[0], engines.other_side(pair.comparison)
    both = say("{} and {}", engines.capitalized_name(pair.spec), other)
    if gap.where and pair.parting is not None:
        return say("{} part at {}", both, Public(gap.where))
    if gap.where:
        return say("{} part at the {}", both, Public(gap.where))
    if gap.verdict not in HEALTHY:
        return say("The outputs of {} and {} differ, but no stage stands out", engines.name(pair.spec), other)
    how = say("bit for bit") if gap.verdict == "identical" else say("within rounding error")
    title = say("{} agree {} at all {} stages", both, how, len(pair.table))
    if pair.verdict == "defect":
        title += say(", but not with Hugging Face")
    return title


@style.styled
def stage_gaps(results: Sequence[Measurement]) -> Chart | None:
    """How far two engines' activations are apart after each stage."""
    pairs = [result for result in results if isinstance(result, TracePair)]
    shown = [pair for pair in pairs if len(pair.table)]
    if not shown:
        return None
    engines, worst = Engines(pairs), max(pairs, key=lambda pair: style.severity(pair.verdict))
    remark = say("Gaps are estimated from random projections. Gaps of 0 lie on the lower edge.")
    figure = Chart(_about_pair(worst, engines), footer_of(shown, ROUNDING, remark), 3.2 * len(shown))
    for axes, pair in zip(figure.stacked_axes([1] * len(shown)), shown):
        table, colour = pair.table, engines.colour(pair.spec)
        depth, band = np.arange(len(table)), pair.limits.rounding * table["floor"].to_numpy()
        low, high = style.log_range([table["gap"].to_numpy(), band, band / 20], (1e-8, 1))
        gaps = table["gap"].clip(low, high)
        axes.fill_between(depth, low, band, step="mid", color=style.BAND, label="within rounding error")
        axes.plot(depth, gaps, "o", markersize=4, color=colour, clip_on=False, label="mean over the tokens")
        if pair.parting is not None:
            at = table["stage"].tolist().index(pair.parting["stage"])
            axes.plot(at, gaps[at], **RING)
        axes.set(yscale="log", ylim=(low, high), ylabel="relative gap between\nthe two sides' activations")
        axes.set_xlabel("stages in running order, by layer")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
        if len(shown) > 1:
            style.panel_title(axes, _about_pair(pair, engines), 80, pad=20)
        _label_layers(axes, table["stage"].tolist())
    return figure
