"""A real vLLM server on loopback, for as long as it is needed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numdrift.engines import pool
from numdrift.engines.local import LocalEngine, launch_of
from numdrift.inputs.model import Model
from numdrift.records.spec import EngineSpec


@contextlib.contextmanager
def served(spec: EngineSpec, model: Model, logs: Path) -> Iterator[dict[str, Any]]:
    """Yields its `url`, `served_model`, `environment` and the `defaults` that numdrift set."""
    engine = LocalEngine(spec, model, None, False, logs)
    engine.launch = launch_of(spec, "vllm.server", logs, engine.size)
    try:
        yield {**engine.call("describe").body, "served_model": spec.get("served_model_name", engine.model.source.name)}
    finally:
        pool.close(engine.launch)
