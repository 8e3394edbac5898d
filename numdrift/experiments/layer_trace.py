"""Record every stage of an engine's forward pass, and measure the error that each creates."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from numdrift.engines.hooks import spec_for_hooks
from numdrift.engines.reference import Reference
from numdrift.experiments.control import Control, failed, marked
from numdrift.experiments.inside import family_of, open_engine, recorded, worst_rows
from numdrift.experiments.trace import KIND, Trace
from numdrift.lab import Lab
from numdrift.measure.errors import relative_error
from numdrift.measure.stages import differing_weights
from numdrift.outputs.embeddings.comparison import Comparison, compare
from numdrift.protocol.capture import Capture
from numdrift.protocol.channel import Message
from numdrift.protocol.devices import repeats_its_bits
from numdrift.records.errors import ENGINE_FAILURES, InputError
from numdrift.records.spec import parse_spec
from numdrift.records.wording import listing, progress

CONTROL_FACTOR, CONTROL_TEXTS = 1.01, 4
DECODED = 4


def checked_rows(rows: Sequence[int | str], texts: Sequence[str]) -> list[int]:
    if not all(str(row).isdecimal() and int(row) < len(texts) for row in rows):
        raise InputError(f"`rows` takes row numbers from 0 to {len(texts) - 1}, such as 3,17.")
    return list(dict.fromkeys(map(int, rows)))


def trace_layers(
    lab: Lab,
    engine: Any,
    texts: list[str] | None = None,
    rows: Sequence[int | str] = (),
    follow: int = 3,
    new_tokens: int = DECODED,
) -> Trace:
    """Run the whole batch, and follow `rows`, or else the `follow` worst texts, through every stage.

    `engine` is a `vllm` or `hf` spec, or a `file` that names the capture of an earlier trace. A generator is
    also followed through `new_tokens` decode steps.
    """
    spec, texts = open_engine(lab, engine, texts, KIND)
    if not spec.is_live:
        return Trace(compare(lab.reference, recorded(lab, spec, texts)))
    chosen = checked_rows(rows, texts)
    comparison = compare(lab.reference, lab.bench.capture(spec, texts))
    limit = comparison.capture.settings.get("max_length") or lab.reference.max_length
    room = max(0, limit - int(comparison.lengths.max()) - 1) if comparison.are_logits else 0
    return _trace(lab, comparison, chosen or worst_rows(comparison, follow), new_tokens=min(new_tokens, room))


def _trace(
    lab: Lab, comparison: Comparison, rows: list[int], plant: tuple[str, float] | None = None, new_tokens: int = 0
) -> Trace:
    users, setup, family = comparison.capture, comparison.setup, family_of(lab)
    hooked, changes = spec_for_hooks(comparison.spec, users.settings)
    engine = lab.bench.local_engine(hooked)
    untraced = prefilled = engine.embed(users.texts) if changes else users
    if new_tokens:
        untraced = Capture.from_message(engine.call("decode", texts=users.texts, new_tokens=new_tokens), users.texts)
    progress(f"{comparison.subject}: tracing rows {listing(rows)} inside the batch of {len(users.texts)}")
    precision = setup.tf32 or setup.dtype or "float32"
    place = {"precision": precision, "device": lab.reference.device_for(setup.device)}
    with tempfile.TemporaryDirectory(dir=lab.bench.folder, prefix=".trace-") as folder:
        request = {"texts": users.texts, "keep": rows, "folder": folder, "plant": plant, "new_tokens": new_tokens}
        reply = engine.call("trace", family=family, **request)
        traced, report = Capture.from_message(reply, users.texts), reply.body["trace"]
        # A layer that is split over ranks, or holds an adapter, cannot be called by itself.
        theirs = (
            {} if report["left_out"] or hooked.get("adapter") else engine.call("fingerprints", family=family).arrays
        )
        ours = lab.reference.cached("fingerprints", **place)
        checks = self_checks(traced, rows, report, ours.body["stages"])
        if not plant:
            checks["the hooks leave the output unchanged"] = _is_unchanged(traced, untraced, comparison)
        stages, arrays = _stage_errors(lab.reference, traced, rows, folder, place) if all(checks.values()) else ([], {})
    body = {
        "kind": KIND,
        "rows": rows,
        "precision": precision,
        "checks": checks,
        "stages": stages,
        "detailed": report["detailed"],
        "differing_weights": differing_weights(ours.arrays, theirs, precision),
        "weights_compared": len(ours.arrays.keys() & theirs.keys()),
        "changes": changes,
        "planted": bool(plant),
        "is_split": bool(report["left_out"]),
        "decoded": [ids[len(ids) - new_tokens :].tolist() for ids in ((traced.token_ids or [])[row] for row in rows)],
    }
    if changes:
        arrays["hooked_vectors"] = prefilled.vectors
    capture = replace(
        users,
        token_ids=[ids[: len(ids) - new_tokens] for ids in traced.token_ids or []],
        inside=Message(body, arrays),
        path=None,
    )
    return Trace(replace(comparison, capture=capture))


def _stage_errors(
    reference: Reference, traced: Capture, rows: list[int], folder: str, place: dict[str, str]
) -> tuple[list[str], dict[str, np.ndarray]]:
    """The activations are large and stay behind; the capture keeps five numbers for each stage and token."""
    ids, request = traced.token_ids or [], {"recipe": asdict(reference.recipe), "folder": folder, **place}
    replies = [
        reference.call("stage_errors", vector=traced.vectors[row], row=row, ids=ids[row].tolist(), **request)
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
    return not (relative_error(traced.vectors, untraced.vectors) > np.sqrt(2) * comparison.allowed).any()


def trace_control(lab: Lab, texts: list[str], seed: int = 0) -> Control:
    """Scale one stage of transformers a little, and see whether the trace finds it."""
    reference = lab.reference
    stages = reference.cached("fingerprints", precision="float32", device=reference.device_for(None)).body["stages"]
    stage = str(np.random.default_rng(seed).choice(stages[len(stages) // 4 : -len(stages) // 4]))
    spec = parse_spec({"kind": "hf", "dtype": "float32", "label": f"planted control: {stage} times {CONTROL_FACTOR}"})
    try:
        comparison = compare(reference, lab.bench.capture(spec, sorted(texts[:20], key=len)[:CONTROL_TEXTS]))
        trace = _trace(lab, comparison, worst_rows(comparison, 3), (stage, CONTROL_FACTOR))
    except ENGINE_FAILURES as error:
        return failed(spec.subject, error)
    caught = trace.finding.where == stage and trace.verdict == "defect"
    return Control(
        f"The planted fault was {'' if caught else 'NOT '}located.", [marked(trace.finding, caught)], [trace]
    )
