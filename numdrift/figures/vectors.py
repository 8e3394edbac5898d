"""Figures of comparisons of vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from numdrift import tables
from numdrift.figures import style
from numdrift.figures.style import ROUNDING, footer_of
from numdrift.measure.errors import norms
from numdrift.measure.floor import EMULATED
from numdrift.measure.verdict import largest, median
from numdrift.outputs.embeddings.comparison import Comparison
from numdrift.outputs.embeddings.sentences import only_lengths, turned, worst_row
from numdrift.outputs.measurement import WORST_FIRST
from numdrift.outputs.pairs.vectors import VectorPair
from numdrift.outputs.scores.wording import Scores
from numdrift.outputs.setup import rounding_in
from numdrift.records.results import HEALTHY
from numdrift.records.wording import cosine, count, listing, size

NOTHING = "No engine could run, so there is nothing to show"
FAMILIAR_COSINES = (0.99, 0.999)
PANEL_ORDER = ("float32", "tf32-attention", "tf32", "float16", "bfloat16")
MOST_BOUNDARIES, MOST_TALL_BOUNDARIES = 100, 12
SMALLEST_GAP = 1e-17


def _panels(comparisons: Sequence[Comparison]) -> dict[str, list[Comparison]]:
    panels: dict[str, list[Comparison]] = {}
    for comparison in sorted(comparisons, key=lambda comparison: PANEL_ORDER.index(comparison.precision)):
        precision = comparison.precision
        name = f"float32, judged as {EMULATED[precision]}" if precision in EMULATED else precision
        panels.setdefault(name if comparison.setup.dtype else f"dtype not stated, judged as {name}", []).append(
            comparison
        )
    return panels


def _other(comparisons: Sequence[Comparison]) -> str:
    others = {style.shortened(comparison.other) for comparison in comparisons}
    return others.pop() if len(others) == 1 else "the other side"


def what_differs(comparison: Comparison) -> str:
    """Follows the engine's name in a title."""
    other = style.named(comparison.other)
    if isinstance(comparison, VectorPair) and comparison.between.verdict in HEALTHY:
        return f"matches {other}, but at least one of the two does not match Hugging Face"
    if isinstance(comparison, Scores):
        return f"has scores that {comparison.symptom}"
    if not comparison.same_width:
        return f"gives {comparison.vectors.shape[1]} dimensions, and {other} {comparison.truth.shape[1]}"
    if comparison.broken.any():
        return f"gives {count(int(comparison.broken.sum()), 'NaN or zero vector')}"
    if factor := only_lengths(comparison):
        return f"gives vectors {factor} times as long as {other}'s. Their directions match"
    if np.isnan(comparison.ratio):
        return f"cannot be judged, since the reference breaks down in {comparison.precision}"
    row = worst_row(comparison)
    if comparison.must_be_identical:
        return f"was expected to give the bits of {other}, and differs by up to {size(largest(comparison.errors))}"
    return (
        f"differs from {other}, down to a cosine of {cosine(1 - largest(comparison.gaps))}. The relative error reaches"
        f" {size(comparison.errors[row])}, and {rounding_in(comparison.precision)} explains about"
        f" {size(comparison.floor[row])}"
    )


def headline(comparisons: Sequence[Comparison]) -> str:
    worst = min(comparisons, key=lambda each: (WORST_FIRST.index(each.verdict), -np.nan_to_num(each.ratio)))
    if worst.verdict not in HEALTHY:
        alike = sum(comparison.verdict == worst.verdict for comparison in comparisons)
        share = f" in {alike} of {len(comparisons)} engines" if len(comparisons) > 1 else ""
        return f"{worst.verdict.capitalize()}{share}: {style.named(worst.spec.subject)} {what_differs(worst)}"
    who = (
        f"All {len(comparisons)} engines match"
        if len(comparisons) > 1
        else f"{style.named(worst.spec.subject)} matches"
    )
    if all(comparison.verdict == "identical" for comparison in comparisons):
        return f"{who} {_other(comparisons)} bit for bit"
    limit = "rounding error or the stated tolerance" if any(c.tolerance for c in comparisons) else "rounding error"
    lowest = cosine(1 - max(largest(comparison.gaps) for comparison in comparisons))
    return f"{who} {_other(comparisons)} within {limit}. The lowest cosine is {lowest}"


def _wrong_length(comparison: Comparison) -> np.ndarray:
    """The rows that fail although they point the right way. No cosine can show that."""
    if not comparison.same_width:
        return np.zeros(len(comparison.truth), bool)
    return comparison.failing & ~comparison.broken & ~turned(comparison) & _length_is_off(comparison)


def _length_is_off(comparison: Comparison) -> np.ndarray:
    return np.abs(norms(comparison.vectors) / norms(comparison.truth) - 1) > comparison.allowed


def _cosine_label(gap: float, _: Any) -> str:
    return f"{1 - gap:.6g}" if gap > 5e-5 else f"1 − {style.power_label(gap)}"


@style.styled
def cosine_by_position(comparisons: Sequence[Comparison]) -> Figure:
    """Each text's cosine, by its place in the request. Vectors of the wrong length get a panel of their own."""
    if not comparisons:
        return style.notice(NOTHING)
    panels, looks = _panels(comparisons), style.looks(comparison.spec for comparison in comparisons)
    stretched = [comparison for comparison in comparisons if _wrong_length(comparison).any()]
    rows = len(panels) + bool(stretched)
    figure = style.Chart(headline(comparisons), footer_of(comparisons, ROUNDING), 2.15 * max(rows, 1.6) + 0.9)
    grid = figure.subplots(rows, 1, sharex=True, squeeze=False)[:, 0]
    legend: dict[str, Any] = {}
    for axes, (name, group) in zip(grid[-len(panels) :], panels.items()):
        _cosine_panel(axes, group, looks, legend)
        axes.set(title=name, ylabel="cosine to the\n" + ("other side" if group[0].against else "reference"))
    if stretched:
        _length_panel(grid[0], stretched, looks)
    grid[-1].set_xlabel("position in the batch sent to the engine")
    grid[-1].xaxis.get_major_locator().set_params(integer=True)
    legend["within rounding error"] = Patch(color=style.BAND)
    columns = 4 if max(map(len, legend)) < 26 else 2
    grid[-1].legend(legend.values(), legend.keys(), loc="upper center", ncols=columns, **style.below(grid[-1]))
    return figure


def _length_panel(axes: Axes, comparisons: list[Comparison], looks: dict[str, dict]) -> None:
    for comparison in comparisons:
        lengths = norms(comparison.vectors) / norms(comparison.truth)
        axes.scatter(np.arange(len(lengths)), lengths, s=16, linewidths=0, **looks[style.engine_name(comparison.spec)])
    axes.axhline(1, color=style.INK, linewidth=1)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.set(title="The lengths are wrong: they should lie on the line", ylabel="length ÷\nexpected length")


def _cosine_panel(axes: Axes, group: list[Comparison], looks: dict[str, dict], legend: dict[str, Any]) -> None:
    longest = max(len(comparison.truth) for comparison in group)
    allowed = [np.pad(comparison.allowed, (0, longest - len(comparison.allowed))) for comparison in group]
    band = np.fmax.reduce(allowed) ** 2 / 2  # 1 − cos of that error
    gaps = [np.maximum(comparison.gaps, SMALLEST_GAP) for comparison in group]
    best, worst = style.log_range([*gaps, band, np.array([1 - c for c in FAMILIAR_COSINES])], (1e-6, 1))
    worst = min(worst, 2.5)
    axes.set(yscale="log", ylim=(worst, best), xlim=(-0.5 - longest / 100, longest - 0.5 + longest / 100))
    style.log_ticks(axes.yaxis, _cosine_label, 6)
    axes.stairs(np.nan_to_num(band, nan=best), np.arange(longest + 1) - 0.5, baseline=best, fill=True, color=style.BAND)
    for value, dashes in zip(FAMILIAR_COSINES, ("-", ":")):
        legend[f"cosine {value}"] = axes.axhline(1 - value, color=style.FAINT, linewidth=0.9, linestyle=dashes)
    for order, (comparison, gap) in enumerate(zip(group, gaps)):
        name, rows = style.engine_name(comparison.spec), np.arange(len(gap))
        look, label = looks[name], style.shortened(name)
        if len(namesakes := [other for other in looks if style.shortened(other) == label]) > 1:
            label += f" ({namesakes.index(name) + 1})"  # such as two servers, whose addresses figures leave out
        area = (16 if len(rows) <= 300 else 4) * (1 if order == 0 else 0.7)
        axes.scatter(rows, gap, s=area, linewidths=0, alpha=0.85, zorder=9 - order / 10, label=name, **look)
        legend[label] = Line2D([], [], linestyle="", markersize=5, **look)
        if len(broken := rows[comparison.broken]):
            marks = axes.scatter(broken, np.full(len(broken), worst), marker="x", color=style.ALARM, clip_on=False)
            legend["NaN or zero vector"] = marks
        if len(long := rows[_wrong_length(comparison)]):
            marks = axes.scatter(long, gap[long], s=3 * area, facecolors="none", edgecolors=style.ALARM, zorder=10)
            legend["right direction, wrong length"] = marks
        _batch_boundaries(axes, comparison, look["color"], legend)


def _batch_boundaries(axes: Axes, comparison: Comparison, colour: str, legend: dict[str, Any]) -> None:
    starts = (comparison.capture.step_starts() or [0])[1:]
    if not 0 < len(starts) <= MOST_BOUNDARIES:
        return
    is_tall = comparison.settings.get("packed") and len(starts) <= MOST_TALL_BOUNDARIES
    for start in starts:
        axes.axvline(
            start - 0.5, 0, 1 if is_tall else 0.07, color=colour, linewidth=1, linestyle="--" if is_tall else "-"
        )
    label = f"{style.shortened(style.engine_name(comparison.spec), 32)}: new batch"
    legend[label] = Line2D([], [], color=colour, linestyle="--" if is_tall else "", marker="" if is_tall else "|")


@style.styled
def error_by_dtype(comparisons: Sequence[Comparison]) -> Figure:
    """Each text's relative error, a line for each engine and a panel for each dtype."""
    if not comparisons:
        return style.notice(NOTHING)
    panels, looks = _panels(comparisons), style.looks(comparison.spec for comparison in comparisons)
    title = headline(comparisons)
    if all(comparison.verdict in HEALTHY for comparison in comparisons):
        typical = {name: median(np.concatenate([c.errors[c.exact] for c in group])) for name, group in panels.items()}
        medians = listing([f"{size(error)} ({name})" for name, error in typical.items()])
        title = f"No defect. The median relative error against {_other(comparisons)} is {medians}"
    figure = style.Chart(title, footer_of(comparisons, ROUNDING), 0.9 + 0.36 * len(comparisons) + 0.35 * len(panels))
    heights = [len(group) for group in panels.values()]
    grid = figure.subplots(len(panels), 1, sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    low, high = style.log_range([c.errors for c in comparisons] + [c.allowed for c in comparisons], (1e-8, 1))
    for axes, (name, group) in zip(grid, panels.items()):
        for line, comparison in enumerate(group):
            errors = np.maximum(comparison.errors, low)
            jitter = np.random.default_rng(0).uniform(-0.28, 0.28, len(errors))
            axes.barh(line, np.nan_to_num(largest(comparison.allowed)), 1, color=style.BAND)
            axes.scatter(
                errors, line + jitter, s=10, linewidths=0, alpha=0.6, **looks[style.engine_name(comparison.spec)]
            )
            axes.vlines(median(errors[comparison.exact]), line - 0.4, line + 0.4, color=style.INK)
            axes.text(1.01, line, comparison.verdict, transform=axes.get_yaxis_transform(), va="center")
        axes.set_yticks(range(len(group)), [style.shortened(style.engine_name(c.spec), 36) for c in group])
        axes.set(title=name, xscale="log", xlim=(low, high), ylim=(len(group) - 0.5, -0.5))
        style.log_ticks(axes.xaxis, most=10)
    grid[-1].set_xlabel("relative L2 error of each text (line: median; grey: within rounding error)")
    return figure


@style.styled
def agreement(comparisons: Sequence[Comparison]) -> Figure:
    """How far each two engines' directions are apart on their worst text."""
    import seaborn  # slow to import, and needed only here

    if not comparisons:
        return style.notice(NOTHING)
    table = tables.agreement(comparisons)
    below = table.where(np.tri(len(table), k=-1, dtype=bool)).iloc[1:, :-1]
    if not below.notna().any(axis=None):
        return style.notice("No two engines' vectors can be compared", footer_of(comparisons))
    one, other = below.stack().idxmax()
    title = (
        f"Furthest apart in direction: {style.named(one)} and {style.named(other)}, at a cosine of"
        f" {cosine(1 - below.loc[one, other])}"
    )
    if stretched := [style.named(c.spec.subject) for c in comparisons if _wrong_length(c).any()]:
        title += f". Cosines cannot show the wrong lengths in {listing(stretched, 2)}"
    elif all(comparison.verdict in HEALTHY for comparison in comparisons):
        title += ". That is no defect"
    figure = style.Chart(title, footer_of(comparisons), 2.0 + 0.42 * len(below))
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
        xticklabels=[style.shortened(name, 36) for name in below.columns],
        yticklabels=[style.shortened(name, 36) for name in below.index],
        cbar_kws={"label": "1 − cosine, worst text"},
    )
    style.log_ticks(figure.axes[-1].yaxis)
    axes.tick_params(axis="y", rotation=0)
    axes.set_xticklabels(axes.get_xticklabels(), rotation=30, ha="right", rotation_mode="anchor")
    return figure
