"""A model that is built anew from a config, and shares another's weights."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from numdrift.workers.huggingface.buffers import without_storage


def with_config(model: Any, config: Any, stored_buffers: dict[str, torch.Tensor]) -> Any:
    """It shares the model's parameters. Raises ValueError if it would need others."""
    try:
        with register_module_parameter_registration_hook(without_storage):
            twin = type(model)(config)
    except Exception as error:
        raise ValueError("no model can be built from that config") from error
    own = dict(model.named_parameters(remove_duplicate=False))
    for prefix, module in twin.named_modules():
        for name, parameter in list(module.named_parameters(prefix, recurse=False)):
            if name not in own or own[name].shape != parameter.shape:
                raise ValueError(f"that config needs another {name}")
            module._parameters[name.rpartition(".")[2]] = own[name]
        for name in module._buffers.keys() - module._non_persistent_buffers_set:
            module._buffers[name] = stored_buffers.get(f"{prefix}.{name}".lstrip("."), module._buffers[name])
    return twin.eval()
