"""The top-k/top-p paths that an engine has."""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import inspect
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from numdrift.protocol.channel import Refusal
from numdrift.workers.sampling import triton_kernel

OPS = Path("v1/sample/ops")
MOST_ROWS = 256  # searched for dispatch thresholds


@dataclass
class FilterPath:
    name: str
    run: Callable[..., Any] | None = None  # (logits, k, p) -> logits, or token ids if `draws`
    how: str = ""  # or why it cannot run
    draws: bool = False
    most_rows: int = 0  # the path is taken only with top-p, and up to this many rows


def transformers_paths() -> list[FilterPath]:
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    def run(logits: torch.Tensor, k: Any, p: Any) -> torch.Tensor:
        settings = list(zip(*([None] * len(logits) if value is None else value.tolist() for value in (k, p))))
        warped = {}
        for row_k, row_p in set(settings):  # a warper has one value for the whole batch
            scores = logits if row_k is None else TopKLogitsWarper(row_k)(None, logits)
            warped[row_k, row_p] = scores if row_p is None or row_p >= 1 else TopPLogitsWarper(row_p)(None, scores)
        return torch.stack([warped[setting][row] for row, setting in enumerate(settings)])

    return [FilterPath("warpers", run)]


def function_paths(path: str, name: str) -> list[FilterPath]:
    spec = importlib.util.spec_from_file_location("users_filter", path)
    if spec is None or spec.loader is None:
        raise Refusal(f"{Path(path).name} is not a Python file. Give `path` a file that ends in .py.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with mock.patch.object(sys, "path", [*sys.path, str(Path(path).parent)]):
        spec.loader.exec_module(module)
    own = [key for key, value in vars(module).items() if inspect.isfunction(value) and value.__module__ == spec.name]
    public = [key for key in own if not key.startswith("_")]
    name = name or (public[0] if len(public) == 1 else "")
    if not callable(getattr(module, name, None)):
        raise Refusal(f"set `name` to a function of {Path(path).name}. It defines: {', '.join(own) or 'none'}.")
    return [FilterPath(name, getattr(module, name))]


def triton_paths(package: Path, device: str, installed: bool) -> list[FilterPath]:
    source = package / OPS / "topk_topp_triton.py"
    if not source.exists():
        return [FilterPath("triton", how="This release of vLLM has no Triton top-k/top-p kernel.")]
    if importlib.util.find_spec("triton") is None:
        return [FilterPath("triton", how="Triton is not installed. `pip install triton` adds it.")]
    try:
        if installed and device != "cpu":
            module = importlib.import_module("vllm.v1.sample.ops.topk_topp_triton")
        else:
            module = triton_kernel.load(source, device)
    except Exception as error:
        return [FilterPath("triton", how=f"The kernel cannot be loaded: {type(error).__name__}: {error}")]
    how = "interpreted on a CPU" if device == "cpu" else ""
    limit = getattr(module, "_SPLIT_MAX_BATCH", 0)
    if not limit:
        return [FilterPath("triton", module.apply_top_k_top_p_triton, how)]

    def as_for_large_batches(*arguments: Any) -> Any:
        with mock.patch.object(module, "_SPLIT_MAX_BATCH", 0):
            return module.apply_top_k_top_p_triton(*arguments)

    small = FilterPath("triton small-batch", module.apply_top_k_top_p_triton, how, most_rows=limit)
    return [FilterPath("triton", as_for_large_batches, how), small]


def vllm_paths(package: Path, device: str) -> list[FilterPath]:
    from vllm.platforms import current_platform

    getattr(current_platform, "import_kernels", lambda: None)()
    ops = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler")
    plain = getattr(ops, "apply_top_k_top_p_pytorch", ops.apply_top_k_top_p)
    paths = [FilterPath("pytorch", plain)]
    if "allow_cpu_sync" in inspect.signature(plain).parameters:
        paths.append(FilterPath("cpu", functools.partial(plain, allow_cpu_sync=True)))
    paths += triton_paths(package, device, installed=True)
    sampler = ops.TopKTopPSampler()

    def drawing(name: str, forward: Callable[..., Any]) -> FilterPath:
        def run(logits: torch.Tensor, k: Any, p: Any) -> Any:
            drawn = forward(logits, {}, k, p)
            return drawn[0] if isinstance(drawn, tuple) else drawn

        return FilterPath(name, run, draws=True)

    paths.append(drawing("sampled tokens", sampler.forward if device == "cpu" else sampler.forward_native))
    if device != "cpu" and sampler.forward == getattr(sampler, "forward_cuda", None):
        return [*paths, drawing("flashinfer", sampler.forward)]
    why = "FlashInfer needs an NVIDIA GPU." if device == "cpu" else "vLLM does not use FlashInfer on this machine."
    return [*paths, FilterPath("flashinfer", how=why)]


def dispatch(package: Path, on_gpu: bool, has_triton: bool, small_batch: int) -> list[tuple[int, str]]:
    """(From how many rows, which path) with top-p on, found by running the release's own dispatcher on spies."""
    try:
        tree = ast.parse((package / OPS / "topk_topp_sampler.py").read_text("utf-8"))
        (function,) = (node for node in tree.body if getattr(node, "name", "") == "apply_top_k_top_p")
        names: dict[str, Any] = {
            "torch": torch,
            "HAS_TRITON": has_triton,
            "current_platform": SimpleNamespace(is_cpu=lambda: not on_gpu),
            "apply_top_k_top_p_triton": lambda logits, *_: (
                "triton small-batch" if on_gpu and len(logits) <= small_batch else "triton"
            ),
            "apply_top_k_top_p_pytorch": lambda *_, allow_cpu_sync=False: "cpu" if allow_cpu_sync else "pytorch",
        }
        exec(compile(ast.Module([function], []), "dispatcher", "exec"), names)
        taken = [names[function.name](torch.zeros(n, 2), None, torch.ones(n)) for n in range(1, MOST_ROWS + 1)]  # type: ignore[attr-defined]
    except (OSError, ValueError, NameError, AttributeError, TypeError):
        return []
    taken = [name if isinstance(name, str) else "pytorch" for name in taken]  # older releases filter in place
    return [(next(run)[0], name) for name, run in itertools.groupby(enumerate(taken, 1), lambda item: item[1])]
