"""What differs between the supported releases of transformers, and which models an old one must refuse.

An old release may load a model without complaint and then compute it wrongly. An engine beside that transformers may
misread it in the same way, and would then pass. `benchmarks/reference_releases.py` compares a release with the pinned.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import transformers
from packaging.version import InvalidVersion, Version

from numdrift.protocol.channel import PublicRefusal, Refusal
from numdrift.workers.serving import short_message

IS_TRANSFORMERS_4 = Version(transformers.__version__).major == 4
DTYPE_ARGUMENT = "dtype" if hasattr(transformers.PretrainedConfig(), "dtype") else "torch_dtype"

# Loading options that keep the reference on plain torch code, in the releases that offer anything else.
PLAIN_KERNELS: dict[str, Any] = {}
if hasattr(transformers.PreTrainedModel, "set_experts_implementation"):
    PLAIN_KERNELS["experts_implementation"] = "eager"  # the default kernels for a mixture of experts reject float64
if hasattr(transformers.PreTrainedModel, "set_use_kernels"):
    PLAIN_KERNELS["use_kernels"] = False  # newer releases fetch kernels from the Hub by default


INSTALLED = Version(transformers.__version__)
PINNED = Version("5.19.0")
IS_OLD = INSTALLED < PINNED
# Before this release a decoder has one mask for all its layers, and each family adds its window in its own way.
HAS_MASK_PER_LAYER_TYPE = Version("4.53.0") <= INSTALLED
OWN_ENVIRONMENT = "Install numdrift in an environment of its own, and give this one to the engine with `python=`."
# Fields that tools leave in config.json, and that change no number.
HARMLESS_FIELDS = ("dtype", "torch_dtype", "use_cache", "gradient_checkpointing", "transformers.js_config")
HARMLESS_ENDINGS = ("_token_id", "_version", "_dropout")


def _refusal(problem: str) -> Refusal:
    return PublicRefusal(
        f"transformers {INSTALLED} {problem}, so it cannot serve as the reference for this model. {OWN_ENVIRONMENT}"
    )


@contextlib.contextmanager
def failures_explained() -> Iterator[None]:
    """An old release fails on a newer checkpoint with errors that do not mention versions."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        if not IS_OLD or isinstance(error, (OSError, MemoryError)) or "out of memory" in short_message(error):
            raise
        raise Refusal(
            f"transformers {INSTALLED} may be too old for this model. {OWN_ENVIRONMENT} It failed with:"
            f" {short_message(error)}"
        ) from error


def check_weights(missing: list[str], unexpected: list[str]) -> None:
    if IS_OLD and missing and len(unexpected) >= len(missing):
        raise _refusal(f"expects tensors under other names than the checkpoint has, among them {missing[0]}")


def check_config(config: Any, saved_by: str | None) -> None:
    """`saved_by` is the release that wrote config.json."""
    if not IS_OLD:
        return
    text = config.get_text_config()
    fields = _unknown_fields(text)
    if fields and _is_newer(saved_by):
        raise _refusal(f"ignores `{fields[0]}` in config.json, which was saved by {saved_by}")
    if "layer_types" in fields:  # an old release keeps the field when it saves a newer model again
        raise _refusal("ignores `layer_types` in config.json")
    if not HAS_MASK_PER_LAYER_TYPE and hasattr(text, "use_sliding_window"):
        if text.use_sliding_window:
            raise _refusal("applies the sliding window to the wrong layers")
        text.sliding_window = None  # or it is applied although it is turned off


def check_attention(config: Any, is_causal: bool) -> None:
    """`is_causal` is what the loaded model was seen to do."""
    text = config.get_text_config()
    if IS_OLD and is_causal:
        if getattr(text, "is_causal", None) is False:
            raise _refusal("ignores `is_causal` in config.json")
        if getattr(text, "use_bidirectional_attention", None) is True:
            raise _refusal("ignores `use_bidirectional_attention` in config.json")


def takes_attention_mask(model: Any) -> bool:
    """Whether a given mask replaces the model's own. Old Gemma layers add their window to it."""
    return HAS_MASK_PER_LAYER_TYPE or not any(getattr(module, "is_sliding", False) for module in model.modules())


def _is_newer(release: str | None) -> bool:
    try:
        return Version(release or "0") > INSTALLED
    except InvalidVersion:
        return True


def _unknown_fields(config: Any) -> list[str]:
    """transformers keeps every field of config.json as an attribute, whether or not the model reads it."""
    known = {*inspect.signature(type(config).__init__).parameters, *dir(type(config)()), *HARMLESS_FIELDS}
    layer_types = set(getattr(config, "layer_types", None) or ())
    if layer_types == {"full_attention"} and not getattr(config, "sliding_window", None):
        known.add("layer_types")
    if getattr(config, "position_embedding_type", None) == "absolute":
        known.add("position_embedding_type")
    return [
        name
        for name, value in vars(config).items()
        if value is not None and name not in known and not name.startswith("_") and not name.endswith(HARMLESS_ENDINGS)
    ]
