"""The causes of mismatches: where each acts, and what cures it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from numdrift.records.results import Cause, Evidence


class Entry(NamedTuple):
    where: str | None
    remedy: str  # holds for any engine
    how: dict[str, str] = {}  # the settings to look at, for each of ENGINE_NAMES that has some


ENGINE_NAMES = {
    "vllm": "vLLM",
    "hf": "transformers",
    "st": "sentence-transformers",
    "llama.cpp": "llama.cpp",
    "tei": "TEI",
}


CATALOGUE = {
    "special-tokens": Entry(
        "tokenizer",
        "Add the special tokens exactly once, or send token ids made by the model's own tokenizer.",
        {
            **dict.fromkeys(("vllm", "hf"), "check `add_special_tokens`, `add_bos_token` and `add_eos_token`"),
            "llama.cpp": "check the GGUF file's `tokenizer.ggml.add_bos_token` and `tokenizer.ggml.add_eos_token`",
        },
    ),
    "text-normalization": Entry(
        "tokenizer",
        "Give both sides the same tokenizer files and the same cleaning, or send token ids made by the model's own "
        "tokenizer.",
    ),
    "prompt": Entry(
        "tokenizer",
        "Put the same prefix or template on both sides. Most servers add none by themselves.",
        {"st": "check `prompt` and `prompt_name`", "tei": "check `--default-prompt`"},
    ),
    "truncation": Entry(
        "tokenizer",
        "Cut texts at the same length and side on both.",
        {
            "vllm": "set `max_model_len` and `truncate_prompt_tokens`",
            "hf": "set the tokenizer's `max_length` and `truncation_side`",
            "st": "set `max_seq_length`",
        },
    ),
    "position-ids": Entry(None, "Pad on the right, or let positions start afresh at each text's first token."),
    "attention-mask": Entry(
        None,
        "Give the engine the model's mask: causal or not, and the same window.",
        {"vllm": "set `is_causal` and `sliding_window` through `hf_overrides`", "llama.cpp": "set `--attention`"},
    ),
    "padding": Entry(None, "Pass the attention mask to the model and to the pooler. Until then, use batches of one."),
    "activation": Entry(
        None, "Accept the gap with `tolerance` if it is small, or have the engine use the `hidden_act` of config.json."
    ),
    "weights": Entry(None, "Load the same revision on both sides, and read the engine's log for skipped tensors."),
    "pooling": Entry(
        "pooler",
        "Set the engine's pooling to the model's.",
        {
            "vllm": "set `pooler_config`, or `--pooler-config` when serving",
            **dict.fromkeys(("llama.cpp", "tei"), "set `--pooling`"),
        },
    ),
    "missing-module": Entry(
        "pooler", "Apply the model's Dense modules to the output, or use an engine that loads them."
    ),
    "normalization": Entry("pooler", "Normalize on both sides or on neither. Cosine similarity is not affected."),
    "dimensions": Entry("pooler", "Ask both sides for the same `dimensions`, and normalize after the cut."),
    "order": Entry(None, "Place rows by their `index`, and undo any sorting by length before returning them."),
    "running-sum": Entry(
        "pooler",
        "Sum each text apart, in float32. Until then, embed one text at a time.",
        {"vllm": "upgrade, since 0.9.2 accumulates in float32 and 0.20 sums apart, or set `max_num_seqs=1`"},
    ),
    "overflow": Entry(None, "Run the model in bfloat16 or float32."),
    "precision": Entry(None, "State the dtype that the engine really uses, or have it compute in a wider one."),
    "quantization": Entry(None, "Turn quantization off, or set `tolerance` if the cost is acceptable."),
    "state": Entry(
        None,
        "Turn off the engine's caches, and send one request at a time.",
        {"vllm": "turn off `enable_prefix_caching` and `enable_chunked_prefill`, one at a time"},
    ),
    "kernel-choice": Entry(None, "None is needed. For the same bits in every batch, use a batch-invariant mode."),
    "layout": Entry(
        "sampler",
        "Pass `logits.contiguous()`, use the PyTorch path, or give the kernel the real strides. vLLM's Triton kernel "
        "has them from 0.22.",
    ),
    "ties": Entry("sampler", "None is needed. Compare kept probabilities, not masks."),
    "filter-order": Entry("sampler", "Apply temperature, then top-k, then top-p over what top-k has left."),
    "filter-mass": Entry(
        "sampler", "Use a sorting path under these settings, and report the smallest case to the kernel's authors."
    ),
    "defaults": Entry(
        "sampler",
        "State temperature, top-k, top-p and the penalties in every request.",
        {"vllm": "you can also start with `--generation-config vllm`"},
    ),
    "logprob-mode": Entry(
        "sampler",
        "Use one convention on both sides, and tell numdrift which you expect with `logprob_mode`.",
        {"vllm": "set `logprobs_mode`", "hf": "choose between `logits` and `scores`"},
    ),
}


def cause(name: str, evidence: Evidence, detail: str) -> Cause:
    return Cause(name, evidence, detail, CATALOGUE[name].remedy)


def with_advice(causes: list[Cause], engine: str | None) -> list[Cause]:
    """The causes, each remedy followed by this engine's own settings where those are known."""

    def advised(found: Cause) -> Cause:
        entry = CATALOGUE[found.id]
        if engine and engine in entry.how and found.remedy == entry.remedy:
            return replace(found, remedy=f"{found.remedy} In {ENGINE_NAMES[engine]}, {entry.how[engine]}.")
        return found

    return [advised(found) for found in causes]
