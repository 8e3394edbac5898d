"""The recipe that a model's sentence-transformers files declare, read as that library reads them."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from numdrift.protocol.recipe import POOLING_MODES, ModelSource, Recipe
from numdrift.records.errors import InputError

OLD_POOLING_KEYS = dict(
    zip(
        ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"),
        POOLING_MODES,
    )
)
TRANSFORMER_CONFIGS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# A model's files may not choose where code comes from.
NEVER_PASSED_ON = ("auto_map", "attn_implementation", "revision", "subfolder", "token", "trust_remote_code")

Modules = list[tuple[str, str]]  # class and folder

ACTIVATIONS = {"Identity": (), "Sigmoid": ("sigmoid",), "Softmax": ("softmax",), "Tanh": ("tanh",)}
ANSWERS = ("yes", "no")  # of a language model that declares no tokens of its own


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else None
    except ValueError as error:
        raise InputError(f"The model's {path.name} is not valid JSON ({error}). Repair or download it again.") from None


def has_chat_template(folder: Path) -> bool:
    in_config = (read_json(folder / "tokenizer_config.json") or {}).get("chat_template")
    return bool(in_config) or (folder / "chat_template.jinja").is_file()


def bare_recipe(folder: Path, config: dict[str, Any]) -> Recipe:
    """What sentence-transformers does with a checkpoint that declares nothing."""
    causal = (config.get("architectures") or [""])[0].endswith("ForCausalLM") and config.get("is_causal", True)
    return Recipe(pooling=("lasttoken" if causal else "mean",), chat="auto" if has_chat_template(folder) else "")


def _transformer_settings(folder: Path) -> dict[str, Any]:
    found = (read_json(folder / f"sentence_{family}_config.json") for family in TRANSFORMER_CONFIGS)
    return next(filter(None, found), {})


def _options(settings: dict[str, Any], old_name: str, new_name: str) -> dict[str, Any]:
    given = settings.get(old_name, settings.get(new_name)) or {}
    return {name: value for name, value in given.items() if name.lstrip("_") not in NEVER_PASSED_ON}


def with_declared_options(source: ModelSource, folder: Path) -> ModelSource:
    """With the arguments that the model asks its tokenizer and its configuration to be loaded with."""
    settings = _transformer_settings(folder / source.subfolder)
    return replace(
        source,
        tokenizer_options=json.dumps(_options(settings, "tokenizer_args", "processor_kwargs")),
        config_options=json.dumps(_options(settings, "config_args", "config_kwargs")),
    )


def tokenizing_in(folder: Path) -> Recipe:
    settings = _transformer_settings(folder)
    processing = settings.get("processing_kwargs") or {}
    message = (settings.get("modality_config") or {}).get("message")
    template = dict(processing.get("chat_template") or {}) if message is not None else {}
    limits = (  # the first that is set wins
        template.pop("max_length", None),
        (processing.get("common") or {}).get("max_length"),
        (processing.get("text") or {}).get("max_length"),
        _options(settings, "tokenizer_args", "processor_kwargs").get("model_max_length"),
        settings.get("max_seq_length"),
    )
    return Recipe(
        lower_case=bool(settings.get("do_lower_case")),
        max_length=next(filter(None, limits), 0),
        chat="" if message is None else message.get("format", "auto"),
        chat_options=json.dumps(template),
    )


def declared_recipe(name: str, folder: Path, modules: Modules) -> Recipe:
    steps = [(kind.rpartition(".")[2], path) for kind, path in modules if not kind.endswith(".Dropout")]
    kinds = [kind for kind, _ in steps]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize", "LayerNorm"}:
        raise InputError(
            f"{name} has an unsupported architecture: its modules are {', '.join(kinds)}. numdrift follows a "
            "Transformer and a Pooling module, then Dense, LayerNorm and Normalize. Choose such a model."
        )
    pooling = read_json(folder / steps[1][1] / "config.json")
    if pooling is None:
        raise InputError(f"{name} lacks {steps[1][1]}/config.json, which says how it pools. Copy the whole model.")
    modes = pooling.get("pooling_mode") or [m for k, m in OLD_POOLING_KEYS.items() if pooling.get(f"pooling_mode_{k}")]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if not set(modes) <= set(POOLING_MODES):
        raise InputError(f"{name} uses the pooling modes {modes}. numdrift supports {', '.join(POOLING_MODES)}.")
    normalize = kinds[-1] == "Normalize"
    finishing = steps[2:-1] if normalize else steps[2:]
    return replace(
        tokenizing_in(folder / steps[0][1]),
        pooling=tuple(modes),
        include_prompt=pooling.get("include_prompt", True),
        modules=tuple(f"{kind}:{path}" for kind, path in finishing),
        normalize=normalize,
    )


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
        return ("sigmoid",) if labels == 1 else ()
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
    """As `CrossEncoder` reads a reranker's or classifier's files, or else transformers' pipeline.

    Without a head that `classifies`, the score comes from Dense modules or from a language model's logits.
    """
    labels = len(labels_of(config)) if classifies else 1
    if any(kind.endswith(".Pooling") for kind, _ in modules):
        recipe = declared_recipe(name, folder, modules)
    else:
        if modules:
            recipe = tokenizing_in(folder / modules[0][1])
        else:
            recipe = Recipe(chat="auto" if has_chat_template(folder) else "")
        tokens = () if classifies else _score_tokens(name, folder, modules)
        recipe = replace(recipe, pooling=("lasttoken",), score_tokens=tokens)
    return replace(recipe, output="scores", score_activations=_activation(name, config, declared, labels))
