"""Every cause, declared once: how to fix it, and the families of edits that test for it in any kind of output."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from numdrift.causes.families import (
    batching,
    cache,
    config,
    logits,
    network,
    pooler,
    quantization,
    scoring,
    tokens,
    weights,
    wiring,
)
from numdrift.method.calibration import Cost
from numdrift.method.case import Family
from numdrift.method.fit import Component
from numdrift.records.results import Cause, Evidence
from numdrift.records.sentences import Sentence, say


@dataclass(frozen=True)
class Entry:
    suspect: str  # the cause in a list of those that are ruled out
    remedy: Sentence  # holds for any engine; each engine's module adds its own settings
    where: str | None = None  # the part of the engine at fault, if the cause implies one


CATALOGUE = {
    "pooling": Entry(
        "another pooling", say("Set the engine's pooling to the one that the model declares."), where="pooler"
    ),
    "missing-module": Entry(
        "a skipped module",
        say(
            "Make the engine apply each of the model's modules exactly once. Many engines do not load the Dense"
            " modules of a sentence-transformers model: apply those to the output yourself."
        ),
        where="pooler",
    ),
    "special-tokens": Entry(
        "missing or extra special tokens",
        say("Add the special tokens exactly once, or send token ids made by the model's own tokenizer."),
        where="tokenizer",
    ),
    "text-normalization": Entry(
        "another cleaning or splitting of the text",
        say(
            "Use the same tokenizer files and text cleaning in the engine and in Hugging Face, or send token ids made"
            " by the model's own tokenizer."
        ),
        where="tokenizer",
    ),
    "prompt": Entry(
        "a missing or extra prefix",
        say(
            "Use the same prefix or chat template in the engine and in Hugging Face. Most servers add none by"
            " themselves."
        ),
        where="tokenizer",
    ),
    "chat-template": Entry(
        "another chat template",
        say(
            "Give the engine the chat template of the model's own files, or send token ids made with it. If it has that"
            " template already, it changes the request on the way there, by a setting or by a fault of its own."
        ),
        where="tokenizer",
    ),
    "truncation": Entry(
        "truncation at another length",
        say("Use the same truncation length and side in the engine and in Hugging Face."),
        where="tokenizer",
    ),
    "position-ids": Entry(
        "shifted position ids", say("Pad on the right, or restart the position ids at each text's first token.")
    ),
    "attention-mask": Entry(
        "another attention mask",
        say("Make the engine use the model's attention type (causal or bidirectional) and sliding window."),
    ),
    "activation": Entry(
        "another activation function",
        say(
            "Make the engine use the `hidden_act` in config.json. If the error is small enough for you, accept it"
            " with numdrift's `tolerance`."
        ),
    ),
    "quantization": Entry(
        "quantization",
        say("Turn quantization off. If the error is small enough for you, accept it with numdrift's `tolerance`."),
    ),
    "weights": Entry(
        "another checkpoint, or tensors left unloaded",
        say(
            "Load the same revision in the engine and in Hugging Face, and check the engine's log for skipped tensors."
        ),
    ),
    "scale": Entry(
        "a factor on one module",
        say("Compare the engine's constants for that step with transformers' code, and correct or report them."),
    ),
    "wiring": Entry("steps that are connected otherwise", wiring.MEND_IT),
    "precision": Entry(
        "weights rounded to a lower dtype",
        say("Run the engine in a higher precision, or tell numdrift the `dtype` that it really uses."),
    ),
    "padding": Entry(
        "padding that leaks into the result",
        say("Pass the attention mask to the model and to the pooler. As a workaround, use a batch size of 1."),
    ),
    "config": Entry(
        "a config field that is ignored or misread",
        say(
            "Compare how the engine reads this field, and every formula that uses it, with transformers' code. Try"
            " another release, and report it to the engine's authors."
        ),
    ),
    "logit-scale": Entry(
        "another scale of the logits",
        say("Use the same temperature and logit scale on both sides. Greedy text is not affected, but sampling is."),
    ),
    "kv-cache": Entry(
        "a rounded, stale or incomplete KV cache",
        say(
            "Keep the KV cache in the model's dtype. If the error is small enough for you, accept it with numdrift's"
            " `tolerance`."
        ),
    ),
    "adapter": Entry(
        "a missing or misapplied adapter",
        say(
            "Load the adapter, and name it in every request. Check that the engine supports its rank and all its"
            " modules."
        ),
    ),
    "routing": Entry(
        "other experts, or other weights for them",
        say("Try another kernel for the experts or another release, and report it to the engine's authors."),
    ),
    "alignment": Entry(
        "values shifted against their tokens",
        say("Line the values up with their tokens: a token's logprob comes from the logits of the position before it."),
    ),
    "penalties": Entry(
        "penalties in the logprobs",
        say(
            "Set the repetition, presence and frequency penalties to neutral in every request. A model's"
            " generation_config.json may turn one on."
        ),
        where="sampler",
    ),
    "score-activation": Entry(
        "another sigmoid or softmax",
        say("Apply the activation that the model declares, once. If you want logits, compare logits on both sides."),
        where="head",
    ),
    "token-types": Entry(
        "wrong token types",
        say("Pass the tokenizer's `token_type_ids` to the model, and truncate them together with the token ids."),
        where="tokenizer",
    ),
    "pair-order": Entry(
        "query and document exchanged", say("Send the query first, and the document second."), where="tokenizer"
    ),
    "label-order": Entry(
        "labels in another order",
        say("Order the scores by the model's `id2label`, and not by name or by score."),
        where="head",
    ),
    "normalization": Entry(
        "missing or extra normalization",
        say("Normalize in both the engine and Hugging Face, or in neither. Cosine similarity is not affected."),
        where="pooler",
    ),
    "dimensions": Entry(
        "vectors cut to fewer dimensions",
        say("Ask the engine and Hugging Face for the same `dimensions`, and normalize after shortening the vectors."),
        where="pooler",
    ),
    "order": Entry(
        "results in the wrong order",
        say("Order the results by their `index`, and undo any sorting by length before returning them."),
    ),
    "running-sum": Entry(
        "a pooler that sums across the whole batch",
        say("Sum each text separately, in float32. As a workaround, embed one text at a time."),
        where="pooler",
    ),
    "overflow": Entry("overflow in float16", say("Run the model in bfloat16 or float32.")),
    "state": Entry(
        "state left by earlier requests", say("Turn off the engine's caches, and send one request at a time.")
    ),
    "kernel-choice": Entry(
        "the choice of matrix-product kernel",
        say("No fix is needed. For bit-identical results in every batch, use a batch-invariant mode."),
    ),
    "layout": Entry(
        "logits that are not contiguous",
        say(
            "Pass `logits.contiguous()`, use the PyTorch path, or pass the tensor's real strides to the kernel."
            " vLLM's Triton kernel uses the real strides since 0.22."
        ),
        where="sampler",
    ),
    "ties": Entry(
        "ties at a filter's edge",
        say("No fix is needed. In tests, compare the kept probabilities instead of the masks."),
        where="sampler",
    ),
    "filter-order": Entry(
        "filters in another order",
        say("Apply the temperature, then top-k, then top-p over the tokens that top-k kept."),
        where="sampler",
    ),
    "filter-mass": Entry(
        "a filter that keeps too much or too little",
        say(
            "With these settings, use a sort-based implementation. Report the smallest failing case to the kernel's"
            " authors."
        ),
        where="sampler",
    ),
    "defaults": Entry(
        "sampling defaults that were not asked for",
        say("Set temperature, top-k, top-p and the penalties explicitly in every request."),
        where="sampler",
    ),
    "logprob-mode": Entry(
        "logprobs before the temperature or after the filters",
        say(
            "Configure the engine to return the kind of logprobs that you need, and tell numdrift which kind that is"
            " with `logprob_mode`."
        ),
        where="sampler",
    ),
}

TEXT = (Component.TOKENIZER,)
POOLER = (Component.POOLER,)
SCORER = (Component.SCORING_HEAD,)
GENERATOR = (Component.LANGUAGE_HEAD,)
DECODER = (Component.CAUSAL_ATTENTION,)
ADAPTER = (Component.ADAPTER,)
# A generator's replays are slow, so its first round has only what is known and the usual mistakes of a set-up.
LATER_FOR_LOGPROBS = {"logprobs": Cost.HIGH}
LAST_FOR_LOGPROBS = {"logprobs": Cost.HIGHEST}
NOT_FOR_LOGPROBS = {"logprobs": None}
# Edits that each row has another value of take many replays unless one row can rank them.
LATER_UNLESS_POOLED = {"scores": Cost.HIGH, "logprobs": Cost.HIGH}

# Of two edits that fit equally well, that of the earlier family is named.
FAMILIES = [
    Family(weights.other_checkpoints),
    Family(config.known_differences, cost=Cost.HIGH, costs={"logprobs": Cost.LOW}),
    Family(network.half_casts),
    Family(weights.lost_adapter, ADAPTER),
    Family(logits.conventions, GENERATOR),
    Family(logits.usual_filters, GENERATOR),
    Family(logits.shifts, GENERATOR),
    Family(scoring.label_order, SCORER),
    Family(scoring.pairs, SCORER),
    Family(scoring.head, SCORER),
    Family(scoring.head_input, SCORER),
    Family(pooler.pooling, POOLER),
    Family(pooler.missing_modules, POOLER),
    Family(tokens.special_tokens, TEXT),
    Family(tokens.text_normalization, TEXT),
    Family(tokens.prompts, TEXT),
    Family(tokens.searched_prompt, POOLER, Cost.HIGHEST),
    Family(tokens.truncation, POOLER),
    Family(tokens.character_limit, POOLER, Cost.HIGH),
    Family(scoring.usual_truncation, SCORER),
    Family(scoring.any_truncation, SCORER, Cost.HIGH),
    Family(network.attention, TEXT),
    Family(network.activations, TEXT),
    Family(wiring.measured_in_own_code, comes_last=True),
    Family(config.dynamic_base_throughout, (Component.ROTARY,)),
    Family(config.ignored_fields, cost=Cost.HIGH, guesses=True),
    Family(config.misread_fields, cost=Cost.HIGH, guesses=True),
    Family(network.skipped_or_repeated, cost=Cost.HIGH, guesses=True),
    Family(weights.unloaded_in_every_layer, cost=Cost.HIGH, guesses=True),
    Family(weights.unloaded_vector, cost=Cost.HIGH, costs=LAST_FOR_LOGPROBS),
    Family(weights.unloaded_matrix, cost=Cost.HIGH, costs=NOT_FOR_LOGPROBS),
    Family(network.windows_at_the_onset, GENERATOR, Cost.HIGH),
    Family(network.chunks, DECODER, Cost.HIGH, guesses=True),
    Family(network.positions, costs=LATER_FOR_LOGPROBS),
    Family(network.far_positions, POOLER, Cost.HIGH),
    Family(network.rotary, (Component.ROTARY,), Cost.HIGH, guesses=True),
    Family(wiring.usual_slips, cost=Cost.HIGH, guesses=True),
    Family(network.experts, (Component.EXPERTS,), Cost.HIGH),
    Family(network.rounded_cache, DECODER, Cost.HIGH, guesses=True),
    Family(logits.half_precision_head, GENERATOR, Cost.HIGH),
    Family(weights.stale_prefixes, GENERATOR, Cost.HIGH),
    Family(quantization.usual_schemes, costs=LAST_FOR_LOGPROBS),
    Family(quantization.rounded_weights, costs=LAST_FOR_LOGPROBS),
    Family(partial(quantization.other_schemes, quantization.COMMON_SCHEMES), cost=Cost.HIGH, costs=LAST_FOR_LOGPROBS),
    Family(partial(quantization.other_schemes, quantization.RARE_SCHEMES), cost=Cost.HIGH, costs=NOT_FOR_LOGPROBS),
    Family(batching.padding, costs=LATER_UNLESS_POOLED),
    Family(batching.fixed_padding, POOLER, Cost.HIGH),
    Family(batching.batched_positions, costs=LATER_UNLESS_POOLED),
    Family(weights.stale_parts, GENERATOR, Cost.HIGHEST),
    Family(weights.adapter_lost_in_layers, ADAPTER, Cost.HIGHEST),
    Family(weights.adapter_scale, ADAPTER, Cost.HIGH),
    Family(config.numbers, cost=Cost.HIGH),
    Family(logits.numbers, GENERATOR, Cost.HIGH, imitates="logprob-mode"),
    Family(network.scales, cost=Cost.HIGH),
    Family(wiring.measured, cost=Cost.HIGH, comes_last=True),
    Family(tokens.reported_ids, TEXT, Cost.HIGH),
]
# For a fault under the floor, beside a factor on each module
BIAS_FAMILIES = [
    Family(weights.other_checkpoints),
    Family(logits.conventions, GENERATOR),
    Family(network.activations),
    Family(network.rounded_frequencies, (Component.ROTARY,)),
    Family(logits.scale_and_offset, GENERATOR),
    Family(config.smooth_numbers),
]
# These are slow, and tried only where logprobs are known to be too high or too low.
ONE_WAY_FAMILIES = [Family(logits.usual_filters, GENERATOR), Family(logits.numbers, GENERATOR)]
# For a fault that only a cache hit or other requests bring about
STATE_FAMILIES = [
    Family(cache.after_a_hit, DECODER),
    Family(batching.padding),
    Family(batching.batched_positions),
]


def cause(name: str, evidence: Evidence, detail: Sentence, remedy: Sentence | None = None) -> Cause:
    return Cause(name, evidence, detail, remedy or CATALOGUE[name].remedy)
