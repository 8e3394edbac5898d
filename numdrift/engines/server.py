"""Engine `openai`: any server with OpenAI's embeddings endpoint.

Plain http.client follows no redirect and consults no proxy, so only the given URL is ever contacted.
"""

from __future__ import annotations

import http.client
import json
import os
import time
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from numdrift.inputs.vectors import rows_in, stack_rows
from numdrift.protocol.capture import Capture
from numdrift.records.errors import EngineError
from numdrift.records.spec import EngineSpec
from numdrift.records.wording import count, excerpt

DEFAULTS = {"batch_size": 32, "timeout": 120, "retries": 3, "encoding_format": "float"}
FIRST_WAIT, LONGEST_WAIT = 0.5, 20.0
ADVICE = {
    3: "Redirects are not followed; give the final address as `url`.",
    400: "If a text is too long for it, shorten that text or raise the server's limit.",
    401: "Put the key in an environment variable and name it with `api_key_env`.",
    403: "Check that the key in `api_key_env` may use this model.",
    404: "Check the path in `url`, and `served_model`.",
    413: "Lower `batch_size`, or shorten the texts.",
    429: "Try later, or raise `retries`.",
    5: "See the server's log.",
}


class ServerEngine:
    def __init__(self, spec: EngineSpec, model: str, prompt: str | None) -> None:
        self.options: dict[str, Any] = {**DEFAULTS, "served_model": model, "prompt": prompt or "", **spec.options}
        self.url = urlsplit(spec.get("url"))
        path = self.url.path.rstrip("/") or "/v1"
        path += "" if path.endswith("/embeddings") else "/embeddings"
        self.target = f"{path}?{self.url.query}" if self.url.query else path
        variable = spec.get("api_key_env")
        self._key = os.environ.get(variable, "").strip() if variable else ""
        if variable and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise EngineError("the variable named by `api_key_env` is empty or holds no usable key. Export it first.")

    def embed(self, texts: list[str], keep_caches: bool = False) -> Capture:
        size, rows, tokens = self.options["batch_size"], [], []
        for start in range(0, len(texts), size):
            batch = [self.options["prompt"] + text for text in texts[start : start + size]]
            request = {"model": self.options["served_model"], "input": batch}
            reply = self._post({**request, "encoding_format": self.options["encoding_format"]})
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
            problem = self._scrubbed(str(error))
            raise EngineError(
                f"the server's reply cannot be used: {problem}. Check that `url` serves embeddings."
            ) from None
        return rows

    def _post(self, request: dict[str, Any]) -> Any:
        for attempt in range(self.options["retries"] + 1):
            status, retry_after, body = self._exchange(json.dumps(request).encode())
            if not (status == 429 or status >= 500) or attempt == self.options["retries"]:
                break
            time.sleep(min(float(retry_after) if retry_after.isdecimal() else FIRST_WAIT * 2**attempt, LONGEST_WAIT))
        if status != 200:
            tries = f" on each of {attempt + 1} tries" if attempt else ""
            advice = ADVICE.get(status) or ADVICE.get(status // 100, "")
            said = self._scrubbed(body.decode(errors="replace"))
            raise EngineError(f"the server answered {status}{tries}: {said or 'no reason given'}. {advice}".strip())
        try:
            return json.loads(body)
        except ValueError:
            raise EngineError("the server's reply is not JSON. Check that `url` is its embeddings endpoint.") from None

    def _exchange(self, payload: bytes) -> tuple[int, str, bytes]:
        timeout = self.options["timeout"]
        kind = http.client.HTTPSConnection if self.url.scheme == "https" else http.client.HTTPConnection
        connection = kind(self.url.hostname, self.url.port, timeout=timeout)
        headers = {
            "Content-Type": "application/json",
            **({"Authorization": f"Bearer {self._key}"} if self._key else {}),
        }
        deadline, body = time.monotonic() + timeout, bytearray()
        try:
            connection.request("POST", self.target, payload, headers)
            response = connection.getresponse()
            while chunk := response.read1(2**16):  # the socket's time-out alone would let a trickle go on for ever
                body += chunk
                if time.monotonic() > deadline:
                    raise TimeoutError
            return response.status, response.getheader("Retry-After", ""), bytes(body)
        except TimeoutError:
            raise EngineError(
                f"the server did not answer in {timeout:g} s. Raise `timeout` or lower `batch_size`."
            ) from None
        except (OSError, http.client.HTTPException) as error:
            reason = self._scrubbed(getattr(error, "strerror", None) or type(error).__name__)
            raise EngineError(f"cannot talk to the server ({reason}). Check that it runs, and `url`.") from None
        finally:
            connection.close()

    def _scrubbed(self, text: str) -> str:
        """Servers sometimes echo the key that they refuse."""
        for form in (self._key, json.dumps(self._key)[1:-1].replace("/", "\\/")) if self._key else ():
            text = text.replace(form, "[key]")
        return excerpt(" ".join(text.split()), 300)
