"""The notebooks: what each takes, which engines can answer its question, and which it runs by default."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numdrift.experiments import batch_effects, remedies
from numdrift.experiments.inside import why_closed
from numdrift.notebook import parameters, preparing
from numdrift.notebook.inputs import NotebookInputs
from numdrift.records import logprob_captures, sampler_captures
from numdrift.records.captures import EMBEDDINGS, capture_kind
from numdrift.records.files import user_path
from numdrift.records.spec import DTYPES, EMBEDDING_KINDS, EngineSpec
from numdrift.records.wording import listing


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

    def why_not(self, spec: EngineSpec) -> str:
        """Why the notebook's question does not apply to an engine; empty if it does."""
        if self.looks_inside:
            return why_closed(spec, self.name)
        if self.needs_live_engine and not spec.is_live:
            return self.needs_live_engine
        if spec.kind == "file" and (held := capture_kind(user_path(spec.get("path")))):
            return "" if held == self.capture_kind else f"{self.name} cannot use a capture of the kind `{held}`."
        if spec.kind in self.kinds:
            return ""
        return f"{self.name} cannot use a `{spec.kind}` engine. It takes {listing([f'`{k}`' for k in self.kinds])}."


DEFINITIONS = {
    definition.name: definition
    for definition in (
        Definition(
            "embedding_parity", parameters.ParityParameters, preparing.for_parity, default_engines=("vllm", "hf", "st")
        ),
        Definition("triage", parameters.TriageParameters, preparing.for_embeddings, default_dtypes=("bfloat16",)),
        Definition(
            "batch_effects",
            parameters.BatchEffectsParameters,
            preparing.for_embeddings,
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
    )
}
CASES = {"running_sum": parameters.RunningSumParameters, "strided_logits": parameters.CaseParameters}


def parameter_class(name: str) -> Any:
    return CASES.get(name) or DEFINITIONS[name].parameters
