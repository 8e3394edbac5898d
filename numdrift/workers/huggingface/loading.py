"""Load a checkpoint's model, tokenizer and extra modules."""

from __future__ import annotations

import contextlib
import copy
import importlib
import inspect
import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import cached_file

from numdrift.protocol.channel import Refusal
from numdrift.protocol.recipe import GENERATORS, ModelSource
from numdrift.workers.huggingface.old_releases import DTYPE_ARGUMENT, IS_TRANSFORMERS_4
from numdrift.workers.huggingface.twin import without_weights

# sentence-transformers runs only the encoder of these.
ENCODER_CLASSES = {"t5": "T5EncoderModel", "mt5": "MT5EncoderModel", "umt5": "UMT5EncoderModel"}
CLASSIFIER = "AutoModelForSequenceClassification"
DOWNLOADS_AT_ONCE = 8

Tensors = dict[str, torch.Tensor]


def import_model_code() -> None:
    """Most of what a first load would wait for. transformers imports it only on demand."""
    for name in ("modeling_utils", "models.auto.modeling_auto", "models.auto.tokenization_auto"):
        importlib.import_module(f"transformers.{name}")


def _hub_arguments(source: ModelSource) -> dict[str, Any]:
    return {"revision": source.revision, "trust_remote_code": source.trust_remote_code, "subfolder": source.subfolder}


@contextlib.contextmanager
def _refusing_unknown(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise Refusal(
                f"{source.name} brings its own code. If you trust it, set `-p trust_remote_code true`."
            ) from error
        if "does not recognize this architecture" in str(error) or "Unrecognized" in str(error):
            raise Refusal(
                f"transformers {transformers.__version__} does not support the architecture of {source.name}. "
                "Install numdrift beside a newer transformers, or choose a model that this one can load."
            ) from error
        raise


def load_config(source: ModelSource) -> Any:
    with _refusing_unknown(source):
        options = json.loads(source.config_options)
        return transformers.AutoConfig.from_pretrained(source.name, **options, **_hub_arguments(source))


def saved_by(source: ModelSource) -> str | None:
    """The release of transformers that wrote config.json."""
    path = find_file(source, str(Path(source.subfolder) / "config.json"))
    return json.loads(path.read_bytes()).get("transformers_version") if path else None


def correct_attention(config: Any, wanted: str | None = None) -> str | None:
    """transformers' default attention silently drops a soft cap on the scores, as Gemma 2 has. Eager applies it."""
    return wanted or ("eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None)


def _pretrained(
    loader: Any, source: ModelSource, config: Any, dtype: Any, options: dict[str, Any], tensors: Tensors | None = None
) -> Any:
    attention = correct_attention(config, options.get("attn_implementation"))
    options = {**options, DTYPE_ARGUMENT: dtype, "attn_implementation": attention, "config": config}
    with _refusing_unknown(source):
        if not tensors:
            return loader.from_pretrained(source.name, **_hub_arguments(source), **options)
        model_class = _class_for(loader, source, config)
        if not isinstance(config, model_class.config_class or type(config)):  # only the text side of the model
            options["config"] = config.get_text_config()
        return model_class.from_pretrained(None, state_dict=tensors, **options)


def _class_for(loader: Any, source: ModelSource, config: Any) -> Any:
    """An Auto class loads only from a path."""
    if source.trust_remote_code and (own := (getattr(config, "auto_map", None) or {}).get(loader.__name__)):
        return get_class_from_dynamic_module(own, source.name, revision=source.revision)
    if issubclass(loader, transformers.PreTrainedModel):
        return loader
    with torch.device("meta"), without_weights():
        return type(loader.from_config(copy.deepcopy(config), trust_remote_code=False))


def has_language_head(source: ModelSource, config: Any) -> bool:
    """An embedder is loaded without, unless it is quantized: transformers undoes that only in the saved class."""
    name = str((config.architectures or [""])[0])
    if not name.endswith(GENERATORS) or config.is_encoder_decoder:
        return False
    if source.pools and getattr(config, "quantization_config", None):
        body = getattr(getattr(transformers, name, None), "base_model_prefix", "model")
        return any(tensor.startswith(f"{body}.") for tensor in stored_tensors(source))  # some hold only the body
    return not source.pools


def load_model(
    source: ModelSource, dtype: Any, config: Any = None, tensors: Tensors | None = None, **options: Any
) -> Any:
    """With the head that the model serves, and with `tensors` in place of the files' own.

    The result lists its `missing_tensors` and the `unused_tensors`.
    """
    transformers.utils.logging.disable_progress_bar()
    config = config or load_config(source)
    if IS_TRANSFORMERS_4 and config.model_type == "gemma3_text":
        transformers.Gemma3TextModel.base_model_prefix = "model"  # or it finds none of a generator's weights
    if has_language_head(source, config):
        loader = _language_model_class(config)
    else:
        name = CLASSIFIER if source.classifies else ENCODER_CLASSES.get(config.model_type, "AutoModel")
        loader = getattr(transformers, name)
    model, report = _pretrained(loader, source, config, dtype, {**options, "output_loading_info": True}, tensors)
    if model.config.is_encoder_decoder and config.model_type not in ENCODER_CLASSES:
        raise Refusal(f"{source.name} is an encoder-decoder model. Choose an encoder or a decoder embedder.")
    model.missing_tensors, model.unused_tensors = sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
    return for_single_passes(model, source)


def for_single_passes(model: Any, source: ModelSource) -> Any:
    text = model.config.get_text_config()
    if source.classifies and text.pad_token_id is None:
        text.pad_token_id = -1  # a decoder refuses a batch without one
    model.config.use_cache = text.use_cache = False
    model.config.return_dict = text.return_dict = True
    if "cache_params" in inspect.signature(model.base_model.forward).parameters:
        _rename_cache(model.base_model)
    return model.eval().requires_grad_(False)


def _rename_cache(body: Any) -> None:
    """A state-space model takes and returns its cache as `cache_params`, and would ignore `past_key_values`."""

    def before(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, {"cache_params" if name == "past_key_values" else name: value for name, value in kwargs.items()}

    body.register_forward_pre_hook(before, with_kwargs=True)
    body.register_forward_hook(lambda _, args, output: setattr(output, "past_key_values", output.cache_params))


def load_language_model(source: ModelSource, dtype: Any, **options: Any) -> Any:
    transformers.utils.logging.disable_progress_bar()
    config = load_config(source)
    config.return_dict = config.get_text_config().return_dict = True
    return _pretrained(_language_model_class(config), source, config, dtype, options).eval()


def _language_model_class(config: Any) -> Any:
    sees_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if sees_images else transformers.AutoModelForCausalLM


def load_tokenizer(source: ModelSource) -> Any:
    return transformers.AutoTokenizer.from_pretrained(
        source.name, **json.loads(source.tokenizer_options), **_hub_arguments(source)
    )


def find_file(source: ModelSource, name: str) -> Path | None:
    try:
        found = cached_file(source.name, name, revision=source.revision)
    except OSError:
        return None
    return Path(found) if found else None


def stored_tensors(source: ModelSource, pattern: str = "") -> Tensors:
    """By their names in the checkpoint, mapped from its files. Empty unless those are in safetensors."""
    folder = Path(source.subfolder)
    index = find_file(source, str(folder / "model.safetensors.index.json"))
    names = sorted(set(json.loads(index.read_text())["weight_map"].values())) if index else ["model.safetensors"]
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as downloads:
        paths = list(downloads.map(lambda name: find_file(source, str(folder / name)), names))
    files = [safe_open(path, "pt") for path in paths] if all(paths) else []
    return {name: file.get_tensor(name) for file in files for name in file.keys() if re.search(pattern, name)}  # noqa: SIM118


def load_module(source: ModelSource, folder: str) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The configuration and weights of a sentence-transformers module."""
    from safetensors.torch import load_file

    config = find_file(source, f"{folder}/config.json")
    weights = find_file(source, f"{folder}/model.safetensors") or find_file(source, f"{folder}/pytorch_model.bin")
    if config is None or weights is None:
        raise Refusal(f"{source.name} lists the module {folder}, but its files are missing. Download it again.")
    tensors = load_file(weights) if weights.suffix == ".safetensors" else torch.load(weights, "cpu", weights_only=True)
    return json.loads(config.read_text()), tensors


def first_position(model: Any) -> int:
    """RoBERTa-style models count positions from just after the padding index."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def position_limit(model: Any) -> int:
    """The longest text that the model has positions for."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or -1
    return limit - first_position(model) if limit > 0 else 2**31


def default_max_length(model: Any, tokenizer: Any) -> int:
    return min(int(tokenizer.model_max_length), position_limit(model))
