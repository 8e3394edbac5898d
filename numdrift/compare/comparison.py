"""The one comparison: how an engine's errors become a verdict, its sentences and its metrics.

A kind of output is a subclass. It measures the errors, says what they mean, and may add checks of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

from numdrift.causes.catalogue import cause
from numdrift.compare.measurement import Measurement
from numdrift.compare.pair import Pair
from numdrift.compare.setup import AnyCapture, Setup, setup_of, when_recorded
from numdrift.engines.bench import Bench
from numdrift.engines.keys import QUANTIZED
from numdrift.engines.kinds import with_advice
from numdrift.engines.reference import Reference
from numdrift.engines.spec import EngineSpec, short_names
from numdrift.measure.floor import EMULATED
from numdrift.measure.scale import Scale
from numdrift.measure.verdict import Limits, judge
from numdrift.protocol import devices
from numdrift.records.errors import EngineError
from numdrift.records.results import HEALTHY, Cause, Finding, Verdict, unjudged
from numdrift.records.sentences import Public, Sentence, paragraph, said_by, say
from numdrift.records.wording import count, size

HUGGING_FACE = say("Hugging Face")
Rerun = TypeVar("Rerun")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Measurement):
    """How far an engine's outputs are from the expected ones: the reference's, or in a pair another engine's.

    `verdict` and `finding` give the answer, and `table` has a row for each input. In a pair, a side that differs from
    the reference counts in `verdict`, also if the other does too; `between` is the gap alone.
    """

    reference: Reference
    precision: str  # whose rounding error the floor is
    tolerance: float | None = None  # the user's own bound on the largest error; it replaces the floor
    quantized: bool = False  # by the user's choice
    pair: Pair[Any] | None = None

    noun: ClassVar[str]  # what is compared: "vector", "score" or "logprob"
    how_to_diagnose: ClassVar[Sentence] = Sentence()  # for a kind whose notebook only compares

    # What a kind of output measures

    @property
    def compared(self) -> int:
        """How many vectors, scores or logprobs."""
        raise NotImplementedError

    @property
    def changed(self) -> int:
        """How many of them have other bits."""
        raise NotImplementedError

    @property
    def without_floor(self) -> int:
        """How many of them cannot be judged, since the reference breaks down in that precision."""
        raise NotImplementedError

    @property
    def max_error(self) -> float:
        raise NotImplementedError

    @property
    def typical_floor(self) -> float:
        raise NotImplementedError

    @property
    def smallest_visible_error(self) -> float:
        raise NotImplementedError

    @property
    def ratio(self) -> float:
        """The noise ratio: the error as a multiple of the floor."""
        raise NotImplementedError

    @property
    def calibrated_limits(self) -> Limits:
        """For a floor that the reference has measured."""
        raise NotImplementedError

    @property
    def same_bits(self) -> bool:
        raise NotImplementedError

    @property
    def is_broken(self) -> bool:
        """Whether the outputs are wrong whatever the floor is."""
        return self.has_broken_values

    @property
    def can_pass(self) -> bool:
        return not self.without_floor and (self.scale is None or self.scale.can_pass(self.ratio))

    @property
    def is_excused(self) -> bool:
        """Whether an error above the limits may still be no defect."""
        return self.quantized

    # What it says about that

    @property
    def breakage(self) -> Sentence:
        """How the outputs are broken."""
        raise NotImplementedError

    @property
    def difference(self) -> Sentence:
        """Whether they match, how far off they are, and what that means to their user."""
        raise NotImplementedError

    @property
    def blind_spot(self) -> Sentence:
        """Which faults a pass does not rule out."""
        raise NotImplementedError

    @property
    def remarks(self) -> list[Sentence]:
        """Where the error lies, and what was assumed."""
        return []

    @property
    def how_to_judge_quantized(self) -> Sentence:
        return say("Set `tolerance` to have it judged.")

    # The rest is the same for all kinds

    @property
    def limits(self) -> Limits:
        return self.scale.limits if self.scale else self.calibrated_limits

    @cached_property
    def gap_verdict(self) -> Verdict:
        """On the distance from the expected values alone, whatever other checks show."""
        return judge(
            self.ratio,
            self.limits,
            error=self.max_error,
            tolerance=self.tolerance,
            quantized=self.is_excused,
            broken=self.is_broken,
            same_bits=self.same_bits,
            complete=self.can_pass,
            exact=self.must_be_identical,
        )

    @property
    def in_words(self) -> Sentence:
        """The reason for `gap_verdict`."""
        if self.is_broken:
            return self.breakage
        if self.gap_verdict == "identical":
            return say("All {} have the same bits as {}.", count(self.compared, self.noun), self.theirs)
        return paragraph(self.difference, self._against_the_limit())

    def _against_the_limit(self) -> Sentence:
        is_healthy, total = self.gap_verdict in HEALTHY, count(self.compared, self.noun)
        if self.must_be_identical:
            return say("The same bits were expected, and {:,} of {} differ.", self.changed, total)
        if self.tolerance:
            side = say("within") if is_healthy else say("above")
            return say("The largest error is {} your tolerance of {}.", side, size(self.tolerance))
        if is_healthy:
            return self.blind_spot
        if self.gap_verdict == "defect":
            return Sentence()
        if self.without_floor:
            return say(
                "{:,} of {} could not be judged, since the reference itself breaks down on them in {}. Try another"
                " dtype.",
                self.without_floor,
                total,
                Public(self.precision),
            )
        if self.quantized:
            who = say("One side") if self.pair else self.who
            return say("{} is quantized, so some loss is expected. {}", who, self.how_to_judge_quantized)
        if self.ratio > self.limits.rounding:
            return say("That is more than healthy engines show, but too little to call a defect.")
        return Sentence()

    def _about_dtype(self) -> Sentence:
        """For an engine whose floor had to be chosen by its errors."""
        if self.is_broken or self.same_bits or self.tolerance:
            return Sentence()
        precision = Public(self.precision)
        if self.pair:
            if self.setup.dtype and setup_of(self.pair.against, self.reference).dtype:
                return Sentence()
            return say("One side states no dtype, so the gap was judged as {}.", precision)
        if self.setup.stated in QUANTIZED:
            return say(
                "{} has no rounding error that the reference could measure, so it was judged as {}.",
                Public(self.setup.stated),
                precision,
            )
        return Sentence() if self.setup.dtype else say("No dtype was stated, so it was judged as {}.", precision)

    @property
    def summary(self) -> Sentence:
        if self.is_in_doubt:
            return say("The error is up to {}, and rounding gives {}.", size(self.max_error), size(self.typical_floor))
        recorded = when_recorded(self.capture, self.against)
        return paragraph(self.in_words, *self.remarks, self._about_dtype(), recorded)

    @property
    def metrics(self) -> dict[str, Any]:
        return {
            "noise_ratio": self.ratio,
            "max_error": self.max_error,
            "floor": self.typical_floor,
            "floor_dtype": self.precision,
            "smallest_visible_error": self.smallest_visible_error,
        }

    @property
    def precision_causes(self) -> list[Cause]:
        """For an engine that passes only because it may use TF32."""
        if self.precision not in EMULATED or self.gap_verdict != "rounding":
            return []
        emulated = Public(EMULATED[self.precision])
        detail = say("The error is too large for float32 and fits {}, which this engine may use.", emulated)
        switch = say("turn TF32 off") if self.precision == "tf32" else say("set TRITON_F32_DEFAULT=ieee")
        remedy = say("None is needed unless you rely on full float32; then {}.", switch)
        return [cause("precision", "suspected", detail, remedy)]

    def _answers(self) -> list[Finding]:
        """The finding on the errors, followed by those of the kind's further checks."""
        raise NotImplementedError

    def _findings(self) -> list[Finding]:
        return self.pair.findings(self, self._answers()) if self.pair else self._answers()

    def answer(self, question: str) -> Finding | None:
        """For a generator, such as `logprobs`, `token ids`, `greedy text`, `sampling` or `state`."""
        return next((finding for finding in self.findings if finding.metrics.get("question") == question), None)

    def advised(self, causes: list[Cause]) -> list[Cause]:
        """Each remedy followed by what to set in this engine. The remedy for TF32 says that already."""
        on_tf32 = [found for found in causes if found in self.precision_causes]
        others = [found for found in causes if found not in on_tf32]
        return on_tf32 + with_advice(others, self.setup.software, {**self.spec.options, **self.settings})

    @property
    def setup(self) -> Setup:
        return setup_of(self.capture, self.reference)

    @property
    def who(self) -> Sentence:
        """The engine, at the start of a sentence."""
        return say("The engine")

    # In a pair

    @property
    def against(self) -> AnyCapture | None:
        return self.pair.against if self.pair else None

    @property
    def other(self) -> Sentence:
        """Whom the engine is compared with."""
        return short_names([self.spec, self.pair.against.spec])[1] if self.pair else HUGGING_FACE

    @property
    def theirs(self) -> Sentence:
        """The expected values, in a sentence about the engine's."""
        return say("those of {}", self.other) if self.pair else say("Hugging Face's")

    @property
    def judged(self) -> Sequence[Self]:
        """Each side against the reference."""
        return self.pair.judged if self.pair else ()  # type: ignore[return-value]

    @property
    def side_verdicts(self) -> list[Verdict]:
        return [side.verdict for side in self.judged]

    @property
    def scale(self) -> Scale | None:
        return self.pair.scale if self.pair else None

    @property
    def must_be_identical(self) -> bool:
        return self.pair is not None and self.pair.must_be_identical

    @property
    def by_engine(self) -> Sequence[Measurement]:
        return self.pair.by_engine if self.pair else [self]

    @cached_property
    def between(self) -> Self:
        """Without what the reference says about the sides."""
        if self.pair is None or not self.pair.judged:
            return self
        return replace(self, pair=replace(self.pair, judged=(), diagnoses=None))


def in_float32(bench: Bench, comparison: Comparison, run: Callable[[EngineSpec], Rerun]) -> Rerun | Finding | None:
    """What `run` gives for the engine in float32, since small faults hide in the rounding error of half precision.

    If it cannot run, the `not-run` finding that says why. None where no such run applies.
    """
    spec, setup, facts = comparison.spec, comparison.setup, bench.reference.facts
    if "float32" in (setup.dtype, comparison.precision) or setup.quantized:
        return None
    subject = say("{} / float32", spec.subject)
    hidden = say("faults as large as a change of expert") if facts["has_experts"] else say("small faults")
    loss = say("so {} could hide in the rounding error of {}", hidden, Public(comparison.precision))
    if not spec.is_local:
        why = say("numdrift cannot switch this engine to float32, {}. Run it in float32 too.", loss)
        return Finding(subject, "not-run", why) if facts["has_experts"] and spec.is_live else None
    wider = spec.changed(dtype="float32")
    if not devices.fits(devices.cards(spec.get("env")), bench.local_engine(wider).size, wider.options):
        return Finding(subject, "not-run", say("In float32 the model does not fit into memory, {}.", loss))
    try:
        return run(wider)
    except EngineError as error:
        failure = said_by(error)
    if comparison.tolerance or facts["quantization"]:  # many quantized kernels take half precision only
        return Finding(subject, "not-run", say("The engine could not run in float32, {}: {}", loss, failure))
    why = say("The engine could not run in float32, {}. To pass without that run, set `tolerance`.", loss)
    return unjudged(subject, say("{} Its error: {}", why, failure))
