"""What both experiments that look inside an engine need: an engine whose hooks fire, and texts worth following."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors

from numdrift.compare.vectors.comparison import VectorComparison
from numdrift.engines.kinds import kinds_that
from numdrift.engines.kinds.file import require_file, texts_of
from numdrift.engines.recorded import record_facts, runs_here
from numdrift.engines.spec import EngineSpec
from numdrift.inputs.texts import as_texts
from numdrift.lab import AnyEngine, Lab
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Given, Input
from numdrift.records.captures import inside_kind
from numdrift.records.errors import InputError
from numdrift.records.files import user_path
from numdrift.records.sentences import Sentence, say
from numdrift.records.wording import code

SHORT_TEXT = 12  # tokens; following a shorter text is no cheaper


def is_recorded(spec: EngineSpec) -> bool:
    """Whether only its inside can be judged: a file of `nd.record`, or the user's own code."""
    return runs_here(spec) or (spec.engine.reads_file and bool(record_facts(user_path(spec.get("path")))))


def _is_damaged(path: Path) -> bool:
    try:
        safetensors.safe_open(path, "np")
    except (OSError, safetensors.SafetensorError):
        return path.suffix == ".safetensors"
    return False


def why_closed(spec: EngineSpec, kind: str) -> Sentence | None:
    """Why the experiment `kind` cannot look inside this engine."""
    if spec.engine.reads_file and inside_kind(user_path(spec.get("path"))) == kind:
        return None
    if kind == "layer_trace" and is_recorded(spec):
        return None
    if spec.engine.reads_file and _is_damaged(user_path(spec.get("path"))):
        return say("The file is damaged or cut short. Copy or write it again.")
    if not spec.engine.can_trace:
        return say(
            "The inside of a {} engine cannot be seen. Name a {} engine, or a capture that {} has made.",
            code(spec.kind),
            say(" or ").join(map(code, kinds_that(lambda engine: engine.can_trace))),
            code(kind),
        )
    for key in spec.engine.parallel_keys:
        is_followed = (key, kind) == ("tensor_parallel_size", "layer_trace")
        if spec.get(key, 1) != 1 and not is_followed:
            return say(
                "With {} above 1 the model is split over processes that hooks cannot follow. Set it to 1.", code(key)
            )
    return None


def open_engine(
    lab: Lab, engine: AnyEngine, texts: Sequence[Input | Given] | None, kind: str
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


def worst_rows(comparison: VectorComparison, count: int) -> list[int]:
    """The worst text, then bad ones that are cheap to follow."""
    badness = np.minimum(comparison.badness, 1e30)  # finite, so that the shorter of two broken texts comes first
    cheap = np.argsort(-badness / np.sqrt(np.maximum(comparison.lengths, SHORT_TEXT)), kind="stable").tolist()
    worst = [int(badness.argmax())] if comparison.failing.any() else []
    return list(dict.fromkeys(worst + cheap))[:count]
