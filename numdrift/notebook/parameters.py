"""The parameters that each notebook takes besides the common ones. Its parameters cell explains them."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from numdrift.causes.deadline import SEARCH_MINUTES
from numdrift.experiments import reindex, switches
from numdrift.experiments.batch_effects import chosen_factors
from numdrift.experiments.bisect.releases import parse_range
from numdrift.experiments.endpoint_profile import LoadSettings
from numdrift.experiments.layer_trace import DECODED
from numdrift.inputs.parameters import (
    GENERATOR,
    AgainstParameters,
    BaselineParameters,
    Counts,
    EmbeddingParameters,
    FileOrList,
    GeneratorParameters,
    ModelParameters,
    NotebookParameters,
    Numbers,
    Parameters,
    Text,
    Texts,
    Words,
    check_choices,
)
from numdrift.outputs.logprobs.capturing import GenerationSettings
from numdrift.outputs.rollouts.saved import Sampling
from numdrift.records.errors import InputError
from numdrift.records.spec import parse_version
from numdrift.samplers.grid import LOGITS

LogprobMode = Literal["", "raw", "tempered", "processed"]


class BatchParameters(EmbeddingParameters):
    """Of the notebooks that send all texts in one request."""

    few_texts: bool = False


class SearchParameters(NotebookParameters):
    """Of the notebooks that search for a cause."""

    search_minutes: float = Field(SEARCH_MINUTES, ge=0, allow_inf_nan=False)


class ParityParameters(AgainstParameters, BatchParameters):
    pairs: Text = ""


class TriageParameters(AgainstParameters, BatchParameters, SearchParameters):
    try_prompts: Texts = []


class BatchEffectsParameters(EmbeddingParameters):
    factors: Words = []
    follow: int = Field(3, ge=1, le=8)

    def check(self) -> None:
        super().check()
        chosen_factors(self.factors)


class LayerTraceParameters(AgainstParameters, BatchParameters):
    follow: int = Field(3, ge=1, le=32)
    rows: Words = []
    new_tokens: int = Field(DECODED, ge=0, le=4096)
    adapter: Text = ""


class GemmKernelsParameters(BatchParameters):
    most_rows: int = Field(512, ge=2, le=65536)


class SamplerParameters(GeneratorParameters):
    logits: Words = []
    temperatures: Numbers = []
    vocabularies: Counts = []
    paths: Words = []
    full: bool = False

    def check(self) -> None:
        check_choices("logits", self.logits, LOGITS)
        if not all(1e-3 <= temperature <= 100 for temperature in self.temperatures):
            raise InputError("`temperatures` must lie between 0.001 and 100. At 0 no filter runs.")
        if not all(256 <= size <= 2**20 for size in self.vocabularies):
            raise InputError("`vocabularies` must lie between 256 and 1,048,576, so that every k filters something.")

    @property
    def grid(self) -> dict[str, Any]:
        """As `experiments.sampler_cases` takes them."""
        return self.model_dump(include={"logits", "seed", "temperatures", "vocabularies", "full"})


class LogprobParameters(GenerationSettings, GeneratorParameters, AgainstParameters, SearchParameters):
    logprob_mode: LogprobMode = ""
    adapter: Text = ""

    @property
    def generation(self) -> dict[str, Any]:
        """As `Lab.capture` takes them."""
        return self.model_dump(include=set(GenerationSettings.model_fields))


class RolloutParameters(Sampling, ModelParameters, SearchParameters):
    model: Text = Field(GENERATOR, min_length=1)
    adapter: Text = ""
    logprob_mode: LogprobMode = ""
    try_checkpoints: Texts = []

    @property
    def sampling(self) -> dict[str, Any]:
        """As `Lab.capture` takes them."""
        return self.model_dump(include=set(Sampling.model_fields))


class EndpointParameters(LoadSettings, Parameters):
    url: Text = ""
    results: Texts = []

    @property
    def load(self) -> dict[str, Any]:
        """As `experiments.load_server` takes them."""
        return self.model_dump(include=set(LoadSettings.model_fields))


class RemediesParameters(EmbeddingParameters):
    switches: Words = []
    releases: Words = []
    tolerance: float = Field(0.0, ge=0, allow_inf_nan=False)
    repeats: int = Field(3, ge=2, le=100)
    most_texts: int = Field(256, ge=1)

    def check(self) -> None:
        super().check()
        check_choices("switches", self.switches, switches.NAMES)
        for version in self.releases:
            parse_version(version)


class BisectParameters(AgainstParameters, EmbeddingParameters):
    releases: Text = ""
    switches: Words = []
    repeats: int = Field(0, ge=0, le=1000)
    chat: bool = False
    new_tokens: int = Field(16, ge=1, le=4096)
    adapter: Text = ""

    def check(self) -> None:
        super().check()
        check_choices("switches", self.switches, switches.NAMES)
        if self.releases:
            parse_range(self.releases)

    @property
    def search(self) -> dict[str, Any]:
        """As `experiments.bisect_engine` takes them."""
        generation = self.model_dump(include={"chat", "new_tokens", "seed"})
        return self.model_dump(include={"releases", "switches", "repeats", "expect"}) | {"generation": generation}


class ReindexParameters(BaselineParameters, EmbeddingParameters):
    queries: FileOrList = ""
    query_prompt: Text = ""
    hits: int = Field(10, ge=1, le=1000)
    min_overlap: float = Field(0.95, gt=0, lt=1)
    most_texts: int = Field(reindex.MOST_TEXTS, ge=1)

    @property
    def search(self) -> dict[str, Any]:
        """As `experiments.check_index` takes them."""
        return self.model_dump(include={"query_prompt", "min_overlap", "most_texts", "seed"}) | {"top_k": self.hits}


class CaseParameters(NotebookParameters):
    record: bool = False


class RunningSumParameters(CaseParameters):
    pairs: Text = ""

    def check(self) -> None:
        if self.pairs and not self.record:
            raise InputError("Your own `pairs` must be embedded by the real release. Set `record` to true as well.")
