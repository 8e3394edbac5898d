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
from numdrift.engines.engine import Embedder, TextGenerator
from numdrift.engines.keys import DTYPES
from numdrift.engines.local import LocalEngine, checkpoint_of
from numdrift.engines.reference import SAMPLE, NoReference, Reference
from numdrift.engines.spec import EngineSpec
from numdrift.inputs.model import Model
from numdrift.inputs.provenance import check_origin
from numdrift.inputs.texts import check_sides
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input
from numdrift.records.captures import LogprobCapture, load_vector_capture, save_capture
from numdrift.records.errors import InputError
from numdrift.records.files import RUN_VARIABLE, cache_folder, digest, slug
from numdrift.records.progress import progress
from numdrift.records.public_names import marked_setting
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import count, listing


class Bench:
    """Runs engines. With a `folder`, their logs and captures are kept there."""

    def __init__(
        self, model: Model, prompt: str | None, truncate: bool, folder: Path | None, has_reference: bool = True
    ) -> None:
        self.model, self.prompt, self.truncate, self.folder = model, prompt, truncate, folder
        self.logs = (folder or cache_folder()) / "logs"
        recipe = model.recipe if prompt is None else replace(model.recipe, prompt=prompt)
        self.reference = Reference(model, recipe, self.logs) if has_reference else NoReference(model, recipe)

    def refuse_media(self, texts: list[Input], source: str = "texts") -> None:
        """The reference would read a placeholder as a word, where an engine puts an image, a video or a sound."""
        if not (placeholders := self.reference.facts["media_token_ids"]):
            return
        texts = [Input.of_text(own.in_one_string()) if own.is_conversation else own for own in texts]
        if rows := [row for row, ids in enumerate(self.reference.token_ids(texts)) if np.isin(ids, placeholders).any()]:
            raise InputError(
                say(
                    "Some of the {} hold the model's placeholder for an image, a video or a sound (rows, from 0:"
                    " {}), and numdrift judges only text. Remove those rows.",
                    Public(source),
                    listing(rows),
                )
            )

    def check(self, specs: list[EngineSpec], texts: list[Input], source: str = "texts") -> None:
        """Refuse texts that an engine would refuse, before any starts."""
        self.model.refuse_if_changed()
        check_sides(self.model, texts, source)
        self.refuse_media(texts, source)
        if not self.reference.runs:
            return
        if (head := self.reference.facts["unused_head"]) and not self.model.declares_pooling:
            raise InputError(
                say(
                    "{} holds a head that gives scores ({}), but its config.json names another architecture."
                    " Put its class for sequence classification in `architectures` there.",
                    marked_setting("model", self.model.source.name),
                    Public(head),
                )
            )
        lengths = self.reference.uncut_lengths(texts)
        if not lengths.all():
            rows = listing(np.flatnonzero(lengths == 0).tolist())
            raise InputError(
                say("Empty {} give this model no tokens to pool (rows, from 0: {}). Remove them.", Public(source), rows)
            )
        for spec in specs:
            if not spec.engine.refuses_long_texts or self.truncate or "model" in spec.options:
                continue
            limit = spec.engine.length_limit(spec) or self.reference.max_length
            if limit < lengths.max():
                raise InputError(
                    say(
                        "{}, and {} refuses over-long text. Shorten those, or have every engine cut them with"
                        " `-p truncate true` (in Python, `truncate=True`).",
                        _too_long(lengths, limit, source),
                        spec.engine.name,
                    )
                )

    def check_origin(self, capture: Capture | LogprobCapture) -> None:
        """An engine's own `model` or `revision` is meant to differ from the reference's."""
        self.model.refuse_if_changed()
        name, origin, recipe = capture.spec.capitalized_name, capture.origin, self.reference.recipe
        if origin.get("output", recipe.output) != recipe.output:
            raise InputError(
                say(
                    "{} holds the {} of a model, not its {}. Capture it anew.",
                    name,
                    marked_setting("output", str(origin["output"])),
                    Public(recipe.output),
                )
            )
        if origin.get("adapter") and not self.model.source.adapter:
            raise InputError(
                say("{} was captured with an adapter. Give the reference the same with `-p adapter`.", name)
            )
        if not {"model", "revision"} & capture.spec.options.keys():
            prompt = recipe.prompt if isinstance(capture, Capture) else None
            check_origin(name, {"prompt": capture.settings.get("prompt"), **origin}, self.model, prompt)

    def engine(self, spec: EngineSpec) -> Embedder:
        return spec.engine.embedder(self, spec)

    def generator(self, spec: EngineSpec, seed: int = 0, processed: bool = False, plant: bool = False) -> TextGenerator:
        return spec.engine.generator(self, spec, seed, processed, plant)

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
            if run and path and (earlier := load_vector_capture(path)).origin.get("run") == run:
                return replace(earlier, spec=spec, path=path)
        return None

    def prepare(self, spec: EngineSpec, texts: list[Input]) -> None:
        """Where engine and reference may not fit side by side, run the reference before the engine starts."""
        engine = self.local_engine(spec) if spec.is_local and self.reference.runs else None
        if engine is None or engine.is_loaded or not engine.launch.needs.is_rival_of(self.reference.launch.needs):
            return
        device = "cuda" if engine.launch.needs.cards else "cpu"
        precisions = [spec.get("dtype")] if spec.get("dtype") in DTYPES else list(DTYPES)
        if "float32" in precisions and (tf32 := spec.engine.tf32_precision({"device": device})):
            precisions.append(tf32)
        for precision in precisions:
            self.reference.floor(texts, precision, device)

    def capture(self, spec: EngineSpec, texts: list[Input], with_token_ids: bool = False) -> Capture:
        """Embed `texts`. A server tells token ids only when asked."""
        if not spec.is_live:
            return replace(spec.engine.read(self, spec, texts), spec=spec)
        if earlier := self.earlier_capture(spec, texts):
            return earlier
        if spec.is_local:
            pool.close_outdated()
        self.prepare(spec, texts)
        progress(f"{spec.name}: {'scoring' if self.model.is_scorer else 'embedding'} {count(len(texts), 'text')}")
        capture = spec.engine.capture(self.engine(spec), texts, with_token_ids)
        capture = replace(capture, origin=self.origin(spec), spec=spec, path=self._path_of(spec, texts))
        if capture.path:
            save_capture(capture.path, capture)
        return capture

    def origin(self, spec: EngineSpec) -> dict[str, Any]:
        recipe = self.reference.recipe
        return origin_of(spec, checkpoint_of(spec, self.model)) | {"prompt": recipe.prompt, "output": recipe.output}


def _too_long(lengths: np.ndarray, limit: int, source: str) -> Sentence:
    rows = np.flatnonzero(lengths > limit).tolist()
    return say(
        "{number} of the {texts} {are} longer than the limit of {limit} tokens (rows, from 0: {rows}; the longest has"
        " {longest:,})",
        number=len(rows),
        texts=Public(source),
        are=say("is") if len(rows) == 1 else say("are"),
        limit=limit,
        rows=listing(rows),
        longest=lengths.max(),
    )


def sampling_notes(texts: list[Input], source: str = "texts") -> list[Sentence]:
    if len(texts) <= SAMPLE:
        return []
    return [
        say(
            "Rounding error is measured on {:,} of the {:,} {}, spread over all lengths. The others are checked"
            " against the reference in float32.",
            SAMPLE,
            len(texts),
            Public(source),
        )
    ]


def truncation_notes(reference: Reference, texts: list[Input], source: str = "texts") -> list[Sentence]:
    if not reference.runs:
        return []
    lengths = reference.uncut_lengths(texts)
    if lengths.max() <= reference.max_length:
        return []
    return [
        say(
            "{}. The reference truncates them as sentence-transformers does; shorten or split them if their ends"
            " matter.",
            _too_long(lengths, reference.max_length, source),
        )
    ]


def origin_of(spec: EngineSpec, model: Model | None = None) -> dict[str, Any]:
    """Where a capture comes from."""
    origin: dict[str, Any] = {"kind": spec.kind, "subject": spec.subject}
    if spec.get("version"):
        origin["version"] = spec.get("version")
    if model:
        model.refuse_if_changed()  # or a capture of the new files would name the old ones
        origin |= {"model": model.source.name, "identity": model.identity}
    if model and model.source.revision:
        origin["revision"] = model.source.revision
    if spec.get("adapter"):
        origin["adapter"] = True
    return origin | {"date": datetime.now(UTC).isoformat(timespec="seconds"), "run": os.environ.get(RUN_VARIABLE)}
