"""Engines as generators: `vllm` and `hf` in a worker, `openai` through its completions endpoints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from numdrift.engines.connection import Connection
from numdrift.engines.local import LocalEngine
from numdrift.engines.reference import Reference
from numdrift.engines.replies import MALFORMED, TokenLogprobs, parse_logprobs, parse_prompt_logprobs
from numdrift.protocol.generation import SERVER_FLOOR, TOP, Continuation
from numdrift.records.errors import EngineError
from numdrift.records.spec import EngineSpec


class LocalGenerator:
    def __init__(self, engine: LocalEngine, seed: int, processed: bool, plant: bool) -> None:
        self.engine, self.extras = engine, {"seed": seed, "processed": processed, "plant": plant}
        engine.load["job"]["generator"] = True

    def describe(self) -> dict[str, Any]:
        return self.engine.call("describe_generator").body

    def tokenize(self, texts: list[str], chat: bool) -> list[list[int] | int]:
        return self.engine.call("tokenize", texts=texts, chat=chat).body["rows"]

    def generate(
        self, prompts: list[list[int]], tokens: int, settings: dict[str, float], keep_caches: bool = False
    ) -> list[Continuation]:
        request = {"prompts": prompts, "tokens": tokens, "settings": settings, "keep_caches": keep_caches}
        reply = self.engine.call("generate", **request, **self.extras)
        return [Continuation(**row) for row in reply.body["rows"]]

    def trace(self, family: str, prompt: list[int], tokens: int, folder: str) -> list[int]:
        """Records one greedy text in `folder`. Returns the tokens that ran; none if the recording is not whole."""
        return self.engine.call("trace_generation", family=family, prompt=prompt, tokens=tokens, folder=folder).body[
            "ids"
        ]

    def score(self, sequences: list[list[int]]) -> list[list[float]]:
        return self.engine.call("score", sequences=sequences).body["rows"]


class ServerGenerator:
    """A server takes one prompt per request, so a batch is sent as concurrent requests."""

    def __init__(self, spec: EngineSpec, model: str, reference: Reference) -> None:
        self.spec, self.reference, self.connection = spec, reference, Connection(spec, model)

    def describe(self) -> dict[str, Any]:
        settings = {name: self.connection.options.get(name) for name in ("dtype", "served_model")}
        return {"settings": settings, "environment": {}}

    def _ask_all(self, endpoint: str, requests: list[dict[str, Any]], read: Callable[[Any, Any], Any]) -> list[Any]:
        def ask(request: dict[str, Any]) -> Any:
            reply = self.connection.post(endpoint, request)
            try:
                return read(request, reply)
            except MALFORMED as error:
                reason = self.connection.scrubbed(f"{type(error).__name__}: {error}")
                raise EngineError(
                    f"the server's reply lacks what was asked for ({reason}). It must return logprobs."
                ) from None

        with ThreadPoolExecutor(self.connection.options["batch_size"]) as threads:
            return list(threads.map(ask, requests))

    def tokenize(self, texts: list[str], chat: bool) -> list[list[int] | int]:
        """For each text its token ids, or only their number if the server does not return ids."""

        def read(_: Any, reply: Any) -> list[int] | int:
            ids = reply.get("prompt_token_ids") or reply["choices"][0].get("prompt_token_ids")
            return [int(token) for token in ids] if ids else int(reply["usage"]["prompt_tokens"])

        prompts = [{"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text} for text in texts]
        requests = [{**prompt, "max_tokens": 1, "return_token_ids": True} for prompt in prompts]
        return self._ask_all("chat/completions" if chat else "completions", requests, read)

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
        self, prompts: list[list[int]], tokens: int, settings: dict[str, float], keep_caches: bool = True
    ) -> list[Continuation]:
        if settings.get("top_k") == 0:
            settings = {**settings, "top_k": -1}  # older vLLM servers refuse 0
        common = {"max_tokens": tokens, "logprobs": TOP, "ignore_eos": True, "return_tokens_as_token_ids": True}
        requests = [{"prompt": ids, **common, **settings} for ids in prompts]
        replies = self._ask_all("completions", requests, lambda _, reply: parse_logprobs(reply["choices"][0], True))
        rows = [self._continuation(generated) for generated in replies]
        if not any(row.tokens for row in rows):
            raise EngineError("the server returned no token of this model's vocabulary. Check `model` and `url`.")
        return rows

    def _continuation(self, generated: list[TokenLogprobs]) -> Continuation:
        row = Continuation([], [], [])
        for name, logprob, top in generated:
            if (token := self._id(name)) is None:
                break  # several tokens have this text, so what follows cannot be replayed
            alternatives = [(self._id(other), value) for other, value in top.items() if value > SERVER_FLOOR]
            known = [(other, value) for other, value in alternatives if other is not None]
            row.tokens.append(token)
            row.logprobs.append(logprob)
            row.top.append(sorted(known, key=lambda entry: -entry[1])[:TOP])
        return row

    def score(self, sequences: list[list[int]]) -> list[list[float]]:
        def read(request: Any, reply: Any) -> list[float]:
            return parse_prompt_logprobs(reply["choices"][0], len(request["prompt"]))

        common = {"max_tokens": 1, "echo": True, "logprobs": 1, "temperature": 0}
        return self._ask_all("completions", [{"prompt": ids, **common} for ids in sequences], read)
