"""Engines as generators: `vllm` and `hf` in a worker, `openai` through its completions endpoints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from numdrift.engines.connection import Connection, Declined
from numdrift.engines.local import LocalEngine
from numdrift.engines.reference import Reference
from numdrift.engines.replies import MALFORMED, parse_generated, parse_prompt_logprobs
from numdrift.engines.server_software import server_environment
from numdrift.protocol.generation import SERVER_FLOOR, TOP, Continuation
from numdrift.protocol.inputs import Input
from numdrift.records.errors import EngineError
from numdrift.records.spec import EngineSpec

# The words with which Ollama refuses a prompt of token ids
ONLY_TEXT_PROMPTS = "CompletionRequest.prompt of type string"


class LocalGenerator:
    def __init__(self, engine: LocalEngine, seed: int, processed: bool, plant: bool) -> None:
        self.engine, self.extras = engine, {"seed": seed, "processed": processed, "plant": plant}
        engine.load["job"]["generator"] = True

    def describe(self) -> dict[str, Any]:
        return self.engine.call("describe_generator").body

    def tokenize(self, texts: list[Input], chat: bool) -> list[list[int] | int]:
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
        return {"settings": settings, "environment": server_environment(self.connection)}

    def _ask(self, endpoint: str, request: dict[str, Any], read: Callable[[Any], Any]) -> Any:
        try:
            reply = self.connection.post(endpoint, request)
        except Declined as error:
            if ONLY_TEXT_PROMPTS not in error.said:
                raise
            raise EngineError(
                "Ollama's completions take no token ids, so its logprobs cannot be compared. Serve the same GGUF file"
                " with llama.cpp's `llama-server`."
            ) from None
        try:
            return read(reply)
        except MALFORMED as error:
            reason = self.connection.scrubbed(f"{type(error).__name__}: {error}")
            raise EngineError(
                f"the server's reply lacks what was asked for ({reason}). It must return logprobs."
            ) from None

    def _at_once(self, ask: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        with ThreadPoolExecutor(self.connection.options["batch_size"]) as threads:
            return list(threads.map(ask, items))

    def tokenize(self, texts: list[Input], chat: bool) -> list[list[int] | int]:
        """For each text its token ids, or only their number if the server does not return ids."""

        def read(reply: Any) -> list[int] | int:
            ids = reply.get("prompt_token_ids") or reply["choices"][0].get("prompt_token_ids")
            return [int(token) for token in ids] if ids else int(reply["usage"]["prompt_tokens"])

        prompts = [
            {"messages": [{"role": "user", "content": text.text}]} if chat else {"prompt": text.text} for text in texts
        ]
        requests = [{**prompt, "max_tokens": 1, "return_token_ids": True} for prompt in prompts]
        endpoint = "chat/completions" if chat else "completions"
        return self._at_once(lambda request: self._ask(endpoint, request, read), requests)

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
        return self._at_once(lambda prompt: self._continuation(prompt, tokens, settings), prompts)

    def _continuation(self, prompt: list[int], tokens: int, settings: dict[str, float]) -> Continuation:
        """Shorter than `tokens` only where the server does not tell which token it wrote.

        With `ignore_eos` vLLM writes on past an end token, but llama.cpp forbids that token. So the text may end, and
        is then sent again as a prompt.
        """
        asked = {"logprobs": TOP, "ignore_eos": False, "return_token_ids": True, "return_tokens_as_token_ids": True}
        row = Continuation([], [], [])
        while len(row.tokens) < tokens:
            request = {"prompt": prompt + row.tokens, "max_tokens": tokens - len(row.tokens), **asked, **settings}
            generated, is_whole = self._ask("completions", request, parse_generated)
            for name, logprob, top in generated:
                if (token := self._id(name)) is None:
                    return row  # several tokens have this text, so what follows cannot be replayed
                row.tokens.append(token)
                row.logprobs.append(logprob)
                row.top.append(self._known(top))
            if not (generated and is_whole):
                break
        return row

    def _known(self, top: dict[str | int, float]) -> list[tuple[int, float]]:
        """The alternatives whose ids are certain, most likely first."""
        named = [(self._id(name), value) for name, value in top.items() if not _may_be_bytes(name)]
        known = [(token, value) for token, value in named if token is not None and value > SERVER_FLOOR]
        return sorted(known, key=lambda entry: -entry[1])[:TOP]

    def score(self, sequences: list[list[int]]) -> list[list[float]]:
        def scored(ids: list[int]) -> list[float]:
            request = {"prompt": ids, "max_tokens": 1, "echo": True, "logprobs": 1, "temperature": 0}
            return self._ask("completions", request, lambda reply: parse_prompt_logprobs(reply["choices"][0], len(ids)))

        return self._at_once(scored, sequences)


def _may_be_bytes(name: str | int) -> bool:
    """SGLang spells a token that is part of a character in Latin-1, which reads as another token's text."""
    return isinstance(name, str) and not name.isascii() and max(name) <= "\xff"
