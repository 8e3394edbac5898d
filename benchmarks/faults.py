"""Draw faults with random parameters for the planted engine. Imports nothing of numdrift."""

from __future__ import annotations

import random
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from planted import checkpoint

Fault = dict[str, Any]
Draw = Callable[[random.Random, str, str], Fault | None]  # None: this model or dtype cannot have the fault


def described(name: str, fault: Fault) -> str:
    """The name, and the settings that are no functions."""
    return " ".join([name, *(f"{key}={value}" for key, value in fault.items() if not callable(value))])


def is_decoder(model: str) -> bool:
    return checkpoint(model)[0].config.model_type == "llama"


def special_tokens(rng: random.Random, model: str, dtype: str) -> Fault:
    tokenizer = checkpoint(model)[1]
    if is_decoder(model):
        changes = [lambda r: [tokenizer.bos_token_id, *r], lambda r: [*r, tokenizer.eos_token_id]]
    else:
        changes = [lambda r: r[1:], lambda r: r[:-1], lambda r: r[1:-1], lambda r: r[:1] + r, lambda r: r + r[-1:]]
    return {"change_ids": rng.choice(changes)}


def text_normalization(rng: random.Random, model: str, dtype: str) -> Fault:
    if not is_decoder(model):
        return {"tokenizer": rng.choice([{"do_lower_case": False}, {"strip_accents": False}])}

    def without_accents(text: str) -> str:
        return "".join(c for c in unicodedata.normalize("NFD", text) if not unicodedata.combining(c))

    return {"clean": rng.choice([str.lower, without_accents, lambda text: " ".join(text.split())])}


def prompt(rng: random.Random, model: str, dtype: str) -> Fault:
    usual = ["query: ", "passage: ", "search_document: ", "Represent this sentence for searching relevant passages: "]
    return {"prefix": rng.choice(usual)}


def unlisted_prompt(rng: random.Random, model: str, dtype: str) -> Fault:
    return {"prefix": rng.choice(["topic: ", "review: ", "summary: ", "product title: ", "find similar: ", "note - "])}


def truncation(rng: random.Random, model: str, dtype: str) -> Fault:
    limit = rng.randint(14, 70)
    sliced = {"change_ids": lambda row: row[:limit]}
    return rng.choice([{"max_length": limit}, {"max_length": limit, "truncation_side": "left"}, sliced])


def position_ids(rng: random.Random, model: str, dtype: str) -> Fault | None:
    options = [{"position_shift": rng.randint(1, 5)}, {"position_shift": rng.randint(6, 60)}]
    return (
        None if is_decoder(model) else rng.choice([*options, {"padding_side": "left", "batch_size": rng.randint(3, 9)}])
    )


def attention_mask(rng: random.Random, model: str, dtype: str) -> Fault:
    reach = rng.randint(4, 40)
    if is_decoder(model):
        return {"may_see": rng.choice([lambda q, k: q + k >= 0, lambda q, k: (k <= q) & (q - k < reach)])}
    return {"may_see": rng.choice([lambda q, k: k <= q, lambda q, k: (q - k).abs() <= reach])}


def padding(rng: random.Random, model: str, dtype: str) -> Fault:
    ways = [{"pool_pads": True}, {"mask_not_passed": True, "padding_side": "left" if is_decoder(model) else "right"}]
    if not is_decoder(model):
        ways.append({"pool_pads": True, "mask_not_passed": True})
    return {**rng.choice(ways), "batch_size": rng.randint(2, 9), "sort": rng.random() < 0.3}


def activation(rng: random.Random, model: str, dtype: str) -> Fault:
    names = ["gelu", "gelu_pytorch_tanh"] if is_decoder(model) else ["gelu_new", "gelu_pytorch_tanh", "quick_gelu"]
    return {"config": {"hidden_act": rng.choice(names)}}


def weights(rng: random.Random, model: str, dtype: str) -> Fault:
    names = [n for n, t in checkpoint(model)[0].state_dict().items() if t.ndim == 1 and "pooler" not in n]
    lost = rng.choice([name for name in names if "key.bias" not in name])  # that bias cancels in the softmax
    return {"change_weights": lambda n, t: torch.full_like(t, n.endswith("weight")) if n == lost else t}


def pooling(rng: random.Random, model: str, dtype: str) -> Fault:
    modes = [mode for mode in ("cls", "mean", "max", "lasttoken") if mode != checkpoint(model)[2]["pooling"]]
    return rng.choice([*({"pooling": mode} for mode in modes), {"layer": -2}])


def missing_module(rng: random.Random, model: str, dtype: str) -> Fault | None:
    return {"skip_dense": True} if checkpoint(model)[2]["dense"] else None


def dimensions(rng: random.Random, model: str, dtype: str) -> Fault:
    return {rng.choice(["cut_before", "cut_after"]): rng.randint(32, 200)}


def order(rng: random.Random, model: str, dtype: str) -> Fault:
    seed, start = rng.getrandbits(32), rng.randint(0, 10)
    shuffles = [
        lambda v: v[np.random.default_rng(seed).permutation(len(v))],
        lambda v: np.roll(v, 1 + start, axis=0),
        lambda v: np.concatenate([v[:start], v[start : start + 4][::-1], v[start + 4 :]]),
    ]
    return {"afterwards": rng.choice(shuffles)}


def running_sum(rng: random.Random, model: str, dtype: str) -> Fault | None:
    possible = checkpoint(model)[2]["pooling"] == "mean" and dtype != "float32"
    return {"running_sum": (rng.choice([400, 600, 900, 10**6]), rng.random() < 0.4)} if possible else None


def precision(rng: random.Random, model: str, dtype: str) -> Fault | None:
    lower = {"float32": ["float16", "bfloat16"], "float16": ["bfloat16"]}.get(dtype)
    return {"dtype": rng.choice(lower)} if lower else None


def quantization(rng: random.Random, model: str, dtype: str) -> Fault:
    kind = rng.choice(["channel", "tensor", "fp8"])

    def rounded(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.ndim != 2 or "layer" not in name:
            return tensor
        if kind == "fp8":
            scale = tensor.abs().max() / 448
            return (tensor / scale).to(torch.float8_e4m3fn).float() * scale
        if kind == "tensor":
            return torch.fake_quantize_per_tensor_affine(tensor, float(tensor.abs().max()) / 127, 0, -127, 127)
        scales = tensor.abs().amax(1) / 127
        return torch.fake_quantize_per_channel_affine(tensor, scales, torch.zeros(len(scales)).int(), 0, -127, 127)

    return {"change_weights": rounded}


def state(rng: random.Random, model: str, dtype: str) -> Fault:
    rows = np.array(rng.sample(range(4, 20), 3))

    def stale(vectors: np.ndarray) -> np.ndarray:
        vectors[rows] = vectors[rows % 4]
        return vectors

    return {"afterwards": stale}


IN_CATALOGUE: dict[str, Draw] = {
    "special-tokens": special_tokens,
    "text-normalization": text_normalization,
    "prompt": prompt,
    "prompt (on no list)": unlisted_prompt,
    "truncation": truncation,
    "position-ids": position_ids,
    "attention-mask": attention_mask,
    "padding": padding,
    "activation": activation,
    "weights": weights,
    "pooling": pooling,
    "missing-module": missing_module,
    "normalization": lambda *_: {"toggle_normalize": True},
    "dimensions": dimensions,
    "order": order,
    "running-sum": running_sum,
    "precision": precision,
    "quantization": quantization,
    "state": state,
}


def _noise(rng: random.Random, scale: Callable[[np.ndarray], Any]) -> Fault:
    source = np.random.default_rng(rng.getrandbits(32))
    return {"afterwards": lambda v: v + source.normal(size=v.shape) * scale(v)}


def _even_noise(rng: random.Random, model: str, dtype: str) -> Fault:
    size = 10 ** rng.uniform(-3.2, -1)
    return _noise(rng, lambda vectors: size * vectors.std())


def _scaled_output(rng: random.Random, model: str, ending: tuple[str, ...], factor: float) -> Fault:
    """In one layer only."""
    names = [name for name, _ in checkpoint(model)[0].named_modules() if name.endswith(ending)]
    scaled = names[int(rng.random() * len(names))]

    def tamper(network: Any) -> None:
        network.get_submodule(scaled).register_forward_hook(lambda _, __, output: output * factor)

    return {"tamper": tamper, "module": scaled}


def _ramp(vectors: np.ndarray) -> np.ndarray:
    return np.arange(len(vectors))[:, None] / len(vectors)


OUTSIDE: dict[str, Draw] = {
    "attention scale": lambda rng, model, _: _scaled_output(rng, model, ("query", "q_proj"), rng.uniform(1.1, 2)),
    "MLP scale": lambda rng, model, _: _scaled_output(
        rng, model, ("intermediate.dense", "up_proj"), rng.uniform(0.6, 0.95)
    ),
    "norm epsilon": lambda rng, *_: {
        "config": dict.fromkeys(("layer_norm_eps", "rms_norm_eps"), 10 ** rng.uniform(-4, -2))
    },
    "even noise": _even_noise,
    "noise growing with position": lambda rng, *_: _noise(rng, lambda v: 0.2 * np.abs(v.mean(0)) * _ramp(v)),
    "leak from earlier texts": lambda *_: {"afterwards": lambda v: v + 0.01 * (np.cumsum(v, 0) - v)},
    "two tokens swapped": lambda *_: {"change_ids": lambda r: [*r[:2], *r[2:4][::-1], *r[4:]] if len(r) > 5 else r},
}
