"""Triage of a live engine. All its answers are gathered before any hypothesis, so that on one GPU it starts once."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from numdrift.causes.catalogue import cause
from numdrift.causes.dependence import ON_HISTORY, ON_NEIGHBOURS
from numdrift.engines.lab import Lab
from numdrift.measure.verdict import Comparison, largest
from numdrift.protocol.capture import Capture
from numdrift.records.errors import EngineError
from numdrift.records.results import HEALTHY
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import cosine, progress, times
from numdrift.studies import probing
from numdrift.studies.investigation import Investigation, explain
from numdrift.studies.judging import compare, stated_dtype


@dataclass
class Run:
    spec: EngineSpec
    capture: Capture
    comparison: Comparison
    smallest: probing.SmallestBatch | None

    @classmethod
    def of(cls, lab: Lab, spec: EngineSpec, capture: Capture) -> Run:
        comparison = compare(lab.reference, spec, capture)
        return cls(spec, capture, comparison, probing.shrink(lab, spec, capture, comparison))

    def explained(self, lab: Lab, prompts: list[str]) -> Investigation:
        return replace(explain(lab, self.spec, self.capture, prompts), smallest=self.smallest)


def investigate_live(
    lab: Lab, spec: EngineSpec, texts: list[str], prompts: list[str], notes: list[str]
) -> Investigation:
    alike = [probing.text_of_length(lab, 24, 40 * index) for index in range(probing.SMALL_BATCH)]
    texts = texts + [probe for probe in probing.probe_texts() if probe not in texts]
    long_probes = probing.long_probes(lab, spec)
    lab.prepare(spec, alike)
    lab.prepare(spec.changed(dtype="float32"), texts + long_probes)
    capture = _with_probes(lab, spec, texts, long_probes, notes)
    comparison = compare(lab.reference, spec, capture)
    progress(f"{spec.subject}: repeating, and embedding texts alone")
    repeats = probing.repeat(lab, spec, capture, comparison)
    mixed = Run.of(lab, spec, capture)
    unpadded = Run.of(lab, spec, lab.capture(spec, alike)) if comparison.verdict in HEALTHY else None
    may_hide_faults = spec.is_local and stated_dtype(capture) != "float32" and not comparison.quantized
    wide = _in_float32(lab, spec, capture.texts, notes) if may_hide_faults else None

    main = mixed.explained(lab, prompts)
    for setting, run in (("each text alone", _alone(lab, spec, repeats)), ("a batch without padding", unpadded)):
        if main.finding.verdict in HEALTHY and run and run.comparison.verdict == "defect":
            main = run.explained(lab, prompts)
            main.finding.summary += f" That is with {setting}; in a mixed batch the engine is right."
    _add_repeats(main, repeats)
    return _with_float32(main, wide, lab, prompts) if wide else main


def _with_probes(lab: Lab, spec: EngineSpec, texts: list[str], long_probes: list[str], notes: list[str]) -> Capture:
    try:
        return lab.capture(spec, texts + long_probes, with_token_ids=True)
    except EngineError as error:
        capture = lab.capture(spec, texts, with_token_ids=True)
        notes.append(
            f"{spec.subject} refused probe texts near the model's length limit, so that was not tested: {error}"
        )
        return capture


def _alone(lab: Lab, spec: EngineSpec, repeats: probing.Repeats) -> Run:
    comparison = compare(lab.reference, spec, repeats.alone)
    worst = int(np.nan_to_num(comparison.ratios, nan=np.inf).argmax())
    return Run(spec, repeats.alone, comparison, probing.SmallestBatch([worst], worst, minimal=True))


def _in_float32(lab: Lab, spec: EngineSpec, texts: list[str], notes: list[str]) -> Run | None:
    """Small faults hide under a half-precision floor."""
    wide = spec.changed(dtype="float32")
    try:
        return Run.of(lab, wide, lab.capture(wide, texts))
    except EngineError as error:
        notes.append(f"{spec.subject} could not run in float32, so faults under its floor were not looked for: {error}")
        return None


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
            finding.verdict = "defect"
            finding.summary = (
                f"The same text gets different vectors, down to a cosine of {cosine(1 - repeats.largest_gap)} between"
                f" them. The first answer was not clearly wrong, but a repeat moved by {times(moved)} the floor."
            )
        main.follows.append(ON_HISTORY)
    elif repeats.with_batch > limits.defect and not explained:
        main.follows.append(ON_NEIGHBOURS)
    elif finding.verdict == "rounding" and repeats.same_bits_again and not repeats.same_bits_alone:
        detail = (
            f"The bits repeat, but move by {times(repeats.with_batch)} the floor between alone and batched, as they do"
            " when the shape picks another kernel."
        )
        finding.causes.append(cause("kernel-choice", "suspected", detail))


def _with_float32(main: Investigation, wide: Run, lab: Lab, prompts: list[str]) -> Investigation:
    ratio, verdict = largest(wide.comparison.ratios), wide.comparison.verdict
    main.finding.metrics["noise_ratio_float32"] = ratio
    if verdict != "defect":
        main.finding.summary += f" In float32 the engine is at {times(ratio)} float32's floor ({verdict})."
        return main
    fine = wide.explained(lab, prompts)
    if main.finding.verdict != "defect":
        summary = (
            f"{fine.finding.summary} That is in float32. In {main.comparison.precision} the verdict alone would be"
            f" {main.finding.verdict}."
        )
        return replace(fine, finding=replace(fine.finding, subject=main.spec.subject, summary=summary))
    proven = {c.id for c in main.finding.causes if c.evidence == "confirmed"}
    new = [
        replace(c, detail=f"In float32: {c.detail}")
        for c in fine.finding.causes
        if c.evidence == "confirmed" and c.id not in proven
    ]
    main.finding.causes = [c for c in main.finding.causes if c.id not in {n.id for n in new}] + new
    return main
