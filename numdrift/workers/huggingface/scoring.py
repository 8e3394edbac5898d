"""The reference as a language model: it scores given tokens under any recipe, with what a sampler may do first."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from numdrift.protocol.capture import TOP
from numdrift.protocol.channel import Message, Refusal
from numdrift.protocol.inputs import NO_TEXT
from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.replay import Replay, unless_unfit

POSITIONS_AT_ONCE = 128
CACHE_BLOCK = 16  # vLLM's on a GPU

TokenRow = dict[str, Any]  # a sequence: its `ids`, the `start` of what was generated, and its `temperature`


class Scoring:
    replay: Replay

    def score(
        self,
        recipe: dict[str, Any],
        sequences: list[TokenRow],
        wanted: list[list[int]],
        precision: str,
        device: str,
        keep_states: bool,
    ) -> Message:
        """`wanted` lists sequences, positions and tokens. The reply is empty if the model cannot run the recipe."""
        changed, (rows, positions, tokens) = Recipe.from_dict(recipe), np.array(wanted)
        places, line_of = np.unique(np.stack([rows, positions], 1), axis=0, return_inverse=True)
        states = self._states(changed, sequences, places, precision, device, keep_states)
        if len(states) < len(sequences):
            return Message()
        values = np.empty(len(tokens))
        with unless_unfit(changed):
            for number, logprobs in enumerate(self._blocks(changed, sequences, states, places, precision, device)):
                inside = np.flatnonzero(line_of // POSITIONS_AT_ONCE == number)
                columns = tokens[inside].clip(0, logprobs.shape[1] - 1)
                values[inside] = logprobs[line_of[inside] % POSITIONS_AT_ONCE, columns].cpu().numpy()
            return Message({}, {"logprobs": values})
        return Message()

    def likeliest(self, recipe: dict[str, Any], sequences: list[TokenRow], device: str) -> Message:
        """For each generated token, its own logprob, and the likeliest tokens in its place with theirs."""
        tokens = torch.tensor([token for own in sequences for token in own["ids"][own["start"] :]], device=device)
        blocks = self._generated(Recipe.from_dict(recipe), sequences, device)
        own, top, top_ids = [], [], []
        for logprobs, chosen in zip(blocks, tokens.split(POSITIONS_AT_ONCE)):
            best = logprobs.topk(TOP)
            own.append(logprobs.gather(1, chosen.clamp(0, logprobs.shape[1] - 1)[:, None])[:, 0])
            top.append(best.values)
            top_ids.append(best.indices)
        parts = {"own": own, "top": top, "top_ids": top_ids}
        return Message({}, {name: torch.cat(values).cpu().numpy() for name, values in parts.items()})

    def whole_logits(self, recipe: dict[str, Any], sequences: list[TokenRow], device: str) -> Message:
        """Those that predict each generated token."""
        blocks = self._generated(replace(Recipe.from_dict(recipe), as_logits=True), sequences, device)
        return Message({}, {"logits": torch.cat([block.float().cpu() for block in blocks]).numpy()})

    def stepwise(self, sequences: list[list[int]], start: int, precision: str, device: str) -> Message:
        """Logprobs of the tokens from `start` on, decoded one at a time in one batch, with a cache."""
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in sequences], True).to(device)
        cache, found = None, []
        with self.replay.network.running(precision, device) as model:
            for position in range(start, ids.shape[1]):
                fed = ids[:, 0 if cache is None else position - 1 : position]
                output = model(input_ids=fed, past_key_values=cache, use_cache=True)
                cache, logits = output.past_key_values, self.replay.network.logits(Recipe(), output[0][:, -1])
                found.append(logits.float().log_softmax(1).gather(1, ids[:, position, None]))
        rows = [row[: len(own) - start] for row, own in zip(torch.cat(found, 1), sequences)]
        return Message({}, {"logprobs": torch.cat(rows).double().cpu().numpy()})

    def _generated(self, recipe: Recipe, sequences: list[TokenRow], device: str) -> Iterator[torch.Tensor]:
        """In float64, the logprobs at each generated position."""
        places = np.array(
            [(row, at) for row, own in enumerate(sequences) for at in range(own["start"], len(own["ids"]))]
        )
        states = self._states(recipe, sequences, places, "float64", device, keep_states=True)
        if len(states) < len(sequences):
            raise Refusal("a sequence has more tokens than the model has positions, or ids outside its vocabulary.")
        return self._blocks(recipe, sequences, states, places, "float64", device)

    def _states(
        self,
        recipe: Recipe,
        sequences: list[TokenRow],
        places: np.ndarray,
        precision: str,
        device: str,
        keep_states: bool,
    ) -> dict[int, torch.Tensor]:
        """By sequence, as far as `places` need them. One that the model cannot run is left out."""
        jobs = []
        for row, own in enumerate(sequences):
            needed = own["ids"][: places[places[:, 0] == row, 1].max()]
            pad_to = max(0, recipe.pad_to - (len(own["ids"]) - len(needed)))  # as many pads as the whole has
            jobs.append((replace(recipe, token_ids=tuple(needed), prefix=_prefix(recipe, own), pad_to=pad_to), NO_TEXT))
        found = self.replay.states(jobs, precision, device, keep_states)
        return {row: states[slice(*feed.real)] for row, feed, states in found}

    def _blocks(
        self,
        recipe: Recipe,
        sequences: list[TokenRow],
        states: dict[int, torch.Tensor],
        places: np.ndarray,
        precision: str,
        device: str,
    ) -> Iterator[torch.Tensor]:
        """The whole vocabulary's logprobs at `places`, which are sequences and positions, a few at a time."""
        dtype = getattr(torch, recipe.logits_in) if recipe.logits_in else states[0].dtype
        wide = torch.float64 if precision == "float64" else torch.float32
        for first in range(0, len(places), POSITIONS_AT_ONCE):
            block = places[first : first + POSITIONS_AT_ONCE].tolist()
            before = torch.stack([states[row][at - 1] for row, at in block])
            logits = self.replay.network.logits(recipe, before.to(device, dtype))
            if recipe.logits_rounded:
                logits = logits.to(getattr(torch, recipe.logits_rounded))
            yield _logprobs(logits.to(wide), recipe, [(sequences[row], at) for row, at in block])


def _prefix(recipe: Recipe, sequence: TokenRow) -> int:
    """An engine always computes a prompt's last token anew."""
    start = sequence["start"]
    return {"": recipe.prefix, "prompt": start, "blocks": (start - 1) // CACHE_BLOCK * CACHE_BLOCK}[recipe.prefix_is]


def _logprobs(logits: torch.Tensor, recipe: Recipe, places: list[tuple[TokenRow, int]]) -> torch.Tensor:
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
    # `log_softmax` gives the very bits that transformers and most trainers get.
    logprobs = logits.log_softmax(1) if kept is logits else logits - kept.logsumexp(1, keepdim=True)
    return logprobs + recipe.value_offset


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
