"""The figure of a search in stored vectors."""

from __future__ import annotations

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from numdrift.experiments.stored_index import IndexCheck
from numdrift.figures import style
from numdrift.figures.style import describe, public_model
from numdrift.outputs.measurement import WORST_FIRST
from numdrift.records.wording import count

ADVICE = {
    "keep": "Keep the index",
    "normalize": "Normalize the stored vectors",
    "re-index": "Re-index",
    "undecided": "Undecided from a sample",
}
INDEXES = {"old": "the old index", "mixed": "half old, half new"}


def _headline(check: IndexCheck) -> str:
    start = f"{ADVICE[check.advice]} ({style.named(check.subject)}): the new queries"
    if check.broken:
        lost = count(len(check.broken), "stored vector is", "stored vectors are")
        return f"Defect ({style.named(check.subject)}): {lost} NaN, infinite or zero"
    if not check.same_width:
        return f"{start} have another width than the stored vectors"
    old, mixed = (check.searches[name].overlap.share for name in INDEXES)
    return f"{start} find {old:.1%} of a fresh index's top {check.k} in the old one, and {mixed:.1%} in a mixed one"


@style.styled
def index_overlap(checks: Sequence[IndexCheck]) -> Figure:
    """How much of a fresh index's results each other index returns."""
    if not checks:
        return style.notice("No index was searched, so there is nothing to show")
    worst, shown = min(checks, key=lambda check: WORST_FIRST.index(check.verdict)), [c for c in checks if c.searches]
    parts = [
        public_model(worst.reference.model.source.name),
        *map(describe, checks),
        f"old index: {describe(worst.stored)}",
    ]
    sample = f"{len(worst.capture.inputs):,} of {count(worst.documents, 'document')} were embedded anew."
    footer = f"{' · '.join(dict.fromkeys(parts))}\nSearch is exact, by inner product. {sample}"
    if not shown:
        return style.notice(_headline(worst), footer)
    heights = [0.5 + 0.35 * len(check.table) + 0.6 * (len(shown) > 1) for check in shown]
    title = _headline(worst) if len(shown) == 1 else "How many of a fresh index's hits the stored vectors still give"
    figure = style.Chart(title, footer, sum(heights) + 0.5)
    grid = figure.subplots(len(shown), 1, sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    looks = style.looks(check.spec for check in shown)
    for axes, check in zip(grid, shown):
        table, colour = check.table, looks[style.engine_name(check.spec)]["color"]
        axes.axvspan(check.min_overlap, 1, color=style.BAND)
        for line, row in enumerate(table.itertuples()):
            axes.hlines(line, row.low, row.high, color=colour, linewidth=2)
            axes.plot(row.overlap, line, "o", color=colour, clip_on=False)
            changed = f"{row.best_hits_changed:,} of {row.queries:,} best hits change"
            axes.text(1.02, line, changed, transform=axes.get_yaxis_transform(), va="center", size=9)
        labels = [INDEXES[name.partition(",")[0]] + "".join(name.partition(",")[1:]) for name in table.index]
        axes.set_yticks(range(len(table)), labels)
        axes.set_ylim(len(table) - 0.5, -0.5)
        style.panel_title(axes, _headline(check) if len(shown) > 1 else "", 62)
    grid[-1].set_xlim(max(0, min(0.8, *(check.table["low"].min() - 0.05 for check in shown))), 1)
    grid[-1].xaxis.set_major_formatter(PercentFormatter(1))
    grid[-1].set_xlabel(f"share of a fresh index's top {worst.k} that is found (line: 95% interval; grey: enough)")
    return figure
