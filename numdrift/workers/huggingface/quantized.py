"""The model with a checkpoint's exact weights. Quantized ones are dequantized exactly, in a plain model."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from numdrift.protocol.channel import PublicRefusal, Refusal
from numdrift.protocol.recipe import ModelSource
from numdrift.workers.huggingface import loading
from numdrift.workers.huggingface.head import body_of
from numdrift.workers.huggingface.old_releases import PLAIN_KERNELS
from numdrift.workers.huggingface.reconfigured import with_config

METHODS = ("compressed-tensors", "fp8")
REMEDY = "Use the original checkpoint as the model, and this one as an engine's `model=`."
# FP8 files with a scale for each tensor give the same factor another name, which transformers would drop.
FP8_SCALE_NAMES = {r"\.weight_scale$": ".weight_scale_inv"}
WEIGHT_SCALE = r"\.(weight_scale(_inv)?|scale)$"
INPUT_SCALE = r"\.(input|activation)_scale$"
Quantizer = Callable[[torch.Tensor], torch.Tensor]


def exact_model(source: ModelSource) -> Any:
    """As from `load_model`, with its `quantization`, and `input_quantizers` by module of its body."""
    config = loading.load_config(source)
    if getattr(config, "quantization_config", None):
        return _dequantized(source, config)
    model = loading.load_model(source, loading.stored_dtype(source), config, **PLAIN_KERNELS)
    model.quantization, model.input_quantizers = {}, {}
    return model


def _dequantized(source: ModelSource, config: Any) -> Any:
    scheme = dict(config.quantization_config)
    method = scheme.get("quant_method")
    if method not in METHODS or scheme.get("transform_config"):
        kind = "with rotations" if method in METHODS else f"by {method}"
        raise PublicRefusal(f"the model is quantized {kind}, which the reference cannot undo. {REMEDY}")
    asked, plain = copy.deepcopy(config), copy.deepcopy(config)
    asked.quantization_config = {**scheme, "dequantize": True}
    renaming = {"key_mapping": FP8_SCALE_NAMES} if method == "fp8" else {}
    try:
        loaded = loading.load_model(source, torch.float32, asked, **renaming, **PLAIN_KERNELS)
    except ImportError as error:
        raise Refusal(f"a package that reads this quantized checkpoint is missing. Install it: {error}") from error
    del plain.quantization_config
    for name in ("_attn_implementation", "_experts_implementation"):
        setattr(plain, name, getattr(loaded.config, name, None))
    try:
        model = with_config(loaded, plain, dict(loaded.named_buffers()))
    except ValueError:
        model = None
    if model is None or any(parameter.dtype != torch.float32 for parameter in model.parameters()):
        raise PublicRefusal(f"this transformers did not dequantize every weight of the model. {REMEDY}")
    body, model.missing_tensors, model.unused_tensors = body_of(loaded), loaded.missing_tensors, loaded.unused_tensors
    if method == "fp8":
        model.input_quantizers = _fp8_inputs(body, scheme, source)
        model.unused_tensors = [name for name in loaded.unused_tensors if not re.search(INPUT_SCALE, name)]
    else:
        model.input_quantizers = _declared_inputs(body)
    model.quantization = {"activations": bool(model.input_quantizers), "kv_cache": bool(scheme.get("kv_cache_scheme"))}
    return loading.for_single_passes(model, source)


def _declared_inputs(body: Any) -> dict[str, Quantizer]:
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    def quantize(module: Any, values: torch.Tensor) -> torch.Tensor:
        rule = module.quantization_scheme.input_activations
        return forward_quantize(module, values.to("cpu", torch.float32), "input", rule).to(values)

    return {
        name: functools.partial(quantize, module)
        for name, module in body.named_modules()
        if isinstance(module, torch.nn.Linear)
        and getattr(getattr(module, "quantization_scheme", None), "input_activations", None)
    }


def _fp8_inputs(body: Any, scheme: dict[str, Any], source: ModelSource) -> dict[str, Quantizer]:
    """With the checkpoint's static scales, or else in groups as wide as the weights' blocks."""
    from numdrift.workers.huggingface.module_edits import dynamically_quantized, statically_quantized

    def place(name: str) -> tuple[str, ...]:
        """A tensor's module, without the levels that transformers adds and removes when it loads."""
        return tuple(part for part in name.split(".")[:-1] if part not in ("model", "language_model", prefix))

    prefix, names = body.base_model_prefix, loading.stored_names(source)
    excluded = set(map(place, names)) - {place(name) for name in names if re.search(WEIGHT_SCALE, name)}
    scales = loading.stored_tensors(source, INPUT_SCALE) if scheme.get("activation_scheme") == "static" else {}
    static = {
        place(name): functools.partial(statically_quantized, scale=float(scale.max())) for name, scale in scales.items()
    }
    group = (scheme.get("weight_block_size") or ["token"])[-1]
    dynamic = functools.partial(dynamically_quantized, scheme=f"fp8/{group}")
    linears = {
        name: place(f"{name}.weight") for name, part in body.named_modules() if isinstance(part, torch.nn.Linear)
    }
    return {name: static.get(own, dynamic) for name, own in linears.items() if own not in excluded}
