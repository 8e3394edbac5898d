"""The notebooks. Each declares here, once, what it takes and needs; nothing else asks for a notebook's name."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numdrift.engines.engine import Engine
from numdrift.engines.keys import DTYPES
from numdrift.engines.kinds import kinds_that
from numdrift.engines.recorded import record_facts
from numdrift.engines.spec import EngineSpec
from numdrift.experiments import batch_effects, bisect, reindex, remedies
from numdrift.experiments.inside import why_closed
from numdrift.inputs.rollouts import ARRAYS, SAVE_AS, RolloutFile
from numdrift.notebook import parameters, preparing
from numdrift.notebook.inputs import NotebookInputs
from numdrift.notebook.parameters import CaseParameters, NotebookParameters
from numdrift.records import sampler_captures
from numdrift.records.captures import EMBEDDINGS, LOGPROBS, capture_kind, inside_kind, output_of
from numdrift.records.errors import InputError, suggestion
from numdrift.records.files import bundled, user_path
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import code, listing

BY_RECORD = (".jsonl", ".parquet")  # only their first record has to be parsed
NO_ROLLOUTS = say(
    "The file holds no rollouts with token ids, and text cannot be split into the same tokens again. {}",
    Public(SAVE_AS),
)


@dataclass(frozen=True, eq=False)
class Notebook:
    stem: str  # of its file
    parameters: type[NotebookParameters]
    prepare: Callable[[NotebookInputs[Any]], NotebookInputs[Any]] = lambda inputs: inputs
    takes: Callable[[Engine], bool] = lambda engine: "embeddings" in engine.outputs
    captures: tuple[str, ...] = (EMBEDDINGS,)  # the kinds that it can read, first the one that it makes
    default_engines: tuple[str, ...] = ("vllm",)
    default_dtypes: tuple[str, ...] = ("bfloat16",)
    needs_live_engine: Sentence | None = None  # why, if it does
    loads_model: bool = True  # false where `model` is only a server's name for it
    looks_inside: bool = False
    judges_scores: bool = False  # of rerankers and classifiers
    reads_rollouts: bool = False
    takes_conversations: bool = False
    takes_other_models: bool = False  # on the side of `against`
    on_tour: Mapping[str, Any] = field(default_factory=dict)  # its parameters in the short run without a GPU

    @property
    def name(self) -> str:
        return _name_of(self.stem)

    @property
    def path(self) -> Path:
        return bundled("notebooks") / f"{self.stem}.ipynb"

    @property
    def is_case(self) -> bool:
        return issubclass(self.parameters, CaseParameters)

    @property
    def capture_kind(self) -> str:
        return self.captures[0] if self.captures else ""

    @property
    def parameter_names(self) -> list[str]:
        return list(self.parameters.model_fields)

    def own(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name in self.parameters.model_fields}

    def why_not(self, spec: EngineSpec, against: EngineSpec | None = None) -> Sentence | None:
        """Why the notebook's question does not apply to an engine, if it does not."""
        if against and (reason := self._why_unreadable(against)):
            return say("The engine to compare against does not suit. {}", reason)
        if self.needs_live_engine and not spec.is_live:
            return self.needs_live_engine
        return self._why_unreadable(spec)

    def _why_unreadable(self, spec: EngineSpec) -> Sentence | None:
        if self.looks_inside:
            return why_closed(spec, self.name)
        name = Public(self.name)
        if spec.engine.reads_file:
            path = user_path(spec.get("path"))
            if record_facts(path):
                return say("The file is from `record`, and only `layer_trace` reads it.")
            if held := capture_kind(path):
                return (
                    None if held in self.captures else say("{} cannot use a capture of the kind {}.", name, code(held))
                )
            if self.reads_rollouts:
                return NO_ROLLOUTS if _holds_rollouts(path) is False else None
            if path.suffix in BY_RECORD and _holds_rollouts(path):
                return say("The file holds rollouts, which only `rollouts` reads.")
        if self.takes(spec.engine):
            return None
        taken = listing([code(kind) for kind in kinds_that(self.takes)])
        return say("{} cannot use a {} engine. It takes {}.", name, code(spec.kind), taken)

    def can_analyse(self, capture: Path) -> bool:
        """Without the engine. A damaged capture counts as one of embeddings, and is refused when it is read."""
        if self.needs_live_engine or (capture_kind(capture) or EMBEDDINGS) not in self.captures:
            return False
        if self.looks_inside:
            return inside_kind(capture) == self.name
        if self.capture_kind != EMBEDDINGS:
            return True
        return self.judges_scores if output_of(capture) == "scores" else output_of(capture) != "logits"


def _name_of(file: str) -> str:
    return re.sub(r"^\d+_", "", Path(file).stem)


def _holds_rollouts(path: Path) -> bool | None:
    """None if only reading it tells, as for a damaged file."""
    if path.suffix.lower() in ARRAYS:
        return False
    with contextlib.suppress(InputError):
        return RolloutFile(str(path)).seems_to_hold_rollouts()
    return None


# Listed, so that a scratch notebook in the folder never runs.
NOTEBOOKS = (
    Notebook(
        "01_embedding_parity",
        parameters.ParityParameters,
        preparing.for_parity,
        default_engines=("vllm", "hf", "st"),
        default_dtypes=DTYPES,
        on_tour={"few_texts": True},
    ),
    Notebook(
        "02_triage",
        parameters.TriageParameters,
        preparing.for_vectors_or_scores,
        judges_scores=True,
        on_tour={"few_texts": True},
    ),
    Notebook(
        "03_batch_effects",
        parameters.BatchEffectsParameters,
        preparing.for_vectors_or_scores,
        default_dtypes=DTYPES,
        needs_live_engine=batch_effects.NEEDS_LIVE_ENGINE,
        judges_scores=True,
        on_tour={"dtypes": ["float32"]},
    ),
    Notebook(
        "04_layer_trace",
        parameters.LayerTraceParameters,
        preparing.for_trace,
        looks_inside=True,
        judges_scores=True,
        on_tour={"few_texts": True},
    ),
    Notebook(
        "05_gemm_kernels",
        parameters.GemmKernelsParameters,
        preparing.for_kernels,
        # On some CPUs only transformers changes its kernel with the shape.
        default_engines=("vllm", "hf:dtype=float32"),
        default_dtypes=("float32", "bfloat16"),
        looks_inside=True,
        on_tour={"few_texts": True, "most_rows": 128},
    ),
    Notebook(
        "06_sampler_paths",
        parameters.SamplerParameters,
        preparing.for_samplers,
        takes=lambda engine: "filters" in engine.outputs,
        captures=(sampler_captures.KIND,),
        default_engines=("vllm", "hf"),
        on_tour={"logits": ["bell", "ties", "flat", "one peak", "masked", "reported"], "vocabularies": [1024, 1031]},
    ),
    Notebook(
        "07_logprob_parity",
        parameters.LogprobParameters,
        preparing.for_logprobs,
        takes=lambda engine: "logprobs" in engine.outputs and engine.is_live,
        captures=(LOGPROBS,),
        default_dtypes=("float32", "bfloat16"),
        takes_conversations=True,
        on_tour={"dtypes": ["bfloat16"], "new_tokens": 12, "samples": 192},
    ),
    Notebook(
        "08_endpoint_profile",
        parameters.EndpointParameters,
        preparing.for_servers,
        takes=lambda engine: engine.is_server or engine.can_serve,
        captures=(),
        default_dtypes=("float32",),
        loads_model=False,
        judges_scores=True,
        on_tour={"endpoint": "embeddings"},
    ),
    Notebook(
        "09_remedies",
        parameters.RemediesParameters,
        preparing.for_remedies,
        needs_live_engine=remedies.NEEDS_LIVE_ENGINE,
        on_tour={"repeats": 2},
    ),
    Notebook(
        "10_rollouts",
        parameters.RolloutParameters,
        preparing.for_rollouts,
        takes=lambda engine: engine.reads_file,
        captures=(),
        default_engines=(),
        reads_rollouts=True,
    ),
    Notebook(
        "11_bisect",
        parameters.BisectParameters,
        preparing.for_bisect,
        captures=(EMBEDDINGS, LOGPROBS),
        needs_live_engine=bisect.NEEDS_LIVE_ENGINE,
        takes_conversations=True,
        judges_scores=True,
    ),
    Notebook(
        "12_reindex",
        parameters.ReindexParameters,
        preparing.for_reindex,
        needs_live_engine=reindex.NEEDS_LIVE_ENGINE,
        takes_other_models=True,
    ),
    Notebook("cases/running_sum", parameters.RunningSumParameters, captures=()),
    Notebook("cases/strided_logits", parameters.RecordedCaseParameters, captures=()),
    Notebook("cases/port", parameters.CaseParameters, captures=()),
)
DEFINITIONS = {notebook.name: notebook for notebook in NOTEBOOKS}


def find_notebooks(names: list[str], with_cases: bool = False) -> list[Notebook]:
    """Those named, or else all."""
    if not names:
        return [notebook for notebook in DEFINITIONS.values() if with_cases or not notebook.is_case]
    wanted = dict.fromkeys(_name_of(name).replace("-", "_") for name in names)
    for name in wanted:
        if name not in DEFINITIONS:
            raise InputError(f"There is no notebook `{name}`. {suggestion(name, DEFINITIONS)}")
    return [DEFINITIONS[name] for name in wanted]


def check_names(notebooks: list[Notebook], values: Mapping[str, Any]) -> None:
    known = {name for notebook in notebooks for name in notebook.parameter_names}
    for name in values:
        if name not in known:
            raise InputError(f"Unknown parameter `{name}`. {suggestion(name, known)}")
