"""Compare an engine's vectors with the expected ones."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType
from typing import Any

import numpy as np
import pandas as pd

from numdrift.causes.catalogue import cause
from numdrift.compare.comparison import Comparison
from numdrift.compare.measurement import Inquiry, Measurement, worst_verdict
from numdrift.compare.pair import Pair
from numdrift.compare.setup import rounding_in
from numdrift.compare.vectors.impact import COST_IN_SEARCH, impact_of, only_lengths, worst_row
from numdrift.compare.vectors.probes import refusals
from numdrift.engines.bench import sampling_notes, truncation_notes
from numdrift.engines.reference import Reference
from numdrift.measure.errors import RELATIVE, Metric, cosine_gap
from numdrift.measure.floor import best_texts_fit
from numdrift.measure.verdict import Limits, largest, limits_of, median
from numdrift.outputs.embeddings import EagerRounding
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Given, Input
from numdrift.records.results import HEALTHY, Cause, Finding, Verdict
from numdrift.records.sentences import Sentence, paragraph, say
from numdrift.records.wording import count, listing, size


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class VectorComparison(Comparison):
    """How far an engine's vectors are from the expected ones.

    `verdict` and `finding` give the answer, and `table` has a row for each text. `errors` are relative L2 distances,
    and `floor` is the error that rounding alone gives each text in the engine's dtype. `vectors` are the engine's, and
    `truth` the expected ones: the reference's, or in a pair those of the capture `against`.
    """

    capture: Capture
    vectors: np.ndarray
    truth: np.ndarray
    floor: np.ndarray
    exact: np.ndarray | EllipsisType = ...  # the rows whose reference is in float64
    are_logits: bool = False  # a language model's, for the token after each text
    eager: EagerRounding | None = None
    metric: Metric = RELATIVE
    pair: Pair[Capture] | None = None

    noun = "vector"
    how_to_diagnose = say("Next, run `triage` for the cause.")

    # The inputs

    @property
    def inputs(self) -> list[Input]:
        """One for each row of `vectors`. Probe texts come last."""
        return self.capture.inputs

    @property
    def texts(self) -> list[Given]:
        return self.capture.texts

    @property
    def given_texts(self) -> list[Input]:
        """The user's, without probe texts."""
        return self.inputs[: len(self.inputs) - self.capture.probes]

    @property
    def against(self) -> Capture | None:
        return self.pair.against if self.pair else None

    @property
    def lengths(self) -> np.ndarray:
        """In tokens. Without a reference, as far as a side tells them."""
        if self.reference.runs:
            return self.reference.lengths(self.inputs)
        ids = self.capture.token_ids or (self.against.token_ids if self.against else None)
        return np.array([len(row) for row in ids]) if ids else np.full(self.compared, np.nan)

    @cached_property
    def retokenized(self) -> int:
        """In a pair, for how many texts the sides' token ids differ, as far as both tell them."""
        if self.against is None:
            return 0
        both = zip(self.capture.token_ids or [], self.against.token_ids or [])
        return sum(not np.array_equal(one, other) for one, other in both)

    # The errors, by row

    @property
    def same_width(self) -> bool:
        return self.vectors.shape == self.truth.shape

    @cached_property
    def broken(self) -> np.ndarray:
        """A row that the reference itself cannot compute is not the engine's fault. In a pair either side counts."""
        own, expected = self.metric.is_broken(self.vectors), self.metric.is_broken(self.truth)
        return own | expected if self.pair else own & ~expected

    @cached_property
    def errors(self) -> np.ndarray:
        """NaN where a row is broken or the widths differ."""
        if not self.same_width:
            return np.full(self.compared, np.nan)
        return np.where(self.broken, np.nan, self.metric.distance(self.vectors, self.truth))

    @cached_property
    def gaps(self) -> np.ndarray:
        """1 − cosine."""
        return cosine_gap(self.vectors, self.truth) if self.same_width else self.errors

    @property
    def ratios(self) -> np.ndarray:
        return self.errors / self.floor

    @property
    def badness(self) -> np.ndarray:
        """To rank rows by: the noise ratio, infinite for a broken row, and -1 for one that cannot be judged."""
        return np.where(self.broken, np.inf, np.nan_to_num(self.ratios, nan=-1))

    @property
    def allowed(self) -> np.ndarray:
        """The largest error that still counts as rounding."""
        return np.full(self.compared, self.tolerance, float) if self.tolerance else self.floor * self.limits.rounding

    @property
    def failing(self) -> np.ndarray:
        return self.broken | (self.errors > self.allowed) | (not self.same_width)

    # The errors, in all

    @property
    def compared(self) -> int:
        return len(self.truth)

    @property
    def changed(self) -> int:
        return int((self.vectors != self.truth).any(1).sum())

    @property
    def without_floor(self) -> int:
        return int((~np.isfinite(self.ratios)).sum())

    @property
    def max_error(self) -> float:
        return largest(self.errors)

    @property
    def typical_floor(self) -> float:
        return median(self.floor)

    @property
    def smallest_visible_error(self) -> float:
        return largest(self.allowed)

    @property
    def ratio(self) -> float:
        """The noise ratio: error over floor, for the worst text."""
        return largest(self.ratios)

    @property
    def calibrated_limits(self) -> Limits:
        return limits_of(self.precision)

    @property
    def fits_precision(self) -> bool:
        """Whether the engine may compute in `precision`, whatever is wrong with some of its rows."""
        return not self.same_width or best_texts_fit(self.ratios, self.limits)

    @property
    def same_bits(self) -> bool:
        """Decimal digits that name a float32 do not give that value in float64."""
        if self.against and "text" in (self.setup.stored_as, self.against.settings.get("stored_as")):
            return np.array_equal(self.vectors.astype(np.float32), self.truth.astype(np.float32))
        return np.array_equal(self.vectors, self.truth)

    @property
    def has_broken_values(self) -> bool:
        return bool(self.broken.any() or np.isinf(self.errors).any())

    @property
    def is_broken(self) -> bool:
        return not self.same_width or bool(self.broken.any())

    @property
    def verdict(self) -> Verdict:
        """Without building the findings, whose sentences need a search of all vectors."""
        if self.is_in_doubt:
            return "inconclusive"
        hidden = self.pair.hidden_findings({"": self.gap_verdict}) if self.pair else []
        return worst_verdict([self.gap_verdict, *(finding.verdict for finding in hidden)])

    # What is said about them

    @property
    def impact(self) -> Sentence:
        """What a defect means to someone who uses the outputs."""
        return self.breakage if self.is_broken else impact_of(self)

    @property
    def breakage(self) -> Sentence:
        if not self.same_width:
            widths = self.vectors.shape[1], self.theirs, self.truth.shape[1]
            return say("The vectors have {} dimensions, and {} have {}.", *widths)
        rows = np.flatnonzero(self.broken).tolist()
        total = count(self.compared, "vector")
        return say("{:,} of {} came back as NaN, infinite or zero (rows {}).", len(rows), total, listing(rows))

    @property
    def difference(self) -> Sentence:
        row = worst_row(self)
        measured = say(
            "The relative error reaches {}, and {} explains about {}.",
            size(self.errors[row]),
            rounding_in(self.precision),
            size(self.floor[row]),
        )
        if self.gap_verdict in HEALTHY:
            return paragraph(say("The vectors match {}.", self.theirs), measured)
        return paragraph(self.impact, measured) if self.gap_verdict == "defect" else measured

    @property
    def blind_spot(self) -> Sentence:
        return say("A fault smaller than {} would not show.", size(self.smallest_visible_error))

    @property
    def is_excused(self) -> bool:
        """Another implementation of eager attention has other bits, and shows only by its size."""
        return self.quantized or bool(self.eager and self.eager.covers_all and not self.eager.is_shared)

    @property
    def remarks(self) -> list[Sentence]:
        remarks = [say("The token ids differ for {}.", count(self.retokenized, "text"))] if self.retokenized else []
        if self.eager and self.eager.is_shared:
            remarks.append(
                say("Its attention rounds the scores, as eager attention does, and that counts as rounding.")
            )
        elif self.eager and self.eager.covers_all:
            remarks.append(say("Eager attention, which rounds its scores, gives errors of this size on this model."))
        return remarks

    @cached_property
    def table_with_probes(self) -> pd.DataFrame:
        """Like `table`, followed by the texts that numdrift added."""
        columns = {
            "tokens": self.lengths,
            "step": self.capture.per_text("step"),
            "offset": self.capture.per_text("offset"),
            "cosine": 1 - self.gaps,
            "error": self.errors,
            "floor": self.floor,
            "noise_ratio": self.ratios,
            "broken": self.broken,
            "text": self.texts,
        }
        return pd.DataFrame(columns).rename_axis("row")

    @property
    def table(self) -> pd.DataFrame:
        """A row for each of the user's texts. `step` is its forward pass, and `offset` the tokens before it there."""
        return self.table_with_probes.iloc[: len(self.given_texts)].copy()

    @property
    def metrics(self) -> dict[str, Any]:
        metrics = super().metrics | self._metrics_of_kind()
        metrics |= {
            "median_error": median(self.errors[self.exact]),
            "worst_row": int(self.badness.argmax()),
            "texts": self.compared,
            "texts_above_floor": int(self.failing.sum()),
            "broken_vectors": int(self.broken.sum()),
        }
        if self.pair:
            metrics["probe_texts"] = self.capture.probes
        return metrics

    def _metrics_of_kind(self) -> dict[str, Any]:
        return {"min_cosine": 1 - largest(self.gaps), "median_cosine": 1 - median(self.gaps[self.exact])}

    def _causes_between(self) -> list[Cause]:
        """All that a diagnosis can say of a pair whose sides the reference cannot tell apart."""
        if self.gap_verdict == "defect" and (factor := only_lengths(self)):
            return [cause("normalization", "suspected", say("Only the lengths differ, by a factor of {}.", factor))]
        return []

    def _answers(self) -> list[Finding]:
        causes, where = self.precision_causes, None
        if self.pair:
            causes = self._causes_between() if self.pair.diagnoses == {} else []
            where = "tokenizer" if self.retokenized and self.gap_verdict not in HEALTHY else None
        own = Finding(self.subject, self.gap_verdict, self.summary, where, self.metrics, causes)
        return [own] if self.judged else [own, *refusals(self.capture)]  # a judged side reports its own

    @property
    def notes(self) -> list[Sentence]:
        notes = sampling_notes(self.given_texts) if self.reference.runs else []
        is_about_search = self.verdict == "defect" and self.noun == "vector" and not self.are_logits
        return [*notes, COST_IN_SEARCH] if is_about_search else notes

    @property
    def warnings(self) -> list[Sentence]:
        return truncation_notes(self.reference, self.given_texts)

    def diagnosed(self, inquiry: Inquiry) -> Measurement:
        """A `Diagnosis`. A pair comes back as a pair, with a diagnosis of each wrong side in `by_engine`."""
        from numdrift.compare.vectors.diagnosing import diagnose  # which makes further comparisons

        return super().diagnosed(inquiry) if self.are_logits else diagnose(self, inquiry)


class Analysis(Measurement):
    """Something more that was measured about the engine of a comparison."""

    comparison: VectorComparison

    @property
    def capture(self) -> Capture:
        return self.comparison.capture

    @property
    def reference(self) -> Reference:  # type: ignore[override]
        return self.comparison.reference

    @property
    def against(self) -> Capture | None:
        return self.comparison.against

    @property
    def inputs(self) -> list[Input]:
        return self.comparison.inputs

    @property
    def texts(self) -> list[Given]:
        return self.comparison.texts

    @property
    def vectors(self) -> np.ndarray:
        return self.comparison.vectors

    @property
    def truth(self) -> np.ndarray:
        return self.comparison.truth

    @property
    def errors(self) -> np.ndarray:
        return self.comparison.errors

    @property
    def floor(self) -> np.ndarray:
        return self.comparison.floor

    @property
    def table_with_probes(self) -> pd.DataFrame:
        return self.comparison.table_with_probes

    @property
    def table(self) -> pd.DataFrame:
        return self.comparison.table

    @property
    def notes(self) -> list[Sentence]:
        return self.comparison.notes

    @property
    def failing_batch(self) -> tuple[VectorComparison, list[int] | None]:
        """The request that shows a defect best, and the fewest of its rows that do, if those are known."""
        return self.comparison, None
