"""Figures of one engine against another: their logprobs by position, and their activations by stage."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from numdrift.experiments.trace_pair import TracePair
from numdrift.figures import style
from numdrift.figures.layer_trace import label_layers
from numdrift.figures.logprobs import mark_passes
from numdrift.figures.style import ROUNDING, footer_of
from numdrift.outputs.measurement import WORST_FIRST, Measurement
from numdrift.outputs.pairs.logprobs import LogprobPair
from numdrift.outputs.setup import rounding_in
from numdrift.records.results import HEALTHY, Verdict
from numdrift.records.wording import size


def _names(pair: Measurement) -> str:
    return f"{style.named(pair.spec.subject)} and {style.named(pair.against.spec.subject)}"


def _but(verdict: Verdict) -> str:
    return ", but not with Hugging Face" if verdict == "defect" else ""


def _about_logprobs(pair: LogprobPair) -> str:
    verdict, errors = pair.logprobs_verdict, pair.tokens["error"]
    if verdict in HEALTHY:
        limit = "the stated tolerance" if pair.tolerance else "rounding error"
        how = "bit for bit" if verdict == "identical" else f"within {limit}"
        own = min((side.findings[0].verdict for side in pair.judged), key=WORST_FIRST.index, default=verdict)
        return f"The logprobs of {_names(pair)} agree {how}{_but(own)}"
    if not np.isfinite(errors).all():
        return f"Defect: of {_names(pair)}, one gives logprobs that are NaN or infinite"
    rounding = f"{rounding_in(pair.precision)} explains about {size(pair.tokens['floor'].mean())}"
    expected = "the same bits were expected" if pair.must_be_identical else rounding
    gap = f"are {size(errors.mean())} apart on average"
    return f"{verdict.capitalize()}: the logprobs of {_names(pair)} {gap}, and {expected}"


@style.styled
def logprob_gaps(pairs: Sequence[LogprobPair]) -> Figure:
    """The mean gap between two engines' logprobs at each position. Gaps of 0 lie on the lower edge."""
    worst = min(pairs, key=lambda pair: WORST_FIRST.index(pair.logprobs_verdict))
    footer = footer_of(pairs, ROUNDING, "Gaps of 0 lie on the lower edge.")
    figure = style.Chart(_about_logprobs(worst), footer, 1.1 + 2.3 * len(pairs))
    grid = figure.subplots(len(pairs), 1, sharex=True, squeeze=False)[:, 0]
    looks = style.looks(pair.spec for pair in pairs)
    for axes, pair in zip(grid, pairs):
        band = pair.tolerance or pair.limits.rounding * pair.tokens["floor"].mean()
        mark_passes(axes, pair.tokens, band, looks[style.engine_name(pair.spec)]["color"])
        axes.set_ylabel("mean gap in logprob")
        style.panel_title(axes, _about_logprobs(pair) if len(pairs) > 1 else "")
    grid[-1].set_xlabel("position in the sequence")
    grid[-1].legend(*grid[0].get_legend_handles_labels(), loc="upper center", ncols=3, **style.below(grid[-1]))
    return figure


def _about_stages(pair: TracePair) -> str:
    gap = pair.findings[0]
    if where := gap.where:
        return f"{_names(pair)} part at {where if pair.parting is not None else f'the {where}'}"
    if gap.verdict not in HEALTHY:
        return f"The outputs of {_names(pair)} differ, but no stage stands out"
    how = "bit for bit" if gap.verdict == "identical" else "within rounding error"
    return f"{_names(pair)} agree {how} at all {len(pair.table)} stages{_but(pair.verdict)}"


@style.styled
def stage_gaps(pairs: Sequence[TracePair]) -> Figure:
    """How far two engines' activations are apart after each stage."""
    worst = min(pairs, key=lambda pair: WORST_FIRST.index(pair.verdict))
    if not (pairs := [pair for pair in pairs if len(pair.table)]):
        return style.notice(_about_stages(worst) if worst.findings[0].where else "No stage could be compared")
    footer = footer_of(pairs, ROUNDING, "Gaps are estimated from random projections. Gaps of 0 lie on the lower edge.")
    figure = style.Chart(_about_stages(worst), footer, 3.2 * len(pairs))
    looks = style.looks(pair.spec for pair in pairs)
    for axes, pair in zip(figure.subplots(len(pairs), 1, squeeze=False)[:, 0], pairs):
        table, colour = pair.table, looks[style.engine_name(pair.spec)]["color"]
        depth, band = np.arange(len(table)), pair.limits.rounding * table["floor"].to_numpy()
        low, high = style.log_range([table["gap"].to_numpy(), band, band / 20], (1e-8, 1))
        gaps = table["gap"].clip(low, high)
        axes.fill_between(depth, low, band, step="mid", color=style.BAND, label="within rounding error")
        axes.plot(depth, gaps, "o", markersize=4, color=colour, clip_on=False, label="mean over the tokens")
        if pair.parting is not None:
            at = table["stage"].tolist().index(pair.parting["stage"])
            axes.plot(at, gaps[at], "o", markersize=12, fillstyle="none", color=style.ALARM, clip_on=False)
        axes.set(yscale="log", ylim=(low, high), ylabel="relative gap between\nthe two sides' activations")
        axes.set_xlabel("stages in running order, by layer")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
        style.panel_title(axes, _about_stages(pair) if len(pairs) > 1 else "", 80, pad=20)
        label_layers(axes, table["stage"].tolist())
    return figure
