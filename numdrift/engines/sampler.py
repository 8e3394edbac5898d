"""An engine's top-k/top-p paths, in a worker process."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.engines import pool
from numdrift.engines.local import launch_of
from numdrift.engines.spec import EngineSpec
from numdrift.protocol.channel import Message
from numdrift.protocol.sampling import Case, Outcome

DRAWS = 400  # for each row
MOST_DRAWN_LOGITS = 2**24  # in all draws of a case
TILE = 1024  # logits; an interpreted draw pays by the tile
SLOW_TILES = 16  # that such draws fill in a case
MOST_SLOW_TILES = 128  # that one of them may have


def _tiles(case: Case) -> int:
    return case.rows * math.ceil(case.vocabulary / TILE)


class Sampler:
    def __init__(self, spec: EngineSpec, logs: Path, seed: int) -> None:
        self.seed = seed
        path, self.identity = spec.engine.filter_source(spec)
        self.slow: set[str] = set()
        self.launch = launch_of(spec, "sampling.engine", logs)
        self.load = {"kind": spec.kind, "device": spec.get("device"), "path": path, "name": spec.get("name", "")}

    def _call(self, op: str, **arguments: Any) -> Message:
        return pool.call(self.launch, self.identity, self.load, op, **arguments)

    def describe(self) -> dict[str, Any]:
        described = self._call("describe").body
        self.slow = {path["name"] for path in described["paths"] if path["draws_slowly"]}
        return described

    def affords(self, path: str, case: Case) -> bool:
        return path not in self.slow or _tiles(case) <= MOST_SLOW_TILES

    def run(self, path: str, case: Case, copy: bool = False) -> Outcome:
        """With `copy` the path gets a contiguous copy of the case's view."""
        draws = int(np.clip(MOST_DRAWN_LOGITS // case.logits.size, 20, DRAWS))
        if path in self.slow:
            draws = max(SLOW_TILES // _tiles(case), 1)
        request = {"path": path, "fields": case.fields(), "draws": draws, "seed": self.seed, "copy": copy}
        return Outcome.from_message(self._call("filter", logits=case.logits, **request))

    def touched(self, path: str, case: Case) -> np.ndarray:
        return self._call("touched", path=path, fields=case.fields(), logits=case.logits).arrays["used"]
