"""Load one of vLLM's Triton sampler files on its own, with stand-ins for the rest of vLLM.

On a CPU the kernels run under Triton's interpreter, and their host code takes the branches and tile sizes of CUDA.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import inspect
import linecache
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

NEVER_RUN = ("vllm.model_executor.warmup", "vllm.v1.worker.gpu.spec_decode")  # warm-up and speculative decoding
INTERPRETED_UNITS = 4  # few, since each program is slow to interpret; above 1, so that rows are split among them


def load(path: Path, device: str) -> ModuleType:
    stand_ins = _stand_ins(device)

    def importing(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if name.partition(".")[0] != "vllm":
            return builtins.__import__(name, globals, locals, fromlist, level)
        missing = {item for item in fromlist or () if item not in stand_ins}
        if missing and not name.startswith(NEVER_RUN):
            raise ImportError(f"it needs {', '.join(sorted(missing))} from {name}, for which there is no stand-in")
        return SimpleNamespace(**stand_ins, **dict.fromkeys(missing, Any))

    source = path.read_text("utf-8")
    if device == "cpu":
        source = source.replace("logits.device.type", '"cuda"')
    name = f"{path} (loaded alone)"
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)  # Triton reads a kernel's source
    module = ModuleType(path.stem)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": importing}
    # The interpreter patches only a language module that it finds among a kernel's globals.
    vars(module)["_language"] = importlib.import_module("triton.language")
    exec(compile(source, name, "exec"), vars(module))
    return module


def gumbel_draws(sample: Callable, logits: torch.Tensor, draws: int) -> torch.Tensor:
    """(draws, rows) tokens from `gumbel_sample`. Each row is a request with a seed, and each draw its next position."""
    requests = torch.arange(len(logits), device=logits.device)
    seeds = torch.randint(-(2**63), 2**63 - 1, (len(logits),)).to(logits.device)
    temperatures = torch.ones(len(logits), device=logits.device)
    flags = {
        name: False for name in ("apply_temperature", "is_drafting") if name in inspect.signature(sample).parameters
    }
    positions = (torch.full_like(requests, position) for position in range(draws))
    return torch.stack([sample(logits, requests, temperatures, seeds, position, **flags) for position in positions])


def _stand_ins(device: str) -> dict[str, Any]:
    import triton
    import triton.language as tl

    units = INTERPRETED_UNITS if device == "cpu" else torch.cuda.get_device_properties(device).multi_processor_count
    return {
        "triton": triton,
        "HAS_TRITON": True,
        "tl": _InterpretedLanguage() if device == "cpu" else tl,
        "next_power_of_2": triton.next_power_of_2,
        "num_compute_units": lambda *_: units,
        "gpu_sync_allowed": contextlib.nullcontext,
        "current_platform": SimpleNamespace(
            is_cuda_alike=lambda: True, is_cuda=lambda: True, is_cpu=lambda: False, is_xpu=lambda: False
        ),
        "triton_kernel_dispatcher_with_warmup": _dispatcher,
    }


class _InterpretedLanguage:
    """`triton.language`, except that `range` yields tensors as it does when compiled."""

    def __getattr__(self, name: str) -> Any:
        import triton.language as tl

        return getattr(tl, name)

    def range(self, *bounds: Any, **_: Any) -> Iterator[Any]:
        import triton.language as tl

        numbers = [bound.handle.data.item() if hasattr(bound, "handle") else int(bound) for bound in bounds]
        return (tl.full((), index, tl.int32) for index in range(*numbers))


def _dispatcher(kernel: Any, **_: Any) -> Callable:
    """A decorator: launch `kernel` with what the function returns, its inputs by name, and their strides."""

    def decorate(plan: Callable) -> Callable:
        def launch(*args: Any, **kwargs: Any) -> None:
            grid, chosen = plan(*args, **kwargs)
            inputs = {name.upper(): value for name, value in inspect.getcallargs(plan, *args, **kwargs).items()}
            by_heuristics = set(getattr(kernel, "values", ()))
            for name in set(kernel.arg_names) - set(chosen) - by_heuristics:
                stride = re.fullmatch(r"(\w+)_STRIDE_(\d)", name)
                chosen[name] = inputs[stride[1]].stride(int(stride[2])) if stride else inputs[name]
            kernel[grid](**chosen)

        return launch

    return decorate
