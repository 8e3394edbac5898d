"""How a text becomes a vector, as plain data. The reference follows the recipe that a model declares."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")  # how their classes' names end
EVERY_LINEAR = "every linear layer"  # in place of a module's name


@dataclass(frozen=True)
class ModelSource:
    name: str  # hub name or local folder
    revision: str | None = None
    trust_remote_code: bool = False
    subfolder: str = ""  # where the transformer lies in an old sentence-transformers layout
    tokenizer_options: str = "{}"  # JSON: arguments that the model's sentence-transformers files ask for
    config_options: str = "{}"
    adapter: str = ""  # the folder of a LoRA adapter
    adapter_identity: str = ""  # changes whenever its files do
    gguf: str = ""  # a file whose weights replace the checkpoint's
    gguf_identity: str = ""
    classifies: bool = False  # its class ends in a head for sequence classification, which is loaded with it
    pools: bool = False  # its sentence-transformers files pool the network's states, so no head is loaded


def gguf_parts(path: Path) -> list[Path]:
    """A large file is split, and named by its first part."""
    if not (split := re.search(r"-\d{5}-of-(\d{5})\.gguf$", path.name)):
        return [path]
    numbers = range(1, int(split[1]) + 1)
    return [path.with_name(f"{path.name[: split.start()]}-{number:05}-of-{split[1]}.gguf") for number in numbers]


@dataclass(frozen=True)
class Recipe:
    """A model declares a few of these fields. The others exist so that a hypothesis can edit them."""

    # Tokenizing
    prompt: str = ""
    chat: str = ""  # the text is a turn in the chat template, its content "flat", "structured" or "auto"; "": it is not
    chat_options: str = "{}"  # JSON: arguments of the template
    lower_case: bool = False
    text_edits: tuple[str, ...] = ()  # from TEXT_EDITS and TOKENIZER_EDITS
    lead: tuple[int, ...] | None = None  # special tokens at the start; None: the tokenizer's own
    trail: tuple[int, ...] | None = None
    specials_after_cut: bool = False  # `lead` and `trail` replace the tokenizer's after truncation
    max_length: int = 0  # 0: the tokenizer's and the model's own limit
    truncation_side: str = ""  # "": the tokenizer's own
    cut_specials: bool = False  # truncate by slicing the finished ids
    max_characters: int = 0
    token_ids: tuple[int, ...] | None = None  # used in place of the text's own
    # A query with its document
    swapped: bool = False
    drops_empty: bool = False  # an empty document counts as none
    separator: str = ""  # between the two: "none" or "twice"; or one text, joined by "space" or "nothing"
    token_types: str = ""  # all "zeros", all "ones", "flipped", or those of the "uncut" pair; "": the tokenizer's own
    cut_from: str = "longest_first"  # or "only_first", "only_second"
    # Wiring
    position_shift: int = 0
    position_step: int = 1
    attention: str = ""  # "causal" or "bidirectional"; "": the model's own
    window: int | None = None  # how far from itself a token may look
    pad_to: int = 0
    pad_side: str = "right"
    pads_attended: bool = False
    pads_pooled: bool = False
    activation: str = ""
    weights: str = ""  # a scheme: "bfloat16", "int8/channel", "fp8/tensor/all"; after a "+", that of the embeddings
    linear_inputs: str = ""  # how linear layers quantize their input: "uint8/text", "int8/32"; "none": never
    rounded_in: tuple[str, ...] = ()  # parts that round to `rounded_to`: "activation", "attention", "linear"
    rounded_to: str = ""
    checkpoint: tuple[str, ...] = ()  # name and revision of another checkpoint, whose tensors replace ours
    checkpoint_part: str = ""  # only the tensors that match this, or "head"; "": all
    unloaded: str = ""  # a tensor that keeps its initial zeros or ones
    config: tuple[str, ...] = ()  # changes to config.json, each as JSON: [dotted path, value], or [path] to remove it
    skipped: str = ""  # norms that do nothing. Here and in `unloaded`, a * in a name stands for every layer.
    repeated: str = ""  # norms that are applied twice
    scaled: tuple[Any, ...] = ()  # modules, and the factor by which their output is multiplied
    kv_cache: str = ""  # the dtype to which keys and values are rounded; with "/zero" behind it, toward zero
    rotary: str = ""  # the pairs that turn: "interleaved" or "halves"; or what is rounded: "angles/bfloat16"
    chunk: int = 0  # attention does not look back across a multiple of this
    unseen: tuple[int, ...] = ()  # the tokens in front of the first number are hidden from those up to the second
    restart: int = 0  # position ids start anew at this token
    state_chunk: int = 0  # recurrent layers start anew at each multiple of this
    routing: str = ""  # a mistake in choosing or weighting experts; see workers/huggingface/routing.py
    adapter: str = ""  # the folder of an adapter that replaces the model's
    adapter_scale: float = 1.0
    adapter_skips: tuple[str, ...] = ()  # the modules that get no adapter
    # The first `prefix` tokens run by themselves. `checkpoint` and `adapter` apply only to them, `kv_cache` only after.
    prefix: int = 0
    prefix_is: str = ""  # sets `prefix` for each sequence: its "prompt", or its prompt's whole cache "blocks"
    rewired: tuple[str, ...] = ()  # formulas in place of the model's own steps; see workers/locating/scope.py
    rewired_from: int = 0  # the first position for which they hold
    rewired_prefill: int = 1  # how many tokens the engine runs at once, for a formula across tokens
    head_input: str = ""  # a classifier's head gets this pooling of the last states, or "unpooled" for the first state
    keeps_half_casts: bool = False  # casts to half precision in the model's own code are not widened
    # Pooling
    layer: int = -1
    before_norm: bool = False
    pooling: tuple[str, ...] = ("mean",)  # several modes are concatenated
    include_prompt: bool = True
    unpooled: tuple[int, int] = (0, 0)  # further tokens left out, at the start and at the end
    # Finishing
    output: str = "embedding"  # "scores"; or "logits": the pooled state goes through a language model's head
    modules: tuple[str, ...] = ()  # after the pooler: "Dense:2_Dense", "LayerNorm:3_LayerNorm", "Normalize:"
    normalize: bool = False  # a Normalize module at the very end
    dimensions: int = 0  # 0: all
    cut_before_normalizing: bool = False
    # From logits to scores
    score_tokens: tuple[int, ...] = ()  # a language model's logit is that of the first token, less that of any second
    head_scale: float = 1.0
    head_shift: tuple[float, ...] = ()  # by label
    label_order: tuple[int, ...] = ()  # for each place in the output, its label
    score_activations: tuple[str, ...] = ()  # in turn: "sigmoid", "softmax", "log_softmax" or "tanh"
    # From logits to a logprob
    logits_in: str = ""  # the dtype in which the head computes, if not the model's
    logits_rounded: str = ""  # the dtype to which only its result is rounded
    logit_scale: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    temperature_power: int = 1  # how often the logits are divided by the sequence's temperature
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    min_p_last: bool = False  # behind top-p, as in transformers; vLLM applies it first
    value_offset: float = 0.0  # added to every logprob
    as_logits: bool = False
    value_shift: int = 0  # a token gets the logprob of the token this far behind it
    label_shift: int = 0  # a token is looked up in the logits of the position this far behind it

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Recipe:
        values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        return cls(**values)
