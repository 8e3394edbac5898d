"""The figure of timed settings."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from numdrift.experiments.remedies import Timed, best_of
from numdrift.figures import style
from numdrift.figures.style import Chart, Engines, Look, footer_of
from numdrift.records.sentences import say
from numdrift.records.wording import count, size

MARKERS = "os^DvPX<>ph*"


@style.styled
def error_against_speed(timings: Sequence[Timed]) -> Chart | None:
    """Each setting's worst error against its throughput, with a ring around the one to use."""
    if not timings:
        return None
    best, first, engines = best_of(timings), timings[0].comparison, Engines(timings)
    workload = say(
        "{texts} in one request, {tokens:,} tokens in all. Bars span {repeats} repeats. Ring: recommended. Hollow: more"
        " error than {limit}.",
        texts=count(len(first.inputs), "text"),
        tokens=int(first.lengths.sum()),
        repeats=len(timings[0].speeds),
        limit=say("the tolerance") if first.tolerance else say("rounding in that dtype"),
    )
    title = say("No setting of the engine is accurate")
    if best:
        title = say(
            "Recommended: {}, with {:,.0f} texts a second and a relative error of {}. No accurate setting is clearly"
            " faster",
            engines.name(best.spec),
            best.speed,
            size(best.error),
        )
    figure = Chart(title, footer_of(timings, workload), 4.3 + 0.22 * math.ceil(len(timings) / 2))
    axes = figure.subplots()
    low, high = style.log_range([np.array([timed.error for timed in timings] + [first.tolerance or 0])], (1e-8, 1))
    if first.tolerance:
        axes.axhspan(low, first.tolerance, color=style.BAND)
    for index, timed in enumerate(timings):
        colour, error = timed.spec.engine.colour, np.nan_to_num(timed.error, nan=high)
        spread = [[timed.speed - min(timed.speeds)], [max(timed.speeds) - timed.speed]]
        look: Look = {"marker": MARKERS[index % len(MARKERS)], "mfc": colour if timed.accurate else "white"}
        axes.errorbar(timed.speed, error, xerr=spread, color=colour, capsize=3)
        axes.plot(
            timed.speed,
            error,
            linestyle="",
            markersize=7,
            color=colour,
            label=style.shortened(engines.name(timed.spec), 62),
            **look,
        )
        if timed is best:
            axes.scatter(timed.speed, error, 330, facecolors="none", edgecolors=style.INK)
    axes.set(yscale="log", ylim=(low, high), xlim=(0, None))
    axes.set(xlabel="texts a second", ylabel="worst relative error against the reference")
    style.log_ticks(axes.yaxis)
    axes.legend(ncols=2, fontsize=9, **style.below(axes))
    return figure
