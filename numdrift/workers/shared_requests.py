"""The requests that the vLLM and Hugging Face workers both answer."""

from __future__ import annotations

import contextlib
import time
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from numdrift.protocol.capture import NEUTRAL
from numdrift.protocol.channel import Message
from numdrift.protocol.inputs import Input
from numdrift.workers.kernels import causal, gemm
from numdrift.workers.tracing.recording import (
    Inspectable,
    Recording,
    fingerprint,
    fixed_probe,
    record,
    recording,
    table_fingerprints,
)
from numdrift.workers.tracing.stages import map_stages, tapped

SKETCHED_TOKENS = 48
SKETCHED_DIRECTIONS = 16


class GenerationRequests:
    """Those that a generator answers."""

    generator: Any

    def describe_generator(self) -> Message:
        return Message(
            {
                "settings": self.generator.settings,
                "environment": self.generator.environment,
                "config": self.generator.config,
            }
        )

    def tokenize(self, texts: list[Input], chat: bool) -> Message:
        return Message({"rows": self.generator.tokenize(texts, chat)})

    def generate(self, **request: Any) -> Message:
        return Message({"rows": [vars(row) for row in self.generator.generate(**request)]})

    def score(self, sequences: list[list[int]]) -> Message:
        return Message({"rows": self.generator.score(sequences)})

    def trace_generation(self, family: str, prompt: list[int], tokens: int, folder: str) -> Message:
        """Records every stage of one greedy text, as row 0. `ids` is empty unless each stage saw every token."""
        network, is_packed = self.generator.network(), bool(self.generator.settings.get("packed"))
        with recording(network, lambda: {0: slice(None)}, is_packed, family, [0], Path(folder)) as report:
            settings = {**NEUTRAL, "temperature": 0}
            (row,) = self.generator.generate([prompt], tokens, settings, seed=0, processed=False, plant=False)
        ids = prompt + row.tokens[:-1]
        return Message({"ids": ids if set(report["tokens_by_stage"].values()) == {len(ids)} else []})


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class InspectionRequests:
    """Those that look inside an engine."""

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


def sketch(recording: Recording, row: int, stages: list[str]) -> dict[str, np.ndarray]:
    """Some tokens' norms and random projections, which keep distances, and a checksum of each whole stage."""
    values, checksums = [], []
    for stage in stages:
        whole = recording.read(row, stage)
        positions = np.unique(np.linspace(0, len(whole) - 1, SKETCHED_TOKENS).astype(np.int64))
        kept = whole[torch.tensor(positions)].double()
        projected = kept @ fixed_probe(kept.shape[1], SKETCHED_DIRECTIONS).double() / SKETCHED_DIRECTIONS**0.5
        values.append(torch.cat([kept.norm(dim=1, keepdim=True), projected], 1).float().numpy())
        checksums.append(zlib.crc32(whole.float().numpy().tobytes()))
    return {
        f"sketch/{row}": np.stack(values),
        f"positions/{row}": positions,
        f"checksums/{row}": np.array(checksums, np.int64),
    }
