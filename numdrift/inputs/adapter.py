"""A LoRA adapter, as peft saves it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from numdrift.inputs.declared import read_json
from numdrift.inputs.model import Model, identity_of, locate
from numdrift.protocol.recipe import ModelSource
from numdrift.records.errors import InputError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# With any of these, an adapter is more than two matrices for each linear layer.
EXTRAS = (
    "use_dora",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "lora_bias",
    "target_parameters",
)


def find_adapter(name: str) -> Path | None:
    """The folder of a local or published adapter; None if `name` holds something else."""
    folder, _ = locate(ModelSource(name), [CONFIG, WEIGHTS])
    return folder.resolve() if (folder / CONFIG).is_file() else None


def with_adapter(model: Model, name: str) -> Model:
    """`name` may be empty, for the model without any."""
    if not name:
        return replace(model, source=replace(model.source, adapter="", adapter_identity=""))
    if model.recipe.output != "logits":
        raise InputError("`adapter` is for judging a generator's logprobs. For an embedder, merge it into the model.")
    folder = find_adapter(name)
    if folder is None or not (folder / WEIGHTS).is_file():
        raise InputError(f"{name} must hold {CONFIG} and {WEIGHTS}. Save the adapter with peft's `save_pretrained`.")
    config = read_json(folder / CONFIG) or {}
    extras = [key for key in EXTRAS if config.get(key)] + ["bias"] * (config.get("bias", "none") != "none")
    if config.get("peft_type") != "LORA" or extras:
        problem = f"sets `{extras[0]}`" if extras else "is no LoRA adapter"
        raise InputError(
            f"{name} {problem}, which the reference does not follow. Merge it into the model with peft's"
            " `merge_and_unload`, and name the result as the model."
        )
    identity = identity_of(folder, ModelSource(str(folder)))
    return replace(model, source=replace(model.source, adapter=str(folder), adapter_identity=identity))
