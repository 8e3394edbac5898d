"""Generated tokens with their logprobs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

TOP = 5  # alternatives asked for at each position; OpenAI allows no more
SERVER_FLOOR = -9999.0  # what vLLM's server sends in place of -inf
# Every setting that changes what is sampled, at the value that turns it off.
NEUTRAL: dict[str, float] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
UNKNOWN_TO_TRANSFORMERS = ("presence_penalty", "frequency_penalty")


@dataclass
class Continuation:
    tokens: list[int]
    logprobs: list[float | None]  # None in a stored capture where a value was not finite
    top: list[list[tuple[int, float]]]  # at each position, most likely first; only finite values


def active(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that change what is sampled."""
    return {name: settings[name] for name, off in NEUTRAL.items() if settings.get(name) not in (None, off, -1)}
