"""Figures of logprobs: of a generator against the reference, of two generators, and of saved rollouts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from numdrift.compare.logprobs.against import LogprobGap
from numdrift.compare.logprobs.comparison import LogprobComparison
from numdrift.compare.logprobs.passes import CACHED, SELF_COMPARISONS
from numdrift.compare.logprobs.tokens import pattern_in_words
from numdrift.compare.measurement import Measurement
from numdrift.compare.rollouts.comparison import RolloutComparison
from numdrift.compare.setup import rounding_in
from numdrift.figures import style
from numdrift.figures.style import ROUNDING, Chart, Engines, Look, footer_of
from numdrift.records.results import HEALTHY
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, listing, size
from numdrift.tables import each_engine

MARKS: dict[str, Look] = {
    "prefill": {"marker": "s", "mfc": "none", "linestyle": ""},
    "decode": {"marker": "o", "linestyle": ""},
    CACHED: {"marker": "x", "linestyle": ""},
    "measured": {"marker": "o", "linewidth": 1},
}
SIDE_COLOURS = {"sampler": "#0072B2", "trainer": "#E69F00"}
SELF_LABELS = {"alone_against_batched": "alone against batched", "prefill_against_decode": "prefill against decode"}
AXIS_LABELS = {
    "position": "position in the sequence, prompt included",
    "probability": "the token's probability by the reference",
}
FEWEST_TOKENS = 3  # in a bin that is drawn, if any has so many


@dataclass(frozen=True)
class ErrorPanel:
    """Mean errors of logprobs along an axis, which is the index of each series."""

    title: Sentence
    colour: str
    errors: dict[str, pd.Series]  # by their key in MARKS
    floor: pd.Series
    allowed: pd.Series
    allowed_label: str

    @property
    def values(self) -> list[np.ndarray]:
        return [series.to_numpy() for series in (*self.errors.values(), self.floor, self.allowed)]


def _draw(title: Sentence, footer: list[Sentence], groups: list[list[ErrorPanel]], axis: str) -> Chart:
    """The panels one below the other. Those of a group share their scale."""
    panels = sum(map(len, groups))
    figure = Chart(title, footer, 1.1 + 2.0 * panels)
    grid = figure.stacked_axes([1] * panels, sharex=True)
    unused = iter(grid)
    for group in groups:
        low, high = style.log_range([values for panel in group for values in panel.values], (1e-7, 1))
        for panel in group:
            _draw_panel(next(unused), panel, low, high)
    legend: dict[str, Artist] = {}
    for axes in grid:
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles))
    grid[-1].set_xlabel(AXIS_LABELS[axis])
    grid[-1].legend(list(legend.values()), list(legend), ncols=3, **style.below(grid[-1]))
    return figure


def _draw_panel(axes: Axes, panel: ErrorPanel, low: float, high: float) -> None:
    axes.fill_between(panel.allowed.index, low, panel.allowed.clip(low), color=style.BAND, label=panel.allowed_label)
    axes.plot(panel.floor.clip(low), color=style.FAINT, linewidth=1, label="rounding error")
    for name, errors in panel.errors.items():
        axes.plot(errors.clip(low), markersize=4.5, color=panel.colour, label=name, clip_on=False, **MARKS[name])
    axes.set(yscale="log", ylim=(low, high), ylabel="mean difference\nin logprob")
    style.log_ticks(axes.yaxis, most=6)
    style.panel_title(axes, panel.title)


# Generators


def _panel_of(comparison: LogprobComparison | LogprobGap, engines: Engines) -> ErrorPanel:
    tokens = comparison.tokens
    means = tokens.groupby(["pass", "position"])["error"].mean()
    floor = tokens.groupby("position")["floor"].mean()
    allowed = comparison.tolerance or comparison.smallest_visible_error
    title = say(
        "{name} against {other}: {verdict}, judged as {precision}",
        name=engines.name(comparison.spec),
        other=engines.other_side(comparison),
        verdict=Public(comparison.gap_verdict),
        precision=Public(comparison.precision),
    )
    return ErrorPanel(
        title,
        engines.colour(comparison.spec),
        errors={name: means[name] for name in MARKS if name in means},
        floor=floor,
        allowed=pd.Series(allowed, floor.index),
        allowed_label="allowed for the mean of all positions",
    )


def _about_engines(comparisons: Sequence[LogprobComparison], engines: Engines) -> Sentence:
    worst = max(comparisons, key=lambda each: style.severity(each.gap_verdict, each.ratio))
    verdict, name = style.opening(worst.gap_verdict), engines.name(worst.spec)
    if worst.gap_verdict in HEALTHY:
        who = {1: name, 2: say("both engines")}.get(len(comparisons), say("all {} engines", len(comparisons)))
        return say("The logprobs of {} match Hugging Face's within {}", who, style.limit_of(comparisons))
    if worst.not_finite:
        return say("Defect: {} gives logprobs that are NaN or infinite", name)
    if worst.impossible:
        return say("Defect: {} gives logprobs above 0", name)
    if worst.pattern:
        return say("{} in {}. {}", verdict, name, pattern_in_words(worst.pattern, "text"))
    return say(
        "{verdict}: the logprobs of {name} differ from Hugging Face's by {error} on average, and {rounding}",
        verdict=verdict,
        name=name,
        error=size(worst.mean_error),
        rounding=_what_rounding_explains(worst),
    )


def _about_pairs(pairs: Sequence[LogprobGap], engines: Engines) -> Sentence:
    worst = max(pairs, key=lambda pair: style.severity(pair.gap_verdict))
    both = say("{} and {}", engines.name(worst.spec), engines.other_side(worst))
    if worst.gap_verdict in HEALTHY:
        how = say("bit for bit") if worst.gap_verdict == "identical" else say("within {}", style.limit_of([worst]))
        title = say("The logprobs of {} agree {}", both, how)
        if any(side.findings[0].verdict == "defect" for side in worst.judged):
            title += say(", but not with Hugging Face")
        return title
    if worst.not_finite:
        return say("Defect: of {}, one gives logprobs that are NaN or infinite", both)
    return say(
        "{verdict}: the logprobs of {both} are {gap} apart on average, and {expected}",
        verdict=style.opening(worst.gap_verdict),
        both=both,
        gap=size(worst.mean_error),
        expected=say("the same bits were expected") if worst.must_be_identical else _what_rounding_explains(worst),
    )


def _what_rounding_explains(comparison: LogprobComparison | LogprobGap) -> Sentence:
    return say("{} explains about {}", rounding_in(comparison.precision), size(comparison.typical_floor))


@style.styled
def error_by_position(results: Sequence[Measurement]) -> Chart | None:
    """The mean error of the logprobs at each position: of generators by pass, or of rollouts by side."""
    comparisons = each_engine(results, LogprobComparison)
    if not comparisons:
        return gap_by_position(results)
    engines = Engines(comparisons)
    groups = [[_panel_of(comparison, engines)] for comparison in comparisons]
    return _draw(_about_engines(comparisons, engines), footer_of(comparisons, ROUNDING), groups, "position")


@style.styled
def logprob_gaps(results: Sequence[Measurement]) -> Chart | None:
    """The mean gap between two engines' logprobs at each position."""
    pairs = [result for result in results if isinstance(result, LogprobGap)]
    if not pairs:
        return None
    engines = Engines(pairs)
    footer = footer_of(pairs, ROUNDING, say("Gaps of 0 lie on the lower edge."))
    return _draw(_about_pairs(pairs, engines), footer, [[_panel_of(pair, engines)] for pair in pairs], "position")


@style.styled
def self_agreement(results: Sequence[Measurement]) -> Chart | None:
    """How far an engine's logprobs for one token differ between its own passes."""
    comparisons = each_engine(results, LogprobComparison)
    lines = []
    for comparison in comparisons:
        for name, passes in SELF_COMPARISONS.items():
            if len(gaps := comparison.gaps(*passes)):
                lines.append((comparison, SELF_LABELS[name], gaps))
    if not lines:
        return None
    engines = Engines(comparisons)
    title = _about_passes([(comparison, gaps.max()) for comparison, _, gaps in lines], engines)
    figure = Chart(title, footer_of(comparisons, ROUNDING), 0.8 + 0.55 * len(lines))
    axes, random = figure.subplots(), np.random.default_rng(0)
    low, high = style.log_range([np.append(gaps, owner.tie_margin) for owner, _, gaps in lines], (1e-8, 1))
    for line, (comparison, _, gaps) in enumerate(lines):
        moved = gaps[gaps > 0]
        jitter = random.uniform(-0.3, 0.3, len(moved))
        axes.barh(line, comparison.tie_margin, 0.9, color=style.BAND)
        axes.scatter(moved, line + jitter, 10, alpha=0.6, linewidths=0, **engines.look(comparison.spec))
        if not len(moved):
            axes.text(0.01, line, "no gap at all", transform=axes.get_yaxis_transform(), va="center")
        same = f"{1 - len(moved) / len(gaps):.0%} same bits"
        axes.text(1.01, line, same, transform=axes.get_yaxis_transform(), va="center")
    labels = [f"{style.shortened(engines.name(owner.spec), 36)}\n{passes}" for owner, passes, _ in lines]
    axes.set_yticks(range(len(lines)), labels)
    axes.set(xscale="log", xlim=(low, high), ylim=(len(lines) - 0.5, -0.5))
    axes.set_xlabel("gap between two logprobs of one token (grey: within rounding error)")
    style.log_ticks(axes.xaxis)
    return figure


def _about_passes(widest_gaps: list[tuple[LogprobComparison, float]], engines: Engines) -> Sentence:
    beyond = [(owner, gap) for owner, gap in widest_gaps if gap > owner.tie_margin]
    owner, widest = max(beyond or widest_gaps, key=lambda entry: entry[1])
    title = say("Each engine gives a token the same logprob in every pass")
    if widest:
        name = engines.capitalized_name(owner.spec)
        reach = say("more than rounding explains") if beyond else say("within rounding error")
        title = say("{} gives one token logprobs up to {} apart, which is {}", name, size(widest), reach)
    if not beyond and any(comparison.gap_verdict not in HEALTHY for comparison, _ in widest_gaps):
        title += say(". The difference from Hugging Face lies elsewhere")
    return title


# Rollouts


def _binned_panel(title: Sentence, colour: str, bins: pd.DataFrame, limit: float) -> ErrorPanel:
    bins = bins[bins["tokens"] >= min(FEWEST_TOKENS, bins["tokens"].max())]
    floor = bins["floor"]
    return ErrorPanel(title, colour, {"measured": bins["error"]}, floor, limit * floor, "within rounding error")


def _panels_of_rollouts(comparison: RolloutComparison, axis: str, prefix: Sentence) -> list[ErrorPanel]:
    """Each side against the reference, and the two against each other."""
    panels = []
    for name, side in comparison.sides.items():
        title = paragraph(prefix, say("{} against the reference: {}", Public(name), Public(side.verdict)))
        panels.append(_binned_panel(title, SIDE_COLOURS[name], side.sums.bins.by(axis), side.limits.rounding))
    if len(panels) > 1:
        title = paragraph(prefix, say("sampler against trainer"))
        limit = min(side.limits.rounding for side in comparison.sides.values())
        panels.append(_binned_panel(title, style.INK, comparison.gap.bins.by(axis), limit))
    return panels


def _about_rollouts(comparison: RolloutComparison) -> Sentence:
    """Where a pattern decides the verdict, the mean gap would not show why."""
    patterns = [comparison.sides[name].pattern for name in comparison.wrong_sides]
    if len(patterns) == 1 and patterns[0]:
        return say("{}. {}", comparison.outcome, pattern_in_words(patterns[0], "rollout"))
    return comparison.gap_in_words


def _what_was_judged(comparison: RolloutComparison, name: Sentence) -> Sentence:
    return say(
        "{name}: {tokens} in {rollouts}, judged as {dtypes}.",
        name=name,
        tokens=count(comparison.rollouts.tokens, "token"),
        rollouts=count(comparison.rollouts.count, "rollout"),
        dtypes=listing(list(dict.fromkeys(Public(side.precision) for side in comparison.sides.values()))),
    )


def _rollouts_along(results: Sequence[Measurement], axis: str) -> Chart | None:
    comparisons = [each for each in each_engine(results, RolloutComparison) if each.gap.measured.tokens]
    if not comparisons:
        return None
    engines, worst = Engines(comparisons), max(comparisons, key=lambda each: style.severity(each.verdict))
    title = _about_rollouts(worst)
    if len(comparisons) > 1 or "label" in worst.spec.options:
        title = say("{}. {}", engines.capitalized_name(worst.spec), title)
    footer = footer_of(comparisons, ROUNDING, say("Single points of few tokens may lie above the grey."))
    groups = []
    for comparison in comparisons:
        name = engines.name(comparison.spec)
        groups.append(_panels_of_rollouts(comparison, axis, say("{},", name) if len(comparisons) > 1 else say("")))
        footer.append(_what_was_judged(comparison, name))
    figure = _draw(title, footer, groups, axis)
    _scale_bins(figure.axes[-1], np.concatenate([group[0].floor.index for group in groups]), axis)
    return figure


def _scale_bins(axes: Axes, bins: np.ndarray, axis: str) -> None:
    if axis == "probability":
        axes.set_xscale("log")
        style.log_ticks(axes.xaxis)
    elif bins.max() > 4 * bins.min():  # enough powers of two for ticks
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(style.power_label)
    else:
        axes.locator_params("x", integer=True)


@style.styled
def gap_by_position(results: Sequence[Measurement]) -> Chart | None:
    """The gap between sampler and trainer, and each one's error, by a token's position."""
    return _rollouts_along(results, "position")


@style.styled
def gap_by_probability(results: Sequence[Measurement]) -> Chart | None:
    """The same by a token's probability. Rounding moves unlikely tokens' logprobs most."""
    return _rollouts_along(results, "probability")
