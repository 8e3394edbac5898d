"""What every embedding notebook does first: read the texts, and check them against the model."""

from __future__ import annotations

from typing import ClassVar, TypeVar

import pandas as pd

from numdrift.engines.lab import Lab
from numdrift.engines.local import start_early
from numdrift.engines.saved import read_saved
from numdrift.inputs.parameters import EmbeddingParameters
from numdrift.protocol.capture import Capture
from numdrift.records.captures import EMBEDDINGS, save_capture
from numdrift.records.errors import InputError
from numdrift.records.spec import EMBEDDING_KINDS, EngineSpec
from numdrift.report import repro
from numdrift.studies.judging import Measured
from numdrift.studies.study import Study

P = TypeVar("P", bound=EmbeddingParameters)
GENERATOR_TEXTS = 8  # of the bundled ones


class EmbeddingStudy(Study[P]):
    kinds: ClassVar[tuple[str, ...]] = EMBEDDING_KINDS
    capture_kind = EMBEDDINGS
    through_head: ClassVar[bool] = False  # a language model is run as one, not as an embedder

    def __init__(self, parameters: P) -> None:
        self.texts = parameters.read_texts()
        super().__init__(parameters)
        if self.specs and not any(spec.is_live for spec in self.specs):
            self._refuse_if_no_file_fits()
        parameters = self.parameters
        self.lab = Lab(parameters, self.out, self.through_head)
        self.result.notes += self.lab.check(self.specs, self.texts)
        start_early([self.as_run(spec) for spec in self.specs], self.out / "logs")
        model = self.lab.model
        if self.through_head and model.is_generator:
            self.texts = (
                self.texts if parameters.texts else [text for text in self.texts if len(text) < 80][:GENERATOR_TEXTS]
            )
            self.result.notes.append(
                f"{parameters.model} is a language model, so a text's vector is its next-token logits."
            )
        elif not model.declares_pooling:
            chat = "the text in its chat template, " if model.recipe.chat else ""
            self.result.notes.append(
                f"{parameters.model} declares no pooling. The reference does what sentence-transformers does with "
                f"such a checkpoint: {chat}{model.recipe.pooling[0]} pooling, not normalized."
            )
        self.record_reference(self.lab.reference)

    def as_run(self, spec: EngineSpec) -> EngineSpec:
        """The spec with any environment that this notebook adds to it."""
        return spec

    def _refuse_if_no_file_fits(self) -> None:
        """With nothing to judge, say so before the model is loaded."""
        problems = []
        for spec in self.specs:
            try:
                read_saved(spec, self.texts)
            except InputError as error:
                problems.append(error)
        if len(problems) == len(self.specs):
            raise problems[0]

    def record_engine(self, spec: EngineSpec, capture: Capture) -> None:
        """The report keeps the capture that was judged, so that it can be analysed again elsewhere."""
        path = self.lab.path_of(spec, capture.texts)
        if not (spec.is_live and capture.origin and path.exists()):
            save_capture(path, capture)
        self.record_setup(spec, capture.environment, capture.settings, path)

    def record_measured(self, measured: Measured, rows: list[int] | None = None) -> None:
        """Add the finding, and for a defect a script that shows it, in the batch `rows` if one is known."""
        gives_logits = self.through_head and self.lab.model.is_generator
        if measured.finding.verdict == "defect" and not gives_logits:
            repro.for_embeddings(self.lab, self.name, measured, rows)
        self.record(measured.finding)

    def inputs(self) -> pd.DataFrame:
        return pd.DataFrame({"tokens": self.lab.reference.lengths(self.texts), "text": self.texts})
