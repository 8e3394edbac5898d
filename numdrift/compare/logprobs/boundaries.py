"""The lengths at which a model or an engine changes its way of computing, and probe prompts that cross them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numdrift.compare.vectors.probes import prose
from numdrift.engines.reference import Reference
from numdrift.protocol.architecture import flattened, leaf
from numdrift.protocol.inputs import Input, as_inputs
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import listing

IN_CONFIG = {
    "sliding_window": "the sliding window",
    "attention_chunk_size": "an attention chunk",
    "original_max_position_embeddings": "the original rotary length",
}
PROBES = 3  # one prompt chooses a cause, and two confirm it
BEYOND = 32  # tokens by which a probe crosses a boundary
LONGEST_CROSSED = 1024
BLOCK = "a block of the KV cache"
SHORTEST_EDGE = 32
AROUND_AN_EDGE = (5, 1, 0, -2)  # the last one crosses it while it decodes
TAIL = 8  # tokens that are not cached
PHRASE = 20  # tokens

Tokenize = Callable[[list[Input]], list[list[int]]]


def boundaries(config: dict[str, Any], settings: dict[str, Any]) -> dict[str, int]:
    """In tokens, by name."""
    fields = {leaf(path): value for path, value in flattened(config).items() if "vision" not in path}
    if fields.get("use_sliding_window") is False:
        fields["sliding_window"] = None
    found = {name: fields.get(key) for key, name in IN_CONFIG.items()}
    found[BLOCK] = settings.get("block_size")
    found["a prefill chunk"] = settings.get("enable_chunked_prefill") and settings.get("max_num_batched_tokens")
    return {name: size for name, size in found.items() if type(size) is int and size > 0}


def probe_prompts(tokenize: Tokenize, sizes: dict[str, int], limit: int, longest: int) -> list[list[int]]:
    """At most `limit` tokens long. None where the user's `longest` prompt crosses all that is cheap to cross."""
    crossed = [size for name, size in sizes.items() if size <= LONGEST_CROSSED and size < limit and name != BLOCK]
    length = min(max(crossed) + BEYOND, limit) if crossed else 0
    return _prose(tokenize, PROBES, length) if length > longest else []


def _prose(tokenize: Tokenize, rows: int, length: int, start: int = 0) -> list[list[int]]:
    """Each begins with other words."""
    words = prose()
    texts = [" ".join((words * 9)[start + number * len(words) // rows :][:length]) for number in range(rows)]
    return [row[:length] for row in tokenize(as_inputs(texts))]


def edge_prompts(tokenize: Tokenize, block: int | None, limit: int) -> tuple[list[list[int]], list[int]]:
    """Prompts that end around the edge of a cache block, and tokens to go on with. None if they exceed `limit`."""
    edge = -(-SHORTEST_EDGE // block) * block if block else SHORTEST_EDGE
    edge = edge if edge <= LONGEST_CROSSED and edge + BEYOND <= limit else SHORTEST_EDGE
    if edge + BEYOND > limit:
        return [], []
    *rows, other = _prose(tokenize, len(AROUND_AN_EDGE) + 1, edge + max(AROUND_AN_EDGE), start=7)
    return [row[: edge + offset] for row, offset in zip(rows, AROUND_AN_EDGE)], other[-TAIL:]


def repetitive_prompts(tokenize: Tokenize, rows: int) -> list[list[int]]:
    """A drafter, also one of n-grams, can guess how they go on."""
    return [row + row[1:] + row[1:4] for row in _prose(tokenize, rows, PHRASE, start=3)]


def not_reached(longest: int, reference: Reference, settings: dict[str, Any]) -> dict[str, int]:
    """By a sequence of `longest` tokens, whose last is scored but never fed."""
    limit = reference.facts["position_limit"]
    sizes = boundaries(reference.model.config, settings)
    return {name: size for name, size in sizes.items() if longest - 1 <= size < limit}


def in_words(sizes: dict[str, int], noun: str) -> Sentence:
    if not sizes:
        return Sentence()
    named = listing([say("{} ({:,} tokens)", Public(name), size) for name, size in sizes.items()])
    return say("No {} is longer than {}, so a fault beyond that would not show.", Public(noun), named)
