"""Every cause, declared once: its id, how to fix it, and the hypotheses that test for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from numdrift.causes import batching, derived, network, pooler, quantization, tokens
from numdrift.causes.edits import Edit
from numdrift.causes.screen import Screen
from numdrift.records.results import Cause, Evidence

Family = Callable[[Screen], Iterator[Edit]]  # proposes edits of the reference's recipe


class Cost(Enum):
    """A family is tried only when the cheaper ones have not explained the error."""

    LOW = auto()
    HIGH = auto()
    HIGHEST = auto()


@dataclass(frozen=True)
class Hypotheses:
    family: Family
    cost: Cost = Cost.LOW
    rank: float = math.inf  # among families of one cost; of two edits that fit equally well, the lower rank wins


@dataclass(frozen=True)
class Switch:
    """A setting of vLLM's that works around a cause, and so is no advice to someone who has it already."""

    name: str
    value: Any

    def __str__(self) -> str:
        return f"`{self.name}={str(self.value).lower()}`"


@dataclass(frozen=True)
class Entry:
    remedy: str  # holds for any engine
    where: str | None = None  # the part of the engine at fault, if the cause implies one
    how: dict[str, str] = field(default_factory=dict)  # the settings to look at, for those ENGINE_NAMES that have some
    hypotheses: Sequence[Hypotheses] = ()  # empty if the cause has a test of its own
    switches: Sequence[Switch] = ()


ENGINE_NAMES = {
    "vllm": "vLLM",
    "hf": "transformers",
    "st": "sentence-transformers",
    "llama.cpp": "llama.cpp",
    "tei": "TEI",
}

CATALOGUE = {
    "pooling": Entry(
        "Set the engine's pooling to the one that the model declares.",
        where="pooler",
        how={
            "vllm": "set `pooler_config`, or `--pooler-config` when serving",
            **dict.fromkeys(("llama.cpp", "tei"), "set `--pooling`"),
        },
        hypotheses=[Hypotheses(pooler.pooling, rank=1)],
    ),
    "missing-module": Entry(
        "Make the engine apply each of the model's modules exactly once. Many engines do not load the Dense modules of"
        " a sentence-transformers model: apply those to the output yourself.",
        where="pooler",
        hypotheses=[Hypotheses(pooler.missing_modules, rank=2)],
    ),
    "special-tokens": Entry(
        "Add the special tokens exactly once, or send token ids made by the model's own tokenizer.",
        where="tokenizer",
        how={
            **dict.fromkeys(("vllm", "hf"), "check `add_special_tokens`, `add_bos_token` and `add_eos_token`"),
            "llama.cpp": "check the GGUF file's `tokenizer.ggml.add_bos_token` and `tokenizer.ggml.add_eos_token`",
        },
        hypotheses=[Hypotheses(tokens.special_tokens, rank=3)],
    ),
    "text-normalization": Entry(
        "Use the same tokenizer files and text cleaning in the engine and in Hugging Face, or send token ids made by"
        " the model's own tokenizer.",
        where="tokenizer",
        hypotheses=[Hypotheses(tokens.text_normalization, rank=4), Hypotheses(tokens.reported_ids, Cost.HIGH, rank=1)],
    ),
    "prompt": Entry(
        "Use the same prefix or chat template in the engine and in Hugging Face. Most servers add none by themselves.",
        where="tokenizer",
        how={"st": "check `prompt` and `prompt_name`", "tei": "check `--default-prompt`"},
        hypotheses=[Hypotheses(tokens.prompts, rank=5), Hypotheses(tokens.searched_prompt, Cost.HIGHEST)],
    ),
    "truncation": Entry(
        "Use the same truncation length and side in the engine and in Hugging Face.",
        where="tokenizer",
        how={
            "vllm": "set `max_model_len` and `truncate_prompt_tokens`",
            "hf": "set the tokenizer's `max_length` and `truncation_side`",
            "st": "set `max_seq_length`",
        },
        hypotheses=[Hypotheses(tokens.truncation, rank=6), Hypotheses(tokens.character_limit, Cost.HIGH, rank=2)],
    ),
    "position-ids": Entry(
        "Pad on the right, or restart the position ids at each text's first token.",
        hypotheses=[
            Hypotheses(network.positions, rank=7),
            Hypotheses(batching.batched_positions, rank=14),
            Hypotheses(network.far_positions, Cost.HIGH, rank=6),
        ],
    ),
    "attention-mask": Entry(
        "Make the engine use the model's attention type (causal or bidirectional) and sliding window.",
        how={"vllm": "set `is_causal` and `sliding_window` through `hf_overrides`", "llama.cpp": "set `--attention`"},
        hypotheses=[Hypotheses(network.attention, rank=8)],
    ),
    "activation": Entry(
        "Make the engine use the `hidden_act` in config.json. If the error is small enough for you, accept it with"
        " numdrift's `tolerance`.",
        hypotheses=[Hypotheses(network.activations, rank=9)],
    ),
    "quantization": Entry(
        "Turn quantization off. If the error is small enough for you, accept it with numdrift's `tolerance`.",
        hypotheses=[
            Hypotheses(quantization.usual_schemes, rank=10),
            Hypotheses(quantization.rare_schemes, Cost.HIGH, rank=4),
        ],
    ),
    "weights": Entry(
        "Load the same revision in the engine and in Hugging Face, and check the engine's log for skipped tensors.",
        hypotheses=[
            Hypotheses(network.other_weights, rank=11),
            Hypotheses(network.unloaded_tensors, Cost.HIGH, rank=5),
        ],
    ),
    "precision": Entry(
        "Run the engine in a higher precision, or tell numdrift the `dtype` that it really uses.",
        hypotheses=[Hypotheses(network.rounded_weights, rank=12)],
    ),
    "padding": Entry(
        "Pass the attention mask to the model and to the pooler. As a workaround, use a batch size of 1.",
        hypotheses=[Hypotheses(batching.padding, rank=13), Hypotheses(batching.fixed_padding, Cost.HIGH, rank=3)],
    ),
    "config": Entry(
        "Compare how the engine reads this field, and every formula that uses it, with transformers' code. Try another"
        " release, and report it to the engine's authors.",
        how={"vllm": "check `hf_overrides`"},
        switches=[Switch("model_impl", "transformers")],
        hypotheses=[Hypotheses(derived.from_the_models_files, Cost.HIGH, rank=7)],
    ),
    "logit-scale": Entry(
        "Use the same temperature and logit scale on both sides. Greedy text is not affected, but sampling is.",
    ),
    "kv-cache": Entry(
        "Keep the KV cache in the model's dtype. If the error is small enough for you, accept it with numdrift's"
        " `tolerance`.",
        switches=[Switch("kv_cache_dtype", "auto")],
    ),
    "adapter": Entry(
        "Load the adapter, and name it in every request. Check that the engine supports its rank and all its modules.",
        how={"vllm": "set `enable_lora` and pass `lora_request`; in numdrift's spec, add `adapter=`"},
    ),
    "routing": Entry(
        "Try another kernel for the experts or another release, and report it to the engine's authors.",
        how={"vllm": "try another `moe_backend`, and turn off `enable_expert_parallel`"},
    ),
    "alignment": Entry(
        "Line the values up with their tokens: a token's logprob comes from the logits of the position before it.",
    ),
    "penalties": Entry(
        "Set the repetition, presence and frequency penalties to neutral in every request. A model's"
        " generation_config.json may turn one on.",
        where="sampler",
    ),
    "score-activation": Entry(
        "Apply the activation that the model declares, once. If you want logits, compare logits on both sides.",
        where="head",
        how={"vllm": "check `use_activation`, and the model's `problem_type`", "st": "check `activation_fn`"},
    ),
    "token-types": Entry(
        "Pass the tokenizer's `token_type_ids` to the model, and truncate them together with the token ids.",
        where="tokenizer",
    ),
    "pair-order": Entry("Send the query first, and the document second.", where="tokenizer"),
    "label-order": Entry("Order the scores by the model's `id2label`, and not by name or by score.", where="head"),
    "normalization": Entry(
        "Normalize in both the engine and Hugging Face, or in neither. Cosine similarity is not affected.",
        where="pooler",
    ),
    "dimensions": Entry(
        "Ask the engine and Hugging Face for the same `dimensions`, and normalize after shortening the vectors.",
        where="pooler",
    ),
    "order": Entry(
        "Order the results by their `index`, and undo any sorting by length before returning them.",
    ),
    "running-sum": Entry(
        "Sum each text separately, in float32. As a workaround, embed one text at a time.",
        where="pooler",
        how={"vllm": "upgrade (0.9.2 sums in float32, and 0.20 sums each text separately)"},
        switches=[Switch("max_num_seqs", 1)],
    ),
    "overflow": Entry("Run the model in bfloat16 or float32."),
    "state": Entry(
        "Turn off the engine's caches, and send one request at a time.",
        switches=[Switch("enable_prefix_caching", False), Switch("max_num_seqs", 1)],
    ),
    "kernel-choice": Entry(
        "No fix is needed. For bit-identical results in every batch, use a batch-invariant mode.",
    ),
    "layout": Entry(
        "Pass `logits.contiguous()`, use the PyTorch path, or pass the tensor's real strides to the kernel. vLLM's"
        " Triton kernel uses the real strides since 0.22.",
        where="sampler",
    ),
    "ties": Entry(
        "No fix is needed. In tests, compare the kept probabilities instead of the masks.",
        where="sampler",
    ),
    "filter-order": Entry(
        "Apply the temperature, then top-k, then top-p over the tokens that top-k kept.",
        where="sampler",
    ),
    "filter-mass": Entry(
        "With these settings, use a sort-based implementation. Report the smallest failing case to the kernel's"
        " authors.",
        where="sampler",
    ),
    "defaults": Entry(
        "Set temperature, top-k, top-p and the penalties explicitly in every request.",
        where="sampler",
        how={"vllm": "you can also start with `--generation-config vllm`"},
    ),
    "logprob-mode": Entry(
        "Configure the engine to return the kind of logprobs that you need, and tell numdrift which kind that is with"
        " `logprob_mode`.",
        where="sampler",
        how={"vllm": "set `logprobs_mode`", "hf": "choose between `logits` and `scores`"},
    ),
}


def families_of(cost: Cost) -> tuple[Family, ...]:
    declared = [item for entry in CATALOGUE.values() for item in entry.hypotheses if item.cost is cost]
    return tuple(item.family for item in sorted(declared, key=lambda item: item.rank))


def cause(name: str, evidence: Evidence, detail: str, remedy: str = "") -> Cause:
    return Cause(name, evidence, detail, remedy or CATALOGUE[name].remedy)


def with_advice(causes: list[Cause], engine: str | None, settings: Mapping[str, Any] | None = None) -> list[Cause]:
    """The causes, each remedy followed by what to set in this engine, unless its `settings` have that already."""
    given = dict(settings or {})
    if given.get("transformers_backend"):
        given["model_impl"] = "transformers"

    def advised(found: Cause) -> Cause:
        entry = CATALOGUE[found.id]
        steps = [entry.how[engine]] if engine in entry.how else []
        switches = [switch for switch in entry.switches if given.get(switch.name) != switch.value]
        if engine == "vllm" and switches:
            steps.append(f"try {' or '.join(map(str, switches))}")
        if not (engine and steps):
            return found
        return replace(found, remedy=f"{found.remedy} In {ENGINE_NAMES[engine]}, {', or '.join(steps)}.")

    return [advised(found) for found in causes]
