"""Engine `openai`: any server with OpenAI's embeddings endpoint."""

from __future__ import annotations

from typing import Any

import numpy as np

from numdrift.engines.connection import Connection
from numdrift.engines.reference import Reference
from numdrift.inputs.vectors import rows_in, stack_rows
from numdrift.protocol.capture import Capture
from numdrift.records.errors import EngineError
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count

MOST_TOKENIZED = 2000  # a request for each text


class ServerEngine:
    def __init__(self, spec: EngineSpec, reference: Reference, prompt: str | None, truncate: bool) -> None:
        self.connection = Connection(spec, reference.model.source.name)
        self.options = {"prompt": prompt or "", **self.connection.options}
        self.reference, self.truncate = reference, truncate

    def embed(self, texts: list[str], keep_caches: bool = False) -> Capture:
        size, rows, tokens = self.options["batch_size"], [], []
        is_long = self.reference.uncut_lengths(texts) > self.reference.max_length if self.truncate else np.zeros(0)
        for start in range(0, len(texts), size):
            batch = texts[start : start + size]
            reply = self._post_cut(batch) if is_long[start : start + size].any() else self._post(batch)
            rows += self._rows(reply, len(batch))
            usage = reply.get("usage")
            tokens.append(usage.get("prompt_tokens") if isinstance(usage, dict) else None)
        try:
            vectors = stack_rows(rows).astype(np.float64)
        except ValueError as error:
            raise EngineError(f"the server's replies cannot be used: {error}. See the server's log.") from None
        settings = {name: self.options.get(name) for name in ("dtype", "served_model", "prompt", "batch_size")}
        settings["prompt_tokens"] = sum(filter(None, tokens)) if all(type(n) is int and n for n in tokens) else None
        return Capture(vectors, settings={**settings, "stored_as": "text"}, texts=texts)

    def _post(self, texts: list[str], **extra: Any) -> Any:
        request = {"input": [self.options["prompt"] + text for text in texts], **extra}
        return self.connection.post("embeddings", {**request, "encoding_format": self.options["encoding_format"]})

    def _post_cut(self, texts: list[str]) -> Any:
        """vLLM cuts on request. A server that refuses gets texts that are cut already."""
        try:
            return self._post(texts, truncate_prompt_tokens=self.reference.max_length)
        except EngineError:
            return self._post(self.reference.cut(texts))

    def add_token_ids(self, capture: Capture) -> None:
        """From a server that has `/tokenize`, cut as the reference cuts. Its reply also tells which server it is."""
        if len(capture.texts) > MOST_TOKENIZED:
            return
        try:
            servers, rows = zip(*(self._tokenized(self.options["prompt"] + text) for text in capture.texts))
        except (EngineError, KeyError, IndexError, TypeError, ValueError, OverflowError):
            return
        limit, special = self.reference.max_length, self.reference.facts["special_tokens"]
        kept = limit - len(special["trail"])
        capture.token_ids = [np.delete(ids, slice(kept, kept + max(0, len(ids) - limit))) for ids in rows]
        capture.settings["server"] = servers[0]

    def _tokenized(self, text: str) -> tuple[str | None, np.ndarray]:
        """Each of vLLM, llama.cpp and TEI reads its own fields of one request, and ignores the others."""
        request = {"prompt": text, "content": text, "inputs": text, "add_special_tokens": True, "add_special": True}
        reply = self.connection.post("/tokenize", request)
        if isinstance(reply, list):
            return "tei", np.array([token["id"] for token in reply[0]], np.int32)
        server = "vllm" if "token_strs" in reply else "llama.cpp" if set(reply) == {"tokens"} else None
        return server, np.array([int(token) for token in reply["tokens"]], np.int32)

    def _rows(self, reply: Any, expected: int) -> list[np.ndarray | None]:
        try:
            if not isinstance(reply, dict) or not isinstance(reply.get("data"), list):
                raise ValueError("it has no `data` list")
            rows = rows_in(reply["data"])
            if len(rows) != expected:
                raise ValueError(f"it holds {count(len(rows), 'vector')} for {count(expected, 'text')}")
        except (ValueError, TypeError) as error:
            problem = self.connection.scrubbed(str(error))
            raise EngineError(
                f"the server's reply cannot be used: {problem}. Check that `url` serves embeddings."
            ) from None
        return rows
