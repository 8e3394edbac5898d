"""The lengths at which a model or an engine changes its way of computing, and probe prompts that cross them."""

from __future__ import annotations

from typing import Any

from numdrift.engines.reference import Reference
from numdrift.outputs.embeddings.probing import prose
from numdrift.protocol.channel import unpack_rows
from numdrift.protocol.config_changes import flattened, leaf
from numdrift.records.logprob_captures import LogprobCapture
from numdrift.records.wording import listing

IN_CONFIG = {
    "sliding_window": "the sliding window",
    "attention_chunk_size": "an attention chunk",
    "original_max_position_embeddings": "the original rotary length",
}
PROBES, BEYOND, LONGEST_CROSSED = 3, 32, 1024  # one prompt chooses a cause, and two confirm it


def boundaries(config: dict[str, Any], settings: dict[str, Any]) -> dict[str, int]:
    """In tokens, by name."""
    fields = {leaf(path): value for path, value in flattened(config).items() if "vision" not in path}
    if fields.get("use_sliding_window") is False:
        fields["sliding_window"] = None
    found = {name: fields.get(key) for key, name in IN_CONFIG.items()}
    found["a block of the KV cache"] = settings.get("block_size")
    found["a prefill chunk"] = settings.get("enable_chunked_prefill") and settings.get("max_num_batched_tokens")
    return {name: size for name, size in found.items() if type(size) is int and size > 0}


def probe_prompts(reference: Reference, settings: dict[str, Any], longest: int, new_tokens: int) -> list[list[int]]:
    """None where the user's `longest` prompt crosses every boundary that can be crossed at a modest cost."""
    limit = min(reference.facts["position_limit"], settings.get("max_length") or 2**31) - new_tokens - 1
    sizes = [size for size in boundaries(reference.model.config, settings).values() if size <= LONGEST_CROSSED]
    length = min(max([size for size in sizes if size < limit], default=-BEYOND) + BEYOND, limit)
    if length <= longest:
        return []
    words = prose()
    texts = [" ".join((words * 9)[number * len(words) // PROBES :][:length]) for number in range(PROBES)]
    return [
        row[:length].tolist() for row in unpack_rows(reference.cached("prompt_ids", texts=texts, chat=False).arrays)
    ]


def not_reached(capture: LogprobCapture, reference: Reference) -> dict[str, int]:
    passes = [capture.generations[name] for name in ("greedy", "long") if name in capture.generations]
    return beyond(max(len(ids) for each in passes for ids in each.sequences) - 1, reference, capture.settings)


def beyond(longest: int, reference: Reference, settings: dict[str, Any]) -> dict[str, int]:
    limit = reference.facts["position_limit"]
    sizes = boundaries(reference.model.config, settings)
    return {name: size for name, size in sizes.items() if longest <= size < limit}


def in_words(sizes: dict[str, int], noun: str = "prompt") -> str:
    named = listing([f"{name} ({size:,} tokens)" for name, size in sizes.items()])
    return f"No {noun} is longer than {named}, so a fault beyond that would not show."
