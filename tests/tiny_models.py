"""Small random models in the layouts that users bring. Heads have a size that vLLM supports."""

import functools

from support import MINILM

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert")
GROUPED = {"num_key_value_heads": 1, "head_dim": 32}
EXTRAS = {"gpt2": {"n_inner": 128}, "mistral": GROUPED, "qwen2": GROUPED, "qwen3": GROUPED}
EXTRAS["xlm-roberta"] = {"position_embedding_type": "absolute"}  # as in published checkpoints; vLLM needs it
POOLING_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


class TinyModels:
    def __init__(self, folder):
        self.folder = folder
        self.bare = functools.cache(self._bare)
        self.generator = functools.cache(self._generator)
        self.embedder = functools.cache(self._embedder)

    def _bare(self, family):
        import torch
        import transformers

        torch.manual_seed(0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM if family in ENCODERS else SMOLLM)
        config = transformers.AutoConfig.for_model(
            family,
            vocab_size=len(tokenizer),
            max_position_embeddings=512,
            initializer_range=0.1,
            **SIZES,
            **EXTRAS.get(family, {}),
        )
        loader = transformers.AutoModel if family in ENCODERS else transformers.AutoModelForCausalLM
        tokenizer.chat_template = None
        path = self.folder / family
        loader.from_config(config).save_pretrained(path)
        tokenizer.save_pretrained(path)
        return str(path)

    def _generator(self):
        """With a chat template, and logits as spread out as a real model's."""
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(self.bare("llama"))
        model.lm_head.weight.data *= 5
        path = self.folder / "generator"
        model.save_pretrained(path)
        transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(path)
        return str(path)

    def _embedder(self, family, pooling="mean", dense=0, normalize=True, include_prompt=True, default_prompt=None):
        import torch
        from sentence_transformers import SentenceTransformer

        try:
            from sentence_transformers.sentence_transformer import modules
        except ImportError:  # the oldest supported release
            from sentence_transformers import models as modules

        base = self.bare(family)
        torch.manual_seed(1)
        modes = [pooling] if isinstance(pooling, str) else pooling
        if hasattr(modules.Pooling, "get_embedding_dimension"):
            chosen = {"pooling_mode": pooling}
        else:
            chosen = {f"pooling_mode_{flag}": mode in modes for mode, flag in POOLING_FLAGS.items()}
        pooler = modules.Pooling(SIZES["hidden_size"], include_prompt=include_prompt, **chosen)
        parts = [modules.Transformer(base), pooler]
        parts += [modules.Dense(SIZES["hidden_size"] * len(modes), dense)] if dense else []
        parts += [modules.Normalize()] if normalize else []
        prompts = {"query": "Find passages that answer: "}
        path = self.folder / f"{family}-{len(list(self.folder.iterdir()))}"
        model = SentenceTransformer(modules=parts, prompts=prompts, default_prompt_name=default_prompt, device="cpu")
        model.save(str(path), create_model_card=False)
        return str(path)
