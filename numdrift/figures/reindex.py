"""The figure of a search in stored vectors."""

from __future__ import annotations

from collections.abc import Sequence

from matplotlib.ticker import PercentFormatter

from numdrift.experiments.stored_index import IndexCheck
from numdrift.figures import style
from numdrift.figures.style import Chart, Engines, describe
from numdrift.records.public_names import public_model
from numdrift.records.sentences import Sentence, say
from numdrift.records.wording import count

ADVICE = {
    "keep": say("Keep the index"),
    "normalize": say("Normalize the stored vectors"),
    "re-index": say("Re-index"),
    "undecided": say("Undecided from a sample"),
}
INDEXES = {"old": "the old index", "mixed": "half old, half new"}


def _headline(check: IndexCheck, engines: Engines) -> Sentence:
    name = engines.name(check.spec)
    if check.broken:
        lost = count(len(check.broken), "stored vector is", "stored vectors are")
        return say("Defect with {}: {} NaN, infinite or zero", name, lost)
    return say(
        "{advice}: the queries of {name} find {old:.1%} of a fresh index's top {k} in the old one, and {mixed:.1%} in a"
        " mixed one",
        advice=ADVICE[check.advice],
        name=name,
        old=check.searches["old"].overlap.share,
        k=check.k,
        mixed=check.searches["mixed"].overlap.share,
    )


def _label(index: str) -> str:
    """A name may go on after a comma, to say what was done to that index."""
    name, comma, treatment = index.partition(",")
    return INDEXES[name] + comma + treatment


@style.styled
def index_overlap(checks: Sequence[IndexCheck]) -> Chart | None:
    """How much of a fresh index's results each other index returns."""
    shown = [check for check in checks if check.searches]
    if not shown:
        return None
    engines, worst = Engines(shown), max(shown, key=lambda check: style.severity(check.verdict))
    model, old = public_model(worst.reference.model.source.name), say("old index: {}", describe(worst.stored))
    method = say(
        "Search is exact, by inner product. {:,} of {} were embedded anew.",
        len(worst.capture.inputs),
        count(worst.documents, "document"),
    )
    footer = [style.in_one_line([model, *map(describe, shown), old]), method]
    title, room_for_titles = _headline(worst, engines), 0.0
    if len(shown) > 1:
        title, room_for_titles = say("How many of a fresh index's hits the stored vectors still give"), 0.6
    heights = [0.5 + 0.35 * len(check.table) + room_for_titles for check in shown]
    figure = Chart(title, footer, sum(heights) + 0.5)
    grid = figure.stacked_axes(heights, sharex=True)
    for axes, check in zip(grid, shown):
        table, colour = check.table, engines.colour(check.spec)
        axes.axvspan(check.min_overlap, 1, color=style.BAND)
        for line, row in enumerate(table.itertuples()):
            axes.hlines(line, row.low, row.high, color=colour, linewidth=2)
            axes.plot(row.overlap, line, "o", color=colour, clip_on=False)
            changed = f"{row.best_hits_changed:,} of {row.queries:,} best hits change"
            axes.text(1.02, line, changed, transform=axes.get_yaxis_transform(), va="center", size=9)
        axes.set_yticks(range(len(table)), [_label(index) for index in table.index])
        axes.set_ylim(len(table) - 0.5, -0.5)
        if len(shown) > 1:
            style.panel_title(axes, _headline(check, engines), 62)
    grid[-1].set_xlim(max(0, min(0.8, *(check.table["low"].min() - 0.05 for check in shown))), 1)
    grid[-1].xaxis.set_major_formatter(PercentFormatter(1))
    grid[-1].set_xlabel(f"share of a fresh index's top {worst.k} that is found (line: 95% interval; grey: enough)")
    return figure
