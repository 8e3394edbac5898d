"""Figures of kernel surveys."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from numdrift.experiments.gemm_kernels import Survey
from numdrift.figures import style
from numdrift.figures.style import Chart, Engines, footer_of
from numdrift.records.results import HEALTHY
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import count, size

CLASS_COLOURS = ("#9ecae1", "#fdd0a2", "#c7e9c0", "#dadaeb", "#fcbba1", "#d9d9d9")


def _figure(surveys: Sequence[Survey], title: Sentence, height: float, remark: Sentence) -> Chart:
    return Chart(title, footer_of(surveys, style.engine_dtypes(surveys), remark), height)


def _map_title(surveys: Sequence[Survey], engines: Engines) -> Sentence:
    varying = [survey for survey in surveys if survey.boundaries]
    if not varying:
        return say("Matrix products give a token the same bits in any batch of 1 to {:,} tokens", surveys[0].most_rows)
    where = engines.name(varying[0].spec) if len(varying) == 1 else say("{} of {} engines", len(varying), len(surveys))
    return say("In {}, the last bits of a token's matrix products depend on how many tokens share its batch", where)


@style.styled
def kernel_map(surveys: Sequence[Survey]) -> Chart | None:
    """For each linear layer, the batch sizes that give the same bits."""
    if not surveys:
        return None
    groups = [list(survey.classes.groupby(["path", "stage", "shape"], sort=False)) for survey in surveys]
    engines = Engines(surveys)
    remark = say(
        "Within a line, batch sizes of one colour give the same bits. Numbers: the error against float64, in units of"
        " the last place."
    )
    figure = _figure(surveys, _map_title(surveys, engines), sum(0.27 * len(lines) + 0.95 for lines in groups), remark)
    grid = figure.stacked_axes([len(lines) for lines in groups])
    for axes, survey, lines in zip(grid, surveys, groups):
        most = survey.most_rows
        for line, (_, runs) in enumerate(lines):
            for run in runs.to_dict("records"):
                first, end = run["first_rows"], run["last_rows"] + 1
                axes.barh(line, end - first, 0.86, first, color=CLASS_COLOURS[run["class"] % len(CLASS_COLOURS)])
                share = np.log(end / first) / np.log(most + 1)
                if share > 0.05:
                    kernel = f"  {style.shortened(Public(run['kernel']), int(share * 95))}" if share > 0.3 else ""
                    axes.text(
                        np.sqrt(first * end), line, f"{run['ulps']:.2f}{kernel}", ha="center", va="center", size=8
                    )
        axes.set_yticks(range(len(lines)), [f"{path} {stage}" for (path, stage, _), _ in lines], size=9)
        axes.set(
            xscale="log",
            xlim=(1, most + 1),
            ylim=(len(lines) - 0.5, -0.5),
            xlabel="tokens in the batch (rows of the matrix)",
        )
        ticks = [2**power for power in range(0, most.bit_length(), 1 + most.bit_length() // 13)]
        axes.set_xticks(ticks, list(map(str, ticks)))
        axes.set_xticks([], minor=True)
        outcome = (
            say("the bits change with the batch size") if survey.boundaries else say("the same bits at every size")
        )
        style.panel_title(axes, say("{}: {}", engines.name(survey.spec), outcome), 72)
    return figure


def _divergence_title(surveys: Sequence[Survey], engines: Engines) -> Sentence:
    failing = [survey for survey in surveys if survey.verdict not in HEALTHY]
    moved = max(survey.moved() for survey in failing[:1] or surveys)
    effect = say("moves a vector by up to {}", size(moved)) if moved else say("changes no bit of a vector")
    if not failing:
        return say("The choice of matrix kernel {}. Every engine's whole error is within rounding", effect)
    survey = failing[0]
    start = say("In {} the choice of matrix kernel {}", engines.name(survey.spec), effect)
    if survey.is_ruled_out:
        return say("{}, so it cannot explain the relative error of {}", start, size(survey.observed))
    return say("{}, and the whole error is {}", start, size(survey.observed))


@style.styled
def kernel_divergence(surveys: Sequence[Survey]) -> Chart | None:
    """How far a vector moves when only the kernel changes, beside the engine's whole error."""
    if not surveys:
        return None
    engines = Engines(surveys)
    remark = say(
        "Each text runs alone. Only the number of rows that the linear layers see changes, and with it their kernel."
    )
    figure = _figure(surveys, _divergence_title(surveys, engines), 3.0 * len(surveys), remark)
    for axes, survey in zip(figure.stacked_axes([1] * len(surveys)), surveys):
        effect, colour = survey.effect, engines.colour(survey.spec)
        curves = {name: survey.curve(name) for name in ("real", "pinned", "emulated")}
        low, high = style.log_range([*curves.values(), np.array([survey.observed])], (1e-8, 1))
        low, depth = low / 10, np.arange(len(curves["real"]))
        labels = {
            "real": (
                f"the kernel for {count(effect['rows'][0], 'row')}\nagainst that for {effect['rows'][1]}",
                colour,
                "o-",
            ),
            "pinned": (f"control: both padded\nto {effect['pinned_rows']} rows", style.INK, "x:"),
            "emulated": (f"EMULATED GPU split-K\nin {effect['emulated_dtype']}", "#D55E00", "^--"),
        }
        for name, (label, shade, line) in labels.items():
            axes.plot(depth, np.maximum(curves[name], low), line, color=shade, markersize=4, label=label, clip_on=False)
        axes.plot(
            depth[-1],
            survey.observed,
            "*",
            markersize=13,
            color=style.ALARM,
            clip_on=False,
            label=f"the engine's error against\nthe reference: {size(survey.observed)}",
        )
        axes.set(yscale="log", ylim=(low, high), ylabel="relative difference", xlabel="after layer")
        style.log_ticks(axes.yaxis, most=7)
        ticks = [tick for tick in axes.get_yticks() if low < tick <= high]
        axes.set_yticks([low, *ticks], ["0", *map(style.power_label, ticks)])
        shown = depth[: -2 : math.ceil(len(depth) / 14)].tolist()
        axes.set_xticks([*shown, depth[-1]], [*map(str, shown), "vector"])
        style.panel_title(axes, engines.name(survey.spec), 64)
        axes.legend(loc="center left", bbox_to_anchor=(1.02, 0.5), fontsize=9)
    return figure
