"""One model with its reference, and any engine on request."""

from __future__ import annotations

import contextlib
import os
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.engines.local import LocalEngine, checkpoint_of
from numdrift.engines.reference import SAMPLE, Reference
from numdrift.engines.saved import read_saved
from numdrift.engines.server import ServerEngine
from numdrift.inputs.model import Model, read_model
from numdrift.inputs.parameters import EmbeddingParameters
from numdrift.protocol.capture import Capture
from numdrift.protocol.devices import tf32_precision
from numdrift.records.captures import load_capture, save_capture
from numdrift.records.errors import InputError
from numdrift.records.files import RUN_VARIABLE, digest, slug
from numdrift.records.spec import DTYPES, EngineSpec
from numdrift.records.wording import count, listing, progress


class Lab:
    def __init__(self, parameters: EmbeddingParameters, out: Path, through_head: bool = False) -> None:
        self.out = out
        self.truncate = parameters.truncate or not parameters.texts  # the bundled texts must suit any model
        self.model = read_model(parameters.model, parameters.revision, parameters.trust_remote_code)
        if through_head and self.model.is_generator:
            self.model = self.model.through_head()
        named = parameters.prompt_name
        self.prompt = self.model.prompt_named(named) if named else parameters.prompt or None
        recipe = self.model.recipe if self.prompt is None else replace(self.model.recipe, prompt=self.prompt)
        self.reference = Reference(self.model, recipe, out / "logs")

    def check(self, specs: list[EngineSpec], texts: list[str], source: str = "texts") -> list[str]:
        """Refuse texts that an engine would refuse, before any starts. Returns notes on those that will be cut."""
        if (head := self.reference.facts["unused_head"]) and not self.model.declares_pooling:
            raise InputError(
                f"{self.model.source.name} holds a head that gives scores ({head}), and numdrift judges only embeddings"
                " and logprobs. Name an embedder or a generator."
            )
        lengths = self.reference.uncut_lengths(texts)
        if not lengths.all():
            rows = listing(np.flatnonzero(lengths == 0).tolist())
            raise InputError(f"Empty {source} give this model no tokens to pool (rows, from 0: {rows}). Remove them.")

        def too_long(limit: int) -> str:
            rows = np.flatnonzero(lengths > limit).tolist()
            return (
                f"{len(rows)} of the {source} {'is' if len(rows) == 1 else 'are'} longer than the limit of "
                f"{limit} tokens (rows, from 0: {listing(rows)}; the longest has {lengths.max():,})"
            )

        for spec in specs:
            if spec.kind == "vllm" and not self.truncate and "model" not in spec.options:
                limit = spec.get("max_model_len", self.reference.max_length)
                if isinstance(limit, int) and 0 < limit < lengths.max():
                    raise InputError(
                        f"{too_long(limit)}, and vLLM refuses over-long text. "
                        "Shorten those, or set `-p truncate true` to have every engine cut them."
                    )
        notes = []
        if len(texts) > SAMPLE:
            notes.append(
                f"The float64 truth and the floors come from {SAMPLE:,} of the {len(texts):,} {source}, spread over all"
                " lengths. The others are checked against the reference in float32."
            )
        if lengths.max() <= self.reference.max_length:
            return notes
        return [
            *notes,
            (
                f"{too_long(self.reference.max_length)}. The reference truncates them as sentence-transformers does; "
                "shorten or split them if their ends matter."
            ),
        ]

    def engine(self, spec: EngineSpec) -> LocalEngine | ServerEngine:
        if spec.kind == "openai":
            return ServerEngine(spec, self.reference, self.prompt, self.truncate)
        return self.local_engine(spec)

    def local_engine(self, spec: EngineSpec) -> LocalEngine:
        return LocalEngine(spec, self.model, self.prompt, self.truncate, self.out / "logs")

    def path_of(self, spec: EngineSpec, texts: list[str]) -> Path:
        model = checkpoint_of(spec, self.model)
        what = (asdict(model.source), model.identity, asdict(model.recipe), self.prompt, self.truncate, texts)
        return self.out / "captures" / f"{slug(spec.subject)}-{digest(spec.kind, spec.options, *what)[:10]}.safetensors"

    def earlier_capture(self, spec: EngineSpec, texts: list[str]) -> Capture | None:
        """One that another notebook of this run has made. Never an older one: engines get patched between runs."""
        run = os.environ.get(RUN_VARIABLE)
        with contextlib.suppress(InputError):
            if run and (earlier := load_capture(self.path_of(spec, texts))).origin.get("run") == run:
                return earlier
        return None

    def prepare(self, spec: EngineSpec, texts: list[str]) -> None:
        """Where engine and reference may not fit side by side, get the truth and floors before the engine starts."""
        engine = self.local_engine(spec) if spec.is_local else None
        if engine is None or engine.is_loaded or not engine.launch.needs.is_rival_of(self.reference.launch.needs):
            return
        device = "cuda" if engine.launch.needs.cards else "cpu"
        precisions = [spec.get("dtype")] if spec.get("dtype") in DTYPES else list(DTYPES)
        if "float32" in precisions and (tf32 := tf32_precision(spec.kind, {"device": device})):
            precisions.append(tf32)
        for precision in precisions:
            self.reference.floor(texts, precision, device)

    def capture(self, spec: EngineSpec, texts: list[str], with_token_ids: bool = False) -> Capture:
        """Embed `texts`, and keep the capture in the report. A server tells token ids only when asked."""
        if not spec.is_live:
            return read_saved(spec, texts)
        if earlier := self.earlier_capture(spec, texts):
            return earlier
        model = checkpoint_of(spec, self.model)
        self.prepare(spec, texts)
        progress(f"{spec.subject}: embedding {count(len(texts), 'text')}")
        engine = self.engine(spec)
        capture = engine.embed(texts)
        if with_token_ids and isinstance(engine, ServerEngine):
            engine.add_token_ids(capture)
        capture.origin = origin_of(spec, model) | {"prompt": self.reference.recipe.prompt}
        save_capture(self.path_of(spec, texts), capture)
        return capture


def origin_of(spec: EngineSpec, model: Model | None = None) -> dict[str, Any]:
    """Where a capture comes from."""
    return {
        "kind": spec.kind,
        "subject": spec.subject,
        **({"version": spec.get("version")} if spec.get("version") else {}),
        **({"model": model.source.name, "identity": model.identity} if model else {}),
        **({"revision": model.source.revision} if model and model.source.revision else {}),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "run": os.environ.get(RUN_VARIABLE),
    }
