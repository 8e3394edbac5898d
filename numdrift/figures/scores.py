"""The figure of a comparison of scores: the scores themselves, and the ranks or labels that changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from numdrift.figures import style
from numdrift.figures.style import footer_of
from numdrift.figures.vectors import what_differs
from numdrift.measure.scores import by_query, changed_labels
from numdrift.outputs.measurement import WORST_FIRST
from numdrift.records.results import HEALTHY

MOST_QUERIES, MOST_LABELS = 12, 12


def _headline(comparison: Any) -> str:
    name, cost = style.named(comparison.spec.subject), comparison.cost.rstrip(".")
    if comparison.verdict in HEALTHY:
        return f"{name} matches {style.named(comparison.other)} within rounding error. {cost}".rstrip(". ")
    if comparison.is_pair and comparison.between.verdict in HEALTHY:
        return f"{comparison.verdict.capitalize()}: {name} {what_differs(comparison)}"
    return f"{comparison.verdict.capitalize()}: the scores of {name} {comparison.symptom}. {cost}".rstrip(". ")


def _values(axes: Axes, comparison: Any, colour: str) -> None:
    other = style.shortened(comparison.other, 30)
    got, expected, is_wrong = comparison.vectors, comparison.truth, comparison.failing
    axes.axline((expected.min(),) * 2, slope=1, color=style.FAINT, linewidth=0.8)
    for rows, look, label in ((~is_wrong, colour, "within rounding error"), (is_wrong, style.ALARM, "beyond it")):
        if rows.any():
            axes.scatter(expected[rows], got[rows], s=14, color=look, linewidths=0, alpha=0.8, label=label)
    axes.set(xlabel=f"score in {other}", ylabel="score in the engine")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0, handletextpad=0.1, columnspacing=0.6)


def _ranks(axes: Axes, comparison: Any) -> None:
    """A line for each document, from its expected rank to the engine's."""
    queries = by_query(comparison.given_texts) or [list(range(len(comparison.given_texts)))]
    ranks = [
        [np.argsort(np.argsort(-side[rows, 0], kind="stable")) + 1 for side in (comparison.truth, comparison.vectors)]
        for rows in queries
    ]
    shown = sorted(
        sorted(range(len(ranks)), key=lambda query: -np.abs(np.subtract(*ranks[query])).sum())[:MOST_QUERIES]
    )
    for place, query in enumerate(shown):
        for before, after in zip(*ranks[query]):
            look = {"color": style.BAND if before == after else style.ALARM, "zorder": 2 + (before != after)}
            axes.plot([place - 0.3, place + 0.3], [before, after], "o-", markersize=2.5, linewidth=1.2, **look)
    axes.set_xticks(range(len(shown)), [str(query) for query in shown])
    axes.set(xlabel="query (left: expected rank; right: the engine's; red: it changed)", ylabel="rank")
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.invert_yaxis()


def _labels(axes: Axes, comparison: Any) -> None:
    end = len(comparison.given_texts)
    changed = changed_labels(comparison.vectors[:end], comparison.truth[:end], comparison.metric.activation)
    expected, names = comparison.truth[:end].argmax(1), comparison.reference.model.labels
    shown = sorted(set(expected.tolist()), key=lambda label: -changed[expected == label].sum())[:MOST_LABELS]
    kept, lost = ([int((rows & (expected == label)).sum()) for label in shown] for rows in (~changed, changed))
    axes.barh(range(len(shown)), kept, color=style.BAND, label="same label")
    axes.barh(range(len(shown)), lost, left=kept, color=style.ALARM, label="another label")
    axes.set_yticks(range(len(shown)), [style.shortened(names[label], 18) for label in shown])
    axes.set_xlabel("inputs, by their expected label")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)


@style.styled
def score_changes(values: Sequence[Any]) -> Figure:
    """Each score against the expected one, and what that does to the ranks or labels."""
    comparisons = [getattr(value, "comparison", value) for value in values]
    if not (shown := [each for each in comparisons if each.same_width]):
        return style.notice(_headline(comparisons[0]) if values else "No engine could run, so there is nothing to show")
    worst = min(comparisons, key=lambda each: WORST_FIRST.index(each.verdict))
    remark = "The left side includes probe inputs, the right side does not." * any(c.capture.probes for c in shown)
    figure = style.Chart(_headline(worst), footer_of(comparisons, remark), 3.3 * len(shown))
    looks = style.looks(each.spec for each in shown)
    for (left, right), each in zip(figure.subplots(len(shown), 2, squeeze=False, width_ratios=[2, 3]), shown):
        colour = looks[style.engine_name(each.spec)]["color"]
        _values(left, each, colour)
        _ranks(right, each) if each.truth.shape[1] == 1 else _labels(right, each)
        style.panel_title(left, style.named(each.subject) if len(shown) > 1 else "", 40, pad=20)
    return figure
