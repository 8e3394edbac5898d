"""The requests of a run, made one at a time. Known inputs, which the idle server has answered, are mixed in."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import orjson

from numdrift.inputs.scores import rerank_fields
from numdrift.load.plan import LoadPlan
from numdrift.load.vocabulary import in_chat_template, read_vocabulary
from numdrift.protocol.generation import TOP

KNOWN_TEXTS, KNOWN_PROMPTS = 24, 6
KNOWN_TOKENS = 24  # of a known prompt's answer are compared
QUERY = "Which of these texts is about the weather?"
STREAM = 2**16  # random words, of which a synthetic text is a slice


class Request(NamedTuple):
    texts: list[str]
    output_tokens: int
    query: int = 0  # which of the plan's queries; the idle server has answered for the first


class Workload:
    def __init__(self, plan: LoadPlan) -> None:
        self.plan, self.notes = plan, list[str]()
        self.random = random.Random(plan.seed)
        self.texts = list(plan.texts)
        total = plan.requests * plan.batch_size
        self.output_lengths = np.full(plan.requests, plan.output_tokens)
        self.lengths: np.ndarray | None = None
        if self.texts:
            self.random.shuffle(self.texts)
            if plan.chat_template:
                self.texts = in_chat_template(plan.tokenizer or plan.model, self.texts) or self.texts
        else:
            self._prepare_synthetic(total)
        most = KNOWN_PROMPTS if plan.generates else KNOWN_TEXTS
        slots = np.unique(np.linspace(0, min(total, len(self.texts) or total) - 1, min(most, total)).astype(int))
        self._pinned = {int(slot): self._fresh(int(slot)) for slot in slots}
        self.known = list(dict.fromkeys(self._pinned.values()))

    def _prepare_synthetic(self, total: int) -> None:
        plan = self.plan
        self.vocabulary = read_vocabulary(plan.tokenizer or plan.model)
        if not self.vocabulary.exact:
            self.notes.append(
                f"No tokenizer.json was found for {plan.tokenizer or plan.model}, so input lengths are in words. Name"
                " one with --tokenizer."
            )
        # Lengths are drawn as vLLM's benchmark draws them, so that one seed gives both the same token counts.
        numbers = np.random.default_rng(plan.seed)

        def around(mean: int, size: int) -> np.ndarray:
            low, high = math.floor(mean * (1 - plan.range_ratio)), math.ceil(mean * (1 + plan.range_ratio))
            return numbers.integers(max(low, 1), max(high, 1) + 1, size)

        lengths = around(plan.input_tokens - self.vocabulary.special, total)
        self.output_lengths = around(plan.output_tokens, plan.requests)
        self.lengths = np.maximum(lengths + np.rint(numbers.normal(0, plan.input_stddev, total)).astype(int), 1)
        self.words = self.random.choices(self.vocabulary.words, k=STREAM + int(self.lengths.max()))

    def _fresh(self, slot: int) -> str:
        if self.lengths is None:
            return self.texts[slot % len(self.texts)]
        start = self.random.randrange(STREAM)
        first = self.vocabulary.lead + self.random.choice(self.words)  # so that no two share a cached prefix
        return " ".join([first, *self.words[start : start + self.lengths[slot] - 1]])

    def requests(self) -> Iterator[Request]:
        plan = self.plan
        every = 10 if plan.generates else 4
        queries = itertools.cycle(reversed(range(len(plan.queries) or 1)))
        by_length: dict[int, list[str]] = {}
        for slot, text in self._pinned.items() if self.lengths is not None else ():
            by_length.setdefault(self.lengths[slot], []).append(text)  # type: ignore[index]
        for number, output_tokens in enumerate(self.output_lengths.tolist()):
            slots = range(number * plan.batch_size, (number + 1) * plan.batch_size)
            if self.texts and not plan.generates:
                pool = self.known if number % every == 0 else self.texts
                distinct = len(pool) >= plan.batch_size
                texts = (self.random.sample if distinct else self.random.choices)(pool, k=plan.batch_size)
            else:
                texts = []
                for slot in slots:
                    # A known input replaces only one of the same length, so the token counts stay as requested.
                    alike = (
                        by_length.get(self.lengths[slot]) if self.lengths is not None and number % every == 0 else None
                    )
                    texts.append(
                        self._pinned.get(slot)
                        or (alike[(slot + number // every) % len(alike)] if alike else self._fresh(slot))
                    )
            yield Request(texts, output_tokens, next(queries) if number % every else 0)

    def warm_up(self) -> Request:
        """Of the real shape, and where possible of texts that the run will not send."""
        return Request([self._fresh(slot) for slot in range(self.plan.batch_size)], int(self.output_lengths[0]))


def query_of(plan: LoadPlan, number: int = 0) -> str:
    return plan.queries[number] if plan.queries else QUERY


def payload(plan: LoadPlan, request: Request, further: dict[str, Any]) -> bytes:
    body: dict[str, Any] = {"model": plan.model}
    query = query_of(plan, request.query)
    if plan.endpoint == "embeddings":
        body["input"] = request.texts
    elif plan.ranks and urlsplit(plan.url).path.endswith("/ranking"):  # NVIDIA's NIM, and GenAI-Perf's default
        body |= {"query": {"text": query}, "passages": [{"text": text} for text in request.texts]}
    elif plan.ranks:
        body |= rerank_fields(query, request.texts)
    elif plan.endpoint == "chat":
        body |= {"messages": [{"role": "user", "content": request.texts[0]}], "max_tokens": request.output_tokens}
    else:
        body |= {"prompt": request.texts[0], "max_tokens": request.output_tokens}
    if plan.generates:
        body |= {"stream": True, "stream_options": {"include_usage": True}} if plan.stream else {"stream": False}
    return orjson.dumps({**body, **plan.extra, **further})


def logprob_fields(plan: LoadPlan, top: int = TOP) -> dict[str, Any]:
    return {"logprobs": True, "top_logprobs": top} if plan.endpoint == "chat" else {"logprobs": top}
