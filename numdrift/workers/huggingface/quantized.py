"""A quantized checkpoint as the reference: the same weights, dequantized exactly, in a plain model."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from numdrift.protocol.channel import Refusal
from numdrift.workers.huggingface.twins import with_config

METHODS = ("compressed-tensors", "fp8")
REMEDY = "Use the original checkpoint as the model, and this one as an engine's `model=`."
Quantizer = Callable[[torch.Tensor], torch.Tensor]


def dequantized(load: Callable[[Any], Any], config: Any) -> Any:
    """`load` takes a config and loads in float32. The result has `quantization`, and `input_quantizers` by module."""
    scheme = dict(config.quantization_config)
    method = scheme.get("quant_method")
    if method not in METHODS or scheme.get("transform_config"):
        kind = "with rotations" if method in METHODS else f"by {method}"
        raise Refusal(f"the model is quantized {kind}, which the reference cannot undo. {REMEDY}")
    asked, plain = copy.deepcopy(config), copy.deepcopy(config)
    asked.quantization_config = {**scheme, "dequantize": True}
    try:
        loaded = load(asked)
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
        raise Refusal(f"this transformers did not dequantize every weight of the model. {REMEDY}")
    body = loaded.base_model
    model.input_quantizers = _fp8_inputs(body, scheme) if method == "fp8" else _declared_inputs(body)
    model.quantization = {"activations": bool(model.input_quantizers), "kv_cache": bool(scheme.get("kv_cache_scheme"))}
    return model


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


def _fp8_inputs(body: Any, scheme: dict[str, Any]) -> dict[str, Quantizer]:
    """Engines quantize each input in groups as wide as the weights' blocks."""
    from numdrift.workers.huggingface.coarse_values import dynamically_quantized

    group = (scheme.get("weight_block_size") or ["token"])[-1]
    quantize = functools.partial(dynamically_quantized, scheme=f"fp8/{group}")
    return {name: quantize for name, module in body.named_modules() if isinstance(module, torch.nn.Linear)}
