"""The requests of a run, made one at a time. Known inputs, which the idle server has answered, are mixed in."""

from __future__ import annotations

import itertools
import json
import math
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import orjson

from numdrift.inputs.scores import rerank_fields
from numdrift.load.plan import LoadPlan
from numdrift.protocol.capture import TOP
from numdrift.records.errors import InputError
from numdrift.records.files import user_path
from numdrift.records.public_names import marked_setting
from numdrift.records.sentences import Sentence, say

MOST_WORDS = 8000
# One token each in the usual vocabularies.
PLAIN_WORDS = (
    "the of and to in is was for on that with as by at from it an be this are or his her not but all one two new time"
    " year day way man world life hand part place case week point work water house night road city light"
)
KNOWN_TEXTS = 24  # to embed or rank
KNOWN_PROMPTS = 6
KNOWN_TOKENS = 24  # of a known prompt's answer are compared
QUERY = "Which of these texts is about the weather?"
STREAM = 2**16  # random words, of which a synthetic text is a slice


@dataclass(frozen=True)
class Vocabulary:
    words: list[str]  # each is one token after a space
    lead: str = ""  # goes before the first word, to make that one token too
    special: int = 0  # tokens that the tokenizer adds
    exact: bool = False


def _find(model: str, name: str) -> Path | None:
    folder = user_path(model)
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    try:
        cached = try_to_load_from_cache(model, name)
        return Path(cached if isinstance(cached, str) else hf_hub_download(model, name, etag_timeout=5))
    except Exception:  # a served name need not be on the Hub, and the Hub may be unreachable
        return None


def read_vocabulary(model: str) -> Vocabulary:
    if file := _find(model, "tokenizer.json"):
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:  # the library raises no narrower type
            raise InputError(f"The tokenizer.json of {model} cannot be read ({error}). Download it again.") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()

        def length(text: str) -> int:
            return len(tokenizer.encode(text, add_special_tokens=False).ids)

        spelt = (tokenizer.id_to_token(token) or "" for token in range(min(tokenizer.get_vocab_size(), 4 * MOST_WORDS)))
        found = dict.fromkeys(match[1] for text in spelt if (match := re.fullmatch("[Ġ▁]?([a-z]{3,})", text)))
        lead = "" if length(" the") > 1 else " "
        words = [word for word in list(found)[:MOST_WORDS] if length(f"{lead}{word} {word}") == 2]
        if words:
            return Vocabulary(words, lead, tokenizer.num_special_tokens_to_add(False), exact=True)
    return Vocabulary(PLAIN_WORDS.split())


def in_chat_template(model: str, texts: list[str]) -> list[str] | None:
    """Each text as a user's turn; None if the model has no template."""
    from datetime import datetime

    import jinja2
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    config_file, template_file = (_find(model, name) for name in ("tokenizer_config.json", "chat_template.jinja"))
    try:
        config: dict[str, Any] = json.loads(config_file.read_bytes()) if config_file else {}
        source = template_file.read_text("utf-8") if template_file else config.get("chat_template")
        if not isinstance(source, str):
            return None
        engine = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        names = {k: v["content"] if isinstance(v, dict) else v for k, v in config.items() if k.endswith("_token")}
        template = engine.from_string(source, {**names, "strftime_now": datetime.now().strftime})
        return [template.render(messages=[{"role": "user", "content": t}], add_generation_prompt=True) for t in texts]
    except (ValueError, jinja2.TemplateError) as error:
        raise InputError(
            f"The chat template of {model} cannot be applied ({error}). Add --skip-chat-template."
        ) from None


class Request(NamedTuple):
    texts: list[str]
    output_tokens: int
    query: int = 0  # which of the plan's queries; the idle server has answered for the first


class Workload:
    def __init__(self, plan: LoadPlan) -> None:
        self.plan = plan
        self.notes: list[Sentence] = []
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
        # The known inputs are pinned to slots spread over the run. A slot is the place of one text in it.
        most = KNOWN_PROMPTS if plan.generates else KNOWN_TEXTS
        slots = np.unique(np.linspace(0, min(total, len(self.texts) or total) - 1, min(most, total)).astype(int))
        self._pinned = {int(slot): self._fresh(int(slot)) for slot in slots}
        self.known = list(dict.fromkeys(self._pinned.values()))
        self._known_by_length: dict[int, list[str]] = {}
        if self.lengths is not None:
            for slot, text in self._pinned.items():
                self._known_by_length.setdefault(self.lengths[slot], []).append(text)

    def _prepare_synthetic(self, total: int) -> None:
        plan = self.plan
        self.vocabulary = read_vocabulary(plan.tokenizer or plan.model)
        if not self.vocabulary.exact:
            self.notes.append(
                say(
                    "No tokenizer.json was found for {}, so input lengths are in words. Name one with --tokenizer.",
                    marked_setting("tokenizer", plan.tokenizer or plan.model),
                )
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
        check_every = 10 if plan.generates else 4  # so often, a request is made of known inputs
        queries = itertools.cycle(reversed(range(len(plan.queries) or 1)))
        for number, output_tokens in enumerate(self.output_lengths.tolist()):
            is_check = number % check_every == 0
            slots = range(number * plan.batch_size, (number + 1) * plan.batch_size)
            if self.texts and not plan.generates:
                texts = self._drawn_from(self.known if is_check else self.texts)
            elif is_check:
                texts = [self._pinned.get(slot) or self._known_like(slot, number // check_every) for slot in slots]
            else:
                texts = [self._pinned.get(slot) or self._fresh(slot) for slot in slots]
            yield Request(texts, output_tokens, 0 if is_check else next(queries))

    def _drawn_from(self, pool: list[str]) -> list[str]:
        """A batch, without repeats if the pool is large enough."""
        if len(pool) >= self.plan.batch_size:
            return self.random.sample(pool, k=self.plan.batch_size)
        return self.random.choices(pool, k=self.plan.batch_size)

    def _known_like(self, slot: int, turn: int) -> str:
        """A known input replaces only a synthetic one of the same length, so the token counts stay as requested."""
        if self.lengths is not None and (alike := self._known_by_length.get(self.lengths[slot])):
            return alike[(slot + turn) % len(alike)]
        return self._fresh(slot)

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
