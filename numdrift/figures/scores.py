"""The figure of a comparison of scores: the scores themselves, and the ranks or labels that changed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from numdrift.compare.measurement import Measurement
from numdrift.compare.vectors.comparison import Analysis
from numdrift.compare.vectors.scores import ScoreComparison
from numdrift.figures import style
from numdrift.figures.style import Chart, Engines, footer_of
from numdrift.figures.vectors import what_differs
from numdrift.measure.scores import by_query, changed_labels
from numdrift.records.results import HEALTHY
from numdrift.records.sentences import Public, Sentence, paragraph, say

MOST_QUERIES = 12
MOST_LABELS = 12


def _headline(comparison: ScoreComparison, engines: Engines) -> Sentence:
    verdict, name = style.opening(comparison.verdict), engines.name(comparison.spec)
    if comparison.verdict in HEALTHY:
        sides = engines.capitalized_name(comparison.spec), engines.other_side(comparison)
        return paragraph(say("{} matches {} within rounding error.", *sides), comparison.cost)
    if comparison.is_pair and comparison.between.verdict in HEALTHY:
        return say("{}: {} {}", verdict, name, what_differs(comparison, engines))
    return paragraph(say("{}: the scores of {} {}.", verdict, name, comparison.symptom), comparison.cost)


def _values(axes: Axes, comparison: ScoreComparison, engines: Engines) -> None:
    other, colour = style.shortened(engines.other_side(comparison), 30), engines.colour(comparison.spec)
    got, expected, is_wrong = comparison.vectors, comparison.truth, comparison.failing
    axes.axline((expected.min(),) * 2, slope=1, color=style.FAINT, linewidth=0.8)
    for rows, look, label in ((~is_wrong, colour, "within rounding error"), (is_wrong, style.ALARM, "beyond it")):
        if rows.any():
            axes.scatter(expected[rows], got[rows], s=14, color=look, linewidths=0, alpha=0.8, label=label)
    axes.set(xlabel=f"score in {other}", ylabel="score in the engine")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0, handletextpad=0.1, columnspacing=0.6)


def _ranks(axes: Axes, comparison: ScoreComparison) -> None:
    """A line for each document, from its expected rank to the engine's."""
    queries = by_query(comparison.given_texts) or [list(range(len(comparison.given_texts)))]
    ranks = [
        [np.argsort(np.argsort(-side[rows, 0], kind="stable")) + 1 for side in (comparison.truth, comparison.vectors)]
        for rows in queries
    ]
    movement = [np.abs(before - after).sum() for before, after in ranks]
    shown = sorted(sorted(range(len(ranks)), key=lambda query: -movement[query])[:MOST_QUERIES])
    for place, query in enumerate(shown):
        for before, after in zip(*ranks[query]):
            look = {"color": style.BAND if before == after else style.ALARM, "zorder": 2 + (before != after)}
            axes.plot([place - 0.3, place + 0.3], [before, after], "o-", markersize=2.5, linewidth=1.2, **look)
    axes.set_xticks(range(len(shown)), [str(query) for query in shown])
    axes.set(xlabel="query (left: expected rank; right: the engine's; red: it changed)", ylabel="rank")
    axes.locator_params("y", integer=True)
    axes.invert_yaxis()


def _labels(axes: Axes, comparison: ScoreComparison) -> None:
    end = len(comparison.given_texts)
    changed = changed_labels(comparison.vectors[:end], comparison.truth[:end], comparison.metric.activation)
    expected, names = comparison.truth[:end].argmax(1), comparison.reference.model.labels
    shown = sorted(set(expected.tolist()), key=lambda label: -changed[expected == label].sum())[:MOST_LABELS]
    kept, lost = ([int((rows & (expected == label)).sum()) for label in shown] for rows in (~changed, changed))
    axes.barh(range(len(shown)), kept, color=style.BAND, label="same label")
    axes.barh(range(len(shown)), lost, left=kept, color=style.ALARM, label="another label")
    axes.set_yticks(range(len(shown)), [style.shortened(Public(names[label]), 18) for label in shown])
    axes.set_xlabel("inputs, by their expected label")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)


@style.styled
def score_changes(results: Sequence[Measurement]) -> Chart | None:
    """Each score against the expected one, and what that does to the ranks or labels."""
    behind = [result.comparison if isinstance(result, Analysis) else result for result in results]
    comparisons = [each for each in behind if isinstance(each, ScoreComparison)]
    shown = [each for each in comparisons if each.same_width]
    if not shown:
        return None
    engines, worst = Engines(comparisons), max(comparisons, key=lambda each: style.severity(each.verdict))
    figure = Chart(_headline(worst, engines), footer_of(comparisons), 3.3 * len(shown))
    if any(each.capture.probes for each in shown):
        figure.add_remark(say("The left side includes probe inputs, the right side does not."))
    for (left, right), each in zip(figure.subplots(len(shown), 2, squeeze=False, width_ratios=[2, 3]), shown):
        _values(left, each, engines)
        if each.truth.shape[1] == 1:
            _ranks(right, each)
        else:
            _labels(right, each)
        if len(shown) > 1:
            style.panel_title(left, engines.name(each.spec), 40, pad=20)
    return figure
