"""Whether batch-invariant mode is on. vLLM turns it on in its workers, which may be other processes."""

from __future__ import annotations

import os
import re
import sys
import traceback
from typing import Any

RAY = "ray"  # its workers cannot import numdrift


def is_on_here(_worker: Any = None) -> bool:
    modules = [module for name, module in list(sys.modules.items()) if re.fullmatch(r"vllm\..*\.batch_invariant", name)]
    return any(getattr(module, "_batch_invariant_MODE", False) for module in modules)


class Extension:
    """Mixed into vLLM's workers. A separate engine core passes on a method's name, but no function."""

    def numdrift_is_batch_invariant(self) -> bool:
        return is_on_here()


EXTENSION = f"{__name__}.{Extension.__name__}"


def extension_arguments(known: set[str], arguments: dict[str, Any]) -> dict[str, str]:
    """What `LLM` needs so that the workers behind a separate engine core can be asked."""
    separate = os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") != "0"
    free = "worker_extension_cls" in known - arguments.keys()
    on_ray = arguments.get("distributed_executor_backend") == RAY
    return {"worker_extension_cls": EXTENSION} if _is_wanted() and separate and free and not on_ray else {}


def is_on_in_workers(llm: Any) -> bool | None:
    """None where the workers cannot be asked."""
    if not _is_wanted():
        return False
    parallel = llm.llm_engine.vllm_config.parallel_config
    if parallel.distributed_executor_backend == RAY:
        return None
    extended = getattr(parallel, "worker_extension_cls", "") == EXTENSION
    try:
        return all(llm.collective_rpc(Extension.numdrift_is_batch_invariant.__name__ if extended else is_on_here))
    except Exception:
        traceback.print_exc()
        return None


def _is_wanted() -> bool:
    return os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0"
