"""The recipe of a reranker or classifier, as `CrossEncoder` reads its files, or else transformers' pipeline."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from numdrift.inputs.declared import Modules, declared_recipe, has_chat_template, read_json, tokenizing_in
from numdrift.protocol.recipe import Recipe
from numdrift.records.errors import InputError

ACTIVATIONS = {"Identity": (), "Sigmoid": ("sigmoid",), "Softmax": ("softmax",), "Tanh": ("tanh",)}
ANSWERS = ("yes", "no")  # of a language model that declares no tokens of its own


def labels_of(config: dict[str, Any]) -> list[str]:
    names = config.get("id2label") or {number: f"LABEL_{number}" for number in range(config.get("num_labels", 2))}
    return [str(names[key]) for key in sorted(names, key=int)]


def _activation(name: str, config: dict[str, Any], declared: dict[str, Any], labels: int) -> tuple[str, ...]:
    path = (
        declared.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if path:
        if (kind := str(path).rpartition(".")[2]) not in ACTIVATIONS:
            raise InputError(f"{name} ends in the activation {path}. numdrift follows {', '.join(ACTIVATIONS)}.")
        return ACTIVATIONS[kind]
    if declared.get("model_type") == "CrossEncoder":
        return ("sigmoid",) * (labels == 1)
    if config.get("problem_type") == "regression":
        return ()
    return ("sigmoid",) if labels == 1 or config.get("problem_type") == "multi_label_classification" else ("softmax",)


def _score_tokens(name: str, folder: Path, modules: Modules) -> tuple[int, ...]:
    if paths := [path for kind, path in modules if kind.endswith(".LogitScore")]:
        settings = read_json(folder / paths[0] / "config.json") or {}
        tokens = [settings.get("true_token_id"), settings.get("false_token_id")]
    else:
        vocabulary = (read_json(folder / "tokenizer.json") or {}).get("model", {}).get("vocab")
        tokens = [vocabulary.get(word) if isinstance(vocabulary, dict) else None for word in ANSWERS]
    if tokens[0] is None or (tokens[1] is None and not paths):
        raise InputError(f"{name} names no tokens whose logits are its score. Save it as a `CrossEncoder` first.")
    return tuple(token for token in tokens if token is not None)


def scoring_recipe(
    name: str, folder: Path, config: dict[str, Any], declared: dict[str, Any], modules: Modules, classifies: bool
) -> Recipe:
    """Without a head that `classifies`, the score comes from Dense modules or from a language model's logits."""
    labels = len(labels_of(config)) if classifies else 1
    if any(kind.endswith(".Pooling") for kind, _ in modules):
        recipe = declared_recipe(name, folder, modules)
    else:
        recipe = tokenizing_in(folder / modules[0][1]) if modules else Recipe(chat="auto" * has_chat_template(folder))
        tokens = () if classifies else _score_tokens(name, folder, modules)
        recipe = replace(recipe, pooling=("lasttoken",), score_tokens=tokens)
    return replace(recipe, output="scores", score_activations=_activation(name, config, declared, labels))
