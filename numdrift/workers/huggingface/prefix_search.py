"""Recover an unknown prefix from vectors alone: a regression proposes tokens, and real forward passes choose."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from numdrift.protocol.inputs import Input
from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.pooling import pool
from numdrift.workers.huggingface.replay import Replay

Prefix = tuple[int, ...]
FIRST_SAMPLE = 256
PROPOSED = 32
REFITS = 6
GOOD_ALIGNMENT = 0.97  # a cosine at which the search for a token stops
COMMON_TOKENS = 16_000  # vocabularies put frequent tokens first
MOST_SEARCHES = 5
GAIN = 0.9  # a change is kept if it brings the loss below this share


class PrefixSearch:
    def __init__(self, replay: Replay, model: Any, recipe: Recipe, texts: list[Input], targets: torch.Tensor) -> None:
        self.replay, self.model, self.recipe = replay, model, recipe
        self.table = model.get_input_embeddings().weight.values()
        self.targets = functional.normalize(targets.to(self.table), dim=-1)
        self.texts = [self.table[list(replay.tokenizing.ids(recipe, text))] for text in texts]
        self.random = torch.Generator().manual_seed(0)
        self.at = len(replay.tokenizing.lead if recipe.lead is None else recipe.lead)

    def _residuals(self, prefixes: list[Prefix], texts: int) -> torch.Tensor:
        """Vector minus target for prefixes of one length, concatenated over the first `texts` texts."""
        middle = self.table[torch.tensor(prefixes, dtype=torch.long, device=self.table.device)]
        residuals = []
        for text, target in zip(self.texts[:texts], self.targets):
            front, rest = (part.expand(len(prefixes), -1, -1) for part in (text[: self.at], text[self.at :]))
            states = self.model(inputs_embeds=torch.cat([front, middle, rest], 1))[0]
            vectors = self.replay.finishing(self.recipe, torch.stack([pool(s, self.recipe.pooling) for s in states]))
            residuals.append(functional.normalize(vectors[:, : len(target)], dim=-1) - target)
        return torch.cat(residuals, 1)

    def _best(self, prefixes: list[Prefix]) -> tuple[float, Prefix]:
        scored: list[tuple[float, Prefix]] = []
        for length in {len(prefix) for prefix in prefixes}:
            alike = sorted({prefix for prefix in prefixes if len(prefix) == length})
            scored += zip(self._residuals(alike, len(self.texts)).square().sum(1).tolist(), alike)
        return min(scored)

    def _candidates(self, front: Prefix, behind: Prefix) -> list[Prefix]:
        """The best tokens for one slot: those that move the vector towards the target, relative to an average token."""
        features = functional.normalize(self.table - self.table.mean(0), dim=-1)
        tried = torch.randperm(min(COMMON_TOKENS, len(features)), generator=self.random)[:FIRST_SAMPLE].tolist()
        residuals = self._residuals([(*front, token, *behind) for token in tried], 1)
        average = residuals.mean(0)
        for refit in range(REFITS + 1):
            alignments = functional.cosine_similarity(residuals - average, -average[None])
            if refit == REFITS or alignments.max() > GOOD_ALIGNMENT:
                break
            known = features[tried]
            gram = known @ known.T + 0.5 * torch.eye(len(known), device=known.device)
            regressed = features @ (known.T @ torch.linalg.solve(gram, alignments - alignments.mean()))
            for scores in (regressed, (features @ known[alignments.topk(3).indices].T).amax(1)):
                scores[tried] = -torch.inf
                tried += scores.topk(PROPOSED).indices.tolist()
            residuals = torch.cat(
                [residuals, self._residuals([(*front, t, *behind) for t in tried[len(residuals) :]], 1)]
            )
        return [(*front, tried[index], *behind) for index in alignments.topk(6).indices.tolist()]

    def run(self, endings: list[Prefix], good_enough: float) -> Prefix:
        """Grow the prefix a word at a time in front of one of the usual `endings`, then revisit its words."""
        words: Prefix = ()
        loss, ending = float("inf"), endings[0]
        revisit: list[int] = []
        for _ in range(MOST_SEARCHES):
            slot = revisit.pop() if revisit else None
            front, behind = ((), words) if slot is None else (words[:slot], words[slot + 1 :])
            options = [p[: len(p) - len(ending)] for p in self._candidates(front, behind + ending)]
            options += [(*o[1:], o[0]) for o in options] + [
                o[:i] + o[i + 1 :] for o in options[:1] for i in range(len(o))
            ]
            splits = {option + end: (option, end) for option in options for end in endings}
            new_loss, prefix = self._best(list(splits))
            if new_loss < GAIN * loss:
                revisit = list(range(len(splits[prefix][0]))) if slot is None and words else revisit
                loss, (words, ending) = new_loss, splits[prefix]
            elif slot is None:
                break
            if loss < good_enough:
                break
        return words + ending
