"""The causes of mismatches: where each acts, and what cures it."""

from __future__ import annotations

from typing import NamedTuple

from numdrift.records.results import Cause, Evidence


class Entry(NamedTuple):
    where: str | None
    remedy: str


CATALOGUE = {
    "special-tokens": Entry(
        "tokenizer",
        "Add the special tokens exactly once: check `add_special_tokens`, `add_bos_token` and `add_eos_token`, "
        "or send token ids made by the model's own tokenizer.",
    ),
    "text-normalization": Entry(
        "tokenizer",
        "Give both sides the same tokenizer files and the same cleaning, or send token ids made by the model's own "
        "tokenizer.",
    ),
    "prompt": Entry("tokenizer", "Put the same prefix on both sides. vLLM and most servers add none by themselves."),
    "truncation": Entry(
        "tokenizer",
        "Set one limit and side on both: `max_model_len` and `truncate_prompt_tokens` in vLLM, `max_seq_length` in "
        "sentence-transformers.",
    ),
    "position-ids": Entry(
        None, "Pad on the right, or pass `position_ids` that start afresh at each text's first token."
    ),
    "attention-mask": Entry(
        None, "Set the engine's mask to the model's: `is_causal` and `sliding_window`, through `hf_overrides` in vLLM."
    ),
    "padding": Entry(None, "Pass the attention mask to the model and to the pooler. Until then, use batches of one."),
    "activation": Entry(
        None, "Have the engine use the `hidden_act` of config.json, or accept the gap with `tolerance`."
    ),
    "weights": Entry(None, "Load the same revision on both sides, and read the engine's log for skipped tensors."),
    "pooling": Entry(
        "pooler",
        "Set the engine's pooling to the model's: `pooler_config` in vLLM (`--pooler-config` when serving), "
        "`--pooling` in TEI and llama.cpp.",
    ),
    "missing-module": Entry(
        "pooler", "Apply the model's Dense modules to the output, or use an engine that loads them."
    ),
    "normalization": Entry("pooler", "Normalize on both sides or on neither. Cosine similarity is not affected."),
    "dimensions": Entry("pooler", "Ask both sides for the same `dimensions`, and normalize after the cut."),
    "order": Entry(None, "Place rows by their `index`, and undo any sorting by length before returning them."),
    "running-sum": Entry(
        "pooler",
        "Sum each text apart, in float32; vLLM accumulates in float32 from 0.9.2 and sums apart from 0.20. Until "
        "then `max_num_seqs=1` avoids it.",
    ),
    "overflow": Entry(None, "Run the model in bfloat16 or float32."),
    "precision": Entry(None, "State the dtype that the engine really uses, or force a wider one and turn TF32 off."),
    "quantization": Entry(None, "Load unquantized weights, or set `tolerance` if the cost is acceptable."),
    "state": Entry(None, "Turn off prefix caching and chunked prefill one at a time, and send one request at a time."),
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
        "State temperature, top-k, top-p and the penalties in every request, or start vLLM with "
        "`--generation-config vllm`.",
    ),
    "logprob-mode": Entry(
        "sampler",
        "Use one convention on both sides: vLLM's `logprobs_mode`, and `logits` or `scores` in transformers. Tell "
        "numdrift which you expect with `logprob_mode`.",
    ),
}


def cause(name: str, evidence: Evidence, detail: str) -> Cause:
    return Cause(name, evidence, detail, CATALOGUE[name].remedy)
