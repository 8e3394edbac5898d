"""Arguments of vLLM's `LLM` as flags of its server."""

from __future__ import annotations

import json
from typing import Any


def serve_flags(options: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            flags += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
    return flags
