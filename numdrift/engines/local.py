"""Engines `vllm`, `hf` and `st`: a model in a worker process."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from numdrift.engines import pool, releases
from numdrift.inputs.adapter import with_adapter
from numdrift.inputs.model import Model, read_model
from numdrift.protocol import devices
from numdrift.protocol.capture import Capture
from numdrift.protocol.channel import Message
from numdrift.protocol.inputs import Input
from numdrift.records.errors import EngineError, InputError
from numdrift.records.files import digest, user_path
from numdrift.records.spec import EngineSpec

STARTED_EARLY = 2
NEEDS = {"vllm": "vllm", "vllm-kernel": "triton"}  # the environment of the tested release has both
NO_VLLM = "vLLM is not installed. `numdrift releases add` fetches it, or point `python=` at an interpreter that has it."


def checkpoint_of(spec: EngineSpec, model: Model) -> Model:
    """What this engine runs: the reference's checkpoint unless the spec names another, and the spec's own adapter."""
    source, adapter = model.source, spec.get("adapter", "")
    if {"model", "revision", "trust_remote_code"} & spec.options.keys():
        revision = spec.get("revision", "" if spec.get("model") else source.revision or "")
        trusts = spec.get("trust_remote_code", source.trust_remote_code)
        other = read_model(spec.get("model", source.name), revision, trusts, as_reranker=model.is_scorer)
        if other.is_scorer != model.is_scorer:
            raise InputError(f"Only one of {spec.subject} and the reference gives scores. Give both the same model.")
        model = other.through_head() if model.recipe.output == "logits" else other
    model = with_adapter(model, adapter)
    if adapter and not source.adapter:
        raise InputError(
            f"{spec.subject} has an adapter, and the reference has none. Give it one with `-p adapter` (in Python,"
            " `Lab(model, adapter=...)`)."
        )
    return model


def config_given(spec: EngineSpec, model: Model) -> dict[str, Any]:
    """The engine's config, as far as its spec tells."""
    theirs, overrides = checkpoint_of(spec, model), spec.get("hf_overrides")
    own = theirs.config if theirs.source.name != model.source.name or spec.get("revision") else {}
    return own | (overrides if isinstance(overrides, dict) else {})


def interpreter_of(spec: EngineSpec) -> str:
    named = spec.get("python") or (os.environ.get("NUMDRIFT_VLLM_PYTHON") if spec.kind == "vllm" else None)
    if spec.kind == "vllm" and spec.get("version"):
        return releases.interpreter(spec.get("version"))
    if not named:
        if spec.kind in NEEDS and importlib.util.find_spec(NEEDS[spec.kind]) is None:
            if releases.is_built(releases.TESTED):
                return releases.interpreter(releases.TESTED)
            if spec.kind == "vllm":
                raise EngineError(os.environ.get("NUMDRIFT_VLLM_MISSING") or NO_VLLM)
        return sys.executable
    path = user_path(named)
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if found is None:
        raise EngineError(f"there is no interpreter at {named}. Give `python=` an environment's bin/python.")
    return str(Path(found).absolute())  # not resolved: a virtual environment's python is a link to the base one


def _needs_of(spec: EngineSpec, size: devices.ModelSize | None) -> pool.Needs:
    """Without `size` the worker holds no model, as for sampler paths."""
    taken = devices.engine_cards(devices.cards(spec.get("env")), spec.options)
    needed = size.engine_bytes(spec.get("dtype"), len(taken) or 1) if size else devices.WORKING_ROOM
    if not taken:
        return pool.Needs(needed)
    stated = int(spec.get("gpu_memory_utilization", 0) * max(card.total for card in taken))
    return pool.Needs(devices.WORKING_ROOM, frozenset(c.uuid for c in taken), max(needed, stated) + devices.CONTEXT)


def launch_of(spec: EngineSpec, module: str, logs: Path, size: devices.ModelSize | None = None) -> pool.Launch:
    python, env = interpreter_of(spec), spec.get("env", {})
    log = logs / f"{module.partition('.')[0]}-{digest(python, env)[:6]}.log"
    return pool.Launch(module, python, env, log, _needs_of(spec, size))


def engine_launch(spec: EngineSpec, logs: Path, size: devices.ModelSize | None = None) -> pool.Launch:
    return launch_of(spec, "vllm.engine" if spec.kind == "vllm" else "huggingface.engine", logs, size)


def start_early(specs: list[EngineSpec], logs: Path) -> None:
    """Imports use one core each, so those of a few engines run side by side. Failures are reported on first use."""
    launches = []
    with contextlib.suppress(EngineError):
        for spec in specs:
            if spec.is_local and not spec.get("version") and (launch := engine_launch(spec, logs)) not in launches:
                launches.append(launch)
        for launch in launches[:STARTED_EARLY]:
            pool.start(launch)


class LocalEngine:
    def __init__(self, spec: EngineSpec, model: Model, prompt: str | None, truncate: bool, logs: Path) -> None:
        self.model = model = checkpoint_of(spec, model)
        prompt = spec.get("prompt", prompt)
        limit = spec.get("max_model_len")
        self.size = model.size(limit if isinstance(limit, int) and limit > 0 else None)
        self.launch = engine_launch(spec, logs, self.size)
        self.load = {
            "source": asdict(model.source),
            "recipe": asdict(model.recipe if prompt is None else replace(model.recipe, prompt=prompt)),
            "options": spec.arguments,
            "job": {
                "kind": spec.kind,
                "prompt": prompt or "",  # vLLM applies no default prompt of its own, and numdrift adds none
                "truncate": truncate,
                "architecture": model.architecture,
                "labels": len(model.labels),
                "size": asdict(self.size),
            },
        }

    @property
    def is_loaded(self) -> bool:
        return pool.is_loaded(self.launch, self.model.identity, self.load)

    def call(self, op: str, **arguments: Any) -> Message:
        return pool.call(self.launch, self.model.identity, self.load, op, **arguments)

    def embed(self, texts: list[Input], keep_caches: bool = False) -> Capture:
        return Capture.from_message(self.call("embed", texts=texts, keep_caches=keep_caches), texts)
