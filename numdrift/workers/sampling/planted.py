"""Filters for the controls: a healthy one, and one with each fault. All are numdrift's own."""

from __future__ import annotations

from typing import Any

import torch

from numdrift.workers.sampling.paths import FilterPath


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
