"""Requests to an OpenAI-compatible server.

No redirect is followed and no proxy is used, so only the given URL is ever contacted.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from typing import Any
from urllib.parse import urlsplit

import urllib3
from urllib3.exceptions import HTTPError, InvalidHeader, NewConnectionError

from numdrift.engines.replies import MALFORMED, BadReply, parse_json
from numdrift.engines.spec import EngineSpec
from numdrift.records.errors import EngineError
from numdrift.records.sentences import OutsideText, Public, Sentence, paragraph, say
from numdrift.records.urls import api_key, endpoint_path
from numdrift.records.wording import excerpt

DEFAULTS = {"batch_size": 32, "timeout": 120, "retries": 3, "encoding_format": "float"}
FIRST_WAIT = 0.5  # seconds
LONGEST_WAIT = 20.0
WORTH_RETRYING = frozenset([429, *range(500, 600)])
DECLINING = (400, 413, 422)
INVALID_INPUT = say(
    "If that is about a text, such as an empty or a long one, change the text or raise the server's limit."
)
# By status, or by its first digit
ADVICE = {
    3: say("Redirects are not followed; give the final address as `url`."),
    400: INVALID_INPUT,
    401: say("Put the key in an environment variable and name it with `api_key_env`."),
    403: say("Check that the key in `api_key_env` may use this model."),
    404: say("Check the path in `url`, and `served_model`."),
    413: say("Lower `batch_size`, or shorten the texts."),
    422: INVALID_INPUT,
    429: say("Try later, or raise `retries`."),
    5: say("See the server's log."),
}
# By `owned_by` in the list of models: the program, and the path and field that tell its release.
PROGRAMS = {
    "vllm": ("vLLM", "/version", "version"),
    "sglang": ("SGLang", "/get_server_info", "version"),
    "llamacpp": ("llama.cpp", "/props", "build_info"),
}
TEI = ("TEI", "/info", "version")  # known by its `/info`, where there is no list of models
# issue.md shows it, so nothing else of a reply is kept
RELEASE = re.compile(r"b\d{1,6}(-[0-9a-f]{7,10}\b)?|\d{1,6}(\.\d{1,4}){0,3}")


class Declined(EngineError):
    """The server works, and does not take this input. `said` is its answer, without our advice."""

    def __init__(self, status: int, said: Sentence) -> None:
        super().__init__(paragraph(said, ADVICE[status]))
        self.status, self.said = status, said


class _Retry(urllib3.Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """A server may not make us wait for long, and a malformed header is ignored."""
        try:
            return min(super().parse_retry_after(retry_after), LONGEST_WAIT)
        except InvalidHeader:
            return 0.0

    def get_backoff_time(self) -> float:
        """urllib3 would repeat the first failure at once."""
        return max(FIRST_WAIT, super().get_backoff_time())


class Connection:
    def __init__(self, spec: EngineSpec, model: str) -> None:
        self.options: dict[str, Any] = {**DEFAULTS, "served_model": model, **spec.options}
        self.url = urlsplit(spec.get("url"))
        self._key = api_key(spec.get("api_key_env")) if spec.get("api_key_env") else ""

    def post(self, endpoint: str, request: dict[str, Any]) -> Any:
        """With no `endpoint`, the URL is taken as it is."""
        payload = self._payload(request)
        retry = _Retry(self.options["retries"], backoff_factor=FIRST_WAIT, backoff_max=LONGEST_WAIT)
        # Left to retry by itself, urllib3 would read the body of a failed reply with no deadline.
        response, body = self._exchange(endpoint, payload)
        while response.status in WORTH_RETRYING and retry.total:
            retry = retry.increment("POST", response=response)
            retry.sleep(response)
            response, body = self._exchange(endpoint, payload)
        if (status := response.status) != 200:
            tries = say(" on each of {} tries", len(retry.history) + 1) if retry.history else say("")
            reason = self.scrubbed(body.decode(errors="replace")) or say("no reason given")
            said = say("the server answered {}{}: {}.", status, tries, reason)
            if status in DECLINING:
                raise Declined(status, said)
            failure = EngineError(paragraph(said, ADVICE.get(status) or ADVICE.get(status // 100)))
            failure.status = status
            raise failure
        try:
            return parse_json(body)
        except BadReply:
            served = Public(endpoint) if endpoint else say("scores")
            raise EngineError(say("the server's reply is not JSON. Check that `url` serves {}.", served)) from None

    def get(self, endpoint: str) -> Any:
        """None unless the server has it."""
        response, body = self._exchange(endpoint, None)
        return parse_json(body) if response.status == 200 else None

    def get_text(self, endpoint: str) -> str:
        response, body = self._exchange(endpoint, None)
        return body.decode(errors="replace") if response.status == 200 else ""

    def hang_up_on(self, endpoint: str, request: dict[str, Any]) -> bytes:
        """The start of a streamed reply, at which the connection is closed."""
        response, start = self._exchange(endpoint, self._payload(request), hangs_up=True)
        return start if response.status == 200 else b""

    def _payload(self, request: dict[str, Any]) -> bytes:
        return json.dumps({"model": self.options["served_model"], **request}).encode()

    def path_of(self, endpoint: str) -> str:
        return endpoint_path(self.url, endpoint) if endpoint else self.url._replace(scheme="", netloc="").geturl()

    def _exchange(
        self, endpoint: str, payload: bytes | None, hangs_up: bool = False
    ) -> tuple[urllib3.BaseHTTPResponse, bytes]:
        timeout, headers = self.options["timeout"], {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        method, path = "POST" if payload else "GET", self.path_of(endpoint)
        deadline, body = time.monotonic() + timeout, bytearray()
        try:
            # A new connection each time, so that a load balancer does not tie the whole run to one replica.
            with (
                urllib3.connection_from_url(self.url.geturl(), timeout=timeout, retries=False) as pool,
                pool.urlopen(method, path, payload, headers, redirect=False, preload_content=False) as response,
            ):
                while chunk := response.read1(2**16):  # the socket's time-out alone would let a trickle go on forever
                    body += chunk
                    if hangs_up:
                        break
                    if time.monotonic() > deadline:
                        raise TimeoutError
            return response, bytes(body)
        except (HTTPError, OSError) as error:
            raise self._explained(error) from None

    def _explained(self, error: Exception) -> EngineError:
        is_timeout = isinstance(error, (TimeoutError, urllib3.exceptions.TimeoutError))
        if is_timeout and not isinstance(error, NewConnectionError):  # urllib3 counts a refusal as a time-out
            seconds = self.options["timeout"]
            return EngineError(
                say("the server did not answer in {:g} s. Raise `timeout` or lower `batch_size`.", seconds)
            )
        cause = error.__cause__ or error.__context__ or error  # urllib3's own message holds the host's name
        if isinstance(cause, ConnectionError) and cause.errno:
            reason: Sentence = Public(os.strerror(cause.errno))
        elif words := getattr(cause, "strerror", None):  # those about a certificate name the host
            reason = self.scrubbed(words)
        else:
            reason = Public(type(cause).__name__)
        return EngineError(say("cannot talk to the server ({}). Check that it is running, and `url`.", reason))

    def scrubbed(self, text: str) -> Sentence:
        """A short excerpt without the API key, which servers sometimes echo when they refuse it."""
        if self._key:
            escaped = json.dumps(self._key)[1:-1].replace("/", "\\/")
            text = text.replace(self._key, "[key]").replace(escaped, "[key]")
        return OutsideText(excerpt(" ".join(text.split()), 300))

    def unusable(self, error: Exception, wanted: str) -> EngineError:
        """For a reply in which what was `wanted` cannot be found."""
        problem = self.scrubbed(str(error))
        return EngineError(
            say("the server's reply cannot be used: {}. Check that `url` serves {}.", problem, Public(wanted))
        )


def server_environment(connection: Connection) -> dict[str, str]:
    """Such as {"server_software": "vLLM 0.32.0"}. Empty for a server that does not tell."""
    environment = {}
    with contextlib.suppress(EngineError, *MALFORMED):
        if models := connection.get("models"):
            name, path, field = PROGRAMS[models["data"][0]["owned_by"]]
        elif "tokenization_workers" in connection.get("/info"):
            name, path, field = TEI
        else:
            return {}
        environment["server_software"] = name
        if release := RELEASE.match(connection.get(path)[field]):
            environment["server_software"] = f"{name} {release[0]}"
    return environment
