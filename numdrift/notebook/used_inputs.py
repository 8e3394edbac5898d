"""Which texts a notebook really uses: some take only a part of those given, and captures bring their own."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from numdrift.inputs.parameters import EmbeddingParameters, Parameters
from numdrift.inputs.texts import texts_of_capture
from numdrift.notebook.inputs import NotebookInputs
from numdrift.protocol.inputs import Input, as_given
from numdrift.records import logprob_captures
from numdrift.records.captures import EMBEDDINGS, capture_kind
from numdrift.records.errors import InputError
from numdrift.records.files import user_path
from numdrift.records.inputs import Inputs
from numdrift.records.spec import EngineSpec


def with_captured_texts(parameters: Any, engines: list[EngineSpec], against: EngineSpec | None) -> Any:
    """Where no texts are given, those of a capture are meant: of a pair's, or the first if no engine is live."""
    is_saved = isinstance(parameters, EmbeddingParameters) and not any(spec.is_live for spec in engines)
    if not (is_saved or against) or parameters.texts:
        return parameters
    files = [spec.get("path") for spec in (against, *engines) if spec and spec.kind == "file"]
    kinds = (EMBEDDINGS, logprob_captures.KIND) if against else (EMBEDDINGS,)
    paths = [path for path in files if capture_kind(user_path(path)) in kinds]
    with contextlib.suppress(InputError):  # a damaged capture is refused when it is read
        if paths and as_given(texts_of_capture(user_path(paths[0]))) != parameters.read_texts():
            return parameters.model_copy(update={"texts": paths[0]})
    return parameters


def described(model: Inputs, inputs: NotebookInputs, kind: str) -> Inputs:
    """The inputs as every summary states them. `model` has the model's part, and `kind` is that of the captures."""
    parameters = inputs.parameters
    if inputs.models:  # servers are asked for these, and no reference is loaded
        model = Inputs(" and ".join(inputs.models), parameters.revision)
    if not (model.model and inputs.engines):
        return Inputs()
    if kind == logprob_captures.KIND and not any(spec.is_live for spec in inputs.engines):
        return replace(model, source="capture", texts=_prompts_held(inputs.engines) or None)
    if not isinstance(parameters, Parameters):  # the findings count the rollouts
        return replace(model, source="rollouts")
    if not inputs.texts:
        return replace(model, source="synthetic")
    origin, given = parameters.texts_origin(), parameters.texts
    is_another_set = not given and not set(inputs.texts) <= set(parameters.read_texts())
    return replace(
        model,
        source="list" if isinstance(given, list) else "file" if given else "bundled",
        file=origin["file"],
        column=origin["column"],
        encoding=origin["encoding"],
        texts=len(inputs.texts),
        texts_read=None if is_another_set else max(origin["count"], len(inputs.texts)),
    )


def _prompts_held(captures: list[EngineSpec]) -> int:
    """Logprob captures are judged on their own prompts, whatever `texts` is."""
    prompts: set[Input] = set()
    for spec in captures:
        with contextlib.suppress(InputError):  # its finding says what is wrong
            prompts.update(logprob_captures.load_logprob_capture(user_path(spec.get("path"))).inputs)
    return len(prompts)
