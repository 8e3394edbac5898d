"""The client of a server that generates, through OpenAI's completions and chat completions."""

from __future__ import annotations

import contextlib
import re
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from numdrift.engines.connection import Connection, Declined
from numdrift.engines.reference import Reference
from numdrift.engines.replies import MALFORMED, TokenLogprobs, parse_generated, parse_prompt_logprobs, parse_usage
from numdrift.protocol.capture import GREEDY, SERVER_FLOOR, TOP, Answer, Continuation
from numdrift.protocol.inputs import Input
from numdrift.records.errors import EngineError
from numdrift.records.sentences import said_by, say

ONLY_TEXT_PROMPTS = "CompletionRequest.prompt of type string"  # the words with which Ollama refuses token ids
WITH_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
CERTAIN = 100  # a logit bias, and the largest that OpenAI allows
POLL_SECONDS = 0.05
# Of vLLM's /metrics, by the name under which a continuation has `seen` it
COUNTERS = {
    "cached": "vllm:prefix_cache_hits_total",
    "drafted": "vllm:spec_decode_num_draft_tokens_total",
    "accepted": "vllm:spec_decode_num_accepted_tokens_total",
}
RUNNING = "vllm:num_requests_running"

Generated = tuple[list[TokenLogprobs], bool, dict[str, int]]  # whether those are all its tokens, and what was seen


class NoTokenIds(EngineError):
    """The server takes no token ids as a prompt. It may still answer conversations."""


class ServerGenerator:
    """A server takes one prompt per request, so a batch is sent as concurrent requests.

    vLLM shares a cached prefix only among requests with the same `cache_salt`, so a new one stands for an empty cache.
    """

    def __init__(self, connection: Connection, reference: Reference, environment: dict[str, str]) -> None:
        self.connection, self.reference, self.environment = connection, reference, environment
        self.salt = ""

    def describe(self) -> dict[str, Any]:
        settings = {name: self.connection.options.get(name) for name in ("dtype", "served_model")}
        with contextlib.suppress(EngineError, *MALFORMED):
            settings |= self.told_settings()
        return {"settings": settings, "environment": self.environment}

    # What the server tells of itself

    def told_settings(self) -> dict[str, Any]:
        if not (metrics := self._metrics()):
            return {}
        cache = dict(re.findall(r'(\w+)="([^"]*)"', "".join(re.findall(r"(?m)^vllm:cache_config_info.*", metrics))))
        told = {"server": "vllm", "speculative": COUNTERS["drafted"] in metrics}
        if cache:
            told |= {"block_size": int(cache["block_size"])}
            told |= {"enable_prefix_caching": cache["enable_prefix_caching"] != "False"}
        return told | {"max_length": self.connection.get("models")["data"][0].get("max_model_len")}

    def _metrics(self) -> str:
        if not self.environment.get("server_software", "").startswith("vLLM"):
            return ""
        with contextlib.suppress(EngineError):
            return self.connection.get_text("/metrics")
        return ""

    def _counters(self) -> dict[str, int]:
        metrics = self._metrics()
        return {name: total for name, own in COUNTERS.items() if (total := _total(metrics, own)) is not None}

    def running(self) -> int | None:
        """How many requests it is computing now."""
        return _total(self._metrics(), RUNNING)

    @contextlib.contextmanager
    def _watching(self, seen: dict[str, int], is_batch: bool) -> Iterator[None]:
        before, done = self._counters(), threading.Event()

        def poll() -> None:
            with contextlib.suppress(EngineError, *MALFORMED):
                while is_batch and seen.get("together", 0) < 2 and (running := self.running()) is not None:
                    seen["together"] = max(seen.get("together", 0), running)
                    if done.wait(POLL_SECONDS):
                        return

        with ThreadPoolExecutor(1) as watcher:
            watcher.submit(poll)
            try:
                yield
            finally:
                done.set()
        seen |= {name: total - before.get(name, 0) for name, total in self._counters().items()}

    # Requests

    def _ask(self, endpoint: str, request: dict[str, Any], read: Callable[[Any], Any]) -> Any:
        reply = self.connection.post(endpoint, request)
        try:
            return read(reply)
        except MALFORMED as error:
            reason = self.connection.scrubbed(f"{type(error).__name__}: {error}")
            raise EngineError(
                say("the server's reply lacks what was asked for ({}). It must return logprobs.", reason)
            ) from None

    def _at_once(self, ask: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        with ThreadPoolExecutor(self.connection.options["batch_size"]) as threads:
            return list(threads.map(ask, items))

    def caching(self, keep_caches: bool) -> dict[str, Any]:
        """The fields of a request that may use what the last one cached, or nothing."""
        salt = self.salt if keep_caches and self.salt else uuid.uuid4().hex
        self.salt = salt
        return {"cache_salt": salt}

    def sampling(self, settings: dict[str, float]) -> dict[str, Any]:
        """Older vLLM servers refuse a top-k of 0."""
        return {**settings, "top_k": -1} if settings.get("top_k") == 0 else settings

    # From a text or a conversation

    def answer(self, prompts: list[Input], tokens: int = 1) -> list[Answer]:
        return self._at_once(lambda prompt: self._answer(prompt, tokens), prompts)

    def _answer(self, prompt: Input, tokens: int) -> Answer:
        try:
            reply = self._prompted(prompt, tokens if prompt.is_conversation else 1)
        except Declined as error:
            return Answer(refusal=error.said)
        except EngineError as error:
            if error.status != 500:  # with which llama.cpp says that a template has failed
                raise
            return Answer(refusal=said_by(error))
        ids = self.ids_in(prompt, reply)
        return Answer(ids, self.written_in(reply) if prompt.is_conversation else None)

    def _prompted(self, prompt: Input, tokens: int, **more: Any) -> Any:
        request = {"max_tokens": tokens, **WITH_IDS, **self.sampling(GREEDY), **self.caching(False), **more}
        if not prompt.is_conversation:
            return self.connection.post("completions", {**request, "prompt": prompt.text, "logprobs": 1})
        request |= {**chat_fields(prompt), "logprobs": True, "top_logprobs": TOP}
        try:
            return self.connection.post("chat/completions", request)
        except Declined:
            if "tools" not in request:
                raise
        # Without a parser for tool calls, vLLM takes tools only if none may be called. The prompt is the same.
        return self.connection.post("chat/completions", {**request, "tool_choice": "none"})

    def ids_in(self, prompt: Input, reply: Any) -> list[int] | int | None:
        """Those that the model got, or only their number."""
        with contextlib.suppress(*MALFORMED):
            if ids := reply.get("prompt_token_ids") or reply["choices"][0].get("prompt_token_ids"):
                return [int(token) for token in ids]
        length = parse_usage(reply.get("usage") if isinstance(reply, dict) else None).prompt
        with contextlib.suppress(EngineError, *MALFORMED):
            # Another endpoint need not make the ids that this request got.
            if self._tokenizes and len(ids := self.tokenized(prompt)) == (length or len(ids)):
                return [int(token) for token in ids]
        return length

    @cached_property
    def _tokenizes(self) -> bool:
        with contextlib.suppress(EngineError, *MALFORMED):
            return bool(self.tokenized(Input.of_text("a")))
        return False

    def tokenized(self, prompt: Input) -> list[int]:
        request = chat_fields(prompt) if prompt.is_conversation else {"prompt": prompt.text}
        return self.connection.post("/tokenize", request)["tokens"]

    def written_in(self, reply: Any) -> Continuation | None:
        """None if the reply has no logprobs."""
        with contextlib.suppress(*MALFORMED):
            generated, _ = parse_generated(reply)
            row = Continuation([], [], [])
            self._extend(row, generated)
            return row
        return None

    def stops_at(self, prompt: Input, token: int) -> bool | None:
        try:
            reply = self._prompted(prompt, 2, logit_bias={str(token): CERTAIN})
        except EngineError:
            return None
        written = self.written_in(reply)
        if written is None or written.tokens[:1] not in ([], [token]):
            return None
        if (parse_usage(reply.get("usage")).completion or 0) > 1:
            return False if written.tokens else None
        return reply["choices"][0].get("finish_reason") == "stop" or None

    # From token ids

    @cached_property
    def _ids_by_text(self) -> dict[str, int]:
        texts = self.reference.cached("token_texts").body["texts"]
        uses = Counter(texts)
        return {text: token for token, text in enumerate(texts) if uses[text] == 1}

    def _id(self, token: str | int) -> int | None:
        if isinstance(token, int) or token.startswith("token_id:"):
            return int(str(token).removeprefix("token_id:"))
        return self._ids_by_text.get(token)

    def generate(
        self, prompts: list[list[int]], tokens: int, settings: dict[str, float], keep_caches: bool = False
    ) -> list[Continuation]:
        requests = [(prompt, self.sampling(settings) | self.caching(keep_caches)) for prompt in prompts]
        seen: dict[str, int] = {}
        with self._watching(seen, len(prompts) > 1):
            rows = self._at_once(lambda request: self._continuation(request[0], tokens, request[1]), requests)
        if any("cached" in row.seen for row in rows):
            seen.pop("cached", None)
        rows[0].seen |= seen
        return rows

    def _continuation(self, prompt: list[int], tokens: int, fields: dict[str, Any]) -> Continuation:
        """Shorter than `tokens` only where the server does not tell which token it wrote.

        With `ignore_eos` vLLM writes on past an end token, but llama.cpp forbids that token. So the text may end, and
        is then sent again as a prompt.
        """
        row, has_stopped = Continuation([], [], []), False
        while len(row.tokens) < tokens:
            generated, is_whole, seen = self.completion(prompt + row.tokens, tokens - len(row.tokens), fields)
            if has_stopped and generated:  # so it was not for an end token that the reply leaves out
                row.seen["ended_at"] = row.tokens[-1]
            has_stopped, row.seen = bool(seen.pop("stopped")), seen | row.seen
            if not (self._extend(row, generated) and generated and is_whole):
                break
        return row

    def completion(self, prompt: list[int], tokens: int, fields: dict[str, Any]) -> Generated:
        def read(reply: Any) -> Generated:
            cached = ((reply.get("usage") or {}).get("prompt_tokens_details") or {}).get("cached_tokens")
            seen = {"stopped": int(reply["choices"][0].get("finish_reason") == "stop")}
            return *parse_generated(reply), seen if cached is None else seen | {"cached": int(cached)}

        request = {"prompt": prompt, "max_tokens": tokens, "logprobs": TOP, "ignore_eos": False, **WITH_IDS, **fields}
        try:
            return self._ask("completions", request, read)
        except Declined as error:
            if ONLY_TEXT_PROMPTS not in error.said:
                raise
            raise NoTokenIds(
                say(
                    "Ollama's completions take no token ids. Set `-p chat true` to judge its chat endpoint alone, or"
                    " serve the same GGUF file with llama.cpp's `llama-server`."
                )
            ) from None
        except EngineError as error:
            raise NoTokenIds(*error.args) if error.status == 404 else error from None

    def _extend(self, row: Continuation, generated: list[TokenLogprobs]) -> bool:
        """False where several tokens have the text that the server names, so that what follows cannot be replayed."""
        for name, logprob, top in generated:
            if (token := self._id(name)) is None:
                return False
            row.tokens.append(token)
            row.logprobs.append(logprob)
            row.top.append(self._known(top))
        return True

    def _known(self, top: dict[str | int, float]) -> list[tuple[int, float]]:
        """The alternatives whose ids are certain, most likely first."""
        named = [(self._id(name), value) for name, value in top.items() if not _may_be_bytes(name)]
        known = [(token, value) for token, value in named if token is not None and value > SERVER_FLOOR]
        return sorted(known, key=lambda entry: -entry[1])[:TOP]

    def score(self, sequences: list[list[int]]) -> list[list[float]]:
        def scored(ids: list[int]) -> list[float]:
            request = {"prompt": ids, "max_tokens": 1, "echo": True, "logprobs": 1, "temperature": 0}
            return self._ask("completions", request, lambda reply: parse_prompt_logprobs(reply["choices"][0], len(ids)))

        return [scored(sequences[0]), *self._at_once(scored, sequences[1:])]  # many servers cannot

    def abort(self, prompt: list[int], tokens: int) -> bool:
        request = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True, "temperature": 0}
        with contextlib.suppress(EngineError):
            start = self.connection.hang_up_on("completions", request | self.caching(False))
            return b'"text"' in start and not re.search(rb'\[DONE]|"finish_reason": ?"', start)
        return False


def chat_fields(conversation: Input) -> dict[str, Any]:
    request = conversation.request
    return request | {"add_generation_prompt": False} if request.get("continue_final_message") else request


def _total(metrics: str, name: str) -> int | None:
    values = re.findall(rf"(?m)^{name}(?:{{.*}})? (\S+)$", metrics)
    return round(sum(map(float, values))) if values else None


def _may_be_bytes(name: str | int) -> bool:
    """SGLang spells a token that is part of a character in Latin-1, which reads as another token's text."""
    return isinstance(name, str) and not name.isascii() and max(name) <= "\xff"
