"""Does an engine give the same logprobs whatever it did before, and whatever it does besides?

A few probe prompts first run alone, from an empty cache. Each test of state then sends them under one condition.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from numdrift.causes.catalogue import STATE_FAMILIES, cause
from numdrift.causes.diagnosis import explain_logprobs
from numdrift.causes.explanation import Explanation
from numdrift.compare.logprobs.passes import PASSES, STATES, sequences_of, shared_length
from numdrift.compare.measurement import worst_verdict
from numdrift.compare.setup import suspects_of
from numdrift.engines.logprob_replay import TokenSequence
from numdrift.outputs.logprobs import Logprobs
from numdrift.records.captures import MAIN, Generation
from numdrift.records.results import HEALTHY, Cause, Finding, Verdict
from numdrift.records.sentences import Sentence, paragraph, say
from numdrift.records.wording import count, listing, size

if TYPE_CHECKING:
    from numdrift.compare.logprobs.comparison import LogprobComparison

CONDITIONS = {
    "again": say("on a repeated prompt"),
    "partly cached": say("on a partly cached prompt"),
    "beside": say("beside other requests"),
    "aborted": say("after an aborted request"),
    "drafted": say("under speculative decoding"),
}
FROM_THE_CACHE = ("again", "partly cached", "aborted")
SAME_ERROR = 2  # times that of the probes alone, since a condition has few tokens
USUAL_BLOCKS = (1, 16, 32, 64, 128)  # of a cache that does not tell its hits


def _cached(generation: Generation) -> tuple[int | None, Sentence]:
    hits = generation.seen("cached")
    return (sum(hits), say("{} from the cache", count(sum(hits), "token"))) if hits else (None, Sentence())


def _together(generation: Generation) -> tuple[int | None, Sentence]:
    most = max(generation.seen("together"), default=None)
    return (None, Sentence()) if most is None else (most if most > 1 else 0, say("{} ran at once", most))


def _aborted(generation: Generation) -> tuple[int | None, Sentence]:
    return sum(generation.seen("aborted")), say("it was still being written")


def _drafted(generation: Generation) -> tuple[int | None, Sentence]:
    drafted, accepted = sum(generation.seen("drafted")), sum(generation.seen("accepted"))
    return drafted, say("{} of {} accepted", accepted, count(drafted, "drafted token"))


# How far the engine's own figures show that a condition arose, and those in words. None if it tells nothing.
EVIDENCE: dict[str, Callable[[Generation], tuple[int | None, Sentence]]] = {
    "again": _cached,
    "partly cached": _cached,
    "beside": _together,
    "aborted": _aborted,
    "drafted": _drafted,
}


@dataclass(frozen=True)
class StateCheck:
    comparison: LogprobComparison

    @property
    def _generations(self) -> dict[str, Generation]:
        return self.comparison.capture.generations

    def _tokens(self, name: str) -> pd.DataFrame:
        tokens = self.comparison.tokens
        return tokens[(tokens["generation"] == name) & (tokens["pass"] == PASSES[name][1])]

    def _margin(self, name: str) -> float:
        """By how much the reference prefers another of the likeliest tokens to a greedy one."""
        tokens = self._tokens(name)
        best = tokens.groupby(["row", "position"])["truth"].transform("max")
        return float((best - tokens["truth"])[tokens["chosen"]].max())

    @cached_property
    def verdicts(self) -> dict[str, Verdict]:
        """Empty if the probes are wrong by themselves."""
        comparison = self.comparison
        names = [name for name in STATES if name in self._generations and len(self._tokens(name))]
        alone = next(name for name in MAIN[::-1] if name in self._generations)
        if comparison.verdict_on(self._tokens(alone)) not in HEALTHY:
            return {}
        forks = {name: comparison.verdict_on_fork(self._margin(name)) for name in (alone, *names)}
        if forks[alone] not in HEALTHY:  # only a wrong draft is accepted wherever there is one
            forks = {name: own if name == "drafted" else "rounding" for name, own in forks.items()}
        # A small fault of the model itself may lie on either side of the limit, and is none of state.
        own = comparison.ratio_of(self._tokens(alone)["error"])
        ratios = {name: comparison.ratio_of(self._tokens(name)["error"]) for name in names}
        beyond = {name: own if ratio <= SAME_ERROR * own else ratio for name, ratio in ratios.items()}
        return {
            name: worst_verdict([comparison.verdict_on(self._tokens(name), beyond[name]), forks[name]])
            for name in names
        }

    @property
    def wrong(self) -> list[str]:
        return [name for name, verdict in self.verdicts.items() if verdict not in HEALTHY]

    def finding(self, drafted_samples: Finding | None, search: Explanation | None) -> Finding:
        if not self.verdicts:
            return Finding(Sentence(), "not-run", say("The logprobs are off without any state too."))
        evidence = {name: EVIDENCE[name](self._generations[name]) for name in self.verdicts}
        ratios = {name: self.comparison.ratio_of(self._tokens(name)["error"]) for name in self.verdicts}
        metrics: dict[str, Any] = {
            "noise_ratio": max(ratios.values()),
            "ratio_by_part": ratios,
            "exercised": {name: amount for name, (amount, _) in evidence.items()} | {"chunks": self._split},
        }
        if self.wrong:
            return self._fault(evidence, metrics, search)
        if drafted_samples and drafted_samples.verdict == "defect":
            summary = say("Under speculative decoding, sampled tokens are off. {}", drafted_samples.summary)
            return Finding(Sentence(), "defect", summary, "sampler", metrics, [self._suspect(["drafted"])])
        shown = [say("{} ({})", CONDITIONS[name], words) for name, (amount, words) in evidence.items() if amount]
        untold, missed = (
            [CONDITIONS[name] for name, (amount, _) in evidence.items() if amount == own] for own in (None, 0)
        )
        summary = paragraph(
            say("Logprobs and greedy text stay right {}.", listing(shown)) if shown else None,
            self._about_draws(drafted_samples),
            say("Nothing was wrong {}, but the engine does not tell whether that arose.", listing(untold))
            if untold
            else None,
            say("It could not be tested {}: that did not arise.", listing(missed)) if missed else None,
            self._about_edges(),
        )
        return Finding(Sentence(), "rounding" if shown else "not-run", summary, metrics=metrics)

    def _about_draws(self, drafted_samples: Finding | None) -> Sentence:
        if not drafted_samples:
            return Sentence()
        drafted, words = _drafted(self._generations["drafted samples"])
        if not drafted:
            return say("Nothing was drafted while it sampled, so sampling under speculative decoding was not tested.")
        return say("Sampled tokens keep their distribution under speculative decoding ({}).", words)

    @property
    def _split(self) -> int | None:
        """How many prompts were read in more than one step."""
        chunks = [own for name in PASSES if name in self._generations for own in self._generations[name].seen("chunks")]
        return sum(own > 1 for own in chunks) if chunks else None

    def _about_edges(self) -> Sentence:
        block = self.comparison.settings.get("block_size")
        crossed = say("The probes end around the edge of a cache block of {} tokens.", block) if block else None
        if self._split is None:
            return paragraph(crossed, say("The engine does not tell whether it split a prompt into chunks."))
        split = say("{} split into chunks.", count(self._split, "prompt was", "prompts were"))
        return paragraph(crossed, split if self._split else say("No prompt was split into chunks."))

    def _fault(self, evidence: dict[str, Any], metrics: dict[str, Any], search: Explanation | None) -> Finding:
        comparison, wrong = self.comparison, self.wrong
        tokens = pd.concat(map(self._tokens, wrong))
        where = listing(
            [
                say("{} ({})", CONDITIONS[own], evidence[own][1]) if evidence[own][0] else CONDITIONS[own]
                for own in wrong
            ]
        )
        if all(comparison.verdict_on(self._tokens(name)) in HEALTHY for name in wrong):
            summary = say(
                "The engine picks wrong greedy tokens {}: the reference prefers another by up to {} in logprob.",
                where,
                size(max(map(self._margin, wrong))),
            )
            metrics = metrics | {"shown_by": "greedy"}
        else:
            summary = say(
                "Logprobs are off {}: by {} on average and by {} at most, where rounding explains about {}. The same"
                " kind of prompt is right when it runs alone from an empty cache.",
                where,
                size(tokens["error"].mean()),
                size(tokens["error"].max()),
                size(tokens["floor"].mean()),
            )
        right = [CONDITIONS[name] for name in self.verdicts if name not in wrong and evidence[name][0]]
        summary = paragraph(summary, say("It stays right {}.", listing(right)) if right else None)
        causes = search.causes if search and search.causes else [self._suspect(wrong)]
        metrics = metrics | {"conditions": wrong, "next_notebook": "bisect" if comparison.spec.is_local else None}
        verdict = worst_verdict(self.verdicts.values())
        return Finding(Sentence(), verdict, summary, None, metrics | search.metrics if search else metrics, causes)

    def _suspect(self, wrong: list[str]) -> Cause:
        if wrong == ["drafted"]:
            remedy = say("Turn speculative decoding off, and report it to the engine's authors.")
            return cause("state", "suspected", say("The engine may accept drafted tokens that it should not."), remedy)
        return cause("state", "suspected", say("What the engine computes depends on its other requests."))

    def explained(self) -> Explanation | None:
        """Replays the usual faults of a prefix cache, and of a batch."""
        comparison = self.comparison
        names = [name for name in self.wrong if comparison.verdict_on(self._tokens(name)) == "defect"]
        if not (names := [name for name in names if name in FROM_THE_CACHE] or names):
            return None
        sequences: list[TokenSequence] = []
        tables, told, shared = [], [], []
        earlier = comparison.capture.main_sequences
        for name in names:
            generation, tokens = self._generations[name], self._tokens(name)
            tables.append(tokens.assign(row=tokens["row"] - comparison.capture.first_row(name) + len(sequences)))
            sequences += sequences_of(generation)
            for prompt, row in zip(generation.prompts, generation.rows):
                told.append(row.seen.get("cached", -1))
                shared.append(min(max(shared_length(prompt, own) for own in earlier), len(prompt) - 1))
        guesses = {tuple(length // block * block for length in shared) for block in USUAL_BLOCKS}
        hits = [own for own in (sorted(guesses) if -1 in told else [tuple(told)]) if any(own)]
        replay = comparison.output.replay.for_search(dict(enumerate(sequences)))
        table = pd.concat(tables)[["row", "position", "token", "logprob"]]
        if not np.isfinite(table["logprob"]).all():
            return None
        output = Logprobs(replay, table, comparison.reference.recipe, (comparison.precision,))
        suspects = replace(suspects_of(comparison.capture, comparison.reference), cached=tuple(hits))
        return explain_logprobs(output, suspects, comparison.spec.capitalized_name, families=STATE_FAMILIES)
