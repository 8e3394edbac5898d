"""Which stage creates the error? Everything here is computed from the trace in a capture."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.causes.catalogue import cause
from numdrift.measure.errors import FLOAT16_MAX
from numdrift.measure.stages import StageErrors, first_out_of_bounds, stage_limits
from numdrift.measure.verdict import Limits, judge, largest
from numdrift.outputs.embeddings.comparison import Analysis, Comparison
from numdrift.outputs.setup import rounding_in, when_recorded
from numdrift.protocol.channel import Message
from numdrift.records.results import HEALTHY, Cause, Finding, Verdict
from numdrift.records.wording import count, listing, size

KIND = "layer_trace"


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Analysis):
    """Each stage's error for a few texts.

    A stage's own error is its output against the float64 stage, fed with the engine's own input. `table` has a row for
    each stage, `stages` the errors by token, and `finding.where` the first stage that is wrong.
    """

    comparison: Comparison

    @property
    def _recorded(self) -> Message:
        assert self.capture.inside
        return self.capture.inside

    @property
    def rows(self) -> list[int]:
        """The texts that were followed."""
        return self._recorded.body["rows"]

    @property
    def decoded(self) -> dict[int, list[int]]:
        """By followed row, the tokens that a generator fed back in its decode steps."""
        return dict(zip(self.rows, self._recorded.body.get("decoded") or [[]] * len(self.rows)))

    def tokens_of(self, row: int) -> list[int]:
        return (self.capture.token_ids or [])[row].tolist() + self.decoded[row]

    @property
    def only_in_decode(self) -> bool:
        """Whether the wrong stage is right for every token of the prompts."""
        stage = self.culprit
        if stage is None or stage.name == "head" or not any(self.decoded.values()):
            return False
        prompts = [stage.own_ratios[stage.rows == row][: -len(tokens)] for row, tokens in self.decoded.items()]
        return not largest(np.concatenate(prompts)) > self.limits.rounding

    @property
    def precision(self) -> str:
        return self._recorded.body["precision"]

    @property
    def limits(self) -> Limits:
        return stage_limits(self.precision)

    @property
    def checks(self) -> dict[str, bool]:
        """All must hold for the trace to mean anything."""
        return self._recorded.body["checks"]

    @property
    def other_weights(self) -> dict[str, float]:
        """By tensor, how far its fingerprint is from the reference's."""
        return {name: np.inf if gap is None else gap for name, gap in self._recorded.body["differing_weights"].items()}

    @cached_property
    def stages(self) -> list[StageErrors]:
        arrays, stages = self._recorded.arrays, []
        for name in self._recorded.body["stages"]:
            accumulated, accumulated_floor, own, own_floor, peak = arrays[f"errors/{name}"].astype(np.float64)
            rows = np.repeat(self.rows, arrays[f"counts/{name}"])
            stages.append(StageErrors(name, rows, accumulated, accumulated_floor, own, own_floor, peak, self.precision))
        return stages

    @property
    def culprit(self) -> StageErrors | None:
        return first_out_of_bounds(self.stages) if self.stages else None

    @property
    def worst(self) -> StageErrors:
        return max(self.stages, key=lambda stage: np.nan_to_num(stage.own_ratio))

    @property
    def table(self) -> pd.DataFrame:
        """A row for each stage, with its worst token."""
        return pd.DataFrame(
            {
                "stage": stage.name,
                "own_error": largest(stage.own),
                "own_ratio": stage.own_ratio,
                "accumulated_error": largest(stage.accumulated),
                "accumulated_ratio": largest(stage.accumulated_ratios),
                "largest_activation": largest(stage.peak),
                "weights_differ": bool(self._weight_gaps(stage)),
            }
            for stage in self.stages
        )

    def _weight_gaps(self, stage: StageErrors) -> list[float]:
        return [gap for name, gap in self.other_weights.items() if name.partition("/")[0] == stage.name]

    @cached_property
    def _retokenized(self) -> int:
        pairs = zip(self.capture.token_ids or [], self.reference.token_ids(self.capture.inputs))
        return sum(not np.array_equal(theirs, ours) for theirs, ours in pairs)

    @property
    def _is_in_the_head(self) -> bool:
        """A scorer's head is no traced stage. It is at fault if a followed input is right until then."""
        if not self.reference.model.is_scorer or self.culprit or self.comparison.verdict != "defect":
            return False
        is_followed = self.comparison.failing[self.rows].any()
        is_followed &= not self._recorded.body["changes"] or self._hooked_ratio <= self.comparison.limits.defect
        return bool(is_followed) and largest(self.stages[-1].accumulated_ratios) <= self.limits.defect

    @property
    def _out_of_bounds(self) -> list[str]:
        return [stage.name for stage in self.stages if stage.own_ratio > self.limits.defect]

    @property
    def _hooked_ratio(self) -> float:
        """How far the engine moved when it was changed for tracing, as a multiple of the floor."""
        moved = self.comparison.metric.distance(self._recorded.arrays["hooked_vectors"], self.comparison.vectors)
        return largest(moved / (np.sqrt(2) * self.comparison.floor))

    def _findings(self) -> list[Finding]:
        if failed := [name for name, held in self.checks.items() if not held]:
            summary = f"The trace failed its own checks, so it locates nothing. It is not true that {listing(failed)}."
            metrics = {"weights_compared": self._recorded.body["weights_compared"]}
            return [Finding(self.subject, "inconclusive", summary, metrics=metrics)]
        if not self.stages:
            summary = "This trace was made without a reference. Compare it with another one, using `--against`."
            return [Finding(self.subject, "not-run", summary)]
        verdict, (where, located) = self._verdict(), self._location()
        sentences = [located, *self._remarks(where)]
        if verdict == "defect" and not (
            self._recorded.body["planted"] or self.only_in_decode
        ):  # a planted fault is in the traced pass only
            is_hidden = self.comparison.verdict in HEALTHY
            sentences.insert(
                0,
                "The final outputs are within rounding error, but one stage is not."
                if is_hidden
                else self.comparison.impact,
            )
        summary = " ".join(sentences) + when_recorded(self.capture)
        return [Finding(self.subject, verdict, summary, where, self._metrics(), self._causes())]

    def _verdict(self) -> Verdict:
        """What the user chose or accepts (quantization, a tolerance) is located, and not called a defect."""
        whole = self.comparison
        return judge(
            np.inf if self._retokenized or self._is_in_the_head else self.worst.own_ratio,
            self.limits,
            error=largest(whole.errors),
            tolerance=whole.tolerance,
            quantized=whole.quantized,
            broken=not whole.same_width or bool(whole.broken.any()),
            complete=whole.verdict in HEALTHY,
        )

    def _location(self) -> tuple[str | None, str]:
        if self._retokenized:
            return "tokenizer", (
                f"The engine's token ids differ from Hugging Face's for {count(self._retokenized, 'text')}, before any"
                " layer runs. `triage` names the cause."
            )
        if self.culprit:
            return self.culprit.name, self._blame(self.culprit)
        if self._is_in_the_head:
            return "head", "Every layer matches, so the error is created in the head or its activation."
        if not self.comparison.same_width:
            return "pooler", "Every layer matches, so the width changes in the pooler."
        if self.comparison.verdict not in HEALTHY:
            advice = (
                "Trace other `rows`." if self.precision == "float32" else "Trace in float32, where small faults show."
            )
            error = size(largest(self.comparison.errors))
            return None, f"No single stage stands out, yet the final outputs have an error of {error}. {advice}"
        return None, (
            f"All {len(self.stages)} stages match Hugging Face's within {rounding_in(self.precision)}. Closest to the"
            f" limit is {self.worst.name}, which {self._adds(self.worst)}."
        )

    def _adds(self, stage: StageErrors) -> str:
        error, floor = stage.worst_token
        return f"adds a relative error of {size(error)} where rounding explains about {size(floor)}"

    def _blame(self, culprit: StageErrors) -> str:
        sentences = [f"The error is created at {culprit.name}, which {self._adds(culprit)}."]
        earlier = self.stages[: [stage.name for stage in self.stages].index(culprit.name)]
        if doubtful := [stage.name for stage in earlier if stage.own_ratio > self.limits.rounding]:
            sentences.append(f"Before it, {listing(doubtful, 3)} may be off too.")
        elif earlier:
            sentences.append("Everything before this step matches.")
        if self.only_in_decode:
            sentences.append("Only decode steps are affected; prefill is right.")
        if later := len(set(self._out_of_bounds) - {culprit.name}):
            sentences.append(f"{count(later, 'later stage adds', 'later stages add')} too much error as well.")
        return " ".join(sentences)

    def _remarks(self, where: str | None) -> list[str]:
        body, remarks = self._recorded.body, []
        if self.other_weights:
            remarks.append(f"The weights differ from Hugging Face's at {listing(sorted(self.other_weights), 3)}.")
        if (peak := largest(self._loudest.peak)) > FLOAT16_MAX / 10:
            remarks.append(f"The largest activation is {peak:,.0f}, and float16 overflows at {FLOAT16_MAX:,.0f}.")
        if (steps := len(self.decoded[self.rows[0]])) and where is None:
            remarks.append(f"That covers prefill and {count(steps, 'decode step')}.")
        if body.get("is_split") and body["detailed"]:
            remarks.append(
                "Under tensor parallelism, attention is judged as a whole at attention.out, and the MLP at mlp.down."
                " Weights are not compared."
            )
        if not body["detailed"]:
            remarks.append("The layers of this model family are not mapped, so only block boundaries were traced.")
        if body["changes"] and self._hooked_ratio <= self.comparison.limits.defect:
            remarks.append(f"Tracing needed {listing(body['changes'])}, which left the outputs within rounding error.")
        elif body["changes"]:
            remarks.append(f"Tracing needed {listing(body['changes'])}, which changed the outputs.")
            if where is None:
                remarks.append("So the error lies in what had to be turned off.")
        return remarks

    @property
    def _loudest(self) -> StageErrors:
        return max(self.stages[:-1], key=lambda stage: np.nan_to_num(largest(stage.peak)))

    def _metrics(self) -> dict[str, Any]:
        metrics = {
            "noise_ratio": self.worst.own_ratio,
            "end_to_end_ratio": self.comparison.ratio,
            "rows": self.rows,
            "stages": len(self.stages),
            "decode_steps": len(self.decoded[self.rows[0]]),
            "stages_out_of_bounds": self._out_of_bounds,
            "differing_weights": sorted(self.other_weights),
            "weights_compared": self._recorded.body["weights_compared"],
            "largest_activation": largest(self._loudest.peak),
            "largest_activation_at": self._loudest.name,
        }
        if self._recorded.body["changes"]:
            metrics["traced_against_users_ratio"] = self._hooked_ratio
        return metrics

    def _causes(self) -> list[Cause]:
        if self.culprit and self.only_in_decode and self.culprit.name.endswith("attention.core"):
            detail = "Attention is right over a whole prompt, and wrong where it reads earlier tokens from the cache."
            return [
                cause("kv-cache", "suspected", detail, "Run `logprob_parity`, which tries the cache's known faults.")
            ]
        gaps = self._weight_gaps(self.culprit) if self.culprit and not self._retokenized else []
        if not gaps or self.comparison.quantized:  # quantized weights differ by design
            return []
        return [
            cause(
                "weights", "suspected", f"That stage's weights differ from Hugging Face's by about {size(max(gaps))}."
            )
        ]
