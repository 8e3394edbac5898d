"""One model with its reference, and any engine on request."""

from __future__ import annotations

import contextlib
import os
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.engines import pool
from numdrift.engines.given import FunctionEngine
from numdrift.engines.local import LocalEngine, checkpoint_of
from numdrift.engines.reference import SAMPLE, NoReference, Reference
from numdrift.engines.saved import read_saved
from numdrift.engines.scoring_server import ScoringServer
from numdrift.engines.server import ServerEngine
from numdrift.inputs.model import Model
from numdrift.inputs.provenance import check_origin
from numdrift.inputs.sides import check_sides
from numdrift.protocol.capture import Capture
from numdrift.protocol.devices import tf32_precision
from numdrift.protocol.inputs import Input
from numdrift.records.captures import load_capture, save_capture
from numdrift.records.errors import InputError
from numdrift.records.files import RUN_VARIABLE, cache_folder, digest, slug
from numdrift.records.logprob_captures import LogprobCapture
from numdrift.records.spec import DTYPES, EngineSpec
from numdrift.records.wording import count, listing, progress


class Bench:
    """Runs engines. With a `folder`, their logs and captures are kept there."""

    def __init__(
        self, model: Model, prompt: str | None, truncate: bool, folder: Path | None, has_reference: bool = True
    ) -> None:
        self.model, self.prompt, self.truncate, self.folder = model, prompt, truncate, folder
        self.logs = (folder or cache_folder()) / "logs"
        recipe = model.recipe if prompt is None else replace(model.recipe, prompt=prompt)
        self.reference = Reference(model, recipe, self.logs) if has_reference else NoReference(model, recipe)

    def refuse_stray_pairs(self, texts: list[Input], source: str = "texts") -> None:
        check_sides(self.model, texts, source)

    def refuse_media(self, texts: list[Input], source: str = "texts") -> None:
        """The reference would read a placeholder as a word, where an engine puts an image, a video or a sound."""
        if not (placeholders := self.reference.facts["media_token_ids"]):
            return
        if rows := [row for row, ids in enumerate(self.reference.token_ids(texts)) if np.isin(ids, placeholders).any()]:
            raise InputError(
                f"Some of the {source} hold the model's placeholder for an image, a video or a sound (rows, from 0:"
                f" {listing(rows)}), and numdrift judges only text. Remove those rows."
            )

    def check(self, specs: list[EngineSpec], texts: list[Input], source: str = "texts") -> None:
        """Refuse texts that an engine would refuse, before any starts."""
        self.model.refuse_if_changed()
        self.refuse_stray_pairs(texts, source)
        self.refuse_media(texts, source)
        if not self.reference.runs:
            return
        if (head := self.reference.facts["unused_head"]) and not self.model.declares_pooling:
            raise InputError(
                f"{self.model.source.name} holds a head that gives scores ({head}), but its config.json names another"
                " architecture. Put its class for sequence classification in `architectures` there."
            )
        lengths = self.reference.uncut_lengths(texts)
        if not lengths.all():
            rows = listing(np.flatnonzero(lengths == 0).tolist())
            raise InputError(f"Empty {source} give this model no tokens to pool (rows, from 0: {rows}). Remove them.")
        for spec in specs:
            if spec.kind == "vllm" and not self.truncate and "model" not in spec.options:
                limit = spec.get("max_model_len", self.reference.max_length)
                if isinstance(limit, int) and 0 < limit < lengths.max():
                    raise InputError(
                        f"{_too_long(lengths, limit, source)}, and vLLM refuses over-long text. Shorten those, or have"
                        " every engine cut them with `-p truncate true` (in Python, `truncate=True`)."
                    )

    def check_origin(self, capture: Capture | LogprobCapture) -> None:
        """An engine's own `model` or `revision` is meant to differ from the reference's."""
        self.model.refuse_if_changed()
        name, origin, recipe = capture.spec.subject, capture.origin, self.reference.recipe
        if origin.get("output", recipe.output) != recipe.output:
            raise InputError(
                f"{name} holds the {origin['output']} of a model, not its {recipe.output}. Capture it anew."
            )
        if origin.get("adapter") and not self.model.source.adapter:
            raise InputError(f"{name} was captured with an adapter. Give the reference the same with `-p adapter`.")
        if not {"model", "revision"} & capture.spec.options.keys():
            prompt = recipe.prompt if isinstance(capture, Capture) else None
            check_origin(name, {"prompt": capture.settings.get("prompt"), **origin}, self.model, prompt)

    def engine(self, spec: EngineSpec) -> LocalEngine | ServerEngine | ScoringServer | FunctionEngine:
        if spec.function:
            return FunctionEngine(spec, spec.function, self.model.is_scorer)
        if spec.kind == "openai" and self.model.is_scorer:
            return ScoringServer(spec, self.model, self.prompt, self.truncate)
        if spec.kind == "openai":
            return ServerEngine(spec, self.reference, self.prompt, self.truncate)
        return self.local_engine(spec)

    def local_engine(self, spec: EngineSpec) -> LocalEngine:
        return LocalEngine(spec, self.model, self.prompt, self.truncate, self.logs)

    def _path_of(self, spec: EngineSpec, texts: list[Input]) -> Path | None:
        if not self.folder or spec.function:
            return None
        model = checkpoint_of(spec, self.model)
        what = (asdict(model.source), model.identity, asdict(model.recipe), self.prompt, self.truncate, texts)
        name = f"{slug(spec.subject)}-{digest(spec.kind, spec.options, *what)[:10]}.safetensors"
        return self.folder / "captures" / name

    def earlier_capture(self, spec: EngineSpec, texts: list[Input]) -> Capture | None:
        """One that another notebook of this run has made. Never an older one: engines get patched between runs."""
        run, path = os.environ.get(RUN_VARIABLE), self._path_of(spec, texts)
        with contextlib.suppress(InputError):
            if run and path and (earlier := load_capture(path)).origin.get("run") == run:
                return replace(earlier, spec=spec, path=path)
        return None

    def prepare(self, spec: EngineSpec, texts: list[Input]) -> None:
        """Where engine and reference may not fit side by side, run the reference before the engine starts."""
        engine = self.local_engine(spec) if spec.is_local and self.reference.runs else None
        if engine is None or engine.is_loaded or not engine.launch.needs.is_rival_of(self.reference.launch.needs):
            return
        device = "cuda" if engine.launch.needs.cards else "cpu"
        precisions = [spec.get("dtype")] if spec.get("dtype") in DTYPES else list(DTYPES)
        if "float32" in precisions and (tf32 := tf32_precision(spec.kind, {"device": device})):
            precisions.append(tf32)
        for precision in precisions:
            self.reference.floor(texts, precision, device)

    def capture(self, spec: EngineSpec, texts: list[Input], with_token_ids: bool = False) -> Capture:
        """Embed `texts`. A server tells token ids only when asked."""
        if not spec.is_live:
            saved = read_saved(spec, texts, self.model.labels if self.model.is_scorer else None)
            if "model" in saved.origin:
                return replace(saved, spec=spec)
            # Saved vectors do not tell what made them, so their capture keeps what the user said.
            said = {"model": self.model.source.name, "identity": self.model.identity}
            said |= {"output": "scores"} if self.model.is_scorer else {}
            return replace(saved, origin={**saved.origin, **said, "prompt": self.reference.recipe.prompt}, spec=spec)
        if earlier := self.earlier_capture(spec, texts):
            return earlier
        if spec.is_local:
            pool.close_outdated()
        self.prepare(spec, texts)
        progress(f"{spec.subject}: {'scoring' if self.model.is_scorer else 'embedding'} {count(len(texts), 'text')}")
        engine = self.engine(spec)
        capture = engine.embed(texts)
        if with_token_ids and isinstance(engine, ServerEngine):
            engine.add_token_ids(capture)
        capture = replace(capture, origin=self.origin(spec), spec=spec, path=self._path_of(spec, texts))
        if capture.path:
            save_capture(capture.path, capture)
        return capture

    def origin(self, spec: EngineSpec) -> dict[str, Any]:
        recipe = self.reference.recipe
        return origin_of(spec, checkpoint_of(spec, self.model)) | {"prompt": recipe.prompt, "output": recipe.output}


def _too_long(lengths: np.ndarray, limit: int, source: str) -> str:
    rows = np.flatnonzero(lengths > limit).tolist()
    return (
        f"{len(rows)} of the {source} {'is' if len(rows) == 1 else 'are'} longer than the limit of {limit} tokens"
        f" (rows, from 0: {listing(rows)}; the longest has {lengths.max():,})"
    )


def sampling_notes(texts: list[Input], source: str = "texts") -> list[str]:
    if len(texts) <= SAMPLE:
        return []
    return [
        f"The reference runs in float64, and rounding error is measured, on {SAMPLE:,} of the {len(texts):,} {source},"
        " spread over all lengths. The others are checked against the reference in float32."
    ]


def truncation_notes(reference: Reference, texts: list[Input], source: str = "texts") -> list[str]:
    if not reference.runs:
        return []
    lengths = reference.uncut_lengths(texts)
    if lengths.max() <= reference.max_length:
        return []
    return [
        f"{_too_long(lengths, reference.max_length, source)}. The reference truncates them as sentence-transformers"
        " does; shorten or split them if their ends matter."
    ]


def origin_of(spec: EngineSpec, model: Model | None = None) -> dict[str, Any]:
    """Where a capture comes from."""
    if model:
        model.refuse_if_changed()  # or a capture of the new files would name the old ones
    return {
        "kind": spec.kind,
        "subject": spec.subject,
        **({"version": spec.get("version")} if spec.get("version") else {}),
        **({"model": model.source.name, "identity": model.identity} if model else {}),
        **({"revision": model.source.revision} if model and model.source.revision else {}),
        **({"adapter": True} if spec.get("adapter") else {}),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "run": os.environ.get(RUN_VARIABLE),
    }
