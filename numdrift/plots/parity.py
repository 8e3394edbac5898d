"""Figures of 01_embedding_parity."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from numdrift.measure.floor import EMULATED
from numdrift.measure.verdict import largest, median
from numdrift.plots import style
from numdrift.records.wording import cosine, count, listing, size, times
from numdrift.studies.judging import Measured, stated_dtype
from numdrift.studies.parity import Parity

FAMILIAR_COSINES = (0.99, 0.999)
PANEL_ORDER = ("float32", "tf32-attention", "tf32", "float16", "bfloat16")
MOST_BOUNDARIES, MOST_TALL_BOUNDARIES = 100, 12
SMALLEST_GAP = 1e-17


def _panels(study: Parity) -> dict[str, list[Measured]]:
    panels: dict[str, list[Measured]] = {}
    for engine in sorted(study.measured, key=lambda engine: PANEL_ORDER.index(engine.comparison.precision)):
        precision = engine.comparison.precision
        name = f"float32, against {EMULATED[precision]}" if precision in EMULATED else precision
        panels.setdefault(name if stated_dtype(engine.capture) else f"dtype not stated, {name} floor", []).append(
            engine
        )
    return panels


def _figure(study: Parity, title: str, height: float) -> Figure:
    missing = [finding.subject for finding in study.result.findings if finding.verdict == "not-run"]
    remarks = [f"Not run: {listing([style.shortened(name) for name in missing])}"] if missing else []
    footer = style.footer_of(study, [engine.capture for engine in study.measured], *remarks)
    if not study.measured:
        return style.new_figure("No engine could run, so there is nothing to show", footer, 0.2)
    return style.new_figure(title, footer, height)


def headline(study: Parity) -> str:
    if not study.measured:
        return ""
    verdicts = Counter(engine.finding.verdict for engine in study.measured)
    rank = {"defect": 2, "inconclusive": 1}
    worst = max(
        study.measured, key=lambda e: (rank.get(e.finding.verdict, 0), np.nan_to_num(largest(e.comparison.ratios)))
    )
    comparison, name = worst.comparison, style.shortened(worst.spec.subject)
    if worst.finding.verdict not in rank:
        lowest = cosine(1 - max(largest(engine.comparison.gaps) for engine in study.measured))
        runs = count(len(study.measured), "engine run")
        if any(engine.comparison.tolerance for engine in study.measured):
            return f"Within the floor or the stated tolerance in {runs}; the lowest cosine is {lowest}"
        return f"Only rounding in {runs}: at most {times(largest(comparison.ratios))} the floor, lowest cosine {lowest}"
    start = (
        f"{worst.finding.verdict.capitalize()} in {verdicts[worst.finding.verdict]} of {len(study.measured)}: {name}"
    )
    if not comparison.same_width:
        return f"{start} returns vectors of another width"
    if comparison.broken.any():
        return f"{start} returns {count(int(comparison.broken.sum()), 'NaN or zero vector')}"
    if np.isnan(largest(comparison.ratios)):
        return f"{start} has no usable floor"
    return (
        f"{start} reaches {times(largest(comparison.ratios))} the floor, cosine {cosine(1 - largest(comparison.gaps))}"
    )


def _cosine_label(gap: float, _: Any) -> str:
    return f"{1 - gap:.6g}" if gap > 5e-5 else f"1 − {style.power_label(gap)}"


@style.styled
def cosine_by_position(study: Parity) -> Figure:
    panels, looks = _panels(study), style.looks(study.specs)
    figure = _figure(study, headline(study), 2.15 * max(len(panels), 1.6) + 0.9)
    if not panels:
        return figure
    grid = figure.subplots(len(panels), 1, sharex=True, squeeze=False)[:, 0]
    legend: dict[str, Any] = {}
    for axes, (name, engines) in zip(grid, panels.items()):
        _cosine_panel(axes, engines, looks, legend)
        axes.set_title(name)
        axes.set_ylabel("cosine to the truth")
    grid[-1].set_xlabel("position in the batch sent to the engine")
    grid[-1].xaxis.get_major_locator().set_params(integer=True)
    legend["noise band (rounding)"] = Patch(color=style.BAND)
    columns = 4 if max(map(len, legend)) < 26 else 2
    grid[-1].legend(legend.values(), legend.keys(), loc="upper center", ncols=columns, **style.below(grid[-1]))
    return figure


def _cosine_panel(axes: Axes, engines: list[Measured], looks: dict[str, dict], legend: dict[str, Any]) -> None:
    rows = np.arange(len(engines[0].comparison.truth))
    band = np.fmax.reduce([engine.comparison.allowed for engine in engines]) ** 2 / 2  # 1 − cos of that error
    gaps = [np.maximum(engine.comparison.gaps, SMALLEST_GAP) for engine in engines]
    best, worst = style.log_range([*gaps, band, np.array([1 - c for c in FAMILIAR_COSINES])], (1e-6, 1))
    worst = min(worst, 2.5)
    axes.set(yscale="log", ylim=(worst, best), xlim=(-0.5 - len(rows) / 100, len(rows) - 0.5 + len(rows) / 100))
    style.log_ticks(axes.yaxis, _cosine_label, 6)
    axes.stairs(
        np.nan_to_num(band, nan=best), np.append(rows, len(rows)) - 0.5, baseline=best, fill=True, color=style.BAND
    )
    for value, dashes in zip(FAMILIAR_COSINES, ("-", ":")):
        legend[f"cosine {value}"] = axes.axhline(1 - value, color=style.FAINT, linewidth=0.9, linestyle=dashes)
    for order, (engine, gap) in enumerate(zip(engines, gaps)):
        name = style.engine_name(engine.spec)
        look, label = looks[name], style.shortened(name)
        if len(namesakes := [other for other in looks if style.shortened(other) == label]) > 1:
            label += f" ({namesakes.index(name) + 1})"  # such as two servers, whose addresses figures leave out
        area = (16 if len(rows) <= 300 else 4) * (1 if order == 0 else 0.7)
        axes.scatter(rows, gap, s=area, linewidths=0, alpha=0.85, zorder=9 - order / 10, label=name, **look)
        legend[label] = Line2D([], [], linestyle="", markersize=5, **look)
        broken = rows[engine.comparison.broken]
        if len(broken):
            marks = axes.scatter(broken, np.full(len(broken), worst), marker="x", color=style.ALARM, clip_on=False)
            legend["NaN or zero vector"] = marks
        starts = (engine.capture.step_starts() or [0])[1:]
        if 0 < len(starts) <= MOST_BOUNDARIES:
            packed = engine.capture.settings.get("packed")
            tall = packed and len(starts) <= MOST_TALL_BOUNDARIES
            for start in starts:
                line = axes.axvline(start - 0.5, 0, 1 if tall else 0.07, color=look["color"], linewidth=1)
                line.set_linestyle("--" if tall else "-")
            legend[f"{style.shortened(name, 24)}: new {'step' if packed else 'batch'}"] = Line2D(
                [], [], color=look["color"], linestyle="--" if tall else "", marker="" if tall else "|"
            )


@style.styled
def error_by_dtype(study: Parity) -> Figure:
    panels, looks = _panels(study), style.looks(study.specs)
    typical = {
        name: median(np.concatenate([e.comparison.errors[e.comparison.exact] for e in group]))
        for name, group in panels.items()
    }
    medians = [f"{size(error)} ({name})" for name, error in typical.items() if np.isfinite(error)]
    title = f"Median relative error: {listing(medians)}" if medians else "No vector can be compared with the truth"
    figure = _figure(study, title, 0.9 + 0.36 * len(study.measured) + 0.35 * len(panels))
    if not panels:
        return figure
    heights = [len(group) for group in panels.values()]
    grid = figure.subplots(len(panels), 1, sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    comparisons = [engine.comparison for engine in study.measured]
    low, high = style.log_range([c.errors for c in comparisons] + [c.allowed for c in comparisons], (1e-8, 1))
    jitter = np.random.default_rng(study.parameters.seed).uniform(-0.28, 0.28, len(study.texts))
    for axes, (name, engines) in zip(grid, panels.items()):
        for line, engine in enumerate(engines):
            errors = np.maximum(engine.comparison.errors, low)
            axes.barh(line, np.nan_to_num(largest(engine.comparison.allowed)), 1, color=style.BAND)
            axes.scatter(errors, line + jitter, s=10, linewidths=0, alpha=0.6, **looks[style.engine_name(engine.spec)])
            axes.vlines(median(errors[engine.comparison.exact]), line - 0.4, line + 0.4, color=style.INK)
            axes.text(1.01, line, engine.finding.verdict, transform=axes.get_yaxis_transform(), va="center")
        axes.set_yticks(range(len(engines)), [style.shortened(style.engine_name(e.spec), 30) for e in engines])
        axes.set(title=name, xscale="log", xlim=(low, high), ylim=(len(engines) - 0.5, -0.5))
        style.log_ticks(axes.xaxis, most=10)
    grid[-1].set_xlabel("relative L2 error of each text (line: median; grey: noise band)")
    return figure


@style.styled
def agreement(study: Parity) -> Figure:
    import seaborn  # slow to import, and needed only here

    table = study.agreement()
    below = table.where(np.tri(len(table), k=-1, dtype=bool)).iloc[1:, :-1]
    title = "No two engines' vectors can be compared"
    if below.notna().any(axis=None):
        one, other = below.stack().idxmax()
        apart = f"{style.shortened(one)} and {style.shortened(other)}"
        title = f"Furthest apart: {apart}, at cosine {cosine(1 - below.loc[one, other])} on their worst text"
    figure = _figure(study, title, 2.0 + 0.42 * len(below))
    if not below.notna().any(axis=None):
        return figure
    axes = figure.subplots()
    seaborn.heatmap(
        below.clip(lower=SMALLEST_GAP),
        ax=axes,
        norm=LogNorm(1e-14, 1, clip=True),
        cmap="cividis_r",
        annot=below.map(lambda gap: "0" if gap == 0 else style.power_label(float(f"{gap:.0e}"))),
        fmt="",
        annot_kws={"size": 9},
        linewidths=1,
        xticklabels=[style.shortened(name, 30) for name in below.columns],
        yticklabels=[style.shortened(name, 30) for name in below.index],
        cbar_kws={"label": "1 − cosine, worst text"},
    )
    style.log_ticks(figure.axes[-1].yaxis)
    axes.tick_params(axis="y", rotation=0)
    axes.set_xticklabels(axes.get_xticklabels(), rotation=30, ha="right", rotation_mode="anchor")
    return figure
