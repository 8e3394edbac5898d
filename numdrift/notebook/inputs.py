"""What a notebook works on, once its parameters are checked."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import pandas as pd

from numdrift.engines.spec import EngineSpec
from numdrift.experiments.inside import is_recorded
from numdrift.inputs.pairs import Pairs
from numdrift.inputs.text_columns import like
from numdrift.lab import Lab
from numdrift.notebook.parameters import AgainstParameters, ModelParameters, Parameters
from numdrift.protocol.inputs import Given, Input, as_given, as_inputs
from numdrift.records.captures import LOGPROBS, load_logprob_capture
from numdrift.records.errors import InputError
from numdrift.records.files import user_path
from numdrift.records.public_names import marked_setting
from numdrift.records.results import Inputs
from numdrift.records.sentences import Sentence, say
from numdrift.records.wording import count, listing, markdown

P = TypeVar("P", bound=ModelParameters, covariant=True)


@dataclass(frozen=True, repr=False)
class NotebookInputs(Generic[P]):
    """`engines` are those that can answer the notebook's question, and `texts` those that it uses.

    `parameters` holds every parameter, converted to its type. `table` has a row for each text.
    """

    parameters: P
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
    unsuited: dict[Sentence, Sentence] = field(default_factory=dict)  # by engine, why the notebook cannot use it
    notes: list[Sentence] = field(default_factory=list)
    warnings: list[Sentence] = field(default_factory=list)

    @functools.cached_property
    def texts(self) -> list[Given]:
        """The inputs that are `used`, as strings or (query, document) tuples."""
        return like(self.used, as_given(self.used))

    @property
    def expect(self) -> str:
        return self.parameters.expect if isinstance(self.parameters, AgainstParameters) else ""

    @property
    def runs_control(self) -> bool:
        """Planted faults run only when no engine is named."""
        return bool(self.engines) and not self.parameters.is_asked_for

    @property
    def are_bundled(self) -> bool:
        """Whether nothing of the user's is in the texts, so that a figure may spell them."""
        return not any(self.parameters.model_dump(include={"texts", "prompt"}).values())

    @property
    def servers(self) -> list[tuple[EngineSpec, str, Sentence]]:
        """Each engine with each model, and the part of its name that tells those apart, if there are several."""
        servers = []
        for model in self.models:
            part = marked_setting("model", model) if len(self.models) > 1 else say("")
            servers += [(engine, model, part) for engine in self.engines]
        return servers

    def noting(self, *notes: Sentence) -> Self:
        return replace(self, notes=[*self.notes, *notes])

    def warning(self, *warnings: Sentence) -> Self:
        return replace(self, warnings=[*self.warnings, *warnings])

    def without_engines(self, reason: Sentence) -> Self:
        return replace(self, engines=[], unsuited=self.unsuited | {engine.subject: reason for engine in self.engines})

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame({"tokens": self.tokens, "text": self.texts}).rename_axis("row")

    def __repr__(self) -> str:
        engines = listing([engine.subject for engine in self.engines]) or "no engine"
        return f"<Inputs: {count(len(self.used), 'text')} for {engines}>" if self.used else f"<Inputs: {engines}>"

    def _repr_markdown_(self) -> str:
        return markdown(f"{self!r}"[1:-1] + ".")


def described(model: Inputs, inputs: NotebookInputs[ModelParameters], kind: str) -> Inputs:
    """The inputs as every summary states them. `model` has the model's part, and `kind` is that of the captures."""
    parameters = inputs.parameters
    if inputs.models:  # servers are asked for these, and no reference is loaded
        model = Inputs(" and ".join(inputs.models), parameters.revision)
    if not (model.model and inputs.engines):
        return Inputs()
    if kind == LOGPROBS and not any(spec.is_live for spec in inputs.engines):
        return replace(model, source="capture", texts=_prompts_held(inputs.engines) or None)
    if not isinstance(parameters, Parameters):  # the findings count the rollouts
        return replace(model, source="rollouts")
    if all(map(is_recorded, inputs.engines)):
        return replace(model, source="capture")
    if not inputs.texts:
        return replace(model, source="synthetic")
    origin, given = parameters.texts_origin(), parameters.texts
    is_another_set = not given and not set(as_inputs(inputs.texts)) <= set(as_inputs(parameters.read_texts()))
    source = "file" if given else "bundled"
    return replace(
        model,
        source="list" if isinstance(given, list) else source,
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
            prompts.update(load_logprob_capture(user_path(spec.get("path"))).inputs)
    return len(prompts)
