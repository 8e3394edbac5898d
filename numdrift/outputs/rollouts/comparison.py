"""A finding for each side of saved rollouts, and what the gap between them comes to."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from numdrift.causes.deadline import OutOfTime
from numdrift.causes.generators.case import Case, Suspects
from numdrift.causes.generators.faint import faint_convention
from numdrift.causes.generators.proof import Diagnosis, diagnose
from numdrift.engines.reference import Reference
from numdrift.engines.scoring import Scorer
from numdrift.measure.gap import METRICS
from numdrift.measure.patterns import Bias
from numdrift.measure.verdict import judge
from numdrift.outputs.logprobs import boundaries
from numdrift.outputs.logprobs.findings import differences
from numdrift.outputs.logprobs.patterns import pattern_in_words
from numdrift.outputs.measurement import Measurement
from numdrift.outputs.rollouts import coverage
from numdrift.outputs.rollouts.checkpoints import Likeness, likenesses, suspects_named
from numdrift.outputs.rollouts.expectation import stated_dtype
from numdrift.outputs.rollouts.judging import Judged
from numdrift.outputs.rollouts.saved import Rollouts
from numdrift.outputs.rollouts.side import Side
from numdrift.outputs.setup import about_quantization, about_unknown_dtype
from numdrift.records.results import HEALTHY, Finding, Verdict, unjudged
from numdrift.records.spec import QUANTIZED, EngineSpec
from numdrift.records.wording import count, progress, size

CONVENTIONS = {"processed": "after the temperature and the filters", "raw": "before the temperature"}


@dataclass(frozen=True, eq=False, repr=False)
class RolloutComparison(Measurement):
    """The sampler's and the trainer's logprobs, each against the model in float64.

    `findings` has one for each side, `table` a row for each rollout and side, and `trainer_metrics` the usual figures
    about the gap between them.
    """

    rollouts: Rollouts
    judged: Judged
    by_side: dict[str, Diagnosis] = field(default_factory=dict)  # `Lab.diagnose` adds these
    likenesses: dict[str, list[Likeness] | None] = field(default_factory=dict)  # and these; None if time ran out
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
        return any(side.first_broken is not None for side in self.judged.sides.values())

    @property
    def searches(self) -> dict[str, Diagnosis]:
        return {f"{self.subject} / {name}": search for name, search in self.by_side.items()}

    @property
    def table(self) -> pd.DataFrame:
        parts = [
            side.rows.drop(columns="max_floor").assign(floor=side.floors, side=name, noise_ratio=side.ratios)
            for name, side in self.judged.sides.items()
        ]
        return pd.concat(parts).sort_index(kind="stable")

    @property
    def _gap_of_rounding(self) -> dict[str, float]:
        """Over tokens that the sampler drew, `kl` has the same expectation as `k3_kl`."""
        figures = self.judged.gap_of_rounding.figures
        return figures | {"kl": figures["k3_kl"]}

    @property
    def trainer_metrics(self) -> pd.DataFrame:
        """d is the trainer's logprob minus the sampler's. The reference stands in for a side that the file lacks."""
        table = pd.DataFrame({"measured": self.judged.gap.figures, "rounding alone": self._gap_of_rounding})
        return table.join(pd.DataFrame(METRICS, index=["is", "logged as"]).T).rename_axis("metric")

    def _is_quantized(self, side: Side) -> bool:
        stated = stated_dtype(self.rollouts, side.name) in QUANTIZED
        return (stated or bool(self.reference.facts["quantization"])) and not self.reference.follows_quantization

    def verdict_of(self, side: Side) -> Verdict:
        """A confirmed fault is a defect however small its error is."""
        if (search := self.by_side.get(side.name)) and search.confirmed and not self._is_quantized(side):
            return "defect"
        is_suspect = bool(search and search.causes)
        worst, tolerance = side.rows["max_error"].max(), self.spec.get("tolerance")
        return judge(
            side.ratio,
            side.limits,
            error=worst,
            tolerance=tolerance,
            quantized=self._is_quantized(side),
            broken=side.first_broken is not None,
            complete=not (is_suspect or any(own.is_closer for own in self.likenesses.get(side.name) or [])),
        )

    @property
    def wrong_sides(self) -> list[str]:
        return [name for name, side in self.judged.sides.items() if self.verdict_of(side) not in HEALTHY]

    def diagnosed(self, checkpoints: Sequence[str] = ()) -> RolloutComparison:
        """`checkpoints` are older checkpoints or adapters that a side may still have held."""
        suspects, searches = suspects_named(checkpoints, self.reference), {}
        alike: dict[str, list[Likeness] | None] = {}
        # A healthy side takes little of the time, so it comes first.
        for name, side in sorted(self.judged.sides.items(), key=lambda item: item[1].ratio):
            if not side.ratio > 0:
                continue
            case, search, alike[name] = self._case(side, suspects), None, None
            with contextlib.suppress(OutOfTime):
                alike[name] = likenesses(case)
            if not (self.verdict_of(side) in HEALTHY and self.spec.get("tolerance")):
                search = self._search(side, case)
            if search:
                searches[name] = search
        return replace(self, by_side=searches, likenesses=alike)

    def _search(self, side: Side, case: Case) -> Diagnosis | None:
        """What was stated, or named, is looked for under the floor too."""
        is_off, is_biased = side.ratio > side.limits.rounding, isinstance(side.pattern, Bias)
        is_stated = self.rollouts.contents.has_temperature or case.filters != (0, 1, 0) or case.suspects != Suspects()
        if is_off:
            progress(f"{self.subject} / {side.name}: trying changes to the model and to its logprobs")
        # A filter is the usual cause of a bias, and quick to try.
        faint = faint_convention(case, with_guesses=True) if is_biased else None
        if faint and any(item.slot.startswith("filters") for item in faint.hypothesis):
            return faint
        search = diagnose(case) if is_off else None
        if search and search.confirmed:
            return search
        if is_stated and not is_biased:
            faint = faint_convention(case)
        return faint if faint and (faint.causes or not search) else search

    def _case(self, side: Side, suspects: Suspects) -> Case:
        (sequences, tokens), expected = side.worst_rollouts, side.expected
        return Case(
            Scorer(
                self.reference,
                sequences,
                self.reference.device_for(None),
                independent_tokens=self.rollouts.contents.independent_tokens,
            ),
            tokens[["row", "position", "token", "logprob", "saving"]],
            expected.recipe,
            (expected.precision,) if expected.weights else expected.precisions,
            suspects,
            filters=self.rollouts.sampling.filters,
            who=f"The {side.name}",
            noun="rollout",
        )

    def _findings(self) -> list[Finding]:
        findings = [*map(self._finding, self.judged.sides.values()), *coverage.not_judged(self.rollouts)]
        if None in self.likenesses.values():
            why = "Time ran out before the named checkpoints were tried. Raise `search_minutes`."
            findings.append(unjudged(f"{self.subject} / other checkpoints", why))
        return findings

    def _finding(self, side: Side) -> Finding:
        verdict, search, rows = self.verdict_of(side), self.by_side.get(side.name), side.rows
        mean, floor, wrong = side.mean("error"), side.mean("floor"), side.ratios > side.limits.rounding
        metrics: dict[str, Any] = {
            "side": side.name,
            "noise_ratio": side.ratio,
            "mean_error": mean,
            "max_error": rows["max_error"].max(),
            "floor": floor,
            "floor_dtype": side.precision,
            "smallest_visible_error": side.limits.rounding * floor,
            "logprob_mode": side.expected.logprob_mode,
            "logprobs": int(rows["logprobs"].sum()) + side.not_finite,
            "rollouts": len(rows),
            "rollouts_above_floor": int(wrong.sum()),
            "worst_row": side.worst_row,
            "not_reached": boundaries.beyond(self.rollouts.contents.longest - 1, self.reference, {}),
            "gap": self.judged.gap.figures,
            "gap_of_rounding": self._gap_of_rounding,
            **(search.metrics if search else {}),
        }
        named = self.likenesses.get(side.name) or []
        if named:
            metrics["model_parts"] = [*metrics.get("model_parts", []), *(own.name for own in named)]
        sentences = [self._size(side, verdict, metrics), *self._remarks(side, verdict, metrics)]
        sentences += search.sentences() if search else []
        if not (search and search.causes):
            sentences += [own.sentence for own in named]
        if verdict not in HEALTHY and not (search and (search.causes or search.stopped)):
            sentences.append(self._next_step(side, bool(named)))
        causes = search.causes if search else []
        return Finding(f"{self.subject} / {side.name}", verdict, " ".join(sentences), None, metrics, causes)

    def _next_step(self, side: Side, has_checkpoints: bool) -> str:
        if side.not_finite:
            return "Next, check that rollout for a mask that is missing, and for an overflow."
        if len(self.wrong_sides) > 1:
            return "Next, check that `model`, `adapter` and `temperature` are those of this very step."
        if side.name == "trainer":
            return (
                "Next, check that `model` is the checkpoint of this very step, and score a few rollouts one at a time,"
                " without packing or padding."
            )
        if has_checkpoints:
            return "Next, run `logprob_parity` with the sampler's engine, which can find the layer."
        return (
            "Next, if the sampler may hold older weights, name those in `try_checkpoints`. Otherwise run"
            " `logprob_parity` with its engine, which can find the layer."
        )

    def _size(self, side: Side, verdict: Verdict, metrics: dict[str, Any]) -> str:
        of_all = f"of the {side.name}'s {count(metrics['logprobs'], 'logprob')}"
        first = f"The first broken value is in rollout {side.first_broken}, counted from 0."
        if side.not_finite:
            return f"{side.not_finite:,} {of_all} are missing, NaN or infinite. {first}"
        if side.impossible:
            return f"{side.impossible:,} {of_all} are above 0, which no probability gives. {first}"
        figures = (metrics[name] for name in ("mean_error", "max_error", "floor"))
        measured = differences(verdict, "Hugging Face", *figures, side.precision)  # type: ignore[call-arg]
        sentences = [f"The {side.name}'s l{measured[1:]}"]
        if side.pattern and verdict not in HEALTHY:
            sentences += pattern_in_words(side.pattern, "rollout")
        return " ".join(sentences)

    def _remarks(self, side: Side, verdict: Verdict, metrics: dict[str, Any]) -> list[str]:
        remarks, rollouts = about_quantization(self.reference), count(metrics["rollouts"], "rollout")
        if tolerance := self.spec.get("tolerance"):
            remarks.append(
                f"That is {'within' if verdict in HEALTHY else 'above'} your tolerance of {size(tolerance)}."
            )
        elif verdict in HEALTHY:
            visible = size(metrics["smallest_visible_error"])
            in_one = size(2 * side.limits.rounding * min(side.rows["max_floor"].max(), side.patterns.odds_floor))
            unless = " unless it had one sign" if isinstance(side.patterns.bias, Bias) else ""
            remarks.append(
                f"That covers {rollouts}. A mean error smaller than {visible} would not show{unless}, nor would one"
                f" rare token that is off by less than {in_one}."
            )
        elif self._is_quantized(side):
            remarks.append("It is quantized, so some loss is expected. Set `tolerance` to have it judged.")
        elif verdict == "inconclusive" and side.ratio > side.limits.rounding:
            remarks.append("That is more than healthy engines show, but too little to call a defect.")
        if verdict not in HEALTHY and metrics["rollouts_above_floor"] and not side.pattern:
            remarks.append(f"It shows in {metrics['rollouts_above_floor']:,} of {rollouts}.")
        if verdict not in HEALTHY and len(self.judged.sides) > len(self.wrong_sides):
            remarks.append(f"The {'trainer' if side.name == 'sampler' else 'sampler'} is right.")
        remarks += self._assumptions(side, verdict)
        if verdict in HEALTHY and metrics["not_reached"]:
            remarks.append(boundaries.in_words(metrics["not_reached"], "rollout"))
        return remarks

    def _assumptions(self, side: Side, verdict: Verdict) -> list[str]:
        expected, remarks = side.expected, []
        if expected.logprob_mode in CONVENTIONS:
            remarks.append(f"They were judged as logprobs {CONVENTIONS[expected.logprob_mode]}.")
        if expected.weights:
            whose = "linear layers' weights" if "/" in expected.weights else "weights"
            remarks.append(f"The reference had its {whose} rounded to {side.precision}, so that loss is not counted.")
        if len(expected.precisions) > 1:
            remarks.append(about_unknown_dtype(stated_dtype(self.rollouts, side.name), side.precision))
        elif verdict not in HEALTHY and expected.fits_in not in ("", side.precision):
            key = "trainer_dtype" if side.name == "trainer" else "dtype"
            remarks.append(
                f"Rounding in {expected.fits_in} would explain most of the errors. If the {side.name} computes in"
                f" that, state `{key}={expected.fits_in}`."
            )
        return remarks

    @property
    def gap_is_rounding(self) -> bool:
        limit = min(side.limits.rounding for side in self.judged.sides.values())
        return self.judged.gap.figures["mean_abs_diff"] <= limit * self._gap_of_rounding["mean_abs_diff"]

    @property
    def outcome(self) -> str:
        """Which side is off, in a few words."""
        wrong = self.wrong_sides
        if not wrong:
            return self._without_a_fault
        if len(wrong) == 1:
            doubt = self.verdict_of(self.judged.sides[wrong[0]]) == "inconclusive"
            return f"The {wrong[0]} {'may be' if doubt else 'is'} off"
        agree = " with each other, but not" if self.gap_is_rounding else " neither with each other nor"
        return f"Sampler and trainer agree{agree} with the model in float64"

    @property
    def _without_a_fault(self) -> str:
        sides, contents = list(self.judged.sides), self.rollouts.contents
        if len(sides) == 1:
            return f"The {sides[0]} is within rounding error"
        if contents.with_both < contents.count:
            both = f"{contents.with_both:,} of {count(contents.count, 'rollout')}"
            return f"Each side is within rounding error, but only {both} have both"
        if contents.has_equal_sides:
            return "Sampler and trainer have the same bits, and are within rounding error"
        return "The gap between sampler and trainer is rounding"

    @property
    def gap_in_words(self) -> str:
        if not self.judged.gap.tokens:
            return self.outcome
        pair = "They differ" if len(self.judged.sides) > 1 else "It differs from the model in float64"
        gap, rounding = (size(figures["mean_abs_diff"]) for figures in (self.judged.gap.figures, self._gap_of_rounding))
        pair = "Sampler and trainer differ" if pair == "They differ" and len(self.wrong_sides) == 1 else pair
        return f"{self.outcome}. {pair} by {gap} in logprob on average, and rounding alone would give about {rounding}"

    @property
    def notes(self) -> list[str]:
        return [f"{self.subject}: {self.gap_in_words}.", *coverage.notes_on(self.rollouts)]

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self.rollouts.contents.has_equal_sides and len(self.judged.sides) > 1:
            warnings.append(
                f"{self.subject}: the two sides have the same bits. Unless they run the same kernels, one is a copy of"
                " the other."
            )
        for name, own in self.likenesses.items():
            if name not in self.wrong_sides and not all(each.is_farther for each in own or []):
                warnings.append(
                    f"{self.subject}: the {name} may still hold the weights of a checkpoint that you named. These"
                    " tokens cannot tell it from the model; longer rollouts may."
                )
        return warnings
