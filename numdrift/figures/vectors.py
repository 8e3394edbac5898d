"""Figures of comparisons of vectors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from numdrift import tables
from numdrift.compare.measurement import Measurement
from numdrift.compare.setup import FINEST_FIRST, rounding_in
from numdrift.compare.vectors.comparison import Analysis, VectorComparison
from numdrift.compare.vectors.impact import only_lengths, turned, worst_row
from numdrift.compare.vectors.scores import ScoreComparison
from numdrift.figures import style
from numdrift.figures.style import ROUNDING, Chart, Engines, footer_of
from numdrift.measure.errors import norms
from numdrift.measure.floor import EMULATED
from numdrift.measure.verdict import largest, median
from numdrift.records.results import HEALTHY
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import cosine, count, listing, size

FAMILIAR_COSINES = (0.99, 0.999)
MOST_BOUNDARIES = 100  # between batches, that are drawn
MOST_TALL_BOUNDARIES = 12
SMALLEST_GAP = 1e-17


def of_embeddings(results: Sequence[Measurement]) -> list[VectorComparison]:
    """The comparisons behind those results that are about embeddings."""
    comparisons = [result.comparison if isinstance(result, Analysis) else result for result in results]
    return [
        each for each in comparisons if isinstance(each, VectorComparison) and not isinstance(each, ScoreComparison)
    ]


def _by_dtype(comparisons: Sequence[VectorComparison]) -> dict[Sentence, list[VectorComparison]]:
    panels: dict[Sentence, list[VectorComparison]] = {}
    for comparison in sorted(comparisons, key=lambda comparison: FINEST_FIRST.index(comparison.precision)):
        name: Sentence = Public(comparison.precision)
        if name in EMULATED:
            name = say("float32, judged as {}", Public(EMULATED[name]))
        if not comparison.setup.dtype:
            name = say("dtype not stated, judged as {}", name)
        panels.setdefault(name, []).append(comparison)
    return panels


def _other_side(comparisons: Sequence[VectorComparison], engines: Engines) -> Sentence:
    others = {engines.other_side(comparison) for comparison in comparisons}
    return others.pop() if len(others) == 1 else say("the other side")


def what_differs(comparison: VectorComparison, engines: Engines) -> Sentence:
    """Follows the engine's name in a title."""
    other = engines.other_side(comparison)
    if comparison.is_pair and comparison.between.verdict in HEALTHY:
        return say("matches {}, but at least one of the two does not match Hugging Face", other)
    if isinstance(comparison, ScoreComparison):
        return say("has scores that {}", comparison.symptom)
    if not comparison.same_width:
        return say("gives {} dimensions, and {} {}", comparison.vectors.shape[1], other, comparison.truth.shape[1])
    if comparison.broken.any():
        return say("gives {}", count(int(comparison.broken.sum()), "NaN or zero vector"))
    if factor := only_lengths(comparison):
        return say("gives vectors {} times as long as {}'s. Their directions match", factor, other)
    if np.isnan(comparison.ratio):
        return say("cannot be judged, since the reference breaks down in {}", Public(comparison.precision))
    if comparison.must_be_identical:
        error = size(largest(comparison.errors))
        return say("was expected to give the bits of {}, and differs by up to {}", other, error)
    row = worst_row(comparison)
    return say(
        "differs from {other}, down to a cosine of {cosine}. The relative error reaches {error}, and {rounding}"
        " explains about {floor}",
        other=other,
        cosine=cosine(1 - largest(comparison.gaps)),
        error=size(comparison.errors[row]),
        rounding=rounding_in(comparison.precision),
        floor=size(comparison.floor[row]),
    )


def _headline(comparisons: Sequence[VectorComparison], engines: Engines) -> Sentence:
    worst = max(comparisons, key=lambda each: style.severity(each.verdict, each.ratio))
    if worst.verdict not in HEALTHY:
        verdict = style.opening(worst.verdict)
        if len(comparisons) > 1:
            alike = sum(comparison.verdict == worst.verdict for comparison in comparisons)
            verdict += say(" in {} of {} engines", alike, len(comparisons))
        return say("{}: {} {}", verdict, engines.name(worst.spec), what_differs(worst, engines))
    other = _other_side(comparisons, engines)
    if len(comparisons) > 1:
        match = say("All {} engines match {}", len(comparisons), other)
    else:
        match = say("{} matches {}", engines.capitalized_name(worst.spec), other)
    if all(comparison.verdict == "identical" for comparison in comparisons):
        return say("{} bit for bit", match)
    lowest = cosine(1 - max(largest(comparison.gaps) for comparison in comparisons))
    return say("{} within {}. The lowest cosine is {}", match, style.limit_of(comparisons), lowest)


def _wrong_length(comparison: VectorComparison) -> np.ndarray:
    """The rows that fail although they point the right way. No cosine can show that."""
    if not comparison.same_width:
        return np.zeros(len(comparison.truth), bool)
    length_is_off = np.abs(norms(comparison.vectors) / norms(comparison.truth) - 1) > comparison.allowed
    return comparison.failing & ~comparison.broken & ~turned(comparison) & length_is_off


def _cosine_label(gap: float, _position: float) -> str:
    return f"{1 - gap:.6g}" if gap > 5e-5 else f"1 − {style.power_label(gap)}"


@style.styled
def cosine_by_position(results: Sequence[Measurement]) -> Chart | None:
    """Each text's cosine, by its place in the request. Vectors of the wrong length get a panel of their own."""
    comparisons = of_embeddings(results)
    if not comparisons:
        return None
    panels, engines = _by_dtype(comparisons), Engines(comparisons)
    stretched = [comparison for comparison in comparisons if _wrong_length(comparison).any()]
    rows = len(panels) + 1 if stretched else len(panels)
    figure = Chart(_headline(comparisons, engines), footer_of(comparisons, ROUNDING), 2.15 * max(rows, 1.6) + 0.9)
    grid = figure.stacked_axes([1] * rows, sharex=True)
    legend: dict[str, Artist] = {}
    for axes, (name, group) in zip(grid[-len(panels) :], panels.items()):
        _cosine_panel(axes, group, engines, legend)
        axes.set(title=name, ylabel="cosine to the\n" + ("other side" if group[0].against else "reference"))
    if stretched:
        _length_panel(grid[0], stretched, engines)
    grid[-1].set_xlabel("position in the batch sent to the engine")
    grid[-1].locator_params("x", integer=True)
    legend["within rounding error"] = Patch(color=style.BAND)
    columns = 4 if max(map(len, legend)) < 26 else 2
    grid[-1].legend(list(legend.values()), list(legend), ncols=columns, **style.below(grid[-1]))
    return figure


def _length_panel(axes: Axes, comparisons: list[VectorComparison], engines: Engines) -> None:
    for comparison in comparisons:
        lengths = norms(comparison.vectors) / norms(comparison.truth)
        axes.scatter(np.arange(len(lengths)), lengths, s=16, linewidths=0, **engines.look(comparison.spec))
    axes.axhline(1, color=style.INK, linewidth=1)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.set(title="The lengths are wrong: they should lie on the line", ylabel="length ÷\nexpected length")


def _cosine_panel(axes: Axes, group: list[VectorComparison], engines: Engines, legend: dict[str, Artist]) -> None:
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
        rows, look = np.arange(len(gap)), engines.look(comparison.spec)
        label = style.shortened(engines.series(comparison.spec))
        area = (16 if len(rows) <= 300 else 4) * (1 if order == 0 else 0.7)
        axes.scatter(rows, gap, s=area, linewidths=0, alpha=0.85, zorder=9 - order / 10, label=label, **look)
        legend[label] = Line2D([], [], linestyle="", markersize=5, **look)
        if len(broken := rows[comparison.broken]):
            marks = axes.scatter(broken, np.full(len(broken), worst), marker="x", color=style.ALARM, clip_on=False)
            legend["NaN or zero vector"] = marks
        if len(long := rows[_wrong_length(comparison)]):
            marks = axes.scatter(long, gap[long], s=3 * area, facecolors="none", edgecolors=style.ALARM, zorder=10)
            legend["right direction, wrong length"] = marks
        _batch_boundaries(axes, comparison, engines, legend)


def _batch_boundaries(axes: Axes, comparison: VectorComparison, engines: Engines, legend: dict[str, Artist]) -> None:
    starts = (comparison.capture.step_starts() or [0])[1:]
    if not 0 < len(starts) <= MOST_BOUNDARIES:
        return
    colour = engines.colour(comparison.spec)
    is_tall = comparison.settings.get("packed") and len(starts) <= MOST_TALL_BOUNDARIES
    for start in starts:
        axes.axvline(
            start - 0.5, 0, 1 if is_tall else 0.07, color=colour, linewidth=1, linestyle="--" if is_tall else "-"
        )
    label = f"{style.shortened(engines.series(comparison.spec), 32)}: new batch"
    legend[label] = Line2D([], [], color=colour, linestyle="--" if is_tall else "", marker="" if is_tall else "|")


@style.styled
def error_by_dtype(results: Sequence[Measurement]) -> Chart | None:
    """Each text's relative error, a line for each engine and a panel for each dtype."""
    comparisons = of_embeddings(results)
    if not comparisons:
        return None
    panels, engines = _by_dtype(comparisons), Engines(comparisons)
    title = _headline(comparisons, engines)
    if all(comparison.verdict in HEALTHY for comparison in comparisons):
        typical = {name: median(np.concatenate([c.errors[c.exact] for c in group])) for name, group in panels.items()}
        medians = listing([say("{} ({})", size(error), name) for name, error in typical.items()])
        title = say("No defect. The median relative error against {} is {}", _other_side(comparisons, engines), medians)
    figure = Chart(title, footer_of(comparisons, ROUNDING), 0.9 + 0.36 * len(comparisons) + 0.35 * len(panels))
    grid = figure.stacked_axes([len(group) for group in panels.values()], sharex=True)
    low, high = style.log_range([c.errors for c in comparisons] + [c.allowed for c in comparisons], (1e-8, 1))
    for axes, (name, group) in zip(grid, panels.items()):
        for line, comparison in enumerate(group):
            errors = np.maximum(comparison.errors, low)
            jitter = np.random.default_rng(0).uniform(-0.28, 0.28, len(errors))
            axes.barh(line, np.nan_to_num(largest(comparison.allowed)), 1, color=style.BAND)
            axes.scatter(errors, line + jitter, s=10, linewidths=0, alpha=0.6, **engines.look(comparison.spec))
            axes.vlines(median(errors[comparison.exact]), line - 0.4, line + 0.4, color=style.INK)
            axes.text(1.01, line, comparison.verdict, transform=axes.get_yaxis_transform(), va="center")
        axes.set_yticks(range(len(group)), [style.shortened(engines.series(c.spec), 36) for c in group])
        axes.set(title=name, xscale="log", xlim=(low, high), ylim=(len(group) - 0.5, -0.5))
        style.log_ticks(axes.xaxis, most=10)
    grid[-1].set_xlabel("relative L2 error of each text (line: median; grey: within rounding error)")
    return figure


@style.styled
def agreement(results: Sequence[Measurement]) -> Chart | None:
    """How far each two engines' directions are apart on their worst text."""
    import seaborn  # slow to import, and needed only here

    comparisons = of_embeddings(results)
    if not comparisons:
        return None
    table = tables.agreement(comparisons)
    below = table.where(np.tri(len(table), k=-1, dtype=bool)).iloc[1:, :-1]
    if not below.notna().any(axis=None):
        return None
    engines = Engines(comparisons)
    names = {comparison.spec.subject: engines.name(comparison.spec) for comparison in comparisons}
    names[table.index[0]] = engines.other_side(comparisons[0])
    one, other = below.stack().idxmax()
    lowest = cosine(1 - below.loc[one, other])
    title = say("Furthest apart in direction: {} and {}, at a cosine of {}", names[one], names[other], lowest)
    if stretched := [engines.name(c.spec) for c in comparisons if _wrong_length(c).any()]:
        title += say(". Cosines cannot show the wrong lengths in {}", listing(stretched, 2))
    elif all(comparison.verdict in HEALTHY for comparison in comparisons):
        title += say(". That is no defect")
    figure = Chart(title, footer_of(comparisons), 2.0 + 0.42 * len(below))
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
        xticklabels=[style.shortened(names[subject], 36) for subject in below.columns],
        yticklabels=[style.shortened(names[subject], 36) for subject in below.index],
        cbar_kws={"label": "1 − cosine, worst text"},
    )
    style.log_ticks(figure.axes[-1].yaxis)
    axes.tick_params(axis="y", rotation=0)
    axes.set_xticklabels(axes.get_xticklabels(), rotation=30, ha="right", rotation_mode="anchor")
    return figure
