"""Engine `openai`: any server with OpenAI's embeddings endpoint."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from numdrift.engines.connection import Connection
from numdrift.engines.reference import Reference
from numdrift.engines.replies import MALFORMED, parse_usage, parse_vectors
from numdrift.engines.server_software import server_environment
from numdrift.inputs.vectors import stack_rows
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Input
from numdrift.records.errors import EngineError
from numdrift.records.spec import EngineSpec

MOST_TOKENIZED = 2000  # texts; each takes a request of its own


class ServerEngine:
    def __init__(self, spec: EngineSpec, reference: Reference, prompt: str | None, truncate: bool) -> None:
        self.connection = Connection(spec, reference.model.source.name)
        self.options = {"prompt": prompt or "", **self.connection.options}
        self.reference, self.truncate = reference, truncate

    @cached_property
    def environment(self) -> dict[str, str]:
        return server_environment(self.connection)

    def embed(self, texts: list[Input], keep_caches: bool = False) -> Capture:
        size, rows, tokens = self.options["batch_size"], [], []
        is_long = np.full(len(texts), self.truncate)
        if self.truncate and self.reference.runs:
            is_long = self.reference.uncut_lengths(texts) > self.reference.max_length
        for start in range(0, len(texts), size):
            batch = texts[start : start + size]
            reply = self._post_truncated(batch) if is_long[start : start + size].any() else self._post(batch)
            batch_rows, batch_tokens = self._parsed(reply, len(batch))
            rows += batch_rows
            tokens.append(batch_tokens)
        try:
            vectors = stack_rows(rows).astype(np.float64)
        except ValueError as error:
            raise EngineError(f"the server's replies cannot be used: {error}. See the server's log.") from None
        settings = {name: self.options.get(name) for name in ("dtype", "served_model", "prompt", "batch_size")}
        settings["prompt_tokens"] = sum(filter(None, tokens)) if all(tokens) else None
        return Capture(vectors, settings={**settings, "stored_as": "text"}, environment=self.environment, inputs=texts)

    def _post(self, texts: list[Input], **extra: Any) -> Any:
        request = {"input": [self.options["prompt"] + text.text for text in texts], **extra}
        return self.connection.post("embeddings", {**request, "encoding_format": self.options["encoding_format"]})

    def _post_truncated(self, texts: list[Input]) -> Any:
        """vLLM truncates on request. A server that refuses is sent texts that are already truncated."""
        is_known = self.reference.runs
        try:
            return self._post(texts, truncate_prompt_tokens=self.reference.max_length if is_known else -1)
        except EngineError:
            return self._post(self.reference.cut(texts) if is_known else texts)

    def add_token_ids(self, capture: Capture) -> None:
        """Ask `/tokenize`, if the server has it, and truncate as the reference does."""
        if len(capture.inputs) > MOST_TOKENIZED or not self.reference.runs:
            return
        try:
            servers, rows = zip(*(self._tokenized(self.options["prompt"] + text.text) for text in capture.inputs))
        except (EngineError, *MALFORMED):
            return
        limit, special = self.reference.max_length, self.reference.facts["special_tokens"]
        kept = limit - len(special["trail"])
        capture.token_ids = [np.delete(ids, slice(kept, kept + max(0, len(ids) - limit))) for ids in rows]
        capture.settings["server"] = servers[0]

    def _tokenized(self, text: str) -> tuple[str | None, np.ndarray]:
        """Which server it is, and the ids. vLLM, llama.cpp and TEI each read their own fields and ignore the rest."""
        request = {"prompt": text, "content": text, "inputs": text, "add_special_tokens": True, "add_special": True}
        reply = self.connection.post("/tokenize", request)
        if isinstance(reply, list):
            return "tei", np.array([token["id"] for token in reply[0]], np.int32)
        ids = np.array([int(token) for token in reply["tokens"]], np.int32)
        if "token_strs" in reply:
            return "vllm", ids
        return ("llama.cpp" if set(reply) == {"tokens"} else None), ids

    def _parsed(self, reply: Any, texts: int) -> tuple[list[np.ndarray | None], int | None]:
        """The vectors, and how many tokens the server counted."""
        try:
            rows = parse_vectors(reply, texts)
        except MALFORMED as error:
            problem = self.connection.scrubbed(str(error))
            raise EngineError(
                f"the server's reply cannot be used: {problem}. Check that `url` serves embeddings."
            ) from None
        try:
            return rows, parse_usage(reply.get("usage")).prompt
        except MALFORMED:  # the vectors are good without it
            return rows, None
