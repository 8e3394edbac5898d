"""Line a generator's capture up with the reference, token by token."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.causes.sampled import Samples
from numdrift.engines.reference import Reference
from numdrift.measure.floor import EMULATED
from numdrift.measure.logprobs import importance_figures, logprob_limits, logprob_ratio
from numdrift.measure.verdict import Limits
from numdrift.protocol.generation import TOP
from numdrift.protocol.routing import TIE_WEIGHT, TIES
from numdrift.records.logprob_captures import Generation, LogprobCapture
from numdrift.records.spec import DTYPES, EngineSpec
from numdrift.studies.judging import stated_dtype, tf32_of

PER_TOKEN = ("pass", "row", "position", "token", "chosen", "logprob", "truth", "floor", "log_total")


@dataclass
class Fork:
    """Where greedy text leaves the truth's."""

    row: int
    step: int
    margin: float  # by which the truth prefers its own token, in nats
    engine_top: list[tuple[int, float]]
    truth_top: list[tuple[int, float]]


@dataclass
class Aligned:
    spec: EngineSpec
    capture: LogprobCapture
    reference: Reference

    @property
    def _device(self) -> str:
        return self.reference.device_for(self.capture.settings.get("device"))

    def _taught(self, generation: Generation, precision: str) -> dict[str, np.ndarray]:
        """The reference at every position: for the next token, then for the engine's top list there."""
        picks = []
        for prompt, row in zip(generation.prompts, generation.rows):
            picks += [[token] * (1 + TOP) for token in prompt[1:]]
            picks += [
                [token, *(t for t, _ in top), *[token] * (TOP - len(top))] for token, top in zip(row.tokens, row.top)
            ]
        request = {"sequences": generation.sequences, "picks": picks, "device": self._device}
        return self.reference.cached("teach", **request, precision=precision).arrays

    def _table(self, precision: str) -> pd.DataFrame:
        entries: list[tuple[Any, ...]] = []
        for name, suffix in (("greedy", ""), ("alone", ", alone")):
            generation = self.capture.generations[name]
            truth, floor = (self._taught(generation, each) for each in ("float64", precision))
            errors = np.abs(floor["picked"] - truth["picked"])
            if self.reference.facts["has_experts"]:
                flipped = self._taught(generation, precision + TIES)["picked"]
                errors = np.maximum(errors, TIE_WEIGHT * np.abs(flipped - truth["picked"]))
            scores, start = self.capture.scores.get(name, ()), 0
            for number, (ids, row) in enumerate(zip(generation.sequences, generation.rows)):
                first = len(ids) - len(row.tokens)
                found = [
                    ("prefill", at, 0, ids[at], value) for at, value in enumerate(scores[number] if scores else [], 1)
                ]
                for at, (value, top) in enumerate(zip(row.logprobs, row.top), first):
                    found.append(("decode", at, 0, ids[at], value))
                    found += [("decode", at, pick, *entry) for pick, entry in enumerate(top, 1) if entry[0] != ids[at]]
                for kind, at, pick, token, value in found:
                    place = (start + at - 1, pick)
                    theirs = (truth["picked"][place], errors[place], truth["log_total"][place[0], 0])
                    entries.append((kind + suffix, number, at, token, not pick, value, *theirs))
                start += len(ids) - 1
        table = pd.DataFrame(entries, columns=PER_TOKEN).astype({"logprob": float})
        table["floor"] = table.pop("floor")  # beside the error
        table["error"] = (table["logprob"] - table["truth"]).abs()
        return table

    @cached_property
    def _fitted(self) -> tuple[str, pd.DataFrame]:
        """The stated dtype, or the finest whose floor the typical error fits."""
        stated = stated_dtype(self.capture)
        for precision in filter(None, [stated, tf32_of(self.capture)]) if stated else DTYPES:
            table = self._table(precision)
            if table["error"].median() <= logprob_limits(precision).rounding * table["floor"].mean():
                break
        return precision, table

    @property
    def precision(self) -> str:
        return self._fitted[0]

    @property
    def tokens(self) -> pd.DataFrame:
        return self._fitted[1]

    @property
    def limits(self) -> Limits:
        return logprob_limits(self.precision)

    def ratio(self, errors: Any) -> float:
        return logprob_ratio(np.asarray(errors, float), self.tokens["floor"].to_numpy())

    @property
    def _likely_floor(self) -> float:
        """The worst floor among likely tokens. A prompt's unlikely ones have larger errors, and decide nothing."""
        return float(self.tokens["floor"][self.tokens["pass"].str.startswith("decode")].max())

    @property
    def slack(self) -> float:
        """How far rounding may move one likely token's logprob."""
        return self.spec.get("tolerance") or self._likely_floor * (
            self.limits.rounding if self.precision == "float32" else 1
        )

    @property
    def tie_margin(self) -> float:
        """Rounding can swap two likely tokens that are this close."""
        return 2 * self.spec.get("tolerance", 0) or self.limits.rounding * self._likely_floor

    def gaps(self, one: str, other: str) -> pd.Series:
        """Between two passes of the engine, on the same tokens behind the same tokens."""
        batched, alone = (self.capture.generations[name].sequences for name in ("greedy", "alone"))
        shared = [int(np.append(np.not_equal(*zip(*zip(a, b))), True).argmax()) for a, b in zip(batched, alone)]
        sides = [
            self.tokens[self.tokens["pass"] == name].set_index(["row", "position", "token"]) for name in (one, other)
        ]
        gaps = (sides[0]["logprob"] - sides[1]["logprob"]).abs().dropna()
        if one.endswith("alone") == other.endswith("alone"):
            return gaps
        return gaps[[position <= shared[row] for row, position, _ in gaps.index]]

    def forks(self, name: str = "greedy") -> list[list[Fork]]:
        """By prompt, every step at which the engine's greedy token is not the truth's, given the engine's text."""
        generation = self.capture.generations[name]
        truth, start, found = self._taught(generation, "float64"), 0, []
        for number, (prompt, row) in enumerate(zip(generation.prompts, generation.rows)):
            start += len(prompt) - 1
            found.append(
                [
                    Fork(
                        number,
                        step,
                        truth["top"][at, 0] - truth["picked"][at, 0],
                        row.top[step],
                        list(zip(truth["top_ids"][at].tolist(), truth["top"][at].tolist())),
                    )
                    for step, at in enumerate(range(start, start + len(row.tokens)))
                    if truth["top_ids"][at, 0] != row.tokens[step]
                ]
            )
            start += len(row.tokens)
        return found

    def samples(self, name: str) -> Samples:
        generation = self.capture.generations[name]
        request = {"sequences": generation.sequences, "start": len(generation.prompts[0]), "device": self._device}
        logits = self.reference.call("whole_logits", **request).arrays["logits"]
        tokens = np.array([token for row in generation.rows for token in row.tokens])
        return Samples(logits, tokens.clip(0, logits.shape[1] - 1), self.slack)

    @property
    def sampled_logprobs(self) -> np.ndarray:
        return np.array([value for row in self.capture.generations["sampled"].rows for value in row.logprobs], float)

    @cached_property
    def importance(self) -> dict[str, dict[str, float]]:
        """The trainer is transformers in the engine's dtype, scoring whole sequences."""
        generation = self.capture.generations["sampled"]
        start, precision = len(generation.prompts[0]), "float32" if self.precision in EMULATED else self.precision
        generated = np.concatenate([np.arange(1, len(ids)) >= start for ids in generation.sequences])
        trainer = self._taught(generation, precision)["picked"][generated, 0]
        request = {"sequences": generation.sequences, "start": start, "precision": precision, "device": self._device}
        itself = self.reference.cached("stepwise", **request).arrays["logprobs"]
        return {
            "engine": importance_figures(trainer, self.sampled_logprobs),
            "transformers": importance_figures(trainer, itself),
        }
