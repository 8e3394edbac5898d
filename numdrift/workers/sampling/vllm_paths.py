"""vLLM's sampler paths. Each is found by probing, and one that fails to load does not affect the others."""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import inspect
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from numdrift.protocol.devices import interprets_triton, why_no_flashinfer
from numdrift.workers.sampling import triton_kernel
from numdrift.workers.sampling.paths import OPS, FilterPath, PerRow, exact_filter
from numdrift.workers.serving import short_message

GUMBEL = Path("v1/worker/gpu/sample/gumbel.py")
INTERPRETED = "interpreted on a CPU"
DISPATCHER = "apply_top_k_top_p"  # the function of vLLM that chooses a path
MOST_DISPATCHED_ROWS = 256  # up to which its thresholds are looked for
GPU = {"HAS_TRITON": True, "current_platform": SimpleNamespace(is_cpu=lambda: False)}  # its globals on a GPU


def installed_ops() -> ModuleType:
    from vllm.platforms import current_platform

    getattr(current_platform, "import_kernels", lambda: None)()
    return importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler")


def kernel_paths(package: Path, device: str, installed: bool) -> list[FilterPath]:
    """The paths that need nothing of vLLM but their own files."""
    found = _or_reason("triton", lambda: _triton(package, device, installed))
    if declared_default(package, "VLLM_USE_V2_MODEL_RUNNER") is False:  # the V2 runner is off by default
        return found
    if not (package / "envs.py").exists():
        why = "The cache holds only this release's top-k/top-p files, and its wheel could not be fetched again."
        return [*found, FilterPath("gumbel", how=why)]
    return found + _or_reason("gumbel", lambda: _gumbel(package, device, installed))


def installed_paths(package: Path, device: str) -> list[FilterPath]:
    kernels = kernel_paths(package, device, installed=True)
    return [
        *_or_reason("pytorch", lambda: _plain(device)),
        *kernels,
        *_or_reason("sampled tokens", lambda: _whole_sampler(kernels, device)),
        *_or_reason("flashinfer", lambda: _flashinfer(device)),
    ]


def _or_reason(name: str, find: Callable[[], list[FilterPath]]) -> list[FilterPath]:
    """The paths that `find` returns, or one entry that says why they cannot be loaded."""
    try:
        return find()
    except Exception as error:
        traceback.print_exc()
        return [FilterPath(name, how="It cannot be loaded:", error=short_message(error))]


def _kernel_module(package: Path, file: Path, device: str, installed: bool) -> ModuleType:
    if importlib.util.find_spec("triton") is None:
        raise ImportError("Triton is not installed. `pip install triton` adds it.")
    if installed and not interprets_triton(device):
        return importlib.import_module(".".join(["vllm", *file.with_suffix("").parts]))
    return triton_kernel.load(package / file, device)


def _plain(device: str) -> list[FilterPath]:
    ops = installed_ops()
    plain = getattr(ops, "apply_top_k_top_p_pytorch", None) or ops.apply_top_k_top_p
    paths = [FilterPath("pytorch", plain)]
    if "allow_cpu_sync" in inspect.signature(plain).parameters:
        paths.append(FilterPath("cpu", functools.partial(plain, allow_cpu_sync=True)))
    if device == "cpu" and hasattr(ops, "apply_top_k_top_p_cpu"):
        if hasattr(torch.ops._C, "cpu_topk_topp_sampling"):
            paths.append(FilterPath("cpu kernel", ops.apply_top_k_top_p_cpu))
        else:
            paths.append(FilterPath("cpu kernel", how="This build of vLLM lacks its C++ top-k/top-p kernel."))
    return paths


def _triton(package: Path, device: str, installed: bool) -> list[FilterPath]:
    file = OPS / "topk_topp_triton.py"
    if not (package / file).exists():
        return [FilterPath("triton", how="This release of vLLM has no Triton top-k/top-p kernel.")]
    module = _kernel_module(package, file, device, installed)
    how = INTERPRETED if interprets_triton(device) else ""
    limit = getattr(module, "_SPLIT_MAX_BATCH", 0)
    takes_hint = "has_topp_only_rows" in inspect.signature(module.apply_top_k_top_p_triton).parameters

    def as_the_runner_calls_it(logits: torch.Tensor, k: PerRow, p: PerRow) -> Any:
        if not takes_hint:
            return module.apply_top_k_top_p_triton(logits, k, p)
        top_k_is_off = True if k is None else k >= logits.shape[1]
        has_top_p_alone = p is not None and bool(((p < 1) & top_k_is_off).any())
        return module.apply_top_k_top_p_triton(logits, k, p, has_topp_only_rows=has_top_p_alone)

    def as_for_large_batches(*arguments: Any) -> Any:
        with mock.patch.object(module, "_SPLIT_MAX_BATCH", 0):
            return as_the_runner_calls_it(*arguments)

    if not limit:
        return [FilterPath("triton", as_the_runner_calls_it, how)]
    small = FilterPath("triton small-batch", as_the_runner_calls_it, how, most_rows=limit)
    return [FilterPath("triton", as_for_large_batches, how), small]


def _gumbel(package: Path, device: str, installed: bool) -> list[FilterPath]:
    """The V2 runner's draw. An exact filter runs before it, so that it is not blamed for a filter's fault."""
    if not (package / GUMBEL).exists():
        return []
    sample = _kernel_module(package, GUMBEL, device, installed).gumbel_sample

    def run(logits: torch.Tensor, k: PerRow, p: PerRow) -> torch.Tensor:
        # The draw takes a row stride only. vLLM's filter, which runs before it, copies any other layout.
        filtered = exact_filter(logits, k, p)
        return logits.copy_(filtered) if logits.stride(1) == 1 else filtered.contiguous()

    how = "behind an exact filter"
    if interprets_triton(device):
        how = f"{INTERPRETED}, {how}"
    draw = functools.partial(triton_kernel.gumbel_draws, sample)
    return [FilterPath("gumbel", run, how, draws=True, draw=draw, draws_slowly=interprets_triton(device))]


def _drawing(name: str, forward: Callable[..., Any]) -> FilterPath:
    def run(logits: torch.Tensor, k: PerRow, p: PerRow) -> Any:
        drawn = forward(logits, {}, k, p)
        return drawn[0] if isinstance(drawn, tuple) else drawn

    return FilterPath(name, run, draws=True)


def _whole_sampler(kernels: list[FilterPath], device: str) -> list[FilterPath]:
    if v1_sampler := getattr(installed_ops(), "TopKTopPSampler", None):
        sampler = v1_sampler()
        return [_drawing("sampled tokens", sampler.forward if device == "cpu" else sampler.forward_native)]
    usable = {path.name: path for path in kernels if path.run}
    if not {"triton", "gumbel"} <= usable.keys():
        return [FilterPath("sampled tokens", how="It needs the paths `triton` and `gumbel`.")]
    filtering = usable.get("triton small-batch", usable["triton"])  # it forwards large batches by itself
    how = ", ".join(filter(None, [filtering.how, "chained by numdrift as in the V2 runner"]))
    return [replace(usable["gumbel"], name="sampled tokens", run=_on_a_copy(filtering.run), how=how)]


def _on_a_copy(run: Any) -> Callable[..., Any]:
    """The V2 runner copies the logits before any filter sees them."""
    return lambda logits, k, p: run(logits.clone(memory_format=torch.contiguous_format), k, p)


def _flashinfer(device: str) -> list[FilterPath]:
    if why := why_no_flashinfer(device):
        return [FilterPath("flashinfer", how=why)]
    ops = installed_ops()
    if v1_sampler := getattr(ops, "TopKTopPSampler", None):
        sampler = v1_sampler()
        if sampler.forward == getattr(sampler, "forward_cuda", None):
            return [_drawing("flashinfer", sampler.forward)]
    elif ops.flashinfer_sampler_supported():
        return [FilterPath("flashinfer", _on_a_copy(ops.flashinfer_sample), draws=True)]
    return [FilterPath("flashinfer", how="vLLM does not use FlashInfer on this machine.")]


def declared_default(package: Path, variable: str) -> Any:
    """The default that the release declares for an environment variable, or None."""
    try:
        for node in ast.walk(ast.parse((package / "envs.py").read_text("utf-8"))):
            if isinstance(node, ast.AnnAssign) and getattr(node.target, "id", "") == variable and node.value:
                return ast.literal_eval(node.value)
    except (OSError, SyntaxError, ValueError):
        pass
    return None


def dispatch(package: Path, module_globals: dict[str, Any], small_batch: int) -> list[tuple[int, str]]:
    """Pairs of (smallest row count, path) with top-p on, found by running the release's dispatcher on mock paths.

    `module_globals` tell the dispatcher which platform it is on.
    """
    names: dict[str, Any] = {
        **module_globals,
        "torch": torch,
        f"{DISPATCHER}_triton": lambda logits, *_, **__: (
            "triton small-batch" if len(logits) <= small_batch else "triton"
        ),
        f"{DISPATCHER}_pytorch": lambda *_, allow_cpu_sync=False, **__: "cpu" if allow_cpu_sync else "pytorch",
        f"{DISPATCHER}_cpu": lambda *_, **__: "cpu kernel",
    }
    try:
        tree = ast.parse((package / OPS / "topk_topp_sampler.py").read_text("utf-8"))
        (function,) = (node for node in tree.body if getattr(node, "name", "") == DISPATCHER)
        exec(compile(ast.Module([function], []), "dispatcher", "exec"), names)
        taken = [names[DISPATCHER](torch.zeros(n, 2), None, torch.ones(n)) for n in range(1, MOST_DISPATCHED_ROWS + 1)]
    except Exception:  # another release's code, which may need anything
        return []
    taken = [name if isinstance(name, str) else "pytorch" for name in taken]  # older releases filter in place
    choices: list[tuple[int, str]] = []
    for rows, name in enumerate(taken, 1):
        if not choices or choices[-1][1] != name:
            choices.append((rows, name))
    return choices
