"""Which path a vLLM release takes in production, from its own source."""

from __future__ import annotations

import ast
import itertools
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from numdrift.workers.sampling.paths import OPS

MOST_ROWS = 256  # searched for dispatch thresholds
DISPATCHER = "apply_top_k_top_p"
GPU = {"HAS_TRITON": True, "current_platform": SimpleNamespace(is_cpu=lambda: False)}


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
        taken = [names[DISPATCHER](torch.zeros(n, 2), None, torch.ones(n)) for n in range(1, MOST_ROWS + 1)]
    except Exception:  # another release's code, which may need anything
        return []
    taken = [name if isinstance(name, str) else "pytorch" for name in taken]  # older releases filter in place
    return [(next(run)[0], name) for name, run in itertools.groupby(enumerate(taken, 1), lambda item: item[1])]
