"""The sampler's or the trainer's logprobs against the reference, and the search for what sets them apart."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.causes.bias_finding import NO_CHECK
from numdrift.causes.diagnosis import explain_logprobs
from numdrift.compare.logprobs import boundaries
from numdrift.compare.logprobs.tokens import TokenComparison
from numdrift.compare.rollouts.expectation import Expectation, TokenBatch
from numdrift.compare.rollouts.saved import Rollouts
from numdrift.compare.rollouts.sums import SideSums
from numdrift.compare.setup import Setup
from numdrift.engines.logprob_replay import LogprobReplay
from numdrift.engines.spec import EngineSpec
from numdrift.measure.patterns import Bias, Outlier, Patterns
from numdrift.method.case import Suspects
from numdrift.outputs.logprobs import Logprobs
from numdrift.records.progress import progress
from numdrift.records.results import HEALTHY, Finding, Verdict
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, size

CONVENTIONS = {"processed": say("after the temperature and the filters"), "raw": say("before the temperature")}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RolloutSide(TokenComparison):
    """`table` has a row for each rollout."""

    role: str  # "sampler" or "trainer"
    expected: Expectation
    sums: SideSums

    capture = None  # the file itself is the record
    row_noun = "rollout"

    @property
    def rollouts(self) -> Rollouts:
        return self.expected.rollouts

    @property
    def spec(self) -> EngineSpec:
        return self.rollouts.spec

    @property
    def setup(self) -> Setup:
        return self.rollouts.setup_of(self.role)

    @property
    def subject(self) -> Sentence:
        return say("{} / {}", self.spec.subject, Public(self.role))

    @property
    def who(self) -> Sentence:
        return say("The {}", Public(self.role))

    @property
    def whose(self) -> Sentence:
        return say("{}'s logprobs", self.who)

    # The errors

    @property
    def compared(self) -> int:
        return int(self.sums.rows["logprobs"].sum()) + self.not_finite

    @property
    def not_finite(self) -> int:
        return self.sums.not_finite

    @property
    def impossible(self) -> int:
        return self.sums.impossible

    @property
    def mean_error(self) -> float:
        return self.sums.mean("error")

    @property
    def max_error(self) -> float:
        return float(self.sums.rows["max_error"].max())

    @property
    def typical_floor(self) -> float:
        return self.sums.mean("floor")

    @property
    def patterns(self) -> Patterns:
        return self.sums.patterns

    @cached_property
    def ratio(self) -> float:
        return float(np.maximum(self.sums.ratio_by_size, self.patterns.worst.ratio))

    @property
    def _pattern_decides(self) -> bool:
        return self.ratio > self.sums.ratio_by_size

    @property
    def can_pass(self) -> bool:
        return super().can_pass and not (self.search and self.search.causes)

    @property
    def verdict(self) -> Verdict:
        return self.gap_verdict

    @property
    def table(self) -> pd.DataFrame:
        rows = self.sums.rows.drop(columns="max_floor")
        return rows.assign(floor=self.sums.floors, side=self.role, noise_ratio=self.sums.ratios)

    @property
    def worst_row(self) -> int | None:
        if self.sums.first_broken is not None:
            return self.sums.first_broken
        if isinstance(self.pattern, Outlier):
            return self.pattern.row
        return int(self.sums.ratios.fillna(0).idxmax()) if len(self.sums.rows) else None

    @property
    def _rollouts_above_floor(self) -> int:
        return int((self.sums.ratios > self.limits.rounding).sum())

    @property
    def _not_reached(self) -> dict[str, int]:
        return boundaries.not_reached(self.rollouts.contents.longest, self.reference, {})

    @property
    def metrics(self) -> dict[str, Any]:
        return super().metrics | {
            "side": self.role,
            "logprob_mode": self.expected.logprob_mode,
            "rollouts": len(self.sums.rows),
            "rollouts_above_floor": self._rollouts_above_floor,
            "worst_row": self.worst_row,
            "not_reached": self._not_reached,
        }

    # What is said about them

    @property
    def breakage(self) -> Sentence:
        first = say("The first broken value is in rollout {}, counted from 0.", self.sums.first_broken or 0)
        return paragraph(super().breakage, first)

    @property
    def all_logprobs(self) -> Sentence:
        return say("the {}'s {}", Public(self.role), count(self.compared, "logprob"))

    @property
    def blind_spot(self) -> Sentence:
        in_one = 2 * self.limits.rounding * min(self.sums.rows["max_floor"].max(), self.patterns.odds_floor)
        return say(
            "That covers {rollouts}. A mean error smaller than {mean} would not show{unless}, nor would one rare token"
            " that is off by less than {in_one}.",
            rollouts=count(len(self.sums.rows), "rollout"),
            mean=size(self.smallest_visible_error),
            unless=say(" unless it went mostly one way") if isinstance(self.patterns.bias, Bias) else Sentence(),
            in_one=size(in_one),
        )

    @property
    def remarks(self) -> list[Sentence]:
        expected, precision, remarks = self.expected, Public(self.precision), [self.about_quantization]
        is_healthy = self.gap_verdict in HEALTHY
        if not is_healthy and self._rollouts_above_floor and not (self.pattern and self._pattern_decides):
            rollouts = count(len(self.sums.rows), "rollout")
            remarks.append(say("It shows in {:,} of {}.", self._rollouts_above_floor, rollouts))
        if self.sums.with_sampled_floor:
            measured = count(len(self.sums.rows) - self.sums.with_sampled_floor, "rollout")
            remarks.append(say("Rounding error was measured on {}, and estimated from those for the others.", measured))
        if expected.logprob_mode in CONVENTIONS:
            remarks.append(say("They were judged as logprobs {}.", CONVENTIONS[expected.logprob_mode]))
        if expected.weights:
            weights = say("weights") if expected.weights == self.precision else say("linear layers' weights")
            remarks.append(
                say("The reference had its {} rounded to {}, so that loss is not counted.", weights, precision)
            )
        if is_healthy:
            remarks.append(boundaries.in_words(self._not_reached, "rollout"))
        elif expected.fits_in not in ("", self.precision):
            remarks.append(
                say(
                    "Rounding in {dtype} would explain most of the errors. If the {role} computes in that, state"
                    " `{key}={dtype}`.",
                    dtype=Public(expected.fits_in),
                    role=Public(self.role),
                    key=say("trainer_dtype") if self.role == "trainer" else say("dtype"),
                )
            )
        return remarks

    def _answers(self) -> list[Finding]:
        summary = paragraph(self.summary, *self.about_causes)
        return [Finding(self.subject, self.gap_verdict, summary, None, self.metrics, self.causes)]

    # The search

    def searched(self, suspects: Suspects, sample: Callable[[], dict[str, TokenBatch]]) -> RolloutSide:
        """`sample` gives each side's tokens for the test for a bias."""
        if not self.ratio > 0:
            return self
        side = self
        # A filter is the usual cause of errors that go one way, and quick to try.
        if self._pattern_decides and isinstance(self.patterns.telling(self.limits.rounding), Bias):
            side = self._tested(suspects, sample)
            if any(item.slot.startswith("filters") for item in side.bias.edits):
                return side
        if self.ratio > self.limits.rounding and not (self.tolerance and self.gap_verdict in HEALTHY):
            progress(f"{self.name} / {self.role}: trying changes to the model and to its logprobs")
            sequences, tokens = self.sums.worst_rollouts
            precisions = (self.precision,) if self.expected.weights else self.setup.precisions
            output = self._output(self.rollouts.replay(sequences, is_search=True), tokens, precisions)
            side = replace(side, search=explain_logprobs(output, suspects, self.who))
        return side._tested(suspects, sample) if side.bias is NO_CHECK else side

    def _tested(self, suspects: Suspects, sample: Callable[[], dict[str, TokenBatch]]) -> RolloutSide:
        if not self.is_open_to_bias and (suspects == Suspects() or (self.search and self.search.confirmed)):
            return self
        batch = sample().get(self.role)
        output = self._output(batch.replay, batch.tokens, (self.precision,)) if batch else None
        return self.tested_for_bias(output, suspects, self.who)

    def _output(self, replay: LogprobReplay, tokens: pd.DataFrame, precisions: tuple[str, ...]) -> Logprobs:
        given = tokens[["row", "position", "token", "logprob", "saving"]]
        return Logprobs(replay, given, self.expected.recipe, precisions, self.rollouts.sampling.filters, self.row_noun)
