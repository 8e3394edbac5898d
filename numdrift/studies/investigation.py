"""One engine's triage: its verdict, its causes, and the evidence behind them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from numdrift.causes.case import Case
from numdrift.causes.catalogue import cause
from numdrift.causes.dependence import Dependence, dependences
from numdrift.causes.diagnosis import Diagnosis, diagnose
from numdrift.causes.network import changed_network
from numdrift.engines.lab import Lab
from numdrift.engines.local import checkpoint_of
from numdrift.measure.floor import EMULATED
from numdrift.measure.verdict import largest
from numdrift.protocol.capture import Capture
from numdrift.records.errors import EngineError
from numdrift.records.results import HEALTHY
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count, listing, progress, size, times
from numdrift.studies import probing
from numdrift.studies.judging import Measured, compare, finding_of, stated_dtype


@dataclass
class Investigation(Measured):
    diagnosis: Diagnosis
    follows: list[Dependence] = field(default_factory=list)
    smallest: probing.SmallestBatch | None = None


def explain(lab: Lab, spec: EngineSpec, capture: Capture, prompts: list[str]) -> Investigation:
    """Everything that the vectors alone can tell."""
    comparison = compare(lab.reference, spec, capture)
    finding = finding_of(spec.subject, capture, comparison)
    source = checkpoint_of(spec, lab.model).source
    other = () if source == lab.model.source else (source.name, source.revision or "")
    stated = comparison.precision if comparison.precision in EMULATED else stated_dtype(capture)
    case = Case(lab.reference, capture, stated, other, prompts)
    progress(f"{spec.subject}: trying hypotheses")
    diagnosis = diagnose(case)
    investigation = Investigation(spec, capture, comparison, finding, diagnosis)
    if diagnosis.residual and not (diagnosis.solved and case.judged.all()):
        investigation.follows = dependences(case, diagnosis.residual)
        if all(dependence.factor == "length" for dependence in investigation.follows) and not diagnosis.solved:
            with np.errstate(all="ignore"):
                diagnosis.add(changed_network(case, diagnosis.residual))
    _settle(investigation, case)
    return investigation


def _settle(investigation: Investigation, case: Case) -> None:
    """Let the causes sharpen the verdict: a proven edit is a defect even where a coarse floor would hide it."""
    finding, diagnosis, comparison = investigation.finding, investigation.diagnosis, investigation.comparison
    causes = diagnosis.causes
    if case.stated is None and any(c.id != "precision" for c in causes):  # an unstated dtype is no fault
        causes = [c for c in causes if c.id != "precision"]
    benign = {"precision"} if case.stated is None else set()
    benign |= {"quantization", "precision", "weights"} if comparison.quantized else set()
    faults = [c.id for c in causes if c.evidence == "confirmed" and c.id not in benign]
    accepted = comparison.tolerance and finding.verdict in HEALTHY
    if faults and finding.verdict != "defect" and not accepted:
        finding.verdict = "defect"
        finding.summary = (
            f"The error is small (at worst {size(largest(comparison.errors))}, {times(largest(comparison.ratios))} the "
            f"{comparison.precision} floor), but it is not rounding: an edit of the reference reproduces it."
        )
        if (fit := diagnosis.residual) and not comparison.failing.any():  # the floor that the engine really reaches
            investigation.comparison = replace(comparison, floor=fit.floor, precision=fit.precision)
    elif finding.verdict == "rounding" and not accepted:
        unproven = case.stated is None and diagnosis.lower_precision is False
        if unproven and case.facts["stored_dtype"] == "float32":  # rounded weights would have left their mark
            finding.verdict = "inconclusive"
            finding.summary = (
                f"The error (at worst {size(largest(comparison.errors))}) has the size of {comparison.precision}"
                " rounding but not its signature, and is far above float32's floor. State the engine's `dtype` to"
                " settle it."
            )
        else:
            causes = [c for c in causes if c.id in benign]
    finding.causes += [c for c in causes if c.id not in {known.id for known in finding.causes}]
    finding.where = diagnosis.where if finding.verdict not in HEALTHY else None
    finding.metrics["noise_ratio_explained"] = diagnosis.left


def investigate_live(
    lab: Lab, spec: EngineSpec, texts: list[str], prompts: list[str], notes: list[str]
) -> Investigation:
    texts = texts + [probe for probe in probing.probe_texts() if probe not in texts]
    try:
        capture = lab.capture(spec, texts + probing.long_probes(lab, spec))
    except EngineError as error:
        capture = lab.capture(spec, texts)
        notes.append(
            f"{spec.subject} refused probe texts near the model's length limit, so that was not tested: {error}"
        )
    comparison = compare(lab.reference, spec, capture)
    progress(f"{spec.subject}: repeating, and embedding texts alone")
    repeats = probing.repeat(lab, spec, capture, comparison)
    smallest = probing.shrink(lab, spec, capture, comparison)
    main = explain(lab, spec, capture, prompts)
    main.smallest = smallest
    if main.finding.verdict in HEALTHY:
        main = _worse_of(main, lab, spec, "each text alone", repeats.alone, prompts)
    if main.finding.verdict in HEALTHY:
        alike = [probing.text_of_length(lab, 24, 40 * index) for index in range(probing.SMALL_BATCH)]
        main = _worse_of(main, lab, spec, "a batch without padding", lab.capture(spec, alike), prompts)
    _add_repeats(main, repeats)
    if spec.is_local and stated_dtype(capture) != "float32" and not comparison.quantized:
        main = _with_float32(main, lab, capture.texts, prompts, notes)
    return main


def _worse_of(
    main: Investigation, lab: Lab, spec: EngineSpec, setting: str, capture: Capture, prompts: list[str]
) -> Investigation:
    if compare(lab.reference, spec, capture).verdict != "defect":
        return main
    other = explain(lab, spec, capture, prompts)
    other.finding.summary = f"Right in a mixed batch, but not with {setting}: {other.finding.summary}"
    other.smallest = probing.shrink(lab, spec, capture, other.comparison)
    return other


def _add_repeats(main: Investigation, repeats: probing.Repeats) -> None:
    finding, limits = main.finding, main.comparison.limits
    finding.metrics.update(
        repeat_ratio=repeats.between_runs, history_ratio=repeats.with_history, alone_ratio=repeats.with_batch
    )
    finding.causes = [c for c in finding.causes if c.id != "state"]  # direct evidence replaces the guess
    explained = main.diagnosis.solved and any(c.evidence == "confirmed" for c in finding.causes)
    moved = max(np.nan_to_num([repeats.between_runs, repeats.with_history], posinf=np.inf))
    if moved > limits.defect and not explained and not (main.comparison.tolerance and finding.verdict in HEALTHY):
        # A server may batch the same request differently each time; a text alone, or recorded steps, rule that out.
        certain = repeats.with_history > limits.defect or main.capture.schedule is not None
        what = (
            "a text alone, before and after other requests,"
            if repeats.with_history > limits.defect
            else "the same request, sent twice,"
        )
        detail = f"The vectors for {what} differ by {times(moved)} the floor."
        detail += (
            "" if certain else " Texts sent alone repeat, so a race or the server's own batching is the likely source."
        )
        finding.causes = [cause("state", "confirmed" if certain else "suspected", detail)]
        if finding.verdict != "defect":
            finding.verdict, finding.summary = (
                "defect",
                f"The first answer was not clearly wrong, but a repeat moved by {times(moved)} the floor.",
            )
        main.follows.append(Dependence("history", "changes between identical requests"))
    elif repeats.with_batch > limits.defect and not explained:
        main.follows.append(Dependence("neighbours", "changes when the text is sent alone"))
    elif finding.verdict == "rounding" and repeats.same_bits_again and not repeats.same_bits_alone:
        detail = (
            f"The bits repeat, but move by {times(repeats.with_batch)} the floor between alone and batched, as they do"
            " when the shape picks another kernel."
        )
        finding.causes.append(cause("kernel-choice", "suspected", detail))


def _with_float32(
    main: Investigation, lab: Lab, texts: list[str], prompts: list[str], notes: list[str]
) -> Investigation:
    """Small faults hide under a half-precision floor."""
    spec = main.spec.changed(dtype="float32")
    try:
        capture = lab.capture(spec, texts)
    except EngineError as error:
        notes.append(
            f"{main.spec.subject} could not run in float32, so faults under its floor were not looked for: {error}"
        )
        return main
    comparison = compare(lab.reference, spec, capture)
    main.finding.metrics["noise_ratio_float32"] = largest(comparison.ratios)
    if comparison.verdict != "defect":
        main.finding.summary += (
            f" In float32 the engine is at {times(largest(comparison.ratios))} float32's floor ({comparison.verdict})."
        )
        return main
    fine = explain(lab, spec, capture, prompts)
    if main.finding.verdict != "defect":
        summary = (
            f"In {main.comparison.precision} the verdict alone would be {main.finding.verdict}, but in float32:"
            f" {fine.finding.summary}"
        )
        fine.smallest = probing.shrink(lab, spec, capture, comparison)
        return replace(fine, finding=replace(fine.finding, subject=main.spec.subject, summary=summary))
    proven = {c.id for c in main.finding.causes if c.evidence == "confirmed"}
    new = [
        replace(c, detail=f"In float32: {c.detail}")
        for c in fine.finding.causes
        if c.evidence == "confirmed" and c.id not in proven
    ]
    main.finding.causes = [c for c in main.finding.causes if c.id not in {n.id for n in new}] + new
    return main


def conclude(investigation: Investigation) -> None:
    """Finish the summary: the causes, or what the error follows and where to go next."""
    finding, smallest = investigation.finding, investigation.smallest
    if finding.verdict in HEALTHY:
        return
    confirmed = [c.id for c in finding.causes if c.evidence == "confirmed"]
    if smallest:
        finding.metrics.update(smallest_batch=smallest.rows, smallest_batch_target=smallest.target)
        finding.summary += f" It shows in a batch of {count(len(smallest.rows), 'text')}."
    if confirmed:
        finding.summary = f"Confirmed: {listing(confirmed)}. {finding.summary}"
        return
    factors = list(dict.fromkeys(dependence.factor for dependence in investigation.follows))
    following = listing([dependence.phrase for dependence in investigation.follows])
    in_batch = bool({"position", "neighbours", "history"} & set(factors))
    finding.metrics.update(follows=factors, next_notebook="batch_effects" if in_batch else "layer_trace")
    finding.summary += (
        " No cause is confirmed. The error"
        f" {following or 'follows neither length, position nor a feature of the text'}. Next, run"
        f" `{finding.metrics['next_notebook']}`{'' if investigation.spec.is_live else ' on the live engine'}."
    )
