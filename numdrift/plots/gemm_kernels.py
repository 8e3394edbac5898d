"""Figures of 05_gemm_kernels."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure

from numdrift.plots import style
from numdrift.records.wording import count, listing, size
from numdrift.studies.gemm_kernels import GemmKernels

CLASS_COLOURS = ("#9ecae1", "#fdd0a2", "#c7e9c0", "#dadaeb", "#fcbba1", "#d9d9d9")
NOTHING = "No engine could be probed, so there is nothing to show"


def _figure(study: GemmKernels, title: str, height: float, remark: str) -> Figure:
    dtypes = ", ".join(dict.fromkeys(survey.capture.settings["dtype"] for survey in study.surveys))
    footer = style.footer_of(study, [survey.capture for survey in study.surveys], f"Engine dtype: {dtypes}. {remark}")
    return style.new_figure(title if study.surveys else NOTHING, footer, height if study.surveys else 0.2)


@style.styled
def kernel_map(study: GemmKernels) -> Figure:
    findings = [finding for finding in study.result.findings if "kernel_classes" in finding.metrics]
    parts = [
        f"{style.shortened(f.subject)} changes bits at {listing(f.metrics['kernel_boundaries'], 4)} rows"
        if f.metrics["kernel_boundaries"]
        else f"{style.shortened(f.subject)} has one class of bits"
        for f in findings[:3]
    ]
    groups = [list(survey.classes.groupby(["path", "stage", "shape"], sort=False)) for survey in study.surveys]
    remark = (
        "Within a line, one colour is one pattern of bits. Numbers: error against float64, in units of the last place."
    )
    figure = _figure(study, "; ".join(parts), sum(0.27 * len(lines) + 0.95 for lines in groups), remark)
    if not study.surveys:
        return figure
    most = study.parameters.most_rows
    grid = figure.subplots(len(groups), 1, squeeze=False, height_ratios=[len(lines) for lines in groups])[:, 0]
    for axes, survey, lines in zip(grid, study.surveys, groups):
        for line, (_, runs) in enumerate(lines):
            for run in runs.to_dict("records"):
                first, end = run["first_rows"], run["last_rows"] + 1
                axes.barh(line, end - first, 0.86, first, color=CLASS_COLOURS[run["class"] % len(CLASS_COLOURS)])
                share = np.log(end / first) / np.log(most + 1)
                if share > 0.05:
                    kernel = f"  {style.shortened(run['kernel'], int(share * 95))}" if share > 0.3 else ""
                    axes.text(
                        np.sqrt(first * end), line, f"{run['ulps']:.2f}{kernel}", ha="center", va="center", size=8
                    )
        axes.set_yticks(range(len(lines)), [f"{path} {stage}" for (path, stage, _), _ in lines], size=9)
        axes.set(
            xscale="log",
            xlim=(1, most + 1),
            ylim=(len(lines) - 0.5, -0.5),
            xlabel="rows in the product (tokens in the step)",
        )
        ticks = [2**power for power in range(0, most.bit_length(), 1 + most.bit_length() // 13)]
        axes.set_xticks(ticks, list(map(str, ticks)))
        axes.set_xticks([], minor=True)
        axes.set_title(style.shortened(survey.spec.subject, 70))
    return figure


@style.styled
def divergence(study: GemmKernels) -> Figure:
    findings = [finding for finding in study.result.findings if "kernel_share" in finding.metrics]
    shares = [
        f"{f.metrics['kernel_share']:.0%} in {style.shortened(f.subject)} ({f.verdict})"
        for f in findings
        if np.isfinite(f.metrics["kernel_share"])
    ]
    title = (
        f"Kernel choice can account for at most this share of the drift: {listing(shares, 3)}"
        if shares
        else "No drift could be measured"
    )
    figure = _figure(
        study, title, 3.0 * len(study.surveys), "Each text runs alone; only the linear layers' row count changes."
    )
    if not study.surveys:
        return figure
    looks = style.looks(survey.spec for survey in study.surveys)
    for axes, survey in zip(figure.subplots(len(study.surveys), 1, squeeze=False)[:, 0], study.surveys):
        effect, colour = survey.effect, looks[style.engine_name(survey.spec)]["color"]
        curves = {name: survey.curve(name) for name in ("real", "pinned", "emulated")}
        low, high = style.log_range([*curves.values(), np.array([survey.observed])], (1e-8, 1))
        low, depth = low / 10, np.arange(len(curves["real"]))
        labels = {
            "real": (f"real kernels:\n{count(effect['rows'][0], 'row')} against {effect['rows'][1]}", colour, "o-"),
            "pinned": (f"the same, shape pinned\nto {effect['pinned_rows']} rows", style.INK, "x:"),
            "emulated": (f"EMULATED split-K\nin {effect['emulated_dtype']}", "#D55E00", "^--"),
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
            label=f"observed error\nin the batch: {size(survey.observed)}",
        )
        axes.set(yscale="log", ylim=(low, high), ylabel="relative divergence", xlabel="after layer")
        style.log_ticks(axes.yaxis, most=7)
        ticks = [tick for tick in axes.get_yticks() if low < tick <= high]
        axes.set_yticks([low, *ticks], ["0", *map(style.power_label, ticks)])
        shown = depth[: -2 : -(-len(depth) // 14)].tolist()
        axes.set_xticks([*shown, depth[-1]], [*map(str, shown), "vector"])
        axes.set_title(style.shortened(survey.spec.subject, 70))
        axes.legend(loc="center left", bbox_to_anchor=(1.02, 0.5), fontsize=9)
    return figure
