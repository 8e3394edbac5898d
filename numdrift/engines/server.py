"""Engine `openai`: any server with OpenAI's embeddings endpoint."""

from __future__ import annotations

from typing import Any

import numpy as np

from numdrift.engines.connection import Connection
from numdrift.inputs.vectors import rows_in, stack_rows
from numdrift.protocol.capture import Capture
from numdrift.records.errors import EngineError
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count


class ServerEngine:
    def __init__(self, spec: EngineSpec, model: str, prompt: str | None) -> None:
        self.connection = Connection(spec, model)
        self.options = {"prompt": prompt or "", **self.connection.options}

    def embed(self, texts: list[str], keep_caches: bool = False) -> Capture:
        size, rows, tokens = self.options["batch_size"], [], []
        for start in range(0, len(texts), size):
            batch = [self.options["prompt"] + text for text in texts[start : start + size]]
            reply = self.connection.post(
                "embeddings", {"input": batch, "encoding_format": self.options["encoding_format"]}
            )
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
