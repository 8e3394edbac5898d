"""Logprobs of chosen tokens under any recipe, with what a sampler may do to the logits first."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from numdrift.protocol.channel import Message
from numdrift.protocol.inputs import NO_TEXT
from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.replay import Replay, unless_unfit

POSITIONS_AT_ONCE = 128
CACHE_BLOCK = 16  # vLLM's on a GPU


class Scoring:
    replay: Replay

    def score(
        self,
        recipe: dict[str, Any],
        sequences: list[dict[str, Any]],
        wanted: list[list[int]],
        precision: str,
        device: str,
        keep_states: bool,
    ) -> Message:
        """`wanted` lists sequences, positions and tokens. The reply is empty if the model cannot run the recipe."""
        changed, (rows, positions, _) = Recipe.from_dict(recipe), np.array(wanted)
        jobs = [
            (
                replace(
                    changed, token_ids=tuple(own["ids"][: positions[rows == row].max()]), prefix=_prefix(changed, own)
                ),
                NO_TEXT,
            )
            for row, own in enumerate(sequences)
        ]
        states = {row: found for row, _, found in self.replay.states(jobs, precision, device, keep_states)}
        if len(states) == len(jobs):
            with unless_unfit(changed):
                values = self._values(changed, sequences, states, wanted, precision, device)
                return Message({}, {"logprobs": values})
        return Message()

    def _values(
        self,
        changed: Recipe,
        sequences: list[dict[str, Any]],
        states: dict[int, torch.Tensor],
        wanted: list[list[int]],
        precision: str,
        device: str,
    ) -> np.ndarray:
        rows, positions, tokens = np.array(wanted)
        places, line_of = np.unique(np.stack([rows, positions], 1), axis=0, return_inverse=True)
        dtype = getattr(torch, changed.logits_in) if changed.logits_in else states[0].dtype
        head, values = self.replay.network.logits, np.empty(len(tokens))
        wide = torch.float64 if precision == "float64" else torch.float32
        for first in range(0, len(places), POSITIONS_AT_ONCE):
            block = places[first : first + POSITIONS_AT_ONCE].tolist()
            logits = head(changed, torch.stack([states[row][at - 1] for row, at in block]).to(device, dtype))
            if changed.logits_rounded:
                logits = logits.to(getattr(torch, changed.logits_rounded))
            logprobs = _logprobs(logits.to(wide), changed, [(sequences[row], at) for row, at in block])
            inside = np.flatnonzero(line_of // POSITIONS_AT_ONCE == first // POSITIONS_AT_ONCE)
            columns = tokens[inside].clip(0, logits.shape[1] - 1)
            values[inside] = logprobs[line_of[inside] - first, columns].cpu().numpy()
        return values


def _prefix(recipe: Recipe, sequence: dict[str, Any]) -> int:
    """An engine always computes a prompt's last token anew."""
    start = sequence["start"]
    return {"": recipe.prefix, "prompt": start, "blocks": (start - 1) // CACHE_BLOCK * CACHE_BLOCK}[recipe.prefix_is]


def _logprobs(logits: torch.Tensor, recipe: Recipe, places: list[tuple[dict[str, Any], int]]) -> torch.Tensor:
    """A filter changes only the sum that normalizes, so a token just beyond its edge keeps a finite value."""
    logits = logits * recipe.logit_scale
    if (recipe.repetition_penalty, recipe.presence_penalty, recipe.frequency_penalty) != (1, 0, 0):
        for line, (sequence, position) in zip(logits, places):
            _penalize(line, recipe, sequence["ids"][:position], sequence["start"])
    logits /= logits.new_tensor([own["temperature"] ** recipe.temperature_power for own, _ in places])[:, None]
    if recipe.as_logits:
        return logits
    kept = logits
    if recipe.min_p and not recipe.min_p_last:
        kept = _after_min_p(kept, recipe.min_p)
    if recipe.top_k:
        kept = kept.masked_fill(kept < kept.topk(min(recipe.top_k, kept.shape[1])).values[:, -1:], -torch.inf)
    if recipe.top_p < 1:
        kept = kept.sort(descending=True).values
        mass = kept.softmax(1)
        kept = kept.masked_fill(mass.cumsum(1) - mass >= recipe.top_p, -torch.inf)
    if recipe.min_p and recipe.min_p_last:
        kept = _after_min_p(kept, recipe.min_p)
    return logits - kept.logsumexp(1, keepdim=True) + recipe.value_offset


def _after_min_p(logits: torch.Tensor, min_p: float) -> torch.Tensor:
    return logits.masked_fill(logits < logits.amax(1, keepdim=True) + math.log(min_p), -torch.inf)


def _penalize(logits: torch.Tensor, recipe: Recipe, earlier: list[int], start: int) -> None:
    """As in vLLM, repetition counts the prompt too, and the other two only what was generated."""
    if len(earlier) < start:
        return
    seen, factor = sorted(set(earlier)), recipe.repetition_penalty
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / factor, logits[seen] * factor)
    generated, counts = np.unique(np.array(earlier[start:], int), return_counts=True)
    logits[generated] -= logits.new_tensor(recipe.presence_penalty + recipe.frequency_penalty * counts)
