"""A small stand-in for a recording, from which two engines' activations can be compared on any machine."""

from __future__ import annotations

import zlib

import numpy as np
import torch

from numdrift.workers.tracing.recording import Recording, fixed_probe

TOKENS, DIRECTIONS = 48, 16


def sketch(recording: Recording, row: int, stages: list[str]) -> dict[str, np.ndarray]:
    """Some tokens' norms and random projections, which keep distances, and a checksum of each whole stage."""
    values, checksums = [], []
    for stage in stages:
        whole = recording.read(row, stage)
        positions = np.unique(np.linspace(0, len(whole) - 1, TOKENS).astype(np.int64))
        kept = whole[torch.tensor(positions)].double()
        projected = kept @ fixed_probe(kept.shape[1], DIRECTIONS).double() / DIRECTIONS**0.5
        values.append(torch.cat([kept.norm(dim=1, keepdim=True), projected], 1).float().numpy())
        checksums.append(zlib.crc32(whole.float().numpy().tobytes()))
    return {
        f"sketch/{row}": np.stack(values),
        f"positions/{row}": positions,
        f"checksums/{row}": np.array(checksums, np.int64),
    }
