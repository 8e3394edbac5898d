"""What a notebook works on, once its parameters are checked."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from numdrift.inputs.pairs import Pairs
from numdrift.inputs.sides import like
from numdrift.lab import Lab
from numdrift.notebook.parameters import Parameters
from numdrift.protocol.inputs import Given, Input, as_given
from numdrift.records import logprob_captures
from numdrift.records.errors import InputError
from numdrift.records.files import user_path
from numdrift.records.inputs import Inputs
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count, listing


@dataclass(frozen=True, repr=False)
class NotebookInputs:
    """`engines` are those that can answer the notebook's question, and `texts` those that it uses.

    `parameters` holds every parameter, converted to its type. `table` has a row for each text.
    """

    parameters: Any
    engines: list[EngineSpec]
    used: list[Input]
    folder: Path
    lab: Lab | None = None  # None where no model is needed
    tokens: list[int] | None = None  # of each text
    against: EngineSpec | None = None  # the engine that the others are compared with
    pairs: Pairs | None = None
    queries: list[Given] = field(default_factory=list)
    models: list[str] = field(default_factory=list)  # that servers are asked for
    saved: list[dict[str, Any]] = field(default_factory=list)  # results of earlier load runs
    unsuited: dict[str, str] = field(default_factory=dict)  # by engine, why the notebook cannot use it
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @functools.cached_property
    def texts(self) -> list[Given]:
        """The inputs that are `used`, as strings or (query, document) tuples."""
        return like(self.used, as_given(self.used))

    @property
    def expect(self) -> str:
        return getattr(self.parameters, "expect", "")

    @property
    def is_asked_for(self) -> bool:
        """Whether the user has named what to judge, so that this is no tour of the defaults."""
        given = self.parameters
        is_range = isinstance(getattr(given, "releases", None), str) and given.releases
        return bool(given.engines or getattr(given, "against", "") or is_range)

    @property
    def runs_control(self) -> bool:
        """Planted faults run only when no engine is named."""
        return bool(self.engines) and not self.is_asked_for

    @property
    def are_bundled(self) -> bool:
        """Whether nothing of the user's is in the texts, so that a figure may spell them."""
        return not (self.parameters.texts or getattr(self.parameters, "prompt", ""))

    @property
    def servers(self) -> list[tuple[EngineSpec, str, str]]:
        """Each engine with each model, and the part of its name that tells those apart, if there are several."""
        return [
            (engine, model, model if len(self.models) > 1 else "") for model in self.models for engine in self.engines
        ]

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame({"tokens": self.tokens, "text": self.texts}).rename_axis("row")

    def __repr__(self) -> str:
        engines = listing([engine.subject for engine in self.engines]) or "no engine"
        return f"<Inputs: {count(len(self.used), 'text')} for {engines}>"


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
