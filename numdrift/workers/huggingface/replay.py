"""Run recipes on texts. A batch holds only texts of one length, so that no text affects another."""

from __future__ import annotations

import functools
import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from cachetools import LRUCache

from numdrift.protocol.architecture import EAGER, NEAR_EXACT, TIES
from numdrift.protocol.devices import memory_limit
from numdrift.protocol.inputs import Input
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.workers.huggingface import loading
from numdrift.workers.huggingface.arithmetic import EagerAttention
from numdrift.workers.huggingface.network import Network
from numdrift.workers.huggingface.pooling import Finishing, pool
from numdrift.workers.huggingface.routing import with_ties_flipped
from numdrift.workers.huggingface.sweep import sweep, unless_unfit
from numdrift.workers.huggingface.tokenizing import Tokenizing
from numdrift.workers.huggingface.wiring import Feed, in_two_steps, network_part, wired
from numdrift.workers.serving import is_out_of_memory, report_progress

CACHED_STATE_BYTES = 2**28  # or more, for long sequences

T = TypeVar("T")
Job = tuple[Recipe, Input]


class Batch(NamedTuple):
    """What one pass runs."""

    part: Recipe
    precision: str
    feeds: list[Feed]

    @property
    def tokens(self) -> int:
        return len(self.feeds) * len(self.feeds[0].ids)


class Replay:
    def __init__(self, source: ModelSource) -> None:
        self.network = Network(source)
        tokenizer = loading.load_tokenizer(source)
        self.tokenizing = Tokenizing(source, tokenizer, loading.default_max_length(self.network.model, tokenizer))
        self.finishing = Finishing(source, self.network.logits)
        # Edits that only change pooling or later modules reuse these token states.
        self.cached_states = _state_cache(CACHED_STATE_BYTES)

    def release(self, is_short: bool = False) -> None:
        self.network.release(is_short)
        self.cached_states.clear()
        gc.collect()
        torch.cuda.empty_cache()

    def feed(self, recipe: Recipe, text: Input) -> Feed:
        return Feed.of(
            recipe, self.tokenizing.ids(recipe, text), self.tokenizing.pad_id, self.tokenizing.types(recipe, text)
        )

    def states(
        self, jobs: list[Job], precision: str | Sequence[str], device: str, keep: bool = True
    ) -> Iterator[tuple[int, Feed, torch.Tensor]]:
        """Each job's number, input and token states, in any order. Jobs that the model cannot run are left out.

        There is one `precision`, or one for each job.
        """
        precisions = [precision] * len(jobs) if isinstance(precision, str) else precision
        waiting: dict[tuple[Recipe, str], dict[Feed, list[int]]] = defaultdict(lambda: defaultdict(list))
        for number, ((recipe, text), own) in enumerate(zip(jobs, precisions)):
            part, feed = network_part(recipe), self.feed(recipe, text)
            if (states := self.cached_states.get((part, feed, own, device))) is not None:
                yield number, feed, states
            elif feed.fits(self.network.model):
                waiting[part, own][feed].append(number)
        if keep:
            self._make_room_for({feed for numbers in waiting.values() for feed in numbers})
        value_bytes = 8 if any(own.startswith("float64") for _, own in waiting) else 4
        most = self.network.room(device).tokens_at_once(value_bytes * self.network.values_a_token)
        batches = [Batch(*way, feeds) for way, numbers in waiting.items() for feeds in _batches(list(numbers), most)]
        batches.sort(key=lambda batch: len(batch.feeds[0].ids))  # so that edits of one input meet in a sweep
        runs = [(batch.tokens, functools.partial(self.forward, batch, device)) for batch in batches]
        for batch, found in zip(batches, self.in_sweeps(runs, most, "tokens")):
            for feed, states in zip(batch.feeds, found):
                if keep and states.nbytes <= self.cached_states.maxsize:
                    self.cached_states[batch.part, feed, batch.precision, device] = states
                yield from ((number, feed, states) for number in waiting[batch.part, batch.precision][feed])

    def _make_room_for(self, feeds: set[Feed]) -> None:
        """For their states in a few precisions, so that an edit behind the network never runs long sequences again."""
        width = self.network.model.get_input_embeddings().weight.shape[-1]
        needed = 16 * width * sum(len(feed.ids) for feed in feeds)
        if needed > (earlier := self.cached_states).maxsize:
            self.cached_states = _state_cache(max(earlier.maxsize, min(needed, memory_limit() // 8)))
            self.cached_states.update(earlier)

    def in_sweeps(self, runs: Sequence[tuple[int, Callable[[], T]]], most: int, what: str) -> Iterator[T]:
        """The result of each run, which has a size. Those of one sweep add up to at `most` that."""
        sizes, first = np.array([0, *(size for size, _ in runs)]).cumsum(), 0

        def reached(block: int) -> None:
            share = max(block, 0) / max(len(self.network.blocks), 1)
            report_progress(int(sizes[first] + share * (sizes[end] - sizes[first])), int(sizes[-1]), what)

        has_released = False
        while first < len(runs):
            end = max(first + 1, int(sizes.searchsorted(sizes[first] + most, "right")) - 1)
            try:
                found = sweep([run for _, run in runs[first:end]], reached)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or (has_released and end == first + 1):
                    raise
                found = None
            if found is None:  # out here, where the error no longer holds the passes' tensors
                self.release(is_short=True)
                has_released, most = True, (sizes[end] - sizes[first]) // 2
                continue
            yield from found
            first = end

    def forward(self, batch: Batch, device: str) -> list[torch.Tensor]:
        """Empty if this architecture does not take the edit, which is then reported as not run."""
        part, precision, feeds = batch
        if precision.endswith(TIES):
            return with_ties_flipped(
                lambda each: self.forward(batch._replace(precision=each), device), precision.removesuffix(TIES)
            )
        if precision.endswith(EAGER):
            with EagerAttention():
                return self.forward(batch._replace(precision=precision.removesuffix(EAGER)), device)
        with unless_unfit(part != Recipe() or precision == NEAR_EXACT or any(feed.moves_positions for feed in feeds)):
            if part.prefix:
                return list(in_two_steps(self.network, part, feeds, precision, device).cpu())
            with wired(self.network, part, precision, device) as forward:
                return [states.to("cpu", copy=True) for states in forward(feeds)]
        return []

    def vectors(self, jobs: list[Job], precision: str, device: str, keep_states: bool) -> list[torch.Tensor | None]:
        pooled: dict[Recipe, dict[int, torch.Tensor]] = defaultdict(dict)
        for number, feed, states in self.states(jobs, precision, device, keep_states):
            pooled[jobs[number][0]][number] = self.pooled(jobs[number][0], feed, states).clone()
        vectors: dict[int, torch.Tensor] = {}
        for recipe, own in pooled.items():
            with unless_unfit(bool(recipe.config)):  # a head may fail on a config that the body ran with
                vectors.update(zip(own, self.finishing(recipe, torch.stack(list(own.values())))))
        return [vectors.get(number) for number in range(len(jobs))]

    def pooled(self, recipe: Recipe, feed: Feed, states: Any) -> torch.Tensor:
        if self.network.source.classifies:  # it has pooled, and these are its logits
            return states[0]
        states = states if recipe.pads_pooled else states[slice(*feed.real)]
        if recipe.pooling == ("pooler_output",):
            weight, bias = (self.network.stored[f"pooler.dense.{name}"].to(states) for name in ("weight", "bias"))
            return torch.tanh(weight @ states[0] + bias)
        front, behind = recipe.unpooled
        return pool(states[: len(states) - behind], recipe.pooling, front + self.tokenizing.unpooled_prompt(recipe))


def _state_cache(size: float) -> LRUCache:
    return LRUCache(size, getsizeof=lambda states: states.nbytes)


def _batches(feeds: list[Feed], most_tokens: int) -> Iterator[list[Feed]]:
    by_length = defaultdict(list)
    for feed in feeds:
        by_length[len(feed.ids), feed.moves_positions].append(feed)
    for (length, _), group in by_length.items():
        size = max(1, most_tokens // length)
        yield from (group[start : start + size] for start in range(0, len(group), size))
