"""One backward pass says for every module, and every input, how far an engine's error lies along a change of it.

Each input gets its own factor of 1 on each module's output. With the error as the gradient of the model's outputs, a
factor's gradient is the product of that error and the factor's effect. Inputs are padded, since the result only says
which edits are worth an exact replay.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from numdrift.protocol.channel import Message
from numdrift.protocol.devices import LONGEST_BACKWARD
from numdrift.protocol.inputs import NO_TEXT, Input
from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.module_edits import is_linear, weighted_modules
from numdrift.workers.huggingface.replay import Job
from numdrift.workers.huggingface.scoring import LOGITS_AT_ONCE, Question, Scoring, TokenRow
from numdrift.workers.huggingface.sweep import unless_unfit
from numdrift.workers.huggingface.wiring import Feed, attention_for, network_part, wired
from numdrift.workers.serving import report_progress

MOST_PADDING = 1.25  # tokens of a batch, over those that are real

# Back-propagates the errors of some jobs, by their numbers, into their token states.
Backward = Callable[[list[int], list[Feed], torch.Tensor], None]


class Factors:
    """For one batch. A change has a factor of 0 on what it adds to the output of each module that it alters."""

    def __init__(self, model: Any, names: list[str], changed: Sequence[dict[str, Any]], feeds: list[Feed]) -> None:
        self.texts, self.tokens = len(feeds), len(feeds[0].ids)
        self.values = [torch.zeros(self.texts, requires_grad=True) for _ in (*names, *changed)]
        for modules, factor in zip(changed, self.values[len(names) :]):
            for name, other in modules.items():
                hook = functools.partial(self._toward, other, factor)
                model.get_submodule(name).register_forward_hook(hook, with_kwargs=True)
        for name, factor in zip(names, self.values):
            model.get_submodule(name).register_forward_hook(functools.partial(self._scaled, factor))

    @property
    def gradients(self) -> np.ndarray:
        return np.stack([np.zeros(self.texts) if own.grad is None else own.grad.numpy() for own in self.values], 1)

    def _spread(self, factor: torch.Tensor, over: Any) -> torch.Tensor | None:
        """None where the rows of a tensor cannot be told by input, as inside one expert."""
        if not (isinstance(over, torch.Tensor) and over.is_floating_point() and over.ndim > 1):
            return None
        if len(over) == self.texts * self.tokens:
            factor = factor.repeat_interleave(self.tokens)
        elif len(over) != self.texts and not (len(over) == 1 and over.ndim > 2):
            return None
        return factor.to(over).view(-1, *[1] * (over.ndim - 1))

    def _scaled(self, factor: torch.Tensor, _: Any, __: Any, output: Any) -> Any:
        first = output[0] if isinstance(output, tuple) else output
        if (spread := self._spread(factor, first)) is None:
            return output
        return (first * (1 + spread), *output[1:]) if isinstance(output, tuple) else first * (1 + spread)

    def _toward(self, other: Any, factor: torch.Tensor, _: Any, args: tuple, kwargs: dict, output: Any) -> Any:
        def moved(own: Any, theirs: Any) -> Any:
            spread = self._spread(factor, own)
            return own if spread is None else own + spread * (theirs - own).detach()

        with torch.no_grad():
            changed = other(*args, **kwargs)
        return tree_map(moved, output, changed)


class BackwardPass(Scoring):
    """A reply's `products` have a row for each input, and a column for each of its `modules`, then for each change.

    The row of an input that is too long is 0. So is the column of a change that the model cannot take, and
    that is NaN if only a replay can tell its effect.
    """

    def vector_gradients(self, recipe: dict[str, Any], texts: list[Input], errors: np.ndarray, **how: Any) -> Message:
        own = Recipe.from_dict(recipe)

        def backward(numbers: list[int], feeds: list[Feed], states: torch.Tensor) -> None:
            pooled = torch.stack([self.replay.pooled(own, *each) for each in zip(feeds, states)])
            vectors = self.replay.finishing(own, pooled)
            vectors.backward(torch.from_numpy(errors[numbers]).to(vectors))

        return self._gradients([(own, text) for text in texts], backward, **how)

    def logprob_gradients(
        self, recipe: dict[str, Any], sequences: list[TokenRow], wanted: list[list[int]], errors: np.ndarray, **how: Any
    ) -> Message:
        own, (rows, positions, tokens) = Recipe.from_dict(recipe), np.array(wanted)
        vocabulary = self.replay.network.model.get_input_embeddings().num_embeddings
        at_once = max(1, 4 * LOGITS_AT_ONCE[how["device"]] // vocabulary)  # each block reads the head twice

        def backward(numbers: list[int], _: list[Feed], states: torch.Tensor) -> None:
            chosen = np.flatnonzero(np.isin(rows, numbers))

            def answer(logprobs: torch.Tensor, first: int) -> None:
                inside = chosen[first : first + len(logprobs)]
                picked = logprobs[np.arange(len(inside)), tokens[inside].clip(0, logprobs.shape[1] - 1)]
                picked.backward(torch.from_numpy(errors[inside]).to(picked))

            question = Question(own, how["precision"], np.stack([rows, positions], 1)[chosen], answer)
            taken = states[[numbers.index(row) for row in rows[chosen]], positions[chosen] - 1]
            last = taken.detach().requires_grad_()
            for first in range(0, len(chosen), at_once):
                self._answer(question, sequences, last, slice(first, first + at_once), how["device"])
            taken.backward(last.grad)

        prefixes = [tuple(each["ids"][: positions[rows == row].max()]) for row, each in enumerate(sequences)]
        return self._gradients([(replace(own, token_ids=ids), NO_TEXT) for ids in prefixes], backward, **how)

    def _gradients(
        self, jobs: list[Job], backward: Backward, changes: list[dict[str, Any]], precision: str, device: str
    ) -> Message:
        network, part = self.replay.network, network_part(jobs[0][0])
        modules = weighted_modules(network.model, list(network.stored))
        altered = [self._altered(part, network_part(Recipe.from_dict(own)), precision, device) for own in changes]
        lengths = np.array([len(self.replay.feed(*job).ids) for job in jobs])
        width = network.model.get_input_embeddings().weight.shape[-1]
        most = network.room(device).tokens_at_once(4 * (len(network.blocks) * width + 2 * network.values_a_token)) // 2
        products, done = np.zeros((len(jobs), len(modules) + len(changes))), 0
        for numbers in _batches(lengths, most):
            longest = int(lengths[numbers].max())
            if longest > LONGEST_BACKWARD[device]:
                break
            feeds = [self.replay.feed(replace(jobs[n][0], pad_to=longest), jobs[n][1]) for n in numbers]
            with unless_unfit(), wired(network, part, precision, device) as forward, torch.enable_grad():
                factors = Factors(forward.model, list(modules), [own or {} for own in altered], feeds)
                for block in network.blocks_of(forward.model):  # so that only one block's values are held
                    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
                states = forward(feeds)
                with attention_for(network, len(feeds), longest, precision, device):
                    backward(numbers, feeds, states)
                products[numbers] = np.nan_to_num(factors.gradients, posinf=0, neginf=0)
            report_progress(done := done + int(lengths[numbers].sum()), int(lengths.sum()), "tokens")
        products[:, [len(modules) + number for number, own in enumerate(altered) if own == {}]] = np.nan
        linear = [name for name, module in modules.items() if is_linear(module)]
        return Message({"modules": list(modules), "linear": linear}, {"products": products})

    def _altered(self, plain: Recipe, changed: Recipe, precision: str, device: str) -> dict[str, Any] | None:
        """The changed model's modules that differ. Empty if none does, or the whole; None if it cannot be built."""
        network = self.replay.network
        with unless_unfit(), wired(network, plain, precision, device) as own:
            with wired(network, changed, precision, device) as other:
                pairs = zip(own.model.named_modules(), other.model.modules(), strict=True)
                found = {name: theirs for (name, ours), theirs in pairs if _settings(ours) != _settings(theirs)}
            return {} if "" in found else found
        return None


def _settings(module: Any) -> tuple:
    """What a config or an edit gives a module besides its weights."""
    plain = {name: value for name, value in vars(module).items() if type(value) in (int, float)}
    short = [own.tolist() for own in module.buffers(recurse=False) if own.ndim < 2]
    return type(module), plain, short, len(module._forward_hooks)


def _batches(lengths: np.ndarray, most_tokens: int) -> Iterator[list[int]]:
    batch: list[int] = []
    for number in np.argsort(lengths, kind="stable").tolist():
        padded = (len(batch) + 1) * lengths[number]
        if batch and padded > min(most_tokens, MOST_PADDING * lengths[[*batch, number]].sum()):
            yield batch
            batch = []
        batch.append(number)
    yield batch
