"""The sampler's or the trainer's logprobs against the reference, and the search for what sets them apart."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.causes.bias import slopes_toward_others, small_bias
from numdrift.causes.diagnosis import explain_logprobs
from numdrift.causes.explanation import Explanation
from numdrift.compare.logprobs import boundaries
from numdrift.compare.logprobs.tokens import TokenComparison
from numdrift.compare.rollouts.expectation import Expectation
from numdrift.compare.rollouts.saved import NO_FILTERS, Rollouts
from numdrift.compare.rollouts.sums import SideSums
from numdrift.compare.setup import Setup
from numdrift.engines.spec import EngineSpec
from numdrift.measure.patterns import Bias, Outlier, Patterns
from numdrift.method.case import Suspects
from numdrift.method.deadline import OutOfTime
from numdrift.outputs.logprobs import Logprobs
from numdrift.records.progress import progress
from numdrift.records.results import HEALTHY, Finding, Verdict
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, size

CONVENTIONS = {"processed": say("after the temperature and the filters"), "raw": say("before the temperature")}
STANDARD_ERRORS = 3.0  # by which a likeness must be off a half


@dataclass(frozen=True)
class Likeness:
    """A side's error along the way from the model to another checkpoint: 0 at the model, and 1 at that one."""

    name: Sentence
    slope: float
    standard_error: float

    @property
    def is_closer(self) -> bool:
        return self.slope - 0.5 > STANDARD_ERRORS * self.standard_error

    @property
    def is_farther(self) -> bool:
        return 0.5 - self.slope > STANDARD_ERRORS * self.standard_error

    @property
    def sentence(self) -> Sentence:
        if self.is_closer:
            return say("Its logprobs are closer to those of {} than to the model's.", self.name)
        if self.is_farther:
            return say("Its logprobs are closer to the model's than to those of {}.", self.name)
        return say("The model and {} cannot be told apart on these tokens.", self.name)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RolloutSide(TokenComparison):
    """`table` has a row for each rollout."""

    role: str  # "sampler" or "trainer"
    expected: Expectation
    sums: SideSums
    likenesses: Sequence[Likeness] = ()  # to the checkpoints that the user named
    ran_out_of_time: bool = False  # before those were tried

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
        is_suspect = bool(self.search and self.search.causes) or any(own.is_closer for own in self.likenesses)
        return super().can_pass and not is_suspect

    @cached_property
    def gap_verdict(self) -> Verdict:
        """A confirmed fault is a defect however small its error is."""
        if self.search and self.search.confirmed and not self.quantized:
            return "defect"
        return super().gap_verdict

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
        metrics: dict[str, Any] = super().metrics | {
            "side": self.role,
            "logprob_mode": self.expected.logprob_mode,
            "rollouts": len(self.sums.rows),
            "rollouts_above_floor": self._rollouts_above_floor,
            "worst_row": self.worst_row,
            "not_reached": self._not_reached,
        }
        if self.likenesses:
            metrics["model_parts"] = metrics.get("model_parts", []) + [own.name for own in self.likenesses]
        return metrics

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
        sentences, causes = [self.summary], self.search.causes if self.search else []
        if self.search:
            sentences += self.search.sentences()
        if not causes:
            sentences += [own.sentence for own in self.likenesses]
        return [Finding(self.subject, self.gap_verdict, paragraph(*sentences), None, self.metrics, causes)]

    # The search

    def searched(self, suspects: Suspects) -> RolloutSide:
        if not self.ratio > 0:
            return self
        sequences, tokens = self.sums.worst_rollouts
        output = Logprobs(
            self.rollouts.replay(sequences, is_search=True),
            tokens[["row", "position", "token", "logprob", "saving"]],
            self.expected.recipe,
            (self.precision,) if self.expected.weights else self.setup.precisions,
            self.rollouts.sampling.filters,
            self.row_noun,
        )
        slopes = None
        with contextlib.suppress(OutOfTime):
            slopes = slopes_toward_others(output, suspects)
        search = None if self.tolerance and self.gap_verdict in HEALTHY else self._search(output, suspects)
        likenesses = [Likeness(*slope) for slope in slopes or []]
        return replace(self, search=search, likenesses=likenesses, ran_out_of_time=slopes is None)

    def _search(self, output: Logprobs, suspects: Suspects) -> Explanation | None:
        """What was stated, or named, is looked for under the floor too."""
        is_off = self.ratio > self.limits.rounding
        is_biased = self._pattern_decides and isinstance(self.patterns.telling(self.limits.rounding), Bias)
        if is_off:
            progress(f"{self.name} / {self.role}: trying changes to the model and to its logprobs")
        # A filter is the usual cause of a bias, and quick to try.
        bias = small_bias(output, suspects, self.who, with_guesses=True) if is_biased else None
        if bias and any(item.slot.startswith("filters") for item in bias.hypothesis):
            return bias
        search = explain_logprobs(output, suspects, self.who) if is_off else None
        if search and search.confirmed:
            return search
        is_stated = self.rollouts.contents.has_temperature or output.filters != NO_FILTERS or suspects != Suspects()
        if is_stated and not is_biased:
            bias = small_bias(output, suspects, self.who)
        return bias if bias and (bias.causes or not search) else search
