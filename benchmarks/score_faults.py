"""A reranker or classifier with faults to plant. It imports nothing of numdrift, so it shares no code with it."""

from __future__ import annotations

import copy
import functools
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

Fault = dict[str, Any]
Draw = Callable[[random.Random, Any], Fault | None]  # gets the config; None if the model cannot have the fault
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
ACTIVATIONS = {"sigmoid": torch.sigmoid, "softmax": lambda logits: logits.softmax(-1)}

transformers.utils.logging.disable_progress_bar()
transformers.utils.logging.set_verbosity_error()


def tiny_scorer(folder: Path, family: str, tokenizer: str, **settings: Any) -> str:
    """Random weights, with logits about as spread out as a trained model's."""
    torch.manual_seed(0)
    words = transformers.AutoTokenizer.from_pretrained(tokenizer, model_max_length=128)
    words.chat_template = None
    sizes = {"vocab_size": len(words), "max_position_embeddings": 128, "pad_token_id": words.pad_token_id}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.1, **TINY | sizes | settings)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    _head(model).weight.data *= 4
    for part in (model, words):
        part.save_pretrained(folder)
    return str(folder)


def _head(model: Any) -> Any:
    return model.score if hasattr(model, "score") else model.classifier


@functools.cache
def checkpoint(name: str) -> tuple[Any, Any]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def own_activations(config: Any) -> list[str]:
    if "Identity" in str(config):
        return []
    return ["sigmoid" if config.num_labels == 1 or "multi_label" in str(config.problem_type) else "softmax"]


def _encoded(tokenizer: Any, inputs: list[Any], fault: Fault) -> dict[str, torch.Tensor]:
    tokenizer.truncation_side = fault.get("truncation_side", "right")
    prepared = [fault.get("prepare", lambda item: item)(item) for item in inputs]
    options = {"truncation": True, "max_length": fault.get("max_length"), "padding": True, "padding_side": "right"}
    rows = tokenizer(prepared, add_special_tokens=not fault.get("no_specials"), return_tensors="pt", **options)
    return fault.get("change_inputs", dict)(dict(rows))


@torch.no_grad()
def scores(name: str, inputs: list[Any], dtype: str, fault: Fault) -> np.ndarray:
    original, tokenizer = checkpoint(name)
    config = copy.deepcopy(original.config)
    config.update(fault.get("config", {}))
    options = {"dtype": getattr(torch, dtype), "attn_implementation": fault.get("attention", "sdpa")}
    weights = {key: value.clone() for key, value in original.state_dict().items()}
    model = type(original).from_pretrained(None, config=config, state_dict=weights, **options).eval()
    fault.get("tamper", id)(model)
    size = fault.get("batch_size", 1)
    batches = (_encoded(tokenizer, inputs[start : start + size], fault) for start in range(0, len(inputs), size))
    values = torch.cat([model(**batch).logits.float() for batch in batches])
    for step in fault.get("activations", own_activations(config)):
        values = ACTIVATIONS[step](values)
    return fault.get("afterwards", np.asarray)(values.numpy())


def _activation(draw: random.Random, config: Any) -> Fault:
    own = own_activations(config)
    options = [[], ["sigmoid"], 2 * (own or ["sigmoid"])]
    if config.num_labels > 1:
        options.append(["softmax"])
    return {"activations": draw.choice([option for option in options if option != own])}


def _token_types(draw: random.Random, config: Any) -> Fault | None:
    change = draw.choice([torch.zeros_like, torch.ones_like, lambda types: 1 - types])
    fault = {"change_inputs": lambda given: given | {"token_type_ids": change(given["token_type_ids"])}}
    return fault if config.num_labels == 1 and config.model_type == "bert" else None


def _separators(draw: random.Random, config: Any) -> Fault | None:
    def without_last(given: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: value[:, :-1] for name, value in given.items()}

    options: list[Fault] = []
    if config.model_type != "qwen3":
        options += [{"no_specials": True}, {"change_inputs": without_last}]
    if config.num_labels == 1:
        options.append({"prepare": " ".join})
    return draw.choice(options)


def _label_order(draw: random.Random, config: Any) -> Fault | None:
    shift = draw.randrange(1, max(2, config.num_labels))
    return {"afterwards": lambda values: np.roll(values, shift, 1)} if config.num_labels > 1 else None


def _head_weights(draw: random.Random, config: Any) -> Fault:
    factor = draw.choice([-1, -1, 0.5, 2])
    return {"tamper": lambda model: _head(model).weight.data.mul_(factor)}


def _unloaded(draw: random.Random, config: Any) -> Fault | None:
    def forget(model: Any) -> None:
        norms = [p for name, p in model.named_parameters() if "norm.weight" in name.lower()]
        norms[number % len(norms)].data.fill_(1)

    number = draw.randrange(100)
    return {"tamper": forget} if config.hidden_size > TINY["hidden_size"] else None  # a random model's are all ones


def _prefix(draw: random.Random, config: Any) -> Fault:
    prefix = draw.choice(["query: ", "passage: "])
    return {"prepare": lambda item: prefix + item if isinstance(item, str) else (prefix + item[0], item[1])}


def _gelu(draw: random.Random, config: Any) -> Fault:
    return {"config": {"activation" if config.model_type == "distilbert" else "hidden_act": "relu"}}


def _unmasked(draw: random.Random, config: Any) -> Fault | None:
    fault = {"batch_size": draw.choice([4, 8]), "change_inputs": lambda given: given | {"attention_mask": None}}
    return fault if config.model_type != "qwen3" else None  # a decoder never looks at the padding behind it


def _int8(draw: random.Random, config: Any) -> Fault:
    def quantize(model: Any) -> None:
        for name, module in model.base_model.named_modules():
            if isinstance(module, torch.nn.Linear) and "layer" in name:
                step = module.weight.float().abs().amax(1, keepdim=True) / 127
                module.weight.data = ((module.weight.float() / step).round() * step).to(module.weight.dtype)

    return {"tamper": quantize}


def _noise(draw: random.Random, config: Any) -> Fault:
    def disturb(model: Any) -> None:
        matrices = [p for name, p in model.base_model.named_parameters() if p.ndim == 2 and "layer" in name]
        matrix = matrices[number % len(matrices)]
        matrix.data += 0.5 * matrix.std() * torch.randn(matrix.shape, generator=torch.Generator().manual_seed(number))

    number = draw.randrange(100)
    return {"tamper": disturb}


def _dropped_token(draw: random.Random, config: Any) -> Fault:
    return {"change_inputs": lambda given: {k: torch.cat([v[:, :2], v[:, 3:]], 1) for k, v in given.items()}}


IN_CATALOGUE: dict[str, Draw] = {
    "score-activation": _activation,
    "token-types": _token_types,
    "special-tokens": _separators,
    "pair-order": lambda draw, config: {"prepare": lambda pair: pair[::-1]} if config.num_labels == 1 else None,
    "truncation": lambda draw, _: {
        "max_length": draw.randint(10, 18),
        "truncation_side": draw.choice(["left", "right"]),
    },
    "label-order": _label_order,
    "weights": _head_weights,
    "weights (a norm)": _unloaded,
    "prompt": _prefix,
    "activation": _gelu,
    "padding": _unmasked,
    "quantization": _int8,
    "order": lambda draw, config: {"afterwards": lambda values: values[::-1].copy()},
}
OUTSIDE: dict[str, Draw] = {"noise in a matrix": _noise, "a dropped token": _dropped_token}
HEALTHY: list[Fault] = [{"batch_size": 5}, {"batch_size": 16, "attention": "eager"}]
