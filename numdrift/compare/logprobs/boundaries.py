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


def boundaries(config: dict[str, Any], settings: dict[str, Any]) -> dict[str, int]:
    """In tokens, by name."""
    fields = {leaf(path): value for path, value in flattened(config).items() if "vision" not in path}
    if fields.get("use_sliding_window") is False:
        fields["sliding_window"] = None
    found = {name: fields.get(key) for key, name in IN_CONFIG.items()}
    found["a block of the KV cache"] = settings.get("block_size")
    found["a prefill chunk"] = settings.get("enable_chunked_prefill") and settings.get("max_num_batched_tokens")
    return {name: size for name, size in found.items() if type(size) is int and size > 0}


def probe_prompts(
    tokenize: Callable[[list[Input]], list[list[int]]], sizes: dict[str, int], limit: int, longest: int
) -> list[list[int]]:
    """At most `limit` tokens long. None where the user's `longest` prompt crosses all that is cheap to cross."""
    crossed = [size for size in sizes.values() if size <= LONGEST_CROSSED and size < limit]
    length = min(max(crossed) + BEYOND, limit) if crossed else 0
    if length <= longest:
        return []
    words = prose()
    texts = [" ".join((words * 9)[number * len(words) // PROBES :][:length]) for number in range(PROBES)]
    return [row[:length] for row in tokenize(as_inputs(texts))]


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
