"""Judge a capture against truth and floor, and say the verdict in a sentence."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from numdrift.engines.reference import Reference
from numdrift.measure.errors import storage_error
from numdrift.measure.floor import BEST_TEXTS, EMULATED
from numdrift.measure.verdict import Comparison, largest, median
from numdrift.protocol.capture import Capture
from numdrift.protocol.devices import tf32_precision
from numdrift.records.logprob_captures import LogprobCapture
from numdrift.records.results import Cause, Finding
from numdrift.records.spec import DTYPES, QUANTIZED, EngineSpec
from numdrift.records.wording import cosine, count, listing, size, times
from numdrift.studies.impact import impact_of


@dataclass
class Measured:
    """One engine's capture, judged."""

    spec: EngineSpec
    capture: Capture
    comparison: Comparison
    finding: Finding


def stated_dtype(capture: Capture | LogprobCapture) -> str | None:
    """The dtype whose floor applies, if known. float64 engines are held to float32's: stock models drop to it."""
    dtype = capture.settings.get("dtype")
    return "float32" if dtype == "float64" else dtype if dtype in DTYPES else None


def software_of(capture: Capture | LogprobCapture) -> str | None:
    """Which engine made a capture, as far as that is known. Advice must fit it."""
    return capture.settings.get("server") or capture.origin.get("kind")


def tf32_of(capture: Capture | LogprobCapture) -> str | None:
    """The emulated arithmetic whose floor applies if this engine misses float32's."""
    return (
        tf32_precision(capture.origin.get("kind", ""), capture.settings) if stated_dtype(capture) == "float32" else None
    )


def compare(reference: Reference, spec: EngineSpec, capture: Capture) -> Comparison:
    truth, settings = reference.truth(capture.texts), capture.settings
    saving = storage_error(capture.vectors, settings.get("stored_as", ""))
    exact = reference.sample(capture.texts)
    quantized = bool(settings.get("quantization")) or settings.get("dtype") in QUANTIZED
    are_logits = reference.recipe.output == "logits"

    def against(precision: str) -> Comparison:
        floor = np.hypot(reference.floor(capture.texts, precision, settings.get("device")), saving)
        return Comparison(capture.vectors, truth, floor, precision, spec.get("tolerance"), quantized, exact, are_logits)

    if dtype := stated_dtype(capture):
        strict = against(dtype)
        return against(tf32) if (tf32 := tf32_of(capture)) and strict.verdict != "rounding" else strict
    # An engine is at least as precise as its best texts show, so those choose the floor; the worst still decide.
    for dtype in DTYPES:
        comparison = against(dtype)
        ratios = comparison.ratios[np.isfinite(comparison.ratios)]
        if not comparison.same_width or (len(ratios) and np.quantile(ratios, BEST_TEXTS) <= comparison.limits.defect):
            break
    return comparison


def finding_of(subject: str, capture: Capture, comparison: Comparison) -> Finding:
    finding = Finding(subject, comparison.verdict, _summary(capture, comparison), metrics=_metrics(comparison))
    if recorded := capture.origin.get("recorded"):
        finding.summary += f" (From a capture recorded on {recorded}.)"
    if comparison.precision in EMULATED and finding.verdict == "rounding":
        emulated = EMULATED[comparison.precision]
        detail = f"The error is above float32's floor and fits that of {emulated}, which this engine may use."
        switch = "turn TF32 off" if comparison.precision == "tf32" else "set TRITON_F32_DEFAULT=ieee"
        remedy = f"None is needed unless you rely on full float32; then {switch}."
        return replace(finding, causes=[Cause("precision", "suspected", detail, remedy)])
    return finding


def _metrics(comparison: Comparison) -> dict[str, Any]:
    errors = np.where(comparison.broken, np.inf, np.nan_to_num(comparison.ratios, nan=-1))
    return {
        "noise_ratio": largest(comparison.ratios),
        "min_cosine": 1 - largest(comparison.gaps),
        "median_cosine": 1 - median(comparison.gaps[comparison.exact]),
        "max_error": largest(comparison.errors),
        "median_error": median(comparison.errors[comparison.exact]),
        "floor": median(comparison.floor),
        "floor_dtype": comparison.precision,
        "smallest_visible_error": largest(comparison.allowed),
        "worst_row": int(errors.argmax()),
        "texts": len(errors),
        "texts_above_floor": int(comparison.failing.sum()),
        "broken_vectors": int(comparison.broken.sum()),
    }


def named_floor(precision: str) -> str:
    return f"the floor of {EMULATED[precision]}" if precision in EMULATED else f"the {precision} floor"


def _summary(capture: Capture, comparison: Comparison) -> str:
    total, verdict = len(comparison.truth), comparison.verdict
    if not comparison.same_width:
        return impact_of(comparison)
    if comparison.broken.any():
        return f"{impact_of(comparison)[:-1]} (rows {listing(np.flatnonzero(comparison.broken).tolist())})."
    if verdict == "identical":
        return f"All {count(total, 'vector')} have the same bits as the float64 reference."
    worst, lowest = size(largest(comparison.errors)), cosine(1 - largest(comparison.gaps))
    failing = int(comparison.failing.sum())
    if comparison.tolerance:
        extent = f"{failing} of {count(total, 'text')} exceed" if failing else f"None of {count(total, 'text')} exceeds"
        impact = f"{impact_of(comparison)} " if failing else ""
        tolerance = size(comparison.tolerance)
        return f"{impact}{extent} your tolerance of {tolerance}: worst error {worst}, lowest cosine {lowest}."
    floor = named_floor(comparison.precision)
    unjudged = int(np.isnan(comparison.ratios).sum())
    if verdict == "inconclusive" and unjudged:
        return (
            f"For {unjudged} of {count(total, 'text')} {floor} is zero, not finite or implausibly large, so their "
            f"error (at worst {worst}, cosine {lowest}) cannot be judged; try another dtype."
        )
    measured = f"{times(largest(comparison.ratios))} {floor} (worst error {worst}, lowest cosine {lowest})"
    if verdict == "rounding":
        unknown = "" if stated_dtype(capture) else "No dtype was stated, and this is the finest that fits. "
        visible = size(largest(comparison.allowed))
        return f"{unknown}The error is at most {measured}; a fault below {visible} would not show."
    if comparison.quantized:
        return f"The engine is quantized and its error reaches {measured}; set `tolerance` to have that judged."
    if verdict == "inconclusive":
        return f"The error reaches {measured}: more than healthy engines show, too little to call a defect."
    ratio = times(largest(comparison.ratios))
    return f"{impact_of(comparison)} That is not rounding: the error reaches {worst}, which is {ratio} {floor}."
