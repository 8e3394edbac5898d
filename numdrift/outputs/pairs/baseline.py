"""Have the other side of a pair answer what the first was asked, and compare the two."""

from __future__ import annotations

from dataclasses import replace

from numdrift.engines.bench import Bench
from numdrift.engines.saved import read_recorded
from numdrift.outputs.embeddings.replay import edited_reference
from numdrift.outputs.logprobs.capturing import GenerationSettings, capture_generator, with_given_text
from numdrift.outputs.pairs.logprobs import LogprobPair, compare_generators
from numdrift.outputs.pairs.sides import as_other_side, refuse_other_models, refuse_other_texts
from numdrift.outputs.pairs.vectors import VectorPair, compare_engines, with_movement, without_probes
from numdrift.protocol.capture import Capture
from numdrift.records.errors import EngineError
from numdrift.records.logprob_captures import LogprobCapture, load_logprob_capture
from numdrift.records.spec import EngineSpec


def _apart(spec: EngineSpec, first: EngineSpec) -> EngineSpec:
    """An engine against itself must run twice."""
    return replace(spec, subject=f"{spec.subject} (2)") if spec.subject == first.subject else spec


def vectors_against(bench: Bench, capture: Capture, other: Capture | EngineSpec, exact: bool) -> VectorPair:
    refuse_other_models(bench.model, capture.spec, other if isinstance(other, EngineSpec) else other.spec)
    with as_other_side():
        if isinstance(other, EngineSpec):
            spec, asked = _apart(other, capture.spec), capture if other.is_live else without_probes(capture)
            bench.check([spec], without_probes(capture).inputs)
            other = _embedded_like(bench, spec, asked)
            bench.check_origin(other)
        if not bench.reference.runs:
            other = with_movement(bench, other)
    replays = [side.spec for side in (other, capture) if side.spec.kind == "replay"]
    # A bug can change how much rounding error there is.
    reference = edited_reference(bench, replays[0].get("changes")) if replays else bench.reference
    return compare_engines(reference, capture, other, exact)


def _embedded_like(bench: Bench, spec: EngineSpec, like: Capture) -> Capture:
    """The user's texts alone, if the engine does not take the probes that the first side took."""
    try:
        return replace(bench.capture(spec, like.inputs, bool(like.probes)), probes=like.probes)
    except EngineError as error:
        if not like.probes:
            raise
        return replace(bench.capture(spec, without_probes(like).inputs, True), refused={"unusual": error})


def generator_against(
    bench: Bench, capture: LogprobCapture, other: LogprobCapture | EngineSpec, mode: str, exact: bool
) -> LogprobPair:
    """Where the texts fork, a side that can still be asked scores the other's."""
    refuse_other_models(bench.model, capture.spec, other if isinstance(other, EngineSpec) else other.spec)
    if isinstance(other, EngineSpec):
        with as_other_side():
            other = _generated_like(bench, _apart(other, capture.spec), capture, mode)
    refuse_other_texts(capture, other)
    if capture.main_sequences != other.main_sequences:
        if other.spec.is_live and not other.spec.function:
            other = with_given_text(bench, other, capture.main_sequences)
        elif capture.spec.is_live and not capture.spec.function:
            capture = with_given_text(bench, capture, other.main_sequences)
    pair = compare_generators(bench.reference, capture, other, mode, exact)
    _ = pair.findings  # the work, and any error, belongs to this call
    return pair


def _generated_like(bench: Bench, spec: EngineSpec, like: LogprobCapture, mode: str) -> LogprobCapture:
    if not spec.is_live:
        saved = replace(read_recorded(spec, load_logprob_capture), spec=spec)
        bench.check_origin(saved)
        return saved
    written = max(1, *(len(row.tokens) for row in like.generations["greedy"].rows))
    asked = like.asked or GenerationSettings.checked({"new_tokens": written})
    return capture_generator(bench, spec, like.inputs, asked, mode, like=like, samples="sampled" in like.generations)
