"""GPTQ, AWQ and NVFP4 checkpoints, as vLLM's own helpers pack and dequantize them."""

import pytest
import safetensors.torch
import tiny_checkpoints
import torch
from support import SHORT, slow

import numdrift as nd
from numdrift.workers.huggingface.deferred import ALL
from numdrift.workers.huggingface.quantized import dequantized

theirs = pytest.importorskip("vllm.model_executor.layers.quantization.utils.quant_utils")
fp4 = pytest.importorskip("vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils")
types = pytest.importorskip("vllm.scalar_type").scalar_types
GROUP = 128
SCHEMES = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
    "gptq, reordered": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": True},
    "gptq, 8 bits": {"quant_method": "gptq", "bits": 8, "group_size": GROUP, "checkpoint_format": "gptq_v2"},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
}


def packed(weight, scheme):
    """A module's tensors, and the weight that vLLM takes them for."""
    if "quant_algo" in scheme:
        overall = weight.abs().max() / (6 * 448)
        levels, scales = fp4.ref_nvfp4_quant(weight, 1 / overall, 16)
        codes = torch.bucketize(levels.abs(), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])) + 8 * (levels < 0)
        pairs, scales = (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), scales.to(torch.float8_e4m3fn)
        parts = {"weight": pairs, "weight_scale": scales, "weight_scale_2": overall, "input_scale": torch.tensor(4e-3)}
        return parts, fp4.dequantize_to_dtype(pairs, scales, overall, torch.float32, swizzle=False)
    (outputs, inputs), bits = weight.shape, scheme["bits"]
    order = torch.randperm(inputs) if scheme.get("desc_act") else torch.arange(inputs)
    kind = types.uint4b8 if scheme.get("sym") else types.uint4 if bits == 4 else types.uint8
    meant, levels, scales, zeros = theirs.quantize_weights(weight.T[order], kind, GROUP, not scheme.get("sym"))
    meant, levels = meant[order.argsort()], levels[order.argsort()]
    if scheme["quant_method"] == "awq":
        levels, zeros = (theirs.awq_pack(own, bits, *own.shape) for own in (levels, zeros))
        return {"qweight": levels, "qzeros": zeros, "scales": scales}, meant.T
    zeros = torch.full(scales.shape, 7) if scheme.get("sym") else zeros  # the first format stores 8 less 1
    parts = {"qweight": theirs.gptq_pack(levels, bits, inputs, outputs), "scales": scales}
    groups = (order.argsort() // GROUP).int()
    return parts | {"qzeros": theirs.pack_cols(zeros, bits, *zeros.shape), "g_idx": groups}, meant.T


@pytest.mark.parametrize("name", SCHEMES)
def test_the_weights_are_those_of_vllms_dequantization(name):
    torch.manual_seed(0)
    weight = torch.randn(64, 3 * GROUP)
    parts, meant = packed(weight, SCHEMES[name])
    scheme = {"quant_method": "nvfp4"} if name == "nvfp4" else SCHEMES[name]
    (found,) = dequantized({f"up.{part}": own for part, own in parts.items()}, scheme).values()
    assert 1e-3 < (meant - weight).norm() / weight.norm() < 0.2
    torch.testing.assert_close(found.read(lambda own: own, ALL), meant, rtol=1e-6, atol=1e-7)


def saved(folder, name):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    original = tiny_checkpoints.save("Llama", folder / "original", **sizes)[0]
    tensors = safetensors.torch.load_file(f"{original}/model.safetensors")
    for module in [own.removesuffix("weight") for own in tensors if own.endswith("_proj.weight")]:
        parts, _ = packed(tensors.pop(f"{module}weight").float(), SCHEMES[name])
        tensors |= {module + part: own.bfloat16() if part == "scales" else own for part, own in parts.items()}
    model = tiny_checkpoints.with_config(original, folder / "quantized", quantization_config=SCHEMES[name])
    safetensors.torch.save_file(
        {own: tensor.contiguous() for own, tensor in tensors.items()}, f"{model}/model.safetensors"
    )
    return model, original


@pytest.mark.engine
@pytest.mark.parametrize("name", ["awq", slow("gptq")])
def test_real_vllm_gets_a_verdict_and_the_cost_of_quantizing_is_told_apart(tmp_path, name):
    if "avx512" not in torch.backends.cpu.get_cpu_capability().lower() and not torch.cuda.is_available():
        pytest.skip("vLLM's quantized kernels need AVX-512 or a GPU")
    model, original = saved(tmp_path, name)
    lab = nd.Lab(model, original=original)
    comparison = lab.compare(lab.capture("vllm:dtype=bfloat16", SHORT[:4], generation={"new_tokens": 8, "samples": 16}))
    nd.assert_rounding(comparison)
    assert comparison.answer("logprobs").metrics["quantization_cost"] > 3 * comparison.mean_error


@pytest.mark.engine
def test_an_nvfp4_checkpoint_is_a_model_whose_quantized_inputs_count_as_rounding(tmp_path):
    reference = nd.Lab(saved(tmp_path, "nvfp4")[0]).reference
    assert reference.quantizes_activations
