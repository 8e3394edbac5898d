"""The figure of a bisection: what was tried, and what cured."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from numdrift.experiments.bisect.cures import SwitchBisection
from numdrift.experiments.bisect.releases import ReleaseBisection
from numdrift.experiments.bisect.trials import Trial
from numdrift.figures import style
from numdrift.figures.style import ROUNDING, footer_of
from numdrift.records.results import HEALTHY
from numdrift.records.wording import count, excerpt, listing

LOOKS: dict[str, dict[str, Any]] = {
    "rounding": {"color": "#009E73", "marker": "o"},
    "defect": {"color": style.ALARM, "marker": "s"},
    "inconclusive": {"color": "#E69F00", "marker": "D"},
    "not-run": {"color": style.FAINT, "marker": "x"},
}
FOR_SWITCHES = {"rounding": "cured", "defect": "not cured", "inconclusive": "unclear", "not-run": "could not run"}
FOR_RELEASES = {
    "rounding": "good",
    "defect": "bad",
    "inconclusive": "skipped: unclear",
    "not-run": "skipped: could not run",
}
SMALLEST = 0.1


def _kind(trial: Trial) -> str:
    return "rounding" if trial.verdict in HEALTHY else trial.verdict


def _headline(result: Any) -> str:
    name = style.named(result.subject)
    if isinstance(result, ReleaseBisection):
        if result.boundary:
            older, newer = result.boundary
            return f"{name}: the fault {'ends' if result.is_fix else 'starts'} between vLLM {older} and {newer}"
        return f"{name}: {'every' if result.fault else 'no'} release that was judged fails"
    if not result.fault:
        if result.set_aside and result.findings[0].verdict in HEALTHY:
            return f"{name} is correct, unlike {style.named(result.set_aside.against.spec.subject)}"
        how = "" if result.findings[0].verdict in HEALTHY else "clearly "
        return f"{name} does not {how}fail, so there is nothing to bisect"
    if not result.cure:
        return f"{name}: no change that was tried cures it"
    return f"Cured by {count(len(result.cure), 'change')}: {listing(result.cure)} ({name})"


def _errors(axes: Axes, result: Any, trials: dict[int, Trial], words: dict[str, str]) -> None:
    ratios, tolerance = np.array([trial.ratio for trial in trials.values()]), result.first.tolerance
    _, high = style.log_range([ratios, np.array([20.0])], (SMALLEST, 100))
    legend: dict[str, Any] = {}
    for place, trial in trials.items():
        height = np.clip(np.nan_to_num(trial.ratio, nan=SMALLEST), SMALLEST, high)
        axes.plot(place, height, markersize=7, clip_on=False, **LOOKS[_kind(trial)])
        legend[words[_kind(trial)]] = Line2D([], [], linestyle="", **LOOKS[_kind(trial)])
    if not (tolerance or getattr(result.first, "must_be_identical", False)):
        axes.axhspan(SMALLEST, result.first.limits.rounding, color=style.BAND)
        legend["within rounding error"] = Patch(color=style.BAND)
    axes.set(yscale="log", ylim=(SMALLEST, high), ylabel="error ÷\nrounding error")
    axes.legend(
        legend.values(),
        legend.keys(),
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=5,
        borderaxespad=0.4,
        columnspacing=1,
        handletextpad=0.3,
    )
    style.log_ticks(axes.yaxis, most=5)


def _switches(top: Axes, bottom: Axes, result: SwitchBisection) -> None:
    _errors(top, result, dict(enumerate(result.trials.values())), FOR_SWITCHES)
    for line, change in enumerate(result.changes):
        status = result.status(change)
        bottom.axhline(line, color=style.BAND, linewidth=0.8, zorder=0)
        for place, (changes, trial) in enumerate(result.trials.items()):
            if change in changes:
                bottom.plot(place, line, **LOOKS[_kind(trial)])
        look: dict[str, Any] = {"weight": "bold"} if "cure" in status else {"color": style.FAINT}
        bottom.text(1.01, line, status, transform=bottom.get_yaxis_transform(), va="center", size=9, **look)
    bottom.set_yticks(range(len(result.changes)), [excerpt(change.label, 44) for change in result.changes], size=9)
    bottom.set_xticks(range(len(result.trials)), ["as given", *map(str, range(1, len(result.trials)))])
    bottom.set(ylim=(len(result.changes) - 0.5, -0.5), xlim=(-0.5, len(result.trials) - 0.5))
    bottom.set_xlabel("trial (marks show the changes that it had)")
    top.set(xlim=bottom.get_xlim(), xticks=[])


def _releases(axes: Axes, result: ReleaseBisection) -> None:
    versions = result.versions
    _errors(axes, result, {versions.index(version): trial for version, trial in result.trials.items()}, FOR_RELEASES)
    if result.boundary:
        axes.axvline(sum(map(versions.index, result.boundary)) / 2, color=style.INK, linewidth=1)
    axes.set_xticks(range(len(versions)), versions, rotation=90, size=8)
    for label, version in zip(axes.get_xticklabels(), versions):
        label.set(**({"weight": "bold"} if version in result.trials else {"color": style.FAINT}))
    axes.set(xlim=(-0.7, len(versions) - 0.3), xlabel="release of vLLM (bold: tried)")


@style.styled
def bisection(results: Sequence[Any]) -> Figure:
    """Each trial's error, and its changes or its release."""
    if not results:
        return style.notice("No engine could run, so there is nothing to show")
    shown = [result for result in results if isinstance(result, ReleaseBisection) or result.changes]
    if not shown:
        return style.notice(_headline(results[0]), footer_of([result.first for result in results]))
    heights = [[3.4] if isinstance(r, ReleaseBisection) else [1.9, 0.6 + 0.25 * len(r.changes)] for r in shown]
    remarks = [sentence for result in shown for sentence in result.about_the_fault()]
    footer = footer_of([result.first for result in shown], ROUNDING, *remarks)
    ratios = [height for own in heights for height in own]
    figure = style.Chart(_headline(shown[0]), footer, sum(ratios))
    grid = iter(figure.subplots(len(ratios), 1, squeeze=False, height_ratios=ratios)[:, 0])
    for result in shown:
        top = next(grid)
        _releases(top, result) if isinstance(result, ReleaseBisection) else _switches(top, next(grid), result)
        style.panel_title(top, _headline(result) if len(shown) > 1 else "", 60, pad=22)
    return figure
