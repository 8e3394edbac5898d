"""Figures of saved rollouts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from numdrift.figures import style
from numdrift.figures.style import ROUNDING, footer_of
from numdrift.outputs.logprobs.patterns import pattern_in_words
from numdrift.outputs.measurement import WORST_FIRST
from numdrift.outputs.rollouts.comparison import RolloutComparison
from numdrift.records.wording import count, listing

COLOURS = {"sampler": "#0072B2", "trainer": "#E69F00"}
LABELS = {"position": "position in the sequence, prompt included", "probability": "the token's probability in float64"}
FEWEST_TOKENS = 3  # in a bin that is drawn, if any has so many


def gap_by_position(comparisons: Sequence[RolloutComparison]) -> Figure:
    """The gap between sampler and trainer, and each one's error, by a token's position."""
    return _gap(comparisons, "position")


def gap_by_probability(comparisons: Sequence[RolloutComparison]) -> Figure:
    """The same by a token's probability. Rounding moves unlikely tokens' logprobs most."""
    return _gap(comparisons, "probability")


def _title(comparison: RolloutComparison) -> str:
    """Where a pattern decides the verdict, the mean gap would not show why."""
    patterns = [comparison.judged.sides[name].pattern for name in comparison.wrong_sides]
    if len(patterns) == 1 and patterns[0]:
        return f"{comparison.outcome}. {pattern_in_words(patterns[0], 'rollout')[0].removesuffix('.')}"
    return comparison.gap_in_words


@style.styled
def _gap(comparisons: Sequence[RolloutComparison], axis: str) -> Figure:
    comparisons = [comparison for comparison in comparisons if comparison.judged.gap.tokens]
    if not comparisons:
        return style.notice("No rollouts were judged, so there is nothing to show")
    worst = min(comparisons, key=lambda comparison: WORST_FIRST.index(comparison.verdict))
    is_named = len(comparisons) > 1 or "label" in worst.spec.options
    title = f"{style.named(worst.subject)}. {_title(worst)}" if is_named else _title(worst)
    grey = "Grey: within rounding error. Single points of few tokens may lie above it."
    figure = style.Chart(title, footer_of(comparisons, ROUNDING, grey), 3.6 * len(comparisons) + 0.2)
    grid = figure.subplots(len(comparisons), 3, sharey="row", squeeze=False)
    for row, comparison in zip(grid, comparisons):
        judged = comparison.judged
        panels = [
            (f"{name} against float64: {comparison.verdict_of(side)}", side.bins, COLOURS[name], side.limits.rounding)
            for name, side in judged.sides.items()
        ]
        panels += [("sampler against trainer", judged.gap_bins, style.INK, min(panel[3] for panel in panels))] * (
            len(panels) > 1
        )
        tables = [bins.by(axis) for _, bins, _, _ in panels]
        tables = [table[table["tokens"] >= min(FEWEST_TOKENS, table["tokens"].max())] for table in tables]
        low, high = style.log_range(
            [table[["error", "floor"]].to_numpy() for table in tables] + [panels[0][3] * tables[0]["floor"].to_numpy()],
            (1e-7, 1),
        )
        for axes, (title, _, colour, limit), table in zip(row, panels, tables):
            axes.fill_between(table.index, low, np.clip(limit * table["floor"], low, None), color=style.BAND)
            axes.plot(table["floor"].clip(low), color=style.FAINT, linewidth=1, label="rounding")
            axes.plot(table["error"].clip(low), "o-", color=colour, markersize=3.5, linewidth=1, label="measured")
            axes.set(xscale="log", yscale="log", ylim=(low, high))
            style.panel_title(axes, title, 34, size=9.5)
            style.log_ticks(axes.yaxis, most=6)
            style.log_ticks(axes.xaxis, most=4)
            if axis == "position":
                axes.set_xscale("log", base=2)
                axes.xaxis.set_major_formatter(style.power_label)
                if not table.index.max() > 4 * table.index.min():  # too few powers of two for ticks
                    axes.set_xscale("linear")
                    axes.locator_params("x", nbins=4, integer=True)
            axes.legend(
                loc="upper center", ncols=2, fontsize=8.5, columnspacing=0.8, handlelength=1.2, **style.below(axes)
            )
        for axes in row[len(panels) :]:
            axes.remove()
        row[0].set_ylabel("mean difference in logprob")
        row[len(panels) // 2].set_xlabel(LABELS[axis])
        dtypes = listing(list(dict.fromkeys(side.precision for side in judged.sides.values())))
        figure.add_remark(
            f"{style.named(comparison.subject)}: {count(comparison.rollouts.tokens, 'token')} in"
            f" {count(comparison.rollouts.count, 'rollout')}, judged as {dtypes}."
        )
    return figure
