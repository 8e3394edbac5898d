"""What all comparisons of logprobs share: a generator's, two generators', and a side of saved rollouts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from numdrift.causes.bias import can_hide_a_bias, check_bias, too_few
from numdrift.causes.bias_finding import NO_CHECK, BiasCheck
from numdrift.causes.explanation import Explanation, what_is_known
from numdrift.compare.comparison import Comparison
from numdrift.compare.measurement import is_worse
from numdrift.compare.setup import rounding_in
from numdrift.engines.logprob_replay import limits_for
from numdrift.measure.patterns import CACHE_BLOCK, Bias, Outlier, Pattern, Patterns, Stretch
from numdrift.measure.verdict import Limits
from numdrift.method.case import Suspects
from numdrift.outputs.logprobs import Logprobs
from numdrift.records.results import HEALTHY, Cause, Verdict
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, size


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TokenComparison(Comparison):
    """Errors are absolute differences of logprobs, and `typical_floor` is the mean of the floor."""

    search: Explanation | None = None  # for the cause of wrong logprobs; `Lab.diagnose` adds it
    bias: BiasCheck = NO_CHECK  # and this

    noun = "logprob"
    row_noun = "text"

    @property
    def mean_error(self) -> float:
        raise NotImplementedError

    @property
    def not_finite(self) -> int:
        raise NotImplementedError

    @property
    def impossible(self) -> int:
        """How many logprobs are above 0."""
        raise NotImplementedError

    @property
    def patterns(self) -> Patterns:
        raise NotImplementedError

    @property
    def calibrated_limits(self) -> Limits:
        return limits_for(self.reference, self.precision)

    @property
    def same_bits(self) -> bool:
        """Only another engine can give them."""
        return False

    @property
    def has_broken_values(self) -> bool:
        return bool(self.not_finite or self.impossible)

    @cached_property
    def gap_verdict(self) -> Verdict:
        """A confirmed fault is a defect however small its error is."""
        if self.search and self.search.confirmed and not self.quantized:
            return "defect"
        plain = super().gap_verdict
        return self.bias.verdict if plain != "identical" and is_worse(self.bias.verdict, plain) else plain

    @property
    def is_open_to_bias(self) -> bool:
        """Whether a test for one can add anything."""
        is_settled = self.has_broken_values or (self.search and self.search.confirmed) or self.is_in_doubt
        is_accepted = self.quantized or (self.tolerance and self.gap_verdict in HEALTHY)
        return bool(self.ratio > 0 and can_hide_a_bias(self.precision) and not (is_settled or is_accepted))

    def tested_for_bias(self, sample: Logprobs | None, suspects: Suspects, who: Sentence) -> Self:
        if sample is None:
            return replace(self, bias=too_few(self.row_noun))
        check = check_bias(sample, sample.entries, self.precision, suspects, who, self.is_open_to_bias)
        return replace(self, bias=check.beside(self.gap_verdict))

    @property
    def causes(self) -> list[Cause]:
        """Of the search, unless the test for a bias has found more."""
        searched = self.search.causes if self.search else []
        return self.bias.causes if self._bias_tells else searched

    @property
    def _bias_tells(self) -> bool:
        return not self.search or self.bias.is_confirmed or bool(self.bias.causes and not self.search.causes)

    @property
    def about_causes(self) -> list[Sentence]:
        if self.search and not self._bias_tells:
            return [*self.search.sentences(), *(own.sentence for own in self.bias.likenesses if not self.causes)]
        known = what_is_known(self.causes, np.nan) if self.bias.verdict == "defect" else Sentence()
        return [*self.bias.sentences, self.search.place if self.search else Sentence(), known]

    @property
    def without_floor(self) -> int:
        return self.compared if np.isnan(self.ratio) else 0

    @property
    def smallest_visible_error(self) -> float:
        return self.limits.rounding * self.typical_floor

    @property
    def pattern(self) -> Pattern | None:
        """What shows a fault that the mean error does not."""
        if self.tolerance or self.mean_error > self.limits.defect * self.typical_floor:
            return None
        # An estimated floor is the same for every token, so under it a healthy engine shows weak patterns too.
        return self.patterns.telling(self.limits.defect if self.scale else self.limits.rounding)

    @property
    def whose(self) -> Sentence:
        return say("Logprobs")

    @property
    def all_logprobs(self) -> Sentence:
        return count(self.compared, "logprob")

    @property
    def breakage(self) -> Sentence:
        total, side = self.all_logprobs, say(" on a side") if self.pair else Sentence()
        if self.not_finite:
            return say("{:,} of {} are missing, NaN or infinite{}.", self.not_finite, total, side)
        return say("{:,} of {} are above 0{}, which no probability gives.", self.impossible, total, side)

    @property
    def difference(self) -> Sentence:
        is_healthy = self.gap_verdict in HEALTHY
        if is_healthy:
            start = say("{} match {}: they differ", self.whose, self.theirs)
        else:
            start = say("{} differ from {}", self.whose, self.theirs)
        measured = say(
            "{start} by {mean} on average and by {worst} at most, and {rounding} explains about {floor} on average.",
            start=start,
            mean=size(self.mean_error),
            worst=size(self.max_error),
            rounding=rounding_in(self.precision),
            floor=size(self.typical_floor),
        )
        if is_healthy or not self.pattern:
            return measured
        return paragraph(measured, pattern_in_words(self.pattern, self.row_noun))

    @property
    def about_quantization(self) -> Sentence:
        if not self.reference.follows_quantization:
            return Sentence()
        about = say("The reference is the dequantized checkpoint, so the loss from quantizing it is not counted.")
        if self.reference.quantizes_activations:
            return paragraph(about, say("The error of its quantized activations counts as rounding."))
        return about

    @property
    def metrics(self) -> dict[str, Any]:
        metrics = super().metrics | {"mean_error": self.mean_error, "logprobs": self.compared}
        return metrics | (self.search.metrics if self.search else {}) | (self.bias.metrics if self._bias_tells else {})


def errors_by_row(tokens: pd.DataFrame) -> pd.DataFrame:
    return tokens.groupby("row").agg(
        logprobs=("error", "size"),
        error=("error", "mean"),
        max_error=("error", "max"),
        floor=("floor", "mean"),
        max_floor=("floor", "max"),
    )


def pattern_in_words(pattern: Pattern, noun: str) -> Sentence:
    """`noun` is what a row is."""
    match pattern:
        case Stretch():
            return say(
                "The error lies {where}: there {logprobs} differ by {error} on average, and rounding explains {floor}.",
                where=_where(pattern, Public(noun)),
                logprobs=count(pattern.tokens, "logprob"),
                error=size(pattern.error),
                floor=size(pattern.floor),
            )
        case Bias():
            return say(
                "The errors go one way, as rounding errors do not: {same_sign:,} of {logprobs} are too {direction}, and"
                " the mean is {mean} too {direction}.",
                same_sign=pattern.same_sign,
                logprobs=count(pattern.tokens, "logprob"),
                direction=say("high") if pattern.mean > 0 else say("low"),
                mean=size(abs(pattern.mean)),
            )
        case Outlier():
            return say(
                "At position {position:,} of {noun} {row:,}, the logprob is {logprob:.3g} and should be {truth:.3g}."
                " Rounding does not move a token of that probability so far.",
                position=pattern.position,
                noun=Public(noun),
                row=pattern.row,
                logprob=pattern.logprob,
                truth=pattern.truth,
            )
    return Sentence()


def _where(stretch: Stretch, noun: Sentence) -> Sentence:
    first, last = stretch.first, stretch.last
    if stretch.axis in ("position", "in block"):
        places = say("at position {:,}", first) if first == last else say("at positions {:,} to {:,}", first, last)
        return places if stretch.axis == "position" else say("{} of every block of {}", places, CACHE_BLOCK)
    end = say("first") if stretch.axis == "from start" else say("last")
    if first == 0:
        tokens = count(last + 1, "scored token") if last else say("scored token")
        return say("in the {} {} of each {}", end, tokens, noun)
    return say("{:,} to {:,} tokens away from the {} scored token of each {}", first, last, end, noun)
