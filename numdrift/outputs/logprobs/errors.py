"""Line a generator's logprobs up with the reference's for the same tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.causes.sampled import Samples
from numdrift.engines.reference import Reference
from numdrift.engines.scoring import Scorer, TokenSequence, limits_for, noise_ratio, patterns_of
from numdrift.measure.floor import EMULATED, first_fitting
from numdrift.measure.logprobs import FEWEST_FOR_A_FLOOR, floor_of_few, importance_figures
from numdrift.measure.patterns import Pattern, is_impossible
from numdrift.measure.verdict import Limits, judge, largest
from numdrift.outputs.logprobs.defaults import penalized
from numdrift.outputs.setup import Setup, setup_of
from numdrift.protocol.generation import TOP
from numdrift.protocol.routing import TIE_WEIGHT, TIES
from numdrift.records.logprob_captures import Generation, LogprobCapture
from numdrift.records.results import HEALTHY, Verdict
from numdrift.records.spec import DTYPES

REPORTED = ("pass", "row", "position", "token", "chosen", "logprob")
EXPECTED = ("truth", "rounded", "log_total", "plain_floor", "floor")
PASSES = {"greedy": ("prefill", "decode"), "alone": ("prefill, alone", "decode, alone")}
PASSES["long"] = PASSES["greedy"]  # probe prompts, whose rows follow the user's
CACHED, GIVEN = "decode, again", "prefill, given"
PASSES["again"] = ("", CACHED)  # a repeated request, which can use the prefix cache
PASSES["given"] = (GIVEN, "")  # what another engine wrote
DECODE_PASSES = [decode for _, decode in PASSES.values()]
SELF_COMPARISONS = {
    "alone_against_batched": ("decode, alone", "decode"),
    "prefill_against_decode": ("prefill", "decode"),
}


@dataclass
class Fork:
    """A step at which greedy text takes another token than the reference would."""

    row: int
    step: int
    margin: float  # by how much the reference prefers its own token, in logprob
    engine_top: list[tuple[int, float]]
    truth_top: list[tuple[int, float]]


def shared_length(one: list[int], other: list[int]) -> int:
    """How many tokens two sequences have in common at their start."""
    return next((at for at, (a, b) in enumerate(zip(one, other)) if a != b), min(len(one), len(other)))


def part_of(tokens: pd.DataFrame) -> pd.Series:
    return tokens["pass"].map({**dict.fromkeys(DECODE_PASSES, "decode"), CACHED: "cached"}).fillna("prefill")


def reported(capture: LogprobCapture, name: str) -> Iterator[tuple[str, int, int, int, int, float | None]]:
    """Every logprob of a generation: its pass, sequence, position, place in the top list (0 if chosen) and token."""
    generation, (prefill, decode), scores = capture.generations[name], PASSES[name], capture.scores.get(name)
    for number, (ids, row) in enumerate(zip(generation.sequences, generation.rows)):
        for at, value in enumerate(scores[number] if scores else [], 1):
            yield prefill, number, at, 0, ids[at], value
        for at, (value, top) in enumerate(zip(row.logprobs, row.top), len(ids) - len(row.tokens)):
            yield decode, number, at, 0, ids[at], value
            yield from ((decode, number, at, pick, *entry) for pick, entry in enumerate(top, 1) if entry[0] != ids[at])


@dataclass(frozen=True, eq=False, repr=False)
class LogprobErrors:
    capture: LogprobCapture
    reference: Reference

    @property
    def setup(self) -> Setup:
        return setup_of(self.capture, self.reference)

    @property
    def tolerance(self) -> float | None:
        """The user's own bound on a logprob's error."""
        return self.capture.spec.get("tolerance")

    @property
    def device(self) -> str:
        return self.reference.device_for(self.setup.device)

    def reference_logprobs(self, generation: Generation, precision: str) -> dict[str, np.ndarray]:
        """At every position: for the next token, then for the engine's top list there."""
        picks = []
        for prompt, row in zip(generation.prompts, generation.rows):
            picks += [[token] * (1 + TOP) for token in prompt[1:]]
            for token, top in zip(row.tokens, row.top):
                listed = [token, *(other for other, _ in top)]
                picks.append(listed + [token] * (1 + TOP - len(listed)))
        request: dict[str, Any] = {"sequences": generation.sequences, "picks": picks, "device": self.device}
        return self.reference.cached("teach", **request, precision=precision).arrays

    def _entries(self, name: str, precision: str) -> list[tuple[Any, ...]]:
        generation = self.capture.generations[name]
        truth, rounded = (self.reference_logprobs(generation, each) for each in ("float64", precision))
        floor = plain = np.abs(rounded["picked"] - truth["picked"])
        if self.reference.facts["has_experts"]:
            flipped = self.reference_logprobs(generation, precision + TIES)["picked"]
            floor = np.maximum(floor, TIE_WEIGHT * np.abs(flipped - truth["picked"]))
        starts = np.cumsum([0, *(len(ids) - 1 for ids in generation.sequences)])
        first_row, entries = self.capture.first_row(name), []
        for kind, number, at, pick, token, value in reported(self.capture, name):
            place = (starts[number] + at - 1, pick)
            expected = (truth["picked"][place], rounded["picked"][place], truth["log_total"][place[0], 0])
            entries.append(
                (kind, first_row + number, at, token, not pick, value, *expected, plain[place], floor[place])
            )
        return entries

    def _table(self, precision: str) -> pd.DataFrame:
        entries = [e for name in PASSES if name in self.capture.generations for e in self._entries(name, precision)]
        table = pd.DataFrame(entries, columns=REPORTED + EXPECTED).astype({"logprob": float})
        if (distinct := table["truth"].round(10).nunique()) < FEWEST_FOR_A_FLOOR:
            rows = {row: TokenSequence(ids, len(ids)) for row, ids in enumerate(self.capture.main_sequences)}
            scorer = Scorer(self.reference, rows, self.device, is_search=False)
            typical = scorer._typical_floor(self.reference.recipe, precision)
            for name in ("plain_floor", "floor"):
                table[name] = np.hypot(table[name], floor_of_few(table["truth"].to_numpy(), typical, distinct))
        table["error"] = (table["logprob"] - table["truth"]).abs()
        return table

    @cached_property
    def precision(self) -> str:
        """The stated dtype, or the most precise one whose rounding explains the typical error."""

        def fits(precision: str) -> bool:
            table = self._table(precision)
            return bool(
                table["error"].median() <= limits_for(self.reference, precision).rounding * table["floor"].mean()
            )

        *finer, last = self.precisions
        return first_fitting(finer, fits) or last

    @property
    def precisions(self) -> tuple[str, ...]:
        """Those that the engine may have, the finest first."""
        return tuple(filter(None, [self.setup.dtype, self.setup.tf32])) if self.setup.dtype else DTYPES

    @cached_property
    def tokens(self) -> pd.DataFrame:
        """A row for each logprob. `truth` is the reference's, and `floor` the reference's own error in that dtype."""
        return self._table(self.precision)

    @property
    def is_decode(self) -> pd.Series:
        return self.tokens["pass"].isin(DECODE_PASSES)

    @property
    def limits(self) -> Limits:
        return limits_for(self.reference, self.precision)

    def ratio_of(self, errors: pd.Series) -> float:
        return noise_ratio(self.tokens, errors)

    @property
    def parts(self) -> dict[str, pd.Series]:
        """The errors of `prefill`, of `decode`, and of decoding after a `cached` prompt."""
        return {str(name): errors for name, errors in self.tokens["error"].groupby(part_of(self.tokens))}

    @property
    def ratio(self) -> float:
        """The noise ratio. Each of the `parts` counts apart, so that a fault in one is not averaged away."""
        return largest(np.array([self.ratio_of(errors) for errors in self.parts.values()]))

    @cached_property
    def pattern(self) -> Pattern | None:
        """What shows a fault that the mean error does not."""
        tokens, limit = self.tokens, self.limits.rounding
        if self.tolerance or tokens["error"].mean() > self.limits.defect * tokens["floor"].mean():
            return None
        by_part = (patterns_of(tokens, errors) for errors in self.parts.values())
        return max(by_part, key=lambda patterns: patterns.worst.ratio).telling(limit)

    @property
    def impossible(self) -> pd.Series:
        """The logprobs above 0."""
        return pd.Series(is_impossible(self.tokens["logprob"].to_numpy()), self.tokens.index)

    def verdict_of(self, errors: pd.Series, ratio: float) -> Verdict:
        return judge(
            ratio,
            self.limits,
            error=errors.max(),
            tolerance=self.tolerance,
            quantized=self.setup.quantized,
            broken=bool(not np.isfinite(errors).all() or self.impossible[errors.index].any()),
        )

    @property
    def right_parts(self) -> list[str]:
        """Of prefill and decode."""
        parts = [(name, part) for name, part in self.parts.items() if name != "cached"]
        return [name for name, part in parts if self.verdict_of(part, self.ratio_of(part)) in HEALTHY]

    @property
    def only_when_cached(self) -> bool:
        """Whether an error, if there is one, lies in the repeated request alone."""
        return "cached" in self.parts and len(self.right_parts) == len(self.parts) - 1

    @property
    def _likely_floor(self) -> float:
        """The worst floor among likely tokens. A prompt's unlikely ones have larger errors, and decide nothing."""
        return float(self.tokens["floor"][self.is_decode].max())

    @property
    def slack(self) -> float:
        """How far rounding may move one likely token's logprob."""
        return self.tolerance or self._likely_floor * (self.limits.rounding if self.precision == "float32" else 1)

    @property
    def tie_margin(self) -> float:
        """Rounding can swap two likely tokens that are this close."""
        return 2 * self.tolerance if self.tolerance else self.limits.rounding * self._likely_floor

    def gaps(self, one: str, other: str) -> pd.Series:
        """Between two passes of the engine, for the same token in the same context."""
        by_pass = self.tokens.set_index(["row", "position", "token"])
        first, second = (by_pass["logprob"][by_pass["pass"] == name] for name in (one, other))
        gaps = (first - second).abs().dropna()
        if gaps.empty or (one in PASSES["alone"]) == (other in PASSES["alone"]):
            return gaps
        shared = list(map(shared_length, *(self.capture.generations[name].sequences for name in ("greedy", "alone"))))
        return gaps[[position <= shared[row] for row, position, _ in gaps.index]]

    def forks(self, name: str = "greedy", defaults: dict[str, float] | None = None) -> list[list[Fork]]:
        """By prompt, every step at which the engine's greedy token is not the reference's, given the engine's text.

        The reference chooses after the penalties among `defaults`, from its likeliest tokens.
        """
        generation = self.capture.generations[name]
        truth, start, found = self.reference_logprobs(generation, "float64"), 0, []
        for number, (prompt, row) in enumerate(zip(generation.prompts, generation.rows)):
            start += len(prompt) - 1
            forks = []
            for step, at in enumerate(range(start, start + len(row.tokens))):
                ids = np.append(truth["top_ids"][at], row.tokens[step])
                logits = np.append(truth["top"][at], truth["picked"][at, 0]) + truth["log_total"][at, 0]
                scores = penalized(logits, ids, prompt, row.tokens[:step], defaults or {})
                if ids[scores.argmax()] != row.tokens[step]:
                    top = list(zip(truth["top_ids"][at].tolist(), truth["top"][at].tolist()))
                    forks.append(Fork(number, step, scores.max() - scores[-1], row.top[step], top))
            found.append(forks)
            start += len(row.tokens)
        return found

    def decoded(self, *rows: list[int]) -> list[str]:
        return self.reference.cached("decode", rows=list(rows)).body["texts"]

    def samples(self, name: str, defaults: dict[str, float] | None = None) -> Samples:
        """With the reference's logits after the penalties among `defaults`."""
        generation = self.capture.generations[name]
        request = {"sequences": generation.sequences, "start": len(generation.prompts[0]), "device": self.device}
        logits = self.reference.call("whole_logits", **request).arrays["logits"]
        if defaults:
            rows, ids = zip(generation.prompts, generation.rows), np.arange(logits.shape[1])
            contexts = [(prompt, row.tokens[:step]) for prompt, row in rows for step in range(len(row.tokens))]
            logits = np.array([penalized(own, ids, *context, defaults) for own, context in zip(logits, contexts)])
        tokens = np.array([token for row in generation.rows for token in row.tokens])
        return Samples(logits, tokens.clip(0, logits.shape[1] - 1), self.slack)

    @property
    def sampled_logprobs(self) -> np.ndarray:
        return np.array([value for row in self.capture.generations["sampled"].rows for value in row.logprobs], float)

    @cached_property
    def importance(self) -> dict[str, dict[str, float]]:
        """What a trainer would see that is transformers in the engine's dtype, scoring whole sequences."""
        if not (generation := self.capture.generations.get("sampled")):
            return {}
        start, precision = len(generation.prompts[0]), "float32" if self.precision in EMULATED else self.precision
        generated = np.concatenate([np.arange(1, len(ids)) >= start for ids in generation.sequences])
        trainer = self.reference_logprobs(generation, precision)["picked"][generated, 0]
        request = {"sequences": generation.sequences, "start": start, "precision": precision, "device": self.device}
        itself = self.reference.cached("stepwise", **request).arrays["logprobs"]
        return {
            "engine": importance_figures(trainer, self.sampled_logprobs),
            "transformers": importance_figures(trainer, itself),
        }
