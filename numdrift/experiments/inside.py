"""What both experiments that look inside an engine need: an engine whose hooks fire, and texts worth following."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numdrift.engines.saved import require_file, texts_of
from numdrift.inputs.texts import as_texts
from numdrift.lab import Lab
from numdrift.outputs.embeddings.comparison import Comparison
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Given, Input
from numdrift.records.captures import inside_kind
from numdrift.records.errors import InputError
from numdrift.records.files import user_path
from numdrift.records.spec import EngineSpec

PARALLEL_KEYS = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")


def family_of(lab: Lab) -> str:
    return str(lab.model.config.get("model_type"))


def why_closed(spec: EngineSpec, kind: str) -> str:
    """Why the experiment `kind` cannot look inside this engine; empty if it can."""
    if spec.kind == "file" and inside_kind(user_path(spec.get("path"))) == kind:
        return ""
    if spec.kind not in ("vllm", "hf"):
        return (
            f"The inside of a `{spec.kind}` engine cannot be seen. Name a `vllm` or `hf` engine, or a capture that"
            f" `{kind}` has made."
        )
    for key in PARALLEL_KEYS:
        if spec.get(key, 1) != 1 and (key, kind) != ("tensor_parallel_size", "layer_trace"):
            return f"With `{key}` above 1 the model is split over processes that hooks cannot follow. Set it to 1."
    return ""


def open_engine(
    lab: Lab, engine: Any, texts: Sequence[Input | Given] | None, kind: str
) -> tuple[EngineSpec, list[Input]]:
    """The engine's spec and its texts, once both are known to suit the experiment `kind`."""
    spec = lab.engine(engine)
    if reason := why_closed(spec, kind):
        require_file(spec)
        raise InputError(reason)
    inputs = texts_of(spec) if texts is None else as_texts(texts)
    lab.bench.check([spec], inputs)
    return spec, inputs


def recorded(lab: Lab, spec: EngineSpec, texts: list[Input]) -> Capture:
    capture = lab.bench.capture(spec, texts)
    lab.bench.check_origin(capture)
    return capture


def worst_rows(comparison: Comparison, count: int) -> list[int]:
    """The worst text, then bad ones that are cheap to follow."""
    badness = np.where(comparison.broken, 1e30, np.nan_to_num(comparison.ratios, nan=1))
    cheap = np.argsort(-badness / np.sqrt(np.maximum(comparison.lengths, 12)), kind="stable").tolist()
    worst = [int(badness.argmax())] if comparison.failing.any() else []
    return list(dict.fromkeys(worst + cheap))[:count]
