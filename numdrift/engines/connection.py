"""Requests to an OpenAI-compatible server.

Plain http.client follows no redirect and consults no proxy, so only the given URL is ever contacted.
"""

from __future__ import annotations

import http.client
import json
import time
from typing import Any
from urllib.parse import urlsplit

from numdrift.records.errors import EngineError
from numdrift.records.spec import EngineSpec
from numdrift.records.urls import api_key, endpoint_path
from numdrift.records.wording import excerpt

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


class Connection:
    def __init__(self, spec: EngineSpec, model: str) -> None:
        self.options: dict[str, Any] = {**DEFAULTS, "served_model": model, **spec.options}
        self.url = urlsplit(spec.get("url"))
        self._key = api_key(spec.get("api_key_env")) if spec.get("api_key_env") else ""

    def post(self, endpoint: str, request: dict[str, Any]) -> Any:
        payload = json.dumps({"model": self.options["served_model"], **request}).encode()
        for attempt in range(self.options["retries"] + 1):
            status, retry_after, body = self._exchange(endpoint_path(self.url, endpoint), payload)
            if not (status == 429 or status >= 500) or attempt == self.options["retries"]:
                break
            time.sleep(min(float(retry_after) if retry_after.isdecimal() else FIRST_WAIT * 2**attempt, LONGEST_WAIT))
        if status != 200:
            tries = f" on each of {attempt + 1} tries" if attempt else ""
            advice = ADVICE.get(status) or ADVICE.get(status // 100, "")
            said = self.scrubbed(body.decode(errors="replace"))
            raise EngineError(f"the server answered {status}{tries}: {said or 'no reason given'}. {advice}".strip())
        try:
            return json.loads(body)
        except ValueError:
            raise EngineError(f"the server's reply is not JSON. Check that `url` serves {endpoint}.") from None

    def _exchange(self, target: str, payload: bytes) -> tuple[int, str, bytes]:
        timeout = self.options["timeout"]
        kind = http.client.HTTPSConnection if self.url.scheme == "https" else http.client.HTTPConnection
        connection = kind(self.url.hostname, self.url.port, timeout=timeout)
        headers = {
            "Content-Type": "application/json",
            **({"Authorization": f"Bearer {self._key}"} if self._key else {}),
        }
        deadline, body = time.monotonic() + timeout, bytearray()
        try:
            connection.request("POST", target, payload, headers)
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
            reason = self.scrubbed(getattr(error, "strerror", None) or type(error).__name__)
            raise EngineError(f"cannot talk to the server ({reason}). Check that it runs, and `url`.") from None
        finally:
            connection.close()

    def scrubbed(self, text: str) -> str:
        """Servers sometimes echo the key that they refuse."""
        for form in (self._key, json.dumps(self._key)[1:-1].replace("/", "\\/")) if self._key else ():
            text = text.replace(form, "[key]")
        return excerpt(" ".join(text.split()), 300)
