"""The requests that look inside an engine. The vLLM and Hugging Face workers both inherit them."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from numdrift.protocol.channel import Message
from numdrift.protocol.inputs import Input
from numdrift.workers.kernels import causal, gemm
from numdrift.workers.tracing.recording import Inspectable, Recording, fingerprint, record, table_fingerprints
from numdrift.workers.tracing.sketching import sketch
from numdrift.workers.tracing.stages import map_stages, tapped


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Inspection:
    engine: Inspectable

    def _empty_tensor(self) -> torch.Tensor:
        """A tensor of the dtype and device that the engine computes in."""
        device = next(self.engine.network().parameters()).device
        return torch.empty(0, dtype=getattr(torch, self.engine.settings["dtype"]), device=device)

    def decode(self, texts: list[Input], new_tokens: int) -> Message:
        return self.engine.decode(texts, new_tokens).to_message()

    def trace(
        self,
        family: str,
        texts: list[Input],
        keep: list[int],
        folder: str,
        plant: list[Any] | None,
        new_tokens: int = 0,
    ) -> Message:
        """`plant` is (stage, factor): the fault that the control plants, which scales that stage's output."""
        with contextlib.ExitStack() as stack:
            if plant:
                taps = [tap for tap in map_stages(self.engine.network(), family).taps if tap.stage == plant[0]]
                stack.enter_context(tapped(taps, lambda _, __, value: value * plant[1]))
            capture, report = record(self.engine, family, texts, keep, Path(folder), new_tokens)
        message = capture.to_message()
        return Message({**message.body, "trace": report}, message.arrays)

    def sketch(self, folder: str, rows: list[int], stages: list[str]) -> Message:
        recording = Recording(Path(folder))
        return Message({}, {name: array for row in rows for name, array in sketch(recording, row, stages).items()})

    def fingerprints(self, family: str) -> Message:
        stages = map_stages(self.engine.network(), family)
        with torch.inference_mode():
            found = {
                tap.stage: value for tap in stages.taps if (value := fingerprint(tap, self._empty_tensor())) is not None
            }
            return Message({}, {name: value.numpy() for name, value in {**found, **table_fingerprints(stages)}.items()})

    def forward_share(self, texts: list[Input]) -> Message:
        """The share of one request's time that the model's forward pass takes."""
        network, spans = self.engine.network(), []
        forward = network.forward

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = _clock()
            try:
                return forward(*args, **kwargs)
            finally:
                spans.append(_clock() - start)

        with mock.patch.object(network, "forward", timed):
            start = _clock()
            self.engine.embed(texts)
            return Message({"share": sum(spans) / (_clock() - start) or None})

    def kernel_map(self, family: str, texts: list[Input], most_rows: int) -> Message:
        return Message(gemm.survey(self.engine, map_stages(self.engine.network(), family), texts, most_rows))

    def kernel_effect(self, family: str, texts: list[Input], row_counts: list[int]) -> Message:
        return Message(causal.experiments(self.engine, map_stages(self.engine.network(), family), texts, row_counts))
