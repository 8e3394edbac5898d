"""From one text's token states to its vector: the pooling and finishing parts of a recipe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from numdrift.protocol.channel import PublicRefusal
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.workers.huggingface.loading import load_module


def pool(states: torch.Tensor, modes: tuple[str, ...], skipped: int = 0) -> torch.Tensor:
    """Pool (tokens, width) states, leaving out the first `skipped`."""
    kept = states[skipped:]
    if not len(kept):
        return states.new_zeros(len(modes) * states.shape[1])
    return torch.cat([_pool(kept, mode, skipped).to(states.dtype) for mode in modes])


def _pool(states: torch.Tensor, mode: str, skipped: int) -> torch.Tensor:
    # Sums are kept in float32 at least, as in sentence-transformers and in today's vLLM.
    wide = states.to(torch.promote_types(states.dtype, torch.float32))
    if mode == "weightedmean":
        weights = torch.arange(skipped + 1, skipped + len(wide) + 1).to(wide)
        return (wide * weights[:, None]).sum(0) / weights.sum()
    if mode in ("cls", "lasttoken"):
        return states[0 if mode == "cls" else -1]
    if mode == "max":
        return states.amax(0)
    return wide.sum(0) / {"sum": 1, "mean": len(wide), "mean_sqrt_len_tokens": len(wide) ** 0.5}[mode]


def change_head_input(model: Any, mode: str) -> None:
    """A classifier picks its token itself, so every token is given the pooled state."""

    def pooled(states: torch.Tensor) -> torch.Tensor:
        return torch.stack([pool(text, (mode,)) for text in states])[:, None].expand_as(states)

    def in_output(_: Any, __: Any, output: Any) -> None:
        output["last_hidden_state"] = pooled(output[0])

    pooler = getattr(model.base_model, "pooler", None)
    if mode == "unpooled":
        pooler.register_forward_hook(lambda _, given, __: given[0][:, 0])  # type: ignore[union-attr]
    elif pooler is not None:
        pooler.register_forward_pre_hook(lambda _, given: (pooled(given[0]),))
    else:
        model.base_model.register_forward_hook(in_output)


def as_scores(recipe: Recipe, logits: torch.Tensor) -> torch.Tensor:
    """In float64, so that the activation loses nothing of the logits."""
    with torch._C.DisableTorchFunction():
        scores = logits.double() * recipe.head_scale
        scores = scores + scores.new_tensor(recipe.head_shift) if recipe.head_shift else scores
        scores = scores[..., list(recipe.label_order)] if recipe.label_order else scores
        for name in recipe.score_activations:
            scores = getattr(scores, name)(-1) if "softmax" in name else getattr(scores, name)()
    return scores


class Finishing:
    """The modules that follow the pooler: Dense, LayerNorm, Normalize, or a language model's head."""

    def __init__(self, source: ModelSource, head: Callable[[Recipe, torch.Tensor], torch.Tensor]) -> None:
        self.source, self.head = source, head
        self.loaded: dict[str, tuple[dict[str, Any], dict[str, torch.Tensor]]] = {}

    def __call__(self, recipe: Recipe, vectors: torch.Tensor) -> torch.Tensor:
        if recipe.output == "logits":
            return self.head(recipe, vectors)
        for module in recipe.modules:
            vectors = self._apply(module, vectors)
        if recipe.score_tokens:
            logits = self.head(recipe, vectors)[..., list(recipe.score_tokens)]
            vectors = logits[..., :1] - logits[..., 1:].sum(-1, keepdim=True)
        if recipe.output == "scores":
            return as_scores(recipe, vectors)
        if recipe.cut_before_normalizing:
            vectors = vectors[..., : recipe.dimensions or None]
        if recipe.normalize:
            vectors = functional.normalize(vectors, dim=-1)
        return vectors[..., : recipe.dimensions or None]

    def _apply(self, module: str, vectors: torch.Tensor) -> torch.Tensor:
        kind, _, folder = module.partition(":")
        if kind == "Normalize":
            return functional.normalize(vectors, dim=-1)
        if folder not in self.loaded:
            self.loaded[folder] = load_module(self.source, folder)
        config, stored = self.loaded[folder]
        weights = {name: tensor.to(vectors) for name, tensor in stored.items()}
        if kind == "LayerNorm":
            return functional.layer_norm(vectors, vectors.shape[-1:], weights["norm.weight"], weights["norm.bias"])
        out = _activation(config)(functional.linear(vectors, weights["linear.weight"], weights.get("linear.bias")))
        if not config.get("use_residual"):
            return out
        return out + (
            functional.linear(vectors, weights["residual.weight"]) if "residual.weight" in weights else vectors
        )


def _activation(config: dict[str, Any]) -> Any:
    path = config.get("activation_function", "torch.nn.Tanh")
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or not hasattr(torch.nn, name):
        raise PublicRefusal(f"a Dense module uses the activation {path}; the reference runs only those of torch.nn.")
    return getattr(torch.nn, name)()


def means_by_start(states: list[torch.Tensor], starts: list[int], dtype: torch.dtype, stepwise: bool) -> torch.Tensor:
    """Mean pooling through one cumulative sum over a packed batch, emulated on the CPU.

    Gives (starts, texts, width): each text's mean if its batch began at that start, and NaN for earlier texts. Torch's
    CPU kernel sums in higher precision and rounds only what it stores. A `stepwise` sum rounds after every token.
    """
    begun = torch.tensor(starts)
    means = torch.full((len(starts), len(states), states[0].shape[1]), torch.nan, dtype=torch.float32)
    total = torch.zeros(means[:, 0].shape, dtype=dtype if stepwise else torch.float64)
    for row, text in enumerate(states):
        active = int((begun <= row).sum())
        running, tokens = total[:active], text.to(dtype)
        before = running.to(dtype, copy=True)
        if stepwise:
            for token in tokens:
                running += token
        else:
            running += tokens.double().sum(0)
        means[:active, row] = (running.to(dtype).double() - before.double()) / len(tokens)
    return means


def jittered(states: list[torch.Tensor], dtype: torch.dtype, seed: int) -> list[torch.Tensor]:
    """The states with as much random noise as another healthy engine's rounding would add."""
    random, size = torch.Generator().manual_seed(seed), 2 * torch.finfo(dtype).eps
    return [text + size * text.std() * torch.randn(text.shape, generator=random) for text in states]
