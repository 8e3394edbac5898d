"""Which stage creates the error? Everything here is computed from the trace in a capture."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.causes.catalogue import cause
from numdrift.causes.families.wiring import as_a_lead
from numdrift.compare.measurement import Measurement
from numdrift.compare.setup import rounding_in, when_recorded
from numdrift.compare.vectors.comparison import Analysis, VectorComparison
from numdrift.engines.reference import Reference
from numdrift.measure.errors import FLOAT16_MAX
from numdrift.measure.stages import StageErrors, first_out_of_bounds, stage_limits
from numdrift.measure.verdict import Limits, judge, largest
from numdrift.outputs.placement import Placement, stages_in
from numdrift.protocol.capture import Capture
from numdrift.protocol.channel import Message
from numdrift.records.results import HEALTHY, Cause, Finding, Verdict
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, listing, size

KIND = "layer_trace"
PRODUCTS = ("attention.qkv", "attention.out", "mlp.up", "mlp.down")
LINED_UP = "the engine's values were found up to its last block"


@dataclass(frozen=True)
class StoredTrace:
    """The trace in a capture."""

    capture: Capture

    @property
    def body(self) -> dict[str, Any]:
        assert self.capture.inside
        return self.capture.inside.body

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        assert self.capture.inside
        return self.capture.inside.arrays

    @property
    def rows(self) -> list[int]:
        return self.body["rows"]

    @property
    def decoded(self) -> dict[int, list[int]]:
        return dict(zip(self.rows, self.body.get("decoded") or [[] for _ in self.rows]))

    @property
    def decode_steps(self) -> int:
        return len(self.decoded[self.rows[0]])

    def tokens_of(self, row: int) -> list[int]:
        return (self.capture.token_ids or [])[row].tolist() + self.decoded[row]

    @property
    def sketched(self) -> list[str]:
        """The stages of which a few numbers for each token were kept, to compare with another trace."""
        return self.body.get("sketched", [])

    @property
    def failed_checks(self) -> list[Sentence]:
        return [Public(name) for name, held in self.body["checks"].items() if not held]

    @property
    def changes(self) -> list[Sentence]:
        """What had to be changed about the engine, so that hooks fire."""
        return [Public(change) for change in self.body["changes"]]


def verdict_by_stages(ratio: float, limits: Limits, outputs: VectorComparison, same_bits: bool = False) -> Verdict:
    """From the worst stage's noise `ratio`. Right stages pass only if the final `outputs` do too.

    What the user chose or accepts (quantization, a tolerance) is located, and not called a defect.
    """
    return judge(
        ratio,
        limits,
        error=outputs.max_error,
        tolerance=outputs.tolerance,
        quantized=outputs.quantized,
        broken=outputs.is_broken,
        same_bits=same_bits,
        complete=outputs.verdict in HEALTHY,
        exact=outputs.must_be_identical,
    )


def untrusted(trace: Sentence, failed_checks: list[Sentence]) -> Sentence:
    return say(
        "{} failed its own checks, so it locates nothing. It is not true that {}.", trace, listing(failed_checks)
    )


class Stages(Measurement):
    """Each stage's error for a few texts.

    A stage's own error is its output against the float64 stage, fed with the engine's own input. `table` has a row for
    each stage, `stages` the errors by token, and `finding.where` the first stage that is wrong.
    """

    reference: Reference

    @property
    def _stored(self) -> StoredTrace:
        return StoredTrace(self.capture)

    @property
    def rows(self) -> list[int]:
        """The texts that were followed."""
        return self._stored.rows

    @property
    def decoded(self) -> dict[int, list[int]]:
        """By followed row, the tokens that a generator fed back in its decode steps."""
        return self._stored.decoded

    def tokens_of(self, row: int) -> list[int]:
        return self._stored.tokens_of(row)

    @property
    def precision(self) -> str:
        return self._stored.body["precision"]

    @property
    def limits(self) -> Limits:
        return stage_limits(self.precision)

    @property
    def checks(self) -> dict[str, bool]:
        """All must hold for the trace to mean anything."""
        return self._stored.body["checks"]

    @cached_property
    def stages(self) -> list[StageErrors]:
        return stages_in(Message(self._stored.body, self._stored.arrays))

    @property
    def placement(self) -> Placement | None:
        return Placement.of(Message(self._stored.body))

    @property
    def unseen(self) -> list[str]:
        """The stages of which the engine showed no value, such as those inside a fused kernel."""
        return self._stored.body.get("unseen", [])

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

    @property
    def other_weights(self) -> dict[str, float]:
        """By tensor, how far its fingerprint is from the reference's."""
        return {name: np.inf if gap is None else gap for name, gap in self._stored.body["differing_weights"].items()}

    @property
    def only_in_decode(self) -> bool:
        """Whether the wrong stage is right for every token of the prompts."""
        stage = self.culprit
        if stage is None or stage.name == "head" or not any(self.decoded.values()):
            return False
        prompts = [stage.own_ratios[stage.rows == row][: -len(tokens)] for row, tokens in self.decoded.items()]
        return not largest(np.concatenate(prompts)) > self.limits.rounding

    @property
    def _out_of_bounds(self) -> list[str]:
        return [stage.name for stage in self.stages if stage.own_ratio > self.limits.defect]

    def _blame(self, culprit: StageErrors) -> Sentence:
        sentences = [say("The error is created at {}.", _with_its_error(culprit))]
        earlier = self.stages[: [stage.name for stage in self.stages].index(culprit.name)]
        if doubtful := [Public(stage.name) for stage in earlier if stage.own_ratio > self.limits.rounding]:
            sentences.append(say("Before it, {} may be off too.", listing(doubtful, 3)))
        elif earlier:
            sentences.append(say("Everything before this step matches."))
        if self.only_in_decode:
            sentences.append(say("Decode steps are affected; prefill is within its limit."))
        if placement := self.placement:
            sentences += [placement.on_which_rank, Sentence() if placement.rewirings else placement.description]
        if later := len(set(self._out_of_bounds) - {culprit.name}):
            sentences.append(say("{} too much error as well.", count(later, "later stage adds", "later stages add")))
        return paragraph(*sentences)

    @property
    def _loudest(self) -> StageErrors:
        return max(self.stages[:-1] or self.stages, key=lambda stage: np.nan_to_num(largest(stage.peak)))

    def _metrics(self) -> dict[str, Any]:
        metrics = {
            "noise_ratio": self.worst.own_ratio,
            "rows": self.rows,
            "stages": len(self.stages),
            "decode_steps": self._stored.decode_steps,
            "unseen": self.unseen,
            "stages_out_of_bounds": self._out_of_bounds,
            "differing_weights": sorted(self.other_weights),
            "weights_compared": self._stored.body["weights_compared"],
            "largest_activation": largest(self._loudest.peak),
            "largest_activation_at": self._loudest.name,
        }
        return metrics | (self.placement.metrics if self.placement else {})

    def _all_match(self) -> Sentence:
        return say(
            "All {} stages match Hugging Face's within {}. Closest to the limit is {}.",
            len(self.stages),
            rounding_in(self.precision),
            _with_its_error(self.worst),
        )

    def _what_was_seen(self) -> Iterator[Sentence]:
        if (peak := largest(self._loudest.peak)) > FLOAT16_MAX / 10:
            yield say("The largest activation is {:,.0f}, and float16 overflows at {:,.0f}.", peak, FLOAT16_MAX)
        if self.unseen:
            kinds = [
                Public(name)
                for name in dict.fromkeys(re.sub(r"^layers\.\d+\.", "layers.N.", own) for own in self.unseen)
            ]
            yield say("No value was seen of {}, so an error there shows only in what follows it.", listing(kinds, 6))
        if abs((factor := self._stored.body.get("logit_factor", 1)) - 1) > 0.01:
            yield say("Behind the head the logits are multiplied by {:.3g}, which only a temperature excuses.", factor)
        if self._stored.body.get("is_split") or not self._stored.body.get("detailed", True):  # an older capture
            yield say("This trace holds only some of each block's stages.")

    def _causes(self) -> list[Cause]:
        if not self.culprit:
            return []
        products = [stage for stage in self.stages if stage.name.endswith(PRODUCTS)]
        wrong = {stage.name.split(".", 2)[2] for stage in products if stage.own_ratio > self.limits.rounding}
        if len(wrong) >= len(PRODUCTS) - 1:
            detail = say("Nearly every kind of matrix differs, as if the weights were another checkpoint's.")
            remedy = say("Name the checkpoint that ran as `model`. In training, save it before the next update.")
            return [cause("weights", "suspected", detail, remedy)]
        if self.placement and self.placement.rewirings:
            why = say("a trace has no held-out inputs to prove it on")
            return as_a_lead(self.placement.rewirings, say("The engine"), why)
        if self.only_in_decode and self.culprit.name.endswith("attention.core"):
            detail = say(
                "Attention is right over a whole prompt, and wrong where it reads earlier tokens from the cache."
            )
            remedy = say("Run `logprob_parity`, which tries the cache's known faults.")
            return [cause("kv-cache", "suspected", detail, remedy)]
        gaps = self._weight_gaps(self.culprit)
        if not gaps:
            return []
        detail = say("That stage's weights differ from Hugging Face's by about {}.", size(max(gaps)))
        return [cause("weights", "suspected", detail)]


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Stages, Analysis):
    """Of an engine that numdrift has run, whose outputs are known too."""

    comparison: VectorComparison

    @cached_property
    def _retokenized(self) -> int:
        pairs = zip(self.capture.token_ids or [], self.reference.token_ids(self.capture.inputs))
        return sum(not np.array_equal(theirs, ours) for theirs, ours in pairs)

    @property
    def _is_in_the_head(self) -> bool:
        """A scorer's head is no traced stage. It is at fault if a followed input is right until then."""
        whole = self.comparison
        if not self.reference.model.is_scorer or self.culprit or whole.verdict != "defect":
            return False
        if not whole.failing[self.rows].any() or self._tracing_changed_outputs:  # the fault was not traced
            return False
        return largest(self.stages[-1].accumulated_ratios) <= self.limits.defect

    @property
    def _hooked_ratio(self) -> float:
        """How far the engine moved when it was changed for tracing, as a multiple of the floor."""
        moved = self.comparison.metric.distance(self._stored.arrays["hooked_vectors"], self.comparison.vectors)
        return largest(moved / (np.sqrt(2) * self.comparison.floor))

    @property
    def _tracing_changed_outputs(self) -> bool:
        return bool(self._stored.changes) and not self._hooked_ratio <= self.comparison.limits.defect

    def _findings(self) -> list[Finding]:
        if failed := self._stored.failed_checks:
            metrics = {"weights_compared": self._stored.body["weights_compared"]}
            return [Finding(self.subject, "inconclusive", untrusted(say("The trace"), failed), metrics=metrics)]
        if not self.stages:
            summary = say("This trace was made without a reference. Compare it with another one, using `--against`.")
            return [Finding(self.subject, "not-run", summary)]
        ratio = np.inf if self._retokenized or self._is_in_the_head else self.worst.own_ratio
        verdict = verdict_by_stages(ratio, self.limits, self.comparison)
        where, located = self._location()
        impact = self._impact() if verdict == "defect" else None
        summary = paragraph(impact, located, *self._remarks(where), when_recorded(self.capture))
        metrics = self._metrics() | {"end_to_end_ratio": self.comparison.ratio}
        if self._stored.changes:
            metrics["traced_against_users_ratio"] = self._hooked_ratio
        causes = [] if self._retokenized or self.comparison.quantized else self._causes()  # it differs by design
        return [Finding(self.subject, verdict, summary, where, metrics, causes)]

    def _impact(self) -> Sentence | None:
        """The compared outputs are of an untraced prefill, which shows no planted fault and none of decoding."""
        if self._stored.body["planted"] or self.only_in_decode:
            return None
        if self.comparison.verdict in HEALTHY:
            return say("The final outputs are within rounding error, but one stage is not.")
        return self.comparison.impact

    def _location(self) -> tuple[str | None, Sentence]:
        if self._retokenized:
            return "tokenizer", say(
                "The engine's token ids differ from Hugging Face's for {}, before any layer runs. `triage` names the"
                " cause.",
                count(self._retokenized, "text"),
            )
        if self.culprit:
            return self.culprit.name, self._blame(self.culprit)
        if self._is_in_the_head:
            return "head", say("Every layer matches, so the error is created in the head or its activation.")
        if not self.comparison.same_width:
            return "pooler", say("Every layer matches, so the width changes in the pooler.")
        if self.comparison.verdict not in HEALTHY:
            if self.precision == "float32":
                advice = say("Trace other `rows`.")
            else:
                advice = say("Trace in float32, where small faults show.")
            error = size(self.comparison.max_error)
            return None, say("No single stage stands out, yet the final outputs have an error of {}. {}", error, advice)
        return None, self._all_match()

    def _remarks(self, where: str | None) -> Iterator[Sentence]:
        stored = self._stored
        if self.other_weights:
            tensors = [Public(name) for name in sorted(self.other_weights)]
            yield say("The weights differ from Hugging Face's at {}.", listing(tensors, 3))
        yield from self._what_was_seen()
        if stored.decode_steps and where is None:
            yield say("That covers prefill and {}.", count(stored.decode_steps, "decode step"))
        if self._tracing_changed_outputs:
            yield say("Tracing needed {}, which changed the outputs.", listing(stored.changes))
            if where is None:
                yield say("So the error lies in what had to be turned off.")
        elif stored.changes:
            yield say("Tracing needed {}, which left the outputs within rounding error.", listing(stored.changes))


def _with_its_error(stage: StageErrors) -> Sentence:
    error, floor = stage.worst_token
    return say(
        "{}, which adds a relative error of {} where rounding explains about {}",
        Public(stage.name),
        size(error),
        size(floor),
    )
