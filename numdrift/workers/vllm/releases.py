"""Everything that differs between vLLM releases. Features are detected, not inferred from version numbers."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import itertools
import json
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, EngineArgs, envs
from vllm.config import PoolerConfig

from numdrift.workers.vllm import invariance

Batch = list[tuple[str, int]]  # (request id, tokens scheduled), in the order of the packed tensor
THREAD_BINDING = "VLLM_CPU_OMP_THREADS_BIND"
CONFIG_PARTS = ("model", "cache", "scheduler", "parallel", "load", "lora", "kernel")


def known_arguments() -> set[str]:
    named = set(inspect.signature(LLM.__init__).parameters) - {"self", "kwargs"}
    return named | {field.name for field in dataclasses.fields(EngineArgs)}


def thread_variables() -> dict[str, str]:
    """An old CPU build binds its threads in its compiled part. If that cannot load, it can run encoders unbound."""
    worker = Path(envs.__file__).parent / "v1" / "worker" / "cpu_worker.py"
    source = worker.read_text("utf-8") if worker.exists() else "_C_utils"
    if "_C_utils" not in source or THREAD_BINDING in os.environ:
        return {}
    try:
        importlib.import_module("vllm._C")
    except ImportError as error:
        if "GLIBCXX" in str(error):
            return {THREAD_BINDING: "nobind" if "nobind" in source else "all"}
    return {}


def for_embedding(arguments: dict[str, Any], scores: bool = False) -> dict[str, Any]:
    mode = {"runner": "pooling"} if "runner" in known_arguments() else {"task": "auto" if scores else "embed"}
    arguments = {**mode, **arguments}
    for name in ("pooler_config", "override_pooler_config"):
        if isinstance(arguments.get(name), dict):
            arguments[name] = PoolerConfig(**arguments[name])
    return arguments


def truncation_arguments() -> dict[str, Any] | None:
    """What makes `embed` truncate over-long texts, or None where the release cannot."""
    accepted = inspect.signature(LLM.embed).parameters
    if "truncate_prompt_tokens" in accepted:
        return {"truncate_prompt_tokens": -1}
    if "tokenization_kwargs" in accepted:
        return {"tokenization_kwargs": {"truncate_prompt_tokens": -1}}
    return None


def pooling_settings(pooler: Any) -> dict[str, Any]:
    kind = _first_set(pooler, "seq_pooling_type", "pooling_type")
    return {
        "pooling": {"LAST": "lasttoken"}.get(kind, kind.lower()) if kind else None,
        "normalize": _first_set(pooler, "normalize", "use_activation"),
        "dimensions": getattr(pooler, "dimensions", None),
    }


def switch_settings(config: Any, llm: LLM | None = None) -> dict[str, Any]:
    """What the engine really does, whatever it was asked. None where it has no such switch, or cannot be asked."""
    head = getattr(config.model_config, "head_dtype", None)
    level = _first_set(config.compilation_config, "mode", "level")
    elsewhere = llm is not None and model_of(llm) is None
    return {
        "head_dtype": str(head).removeprefix("torch.") if head else None,
        "compiled": bool(level) and not config.model_config.enforce_eager,
        "batch_invariant": invariance.is_on_in_workers(llm) if elsewhere else invariance.is_on_here(),
        "can_leave_v2_runner": _can_leave_v2_runner(config),
        "attention_backend": _backend_in_workers(llm) if elsewhere else _attention_backend(config),
    }


def suspect_settings(config: Any) -> dict[str, Any]:
    """The rest of what maintainers ask about."""
    compilation, model = config.compilation_config, config.model_config
    graphs, on_cpu = getattr(compilation, "cudagraph_mode", None), config.device_config.device_type == "cpu"
    is_captured = getattr(graphs, "name", "") != "NONE" and not on_cpu
    return {
        "cuda_graphs": is_captured and not model.enforce_eager,
        "custom_ops": next((name for name in ("none", "all") if name in compilation.custom_ops), None),
        "async_scheduling": bool(getattr(config.scheduler_config, "async_scheduling", False)),
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "transformers_backend": getattr(model, "using_transformers_backend", lambda: None)(),
        "pipeline_parallel_size": config.parallel_config.pipeline_parallel_size,
        **(_cpu_arithmetic(config) if on_cpu else _gpu_kernels(config)),
    }


def _gpu_kernels(config: Any) -> dict[str, Any]:
    """Only the choices that this release has, and that this model and engine use."""
    model, parallel, found = config.model_config, config.parallel_config, {}
    for name, is_used in (("moe_backend", getattr(model, "is_moe", False)), ("linear_backend", model.quantization)):
        if is_used and (backend := _nested_attribute(config, f"kernel_config.{name}")):
            found[name] = backend
    if parallel.tensor_parallel_size > 1:
        found["disable_custom_all_reduce"] = parallel.disable_custom_all_reduce
    return found


def _cpu_arithmetic(config: Any) -> dict[str, Any]:
    """On x86 without AVX-512's bfloat16 instructions, vLLM's kernels drop the low bits and do not round."""
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    cuts = config.model_config.dtype == torch.bfloat16 and platform.machine() == "x86_64" and not has_instructions
    return {"cuts_toward_zero": True} if cuts else {}


def _attention_backend(config: Any) -> str | None:
    layers = getattr(config.compilation_config, "static_forward_context", {}).values()
    return (
        "+".join(sorted({layer.attn_backend.get_name() for layer in layers if hasattr(layer, "attn_backend")})) or None
    )


def _backend_of_worker(worker: Any) -> str | None:
    return _attention_backend(worker.vllm_config)


def _backend_in_workers(llm: Any) -> str | None:
    """Layers register in the config of the process that builds them. A separate core and Ray cannot be asked."""
    on_ray = llm.llm_engine.vllm_config.parallel_config.distributed_executor_backend == invariance.RAY
    if on_ray or _nested_attribute(llm.llm_engine, "engine_core.engine_core") is None:
        return _attention_backend(llm.llm_engine.vllm_config)
    return llm.collective_rpc(_backend_of_worker)[0]


def resolved_argument(config: Any, argument: str) -> str | None:
    """The value that an argument of `LLM` has come to have, or a key inside one. None if it cannot be found."""
    outer, _, name = argument.rpartition(".")
    owners = [getattr(config, f"{part}_config", None) for part in CONFIG_PARTS] + [config]
    if outer:
        special = {"env": envs, "hf_overrides": config.model_config.hf_config}
        owners = [special.get(outer) or getattr(owner, outer, None) for owner in owners]
    return next((repr(getattr(owner, name)) for owner in owners if hasattr(owner, name)), None)


def _can_leave_v2_runner(config: Any) -> bool:
    """Whether the V2 model runner is in use, in a release that still has the switch back to V1."""
    switch = "VLLM_USE_V2_MODEL_RUNNER"
    return switch in envs.environment_variables and bool(getattr(config, "use_v2_model_runner", getattr(envs, switch)))


def _first_set(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def watch_batches(llm: LLM, record: Callable[[Batch], None]) -> str | None:
    """Call `record` with every batch. Returns where their order was read, or None if they cannot be observed."""
    engine = llm.llm_engine
    if isinstance(getattr(engine, "scheduler", None), list):  # V0 packs requests in the scheduler's order
        for scheduler in engine.scheduler:
            _observe_calls(
                scheduler, "schedule", lambda out, _: record([(g.request_id, g.token_chunk_size) for g in out[0]])
            )
        return "scheduler"
    core = _nested_attribute(engine, "engine_core.engine_core")
    if core is None:
        return None
    if watch_runner(_nested_attribute(core, "model_executor.driver_worker.model_runner"), record):
        return "model runner"
    _observe_calls(core.scheduler, "schedule", lambda out, _: record(list(out.num_scheduled_tokens.items())))
    return "scheduler"


def watch_runner(runner: Any, record: Callable[[Batch], None]) -> bool:
    """False if the model runner is not in this process."""

    def record_in_order(request_ids: list[str], call: dict[str, Any]) -> None:
        scheduled = call["scheduler_output"].num_scheduled_tokens
        record([(request, scheduled[request]) for request in request_ids if request in scheduled])

    # V1 runners keep a persistent batch and V2 runners sort it, so their order can differ from the scheduler's.
    if hasattr(runner, "input_batch") and hasattr(runner, "_prepare_inputs"):
        _observe_calls(runner, "_prepare_inputs", lambda _, call: record_in_order(runner.input_batch.req_ids, call))
        return True
    if hasattr(runner, "prepare_inputs"):
        _observe_calls(runner, "prepare_inputs", lambda batch, call: record_in_order(batch.req_ids, call))
        return True
    return False


def model_of(llm: LLM) -> Any:
    """The torch module, if it lives in this process."""
    core = _nested_attribute(llm.llm_engine, "engine_core.engine_core") or llm.llm_engine
    return _nested_attribute(core, "model_executor.driver_worker.model_runner.model")


def row_of(request: str, first_request: int) -> int:
    return int(request.partition("-")[0]) - first_request


def rows_of(batch: Batch, first_request: int) -> dict[int, slice]:
    """Where each text lies among the batch's tokens."""
    ends = itertools.accumulate(tokens for _, tokens in batch)
    return {row_of(request, first_request): slice(end - tokens, end) for (request, tokens), end in zip(batch, ends)}


def lora_arguments(folder: str) -> dict[str, Any]:
    config = json.loads(Path(folder, "adapter_config.json").read_bytes())
    rank = max([config["r"], *(config.get("rank_pattern") or {}).values()])
    return {"enable_lora": True, "max_lora_rank": max(8, 2 ** (rank - 1).bit_length())}


def lora_request(folder: str) -> dict[str, Any]:
    """The argument of `generate` that applies the adapter."""
    from vllm.lora.request import LoRARequest

    return {"lora_request": LoRARequest("adapter", 1, folder)}


def _nested_attribute(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


def _observe_calls(owner: Any, name: str, observe: Callable[[Any, dict[str, Any]], None]) -> None:
    original = getattr(owner, name)
    signature = inspect.signature(original)

    def observed(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        observe(result, dict(signature.bind(*args, **kwargs).arguments))
        return result

    setattr(owner, name, observed)
