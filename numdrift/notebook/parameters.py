"""The parameters that each notebook takes. Its parameters cell explains them."""

from __future__ import annotations

import ast
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr

from numdrift.compare.logprobs.capturing import GenerationSettings
from numdrift.compare.rollouts.saved import Sampling
from numdrift.engines.keys import DTYPES, parse_dtype, parse_version
from numdrift.engines.spec import EngineSpec, parse_spec, with_unique_subjects
from numdrift.experiments import reindex, switches
from numdrift.experiments.batch_effects import chosen_factors
from numdrift.experiments.bisect.releases import parse_range
from numdrift.experiments.endpoint_profile import LoadSettings
from numdrift.experiments.layer_trace import DECODED
from numdrift.inputs.guard import Guard, guard_of
from numdrift.inputs.parameters import (
    EMBEDDER,
    GENERATOR,
    Checked,
    Counts,
    FileOrList,
    Numbers,
    Text,
    Texts,
    Words,
    check_choices,
    listed,
)
from numdrift.inputs.texts import Origin, as_texts, read_with_origin
from numdrift.method.deadline import SEARCH_MINUTES
from numdrift.protocol.inputs import Given, as_given
from numdrift.records.errors import InputError
from numdrift.records.files import RUN_VARIABLE, bundled
from numdrift.records.sentences import Sentence
from numdrift.samplers.grid import LOGITS

LogprobMode = Literal["", "raw", "tempered", "processed"]

LAB_OPTIONS = {
    "revision",
    "trust_remote_code",
    "prompt",
    "prompt_name",
    "logprob_mode",
    "adapter",
    "ray",
    "gguf",
    "original",
}
INJECTED_CELL = "# Parameters\n"


class NotebookParameters(Checked):
    """What every notebook takes. The notebooks' parameter cells explain each one."""

    out: Text = ""
    _guard: Guard | None = PrivateAttr(None)

    @property
    def guard(self) -> Guard | None:
        """That of the kernel, if these come from a notebook that runs by itself, and not as part of `numdrift run`."""
        return self._guard

    @classmethod
    def from_notebook(cls, namespace: Mapping[str, Any]) -> Self:
        """Collect the parameters from a notebook's `globals()`, with any that papermill injected.

        This begins a run.
        """
        cells = [cell for cell in namespace.get("In", []) if cell.startswith(INJECTED_CELL)]
        nodes = [node for cell in cells[-1:] for node in ast.parse(cell).body if isinstance(node, ast.Assign)]
        injected = [ast.unparse(node.targets[0]) for node in nodes]
        names = [name for name in [*cls.model_fields, *injected] if not name.startswith("PAPERMILL_")]
        guard = guard_of(namespace) if "get_ipython" in namespace and not os.environ.get(RUN_VARIABLE) else None
        if guard:
            guard.begin(cls.model_fields)
        parameters = cls.checked({name: namespace[name] for name in names if name in namespace})
        parameters._guard = guard
        return parameters

    @classmethod
    def is_meant_for_it(cls, name: str, value: object) -> bool:
        """False for a value in the form that another notebook's parameter of that name takes."""
        return True


class ModelParameters(NotebookParameters):
    """What every notebook takes that judges engines."""

    model: Text = Field(EMBEDDER, min_length=1)
    revision: Text = ""
    trust_remote_code: bool = False
    engines: Annotated[list[str | dict[str, Any]], BeforeValidator(listed)] = []

    def spelt_out(self) -> Self:
        """With every engine that a shorthand names among the `engines`."""
        return self

    def specs(self, default_kinds: tuple[str, ...], default_dtypes: tuple[str, ...]) -> list[EngineSpec]:
        return with_unique_subjects([parse_spec(engine) for engine in self.engines or default_kinds])

    @property
    def baseline(self) -> EngineSpec | None:
        """The engine that the others are compared with."""
        return None

    @property
    def is_asked_for(self) -> bool:
        """Whether the user has named what to judge, so that this is no tour of the defaults."""
        return bool(self.engines or self.baseline)

    @property
    def wants_reference(self) -> bool:
        return True

    @property
    def truncates(self) -> bool:
        return True

    @property
    def lab_options(self) -> dict[str, Any]:
        """As `Lab` takes them."""
        return self.model_dump(include=LAB_OPTIONS) | {"truncate": self.truncates}


class Parameters(ModelParameters):
    """What every notebook takes that gives them texts."""

    texts: FileOrList = ""
    column: Text = ""
    header: Text = ""
    encoding: Text = ""
    dtypes: Words = []

    bundled_texts: ClassVar[str] = "texts.jsonl"

    _origin: Origin | None = PrivateAttr(None)

    @property
    def truncates(self) -> bool:
        """The bundled texts must suit any model."""
        return not self.texts

    def read_texts(self) -> list[Given]:
        if isinstance(self.texts, list):
            texts, origin = as_given(as_texts(self.texts)), Origin(count=len(self.texts))
        elif self.texts:
            texts, origin = read_with_origin(self.texts, self.column, self.encoding, self.header)
        else:
            texts, origin = read_with_origin(bundled("data") / self.bundled_texts)
            origin = replace(origin, file="", column=Sentence())
        self._origin = origin
        return texts

    def texts_origin(self) -> dict[str, Any]:
        """The `file`, `column`, `encoding`, `count`, `notes` and `warnings` of the texts that were last read."""
        if self._origin is None:
            self.read_texts()
        return asdict(self._origin or Origin())

    def specs(self, default_kinds: tuple[str, ...], default_dtypes: tuple[str, ...]) -> list[EngineSpec]:
        """Named engines run as written; `dtypes` multiplies those that state no dtype."""
        dtypes = [parse_dtype(name) for name in self.dtypes] or ([] if self.engines else list(default_dtypes))
        specs = []
        for spec in map(parse_spec, self.engines or default_kinds):
            is_open = spec.is_local and "dtype" not in spec.options
            specs += [spec.changed(dtype=dtype) for dtype in dtypes] if is_open and dtypes else [spec]
        return with_unique_subjects(specs)


class EmbeddingParameters(Parameters):
    prompt: Text = ""
    prompt_name: Text = ""
    truncate: bool = False

    @property
    def truncates(self) -> bool:
        return self.truncate or super().truncates

    def check(self) -> None:
        if self.prompt and self.prompt_name:
            raise InputError("Both `prompt` and `prompt_name` are set. Keep one.")


class GeneratorParameters(Parameters):
    model: Text = Field(GENERATOR, min_length=1)

    bundled_texts: ClassVar[str] = "prompts.jsonl"


def _one_spec(value: Any) -> Any:
    if len(specs := listed(value)) > 1:
        raise ValueError("name one engine")
    return specs[0] if specs else ""


class BaselineParameters(Parameters):
    """What every notebook takes that can compare engines with another engine."""

    against: Annotated[str | dict[str, Any], BeforeValidator(_one_spec)] = ""
    reference: Annotated[Literal["", "none"], BeforeValidator(lambda value: str(value).lower())] = ""

    @property
    def baseline(self) -> EngineSpec | None:
        return parse_spec(self.against) if self.against else None

    @property
    def wants_reference(self) -> bool:
        return self.reference != "none"

    def specs(self, default_kinds: tuple[str, ...], default_dtypes: tuple[str, ...]) -> list[EngineSpec]:
        """With only a baseline named, the question is about today's vLLM in the same dtype."""
        if self.engines or not self.baseline:
            return super().specs(default_kinds, default_dtypes)
        stated = self.baseline.get("dtype")
        return super().specs(("vllm",), (stated,) if stated in DTYPES else ())


class AgainstParameters(BaselineParameters):
    expect: Literal["", "identical"] = ""

    def check(self) -> None:
        super().check()
        if self.against:
            parse_spec(self.against)
        elif self.reference or self.expect:
            raise InputError(
                f"With `{'reference' if self.reference else 'expect'}` set, name an engine to compare with, as in"
                " `--against vllm:enforce_eager=true`. To make a capture for another machine, name the same one again."
            )


class BatchParameters(EmbeddingParameters):
    """Of the notebooks that send all texts in one request."""

    few_texts: bool = False


class SearchParameters(NotebookParameters):
    """Of the notebooks that search for a cause."""

    search_minutes: float = Field(SEARCH_MINUTES, ge=0, allow_inf_nan=False)
    bias_tokens: int = Field(0, ge=0)

    @property
    def search(self) -> dict[str, Any]:
        """As `Lab.diagnose` takes them."""
        return {"search_minutes": self.search_minutes, "bias_tokens": self.bias_tokens}


class AdapterParameters(NotebookParameters):
    """Of the notebooks that can put a LoRA adapter on the reference and on the default engine."""

    adapter: Text = ""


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


class LayerTraceParameters(AgainstParameters, BatchParameters, AdapterParameters):
    follow: int = Field(3, ge=1, le=32)
    rows: Words = []
    new_tokens: int = Field(DECODED, ge=0, le=4096)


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

    def specs(self, default_kinds: tuple[str, ...], default_dtypes: tuple[str, ...]) -> list[EngineSpec]:
        """Filters always get float32, so `dtypes` has no effect."""
        return ModelParameters.specs(self, default_kinds, default_dtypes)

    @property
    def grid(self) -> dict[str, Any]:
        """As `experiments.sampler_cases` takes them."""
        return self.model_dump(include={"logits", "seed", "temperatures", "vocabularies", "full"})


class LogprobParameters(
    GenerationSettings, GeneratorParameters, AgainstParameters, SearchParameters, AdapterParameters
):
    logprob_mode: LogprobMode = ""
    gguf: Text = ""
    original: Text = ""

    @property
    def generation(self) -> dict[str, Any]:
        """As `Lab.capture` takes them."""
        return self.model_dump(include=set(GenerationSettings.model_fields))


class RolloutParameters(Sampling, ModelParameters, SearchParameters, AdapterParameters):
    model: Text = Field(GENERATOR, min_length=1)
    logprob_mode: LogprobMode = ""
    try_checkpoints: Texts = []
    ray: Text = ""

    @property
    def sampling(self) -> dict[str, Any]:
        """As `Lab.capture` takes them."""
        return self.model_dump(include=set(Sampling.model_fields))


class EndpointParameters(LoadSettings, Parameters):
    url: Text = ""
    results: Texts = []

    def spelt_out(self) -> Self:
        if not self.url:
            return self
        return self.model_copy(update={"engines": [*self.engines, {"kind": "openai", "url": self.url}]})

    @property
    def load(self) -> dict[str, Any]:
        """As `experiments.load_server` takes them."""
        return self.model_dump(include=set(LoadSettings.model_fields))


def _is_range(releases: object) -> bool:
    return ".." in str(releases)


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

    @classmethod
    def is_meant_for_it(cls, name: str, value: object) -> bool:
        return name != "releases" or not _is_range(value)


class BisectParameters(AgainstParameters, EmbeddingParameters, AdapterParameters):
    releases: Text = ""
    switches: Words = []
    repeats: int = Field(0, ge=0, le=1000)
    chat: bool = False
    new_tokens: int = Field(16, ge=1, le=4096)

    def check(self) -> None:
        super().check()
        check_choices("switches", self.switches, switches.NAMES)
        if self.releases:
            parse_range(self.releases)

    @classmethod
    def is_meant_for_it(cls, name: str, value: object) -> bool:
        return name != "releases" or _is_range(value)

    @property
    def is_asked_for(self) -> bool:
        return super().is_asked_for or bool(self.releases)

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
    """A case study brings its own model and engines."""


class RecordedCaseParameters(CaseParameters):
    record: bool = False


class RunningSumParameters(RecordedCaseParameters):
    pairs: Text = ""

    def check(self) -> None:
        if self.pairs and not self.record:
            raise InputError("Your own `pairs` must be embedded by the real release. Set `record` to true as well.")
