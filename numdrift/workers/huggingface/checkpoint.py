"""The model with a checkpoint's exact weights, which stay in their files."""

from __future__ import annotations

from typing import Any

import torch

from numdrift.protocol.recipe import ModelSource
from numdrift.workers.huggingface import loading
from numdrift.workers.huggingface.deferred import Stored
from numdrift.workers.huggingface.old_releases import PLAIN_KERNELS
from numdrift.workers.huggingface.quantized import dequantized, require_readable, scheme_of


def exact_model(source: ModelSource) -> Any:
    """As from `load_model`, with its `quantization`. Only a checkpoint that is not in safetensors is read now."""
    config = loading.load_config(source)
    if scheme := scheme_of(source, config):
        require_readable(scheme)
    tensors, gguf = loading.stored_tensors(source), None
    dtype = torch.float32 if scheme or source.gguf else _dtype_that_holds(tensors)
    if scheme:
        tensors = dequantized(tensors, scheme)
        vars(config).pop("quantization_config", None)
    if source.gguf:
        from numdrift.workers.huggingface.gguf_weights import GgufWeights

        gguf = GgufWeights(source.gguf, tensors, config)
        tensors, scheme = gguf.tensors, {"quant_method": "gguf"}
        if gguf.has_own_head:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    tensors = {name: Stored.mapped(own) if _is_plain_matrix(own) else own for name, own in tensors.items()}
    model = loading.load_model(source, dtype, config, tensors, **PLAIN_KERNELS)
    for module in model.modules():
        module._buffers.update({name: own.values() for name, own in module._buffers.items() if isinstance(own, Stored)})
    quantizes_inputs = any(getattr(own, "quantize_inputs", None) for own in tensors.values())
    model.quantization = scheme and {"activations": quantizes_inputs, "kv_cache": bool(scheme.get("kv_cache_scheme"))}
    if gguf:
        model.gguf, model.quantization["bytes"] = gguf, sum(own.data.nbytes for own in gguf.in_file.values())
    return model


def _is_plain_matrix(tensor: torch.Tensor) -> bool:
    return tensor.ndim >= 2 and tensor.is_floating_point() and not isinstance(tensor, Stored)


def _dtype_that_holds(tensors: loading.Tensors) -> torch.dtype:
    """The one named in config.json can be narrower than the weights."""
    found = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
    return found.pop() if found in ({torch.float16}, {torch.bfloat16}) else torch.float32
