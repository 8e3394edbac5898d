"""Mixtral without a cache: a rotary table and a loop over the experts."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn


class Rotary(nn.Module):
    def __init__(self, size: int, length: int, base: float) -> None:
        super().__init__()
        angles = torch.outer(torch.arange(length), base ** (-torch.arange(0, size, 2) / size)).repeat(1, 2)
        self.register_buffer("table", torch.stack([angles.cos(), angles.sin()]), persistent=False)

    def forward(self, states: Tensor) -> Tensor:
        cos, sin = self.table[:, : states.shape[2]]
        first, second = states.chunk(2, dim=-1)
        turned = torch.cat((-second, first), dim=-1)
        return states * cos + turned * sin


class GroupedAttention(nn.Module):
    def __init__(self, c: dict) -> None:
        super().__init__()
        width, self.heads, self.kv_heads = c["hidden_size"], c["num_attention_heads"], c["num_key_value_heads"]
        self.size = c.get("head_dim") or width // self.heads
        self.to_q = nn.Linear(width, self.heads * self.size, bias=False)
        self.to_k, self.to_v = (nn.Linear(width, self.kv_heads * self.size, bias=False) for _ in range(2))
        self.to_o = nn.Linear(self.heads * self.size, width, bias=False)
        self.rotary = Rotary(self.size, c["max_position_embeddings"], c["rope_parameters"]["rope_theta"])

    def forward(self, hidden: Tensor) -> Tensor:
        query = self.to_q(hidden).unflatten(-1, (self.heads, self.size)).permute(0, 2, 1, 3)
        key = self.to_k(hidden).unflatten(-1, (self.kv_heads, self.size)).permute(0, 2, 1, 3)
        value = self.to_v(hidden).unflatten(-1, (self.kv_heads, self.size)).permute(0, 2, 1, 3)
        query, key = self.rotary(query), self.rotary(key)
        context = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return self.to_o(context.permute(0, 2, 1, 3).flatten(2))


class Expert(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(width, inner, bias=False), nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        active = F.silu(self.gate(tokens))
        return self.down(active * self.up(tokens))


class SparseMoE(nn.Module):
    def __init__(self, c: dict) -> None:
        super().__init__()
        width, count, self.top_k = c["hidden_size"], c["num_local_experts"], c["num_experts_per_tok"]
        self.router = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(Expert(width, c["intermediate_size"]) for _ in range(count))

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, 1)
        probs = F.softmax(self.router(tokens).float(), dim=-1)
        weights, chosen = torch.topk(probs, self.top_k, dim=-1)
        weights = weights / weights.sum(dim=-1, keepdim=True)
        result = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            result[rows] += (expert(tokens[rows]) * weights[rows, slots, None]).to(result.dtype)
        return result.view_as(hidden)


class DecoderLayer(nn.Module):
    def __init__(self, c: dict) -> None:
        super().__init__()
        self.norm1, self.norm2 = (nn.RMSNorm(c["hidden_size"], c["rms_norm_eps"]) for _ in range(2))
        self.attn, self.moe = GroupedAttention(c), SparseMoE(c)

    def forward(self, hidden: Tensor) -> Tensor:
        attended = hidden + self.attn(self.norm1(hidden))
        update = self.moe(self.norm2(attended))
        return attended + update


class Mixtral(nn.Module):
    def __init__(self, c: dict) -> None:
        super().__init__()
        self.embed = nn.Embedding(c["vocab_size"], c["hidden_size"])
        self.blocks = nn.Sequential(*(DecoderLayer(c) for _ in range(c["num_hidden_layers"])))
        self.norm = nn.RMSNorm(c["hidden_size"], c["rms_norm_eps"])
        self.unembed = nn.Linear(c["hidden_size"], c["vocab_size"], bias=False)

    def forward(self, input_ids: Tensor) -> Tensor:
        hidden = self.blocks(self.embed(input_ids))
        return self.unembed(self.norm(hidden))


def load(folder: str, dtype: torch.dtype) -> nn.Module:
    names = {"model.": "", "embed_tokens": "embed", "layers": "blocks", "lm_head": "unembed"}
    names |= {"input_layernorm": "norm1", "post_attention_layernorm": "norm2", "self_attn": "attn"}
    names |= {"block_sparse_moe": "moe", "moe.gate": "moe.router", "w1": "gate", "w2": "down", "w3": "up"}
    names |= {f"{letter}_proj": f"to_{letter}" for letter in "qkvo"}
    state = load_file(Path(folder, "model.safetensors"))
    for old, new in names.items():
        state = {name.replace(old, new): tensor for name, tensor in state.items()}
    model = Mixtral(json.loads(Path(folder, "config.json").read_text()))
    model.load_state_dict(state)
    return model.to(dtype).eval()
