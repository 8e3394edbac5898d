"""What an engine needs so that hooks on its modules fire."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from numdrift.records.spec import EngineSpec


def spec_for_hooks(spec: EngineSpec, settings: dict[str, Any], in_batches: bool = True) -> tuple[EngineSpec, list[str]]:
    """The engine as it must run, and each way in which that differs from the user's.

    One sequence at a time needs less: nothing is cached for it, and its tokens need not be found in a batch.
    """
    if spec.kind != "vllm":
        return spec, []
    options, env, changes = dict(spec.options), dict(spec.get("env", {})), []
    if not settings["enforce_eager"]:
        options["enforce_eager"] = True
        changes.append("eager mode in place of the compiled model")
    if in_batches and settings["enable_prefix_caching"]:
        options["enable_prefix_caching"] = False
        changes.append("no prefix cache")
    if in_batches and settings.get("can_leave_v2_runner"):  # elsewhere the variable is needless, or an error
        env["VLLM_USE_V2_MODEL_RUNNER"] = "0"
        changes.append("the V1 model runner")
    if settings.get("offsets_from", "") is None:
        env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        changes.append("the engine core in process")
    return replace(spec, options={**options, **({"env": env} if env else {})}), changes
