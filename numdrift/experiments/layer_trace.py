"""Record every stage of an engine's forward pass, and measure the error that each creates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from numdrift.compare.vectors.comparison import VectorComparison
from numdrift.compare.vectors.judging import compare_vectors, vectors_against
from numdrift.engines.local import spec_for_hooks
from numdrift.engines.recorded import rows_recorded
from numdrift.engines.spec import parse_spec
from numdrift.experiments.control import Control, control_of, failed
from numdrift.experiments.inside import is_recorded, open_engine, recorded, worst_rows
from numdrift.experiments.trace import KIND, LINED_UP, StoredTrace, Trace
from numdrift.experiments.trace_pair import TracePair
from numdrift.experiments.trace_record import RecordTrace, trace_record
from numdrift.inputs.parameters import check_choices
from numdrift.inputs.texts import as_texts
from numdrift.lab import AnyEngine, Lab
from numdrift.measure.stages import differing_weights, sketch_gaps
from numdrift.outputs.placement import Inspection
from numdrift.outputs.stage import activations_folder
from numdrift.protocol.capture import Capture
from numdrift.protocol.channel import Message
from numdrift.protocol.inputs import Given, Input
from numdrift.records.errors import ENGINE_FAILURES, InputError
from numdrift.records.progress import progress
from numdrift.records.sentences import say
from numdrift.records.wording import listing

CONTROL_FACTOR = 1.01
CONTROL_TEXTS = 4
DECODED = 4  # decode steps of a generator, by default


def checked_rows(rows: Sequence[int | str], texts: Sequence[Input]) -> list[int]:
    if isinstance(rows, str) or not all(str(row).isdecimal() and int(row) < len(texts) for row in rows):
        raise InputError(f"`rows` takes row numbers from 0 to {len(texts) - 1}, such as 3,17.")
    return list(dict.fromkeys(map(int, rows)))


def trace_layers(
    lab: Lab,
    engine: AnyEngine,
    texts: Sequence[Given] | None = None,
    rows: Sequence[int | str] = (),
    follow: int = 3,
    new_tokens: int = DECODED,
    against: AnyEngine | None = None,
    expect: str = "",
) -> Trace | TracePair | RecordTrace:
    """Run the whole batch, and follow `rows`, or else the `follow` worst texts, through every stage.

    `engine` is a `vllm` or `hf` spec, or a `file` that names the capture of an earlier trace. So is `against`, whose
    stages then take the reference's place. A generator is also followed through `new_tokens` decode steps.

    `engine` may also be a `file` of `nd.record`, or your own module or function.
    """
    check_choices("expect", [expect] if expect else [], ["identical"])
    if expect and not against:
        raise InputError("With `expect`, name the engine to compare `against`.")
    if is_recorded(spec := lab.engine(engine)) or (against and is_recorded(lab.engine(against))):
        if against:
            raise InputError(
                "A record, a module or a function is traced only against the reference. Leave `against` out."
            )
        inputs = as_texts(texts or []) if spec.function else []
        return trace_record(lab, spec, inputs, checked_rows(rows, inputs), follow)
    spec, inputs = open_engine(lab, spec, texts, KIND)
    chosen = checked_rows(rows, inputs)
    baseline = open_engine(lab, against, inputs, KIND)[0] if against else None
    capture = lab.bench.capture(spec, inputs) if spec.is_live else recorded(lab, spec, inputs)
    if baseline:
        pair = vectors_against(lab.bench, capture, baseline, bool(expect))
        _refuse_other_rows(chosen, pair.capture, pair.against)
        return _trace_pair(lab, pair, chosen or worst_rows(pair, follow), new_tokens)
    comparison = compare_vectors(lab.reference, capture)
    if not spec.is_live:
        _refuse_other_rows(chosen, capture)
        return Trace(comparison)
    steps = _room_to_decode(comparison, new_tokens)
    return _trace(lab, comparison, chosen or worst_rows(comparison, follow), new_tokens=steps)


def _refuse_other_rows(chosen: list[int], *captures: Capture | None) -> None:
    for capture in captures:
        if capture and capture.inside and not set(chosen) <= set(followed := StoredTrace(capture).rows):
            raise InputError(
                say(
                    "{} is a saved trace of rows {}. Leave `rows` out, or trace the engine again.",
                    capture.spec.capitalized_name,
                    listing(followed),
                )
            )


def _room_to_decode(comparison: VectorComparison, wanted: int) -> int:
    if not comparison.are_logits:
        return 0
    captures = [capture for capture in (comparison.capture, comparison.against) if capture]
    limit = min(capture.settings.get("max_length") or 2**31 for capture in captures)
    return max(0, min(wanted, limit - int(comparison.lengths.max()) - 1))


def _trace_pair(lab: Lab, pair: VectorComparison, rows: list[int], new_tokens: int) -> TracePair:
    """A side that was traced earlier decides which rows are followed, and how far."""
    assert pair.pair
    capture, against = pair.capture, pair.pair.against
    steps = _room_to_decode(pair, new_tokens)
    for earlier in (StoredTrace(side) for side in (capture, against) if side.inside):
        rows, steps = earlier.rows, earlier.decode_steps
    own, baseline = pair.judged or (pair, replace(pair, capture=against))
    if against.spec.is_live:  # first, since it ran last and may still be loaded
        against = _trace(lab, baseline, rows, new_tokens=steps).capture
        if not pair.judged:
            against = _with_movement(lab, against)
    if capture.spec.is_live:
        capture = _trace(lab, own, rows, new_tokens=steps).capture
    judged = [replace(side, capture=traced) for side, traced in zip(pair.judged, (capture, against))]
    result = TracePair(replace(pair, capture=capture, pair=replace(pair.pair, against=against, judged=judged)))
    _ = result.findings  # any error belongs to this call
    return result


def _trace(
    lab: Lab, comparison: VectorComparison, rows: list[int], plant: tuple[str, float] | None = None, new_tokens: int = 0
) -> Trace:
    """Run the comparison's batch again under hooks. `plant` names a module, and a factor to spoil it with."""
    original, setup, reference = comparison.capture, comparison.setup, lab.reference
    inputs, precision = original.inputs, setup.tf32 or setup.dtype or "float32"
    hooked, changes = spec_for_hooks(original.spec, original.settings)
    engine = lab.bench.local_engine(hooked)

    # What the engine gives without hooks: once it has been changed to allow them, and after the decode steps.
    arrays: dict[str, np.ndarray] = {}
    untraced = original
    if changes:
        untraced = engine.embed(inputs)
        arrays["hooked_vectors"] = untraced.vectors
    if new_tokens:
        untraced = Capture.from_message(engine.call("decode", texts=inputs, new_tokens=new_tokens), inputs)

    progress(f"{original.spec.name}: tracing rows {listing(rows)} inside the batch of {len(inputs)}")
    measured = Message({"stages": []})
    engines_weights: dict[str, np.ndarray] = {}
    expected_weights: dict[str, np.ndarray] = {}
    with activations_folder(lab.bench) as folder:
        reply = engine.call("trace", texts=inputs, keep=rows, folder=folder, plant=plant, new_tokens=new_tokens)
        traced = Capture.from_message(reply, inputs)
        assert traced.inside
        report = traced.inside.body
        if not hooked.get("adapter"):  # a layer with one cannot be called by itself
            engines_weights = engine.call("fingerprints").arrays
        checks = self_checks(traced, rows, report)
        if not plant:
            checks["the hooks leave the output unchanged"] = _is_unchanged(traced, untraced, comparison)
        if reference.runs and all(checks.values()):
            device = reference.device_for(setup.device)
            expected_weights = reference.cached("fingerprints", precision=precision, device=device).arrays
            inspection = Inspection(reference, precision, device, bool(traced.settings.get("cuts_toward_zero")))
            measured = inspection.measured(rows_recorded(traced, rows), rows)
            checks[LINED_UP] = measured.body["is_lined_up"]
    arrays |= traced.inside.arrays | measured.arrays

    prompts = [ids[: len(ids) - new_tokens] for ids in traced.token_ids or []]
    decoded = [ids[len(ids) - new_tokens :] for ids in traced.token_ids or []]
    body = {
        "kind": KIND,
        "rows": rows,
        "precision": precision,
        "checks": checks,
        **measured.body,
        "sketched": report["sketched"],
        "differing_weights": differing_weights(expected_weights, engines_weights, precision),
        "weights_compared": len(expected_weights.keys() & engines_weights.keys()),
        "changes": changes,
        "planted": bool(plant),
        "decoded": [decoded[row].tolist() for row in rows],
    }
    capture = replace(original, token_ids=prompts, inside=Message(body, arrays), path=None)
    return Trace(replace(comparison, capture=capture))


def _with_movement(lab: Lab, traced: Capture) -> Capture:
    """Adds how far each stage moves, on average over the prompts' tokens, when only the batch changes.

    Without a reference, that is the estimate of rounding error. The followed texts are sent by themselves, reversed.
    """
    before = StoredTrace(traced)
    if before.failed_checks:
        return traced
    engine = lab.bench.local_engine(spec_for_hooks(traced.spec, traced.settings)[0])
    rows = before.rows[::-1]
    places = list(range(len(rows)))
    with activations_folder(lab.bench) as folder:
        request = {"texts": [traced.inputs[row] for row in rows], "keep": places, "new_tokens": before.decode_steps}
        again = Capture.from_message(engine.call("trace", folder=folder, **request), [])
    after = StoredTrace(again).arrays
    gaps = []
    for place, row in enumerate(rows):
        in_prompt = before.arrays[f"positions/{row}"] < len(before.tokens_of(row)) - before.decode_steps
        gaps.append(sketch_gaps(after[f"sketch/{place}"], before.arrays[f"sketch/{row}"])[:, in_prompt])
    movement = np.concatenate(gaps, 1).mean(1)
    return replace(traced, inside=Message(before.body, {**before.arrays, "movement": movement}))


def self_checks(capture: Capture, rows: list[int], report: dict[str, Any]) -> dict[str, bool]:
    """An empty or misaligned trace would look like a pass."""
    ids = [(capture.token_ids or [])[row].tolist() for row in rows]
    checks = {"every token was recorded": report["tokens"] == list(map(len, ids))}
    if any(report["token_ids"]):
        checks["the captured rows hold the texts' token ids"] = report["token_ids"] == ids
    if any(report["positions"]):
        checks["the captured rows hold consecutive positions"] = all(
            positions and (np.diff(positions) == 1).all() for positions in report["positions"]
        )
    return checks


def _is_unchanged(traced: Capture, untraced: Capture, comparison: VectorComparison) -> bool:
    """Within rounding error: a compiled function runs eagerly in a trace, and some kernels of a GPU do not repeat."""
    return not (comparison.metric.distance(traced.vectors, untraced.vectors) > np.sqrt(2) * comparison.allowed).any()


def trace_control(lab: Lab, texts: Sequence[Given], seed: int = 0) -> Control:
    """Scale one stage of transformers a little, and see whether the trace finds it."""
    reference = lab.reference
    stages = reference.cached("linear_stages", device=reference.device_for(None)).body["stages"]
    middle_half = list(stages)[len(stages) // 4 : -len(stages) // 4]
    stage = stages[module := str(np.random.default_rng(seed).choice(middle_half))]
    spec = parse_spec({"kind": "hf", "dtype": "float32", "label": f"planted control: {stage} times {CONTROL_FACTOR}"})
    shortest = sorted(as_texts(texts[:20]), key=lambda text: text.characters)[:CONTROL_TEXTS]
    try:
        comparison = compare_vectors(reference, lab.bench.capture(spec, shortest))
        trace = _trace(lab, comparison, worst_rows(comparison, 3), (module, CONTROL_FACTOR))
    except ENGINE_FAILURES as error:
        return failed(spec.subject, error)
    return control_of(
        trace,
        trace.finding.where == stage and trace.verdict == "defect",
        if_caught=say("The planted fault was located."),
        if_missed=say("The planted fault was NOT located."),
    )
