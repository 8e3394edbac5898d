"""A quantized checkpoint's tensors as a plain one would have them. Each is dequantized exactly, when it is read."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from numdrift.protocol.channel import PublicRefusal, Refusal
from numdrift.protocol.recipe import ModelSource
from numdrift.workers.huggingface.deferred import ALL, Fetch, Stored
from numdrift.workers.huggingface.loading import Tensors, find_file
from numdrift.workers.huggingface.rounding import dynamically_quantized, statically_quantized

REMEDY = "Use the original checkpoint as the model, and this one as an engine's `model=`."
FP8_WEIGHT_SCALES = ("{name}_scale_inv", "{name}_scale", "{module}.scale")
FP8_INPUT_SCALES = ("{module}.input_scale", "{module}.activation_scale", "{name}_activation_scale")
FP4_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
COMPRESSED_PARTS = r"(weight|input|output)_(packed|shape|g_idx|(global_)?scale|zero_point)|weight"
MODELOPT_PARTS = r"\.(weight|weight_scale|weight_scale_2|input_scale)$"
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight columns lies in a packed number


def scheme_of(source: ModelSource, config: Any) -> dict[str, Any]:
    """Empty for a plain checkpoint. NVIDIA's ModelOpt may keep it in a file of its own."""
    scheme = dict(getattr(config, "quantization_config", None) or {})
    if not scheme and (path := find_file(source, "hf_quant_config.json")):
        scheme = json.loads(path.read_bytes())["quantization"]
    if "quant_algo" not in scheme:
        return scheme
    method = {"NVFP4": "nvfp4", "FP8": "fp8"}.get(scheme["quant_algo"], f"ModelOpt's {scheme['quant_algo']}")
    cache = scheme.get("kv_cache_quant_algo") or scheme.get("kv_cache_scheme")
    return {"quant_method": method, "activation_scheme": "static", "kv_cache_scheme": cache}


def require_readable(scheme: dict[str, Any]) -> None:
    method = scheme.get("quant_method")
    if method not in READERS:
        kind = f"by {method}"
    elif scheme.get("transform_config"):
        kind = "with rotations"
    elif method in ("gptq", "awq") and scheme.get("bits") not in (2, 4, 8):
        kind = f"to {scheme.get('bits')} bits"
    elif method in ("gptq", "awq") and (packing := _packing_of(scheme)) not in ("gptq", "gptq_v2", "gemm"):
        kind = f"in the format {packing}"
    else:
        return
    raise PublicRefusal(f"the model is quantized {kind}, which the reference cannot undo. {REMEDY}")


def _packing_of(scheme: dict[str, Any]) -> str:
    usual = "gemm" if scheme["quant_method"] == "awq" else "gptq"
    names = ("version", "format") if usual == "gemm" else ("checkpoint_format", "format")
    return str(next(filter(None, map(scheme.get, names)), usual)).lower()


def dequantized(tensors: Tensors, scheme: dict[str, Any]) -> Tensors:
    """A scale that belongs to no weight stays, so that the model is refused for it."""
    if not tensors:
        raise PublicRefusal(f"the reference reads quantized weights only from safetensors files. {REMEDY}")
    try:
        return READERS[scheme["quant_method"]](dict(tensors), scheme)
    except ImportError as error:
        raise Refusal(f"a package that reads this quantized checkpoint is missing. Install it: {error}") from error


def _from_fp8(tensors: Tensors, scheme: dict[str, Any]) -> Tensors:
    """Inputs are quantized with the checkpoint's static scales, or else in groups as wide as the weights' blocks."""
    block = scheme.get("weight_block_size")
    dynamic = functools.partial(dynamically_quantized, scheme=f"fp8/{(block or ['token'])[-1]}")

    def taken(patterns: tuple[str, ...], name: str) -> torch.Tensor | None:
        names = (pattern.format(name=name, module=name.rpartition(".")[0]) for pattern in patterns)
        return next((tensors.pop(own) for own in names if own in tensors), None)

    for name in [name for name, tensor in tensors.items() if tensor.ndim >= 2 and tensor.element_size() == 1]:
        if name not in tensors or (scale := taken(FP8_WEIGHT_SCALES, name)) is None:
            continue
        levels, input_scale, inputs = tensors[name], taken(FP8_INPUT_SCALES, name), dynamic
        if input_scale is not None and scheme.get("activation_scheme") == "static":
            inputs = functools.partial(statically_quantized, scale=float(input_scale.max()))
        shape = (*levels.shape[:-1], levels.shape[-1] * (2 if levels.dtype == torch.int8 else 1))
        tensors[name] = Stored.of(shape, torch.float32, functools.partial(_scaled, levels, scale, block), inputs)
    return tensors


def _scaled(levels: torch.Tensor, scale: torch.Tensor, block: Any, fetch: Fetch, rows: slice) -> torch.Tensor:
    """There is one scale for the matrix, for each row, or for each block. The last blocks may be cut short."""
    experts = rows if levels.ndim > 2 else ALL
    if scale.ndim < levels.ndim:
        scale = scale.reshape(*levels.shape[:-2], -1, 1)
    levels, scale = fetch(levels[experts]), fetch(scale[experts])
    values = _from_fp4(levels) if levels.dtype == torch.int8 else levels.float()
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
    sizes = list(zip(values.shape[-2:], scale.shape[-2:]))
    if not block or any(-(-size // step) != count for (size, count), step in zip(sizes, block)):
        block = [size // count for size, count in sizes]
    scale = scale.repeat_interleave(block[1], -1)[..., : values.shape[-1]]
    if block[0] > 1 and values.shape[-2] % block[0] == 0:
        values.unflatten(-2, (-1, block[0])).mul_(scale.unsqueeze(-2))
    else:
        values.mul_(scale.repeat_interleave(block[0], -2)[..., : values.shape[-2], :])
    return values if levels.ndim > 2 else values[rows]


def _from_fp4(packed: torch.Tensor) -> torch.Tensor:
    table = torch.tensor([*FP4_LEVELS, *(-level for level in FP4_LEVELS)], dtype=torch.float32, device=packed.device)
    return table[torch.stack([packed & 15, (packed >> 4) & 15], -1).flatten(-2).long()]


def _from_gptq_or_awq(tensors: Tensors, scheme: dict[str, Any]) -> Tensors:
    """Both hold levels and zero points packed into 32 bits, with a row of `scales` for each group of inputs."""
    packing = _packing_of(scheme)
    for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        levels, zeros, scales = (tensors.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
        outputs = scales.shape[1]
        bits = 32 * zeros.shape[1] // outputs  # it may differ by layer
        inputs = len(levels) if packing == "gemm" else len(levels) * 32 // bits
        groups = tensors.pop(f"{module}.g_idx", None)
        groups = torch.arange(inputs) // -(-inputs // len(scales)) if groups is None else groups.long()
        read = functools.partial(_unpacked_weight, packing, bits, (levels, zeros, scales, groups))
        tensors[f"{module}.weight"] = Stored.of((outputs, inputs), torch.float32, read)
    return tensors


def _unpacked_weight(packing: str, bits: int, parts: tuple, fetch: Fetch, rows: slice) -> torch.Tensor:
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    levels, zeros, scales, groups = map(fetch, parts)
    levels = unpack_from_int32(levels, bits, (len(groups), scales.shape[1]), packed_dim=int(packing == "gemm"))
    zeros = unpack_from_int32(zeros, bits, scales.shape).int()  # both come less the same half of their range
    if packing == "gemm":
        levels, zeros = (own.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1) for own in (levels, zeros))
    elif packing == "gptq":  # the first format stores each zero point less 1
        half = 2 ** (bits - 1)
        zeros = (zeros + half + 1) % (2 * half) - half
    return ((levels - zeros[groups]) * scales.float()[groups]).T[rows]


def _from_modelopt_nvfp4(tensors: Tensors, _: dict[str, Any]) -> Tensors:
    from compressed_tensors.entrypoints.convert.converters import ModelOptNvfp4Converter

    modules = {name.removesuffix(".weight_scale_2") for name in tensors if name.endswith(".weight_scale_2")}
    quantized = {name: tensors.pop(name) for name in list(tensors) if re.sub(MODELOPT_PARTS, "", name) in modules}
    converter = ModelOptNvfp4Converter(targets=["re:.*"])
    return _from_compressed_tensors(tensors | converter.process(quantized), converter.create_config().model_dump())


def _from_compressed_tensors(tensors: Tensors, written: dict[str, Any]) -> Tensors:
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig.model_validate(
        {key: written[key] for key in QuantizationConfig.model_fields.keys() & written}
    )
    groups, modules = list(config.config_groups.values()), {}  # type: ignore[var-annotated]
    for name in tensors:
        module, _, part = name.rpartition(".")
        if re.fullmatch(COMPRESSED_PARTS, part):
            modules.setdefault(module, []).append(part)
    for module, names in modules.items():
        if "weight_scale" not in names or (scheme := _scheme_of(module, groups)) is None:
            continue
        parts = {part: tensors.pop(f"{module}.{part}") for part in names}
        parts = {
            part: own.float() if "scale" in part and own.element_size() > 1 else own for part, own in parts.items()
        }
        form = (
            scheme.format
            or config.format.replace("mixed-precision", "")
            or infer_module_format(torch.nn.Linear, scheme)
        )
        decompress = functools.partial(_weight_of, getattr(form, "value", form), scheme)
        inputs = scheme.input_activations and functools.partial(_as_declared, "input", scheme.input_activations, parts)
        reading = functools.partial(_decompressed, decompress, parts)
        tensors[f"{module}.weight"] = Stored.of(_unpacked_shape(parts), torch.float32, reading, inputs)
    return tensors


def _scheme_of(module: str, groups: list[Any]) -> Any:
    """The module's name goes before a pattern, and that before a class. Embedders may be saved without `model.`."""
    from compressed_tensors.utils import match_name

    names, kind = (module, f"model.{module}"), "Embedding" if "embed" in module else "Linear"
    by_target = {target: own for own in groups for target in own.targets}
    in_order = sorted(by_target, key=lambda target: (target.startswith("re:"), target))
    return by_target.get(next((own for own in in_order if any(match_name(name, own) for name in names)), kind))


def _unpacked_shape(parts: Tensors) -> list[int]:
    if "weight" in parts:
        return list(parts["weight"].shape)
    rows, columns = parts["weight_packed"].shape
    return parts["weight_shape"].tolist() if "weight_shape" in parts else [rows, 2 * columns]


def _decompressed(decompress: Callable, parts: Tensors, fetch: Fetch, rows: slice) -> torch.Tensor:
    fetched = {name: own if name == "weight_shape" or not own.ndim else fetch(own) for name, own in parts.items()}
    return decompress(fetched)[rows]


def _as_declared(side: str, rule: Any, parts: Tensors, values: torch.Tensor) -> torch.Tensor:
    """The `input` or the `weight` of a layer, quantized by the checkpoint's rule and scales."""
    from compressed_tensors.quantization import QuantizationStatus
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    scales = {name: own.to(values.device) for name, own in parts.items() if name.startswith(f"{side}_")}
    module = SimpleNamespace(quantization_status=QuantizationStatus.FROZEN, **scales)
    given = values.float()[None] if side == "input" else values.float()  # it finds tokens on the second axis
    return forward_quantize(module, given, side, rule).to(values).view_as(values)


def _weight_of(form: str, scheme: Any, parts: Tensors) -> torch.Tensor:
    """A `dense` checkpoint holds the weights as they were, and the scales with which to quantize them."""
    from compressed_tensors.compressors import BaseCompressor

    if form == "dense":
        return _as_declared("weight", scheme.weights, parts, parts["weight"].float())
    if form == "nvfp4-pack-quantized":  # the library would round the result to bfloat16
        scale = parts["weight_scale"].float() / parts["weight_global_scale"]
        return _from_fp4(parts["weight_packed"]).unflatten(1, (scale.shape[1], -1)).mul_(scale[..., None]).flatten(1)
    return BaseCompressor.get_value_from_registry(form).decompress(parts, scheme)["weight"]


READERS = {
    "compressed-tensors": _from_compressed_tensors,
    "fp8": _from_fp8,
    "gptq": _from_gptq_or_awq,
    "awq": _from_gptq_or_awq,
    "nvfp4": _from_modelopt_nvfp4,
}
