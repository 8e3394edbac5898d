"""One embedder against another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from numdrift.causes.catalogue import cause
from numdrift.engines.bench import Bench
from numdrift.engines.reference import Reference
from numdrift.measure.errors import storage_error
from numdrift.measure.floor import first_fitting
from numdrift.measure.metrics import RELATIVE
from numdrift.measure.scale import (
    IN_LOGITS,
    TAIL,
    USUAL_IN_LOGPROBS,
    USUAL_IN_VECTORS,
    Scale,
    usual_between,
    wide_limits,
)
from numdrift.measure.shared_rounding import FEWEST_VALUES, Outputs, unshared_part
from numdrift.measure.verdict import Limits, largest, limits_of
from numdrift.outputs.embeddings.comparison import Comparison, best_texts_fit, compare
from numdrift.outputs.embeddings.diagnosis import Diagnosis
from numdrift.outputs.embeddings.sentences import only_lengths
from numdrift.outputs.measurement import WORST_FIRST
from numdrift.outputs.pairs import sides
from numdrift.outputs.scores.floor import metric_of
from numdrift.outputs.scores.wording import Scores
from numdrift.outputs.setup import coarser, setup_of, when_recorded
from numdrift.protocol.capture import Capture
from numdrift.records.results import HEALTHY, Cause, Finding, Verdict
from numdrift.records.spec import DTYPES
from numdrift.records.wording import count, progress

MOVEMENT = "own_movement"  # in a capture's origin
REORDERED, ALONE = 32, 4  # texts
VECTORS_FOR_WEIGHTS = 16


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class VectorPair(Comparison):
    """How far an engine's vectors are from those of the capture `against`, allowing for the rounding of both.

    A side that differs from the reference counts in `verdict`, also if the other does too. `between` is the gap alone.
    """

    against: Capture
    judged: Sequence[Comparison] = ()  # each side against the reference
    scale: Scale | None = None  # takes the place of the floors where there is no reference
    diagnoses: Sequence[Diagnosis] | None = None  # of the wrong sides; `Lab.diagnose` adds them

    @property
    def other(self) -> str:
        return self.against.spec.subject

    @property
    def by_engine(self) -> Sequence[Any]:
        return self.judged if self.diagnoses is None else self.diagnoses

    @cached_property
    def between(self) -> VectorPair:
        return replace(self, judged=(), diagnoses=None) if self.judged else self

    @cached_property
    def side_findings(self) -> list[Finding]:
        """What the gap does not show, such as a fault that both sides have."""
        gap, found = super().verdict, {side.subject: side for side in (*self.judged, *(self.diagnoses or ()))}
        own = [(finding, side.quantized) for side in self.judged for finding in found[side.subject].findings]
        return [finding for finding, quantized in own if sides.hidden_by_agreement(gap, finding, quantized)]

    @property
    def verdict(self) -> Verdict:
        return min([super().verdict, *(finding.verdict for finding in self.side_findings)], key=WORST_FIRST.index)

    @property
    def limits(self) -> Limits:
        return self.scale.limits if self.scale else limits_of(self.precision)

    @property
    def lengths(self) -> np.ndarray:
        if self.reference.runs:
            return super().lengths
        ids = self.capture.token_ids or self.against.token_ids
        return np.array([len(row) for row in ids]) if ids else np.full(len(self.truth), np.nan)

    @cached_property
    def broken(self) -> np.ndarray:
        return self.metric.is_broken(self.vectors) | self.metric.is_broken(self.truth)

    @property
    def same_bits(self) -> bool:
        """Decimal digits that name a float32 do not give that value in float64."""
        if "text" in (self.setup.stored_as, self.against.settings.get("stored_as")):
            return np.array_equal(self.vectors.astype(np.float32), self.truth.astype(np.float32))
        return super().same_bits

    @property
    def can_pass(self) -> bool:
        return super().can_pass and (not self.scale or self.scale.can_pass(self.ratio))

    @property
    def side_verdicts(self) -> list[Verdict]:
        return [side.verdict for side in self.judged]

    @cached_property
    def retokenized(self) -> int:
        """For how many texts the sides' token ids differ, as far as both tell them."""
        pairs = zip(self.capture.token_ids or [], self.against.token_ids or [])
        return sum(not np.array_equal(one, other) for one, other in pairs)

    @property
    def metrics(self) -> dict[str, Any]:
        own = {"own_movement": self.scale.movement} if self.scale else {}
        both = sides.metrics_of((self.capture, self.against), self.side_verdicts)
        return super().metrics | both | own | {"probe_texts": self.capture.probes}

    @property
    def summary(self) -> str:
        sentences, verdict = [self.between.in_words], self.between.verdict
        is_stated = all(setup_of(side, self.reference).dtype for side in (self.capture, self.against))
        if verdict == "rounding" and not (is_stated or self.tolerance):
            sentences.append(f"One side states no dtype, and {self.precision} is the most precise that fits.")
        if self.retokenized:
            sentences.append(f"The token ids differ for {count(self.retokenized, 'text')}.")
        if self.judged:
            sentences.append(sides.which_side(verdict, (self.capture, self.against), self.side_verdicts))
        elif self.scale:
            sentences.append(sides.without_reference(verdict, self.other, self.scale))
        return " ".join(sentences) + (when_recorded(self.capture) or when_recorded(self.against))

    def _causes(self) -> list[Cause]:
        if self.diagnoses:
            return sides.causes_of([(each.subject, each.finding) for each in self.diagnoses])
        is_asked = self.diagnoses is not None and not self.reference.model.is_scorer
        if is_asked and self.between.verdict == "defect" and (factor := only_lengths(self)):
            return [cause("normalization", "suspected", f"Only the lengths differ, by a factor of {factor}.")]
        return []

    def _findings(self) -> list[Finding]:
        verdict, summary, where, causes = self.between.verdict, self.summary, None, []
        if verdict not in HEALTHY:
            causes = self._causes()
            where = next((each.finding.where for each in self.diagnoses or () if each.finding.where), None)
            where = where or ("tokenizer" if self.retokenized else None)
            if self.spec.is_live and not any(found.evidence == "confirmed" for found in causes):
                has_next = self.judged and self.diagnoses is None and "defect" in self.side_verdicts
                summary += " Next, run `triage` for the cause." if has_next else f" {sides.NEXT_STEP}"
        elif "defect" in self.side_verdicts and self.diagnoses is None:
            summary += " Next, run `triage` for the cause."
        others = self.side_findings if self.judged else self.refused_probes
        return [Finding(self.subject, verdict, summary, where, self.metrics, causes), *others]


class ScorePair(Scores, VectorPair):
    """How far an engine's scores are from those of the capture `against`."""


def with_movement(bench: Bench, capture: Capture) -> Capture:
    """Asks the engine again with some texts in reverse order, and with some alone. That must change nothing."""
    if MOVEMENT in capture.origin or not capture.spec.is_live:
        return capture
    progress(f"{capture.spec.subject}: measuring how far its vectors move with the batch")
    total, engine, moved = len(capture.inputs), bench.engine(capture.spec), []
    metric = metric_of(bench.reference, capture, capture) if bench.model.is_scorer else RELATIVE
    rows = np.unique(np.linspace(0, total - 1, REORDERED).astype(int))[::-1]
    for request in (rows, *rows[:: -(-len(rows) // ALONE), None]):
        vectors = engine.embed([capture.inputs[row] for row in request]).vectors
        moved.append(largest(metric.distance(vectors, capture.vectors[request])))
    return replace(capture, origin={**capture.origin, MOVEMENT: float(np.nan_to_num(max(moved), nan=1))})


def compare_engines(reference: Reference, capture: Capture, against: Capture, exact: bool = False) -> VectorPair:
    """Two engines round independently, so their floors add in quadrature. With `exact`, any changed bit is a defect."""
    if capture.inputs != against.inputs:
        capture, against = without_probes(capture), without_probes(against)
    sides.refuse_other_texts(capture, against)
    shared: dict[str, Any] = {
        "vectors": capture.vectors,
        "truth": against.vectors.astype(np.float64),
        "tolerance": sides.tolerance_of((capture, against)),
        "are_logits": reference.recipe.output == "logits",
        "must_be_identical": exact,
        "capture": capture,
        "against": against,
        "reference": reference,
    }
    if reference.model.is_scorer:
        shared["metric"] = metric_of(reference, capture, against)
    if not reference.runs:
        candidates = (_by_scale(dtype, shared) for dtype in DTYPES[:-1])
        return first_fitting(candidates, best_texts_fit) or _by_scale(DTYPES[-1], shared)
    one, other = judged = sides.judged_alone((capture, against), lambda side: compare(reference, side))
    part = _unshared_part(reference, judged)
    floor = part * np.hypot(one.floor, other.floor)
    if part < 1 and not reference.model.is_scorer:  # what saving loses is not shared
        floor = np.maximum(floor, _saving_error(capture, against))
    return (ScorePair if reference.model.is_scorer else VectorPair)(
        **shared,
        floor=floor,
        mean_floor=part * float(np.hypot(one.mean_floor, other.mean_floor)),
        precision=coarser(one.precision, other.precision),
        quantized=one.quantized or other.quantized,
        judged=() if "replay" in (capture.spec.kind, against.spec.kind) else judged,  # it is wrong on purpose
    )


def _unshared_part(reference: Reference, judged: Sequence[Comparison]) -> float:
    """Of the sides' floors. A few texts tell it, since it is one factor for all."""
    if not (all(side.same_width for side in judged) and sides.share_rounded_weights(reference, judged)):
        return 1.0
    texts, precision = judged[0].capture.inputs, judged[0].precision
    sample = reference.sample(texts)
    wanted = FEWEST_VALUES if reference.model.is_scorer else VECTORS_FOR_WEIGHTS
    picked = np.unique(np.linspace(0, len(sample) - 1, wanted).astype(int))
    rows, edited = sample[picked], replace(reference.recipe, weights=precision)
    rounded = Reference(reference.model, edited, reference.launch.log.parent).truth([texts[row] for row in rows])
    outputs = []
    for side in judged:
        in_dtype = reference.vectors([texts[row] for row in sample], precision, side.setup.device)[picked]
        outputs.append(Outputs(side.vectors[rows], side.truth[rows], rounded, in_dtype))
    return unshared_part(outputs)


def _by_scale(unstated: str, shared: dict[str, Any]) -> VectorPair:
    """`unstated` is the dtype to assume for a side that states none."""
    captures = (shared["capture"], shared["against"])
    precisions, quantized = sides.precisions_of(captures, shared["reference"], unstated)
    precision, movement = coarser(*precisions), shared["against"].origin.get(MOVEMENT)
    shared = {**shared, "precision": precision, "quantized": quantized}
    if shared["reference"].model.is_scorer:  # a logit errs as a logprob does
        scale = Scale(TAIL * usual_between(USUAL_IN_LOGPROBS, *precisions), movement, wide_limits(precision))
        floor = np.full(len(shared["truth"]), scale.floor)
        return ScorePair(**shared, floor=floor, mean_floor=scale.floor / TAIL, scale=scale)
    usual = usual_between(USUAL_IN_VECTORS, *precisions) * (IN_LOGITS if shared["are_logits"] else 1)
    scale = Scale(usual, movement, wide_limits(precision))
    return VectorPair(**shared, floor=np.hypot(scale.floor, _saving_error(*captures)), scale=scale)


def _saving_error(*captures: Capture) -> np.ndarray:
    return np.hypot(*(storage_error(side.vectors, side.settings.get("stored_as", "")) for side in captures))


def without_probes(capture: Capture) -> Capture:
    end = len(capture.inputs) - capture.probes
    return replace(
        capture,
        vectors=capture.vectors[:end],
        inputs=capture.inputs[:end],
        token_ids=capture.token_ids and capture.token_ids[:end],
        schedule=None if capture.schedule is None else capture.schedule[capture.schedule[:, 1] < end],
        probes=0,
        path=None,
    )
