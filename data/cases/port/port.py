"""A Llama written from scratch, with a KV cache and one planted slip. The notebook `port` finds it."""

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoConfig

PREFILL = 8  # tokens; the others are decoded one at a time


class Port(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.config = AutoConfig.from_pretrained(name)
        tensors = load_file(hf_hub_download(name, "model.safetensors"))
        self.weights = {key.removeprefix("model.").removesuffix(".weight"): w.float() for key, w in tensors.items()}

    def norm(self, x, name):
        return F.rms_norm(x, x.shape[-1:], self.weights[name], self.config.rms_norm_eps)

    def rotate(self, x, positions):
        half = x.shape[-1] // 2
        angles = positions[:, None] * self.config.rope_parameters["rope_theta"] ** (-torch.arange(half) / half)
        a, b = x.chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

    def attention(self, x, name, positions, cache):
        qkv = [x @ self.weights[f"{name}.{part}_proj"].T for part in "qkv"]
        q, k, v = (own.unflatten(-1, (-1, self.config.head_dim)).transpose(1, 2) for own in qkv)
        q, k = self.rotate(q, positions), self.rotate(k, positions)
        kv = torch.stack([k, v])
        cache[name] = torch.cat([cache[name], kv], 3) if name in cache else kv
        keys, values = cache[name].repeat(1, 1, q.shape[1] // k.shape[1], 1, 1)
        mixed = F.scaled_dot_product_attention(q, keys, values, is_causal=len(positions) > 1)
        return mixed.transpose(1, 2).flatten(2) @ self.weights[f"{name}.o_proj"].T

    def mlp(self, x, name):
        gate, up, down = (self.weights[f"{name}.{part}_proj"].T for part in ("gate", "up", "down"))
        return (F.silu(x @ gate) * (x @ up)) @ down

    def step(self, ids, positions, cache):
        x = self.weights["embed_tokens"][ids[:, positions]]
        for layer in (f"layers.{number}" for number in range(self.config.num_hidden_layers)):
            x = x + self.attention(self.norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", positions, cache)
            x = x + self.mlp(self.norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        return self.norm(x, "norm") @ self.weights["embed_tokens"].T

    def forward(self, ids):
        positions, cache = torch.arange(ids.shape[1]), {}
        return torch.cat([self.step(ids, own, cache) for own in (positions[:PREFILL], *positions[PREFILL:, None])], 1)
