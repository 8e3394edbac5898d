"""Figures of a search for causes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from numdrift.figures import style
from numdrift.figures.style import ROUNDING, footer_of
from numdrift.figures.vectors import what_differs
from numdrift.outputs.embeddings.diagnosis import Diagnosis
from numdrift.records.results import HEALTHY
from numdrift.records.wording import count, listing

LOOKS = {
    "confirmed": ("#D55E00", "o"),
    "suspected": ("#E69F00", "D"),
    "plain": (style.INK, "s"),
    "": (style.FAINT, "|"),
}
SMALLEST = 0.1


class Line(NamedTuple):
    label: str
    ratio: float = np.nan  # NaN for a heading
    look: str = ""
    remark: str = ""


def hypothesis_panel(axes: Axes, lines: list[Line], precision: str, limit: float) -> None:
    """`limit` is the largest ratio that is a match."""
    _, high = style.log_range([np.array([line.ratio for line in lines] + [50.0])], (SMALLEST, 100))
    axes.axvspan(SMALLEST, limit, color=style.BAND)
    for place, line in enumerate(lines):
        (colour, marker), shown = LOOKS[line.look], np.clip(line.ratio, SMALLEST, high)
        axes.hlines(place, SMALLEST, shown, color=colour, linewidth=2 if line.look else 0.7)
        axes.plot(shown, place, marker, color=colour, clip_on=False)
        shade, weight = (style.INK, "bold") if line.look else (style.FAINT, "normal")
        axes.text(
            1.03,
            place,
            line.remark,
            transform=axes.get_yaxis_transform(),
            va="center",
            size=9,
            color=shade,
            weight=weight,
        )
    axes.set_yticks(range(len(lines)), [line.label for line in lines], size=9)
    axes.tick_params(axis="y", length=0)
    for label, line in zip(axes.get_yticklabels(), lines):
        is_heading = not line.remark
        label.set(
            fontweight="bold" if line.look or is_heading else "normal",
            color=style.INK if line.look or is_heading else style.FAINT,
        )
    axes.set(xscale="log", xlim=(SMALLEST, high), ylim=(len(lines) - 0.4, -0.6))
    axes.set_xlabel(f"distance from the engine ÷ {precision} rounding error\n(grey: a match)")
    style.log_ticks(axes.xaxis, most=6)


NOTHING = "No engine was diagnosed, so there is nothing to show"
NOT_REPLAYED = ("state", "overflow", "kernel-choice")  # causes that are shown by other evidence


def headline(diagnosis: Diagnosis) -> str:
    finding, name = diagnosis.findings[0], style.named(diagnosis.subject)
    if finding.verdict in HEALTHY:
        limit = "the stated tolerance" if diagnosis.comparison.tolerance else "rounding error"
        ruled_out = (
            f". {count(len(diagnosis.ruled_out), 'known bug is', 'known bugs are')} ruled out"
            if diagnosis.ruled_out
            else ""
        )
        return f"No defect: {name} matches Hugging Face within {limit}{ruled_out}"
    confirmed = [cause.id for cause in finding.causes if cause.evidence == "confirmed"]
    if confirmed:
        causes = f"Confirmed {'cause' if len(confirmed) == 1 else 'causes'}: {listing(confirmed)}"
    elif finding.causes:
        causes = f"Suspected, but not confirmed: {listing([cause.id for cause in finding.causes])}"
    else:
        causes = "The search for a cause ended early" if diagnosis.search.stopped else "No cause was found"
    if diagnosis.comparison.verdict in HEALTHY:  # repeats or a known bug showed what one answer's size does not
        return f"{finding.verdict.capitalize()} in {name}, although this answer's error is small. {causes}"
    return f"{finding.verdict.capitalize()}: {name} {what_differs(diagnosis.comparison)}. {causes}"


def _figure(diagnoses: Sequence[Diagnosis], height: float, remark: str) -> Figure:
    if any(cause.id == each.search.by_size for each in diagnoses for cause in each.findings[0].causes):
        remark += (
            " Rounding faults and quantized activations are emulated, and can match only in size, so that size counts"
            " as rounding error here."
        )
    failing = [diagnosis for diagnosis in diagnoses if diagnosis.verdict not in HEALTHY]
    title = headline((failing or diagnoses)[0])
    if not failing and len(diagnoses) > 1:
        title = f"No defect in {len(diagnoses)} engines"
    return style.Chart(title, footer_of(diagnoses, ROUNDING, remark), height)


def _lines(diagnosis: Diagnosis) -> list[Line]:
    search, causes = diagnosis.search, diagnosis.findings[0].causes
    evidence, limit = {cause.id: cause.evidence for cause in causes}, search.matching
    if np.isnan(search.unedited):
        return [Line("The search ran out of time." if search.stopped else "No bug was put into the reference.")]
    plain = "The reference as it is" + (", with the rows reordered" if "order" in evidence else "")
    lines = [Line(plain, search.unedited, "plain", "matches" if search.unedited <= limit else "does not match")]
    # Rounded weights only stand in for a lower dtype or quantized activations; they are not what was proven.
    trials = [trial for trial in search.trials if trial.cause != search.by_size and trial.ratio < np.inf]
    if trials:
        lines.append(Line("The reference with a bug put in:"))
    # Trials use a few texts, so a bug that hides in them may still be large on others.
    close = "too small on the few texts" if search.unedited <= limit else "comes close too"
    for trial in sorted(trials, key=lambda trial: (trial.cause not in evidence, trial.ratio)):
        remark: str = evidence.get(trial.cause) or ("not it" if trial.ratio > limit else close)
        if trial.cause in evidence and len(evidence) > 1:
            remark = f"1 of {len(evidence)} causes"  # so it does not match by itself
        lines.append(Line(f"{trial.cause}: {trial.label}", trial.ratio, evidence.get(trial.cause, ""), remark))
    if named := [cause for cause in causes if cause.id not in NOT_REPLAYED]:
        status = "confirmed" if all(cause.evidence == "confirmed" for cause in named) else "suspected"
        lines.append(
            Line(" + ".join(cause.id for cause in named) + ", on the worst of all texts", search.left, status, status)
        )
    return lines


@style.styled
def hypotheses(diagnoses: Sequence[Diagnosis]) -> Figure:
    """How far the engine is from the reference with each known bug put in. A line that ends in the grey matches."""
    if not diagnoses:
        return style.notice(NOTHING)
    panels = [_lines(diagnosis) for diagnosis in diagnoses]
    remark = (
        "Each bug is shown in its closest variant, by the typical error of direction on a few texts. Wrong order,"
        " length or width and rounding faults are tested on all texts."
    )
    if diagnoses[0].reference.model.is_scorer:
        remark = "Each bug is shown in its closest variant, by the typical error in the logits of a few inputs."
    above = 0.8 if len(panels) == 1 else 1.5
    figure = _figure(diagnoses, sum(0.25 * len(lines) + above for lines in panels) + 0.3, remark)
    grid = figure.subplots(len(panels), 1, squeeze=False, height_ratios=[len(lines) for lines in panels])[:, 0]
    for axes, diagnosis, lines in zip(grid, diagnoses, panels):
        hypothesis_panel(axes, lines, diagnosis.search.precision, diagnosis.search.matching)
        if len(panels) > 1:
            style.panel_title(axes, headline(diagnosis), 54, size=9.5)
    return figure


@style.styled
def errors_by_text(diagnoses: Sequence[Diagnosis]) -> Figure:
    """Each text's error by row and by length, and what is left of it with the causes put into the reference."""
    if not diagnoses:
        return style.notice(NOTHING)
    figure = _figure(diagnoses, 2.9 * len(diagnoses) + 0.2, "Grey: within rounding error.")
    looks = style.looks(diagnosis.spec for diagnosis in diagnoses)
    for row, diagnosis in zip(figure.subplots(len(diagnoses), 2, squeeze=False, sharey="row"), diagnoses):
        comparison, search, lengths = diagnosis.comparison, diagnosis.search, diagnosis.comparison.lengths
        _, high = style.log_range([comparison.ratios, np.array([5.0])], (SMALLEST, 10))
        ratios = np.clip(comparison.ratios, SMALLEST, high)
        for axes, (name, values) in zip(
            row, {"position in the batch": np.arange(len(lengths)), "length in tokens": lengths}.items()
        ):
            axes.axhspan(SMALLEST, comparison.limits.rounding, color=style.BAND)
            axes.scatter(
                values, ratios, s=14, label="against the reference", **looks[style.engine_name(diagnosis.spec)]
            )
            if search.residual and search.solved and diagnosis.verdict not in HEALTHY:
                left, label = np.maximum(search.residual.ratios, SMALLEST), "against the reference with the bug"
                axes.scatter(values, left, s=16, marker="+", linewidths=0.8, color=style.INK, label=label)
            if comparison.broken.any():
                top = np.full(comparison.broken.sum(), high)
                axes.scatter(
                    values[comparison.broken], top, marker="x", color=style.ALARM, clip_on=False, label="NaN or zero"
                )
            axes.set(xlabel=name, yscale="log", ylim=(SMALLEST, high))
            style.log_ticks(axes.yaxis, most=6)
        row[0].set(ylabel=f"error ÷ {comparison.precision}\nrounding error")
        style.panel_title(row[0], style.named(diagnosis.subject), 42)
        row[1].legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, handletextpad=0.1, labelspacing=0.1)
    return figure
