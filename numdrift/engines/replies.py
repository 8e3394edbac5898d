"""Parse the replies of an OpenAI-compatible server, for the `openai` engine and for the load generator.

NaN and infinity are data here, and null becomes NaN. Each caller decides what they mean.
"""

from __future__ import annotations

import itertools
import json
import math
from typing import Any, NamedTuple

import numpy as np
import orjson

from numdrift.inputs.vectors import rows_in
from numdrift.records.wording import count

# What reading a reply of the wrong shape raises.
MALFORMED = (AttributeError, IndexError, KeyError, TypeError, ValueError, OverflowError)


class BadReply(ValueError):
    """`kind` is the name under which a load run counts it."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


class TokenLogprobs(NamedTuple):
    token: str | int
    logprob: float
    top: dict[str | int, float]


class Usage(NamedTuple):
    """Numbers of tokens, or None where the server does not tell."""

    prompt: int | None
    completion: int | None
    reasoning: int | None


def parse_json(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        pass  # orjson is the faster, but refuses NaN and Infinity
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise BadReply("malformed reply", f"not JSON: {body[:120].decode(errors='replace')}") from None


def parse_usage(usage: Any) -> Usage:
    if not isinstance(usage, dict):
        return Usage(None, None, None)
    details = usage.get("completion_tokens_details") or usage
    counts = (usage.get("prompt_tokens") or None, usage.get("completion_tokens"), details.get("reasoning_tokens"))
    return Usage(*(None if value is None else int(value) for value in counts))


def parse_vectors(reply: Any, texts: int, needs_indices: bool = False) -> list[np.ndarray | None]:
    """A vector for each text, placed by `index`. None stands for a vector that came as null."""
    data = reply.get("data") if isinstance(reply, dict) else None
    if not isinstance(data, list):
        raise BadReply("malformed reply", "it has no `data` list")
    if len(data) != texts:
        held = count(len(data), "vector") if data else "no vectors"
        raise BadReply("wrong row count", f"it holds {held} for {count(texts, 'text')}")
    indices = [item.get("index") if isinstance(item, dict) else None for item in data]
    if needs_indices or None not in indices:
        if not all(type(index) is int for index in indices) or set(indices) != set(range(texts)):
            raise BadReply("bad indices", f"its `index` fields are not 0 to {texts - 1}, once each")
        data = sorted(data, key=lambda item: item["index"])
    return [_vector_in(item) for item in data]


def _vector_in(item: Any) -> np.ndarray | None:
    values = item.get("embedding") if isinstance(item, dict) else None
    if isinstance(values, list) and not (values and isinstance(values[0], (list, dict, str))):
        return np.array(values, np.float64)  # the usual case, without the file reader's check of every number
    rows = rows_in(item)
    if len(rows) != 1:
        raise BadReply("wrong row count", f"it holds {count(len(rows), 'vector')} for one text")
    return rows[0]


def parse_logprobs(choice: dict[str, Any], by_id: bool = False) -> list[TokenLogprobs]:
    """For each token of a choice. With `by_id`, tokens are named by their ids where the server gives those."""
    given = choice["logprobs"]
    if "content" in given:  # the format of chat; llama.cpp uses it for completions too
        entries = given["content"] or ()
        name = "id" if by_id and entries and "id" in entries[0] else "token"
        tokens, values = [entry[name] for entry in entries], [entry["logprob"] for entry in entries]
        if by_id and len(choice.get("token_ids") or ()) == len(entries) > 0:
            tokens = choice["token_ids"]
        tops = [{other[name]: other["logprob"] for other in entry.get("top_logprobs") or ()} for entry in entries]
    else:
        tokens = choice["token_ids"] if by_id and choice.get("token_ids") else given["tokens"]
        values = given["token_logprobs"]
        tops = given.get("top_logprobs") or [{}] * len(values)
    return [
        TokenLogprobs(token, _number(value), {key: v for key, v in (top or {}).items() if v is not None})
        for token, value, top in zip(tokens, values, tops)
    ]


def parse_generated(reply: Any) -> tuple[list[TokenLogprobs], bool]:
    """The tokens of a completion, by id where possible, and whether they are all that the server wrote.

    llama.cpp gives no entry for a token that ends inside a character. Only the entries in front of that character are
    then in their right places.
    """
    choice = reply["choices"][0]
    generated = parse_logprobs(choice, by_id=True)
    if len(generated) >= (parse_usage(reply.get("usage")).completion or 0):
        return generated, True
    in_front = list(itertools.takewhile(lambda entry: str(entry.token).isascii(), parse_logprobs(choice)))
    return generated[: len(in_front)], False


def parse_prompt_logprobs(choice: dict[str, Any], length: int) -> list[float]:
    """Of an echoed prompt of `length` tokens. Its first token has none."""
    values = choice["logprobs"].get("token_logprobs", [])[1:length]
    if len(values) != length - 1:
        raise BadReply("malformed reply", "no logprobs for the prompt")
    return [_number(value) for value in values]


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)
