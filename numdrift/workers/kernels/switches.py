"""The device's real switches that can change a product's bits."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

# Libraries read these once, so each needs a process of its own.
INSTRUCTION_SETS = {
    "instruction set: AVX2 at most": {
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
    },
    "MKL_CBWR=COMPATIBLE": {"MKL_CBWR": "COMPATIBLE"},
}
CHILD = """
import sys, torch
from safetensors.torch import load_file, save_file
given = load_file(sys.argv[1])
torch.set_num_threads(int(sys.argv[3]))
save_file({"out": torch.nn.functional.linear(given["rows"], given["weight"])}, sys.argv[2])
"""


@contextlib.contextmanager
def _changed(read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> Iterator[None]:
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def _flipped(owner: Any, name: str) -> tuple[str, contextlib.AbstractContextManager]:
    """A label, and a context in which the flag has its other value."""
    other = not getattr(owner, name)
    read, write = functools.partial(_full_value, owner, name), functools.partial(setattr, owner, name)
    return f"{name}={other}", _changed(read, write, other)


def _full_value(owner: Any, name: str) -> Any:
    """A reduction flag reads as one boolean, but is a pair. Set to a boolean, it allows split-K again."""
    value, split_k = getattr(owner, name), getattr(owner, f"{name}_split_k", None)
    return value if split_k is None else (value, split_k)


def _in_process(on_gpu: bool) -> dict[str, contextlib.AbstractContextManager]:
    if on_gpu:
        matmul, library = torch.backends.cuda.matmul, torch.backends.cuda.preferred_blas_library
        flags = ("allow_tf32", "allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
        libraries = {name: _changed(library, library, name.lower()) for name in ("cuBLAS", "cuBLASLt")}
        return {**dict(_flipped(matmul, flag) for flag in flags), **libraries}
    name, flip = _flipped(torch.backends.mkldnn, "enabled")
    threads = 1 if torch.get_num_threads() > 1 else 2
    # Not torch.set_num_threads, which vLLM's CPU worker replaces by a function that does nothing.
    return {
        f"oneDNN {name}": flip,
        f"threads={threads}": _changed(torch.get_num_threads, torch._C.set_num_threads, threads),
    }


def under_switches(rows: torch.Tensor, weight: torch.Tensor) -> dict[str, torch.Tensor | None]:
    """torch's product under each switch; None where the switch could not be tried."""
    found: dict[str, torch.Tensor | None] = {}
    for name, switch in _in_process(rows.is_cuda).items():
        found[name] = None
        with contextlib.suppress(RuntimeError), switch:
            found[name] = functional.linear(rows, weight)
    if rows.is_cuda or not torch.backends.mkl.is_available():
        return found
    with tempfile.TemporaryDirectory() as folder:
        given = Path(folder) / "given"
        save_file({"rows": rows.contiguous(), "weight": weight}, given)
        in_child = functools.partial(_in_child, given, torch.get_num_threads())
        with ThreadPoolExecutor() as threads:  # nearly all of a child's time is the import of torch, on one core
            return found | dict(zip(INSTRUCTION_SETS, threads.map(in_child, INSTRUCTION_SETS)))


def _in_child(given: Path, threads: int, switch: str) -> torch.Tensor | None:
    out = given.with_name(switch)
    command = [sys.executable, "-c", CHILD, str(given), str(out), str(threads)]
    child = subprocess.run(command, env={**os.environ, **INSTRUCTION_SETS[switch]}, cwd=given.parent, timeout=600)
    return None if child.returncode else load_file(out)["out"].clone()
