"""What a capture says about how its engine computes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numdrift.measure.floor import EMULATED
from numdrift.protocol.capture import Capture
from numdrift.protocol.devices import tf32_precision
from numdrift.records.logprob_captures import LogprobCapture
from numdrift.records.spec import DTYPES, QUANTIZED


@dataclass(frozen=True)
class Setup:
    dtype: str | None  # whose rounding error applies; None if unknown
    tf32: str | None  # the emulated arithmetic that applies if the engine is less exact than float32
    device: str | None
    quantized: bool
    stored_as: str
    software: str | None  # which engine it is, as far as known; advice must fit it


def setup_of(capture: Capture | LogprobCapture) -> Setup:
    settings, kind = capture.settings, capture.origin.get("kind")
    stated = settings.get("dtype")
    dtype = "float32" if stated == "float64" else stated  # stock models drop to float32 in places
    return Setup(
        dtype=dtype if dtype in DTYPES else None,
        tf32=tf32_precision(kind or "", settings) if dtype == "float32" else None,
        device=settings.get("device"),
        quantized=bool(settings.get("quantization")) or stated in QUANTIZED,
        stored_as=settings.get("stored_as", ""),
        software=settings.get("server") or kind,
    )


def sides_of(*captures: Capture | LogprobCapture) -> dict[str, Any]:
    """The metric that marks a finding about two engines, and names them."""
    return {"sides": [{"subject": capture.spec.subject, "spec": capture.spec.written} for capture in captures]}


def rounding_in(precision: str) -> str:
    return f"rounding in {EMULATED[precision]}" if precision in EMULATED else f"{precision} rounding"


def coarser(*precisions: str) -> str:
    return max(precisions, key=("float32", "tf32-attention", "tf32", "float16", "bfloat16").index)


def when_recorded(capture: Capture | LogprobCapture) -> str:
    """The end of a summary about a capture that does not come from this run."""
    day = capture.origin.get("recorded")
    return f" (From a capture recorded on {day}.)" if day else ""
