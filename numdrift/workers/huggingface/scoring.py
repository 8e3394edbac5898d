"""The reference as a language model: it scores given tokens under any recipe, with what a sampler may do first."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from numdrift.protocol.architecture import NEAR_EXACT
from numdrift.protocol.capture import TOP
from numdrift.protocol.channel import Message, Refusal
from numdrift.protocol.inputs import NO_TEXT
from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.replay import Replay
from numdrift.workers.huggingface.sweep import unless_unfit

LOGITS_AT_ONCE = {"cpu": 2**23, "cuda": 2**27}
FEWEST_POSITIONS = 48  # in a block; with fewer, reading the head takes longer than multiplying by it
CACHE_BLOCK = 16  # vLLM's on a GPU

TokenRow = dict[str, Any]  # a sequence: its `ids`, the `start` of what was generated, and its `temperature`


T = TypeVar("T")


class Question(NamedTuple):
    """About the whole vocabulary's logprobs at some places."""

    recipe: Recipe
    precision: str
    places: np.ndarray  # sequences and positions, in order
    answer: Callable[[torch.Tensor, int], Any]  # from the logprobs of some places, and the number of the first


class Scoring:
    replay: Replay

    def score(self, sequences: list[TokenRow], asked: list[dict[str, Any]], device: str, keep_states: bool) -> Message:
        """Each of `asked` has a `recipe`, a `precision`, and the `wanted` sequences, positions and tokens.

        The reply has their logprobs under its number, unless the model cannot run that way.
        """
        questions, orders = [], []
        for own in asked:
            rows, positions, tokens = np.array(own["wanted"])
            places, lines = np.unique(np.stack([rows, positions], 1), axis=0, return_inverse=True)
            orders.append(order := np.argsort(lines.ravel(), kind="stable"))
            pick = functools.partial(_picked, lines.ravel()[order], tokens[order])
            questions.append(Question(Recipe.from_dict(own["recipe"]), own["precision"], places, pick))
        found = enumerate(zip(self._answers(questions, sequences, device, keep_states), orders))
        return Message({}, {str(n): np.concatenate(parts)[order.argsort()] for n, (parts, order) in found if parts})

    def likeliest(self, recipe: dict[str, Any], sequences: list[TokenRow], precision: str, device: str) -> Message:
        """For each generated token, its own logprob, and the likeliest tokens in its place with theirs."""
        tokens = np.array([token for own in sequences for token in own["ids"][own["start"] :]])

        def best(logprobs: torch.Tensor, first: int) -> tuple[np.ndarray, ...]:
            values, ids = logprobs.topk(TOP)
            own = _picked(np.arange(len(tokens)), tokens, logprobs, first)
            return own, values.double().cpu().numpy(), ids.cpu().numpy()

        parts = self._generated(Recipe.from_dict(recipe), sequences, precision, device, best)
        return Message({}, dict(zip(("own", "top", "top_ids"), map(np.concatenate, zip(*parts)))))

    def whole_logits(self, recipe: dict[str, Any], sequences: list[TokenRow], precision: str, device: str) -> Message:
        """Those that predict each generated token."""
        own = replace(Recipe.from_dict(recipe), as_logits=True)
        parts = self._generated(own, sequences, precision, device, lambda logits, _: logits.float().cpu().numpy())
        return Message({}, {"logits": np.concatenate(parts)})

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

    def _generated(
        self, recipe: Recipe, sequences: list[TokenRow], precision: str, device: str, answer: Callable[..., T]
    ) -> list[T]:
        places = [(row, at) for row, own in enumerate(sequences) for at in range(own["start"], len(own["ids"]))]
        (parts,) = self._answers([Question(recipe, precision, np.array(places), answer)], sequences, device, True)
        if not parts:
            raise Refusal("a sequence has more tokens than the model has positions, or ids outside its vocabulary.")
        return parts

    def _answers(self, questions: list[Question], sequences: list[TokenRow], device: str, keep: bool) -> list[list]:
        """By question, one for each block of places. None at all if the model cannot run that way."""
        vocabulary = self.replay.network.model.get_input_embeddings().num_embeddings
        most = max(FEWEST_POSITIONS, LOGITS_AT_ONCE[device] // vocabulary)
        runs, numbers = [], []
        for number, (own, states) in enumerate(zip(questions, self._states(questions, sequences, device, keep))):
            for first in range(0, 0 if states is None else len(own.places), most):
                block = slice(first, first + most)
                run = functools.partial(self._answer, own, sequences, states, block, device)
                runs.append((len(own.places[block]), run))
                numbers.append(number)
        answers: list[list] = [[] for _ in questions]
        for number, found in zip(numbers, self.replay.in_sweeps(runs, most, "logprobs")):
            answers[number].append(found)
        return [[] if any(part is None for part in parts) else parts for parts in answers]

    def _states(
        self, questions: list[Question], sequences: list[TokenRow], device: str, keep: bool
    ) -> list[torch.Tensor | None]:
        """By question, those in front of its places. A sequence runs only as far as they need it."""
        jobs, precisions, needs = [], [], []
        for number, (recipe, precision, places, _) in enumerate(questions):
            rows, starts = np.unique(places[:, 0], return_index=True)
            for row, positions in zip(rows, np.split(places[:, 1], starts[1:])):
                own = sequences[row]
                ids = tuple(own["ids"][: positions[-1]])
                pad_to = max(0, recipe.pad_to - (len(own["ids"]) - len(ids)))  # as many pads as the whole has
                jobs.append((replace(recipe, token_ids=ids, prefix=_prefix(recipe, own), pad_to=pad_to), NO_TEXT))
                precisions.append(precision)
                needs.append((number, positions - 1))
        found = self.replay.states(jobs, precisions, device, keep)
        taken = {job: states[slice(*feed.real)][needs[job][1]] for job, feed, states in found}
        parts: list[list] = [[] for _ in questions]
        for job, (number, _) in enumerate(needs):
            parts[number].append(taken.pop(job, None))
        return [None if any(part is None for part in own) else torch.cat(own) for own in parts]

    def _answer(self, question: Question, sequences: list[TokenRow], states: Any, block: slice, device: str) -> Any:
        recipe, precision = question.recipe, question.precision
        dtype = getattr(torch, recipe.logits_in) if recipe.logits_in else states.dtype
        kernels = NEAR_EXACT if (precision, dtype) == (NEAR_EXACT, torch.float32) else ""
        with unless_unfit(bool(recipe.config)):  # a head may fail on a config that the body ran with
            logits = self.replay.network.logits(recipe, states[block].to(device, dtype), kernels)
            if recipe.logits_rounded:
                logits = logits.to(getattr(torch, recipe.logits_rounded))
            logits = logits.to(torch.float64 if precision == "float64" else torch.float32)
            places = [(sequences[row], at) for row, at in question.places[block].tolist()]
            return question.answer(logprobs_from(logits, recipe, places), block.start)
        return None


def _picked(lines: np.ndarray, tokens: np.ndarray, logprobs: torch.Tensor, first: int) -> np.ndarray:
    """The logprobs of those tokens whose `lines`, which are in order, lie in this block."""
    inside = slice(*lines.searchsorted([first, first + len(logprobs)]))
    return logprobs[lines[inside] - first, tokens[inside].clip(0, logprobs.shape[1] - 1)].double().cpu().numpy()


def _prefix(recipe: Recipe, sequence: TokenRow) -> int:
    """An engine always computes a prompt's last token anew."""
    start = sequence["start"]
    return {"": recipe.prefix, "prompt": start, "blocks": (start - 1) // CACHE_BLOCK * CACHE_BLOCK}[recipe.prefix_is]


def logprobs_from(logits: torch.Tensor, recipe: Recipe, places: list[tuple[TokenRow, int]]) -> torch.Tensor:
    """Changes `logits`. A filter changes only the sum that normalizes, so a token beyond its edge stays finite."""
    if recipe.logit_scale != 1:
        logits *= recipe.logit_scale
    if (recipe.repetition_penalty, recipe.presence_penalty, recipe.frequency_penalty) != (1, 0, 0):
        for line, (sequence, position) in zip(logits, places):
            _penalize(line, recipe, sequence["ids"][:position], sequence["start"])
    if set(temperatures := [own["temperature"] ** recipe.temperature_power for own, _ in places]) != {1}:
        logits /= logits.new_tensor(temperatures)[:, None]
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
    return logprobs + recipe.value_offset if recipe.value_offset else logprobs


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
