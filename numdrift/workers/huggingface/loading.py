"""Load a checkpoint's model, tokenizer and extra modules."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import safe_open
from transformers.utils import cached_file

from numdrift.protocol.channel import Refusal
from numdrift.protocol.recipe import GENERATORS, ModelSource
from numdrift.workers.huggingface.quantized import dequantized
from numdrift.workers.huggingface.releases import DTYPE_ARGUMENT, IS_TRANSFORMERS_4, PLAIN_KERNELS

# sentence-transformers runs only the encoder of these.
ENCODER_CLASSES = {"t5": "T5EncoderModel", "mt5": "MT5EncoderModel", "umt5": "UMT5EncoderModel"}
CLASSIFIER = "AutoModelForSequenceClassification"
SCORING_HEADS = ("classifier.", "score.", "qa_outputs.", "v_head.")
HEAD_ROWS_AT_ONCE = 1024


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


def _pretrained(loader: Any, source: ModelSource, config: Any, dtype: Any, options: dict[str, Any]) -> Any:
    attention = correct_attention(config, options.get("attn_implementation"))
    options = {**options, DTYPE_ARGUMENT: dtype, "attn_implementation": attention}
    with _refusing_unknown(source):
        return loader.from_pretrained(source.name, config=config, **_hub_arguments(source), **options)


def load_model(source: ModelSource, dtype: Any, **options: Any) -> Any:
    transformers.utils.logging.disable_progress_bar()
    config = load_config(source)
    if IS_TRANSFORMERS_4 and config.model_type == "gemma3_text":
        transformers.Gemma3TextModel.base_model_prefix = "model"  # or it finds none of a generator's weights
    loader = getattr(
        transformers, CLASSIFIER if source.classifies else ENCODER_CLASSES.get(config.model_type, "AutoModel")
    )
    model, report = _pretrained(loader, source, config, dtype, {**options, "output_loading_info": True})
    if model.config.is_encoder_decoder and config.model_type not in ENCODER_CLASSES:
        raise Refusal(f"{source.name} is an encoder-decoder model. Choose an encoder or a decoder embedder.")
    if source.classifies and model.config.get_text_config().pad_token_id is None:
        model.config.get_text_config().pad_token_id = -1  # a decoder refuses a batch without one
    model.randomly_initialized = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))
    model.unused_tensors = sorted(report["unexpected_keys"])
    model.has_trained_pooler = not any(key.startswith("pooler.") for key in report["missing_keys"])
    model.unused_head = next((key for key in model.unused_tensors if key.startswith(SCORING_HEADS)), "")
    model.config.use_cache = model.config.get_text_config().use_cache = False
    return model.eval().requires_grad_(False)


def load_language_model(source: ModelSource, dtype: Any, **options: Any) -> Any:
    transformers.utils.logging.disable_progress_bar()
    config = load_config(source)
    return _pretrained(_language_model_class(config), source, config, dtype, options).eval()


def _language_model_class(config: Any) -> Any:
    sees_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if sees_images else transformers.AutoModelForCausalLM


def is_quantized(source: ModelSource) -> bool:
    return bool(getattr(load_config(source), "quantization_config", None))


def reference_language_model(source: ModelSource, **options: Any) -> Any:
    """With the checkpoint's exact weights."""
    if not is_quantized(source):
        return load_language_model(source, stored_dtype(source), **options)
    return _dequantized(_language_model_class(load_config(source)), source, options)


def reference_network(source: ModelSource, **options: Any) -> Any:
    """The same without the head. A scheme names the modules of the whole model, so that is what must be loaded."""
    if not is_quantized(source):
        return load_model(source, stored_dtype(source), **options)
    config = load_config(source)
    has_head = str((config.architectures or [""])[0]).endswith(GENERATORS)
    loader = getattr(transformers, CLASSIFIER if source.classifies else "AutoModel")
    whole = _dequantized(_language_model_class(config) if has_head else loader, source, options)
    model = whole if source.classifies else whole.base_model
    model.quantization, model.input_quantizers = whole.quantization, whole.input_quantizers
    model.randomly_initialized, model.unused_tensors, model.unused_head, model.has_trained_pooler = [], [], "", False
    model.config.use_cache = model.config.get_text_config().use_cache = False
    return model.requires_grad_(False)


def _dequantized(loader: Any, source: ModelSource, options: dict[str, Any]) -> Any:
    def load(config: Any) -> Any:
        model, report = _pretrained(loader, source, config, torch.float32, {**options, "output_loading_info": True})
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
            raise Refusal(f"the checkpoint of {source.name} lacks {missing[0]}. Quantize the model again.")
        return model

    transformers.utils.logging.disable_progress_bar()
    return dequantized(load, load_config(source))


class Head(NamedTuple):
    tensors: list[torch.Tensor]  # the weight, and any bias
    scale: float
    cap: float | None

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        """Computes in the dtype of `states`. Weights of another dtype are cast a slice at a time."""
        if self.tensors[0].dtype == states.dtype:
            logits = torch.nn.functional.linear(states, *self.tensors)
        else:
            slices = zip(*(tensor.split(HEAD_ROWS_AT_ONCE) for tensor in self.tensors))
            logits = torch.cat([torch.nn.functional.linear(states, *_cast_like(states, part)) for part in slices], -1)
        logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


def _cast_like(states: torch.Tensor, tensors: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
    with torch._C.DisableTorchFunction():
        return [tensor.to(states) for tensor in tensors]


def head_settings(config: Any) -> tuple[float, float | None]:
    """The logits' scale and soft cap."""
    fields = vars(config.get_text_config())
    return (fields.get("logit_scale") or 1) / (fields.get("logits_scaling") or 1), fields.get("final_logit_softcapping")


@functools.lru_cache(2)
@torch.no_grad()
def load_head(source: ModelSource) -> Head:
    """A language model's output head, checked against the model's own logits."""
    model = reference_language_model(source, **PLAIN_KERNELS)
    # Copies, or they would keep the whole checkpoint mapped a second time.
    tensors = [parameter.detach().clone() for parameter in model.get_output_embeddings().parameters()]
    head, ids = Head(tensors, *head_settings(model.config)), torch.tensor([[5, 6, 7]])
    seen: list[torch.Tensor] = []  # the states of the same pass, so that only the head is compared
    body = model.model if model.base_model is model else model.base_model  # transformers 4 does not always name it
    with body.register_forward_hook(lambda _, __, output: seen.append(output[0])):
        logits = model(ids).logits
    states = seen[0] if seen else body(ids)[0]
    if not torch.allclose(head(states).float(), logits.float(), rtol=0.02, atol=0.02, equal_nan=True):
        raise Refusal(
            f"the output head of {source.name} does more than a linear layer, a scale and a soft cap, so the reference "
            "cannot reproduce its logits. Choose another model."
        )
    return head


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


def stored_dtype(source: ModelSource) -> torch.dtype:
    """A dtype that holds the checkpoint exactly. The one named in config.json can be narrower than the weights."""
    folder = Path(source.subfolder)
    index = find_file(source, str(folder / "model.safetensors.index.json"))
    names = set(json.loads(index.read_text())["weight_map"].values()) if index else {"model.safetensors"}
    found: set[str] = set()
    for name in names:
        path = find_file(source, str(folder / name))
        if path is None:
            return torch.float32
        with safe_open(path, "pt") as file:
            found |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    floats = "+".join(name for name in found if "F" in name)
    return {"F16": torch.float16, "BF16": torch.bfloat16}.get(floats, torch.float32)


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
