"""The figure of batch sweeps."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from numdrift.experiments.batch_effects import FACTORS, IN_WORDS, LEVEL_NAMES, BatchSweep
from numdrift.figures import style
from numdrift.figures.style import ROUNDING, SMALLEST_RATIO, Chart, Engines, Look, footer_of
from numdrift.records.results import HEALTHY
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import listing, size

COLUMNS = 4
DASHES = {"float32": "-", "tf32-attention": "-", "tf32": "-", "float16": "--", "bfloat16": ":"}
LINEAR_FACTORS = ("neighbours", "repetition")
SHAPES = {
    "bit-identical": "same bits",
    "not as laid out": "could not be varied",
    "neighbour-dependent": "depends on them",
}


def _about_growth(sweeps: Sequence[BatchSweep], name: Sentence) -> Sentence:
    """The sweeps are those of one engine."""
    growing = [IN_WORDS[sweep.factor] for sweep in sweeps if sweep.shape == "growing"]
    steady = [
        IN_WORDS[sweep.factor]
        for sweep in sweeps
        if sweep.factor in ("slot", "batch size") and sweep.shape in ("flat", "bit-identical")
    ]
    title = say("{}: a text's error grows with {}", name, listing(growing))
    if steady:
        title += say(", and not with {}", say(" or ").join(steady))
    return title


def _about_movement(sweep: BatchSweep, name: Sentence) -> Sentence:
    curve = sweep.curve
    moves = say("breaks")
    if np.isfinite(curve.largest_move):
        moves = say("moves by {} {}", size(curve.largest_move), Public(curve.metric.unit))
    when = say("between identical requests") if sweep.factor == "repetition" else say("with {}", IN_WORDS[sweep.factor])
    return say("{}: a text's {} {} {}. That is more than rounding", name, Public(curve.metric.noun), moves, when)


def _headline(sweeps: Sequence[BatchSweep], engines: Engines) -> Sentence:
    if growing := next((sweep for sweep in sweeps if sweep.shape == "growing"), None):
        own = [sweep for sweep in sweeps if sweep.subject == growing.subject]
        return _about_growth(own, engines.capitalized_name(growing.spec))
    ran = [sweep for sweep in sweeps if sweep.verdict != "not-run"]
    if moved := [sweep for sweep in ran if sweep.verdict not in HEALTHY]:
        worst = max(moved, key=lambda sweep: sweep.curve.largest_move)
        return _about_movement(worst, engines.capitalized_name(worst.spec))
    if not ran:
        return say("The engine reorders or splits its batches, so nothing could be varied")
    noun = Public(ran[0].curve.metric.noun)
    title = say("No change to the batch moves a text's {} by more than rounding error", noun)
    if any(sweep.comparison.verdict not in HEALTHY for sweep in sweeps):
        title += say(". But the {}s differ from Hugging Face's in every batch", noun)
    return title


@style.styled
def batch_curves(sweeps: Sequence[BatchSweep]) -> Chart | None:
    """A panel for each factor of the batch, with the error of a few fixed texts along it."""
    if not sweeps:
        return None
    factors = [factor for factor in FACTORS if any(sweep.factor == factor for sweep in sweeps)]
    firsts = list({sweep.subject: sweep for sweep in sweeps}.values())
    numbers = {sweep.subject: f"{number}: " if len(firsts) > 1 else "" for number, sweep in enumerate(firsts, 1)}
    rows, engines = math.ceil(len(factors) / COLUMNS), Engines(sweeps)
    remark = say("Each point: the root mean square over {} fixed texts.", len(sweeps[0].curve.truth))
    legend_height = 0.22 * (len(firsts) // 2 + 1) + 0.1
    height = rows * (2.2 + 0.16 * len(firsts))
    figure = Chart(_headline(sweeps, engines), footer_of(sweeps, ROUNDING, remark), height + legend_height)
    layout = figure.add_gridspec(rows + 1, COLUMNS, height_ratios=[*[height / rows] * rows, legend_height])
    high = style.top_ratio([sweep.curve.errors for sweep in sweeps], 5)
    for place, factor in enumerate(factors):
        axes = figure.add_subplot(layout[divmod(place, COLUMNS)])
        _panel(axes, [sweep for sweep in sweeps if sweep.factor == factor], engines, numbers)
        axes.set(ylim=(SMALLEST_RATIO, high), ylabel="" if place % COLUMNS else "error ÷ rounding error")
        axes.tick_params(labelleft=place % COLUMNS == 0)
    handles = [
        Line2D([], [], label=numbers[s.subject] + style.shortened(engines.name(s.spec), 52), **_look(s, engines))
        for s in firsts
    ]
    key = figure.add_subplot(layout[-1, :], frame_on=False, xticks=[], yticks=[])
    key.legend(
        handles=[*handles, Patch(color=style.BAND, label="within rounding error")], loc="center", ncols=2, fontsize=9
    )
    return figure


def _look(sweep: BatchSweep, engines: Engines) -> Look:
    return {**engines.look(sweep.spec), "linestyle": DASHES[sweep.comparison.precision], "markersize": 4}


def _panel(axes: Axes, sweeps: list[BatchSweep], engines: Engines, numbers: dict[Sentence, str]) -> None:
    factor, levels = sweeps[0].factor, sweeps[0].curve.levels
    axes.set(yscale="log", xscale="linear" if factor in LINEAR_FACTORS else "log")
    style.log_ticks(axes.yaxis, most=6)
    axes.set_xlabel(LEVEL_NAMES[factor], size=9)
    axes.axhspan(SMALLEST_RATIO, min(sweep.curve.limits.rounding for sweep in sweeps), color=style.BAND)
    for sweep in sweeps:
        typical = np.sqrt((sweep.curve.errors**2).mean(1))
        axes.plot(sweep.curve.levels, np.maximum(typical, SMALLEST_RATIO), **_look(sweep, engines))
    axes.set_xticks(levels, list(map(str, levels)), size=9)
    axes.set_xticks([], minor=True)
    shapes = [numbers[sweep.subject] + SHAPES.get(sweep.shape, sweep.shape) for sweep in sweeps]
    axes.set_title("\n".join(shapes), size=8.5)
    axes.annotate(factor, (0, 1), (0, 9 + 10.3 * len(shapes)), "axes fraction", "offset points", weight="bold")
