"""Saved rollouts are two sides and their pair: a finding for each side, and what the gap between them comes to."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from numdrift.causes.explanation import Explanation
from numdrift.compare.bias_sample import Budget
from numdrift.compare.measurement import Inquiry, Measurement
from numdrift.compare.rollouts.batches import batches, bias_sample, by_side, first_batch, sequences_of, telling_part
from numdrift.compare.rollouts.expectation import Expectation, expectations
from numdrift.compare.rollouts.floors import FloorSample
from numdrift.compare.rollouts.saved import Rollouts, not_judged, notes_on
from numdrift.compare.rollouts.side import RolloutSide
from numdrift.compare.rollouts.sums import GapSums, SideSums
from numdrift.engines.logprob_replay import limits_for
from numdrift.engines.reference import Reference
from numdrift.engines.sharing import sharing
from numdrift.engines.spec import EngineSpec
from numdrift.inputs.model import find_adapter, read_model, with_adapter
from numdrift.inputs.rollouts.rollout import Rollout
from numdrift.measure.logprobs import GAP_METRICS
from numdrift.method.case import Suspects
from numdrift.records.errors import InputError
from numdrift.records.progress import Pace, progress
from numdrift.records.public_names import marked_setting
from numdrift.records.results import HEALTHY, Finding, unjudged
from numdrift.records.sentences import OutsideText, Public, Sentence, paragraph, say
from numdrift.records.wording import count, listing, size, times


@dataclass(frozen=True, eq=False, repr=False)
class RolloutComparison(Measurement):
    """The sampler's and the trainer's logprobs, each against the reference.

    `findings` has one for each side, `table` a row for each rollout and side, and `trainer_metrics` the usual figures
    about the gap between them.
    """

    rollouts: Rollouts
    sides: dict[str, RolloutSide]
    gap: GapSums
    capture = None  # the file itself is the record

    @property
    def reference(self) -> Reference:  # type: ignore[override]
        return self.rollouts.reference

    @property
    def spec(self) -> EngineSpec:
        return self.rollouts.spec

    @property
    def origin(self) -> dict[str, Any]:
        return {"kind": "rollouts"}

    @property
    def environment(self) -> dict[str, Any]:
        return {}

    @property
    def settings(self) -> dict[str, Any]:
        return self.rollouts.sampling.model_dump(exclude={"seed"})

    @property
    def has_broken_values(self) -> bool:
        return any(side.has_broken_values for side in self.sides.values())

    @property
    def searches(self) -> dict[Sentence, Explanation]:
        return {side.subject: side.search for side in self.sides.values() if side.search}

    @property
    def table(self) -> pd.DataFrame:
        return pd.concat([side.table for side in self.sides.values()]).sort_index(kind="stable")

    @property
    def trainer_metrics(self) -> pd.DataFrame:
        """d is the trainer's logprob minus the sampler's. The reference stands in for a side that the file lacks."""
        table = pd.DataFrame({"measured": self.gap.measured.figures, "rounding alone": self.gap.figures_of_rounding})
        return table.join(pd.DataFrame(GAP_METRICS, index=["is", "logged as"]).T).rename_axis("metric")

    @property
    def wrong_sides(self) -> list[str]:
        return [role for role, side in self.sides.items() if side.verdict not in HEALTHY]

    def diagnosed(self, inquiry: Inquiry) -> RolloutComparison:
        suspects, sides = suspects_named(inquiry.checkpoints, self.reference), dict(self.sides)
        sample = functools.cache(lambda: bias_sample(self.rollouts, Budget.of(self.reference, inquiry.bias_tokens)))
        # A healthy side takes little of the time, so it comes first.
        for side in sorted(self.sides.values(), key=lambda side: side.ratio):
            is_the_model = self.rollouts.is_live and side.role == "trainer"
            sides[side.role] = side.searched(Suspects() if is_the_model else suspects, sample)
        return replace(self, sides=sides)

    def _findings(self) -> list[Finding]:
        findings = [self._beside_the_other(side) for side in self.sides.values()] + not_judged(self.rollouts)
        if any(side.bias.ran_out_of_time for side in self.sides.values()):
            why = say("Time ran out before the named checkpoints were tried. Raise `search_minutes`.")
            findings.append(unjudged(say("{} / other checkpoints", self.subject), why))
        return findings

    def _beside_the_other(self, side: RolloutSide) -> Finding:
        sentences = [side.finding.summary]
        if side.verdict not in HEALTHY:
            sentences += [say("{} is right.", other.who) for other in self.sides.values() if other.verdict in HEALTHY]
            if not (side.causes or (side.search and side.search.stopped)):
                sentences.append(self._next_step(side))
        gap = {"gap": self.gap.measured.figures, "gap_of_rounding": self.gap.figures_of_rounding}
        return replace(side.finding, summary=paragraph(*sentences), metrics=side.finding.metrics | gap)

    def _next_step(self, side: RolloutSide) -> Sentence:
        if side.not_finite:
            return say("Next, check that rollout for a mask that is missing, and for an overflow.")
        if padded := self.rollouts.contents.ends_in_padding:
            return say(
                "Next, add a `mask` that leaves out padding: {:,} of the rollouts end in padding tokens.", int(padded)
            )
        if self.rollouts.is_live and len(self.wrong_sides) > 1:
            return say("Next, check that no update came between sampling and this check, and the `temperature`.")
        if self.rollouts.is_live and side.role == "trainer":
            return say("Next, score a few rollouts one at a time, without packing, padding or dropout.")
        if self.rollouts.is_live:
            return say(
                "Next, check that every update reaches the sampler. If so, run `logprob_parity` with its engine, which"
                " can find the layer."
            )
        if len(self.wrong_sides) > 1:
            return say("Next, check that `model`, `adapter` and `temperature` are those of this very step.")
        if side.role == "trainer":
            return say(
                "Next, check that `model` is the checkpoint of this very step, and score a few rollouts one at a time,"
                " without packing or padding."
            )
        if side.bias.likenesses:
            return say("Next, run `logprob_parity` with the sampler's engine, which can find the layer.")
        return say(
            "Next, if the sampler may hold older weights, name those in `try_checkpoints`. Otherwise run"
            " `logprob_parity` with its engine, which can find the layer."
        )

    @property
    def _mean_gaps(self) -> tuple[float, float]:
        """As measured, and of rounding alone."""
        return self.gap.measured.figures["mean_abs_diff"], self.gap.figures_of_rounding["mean_abs_diff"]

    @property
    def gap_is_rounding(self) -> bool:
        measured, of_rounding = self._mean_gaps
        return measured <= of_rounding * min(side.limits.rounding for side in self.sides.values())

    @property
    def outcome(self) -> Sentence:
        """Which side is off, in a few words."""
        wrong = [self.sides[role] for role in self.wrong_sides]
        if not wrong:
            return self._without_a_fault
        if len(wrong) == 1 and wrong[0].verdict == "inconclusive":
            return say("{} may be off", wrong[0].who)
        if len(wrong) == 1:
            return say("{} is off", wrong[0].who)
        if self.gap_is_rounding:
            return say("Sampler and trainer agree with each other, but not with the reference")
        return say("Sampler and trainer agree neither with each other nor with the reference")

    @property
    def _without_a_fault(self) -> Sentence:
        contents = self.rollouts.contents
        if len(self.sides) == 1:
            return say("The {} is within rounding error", Public(*self.sides))
        if contents.with_both < contents.count:
            rollouts = count(contents.count, "rollout")
            return say(
                "Each side is within rounding error, but only {:,} of {} have both", contents.with_both, rollouts
            )
        if contents.has_equal_sides:
            return say("Sampler and trainer have the same bits, and are within rounding error")
        return say("The gap between sampler and trainer is rounding")

    @property
    def gap_in_words(self) -> Sentence:
        if not self.gap.measured.tokens:
            return self.outcome
        if len(self.sides) == 1:
            differ = say("It differs from the reference")
        else:
            differ = say("Sampler and trainer differ") if len(self.wrong_sides) == 1 else say("They differ")
        measured, of_rounding = map(size, self._mean_gaps)
        is_small = self.gap_is_rounding and any(side.bias.matters for side in self.sides.values())
        return say(
            "{}{}. {} by {} in logprob on average, and rounding alone would give about {}",
            self.outcome,
            say(" by a bias, which is smaller than rounding error but does not average out")
            if is_small and len(self.wrong_sides) == 1
            else Sentence(),
            differ,
            measured,
            of_rounding,
        )

    @property
    def notes(self) -> list[Sentence]:
        return [say("{}: {}.", self.name, self.gap_in_words), *notes_on(self.rollouts)]

    @property
    def warnings(self) -> list[Sentence]:
        warnings = []
        if self.rollouts.contents.has_equal_sides and len(self.sides) > 1:
            warnings.append(
                say(
                    "{}: the two sides have the same bits. Unless they run the same kernels, one is a copy of the"
                    " other.",
                    self.name,
                )
            )
        for role, side in self.sides.items():
            alike = [own.name for own in side.bias.likenesses if own.may_be_held]
            if side.verdict in HEALTHY and alike:
                warnings.append(
                    say(
                        "{}: the {} may still hold the weights of {}. These tokens cannot tell those from the model's.",
                        self.name,
                        Public(role),
                        listing(alike),
                    )
                )
        return warnings


def suspects_named(names: Sequence[str], reference: Reference) -> Suspects:
    """Older checkpoints or adapters that a side may still have held. Refuses one that the model could not hold."""
    model = reference.model
    adapters = [name for name in names if find_adapter(name)]
    others = [read_model(name, "", model.source.trust_remote_code) for name in names if name not in adapters]
    checkpoints = tuple(other.checkpoint for other in others)
    for checkpoint in checkpoints:
        found = reference.call("differing_tensors", checkpoint=checkpoint).body
        if found["names"] is None:
            name = marked_setting("model", checkpoint[0])
            raise InputError(say("{} cannot be tried: {}", name, OutsideText(found["reason"])))
    folders = tuple(with_adapter(model, name).source.adapter for name in adapters)
    return Suspects(checkpoints=checkpoints, adapters=folders)


def compare_rollouts(rollouts: Rollouts, logprob_mode: str, ray: str = "") -> RolloutComparison:
    """Scores every rollout with the reference: first a spread of them, and then the others a batch at a time."""
    progress(f"reference: scoring {count(rollouts.tokens, 'token')} of {count(rollouts.count, 'rollout')}")
    first, outline = first_batch(rollouts), rollouts.contents.outline
    total, pace = int(outline["tokens"].sum()), Pace()
    parts = by_side(rollouts, first, keeps_states=True)
    expected = expectations(rollouts, {role: telling_part(part) for role, part in parts.items()}, logprob_mode)
    has_filters = any(own.logprob_mode == "processed" for own in expected.values())
    sums = {role: SideSums(limits_for(rollouts.reference, own.precision)) for role, own in expected.items()}
    gap, measured = GapSums(), {role: expected[role].judged(part) for role, part in parts.items()}
    floors = {role: FloorSample(table, parts[role]) for role, table in measured.items()}

    def judged(batch: list[Rollout], reference: Reference) -> tuple[list[Rollout], dict[str, pd.DataFrame]]:
        parts = by_side(rollouts, batch, has_filters or len(expected) > 1, reference)
        return batch, {role: floors[role].judged(expected[role], part) for role, part in parts.items()}

    def add(batch: list[Rollout], tables: dict[str, pd.DataFrame]) -> int:
        for role, table in tables.items():
            sums[role].add(table, sequences_of(batch))
        if len(tables) == len(rollouts.sides):
            gap.add(tables)
        return sum(len(own.ids) for own in batch)

    def sides(own_sums: dict[str, SideSums]) -> dict[str, RolloutSide]:
        return {role: _side(rollouts, role, expected[role], own_sums[role]) for role in rollouts.sides}

    if (done := add(first, measured)) < total:
        progress(_first_answer(sides(copy.deepcopy(sums)), len(first), rollouts.count))
        pace.advance(done, total, "tokens")
        with sharing(rollouts.reference, math.ceil((total - done) / rollouts.reference.tokens_at_once), ray) as share:
            for batch, tables in share(judged, batches(rollouts, without={own.row for own in first})):
                done += add(batch, tables)
                pace.advance(done, total, "tokens")
    return RolloutComparison(rollouts, sides(sums), gap)


def _side(rollouts: Rollouts, role: str, expected: Expectation, sums: SideSums) -> RolloutSide:
    return RolloutSide(
        reference=rollouts.reference,
        role=role,
        expected=expected,
        sums=sums,
        precision=expected.precision,
        tolerance=rollouts.spec.get("tolerance"),
        quantized=rollouts.setup_of(role).quantized,
    )


def _first_answer(sides: dict[str, RolloutSide], judged: int, total: int) -> str:
    verdicts = "; ".join(f"{role}: {side.verdict}, {times(side.ratio)} the floor" for role, side in sides.items())
    return f"first answer, from {judged:,} of the {total:,} rollouts: {verdicts}. Going on with the others."
