"""A model's config as it would be with changes to config.json."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numdrift.protocol.config_changes import changed, removing
from numdrift.protocol.recipe import ModelSource
from numdrift.workers.huggingface import loading


def config_file(source: ModelSource) -> dict[str, Any]:
    path = loading.find_file(source, str(Path(source.subfolder) / "config.json"))
    return {**json.loads(path.read_bytes()), **json.loads(source.config_options)} if path else {}


def changed_config(model: Any, written: dict[str, Any], changes: Sequence[str]) -> Any:
    """The file is changed, and not the loaded config, so that defaults and derived fields follow as they would."""
    try:
        config = type(model.config).from_dict(changed(written, [*changes, removing("quantization_config")]))
    except Exception as error:  # each class validates in its own way
        raise ValueError(f"the config class refuses {changes}") from error
    config._attn_implementation = loading.correct_attention(config) or model.config._attn_implementation
    config._experts_implementation = getattr(model.config, "_experts_implementation", None)
    config.use_cache = config.get_text_config().use_cache = False
    return config
