"""Figures of 02_triage."""

from __future__ import annotations

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from numdrift.measure.verdict import largest, limits_of
from numdrift.plots import style
from numdrift.records.results import HEALTHY
from numdrift.records.wording import listing, times
from numdrift.studies.investigation import Investigation
from numdrift.studies.triage import Triage

STATUS = {"confirmed": ("#D55E00", "o"), "suspected": ("#E69F00", "D"), "": (style.FAINT, "o")}
SMALLEST = 0.1


def headline(investigation: Investigation) -> str:
    finding = investigation.finding
    name, confirmed = style.shortened(finding.subject, 64), [c.id for c in finding.causes if c.evidence == "confirmed"]
    if finding.verdict in HEALTHY:
        return f"{name}: {finding.verdict}, at most {times(largest(investigation.comparison.ratios))} the floor"
    if confirmed:
        return f"{name}: {finding.verdict}, {listing(confirmed)} confirmed"
    suspected = f" ({listing([c.id for c in finding.causes])} suspected)" if finding.causes else ""
    return f"{name}: {finding.verdict}, no cause confirmed{suspected}"


def _lines(investigation: Investigation) -> list[tuple[str, float, str, str]]:
    """(label, error left, evidence, remark) from top to bottom."""
    diagnosis = investigation.diagnosis
    evidence = {cause.id: cause.evidence for cause in investigation.finding.causes}
    limit = limits_of(diagnosis.precision).rounding
    lines = [("no edit" + ", rows put back" * ("order" in evidence), diagnosis.unedited, "", "")]
    # Rounded weights only stand in for a lower dtype or quantized activations; they are not what was proven.
    trials = [trial for trial in diagnosis.trials if trial.cause != diagnosis.by_size]
    for trial in sorted(trials, key=lambda trial: (trial.cause not in evidence, trial.ratio)):
        remark = evidence.get(trial.cause) or ("ruled out" if trial.ratio > limit else "too small to show")
        label = f"{trial.cause}: {trial.label}"
        lines.append((label, trial.ratio, evidence.get(trial.cause, ""), remark))
    named = [c for c in investigation.finding.causes if c.id not in ("state", "overflow", "kernel-choice")]
    if named:
        status = "confirmed" if all(cause.evidence == "confirmed" for cause in named) else "suspected"
        lines.append((" + ".join(cause.id for cause in named) + ", worst of all texts", diagnosis.left, status, status))
    return lines


def _figure(study: Triage, investigations: list[Investigation], height: float, remark: str) -> Figure:
    if any(cause.id == i.diagnosis.by_size for i in investigations for cause in i.finding.causes):
        remark += (
            " Rounding faults and quantized activations are emulated, and match in size: what they leave is set"
            " against the floor plus that size."
        )
    footer = style.footer_of(study, [i.capture for i in investigations], remark)
    if not investigations:
        return style.new_figure("No engine was triaged, so there is nothing to show", footer, 0.2)
    failing = [i for i in investigations if i.finding.verdict not in HEALTHY]
    return style.new_figure(headline((failing or investigations)[0]), footer, height)


@style.styled
def hypotheses(study: Triage, investigations: list[Investigation]) -> Figure:
    panels = [_lines(investigation) for investigation in investigations]
    remark = (
        "Single edits: the best variant of each cause, typical error of direction on the few screening texts. Order,"
        " lengths, width and rounding faults are tested on all texts."
    )
    figure = _figure(study, investigations, sum(0.25 * len(lines) + 0.8 for lines in panels) + 0.3, remark)
    if investigations:
        grid = figure.subplots(len(panels), 1, squeeze=False, height_ratios=[len(lines) for lines in panels])[:, 0]
        for axes, investigation, lines in zip(grid, investigations, panels):
            _hypothesis_panel(axes, investigation, lines)
            if len(panels) > 1:
                axes.set_title(textwrap.fill(headline(investigation), 52))
    return figure


def _hypothesis_panel(axes: Axes, investigation: Investigation, lines: list[tuple[str, float, str, str]]) -> None:
    ratios = np.array([line[1] for line in lines])
    _, high = style.log_range([ratios, np.array([50.0])], (SMALLEST, 100))
    axes.axvspan(SMALLEST, limits_of(investigation.diagnosis.precision).rounding, color=style.BAND)
    for place, (_, ratio, evidence, remark) in enumerate(lines):
        colour, marker = STATUS[evidence] if place else (style.INK, "s")
        shown = np.clip(ratio, SMALLEST, high)
        axes.hlines(place, SMALLEST, shown, color=colour, linewidth=2 if evidence else 0.7)
        axes.plot(shown, place, marker, color=colour, clip_on=False)
        axes.text(
            1.03,
            place,
            remark,
            transform=axes.get_yaxis_transform(),
            va="center",
            size=9,
            color=style.INK if evidence else style.FAINT,
        )
    axes.set_yticks(range(len(lines)), [line[0] for line in lines], size=9)
    for label, line in zip(axes.get_yticklabels(), lines):
        label.set_fontweight("bold" if line[2] else "normal")
    axes.set(xscale="log", xlim=(SMALLEST, high), ylim=(len(lines) - 0.4, -0.6))
    axes.set_xlabel(f"error left / {investigation.diagnosis.precision} floor (grey: noise band)")
    style.log_ticks(axes.xaxis, most=6)


@style.styled
def errors_by_text(study: Triage, investigations: list[Investigation]) -> Figure:
    figure = _figure(study, investigations, 2.7 * len(investigations) + 0.2, "Grey: noise band.")
    if not investigations:
        return figure
    looks = style.looks(i.spec for i in investigations)
    for row, investigation in zip(figure.subplots(len(investigations), 2, squeeze=False, sharey="row"), investigations):
        comparison, diagnosis = investigation.comparison, investigation.diagnosis
        lengths = study.lab.reference.lengths(investigation.capture.texts)
        before = np.maximum(comparison.ratios, SMALLEST)
        after = np.maximum(diagnosis.residual.ratios, SMALLEST) if diagnosis.residual and diagnosis.solved else None
        _, high = style.log_range([before, np.array([5.0])], (SMALLEST, 10))
        for axes, (name, values) in zip(row, {"row": np.arange(len(lengths)), "length in tokens": lengths}.items()):
            axes.axhspan(SMALLEST, comparison.limits.rounding, color=style.BAND)
            axes.scatter(
                values, before, s=14, label="against the truth", **looks[style.engine_name(investigation.spec)]
            )
            if after is not None and investigation.finding.verdict not in HEALTHY:
                axes.scatter(
                    values, after, s=16, marker="+", linewidths=0.8, color=style.INK, label="with the causes replayed"
                )
            if comparison.broken.any():
                top = np.full(comparison.broken.sum(), high)
                axes.scatter(
                    values[comparison.broken], top, marker="x", color=style.ALARM, clip_on=False, label="NaN or zero"
                )
            axes.set(xlabel=name, yscale="log", ylim=(SMALLEST, high))
            style.log_ticks(axes.yaxis, most=6)
        row[0].set(ylabel=f"error / {comparison.precision} floor")
        row[0].set_title(style.shortened(investigation.finding.subject, 40))
        row[1].legend(
            loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0, handletextpad=0.1, columnspacing=0.6
        )
    return figure
