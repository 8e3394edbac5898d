"""What a capture says about how its engine computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from numdrift.engines.engine import Software
from numdrift.engines.keys import DTYPES, QUANTIZED
from numdrift.engines.kinds import made_by, software_of
from numdrift.engines.local import checkpoint_of, config_given
from numdrift.engines.reference import Reference
from numdrift.measure.floor import EMULATED
from numdrift.method.case import Suspects
from numdrift.outputs.placement import Placement
from numdrift.protocol.capture import Capture
from numdrift.records.captures import LogprobCapture
from numdrift.records.sentences import Public, Sentence, say

AnyCapture = Capture | LogprobCapture
FINEST_FIRST = ("float32", "tf32-attention", "tf32", "float16", "bfloat16")


@dataclass(frozen=True)
class Setup:
    stated: str | None  # what the engine or the user calls its dtype, which may also be a quantized type
    quantized: bool  # with a loss that the reference does not have
    software: Software  # which engine it is, as far as known; advice must fit it
    tf32: str | None = None  # the emulated arithmetic that applies if the engine is less exact than float32
    device: str | None = None
    stored_as: str = ""

    @property
    def dtype(self) -> str | None:
        return dtype_of(self.stated)

    @property
    def precisions(self) -> tuple[str, ...]:
        """Those that the engine may compute in, the finest first."""
        if self.dtype is None:
            return DTYPES
        return (self.dtype, self.tf32) if self.tf32 else (self.dtype,)


def dtype_of(stated: str | None) -> str | None:
    """Whose rounding error applies; None if unknown."""
    if stated == "float64":
        return "float32"  # stock models drop to float32 in places
    return stated if stated in DTYPES else None


def setup_of(capture: AnyCapture, reference: Reference) -> Setup:
    settings = capture.settings
    stated = settings.get("dtype")
    is_quantized = bool(settings.get("quantization") or reference.facts["quantization"]) or stated in QUANTIZED
    return Setup(
        stated=stated,
        quantized=is_quantized and not _follows_quantization(reference, capture),
        software=software_of(capture),
        tf32=made_by(capture.origin).tf32_precision(settings) if dtype_of(stated) == "float32" else None,
        device=settings.get("device"),
        stored_as=settings.get("stored_as", ""),
    )


def _follows_quantization(reference: Reference, capture: AnyCapture) -> bool:
    if capture.spec and capture.spec.get("model"):  # the engine's own checkpoint is not the reference's
        return False
    if isinstance(capture, Capture) and reference.quantizes_activations:  # a vector's floor cannot hold their error
        return False
    return reference.follows_quantization


def suspects_of(
    capture: AnyCapture, reference: Reference, prompts: Sequence[str] = (), placement: Placement | None = None
) -> Suspects:
    """What the engine's spec or capture says that it has in place of the reference's."""
    held, ours = checkpoint_of(capture.spec, reference.model), reference.model.source
    resolved = capture.config if isinstance(capture, LogprobCapture) else {}
    is_other = (held.source.name, held.source.revision) != (ours.name, ours.revision)
    return Suspects(
        config=resolved or config_given(capture.spec, reference.model),
        checkpoints=(held.checkpoint,) if is_other else (),
        adapters=() if held.source.adapter in ("", ours.adapter) else (held.source.adapter,),
        prompts=tuple(prompts),
        rewirings=tuple(placement.rewirings) if placement else (),
        is_own_code=capture.spec.function is not None,
    )


def coarser(*precisions: str) -> str:
    return max(precisions, key=FINEST_FIRST.index)


def rounding_in(precision: str) -> Sentence:
    if precision in EMULATED:
        return say("rounding in {}", Public(EMULATED[precision]))
    return say("{} rounding", Public(precision))


def when_recorded(*captures: AnyCapture | None) -> Sentence:
    """The end of a summary about a capture that does not come from this run."""
    for capture in filter(None, captures):
        if day := capture.origin.get("recorded"):
            return say("(From a capture recorded on {}.)", Public(day))
    return Sentence()
