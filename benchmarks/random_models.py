"""Random checkpoints in the shapes of published models, written a layer at a time, and rollouts of them."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import safetensors.torch
import tiny_checkpoints
import torch
import transformers

FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
SHAPES = {
    "tiny": ((128, 256, 2, 2, 2), 150_000, {}),
    "1.9B": ((2560, 8192, 22, 20, 5), 50_257, {"tie_word_embeddings": True}),
    "8B": ((4096, 14336, 32, 32, 8), 128_256, {}),
    "8B-experts": ((2048, 6144, 12, 32, 4), 151_936, {**EXPERTS, "head_dim": 128, "norm_topk_prob": True}),
}
PROMPT = 4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def save_random(name: str, folder: Path, positions: int = 32_768, in_fp8: bool = False) -> Path:
    """In bfloat16, or with its linear layers in blocks of FP8. Each expert has its own tensors, as when published."""
    sizes, vocabulary, more = SHAPES[name]
    fields = {"model_type": "llama", "tie_word_embeddings": False, **dict(zip(FIELDS, sizes)), **more}
    fields |= {"vocab_size": vocabulary, "max_position_embeddings": positions, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(**fields, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    if in_fp8:
        config.quantization_config = tiny_checkpoints.quantization_config("fp8")
    config.save_pretrained(folder)
    tiny_checkpoints.tokenizer().save_pretrained(folder)
    shards: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, shape in _shapes(model):
        shards[f"model-{'-'.join(path.split('.')[1:3])}.safetensors"][path] = shape
    torch.manual_seed(0)
    drawn, index = torch.randn(2**26, device=DEVICE).mul_(sizes[0] ** -0.5).bfloat16(), {}
    for file, shapes in shards.items():
        tensors = {}
        for path, shape in shapes.items():
            values = _windows(drawn, shape) if len(shape) > 1 else torch.ones(shape, dtype=torch.bfloat16)
            parts = tiny_checkpoints.quantized(values.float(), "fp8") if in_fp8 and "_proj" in path else {"": values}
            tensors |= {path + suffix: part.contiguous().cpu() for suffix, part in parts.items()}
        safetensors.torch.save_file(tensors, folder / file, {"format": "pt"})
        index |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return folder


def _shapes(model: Any) -> list[tuple[str, tuple[int, ...]]]:
    found = []
    for path, tensor in model.named_parameters():
        if tensor.ndim < 3:
            found.append((path, tuple(tensor.shape)))
            continue
        owner, _, leaf = path.rpartition(".")
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        shape = (tensor.shape[1] // len(parts), tensor.shape[2])
        found += [(f"{owner}.{expert}.{part}.weight", shape) for expert in range(len(tensor)) for part in parts]
    return found


def _windows(drawn: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Pieces of one draw, since drawing billions of numbers takes minutes."""
    values = drawn.new_empty(shape)
    for piece in values.view(-1).split(len(drawn) // 2):
        start = int(torch.randint(len(drawn) // 2, ()))
        piece.copy_(drawn[start : start + len(piece)])
    return values


def stock_model(folder: Path, **config: Any) -> Any:
    """In bfloat16, with these changes to its config."""
    placed: dict[str, Any] = {"device_map": DEVICE} if DEVICE == "cuda" else {}
    if "quantization_config" in json.loads((folder / "config.json").read_text()):  # its FP8 kernels come from the Hub
        placed["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **placed, **config)


@torch.no_grad()
def save_rollouts(model: Any, path: Path, lengths: list[int]) -> Path:
    """Random tokens with the model's logprobs of them, each sequence from one plain pass."""
    draw = torch.Generator().manual_seed(0)
    with path.open("w") as file:
        for length in lengths:
            ids = torch.randint(3, model.config.vocab_size, (length,), generator=draw).to(model.device)
            states = model.model(ids[None], use_cache=False)[0][0, PROMPT - 1 : -1]
            blocks = zip(states.split(256), ids[PROMPT:, None].split(256))
            logprobs = torch.cat([model.lm_head(own).float().log_softmax(1).gather(1, next_) for own, next_ in blocks])
            record = {"prompt_ids": ids[:PROMPT], "completion_ids": ids[PROMPT:], "logprobs": logprobs[:, 0]}
            print(json.dumps({key: values.tolist() for key, values in record.items()}), file=file)
    return path
