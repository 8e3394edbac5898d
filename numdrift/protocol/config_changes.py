"""Changes to a model's config.json, whose nested fields are named by dotted paths."""

from __future__ import annotations

import copy
import json
from collections.abc import Sequence
from typing import Any


def flattened(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every field by its path. A nested dict is listed, and so are its fields."""
    fields = {}
    for name, value in config.items():
        fields[f"{prefix}{name}"] = value
        if isinstance(value, dict):
            fields.update(flattened(value, f"{prefix}{name}."))
    return fields


def leaf(path: str) -> str:
    return path.rpartition(".")[2]


def setting(path: str, value: Any) -> str:
    return json.dumps([path, value])


def removing(path: str) -> str:
    return json.dumps([path])


def changed(config: dict[str, Any], changes: Sequence[str]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for path, *value in map(json.loads, changes):
        *parents, name = path.split(".")
        level = config
        for parent in parents:
            if not isinstance(level.get(parent), dict):
                level[parent] = {}
            level = level[parent]
        if value:
            level[name] = value[0]
        else:
            level.pop(name, None)
    return config
