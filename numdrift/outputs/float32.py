"""Run a live engine again in float32, since small faults hide in the rounding error of half precision."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from numdrift.engines.bench import Bench
from numdrift.protocol import devices
from numdrift.records.errors import EngineError
from numdrift.records.results import Finding, unjudged
from numdrift.records.spec import EngineSpec

T = TypeVar("T")


def in_float32(bench: Bench, comparison: Any, capture: Callable[[EngineSpec], T]) -> T | Finding | None:
    """What `capture` gives in float32, or the `not-run` finding that says why not. None where no such run applies."""
    spec, setup, facts = comparison.spec, comparison.setup, bench.reference.facts
    if "float32" in (setup.dtype, comparison.precision) or setup.quantized:
        return None
    hidden = "faults as large as a change of expert" if facts["has_experts"] else "small faults"
    loss = f"so {hidden} could hide in the rounding error of {comparison.precision}"
    if not spec.is_local:
        why = f"numdrift cannot switch this engine to float32, {loss}. Run it in float32 too."
        return Finding("", "not-run", why) if facts["has_experts"] and spec.is_live else None
    wider = spec.changed(dtype="float32")
    if not devices.fits(devices.cards(spec.get("env")), bench.local_engine(wider).size, wider.options):
        return Finding("", "not-run", f"In float32 the model does not fit into memory, {loss}.")
    try:
        return capture(wider)
    except EngineError as error:
        why = f"The engine could not run in float32, {loss}: {error}"
    if comparison.tolerance or facts["quantization"]:  # many quantized kernels take half precision only
        return Finding("", "not-run", why)
    return unjudged("", f"{why.rstrip('.')}. To pass without that run, set `tolerance`.")
