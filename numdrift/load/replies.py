"""Collect a reply under load, and refuse one that is incomplete or not finite."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numdrift.engines.replies import TokenLogprobs, parse_json, parse_logprobs, parse_usage, parse_vectors
from numdrift.inputs.scores import scores_in
from numdrift.records.sentences import say

NAN_LOGPROBS = "NaN logprobs"
# Kinds of failure in which the server did answer, and the answer is broken.
BROKEN = (
    "malformed reply",
    "wrong row count",
    "bad indices",
    "wrong width",
    "non-finite value",
    "stream cut short",
    NAN_LOGPROBS,
)
MARKERS = 16  # tokens around reasoning and tool calls, which a parser swallows and `usage` counts


class Failure(Exception):
    """Of one request. A `detail` that is no `Sentence` may quote the server."""

    def __init__(self, kind: str, detail: str = "") -> None:
        super().__init__(detail)
        self.kind = kind


@dataclass(slots=True)
class Reply:
    vectors: np.ndarray | None = None
    pieces: list[str] = field(default_factory=list)  # of the text, one for each chunk that bore a token
    times: list[float] = field(default_factory=list)  # when each came
    places: list[TokenLogprobs] = field(default_factory=list)
    input_tokens: int | None = None
    output_tokens: int | None = None
    finish: str | None = None
    done: bool = False
    short: bool = False  # fewer tokens than were asked for
    reasoning_tokens: int | None = None  # of the output tokens, if `usage` tells
    shows_reasoning: bool = False
    tool_characters: int = 0
    sparse: bool = False  # far less was streamed than `usage` counts, and it does not say why

    @property
    def tokens(self) -> int:
        """The output tokens. Without `usage`, each chunk counts as one."""
        return len(self.pieces) if self.output_tokens is None else self.output_tokens

    @property
    def shown_tokens(self) -> int:
        """The output tokens without hidden reasoning."""
        return self.tokens if self.shows_reasoning else self.tokens - (self.reasoning_tokens or 0)


def server_error(status: int, said: str) -> Failure:
    """Status 200 stands for an error that came inside a reply."""
    if "not JSON compliant" in said:
        return Failure(NAN_LOGPROBS, said)
    if status == 200:
        return Failure("error in the reply", said)
    return Failure("HTTP 5xx" if status >= 500 else f"HTTP {status}", said)


def _read_usage(reply: Reply, usage: Any) -> None:
    reply.input_tokens, reply.output_tokens, reply.reasoning_tokens = parse_usage(usage)


def read_embeddings(body: bytes, rows: int) -> Reply:
    content = parse_json(body)
    if "error" in content:
        raise server_error(200, str(content["error"]))
    vectors = [vector for vector in parse_vectors(content, rows, needs_indices=True) if vector is not None]
    if len(vectors) < rows:
        raise Failure("non-finite value", say("a vector is null"))
    if len(set(map(len, vectors))) > 1 or not len(vectors[0]):
        raise Failure("wrong width", say("vectors that are empty or of unequal widths"))
    matrix = np.array(vectors, np.float64)
    if not np.isfinite(matrix).all():
        raise Failure("non-finite value", say("a vector holds null, NaN or infinity"))
    reply = Reply(matrix)
    _read_usage(reply, content.get("usage"))
    return reply


def read_rankings(body: bytes, rows: int) -> Reply:
    content = parse_json(body)
    if isinstance(content, dict) and "error" in content:
        raise server_error(200, str(content["error"]))
    scores = scores_in(content, ["score"])
    if scores.shape != (rows, 1):
        raise Failure("wrong row count", say("{} scores for {} documents", scores.size, rows))
    if not np.isfinite(scores).all():
        raise Failure("non-finite value", say("a score is null, NaN or infinite"))
    reply = Reply(scores)
    usage = content.get("usage") if isinstance(content, dict) else None
    reply.input_tokens = usage.get("prompt_tokens", usage.get("total_tokens")) if isinstance(usage, dict) else None
    return reply


def _read_logprobs(reply: Reply, choice: dict[str, Any]) -> None:
    found = parse_logprobs(choice)
    for _, logprob, top in found:
        if not math.isfinite(logprob):
            raise Failure(NAN_LOGPROBS, say("a token's logprob is null, NaN or infinite"))
        if not all(map(math.isfinite, top.values())):
            raise Failure("non-finite value", say("a list of top logprobs holds NaN or infinity"))
    reply.places += found


def take_events(reply: Reply, events: list[Any], now: float) -> None:
    """Chunks of a stream that arrived together, or a whole reply as one."""
    pieces, before = reply.pieces, len(reply.pieces)
    for event in events:
        if choices := event.get("choices"):
            choice = choices[0]
            text = choice.get("text")
            if text is None:
                said = choice["delta"] if "delta" in choice else choice["message"]
                if thought := said.get("reasoning_content") or said.get("reasoning"):
                    reply.shows_reasoning = True
                if calls := said.get("tool_calls"):
                    reply.tool_characters += len(str(calls))
                text = said.get("content") or thought or ""
                bears_token = text or calls or (said.get("content") == "" and "role" not in said)
            else:
                bears_token = True  # a special token, or half a character, has no text
            if finish := choice.get("finish_reason"):
                reply.finish, bears_token = finish, text or choice.get("logprobs")
            if bears_token:
                pieces.append(text)
            if choice.get("logprobs"):
                _read_logprobs(reply, choice)
        elif "error" in event or event.get("object") == "error":
            raise server_error(200, str(event.get("error") or event.get("message")))
        if usage := event.get("usage"):
            _read_usage(reply, usage)
    reply.times += [now] * (len(pieces) - before)


def take_lines(reply: Reply, block: bytes, now: float) -> None:
    """Whole lines of server-sent events. They are parsed in one call, which is what keeps the client cheap."""
    data = [line[5:] for line in block.split(b"\n") if line[:5] == b"data:"]
    if data and data[-1].strip() == b"[DONE]":
        reply.done = True
        data.pop()
    if data:
        take_events(reply, parse_json(b"[" + b",".join(data) + b"]"), now)


def read_completion(body: bytes, now: float) -> Reply:
    content, reply = parse_json(body), Reply(done=True)
    take_events(reply, [content], now)
    if not content["choices"]:
        raise Failure("wrong row count", say("no choices"))
    return reply


def check_complete(reply: Reply, wanted: int, ignores_eos: bool, streamed: bool) -> None:
    """`wanted` is the request's limit on tokens."""
    got = reply.tokens
    kind = "stream cut short" if streamed else "malformed reply"
    if not (reply.finish or (reply.done and (got >= wanted or not streamed))):
        raise Failure(kind, say("it ended after {} of {} tokens, without a reason", got, wanted))
    if reply.finish in ("abort", "error"):
        raise Failure(kind, say("the server gave up after {} of {} tokens", got, wanted))
    if ignores_eos and reply.output_tokens is not None:
        reply.short = got < wanted
    elif ignores_eos and streamed:  # a chunk may hold several tokens, so only a gross shortfall is sure
        reply.short = got < wanted / 4
    if reply.short and reply.finish != "stop":  # which may only mean that the server does not know `ignore_eos`
        raise Failure(kind, say("{} of {} tokens, although `ignore_eos` was set", got, wanted))
    if streamed and _is_sparse(reply):
        if reply.reasoning_tokens is not None:
            counts = reply.shown_tokens, len(reply.pieces)
            raise Failure(kind, say("usage counts {} tokens, but only {} chunks came", *counts))
        reply.sparse = True  # hidden reasoning and lost chunks look alike


def _is_sparse(reply: Reply) -> bool:
    """Whether far less arrived than `usage` counts, even if every character and every chunk were a token."""
    at_most_arrived = len("".join(reply.pieces)) + len(reply.pieces) + reply.tool_characters
    swallowed = MARKERS if reply.reasoning_tokens else 0
    return at_most_arrived < (reply.shown_tokens - swallowed) / 4
