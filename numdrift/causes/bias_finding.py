"""What the test for a bias has found, as a verdict, causes and sentences. It is the same for every kind of output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from numdrift.causes.catalogue import cause
from numdrift.causes.evidence import FITS_TOO, MOST_NAMED, claim, labels, with_the_same_effect
from numdrift.method.bias import MATTERS, BiasTest, Direction, SmallBias
from numdrift.method.edits import Edit
from numdrift.method.slopes import Errors
from numdrift.records.results import HEALTHY, Cause, Verdict
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, size

ROUNDING_STEP = {"bfloat16": 2.0**-8, "float16": 2.0**-11}  # how far rounding can move a number, as a share of it
# What a confirmed cause may leave unexplained: so many floors, and so many times its own size. A fault that is among no
# directions can lie along one of them with about half of the size that it leaves.
MOST_EXCESS = 1.0
MOST_EXCESS_BY_SIZE = 1.4
WORTH_MORE = 1.25  # times the size that matters; a test that sees nearly that much asks for no more tokens
CLOSER = 3.0  # standard errors by which a likeness must be off a half
NONE_NEEDED = say("None, if you can accept a bias of this size. More inputs or float32 may tell whether it is a fault.")


@dataclass(frozen=True)
class Likeness:
    """An engine's error along the way from the model to another checkpoint: 0 at the model, and 1 at that one."""

    name: Sentence
    slope: float
    standard_error: float
    distance: float  # the mean, between the two; NaN if the other gives no values

    @property
    def is_closer(self) -> bool:
        return self.slope - 0.5 > CLOSER * self.standard_error

    @property
    def is_farther(self) -> bool:
        return 0.5 - self.slope > CLOSER * self.standard_error

    @property
    def may_be_held(self) -> bool:
        return not (self.is_farther or np.isnan(self.distance))

    @property
    def sentence(self) -> Sentence:
        if np.isnan(self.distance):
            return say("With the weights of {}, the model gives no finite values.", self.name)
        if self.is_closer:
            return say("Its logprobs are closer to those of {} than to the model's.", self.name)
        if self.is_farther:
            return say("Its logprobs are closer to the model's than to those of {}.", self.name)
        apart = (
            say("they differ by only {} on average", size(self.distance)) if self.distance else say("they act alike")
        )
        return say("The model and {} cannot be told apart on these tokens: {}.", self.name, apart)


@dataclass(frozen=True)
class BiasCheck:
    """`who` is the engine at the start of a sentence. Without a `test`, `skipped` may say why there is none."""

    who: Sentence = field(default_factory=Sentence)
    test: BiasTest | None = None
    skipped: Sentence = field(default_factory=Sentence)
    likenesses: Sequence[Likeness] = ()  # to the checkpoints that the user named
    ran_out_of_time: bool = False  # before those were tried

    @property
    def bias(self) -> SmallBias | None:
        return self.test.bias if self.test else None

    @property
    def edits(self) -> list[Edit]:
        return [own.edit for own in self.bias.causes] if self.bias else []

    @cached_property
    def _as_rounding(self) -> Edit | None:
        """A rounded table that would give the bias, or a number that is off by no more than rounding moves it."""
        if not (self.test and self.bias):
            return None
        step = ROUNDING_STEP[self.test.errors.fit.precision]

        def is_rounding(own: Direction) -> bool:
            return own.edit.cause == "precision" or bool(own.number and abs(own.value / own.number.own - 1) <= step)

        return next((own.edit for own in self.bias.causes if is_rounding(own)), None)

    @cached_property
    def matters(self) -> bool:
        return bool(self.bias and not self._as_rounding and self.bias.slope.size > self._least_fault)

    @cached_property
    def _least_fault(self) -> float:
        """The size in floors from which this bias would matter, with room for all that is uncertain about it."""
        assert self.test and self.bias
        # Rounding moves a logprob's mean by about its variance: through the softmax, and through what is sampled.
        of_second_order = np.pi / 2 * self.test.errors.floor
        slopes = (self.bias.slope, self.test.errors.with_any_share().slope(self.bias.along))
        surely = min(own.size - 2 * own.size_error for own in slopes)
        return MATTERS + of_second_order + self.bias.slope.size - surely

    @property
    def verdict(self) -> Verdict:
        if self.matters and self.edits:
            return "defect"
        return "inconclusive" if self.matters or any(own.is_closer for own in self.likenesses) else "rounding"

    @property
    def _leaves_much(self) -> bool:
        assert self.bias
        return self.bias.excess > min(MOST_EXCESS, MOST_EXCESS_BY_SIZE * self.bias.slope.size)

    @property
    def causes(self) -> list[Cause]:
        if not (self.test and self.bias and self.bias.causes) or (self._leaves_much and not self.matters):
            return []
        (first, *others), slope, errors = self.bias.causes, self.bias.held_out, self.test.errors
        support = say(
            "Both halves of the {noun}s follow its effect, the {inputs} of the second with a slope of {slope:.2f} ±"
            " {error:.2f}, and with this change made to the Hugging Face model the bias is gone.",
            noun=Public(errors.output.noun),
            inputs=self.test.held_out,
            slope=slope.value,
            error=slope.standard_error,
        )
        if first.edit.fields & {"checkpoint", "adapter"}:
            support += say(" Weights very near those would look the same.")
        doubt = Sentence()
        if others:
            rivals = labels([own.edit for own in others])
            doubt = say("But these {}s cannot tell it from {}.", Public(errors.output.noun), rivals)
        elif first.edit.looks_like:
            doubt = say("But in half precision, {}.", first.edit.looks_like)
        elif self.bias.other_bias:
            doubt = say("But a smaller one is left in another direction, so the fault may only resemble it.")
        elif self.test.assumes_coarser:
            doubt = say("But as much error is left as eager attention gives, and the engine may not have that.")
        elif self._leaves_much:
            doubt = say("But more error is left than rounding gives, so the fault may only resemble it.")

        def named(own: Direction, is_proof: bool, *reasons: Sentence) -> Cause:
            detail = paragraph(claim(own.edit, self.who), *reasons, with_the_same_effect(own.edit, own.alike))
            remedy = own.edit.remedy if self.matters else NONE_NEEDED
            return cause(own.edit.cause, "confirmed" if is_proof else "suspected", detail, remedy)

        as_well = [named(own, False, FITS_TOO) for own in others[: MOST_NAMED - 1] if self.matters]
        return [named(first, self.matters and not doubt, support, doubt), *as_well]

    def beside(self, plain: Verdict) -> BiasCheck:
        """Beside errors that fail by their size, neither a faint bias nor the lack of one says anything."""
        if plain in HEALTHY or self.matters or (plain == "inconclusive" and self.causes):
            return self
        return BiasCheck(likenesses=self.likenesses, ran_out_of_time=self.ran_out_of_time)

    @property
    def is_confirmed(self) -> bool:
        return any(own.evidence == "confirmed" for own in self.causes)

    @property
    def sentences(self) -> list[Sentence]:
        if self.test is None:
            return [self.skipped, *(own.sentence for own in self.likenesses)]
        likenesses = [] if self.matters and self.edits else [own.sentence for own in self.likenesses]
        return [self._found(self.test, self.bias) if self.bias else self._reach(self.test), *likenesses]

    def _found(self, test: BiasTest, bias: SmallBias) -> Sentence:
        found = say(
            "Over {sample}, the errors have a bias of {size} on average, {share:.2g} times the rounding error and"
            " {score:,.0f} standard errors from zero.",
            sample=sample_of(test.errors),
            size=size(bias.slope.size * test.errors.floor),
            share=bias.slope.size,
            score=abs(bias.slope.score),
        )
        if self._as_rounding:
            why = say("It may be no fault, since a rounded constant or a kernel that truncates gives as much as")
            return paragraph(found, say("{} {}.", why, labels([self._as_rounding])))
        if not self.matters:
            too_small = say(
                "That is too small to call a fault, which takes {:.2g} times here: it adds about {:.1%} to the error.",
                self._least_fault,
                np.hypot(1, bias.slope.size) - 1,
            )
            return paragraph(found, too_small, say("It fits {}.", labels(self.edits)) if self.causes else Sentence())
        if bias.causes:
            return found
        return paragraph(found, say("No change that was tried removes it, and the fault behind it may be larger."))

    def _reach(self, test: BiasTest) -> Sentence:
        if not np.isfinite(test.visible):
            return say(
                "Its modules were not tested for a bias: these inputs are too long for a backward pass, or it failed."
            )
        seen = say(
            "A bias shows at smaller sizes than other faults, and none was found along any module or number: over"
            " {sample}, one of about {size} would have shown, which is {share:.2g} times the rounding error.",
            sample=sample_of(test.errors),
            size=size(test.visible * test.errors.floor),
            share=test.visible,
        )
        if test.visible < WORTH_MORE * MATTERS:
            return seen
        needed = count(round(float(f"{self._needed_for(MATTERS):.2g}")), test.errors.output.entry_noun)
        return paragraph(
            seen, say("One of {} times would take about {}, and room for them in `bias_tokens`.", MATTERS, needed)
        )

    def _needed_for(self, floors: float) -> float:
        assert self.test
        return len(self.test.errors.entries) * (self.test.visible / floors) ** 2

    @property
    def metrics(self) -> dict[str, Any]:
        names = [name for item in self.edits for name in item.names] + [own.name for own in self.likenesses]
        metrics: dict[str, Any] = {"model_parts": sorted(set(names))} if names else {}
        if not (test := self.test):
            return metrics
        metrics |= {"bias_sample": len(test.errors.entries), "bias_directions": test.directions}
        if not test.bias:
            return metrics | {"smallest_visible_bias": test.visible * test.errors.floor}
        slope = test.bias.slope
        return metrics | {
            "bias": slope.size * test.errors.floor,
            "bias_floors": slope.size,
            "bias_score": abs(slope.score),
        }


NO_CHECK = BiasCheck()


def sample_of(errors: Errors) -> Sentence:
    return count(len(errors.entries), errors.output.entry_noun)
