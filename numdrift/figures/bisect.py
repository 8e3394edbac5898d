"""The figure of a bisection: what was tried, and what cured."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from numdrift.experiments.bisect.cures import SwitchBisection
from numdrift.experiments.bisect.releases import ReleaseBisection
from numdrift.experiments.bisect.result import Bisection
from numdrift.experiments.bisect.trials import EngineTrial
from numdrift.figures import style
from numdrift.figures.style import ROUNDING, SMALLEST_RATIO, Chart, Engines, Look, footer_of
from numdrift.records.results import HEALTHY
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import count, excerpt, listing

LOOKS: dict[str, Look] = {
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


def _kind(trial: EngineTrial) -> str:
    return "rounding" if trial.verdict in HEALTHY else trial.verdict


def _headline(result: SwitchBisection | ReleaseBisection, engines: Engines) -> Sentence:
    name = engines.capitalized_name(result.spec)
    if isinstance(result, SwitchBisection):
        if not result.cure:
            return say("{}: no change that was tried cures it", name)
        cure = [change.label for change in result.cure]
        return say("{} is cured by {}: {}", name, count(len(cure), "change"), listing(cure))
    if result.boundary:
        older, newer = map(Public, result.boundary)
        turn = say("ends") if result.is_fix else say("starts")
        return say("{}: the fault {} between vLLM {} and {}", name, turn, older, newer)
    return say("{}: {} release that was judged fails", name, say("every") if result.fault else say("no"))


def _errors(axes: Axes, result: Bisection, trials: dict[int, EngineTrial], words: dict[str, str]) -> None:
    ratios, tolerance = np.array([trial.ratio for trial in trials.values()]), result.first.tolerance
    high = style.top_ratio([ratios], 20)
    legend: dict[str, Artist] = {}
    for place, trial in trials.items():
        height = np.clip(np.nan_to_num(trial.ratio, nan=SMALLEST_RATIO), SMALLEST_RATIO, high)
        axes.plot(place, height, markersize=7, clip_on=False, **LOOKS[_kind(trial)])
        legend[words[_kind(trial)]] = Line2D([], [], linestyle="", **LOOKS[_kind(trial)])
    if not (tolerance or getattr(result.first, "must_be_identical", False)):
        axes.axhspan(SMALLEST_RATIO, result.first.limits.rounding, color=style.BAND)
        legend["within rounding error"] = Patch(color=style.BAND)
    axes.set(yscale="log", ylim=(SMALLEST_RATIO, high), ylabel="error ÷\nrounding error")
    axes.legend(
        list(legend.values()),
        list(legend),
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
        look: Look = {"weight": "bold"} if any(change in cure for cure in result.cures) else {"color": style.FAINT}
        bottom.text(1.01, line, status, transform=bottom.get_yaxis_transform(), va="center", size=9, **look)
    bottom.set_yticks(
        range(len(result.changes)), [excerpt(change.label.public(), 44) for change in result.changes], size=9
    )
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
def bisection(results: Sequence[SwitchBisection | ReleaseBisection]) -> Chart | None:
    """Each trial's error, and its changes or its release."""
    shown = [result for result in results if isinstance(result, ReleaseBisection) or result.changes]
    if not shown:
        return None
    heights = []
    for result in shown:
        heights += [3.4] if isinstance(result, ReleaseBisection) else [1.9, 0.6 + 0.25 * len(result.changes)]
    engines = Engines(shown)
    remarks = [sentence for result in shown for sentence in result.about_the_fault()]
    footer = footer_of([result.first for result in shown], ROUNDING, *remarks)
    figure = Chart(_headline(shown[0], engines), footer, sum(heights))
    grid = iter(figure.stacked_axes(heights))
    for result in shown:
        top = next(grid)
        if isinstance(result, ReleaseBisection):
            _releases(top, result)
        else:
            _switches(top, next(grid), result)
        if len(shown) > 1:
            style.panel_title(top, _headline(result, engines), 60, pad=22)
    return figure
