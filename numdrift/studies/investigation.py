"""One engine's triage: its verdict, its causes, and the evidence behind them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from numdrift.causes.case import Case
from numdrift.causes.catalogue import with_advice
from numdrift.causes.dependence import Dependence, dependences, rows_named
from numdrift.causes.diagnosis import Diagnosis, diagnose
from numdrift.engines.lab import Lab
from numdrift.engines.local import checkpoint_of
from numdrift.measure.floor import EMULATED
from numdrift.measure.verdict import largest
from numdrift.protocol.capture import Capture
from numdrift.records.results import HEALTHY
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count, listing, progress, size, times
from numdrift.studies import probing
from numdrift.studies.impact import impact_of
from numdrift.studies.judging import Measured, compare, finding_of, software_of, stated_dtype

MOST_LISTED = 100


@dataclass
class Investigation(Measured):
    diagnosis: Diagnosis
    follows: list[Dependence] = field(default_factory=list)
    smallest: probing.SmallestBatch | None = None
    unexplained: list[int] = field(default_factory=list)  # rows that are still wrong with all causes replayed


def explain(lab: Lab, spec: EngineSpec, capture: Capture, prompts: list[str]) -> Investigation:
    """Everything that the vectors alone can tell."""
    comparison = compare(lab.reference, spec, capture)
    finding = finding_of(spec.subject, capture, comparison)
    source = checkpoint_of(spec, lab.model).source
    other = () if source == lab.model.source else (source.name, source.revision or "")
    stated = comparison.precision if comparison.precision in EMULATED else stated_dtype(capture)
    case = Case(lab.reference, capture, stated, other, prompts, comparison.quantized)
    progress(f"{spec.subject}: trying hypotheses")
    diagnosis = diagnose(case)
    investigation = Investigation(spec, capture, comparison, finding, diagnosis)
    if diagnosis.residual and not (diagnosis.solved and case.judged.all()):
        investigation.follows = dependences(case, diagnosis.residual)
        investigation.unexplained = diagnosis.residual.failing.tolist()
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
            f"{impact_of(comparison)} The error is small (at worst {size(largest(comparison.errors))},"
            f" {times(largest(comparison.ratios))} the {comparison.precision} floor), but it is not rounding: an edit"
            " of the reference reproduces it."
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
    if comparison.quantized:  # its weights differ by design, so a guess about them would mislead
        causes = [c for c in causes if c.id != "weights" or c.evidence == "confirmed"]
    finding.causes += [c for c in causes if c.id not in {known.id for known in finding.causes}]
    finding.where = diagnosis.where if finding.verdict not in HEALTHY else None
    finding.metrics["noise_ratio_explained"] = diagnosis.left


def conclude(investigation: Investigation) -> None:
    """Finish the finding: its causes, what remains and what that follows, and where to go next."""
    finding, smallest = investigation.finding, investigation.smallest
    finding.causes = with_advice(finding.causes, software_of(investigation.capture))
    if finding.verdict in HEALTHY:
        return
    confirmed = [c.id for c in finding.causes if c.evidence == "confirmed"]
    if smallest:
        finding.metrics.update(smallest_batch=smallest.rows, smallest_batch_target=smallest.target)
        finding.summary += f" It shows in a batch of {count(len(smallest.rows), 'text')}."
    finding.summary += f" Confirmed: {listing(confirmed)}." if confirmed else " No cause is confirmed."
    rows = investigation.unexplained
    finding.metrics["unexplained_rows"] = rows[:MOST_LISTED]
    if confirmed and not rows:
        return
    following = " ".join(dependence.sentence for dependence in investigation.follows)
    is_few = 0 < 2 * len(rows) <= len(investigation.capture.texts)
    if is_few or confirmed:
        finding.summary += f" Still unexplained: {rows_named(rows)}."
    if is_few and len(rows) > 1 and not following:
        finding.summary += " No length, position or feature of the text sets them apart beyond chance."
    if following:
        finding.summary += f" {following}"
    factors = list(dict.fromkeys(dependence.factor for dependence in investigation.follows))
    notebook, advice = _next_step(investigation, set(factors))
    finding.metrics.update(follows=factors, next_notebook=notebook)
    finding.summary += advice


def _next_step(investigation: Investigation, factors: set[str]) -> tuple[str | None, str]:
    """Only a notebook that can take this engine."""
    spec, smallest = investigation.spec, investigation.smallest
    if not spec.is_live:
        return "triage", " Next, run `triage` on the live engine, which adds probe texts and repeats."
    shows_alone = smallest is not None and len(smallest.rows) == 1
    if "history" in factors or (factors & {"position", "neighbours"} and not shows_alone):
        return "batch_effects", " Next, run `batch_effects`."
    return ("layer_trace", " Next, run `layer_trace`.") if spec.is_local else (None, "")
