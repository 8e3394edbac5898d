"""Run recipes on texts. A batch holds only texts of one length, so that no text affects another."""

from __future__ import annotations

import contextlib
import traceback
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from cachetools import LRUCache

from numdrift.protocol.architecture import TIES
from numdrift.protocol.inputs import Input
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.workers.huggingface import loading
from numdrift.workers.huggingface.network import Network
from numdrift.workers.huggingface.pooling import Finishing, pool
from numdrift.workers.huggingface.routing import with_ties_flipped
from numdrift.workers.huggingface.tokenizing import Tokenizing
from numdrift.workers.huggingface.wiring import Feed, in_two_steps, network_part, wired
from numdrift.workers.serving import report_progress

TOKENS_PER_PASS = 2048
CACHED_STATE_BYTES = 2**28

# What a model raises when it cannot run with an edit.
UNFIT = (TypeError, ValueError, RuntimeError, LookupError, AttributeError, ArithmeticError, AssertionError)

Job = tuple[Recipe, Input]


@contextlib.contextmanager
def unless_unfit(recipe: Recipe) -> Iterator[None]:
    """Around a language head, which may fail on a changed config although the body ran with it."""
    try:
        yield
    except UNFIT:
        if not recipe.config:
            raise
        traceback.print_exc()


class Replay:
    def __init__(self, source: ModelSource) -> None:
        self.network = Network(source)
        tokenizer = loading.load_tokenizer(source)
        self.tokenizing = Tokenizing(source, tokenizer, loading.default_max_length(self.network.model, tokenizer))
        self.finishing = Finishing(source, self.network.logits)
        # Edits that only change pooling or later modules reuse these token states.
        self.cached_states: LRUCache = LRUCache(CACHED_STATE_BYTES, getsizeof=lambda states: states.nbytes)

    def release(self) -> None:
        self.network.release()
        self.cached_states.clear()

    def feed(self, recipe: Recipe, text: Input) -> Feed:
        return Feed.of(
            recipe, self.tokenizing.ids(recipe, text), self.tokenizing.pad_id, self.tokenizing.types(recipe, text)
        )

    def states(
        self, jobs: list[Job], precision: str, device: str, keep: bool = True
    ) -> Iterator[tuple[int, Feed, torch.Tensor]]:
        """Each job's number, input and token states, in any order. Jobs that the model cannot run are left out."""
        waiting: dict[Recipe, dict[Feed, list[int]]] = defaultdict(lambda: defaultdict(list))
        for number, (recipe, text) in enumerate(jobs):
            part, feed = network_part(recipe), self.feed(recipe, text)
            if (states := self.cached_states.get((part, feed, precision, device))) is not None:
                yield number, feed, states
            elif feed.fits(self.network.model):
                waiting[part][feed].append(number)
        done, total = 0, sum(len(feed.ids) for numbers in waiting.values() for feed in numbers)
        for part, numbers in waiting.items():
            for batch in _batches(list(numbers)):
                report_progress(done, total, "tokens")
                done += len(batch) * len(batch[0].ids)
                for feed, states in zip(batch, self._forward(part, batch, precision, device)):
                    if keep and states.nbytes <= CACHED_STATE_BYTES:
                        self.cached_states[part, feed, precision, device] = states
                    yield from ((number, feed, states) for number in numbers[feed])

    def _forward(self, part: Recipe, batch: list[Feed], precision: str, device: str) -> list[torch.Tensor]:
        if precision.endswith(TIES):
            return with_ties_flipped(
                lambda each: self._forward(part, batch, each, device), precision.removesuffix(TIES)
            )
        try:
            if part.prefix:
                return list(in_two_steps(self.network, part, batch, precision, device).cpu())
            with wired(self.network, part, precision, device) as forward:
                return [states.to("cpu", copy=True) for states in forward(batch)]
        except UNFIT:
            if part == Recipe() and not any(feed.moves_positions for feed in batch):
                raise
            traceback.print_exc()  # this architecture does not take the edit; the hypothesis is reported as not run
            return []

    def vectors(self, jobs: list[Job], precision: str, device: str, keep_states: bool) -> list[torch.Tensor | None]:
        vectors: list[torch.Tensor | None] = [None] * len(jobs)
        for number, feed, states in self.states(jobs, precision, device, keep_states):
            recipe = jobs[number][0]
            with unless_unfit(recipe):
                vectors[number] = self.finishing(recipe, self.pooled(recipe, feed, states))
        return vectors

    def pooled(self, recipe: Recipe, feed: Feed, states: Any) -> torch.Tensor:
        if self.network.source.classifies:  # it has pooled, and these are its logits
            return states[0]
        states = states if recipe.pads_pooled else states[slice(*feed.real)]
        if recipe.pooling == ("pooler_output",):
            weight, bias = (self.network.stored[f"pooler.dense.{name}"].to(states) for name in ("weight", "bias"))
            return torch.tanh(weight @ states[0] + bias)
        front, behind = recipe.unpooled
        return pool(states[: len(states) - behind], recipe.pooling, front + self.tokenizing.unpooled_prompt(recipe))


def _batches(feeds: list[Feed]) -> Iterator[list[Feed]]:
    by_length = defaultdict(list)
    for feed in feeds:
        by_length[len(feed.ids), feed.moves_positions].append(feed)
    for (length, _), group in by_length.items():
        size = max(1, TOKENS_PER_PASS // length)
        yield from (group[start : start + size] for start in range(0, len(group), size))
