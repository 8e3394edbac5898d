"""An engine that numdrift starts itself: a model in a worker process."""

from __future__ import annotations

import contextlib
import math
import shutil
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from numdrift.engines import pool
from numdrift.engines.engine import Embedder, Engine, Settings, TextGenerator
from numdrift.engines.options import edited
from numdrift.engines.spec import EngineSpec
from numdrift.inputs.model import Model, read_model, with_adapter
from numdrift.protocol import devices
from numdrift.protocol.capture import Answer, Capture, Continuation
from numdrift.protocol.channel import Message
from numdrift.protocol.inputs import Input
from numdrift.protocol.sampling import FilterCase, FilterOutcome
from numdrift.records.errors import EngineError, InputError
from numdrift.records.files import digest, user_path
from numdrift.records.public_names import marked_setting
from numdrift.records.sentences import OutsideText, Sentence, say

if TYPE_CHECKING:
    from numdrift.engines.bench import Bench

STARTED_EARLY = 2  # workers
DRAWS = 400  # by a sampler path, for each row
MOST_DRAWN_LOGITS = 2**24  # in all draws of a case
TILE = 1024  # logits; an interpreted draw pays by the tile
SLOW_TILES = 16  # that such draws fill in a case
MOST_SLOW_TILES = 128  # that one of them may have


class WorkerEngine(Engine):
    """The declaration of an engine that has a `worker`."""

    def embedder(self, bench: Bench, spec: EngineSpec) -> Embedder:
        return bench.local_engine(spec)

    def generator(self, bench: Bench, spec: EngineSpec, seed: int, processed: bool, plant: bool) -> TextGenerator:
        return LocalGenerator(bench, spec, seed, processed, plant)


def checkpoint_of(spec: EngineSpec, model: Model) -> Model:
    """What this engine runs: the reference's checkpoint unless the spec names another, and the spec's own adapter."""
    source, adapter = model.source, spec.get("adapter", "")
    if source.gguf and spec.is_local:
        raise InputError(say("{} cannot load the file of `gguf`. Name the server that has it.", spec.capitalized_name))
    if {"model", "revision", "trust_remote_code"} & spec.options.keys():
        revision = spec.get("revision", "" if spec.get("model") else source.revision or "")
        trusts = spec.get("trust_remote_code", source.trust_remote_code)
        other = read_model(spec.get("model", source.name), revision, trusts, as_reranker=model.is_scorer)
        if other.is_scorer != model.is_scorer:
            raise InputError(say("Only one of {} and the reference gives scores. Give both the same model.", spec.name))
        model = other.through_head() if model.recipe.output == "logits" else other
    model = with_adapter(model, adapter)
    if adapter and not source.adapter:
        raise InputError(
            say(
                "{} has an adapter, and the reference has none. Give it one with `-p adapter` (in Python,"
                " `Lab(model, adapter=...)`).",
                spec.capitalized_name,
            )
        )
    return model


def config_given(spec: EngineSpec, model: Model) -> dict[str, Any]:
    """The engine's config, as far as its spec tells."""
    theirs = checkpoint_of(spec, model)
    own = theirs.config if theirs.source.name != model.source.name or spec.get("revision") else {}
    return own | spec.engine.config_overrides(spec)


def interpreter_of(spec: EngineSpec) -> str:
    named = spec.engine.interpreter(spec) or spec.get("python")
    if not named:
        return sys.executable
    path = user_path(named)
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if found is None:
        where = marked_setting("python", named)
        raise EngineError(say("there is no interpreter at {}. Give `python=` an environment's bin/python.", where))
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


def start_early(specs: list[EngineSpec], logs: Path) -> None:
    """Imports use one core each, so those of a few engines run side by side. Failures are reported on first use."""
    launches = []
    with contextlib.suppress(EngineError):
        for spec in specs:
            if not spec.is_local or spec.get("version"):  # a release may have to be built first
                continue
            if (launch := launch_of(spec, spec.engine.worker, logs)) not in launches:
                launches.append(launch)
        for launch in launches[:STARTED_EARLY]:
            pool.start(launch)


class LocalEngine:
    def __init__(self, spec: EngineSpec, model: Model, prompt: str | None, truncate: bool, logs: Path) -> None:
        self.model = model = checkpoint_of(spec, model)
        prompt = spec.get("prompt", prompt)
        self.size = model.size(spec.engine.length_limit(spec))
        self.launch = launch_of(spec, spec.engine.worker, logs, self.size)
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


class LocalGenerator:
    def __init__(
        self, bench: Bench, spec: EngineSpec, seed: int = 0, processed: bool = False, plant: bool = False
    ) -> None:
        self.engine = LocalEngine(spec, bench.model, None, False, bench.logs)
        self.engine.load["job"]["generator"] = True
        self.extras = {"seed": seed, "processed": processed, "plant": plant}

    def describe(self) -> dict[str, Any]:
        return self.engine.call("describe_generator").body

    def answer(self, prompts: list[Input], tokens: int = 1) -> list[Answer]:
        rows = self.engine.call("answer", prompts=prompts).body["rows"]
        return [Answer(row["ids"], refusal=OutsideText(row["refusal"])) for row in rows]

    def stops_at(self, prompt: Input, token: int) -> bool | None:
        return self.engine.call("stops_at", prompt=prompt, token=token).body["stops"]

    def abort(self, prompt: list[int], tokens: int) -> bool:
        return self.engine.call("abort", prompt=prompt, tokens=tokens).body["was_running"]

    def generate(
        self, prompts: list[list[int]], tokens: int, settings: dict[str, float], keep_caches: bool = False
    ) -> list[Continuation]:
        request = {"prompts": prompts, "tokens": tokens, "settings": settings, "keep_caches": keep_caches}
        reply = self.engine.call("generate", **request, **self.extras)
        return [Continuation(**row) for row in reply.body["rows"]]

    def trace(self, prompt: list[int], tokens: int, folder: str) -> tuple[list[str], list[int]]:
        """Records one greedy text. Returns the files, and the tokens that ran; none if the record is not whole."""
        reply = self.engine.call("trace_generation", prompt=prompt, tokens=tokens, folder=folder).body
        return reply["paths"], reply["ids"]

    def score(self, sequences: list[list[int]]) -> list[list[float]]:
        return self.engine.call("score", sequences=sequences).body["rows"]


class Sampler:
    """An engine's top-k/top-p paths."""

    def __init__(self, spec: EngineSpec, logs: Path, seed: int) -> None:
        self.seed = seed
        path, self.identity = spec.engine.filter_source(spec)
        self.slow: set[str] = set()
        self.launch = launch_of(spec, "sampling.engine", logs)
        self.load = {"kind": spec.kind, "device": spec.get("device"), "path": path, "name": spec.get("name", "")}

    def _call(self, op: str, **arguments: Any) -> Message:
        return pool.call(self.launch, self.identity, self.load, op, **arguments)

    def describe(self) -> dict[str, Any]:
        described = self._call("describe").body
        self.slow = {path["name"] for path in described["paths"] if path["draws_slowly"]}
        return described

    def affords(self, path: str, case: FilterCase) -> bool:
        return path not in self.slow or _tiles(case) <= MOST_SLOW_TILES

    def run(self, path: str, case: FilterCase, copy: bool = False) -> FilterOutcome:
        """With `copy` the path gets a contiguous copy of the case's view."""
        draws = int(np.clip(MOST_DRAWN_LOGITS // case.logits.size, 20, DRAWS))
        if path in self.slow:
            draws = max(SLOW_TILES // _tiles(case), 1)
        request = {"path": path, "fields": case.fields(), "draws": draws, "seed": self.seed, "copy": copy}
        return FilterOutcome.from_message(self._call("filter", logits=case.logits, **request))

    def touched(self, path: str, case: FilterCase) -> np.ndarray:
        return self._call("touched", path=path, fields=case.fields(), logits=case.logits).arrays["used"]


def _tiles(case: FilterCase) -> int:
    return case.rows * math.ceil(case.vocabulary / TILE)


@contextlib.contextmanager
def served(spec: EngineSpec, model: Model, logs: Path) -> Iterator[dict[str, Any]]:
    """The engine as a server on loopback, for as long as it is needed.

    Yields its `url`, `served_model`, `environment` and the `defaults` that numdrift set.
    """
    engine = LocalEngine(spec, model, None, False, logs)
    engine.launch = launch_of(spec, spec.engine.server_worker, logs, engine.size)
    try:
        yield {**engine.call("describe").body, "served_model": spec.get("served_model_name", engine.model.source.name)}
    finally:
        pool.close(engine.launch)


def spec_for_hooks(spec: EngineSpec, settings: Settings, in_batches: bool = True) -> tuple[EngineSpec, list[Sentence]]:
    """The engine as it must run so that hooks on its modules fire, and each way in which that is not the user's."""
    needed, options = spec.engine.hook_settings(settings, in_batches), spec.options
    for setting in needed:
        options = edited(options, setting.argument, setting.value)
    return replace(spec, options=options), [setting.effect for setting in needed]
