"""Engines as generators: `vllm` and `hf` in a worker, `openai` through its completions endpoints."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from numdrift.engines.connection import Connection
from numdrift.engines.local import LocalEngine
from numdrift.engines.reference import Reference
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

    def generate(self, prompts: list[list[int]], tokens: int, settings: dict[str, float]) -> list[Continuation]:
        reply = self.engine.call("generate", prompts=prompts, tokens=tokens, settings=settings, **self.extras)
        return [Continuation(**row) for row in reply.body["rows"]]

    def score(self, sequences: list[list[int]]) -> list[list[float]]:
        return self.engine.call("score", sequences=sequences).body["rows"]


class ServerGenerator:
    """A batch is as many requests at once."""

    def __init__(self, spec: EngineSpec, model: str, reference: Reference) -> None:
        self.spec, self.reference, self.connection = spec, reference, Connection(spec, model)

    def describe(self) -> dict[str, Any]:
        settings = {name: self.connection.options.get(name) for name in ("dtype", "served_model")}
        return {"settings": settings, "environment": {}}

    def _each(self, endpoint: str, requests: list[dict[str, Any]], read: Callable[[Any, Any], Any]) -> list[Any]:
        def ask(request: dict[str, Any]) -> Any:
            reply = self.connection.post(endpoint, request)
            try:
                return read(request, reply)
            except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
                reason = self.connection.scrubbed(f"{type(error).__name__}: {error}")
                raise EngineError(
                    f"the server's reply lacks what was asked for ({reason}). It must return logprobs."
                ) from None

        with ThreadPoolExecutor(self.connection.options["batch_size"]) as threads:
            return list(threads.map(ask, requests))

    def tokenize(self, texts: list[str], chat: bool) -> list[list[int] | int]:
        """Ids where the server tells them, and else their number."""

        def read(_: Any, reply: Any) -> list[int] | int:
            ids = reply.get("prompt_token_ids") or reply["choices"][0].get("prompt_token_ids")
            return [int(token) for token in ids] if ids else int(reply["usage"]["prompt_tokens"])

        prompts = [{"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text} for text in texts]
        requests = [{**prompt, "max_tokens": 1, "return_token_ids": True} for prompt in prompts]
        return self._each("chat/completions" if chat else "completions", requests, read)

    @cached_property
    def _ids_by_text(self) -> dict[str, int]:
        texts = self.reference.cached("token_texts").body["texts"]
        uses = Counter(texts)
        return {text: token for token, text in enumerate(texts) if uses[text] == 1}

    def _places(self, _: Any, reply: Any) -> Any:
        choice = reply["choices"][0]
        given = choice["logprobs"]
        if "content" in given:  # llama.cpp answers as for a chat, with ids
            places = [
                (p["id"], p["logprob"], {t["id"]: t["logprob"] for t in p["top_logprobs"]}) for p in given["content"]
            ]
        else:
            places = list(
                zip(choice.get("token_ids") or given["tokens"], given["token_logprobs"], given["top_logprobs"])
            )
        return places

    def _id(self, token: str | int) -> int | None:
        if isinstance(token, int) or token.startswith("token_id:"):
            return int(str(token).removeprefix("token_id:"))
        return self._ids_by_text.get(token)

    def generate(self, prompts: list[list[int]], tokens: int, settings: dict[str, float]) -> list[Continuation]:
        settings = {**settings, **({"top_k": -1} if settings.get("top_k") == 0 else {})}
        common = {"max_tokens": tokens, "logprobs": TOP, "ignore_eos": True, "return_tokens_as_token_ids": True}
        rows = []
        for places in self._each(
            "completions", [{"prompt": ids, **common, **settings} for ids in prompts], self._places
        ):
            row = Continuation([], [], [])
            for name, logprob, top in places:
                if (token := self._id(name)) is None:
                    break  # several tokens have this text, so what follows cannot be replayed
                known = [(other, value) for key, value in (top or {}).items() if (other := self._id(key)) is not None]
                row.tokens.append(token)
                row.logprobs.append(math.nan if logprob is None else logprob)
                row.top.append(
                    sorted((e for e in known if e[1] is not None and e[1] > SERVER_FLOOR), key=lambda e: -e[1])[:TOP]
                )
            rows.append(row)
        if not any(row.tokens for row in rows):
            raise EngineError("the server returned no token of this model's vocabulary. Check `model` and `url`.")
        return rows

    def score(self, sequences: list[list[int]]) -> list[list[float]]:
        def read(request: Any, reply: Any) -> list[float]:
            values = reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(request["prompt"])]
            if len(values) != len(request["prompt"]) - 1:
                raise ValueError("no logprobs for the prompt")
            return [math.nan if value is None else float(value) for value in values]

        common = {"max_tokens": 1, "echo": True, "logprobs": 1, "temperature": 0}
        return self._each("completions", [{"prompt": ids, **common} for ids in sequences], read)
