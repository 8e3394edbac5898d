"""Under tensor parallelism the model runs in vLLM's own processes. The first rank is watched from inside."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.workers.tracing.recording import recording
from numdrift.workers.vllm import releases

# Of these a rank holds only its share. Their errors show in the next stage, after the ranks' results are summed.
SPLIT_STAGES = ("attention.qkv", "attention.core", "mlp.up", "mlp.activation")


class _Watcher:
    def __init__(self, runner: Any) -> None:
        self.model, self.first_request, self.hooks = runner.model, 0, contextlib.ExitStack()
        self.batch: releases.Batch = []
        self.logits: dict[int, np.ndarray] = {}
        releases.watch_runner(runner, lambda batch: setattr(self, "batch", batch))
        if hasattr(self.model, "logits_processor"):
            self.model.logits_processor.register_forward_hook(self._keep_logits)

    def _rows(self) -> dict[int, slice]:
        return releases.rows_of(self.batch, self.first_request)

    def _keep_logits(self, module: Any, inputs: Any, logits: Any) -> None:
        self.logits.update(zip(self._rows(), logits.float().cpu().numpy().copy()))

    def begin(self, first_request: int) -> None:
        self.first_request = first_request

    def take_logits(self) -> dict[int, np.ndarray]:
        taken, self.logits = self.logits, {}
        return taken

    def start_recording(self, family: str, keep: list[int], folder: Path) -> None:
        self.report = self.hooks.enter_context(
            recording(self.model, self._rows, True, family, keep, folder, SPLIT_STAGES)
        )

    def stop_recording(self) -> dict[str, Any]:
        self.hooks.close()
        return self.report


def _on_first_rank(worker: Any, method: str, *arguments: Any) -> Any:
    if worker.rank:
        return None
    if not hasattr(worker, "numdrift_watcher"):
        worker.numdrift_watcher = _Watcher(worker.model_runner)
    return getattr(worker.numdrift_watcher, method)(*arguments)


class Ranks:
    """The engine's side."""

    def __init__(self, llm: Any) -> None:
        self.llm = llm

    def call(self, method: str, *arguments: Any) -> Any:
        return self.llm.collective_rpc(_on_first_rank, args=(method, *arguments))[0]

    @contextlib.contextmanager
    def recording(self, family: str, keep: list[int], folder: Path) -> Iterator[dict[str, Any]]:
        report: dict[str, Any] = {}
        self.call("start_recording", family, keep, folder)
        try:
            yield report
        finally:
            report.update(self.call("stop_recording"))
