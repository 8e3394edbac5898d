"""Engines that only Python can name: an array of outputs, a function of the texts, and numdrift's own."""

from __future__ import annotations

import hashlib
import importlib
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from numdrift.engines.bench import Bench
from numdrift.engines.engine import Embedder, Engine
from numdrift.engines.options import checked_options
from numdrift.engines.spec import EngineSpec, labelled_spec, parse_spec
from numdrift.inputs.scores import as_rows
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input, as_given
from numdrift.records.errors import InputError, suggestion
from numdrift.records.sentences import OutsideText, Public, say
from numdrift.records.wording import count, excerpt


class GivenArray(Engine):
    kind = "array"
    described = say("an array of outputs, given in Python")
    colour = "#CC79A7"
    outputs = ("embeddings", "scores", "logprobs")
    is_given = True
    is_live = False

    def read(self, bench: Bench, spec: EngineSpec, texts: list[Input]) -> Capture:
        return replace(given_vectors(spec, spec.values, texts, bench.model.is_scorer), origin=bench.origin(spec))


class GivenFunction(Engine):
    kind = "python"
    described = say("a Python function")
    colour = "#882255"
    outputs = ("embeddings", "scores", "logprobs")
    is_given = True

    def embedder(self, bench: Bench, spec: EngineSpec) -> Embedder:
        assert spec.function
        return FunctionEngine(spec, spec.function, bench.model.is_scorer)


class ReplayedReference(Engine):
    """The reference with a bug put in by hand. Its spec holds the `changes`."""

    kind = "replay"
    name = say("transformers")
    described = say("the Hugging Face model with other settings")
    colour = "#000000"
    package = "transformers"
    is_given = True
    is_live = False
    is_planted = True


class PlantedFilters(Engine):
    """The control of the sampler paths."""

    kind = "planted"
    described = say("filters with planted faults")
    colour = "#000000"
    outputs = ("filters",)
    is_given = True
    is_planted = True


ARRAY = GivenArray()
FUNCTION = GivenFunction()
REPLAY = ReplayedReference()
PLANTED = PlantedFilters()


def is_module(engine: object) -> bool:
    """Whether it is a `torch.nn.Module`, which takes token ids where a function takes texts."""
    return any(base.__module__ == "torch.nn.modules.module" for base in type(engine).__mro__)


def own_model() -> Any:
    """It imports torch, which a user with a module has done already."""
    return importlib.import_module("numdrift.workers.tracing.own_model")


class Names:
    """Makes specs. Two arrays or functions never get the same name, since a report keeps one finding for each name."""

    def __init__(self) -> None:
        self._bearers: dict[str, list[Any]] = {}

    def spec_of(self, engine: Any, settings: dict[str, Any]) -> EngineSpec:
        settings = {name: value for name, value in settings.items() if value is not None}
        if isinstance(settings.get("dtype"), type):  # such as np.float16
            settings["dtype"] = settings["dtype"].__name__
        if isinstance(engine, os.PathLike):
            engine = {"kind": "file", "path": os.fspath(engine)}
        if isinstance(engine, (str, dict)):
            engine = parse_spec(engine)
        if isinstance(engine, EngineSpec):
            return parse_spec({"kind": engine.kind, **engine.options, **settings}) if settings else engine
        if unknown := next((name for name in settings if name not in ARRAY.keys), None):
            raise InputError(f"An array or a function has no setting `{unknown}`. {suggestion(unknown, ARRAY.keys)}")
        options = checked_options(ARRAY, settings.items())
        label = options.pop("label", "") or self._name(engine, options.get("dtype"))
        if callable(engine):
            return replace(labelled_spec(FUNCTION.kind, label, **options), function=engine)
        return replace(labelled_spec(ARRAY.kind, label, **options), values=engine)

    def _name(self, engine: Any, dtype: str | None) -> str:
        if callable(engine):
            name, bearer = getattr(engine, "__name__", type(engine).__name__).strip("<>"), engine
        else:
            name, bearer = "array", _fingerprint(engine)
        if dtype:
            name = f"{name} in {dtype}"
        bearers = self._bearers.setdefault(name, [])
        if bearer not in bearers:
            bearers.append(bearer)
        return f"{name} ({bearers.index(bearer) + 1})" if bearers.index(bearer) else name


def _fingerprint(values: Any) -> str:
    digest = hashlib.sha256()
    try:
        for row in values.to_numpy() if hasattr(values, "to_numpy") else values:
            digest.update(as_array(row)[0].tobytes())
    except (TypeError, ValueError):
        raise InputError(
            f'An engine cannot be {excerpt(repr(values))}. Give a spec such as "vllm", an array of outputs, or a'
            " function of the texts."
        ) from None
    return digest.hexdigest()


def as_array(values: Any) -> tuple[np.ndarray, str]:
    """A copy of an array, a tensor or a list of them, and the dtype that held it."""
    if hasattr(values, "detach"):  # a torch tensor; NumPy has no bfloat16
        held_as = str(values.dtype).removeprefix("torch.")
        tensor = values.detach().cpu()
        return np.array((tensor.float() if held_as == "bfloat16" else tensor).numpy()), held_as
    if isinstance(values, (list, tuple)) and values and hasattr(values[0], "detach"):
        rows, dtypes = zip(*map(as_array, values))
        return np.array(rows), dtypes[0]
    array = np.array(values.tolist() if getattr(values, "dtype", None) == np.dtype(object) else values)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array, array.dtype.name


def given_vectors(spec: EngineSpec, values: Any, texts: list[Input], are_scores: bool = False) -> Capture:
    name, remedy = spec.name, say("It must give one row of floats for each text, in their order.")
    try:
        vectors, held_as = as_array(values)
    except ValueError:
        raise InputError(say("The vectors of {} differ in length. {}", name, remedy)) from None
    if vectors.dtype.kind not in "fiu":
        given = OutsideText(excerpt(repr(values)))
        raise InputError(say("{} gave {}, which is not an array of numbers. {}", name, given, remedy))
    vectors = as_rows(vectors, len(texts)) if are_scores and vectors.ndim else vectors
    if vectors.ndim == 1 and len(texts) == 1:
        vectors = vectors[None]
    if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.size:
        shape = Public(vectors.shape)
        raise InputError(say("{} gave the shape {} for {}. {}", name, shape, count(len(texts), "text"), remedy))
    vectors = vectors.astype(np.float64 if vectors.dtype.itemsize > 4 else np.float32, copy=False)
    return Capture(vectors, settings={"dtype": spec.get("dtype"), "stored_as": held_as}, inputs=texts)


class FunctionEngine:
    """The function runs in this process, and gets the texts as they are. Its exceptions reach the caller."""

    def __init__(self, spec: EngineSpec, function: Callable[[list[Any]], Any], gives_scores: bool) -> None:
        self.spec, self.function, self.gives_scores = spec, function, gives_scores

    def embed(self, texts: list[Input], keep_caches: bool = False) -> Capture:
        return given_vectors(self.spec, self.function(as_given(texts)), texts, self.gives_scores)
