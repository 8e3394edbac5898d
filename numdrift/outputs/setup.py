"""What a capture says about how its engine computes."""

from __future__ import annotations

from dataclasses import dataclass

from numdrift.engines.reference import Reference
from numdrift.measure.floor import EMULATED
from numdrift.protocol.capture import Capture
from numdrift.protocol.devices import tf32_precision
from numdrift.records.logprob_captures import LogprobCapture
from numdrift.records.spec import DTYPES, QUANTIZED


@dataclass(frozen=True)
class Setup:
    dtype: str | None  # whose rounding error applies; None if unknown
    stated: str | None  # what the engine or the user calls its dtype, which may also be a quantized type
    tf32: str | None  # the emulated arithmetic that applies if the engine is less exact than float32
    device: str | None
    quantized: bool  # with a loss that the reference does not have
    stored_as: str
    software: str | None  # which engine it is, as far as known; advice must fit it


def setup_of(capture: Capture | LogprobCapture, reference: Reference) -> Setup:
    settings, kind = capture.settings, capture.origin.get("kind")
    stated = settings.get("dtype")
    dtype = "float32" if stated == "float64" else stated  # stock models drop to float32 in places
    is_quantized = bool(settings.get("quantization") or reference.facts["quantization"]) or stated in QUANTIZED
    # A vector's floor cannot hold quantized activations, and an engine's own checkpoint is not the reference's.
    is_followed = reference.follows_quantization and not (capture.spec and capture.spec.get("model"))
    is_followed &= isinstance(capture, LogprobCapture) or not reference.quantizes_activations
    return Setup(
        dtype=dtype if dtype in DTYPES else None,
        stated=stated,
        tf32=tf32_precision(kind or "", settings) if dtype == "float32" else None,
        device=settings.get("device"),
        quantized=is_quantized and not is_followed,
        stored_as=settings.get("stored_as", ""),
        software=settings.get("server") or kind,
    )


def rounding_in(precision: str) -> str:
    return f"rounding in {EMULATED[precision]}" if precision in EMULATED else f"{precision} rounding"


def about_unknown_dtype(stated: str | None, precision: str) -> str:
    """For an engine whose floor had to be chosen by its errors."""
    if stated in QUANTIZED:
        return f"{stated} has no rounding error that the reference could measure, so it was judged as {precision}."
    return f"No dtype was stated, so it was judged as {precision}."


def coarser(*precisions: str) -> str:
    return max(precisions, key=("float32", "tf32-attention", "tf32", "float16", "bfloat16").index)


def when_recorded(capture: Capture | LogprobCapture) -> str:
    """The end of a summary about a capture that does not come from this run."""
    day = capture.origin.get("recorded")
    return f" (From a capture recorded on {day}.)" if day else ""


def about_quantization(reference: Reference) -> list[str]:
    if not reference.follows_quantization:
        return []
    activations = " The error of its quantized activations counts as rounding." * reference.quantizes_activations
    return [f"The reference is the dequantized checkpoint, so the loss from quantizing it is not counted.{activations}"]
