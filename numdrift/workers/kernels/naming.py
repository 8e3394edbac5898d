"""Name the kernel that a call runs."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import tempfile
from collections.abc import Callable, Iterator

import torch
from torch.profiler import ProfilerActivity, profile

PRODUCT = re.compile(r"mm|gemm|gemv|linear|matmul|addmv", re.IGNORECASE)


@contextlib.contextmanager
def _printed() -> Iterator[list[str]]:
    """What native libraries write to standard output."""
    text: list[str] = []
    flush, saved = ctypes.CDLL(None).fflush, os.dup(1)
    with tempfile.TemporaryFile() as file:
        flush(None)
        os.dup2(file.fileno(), 1)
        try:
            yield text
        finally:
            flush(None)
            os.dup2(saved, 1)
            os.close(saved)
            file.seek(0)
            text.append(file.read().decode(errors="replace"))


def kernel_name(call: Callable[[], object], on_gpu: bool) -> str:
    """On CUDA the kernels; on a CPU the operator, then the library and primitive where they announce themselves."""
    call()
    with _printed() as printed, contextlib.ExitStack() as stack:
        if not on_gpu and torch.backends.mkl.is_available():
            stack.enter_context(torch.backends.mkl.verbose(1))
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
        trace = stack.enter_context(profile(activities=activities))
        call()
        if on_gpu:
            torch.cuda.synchronize()
    events = trace.events()
    if on_gpu:
        kernels = [event.name[:120] for event in events if event.device_type == torch.autograd.DeviceType.CUDA]
        return " + ".join(dict.fromkeys(kernels)) or "no kernel seen by the profiler"
    operators = [event.name for event in events if PRODUCT.search(event.name)]
    # oneDNN prints only if ONEDNN_VERBOSE was set at start-up, which also reaches the copy inside vLLM.
    onednn = re.findall(r"exec,cpu,(matmul|inner_product),([^,]+),", printed[0])
    mkl = re.findall(r"MKL_VERBOSE (\w*GEM\w*)\(", printed[0])
    libraries = [f"oneDNN {kind} {name}" for kind, name in onednn] + [f"MKL {name}" for name in mkl]
    return (
        f"{operators[-1] if operators else 'unknown operator'}:"
        f" {', '.join(dict.fromkeys(libraries)) or 'no library reported'}"
    )
