"""Figures of 07_logprob_parity."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure

from numdrift.plots import style
from numdrift.records.wording import count, size, times
from numdrift.studies.judging import named_floor
from numdrift.studies.logprob_findings import COMPARISONS
from numdrift.studies.logprob_parity import LogprobParity


def _figure(study: LogprobParity, title: str, height: float) -> Figure:
    footer = style.footer_of(study, [aligned.capture for aligned in study.aligned])
    if not study.aligned:
        return style.new_figure("No generator could run, so there is nothing to show", footer, 0.2)
    return style.new_figure(title, footer, height)


@style.styled
def error_by_position(study: LogprobParity) -> Figure:
    findings = [finding for finding in study.result.findings if "ratio_by_pass" in finding.metrics]
    rank = {"defect": 2, "inconclusive": 1}
    worst = max(findings, key=lambda f: (rank.get(f.verdict, 0), np.nan_to_num(f.metrics["noise_ratio"])), default=None)
    title = ""
    if worst:
        reach = f"{times(worst.metrics['noise_ratio'])} the floor"
        name = style.shortened(worst.subject.rpartition(" / ")[0])
        title = (
            f"Logprobs: {worst.verdict} in {name}, at {reach}"
            if worst.verdict in rank
            else f"Logprobs: only rounding in {count(len(findings), 'engine run')}, at most {reach}"
        )
    figure = _figure(study, title, 0.7 + 2.1 * len(study.aligned))
    if not study.aligned:
        return figure
    grid, looks = figure.subplots(len(study.aligned), 1, sharex=True, squeeze=False)[:, 0], style.looks(study.specs)
    for axes, aligned in zip(grid, study.aligned):
        tokens, colour = aligned.tokens, looks[style.engine_name(aligned.spec)]["color"]
        band = aligned.spec.get("tolerance") or aligned.limits.rounding * tokens["floor"].mean()
        means = tokens.groupby(["pass", "position"])["error"].mean()
        floor = tokens.groupby("position")["floor"].mean()
        low, high = style.log_range([means.to_numpy(), floor.to_numpy(), np.array([band])], (1e-7, 1))
        axes.axhspan(low, band, color=style.BAND, label="noise band for the mean")
        axes.plot(floor, color=style.FAINT, linewidth=1, label="floor: transformers in that dtype")
        for name, marks in {"prefill": {"marker": "s", "mfc": "none"}, "decode": {"marker": "o"}}.items():
            if name in means:
                axes.plot(means[name].clip(low), linestyle="", markersize=4.5, color=colour, label=name, **marks)
        title = f"{style.shortened(aligned.spec.subject, 60)}, against {named_floor(aligned.precision)}"
        axes.set(title=title, yscale="log", ylim=(low, high), ylabel="mean error (nats)")
        style.log_ticks(axes.yaxis, most=6)
    grid[-1].set_xlabel("position in the sequence")
    grid[-1].legend(*grid[0].get_legend_handles_labels(), loc="upper center", ncols=4, **style.below(grid[-1]))
    return figure


@style.styled
def self_agreement(study: LogprobParity) -> Figure:
    lines = [
        (aligned, name.replace("_", " "), aligned.gaps(*passes))
        for aligned in study.aligned
        for name, passes in COMPARISONS.items()
    ]
    lines = [line for line in lines if len(line[2])]
    widest = max((gaps.max() for _, _, gaps in lines), default=0)
    title = (
        f"An engine differs from itself by up to {size(widest)} nats"
        if widest
        else "Each engine gives the same bits in every pass"
    )
    figure = _figure(study, title, 0.8 + 0.55 * len(lines))
    if not lines:
        return figure
    axes, looks = figure.subplots(), style.looks(study.specs)
    low, high = style.log_range(
        [gaps.to_numpy() for _, _, gaps in lines] + [np.array([a.tie_margin for a in study.aligned])], (1e-8, 1)
    )
    random = np.random.default_rng(study.parameters.seed)
    for line, (aligned, _, gaps) in enumerate(lines):
        axes.barh(line, aligned.tie_margin, 0.9, color=style.BAND)
        moved = gaps[gaps > 0]
        axes.scatter(
            moved,
            line + random.uniform(-0.3, 0.3, len(moved)),
            10,
            alpha=0.6,
            linewidths=0,
            **looks[style.engine_name(aligned.spec)],
        )
        axes.text(
            1.01, line, f"{1 - len(moved) / len(gaps):.0%} same bits", transform=axes.get_yaxis_transform(), va="center"
        )
    axes.set_yticks(range(len(lines)), [f"{style.shortened(a.spec.subject, 30)}\n{name}" for a, name, _ in lines])
    axes.set(xscale="log", xlim=(low, high), ylim=(len(lines) - 0.5, -0.5))
    axes.set_xlabel("gap between two logprobs of one token (nats; grey: what rounding can do)")
    style.log_ticks(axes.xaxis)
    return figure
