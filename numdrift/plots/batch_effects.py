"""The figure of 03_batch_effects."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from numdrift.plots import style
from numdrift.records.results import HEALTHY
from numdrift.records.wording import listing
from numdrift.studies.batch_effects import BatchEffects, Sweep
from numdrift.studies.layouts import LEVEL_NAMES

COLUMNS = 4
SMALLEST = 0.1
DASHES = {"float32": "-", "tf32-attention": "-", "tf32": "-", "float16": "--", "bfloat16": ":"}
LINEAR_FACTORS = ("neighbours", "repetition")


def headline(study: BatchEffects) -> str:
    if not study.sweeps:
        return "No live engine could run, so there is nothing to show"
    for spec in study.specs:
        sweeps = study.sweeps_of(spec)
        growing = [factor for factor, sweep in sweeps.items() if sweep.name == "growing"]
        steady = [f for f in ("slot", "batch size") if f in sweeps and sweeps[f].name in ("flat", "bit-identical")]
        if growing:
            return f"{style.shortened(spec.subject)}: the error grows with {listing(growing)}" + (
                f", not with {' or '.join(steady)}" if steady else ""
            )
    ran = [finding for finding in study.result.findings if finding.verdict != "not-run"]
    if moved := [finding.subject for finding in ran if finding.verdict not in HEALTHY]:
        return (
            f"Vectors move by more than rounding in {len(moved)} of {len(ran)} sweeps, first"
            f" {style.shortened(moved[0], 60)}"
        )
    same = sum(finding.verdict == "identical" for finding in ran)
    return f"No batch factor moves a vector beyond rounding; {same} of {len(ran)} sweeps keep the same bits"


@style.styled
def curves(study: BatchEffects) -> Figure:
    specs = [spec for spec in study.specs if study.sweeps_of(spec)]
    rows = len(study.factors) // COLUMNS + 1
    footer = style.footer_of(
        study, study.captures.values(), f"Each point: root mean square over {len(study.followed)} fixed texts."
    )
    figure = style.new_figure(headline(study), footer, rows * (2.2 + 0.16 * len(specs)) if specs else 0.2)
    if not specs:
        return figure
    grid = figure.subplots(rows, COLUMNS, sharey=True, squeeze=False).ravel()
    looks = style.looks(specs)
    _, high = style.log_range([sweep.curve.errors for sweep in study.sweeps] + [np.array([5.0])], (SMALLEST, 10))
    for axes, factor in zip(grid, study.factors):
        _panel(axes, factor, [sweep for sweep in study.sweeps if sweep.curve.factor == factor], looks)
        axes.set(ylim=(SMALLEST, high))
    for axes in grid[::COLUMNS]:
        axes.set_ylabel("error / floor")
    for axes in grid[len(study.factors) :]:
        axes.set_axis_off()
    firsts = [next(iter(study.sweeps_of(spec).values())) for spec in specs]
    handles = [Line2D([], [], label=style.shortened(s.spec.subject, 22), **_look(s, looks)) for s in firsts]
    legend = grid[len(study.factors)].legend(
        handles=[*handles, Patch(color=style.BAND, label="noise band")], loc="center", fontsize=9
    )
    legend.set_in_layout(False)
    return figure


def _look(sweep: Sweep, looks: dict[str, dict]) -> dict:
    return {**looks[style.engine_name(sweep.spec)], "linestyle": DASHES[sweep.precision], "markersize": 4}


def _panel(axes: Axes, factor: str, sweeps: list[Sweep], looks: dict[str, dict]) -> None:
    axes.set(yscale="log", xscale="linear" if factor in LINEAR_FACTORS else "log")
    style.log_ticks(axes.yaxis, most=6)
    axes.set_xlabel(LEVEL_NAMES[factor].replace(" (", "\n(").replace(", ", ",\n"), size=9)
    if not sweeps:
        return
    axes.axhspan(SMALLEST, min(sweep.curve.limits.rounding for sweep in sweeps), color=style.BAND)
    for sweep in sweeps:
        axes.plot(
            sweep.curve.levels, np.maximum(np.sqrt((sweep.curve.errors**2).mean(1)), SMALLEST), **_look(sweep, looks)
        )
    axes.set_xticks(sweeps[0].curve.levels, list(map(str, sweeps[0].curve.levels)), size=9)
    axes.set_xticks([], minor=True)
    one_engine = len({style.engine_name(sweep.spec) for sweep in sweeps}) == 1
    names = [f"{s.precision if one_engine else style.shortened(s.spec.subject, 14)}: {s.name}" for s in sweeps]
    axes.set_title("\n".join(names), size=8.5)
    axes.annotate(factor, (0, 1), (0, 9 + 10.3 * len(names)), "axes fraction", "offset points", weight="bold")
