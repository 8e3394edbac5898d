"""Addresses of servers."""

from __future__ import annotations

import os
import re
from urllib.parse import SplitResult, parse_qsl, urlsplit

from numdrift.records.errors import EngineError, InputError
from numdrift.records.sentences import say

SECRET_NAME = re.compile(r"(^|_)(token|key|secret|password)$", re.IGNORECASE)


def check_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        whole = False
    if not whole:
        raise InputError("`url` must be a whole address, such as http://127.0.0.1:8000/v1.")
    if (
        parts.username
        or parts.password
        or any(SECRET_NAME.search(k.replace("-", "_")) for k, _ in parse_qsl(parts.query))
    ):
        raise InputError("Specs are written into reports, so `url` cannot hold a secret. Use `api_key_env=NAME`.")
    return url


def endpoint_path(url: SplitResult, endpoint: str) -> str:
    """Where `endpoint` lies, given a server's root, its `/v1`, or any of its endpoints.

    An endpoint that starts with a slash lies beside `/v1`.
    """
    path = url.path.rstrip("/") or "/v1"
    if endpoint == "rerank" and path.endswith(("/rerank", "/ranking")):
        endpoint = path.rpartition("/")[2]
    elif endpoint == "rerank":  # TEI has it only there
        endpoint = "/rerank"
    path = re.sub(r"/(embeddings|(chat/)?completions|rerank|ranking)$", "", path)
    path = path.removesuffix("/v1") + endpoint if endpoint.startswith("/") else f"{path}/{endpoint}"
    return f"{path}?{url.query}" if url.query else path


def api_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise EngineError(say("the variable named for the API key is empty or holds no usable key. Export it first."))
    return key
