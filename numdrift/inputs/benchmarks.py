"""Results saved by `numdrift profile` or by `vllm bench serve`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from numdrift.inputs.json_stream import read_json_values
from numdrift.inputs.source import existing_file
from numdrift.records.errors import InputError
from numdrift.records.files import user_path

# Neither tool records these by itself; users pass them with --metadata, under any of these names.
DESCRIPTIONS = {
    "hardware": ("hardware", "gpu", "gpu_type", "device"),
    "precision": ("precision", "quantization", "dtype"),
}


def read_benchmarks(paths: list[str]) -> list[dict[str, Any]]:
    """A path is a file or a folder of them. `--append-result` puts several results in one file."""
    results = []
    for given in paths:
        folder = user_path(given)
        files = sorted(folder.rglob("*.json")) if folder.is_dir() else [existing_file(given, "saved results")]
        found = [_described(file, entry) for file in files for entry in _entries(file) if _is_result(entry)]
        if not found:
            raise InputError(
                f"{given} holds no result with `completed` and `request_throughput`. Give what `--save-result` wrote."
            )
        results += found
    return results


def _entries(file: Path) -> list[Any]:
    return [entry for value in read_json_values(file) for entry in (value if isinstance(value, list) else [value])]


def _is_result(entry: Any) -> bool:
    return isinstance(entry, dict) and all(
        isinstance(entry.get(key), (int, float)) for key in ("completed", "request_throughput")
    )


def _described(file: Path, entry: dict[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in entry.items() if not isinstance(value, (list, dict))}
    names = " ".join([str(entry.get("label")), file.stem, file.parent.name, str(entry.get("model_id"))])
    patterns = {"hardware": r"G?[ABHL]\d{2,3}S?|MI\d{3}X?|[TL]4", "precision": r"(?:b?float|fp|bf|int)(?:4|8|16|32)"}
    for column, keys in DESCRIPTIONS.items():
        guess = re.search(rf"(?<![a-z0-9])({patterns[column]})(?![a-z0-9])", names, re.IGNORECASE)
        stated = next((str(lowered[key]) for key in keys if lowered.get(key)), "")
        lowered[column] = stated or (f"{guess[1]} (from the name)" if guess else "not stated")
    return {**lowered, "file": file.name}
