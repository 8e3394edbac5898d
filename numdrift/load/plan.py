"""What one load run sends, and how."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from numdrift.protocol.inputs import Given, as_inputs
from numdrift.records.errors import InputError
from numdrift.records.urls import api_key

Endpoint = Literal["embeddings", "completions", "chat", "rankings"]
PATHS: dict[Endpoint, str] = {
    "embeddings": "embeddings",
    "completions": "completions",
    "chat": "chat/completions",
    "rankings": "rerank",
}
BACKENDS: dict[str, Endpoint] = {
    "vllm": "completions",
    "openai": "completions",
    "openai-chat": "chat",
    "openai-embeddings": "embeddings",
    "vllm-rerank": "rankings",
}
TIMINGS = ("ttft", "tpot", "itl", "e2el")
QUEUE_TIMINGS = {"client_queue_time": "wait", "e2el_including_client_queue": "wait and e2el"}  # by vLLM's names
GENERATING: tuple[Endpoint, ...] = ("completions", "chat")


@dataclass(frozen=True)
class LoadPlan:
    url: str  # of the endpoint itself
    endpoint: Endpoint
    model: str
    tokenizer: str = ""  # default: the model's
    stream: bool = False
    headers: dict[str, str] = field(default_factory=dict, repr=False)  # may hold a key; never saved
    extra: dict[str, Any] = field(default_factory=dict)  # further fields of every request
    # Workload
    requests: int = 100
    texts: tuple[str, ...] = ()  # none: synthetic
    queries: tuple[str, ...] = ()  # for which the texts are ranked; none: synthetic
    chat_template: bool = False  # put the texts through it, for the completions endpoint
    batch_size: int = 1
    input_tokens: int = 128
    input_stddev: float = 0
    output_tokens: int = 128
    range_ratio: float = 0
    seed: int = 0
    # Traffic
    concurrency: int | None = None
    rate: float = math.inf
    burstiness: float = 1
    warmups: int = 0
    timeout: float = 6 * 3600
    silence: float = 120  # seconds without a byte, after which the server counts as dead
    # Judging
    dtype: str = ""
    tolerance: float | None = None
    goodput: dict[str, float] = field(default_factory=dict)  # limits in ms
    percentiles: tuple[float, ...] = (99,)
    shown_timings: tuple[str, ...] = TIMINGS

    @property
    def generates(self) -> bool:
        return self.endpoint in GENERATING

    @property
    def ranks(self) -> bool:
        return self.endpoint == "rankings"


def endpoint_at(url: str) -> Endpoint | None:
    """The endpoint that a URL or a path ends in."""
    longest_first = sorted(PATHS, key=lambda endpoint: -len(PATHS[endpoint]))  # chat's path ends in `completions` too
    return next((endpoint for endpoint in longest_first if url.rstrip("/").endswith(PATHS[endpoint])), None)


def key_header(variable: str | None) -> dict[str, str]:
    """Only a key whose variable the user has named is sent."""
    return {"Authorization": f"Bearer {api_key(variable)}"} if variable else {}


def queries_and_texts(given: Sequence[Given], endpoint: Endpoint) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Pairs are taken apart: a request ranks any of the documents for one of the queries."""
    inputs = as_inputs(given)
    if not any(item.is_pair for item in inputs):
        return (), tuple(item.text for item in inputs)
    if endpoint != "rankings":
        raise InputError("The texts are a query with a document, which is for rankings. Pick one with `--column NAME`.")
    return tuple(dict.fromkeys(item.parts[0] for item in inputs)), tuple(item.parts[-1] for item in inputs)
