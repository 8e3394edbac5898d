"""Figures of comparisons of logprobs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from numdrift.figures import style
from numdrift.figures.style import ROUNDING, footer_of
from numdrift.outputs.logprobs.comparison import LogprobComparison
from numdrift.outputs.logprobs.errors import CACHED, SELF_COMPARISONS
from numdrift.outputs.logprobs.patterns import pattern_in_words
from numdrift.outputs.measurement import WORST_FIRST
from numdrift.outputs.setup import rounding_in
from numdrift.records.results import HEALTHY, Verdict
from numdrift.records.wording import size

NOTHING = "No generator could run, so there is nothing to show"
MARKS: dict[str, Any] = {"prefill": {"marker": "s", "mfc": "none"}, "decode": {"marker": "o"}, CACHED: {"marker": "x"}}
SELF_LABELS = {"alone_against_batched": "alone against in a batch", "prefill_against_decode": "prefill against decode"}


def _verdict(comparison: LogprobComparison) -> Verdict:
    """On the logprobs alone, whatever the sampler does."""
    return comparison.verdict_of(comparison.tokens["error"], comparison.ratio)


def _headline(comparisons: Sequence[LogprobComparison]) -> str:
    worst = min(comparisons, key=lambda each: (WORST_FIRST.index(_verdict(each)), -np.nan_to_num(each.ratio)))
    name, errors = style.named(worst.subject), worst.tokens["error"]
    if _verdict(worst) in HEALTHY:
        who = {1: name, 2: "both engines"}.get(len(comparisons), f"all {len(comparisons)} engines")
        limit = "rounding error or the stated tolerance" if any(c.tolerance for c in comparisons) else "rounding error"
        return f"The logprobs of {who} match Hugging Face's within {limit}"
    if not np.isfinite(errors).all():
        return f"Defect: {name} gives logprobs that are NaN or infinite"
    if worst.impossible.any():
        return f"Defect: {name} gives logprobs above 0"
    if worst.pattern:
        (found,) = pattern_in_words(worst.pattern, "text")
        return f"{_verdict(worst).capitalize()} in {name}. {found.rstrip('.')}"
    return (
        f"{_verdict(worst).capitalize()}: the logprobs of {name} differ from Hugging Face's by {size(errors.mean())} on"
        f" average, and {rounding_in(worst.precision)} explains about {size(worst.tokens['floor'].mean())}"
    )


def mark_passes(axes: Axes, tokens: pd.DataFrame, band: float, colour: str) -> None:
    means, floor = tokens.groupby(["pass", "position"])["error"].mean(), tokens.groupby("position")["floor"].mean()
    low, high = style.log_range([means.to_numpy(), floor.to_numpy(), np.array([band])], (1e-7, 1))
    axes.axhspan(low, band, color=style.BAND, label="allowed for the mean of all positions")
    axes.plot(floor, color=style.FAINT, linewidth=1, label="rounding error")
    for name, marks in MARKS.items():
        if name in means:
            shown = means[name].clip(low)
            axes.plot(shown, linestyle="", markersize=4.5, color=colour, label=name, clip_on=False, **marks)
    axes.set(yscale="log", ylim=(low, high))
    style.log_ticks(axes.yaxis, most=6)


@style.styled
def error_by_position(comparisons: Sequence[LogprobComparison]) -> Figure:
    """The mean error of the logprobs at each position, for prefill and decode apart."""
    if not comparisons:
        return style.notice(NOTHING)
    figure = style.Chart(_headline(comparisons), footer_of(comparisons, ROUNDING), 0.9 + 2.1 * len(comparisons))
    grid = figure.subplots(len(comparisons), 1, sharex=True, squeeze=False)[:, 0]
    looks = style.looks(comparison.spec for comparison in comparisons)
    for axes, comparison in zip(grid, comparisons):
        tokens, colour = comparison.tokens, looks[style.engine_name(comparison.spec)]["color"]
        band = comparison.tolerance or comparison.limits.rounding * tokens["floor"].mean()
        mark_passes(axes, tokens, band, colour)
        style.panel_title(
            axes, f"{style.named(comparison.subject)}: {_verdict(comparison)}, judged as {comparison.precision}"
        )
        axes.set_ylabel("mean logprob error")
    grid[-1].set_xlabel("position in the sequence")
    grid[-1].legend(*grid[0].get_legend_handles_labels(), loc="upper center", ncols=3, **style.below(grid[-1]))
    return figure


@style.styled
def self_agreement(comparisons: Sequence[LogprobComparison]) -> Figure:
    """How far an engine's logprobs for one token differ between its own passes."""
    if not comparisons:
        return style.notice(NOTHING)
    lines = [(c, SELF_LABELS[name], c.gaps(*passes)) for c in comparisons for name, passes in SELF_COMPARISONS.items()]
    lines = [line for line in lines if len(line[2])]
    if not lines:
        return style.notice(
            "No token was scored twice, so no engine can be compared with itself", footer_of(comparisons)
        )
    beyond = [line for line in lines if line[2].max() > line[0].tie_margin]
    owner, _, widest = max(beyond or lines, key=lambda line: line[2].max())
    title = "Each engine gives a token the same logprob in every pass"
    if widest.max():
        reach = "more than rounding explains" if beyond else "within rounding error"
        title = (
            f"{style.named(owner.subject)} gives one token logprobs up to {size(widest.max())} apart, which is {reach}"
        )
    if any(_verdict(comparison) not in HEALTHY for comparison in comparisons) and not beyond:
        title += ". The difference from Hugging Face lies elsewhere"
    figure = style.Chart(title, footer_of(comparisons, ROUNDING), 0.8 + 0.55 * len(lines))
    axes, looks, random = figure.subplots(), style.looks(c.spec for c in comparisons), np.random.default_rng(0)
    low, high = style.log_range([np.append(gaps, c.tie_margin) for c, _, gaps in lines], (1e-8, 1))
    for line, (comparison, _, gaps) in enumerate(lines):
        moved, look = gaps[gaps > 0], looks[style.engine_name(comparison.spec)]
        axes.barh(line, comparison.tie_margin, 0.9, color=style.BAND)
        axes.scatter(moved, line + random.uniform(-0.3, 0.3, len(moved)), 10, alpha=0.6, linewidths=0, **look)
        axes.text(
            1.01, line, f"{1 - len(moved) / len(gaps):.0%} same bits", transform=axes.get_yaxis_transform(), va="center"
        )
    axes.set_yticks(range(len(lines)), [f"{style.shortened(c.subject, 36)}\n{name}" for c, name, _ in lines])
    axes.set(xscale="log", xlim=(low, high), ylim=(len(lines) - 0.5, -0.5))
    axes.set_xlabel("gap between two logprobs of one token (grey: within rounding error)")
    style.log_ticks(axes.xaxis)
    return figure
