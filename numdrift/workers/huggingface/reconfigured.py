"""A model as it would be with changes to config.json."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numdrift.protocol.architecture import changed, removing
from numdrift.protocol.recipe import ModelSource
from numdrift.workers.huggingface import loading
from numdrift.workers.huggingface.twin import without_weights
from numdrift.workers.serving import is_out_of_memory


def config_file(source: ModelSource, loaded: Any) -> dict[str, Any]:
    """With those of the model's options for its config that transformers has taken."""
    path = loading.find_file(source, str(Path(source.subfolder) / "config.json"))
    options = {name: value for name, value in json.loads(source.config_options).items() if hasattr(loaded, name)}
    return {**json.loads(path.read_bytes()), **options} if path else {}


def changed_config(model: Any, written: dict[str, Any], changes: Sequence[str]) -> Any:
    """A changed file is read, so that defaults, derived fields and encoded values such as infinity follow."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(
            json.dumps(changed(written, [*changes, removing("quantization_config")]))
        )
        try:
            config = type(model.config).from_pretrained(folder)
        except Exception as error:  # each class validates in its own way
            raise ValueError(f"the config class refuses {changes}") from error
    config._attn_implementation = loading.correct_attention(config) or model.config._attn_implementation
    config._experts_implementation = getattr(model.config, "_experts_implementation", None)
    return config


def with_config(model: Any, config: Any) -> Any:
    """A model built anew from `config`, which shares the parameters. Raises ValueError if it would need others."""
    try:
        with without_weights():
            twin = type(model)(config)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ValueError("no model can be built from that config") from error
    own, stored_buffers = dict(model.named_parameters(remove_duplicate=False)), dict(model.named_buffers())
    for prefix, module in twin.named_modules():
        for name, parameter in list(module.named_parameters(prefix, recurse=False)):
            if name not in own or own[name].shape != parameter.shape:
                raise ValueError(f"that config needs another {name}")
            module._parameters[name.rpartition(".")[2]] = own[name]
        for name in module._buffers.keys() - module._non_persistent_buffers_set:
            module._buffers[name] = stored_buffers.get(f"{prefix}.{name}".lstrip("."), module._buffers[name])
    return twin.eval()
