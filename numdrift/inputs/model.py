"""What a model declares about itself, read from its configuration files without loading it."""

from __future__ import annotations

import json
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numdrift.protocol.recipe import POOLING_MODES, ModelSource, Recipe
from numdrift.records.errors import InputError, suggestion
from numdrift.records.files import digest, user_path

OLD_POOLING_KEYS = dict(
    zip(
        ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"),
        POOLING_MODES,
    )
)
OFFLINE: dict[str, str] = {}  # for the workers' environment, while the Hub is out of reach
TRANSFORMER_CONFIGS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")


@dataclass(frozen=True)
class Model:
    source: ModelSource
    identity: str  # changes whenever the weights or the configuration may have
    config: dict[str, Any]
    recipe: Recipe
    prompts: dict[str, str]
    declares_pooling: bool

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or [self.config.get("model_type", "unknown")])[0])

    @property
    def is_generator(self) -> bool:
        return not self.declares_pooling and self.architecture.endswith(("ForCausalLM", "LMHeadModel"))

    def through_head(self) -> Model:
        """The same model, whose vector for a text is the logits behind its last token."""
        return replace(self, recipe=Recipe(pooling=("lasttoken",), modules=("Head:",)))

    def kv_cache_bytes(self, tokens: int | None = None) -> int:
        """Room for two texts of full length in float32."""

        def first(*names: str, default: int = 1) -> int:
            return next((self.config[name] for name in names if isinstance(self.config.get(name), int)), default)

        heads = first("num_attention_heads", "n_head")
        head_size = first("head_dim", default=first("hidden_size", "n_embd") // heads)
        per_token = 2 * 4 * first("num_hidden_layers", "n_layer") * first("num_key_value_heads", default=heads)
        return 2 * per_token * head_size * (tokens or first("max_position_embeddings", "n_positions"))

    def prompt_named(self, name: str) -> str:
        if name not in self.prompts:
            hint = suggestion(name, self.prompts) if self.prompts else "It declares none; set `prompt` instead."
            raise InputError(f"{self.source.name} has no prompt named `{name}`. {hint}")
        return self.prompts[name]


def read_model(name: str, revision: str = "", trust_remote_code: bool = False) -> Model:
    folder, source = _locate(ModelSource(name, revision or None, trust_remote_code))
    modules = [(str(m["type"]), str(m.get("path", ""))) for m in _read(folder / "modules.json") or []]
    source = replace(source, subfolder=modules[0][1] if modules else "")
    config = _read(folder / source.subfolder / "config.json")
    if config is None:
        raise InputError(f"{name} has no config.json, so it is not a transformers model. Name one that is.")
    declared = _read(folder / "config_sentence_transformers.json") or {}
    prompts = {key: value for key, value in (declared.get("prompts") or {}).items() if value}
    if modules:
        recipe = _declared_recipe(name, folder, modules)
    else:  # what sentence-transformers does with a bare checkpoint
        causal = (config.get("architectures") or [""])[0].endswith("ForCausalLM") and config.get("is_causal", True)
        recipe = Recipe(pooling=("lasttoken" if causal else "mean",))
    recipe = replace(
        recipe,
        prompt=prompts.get(declared.get("default_prompt_name"), ""),
        dimensions=declared.get("truncate_dim") or 0,
    )
    return Model(source, _identity(folder, source), config, recipe, prompts, bool(modules))


def _locate(source: ModelSource) -> tuple[Path, ModelSource]:
    folder = user_path(source.name)
    if folder.is_dir():
        return folder, replace(source, name=str(folder.resolve()), revision=None)
    if source.name.startswith(("/", ".", "~")) or source.name.count("/") > 1 or folder.exists():
        raise InputError(f"The model folder {source.name} does not exist. Check the path, or give a Hugging Face name.")
    warnings.filterwarnings("ignore", "IProgress not found")  # tqdm, in a notebook; its bars are off anyway
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    patterns = ["modules.json", "*config.json", "config_sentence_transformers.json"]
    try:
        found = snapshot_download(
            source.name,
            revision=source.revision,
            allow_patterns=patterns,
            local_files_only=not _hub_answers(source.name),
        )
        return Path(found), source
    except (OSError, ValueError) as error:
        at = f" at revision {source.revision}" if source.revision else ""
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        answer = f"the Hub answered {status}" if status else type(error).__name__
        raise InputError(
            f"Cannot find the model {source.name}{at} on Hugging Face or in its cache ({answer}). Check the spelling "
            "and the network, log in with `hf auth login` if it is gated, or give a local folder."
        ) from None


def _hub_answers(name: str) -> bool:
    """If it does not, workers are told to use the cache: the libraries would retry every file for minutes."""
    from huggingface_hub import constants, get_session

    try:
        get_session().head(f"{constants.ENDPOINT}/api/models/{name}", timeout=10)
        OFFLINE.clear()
    except Exception:  # whichever HTTP library this release of the client uses
        OFFLINE["HF_HUB_OFFLINE"] = "1"
    return not OFFLINE


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else None
    except ValueError as error:
        raise InputError(f"The model's {path.name} is not valid JSON ({error}). Repair or download it again.") from None


def _declared_recipe(name: str, folder: Path, modules: list[tuple[str, str]]) -> Recipe:
    steps = [(kind.rpartition(".")[2], path) for kind, path in modules if not kind.endswith(".Dropout")]
    kinds = [kind for kind, _ in steps]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize", "LayerNorm"}:
        raise InputError(
            f"{name} has an unsupported architecture: its modules are {', '.join(kinds)}. numdrift follows a "
            "Transformer and a Pooling module, then Dense, LayerNorm and Normalize. Choose such a model."
        )
    found = (_read(folder / steps[0][1] / f"sentence_{family}_config.json") for family in TRANSFORMER_CONFIGS)
    transformer: dict[str, Any] = next(filter(None, found), {})
    pooling = _read(folder / steps[1][1] / "config.json")
    if pooling is None:
        raise InputError(f"{name} lacks {steps[1][1]}/config.json, which says how it pools. Copy the whole model.")
    modes = pooling.get("pooling_mode") or [m for k, m in OLD_POOLING_KEYS.items() if pooling.get(f"pooling_mode_{k}")]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if not set(modes) <= set(POOLING_MODES):
        raise InputError(f"{name} pools by {modes}. numdrift supports {', '.join(POOLING_MODES)}.")
    normalize = kinds[-1] == "Normalize"
    return Recipe(
        lower_case=bool(transformer.get("do_lower_case")),
        max_length=transformer.get("max_seq_length") or 0,
        pooling=tuple(modes),
        include_prompt=pooling.get("include_prompt", True),
        modules=tuple(f"{kind}:{path}" for kind, path in steps[2 : len(steps) - normalize]),
        normalize=normalize,
    )


def _identity(folder: Path, source: ModelSource) -> str:
    if source.name != str(folder.resolve()):
        return folder.name  # a hub snapshot is named after its commit
    stats = {str(p.relative_to(folder)): p.stat() for p in [*folder.glob("*"), *folder.glob("*/*")] if p.is_file()}
    return digest({name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()})
