"""Under tensor parallelism, and in some CPU builds always, the model runs in vLLM's own processes.

Each rank is watched from inside.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.workers.tracing.recording import Sketches, recording
from numdrift.workers.vllm import releases

# Of these a rank holds only its share, so they are not sketched.
SPLIT_STAGES = ("attention.qkv", "attention.core", "mlp.up", "mlp.activation")


class _Watcher:
    def __init__(self, runner: Any, rank: int) -> None:
        self.model, self.rank, self.first_request, self.hooks = runner.model, rank, 0, contextlib.ExitStack()
        self.keeps_logits = False
        self.batch: releases.Batch = []
        self.logits: dict[int, np.ndarray] = {}
        releases.watch_runner(runner, lambda batch: setattr(self, "batch", batch))
        if hasattr(self.model, "logits_processor"):
            self.model.logits_processor.register_forward_hook(self._keep_logits)

    def _rows(self) -> dict[int, slice]:
        return releases.rows_of(self.batch, self.first_request)

    def _keep_logits(self, module: Any, inputs: Any, logits: Any) -> None:
        if self.keeps_logits and self.rank == 0:
            self.logits.update(zip(self._rows(), logits.float().cpu().numpy().copy()))

    def begin(self, first_request: int) -> None:
        self.first_request, self.keeps_logits = first_request, True

    def take_logits(self) -> dict[int, np.ndarray]:
        taken, self.logits = self.logits, {}
        return taken

    def start_recording(self, keep: list[int] | None, folder: Path) -> None:
        sketches = Sketches(self.model, self._rows, keep, True, SPLIT_STAGES) if keep else None
        self.report = self.hooks.enter_context(recording(self.model, folder / str(self.rank), sketches))

    def stop_recording(self) -> dict[str, Any]:
        self.hooks.close()
        return self.report


def _on_rank(worker: Any, method: str, *arguments: Any) -> Any:
    if not hasattr(worker, "numdrift_watcher"):
        worker.numdrift_watcher = _Watcher(worker.model_runner, worker.rank)
    return getattr(worker.numdrift_watcher, method)(*arguments)


class Ranks:
    """The engine's side."""

    def __init__(self, llm: Any) -> None:
        self.llm, self.is_recording = llm, False

    def call(self, method: str, *arguments: Any) -> Any:
        """On every rank. Returns the first one's answer."""
        return self.llm.collective_rpc(_on_rank, args=(method, *arguments))[0]

    @contextlib.contextmanager
    def recording(self, keep: list[int] | None, folder: Path) -> Iterator[dict[str, Any]]:
        report: dict[str, Any] = {}
        self.call("start_recording", keep, folder)
        self.is_recording = True
        try:
            yield report
        finally:
            self.is_recording = False
            report.update(
                self.call("stop_recording"),
                paths=sorted(map(str, folder.iterdir()), key=lambda path: int(Path(path).name)),
            )
