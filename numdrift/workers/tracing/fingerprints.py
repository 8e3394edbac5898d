"""Engines fuse and repack their weights, so a layer is told by what it makes of a fixed input."""

from __future__ import annotations

from typing import Any

import torch

from numdrift.workers.tracing.stages import StageMap, Tap, first_of

PROBE_ROWS = 4


def input_width(linear: Any) -> int:
    return int(next(getattr(linear, n) for n in ("in_features", "input_size", "nx") if hasattr(linear, n)))


def fixed_probe(*shape: int) -> torch.Tensor:
    """The same pseudo-random signs under every torch version."""
    index = torch.arange(int(torch.tensor(shape).prod()), dtype=torch.int64)
    return ((index * index * 2654435761 + index * 40503) % 1000003 % 2 * 2 - 1).reshape(shape).float()


def fingerprint(tap: Tap, like: torch.Tensor) -> torch.Tensor | None:
    if tap.is_linear:
        probe = fixed_probe(PROBE_ROWS, input_width(tap.modules[0])).to(like)
        return torch.cat([first_of(module.forward(probe)) for module in tap.modules], -1).float().cpu().flatten()
    if tap.stage.endswith("norm") and (parameters := sorted(tap.modules[0].named_parameters())):
        return torch.cat([value.float().cpu().flatten() for _, value in parameters])
    return None


def table_fingerprints(stages: StageMap) -> dict[str, torch.Tensor]:
    """One number for each row of each embedding table."""
    found = {}
    for name, value in stages.root.named_parameters():
        table = f".{name}".split(".")[-2]
        if not name.startswith(stages.blocks_prefix) and ("embed" in name or table in ("wte", "wpe")):
            signs = fixed_probe(value.shape[-1]).to(value.device)
            chunks = [value.float()] if value.ndim == 1 else [rows.float() @ signs for rows in value.split(4096)]
            found[f"embeddings/{table}.{name.rpartition('.')[2]}"] = torch.cat(chunks).cpu()
    return found
