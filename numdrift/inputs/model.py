"""A model and its LoRA adapter, as their configuration files describe them. Nothing is loaded."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numdrift.inputs.declared import (
    bare_recipe,
    declared_recipe,
    labels_of,
    read_json,
    scoring_recipe,
    with_declared_options,
)
from numdrift.inputs.source import existing_file
from numdrift.protocol.devices import ModelSize
from numdrift.protocol.recipe import GENERATORS, ModelSource, Recipe, gguf_parts
from numdrift.records.errors import InputError, suggestion
from numdrift.records.files import digest, user_path
from numdrift.records.sentences import Sentence, say

OFFLINE: dict[str, str] = {}  # for the workers' environment, while the Hub is unreachable
SMALL_FILES = ["modules.json", "*config.json", "config_sentence_transformers.json", "chat_template.jinja"]
# What loaders read. Rollouts, logs and reports may lie in the same folder, and change nothing.
MODEL_FILE = re.compile(
    r"(model|pytorch_model|adapter_model|consolidated)([-.].*)?\.(safetensors|bin|index\.json)"
    r"|(adapter|generation|tokenizer|(video_)?(pre)?processor|sentence_.*|(hf_)?quant(ize)?)_config\.json"
    r"|(config|config_sentence_transformers|modules|params|tekken|added_tokens|special_tokens_map)\.json"
    r"|(tokenizer|vocab|merges|chat_template)\..*|.*\.(model|tiktoken)"
)
CLASSIFIERS = ("ForSequenceClassification",)
# Heads that serve only to train the network, or to generate. Any other one computes what the model is there for.
HEADS_OF_EMBEDDERS = r"CausalLM|ConditionalGeneration|MaskedLM|PreTraining|\w*Embedding\w*"

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# With any of these, an adapter is more than two matrices for each linear layer.
ADAPTER_EXTRAS = (
    "use_dora",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "lora_bias",
    "target_parameters",
)
# These values of `init_lora_weights` set only the adapter. Others, such as PiSSA and OLoRA, take it out of the model.
PLAIN_ADAPTER_STARTS = ("gaussian", "eva", "orthogonal", "mica", "nora")


class UnknownModel(InputError):
    """No configuration for transformers was found. An engine may still know the model."""


@dataclass(frozen=True)
class Model:
    source: ModelSource
    identity: str  # changes whenever the weights or the configuration may have
    config: dict[str, Any]
    recipe: Recipe
    prompts: dict[str, str]
    declares_pooling: bool
    folder: Path | None = None  # as the user named it, if it is a local one
    original: tuple[str, ...] = ()  # the `checkpoint` that a quantized model was made from, if it is known

    @property
    def commit(self) -> str:
        """Of a model on the Hub, when it was read; its branch may have moved since. Empty for a local folder."""
        return "" if self.folder else self.identity

    @property
    def checkpoint(self) -> tuple[str, str]:
        """These weights, as a recipe names them."""
        return self.source.name, self.commit

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or [self.config.get("model_type", "unknown")])[0])

    @property
    def is_generator(self) -> bool:
        is_decoder = self.architecture.endswith(GENERATORS) and not self.config.get("is_encoder_decoder")
        return is_decoder and not self.declares_pooling and not self.is_scorer

    @property
    def is_scorer(self) -> bool:
        return self.recipe.output == "scores"

    @property
    def labels(self) -> list[str]:
        """Of a scorer, in the order of its outputs."""
        return labels_of(self.config) if self.source.classifies else ["score"]

    @property
    def warning(self) -> Sentence:
        """A warning that every finding about this model must carry; usually empty."""
        own_classes = [name for name in self.config.get("auto_map") or {} if name.startswith("AutoModel")]
        if not own_classes or self.source.trust_remote_code:
            return Sentence()
        return say(
            "Warning: the model brings its own code (`auto_map`), but the reference is transformers' stock class, which"
            " may compute something else. If you trust that code, set `-p trust_remote_code true`. If the stock class"
            " is the right one, remove `auto_map` from config.json in a copy of the model."
        )

    def refuse_if_changed(self) -> None:
        """All that was read from a folder, and every answer about it, holds only for the files as they were."""
        for folder, identity in ((self.folder, self.identity), (self.source.adapter, self.source.adapter_identity)):
            if folder and files_identity(Path(folder)) != identity:
                raise InputError(
                    f"The files in {folder} have changed since they were read. Make a new `Lab` to judge against the"
                    " new ones; in a notebook, run it again from the start."
                )
        if self.source.gguf and _identity_of(gguf_parts(Path(self.source.gguf))) != self.source.gguf_identity:
            raise InputError(f"{self.source.gguf} has changed since it was read. Make a new `Lab`, or run it again.")

    def through_head(self) -> Model:
        """The same model, whose vector for a text is the logits after its last token."""
        return replace(self, recipe=Recipe(pooling=("lasttoken",), output="logits"))

    def size(self, tokens: int | None = None) -> ModelSize:
        return model_size(self.config, tokens)

    def prompt_named(self, name: str) -> str:
        if name not in self.prompts:
            hint = suggestion(name, self.prompts) if self.prompts else "It declares none; set `prompt` instead."
            raise InputError(f"{self.source.name} has no prompt named `{name}`. {hint}")
        return self.prompts[name]


def read_model(name: str, revision: str = "", trust_remote_code: bool = False, as_reranker: bool = False) -> Model:
    """`as_reranker` has a plain language model give scores, as it does in `CrossEncoder`."""
    patterns = [*SMALL_FILES, "tokenizer.json"] if as_reranker else SMALL_FILES
    folder, source = locate(ModelSource(name, revision or None, trust_remote_code), patterns)
    modules = [(str(m["type"]), str(m.get("path", ""))) for m in read_json(folder / "modules.json") or []]
    source = replace(source, subfolder=modules[0][1] if modules else "")
    config = read_json(folder / source.subfolder / "config.json")
    if config is None and (folder / "adapter_config.json").is_file():
        raise InputError(f"{name} is an adapter. Name its base model as the model, and this with `-p adapter`.")
    if config is None:
        raise UnknownModel(f"{name} has no config.json, so it is not a transformers model. Name one that is.")
    declared = read_json(folder / "config_sentence_transformers.json") or {}
    prompts = {key: value for key, value in (declared.get("prompts") or {}).items() if value}
    architecture, pools = str((config.get("architectures") or [""])[0]), any("Pooling" in kind for kind, _ in modules)
    classifies = architecture.endswith(CLASSIFIERS) and not pools
    source = replace(with_declared_options(source, folder) if modules else source, classifies=classifies, pools=pools)
    is_reranker = declared.get("model_type") == "CrossEncoder" or (as_reranker and architecture.endswith(GENERATORS))
    if classifies or is_reranker:
        recipe = scoring_recipe(name, folder, config, declared, modules, classifies)
    elif modules:
        recipe = declared_recipe(name, folder, modules)
    else:
        _refuse_other_heads(name, architecture)
        recipe = bare_recipe(folder, config)
    recipe = replace(
        recipe,
        prompt=prompts.get(declared.get("default_prompt_name"), ""),
        dimensions=declared.get("truncate_dim") or 0,
    )
    if source.name != str(folder.resolve()):  # a hub snapshot is named after its commit
        return Model(source, folder.name, config, recipe, prompts, bool(modules))
    return Model(source, files_identity(folder), config, recipe, prompts, bool(modules), folder.absolute())


def model_or_name(name: str, revision: str = "", trust_remote_code: bool = False, as_reranker: bool = False) -> Model:
    """Without a reference, a model may be no more than a name that the engines know."""
    try:
        return read_model(name, revision, trust_remote_code, as_reranker)
    except UnknownModel:
        recipe = Recipe(output="scores") if as_reranker else Recipe()
        return Model(ModelSource(name, revision or None, trust_remote_code), name, {}, recipe, {}, False)


def _refuse_other_heads(name: str, architecture: str) -> None:
    """Pooling the network under such a head would pass an engine whose scores are wrong."""
    head = re.search(r"For([A-Z]\w*)|(Reward|Rerank|Classif)\w*", architecture)
    if head and not re.fullmatch(HEADS_OF_EMBEDDERS, head[1] or head[0]):
        raise InputError(
            f"{name} serves scores from a head that numdrift cannot follow ({architecture}). Name an embedder, a"
            " generator, or a checkpoint for sequence classification."
        )


def locate(source: ModelSource, patterns: list[str]) -> tuple[Path, ModelSource]:
    folder = user_path(source.name)
    if folder.is_dir():
        return folder, replace(source, name=str(folder.resolve()), revision=None)
    if source.name.startswith(("/", ".", "~")) or source.name.count("/") > 1 or folder.exists():
        raise InputError(f"The model folder {source.name} does not exist. Check the path, or give a Hugging Face name.")
    warnings.filterwarnings("ignore", "IProgress not found")  # tqdm, in a notebook; its bars are off anyway
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    try:
        is_online = _hub_answers(source.name)
        revision = _commit_of(source) if is_online else source.revision
        found = snapshot_download(
            source.name, revision=revision, allow_patterns=patterns, local_files_only=not is_online
        )
        return Path(found), source
    except (OSError, ValueError) as error:
        at = f" at revision {source.revision}" if source.revision else ""
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        answer = f"the Hub answered {status}" if status else type(error).__name__
        raise UnknownModel(
            f"Cannot find the model {source.name}{at} on Hugging Face or in its cache ({answer}). Check the spelling "
            "and the network, log in with `hf auth login` if it is gated, or give a local folder."
        ) from None


def _commit_of(source: ModelSource) -> str | None:
    """That of the config file. The API of a mirror can name a commit of its own, whose files it then cannot list."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import EntryNotFoundError

    try:
        return Path(hf_hub_download(source.name, "config.json", revision=source.revision)).parent.name
    except EntryNotFoundError:  # an adapter, or a network in a subfolder
        return source.revision


def _hub_answers(name: str) -> bool:
    """If it does not, workers are told to use the cache: the libraries would retry every file for minutes."""
    from huggingface_hub import constants, get_session

    try:
        get_session().head(f"{constants.ENDPOINT}/api/models/{name}", timeout=10)
        OFFLINE.clear()
    except Exception:  # whichever HTTP library this release of the client uses
        OFFLINE["HF_HUB_OFFLINE"] = "1"
    return not OFFLINE


def _files_that_loaders_read(folder: Path) -> set[Path]:
    paths = {path for path in folder.glob("*") if MODEL_FILE.fullmatch(path.name)}
    for index in [path for path in paths if path.name.endswith(".index.json")]:
        paths |= {folder / shard for shard in set((read_json(index) or {}).get("weight_map", {}).values())}
    if any("auto_map" in (read_json(folder / name) or {}) for name in ("config.json", "tokenizer_config.json")):
        paths |= set(folder.glob("*.py"))
    return paths


def files_identity(folder: Path) -> str:
    """Changes whenever a file of the model or adapter in this folder does."""
    parts = {"", *(str(module.get("path", "")) for module in read_json(folder / "modules.json") or [])}
    paths = sorted(path for part in parts for path in _files_that_loaders_read(folder / part))
    return _identity_of(paths, folder)


def _identity_of(paths: list[Path], folder: Path = Path("/")) -> str:
    stats = {str(path.relative_to(folder)): path.stat() for path in paths if path.is_file()}
    return digest({name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()})


def find_adapter(name: str) -> Path | None:
    """The folder of a local or published adapter; None if `name` holds something else."""
    folder, _ = locate(ModelSource(name), [ADAPTER_CONFIG, ADAPTER_WEIGHTS])
    return folder.resolve() if (folder / ADAPTER_CONFIG).is_file() else None


def with_adapter(model: Model, name: str) -> Model:
    """`name` may be empty, for the model without any."""
    if not name:
        return replace(model, source=replace(model.source, adapter="", adapter_identity=""))
    if model.recipe.output != "logits":
        raise InputError("`adapter` is for judging a generator's logprobs. For an embedder, merge it into the model.")
    folder = find_adapter(name)
    if folder is None or not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(
            f"{name} must hold {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}. Save the adapter with peft's `save_pretrained`."
        )
    config = read_json(folder / ADAPTER_CONFIG) or {}
    extras = [key for key in ADAPTER_EXTRAS if config.get(key)]
    if config.get("bias", "none") != "none":
        extras.append("bias")
    if config.get("peft_type") != "LORA" or extras:
        problem = f"sets `{extras[0]}`" if extras else "is no LoRA adapter"
        raise InputError(
            f"{name} {problem}, which the reference does not follow. Merge it into the model with peft's"
            " `merge_and_unload`, and name the result as the model."
        )
    start = config.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in PLAIN_ADAPTER_STARTS:
        raise InputError(
            f"{name} was initialized by `{start}`, which rewrites the model's own weights, so it does not fit them as"
            " they are stored. Save it as a plain LoRA adapter, with peft's `path_initial_model_for_weight_conversion`,"
            " or merge it with `merge_and_unload` and name the result as the model."
        )
    identity = files_identity(folder)
    return replace(model, source=replace(model.source, adapter=str(folder), adapter_identity=identity))


def with_gguf(model: Model, name: str) -> Model:
    """With that file's weights in place of the checkpoint's. `name` may be empty, for the model as it is."""
    if not name:
        return model
    if model.recipe.output != "logits":
        raise InputError("`gguf` is for judging a generator's logprobs. For an embedder, set a `tolerance`.")
    parts = [existing_file(part, "GGUF weights").absolute() for part in gguf_parts(user_path(name))]
    for part in parts:
        with part.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise InputError(f"{part} is no GGUF file. Name the file that the server has loaded.")
    source = replace(model.source, gguf=str(parts[0]), gguf_identity=_identity_of(parts))
    return replace(model, source=source, original=model.checkpoint)


def with_original(model: Model, name: str) -> Model:
    """`name` may be empty, if the unquantized checkpoint is not known."""
    if name and (model.source.gguf or model.recipe.output != "logits"):
        raise InputError(
            "`original` is for a quantized generator's checkpoint. With `gguf`, the model is the original."
        )
    return replace(model, original=read_model(name).checkpoint) if name else model


def model_size(config: dict[str, Any], tokens: int | None = None) -> ModelSize:
    """The memory that a model takes, estimated before any weights are fetched.

    `tokens` is the longest text that the engine must hold; by default the model's own limit.
    """
    config = {**config, **(config.get("text_config") or {})}

    def first(*names: str, default: int = 1) -> int:
        return next((config[name] for name in names if type(config.get(name)) is int and config[name] > 0), default)

    width, heads = first("hidden_size", "n_embd", "d_model", "dim"), first("num_attention_heads", "n_head", "n_heads")
    head_size = first("head_dim", default=width // heads)
    key_width = first("num_key_value_heads", default=heads) * head_size
    inner = first("moe_intermediate_size", "intermediate_size", "n_inner", default=4 * width)
    experts = first("num_experts", "num_local_experts", "n_routed_experts")
    layers = first("num_hidden_layers", "n_layer", "n_layers")
    positions = tokens or first("max_position_embeddings", "n_positions")
    return ModelSize(
        layers=layers,
        layer_weights=2 * width * (heads * head_size + key_width) + 3 * width * inner * experts,
        table_weights=2 * first("vocab_size") * width,
        cache_values=2 * layers * key_width * positions,
        positions=positions,
        widest=max(width, heads * head_size, first("intermediate_size", default=inner)),
        width=width,
    )
