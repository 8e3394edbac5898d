"""Record every stage of an engine's forward pass, and measure the error that each creates."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from numdrift.engines.hooks import spec_for_hooks
from numdrift.engines.local import LocalEngine
from numdrift.engines.reference import Reference
from numdrift.experiments.control import Control, failed, marked
from numdrift.experiments.inside import family_of, open_engine, recorded, worst_rows
from numdrift.experiments.trace import KIND, Trace
from numdrift.experiments.trace_pair import TracePair
from numdrift.inputs.parameters import check_choices
from numdrift.inputs.texts import as_texts
from numdrift.lab import Lab
from numdrift.measure.stages import differing_weights, sketch_gaps
from numdrift.outputs.embeddings.comparison import Comparison, compare
from numdrift.outputs.pairs.baseline import vectors_against
from numdrift.outputs.pairs.vectors import VectorPair
from numdrift.protocol.capture import Capture
from numdrift.protocol.channel import Message
from numdrift.protocol.devices import repeats_its_bits
from numdrift.protocol.inputs import Given, Input
from numdrift.protocol.stage_modules import TOWARD_ZERO
from numdrift.records.errors import ENGINE_FAILURES, InputError
from numdrift.records.spec import parse_spec
from numdrift.records.wording import listing, progress

CONTROL_FACTOR, CONTROL_TEXTS = 1.01, 4
DECODED = 4


def checked_rows(rows: Sequence[int | str], texts: Sequence[Input]) -> list[int]:
    if isinstance(rows, str) or not all(str(row).isdecimal() and int(row) < len(texts) for row in rows):
        raise InputError(f"`rows` takes row numbers from 0 to {len(texts) - 1}, such as 3,17.")
    return list(dict.fromkeys(map(int, rows)))


def trace_layers(
    lab: Lab,
    engine: Any,
    texts: Sequence[Given] | None = None,
    rows: Sequence[int | str] = (),
    follow: int = 3,
    new_tokens: int = DECODED,
    against: Any = None,
    expect: str = "",
) -> Trace | TracePair:
    """Run the whole batch, and follow `rows`, or else the `follow` worst texts, through every stage.

    `engine` is a `vllm` or `hf` spec, or a `file` that names the capture of an earlier trace. So is `against`, whose
    stages then take the reference's place. A generator is also followed through `new_tokens` decode steps.
    """
    check_choices("expect", [expect] if expect else [], ["identical"])
    if expect and not against:
        raise InputError("With `expect`, name the engine to compare `against`.")
    spec, inputs = open_engine(lab, engine, texts, KIND)
    chosen, baseline = checked_rows(rows, inputs), against and open_engine(lab, against, inputs, KIND)[0]
    capture = lab.bench.capture(spec, inputs) if spec.is_live else recorded(lab, spec, inputs)
    if baseline:
        pair = vectors_against(lab.bench, capture, baseline, bool(expect))
        _refuse_other_rows(chosen, pair.capture, pair.against)
        return _trace_pair(lab, pair, chosen or worst_rows(pair, follow), new_tokens)
    comparison = compare(lab.reference, capture)
    if not spec.is_live:
        _refuse_other_rows(chosen, capture)
        return Trace(comparison)
    steps = _room_to_decode(comparison, new_tokens)
    return _trace(lab, comparison, chosen or worst_rows(comparison, follow), new_tokens=steps)


def _refuse_other_rows(chosen: list[int], *captures: Capture) -> None:
    for capture in captures:
        if capture.inside and not set(chosen) <= set(followed := capture.inside.body["rows"]):
            raise InputError(
                f"{capture.spec.subject} is a saved trace of rows {listing(followed)}. Leave `rows` out, or trace the"
                " engine again."
            )


def _room_to_decode(comparison: Comparison, wanted: int) -> int:
    if not comparison.are_logits:
        return 0
    captures = [capture for capture in (comparison.capture, comparison.against) if capture]
    limit = min(capture.settings.get("max_length") or 2**31 for capture in captures)
    return max(0, min(wanted, limit - int(comparison.lengths.max()) - 1))


def _trace_pair(lab: Lab, pair: VectorPair, rows: list[int], new_tokens: int) -> TracePair:
    """A side that was traced earlier decides which rows are followed, and how far."""
    captures, steps = [pair.capture, pair.against], _room_to_decode(pair, new_tokens)
    for earlier in (capture.inside.body for capture in captures if capture.inside):
        rows, steps = earlier["rows"], len((earlier.get("decoded") or [[]])[0])
    for number in (1, 0):  # the baseline ran last, and may still be loaded
        if captures[number].spec.is_live:
            own = pair.judged[number] if pair.judged else replace(pair, capture=captures[number])
            captures[number] = _trace(lab, own, rows, new_tokens=steps, moves=number == 1 and not pair.judged).capture
    judged = [replace(side, capture=capture) for side, capture in zip(pair.judged, captures)]
    traced = TracePair(replace(pair, capture=captures[0], against=captures[1], judged=judged))
    _ = traced.findings  # any error belongs to this call
    return traced


def _trace(
    lab: Lab,
    comparison: Comparison,
    rows: list[int],
    plant: tuple[str, float] | None = None,
    new_tokens: int = 0,
    moves: bool = False,
) -> Trace:
    """With `moves`, it also measures how far each stage moves when the followed texts are sent by themselves."""
    users, setup, family, reference = comparison.capture, comparison.setup, family_of(lab), lab.reference
    hooked, changes = spec_for_hooks(users.spec, users.settings)
    engine = lab.bench.local_engine(hooked)
    untraced = prefilled = engine.embed(users.inputs) if changes else users
    if new_tokens:
        untraced = Capture.from_message(engine.call("decode", texts=users.inputs, new_tokens=new_tokens), users.inputs)
    progress(f"{users.spec.subject}: tracing rows {listing(rows)} inside the batch of {len(users.inputs)}")
    precision = setup.tf32 or setup.dtype or "float32"
    with tempfile.TemporaryDirectory(dir=lab.bench.folder, prefix=".trace-") as folder:
        request = {"texts": users.inputs, "keep": rows, "folder": folder, "plant": plant, "new_tokens": new_tokens}
        reply = engine.call("trace", family=family, **request)
        traced, report = Capture.from_message(reply, users.inputs), reply.body["trace"]
        # A layer that is split over ranks, or holds an adapter, cannot be called by itself.
        theirs = (
            {} if report["left_out"] or hooked.get("adapter") else engine.call("fingerprints", family=family).arrays
        )
        sketched = list(report["tokens_by_stage"])
        checks = self_checks(traced, rows, report, sketched)
        if not plant:
            checks["the hooks leave the output unchanged"] = _is_unchanged(traced, untraced, comparison)
        arrays = engine.call("sketch", folder=folder, rows=rows, stages=sketched).arrays if all(checks.values()) else {}
        stages, weights = list[str](), dict[str, np.ndarray]()
        if reference.runs:
            place = {"precision": precision, "device": reference.device_for(setup.device)}
            ours = reference.cached("fingerprints", **place)
            checks, weights = checks | self_checks(traced, rows, report, ours.body["stages"]), ours.arrays
            if all(checks.values()):
                cuts = TOWARD_ZERO if traced.settings.get("cuts_toward_zero") else ""
                stages, errors = _stage_errors(reference, traced, rows, folder, place | {"precision": precision + cuts})
                arrays |= errors
    body = {
        "kind": KIND,
        "rows": rows,
        "precision": precision,
        "checks": checks,
        "stages": stages,
        "sketched": sketched,
        "detailed": report["detailed"],
        "differing_weights": differing_weights(weights, theirs, precision),
        "weights_compared": len(weights.keys() & theirs.keys()),
        "changes": changes,
        "planted": bool(plant),
        "is_split": bool(report["left_out"]),
        "decoded": [ids[len(ids) - new_tokens :].tolist() for ids in ((traced.token_ids or [])[row] for row in rows)],
    }
    if changes:
        arrays["hooked_vectors"] = prefilled.vectors
    token_ids = [ids[: len(ids) - new_tokens] for ids in traced.token_ids or []]
    capture = replace(users, token_ids=token_ids, inside=Message(body, arrays), path=None)
    if moves and all(checks.values()):
        arrays["movement"] = _movement(lab, engine, capture, new_tokens)
    return Trace(replace(comparison, capture=capture))


def _movement(lab: Lab, engine: LocalEngine, traced: Capture, new_tokens: int) -> np.ndarray:
    """By stage, the mean gap of the prompts' tokens."""
    assert traced.inside and traced.token_ids
    body, before = traced.inside.body, traced.inside.arrays
    texts, keep = [traced.inputs[row] for row in reversed(body["rows"])], list(range(len(body["rows"])))
    with tempfile.TemporaryDirectory(dir=lab.bench.folder, prefix=".trace-") as folder:
        request = {"texts": texts, "keep": keep, "folder": folder, "plant": None, "new_tokens": new_tokens}
        engine.call("trace", family=family_of(lab), **request)
        after = engine.call("sketch", folder=folder, rows=keep, stages=body["sketched"]).arrays
    gaps = []
    for number, row in enumerate(reversed(body["rows"])):
        in_prompt = before[f"positions/{row}"] < len(traced.token_ids[row])
        gaps.append(sketch_gaps(after[f"sketch/{number}"], before[f"sketch/{row}"])[:, in_prompt])
    return np.concatenate(gaps, 1).mean(1)


def _stage_errors(
    reference: Reference, traced: Capture, rows: list[int], folder: str, place: dict[str, str]
) -> tuple[list[str], dict[str, np.ndarray]]:
    """The activations are large and stay behind; the capture keeps five numbers for each stage and token."""
    ids, request = traced.token_ids or [], {"recipe": asdict(reference.recipe), "folder": folder, **place}
    replies = [
        reference.call(
            "stage_errors",
            vector=traced.vectors[row],
            row=row,
            ids=ids[row].tolist(),
            text=traced.inputs[row],
            **request,
        )
        for row in rows
    ]
    arrays = {}
    for name in replies[0].body["stages"]:
        parts = [reply.arrays[name] for reply in replies]
        arrays[f"errors/{name}"] = np.concatenate(parts, 1).astype(np.float32)
        arrays[f"counts/{name}"] = np.array([part.shape[1] for part in parts], np.int32)
    return replies[0].body["stages"], arrays


def self_checks(capture: Capture, rows: list[int], report: dict[str, Any], expected: list[str]) -> dict[str, bool]:
    """An empty or misaligned trace would look like a pass."""
    ids = [(capture.token_ids or [])[row].tolist() for row in rows]
    expected = [stage for stage in expected if not stage.endswith(tuple(report.get("left_out", ())))]
    if not report["detailed"]:
        expected = [stage for stage in expected if stage.endswith(("embeddings", ".output"))]
    is_whole = all(report["tokens_by_stage"].get(stage) == sum(map(len, ids)) for stage in expected)
    checks = {"every stage was captured, for every token": is_whole}
    if any(report["token_ids"]):
        checks["the captured rows hold the texts' token ids"] = report["token_ids"] == ids
    if any(report["positions"]):
        checks["the captured rows hold consecutive positions"] = all(
            positions and (np.diff(positions) == 1).all() for positions in report["positions"]
        )
    return checks


def _is_unchanged(traced: Capture, untraced: Capture, comparison: Comparison) -> bool:
    """The same bits; on a GPU, where some kernels do not repeat, within rounding error."""
    if repeats_its_bits(traced.settings["device"]):
        return np.array_equal(traced.vectors, untraced.vectors, equal_nan=True)
    return not (comparison.metric.distance(traced.vectors, untraced.vectors) > np.sqrt(2) * comparison.allowed).any()


def trace_control(lab: Lab, texts: Sequence[Given], seed: int = 0) -> Control:
    """Scale one stage of transformers a little, and see whether the trace finds it."""
    reference = lab.reference
    stages = reference.cached("fingerprints", precision="float32", device=reference.device_for(None)).body["stages"]
    stage = str(np.random.default_rng(seed).choice(stages[len(stages) // 4 : -len(stages) // 4]))
    spec = parse_spec({"kind": "hf", "dtype": "float32", "label": f"planted control: {stage} times {CONTROL_FACTOR}"})
    shortest = sorted(as_texts(texts[:20]), key=lambda text: text.characters)[:CONTROL_TEXTS]
    try:
        comparison = compare(reference, lab.bench.capture(spec, shortest))
        trace = _trace(lab, comparison, worst_rows(comparison, 3), (stage, CONTROL_FACTOR))
    except ENGINE_FAILURES as error:
        return failed(spec.subject, error)
    caught = trace.finding.where == stage and trace.verdict == "defect"
    return Control(
        f"The planted fault was {'' if caught else 'NOT '}located.", [marked(trace.finding, caught)], [trace]
    )
