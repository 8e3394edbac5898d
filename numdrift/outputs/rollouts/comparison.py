"""A finding for each side of saved rollouts, and what the gap between them comes to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from numdrift.causes.generators.case import Case, Suspects
from numdrift.causes.generators.faint import faint_convention
from numdrift.causes.generators.proof import Diagnosis, diagnose
from numdrift.engines.reference import Reference
from numdrift.engines.scoring import Scorer
from numdrift.inputs.adapter import find_adapter, with_adapter
from numdrift.inputs.model import read_model
from numdrift.measure.gap import METRICS
from numdrift.measure.verdict import judge
from numdrift.outputs.logprobs import boundaries
from numdrift.outputs.logprobs.findings import differences
from numdrift.outputs.measurement import Measurement
from numdrift.outputs.rollouts.judging import Judged
from numdrift.outputs.rollouts.saved import Rollouts
from numdrift.outputs.rollouts.side import Side
from numdrift.outputs.setup import about_quantization
from numdrift.records.results import HEALTHY, Finding, Verdict
from numdrift.records.spec import QUANTIZED, EngineSpec
from numdrift.records.wording import count, listing, progress, size

NEXT_STEPS = {
    "sampler": "Next, if the sampler may hold older weights, name those in `try_checkpoints`. Otherwise run"
    " `logprob_parity` with its engine, which can find the layer.",
    "trainer": "Next, check that `model` is the checkpoint of this very step, and score a few rollouts one at a time,"
    " without packing or padding.",
    "both": "Next, check that `model`, `adapter` and `temperature` are those of this very step.",
}


@dataclass(frozen=True, eq=False, repr=False)
class RolloutComparison(Measurement):
    """The sampler's and the trainer's logprobs, each against the model in float64.

    `findings` has one for each side, `table` a row for each rollout and side, and `trainer_metrics` the usual figures
    about the gap between them.
    """

    rollouts: Rollouts
    judged: Judged
    by_side: dict[str, Diagnosis] = field(default_factory=dict)  # `Lab.diagnose` adds these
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
    def searches(self) -> dict[str, Diagnosis]:
        return {f"{self.subject} / {name}": search for name, search in self.by_side.items()}

    @property
    def table(self) -> pd.DataFrame:
        parts = [
            side.rows.drop(columns="max_floor").assign(side=name, noise_ratio=side.ratios)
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
        stated = self.spec.get("trainer_dtype" if side.name == "trainer" else "dtype") in QUANTIZED
        return (stated or bool(self.reference.facts["quantization"])) and not self.reference.follows_quantization

    def verdict_of(self, side: Side) -> Verdict:
        """A confirmed fault is a defect however small its error is."""
        if (search := self.by_side.get(side.name)) and search.confirmed and not self._is_quantized(side):
            return "defect"
        worst, tolerance = side.rows["max_error"].max(), self.spec.get("tolerance")
        return judge(
            side.ratio,
            side.limits,
            error=worst,
            tolerance=tolerance,
            quantized=self._is_quantized(side),
            broken=side.broken > 0,
        )

    @property
    def wrong_sides(self) -> list[str]:
        return [name for name, side in self.judged.sides.items() if self.verdict_of(side) not in HEALTHY]

    def diagnosed(self, checkpoints: Sequence[str] = ()) -> RolloutComparison:
        """`checkpoints` are older checkpoints or adapters that a side may still have held."""
        suspects, searches = self._suspects(checkpoints), {}
        for name, side in self.judged.sides.items():
            verdict, search = self.verdict_of(side), None
            if not side.ratio > 0 or (verdict in HEALTHY and self.spec.get("tolerance")):
                continue
            case = self._case(side, suspects)
            if side.ratio > side.limits.rounding:
                progress(f"{self.subject} / {name}: trying changes to the model and to its logprobs")
                search = diagnose(case)
            is_stated = self.rollouts.has_temperature or case.filters != (0, 1)
            if is_stated and not (search and search.confirmed):
                search = faint_convention(case) or search
            if search:
                searches[name] = search
        return replace(self, by_side=searches)

    def _case(self, side: Side, suspects: Suspects) -> Case:
        (sequences, tokens), sampling = side.worst_rollouts, self.rollouts.sampling
        return Case(
            Scorer(self.reference, sequences, self.reference.device_for(None)),
            tokens[["row", "position", "token", "logprob", "saving"]],
            self.judged.recipe,
            side.precisions,
            suspects,
            filters=(max(sampling.top_k, 0), sampling.top_p),
            who=f"The {side.name}",
            noun="rollout",
        )

    def _suspects(self, names: Sequence[str]) -> Suspects:
        model = self.reference.model
        adapters = [name for name in names if find_adapter(name)]
        others = [read_model(name, "", model.source.trust_remote_code).source for name in names if name not in adapters]
        return Suspects(
            checkpoints=tuple((source.name, "") for source in others),
            adapters=tuple(with_adapter(model, name).source.adapter for name in adapters),
        )

    def _findings(self) -> list[Finding]:
        return [self._finding(side) for side in self.judged.sides.values()]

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
            "logprobs": int(rows["logprobs"].sum()) + side.broken,
            "rollouts": len(rows),
            "rollouts_above_floor": int(wrong.sum()),
            "worst_row": int(side.ratios.idxmax()) if len(rows) else None,
            "not_reached": boundaries.beyond(self.rollouts.longest - 1, self.reference, {}),
            "gap": self.judged.gap.figures,
            "gap_of_rounding": self._gap_of_rounding,
            **(search.metrics if search else {}),
        }
        sentences = [self._size(side, verdict, metrics), *self._remarks(side, verdict, metrics)]
        sentences += search.sentences() if search else []
        if verdict not in HEALTHY and not (search and search.confirmed):
            sentences.append(NEXT_STEPS["both" if len(self.wrong_sides) > 1 else side.name])
        causes = search.causes if search else []
        return Finding(f"{self.subject} / {side.name}", verdict, " ".join(sentences), None, metrics, causes)

    def _size(self, side: Side, verdict: Verdict, metrics: dict[str, Any]) -> str:
        if side.broken:
            return (
                f"{side.broken:,} of the {side.name}'s {count(metrics['logprobs'], 'logprob')} are missing, NaN or"
                " infinite."
            )
        figures = (metrics[name] for name in ("mean_error", "max_error", "floor"))
        measured = differences(verdict, "Hugging Face", *figures, side.precision)  # type: ignore[call-arg]
        return f"The {side.name}'s l{measured[1:]}"

    def _remarks(self, side: Side, verdict: Verdict, metrics: dict[str, Any]) -> list[str]:
        remarks, rollouts = about_quantization(self.reference), count(metrics["rollouts"], "rollout")
        if tolerance := self.spec.get("tolerance"):
            remarks.append(
                f"That is {'within' if verdict in HEALTHY else 'above'} your tolerance of {size(tolerance)}."
            )
        elif verdict in HEALTHY:
            visible = size(metrics["smallest_visible_error"])
            remarks.append(f"That covers {rollouts}. A mean error smaller than {visible} would not show.")
        elif self._is_quantized(side):
            remarks.append("It is quantized, so some loss is expected. Set `tolerance` to have it judged.")
        elif verdict == "inconclusive":
            remarks.append("That is more than healthy engines show, but too little to call a defect.")
        if verdict not in HEALTHY and metrics["rollouts_above_floor"]:
            remarks.append(f"It shows in {metrics['rollouts_above_floor']:,} of {rollouts}.")
        if verdict not in HEALTHY and len(self.judged.sides) > len(self.wrong_sides):
            remarks.append(f"The {'trainer' if side.name == 'sampler' else 'sampler'} is right.")
        if len(side.precisions) > 1:
            remarks.append(f"No dtype was stated, so it was judged as {side.precision}.")
        if verdict in HEALTHY and metrics["not_reached"]:
            remarks.append(boundaries.in_words(metrics["not_reached"], "rollout"))
        return remarks

    @property
    def gap_is_rounding(self) -> bool:
        limit = min(side.limits.rounding for side in self.judged.sides.values())
        return self.judged.gap.figures["mean_abs_diff"] <= limit * self._gap_of_rounding["mean_abs_diff"]

    @property
    def outcome(self) -> str:
        """Which side is off, in a few words."""
        sides, wrong = list(self.judged.sides), self.wrong_sides
        if not wrong:
            return (
                "The gap between sampler and trainer is rounding"
                if sides[1:]
                else f"The {sides[0]} is within rounding error"
            )
        if len(wrong) == 1:
            doubt = self.verdict_of(self.judged.sides[wrong[0]]) == "inconclusive"
            return f"The {wrong[0]} {'may be' if doubt else 'is'} off"
        agree = " with each other, but not" if self.gap_is_rounding else " neither with each other nor"
        return f"Sampler and trainer agree{agree} with the model in float64"

    @property
    def gap_in_words(self) -> str:
        pair = "They differ" if len(self.judged.sides) > 1 else "It differs from the model in float64"
        gap, rounding = (size(figures["mean_abs_diff"]) for figures in (self.judged.gap.figures, self._gap_of_rounding))
        pair = "Sampler and trainer differ" if pair == "They differ" and len(self.wrong_sides) == 1 else pair
        return f"{self.outcome}. {pair} by {gap} in logprob on average, and rounding alone would give about {rounding}"

    @property
    def notes(self) -> list[str]:
        notes = [f"{self.subject}: {self.gap_in_words}."]
        if missing := [name for name in ("sampler", "trainer") if name not in self.judged.sides]:
            notes.append(f"The file holds no logprobs of the {listing(missing)}, so that side was not judged.")
        if self.rollouts.unpadded:
            notes.append(f"Padding tokens were taken off the start of {count(self.rollouts.unpadded, 'prompt')}.")
        return notes
