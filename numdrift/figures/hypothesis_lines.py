"""A panel with a line for each hypothesis, as long as the error that it leaves."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from numdrift.figures import style

LOOKS = {
    "confirmed": ("#D55E00", "o"),
    "suspected": ("#E69F00", "D"),
    "plain": (style.INK, "s"),
    "": (style.FAINT, "|"),
}
SMALLEST = 0.1


class Line(NamedTuple):
    label: str
    ratio: float = np.nan  # NaN for a heading
    look: str = ""
    remark: str = ""


def hypothesis_panel(axes: Axes, lines: list[Line], precision: str, limit: float) -> None:
    """`limit` is the largest ratio that is a match."""
    _, high = style.log_range([np.array([line.ratio for line in lines] + [50.0])], (SMALLEST, 100))
    axes.axvspan(SMALLEST, limit, color=style.BAND)
    for place, line in enumerate(lines):
        (colour, marker), shown = LOOKS[line.look], np.clip(line.ratio, SMALLEST, high)
        axes.hlines(place, SMALLEST, shown, color=colour, linewidth=2 if line.look else 0.7)
        axes.plot(shown, place, marker, color=colour, clip_on=False)
        shade, weight = (style.INK, "bold") if line.look else (style.FAINT, "normal")
        axes.text(
            1.03,
            place,
            line.remark,
            transform=axes.get_yaxis_transform(),
            va="center",
            size=9,
            color=shade,
            weight=weight,
        )
    axes.set_yticks(range(len(lines)), [line.label for line in lines], size=9)
    axes.tick_params(axis="y", length=0)
    for label, line in zip(axes.get_yticklabels(), lines):
        is_heading = not line.remark
        label.set(
            fontweight="bold" if line.look or is_heading else "normal",
            color=style.INK if line.look or is_heading else style.FAINT,
        )
    axes.set(xscale="log", xlim=(SMALLEST, high), ylim=(len(lines) - 0.4, -0.6))
    axes.set_xlabel(f"distance from the engine ÷ {precision} rounding error\n(grey: a match)")
    style.log_ticks(axes.xaxis, most=6)
