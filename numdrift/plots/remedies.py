"""Figures of 09_remedies."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from numdrift.plots import style
from numdrift.records.wording import count, size
from numdrift.studies.remedies import Remedies

MARKERS = "os^DvPX<>ph*"


@style.styled
def error_against_speed(study: Remedies) -> Figure:
    best, tokens = study.best(), int(study.lab.reference.lengths(study.texts).sum())
    workload = (
        f"{count(len(study.texts), 'text')} of {tokens:,} tokens in one request; bars span {study.parameters.repeats}"
        " repeats; hollow: not accurate"
    )
    footer = style.footer_of(study, [timed.capture for timed in study.timed], workload)
    if not study.timed:
        return style.new_figure("No engine could run, so there is nothing to show", footer, 0.2)
    title = "No setting of the engine is accurate"
    if best:
        title = (
            f"Fastest accurate: {style.shortened(best.spec.subject, 60)}, {best.speed:,.0f} texts a second at an error"
            f" of {size(best.error)}"
        )
    figure = style.new_figure(title, footer, 4.3 + 0.22 * -(-len(study.timed) // 2))
    axes = figure.subplots()
    low, high = style.log_range(
        [np.array([timed.error for timed in study.timed]), np.array([study.parameters.tolerance])], (1e-8, 1)
    )
    if study.parameters.tolerance:
        axes.axhspan(low, study.parameters.tolerance, color=style.BAND)
    for index, timed in enumerate(study.timed):
        colour, error = style.KIND_COLOURS[timed.spec.kind], np.nan_to_num(timed.error, nan=high)
        spread = [[timed.speed - min(timed.speeds)], [max(timed.speeds) - timed.speed]]
        look: dict[str, Any] = {
            "marker": MARKERS[index % len(MARKERS)],
            "color": colour,
            "mfc": colour if timed.accurate else "white",
        }
        axes.errorbar(timed.speed, error, xerr=spread, color=colour, capsize=3)
        axes.plot(timed.speed, error, linestyle="", markersize=7, label=style.shortened(timed.spec.subject, 56), **look)
        if timed is best:
            axes.scatter(timed.speed, error, 330, facecolors="none", edgecolors=style.INK)
    axes.set(
        yscale="log",
        ylim=(low, high),
        xlim=(0, None),
        xlabel="texts a second",
        ylabel="worst relative error against float64",
    )
    style.log_ticks(axes.yaxis)
    axes.legend(loc="upper center", ncols=2, fontsize=9, **style.below(axes))
    return figure
