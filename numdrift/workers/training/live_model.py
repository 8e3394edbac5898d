"""A model that is being trained: its weights as a checkpoint would hold them, and its logprobs."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers

from numdrift.protocol.channel import Refusal
from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.arithmetic import float32_is_exact
from numdrift.workers.huggingface.module_edits import is_linear
from numdrift.workers.huggingface.scoring import logprobs_from
from numdrift.workers.serving import dtype_name

SHARD_BYTES = 2**29
WRAPPERS = (
    r"^(module\.|_orig_mod\.)*(base_model\.model\.)?|(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)
POSITIONS_AT_ONCE = 256


def unwrapped(model: Any) -> Any:
    """From under DDP, `torch.compile` and peft."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    found = next((own for own in modules if isinstance(own, transformers.PreTrainedModel)), None)
    if found is None or found.get_output_embeddings() is None:
        raise Refusal(f"`model` is a {type(model).__name__}. Give the trainer's language model, from transformers.")
    return found


def save_description(model: Any, tokenizer: Any, folder: Path) -> None:
    """All but the weights."""
    model = unwrapped(model)
    if tokenizer is None:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
        except (OSError, ValueError):
            raise Refusal("The model does not say where its tokenizer is. Give that as `tokenizer`.") from None
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def stored_bytes(model: Any, state: Mapping[str, torch.Tensor] | None) -> int:
    """About what its `shards` take."""
    least = 4 if _adapted(unwrapped(model)) else 1
    return sum(
        own.numel() * max(own.element_size(), least) for own in (state.values() if state else model.parameters())
    )


def shards(model: Any, state: Mapping[str, torch.Tensor] | None) -> Iterator[tuple[list[str], bytes]]:
    """Each as the names of its tensors, and the bytes of a safetensors file."""
    shard: dict[str, torch.Tensor] = {}
    for name, tensor in _merged(unwrapped(model), model.state_dict() if state is None else state):
        shard[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        if sum(own.nbytes for own in shard.values()) >= SHARD_BYTES:
            yield list(shard), safetensors.torch.save(shard, {"format": "pt"})
            shard = {}
    if shard:
        yield list(shard), safetensors.torch.save(shard, {"format": "pt"})


def _adapted(model: Any) -> dict[str, Any]:
    return {re.sub(WRAPPERS, "", name): own for name, own in model.named_modules() if hasattr(own, "base_layer")}


def _merged(model: Any, state: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """LoRA is added in float32, so that a sampler's rounding of the sum can be replayed."""
    tensors, adapted = {re.sub(WRAPPERS, "", name): own for name, own in state.items()}, _adapted(model)
    if any(hasattr(own, "full_tensor") or not own.numel() or own.is_meta for own in tensors.values()):
        raise Refusal("The model's weights are spread over processes. Gather them, and give them as `state_dict`.")
    if getattr(model, "is_quantized", False):
        raise Refusal("A quantized model cannot be checked live. Save its rollouts, and name its checkpoint instead.")
    is_plain_lora = all(getattr(own, "lora_A", None) and not own.lora_variant for own in adapted.values())
    if not is_plain_lora or any(
        re.search(r"modules_to_save|prompt_encoder|lora_B\..*bias|base_layer\.base", own) for own in tensors
    ):
        raise Refusal("Of peft's methods, only plain LoRA on linear layers can be checked live. Use saved rollouts.")
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    head = next(name for name, own in model.named_modules() if own is model.get_output_embeddings())
    for name, tensor in tensors.items():
        owner, is_adapted, leaf = name.partition(".base_layer.")
        if ".lora_" in name or (is_tied and name == f"{head}.weight"):
            continue
        if is_adapted and leaf == "weight" and not (layer := adapted[owner]).disable_adapters:
            for adapter in (own for own in layer.active_adapters if own in layer.lora_A and not layer.merged):
                down, up = (tensors[f"{owner}.lora_{part}.{adapter}.weight"].float() for part in "AB")
                update = layer.scaling[adapter] * up @ down
                tensor = tensor.float() + (update.T if layer.fan_in_fan_out else update)
        yield name.replace(".base_layer.", "."), tensor


@contextlib.contextmanager
def _without_dropout(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def _logits(model: Any, ids: list[int]) -> torch.Tensor:
    with _without_dropout(model):
        return model(input_ids=torch.tensor([ids], device=unwrapped(model).device), use_cache=False).logits[0]


def computing_dtype(model: Any) -> str:
    """That of its linear layers as it is called now, under any autocast. Empty if TF32 may be on."""
    seen: list[torch.dtype] = []
    with next(filter(is_linear, model.modules())).register_forward_hook(
        lambda _, __, output: seen.append(output.dtype)
    ):
        _logits(model, [0, 1])
    may_be_tf32 = seen[0] == torch.float32 and not float32_is_exact(str(unwrapped(model).device))
    return "" if may_be_tf32 else dtype_name(seen[0])


def logprobs(model: Any, ids: list[int], positions: np.ndarray, temperature: float, recipe: Recipe) -> list[float]:
    """Of one sequence."""
    logits = _logits(model, ids)
    sequence, found = {"ids": ids, "start": int(positions[0]), "temperature": temperature}, []
    for some in np.split(positions, range(POSITIONS_AT_ONCE, len(positions), POSITIONS_AT_ONCE)):
        values = logprobs_from(logits[some - 1].float(), recipe, [(sequence, at) for at in some])
        found += values[range(len(some)), [ids[at] for at in some]].tolist()
    return found


def trl_logprobs(trainer: Any, batch: Mapping[str, Any]) -> torch.Tensor:
    """By the trainer's own code, as for its loss but without dropout."""
    ids, mask = (torch.cat([batch[f"prompt_{own}"], batch[f"completion_{own}"]], 1) for own in ("ids", "mask"))
    options = {name: batch[name] for name in ("sampling_mask", "images") if batch.get(name) is not None}
    options["batch_size"] = trainer.args.per_device_train_batch_size
    with _without_dropout(trainer.model):
        score = trainer._get_per_token_logps_and_entropies
        return score(trainer.model, ids, mask, batch["completion_ids"].shape[1], **options)[0]
