"""Figures of a search for causes."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from numdrift.compare.measurement import Measurement
from numdrift.compare.vectors.diagnosis import Diagnosis
from numdrift.figures import style
from numdrift.figures.style import ROUNDING, SMALLEST_RATIO, Chart, Engines, footer_of
from numdrift.figures.vectors import what_differs
from numdrift.records.results import HEALTHY, Cause
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import count, listing
from numdrift.tables import SearchMade, each_engine, searches_in

LOOKS = {
    "confirmed": ("#D55E00", "o"),
    "suspected": ("#E69F00", "D"),
    "unedited": (style.INK, "s"),
    "": (style.FAINT, "|"),
}
NOT_REPLAYED = ("state", "overflow", "kernel-choice")  # causes that can be shown by other evidence
LONGEST_LABEL = 44  # characters
ON_FEW_INPUTS = say("Each bug is shown in its closest variant, by the typical error on a few inputs.")
OF_VECTORS = say(
    "Only directions count there. Wrong order, length or width and rounding faults are tested on all texts."
)
IN_LOGITS = say("That is the error in the logits.")
BY_SIZE = say(
    "Rounding faults and quantized activations are emulated, and can match only in size, so that size counts as"
    " rounding error here."
)


class HypothesisLine(NamedTuple):
    label: str
    ratio: float = np.nan  # NaN for a heading
    look: str = ""  # a key of LOOKS
    remark: str = ""


def _causes_of(made: SearchMade) -> list[Cause]:
    """A diagnosis of a live embedder has evidence besides its search."""
    return made.result.findings[0].causes if isinstance(made.result, Diagnosis) else made.explanation.causes


def _about_diagnosis(diagnosis: Diagnosis, engines: Engines) -> Sentence:
    finding, name = diagnosis.findings[0], engines.name(diagnosis.spec)
    if finding.verdict in HEALTHY:
        title = say("No defect: {} matches Hugging Face within {}", name, style.limit_of([diagnosis.comparison]))
        if diagnosis.ruled_out:
            title += say(". {} ruled out", count(len(diagnosis.ruled_out), "known bug is", "known bugs are"))
        return title
    confirmed = [Public(cause.id) for cause in finding.causes if cause.evidence == "confirmed"]
    if confirmed:
        causes = say("Confirmed {}: {}", say("cause") if len(confirmed) == 1 else say("causes"), listing(confirmed))
    elif finding.causes:
        causes = say("Suspected, but not confirmed: {}", listing([Public(cause.id) for cause in finding.causes]))
    elif diagnosis.search.stopped:
        causes = say("The search for a cause ended early")
    else:
        causes = say("No cause was found")
    verdict = style.opening(finding.verdict)
    if diagnosis.comparison.verdict in HEALTHY:  # repeats or a known bug showed what one answer's size does not
        return say("{} in {}, although this answer's error is small. {}", verdict, name, causes)
    return say("{}: {} {}. {}", verdict, name, what_differs(diagnosis.comparison, engines), causes)


def _about_search(made: SearchMade, engines: Engines) -> Sentence:
    if isinstance(made.result, Diagnosis):
        return _about_diagnosis(made.result, engines)
    found, name = made.explanation, engines.capitalized_name(made.result.spec)
    if made.side:
        name = say("{}, the {}", name, Public(made.side))
    place = say(" at {}", Public(found.stage)) if found.stage else say("")
    changes = listing([edit.label.public() for edit in found.hypothesis])
    if found.confirmed and changes:
        return say("{}: its logprobs are reproduced by the model with this change{}: {}", name, place, changes)
    title = (
        say("{}: suspected, but not confirmed: {}", name, changes)
        if changes
        else say("{}: no cause is confirmed", name)
    )
    if place:
        title += say(". The error is created{}", place)
    if found.stopped:
        title += say(". The search ended early")
    return title


def _figure(searches: Sequence[SearchMade], engines: Engines, height: float, *remarks: Sentence) -> Chart:
    failing = [made for made in searches if made.result.verdict not in HEALTHY]
    title = _about_search((failing or searches)[0], engines)
    if not failing and len(searches) > 1:
        title = say("No defect in {} engines", len(searches))
    if any(cause.id == made.explanation.by_size for made in searches for cause in _causes_of(made)):
        remarks = (*remarks, BY_SIZE)
    return Chart(title, footer_of([made.result for made in searches], ROUNDING, *remarks), height)


def _lines(made: SearchMade) -> list[HypothesisLine]:
    found = made.explanation
    evidence = {cause.id: cause.evidence for cause in _causes_of(made)}
    matches = found.unedited <= found.limit
    unedited = "The reference as it is, with the rows reordered" if "order" in evidence else "The reference as it is"
    lines = [HypothesisLine(unedited, found.unedited, "unedited", "matches" if matches else "does not match")]
    # Rounded weights only stand in for a lower dtype or quantized activations; they are not what was proven.
    trials = [trial for trial in found.closest_by_cause if trial.edit.cause != found.by_size and trial.ratio < np.inf]
    if trials:
        lines.append(HypothesisLine("The reference with a bug put in:"))
    for edit, ratio in sorted(trials, key=lambda trial: (trial.edit.cause not in evidence, trial.ratio)):
        if edit.cause in evidence:  # one of several does not match by itself
            remark = evidence[edit.cause] if len(evidence) == 1 else f"1 of {len(evidence)} causes"
        elif ratio > found.limit:
            remark = "not it"
        else:  # trials use a few texts, so a bug that hides in them may still be large on others
            remark = "too small on the few texts" if matches else "comes close too"
        action = textwrap.shorten(edit.label.public(), LONGEST_LABEL, placeholder="…")
        lines.append(HypothesisLine(f"{edit.cause}: {action}", ratio, evidence.get(edit.cause, ""), remark))
    edited = {edit.cause for edit in found.hypothesis}
    if isinstance(made.result, Diagnosis):  # the search has not replayed what only a bias showed
        evidence = {name: own for name, own in evidence.items() if name not in {c.id for c in made.result.bias.causes}}
    if replayed := [name for name in evidence if name in edited or name not in NOT_REPLAYED]:
        status = "confirmed" if all(evidence[name] == "confirmed" for name in replayed) else "suspected"
        lines.append(HypothesisLine(f"{' + '.join(replayed)}, on all searched inputs", found.left, status, status))
    return lines


def _draw_lines(axes: Axes, lines: list[HypothesisLine], precision: str, limit: float) -> None:
    """`limit` is the largest ratio that is a match."""
    high = style.top_ratio([np.array([line.ratio for line in lines])], 50)
    axes.axvspan(SMALLEST_RATIO, limit, color=style.BAND)
    axes.set_yticks(range(len(lines)), [line.label for line in lines], size=9)
    for place, (line, label) in enumerate(zip(lines, axes.get_yticklabels())):
        (colour, marker), length = LOOKS[line.look], np.clip(line.ratio, SMALLEST_RATIO, high)
        axes.hlines(place, SMALLEST_RATIO, length, color=colour, linewidth=2 if line.look else 0.7)
        axes.plot(length, place, marker, color=colour, clip_on=False)
        is_heading = not line.remark
        font = {"color": style.INK, "weight": "bold"} if line.look or is_heading else {"color": style.FAINT}
        axes.text(1.03, place, line.remark, font, transform=axes.get_yaxis_transform(), va="center", size=9)
        label.set(**font)
    axes.tick_params(axis="y", length=0)
    axes.set(xscale="log", xlim=(SMALLEST_RATIO, high), ylim=(len(lines) - 0.4, -0.6))
    axes.set_xlabel(f"distance from the engine ÷ {precision} rounding error\n(grey: a match)")
    style.log_ticks(axes.xaxis, most=6)


@style.styled
def hypotheses(results: Sequence[Measurement]) -> Chart | None:
    """How far the engine is from the reference with each known bug put in. A line that ends in the grey matches."""
    searches = [made for made in searches_in(results) if not np.isnan(made.explanation.unedited)]
    if not searches:
        return None
    first, remarks = searches[0].result, [ON_FEW_INPUTS]
    if isinstance(first, Diagnosis):
        remarks.append(IN_LOGITS if first.reference.model.is_scorer else OF_VECTORS)
    engines, panels = Engines(made.result for made in searches), [_lines(made) for made in searches]
    around = 0.8 if len(panels) == 1 else 1.6  # inches for a panel's axis label and title
    figure = _figure(searches, engines, sum(0.25 * len(lines) + around for lines in panels) + 0.3, *remarks)
    for axes, made, lines in zip(figure.stacked_axes([len(lines) for lines in panels]), searches, panels):
        _draw_lines(axes, lines, made.explanation.precision, made.explanation.limit)
        if len(panels) > 1:
            style.panel_title(axes, _about_search(made, engines), 54, size=9.5)
    return figure


def changes_tried(results: Sequence[Measurement]) -> Chart | None:
    """The figure of `hypotheses`, under the name of its table."""
    return hypotheses(results)


@style.styled
def errors_by_text(results: Sequence[Measurement]) -> Chart | None:
    """Each text's error by row and by length, and what is left of it with the causes put into the reference."""
    diagnoses = each_engine(results, Diagnosis)
    if not diagnoses:
        return None
    engines = Engines(diagnoses)
    figure = _figure(searches_in(diagnoses), engines, 2.9 * len(diagnoses) + 0.2, say("Grey: within rounding error."))
    for (left, right), diagnosis in zip(figure.subplots(len(diagnoses), 2, squeeze=False, sharey="row"), diagnoses):
        lengths = diagnosis.comparison.lengths
        _draw_errors(left, diagnosis, np.arange(len(lengths)), engines)
        _draw_errors(right, diagnosis, lengths, engines)
        left.set(xlabel="position in the batch", ylabel=f"error ÷ {diagnosis.comparison.precision}\nrounding error")
        right.set(xlabel="length in tokens")
        style.panel_title(left, engines.name(diagnosis.spec), 42)
        right.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, handletextpad=0.1, labelspacing=0.1)
    return figure


def _draw_errors(axes: Axes, diagnosis: Diagnosis, places: np.ndarray, engines: Engines) -> None:
    comparison, found = diagnosis.comparison, diagnosis.search
    high = style.top_ratio([comparison.ratios], 5)
    ratios = np.clip(comparison.ratios, SMALLEST_RATIO, high)
    axes.axhspan(0, comparison.limits.rounding, color=style.BAND)
    axes.scatter(places, ratios, s=14, label="against the reference", **engines.look(diagnosis.spec))
    if found.fit and found.solved and diagnosis.verdict not in HEALTHY:
        left, label = np.maximum(found.fit.ratios, SMALLEST_RATIO), "against the reference with the bug"
        axes.scatter(places, left, s=16, marker="+", linewidths=0.8, color=style.INK, label=label)
    if comparison.broken.any():
        top = np.full(comparison.broken.sum(), high)
        axes.scatter(places[comparison.broken], top, marker="x", color=style.ALARM, clip_on=False, label="NaN or zero")
    axes.set(yscale="log", ylim=(SMALLEST_RATIO / 1.3, high))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    style.log_ticks(axes.yaxis, most=6)
