"""The top-k/top-p paths that an engine has."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from numdrift.protocol.channel import Refusal

OPS = Path("v1/sample/ops")


@dataclass
class FilterPath:
    name: str
    run: Callable[..., Any] | None = None  # (logits, k, p) -> logits, or token ids if it `draws` and has no `draw`
    how: str = ""  # or why it cannot run
    draws: bool = False
    most_rows: int = 0  # the path is taken only with top-p, and up to this many rows
    draw: Callable[[torch.Tensor, int], torch.Tensor] | None = None  # (what `run` returned, n) -> (n, rows) token ids
    draws_slowly: bool = False  # under the interpreter

    def described(self) -> dict[str, Any]:
        return {**vars(self), "run": self.run is not None, "draw": self.draw is not None}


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


def _top_k(logits: torch.Tensor, k: Any) -> torch.Tensor:
    if k is None:
        return logits
    edge = logits.sort(descending=True).values.gather(1, k.long()[:, None].clamp(max=logits.shape[1]) - 1)
    return logits.masked_fill(logits < edge, -torch.inf)


def _top_p(logits: torch.Tensor, p: Any) -> torch.Tensor:
    if p is None:
        return logits
    ordered, order = logits.double().sort(descending=True, stable=True)
    mass = ordered.softmax(1)
    beyond = (mass.cumsum(1) - mass >= p[:, None]) & (p[:, None] < 1)
    return logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)


def exact_filter(logits: torch.Tensor, k: Any, p: Any) -> torch.Tensor:
    return _top_p(_top_k(logits, k), p)


def _ignores_strides(logits: torch.Tensor, k: Any, p: Any) -> torch.Tensor:
    assumed = logits.as_strided(logits.shape, (logits.shape[1], 1))
    assumed.copy_(exact_filter(assumed, k, p))
    return logits


def _implicit_top_k(logits: torch.Tensor, k: Any, p: Any) -> torch.Tensor:
    return exact_filter(logits, torch.full((len(logits),), 40, device=logits.device) if k is None else k, p)


def planted_paths() -> list[FilterPath]:
    """Each is named after the cause that must be found in it."""
    filters = {
        "ties": exact_filter,
        "layout": _ignores_strides,
        "filter-order": lambda logits, k, p: _top_k(_top_p(logits, p), k),
        "filter-mass": lambda logits, k, p: exact_filter(
            logits, k, None if p is None else torch.where(p < 1, p - 0.03, p)
        ),
        "defaults": _implicit_top_k,
    }
    return [FilterPath(cause, run, "planted") for cause, run in filters.items()]
