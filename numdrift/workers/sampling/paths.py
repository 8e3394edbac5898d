"""Top-k/top-p paths other than vLLM's: those of transformers, a user's function, and the planted ones."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional
from unittest import mock

import torch

from numdrift.protocol.channel import Refusal

OPS = Path("v1/sample/ops")
PerRow = Optional[torch.Tensor]  # a k or a p for each row, or None to turn that filter off


@dataclass
class FilterPath:
    name: str
    run: Callable[..., Any] | None = None  # (logits, k, p) -> logits, or token ids if it `draws` and has no `draw`
    how: str = ""  # it runs, or why it cannot
    draws: bool = False
    most_rows: int = 0  # the path is taken only with top-p, and up to this many rows
    draw: Callable[[torch.Tensor, int], torch.Tensor] | None = None  # (what `run` returned, n) -> (n, rows) token ids
    draws_slowly: bool = False  # under the interpreter
    error: str = ""  # the exception that kept it from loading

    def described(self) -> dict[str, Any]:
        return {**vars(self), "run": self.run is not None, "draw": self.draw is not None}


def transformers_paths() -> list[FilterPath]:
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    def run(logits: torch.Tensor, k: PerRow, p: PerRow) -> torch.Tensor:
        unset = [None] * len(logits)
        settings = list(zip(unset if k is None else k.tolist(), unset if p is None else p.tolist()))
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
    if not name and len(public) == 1:
        name = public[0]
    if not callable(getattr(module, name, None)):
        raise Refusal(f"set `name` to a function of {Path(path).name}. It defines: {', '.join(own) or 'none'}.")
    return [FilterPath(name, getattr(module, name))]


def _top_k(logits: torch.Tensor, k: PerRow) -> torch.Tensor:
    if k is None:
        return logits
    edge = logits.sort(descending=True).values.gather(1, k.long()[:, None].clamp(max=logits.shape[1]) - 1)
    return logits.masked_fill(logits < edge, -torch.inf)


def _top_p(logits: torch.Tensor, p: PerRow) -> torch.Tensor:
    if p is None:
        return logits
    ordered, order = logits.double().sort(descending=True, stable=True)
    mass = ordered.softmax(1)
    beyond = (mass.cumsum(1) - mass >= p[:, None]) & (p[:, None] < 1)
    return logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)


def exact_filter(logits: torch.Tensor, k: PerRow, p: PerRow) -> torch.Tensor:
    return _top_p(_top_k(logits, k), p)


def _ignores_strides(logits: torch.Tensor, k: PerRow, p: PerRow) -> torch.Tensor:
    assumed = logits.as_strided(logits.shape, (logits.shape[1], 1))
    assumed.copy_(exact_filter(assumed, k, p))
    return logits


def _implicit_top_k(logits: torch.Tensor, k: PerRow, p: PerRow) -> torch.Tensor:
    return exact_filter(logits, torch.full((len(logits),), 40, device=logits.device) if k is None else k, p)


def _top_p_first(logits: torch.Tensor, k: PerRow, p: PerRow) -> torch.Tensor:
    return _top_k(_top_p(logits, p), k)


def _keeps_too_little(logits: torch.Tensor, k: PerRow, p: PerRow) -> torch.Tensor:
    return exact_filter(logits, k, None if p is None else torch.where(p < 1, p - 0.03, p))


def planted_paths() -> list[FilterPath]:
    """For the control: a healthy filter, and one with each fault, each named after the cause to be found in it."""
    filters = {
        "ties": exact_filter,
        "layout": _ignores_strides,
        "filter-order": _top_p_first,
        "filter-mass": _keeps_too_little,
        "defaults": _implicit_top_k,
    }
    return [FilterPath(cause, run, "planted") for cause, run in filters.items()]
