"""Sampled tokens and their logprobs, against what the stated settings and their likely mistakes would give."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit, logsumexp

from numdrift.causes.catalogue import cause
from numdrift.measure.filters import EDGE, ExactFilter
from numdrift.measure.statistics import Tally
from numdrift.records.results import Cause, Evidence
from numdrift.records.sentences import Sentence, say

CONVENTIONS = {
    "raw": say("raw logprobs"),
    "processed": say("logprobs after temperature, top-k and top-p"),
    "tempered": say("logprobs after temperature but before top-k and top-p"),
    "logits": say("logits instead of logprobs"),
    "processed logits": say("temperature-scaled logits instead of logprobs"),
}
USUAL_MIN_P = (0.02, 0.05, 0.1, 0.2)


@dataclass(frozen=True)
class Rule:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    p_first: bool = False
    temperature_last: bool = False
    min_p: float = 0.0

    @classmethod
    def of(cls, settings: dict[str, float]) -> Rule:
        top_k, top_p = int(settings.get("top_k", 0)), settings.get("top_p", 1.0)
        return cls(settings["temperature"], top_k, top_p, min_p=settings.get("min_p", 0.0))


class Samples:
    """Sampled tokens and the reference's logits. `slack` is how far rounding may have moved a logit."""

    def __init__(self, logits: np.ndarray, tokens: np.ndarray, slack: float) -> None:
        self.own = logits[np.arange(len(tokens)), tokens].astype(np.float64)
        self.ranks = (logits > self.own[:, None]).sum(1)
        self.ordered, self.slack = -np.sort(-logits), slack

    def _bounds(self, values: np.ndarray, rule: Rule) -> tuple[int, int]:
        """How many of the best tokens are surely kept, and how many possibly, whatever rounding did.

        vLLM applies min-p first, which leaves top-p the fewest tokens, and transformers applies it last.
        """
        sure, possible = self._top_bounds(values, rule)
        if not rule.min_p:
            return sure, possible
        edge = values[0] + np.log(rule.min_p) * (1 if rule.temperature_last else rule.temperature)
        fewest, most = (max(int((values >= edge + sign * 2 * self.slack).sum()), 1) for sign in (1, -1))
        return self._top_bounds(values[:fewest], rule)[0], min(possible, most)

    def _top_bounds(self, values: np.ndarray, rule: Rule) -> tuple[int, int]:
        """The same for top-k and top-p alone."""
        if not rule.top_k and rule.top_p >= 1:
            return len(values), len(values)
        temperature = 1 if rule.temperature_last else rule.temperature
        needed = len(values) if rule.p_first or not rule.top_k else 4 * rule.top_k
        edges = []
        for side, sign in enumerate((-1, 1)):
            p = float(expit(logit(rule.top_p) + sign * 2 * self.slack / temperature)) if rule.top_p < 1 else None
            exact = ExactFilter(values[:needed] / temperature, rule.top_k, p, rule.p_first)
            edges.append(values[max(exact.bounds(EDGE.defect)[side], 1) - 1] - sign * 2 * self.slack)
        return int((values >= edges[0]).sum()), int((values >= edges[1]).sum())

    def tally(self, rule: Rule) -> Tally:
        tally = Tally()
        for values, rank in zip(self.ordered, self.ranks):
            sure, possible = self._bounds(values, rule)
            weights = np.exp((values[:sure].astype(np.float64) - values[0]) / rule.temperature)
            tally.add(weights, rank[None], sure, possible)
        return tally

    def errors(self, reported: np.ndarray, rule: Rule, convention: str) -> np.ndarray:
        """How far the reported values are from those of a convention, in units of raw logits."""
        temperature = 1 if convention in ("raw", "logits") else rule.temperature
        errors = []
        for values, own, value in zip(self.ordered, self.own, reported):
            kept = self._bounds(values, rule) if convention == "processed" else (len(values),)
            scaled = values.astype(np.float64) / temperature
            totals = [0] if "logits" in convention else [logsumexp(scaled[: max(size, 1)]) for size in kept]
            implied = own / temperature - value
            errors.append(abs(implied - np.clip(implied, min(totals), max(totals))))
        return np.array(errors) * min(temperature, 1)


def _mistakes(rule: Rule) -> Iterator[tuple[str, Sentence, Rule]]:
    if rule.top_p < 1 and rule.top_k:
        yield "filter-order", say("applies top-p before top-k"), replace(rule, p_first=True)
    if rule.top_p < 1 and rule.temperature != 1:
        last = replace(rule, temperature_last=True)
        yield "filter-order", say("applies the temperature after top-k and top-p"), last
        if rule.top_k:
            last = replace(rule, p_first=True, temperature_last=True)
            yield "filter-order", say("applies top-p, then top-k, then the temperature"), last
    if rule.top_p < 1:
        for p in sorted({1.0, *np.round(np.arange(0.1, 0.96, 0.05), 2).tolist()} - {rule.top_p}):
            yield "filter-mass", say("ignores top-p") if p == 1 else say("uses top-p {:g}", p), replace(rule, top_p=p)
    if rule.top_k > 1:
        for k in (0, 1, rule.top_k // 2, 2 * rule.top_k):
            yield "filter-mass", say("uses top-k {}", k) if k else say("ignores top-k"), replace(rule, top_k=k)
    for min_p in USUAL_MIN_P:
        yield "defaults", say("adds min-p {:g}", min_p), replace(rule, min_p=min_p)
    if rule.temperature != 1:
        yield "", say("ignores the temperature"), replace(rule, temperature=1.0)


def sampling_causes(samples: Samples, rule: Rule) -> list[Cause]:
    """For samples that do not fit `rule`. A cause is confirmed if mistakes of that cause alone fit them."""
    fitting: dict[str, list[Sentence]] = {}
    for name, action, other in _mistakes(rule):
        if samples.tally(other).fits:
            fitting.setdefault(name, []).append(action)
    evidence: Evidence = "confirmed" if len(fitting) == 1 else "suspected"
    return [
        cause(name, evidence, say("The sampled tokens fit a sampler that {}.", say(", or ").join(actions)))
        for name, actions in fitting.items()
        if name
    ]


def implicit_filter(samples: Samples, rule: Rule) -> Sentence:
    """Which usual default would give these samples, in words; empty if none does."""
    guesses = {say("top_k={}", k): replace(rule, top_k=k) for k in (10, 20, 40, 50, 64, 100)}
    guesses |= {say("top_p={}", p): replace(rule, top_p=p) for p in (0.8, 0.9, 0.95)}
    guesses |= {say("min_p={}", min_p): replace(rule, min_p=min_p) for min_p in USUAL_MIN_P}
    return say(" or ").join(name for name, guess in guesses.items() if samples.tally(guess).fits)
