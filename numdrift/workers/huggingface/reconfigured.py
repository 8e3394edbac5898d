"""A model's config as it would be with changes to config.json."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numdrift.protocol.config_changes import changed, removing
from numdrift.protocol.recipe import ModelSource
from numdrift.workers.huggingface import loading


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
