"""The requests that the vLLM and Hugging Face workers both answer."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from numdrift.protocol.capture import GREEDY
from numdrift.protocol.channel import Message
from numdrift.protocol.inputs import Input
from numdrift.workers.kernels import causal, gemm
from numdrift.workers.tracing.fingerprints import fingerprint, table_fingerprints
from numdrift.workers.tracing.recording import Inspectable, recording_of
from numdrift.workers.tracing.stages import map_stages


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

    def answer(self, prompts: list[Input]) -> Message:
        return Message({"rows": [vars(answer) for answer in self.generator.answer(prompts)]})

    def generate(self, **request: Any) -> Message:
        return Message({"rows": [vars(row) for row in self.generator.generate(**request)]})

    def score(self, sequences: list[list[int]]) -> Message:
        return Message({"rows": self.generator.score(sequences)})

    def trace_generation(self, prompt: list[int], tokens: int, folder: str) -> Message:
        """Records one greedy text, as row 0. `ids` are those that ran from its start."""
        with recording_of(self.generator, None, Path(folder)) as report:
            (row,) = self.generator.generate([prompt], tokens, GREEDY, seed=0, processed=False, plant=False)
        ids = (prompt + row.tokens)[: report["tokens"][0]]
        return Message({"ids": ids if report["token_ids"][0] in (None, ids) else [], "paths": report["paths"]})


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
        self, texts: list[Input], keep: list[int], folder: str, plant: list[Any] | None = None, new_tokens: int = 0
    ) -> Message:
        """With `new_tokens`, a generator also decodes that many, and its vectors are the logits after the last.

        `plant` is the control's fault: a module, and a factor on its weight.
        """
        with contextlib.ExitStack() as stack:
            if plant:
                weight = self.engine.network().get_submodule(plant[0]).weight
                stack.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data * plant[1]
            with recording_of(self.engine, keep, Path(folder)) as report:
                capture = self.engine.decode(texts, new_tokens) if new_tokens else self.engine.embed(texts)
        message, sketches = capture.to_message(), report.pop("sketches")
        arrays = {f"inside/{name}": array for name, array in sketches.items()}
        return Message({**message.body, "inside": report}, message.arrays | arrays)

    def fingerprints(self) -> Message:
        if getattr(self.engine, "ranks", None):  # their layers cannot be called from here
            return Message()
        stages = map_stages(self.engine.network())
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

    def kernel_map(self, texts: list[Input], most_rows: int) -> Message:
        return Message(gemm.survey(self.engine, map_stages(self.engine.network()), texts, most_rows))

    def kernel_effect(self, texts: list[Input], row_counts: list[int]) -> Message:
        return Message(causal.experiments(self.engine, map_stages(self.engine.network()), texts, row_counts))
