"""Engine `file`: vectors and captures that were made elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from numdrift.engines.bench import Bench
from numdrift.engines.engine import Engine
from numdrift.engines.keys import COMMON_KEYS, STATED_DTYPE, TEXT
from numdrift.engines.spec import EngineSpec
from numdrift.inputs.limits import VECTOR_GB, check_bytes
from numdrift.inputs.scores import read_scores
from numdrift.inputs.source import existing_file
from numdrift.inputs.texts import texts_of_capture
from numdrift.inputs.vectors import read_vectors
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input
from numdrift.records.captures import LogprobCapture, capture_kind, load_vector_capture
from numdrift.records.errors import InputError
from numdrift.records.public_names import base_name, marked_path
from numdrift.records.sampler_captures import SamplerCapture
from numdrift.records.sentences import Sentence, UserText, paragraph, say
from numdrift.records.wording import count, excerpt

Loaded = TypeVar("Loaded", Capture, LogprobCapture, SamplerCapture)

SCRIPT = """
{% macro saved(what, plea) %}
{% if whole %}
    # numdrift had only the engine's {{ what }}, which follow. Put a call to the engine in their place.
    from math import inf, nan

    return {{ vectors | py }}
{% else %}
    raise NotImplementedError("numdrift had only the engine's {{ what }}. {{ plea }}")
{% endif %}
{% endmacro %}

{% macro embeddings() %}
{{ saved("vectors", "Return the engine's embeddings of TEXTS here.") }}
{%- endmacro %}

{% macro scores() %}
{{ saved("scores", "Return the engine's scores of INPUTS here, a list for each.") }}
{%- endmacro %}
"""


class SavedOutputs(Engine):
    kind = "file"
    name = say("the saved outputs")
    described = say("saved vectors")
    rank = 5
    colour = "#CC79A7"

    keys = COMMON_KEYS | {"path": TEXT, "key": TEXT, "trainer_dtype": STATED_DTYPE}
    required_key = "path"

    outputs = ("embeddings", "scores", "logprobs")
    is_live = False
    reads_file = True
    script = SCRIPT

    def name_of(self, spec: EngineSpec) -> Sentence:
        return base_name(spec.get("path")) if spec.get("path") else self.name

    def require_files(self, spec: EngineSpec) -> None:
        existing_file(spec.get("path"), "saved outputs")

    def read(self, bench: Bench, spec: EngineSpec, texts: list[Input]) -> Capture:
        model = bench.model
        saved = read_saved(spec, texts, model.labels if model.is_scorer else None)
        if "model" in saved.origin:
            return saved
        # Saved vectors do not tell what made them, so their capture keeps what the user said.
        said = {"model": model.source.name, "identity": model.identity, "prompt": bench.reference.recipe.prompt}
        if model.is_scorer:
            said["output"] = "scores"
        return replace(saved, origin=saved.origin | said)


class SavedRollouts(Engine):
    """The origin of the rollouts in a file."""

    kind = "rollouts"
    name = say("the rollouts")
    described = say("saved rollouts")
    is_live = False
    is_given = True


FILE = SavedOutputs()
ROLLOUTS = SavedRollouts()


def read_recorded(spec: EngineSpec, load: Callable[[Path], Loaded]) -> Loaded:
    """Findings and figures say when a capture does not come from this run."""
    path = existing_file(spec.get("path"), "the capture")
    check_bytes(path, VECTOR_GB)
    capture = load(path)
    capture.origin["recorded"] = str(capture.origin.get("date", "an unknown day"))[:10]
    return capture


def read_saved(spec: EngineSpec, texts: list[Input], labels: list[str] | None = None) -> Capture:
    """With the model's `labels`, the file holds scores."""
    path, key = existing_file(spec.get("path"), "vectors"), spec.get("key", "")
    name = marked_path(path)
    if capture_kind(path):
        if key not in ("", "vectors"):
            field = UserText(excerpt(key))
            raise InputError(say("{} is a capture, and has no field `{}`. Leave `key` out.", name, field))
        capture = read_recorded(spec, load_vector_capture)
    elif labels:
        scores, stored_as = read_scores(path, key, labels, len(texts), texts)
        capture = Capture(scores, settings={"stored_as": stored_as}, inputs=texts)
    else:
        vectors, stored_as = read_vectors(path, key, texts)
        capture = Capture(vectors, settings={"stored_as": stored_as}, inputs=texts)
    if len(capture.vectors) != len(texts):
        problem = say("{} holds {} for {}.", name, count(len(capture.vectors), "vector"), count(len(texts), "text"))
        hint = say("It looks transposed.") if capture.vectors.shape[1] == len(texts) else None
        remedy = say("Give the texts that were embedded with `--texts`: one per row, in the same order.")
        raise InputError(paragraph(problem, hint, remedy))
    if capture.inputs != texts:
        row = next(row for row, (saved, given) in enumerate(zip(capture.inputs, texts)) if saved != given)
        raise InputError(
            say("{} was captured on other texts, from row {} on. Give the same texts with `--texts`.", name, row)
        )
    if spec.get("dtype"):
        capture.settings["dtype"] = spec.get("dtype")
    return capture


def texts_of(spec: EngineSpec) -> list[Input]:
    """Those of the capture that a `file` engine names."""
    if not spec.engine.reads_file or not capture_kind(path := existing_file(spec.get("path"), "vectors")):
        raise InputError(say("{} needs texts. Give them as the second argument of `capture`.", spec.capitalized_name))
    return texts_of_capture(path)


def require_file(spec: EngineSpec | None) -> None:
    """A file suits an experiment or not by what it holds, so a missing one would be blamed for its content."""
    if spec and spec.engine.reads_file:
        spec.engine.require_files(spec)
