"""Compare an engine's vectors with the reference's, or with another engine's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.engines.bench import sampling_notes, truncation_notes
from numdrift.engines.reference import Reference
from numdrift.measure.errors import is_broken, storage_error
from numdrift.measure.floor import BEST_TEXTS, first_fitting
from numdrift.measure.vectors import VectorErrors
from numdrift.measure.verdict import largest, median
from numdrift.outputs.embeddings.sentences import HUGGING_FACE, precision_causes, summary_of
from numdrift.outputs.measurement import Measurement
from numdrift.outputs.setup import Setup, coarser, setup_of, sides_of, when_recorded
from numdrift.protocol.capture import Capture
from numdrift.records.errors import InputError
from numdrift.records.results import Finding
from numdrift.records.spec import DTYPES


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(VectorErrors, Measurement):
    """How far an engine's vectors are from the expected ones.

    `verdict` and `finding` give the answer, and `table` has a row for each text. `errors` are relative L2 distances,
    and `floor` is the error that rounding alone gives each text in the engine's dtype. `vectors` are the engine's, and
    `truth` the expected ones: the reference's, or those of the capture `against`.
    """

    capture: Capture
    reference: Reference
    against: Capture | None = None

    @property
    def setup(self) -> Setup:
        return setup_of(self.capture, self.reference)

    @property
    def other(self) -> str:
        """Whom the engine is compared with."""
        return self.against.spec.subject if self.against else HUGGING_FACE

    @property
    def subject(self) -> str:
        return f"{self.spec.subject} against {self.other}" if self.against else self.spec.subject

    @property
    def is_pair(self) -> bool:
        return self.against is not None

    @property
    def texts(self) -> list[str]:
        """The user's, without probe texts."""
        return self.capture.texts[: len(self.capture.texts) - self.capture.probes]

    @property
    def lengths(self) -> np.ndarray:
        """In tokens."""
        return self.reference.lengths(self.capture.texts)

    @cached_property
    def broken(self) -> np.ndarray:
        if self.against:
            return is_broken(self.vectors) | is_broken(self.truth)
        return is_broken(self.vectors) & ~is_broken(self.truth)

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
        return self.table_with_probes.iloc[: len(self.texts)].copy()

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
            **(sides_of(self.capture, self.against) if self.against else {}),
        }

    @property
    def summary(self) -> str:
        summary = summary_of(self, self.other)
        if self.verdict == "rounding" and not (self.setup.dtype or self.tolerance):
            summary += f" No dtype was stated, and {self.precision} is the most precise that fits."
        if self.against and self.verdict == "defect":
            summary += " This does not say which side is wrong; compare each with the reference for that."
        return summary + when_recorded(self.capture)

    def _findings(self) -> list[Finding]:
        return [Finding(self.subject, self.verdict, self.summary, None, self.metrics, precision_causes(self))]

    @property
    def notes(self) -> list[str]:
        return sampling_notes(self.texts)

    @property
    def warnings(self) -> list[str]:
        return truncation_notes(self.reference, self.texts)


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
    setup, texts = setup_of(capture, reference), capture.texts
    return Comparison(
        vectors=capture.vectors,
        truth=reference.truth(texts),
        floor=np.hypot(
            reference.floor(texts, precision, setup.device), storage_error(capture.vectors, setup.stored_as)
        ),
        precision=precision,
        tolerance=capture.spec.get("tolerance"),
        quantized=setup.quantized,
        exact=reference.sample(texts),
        are_logits=reference.recipe.output == "logits",
        capture=capture,
        reference=reference,
    )


def compare(reference: Reference, capture: Capture) -> Comparison:
    """With the rounding error of the engine's dtype, or if that is unknown, of the most precise one that fits."""
    setup = setup_of(capture, reference)
    if setup.dtype:
        strict = compare_in(setup.dtype, reference, capture)
        return compare_in(setup.tf32, reference, capture) if setup.tf32 and strict.verdict != "rounding" else strict
    candidates = (compare_in(dtype, reference, capture) for dtype in DTYPES[:-1])
    return first_fitting(candidates, _best_texts_fit) or compare_in(DTYPES[-1], reference, capture)


def _best_texts_fit(comparison: Comparison) -> bool:
    """An engine is at least as precise as its best texts show, so those choose the dtype; the worst still decide."""
    ratios = comparison.ratios[np.isfinite(comparison.ratios)]
    if not len(ratios):
        return not comparison.same_width
    return bool(np.quantile(ratios, BEST_TEXTS) <= comparison.limits.defect)


def compare_engines(reference: Reference, capture: Capture, against: Capture) -> Comparison:
    """Two engines round independently, so their floors add in quadrature."""
    if capture.texts != against.texts:
        capture, against = _without_probes(capture), _without_probes(against)
    if capture.texts != against.texts:
        names = f"{capture.spec.subject} and {against.spec.subject}"
        raise InputError(f"{names} were captured on different texts. Capture both on the same, in the same order.")
    one, other = compare(reference, capture), compare(reference, against)
    return replace(
        one,
        truth=against.vectors.astype(np.float64),
        floor=np.hypot(one.floor, other.floor),
        precision=coarser(one.precision, other.precision),
        tolerance=one.tolerance or other.tolerance,
        quantized=one.quantized or other.quantized,
        exact=...,
        against=against,
    )


def _without_probes(capture: Capture) -> Capture:
    end = len(capture.texts) - capture.probes
    return replace(
        capture,
        vectors=capture.vectors[:end],
        texts=capture.texts[:end],
        token_ids=capture.token_ids and capture.token_ids[:end],
        schedule=None if capture.schedule is None else capture.schedule[capture.schedule[:, 1] < end],
        probes=0,
        path=None,
    )
