"""Llama with fused qkv, a rotation of neighbouring pairs and a static KV cache."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn


def apply_rotary_emb(x: Tensor, freqs_cis: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * freqs_cis).flatten(3).type_as(x)


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.eps, self.weight = eps, nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        output = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.eps)
        return output.type_as(x) * self.weight


class Attention(nn.Module):
    def __init__(self, args: SimpleNamespace) -> None:
        super().__init__()
        self.head_dim, self.n_rep = args.head_dim, args.num_attention_heads // args.num_key_value_heads
        self.q_size, self.kv_size = args.num_attention_heads * args.head_dim, args.num_key_value_heads * args.head_dim
        self.wqkv = nn.Linear(args.hidden_size, self.q_size + 2 * self.kv_size, bias=False)
        self.wo = nn.Linear(self.q_size, args.hidden_size, bias=False)

    def forward(self, x: Tensor, freqs_cis: Tensor, mask: Tensor, input_pos: Tensor, cache: Tensor) -> Tensor:
        bsz, seqlen, _ = x.shape
        qkv = self.wqkv(x).split([self.q_size, self.kv_size, self.kv_size], dim=-1)
        q, k, v = (t.view(bsz, seqlen, -1, self.head_dim).transpose(1, 2) for t in qkv)
        q, k = apply_rotary_emb(q, freqs_cis), apply_rotary_emb(k, freqs_cis)
        cache[0, :, :, input_pos] = k
        cache[1, :, :, input_pos] = v
        keys, values = cache.repeat_interleave(self.n_rep, dim=2)
        y = F.scaled_dot_product_attention(q, keys, values, attn_mask=mask)
        return self.wo(y.transpose(1, 2).reshape(bsz, seqlen, self.q_size))


class FeedForward(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.w1, self.w3 = nn.Linear(dim, hidden, bias=False), nn.Linear(dim, hidden, bias=False)
        self.w2 = nn.Linear(hidden, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class TransformerBlock(nn.Module):
    def __init__(self, args: SimpleNamespace) -> None:
        super().__init__()
        self.attention, self.feed_forward = Attention(args), FeedForward(args.hidden_size, args.intermediate_size)
        self.attention_norm, self.ffn_norm = (RMSNorm(args.hidden_size, args.rms_norm_eps) for _ in range(2))

    def forward(self, x: Tensor, freqs_cis: Tensor, mask: Tensor, input_pos: Tensor, cache: Tensor) -> Tensor:
        h = x + self.attention(self.attention_norm(x), freqs_cis, mask, input_pos, cache)
        return h + self.feed_forward(self.ffn_norm(h))


class Transformer(nn.Module):
    def __init__(self, args: SimpleNamespace) -> None:
        super().__init__()
        self.tok_embeddings = nn.Embedding(args.vocab_size, args.hidden_size)
        self.layers = nn.ModuleList(TransformerBlock(args) for _ in range(args.num_hidden_layers))
        self.norm, self.max_seq_len = RMSNorm(args.hidden_size, args.rms_norm_eps), args.max_position_embeddings
        self.output = nn.Linear(args.hidden_size, args.vocab_size, bias=False)
        self.cache_shape = (len(self.layers), 2, 1, args.num_key_value_heads, self.max_seq_len, args.head_dim)
        freqs = 1.0 / args.rope_parameters["rope_theta"] ** (torch.arange(0, args.head_dim, 2) / args.head_dim)
        self.freqs_cis = torch.polar(torch.ones(1), torch.outer(torch.arange(self.max_seq_len), freqs))

    def step(self, tokens: Tensor, input_pos: Tensor, caches: Tensor) -> Tensor:
        mask = torch.arange(self.max_seq_len) <= input_pos[:, None]
        h = self.tok_embeddings(tokens[:, input_pos])
        for i, layer in enumerate(self.layers):
            h = layer(h, self.freqs_cis[input_pos], mask, input_pos, caches[i])
        return self.output(self.norm(h))

    def forward(self, tokens: Tensor) -> Tensor:
        caches = self.output.weight.new_zeros(self.cache_shape)
        prefill = min(8, tokens.size(1))
        logits = [self.step(tokens, torch.arange(prefill), caches)]
        for pos in range(prefill, tokens.size(1)):
            logits.append(self.step(tokens, torch.tensor([pos]), caches))
        return torch.cat(logits, dim=1)


def load(folder: str, dtype: torch.dtype) -> nn.Module:
    args = SimpleNamespace(**json.loads(Path(folder, "config.json").read_text()))
    hf = {name.removesuffix(".weight"): w for name, w in load_file(Path(folder, "model.safetensors")).items()}
    state = {"tok_embeddings": hf["model.embed_tokens"], "norm": hf["model.norm"], "output": hf["lm_head"]}
    names = {"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    names |= {"attention.wo": "self_attn.o_proj", "feed_forward.w1": "mlp.gate_proj"}
    names |= {"feed_forward.w2": "mlp.down_proj", "feed_forward.w3": "mlp.up_proj"}
    for i in range(args.num_hidden_layers):
        state |= {f"layers.{i}.{ours}": hf[f"model.layers.{i}.{theirs}"] for ours, theirs in names.items()}
        q, k, v = (hf[f"model.layers.{i}.self_attn.{name}_proj"] for name in "qkv")
        q, k = (w.unflatten(0, (-1, 2, args.head_dim // 2)).transpose(1, 2).flatten(0, 2) for w in (q, k))
        state[f"layers.{i}.attention.wqkv"] = torch.cat([q, k, v])
    model = Transformer(args)
    model.load_state_dict({f"{name}.weight": w.to(dtype) for name, w in state.items()}, assign=True)
    return model.eval()
