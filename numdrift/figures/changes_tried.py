"""The figure of a search for the cause of wrong logprobs."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from numdrift.causes.config import are_related
from numdrift.causes.generators.proof import Diagnosis
from numdrift.figures import style
from numdrift.figures.causes import Line, hypothesis_panel
from numdrift.figures.style import ROUNDING, footer_of
from numdrift.records.wording import count, listing

SHOWN = 8


def _headline(subject: str, search: Diagnosis) -> str:
    name, place = style.named(subject), f" at {search.stage}" if search.stage else ""
    changes = listing([item.label for item in search.hypothesis])
    if search.confirmed:
        return f"{name}: its logprobs are reproduced by the model with this change{place}: {changes}"
    title = f"{name}: suspected, but not confirmed: {changes}" if changes else f"{name}: no cause is confirmed"
    if place:
        title += f". The error is created{place}"
    return f"{title}. The search ended early" if search.stopped else title


def _lines(search: Diagnosis) -> list[Line]:
    unedited = search.unedited / search.floor
    lines = [
        Line("The reference as it is", unedited, "plain", "matches" if unedited <= search.limit else "does not match")
    ]
    others = [trial for trial in search.trials if not any(are_related(trial.edit, item) for item in search.hypothesis)]
    others.sort(key=lambda trial: trial.misfit)
    if search.hypothesis:
        evidence = "confirmed" if search.confirmed else "suspected"
        label = " + ".join(item.label for item in search.hypothesis)
        lines.append(Line(f"With: {textwrap.shorten(label, 60)}", search.left, evidence, evidence))
    if others:
        lines.append(Line(f"The closest of {count(len(others), 'other change')}:"))
    for trial in others[:SHOWN]:
        ratio = trial.misfit / search.floor
        remark = "comes close too" if ratio <= search.limit else "not it"
        lines.append(Line(textwrap.shorten(trial.edit.label, 50, placeholder="…"), ratio, "", remark))
    return lines


@style.styled
def changes_tried(values: Sequence[Any]) -> Figure:
    """How far the engine is from the reference with each change put in. A line that ends in the grey matches."""
    searches = {subject: search for value in values for subject, search in value.searches.items()}
    if not searches:
        return style.notice("No logprobs needed a search for a cause", footer_of(values))
    searches = {subject: search for subject, search in searches.items() if search.trials or not search.stopped}
    if not searches:
        return style.notice("The search for a cause ended before it had tried any change", footer_of(values))
    panels = [_lines(search) for search in searches.values()]
    remark = "The bold change is measured on all searched sequences, and the others on the few that chose it."
    height = sum(0.25 * len(lines) + (0.9 if len(panels) == 1 else 1.6) for lines in panels) + 0.3
    figure = style.Chart(_headline(*next(iter(searches.items()))), footer_of(values, ROUNDING, remark), height)
    grid = figure.subplots(len(panels), 1, squeeze=False, height_ratios=[len(lines) for lines in panels])[:, 0]
    for axes, (subject, search), lines in zip(grid, searches.items(), panels):
        hypothesis_panel(axes, lines, search.precision, search.limit)
        if len(panels) > 1:
            style.panel_title(axes, _headline(subject, search), 54, size=9.5)
    return figure
