"""Qwen3 as plain functions over a dict of weights."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

Weights = dict[str, Tensor]


def rms(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    x32 = x.float()
    scale = torch.sqrt(torch.mean(x32 * x32, dim=-1, keepdim=True) + eps)
    return gain * (x32 / scale).to(x.dtype)


def rope(x: Tensor, offset: int, theta: float) -> Tensor:
    half = x.shape[-1] // 2
    rates = theta ** (-torch.arange(half) / half)
    steps = offset + torch.arange(x.shape[0])
    angles = steps[:, None, None] * rates
    cos = torch.cos(angles).to(x.dtype)
    sin = torch.sin(angles).to(x.dtype)
    lo, hi = x[..., :half], x[..., half:]
    return torch.cat([lo * cos - hi * sin, hi * cos + lo * sin], dim=-1)


def attend(x: Tensor, w: Weights, past: Weights, offset: int, cfg: dict) -> Tensor:
    n, d = x.shape[0], cfg["head_dim"]
    eps, theta = cfg["rms_norm_eps"], cfg["rope_parameters"]["rope_theta"]
    q = torch.einsum("te,fe->tf", x, w["q_proj"]).reshape(n, -1, d)
    k = torch.einsum("te,fe->tf", x, w["k_proj"]).reshape(n, -1, d)
    v = torch.einsum("te,fe->tf", x, w["v_proj"]).reshape(n, -1, d)
    q = rope(rms(q, w["q_norm"], eps), offset, theta)
    k = rope(rms(k, w["k_norm"], eps), offset, theta)
    if offset > 0:
        k = torch.cat([past["k"], k], dim=0)
        v = torch.cat([past["v"], v], dim=0)
    past["k"], past["v"] = k, v
    groups = q.reshape(n, cfg["num_key_value_heads"], -1, d)
    scores = torch.einsum("tghd,sgd->ghts", groups, k) * d**-0.5
    future = torch.full((n, offset + n), -torch.inf).triu(offset + 1)
    probs = torch.softmax(scores.float() + future, dim=-1).to(x.dtype)
    mixed = torch.einsum("ghts,sgd->tghd", probs, v).reshape(n, -1)
    return torch.einsum("tf,ef->te", mixed, w["o_proj"])


def swiglu(x: Tensor, w: Weights) -> Tensor:
    gate = x @ w["gate_proj"].T
    up = x @ w["up_proj"].T
    return (gate * torch.sigmoid(gate) * up) @ w["down_proj"].T


def layer(x: Tensor, w: Weights, past: Weights, offset: int, cfg: dict) -> Tensor:
    normed = rms(x, w["input_layernorm"], cfg["rms_norm_eps"])
    x = x + attend(normed, w, past, offset, cfg)
    normed = rms(x, w["post_attention_layernorm"], cfg["rms_norm_eps"])
    return x + swiglu(normed, w)


def run(ids: Tensor, params: dict, cache: list[Weights], offset: int, cfg: dict) -> Tensor:
    x = params["embed_tokens"][ids]
    for w, past in zip(params["layers"], cache):
        x = layer(x, w, past, offset, cfg)
    x = rms(x, params["norm"], cfg["rms_norm_eps"])
    return torch.einsum("te,ve->tv", x, params["lm_head"])


class Qwen(torch.nn.Module):
    def __init__(self, params: dict, cfg: dict) -> None:
        super().__init__()
        self.params, self.cfg = params, cfg

    def forward(self, batch: Tensor) -> Tensor:
        ids, prompt_len = batch[0], 6
        cache = [{} for _ in self.params["layers"]]
        rows = [run(ids[:prompt_len], self.params, cache, 0, self.cfg)]
        for t in range(prompt_len, len(ids)):
            rows.append(run(ids[t : t + 1], self.params, cache, t, self.cfg))
        return torch.cat(rows).unsqueeze(0)


def load(folder: str, dtype: torch.dtype) -> torch.nn.Module:
    cfg = json.loads(Path(folder, "config.json").read_text())
    params: dict = {"layers": [{} for _ in range(cfg["num_hidden_layers"])]}
    for name, tensor in load_file(Path(folder, "model.safetensors")).items():
        path = name.split(".")
        target = params["layers"][int(path[2])] if "layers" in path else params
        target[path[-2]] = tensor.to(dtype)
    params.setdefault("lm_head", params["embed_tokens"])
    return Qwen(params, cfg).eval()
