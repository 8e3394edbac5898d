"""What a search has tried and found, for its finding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from numdrift.causes.edits import Edit
from numdrift.records.results import Cause
from numdrift.records.wording import listing

FEWEST_RAN = 0.25  # of a part's edits; with fewer, the model hardly let it be searched
WORTH_SAYING = 0.5  # the share of the error that suspects remove
UNFINISHED = "That matches the inputs that it was tried on, but the time ran out before the proof."
NO_CONFIG = "The fields of config.json were not tried, since transformers builds no model from that file alone."
# For a cause that can be searched in part: the first of these recipe fields that an edit sets names its part.
PARTS = {
    "weights": {
        "checkpoint_part": "part of a checkpoint that was named",
        "checkpoint": "a checkpoint that was named",
        "unloaded": "a bias or norm weight left unloaded",
        "scaled": "a factor on the embeddings, or on one module in every layer",
        "head_scale": "the head's logits scaled or shifted",
    },
    "missing-module": {
        "modules": "a module after the pooler skipped",
        "head_input": "the pooler's dense layer skipped",
        "skipped": "a norm skipped",
        "repeated": "a norm applied twice",
        "scaled": "a part of every layer skipped or doubled",
    },
    "kv-cache": {
        "kv_cache": "a KV cache in FP8",
        "chunk": "context lost at a chunk's edge",
        "checkpoint": "a prefix cached with a checkpoint that was named",
        "adapter": "a prefix cached with an adapter that was named",
    },
    "state": {"state_chunk": "a recurrent state lost at a chunk's edge"},
    "position-ids": {
        "position_shift": "shifted position ids",
        "position_step": "one position id for all tokens",
        "rotary": "another rotary layout",
    },
    "attention-mask": {
        "window": "one sliding window in all layers",
        "attention": "one full causal or bidirectional mask in all layers",
    },
    "precision": {
        "weights": "weights rounded to a lower dtype",
        "keeps_half_casts": "the casts to half precision in transformers' own code",
        "rounded_in": "some steps rounded to a lower dtype",
        "rotary": "rotary angles in half precision",
        "logits_in": "a head in half precision",
        "logits_rounded": "a head in half precision",
    },
    "quantization": {"weights": "weights quantized by rounding to nearest"},
    "prompt": {"prompt": "a declared or well-known prefix", "chat": "the chat template applied or not"},
    "truncation": {"max_length": "truncation at another number of tokens", "max_characters": "a limit in characters"},
    "adapter": {
        "adapter": "an adapter that was named",
        "adapter_scale": "the adapter lost or at another scale",
        "adapter_skips": "the adapter applied in part",
    },
    "routing": {
        "routing": "the runner-up expert, or other weights for the chosen ones",
        "scaled": "the experts' output scaled",
    },
    "logprob-mode": {
        "as_logits": "logits in place of logprobs",
        "temperature_power": "the temperature left out or applied twice",
        "logit_scale": "another temperature",
        "value_offset": "a constant added to every logprob",
        **dict.fromkeys(("top_k", "top_p", "min_p"), "top-k, top-p or min-p in the logprobs"),
    },
}


def _part(item: Edit) -> str:
    """Empty where the cause's own name says it."""
    fields = {*dict(item.changes), *(item.by_row or ())[:1]}
    return next((words for name, words in PARTS.get(item.cause, {}).items() if name in fields), "")


def cleared(ran: Mapping[Edit, bool], causes: Collection[str]) -> dict[str, Any]:
    """The metrics of what is ruled out. `ran` has each edit that was put in, and `causes` those that did not fit."""
    edits = Counter((item.cause, _part(item)) for item in ran if item.cause in causes)
    runs = Counter((item.cause, _part(item)) for item in ran if ran[item])
    tried = [
        {"cause": name, "part": part, "edits": total, "ran": runs[name, part]}
        for (name, part), total in edits.items()
        if runs[name, part] >= FEWEST_RAN * total
    ]
    return {"ruled_out": list(dict.fromkeys(entry["cause"] for entry in tried)), "tried": tried}


def what_is_known(causes: Sequence[Cause], removed: float) -> str:
    """`removed` is the share of the error that the causes' edits remove together."""
    if confirmed := list(dict.fromkeys(found.id for found in causes if found.evidence == "confirmed")):
        return f"Confirmed {'cause' if len(confirmed) == 1 else 'causes'}: {listing(confirmed)}."
    if not (suspected := list(dict.fromkeys(found.id for found in causes))):
        return "No cause is confirmed."
    start = f"Suspected {'cause' if len(suspected) == 1 else 'causes'}: {listing(suspected)}."
    if not removed >= WORTH_SAYING:
        return start
    return f"{start} The closest fit removes {percent(removed)} of the error, which alone is no proof."


def percent(share: float) -> str:
    """Of an error of which something is left, so never 100%."""
    return "over 99.9%" if share > 0.999 else f"{share:.1%}" if share > 0.99 else f"{share:.0%}"
