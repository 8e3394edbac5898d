"""A generator scores a token in several passes, such as prefill and decode. Here they become one table."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from numdrift.compare.logprobs.tokens import TokenComparison, errors_by_row
from numdrift.engines.logprob_replay import TokenSequence, patterns_of
from numdrift.measure.patterns import Patterns
from numdrift.measure.verdict import largest
from numdrift.records.captures import Generation, LogprobCapture
from numdrift.records.results import Finding, unjudged
from numdrift.records.sentences import OutsideText, Public, Sentence, say

CACHED = "decode, again"  # a repeated request, which can use the prefix cache
GIVEN = "prefill, given"  # of what another engine wrote
# By generation, the names of its prefill and of its decode pass
PASSES = {
    "greedy": ("prefill", "decode"),
    "alone": ("prefill, alone", "decode, alone"),
    "long": ("prefill", "decode"),  # probe prompts, whose rows follow the user's
    "edges": ("prefill", "decode"),  # probe prompts that end around a cache block's edge, each by itself
    "again": ("", CACHED),
    "partly cached": ("", "decode, partly cached"),
    "beside": ("", "decode, beside others"),
    "aborted": ("", "decode, after an abort"),
    "drafted": ("", "decode, drafted"),
    "chat": ("", "decode, chat endpoint"),
    "given": (GIVEN, ""),
}
STATES = ("again", "partly cached", "beside", "aborted", "drafted")
DECODE_PASSES = [decode for _, decode in PASSES.values()]
SELF_COMPARISONS = {
    "alone_against_batched": ("decode, alone", "decode"),
    "prefill_against_decode": ("prefill", "decode"),
}
PLACE = ["row", "position", "context", "token"]  # two logprobs are comparable only if these agree


def listed(capture: LogprobCapture) -> pd.DataFrame:
    """A line for each logprob. `context` is a hash of the tokens in front; a token in a top list is not `chosen`."""
    lines = [line for name in PASSES if name in capture.generations for line in _logprobs_of(capture, name)]
    table = pd.DataFrame(lines, columns=["generation", "pass", *PLACE, "chosen", "logprob"])
    return table.astype({"logprob": float, "chosen": bool})


def _logprobs_of(capture: LogprobCapture, name: str) -> Iterator[tuple[object, ...]]:
    generation, (prefill, decode) = capture.generations[name], PASSES[name]
    for number, (ids, written) in enumerate(zip(generation.sequences, generation.rows)):
        row = capture.first_row(name) + number
        contexts = list(itertools.accumulate(ids, lambda before, token: hash((before, token)), initial=0))
        if scores := capture.scores.get(name):
            for at, logprob in enumerate(scores[number], 1):
                yield name, prefill, row, at, contexts[at], ids[at], True, logprob
        for at, (logprob, top) in enumerate(zip(written.logprobs, written.top), len(ids) - len(written.tokens)):
            yield name, decode, row, at, contexts[at], ids[at], True, logprob
            for token, other in top:
                if token != ids[at]:
                    yield name, decode, row, at, contexts[at], token, False, other


def sequences_of(generation: Generation) -> list[TokenSequence]:
    return [TokenSequence(ids, len(prompt)) for prompt, ids in zip(generation.prompts, generation.sequences)]


def written_tokens(generation: Generation) -> pd.DataFrame:
    """A line for each new token, as a replay of its `sequences_of` takes them."""
    lines = [
        (row, at, token, logprob)
        for row, (prompt, written) in enumerate(zip(generation.prompts, generation.rows))
        for at, (token, logprob) in enumerate(zip(written.tokens, written.logprobs), len(prompt))
    ]
    return pd.DataFrame(lines, columns=["row", "position", "token", "logprob"]).astype({"logprob": float})


def between_passes(tokens: pd.DataFrame, one: str, other: str) -> pd.Series:
    """How far an engine's logprobs for the same token behind the same tokens are apart in two of its passes."""
    first, second = (tokens[tokens["pass"] == name].set_index(PLACE)["logprob"] for name in (one, other))
    return (first - second).abs().dropna()


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """How many tokens two sequences have in common at their start."""
    return next((at for at, (a, b) in enumerate(zip(one, other)) if a != b), min(len(one), len(other)))


def why_unavailable(capture: LogprobCapture, topic: str) -> Sentence:
    """Empty if the engine gave it. An older capture holds plain text, which may quote anything."""
    reason = capture.unavailable.get(topic, "")
    return reason if isinstance(reason, Sentence) else OutsideText(reason)


def unanswered(capture: LogprobCapture) -> dict[str, Finding]:
    """By question, what a server left out of the generations that it was asked for."""
    found = {}
    if reason := why_unavailable(capture, "new tokens"):
        found["new tokens"] = unjudged(Sentence(), reason)
    if reason := why_unavailable(capture, "ids as a prompt"):
        why = say("{} So sampling and state were not checked.", reason)
        found["other checks"] = Finding(Sentence(), "not-run", why)
    if reason := why_unavailable(capture, "state"):
        found["state"] = Finding(Sentence(), "not-run", say("The engine did not take numdrift's probes: {}", reason))
    if reason := why_unavailable(capture, "failed on state"):
        found["state"] = unjudged(Sentence(), say("The engine failed on numdrift's probes of state: {}", reason))
    if reason := why_unavailable(capture, "failed on drafts") or why_unavailable(capture, "drafts"):
        why = say("The engine failed on numdrift's probes of speculative decoding: {}", reason)
        found["speculative decoding"] = unjudged(Sentence(), why)
    if reason := why_unavailable(capture, "failed on samples"):
        found["sampling"] = unjudged(Sentence(), say("The engine failed while it sampled: {}", reason))
    if reason := why_unavailable(capture, "long"):
        why = say("The engine did not take numdrift's long prompts: {}", reason)
        found["long prompts"] = Finding(Sentence(), "not-run", why)
    if reason := why_unavailable(capture, "failed on long"):
        found["long prompts"] = unjudged(Sentence(), say("The engine failed on numdrift's long prompts: {}", reason))
    return found


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GeneratorComparison(TokenComparison):
    """`findings` has one finding for each question, and `finding` is the worst. `tokens` has a row for each logprob."""

    capture: LogprobCapture
    tokens: pd.DataFrame  # as `listed`, with the expected `truth`, the `floor` and the `error`

    def ratio_of(self, errors: pd.Series) -> float:
        """The noise ratio of some of the tokens' errors."""
        raise NotImplementedError

    @property
    def counted(self) -> pd.DataFrame:
        """The tokens that the finding on the logprobs is about."""
        return self.tokens

    @cached_property
    def parts(self) -> dict[str, pd.Series]:
        """The errors of `prefill`, of `decode`, and of decoding after a `cached` prompt."""
        part_of = {**dict.fromkeys(DECODE_PASSES, "decode"), CACHED: "cached", PASSES["partly cached"][1]: "cached"}
        grouped = self.counted["error"].groupby(self.counted["pass"].map(part_of).fillna("prefill"))
        return {str(name): errors for name, errors in grouped}

    @cached_property
    def ratios(self) -> dict[str, float]:
        """Each of the `parts` counts apart, so that a fault in one is not averaged away."""
        return {name: self.ratio_of(errors) for name, errors in self.parts.items()}

    @property
    def ratio(self) -> float:
        return largest(np.array(list(self.ratios.values())))

    @cached_property
    def patterns(self) -> Patterns:
        by_part = (patterns_of(self.tokens, errors) for errors in self.parts.values())
        return max(by_part, key=lambda patterns: patterns.worst.ratio)

    @property
    def compared(self) -> int:
        return len(self.counted)

    @property
    def changed(self) -> int:
        return int((self.counted["error"] > 0).sum())

    @property
    def not_finite(self) -> int:
        return int((~np.isfinite(self.counted["error"])).sum())

    @property
    def mean_error(self) -> float:
        return float(self.counted["error"].mean())

    @property
    def max_error(self) -> float:
        return float(self.counted["error"].max())

    @property
    def typical_floor(self) -> float:
        return float(self.tokens["floor"].mean())

    @property
    def table(self) -> pd.DataFrame:
        """A row for each of the user's texts, with the mean error of its logprobs."""
        table = errors_by_row(self.counted).drop(columns="max_floor")
        table = table.reindex(range(len(self.capture.inputs))).rename_axis("row")
        return table.assign(noise_ratio=table["error"] / table["floor"], text=self.capture.texts)

    def _about(self, question: str, answer: Finding) -> Finding:
        subject = say("{} / {}", self.subject, Public(question))
        return replace(answer, subject=subject, metrics={**answer.metrics, "question": question})
