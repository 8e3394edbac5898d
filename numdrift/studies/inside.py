"""What both notebooks that look inside an engine need: an engine whose hooks fire, and texts worth following."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from numdrift.measure.verdict import Comparison
from numdrift.protocol.capture import Capture
from numdrift.records.spec import EngineSpec
from numdrift.studies.embedding import EmbeddingStudy, P

PARALLEL_KEYS = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")


class InsideStudy(EmbeddingStudy[P]):
    through_head = True

    @property
    def family(self) -> str:
        return str(self.lab.model.config.get("model_type"))

    def why_not(self, spec: EngineSpec) -> str:
        if spec.kind not in ("vllm", "hf"):
            return f"The inside of a `{spec.kind}` engine cannot be seen. Name a `vllm` or `hf` engine."
        if parallel := [key for key in PARALLEL_KEYS if spec.get(key, 1) != 1]:
            return (
                f"With `{parallel[0]}` above 1 the model is split over processes that hooks cannot follow. Set it to 1."
            )
        return ""


def opened(spec: EngineSpec, capture: Capture) -> tuple[EngineSpec, list[str]]:
    """The engine as it must run to be looked into, and each way in which that differs from the user's."""
    if spec.kind != "vllm":
        return spec, []
    options, env, changes = dict(spec.options), dict(spec.get("env", {})), []
    if not capture.settings["enforce_eager"]:
        options["enforce_eager"] = True
        changes.append("eager mode in place of the compiled model")
    if capture.settings["enable_prefix_caching"]:
        options["enable_prefix_caching"] = False
        changes.append("no prefix cache")
    if capture.settings.get("can_leave_v2_runner"):  # elsewhere the variable is needless, or an error
        env["VLLM_USE_V2_MODEL_RUNNER"] = "0"
        changes.append("the V1 model runner")
    if capture.schedule is None:
        env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        changes.append("the engine core in process")
    return replace(spec, options={**options, **({"env": env} if env else {})}), changes


def worst_rows(comparison: Comparison, lengths: np.ndarray, count: int) -> list[int]:
    """The worst text, then bad ones that are cheap to follow."""
    badness = np.where(comparison.broken, 1e30, np.nan_to_num(comparison.ratios, nan=1))
    cheap = np.argsort(-badness / np.sqrt(np.maximum(lengths, 12)), kind="stable").tolist()
    worst = [int(badness.argmax())] if comparison.failing.any() else []
    return list(dict.fromkeys(worst + cheap))[:count]
