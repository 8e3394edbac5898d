"""The 13 known vLLM bugs of Emerge (arXiv 2603.21851), each as a tiny architecture and a patch that puts it back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tiny_checkpoints import GEMMA, GENERATORS, GROUPED

Place = tuple[str, str]  # a module, and a fragment that occurs once in it


@dataclass(frozen=True)
class Bug:
    number: int
    what: str
    how: str
    stage: str = ""
    family: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    patches: dict[Place, str] = field(default_factory=dict)
    places: tuple[Place, ...] = ()  # of the forward pass's wrong statements, in the patched source
    kind: str = "vllm"
    options: str = ""
    as_internlm2: bool = False

    @property
    def recreated(self) -> bool:
        return bool(self.patches)


TEXT_TOKENS = 64
TABLE_ROWS = 32
CORE = "layers.0.attention.core"
TWO_RANKS = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
PARALLEL = ",tensor_parallel_size=2,env.VLLM_CPU_OMP_THREADS_BIND=nobind"
LONG_ROPE = {"short_factor": [1 + n / 64 for n in range(32)], "long_factor": [1.0 + n for n in range(32)]}

MODELS, LAYERS = "vllm.model_executor.models", "vllm.model_executor.layers"
INTERNLM2, COHERE, RUNNER = f"{MODELS}.internlm2", f"{MODELS}.commandr", "vllm.v1.worker.gpu_model_runner"
PHI3_ROPE, LOGITS = f"{LAYERS}.rotary_embedding.phi3_long_rope_scaled_rope", f"{LAYERS}.logits_processor"
OLMO, GLM, PHI, LLAMA4 = (f"transformers.models.{name}.modeling_{name}" for name in ("olmo", "glm", "phi", "llama4"))
ROTARY_CALL = "q, k = self.rotary_emb("
BACKEND = "vLLM now runs this family through its transformers backend"

BUGS = [
    Bug(
        8017,
        "Under tensor parallelism each InternLM2 rank splits its shard into query, key and value as if it held whole "
        "groups of heads.",
        "transformers has no InternLM2, so the model is a Llama, and the engine gets a copy in InternLM2's layout.",
        "layers.0.attention.qkv",
        "llama",
        TWO_RANKS,
        {
            (INTERNLM2, "if self.tp_size > 1:\n            qkv_map"): "if False:\n            qkv_map",
            (INTERNLM2, "if self.tp_size > 1:\n            splitter"): "if False:\n            splitter",
            (
                INTERNLM2,
                "(\n            seq_len, self.total_num_kv_heads, self.key_value_groups + 2, self.head_dim\n        )",
            ): "(seq_len, self.num_kv_heads, -1, self.head_dim)\n\n",
            (INTERNLM2, "q.reshape(seq_len, self.q_size * self.tp_size)"): "q.reshape(seq_len, -1)",
            (INTERNLM2, "k.reshape(seq_len, self.kv_size * self.tp_size)"): "k.reshape(seq_len, -1)",
            (INTERNLM2, "v.reshape(seq_len, self.kv_size * self.tp_size)"): "v.reshape(seq_len, -1)",
        },
        tuple((INTERNLM2, text) for text in ("qkv.view(", "v = torch.split(qkv, [", *(f"{x}.reshape(" for x in "qkv"))),
        options=PARALLEL,
        as_internlm2=True,
    ),
    Bug(
        3775,
        "OLMo's fused up and gate weight is sharded as one matrix, so one rank gets all of up and the other gate.",
        f"{BACKEND}, from unfused weights. The merged layer's loader is patched to give each rank those rows.",
        "layers.0.mlp.up",
        "olmo",
        TWO_RANKS,
        {
            (f"{LAYERS}.linear", "\n\n        param.load_merged_column_weight(\n"): (
                "\n        if loaded_shard_id != self.tp_rank: param.data.copy_(loaded_weight.roll(shard_size, 0))"
                "\n        if False: param.load_merged_column_weight(\n"
            )
        },
        ((OLMO, "self.gate_proj(x)"),),
        options=PARALLEL,
    ),
    Bug(
        3411,
        "Gemma's MLP uses the exact GELU in place of its tanh approximation.",
        "No departure.",
        "layers.0.mlp.activation",
        "gemma",
        GROUPED,
        {(f"{MODELS}.gemma", "_get_gemma_act_fn(hidden_act, hidden_activation)"): "GeluAndMul()"},
        ((f"{MODELS}.gemma", "self.act_fn(gate_up)"),),
    ),
    Bug(
        590,
        "GPT-J's rotary embedding pairs the two halves, as GPT-NeoX does, and not neighbours.",
        "The kernel then knew only one pairing. Here it is asked for that one.",
        CORE,
        "gptj",
        {"rotary_dim": 16, "n_inner": 256},
        {(f"{MODELS}.gpt_j", "is_neox_style=False"): "is_neox_style=True"},
        ((f"{MODELS}.gpt_j", ROTARY_CALL),),
    ),
    Bug(
        16904,
        "GLM's rotary width is halved only after the table is built, so the whole head is rotated and not half of it.",
        f"{BACKEND}, so the table of transformers' file is built at full width. The original also halved the width "
        "anew for each layer, which does not reach a kernel that takes the width from the table.",
        CORE,
        "glm",
        GROUPED,
        {(GLM, "int(head_dim * partial_rotary_factor)"): "head_dim"},
        ((GLM, "= self.rotary_emb("), (GLM, "= apply_rotary_pos_emb(")),
    ),
    Bug(
        3892,
        "Command R's rotary table is shorter than the context that it serves, and the kernel reads past its end.",
        f"The short length came from max_position_embeddings, and here is a constant {TABLE_ROWS}, since texts are cut "
        "to that field. The memory behind the table is made to hold zeros, so that runs repeat.",
        CORE,
        "cohere",
        {"num_key_value_heads": 3},
        {
            (COHERE, "max_position=self.max_position_embeddings"): f"max_position={TABLE_ROWS}",
            (f"{LAYERS}.rotary_embedding.base", "cache = cache.to(dtype)"): (
                "cache = torch.nn.functional.pad(cache.to(dtype), (0, 0, 0, 256))[: len(cache)]"
            ),
        },
        ((COHERE, ROTARY_CALL),),
    ),
    Bug(
        6220,
        "Gemma 2's sliding layers attend to the whole context.",
        "vLLM then capped the context at the window, and was wrong only with the cap lifted. Here there is none.",
        CORE,
        "gemma2",
        GEMMA,
        {(f"{MODELS}.gemma2", "config.sliding_window if is_sliding else None"): "None"},
        ((f"{MODELS}.gemma2", "self.attn(q, k, v)"),),
    ),
    Bug(
        18976,
        "Qwen2-VL's loader does not know the tensor names that transformers 4.52 saves.",
        "Not recreated: loading ends in a KeyError, so there are no numbers to compare. This is known from the fix and "
        "from other reports of that error. The report itself was not found.",
    ),
    Bug(
        9502,
        "Phi ignores its config's rotary base and length, and builds a short table with base 10,000.",
        f"{BACKEND}, which has no table. So transformers' file gets the fixed base, and zeros from position "
        f"{TABLE_ROWS} on stand for the memory behind the table's 2,048 rows.",
        CORE,
        "phi",
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0, "partial_rotary_factor": 0.5}},
        {
            (PHI, 'base = config.rope_parameters["rope_theta"]'): "base = 10000",
            (PHI, "emb.cos() * self.attention_scaling"): f"emb.cos() * (position_ids[..., None] < {TABLE_ROWS})",
            (PHI, "emb.sin() * self.attention_scaling"): f"emb.sin() * (position_ids[..., None] < {TABLE_ROWS})",
        },
        tuple((PHI, text) for text in ("emb.cos()", "emb.sin()", "= self.rotary_emb(", "= apply_rotary_pos_emb(")),
    ),
    Bug(
        25888,
        "Llama 4's complex rotary table is cast to the query's real dtype, which drops the sines.",
        "Far: the bug was in the vision tower, which no text reaches. The same cast is put into the text side's "
        "complex rotation, which only transformers has.",
        CORE,
        "llama4_text",
        GENERATORS["Llama4"][1],
        {
            (LLAMA4, f"{x}_ * freqs_cis[:, :, None, :]"): f"{x}_ * freqs_cis[:, :, None, :].to({x})"
            for x in ("xq", "xk")
        },
        ((LLAMA4, "xq_ * freqs_cis"), (LLAMA4, "xk_ * freqs_cis")),
        kind="hf",
    ),
    Bug(
        2059,
        "A decode step's position comes from the context's length after that is capped at Mistral's sliding window.",
        "The capped position also chose the slot in the KV cache. Here it reaches only the model.",
        CORE,
        "mistral",
        {**GROUPED, "sliding_window": 32},
        {
            (RUNNER, "positions = self.positions[:num_input_tokens]"): (
                "positions = self.positions[:num_input_tokens]; count = self.input_batch.num_reqs; "
                "prompts = self.input_batch.num_prompt_tokens[:count]"
                ".repeat(np.diff(self.query_start_loc.np[: count + 1])); "
                "last = self.model_config.get_sliding_window() - 1; "
                "positions = positions.where(positions < torch.from_numpy(prompts), positions.clamp(max=last))"
            )
        },
        ((RUNNER, "positions.clamp(max=last)"), (f"{MODELS}.mistral", ROTARY_CALL)),
    ),
    Bug(
        27414,
        "LongRoPE turns to its long factors in the middle of a generation, and keeps the keys of the short ones.",
        f"The original length is {TEXT_TOKENS} and not 4,096, and the texts end right at it. Fixed vLLM always takes "
        "the long factors, so it agrees with transformers only on a text together with its new tokens.",
        CORE,
        "phi3",
        {
            "num_key_value_heads": 3,
            "original_max_position_embeddings": TEXT_TOKENS,
            "rope_parameters": {"rope_type": "longrope", "rope_theta": 10000.0, **LONG_ROPE},
        },
        {(PHI3_ROPE, "torch.full_like(positions, k).long()"): "k * (positions > k).any()"},
        ((PHI3_ROPE, "(positions > k).any()"),),
        options=",max_model_len=256",
    ),
    Bug(
        7880,
        "Each rank's shard of a GGUF output head is padded with zeros to the whole vocabulary, so the gathered logits "
        "hold zeros in place of the second rank's.",
        "vLLM no longer reads GGUF itself, so the same sizing is applied to the weights of a plain Llama.",
        "head",
        "llama",
        TWO_RANKS,
        {
            (f"{LAYERS}.vocab_parallel_embedding", "# Copy the data. Select chunk corresponding to current shard."): (
                "param.data = param.data.new_empty(loaded_weight.shape)"
            )
        },
        (
            (f"{MODELS}.llama", "logits = self.logits_processor("),
            (LOGITS, "logits = self._apply_head(lm_head, hidden_states, embedding_bias)\n        if skip_gather"),
            (LOGITS, "logits = self._gather_logits("),
            (LOGITS, "logits[..., : self.org_vocab_size]"),
        ),
        options=PARALLEL,
    ),
]
