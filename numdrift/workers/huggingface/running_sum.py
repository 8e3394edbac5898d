"""Mean pooling through one cumulative sum over a packed batch, emulated on the CPU.

Torch's CPU kernel sums in higher precision and rounds only what it stores. A `stepwise` sum rounds after every token.
"""

from __future__ import annotations

import torch


def means_by_start(states: list[torch.Tensor], starts: list[int], dtype: torch.dtype, stepwise: bool) -> torch.Tensor:
    """(starts, texts, width): each text's mean if its batch began at that start. NaN for earlier texts."""
    begun = torch.tensor(starts)
    means = torch.full((len(starts), len(states), states[0].shape[1]), torch.nan, dtype=torch.float32)
    total = torch.zeros(means[:, 0].shape, dtype=dtype if stepwise else torch.float64)
    for row, text in enumerate(states):
        active = int((begun <= row).sum())
        running, tokens = total[:active], text.to(dtype)
        before = running.to(dtype, copy=True)
        if stepwise:
            for token in tokens:
                running += token
        else:
            running += tokens.double().sum(0)
        means[:active, row] = (running.to(dtype).double() - before.double()) / len(tokens)
    return means


def jittered(states: list[torch.Tensor], dtype: torch.dtype, seed: int) -> list[torch.Tensor]:
    """The states with as much random noise as another healthy engine's rounding would add."""
    random, size = torch.Generator().manual_seed(seed), 2 * torch.finfo(dtype).eps
    return [text + size * text.std() * torch.randn(text.shape, generator=random) for text in states]
