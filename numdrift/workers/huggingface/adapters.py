"""LoRA adapters. peft reads them; the reference adds their updates itself, so that it can do so in any precision."""

from __future__ import annotations

import fnmatch
import functools
import warnings
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from numdrift.protocol.channel import PublicRefusal, Refusal
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.workers.huggingface.checkpoint import exact_model
from numdrift.workers.huggingface.head import body_of

MERGE = "Merge it into the model with peft's `merge_and_unload`, and name the result as the model."


class Update(NamedTuple):
    down: torch.Tensor
    up: torch.Tensor
    scale: float

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return functional.linear(functional.linear(inputs, self.down.to(inputs)), self.up.to(inputs)) * self.scale


def inject(model: Any, folder: str) -> Any:
    """Puts peft's layers into `model`, and returns it."""
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")  # peft would go on with an adapter that does nothing
        try:
            peft.PeftModel.from_pretrained(model, folder)
        except (UserWarning, ValueError, RuntimeError) as error:
            reason = " ".join(str(error).split())[:200]
            raise Refusal(
                f"the adapter does not fit this model. Name the one that it was trained on. {reason}"
            ) from error
    return model.eval()


@torch.no_grad()
def load_updates(source: ModelSource, folder: str) -> dict[str, Update]:
    """By module of the network. Each is checked against peft's own layer."""
    from peft import load_peft_weights
    from peft.tuners.lora import LoraLayer

    model = exact_model(source)
    base = model.state_dict()
    saved = sum(not _is_copy(name, tensor, base) for name, tensor in load_peft_weights(folder, "cpu").items())
    inject(model, folder)
    layers = {name: module for name, module in body_of(model).named_modules() if isinstance(module, LoraLayer)}
    changes_head = isinstance(model.get_output_embeddings(), LoraLayer)
    if changes_head or not layers or any("default" not in layer.lora_A for layer in layers.values()):
        raise PublicRefusal(f"the adapter changes more than the linear layers inside the model's blocks. {MERGE}")
    updates = {}
    for name, layer in layers.items():
        down, up = (side["default"].weight.data for side in (layer.lora_A, layer.lora_B))
        updates[name] = Update(down, up, layer.scaling["default"])
        if not _is_whole_effect(layer, updates[name]):
            raise PublicRefusal(f"the adapter does more to {name} than add a product of two matrices. {MERGE}")
    if saved > 2 * len(updates):  # peft drops the others, or loads them
        raise PublicRefusal(
            f"the adapter holds {saved} tensors of its own, and its config accounts for {2 * len(updates)}. Correct "
            f"its `target_modules`, or if it changes other weights too: {MERGE}"
        )
    return updates


def _is_copy(name: str, tensor: torch.Tensor, base: dict[str, torch.Tensor]) -> bool:
    """peft may save the embeddings with an adapter although they were not trained."""
    own = base.get(name.removeprefix("base_model.model.").replace(".base_layer.", "."))
    return own is not None and torch.equal(own.float(), tensor.float())


def _is_whole_effect(layer: Any, update: Update) -> bool:
    if not hasattr(layer.base_layer, "weight"):  # such as all experts in one tensor
        return False
    probe = torch.linspace(-1, 1, update.down.shape[1]).to(layer.base_layer.weight)[None]
    expected, found = layer.base_layer(probe).float() + update(probe.float()), layer(probe).float()
    return bool((found - expected).norm() <= 4 * torch.finfo(probe.dtype).eps * expected.norm())


def add_adapter(model: Any, updates: dict[str, Update], recipe: Recipe) -> None:
    for name, update in updates.items():
        if not any(fnmatch.fnmatchcase(name, pattern) for pattern in recipe.adapter_skips):
            scaled = update._replace(scale=update.scale * recipe.adapter_scale)
            model.get_submodule(name).register_forward_hook(functools.partial(_with_update, scaled))


def _with_update(update: Update, _: Any, inputs: tuple, output: torch.Tensor) -> torch.Tensor:
    return output + update(inputs[0])
