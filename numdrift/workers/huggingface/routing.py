"""Replay a mixture of experts with other routes: near ties decided the other way, or a mistake in the router."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

T = TypeVar("T")
NEAR = 10  # times the median error of a score: about five standard deviations of the error of a gap between two


def _is_choice(func: Callable) -> bool:
    return func in (torch.topk, torch.Tensor.topk)


def _arguments(input: torch.Tensor, k: int, dim: int = -1, *_: Any, **__: Any) -> tuple[torch.Tensor, int, int]:
    return input, k, dim


class Choices(TorchFunctionMode):
    """Records the scores of every top-k choice, and how many it takes."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[torch.Tensor, int]] = []

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if _is_choice(func):
            scores, k, dim = _arguments(*args, **(kwargs or {}))
            self.seen.append((scores.movedim(dim, -1).to("cpu", torch.float64, copy=True), k))
        return func(*args, **(kwargs or {}))


class _FlippedTies(TorchFunctionMode):
    def __init__(self, margins: Iterable[float]) -> None:
        super().__init__()
        self.margins = iter(margins)

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if not _is_choice(func):
            return func(*args, **(kwargs or {}))
        (scores, k, dim), margin = _arguments(*args, **(kwargs or {})), next(self.margins)
        if k >= scores.shape[dim]:
            return func(*args, **(kwargs or {}))
        values, indices = scores.movedim(dim, -1).topk(k + 1)
        is_near = values[..., k - 1] - values[..., k] < margin
        indices[..., k - 1] = torch.where(is_near, indices[..., k], indices[..., k - 1])
        chosen = indices[..., :k].movedim(-1, dim)
        return torch.return_types.topk((scores.gather(dim, chosen), chosen))


def with_ties_flipped(run: Callable[[str], T], precision: str) -> T:
    """`run` makes one pass in the precision that it is given. A tie is near if `precision`'s error could decide it."""
    wide = "float32" if precision.endswith("16") else "float64"
    with Choices() as rounded:
        run(precision)
    with Choices() as exact:
        run(wide)
    margins = []
    for (scores, k), (coarse, _) in zip(exact.seen, rounded.seen):
        contenders = scores.topk(min(k + 1, scores.shape[-1])).indices
        margins.append(NEAR * float((coarse - scores).gather(-1, contenders).abs().nanmedian()))
    with _FlippedTies(margins):
        return run(wide)


def misroute(hooks: contextlib.ExitStack, model: Any, mistake: str) -> None:
    """`next` takes the runner-up in place of the last chosen expert. The other mistakes change the weights."""
    if mistake == "next":
        hooks.enter_context(_FlippedTies(itertools.repeat(math.inf)))
        return
    choices = hooks.enter_context(Choices())

    def reweighted(_: Any, given: tuple) -> tuple:
        states, chosen, weights = given
        changed = {
            "normalized": weights / weights.sum(-1, keepdim=True),
            "unnormalized": choices.seen[-1][0].to(weights).gather(-1, chosen),
            "equal": weights.mean(-1, keepdim=True).expand_as(weights),
            "reversed": weights.flip(-1),
        }
        return states, chosen, changed[mistake]

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(reweighted)
