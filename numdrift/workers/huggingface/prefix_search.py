"""Recover an unknown prefix from vectors alone: gradients propose tokens, and real forward passes choose."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.pooling import pool
from numdrift.workers.huggingface.replay import Replay

Prefix = tuple[int, ...]
RELAXED_STEPS = 30
CANDIDATES = 12
ROUNDS = 4
GAIN = 0.97


class PrefixSearch:
    def __init__(self, replay: Replay, model: Any, recipe: Recipe, texts: list[str], targets: torch.Tensor) -> None:
        self.replay, self.model, self.recipe = replay, model, recipe
        self.table = model.get_input_embeddings().weight
        self.targets = functional.normalize(targets.to(self.table), dim=-1)
        self.texts = [self.table[list(replay.tokenizing.ids(recipe, text))] for text in texts]
        self.at = len(replay.tokenizing.lead if recipe.lead is None else recipe.lead)

    def _losses(self, prefixes: torch.Tensor) -> torch.Tensor:
        """Squared error of each prefix, given as embeddings (prefixes, tokens, width)."""
        total = prefixes.new_zeros(len(prefixes))
        for text, target in zip(self.texts, self.targets):
            front, rest = (part.expand(len(prefixes), -1, -1) for part in (text[: self.at], text[self.at :]))
            states = self.model(inputs_embeds=torch.cat([front, prefixes, rest], 1))[0]
            vectors = self.replay.finishing(self.recipe, torch.stack([pool(s, self.recipe.pooling) for s in states]))
            total = total + (functional.normalize(vectors[:, : len(target)], dim=-1) - target).square().sum(-1)
        return total

    def _best(self, prefixes: list[Prefix]) -> tuple[float, Prefix]:
        scored: list[tuple[float, Prefix]] = []
        for length in {len(prefix) for prefix in prefixes}:
            alike = sorted({prefix for prefix in prefixes if len(prefix) == length})
            ids = torch.tensor(alike, dtype=torch.long, device=self.table.device)
            scored += zip(self._losses(self.table[ids]).tolist(), alike)
        return min(scored)

    def _proposals(self, bases: list[tuple[Prefix, int]]) -> list[Prefix]:
        """Let one token of each base drift freely towards the target, then list the real tokens nearest to it."""
        centre = self.table.mean(0)
        spread = (self.table - centre).std()
        fixed = torch.stack([self.table[list(prefix)] for prefix, _ in bases])
        is_free = functional.one_hot(torch.tensor([slot for _, slot in bases]), fixed.shape[1])[..., None].to(fixed)
        free = torch.zeros_like(fixed[:, 0]).requires_grad_()
        optimizer = torch.optim.Adam([free], lr=0.15 * float(spread), betas=(0.8, 0.99), eps=1e-12)
        with torch.enable_grad():
            for _ in range(RELAXED_STEPS):
                optimizer.zero_grad()
                self._losses(fixed * (1 - is_free) + (centre + free)[:, None] * is_free).sum().backward()
                optimizer.step()
        nearest = (free.detach() @ functional.normalize(self.table - centre, dim=-1).T).topk(CANDIDATES).indices
        return [
            (*prefix[:slot], token, *prefix[slot + 1 :])
            for (prefix, slot), tokens in zip(bases, nearest.tolist())
            for token in tokens
        ]

    def run(self, seeds: list[Prefix]) -> Prefix:
        loss, prefix = self._best(seeds)
        for _ in range(ROUNDS):
            slots = range(len(prefix))
            longer = [((*prefix[:slot], 0, *prefix[slot:]), slot) for slot in range(len(prefix) + 1)]
            moves = self._proposals(longer) + (self._proposals([(prefix, slot) for slot in slots]) if prefix else [])
            moves += [prefix[:slot] + prefix[slot + 1 :] for slot in slots]
            new_loss, candidate = self._best(moves)
            if new_loss > GAIN * loss:
                break
            loss, prefix = new_loss, candidate
        return prefix
