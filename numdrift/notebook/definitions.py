"""The notebooks: what each takes, which engines can answer its question, and which it runs by default."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from numdrift.experiments import batch_effects, bisect, reindex, remedies
from numdrift.experiments.inside import why_closed
from numdrift.inputs.rollouts import ARRAYS, SAVE_AS, RolloutFile
from numdrift.notebook import parameters, preparing
from numdrift.notebook.inputs import NotebookInputs
from numdrift.records import logprob_captures, sampler_captures
from numdrift.records.captures import EMBEDDINGS, capture_kind
from numdrift.records.errors import InputError
from numdrift.records.files import user_path
from numdrift.records.spec import DTYPES, EMBEDDING_KINDS, EngineSpec
from numdrift.records.wording import listing

BY_RECORD = (".jsonl", ".parquet")  # only their first record has to be parsed
NO_ROLLOUTS = (
    f"The file holds no rollouts with token ids, and text cannot be split into the same tokens again. {SAVE_AS}"
)


@dataclass(frozen=True)
class Definition:
    name: str
    parameters: Any  # their class
    prepare: Callable[[NotebookInputs], NotebookInputs]
    kinds: tuple[str, ...] = EMBEDDING_KINDS
    capture_kind: str = EMBEDDINGS  # of the captures that it can analyse without the engine
    default_engines: tuple[str, ...] = ("vllm",)
    default_dtypes: tuple[str, ...] = DTYPES
    needs_live_engine: str = ""  # why, if it does
    looks_inside: bool = False
    takes_other_models: bool = False  # on the side of `against`

    def why_not(self, spec: EngineSpec, against: EngineSpec | None = None) -> str:
        """Why the notebook's question does not apply to an engine; empty if it does."""
        if against and (reason := replace(self, needs_live_engine="").why_not(against)):
            return f"The engine to compare against does not suit. {reason}"
        if self.looks_inside:
            return why_closed(spec, self.name)
        if self.needs_live_engine and not spec.is_live:
            return self.needs_live_engine
        if spec.kind == "file" and (held := capture_kind(user_path(spec.get("path")))):
            is_usable = held == self.capture_kind or (self.name, held) == ("bisect", logprob_captures.KIND)
            return "" if is_usable else f"{self.name} cannot use a capture of the kind `{held}`."
        if spec.kind == "file" and self.name == "rollouts":
            return NO_ROLLOUTS if _holds_rollouts(spec) is False else ""
        if spec.kind == "file" and spec.get("path").endswith(BY_RECORD) and _holds_rollouts(spec):
            return "The file holds rollouts, which only `rollouts` reads."
        if spec.kind in self.kinds:
            return ""
        return f"{self.name} cannot use a `{spec.kind}` engine. It takes {listing([f'`{k}`' for k in self.kinds])}."


def _holds_rollouts(spec: EngineSpec) -> bool | None:
    """None if only reading it tells, as for a damaged file."""
    path = user_path(spec.get("path"))
    if path.suffix.lower() in ARRAYS:
        return False
    with contextlib.suppress(InputError):
        return RolloutFile(str(path)).seems_to_hold_rollouts()
    return None


DEFINITIONS = {
    definition.name: definition
    for definition in (
        Definition(
            "embedding_parity", parameters.ParityParameters, preparing.for_parity, default_engines=("vllm", "hf", "st")
        ),
        Definition(
            "triage", parameters.TriageParameters, preparing.for_vectors_or_scores, default_dtypes=("bfloat16",)
        ),
        Definition(
            "batch_effects",
            parameters.BatchEffectsParameters,
            preparing.for_vectors_or_scores,
            needs_live_engine=batch_effects.NEEDS_LIVE_ENGINE,
        ),
        Definition(
            "layer_trace",
            parameters.LayerTraceParameters,
            preparing.for_trace,
            default_dtypes=("bfloat16",),
            looks_inside=True,
        ),
        Definition(
            "gemm_kernels",
            parameters.GemmKernelsParameters,
            preparing.for_kernels,
            default_engines=(
                "vllm",
                "hf:dtype=float32",
            ),  # on some CPUs only transformers changes kernel with the shape
            default_dtypes=("float32", "bfloat16"),
            looks_inside=True,
        ),
        Definition(
            "sampler_paths",
            parameters.SamplerParameters,
            preparing.for_samplers,
            kinds=("vllm", "hf", "vllm-kernel", "function"),
            capture_kind=sampler_captures.KIND,
            default_engines=("vllm", "hf"),
            default_dtypes=(),  # filters always get float32
        ),
        Definition(
            "logprob_parity",
            parameters.LogprobParameters,
            preparing.for_logprobs,
            kinds=("vllm", "hf", "openai"),
            capture_kind=logprob_captures.KIND,
            default_dtypes=("float32", "bfloat16"),
        ),
        Definition("rollouts", parameters.RolloutParameters, preparing.for_rollouts, kinds=("file",), capture_kind=""),
        Definition(
            "endpoint_profile",
            parameters.EndpointParameters,
            preparing.for_servers,
            kinds=("vllm", "openai"),
            capture_kind="",
            default_dtypes=("float32",),
        ),
        Definition(
            "remedies",
            parameters.RemediesParameters,
            preparing.for_remedies,
            default_dtypes=("bfloat16",),
            needs_live_engine=remedies.NEEDS_LIVE_ENGINE,
        ),
        Definition(
            "bisect",
            parameters.BisectParameters,
            preparing.for_bisect,
            default_dtypes=("bfloat16",),
            needs_live_engine=bisect.NEEDS_LIVE_ENGINE,
        ),
        Definition(
            "reindex",
            parameters.ReindexParameters,
            preparing.for_reindex,
            default_dtypes=("bfloat16",),
            needs_live_engine=reindex.NEEDS_LIVE_ENGINE,
            takes_other_models=True,
        ),
    )
}
CASES = {"running_sum": parameters.RunningSumParameters, "strided_logits": parameters.CaseParameters}


def parameter_class(name: str) -> Any:
    return CASES.get(name) or DEFINITIONS[name].parameters
