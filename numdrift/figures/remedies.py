"""The figure of timed settings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from numdrift.experiments.advice import best_of
from numdrift.experiments.remedies import Timed
from numdrift.figures import style
from numdrift.figures.style import footer_of
from numdrift.records.wording import count, size

MARKERS = "os^DvPX<>ph*"


@style.styled
def error_against_speed(timings: Sequence[Timed]) -> Figure:
    """Each setting's worst error against its throughput, with a ring around the one to use."""
    if not timings:
        return style.notice("No engine could run, so there is nothing to show")
    best, first = best_of(timings), timings[0].comparison
    workload = (
        f"{count(len(first.inputs), 'text')} in one request, {int(first.lengths.sum()):,} tokens in all. Bars span"
        f" {len(timings[0].speeds)} repeats. Ring: recommended. Hollow: more error than"
        f" {'the tolerance' if first.tolerance else 'rounding in that dtype'}."
    )
    title = "No setting of the engine is accurate"
    if best:
        title = (
            f"Recommended: {style.named(best.subject)}, with {best.speed:,.0f} texts a second and a relative error of"
            f" {size(best.error)}. No accurate setting is clearly faster"
        )
    figure = style.Chart(title, footer_of(timings, workload), 4.3 + 0.22 * -(-len(timings) // 2))
    axes = figure.subplots()
    low, high = style.log_range([np.array([timed.error for timed in timings] + [first.tolerance or 0])], (1e-8, 1))
    if first.tolerance:
        axes.axhspan(low, first.tolerance, color=style.BAND)
    for index, timed in enumerate(timings):
        colour, error = style.KIND_COLOURS[timed.spec.kind], np.nan_to_num(timed.error, nan=high)
        spread = [[timed.speed - min(timed.speeds)], [max(timed.speeds) - timed.speed]]
        look: dict[str, Any] = {"marker": MARKERS[index % len(MARKERS)], "mfc": colour if timed.accurate else "white"}
        axes.errorbar(timed.speed, error, xerr=spread, color=colour, capsize=3)
        axes.plot(
            timed.speed,
            error,
            linestyle="",
            markersize=7,
            color=colour,
            label=style.shortened(timed.subject, 62),
            **look,
        )
        if timed is best:
            axes.scatter(timed.speed, error, 330, facecolors="none", edgecolors=style.INK)
    axes.set(yscale="log", ylim=(low, high), xlim=(0, None))
    axes.set(xlabel="texts a second", ylabel="worst relative error against the reference")
    style.log_ticks(axes.yaxis)
    axes.legend(loc="upper center", ncols=2, fontsize=9, **style.below(axes))
    return figure
