"""The figure of batch sweeps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from numdrift.experiments.batch_effects import Sweep
from numdrift.experiments.layouts import FACTORS, IN_WORDS, LEVEL_NAMES
from numdrift.figures import style
from numdrift.figures.style import ROUNDING, footer_of
from numdrift.records.results import HEALTHY
from numdrift.records.wording import listing, size

COLUMNS = 4
SMALLEST = 0.1
DASHES = {"float32": "-", "tf32-attention": "-", "tf32": "-", "float16": "--", "bfloat16": ":"}
LINEAR_FACTORS = ("neighbours", "repetition")
SHAPES = {
    "bit-identical": "same bits",
    "not as laid out": "could not be varied",
    "neighbour-dependent": "depends on them",
}


def headline(sweeps: Sequence[Sweep]) -> str:
    if growing := [sweep for sweep in sweeps if sweep.name == "growing"]:
        own = [sweep for sweep in sweeps if sweep.subject == growing[0].subject]
        factors = [IN_WORDS[sweep.factor] for sweep in own if sweep.name == "growing"]
        steady = [
            IN_WORDS[s.factor]
            for s in own
            if s.factor in ("slot", "batch size") and s.name in ("flat", "bit-identical")
        ]
        others = f", and not with {' or '.join(steady)}" if steady else ""
        return f"{style.named(own[0].subject)}: a text's error grows with {listing(factors)}{others}"
    ran = [sweep for sweep in sweeps if sweep.verdict != "not-run"]
    if moved := [sweep for sweep in ran if sweep.verdict not in HEALTHY]:
        worst = max(moved, key=lambda sweep: sweep.curve.largest_move)
        when = "between identical requests" if worst.factor == "repetition" else f"with {IN_WORDS[worst.factor]}"
        move = (
            f"moves by {size(worst.curve.largest_move)} {worst.curve.metric.unit}"
            if np.isfinite(worst.curve.largest_move)
            else "breaks"
        )
        noun = worst.curve.metric.noun
        return f"{style.named(worst.subject)}: a text's {noun} {move} {when}. That is more than rounding"
    if not ran:
        return "The engine reorders or splits its batches, so nothing could be varied"
    noun = ran[0].curve.metric.noun
    title = f"No change to the batch moves a text's {noun} by more than rounding error"
    if any(sweep.comparison.verdict not in HEALTHY for sweep in sweeps):
        title += f". But the {noun}s differ from Hugging Face's in every batch"
    return title


@style.styled
def batch_curves(sweeps: Sequence[Sweep]) -> Figure:
    """A panel for each factor of the batch, with the error of a few fixed texts along it."""
    if not sweeps:
        return style.notice("No live engine could run, so there is nothing to show")
    factors = [factor for factor in FACTORS if any(sweep.factor == factor for sweep in sweeps)]
    firsts = list({sweep.subject: sweep for sweep in sweeps}.values())
    numbers = {sweep.subject: f"{number}: " if len(firsts) > 1 else "" for number, sweep in enumerate(firsts, 1)}
    rows, looks = -(-len(factors) // COLUMNS), style.looks(sweep.spec for sweep in sweeps)
    remark = f"Each point: the root mean square over {len(sweeps[0].curve.truth)} fixed texts."
    legend_height = 0.22 * (len(firsts) // 2 + 1) + 0.1
    height = rows * (2.2 + 0.16 * len(firsts))
    figure = style.Chart(headline(sweeps), footer_of(sweeps, ROUNDING, remark), height + legend_height)
    layout = figure.add_gridspec(rows + 1, COLUMNS, height_ratios=[*[height / rows] * rows, legend_height])
    _, high = style.log_range([sweep.curve.errors for sweep in sweeps] + [np.array([5.0])], (SMALLEST, 10))
    for place, factor in enumerate(factors):
        axes = figure.add_subplot(layout[divmod(place, COLUMNS)])
        _panel(axes, [sweep for sweep in sweeps if sweep.factor == factor], looks, numbers)
        axes.set(ylim=(SMALLEST, high), ylabel="" if place % COLUMNS else "error ÷ rounding error")
        axes.tick_params(labelleft=place % COLUMNS == 0)
    handles = [
        Line2D([], [], label=numbers[s.subject] + style.shortened(s.subject, 52), **_look(s, looks)) for s in firsts
    ]
    key = figure.add_subplot(layout[-1, :], frame_on=False, xticks=[], yticks=[])
    key.legend(
        handles=[*handles, Patch(color=style.BAND, label="within rounding error")], loc="center", ncols=2, fontsize=9
    )
    return figure


def _look(sweep: Sweep, looks: dict[str, dict]) -> dict:
    return {**looks[style.engine_name(sweep.spec)], "linestyle": DASHES[sweep.comparison.precision], "markersize": 4}


def _panel(axes: Axes, sweeps: list[Sweep], looks: dict[str, dict], numbers: dict[str, str]) -> None:
    factor, levels = sweeps[0].factor, sweeps[0].curve.levels
    axes.set(yscale="log", xscale="linear" if factor in LINEAR_FACTORS else "log")
    style.log_ticks(axes.yaxis, most=6)
    axes.set_xlabel(LEVEL_NAMES[factor], size=9)
    axes.axhspan(SMALLEST, min(sweep.curve.limits.rounding for sweep in sweeps), color=style.BAND)
    for sweep in sweeps:
        typical = np.sqrt((sweep.curve.errors**2).mean(1))
        axes.plot(sweep.curve.levels, np.maximum(typical, SMALLEST), **_look(sweep, looks))
    axes.set_xticks(levels, list(map(str, levels)), size=9)
    axes.set_xticks([], minor=True)
    shapes = [numbers[sweep.subject] + SHAPES.get(sweep.name, sweep.name) for sweep in sweeps]
    axes.set_title("\n".join(shapes), size=8.5)
    axes.annotate(factor, (0, 1), (0, 9 + 10.3 * len(shapes)), "axes fraction", "offset points", weight="bold")
