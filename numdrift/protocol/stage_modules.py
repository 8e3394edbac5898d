"""The names of the modules behind each stage of a transformer block, in transformers and in vLLM."""

# Stage: (side, alternatives). An alternative lists modules whose outputs lie side by side in a fused one.
Layout = dict[str, tuple[str, list[list[str]]]]
POST_NORM: Layout = {
    "attention.qkv": ("out", [["attention.self.qkv_proj"], [f"attention.self.{p}" for p in ("query", "key", "value")]]),
    "attention.core": ("in", [["attention.output.dense"]]),
    "attention.out": ("out", [["attention.output.dense"]]),
    "attention.norm": ("out", [["attention.output.LayerNorm"]]),
    "mlp.up": ("out", [["intermediate.dense"]]),
    "mlp.activation": ("in", [["output.dense"]]),
    "mlp.down": ("out", [["output.dense"]]),
    "mlp.norm": ("out", [["output.LayerNorm"]]),
}
PRE_NORM: Layout = {
    "attention.norm": ("out", [["input_layernorm"], ["ln_1"]]),
    "attention.qkv": ("out", [["self_attn.qkv_proj"], [f"self_attn.{p}_proj" for p in "qkv"], ["attn.c_attn"]]),
    "attention.core": ("in", [["self_attn.o_proj"], ["attn.c_proj"]]),
    "attention.out": ("out", [["self_attn.o_proj"], ["attn.c_proj"]]),
    "mlp.norm": ("out", [["post_attention_layernorm"], ["ln_2"]]),
    "mlp.up": ("out", [["mlp.gate_up_proj"], ["mlp.gate_proj", "mlp.up_proj"], ["mlp.c_fc"]]),
    "mlp.activation": ("in", [["mlp.down_proj"], ["mlp.c_proj"]]),
    "mlp.down": ("out", [["mlp.down_proj"], ["mlp.c_proj"]]),
}
FAMILIES = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), POST_NORM),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gpt2"), PRE_NORM),
}
TOWARD_ZERO = "/zero"  # behind a trace's precision: the engine cuts to it, and does not round
TOKEN_TABLES = ("word_embeddings", "embed_tokens", "wte", "tok_embeddings", "embed_in")
