"""A user's `torch.nn.Module` as a generator. Unlike the other workers' code, this runs in the user's process."""

from __future__ import annotations

import itertools
from typing import Any

import torch


@torch.no_grad()
def logits_of(module: Any, ids: list[int]) -> Any:
    like = next(itertools.chain(module.parameters(), module.buffers()), torch.empty(0))
    output = module(torch.tensor([ids], device=like.device))
    return output[0] if isinstance(output, (tuple, list)) else getattr(output, "logits", output)


def logprobs_of(logits: torch.Tensor, tokens: list[int]) -> torch.Tensor:
    """Of the token that follows each position."""
    rows = logits[0].to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    return rows.gather(1, torch.tensor(tokens, device=rows.device)[:, None])[:, 0]
