"""Compare an engine's vectors with the reference's, or with another engine's."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.engines.bench import sampling_notes, truncation_notes
from numdrift.engines.connection import Declined
from numdrift.engines.reference import Reference
from numdrift.measure.errors import storage_error
from numdrift.measure.floor import BEST_TEXTS, first_fitting
from numdrift.measure.vectors import VectorErrors
from numdrift.measure.verdict import largest, median
from numdrift.outputs.embeddings.sentences import COST_IN_SEARCH, HUGGING_FACE, impact_of, precision_causes, summary_of
from numdrift.outputs.measurement import Measurement
from numdrift.outputs.scores.floor import metric_of, score_floor
from numdrift.outputs.scores.wording import Scores
from numdrift.outputs.setup import Setup, about_unknown_dtype, setup_of, when_recorded
from numdrift.protocol.capture import Capture
from numdrift.protocol.inputs import Given, Input
from numdrift.records.results import Finding, Verdict, unjudged
from numdrift.records.spec import DTYPES
from numdrift.records.wording import size

OVER_LONG = "over-long"  # probes beyond the model's limit, which no engine has to take


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(VectorErrors, Measurement):
    """How far an engine's vectors are from the expected ones.

    `verdict` and `finding` give the answer, and `table` has a row for each text. `errors` are relative L2 distances,
    and `floor` is the error that rounding alone gives each text in the engine's dtype. `vectors` are the engine's, and
    `truth` the expected ones: the reference's, or in a pair those of the capture `against`.
    """

    capture: Capture
    reference: Reference

    @property
    def setup(self) -> Setup:
        return setup_of(self.capture, self.reference)

    @property
    def other(self) -> str:
        """Whom the engine is compared with."""
        return HUGGING_FACE

    @property
    def texts(self) -> list[Given]:
        return self.capture.texts

    @property
    def inputs(self) -> list[Input]:
        """One for each row of `vectors`. Probe texts come last."""
        return self.capture.inputs

    @property
    def given_texts(self) -> list[Input]:
        """The user's, without probe texts."""
        return self.capture.inputs[: len(self.capture.inputs) - self.capture.probes]

    @property
    def lengths(self) -> np.ndarray:
        """In tokens."""
        return self.reference.lengths(self.capture.inputs)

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
            "text": self.capture.texts,
        }
        return pd.DataFrame(columns).rename_axis("row")

    @property
    def table(self) -> pd.DataFrame:
        """A row for each of the user's texts. `step` is its forward pass, and `offset` the tokens before it there."""
        return self.table_with_probes.iloc[: len(self.given_texts)].copy()

    @property
    def metrics(self) -> dict[str, Any]:
        badness = np.where(self.broken, np.inf, np.nan_to_num(self.ratios, nan=-1))
        return {
            "noise_ratio": self.ratio,
            "min_cosine": 1 - largest(self.gaps),
            "median_cosine": 1 - median(self.gaps[self.exact]),
            "max_error": largest(self.errors),
            "median_error": median(self.errors[self.exact]),
            "floor": median(self.floor),
            "floor_dtype": self.precision,
            "smallest_visible_error": largest(self.allowed),
            "worst_row": int(badness.argmax()),
            "texts": len(badness),
            "texts_above_floor": int(self.failing.sum()),
            "broken_vectors": int(self.broken.sum()),
        }

    @property
    def in_words(self) -> str:
        return summary_of(self, self.other)

    @property
    def impact(self) -> str:
        """What a defect means to someone who uses the outputs."""
        return impact_of(self, self.other)

    @property
    def has_broken_values(self) -> bool:
        return bool(self.broken.any() or np.isinf(self.errors).any())

    @property
    def verdict(self) -> Verdict:
        return "inconclusive" if self.is_in_doubt else super().verdict

    @property
    def summary(self) -> str:
        if self.is_in_doubt:
            return f"The error is up to {size(largest(self.errors))}, and rounding gives {size(median(self.floor))}."
        summary = self.in_words
        if self.verdict == "rounding" and not (self.setup.dtype or self.tolerance):
            summary += f" {about_unknown_dtype(self.setup.stated, self.precision)}"
        return summary + when_recorded(self.capture)

    def _findings(self) -> list[Finding]:
        own = Finding(self.subject, self.verdict, self.summary, None, self.metrics, precision_causes(self))
        return [own, *self.refused_probes]

    @property
    def refused_probes(self) -> list[Finding]:
        """An engine may decline inputs that the user does not send, and still pass. It may not break down on them."""
        findings = []
        for kind, error in self.capture.refused.items():
            subject = f"{self.subject} / {kind} probes"
            if isinstance(error, Declined) or kind == OVER_LONG:
                said = getattr(error, "said", error)
                why = f"The engine does not take numdrift's {kind} probe inputs, so they were left out: {said}"
                findings.append(Finding(subject, "not-run", why))
            else:
                why = f"The engine answered your inputs, but failed on numdrift's {kind} probe inputs: {error}"
                findings.append(unjudged(subject, why))
        return findings

    @property
    def sampling_notes(self) -> list[str]:
        return sampling_notes(self.given_texts) * self.reference.runs

    @property
    def notes(self) -> list[str]:
        is_costed = self.verdict == "defect" and not self.are_logits
        return self.sampling_notes + [COST_IN_SEARCH] * is_costed

    @property
    def warnings(self) -> list[str]:
        return truncation_notes(self.reference, self.given_texts)


class ScoreComparison(Scores, Comparison):
    """How far a reranker's or classifier's scores are from the expected ones. `table` has a row for each input."""


class Analysis(Measurement):
    """Something more that was measured about the engine of a comparison."""

    comparison: Comparison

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
    def notes(self) -> list[str]:
        return self.comparison.notes

    @property
    def failing_batch(self) -> tuple[Comparison, list[int] | None]:
        """The request that shows a defect best, and the fewest of its rows that do, if those are known."""
        return self.comparison, None


def compare_in(precision: str, reference: Reference, capture: Capture) -> Comparison:
    setup, texts = setup_of(capture, reference), capture.inputs
    shared: dict[str, Any] = {
        "vectors": capture.vectors,
        "truth": reference.truth(texts),
        "precision": precision,
        "tolerance": capture.spec.get("tolerance"),
        "quantized": setup.quantized,
        "exact": reference.sample(texts),
        "capture": capture,
        "reference": reference,
    }
    if reference.model.is_scorer:
        worst, mean = score_floor(reference, texts, precision, setup.device)
        floor, metric = np.full(len(texts), worst), metric_of(reference, capture)
        return ScoreComparison(**shared, floor=floor, mean_floor=mean, metric=metric)
    floor = np.hypot(reference.floor(texts, precision, setup.device), storage_error(capture.vectors, setup.stored_as))
    return Comparison(**shared, floor=floor, are_logits=reference.recipe.output == "logits")


def compare(reference: Reference, capture: Capture) -> Comparison:
    """With the rounding error of the engine's dtype, or if that is unknown, of the most precise one that fits."""
    setup = setup_of(capture, reference)
    if setup.dtype:
        strict = compare_in(setup.dtype, reference, capture)
        return compare_in(setup.tf32, reference, capture) if setup.tf32 and strict.verdict != "rounding" else strict
    candidates = (compare_in(dtype, reference, capture) for dtype in DTYPES[:-1])
    return first_fitting(candidates, best_texts_fit) or compare_in(DTYPES[-1], reference, capture)


def best_texts_fit(comparison: Comparison) -> bool:
    """An engine is at least as precise as its best texts show, so those choose the dtype; the worst still decide."""
    ratios = comparison.ratios[np.isfinite(comparison.ratios)]
    if not len(ratios):
        return not comparison.same_width
    if isinstance(comparison, Scores):  # single numbers are often near by chance, so the best say little
        return bool(median(comparison.errors) <= comparison.limits.rounding * comparison.mean_floor)
    return bool(np.quantile(ratios, BEST_TEXTS) <= comparison.limits.defect)
