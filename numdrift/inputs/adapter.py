"""A LoRA adapter, as peft saves it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from numdrift.inputs.declared import read_json
from numdrift.inputs.model import Model, files_identity, locate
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
# These values of `init_lora_weights` set only the adapter. Others, such as PiSSA and OLoRA, take it out of the model.
PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "nora")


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
    start = config.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in PLAIN_STARTS:
        raise InputError(
            f"{name} was initialized by `{start}`, which rewrites the model's own weights, so it does not fit them as"
            " they are stored. Save it as a plain LoRA adapter, with peft's `path_initial_model_for_weight_conversion`,"
            " or merge it with `merge_and_unload` and name the result as the model."
        )
    identity = files_identity(folder)
    return replace(model, source=replace(model.source, adapter=str(folder), adapter_identity=identity))
